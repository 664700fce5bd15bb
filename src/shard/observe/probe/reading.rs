//! Hands what the probe has to the monitor, each part in one short step.

use std::time::Instant;

use crate::metrics::{Counter, Counters, Histograms, SlowTurn, Timing};
use crate::shard::Shard;

/// Timings that one step copies from the log.
const COPIED_PER_STEP_MAX: usize = 256;

/// What a shard's flight recorder holds.
#[derive(Default)]
pub(crate) struct FlightRecording {
    pub turns: Vec<SlowTurn>,
    pub messages: Vec<Timing>,
}

/// A part of a shard's log, while it is being copied.
#[derive(Default)]
pub(crate) struct LogPage {
    pub limit: usize,
    pub next: u64,
    pub end: u64,
    pub missed: u64,
    pub abandoned: u64,
    pub timings: Vec<Timing>,
}

impl Shard {
    /// Exchanges the histograms for empty ones, and returns the counters.
    pub(crate) fn take_histograms(&mut self, empty: &mut Box<Histograms>) -> Counters {
        let (lookups, connections) = (self.resolver.stats(), &mut self.dispatcher.connections);
        if let Some(recordings) = &mut connections.probe.recordings {
            recordings.record_laps();
            std::mem::swap(&mut recordings.histograms, empty);
        }
        let (mut counters, usage) = (connections.probe.counters, connections.totals.usage());
        counters[Counter::ReceivedMessages] = usage.received.msgs;
        counters[Counter::SentMessages] = usage.delivered.msgs;
        counters[Counter::L1Hits] = lookups.lookups - lookups.walks;
        counters[Counter::L1Misses] = lookups.walks;
        counters[Counter::Invalidations] = lookups.invalidations;
        counters[Counter::L2Hits] = lookups.l2_hits;
        counters[Counter::L2Misses] = lookups.large_builds;
        counters
    }

    pub(crate) fn flight(&self, now: Instant, since_ns: u64) -> FlightRecording {
        let probe = &self.dispatcher.connections.probe;
        let Some((recordings, stopwatch)) = probe.recordings.as_ref().zip(probe.stopwatch) else {
            return FlightRecording::default();
        };
        let now_ns = stopwatch.ns_of(now);
        FlightRecording {
            turns: recordings.slow_turns.recent(now_ns, since_ns),
            messages: recordings.slow_messages.recent(now_ns, since_ns),
        }
    }

    /// Returns whether the page is done.
    pub(crate) fn copy_log(&self, page: &mut LogPage) -> bool {
        let probe = &self.dispatcher.connections.probe;
        let Some(recordings) = &probe.recordings else {
            page.next = 0;
            return true;
        };
        let first = recordings.log_end - recordings.log.len() as u64;
        page.missed += first.saturating_sub(page.next);
        page.next = page.next.clamp(first, recordings.log_end);
        let count =
            ((recordings.log_end - page.next) as usize).min(page.limit - page.timings.len()).min(COPIED_PER_STEP_MAX);
        page.timings.extend(recordings.log.range((page.next - first) as usize..).take(count));
        page.next += count as u64;
        (page.end, page.abandoned) = (recordings.log_end, probe.counters[Counter::AbandonedSamples]);
        page.next == page.end || page.timings.len() == page.limit
    }
}
