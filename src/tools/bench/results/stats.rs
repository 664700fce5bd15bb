//! Summaries of repeated figures and of histograms.

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    pub fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let (&min, &max) = values.first().zip(values.last())?;
        Some(Self { median: (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0, min, max })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Latency {
    pub count: u64,
    pub p50_ns: u64,
    pub p90_ns: u64,
    pub p99_ns: u64,
    pub p999_ns: u64,
    pub p9999_ns: u64,
    pub max_ns: u64,
    /// Pairs of nines (2 for p99) and nanoseconds, from the minimum to p99.99, for plotting.
    #[serde(skip)]
    pub curve: Vec<(f64, f64)>,
}

impl Latency {
    pub fn of(histogram: &Histogram<u64>) -> Option<Self> {
        let at = |quantile| histogram.value_at_quantile(quantile);
        let curve =
            (1..=80).map(|step| f64::from(step) / 20.0).map(|nines| (nines, at(1.0 - 10f64.powf(-nines)) as f64));
        (!histogram.is_empty()).then(|| Self {
            count: histogram.len(),
            p50_ns: at(0.5),
            p90_ns: at(0.9),
            p99_ns: at(0.99),
            p999_ns: at(0.999),
            p9999_ns: at(0.9999),
            max_ns: histogram.max(),
            curve: curve.collect(),
        })
    }

    /// Draws the curve through the named percentiles, which are all that saved results have.
    pub(super) fn with_curve(self) -> Self {
        let nines = [2f64.log10(), 1.0, 2.0, 3.0, 4.0];
        let nanos = [self.p50_ns, self.p90_ns, self.p99_ns, self.p999_ns, self.p9999_ns].map(|ns| ns as f64);
        Self { curve: nines.into_iter().zip(nanos).collect(), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_ignores_an_outlier() {
        assert_eq!(Spread::of([3.0, 90.0, 1.0].into_iter()), Some(Spread { median: 3.0, min: 1.0, max: 90.0 }));
        assert_eq!(Spread::of([4.0, 1.0, 2.0, 9.0].into_iter()).unwrap().median, 3.0);
        assert_eq!(Spread::of([].into_iter()), None);
    }
}
