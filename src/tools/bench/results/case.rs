//! The runs of one server, on one setting, under one load.

use std::collections::BTreeMap;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::{Figure, Latency, Pairing, Ratio, Rounds, Spread};
use crate::tools::bench::explain::Explanation;
use crate::tools::bench::grid::Point;
use crate::tools::bench::host::Cpus;
use crate::tools::bench::load::{Outcome, histogram};
use crate::tools::bench::monitor::CacheCounts;
use crate::tools::bench::scenario::{Kind, Scenario};

/// A closed-loop generator that is busier than this was rarely waiting for the server.
const GENERATOR_BUSY_MAX: f64 = 0.9;
/// The generator fell behind if its own delay in sending, at p99, was above this and above the share below of the p99
/// that it measured.
const SEND_LAG_NS_MAX: u64 = 20_000;
const SEND_LAG_SHARE_MAX: f64 = 0.25;
/// A generator that lost its CPU for more of a run than this was not alone on the machine.
const PREEMPTED_SHARE_MAX: f64 = 0.05;
/// Churn or background traffic below this share of its rate was not the load that the scenario describes.
const SIDE_LOAD_SHARE_MIN: f64 = 0.95;
/// No run is longer than this, or shorter than a nanosecond. Within that, every rate is finite.
const SECONDS_MAX: f64 = 1e9;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Spin {
    Default,
    Off,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Warning {
    Disturbed,
    GeneratorBound,
    GeneratorLate,
    SideLoadShort,
    Overloaded,
    CutShort,
}

impl Warning {
    pub const ALL: [Self; 6] = [
        Self::Disturbed,
        Self::GeneratorBound,
        Self::GeneratorLate,
        Self::SideLoadShort,
        Self::Overloaded,
        Self::CutShort,
    ];

    pub fn text(self) -> &'static str {
        match self {
            Self::Disturbed => "other work took the generator's CPU for over 5% of a run; measure on an idle machine",
            Self::GeneratorBound => "the generator was the bottleneck, so the wall-clock rate is a lower bound",
            Self::GeneratorLate => "the generator fell behind its schedule, and its delay is a large part of the p99",
            Self::SideLoadShort => "the churn or background traffic fell short of its rate",
            Self::Overloaded => "some messages could not be sent before the timeout, so latencies are lower bounds",
            Self::CutShort => "a run filled its store and ended early; raise --store-max to measure for longer",
        }
    }
}

/// Results of earlier versions are read into this too, so a new field needs a default.
#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    pub setup_s: f64,
    pub elapsed_s: f64,
    pub delivered: u64,
    pub background_delivered: u64,
    pub churn_pairs: u64,
    pub server_cpu_s: Option<f64>,
    pub resident_bytes: Option<u64>,
    pub peak_bytes: Option<u64>,
    pub generator_busy: f64,
    pub generator_preempted: f64,
    pub latency: Option<Latency>,
    #[serde(flatten)]
    pub caches: Option<CacheCounts>,
    pub gave_up: bool,
    pub cut_short: bool,
}

impl Run {
    pub(super) fn is_plausible(&self) -> bool {
        let is_time = |seconds: f64| (1e-9..SECONDS_MAX).contains(&seconds);
        is_time(self.elapsed_s) && self.server_cpu_s.is_none_or(|seconds| seconds == 0.0 || is_time(seconds))
    }
}

/// The latency of the messages due in one interval.
#[derive(Clone, Serialize, Deserialize)]
pub struct IntervalLatency {
    /// Measured time before it, with the runs laid end to end.
    pub at_s: f64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub max_ns: u64,
}

impl IntervalLatency {
    pub(super) fn is_plausible(&self) -> bool {
        (0.0..SECONDS_MAX).contains(&self.at_s)
    }
}

#[derive(Default, Serialize)]
pub struct Summary {
    pub msgs_per_s: Option<Spread>,
    pub msgs_per_cpu_s: Option<Spread>,
    pub restart_ns: Option<Spread>,
    /// In cores.
    pub server_cpu: Option<Spread>,
    pub resident_bytes: Option<Spread>,
    pub peak_bytes: Option<Spread>,
    pub generator_busy: Option<Spread>,
    pub setup_s: Option<Spread>,
    /// Of all runs' messages together.
    pub latency: Option<Latency>,
    pub p99_ns_by_run: Option<Spread>,
    pub send_lag_p99_ns: Option<u64>,
    pub l1_hit_rate: Option<Spread>,
    pub warnings: Vec<Warning>,
}

#[derive(Serialize)]
pub struct Case {
    pub server: String,
    pub spin: Spin,
    /// Its point in the grid.
    #[serde(skip_serializing_if = "Point::is_empty")]
    pub settings: Point,
    pub rate: Option<u64>,
    pub shards: Option<usize>,
    pub server_cpus: Option<Cpus>,
    /// Why a run failed. Such a case has no summary.
    pub error: Option<String>,
    #[serde(flatten)]
    pub summary: Summary,
    /// To the peer's figures under the same load.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub ratios: BTreeMap<Figure, Ratio>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub explanation: Option<Explanation>,
    pub runs: Vec<Run>,
    pub timeline: Vec<IntervalLatency>,
    #[serde(skip)]
    rounds: Rounds,
    #[serde(skip)]
    load: Scenario,
    #[serde(skip)]
    latencies: Histogram<u64>,
    #[serde(skip)]
    send_lags: Histogram<u64>,
}

