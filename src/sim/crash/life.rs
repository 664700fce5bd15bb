//! Drives a broker from its start to a crash, and on until it has answered everything.
//!
//! What it says after the crash tells the model what the requests in flight would have done. The next broker starts
//! from the disk as it was at the crash.

use std::time::Duration;

use super::machine::Machine;
use super::run::Run;
use super::tally::Moment;
use super::user::User;
use super::{EPOCH, STEPS_AT_ONCE_MAX, wire};
use crate::sim::disk::{Image, TOTAL_BYTES};

/// A request that has had no answer for this long never will.
const PATIENCE: Duration = Duration::from_secs(60);
/// The broker may go on refusing publishes for this long after space has returned.
const SPACE_NOTICED_WITHIN: Duration = Duration::from_secs(2);

/// Something that is done to the broker once clients have only so many requests left to make.
#[derive(Debug, Clone, Copy)]
enum Event {
    Rest,
    NextEpoch,
    Fill,
    Free,
    FlipBit,
    FailWrite,
}

#[derive(Debug, Clone, Copy)]
enum Ending {
    /// After this many more steps, with requests in flight.
    Soon(u32),
    /// After this long with nothing to do.
    Later(Duration),
    Shutdown,
    /// Every message is read, and nothing crashes.
    Reading,
}

pub struct Life<'a> {
    run: &'a mut Run,
    machine: Machine,
    /// Requests that are yet to be made.
    budget: usize,
    /// The next is last.
    events: Vec<(usize, Event)>,
    ending: Ending,
    crash_at: Option<Duration>,
    has_crashed: bool,
    /// Whether the crash came after every stream had answered since its recovery.
    was_audited: bool,
}

