//! Decides whether an idle shard busy-polls or sleeps. It polls only on a CPU that other tasks leave alone.
//!
//! A thread that wakes can take the CPU from another task at once. One that was preempted while it polled must wait
//! for the scheduler's next tick, which may be 4 ms away. So beside other work, polling makes the tail far longer.

use std::time::{Duration, Instant};

/// A turn that took this long may have been preempted.
const LONG_TURN: Duration = Duration::from_micros(500);
/// Other tasks may take one part in this many of the CPU.
const TOLERATED_PARTS: u32 = 100;
/// What other tasks may take beyond that share. It is two scheduler ticks, so that a passing task changes nothing.
const TOLERATED_BURST: Duration = Duration::from_millis(8);
/// The bounds on a rest, during which the shard does not poll. Finding out that the other tasks are still there costs
/// another burst, so each consecutive rest is twice as long as the last.
const REST_MIN: Duration = Duration::from_secs(2);
const REST_MAX: Duration = Duration::from_secs(32);

pub struct Spin {
    /// How long to keep polling after activity.
    length: Duration,
    until: Instant,
    rest: Duration,
    rest_until: Instant,
    /// When the last turn began, if the shard polled after it.
    polling_since: Option<Instant>,
    /// When the time lost in long turns will be back within the tolerated share.
    repaid_at: Instant,
    /// When the lost time last rose above that share, and the thread's total wait for its CPU at that moment.
    before: (Instant, Duration),
}

impl Spin {
    pub fn new(length: Duration, now: Instant) -> Self {
        let (rest, before) = (Duration::ZERO, (now, Duration::ZERO));
        Self { length, until: now, rest, rest_until: now, polling_since: None, repaid_at: now, before }
    }

    /// `time_denied` returns how long the thread has waited for its CPU in total. It is called only after some long
    /// turns.
    #[inline]
    pub fn start_turn(&mut self, now: Instant, time_denied: impl Fn() -> Duration) {
        if let Some(since) = self.polling_since.take()
            && now >= since + LONG_TURN
        {
            self.note_long_turn(now, now - since, time_denied);
        }
    }

    #[cold]
    fn note_long_turn(&mut self, now: Instant, length: Duration, time_denied: impl Fn() -> Duration) {
        if self.repaid_at <= now {
            (self.repaid_at, self.before) = (now, (now, time_denied()));
        }
        // One long stall says nothing about the next, so it never uses up the allowance alone.
        self.repaid_at += length.min(TOLERATED_BURST / 2) * TOLERATED_PARTS;
        if self.repaid_at <= now + TOLERATED_BURST * TOLERATED_PARTS {
            return;
        }
        self.repaid_at = now;
        // A turn may also be long because of its own work, or because a virtual CPU was stopped. Sleeping would help in
        // neither case.
        let (began, denied_before) = self.before;
        if time_denied().saturating_sub(denied_before) > (now - began) / TOLERATED_PARTS + TOLERATED_BURST / 2 {
            let is_in_a_row = began < self.rest_until + REST_MIN;
            self.rest = if is_in_a_row { (2 * self.rest).clamp(REST_MIN, REST_MAX) } else { REST_MIN };
            self.rest_until = now + self.rest;
        }
    }

    /// `clock` is read only if the shard may poll.
    #[inline]
    pub fn note_activity(&mut self, clock: impl FnOnce() -> Instant) {
        if !self.length.is_zero() {
            self.until = clock() + self.length;
        }
    }

    /// Whether to poll after the turn that began at `now`.
    #[inline]
    pub fn goes_on(&mut self, now: Instant) -> bool {
        self.polling_since = (self.rest_until..self.until).contains(&now).then_some(now);
        self.polling_since.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_micros(100);

    /// The share of 20 s in which a busy shard polls, if it loses 4 ms at this interval whenever it does.
    fn percent_polling(interval: Duration, is_to_another_task: bool) -> u32 {
        let start = Instant::now();
        let (mut spin, mut now, mut denied) = (Spin::new(2 * STEP, start), start, Duration::ZERO);
        let (mut loss_at, mut polled) = (start, 0);
        for _ in 0..200_000 {
            spin.start_turn(now, || denied);
            spin.note_activity(|| now);
            if spin.goes_on(now) {
                polled += 1;
                if now >= loss_at {
                    (loss_at, now) = (now + interval, now + 40 * STEP);
                    denied += 40 * STEP * is_to_another_task.into();
                }
            }
            now += STEP;
        }
        polled / 2000
    }

    #[test]
    fn it_polls_for_its_length_after_activity() {
        let now = Instant::now();
        let (mut spin, mut off) = (Spin::new(2 * STEP, now), Spin::new(Duration::ZERO, now));
        assert!(!spin.goes_on(now));
        spin.note_activity(|| now);
        off.note_activity(|| unreachable!());
        assert_eq!([spin.goes_on(now + STEP), spin.goes_on(now + 2 * STEP), off.goes_on(now)], [true, false, false]);
    }

    #[test]
    fn it_rests_only_while_other_tasks_take_more_than_their_share() {
        assert_eq!(percent_polling(Duration::from_millis(500), true), 100);
        assert_eq!(percent_polling(Duration::from_millis(8), false), 100);
        assert_eq!(percent_polling(Duration::from_millis(8), true), 0);
        assert!((1..5).contains(&percent_polling(Duration::from_millis(50), true)));
    }
}
