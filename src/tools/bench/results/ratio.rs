//! A ratio of two servers' figures, with a 95% confidence interval from the scatter of their runs.
//!
//! The interval covers what varied from run to run. It knows nothing of what all runs had in common, such as the
//! machine, or the day on which one server was measured.
//!
//! It is Student's t interval on the logarithms of the runs' figures, since noise scales a figure rather than adds to
//! it. Unlike a bootstrap, that keeps its confidence with a handful of runs, and an outlier only widens it. Runs that
//! took turns are paired round by round, which cancels a drift of the machine's speed. Others get Welch's interval.

use serde::Serialize;

/// Whether the nth runs of two servers were made in the same round.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Pairing {
    Paired,
    Unpaired,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Ratio {
    pub value: f64,
    /// Absent if either server has fewer than two runs.
    pub interval: Option<Interval>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Interval {
    pub low: f64,
    pub high: f64,
    pub pairing: Pairing,
    /// The interval holds 1, so the runs do not show which server is ahead.
    pub within_noise: bool,
}

impl Ratio {
    /// `value` is the ratio of the figures that sum up the runs `ours` and `theirs`.
    pub fn new(value: f64, ours: &[f64], theirs: &[f64], pairing: Pairing) -> Self {
        let pairing = if ours.len() == theirs.len() { pairing } else { Pairing::Unpaired };
        let interval = bounds(ours, theirs, pairing).map(|(low, high)| {
            // The bounds lie around a geometric mean, and `value` is of medians or merged percentiles.
            let (low, high) = (low.min(value), high.max(value));
            Interval { low, high, pairing, within_noise: (low..=high).contains(&1.0) }
        });
        Self { value, interval }
    }

    pub fn is_within_noise(self) -> bool {
        self.interval.is_some_and(|interval| interval.within_noise)
    }
}

impl Interval {
    pub fn contains(self, ratio: f64) -> bool {
        (self.low..=self.high).contains(&ratio)
    }
}

fn bounds(ours: &[f64], theirs: &[f64], pairing: Pairing) -> Option<(f64, f64)> {
    let logarithms = |figures: &[f64]| figures.iter().map(|figure| figure.ln()).collect::<Vec<_>>();
    let (ours, theirs) = (logarithms(ours), logarithms(theirs));
    let difference = match pairing {
        Pairing::Paired => Mean::of(&ours.iter().zip(&theirs).map(|(a, b)| a - b).collect::<Vec<_>>())?,
        Pairing::Unpaired => Mean::of(&ours)?.minus(&Mean::of(&theirs)?),
    };
    let margin = t_critical(difference.degrees_of_freedom) * difference.variance.sqrt();
    let (low, high) = ((difference.value - margin).exp(), (difference.value + margin).exp());
    // A figure of zero has no logarithm.
    (low > 0.0 && high.is_finite()).then_some((low, high))
}

/// An estimate of a mean.
struct Mean {
    value: f64,
    /// Of the estimate, not of the sample.
    variance: f64,
    degrees_of_freedom: usize,
}

impl Mean {
    fn of(sample: &[f64]) -> Option<Self> {
        let degrees_of_freedom = sample.len().checked_sub(1).filter(|&degrees| degrees > 0)?;
        let count = sample.len() as f64;
        let value = sample.iter().sum::<f64>() / count;
        let squares: f64 = sample.iter().map(|x| (x - value).powi(2)).sum();
        Some(Self { value, variance: squares / (count - 1.0) / count, degrees_of_freedom })
    }

    /// For independent samples. The degrees of freedom are Welch and Satterthwaite's, rounded down.
    fn minus(&self, other: &Self) -> Self {
        let variance = self.variance + other.variance;
        let weight = |mean: &Self| mean.variance.powi(2) / mean.degrees_of_freedom as f64;
        let degrees = (variance.powi(2) / (weight(self) + weight(other))) as usize;
        let degrees_of_freedom = degrees.max(self.degrees_of_freedom.min(other.degrees_of_freedom));
        Self { value: self.value - other.value, variance, degrees_of_freedom }
    }
}

/// The 97.5th percentile of Student's t distribution, to three decimals.
fn t_critical(degrees_of_freedom: usize) -> f64 {
    const FIRST: [f64; 10] = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228];
    // Beyond the table, the Cornish-Fisher expansion around the normal distribution is as exact.
    let n = degrees_of_freedom as f64;
    let expansion = 1.95996 + 2.37227 / n + 2.8225 / n.powi(2) + 2.5558 / n.powi(3);
    FIRST.get(degrees_of_freedom - 1).copied().unwrap_or(expansion)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounded(ratio: Ratio) -> (f64, f64, bool) {
        let Interval { low, high, within_noise, .. } = ratio.interval.unwrap();
        ((low * 1e3).round() / 1e3, (high * 1e3).round() / 1e3, within_noise)
    }

    #[test]
    fn pairing_cancels_a_drift_that_hides_the_difference_otherwise() {
        let (ours, theirs) = ([110.0, 224.0, 162.0, 333.0, 131.0], [100.0, 200.0, 150.0, 300.0, 120.0]);
        assert_eq!(rounded(Ratio::new(1.08, &ours, &theirs, Pairing::Paired)), (1.08, 1.12, false));
        assert_eq!(rounded(Ratio::new(1.08, &ours, &theirs, Pairing::Unpaired)), (0.572, 2.117, true));
    }

    #[test]
    fn one_run_or_a_figure_of_zero_gives_no_interval() {
        for pairing in [Pairing::Paired, Pairing::Unpaired] {
            assert_eq!(Ratio::new(2.0, &[2.0], &[1.0, 1.1], pairing).interval, None);
            assert_eq!(Ratio::new(2.0, &[2.0, 0.0], &[1.0, 1.1], pairing).interval, None);
            assert_eq!(rounded(Ratio::new(2.0, &[2.0, 2.0], &[1.0, 1.0], pairing)), (2.0, 2.0, false));
        }
    }

    #[test]
    fn the_interval_holds_the_ratio_beside_it() {
        assert_eq!(rounded(Ratio::new(9.0, &[2.0, 2.0], &[1.0, 1.0], Pairing::Paired)), (2.0, 9.0, false));
    }

    #[test]
    fn critical_values_are_those_of_the_tables() {
        for (degrees, expected) in [(1, 12.706), (11, 2.201), (30, 2.042), (120, 1.980)] {
            assert!((t_critical(degrees) - expected).abs() < 1e-3, "{degrees}");
        }
    }

    #[test]
    fn the_true_ratio_is_covered_95_times_in_100_even_with_three_runs() {
        const TRIALS: usize = 4000;
        let mut rng = fastrand::Rng::with_seed(1);
        let mut runs = |count: usize, figure: f64, noise: f64| -> Vec<f64> {
            let mut normal = || (0..12).map(|_| rng.f64()).sum::<f64>() - 6.0;
            (0..count).map(|_| figure * (noise * normal()).exp()).collect()
        };
        for (pairing, ours, theirs) in [(Pairing::Paired, 3, 3), (Pairing::Unpaired, 3, 3), (Pairing::Unpaired, 5, 9)] {
            let covers = |_: &usize| {
                let (low, high) = bounds(&runs(ours, 3.0, 0.3), &runs(theirs, 2.0, 0.1), pairing).unwrap();
                (low..=high).contains(&1.5)
            };
            let share = (0..TRIALS).filter(covers).count() as f64 / TRIALS as f64;
            assert!((0.935..0.985).contains(&share), "{pairing:?}, {ours} and {theirs} runs: {share}");
        }
    }
}