impl<'a> Life<'a> {
    pub fn new(run: &'a mut Run, mut machine: Machine, is_last: bool) -> Self {
        let rng = &mut run.rng;
        let budget = match rng.u16(..1000) {
            _ if is_last => 0,
            0..2 if run.has_long_lives => rng.usize(1200..4000),
            0..40 => rng.usize(20..200),
            _ => rng.usize(..20),
        };
        let chances = [
            (Event::Rest, 25),
            (Event::Rest, 10),
            (Event::NextEpoch, 4),
            (Event::Fill, 5),
            (Event::Free, 40),
            (Event::FlipBit, 8),
        ];
        let mut events: Vec<_> = chances.into_iter().filter(|it| rng.u8(..100) < it.1).map(|it| it.0).collect();
        let is_filled = machine.disk.device().now.is_filled();
        let will_fail = !is_filled && !is_last && rng.u8(..100) < 6;
        if will_fail {
            events = vec![Event::FailWrite];
        }
        let mut events: Vec<_> = events.into_iter().map(|event| (rng.usize(..=budget), event)).collect();
        events.sort_by_key(|&(left, _)| left);
        let ending = match rng.u8(..100) {
            _ if is_last => Ending::Reading,
            0..65 => Ending::Soon(rng.u32(..120)),
            65..80 => Ending::Later(Duration::from_millis(rng.u64(..700))),
            97.. if !will_fail && !is_filled => Ending::Shutdown,
            _ => Ending::Later(Duration::from_millis(rng.u64(500..3000))),
        };
        if !is_last {
            let brevity = 10.0 / (budget as f32).max(10.0);
            machine.crash_chances = (0.05 * brevity, [0.05, 0.3, 0.8][rng.usize(..3)] * brevity);
        }
        let read_failure_percent = if rng.u8(..100) < 8 { rng.u8(5..60) } else { 0 };
        machine.disk.device().read_failure_percent = read_failure_percent;
        let conditions = &mut run.conditions;
        (conditions.will_fail, conditions.has_failed) = (will_fail, false);
        conditions.full_until = is_filled.then_some(Duration::MAX);
        for user in &mut run.users {
            let login = user.account.as_ref().map(|name| format!(r#","user":"{name}","pass":"pw""#));
            let client = machine.world.connect(&login.unwrap_or_default());
            machine.world.clients[client].send(&format!("SUB {} 1\r\n", wire::inbox(&user.name)));
            user.window = if budget > 1000 { 200 } else { [1, 3, 8, 30][rng.usize(..4)] };
            user.workload.begin_life(budget);
        }
        run.trace(format_args!("starts for {budget} requests, with {events:?}, to end {ending:?}"));
        Self { run, machine, budget, events, ending, crash_at: None, has_crashed: false, was_audited: false }
    }

    /// Returns the disk at the crash, and whether all that the model counts on had been written.
    pub fn live(mut self) -> (Image, bool) {
        let mut steps = 0;
        loop {
            self.listen();
            self.watch_for_crash();
            self.speak();
            if self.is_over() {
                break;
            }
            if self.machine.step() {
                steps += 1;
                assert!(steps < STEPS_AT_ONCE_MAX, "the shards never went to sleep");
            } else if !self.is_event_due() {
                steps = 0;
                self.pass_time();
            }
        }
        let stopped = self.run.users.iter().filter(|user| user.has_stopped_stream()).count();
        self.run.tally.count("streams stopped by a failed write or sync", stopped);
        let mut device = self.machine.disk.device();
        self.run.tally.count("failed reads, writes and syncs", device.failures as usize);
        (device.crashed.take().unwrap_or_else(|| device.now.clone()), self.was_audited)
    }

    fn listen(&mut self) {
        let Run { users, conditions, tally, .. } = &mut *self.run;
        conditions.has_failed = self.machine.disk.device().failures > 0;
        for (user, client) in users.iter_mut().zip(&mut self.machine.world.clients) {
            assert!(!client.is_closed(), "the broker closed the connection of {}", user.name);
            let mut unread = &client.received[..];
            while let Some(heard) = wire::read(&mut unread) {
                user.hear(heard, conditions, &self.machine.disk);
            }
            let len = client.received.len() - unread.len();
            if len > 0 {
                tally.digest =
                    crc32c::crc32c_append(tally.digest ^ conditions.now.subsec_nanos(), &client.received[..len]);
                client.received.drain(..len);
            }
        }
    }

    fn watch_for_crash(&mut self) {
        let now = self.run.conditions.now;
        if self.budget == 0 && self.events.is_empty() && !self.has_crashed {
            match &mut self.ending {
                Ending::Soon(0) => self.crash_at = Some(now),
                Ending::Soon(steps) => *steps -= 1,
                Ending::Later(delay) => _ = self.crash_at.get_or_insert(now + *delay),
                Ending::Shutdown | Ending::Reading => {}
            }
        }
        if self.crash_at.take_if(|at| *at <= now).is_some() {
            self.machine.disk.device().crash();
        }
        if !self.has_crashed && self.machine.disk.device().crashed.is_some() {
            let moment = self.machine.struck.unwrap_or(Moment::Other);
            self.run.count_crash(moment);
            (self.has_crashed, self.budget, self.crash_at) = (true, 0, None);
            self.was_audited = !self.run.users.iter().any(User::is_auditing);
            self.events.clear();
            self.run.users.iter_mut().for_each(|user| user.handle_crash(&self.run.conditions));
            // A failure from now on would only hide what the requests in flight do.
            self.machine.disk.device().failure_in = None;
        }
    }

    fn is_event_due(&self) -> bool {
        self.events.last().is_some_and(|&(left, event)| left >= self.budget && self.is_ready_for(event))
    }

    fn is_ready_for(&self, event: Event) -> bool {
        let (users, now) = (&self.run.users, self.run.conditions.now);
        match event {
            Event::Rest | Event::Fill | Event::Free => true,
            Event::FailWrite => !users.iter().any(User::is_auditing),
            Event::NextEpoch | Event::FlipBit => users.iter().all(|user| user.is_idle() && user.resume_at <= now),
        }
    }

    fn speak(&mut self) {
        while self.is_event_due() {
            self.events.pop().into_iter().for_each(|(_, event)| self.bring_about(event));
        }
        let Run { users, conditions, tally, rng, .. } = &mut *self.run;
        let kept = self.events.last().map_or(0, |&(left, _)| left);
        let (mut allowed, start) = (self.budget - kept, rng.usize(..users.len()));
        let needs_idle = match self.events.last() {
            Some((_, event)) => matches!(event, Event::NextEpoch | Event::FlipBit),
            None => self.has_crashed || matches!(self.ending, Ending::Shutdown | Ending::Reading),
        };
        let count = users.len();
        for index in (start..start + count).map(|index| index % count) {
            let (user, client) = (&mut users[index], &mut self.machine.world.clients[index]);
            user.speak(client, conditions, &mut allowed);
            if allowed == 0 && needs_idle || conditions.will_fail && conditions.has_failed {
                user.flush(client, conditions);
            }
        }
        if self.budget > kept + allowed {
            tally.count("requests", self.budget - kept - allowed);
        }
        self.budget = kept + allowed;
    }

    fn bring_about(&mut self, event: Event) {
        self.run.trace(format_args!("{event:?}"));
        let (run, mut device) = (&mut *self.run, self.machine.disk.device());
        let now = run.conditions.now;
        match event {
            Event::Rest => {
                let until = now + Duration::from_millis(run.rng.u64(..2500));
                run.users.iter_mut().for_each(|user| user.resume_at = user.resume_at.max(until));
            }
            Event::NextEpoch => {
                let start = run.next_epoch();
                for user in &mut run.users {
                    (user.resume_at, user.model.now) = (start, start);
                    user.model.enforce_limits();
                }
            }
            Event::Fill => {
                // The store keeps about a sixteenth of the disk free of messages.
                let kept = if run.rng.bool() { 0 } else { TOTAL_BYTES / 16 };
                device.now.fill(if run.rng.bool() { kept } else { kept + run.rng.usize(..200 << 10) });
                run.conditions.full_until = Some(Duration::MAX);
                run.tally.count("times that the disk filled up", 1);
            }
            Event::Free if device.now.is_filled() => {
                device.now.free();
                run.conditions.full_until = Some(now + SPACE_NOTICED_WITHIN);
            }
            Event::Free => {}
            Event::FlipBit => run.flip_bit(&mut device.now),
            Event::FailWrite => device.failure_in = Some(run.rng.u32(..12)),
        }
    }

    fn is_over(&mut self) -> bool {
        let Run { users, conditions, .. } = &mut *self.run;
        if !users.iter().all(|user| user.is_idle() && !user.has_agenda()) || self.budget > 0 || !self.events.is_empty()
        {
            return false;
        }
        let is_rested = users.iter().all(|user| user.resume_at <= conditions.now);
        match self.ending {
            _ if self.has_crashed => {
                // An epoch that has been announced must begin.
                conditions.now = conditions.now.max(EPOCH * users[0].model.epoch);
                true
            }
            Ending::Reading if !self.was_audited => {
                self.was_audited = true;
                users.iter_mut().for_each(|user| user.plan_to_read(usize::MAX));
                self.speak();
                self.is_over()
            }
            Ending::Reading => true,
            Ending::Shutdown if is_rested && conditions.is_disk_sound() => {
                self.machine.crash_chances = (0.0, 0.0);
                self.machine.shut_down();
                conditions.now = self.machine.now();
                users.iter_mut().for_each(User::handle_shutdown);
                self.run.tally.count("clean shutdowns", 1);
                true
            }
            Ending::Shutdown if is_rested => {
                self.crash_at = Some(conditions.now);
                false
            }
            _ => false,
        }
    }

    /// Moves the clock to the next moment at which anything can happen.
    fn pass_time(&mut self) {
        let Run { users, conditions, .. } = &mut *self.run;
        let now = conditions.now;
        if self.machine.is_disk_idle() && conditions.is_disk_sound() {
            users.iter_mut().for_each(|user| user.handle_quiet(now));
        }
        let overdue =
            users.iter().filter_map(|user| Some((user.waiting_since()? + PATIENCE, user))).min_by_key(|it| it.0);
        if let Some((_, user)) = overdue.filter(|(at, _)| *at <= now) {
            // Another program has taken the space that the store gave up for its deletes.
            let mut device = self.machine.disk.device();
            let is_excused = device.now.is_filled() && !device.now.has_file("reserve");
            assert!(is_excused, "{} has had no answer to {:?}", user.name, user.unanswered());
            device.now.free();
            conditions.full_until = Some(now + SPACE_NOTICED_WITHIN);
            users.iter_mut().for_each(|user| user.wait_anew(now));
            return self.run.tally.count("waits for space after the reserve was spent", 1);
        }
        let resumptions = users.iter().map(|user| user.resume_at).filter(|&at| at > now);
        let others = [self.machine.next_event(), self.crash_at, overdue.map(|(at, _)| at)];
        let is_ending = self.budget == 0 && self.events.is_empty() && !self.has_crashed;
        conditions.now = match resumptions.chain(others.into_iter().flatten()).min() {
            // Requests without answers may have been all that it waited for.
            Some(next) if next <= now + PATIENCE || users.iter().all(|user| user.resume_at > now) => next,
            _ => now + Duration::from_millis(1),
        };
        if let Ending::Soon(steps) = &mut self.ending
            && is_ending
            && overdue.is_none()
        {
            (*steps, conditions.now) = (0, now);
        }
        self.machine.set_time(conditions.now);
    }
}
