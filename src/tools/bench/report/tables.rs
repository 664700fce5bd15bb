//! Which figures go in which table.

use super::table::{MET, MISSED, Table, figures, words};
use super::{grid, stream_tables};
use crate::tools::bench::results::{
    Case, Figure, Interval, Latency, Ratio, Report, ScenarioReport, ServerKind, Spread, Verdict,
};
use crate::tools::bench::scenario::Measure;
use crate::tools::bench::units::{digits, show_bytes, show_count, show_nanos, show_percent, show_ratio};

/// Every table but the targets and the explanations.
pub fn all(report: &Report) -> Vec<Table> {
    if !report.grid.is_empty() {
        let grids = report.scenarios.iter().flat_map(|s| [grid::table(report, s), held_rates(s)]);
        return grids.chain([stream_tables::disk(report), jitter(report)]).flatten().collect();
    }
    let latencies = report.measuring(Measure::Latency).flat_map(|s| [latency(report, s), held_rates(s)]);
    let streams = [stream_tables::throughput(report), stream_tables::restart(report), stream_tables::disk(report)];
    let rest = [footprint(report)].into_iter().chain(streams).chain([jitter(report)]);
    [throughput(report)].into_iter().chain(latencies).chain(rest).flatten().collect()
}

fn cell(value: Option<f64>, show: fn(f64) -> String) -> String {
    value.map(show).unwrap_or_default()
}

pub fn median(spread: Option<Spread>, show: fn(f64) -> String) -> String {
    cell(spread.map(|spread| spread.median), show)
}

/// The lowest and the highest run.
pub fn range(case: &Case, spread: Option<Spread>, show: fn(f64) -> String) -> String {
    spread.filter(|_| case.runs.len() > 1).map(|s| format!("{} – {}", show(s.min), show(s.max))).unwrap_or_default()
}

/// The ratio to the peer, with its interval, and marked if it is within noise.
pub fn ratio(case: &Case, figure: Figure) -> String {
    let show = |ratio: &Ratio| {
        format!("{}{}", if ratio.is_within_noise() { "~" } else { "" }, with_interval(ratio.value, ratio.interval))
    };
    case.ratios.get(&figure).map(show).unwrap_or_default()
}

fn with_interval(ratio: f64, interval: Option<Interval>) -> String {
    // Two runs that lie far apart give bounds of many digits.
    let show = |bound: f64| if (1e-3..1e4).contains(&bound) { digits(bound) } else { format!("{bound:.0e}") };
    let interval = interval.map(|Interval { low, high, .. }| format!(" ({}–{})", show(low), show(high)));
    show_ratio(ratio) + &interval.unwrap_or_default()
}

pub fn ratios_legend(report: &Report) -> String {
    let legend = |peer| format!(" Ratios are to {peer}, with their 95% confidence intervals in brackets.");
    report.label_of(ServerKind::Peer).map(legend).unwrap_or_default()
}

pub fn setup_time(case: &Case) -> String {
    median(case.summary.setup_s, |seconds| show_nanos(seconds * 1e9))
}

/// The scenario's name, with the step of its sweep of shards.
pub fn load_name(scenario: &ScenarioReport, case: &Case) -> String {
    match case.shards.filter(|_| !scenario.settings.sweep.shards.is_empty()) {
        Some(1) => format!("{}, 1 shard", scenario.name),
        Some(shards) => format!("{}, {shards} shards", scenario.name),
        None => scenario.name.clone(),
    }
}

/// The step of the scenario's sweep; empty if it has none.
pub fn step_name(scenario: &ScenarioReport, case: &Case) -> String {
    let sweep = &scenario.settings.sweep;
    match (case.rate, case.shards) {
        (Some(rate), _) if !sweep.rates.is_empty() => format!("{}/s", show_count(rate as f64)),
        (_, Some(1)) if !sweep.shards.is_empty() => "1 shard".into(),
        (_, Some(shards)) if !sweep.shards.is_empty() => format!("{shards} shards"),
        _ => String::new(),
    }
}

/// The case's label, with that step.
pub fn case_name(scenario: &ScenarioReport, case: &Case) -> String {
    match step_name(scenario, case) {
        step if step.is_empty() => case.label(),
        step => {
            format!("{} {} {step}", case.label(), if scenario.settings.sweep.rates.is_empty() { "on" } else { "at" })
        }
    }
}

