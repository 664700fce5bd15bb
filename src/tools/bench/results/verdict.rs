//! Holds a scenario's figures against its targets.

use serde::Serialize;

use super::{Case, ScenarioReport, Spin};
use crate::tools::bench::grid::Point;

/// A figure that can have a target.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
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
    /// The figure of the server whose case on default settings is `case`.
    pub fn read(self, scenario: &ScenarioReport, case: &Case) -> Option<f64> {
        let summary = &case.summary;
        Some(match self {
            Self::Throughput => scenario.without_spin(case).summary.msgs_per_cpu_s?.median,
            Self::WallClock => summary.msgs_per_s?.median,
            Self::P50 => summary.latency.as_ref()?.p50_ns as f64,
            Self::P99 => summary.latency.as_ref()?.p99_ns as f64,
            Self::Restart => summary.restart_ns?.median,
            Self::Memory => summary.resident_bytes?.median,
            Self::Cpu => summary.server_cpu?.median,
        })
    }

    /// The figure as a multiple of `peer`'s under the same load.
    pub fn ratio(self, scenario: &ScenarioReport, case: &Case, peer: Option<&str>) -> Option<f64> {
        let peers = self.read(scenario, scenario.counterpart(case, peer?)?).filter(|&figure| figure > 0.0)?;
        Some(self.read(scenario, case)? / peers)
    }

    pub fn more_is_better(self) -> bool {
        matches!(self, Self::Throughput | Self::WallClock)
    }
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Verdict {
    pub figure: Figure,
    /// Absent if a run failed or was left out, which misses the target.
    pub measured: Option<f64>,
    pub peer: Option<f64>,
    /// Present if the ratio is to the subject's own figure without TLS and permissions, and not to the peer's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unsecured: Option<Option<f64>>,
    pub ratio: Option<f64>,
    /// A bound on the ratio; for CPU use, on the figure itself.
    pub target: f64,
    pub met: bool,
}

/// The highest rate of a sweep whose p99 was within the bound, if any was.
#[derive(Debug, PartialEq, Serialize)]
pub struct HeldRate {
    pub server: String,
    pub spin: Spin,
    #[serde(skip_serializing_if = "Point::is_empty")]
    pub settings: Point,
    pub rate: Option<u64>,
}

pub fn judge(scenario: &ScenarioReport, subject: &str, peer: &str) -> Vec<Verdict> {
    let case_of = |server: &str| scenario.defaults().find(|case| case.server == server);
    let verdict = |figure: Figure, target: f64| {
        let read = |server| figure.read(scenario, case_of(server)?);
        let ratio =
            case_of(subject).filter(|_| figure != Figure::Cpu).and_then(|c| figure.ratio(scenario, c, Some(peer)));
        let judged = if figure == Figure::Cpu { read(subject) } else { ratio };
        let met = judged.is_some_and(|value| if figure.more_is_better() { value >= target } else { value <= target });
        Verdict { figure, measured: read(subject), peer: read(peer), unsecured: None, ratio, target, met }
    };
    let target = scenario.settings.target;
    [
        (Figure::Throughput, target.throughput),
        (Figure::WallClock, target.wall_clock),
        (Figure::P50, target.p50),
        (Figure::P99, target.p99),
        (Figure::Restart, target.restart),
        (Figure::Memory, target.memory),
        (Figure::Cpu, target.cpu),
    ]
    .into_iter()
    .filter_map(|(figure, target)| Some(verdict(figure, target?)))
    .collect()
}

/// Holds the subject against itself: how much of its rates does it keep under the scenario's TLS and permissions?
pub fn judge_cost(scenario: &ScenarioReport, subject: &str, control: &str) -> Vec<Verdict> {
    let Some(target) = scenario.settings.target.kept else { return Vec::new() };
    let case_of = |server: &str| scenario.defaults().find(|case| case.server == server);
    let verdict = |figure: Figure| {
        let read = |server| figure.read(scenario, case_of(server)?);
        let ratio = case_of(subject).and_then(|case| figure.ratio(scenario, case, Some(control)));
        let met = ratio.is_some_and(|ratio| ratio >= target);
        Verdict { figure, measured: read(subject), peer: None, unsecured: Some(read(control)), ratio, target, met }
    };
    [Figure::Throughput, Figure::WallClock].map(verdict).into()
}

pub fn held_rates(scenario: &ScenarioReport) -> Vec<HeldRate> {
    let Some(bound) = scenario.settings.sweep.p99 else { return Vec::new() };
    let holds = |case: &&&Case| {
        case.summary.latency.as_ref().is_some_and(|latency| latency.p99_ns <= bound.0)
            && case.runs.iter().all(|run| !run.gave_up)
    };
    let held = |cases: Vec<&Case>| HeldRate {
        server: cases[0].server.clone(),
        spin: cases[0].spin,
        settings: cases[0].settings.clone(),
        rate: cases.iter().filter(holds).filter_map(|case| case.rate).max(),
    };
    scenario.series().into_iter().map(held).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::bench::load::Outcome;
    use crate::tools::bench::results::case::tests::outcome;
    use crate::tools::bench::scenario::{Scenario, load};

    fn case(server: &str, spin: Spin, load: &Scenario, outcome: Outcome) -> Case {
        let mut case = Case::new(server, spin, load, None);
        case.add(&outcome);
        case
    }

    #[test]
    fn cpu_time_is_judged_without_spin_and_wall_clock_with_it() {
        let small = load("small").unwrap();
        let cases = vec![
            case("ours", Spin::Default, &small, outcome(700, 1_000_000_000, &[])),
            case("ours", Spin::Off, &small, outcome(500, 500_000_000, &[])),
            case("peer", Spin::Default, &small, outcome(100, 1_000_000_000, &[])),
        ];
        let mut report = ScenarioReport::new(&small, cases, Vec::new(), &[]);
        let judged = |report: &_| judge(report, "ours", "peer").iter().map(|v| (v.ratio, v.met)).collect::<Vec<_>>();
        assert_eq!(judged(&report), [(Some(10.0), true), (Some(7.0), false)]);
        report.cases[1].fail("lost".into());
        assert_eq!(judged(&report)[0], (None, false));
    }

    #[test]
    fn what_permissions_cost_is_judged_against_the_same_server_without_them() {
        let load = load("medium-permissions").unwrap();
        let cases = [("ours", 900, 1_500_000_000), ("peer", 100, 1_000_000_000), ("control", 1000, 1_000_000_000)];
        let cases = cases.map(|(name, msgs, cpu_ns)| case(name, Spin::Default, &load, outcome(msgs, cpu_ns, &[])));
        let verdicts = judge_cost(&ScenarioReport::new(&load, cases.into(), Vec::new(), &[]), "ours", "control");
        assert_eq!(
            verdicts.iter().map(|v| (v.ratio, v.met)).collect::<Vec<_>>(),
            [(Some(0.6), false), (Some(0.9), true)]
        );
    }

    #[test]
    fn a_sweep_names_the_highest_rate_within_its_bound() {
        let sweep = load("sweep").unwrap();
        let points = sweep.points();
        let cases = [50_000, 900_000, 1_100_000].iter().zip(&points);
        let cases = cases.map(|(&ns, point)| case("a", Spin::Default, point, outcome(1, 1, &[(ns, 100)]))).collect();
        assert_eq!(ScenarioReport::new(&sweep, cases, Vec::new(), &[]).held_rates[0].rate, points[1].rate);
    }
}