impl Case {
    pub fn new(server: &str, spin: Spin, load: &Scenario, server_cpus: Option<Cpus>) -> Self {
        Self {
            server: server.into(),
            spin,
            settings: Point::default(),
            explanation: None,
            rate: load.rate,
            shards: load.shards,
            server_cpus,
            error: None,
            summary: Summary::default(),
            ratios: BTreeMap::new(),
            runs: Vec::new(),
            timeline: Vec::new(),
            rounds: Rounds::Current,
            load: load.clone(),
            latencies: histogram(),
            send_lags: histogram(),
        }
    }

    pub fn at(self, settings: Point) -> Self {
        Self { settings, ..self }
    }

    pub fn label(&self) -> String {
        match self.spin {
            _ if !self.settings.is_empty() => format!("{} ({})", self.server, self.settings),
            Spin::Default => self.server.clone(),
            Spin::Off => format!("{} (spin 0)", self.server),
        }
    }

    pub fn has_load_of(&self, other: &Self) -> bool {
        self.has_step_of(other) && self.settings.of_load() == other.settings.of_load()
    }

    /// Whether both are at the same step of a sweep, wherever they are in a grid.
    pub fn has_step_of(&self, other: &Self) -> bool {
        (self.rate, self.shards) == (other.rate, other.shards)
    }

    pub fn load(&self) -> &Scenario {
        &self.load
    }

    pub fn pairing_with(&self, other: &Self) -> Pairing {
        if self.rounds == other.rounds { Pairing::Paired } else { Pairing::Unpaired }
    }

    /// Takes on saved runs, and sums up what can be without their histograms.
    pub(super) fn restore(&mut self, rounds: Rounds, runs: Vec<Run>) {
        self.rounds = rounds;
        self.runs = runs;
        self.summary = self.summarize();
    }

    pub fn fail(&mut self, error: String) {
        self.error = Some(error);
        (self.summary, self.explanation) = (Summary::default(), None);
    }

    pub fn add(&mut self, outcome: &Outcome) {
        let mut latencies = histogram();
        let earlier_ns = self.runs.len() as u64 * self.load.duration.0;
        for (interval, index) in outcome.intervals.iter().zip(0..).filter(|(interval, _)| !interval.is_empty()) {
            latencies += interval;
            self.timeline.push(IntervalLatency {
                at_s: (earlier_ns + index * outcome.interval_ns) as f64 / 1e9,
                p50_ns: interval.value_at_quantile(0.5),
                p99_ns: interval.value_at_quantile(0.99),
                max_ns: interval.max(),
            });
        }
        self.latencies += &latencies;
        self.send_lags += &outcome.send_lag;
        self.runs.push(Run {
            setup_s: outcome.setup.as_secs_f64(),
            elapsed_s: outcome.elapsed_ns as f64 / 1e9,
            delivered: outcome.counts.delivered,
            background_delivered: outcome.counts.background_delivered,
            churn_pairs: outcome.counts.churn_pairs,
            server_cpu_s: outcome.server.map(|(cpu_ns, _)| cpu_ns as f64 / 1e9),
            resident_bytes: outcome.server.map(|(_, memory)| memory.resident_bytes),
            peak_bytes: outcome.server.map(|(_, memory)| memory.peak_bytes),
            generator_busy: outcome.generator_busy,
            generator_preempted: outcome.generator_preempted,
            latency: Latency::of(&latencies),
            caches: outcome.caches,
            gave_up: outcome.gave_up,
            cut_short: outcome.was_cut_short,
        });
        self.summary = self.summarize();
        self.summary.warnings = Warning::ALL.into_iter().filter(|&warning| self.deserves(warning)).collect();
    }

    fn spread(&self, figure: impl Fn(&Run) -> Option<f64>) -> Option<Spread> {
        Spread::of(self.runs.iter().filter_map(figure))
    }

    fn summarize(&self) -> Summary {
        let is_restart = self.load.kind == Kind::Restart;
        let rate = |run: &Run, seconds: f64| (!is_restart && seconds > 0.0).then(|| run.delivered as f64 / seconds);
        Summary {
            msgs_per_s: self.spread(|run| rate(run, run.elapsed_s)),
            msgs_per_cpu_s: self.spread(|run| rate(run, run.server_cpu_s?)),
            restart_ns: self.spread(|run| is_restart.then(|| (run.elapsed_s * 1e9).round())),
            server_cpu: self.spread(|run| Some(run.server_cpu_s? / run.elapsed_s)),
            resident_bytes: self.spread(|run| Some(run.resident_bytes? as f64)),
            peak_bytes: self.spread(|run| Some(run.peak_bytes? as f64)),
            generator_busy: self.spread(|run| Some(run.generator_busy)),
            setup_s: self.spread(|run| Some(run.setup_s)),
            latency: Latency::of(&self.latencies),
            p99_ns_by_run: self.spread(|run| Some(run.latency.as_ref()?.p99_ns as f64)),
            send_lag_p99_ns: (!self.send_lags.is_empty()).then(|| self.send_lags.value_at_quantile(0.99)),
            l1_hit_rate: self.spread(|run| run.caches?.hit_rate()),
            warnings: Vec::new(),
        }
    }

