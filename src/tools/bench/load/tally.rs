//! What one generator thread counts and times. Its memory is allocated and touched before the run starts.

use std::ops::{Add, Range, Sub};
use std::time::Instant;

use hdrhistogram::Histogram;

/// Longer latencies are recorded as this.
const LATENCY_NS_MAX: u64 = 3600 * 1_000_000_000;
/// Latency over time is kept in intervals of at least this length, and at most this many of them.
const INTERVAL_NS_MIN: u64 = 50_000_000;
const INTERVALS_MAX: u64 = 100;

/// An empty histogram of nanoseconds, exact to three digits.
pub fn histogram() -> Histogram<u64> {
    Histogram::new_with_bounds(1, LATENCY_NS_MAX, 3).expect("the bounds are valid")
}

/// As [`histogram`], with its pages mapped, so that recording takes no page fault.
fn touched_histogram() -> Histogram<u64> {
    let mut histogram = std::hint::black_box(histogram());
    histogram.reset();
    histogram
}

/// Nanoseconds since the start of the run, the same on every thread.
#[derive(Clone, Copy)]
pub struct Clock(pub Instant);

impl Clock {
    #[inline]
    pub fn now_ns(self) -> u64 {
        self.0.elapsed().as_nanos() as u64
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Counts {
    pub delivered: u64,
    pub background_delivered: u64,
    pub churn_pairs: u64,
}

impl Counts {
    fn combine(self, other: Self, op: fn(u64, u64) -> u64) -> Self {
        Self {
            delivered: op(self.delivered, other.delivered),
            background_delivered: op(self.background_delivered, other.background_delivered),
            churn_pairs: op(self.churn_pairs, other.churn_pairs),
        }
    }
}

impl Add for Counts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::add)
    }
}

impl Sub for Counts {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u64::sub)
    }
}

/// One delivery of a timed message, or the answer to a timed request.
#[derive(Debug, Clone, Copy, Default)]
pub struct Sample {
    pub publisher: u32,
    /// For a request, its responder.
    pub subscriber: u32,
    /// The message's place among those of its publisher, from 0.
    pub seq: u64,
    /// For a request, its reply's place among those of the responder.
    pub reply_seq: u64,
    pub due_ns: u64,
    pub sent_ns: u64,
    pub received_ns: u64,
}

pub struct Tally {
    /// The run's measured part; a message belongs to it if it was due within it.
    pub measured_ns: Range<u64>,
    pub counts: Counts,
    pub interval_ns: u64,
    /// Latencies, by the interval in which their messages were due. Empty when nothing is timed.
    pub intervals: Vec<Histogram<u64>>,
    /// How late messages were sent while the server was not holding their publisher back.
    pub send_lag: Histogram<u64>,
    pub samples: Option<Vec<Sample>>,
    /// Whether a publisher ran out of time with messages still to send.
    pub gave_up: bool,
    /// Whether the measured time ended early, at the limit on stored data.
    pub was_cut_short: bool,
}

impl Tally {
    pub fn new(measured_ns: Range<u64>, timed: bool, samples_expected: Option<usize>) -> Self {
        let duration_ns = measured_ns.end - measured_ns.start;
        let interval_ns = duration_ns.div_ceil(INTERVALS_MAX).max(INTERVAL_NS_MIN);
        let interval_count = if timed { duration_ns.div_ceil(interval_ns) } else { 0 };
        let samples = samples_expected.map(|expected| {
            let mut samples = std::hint::black_box(vec![Sample { seq: 1, ..Sample::default() }; expected]);
            samples.clear();
            samples
        });
        Self {
            measured_ns,
            counts: Counts::default(),
            interval_ns,
            intervals: (0..interval_count).map(|_| touched_histogram()).collect(),
            send_lag: touched_histogram(),
            samples,
            gave_up: false,
            was_cut_short: false,
        }
    }

    #[inline]
    pub fn is_timed(&self) -> bool {
        !self.intervals.is_empty()
    }

    /// Lets the measured time begin now, if it has not yet.
    pub fn end_warmup(&mut self, now_ns: u64) {
        let early_ns = self.measured_ns.start.saturating_sub(now_ns);
        self.measured_ns = self.measured_ns.start - early_ns..self.measured_ns.end - early_ns;
    }

    /// Lets the measured time end now, if it has not yet.
    pub fn cut_short(&mut self, now_ns: u64) {
        self.was_cut_short |= now_ns < self.measured_ns.end;
        self.measured_ns.end = self.measured_ns.end.min(now_ns);
    }

    #[inline]
    pub fn record(&mut self, sample: Sample) {
        if self.measured_ns.contains(&sample.due_ns) {
            let interval = (sample.due_ns - self.measured_ns.start) / self.interval_ns;
            self.intervals[interval as usize].saturating_record(sample.received_ns.saturating_sub(sample.due_ns));
            if let Some(samples) = &mut self.samples {
                samples.push(sample);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latency_counts_from_the_due_time_and_leaves_out_the_warm_up() {
        let mut tally = Tally::new(1000..100_001_000, true, Some(4));
        for due_ns in [999, 1000, 60_000_000, 100_001_000] {
            tally.record(Sample { due_ns, sent_ns: due_ns + 400, received_ns: due_ns + 500, ..Sample::default() });
        }
        let recorded: Vec<_> = tally.intervals.iter().map(|interval| (interval.len(), interval.max())).collect();
        assert_eq!(recorded, [(1, 500), (1, 500)]);
        assert_eq!(tally.samples.unwrap().len(), 2);
    }
}
