//! Drives a broker from its start to a crash, and on until it has answered everything.
//!
//! What it says after the crash tells the model what the requests in flight would have done. The next broker starts
//! from the disk as it was at the crash.

use std::time::Duration;

use super::machine::Machine;
use super::run::Run;
use super::state::{Change, Progress};
use super::stats::{CrashPoint, event};
use super::tester::Tester;
use super::{EPOCH, STEPS_AT_ONCE_MAX, wire};
use crate::sim::disk::{Image, TOTAL_BYTES};

/// A request that has had no answer for this long never will.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// The broker may go on refusing publishes for this long after space has returned.
const SPACE_NOTICED_WITHIN: Duration = Duration::from_secs(2);

/// Something that is done to the broker once clients have only so many requests left to make.
#[derive(Debug, Clone, Copy)]
enum Event {
    Pause,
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
            (Event::Pause, 25),
            (Event::Pause, 10),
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
        for tester in &mut run.testers {
            let login = tester.account.as_ref().map(|name| format!(r#","user":"{name}","pass":"pw""#));
            // A stream that fails does not show in which order it took the requests of several clients.
            let count = if will_fail { 1 } else { [1, 2, 3, 3][rng.usize(..4)] };
            let first = machine.world.clients.len();
            (0..count).for_each(|_| _ = machine.world.connect(login.as_deref().unwrap_or_default()));
            machine.world.clients[first].send(&wire::subscribe_to_inbox(&tester.name));
            tester.connections = first..first + count;
            tester.window = if budget > 1000 { 200 } else { [1, 3, 8, 30][rng.usize(..4)] };
            tester.workload.begin_life(budget);
        }
        run.trace(format_args!("starts for {budget} requests, with {events:?}, to end {ending:?}"));
        Self { run, machine, budget, events, ending, crash_at: None, has_crashed: false, was_audited: false }
    }

    /// Returns the disk at the crash, and whether all that the model counts on had been written.
    pub fn run(mut self) -> (Image, bool) {
        let mut steps = 0;
        loop {
            self.read_replies();
            self.watch_for_crash();
            self.send_requests();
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
        let changes = self.run.testers.iter().flat_map(|tester| &tester.model.journal);
        let exhausted = changes.filter(|(_, it)| matches!(it, Change::Progressed(_, Progress::Exhausted(_)))).count();
        self.run.stats.count(event::OUT_OF_DELIVERIES, exhausted);
        let stopped = self.run.testers.iter().filter(|tester| tester.has_stopped_stream()).count();
        self.run.stats.count("streams stopped by a failed write or sync", stopped);
        self.machine.count_events(&mut self.run.stats);
        let mut device = self.machine.disk.device();
        self.run.stats.count_failures(&device);
        (device.crashed.take().unwrap_or_else(|| device.now.clone()), self.was_audited)
    }

    fn read_replies(&mut self) {
        let Run { testers, conditions, stats, .. } = &mut *self.run;
        conditions.has_failed = self.machine.disk.device().failures > 0;
        for (index, client) in self.machine.world.clients.iter_mut().enumerate() {
            let tester = testers.iter_mut().find(|it| it.connections.contains(&index)).expect("a tester opened it");
            assert!(!client.is_closed(), "the broker closed the connection of {}", tester.name);
            let mut unread = &client.received[..];
            while let Some(received) = wire::read(&mut unread) {
                tester.receive(received, conditions, &self.machine.disk, stats);
            }
            let len = client.received.len() - unread.len();
            if len > 0 {
                stats.digest =
                    crc32c::crc32c_append(stats.digest ^ conditions.now.subsec_nanos(), &client.received[..len]);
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
            let point = self.machine.crash_point.unwrap_or(CrashPoint::Other);
            self.run.count_crash(point);
            (self.has_crashed, self.budget, self.crash_at) = (true, 0, None);
            self.was_audited = !self.run.testers.iter().any(Tester::is_auditing);
            self.events.clear();
            self.run.testers.iter_mut().for_each(|tester| tester.handle_crash(&self.run.conditions));
            // A failure from now on would only hide what the requests in flight do.
            self.machine.disk.device().failure_in = None;
        }
    }

    fn is_event_due(&self) -> bool {
        self.events.last().is_some_and(|&(left, event)| left >= self.budget && self.is_ready_for(event))
    }

    fn is_ready_for(&self, event: Event) -> bool {
        let (testers, now) = (&self.run.testers, self.run.conditions.now);
        match event {
            Event::Pause | Event::Fill | Event::Free => true,
            Event::FailWrite => !testers.iter().any(Tester::is_auditing),
            Event::NextEpoch | Event::FlipBit => {
                testers.iter().all(|tester| tester.is_idle() && tester.resume_at <= now)
            }
        }
    }

    fn send_requests(&mut self) {
        while self.is_event_due() {
            self.events.pop().into_iter().for_each(|(_, event)| self.inject(event));
        }
        let Run { testers, conditions, stats, rng, .. } = &mut *self.run;
        let kept = self.events.last().map_or(0, |&(left, _)| left);
        let (mut allowed, start) = (self.budget - kept, rng.usize(..testers.len()));
        let needs_idle = match self.events.last() {
            Some((_, event)) => matches!(event, Event::NextEpoch | Event::FlipBit),
            None => self.has_crashed || matches!(self.ending, Ending::Shutdown | Ending::Reading),
        };
        let count = testers.len();
        for index in (start..start + count).map(|index| index % count) {
            let (tester, clients) = (&mut testers[index], &mut self.machine.world.clients);
            tester.send_requests(clients, conditions, &mut allowed);
            if allowed == 0 && needs_idle || conditions.will_fail && conditions.has_failed {
                tester.flush(clients, conditions);
            }
        }
        if self.budget > kept + allowed {
            stats.count("requests", self.budget - kept - allowed);
        }
        self.budget = kept + allowed;
    }

    fn inject(&mut self, event: Event) {
        self.run.trace(format_args!("{event:?}"));
        let (run, mut device) = (&mut *self.run, self.machine.disk.device());
        let now = run.conditions.now;
        match event {
            Event::Pause => {
                let until = now + Duration::from_millis(run.rng.u64(..2500));
                run.testers.iter_mut().for_each(|tester| tester.resume_at = tester.resume_at.max(until));
            }
            Event::NextEpoch => {
                let start = run.next_epoch();
                for tester in &mut run.testers {
                    (tester.resume_at, tester.model.now) = (start, start);
                    tester.model.enforce_limits();
                    tester.model.enforce_max_deliver();
                }
            }
            Event::Fill => {
                // The store keeps about a sixteenth of the disk free of messages.
                let kept = if run.rng.bool() { 0 } else { TOTAL_BYTES / 16 };
                device.now.fill(if run.rng.bool() { kept } else { kept + run.rng.usize(..200 << 10) });
                run.conditions.full_until = Some(Duration::MAX);
                run.stats.count("times that the disk filled up", 1);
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
        let Run { testers, conditions, .. } = &mut *self.run;
        if !testers.iter().all(|tester| tester.is_idle() && !tester.has_planned_requests())
            || self.budget > 0
            || !self.events.is_empty()
        {
            return false;
        }
        let has_resumed = testers.iter().all(|tester| tester.resume_at <= conditions.now);
        match self.ending {
            _ if self.has_crashed => {
                // An epoch that has been announced must begin.
                conditions.now = conditions.now.max(EPOCH * testers[0].model.epoch);
                true
            }
            Ending::Reading if !self.was_audited => {
                self.was_audited = true;
                testers.iter_mut().for_each(|tester| tester.plan_to_read(usize::MAX));
                self.send_requests();
                self.is_over()
            }
            Ending::Reading => true,
            Ending::Shutdown if has_resumed && conditions.is_disk_sound() => {
                self.machine.crash_chances = (0.0, 0.0);
                self.machine.shut_down();
                conditions.now = self.machine.now();
                testers.iter_mut().for_each(Tester::handle_shutdown);
                self.run.stats.count("clean shutdowns", 1);
                true
            }
            Ending::Shutdown if has_resumed => {
                self.crash_at = Some(conditions.now);
                false
            }
            _ => false,
        }
    }

    /// Moves the clock to the next moment at which anything can happen.
    fn pass_time(&mut self) {
        let Run { testers, conditions, .. } = &mut *self.run;
        let now = conditions.now;
        if self.machine.is_disk_idle() && conditions.is_disk_sound() {
            testers.iter_mut().for_each(|tester| tester.handle_quiet(now));
        }
        let overdue = testers
            .iter()
            .filter_map(|tester| Some((tester.waiting_since(conditions)? + ANSWER_TIMEOUT, tester)))
            .min_by_key(|it| it.0);
        if let Some((_, tester)) = overdue.filter(|(at, _)| *at <= now) {
            // Another program has taken the space that the store gave up for its deletes.
            let mut device = self.machine.disk.device();
            let is_excused = device.now.is_filled() && !device.now.has_file("reserve");
            assert!(is_excused, "{} waits in vain for {}", tester.name, tester.describe_wait(conditions));
            device.now.free();
            conditions.full_until = Some(now + SPACE_NOTICED_WITHIN);
            testers.iter_mut().for_each(|tester| tester.restart_timeouts(now));
            return self.run.stats.count("waits for space after the reserve was spent", 1);
        }
        let resumptions = testers.iter().map(|tester| tester.resume_at).filter(|&at| at > now);
        let others = [self.machine.next_event(), self.crash_at, overdue.map(|(at, _)| at)];
        let is_ending = self.budget == 0 && self.events.is_empty() && !self.has_crashed;
        conditions.now = match resumptions.chain(others.into_iter().flatten()).min() {
            // Requests without answers may have been all that it waited for.
            Some(next) if next <= now + ANSWER_TIMEOUT || testers.iter().all(|tester| tester.resume_at > now) => next,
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