    fn deserves(&self, warning: Warning) -> bool {
        let Summary { generator_busy, latency, send_lag_p99_ns, .. } = &self.summary;
        let falls_short = |count: fn(&Run) -> u64, rate: u64| {
            let achieved = self.spread(|run| Some(count(run) as f64 / run.elapsed_s));
            achieved.is_some_and(|achieved| achieved.median < SIDE_LOAD_SHARE_MIN * rate as f64)
        };
        match warning {
            Warning::Disturbed => self.runs.iter().any(|run| run.generator_preempted > PREEMPTED_SHARE_MAX),
            Warning::GeneratorBound => {
                self.rate.is_none() && generator_busy.is_some_and(|busy| busy.median > GENERATOR_BUSY_MAX)
            }
            Warning::GeneratorLate => send_lag_p99_ns.zip(latency.as_ref()).is_some_and(|(lag_ns, latency)| {
                lag_ns > SEND_LAG_NS_MAX && lag_ns as f64 > SEND_LAG_SHARE_MAX * latency.p99_ns as f64
            }),
            Warning::SideLoadShort => {
                let background_rate = self.load.background.as_ref().map_or(0, |background| background.rate);
                falls_short(|run| run.churn_pairs, self.load.churn)
                    || falls_short(|run| run.background_delivered, background_rate)
            }
            Warning::Overloaded => self.runs.iter().any(|run| run.gave_up),
            Warning::CutShort => self.runs.iter().any(|run| run.cut_short),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;
    use crate::tools::bench::host::Memory;
    use crate::tools::bench::load::{Counts, JoinKeys};

    /// A run of one second, with latencies given as pairs of nanoseconds and how many messages took them.
    pub fn outcome(delivered: u64, cpu_ns: u64, latencies: &[(u64, u64)]) -> Outcome {
        let mut interval = histogram();
        latencies.iter().for_each(|&(value, count)| interval.record_n(value, count).unwrap());
        Outcome {
            setup: Duration::ZERO,
            began: SystemTime::UNIX_EPOCH,
            elapsed_ns: 1_000_000_000,
            counts: Counts { delivered, ..Counts::default() },
            server: Some((cpu_ns, Memory { resident_bytes: 1, peak_bytes: 1 })),
            generator_busy: 0.5,
            generator_preempted: 0.0,
            interval_ns: 1_000_000_000,
            intervals: vec![interval],
            send_lag: histogram(),
            samples: Vec::new(),
            join_keys: JoinKeys::default(),
            caches: None,
            gave_up: false,
            was_cut_short: false,
        }
    }

    fn case_of(load: &Scenario, outcomes: &[Outcome]) -> Case {
        let mut case = Case::new("a", Spin::Default, load, None);
        outcomes.iter().for_each(|outcome| case.add(outcome));
        case
    }

    #[test]
    fn percentiles_come_from_the_merged_histogram() {
        let runs = [outcome(0, 1, &[(10, 100)]), outcome(0, 1, &[(10, 100)]), outcome(0, 1, &[(10, 90), (1000, 10)])];
        let summary = case_of(&Scenario::default(), &runs).summary;
        assert_eq!(summary.latency.unwrap().p99_ns, 1000);
        assert_eq!(summary.p99_ns_by_run, Some(Spread { median: 10.0, min: 10.0, max: 1000.0 }));
    }

    #[test]
    fn the_generators_shortcomings_are_flagged() {
        let warnings = |load: &Scenario, outcome| case_of(load, &[outcome]).summary.warnings;
        let (closed, open) = (Scenario::default(), Scenario { rate: Some(5), ..Scenario::default() });
        assert_eq!(warnings(&closed, outcome(5, 1, &[])), []);
        assert_eq!(
            warnings(&closed, Outcome { generator_busy: 0.97, ..outcome(5, 1, &[]) }),
            [Warning::GeneratorBound]
        );
        assert_eq!(warnings(&Scenario { churn: 10, ..closed }, outcome(5, 1, &[])), [Warning::SideLoadShort]);
        assert_eq!(warnings(&open, Outcome { generator_preempted: 0.3, ..outcome(5, 1, &[]) }), [Warning::Disturbed]);
        let mut late = outcome(5, 1, &[(900_000, 5)]);
        late.send_lag.record(800_000).unwrap();
        assert_eq!(warnings(&open, late), [Warning::GeneratorLate]);
    }
}