pub fn targets(report: &Report) -> Option<Table> {
    let (subject, peer) = report.label_of(ServerKind::Subject).zip(report.label_of(ServerKind::Peer))?;
    let row = |scenario: &ScenarioReport, verdict: &Verdict| {
        let name = verdict.figure.name();
        let show = match verdict.figure {
            Figure::Throughput | Figure::WallClock => show_count,
            Figure::P50 | Figure::P99 | Figure::Restart => show_nanos,
            Figure::Memory => show_bytes,
            Figure::Cpu => show_percent,
        };
        let result = match verdict.met {
            true => MET,
            false if scenario.lacks_figure(verdict) => "not measured",
            false => MISSED,
        };
        let sign = if verdict.figure.more_is_better() { '≥' } else { '≤' };
        let bound = if verdict.figure == Figure::Cpu { show_percent } else { show_ratio }(verdict.target);
        vec![
            scenario.name.clone(),
            match verdict.unsecured {
                Some(own) => format!("{name}, of its own {} unsecured", own.map_or("rate".into(), show)),
                None => name.into(),
            },
            cell(verdict.measured, show),
            cell(verdict.peer, show),
            verdict.ratio.map(|ratio| with_interval(ratio, verdict.interval)).unwrap_or_default(),
            format!("{sign} {bound}"),
            if verdict.is_within_noise() { format!("{result} (within noise)") } else { result.into() },
        ]
    };
    let verdicts = || report.scenarios.iter().flat_map(|s| s.verdicts.iter().map(move |verdict| (s, verdict)));
    let met = verdicts().filter(|(_, verdict)| verdict.met).count();
    Table::new(
        &format!("Targets: {met} of {} met", verdicts().count()),
        "Messages per CPU second are measured without spinning, and everything else on default settings. A result is \
         within noise if the target lies in the ratio's 95% confidence interval, which is in brackets.",
        vec![
            words("Scenario"),
            words("Figure"),
            figures(subject),
            figures(peer),
            figures("Ratio"),
            figures("Target"),
            words("Result"),
        ],
        verdicts().map(|(scenario, verdict)| row(scenario, verdict)).collect(),
    )
}

pub fn throughput(report: &Report) -> Option<Table> {
    let row = |scenario: &ScenarioReport, case: &Case| {
        let (summary, unspun) = (&case.summary, scenario.without_spin(case));
        vec![
            load_name(scenario, case),
            case.server.clone(),
            median(unspun.summary.msgs_per_cpu_s, show_count),
            range(unspun, unspun.summary.msgs_per_cpu_s, show_count),
            ratio(case, Figure::Throughput),
            median(summary.msgs_per_s, show_count),
            range(case, summary.msgs_per_s, show_count),
            ratio(case, Figure::WallClock),
            median(summary.server_cpu, show_percent),
            median(summary.peak_bytes, show_bytes),
            median(summary.generator_busy, show_percent),
            setup_time(case),
        ]
    };
    let headings =
        ["Msgs/CPU s", "Range", "Ratio", "Msgs/s", "Range", "Ratio", "CPU", "Peak RSS", "Generator", "Setup"];
    Table::new(
        "Throughput",
        &format!(
            "Messages delivered, as the median and range of the runs: per second of server CPU without spinning, then \
             per second of wall clock on default settings, with the server's CPU use and peak memory, how busy the \
             generator was, and the time taken to connect and subscribe.{}",
            ratios_legend(report)
        ),
        [words("Scenario"), words("Server")].into_iter().chain(headings.map(figures)).collect(),
        report.measuring(Measure::Throughput).flat_map(|s| s.defaults().map(|case| row(s, case))).collect(),
    )
}

const PERCENTILES: [&str; 5] = ["p50", "p99", "p99.9", "p99.99", "Max"];

fn percentiles(latency: Option<&Latency>) -> [String; 5] {
    latency
        .map(|l| [l.p50_ns, l.p99_ns, l.p999_ns, l.p9999_ns, l.max_ns].map(|ns| show_nanos(ns as f64)))
        .unwrap_or_default()
}

