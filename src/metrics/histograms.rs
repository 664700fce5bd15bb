//! A shard's histograms, to within 1%. Recording never allocates.
//!
//! A reader takes them by exchange for empty ones, which costs the shard nothing, and adds them to a [`Distribution`]
//! of its own. Those can be subtracted, which gives any interval.

use hdrhistogram::Histogram;

use super::Stage;

/// Longer times, and larger sizes, count as these.
const NANOS_MAX: u64 = 100_000_000_000;
const SIZE_MAX: u64 = 1 << 24;
/// About what reading the clock takes.
const NANOS_RESOLUTION: u64 = 16;

/// What a histogram is of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    Stage(Stage),
    /// A message's whole time in the broker.
    Total,
    /// The length of a turn that did something.
    Turn,
    ReadMessages,
    TurnSends,
    SendBytes,
    BatchMessages,
    /// The batches in and before a ring, as one more joins them.
    RingDepth,
}

impl Measure {
    /// Those that are no times, with their names and what they mean.
    pub const SIZES: [(Self, &str, &str); 5] = [
        (Self::ReadMessages, "read_messages", "Messages in one read"),
        (Self::TurnSends, "turn_sends", "Connections sent to in one turn"),
        (Self::SendBytes, "send_bytes", "Bytes that one send took"),
        (Self::BatchMessages, "batch_messages", "Messages in one batch from another shard"),
        (Self::RingDepth, "ring_depth", "Batches in a ring when one was begun, itself included"),
    ];
    const TIMES: usize = Stage::ALL.len() + 2;
    const COUNT: usize = Self::TIMES + Self::SIZES.len();

    #[inline(always)]
    fn index(self) -> usize {
        match self {
            Self::Stage(stage) => stage as usize,
            Self::Total => Self::TIMES - 2,
            Self::Turn => Self::TIMES - 1,
            Self::ReadMessages => Self::TIMES,
            Self::TurnSends => Self::TIMES + 1,
            Self::SendBytes => Self::TIMES + 2,
            Self::BatchMessages => Self::TIMES + 3,
            Self::RingDepth => Self::TIMES + 4,
        }
    }
}

/// Each with the exact sum of its values. Together they take 400 KB.
pub struct Histograms([(Histogram<u64>, u128); Measure::COUNT]);

impl Histograms {
    pub fn new() -> Box<Self> {
        Box::new(Self(std::array::from_fn(|index| {
            let (low, high) = if index < Measure::TIMES { (NANOS_RESOLUTION, NANOS_MAX) } else { (1, SIZE_MAX) };
            (Histogram::new_with_bounds(low, high, 2).expect("the bounds are valid"), 0)
        })))
    }

    #[inline]
    pub fn record(&mut self, measure: Measure, value: u64, weight: u32) {
        let (histogram, sum) = &mut self.0[measure.index()];
        histogram.saturating_record_n(value, weight.into());
        *sum += u128::from(value) * u128::from(weight);
    }
}

/// A histogram without its empty buckets.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Distribution {
    /// Each bucket's highest value and its count, in rising order.
    pub buckets: Vec<(u64, u64)>,
    pub sum: u128,
}

impl Distribution {
    pub fn count(&self) -> u64 {
        self.buckets.iter().map(|&(_, count)| count).sum()
    }

    /// The least value that this many thousandths are at or below; 0 if it is empty.
    pub fn per_mille(&self, per_mille: u64) -> u64 {
        let (wanted, mut seen) = ((u128::from(self.count()) * u128::from(per_mille)).div_ceil(1000), 0);
        let reached = self.buckets.iter().find(|&&(_, count)| {
            seen += u128::from(count);
            seen >= wanted
        });
        reached.map_or(0, |&(value, _)| value)
    }

    fn add(&mut self, buckets: impl Iterator<Item = (u64, u64)>, sum: u128) {
        self.buckets.extend(buckets);
        self.buckets.sort_by_key(|&(value, _)| value);
        self.buckets.dedup_by(|later, kept| {
            kept.1 += if later.0 == kept.0 { later.1 } else { 0 };
            later.0 == kept.0
        });
        self.sum += sum;
    }

    /// `earlier` must be what this once was.
    fn since(&self, earlier: &Self) -> Self {
        let mut old = earlier.buckets.iter().peekable();
        let fresh =
            |&(value, count): &(u64, u64)| (value, count - old.next_if(|it| it.0 == value).map_or(0, |it| it.1));
        Self { buckets: self.buckets.iter().map(fresh).filter(|it| it.1 > 0).collect(), sum: self.sum - earlier.sum }
    }
}

/// One for each measure.
#[derive(Debug, Clone, Default)]
pub struct Distributions([Distribution; Measure::COUNT]);

impl Distributions {
    pub fn of(&self, measure: Measure) -> &Distribution {
        &self.0[measure.index()]
    }

    pub fn absorb(&mut self, histograms: &Histograms) {
        for (own, (histogram, sum)) in self.0.iter_mut().zip(&histograms.0).filter(|(_, (it, _))| !it.is_empty()) {
            own.add(histogram.iter_recorded().map(|it| (it.value_iterated_to(), it.count_at_value())), *sum);
        }
    }

    pub fn add(&mut self, more: &Self) {
        self.0.iter_mut().zip(&more.0).for_each(|(own, more)| own.add(more.buckets.iter().copied(), more.sum));
    }

    pub fn since(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].since(&earlier.0[index])))
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.0.iter().map(|it| size_of_val(&it.buckets[..])).sum::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn taken(values: impl Iterator<Item = (u64, u32)>) -> Box<Histograms> {
        let mut histograms = Histograms::new();
        values.for_each(|(value, weight)| histograms.record(Measure::Total, value, weight));
        histograms
    }

    #[test]
    fn an_interval_has_the_percentiles_of_its_own_values_by_weight() {
        let mut all = Distributions::default();
        all.absorb(&taken([(5_000, 7), (u64::MAX, 1)].into_iter()));
        let earlier = all.clone();
        all.absorb(&taken((1..=1000).map(|step| (step * 1000, 1))));
        all.absorb(&taken([(5_000, 1000)].into_iter()));
        let interval = all.since(&earlier);
        let total = interval.of(Measure::Total);
        assert_eq!((total.count(), total.sum), (2000, 505_500_000));
        for (per_mille, exact) in [(500, 5_000), (900, 800_000), (999, 998_000), (1000, 1_000_000)] {
            assert!((exact..exact + exact / 100).contains(&total.per_mille(per_mille)), "{per_mille}");
        }
        assert!(all.of(Measure::Total).per_mille(1000) >= NANOS_MAX);
        assert_eq!(interval.of(Measure::Turn).per_mille(500), 0);
    }
}
