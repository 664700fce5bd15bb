//! Which figures go in which plot. A server keeps its colour throughout, and takes a paler one without spinning.

use plotters::style::RGBColor;

use super::chart::{self, Axis, Bar, BarGroup, Key, Line, TARGET_COLOR};
use super::tables::load_name;
use super::{explanation, grid};
use crate::tools::bench::results::{Case, Figure, Report, ScenarioReport, ServerKind, Spin};
use crate::tools::bench::scenario::Measure;
use crate::tools::bench::units::{digits, show_count, show_nanos, show_ratio};

/// Okabe and Ito's colours, which stay distinct for colour-blind readers.
const SERVER_COLORS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(0, 158, 115), RGBColor(204, 121, 167), RGBColor(230, 159, 0)];
const PEER_COLOR: RGBColor = RGBColor(213, 94, 0);
const BASELINE_COLOR: RGBColor = RGBColor(110, 110, 110);
const JITTER_COLOR: RGBColor = RGBColor(222, 200, 60);
/// A probe that is on time reads a few nanoseconds, which would stretch the axis for nothing.
const JITTER_SHOWN_NS_MIN: f64 = 1000.0;

/// The part of the report that a plot belongs to.
#[derive(PartialEq)]
pub enum Section {
    Throughput,
    Stream,
    /// These have the scenario's name.
    Latency(String),
    Grid(String),
    Explanation(String),
}

pub struct Plot {
    /// Its file name, without the extension.
    pub name: String,
    pub section: Section,
    pub svg: String,
}

pub fn all(report: &Report) -> Vec<Plot> {
    let mut plots = if report.grid.is_empty() {
        by_server(report)
    } else {
        report.scenarios.iter().flat_map(|scenario| grid::plots(report, scenario)).collect()
    };
    for scenario @ ScenarioReport { name, .. } in &report.scenarios {
        let (name, section) = (format!("{name}-explained"), Section::Explanation(name.clone()));
        plots.extend(explanation::plot(scenario).map(|svg| Plot { name, section, svg }));
    }
    plots
}

fn by_server(report: &Report) -> Vec<Plot> {
    let mut plots = Vec::new();
    let mut add = |name: String, section: Section, svg: Option<String>| {
        plots.extend(svg.map(|svg| Plot { name, section, svg }));
    };
    add("throughput".into(), Section::Throughput, throughput(report, Measure::Throughput, Figure::Throughput));
    add(
        "throughput-wall-clock".into(),
        Section::Throughput,
        throughput(report, Measure::Throughput, Figure::WallClock),
    );
    add("jetstream".into(), Section::Stream, throughput(report, Measure::Stream, Figure::WallClock));
    for scenario in report.measuring(Measure::Throughput) {
        add(format!("{}-shards", scenario.name), Section::Throughput, scaling(report, scenario));
    }
    for scenario in report.measuring(Measure::Latency) {
        let name = &scenario.name;
        let section = || Section::Latency(name.clone());
        if scenario.settings.points().len() > 1 {
            add(format!("{name}-p50"), section(), against_load(report, scenario, Figure::P50));
            add(format!("{name}-p99"), section(), against_load(report, scenario, Figure::P99));
        } else {
            add(format!("{name}-percentiles"), section(), percentiles(report, scenario));
            add(format!("{name}-timeline"), section(), timeline(report, scenario));
        }
    }
    plots
}

fn color(report: &Report, server: &str) -> RGBColor {
    let index = report.servers.iter().position(|entry| entry.label == server).expect("a case's server is listed");
    match report.servers[index].kind {
        ServerKind::Peer => PEER_COLOR,
        ServerKind::Baseline => BASELINE_COLOR,
        ServerKind::Subject | ServerKind::Other | ServerKind::Control => SERVER_COLORS[index % SERVER_COLORS.len()],
    }
}

pub fn key(report: &Report, case: &Case) -> Key {
    let RGBColor(red, green, blue) = color(report, &case.server);
    let shade = |channel: u8| {
        if case.spin == Spin::Off { channel + ((255 - u16::from(channel)) * 11 / 20) as u8 } else { channel }
    };
    Key { label: case.label(), color: RGBColor(shade(red), shade(green), shade(blue)) }
}

/// A line for each server and spin setting that has any points.
fn series(report: &Report, scenario: &ScenarioReport, points: impl Fn(&Case) -> Vec<(f64, f64)>) -> Option<Vec<Line>> {
    let line =
        |cases: Vec<&Case>| Line { key: key(report, cases[0]), points: cases.into_iter().flat_map(&points).collect() };
    let lines: Vec<_> = scenario.series().into_iter().map(line).filter(|line| !line.points.is_empty()).collect();
    (!lines.is_empty()).then_some(lines)
}

fn xs(lines: &[Line]) -> impl Iterator<Item = f64> {
    lines.iter().flat_map(|line| &line.points).map(|&(x, _)| x)
}

fn ys(lines: &[Line]) -> impl Iterator<Item = f64> {
    lines.iter().flat_map(|line| &line.points).map(|&(_, y)| y)
}

fn latency_axis(lines: &[Line]) -> Axis {
    Axis::logarithmic("Latency (log scale)", ys(lines), show_nanos)
}