pub fn latency(report: &Report, scenario: &ScenarioReport) -> Option<Table> {
    let row = |case: &Case| {
        let summary = &case.summary;
        let offered = format!("{}/s", show_count(case.rate.unwrap_or(0) as f64));
        let shards = case.shards.filter(|_| !scenario.settings.sweep.shards.is_empty());
        let load = shards.map_or(offered.clone(), |shards| format!("{offered}, shards: {shards}"));
        let rest = [
            median(summary.p99_ns_by_run.filter(|_| case.runs.len() > 1), show_nanos),
            range(case, summary.p99_ns_by_run, show_nanos),
            ratio(case, Figure::P50),
            ratio(case, Figure::P99),
            median(summary.server_cpu, show_percent),
            median(summary.peak_bytes, show_bytes),
            cell(summary.send_lag_p99_ns.map(|ns| ns as f64), show_nanos),
        ];
        [load, case.label()].into_iter().chain(percentiles(summary.latency.as_ref())).chain(rest).collect()
    };
    let rest = ["Run p99", "Range", "p50 ratio", "p99 ratio", "CPU", "Peak RSS", "Send lag"];
    Table::new(
        &format!("Latency: {}", scenario.name),
        &format!(
            "From when each message was due until it arrived, over the merged histograms of all runs. Run p99 is the \
             median of the single runs' p99. Send lag is the generator's own delay at p99, which the latencies include.{}",
            ratios_legend(report)
        ),
        [words("Load"), words("Server")].into_iter().chain(PERCENTILES.into_iter().chain(rest).map(figures)).collect(),
        scenario.cases.iter().filter(|case| case.error.is_none()).map(row).collect(),
    )
}

pub fn held_rates(scenario: &ScenarioReport) -> Option<Table> {
    let (bound, top) = (scenario.settings.sweep.p99?, scenario.settings.sweep.rates.last().copied());
    let rows = scenario.held_rates.iter().zip(scenario.series()).map(|(held, cases)| {
        let more = if held.rate == top { " or more" } else { "" };
        let show = |&rate: &u64| format!("{}/s", show_count(rate as f64));
        vec![
            cases[0].label(),
            held.rate.as_ref().map_or("none".into(), |rate| show(rate) + more),
            held.passed_above.iter().map(show).collect::<Vec<_>>().join(", "),
        ]
    });
    Table::new(
        &format!("Highest rate with p99 within {}: {}", show_nanos(bound.0 as f64), scenario.name),
        "The highest rate of the sweep that passed, as did every lower one. A rate that passed above one that did not \
         points to a stall or a noisy machine.",
        vec![words("Server"), figures("Rate"), words("Passed above a miss")],
        rows.collect(),
    )
}

pub fn footprint(report: &Report) -> Option<Table> {
    let row = |scenario: &ScenarioReport, case: &Case| {
        let (summary, connections) = (&case.summary, scenario.settings.connections as f64);
        vec![
            scenario.name.clone(),
            case.server.clone(),
            digits(connections),
            median(summary.resident_bytes, show_bytes),
            range(case, summary.resident_bytes, show_bytes),
            ratio(case, Figure::Memory),
            median(summary.peak_bytes, show_bytes),
            median(summary.server_cpu, show_percent),
            setup_time(case),
        ]
    };
    let headings = ["Connections", "RSS", "Range", "Ratio", "Peak RSS", "CPU", "Setup"];
    Table::new(
        "Idle connections",
        &format!(
            "The server's resident memory after a quiet period, and its CPU use during it. Memory that the kernel holds \
             for sockets is not counted.{}",
            ratios_legend(report)
        ),
        [words("Scenario"), words("Server")].into_iter().chain(headings.map(figures)).collect(),
        report.measuring(Measure::Footprint).flat_map(|s| s.defaults().map(|case| row(s, case))).collect(),
    )
}

pub fn jitter(report: &Report) -> Option<Table> {
    Table::new(
        "Jitter of an idle core",
        "How late a thread that only watches the clock meets its deadlines on the server's CPU. No server's tail can be \
         expected to lie below this.",
        PERCENTILES.map(figures).to_vec(),
        vec![percentiles(Some(report.jitter.as_ref()?)).to_vec()],
    )
}
