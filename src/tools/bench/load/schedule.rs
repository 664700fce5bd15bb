//! When each message of an open-loop load is due. The times depend on the seed alone, never on the server.

use crate::tools::bench::scenario::{Arrivals, Scenario};

pub struct Schedule {
    arrivals: Arrivals,
    gap_ns: f64,
    burst: u64,
    random: fastrand::Rng,
    offset_ns: f64,
    index: u64,
    due_ns: f64,
}

impl Schedule {
    pub fn new(rate: f64, arrivals: Arrivals, burst: u64, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { arrivals, gap_ns: 1e9 / rate, burst, random, offset_ns: 0.0, index: 0, due_ns: 0.0 }
    }

    /// One of `count` senders' share of the scenario's rate, if it has one.
    pub fn share_of(scenario: &Scenario, index: usize, count: usize) -> Option<Self> {
        let (rate, seed) = (scenario.rate? as f64 / count as f64, scenario.seed.wrapping_add(index as u64));
        Some(Self::new(rate, scenario.arrivals, scenario.burst, seed).staggered(index as f64 / count as f64))
    }

    /// Starts later by this share of the gap between messages, so that several publishers take turns.
    fn staggered(self, share: f64) -> Self {
        let offset_ns = self.gap_ns * share;
        Self { offset_ns, due_ns: offset_ns, ..self }
    }

    /// When the next message is due, from the start of the run.
    #[inline]
    pub fn due_ns(&self) -> u64 {
        self.due_ns as u64
    }

    #[inline]
    pub fn advance(&mut self) {
        self.index += 1;
        // Regular times are multiplied out, since a sum of gaps would drift.
        self.due_ns = match self.arrivals {
            Arrivals::Constant => self.offset_ns + self.index as f64 * self.gap_ns,
            Arrivals::Burst => self.offset_ns + (self.index - self.index % self.burst) as f64 * self.gap_ns,
            Arrivals::Poisson => self.due_ns - (1.0 - self.random.f64()).ln() * self.gap_ns,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times(mut schedule: Schedule, count: usize) -> Vec<u64> {
        let next = || {
            let due_ns = schedule.due_ns();
            schedule.advance();
            due_ns
        };
        std::iter::repeat_with(next).take(count).collect()
    }

    #[test]
    fn constant_arrivals_do_not_drift() {
        let due = times(Schedule::new(150_000.0, Arrivals::Constant, 1, 0), 150_001);
        assert!(due[150_000].abs_diff(1_000_000_000) <= 1);
        assert_eq!(times(Schedule::new(1e6, Arrivals::Constant, 1, 0).staggered(0.5), 2), [500, 1500]);
    }

    #[test]
    fn bursts_keep_the_mean_rate() {
        assert_eq!(times(Schedule::new(1e6, Arrivals::Burst, 3, 0), 7), [0, 0, 0, 3000, 3000, 3000, 6000]);
    }

    #[test]
    fn poisson_gaps_are_exponential_and_follow_the_seed() {
        let poisson = |seed| times(Schedule::new(1e4, Arrivals::Poisson, 1, seed), 100_001);
        let due = poisson(7);
        assert!(due == poisson(7) && due != poisson(8));
        assert!((due[100_000] as f64 / 1e10 - 1.0).abs() < 0.02);
        let above_mean = due.windows(2).filter(|pair| pair[1] - pair[0] > 100_000).count();
        assert!((above_mean as f64 / 1e5 - (-1f64).exp()).abs() < 0.01);
    }
}
