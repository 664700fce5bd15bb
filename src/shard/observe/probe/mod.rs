//! Times sampled messages and keeps a shard's histograms and flight recorder. Nothing that the shard does depends on it.
//!
//! It works only while a driver has lent a [`Stopwatch`], the broker has a monitoring port and sampling is not off. A
//! message that is not sampled then costs a comparison, and each of its deliveries another. Once warm it never allocates.

mod current_sample;
mod read_times;
mod reading;
mod waiting;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use self::current_sample::CurrentSample;
pub use self::read_times::HeldReads;
use self::read_times::{KernelTime, ReadTimes};
pub(crate) use self::reading::{FlightRecording, LogPage};
pub use self::waiting::Queue;
use self::waiting::Waiting;
use crate::base::ids::ConnId;
use crate::config::Config;
use crate::metrics::{
    Counter, Counters, Histograms, Measure, Recorder, Sampler, Sampling, SlowTurn, Stage, ThreadUsage, Timing, TurnWork,
};
use crate::shard::Shard;

/// Finished samples that the log holds, under `auto` and at a fixed rate. The oldest makes way.
const LOGGED_MAX: [usize; 2] = [1 << 10, 1 << 17];
/// Samples in connections' output, likewise. A further one is abandoned.
const WAITING_MAX: [usize; 2] = [1 << 14, 1 << 16];
/// Stages that have ended and are not yet in the histograms. They go there after the turn's sends, or at this number.
const LAPS_MAX: usize = 256;
/// Under `auto`, this many of a shard's connections are read with the kernel's timestamps, and one in 16 of the rest.
const STAMPED_CONNECTIONS: u32 = 32;

/// The driver's clocks, which a shard reads only to time a sampled message.
#[derive(Clone, Copy)]
pub struct Stopwatch {
    /// One moment, and what reports call it.
    pub origin: (Instant, u64),
    pub now: fn() -> Instant,
    /// The clock of the kernel's timestamps.
    pub time_of_day: fn() -> Duration,
}

impl Stopwatch {
    #[inline]
    pub fn ns_of(&self, at: Instant) -> u64 {
        self.origin.1 + at.saturating_duration_since(self.origin.0).as_nanos() as u64
    }

    pub fn instant_of(&self, ns: u64) -> Instant {
        let (origin, origin_ns) = self.origin;
        origin + Duration::from_nanos(ns.saturating_sub(origin_ns)) - Duration::from_nanos(origin_ns.saturating_sub(ns))
    }

    #[inline]
    pub fn now_ns(&self) -> u64 {
        self.ns_of((self.now)())
    }
}

pub struct Probe {
    pub sampler: Sampler,
    /// The message being delivered is sampled.
    pub is_following: bool,
    /// What the current turn has done so far.
    pub turn: TurnWork,
    pub counters: Counters,
    /// The work of the turn's `busiest_cid`, and the trie walks before the turn.
    busiest_work: usize,
    walks_before: u64,
    read_times: ReadTimes,
    current_sample: CurrentSample,
    stopwatch: Option<Stopwatch>,
    sends_began: Instant,
    /// `None` until sampling is first on.
    recordings: Option<Box<Recordings>>,
}

struct Recordings {
    histograms: Box<Histograms>,
    laps: Vec<(Stage, u32, u64)>,
    waiting: Waiting,
    log: VecDeque<Timing>,
    logged_max: usize,
    /// How many have ever been logged.
    log_end: u64,
    slow_messages: Recorder<Timing>,
    slow_turns: Recorder<SlowTurn>,
}

impl Recordings {
    fn new() -> Box<Self> {
        Box::new(Self {
            histograms: Histograms::new(),
            laps: Vec::with_capacity(LAPS_MAX),
            waiting: Waiting::default(),
            log: VecDeque::new(),
            logged_max: 0,
            log_end: 0,
            slow_messages: Recorder::new(),
            slow_turns: Recorder::new(),
        })
    }

    /// The room is only reserved, and takes memory as it is used.
    fn make_room(&mut self, sampling: Sampling) {
        let choice = usize::from(sampling != Sampling::Auto);
        self.logged_max = LOGGED_MAX[choice];
        self.log.drain(..self.log.len().saturating_sub(self.logged_max));
        self.log.shrink_to(self.logged_max);
        self.log.reserve_exact(self.logged_max - self.log.len());
        self.waiting.make_room(WAITING_MAX[choice]);
    }

    #[inline]
    fn lap(&mut self, timing: &mut Timing, stage: Stage, at_ns: u64) {
        if self.laps.len() == LAPS_MAX {
            self.record_laps();
        }
        self.laps.push((stage, timing.weight, timing.lap(stage, at_ns)));
    }

    #[inline]
    fn record_laps(&mut self) {
        for (stage, weight, ns) in self.laps.drain(..) {
            self.histograms.record(Measure::Stage(stage), ns, weight);
        }
    }

    fn finish(&mut self, timing: &Timing) {
        // A worker that pulls every few seconds would otherwise hide every stall of the broker's own.
        if !timing.has_visited(Stage::Consumer) {
            self.histograms.record(Measure::Total, timing.total_ns(), timing.weight);
            self.slow_messages.offer(timing);
        }
        if self.log.len() == self.logged_max {
            self.log.pop_front();
        }
        self.log.push_back(*timing);
        self.log_end += 1;
    }
}

