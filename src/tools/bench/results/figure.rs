//! The figures by which servers are compared.

use serde::Serialize;

use super::case::Run;
use super::{Case, Ratio, ScenarioReport};
use crate::tools::bench::scenario::Measure;

/// A figure that can have a target.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Figure {
    Throughput,
    WallClock,
    P50,
    P99,
    Restart,
    Memory,
    Cpu,
}

impl Figure {
    /// Those that get a ratio to the peer in a scenario with this measure.
    pub fn compared(measure: Measure) -> &'static [Self] {
        match measure {
            Measure::Throughput | Measure::Stream => &[Self::Throughput, Self::WallClock],
            Measure::Latency => &[Self::P50, Self::P99],
            Measure::Footprint => &[Self::Memory],
            Measure::Restart => &[Self::Restart],
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Throughput => "msgs per CPU second",
            Self::WallClock => "msgs per second",
            Self::P50 => "p50 latency",
            Self::P99 => "p99 latency",
            Self::Restart => "time to restart",
            Self::Memory => "resident memory",
            Self::Cpu => "CPU use",
        }
    }

    pub fn more_is_better(self) -> bool {
        matches!(self, Self::Throughput | Self::WallClock)
    }

    /// The figure of the server whose case on default settings is `case`.
    pub fn read(self, scenario: &ScenarioReport, case: &Case) -> Option<f64> {
        let summary = &self.source(scenario, case).summary;
        Some(match self {
            Self::Throughput => summary.msgs_per_cpu_s?.median,
            Self::WallClock => summary.msgs_per_s?.median,
            Self::P50 => summary.latency.as_ref()?.p50_ns as f64,
            Self::P99 => summary.latency.as_ref()?.p99_ns as f64,
            Self::Restart => summary.restart_ns?.median,
            Self::Memory => summary.resident_bytes?.median,
            Self::Cpu => summary.server_cpu?.median,
        })
    }

    /// The figure as a multiple of the server `other`'s under the same load.
    pub fn ratio(self, scenario: &ScenarioReport, case: &Case, other: &str) -> Option<Ratio> {
        let counterpart = scenario.counterpart(case, other)?;
        let value = self.read(scenario, case)? / self.read(scenario, counterpart).filter(|&figure| figure > 0.0)?;
        let by_run = |case| -> Vec<f64> {
            self.source(scenario, case).runs.iter().filter_map(|run| self.read_run(run)).collect()
        };
        Some(Ratio::new(value, &by_run(case), &by_run(counterpart), case.pairing_with(counterpart)))
    }

    /// The case whose runs give this figure for `case`.
    fn source<'a>(self, scenario: &'a ScenarioReport, case: &'a Case) -> &'a Case {
        if self == Self::Throughput { scenario.without_spin(case) } else { case }
    }

    fn read_run(self, run: &Run) -> Option<f64> {
        Some(match self {
            Self::Throughput => run.delivered as f64 / run.server_cpu_s?,
            Self::WallClock => run.delivered as f64 / run.elapsed_s,
            Self::P50 => run.latency.as_ref()?.p50_ns as f64,
            Self::P99 => run.latency.as_ref()?.p99_ns as f64,
            Self::Restart => run.elapsed_s * 1e9,
            Self::Memory => run.resident_bytes? as f64,
            Self::Cpu => run.server_cpu_s? / run.elapsed_s,
        })
    }
}
