//! Lets an open-loop sender's messages go as they fall due. One that must wait for room keeps its due time, so the wait
//! counts as latency.

use super::schedule::Schedule;
use super::tally::Tally;

pub struct Pacer {
    schedule: Schedule,
    /// How long after the run's end a backlog may still be sent.
    grace_ns: u64,
    /// Whether its delays in sending count as the generator's.
    is_measured: bool,
    is_held_back: bool,
    /// When there was last room again.
    released_ns: u64,
    is_finished: bool,
}

impl Pacer {
    pub fn new(schedule: Schedule, grace_ns: u64) -> Self {
        Self { schedule, grace_ns, is_measured: true, is_held_back: false, released_ns: 0, is_finished: false }
    }

    /// For traffic beside the measured load.
    pub fn unmeasured(self) -> Self {
        Self { is_measured: false, ..self }
    }

    /// Whether every message of the run has gone, or the time for the rest is up.
    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// Until then, [`Pacer::release`] has nothing to do.
    pub fn wake_ns(&self) -> u64 {
        if self.is_finished { u64::MAX } else { self.schedule.due_ns() }
    }

    /// Passes the due time of each message that is to be sent now to `send`, for at most `room` of them.
    #[inline]
    pub fn release(&mut self, now_ns: u64, room: u64, tally: &mut Tally, mut send: impl FnMut(u64)) {
        let measured_ns = tally.measured_ns.clone();
        if self.is_finished {
            return;
        }
        if self.schedule.due_ns() < measured_ns.end && now_ns >= measured_ns.end + self.grace_ns {
            tally.gave_up = true;
            self.is_finished = true;
            return;
        }
        if room > 0 && self.is_held_back {
            self.released_ns = now_ns;
        }
        self.is_held_back = room == 0 && self.schedule.due_ns() <= now_ns;
        for _ in 0..room {
            let due_ns = self.schedule.due_ns();
            if due_ns > now_ns || due_ns >= measured_ns.end {
                break;
            }
            if self.is_measured && due_ns >= measured_ns.start {
                tally.send_lag.saturating_record(now_ns - due_ns.max(self.released_ns));
            }
            send(due_ns);
            self.schedule.advance();
        }
        self.is_finished = self.schedule.due_ns() >= measured_ns.end;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::bench::scenario::Arrivals;

    /// A message every 100 ns, in a run of 500 ns.
    fn start() -> (Pacer, Tally) {
        (Pacer::new(Schedule::new(1e7, Arrivals::Constant, 1, 0), 1000), Tally::new(0..500, true, None))
    }

    fn released(pacer: &mut Pacer, tally: &mut Tally, now_ns: u64, room: u64) -> Vec<u64> {
        let mut due = Vec::new();
        pacer.release(now_ns, room, tally, |due_ns| due.push(due_ns));
        due
    }

    #[test]
    fn a_message_that_waits_for_room_keeps_its_due_time_and_is_not_blamed_on_the_generator() {
        let (mut pacer, mut tally) = start();
        assert_eq!(released(&mut pacer, &mut tally, 7, 9), [0]);
        assert_eq!((released(&mut pacer, &mut tally, 150, 0), pacer.wake_ns()), (vec![], 100));
        assert_eq!(released(&mut pacer, &mut tally, 900, 9), [100, 200, 300, 400]);
        assert_eq!((pacer.is_finished(), tally.gave_up, tally.send_lag.max()), (true, false, 7));
    }

    #[test]
    fn a_backlog_is_given_up_after_the_grace() {
        let (mut pacer, mut tally) = start();
        assert_eq!(released(&mut pacer, &mut tally, 1499, 2), [0, 100]);
        assert_eq!(released(&mut pacer, &mut tally, 1500, 2), [0; 0]);
        assert!(pacer.is_finished() && tally.gave_up);
    }
}
