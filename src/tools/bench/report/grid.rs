//! The table and the plots of a scenario that ran over a grid of settings.

use plotters::style::RGBColor;

use super::chart::{Axis, Key};
use super::plots::{Plot, Section, key};
use super::table::{Table, figures, words};
use super::tables::{median, range, ratio, ratios_legend, step_name};
use super::whiskers::{self, Estimate, Reference, Series};
use crate::tools::bench::grid::{GridAxis, SHARDS};
use crate::tools::bench::results::{Case, Figure, Latency, Report, ScenarioReport, ServerKind, Spread};
use crate::tools::bench::scenario::Measure;
use crate::tools::bench::units::{show_bytes, show_count, show_nanos, show_percent};

/// Okabe and Ito's colours, less the peer's. Further lines go into another plot.
const COLORS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(40, 44, 52),
];

/// Something that is measured at each point.
struct Metric {
    /// The end of its plot's file name.
    file: &'static str,
    heading: &'static str,
    title: &'static str,
    read: fn(&Case) -> Option<Estimate>,
    show: fn(f64) -> String,
    ratio: Option<Figure>,
    is_logarithmic: bool,
}

const RATE: Metric = Metric {
    file: "throughput",
    heading: "Msgs/s",
    title: "messages per second",
    read: |case| case.summary.msgs_per_s.map(Estimate::from),
    show: show_count,
    ratio: Some(Figure::WallClock),
    is_logarithmic: false,
};
const CPU_RATE: Metric = Metric {
    file: "throughput-cpu",
    heading: "Msgs/CPU s",
    title: "messages per second of server CPU",
    read: |case| case.summary.msgs_per_cpu_s.map(Estimate::from),
    ratio: Some(Figure::Throughput),
    ..RATE
};
const P50: Metric = Metric {
    file: "p50",
    heading: "p50",
    title: "p50 latency",
    read: |case| percentile(case, |latency| latency.p50_ns),
    show: show_nanos,
    ratio: None,
    is_logarithmic: true,
};
const P99: Metric = Metric {
    file: "p99",
    heading: "p99",
    title: "p99 latency",
    read: |case| percentile(case, |latency| latency.p99_ns),
    ratio: Some(Figure::P99),
    ..P50
};
const P999: Metric = Metric {
    file: "p999",
    heading: "p99.9",
    title: "p99.9 latency",
    read: |case| percentile(case, |latency| latency.p999_ns),
    ..P50
};
const MEMORY: Metric = Metric {
    file: "memory",
    heading: "RSS",
    title: "resident memory",
    read: |case| case.summary.resident_bytes.map(Estimate::from),
    show: show_bytes,
    ratio: Some(Figure::Memory),
    is_logarithmic: false,
};
const RESTART: Metric = Metric {
    file: "restart",
    heading: "Time",
    title: "time to restart",
    read: |case| case.summary.restart_ns.map(Estimate::from),
    show: show_nanos,
    ratio: Some(Figure::Restart),
    is_logarithmic: false,
};
const L1_HITS: Metric = Metric {
    file: "l1",
    heading: "L1 hits",
    title: "L1 hit rate",
    read: |case| case.summary.l1_hit_rate.map(Estimate::from),
    show: |share| format!("{:.1}%", share * 100.0),
    ratio: None,
    is_logarithmic: false,
};

impl From<Spread> for Estimate {
    fn from(Spread { median, min, max }: Spread) -> Self {
        Self { value: median, min, max }
    }
}

/// Of the merged histogram, between those of the single runs.
fn percentile(case: &Case, read: fn(&Latency) -> u64) -> Option<Estimate> {
    let runs = Spread::of(case.runs.iter().filter_map(|run| Some(read(run.latency.as_ref()?) as f64)))?;
    Some(Estimate { value: read(case.summary.latency.as_ref()?) as f64, ..runs.into() })
}

fn metrics(scenario: &ScenarioReport) -> &'static [Metric] {
    match scenario.measure {
        Measure::Throughput | Measure::Stream => &[RATE, CPU_RATE, L1_HITS],
        Measure::Latency => &[P50, P99, P999, L1_HITS],
        Measure::Footprint => &[MEMORY],
        Measure::Restart => &[RESTART],
    }
}

