//! Times a shard's turns. For a slow turn it records what the turn did, and whether the thread had its CPU.
//!
//! A turn that finds nothing to do needs no extra clock read, and any other needs at most two. Reading the thread's
//! usage takes system calls, so that is done after a slow turn and otherwise only now and then. A slow turn's figures
//! therefore include up to 2 ms before it. With the debug log on, the usage is read after every turn.

use std::time::{Duration, Instant};

use tracing::{Level, debug, enabled};

use super::scheduler;
use crate::base::ids::ShardId;
use crate::driver::clocks;
use crate::metrics::{Counter, Phases, SlowTurn, ThreadUsage, TurnWork};
use crate::shard::{Shard, Stopwatch};

/// Shorter turns are not offered to the flight recorder.
const SLOW_TURN_NS: u64 = 50_000;
/// The debug log reports turns that take more CPU time than this.
const LOGGED_CPU_NS: u64 = 1_000_000;
/// The thread's usage is read again after this long awake, or this many sleeps, which use CPU outside any turn.
const USAGE_AWAKE_NS_MAX: u64 = 2_000_000;
const USAGE_PARKS_MAX: u64 = 16;

pub struct TurnMeter {
    id: ShardId,
    stopwatch: Stopwatch,
    is_logging: bool,
    /// When the current turn began. `None` if the turn is not timed, or is over.
    began: Option<Instant>,
    /// When the turn finished receiving and advancing, if it had those phases.
    received: Option<Instant>,
    advanced: Option<Instant>,
    asleep_since: Option<Instant>,
    /// `None` while nothing is timed.
    usage: Option<Reading>,
}

/// The last reading of the thread's usage, and what has passed since.
struct Reading {
    usage: ThreadUsage,
    awake_ns: u64,
    parks: u64,
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}

impl TurnMeter {
    pub fn new(id: ShardId, shard: &mut Shard) -> Self {
        let (stopwatch, is_logging) = (clocks::stopwatch(), enabled!(Level::DEBUG));
        shard.lend_stopwatch(stopwatch);
        Self { id, stopwatch, is_logging, began: None, received: None, advanced: None, asleep_since: None, usage: None }
    }

    /// Starts timing a turn. It also ends the previous turn, unless a sleep has done so.
    #[inline]
    pub fn start_turn(&mut self, shard: &mut Shard, now: Instant) {
        match self.asleep_since.take() {
            Some(since) => shard.count(Counter::AsleepNs, nanos(now - since)),
            None => self.end_turn(shard, now),
        }
        if self.is_logging || shard.is_probed() {
            self.began = Some(now);
        } else {
            self.usage = None;
        }
    }

    /// Call after receiving, if any socket had input.
    #[inline]
    pub fn end_receiving(&mut self) {
        self.received = self.began.map(|_| Instant::now());
    }

    /// Call before sending, if there is anything to send.
    #[inline]
    pub fn start_sending(&mut self, shard: &mut Shard) {
        self.advanced = self.began.map(|_| Instant::now()).inspect(|&now| shard.handle_sends_begin(now));
    }

    pub fn start_sleep(&mut self, shard: &mut Shard, now: Instant) {
        self.end_turn(shard, now);
        self.asleep_since = Some(now);
        self.usage.iter_mut().for_each(|reading| reading.parks += 1);
        shard.count(Counter::Parks, 1);
    }

    #[inline]
    fn end_turn(&mut self, shard: &mut Shard, now: Instant) {
        let work = shard.take_turn_work();
        let Some(began) = self.began.take() else { return };
        let (wall_ns, marks) = (nanos(now - began), [self.received.take(), self.advanced.take()]);
        if let Some(work) = &work {
            shard.handle_busy_turn(self.stopwatch.ns_of(now), wall_ns, work);
        }
        let Some(reading) = &mut self.usage else {
            self.read_usage(shard);
            return;
        };
        reading.awake_ns += wall_ns;
        let is_due = self.is_logging || reading.awake_ns >= USAGE_AWAKE_NS_MAX || reading.parks >= USAGE_PARKS_MAX;
        let is_recorded = wall_ns >= SLOW_TURN_NS && shard.would_record_turn(self.stopwatch.ns_of(now), wall_ns);
        if is_due || is_recorded {
            let phases = phases(began, marks, now, work.is_some());
            self.examine(shard, (began, wall_ns), phases, work.unwrap_or_default(), is_recorded);
        }
    }

    #[cold]
    fn examine(
        &mut self,
        shard: &mut Shard,
        (began, wall_ns): (Instant, u64),
        phases_ns: Phases,
        work: TurnWork,
        is_recorded: bool,
    ) {
        let Some(Reading { usage: spent, awake_ns, parks }) = self.read_usage(shard) else { return };
        if is_recorded {
            // The turns before this one were short, so any time that the thread lost is attributed to this turn.
            let cpu_ns = wall_ns.saturating_sub(awake_ns.saturating_sub(spent.cpu_ns));
            let voluntary_switches = spent.voluntary_switches.saturating_sub(parks);
            let (start_ns, usage) = (self.stopwatch.ns_of(began), ThreadUsage { cpu_ns, voluntary_switches, ..spent });
            shard.handle_slow_turn(&SlowTurn { start_ns, wall_ns, usage, phases_ns, work });
        }
        if self.is_logging && spent.cpu_ns > LOGGED_CPU_NS {
            debug!(
                "Shard {} spent {} µs of CPU on one turn: mostly={}{work} page_faults={}",
                self.id.0,
                spent.cpu_ns / 1000,
                phases_ns.longest(),
                spent.faults()
            );
        }
    }

    /// Reads the thread's usage, and returns the difference from the last reading.
    #[cold]
    fn read_usage(&mut self, shard: &mut Shard) -> Option<Reading> {
        let usage = scheduler::thread_usage();
        shard.handle_thread_usage(&usage);
        let last = self.usage.replace(Reading { usage, awake_ns: 0, parks: 0 })?;
        Some(Reading { usage: usage.since(&last.usage), ..last })
    }
}

fn phases(began: Instant, [received, advanced]: [Option<Instant>; 2], ended: Instant, has_worked: bool) -> Phases {
    if !has_worked && received.is_none() {
        return Phases { poll: nanos(ended - began), ..Phases::default() };
    }
    let (received, advanced) = (received.unwrap_or(began), advanced.unwrap_or(ended));
    let [receive, advance, send] = [received - began, advanced - received, ended - advanced].map(nanos);
    Phases { receive, advance, send, poll: 0 }
}