fn shards_axis(lines: &[Line]) -> Axis {
    let most = xs(lines).fold(2.0, f64::max) as usize;
    let ticks = (0..=most.next_power_of_two().ilog2()).map(|power| f64::from(1 << power));
    Axis::with_ticks("Shards", true, ticks.map(|tick| (tick, digits(tick))).collect())
}

/// Bars are multiples of the peer where there is one, since scenarios differ a hundredfold. The bare relay would dwarf
/// them, and is left to the table.
fn throughput(report: &Report, measure: Measure, figure: Figure) -> Option<String> {
    let (peer, baseline) = (report.label_of(ServerKind::Peer), report.label_of(ServerKind::Baseline));
    let (mut groups, mut keys) = (Vec::<BarGroup>::new(), Vec::<Key>::new());
    for scenario in report.measuring(measure) {
        for case in scenario.defaults().filter(|case| Some(case.server.as_str()) != baseline) {
            let Some(rate) = figure.read(scenario, case) else { continue };
            let (value, label) = match case.ratios.get(&figure) {
                Some(ratio) => {
                    let mark = if ratio.is_within_noise() { "~" } else { "" };
                    (ratio.value, format!("{mark}{} ({})", show_ratio(ratio.value), show_count(rate)))
                }
                None if peer == Some(&case.server) => (1.0, show_count(rate)),
                None if peer.is_none() => (rate, show_count(rate)),
                None => continue,
            };
            let (name, key) = (load_name(scenario, case), key(report, case));
            if groups.last().is_none_or(|group| group.name != name) {
                let verdict =
                    scenario.verdicts.iter().find(|verdict| verdict.figure == figure && verdict.ratio.is_some());
                groups.push(BarGroup { name, bars: Vec::new(), target: verdict.map(|verdict| verdict.target) });
            }
            groups.last_mut()?.bars.push(Bar { color: key.color, value, label });
            if keys.iter().all(|known| known.label != key.label) {
                keys.push(key);
            }
        }
    }
    if groups.iter().any(|group| group.target.is_some()) {
        keys.push(Key { label: "target".into(), color: TARGET_COLOR });
    }
    let per = if figure == Figure::Throughput { "second of server CPU" } else { "second of wall clock" };
    let scale = peer.map(|peer| format!(", as a multiple of {peer}")).unwrap_or_default();
    (!groups.is_empty()).then(|| chart::bars(&format!("Messages per {per}{scale}"), &keys, &groups))
}

fn scaling(report: &Report, scenario: &ScenarioReport) -> Option<String> {
    scenario.settings.sweep.shards.first()?;
    let point = |case: &Case| Some((case.shards? as f64, case.summary.msgs_per_s?.median));
    let lines = series(report, scenario, |case| point(case).into_iter().collect())?;
    let y = Axis::linear("Messages per second", ys(&lines), show_count);
    Some(chart::lines(&format!("{}: throughput against shards", scenario.name), shards_axis(&lines), y, &lines))
}

fn percentiles(report: &Report, scenario: &ScenarioReport) -> Option<String> {
    let mut lines =
        series(report, scenario, |case| case.summary.latency.iter().flat_map(|l| l.curve.clone()).collect())?;
    let jitter = report.jitter.iter().flat_map(|jitter| jitter.curve.iter().copied());
    let points: Vec<_> = jitter.filter(|&(_, ns)| ns >= JITTER_SHOWN_NS_MIN).collect();
    if !points.is_empty() {
        lines.push(Line { key: Key { label: "jitter of an idle core".into(), color: JITTER_COLOR }, points });
    }
    let ticks = [(0.0, ""), (2f64.log10(), "p50"), (1.0, "p90"), (2.0, "p99"), (3.0, "p99.9"), (4.0, "p99.99")];
    let x = Axis::with_ticks("Percentile", false, ticks.map(|(nines, label)| (nines, label.into())).to_vec());
    Some(chart::lines(&format!("{}: latency by percentile", scenario.name), x, latency_axis(&lines), &lines))
}

fn timeline(report: &Report, scenario: &ScenarioReport) -> Option<String> {
    let lines = series(report, scenario, |case| case.timeline.iter().map(|m| (m.at_s, m.p99_ns as f64)).collect())?;
    let x = Axis::linear("Seconds of measured time, with the runs end to end", xs(&lines), digits);
    Some(chart::lines(&format!("{}: p99 over time", scenario.name), x, latency_axis(&lines), &lines))
}

fn against_load(report: &Report, scenario: &ScenarioReport, figure: Figure) -> Option<String> {
    let by_rate = !scenario.settings.sweep.rates.is_empty();
    let point = |case: &Case| {
        Some((if by_rate { case.rate? as f64 } else { case.shards? as f64 }, figure.read(scenario, case)?))
    };
    let lines = series(report, scenario, |case| point(case).into_iter().collect())?;
    let (what, x) = if by_rate {
        ("offered load", Axis::logarithmic("Messages offered per second (log scale)", xs(&lines), show_count))
    } else {
        ("shards", shards_axis(&lines))
    };
    let percentile = if figure == Figure::P50 { "p50" } else { "p99" };
    Some(chart::lines(&format!("{}: {percentile} against {what}", scenario.name), x, latency_axis(&lines), &lines))
}
