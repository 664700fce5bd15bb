//! Chooses the messages to time. Each has the same chance as its neighbours, wherever it lies in a read or a burst.
//!
//! A sample weighs as many messages as it stands for, so histograms stay true while `auto` changes the rate.

use std::fmt;
use std::num::NonZeroU32;

/// What `auto` aims at on each shard.
const AUTO_SAMPLES_PER_SECOND: u64 = 500;
/// It reviews its rate after this long, or after this many samples if they come sooner.
const REVIEW_AFTER_NS: u64 = 100_000_000;
const REVIEW_AFTER_SAMPLES: u64 = 64;
/// A short burst says little about the rate, so one review thins the samples by no more than this.
const GROWTH_MAX: u64 = 16;
/// More messages than a shard will ever see.
const NEVER: u64 = u64::MAX / 2;

/// How many messages have their stages timed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Sampling {
    /// None, and no turn is timed either.
    Off,
    /// About 500 a second on each shard, or all if there are fewer.
    #[default]
    Auto,
    OneIn(NonZeroU32),
}

impl fmt::Display for Sampling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Off => f.write_str("off"),
            Self::Auto => f.write_str("auto"),
            Self::OneIn(period) => period.fmt(f),
        }
    }
}

pub struct Sampler {
    /// The next sample is this many messages away; 1 is the next message.
    pub countdown: u64,
    sampling: Sampling,
    period: u32,
    rng: fastrand::Rng,
    reviewed_ns: u64,
    samples_since: u64,
}

impl Sampler {
    pub fn new(sampling: Sampling, seed: u64) -> Self {
        let period = if let Sampling::OneIn(period) = sampling { period.get() } else { 1 };
        let rng = fastrand::Rng::with_seed(seed);
        let mut sampler = Self { countdown: 0, sampling, period, rng, reviewed_ns: 0, samples_since: 0 };
        sampler.draw();
        sampler
    }

    pub fn sampling(&self) -> Sampling {
        self.sampling
    }

    /// Call for the message at which the countdown ends. Returns its weight, and starts the next countdown.
    pub fn take(&mut self, now_ns: u64) -> u32 {
        let weight = self.period;
        self.samples_since += 1;
        if self.sampling == Sampling::Auto && self.samples_since >= REVIEW_AFTER_SAMPLES {
            self.review(now_ns);
        } else {
            self.draw();
        }
        weight
    }

    /// Call now and then between reads, so that the rate follows a load that has fallen.
    #[inline]
    pub fn handle_time(&mut self, now_ns: u64) {
        if self.sampling == Sampling::Auto && now_ns >= self.reviewed_ns + REVIEW_AFTER_NS {
            self.review(now_ns);
        }
    }

    #[cold]
    fn review(&mut self, now_ns: u64) {
        let elapsed_ns = now_ns.saturating_sub(std::mem::replace(&mut self.reviewed_ns, now_ns)).max(1);
        let messages = std::mem::take(&mut self.samples_since) * u64::from(self.period);
        let period = messages * (1_000_000_000 / AUTO_SAMPLES_PER_SECOND) / elapsed_ns;
        self.period = period.clamp(1, GROWTH_MAX * u64::from(self.period)).try_into().unwrap_or(u32::MAX);
        self.draw();
    }

    /// A geometric gap has no memory, so it favours no place in a pattern, and drawing again midway changes nothing.
    fn draw(&mut self) {
        self.countdown = match (self.sampling, self.period) {
            (Sampling::Off, _) => NEVER,
            (_, 1) => 1,
            (_, period) => 1 + ((1.0 - self.rng.f64()).ln() / (-1.0 / f64::from(period)).ln_1p()) as u64,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The samples of one second at this rate, and their weight.
    fn second(sampler: &mut Sampler, now_ns: &mut u64, per_ms: u64) -> (u64, u64) {
        let (mut samples, mut weight) = (0, 0);
        for _ in 0..1000 {
            *now_ns += 1_000_000;
            let mut left = per_ms;
            while sampler.countdown <= left {
                left -= sampler.countdown;
                (samples, weight) = (samples + 1, weight + u64::from(sampler.take(*now_ns)));
            }
            sampler.countdown -= left;
            sampler.handle_time(*now_ns);
        }
        (samples, weight)
    }

    #[test]
    fn auto_keeps_its_pace_whatever_the_load_and_its_weights_add_up_to_the_messages() {
        let (mut sampler, mut now_ns) = (Sampler::new(Sampling::Auto, 1), 0);
        for per_ms in [30_000, 10, 1000] {
            assert!(second(&mut sampler, &mut now_ns, per_ms).0 < 1200, "{per_ms}");
            let (samples, weight) = second(&mut sampler, &mut now_ns, per_ms);
            assert!((400..650).contains(&samples), "{samples} samples at {per_ms}");
            assert!((800 * per_ms..1200 * per_ms).contains(&weight), "a weight of {weight} at {per_ms}");
        }
    }

    #[test]
    fn a_fixed_rate_takes_its_share() {
        let samples = |sampling| second(&mut Sampler::new(sampling, 1), &mut 0, 100).0;
        let one_in = |period| samples(Sampling::OneIn(NonZeroU32::new(period).unwrap()));
        assert_eq!([samples(Sampling::Off), one_in(1)], [0, 100_000]);
        assert!((49_000..51_000).contains(&one_in(2)) && (900..1100).contains(&one_in(100)));
    }
}