pub fn table(report: &Report, scenario: &ScenarioReport) -> Option<Table> {
    let has_several_servers = scenario.defaults().any(|case| case.server != scenario.cases[0].server);
    let mut columns = vec![words("Load"), words("Server")];
    columns.extend(report.grid.0.iter().map(|axis| words(axis.setting)));
    for metric in metrics(scenario) {
        columns.extend([metric.heading, "Range", "Ratio"].map(figures));
    }
    columns.extend(["CPU", "On CPUs", "Peak RSS", "Generator", "Send lag"].map(figures));
    let row = |case: &Case| {
        let summary = &case.summary;
        let mut row = vec![step_name(scenario, case), if has_several_servers { &case.server } else { "" }.into()];
        row.extend(report.grid.0.iter().map(|axis| case.settings.get(axis.setting).unwrap_or_default().into()));
        for Metric { read, show, ratio: figure, .. } in metrics(scenario) {
            let spread = read(case).map(|Estimate { value, min, max }| Spread { median: value, min, max });
            let ratio = figure.map(|figure| ratio(case, figure)).unwrap_or_default();
            row.extend([median(spread, *show), range(case, spread, *show), ratio]);
        }
        let cpus = case.server_cpus.as_ref().filter(|_| report.grid.varies(SHARDS));
        row.extend([
            median(summary.server_cpu, show_percent),
            cpus.map(ToString::to_string).unwrap_or_default(),
            median(summary.peak_bytes, show_bytes),
            median(summary.generator_busy.filter(|_| case.rate.is_none()), show_percent),
            summary.send_lag_p99_ns.map(|ns| show_nanos(ns as f64)).unwrap_or_default(),
        ]);
        row
    };
    Table::new(
        &format!("Grid: {}", scenario.name),
        &format!(
            "Percentiles come from the merged histograms of all runs, and other figures are medians. Ranges and \
             whiskers go from the lowest run to the highest. CPU time includes spinning, and L1 hits include the \
             warm-up.{}",
            ratios_legend(report)
        ),
        columns,
        scenario.defaults().map(row).collect(),
    )
}

/// The setting with the most values goes across, and each combination of the others gets a line.
pub fn plots(report: &Report, scenario: &ScenarioReport) -> Vec<Plot> {
    let Some(across) = report.grid.0.iter().rev().max_by_key(|axis| axis.values.len()) else { return Vec::new() };
    let baseline = report.label_of(ServerKind::Baseline);
    let cases: Vec<_> = scenario.defaults().filter(|case| Some(case.server.as_str()) != baseline).collect();
    let mut plots = Vec::new();
    for step in cases.chunk_by(|a, b| a.has_step_of(b)) {
        let (step_name, has_steps) = (step_name(scenario, step[0]), scenario.settings.points().len() > 1);
        let step_number = step[0].rate.filter(|_| !scenario.settings.sweep.rates.is_empty());
        let step_number = step_number.or(step[0].shards.map(|shards| shards as u64)).filter(|_| has_steps);
        for metric in metrics(scenario) {
            let load = if has_steps { format!("{}, {step_name}", scenario.name) } else { scenario.name.clone() };
            let title = format!("{load}: {} against {}", metric.title, across.setting);
            for (page, svg) in (1..).zip(pages(report, step, across, metric, &title)) {
                let mut name = format!("{}-grid", scenario.name);
                name.extend(step_number.map(|number| format!("-{number}")));
                name += &format!("-{}", metric.file);
                name.extend((page > 1).then(|| format!("-{page}")));
                plots.push(Plot { name, section: Section::Grid(scenario.name.clone()), svg });
            }
        }
    }
    plots
}

/// The plots of one metric under one load, which share their scale.
fn pages(report: &Report, cases: &[&Case], across: &GridAxis, metric: &Metric, title: &str) -> Vec<String> {
    let measured = || cases.iter().filter_map(|case| Some((*case, (metric.read)(case)?)));
    let servers = || cases.iter().filter(|case| !case.settings.is_empty()).map(|case| &case.server);
    let has_several_servers = servers().min() != servers().max();
    let is_varied = |name: &str| report.grid.0.iter().any(|axis| axis.setting == name && axis.values.len() > 1);
    let (mut series, mut others) = (Vec::<Series>::new(), Vec::new());
    for (case, estimate) in measured() {
        let Some(place) = across.values.iter().position(|value| case.settings.get(across.setting) == Some(value))
        else {
            others.push(Reference { key: key(report, case), estimate });
            continue;
        };
        let rest = case.settings.only(|name| name != across.setting && is_varied(name));
        let label =
            if has_several_servers || rest.is_empty() { format!("{} {rest}", case.server) } else { rest.to_string() };
        match series.iter_mut().find(|line| line.key.label == label.trim_end()) {
            Some(line) => line.points.push((place, estimate)),
            None => {
                let key = Key { label: label.trim_end().into(), color: COLORS[series.len() % COLORS.len()] };
                series.push(Series { key, points: vec![(place, estimate)] });
            }
        }
    }
    let extremes = measured().flat_map(|(_, estimate)| [estimate.min, estimate.max]);
    let y = if metric.is_logarithmic {
        Axis::logarithmic(&format!("{} (log scale)", metric.heading), extremes, metric.show)
    } else {
        Axis::linear(metric.heading, extremes, metric.show)
    };
    let draw = |series| whiskers::draw(title, (across.setting, &across.values), y.clone(), series, &others);
    series.chunks(COLORS.len()).map(draw).collect()
}
