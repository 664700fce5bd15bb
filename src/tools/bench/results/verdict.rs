//! Holds a scenario's figures against its targets.

use serde::Serialize;

use super::{Case, Figure, Interval, ScenarioReport, Spin};
use crate::tools::bench::grid::Point;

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
    /// Of the ratio.
    pub interval: Option<Interval>,
    /// A bound on the ratio; for CPU use, on the figure itself.
    pub target: f64,
    pub met: bool,
}

impl Verdict {
    /// Whether the target lies in the ratio's interval, so that other runs may well give the other verdict.
    pub fn is_within_noise(&self) -> bool {
        self.interval.is_some_and(|interval| interval.contains(self.target))
    }
}

/// How far up a sweep a server kept its p99 within the bound.
#[derive(Debug, PartialEq, Serialize)]
pub struct HeldRate {
    pub server: String,
    pub spin: Spin,
    #[serde(skip_serializing_if = "Point::is_empty")]
    pub settings: Point,
    /// The last rate before the first that failed or exceeded the bound; absent if that was the lowest.
    pub rate: Option<u64>,
    /// Rates above that first one which were within the bound again.
    pub passed_above: Vec<u64>,
}

pub fn judge(scenario: &ScenarioReport, subject: &str, peer: &str) -> Vec<Verdict> {
    let case_of = |server: &str| scenario.defaults().find(|case| case.server == server);
    let verdict = |figure: Figure, target: f64| {
        let read = |server| figure.read(scenario, case_of(server)?);
        let ratio = case_of(subject).filter(|_| figure != Figure::Cpu).and_then(|c| figure.ratio(scenario, c, peer));
        let interval = ratio.and_then(|ratio| ratio.interval);
        let ratio = ratio.map(|ratio| ratio.value);
        let judged = if figure == Figure::Cpu { read(subject) } else { ratio };
        let met = judged.is_some_and(|value| if figure.more_is_better() { value >= target } else { value <= target });
        Verdict { figure, measured: read(subject), peer: read(peer), unsecured: None, ratio, interval, target, met }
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
        let ratio = case_of(subject).and_then(|case| figure.ratio(scenario, case, control));
        let interval = ratio.and_then(|ratio| ratio.interval);
        let ratio = ratio.map(|ratio| ratio.value);
        let met = ratio.is_some_and(|ratio| ratio >= target);
        Verdict {
            figure,
            measured: read(subject),
            peer: None,
            unsecured: Some(read(control)),
            ratio,
            interval,
            target,
            met,
        }
    };
    [Figure::Throughput, Figure::WallClock].map(verdict).into()
}

pub fn held_rates(scenario: &ScenarioReport) -> Vec<HeldRate> {
    let Some(bound) = scenario.settings.sweep.p99 else { return Vec::new() };
    // A case that failed has no latency.
    let holds = |case: &&Case| {
        case.summary.latency.as_ref().is_some_and(|latency| latency.p99_ns <= bound.0)
            && case.runs.iter().all(|run| !run.gave_up)
    };
    let held = |first: &Case| {
        // The rates of a sweep rise.
        let mut steps = scenario.cases.iter().filter(|case| case.label() == first.label());
        let rate = steps.by_ref().take_while(holds).last().and_then(|case| case.rate);
        let passed_above = steps.filter(holds).filter_map(|case| case.rate).collect();
        HeldRate {
            server: first.server.clone(),
            spin: first.spin,
            settings: first.settings.clone(),
            rate,
            passed_above,
        }
    };
    scenario.series().into_iter().map(|cases| held(cases[0])).collect()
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
            case("ours", Spin::Off, &small, outcome(750, 500_000_000, &[])),
            case("peer", Spin::Default, &small, outcome(100, 1_000_000_000, &[])),
        ];
        let mut report = ScenarioReport::new(&small, cases, Vec::new(), &[]);
        let judged = |report: &_| judge(report, "ours", "peer").iter().map(|v| (v.ratio, v.met)).collect::<Vec<_>>();
        assert_eq!(judged(&report), [(Some(15.0), true), (Some(7.0), false)]);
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
    fn a_sweep_is_held_up_to_its_first_rate_that_fails_or_exceeds_the_bound() {
        const WITHIN: Option<u64> = Some(900_000);
        const BEYOND: Option<u64> = Some(1_100_000);
        const FAILED: Option<u64> = None;
        let sweep = load("sweep").unwrap();
        let rates = &sweep.sweep.rates;
        let held = |p99s: [Option<u64>; 3]| {
            let cases = p99s.into_iter().zip(sweep.points()).map(|(p99_ns, point)| {
                let mut case = case("a", Spin::Default, &point, outcome(1, 1, &[(p99_ns.unwrap_or(1), 100)]));
                if p99_ns.is_none() {
                    case.fail("lost".into());
                }
                case
            });
            let held = ScenarioReport::new(&sweep, cases.collect(), Vec::new(), &[]).held_rates.remove(0);
            (held.rate, held.passed_above)
        };
        assert_eq!(held([WITHIN, WITHIN, BEYOND]), (Some(rates[1]), vec![]));
        assert_eq!(held([WITHIN, BEYOND, WITHIN]), (Some(rates[0]), vec![rates[2]]));
        assert_eq!(held([WITHIN, FAILED, WITHIN]), (Some(rates[0]), vec![rates[2]]));
        assert_eq!(held([FAILED, WITHIN, WITHIN]), (None, vec![rates[1], rates[2]]));
    }

    #[test]
    fn a_target_inside_the_interval_is_within_noise() {
        let load = load("js-one").unwrap();
        let runs = |server, delivered: [u64; 3]| {
            let mut case = Case::new(server, Spin::Default, &load, None);
            delivered.into_iter().for_each(|count| case.add(&outcome(count, 1, &[])));
            case
        };
        let judged = |ours| {
            let cases = vec![runs("ours", ours), runs("peer", [100, 100, 100])];
            let verdict = judge(&ScenarioReport::new(&load, cases, Vec::new(), &[]), "ours", "peer").remove(0);
            (verdict.met, verdict.is_within_noise())
        };
        assert_eq!(judged([110, 125, 140]), (true, true));
        assert_eq!(judged([199, 200, 201]), (true, false));
        assert_eq!(judged([99, 100, 101]), (false, false));
    }
}