impl Probe {
    pub fn new(now: Instant) -> Self {
        Self {
            sampler: Sampler::new(Sampling::Off, 0),
            is_following: false,
            turn: TurnWork::default(),
            counters: Counters::default(),
            busiest_work: 0,
            walks_before: 0,
            read_times: ReadTimes::new(now),
            current_sample: CurrentSample::new(0),
            stopwatch: None,
            sends_began: now,
            recordings: None,
        }
    }

    pub fn follow_settings(&mut self, config: &Config) {
        let monitoring = &config.listeners.monitoring;
        let Some(stopwatch) = self.stopwatch.filter(|_| monitoring.port.is_some()) else { return };
        let sampling = monitoring.latency_sampling;
        if sampling != self.sampler.sampling() {
            let (_, seed) = self.read_times.compare_clocks(&stopwatch);
            (self.sampler, self.current_sample) = (Sampler::new(sampling, seed), CurrentSample::new(!seed));
            if sampling != Sampling::Off {
                self.recordings.get_or_insert_with(Recordings::new).make_room(sampling);
            }
        }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.sampler.sampling() != Sampling::Off
    }

    /// Records a figure of a read, a send or a batch, whether or not a message in it is sampled.
    #[inline]
    pub fn record(&mut self, measure: Measure, value: u64) {
        if self.is_on()
            && let Some(recordings) = &mut self.recordings
        {
            recordings.histograms.record(measure, value, 1);
        }
    }

    /// Call when a connection's operations have been carried out, with the work that they caused.
    #[inline]
    pub fn note_session(&mut self, cid: u64, messages: u64, work: usize) {
        if work > self.busiest_work {
            (self.busiest_work, self.turn.busiest_cid) = (work, cid);
        }
        if messages != 0 {
            self.turn.messages += messages as u32;
            self.record(Measure::ReadMessages, messages);
        }
    }

    #[inline]
    pub fn note_send(&mut self, bytes: usize) {
        self.turn.sends += 1;
        self.turn.sent_bytes += bytes as u64;
        self.record(Measure::SendBytes, bytes as u64);
    }
}

/// What a driver tells the probe. All of it is optional.
impl Shard {
    pub(crate) fn lend_stopwatch(&mut self, stopwatch: Stopwatch) {
        let connections = &mut self.dispatcher.connections;
        connections.probe.stopwatch = Some(stopwatch);
        connections.probe.follow_settings(&connections.settings.config);
    }

    /// Whether its turns should be timed.
    #[inline]
    pub(crate) fn is_probed(&self) -> bool {
        self.dispatcher.connections.probe.is_on()
    }

    /// Whether this connection's reads should come with [`Shard::handle_kernel_time`].
    #[inline]
    pub(crate) fn wants_kernel_time(&self, id: ConnId) -> bool {
        match self.dispatcher.connections.probe.sampler.sampling() {
            Sampling::Off => false,
            Sampling::Auto => id.0 < STAMPED_CONNECTIONS || id.0.is_multiple_of(16),
            Sampling::OneIn(_) => true,
        }
    }

    /// When the kernel received the next input, by the time of day.
    #[inline]
    pub(crate) fn handle_kernel_time(&mut self, time: KernelTime) {
        self.dispatcher.connections.probe.read_times.announced = time;
    }

    #[inline]
    pub(crate) fn handle_sends_begin(&mut self, at: Instant) {
        self.dispatcher.connections.probe.sends_began = at;
    }

    #[inline]
    pub(crate) fn count(&mut self, counter: Counter, amount: u64) {
        self.dispatcher.connections.probe.counters[counter] += amount;
    }

    /// Ends a turn, and returns what it did; `None` for nothing.
    #[inline]
    pub(crate) fn take_turn_work(&mut self) -> Option<TurnWork> {
        let (probe, walks) = (&mut self.dispatcher.connections.probe, self.resolver.stats().walks);
        let trie_walks = (walks - std::mem::replace(&mut probe.walks_before, walks)) as u32;
        probe.busiest_work = 0;
        Some(TurnWork { trie_walks, ..std::mem::take(&mut probe.turn) }).filter(|work| *work != TurnWork::default())
    }

    #[inline]
    pub(crate) fn handle_busy_turn(&mut self, end_ns: u64, wall_ns: u64, work: &TurnWork) {
        let probe = &mut self.dispatcher.connections.probe;
        probe.counters[Counter::BusyNs] += wall_ns;
        probe.sampler.handle_time(end_ns);
        probe.record(Measure::Turn, wall_ns);
        if work.sends > 0 {
            probe.record(Measure::TurnSends, work.sends.into());
        }
        probe.recordings.iter_mut().for_each(|recordings| recordings.record_laps());
    }

    pub(crate) fn would_record_turn(&self, end_ns: u64, wall_ns: u64) -> bool {
        let probe = &self.dispatcher.connections.probe;
        probe.is_on()
            && probe.recordings.as_ref().is_some_and(|recordings| recordings.slow_turns.would_keep(end_ns, wall_ns))
    }

    pub(crate) fn handle_slow_turn(&mut self, turn: &SlowTurn) {
        self.dispatcher
            .connections
            .probe
            .recordings
            .iter_mut()
            .for_each(|recordings| recordings.slow_turns.offer(turn));
    }

    /// What its thread has used since it started.
    pub(crate) fn handle_thread_usage(&mut self, usage: &ThreadUsage) {
        let counters = &mut self.dispatcher.connections.probe.counters;
        counters[Counter::CpuNs] = usage.cpu_ns;
        counters[Counter::Preemptions] = usage.involuntary_switches;
        counters[Counter::PageFaults] = usage.faults();
    }
}
