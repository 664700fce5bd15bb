//! The tables of the JetStream scenarios, and of the disk under them.

use super::table::{Table, figures, words};
use super::tables::{median, range, ratio, ratios_legend, setup_time};
use crate::tools::bench::results::{Case, Figure, Report, ScenarioReport};
use crate::tools::bench::scenario::Measure;
use crate::tools::bench::units::{show_bytes, show_count, show_nanos, show_percent};

pub fn throughput(report: &Report) -> Option<Table> {
    let row = |scenario: &ScenarioReport, case: &Case| {
        let summary = &case.summary;
        vec![
            scenario.name.clone(),
            case.server.clone(),
            median(summary.msgs_per_s, show_count),
            range(case, summary.msgs_per_s, show_count),
            ratio(case, Figure::WallClock),
            median(summary.server_cpu, show_percent),
            median(summary.peak_bytes, show_bytes),
            median(summary.generator_busy, show_percent),
        ]
    };
    let headings = ["Msgs/s", "Range", "Ratio", "CPU", "Peak RSS", "Generator"];
    Table::new(
        "JetStream throughput",
        &format!(
            "Messages acknowledged, or gets answered, per second of wall clock, as the median and range of the runs, \
             with the server's CPU use and peak memory, and how busy the generator was. The page cache is not counted \
             as memory.{}",
            ratios_legend(report)
        ),
        [words("Scenario"), words("Server")].into_iter().chain(headings.map(figures)).collect(),
        report.measuring(Measure::Stream).flat_map(|s| s.defaults().map(|case| row(s, case))).collect(),
    )
}

pub fn restart(report: &Report) -> Option<Table> {
    let row = |scenario: &ScenarioReport, case: &Case| {
        let summary = &case.summary;
        vec![
            scenario.name.clone(),
            case.server.clone(),
            show_count(scenario.settings.messages as f64),
            median(summary.restart_ns, show_nanos),
            range(case, summary.restart_ns, show_nanos),
            ratio(case, Figure::Restart),
            median(summary.server_cpu, show_percent),
            median(summary.peak_bytes, show_bytes),
            setup_time(case),
        ]
    };
    let headings = ["Messages", "Time", "Range", "Ratio", "CPU", "Peak RSS", "Fill"];
    Table::new(
        "JetStream restart",
        &format!(
            "After SIGKILL, from the start of a new process until the stream's count is right and its last message \
             reads back, with that process's CPU use and peak memory, and the time taken to fill the stream.{}",
            ratios_legend(report)
        ),
        [words("Scenario"), words("Server")].into_iter().chain(headings.map(figures)).collect(),
        report.measuring(Measure::Restart).flat_map(|s| s.defaults().map(|case| row(s, case))).collect(),
    )
}

pub fn disk(report: &Report) -> Option<Table> {
    let store = report.store.as_ref()?;
    let (sync, rate) = store.sync_latency.as_ref().zip(store.write_bytes_per_s)?;
    let show_rate = |bytes: f64| format!("{}/s", show_bytes(bytes));
    let range =
        if report.runs > 1 { format!("{} – {}", show_rate(rate.min), show_rate(rate.max)) } else { String::new() };
    let latencies = [sync.p50_ns, sync.p99_ns, sync.max_ns].map(|ns| show_nanos(ns as f64));
    Table::new(
        "The disk's own limits",
        "In the stores' directory: the time to overwrite 256 B of a file and fdatasync it, which bounds one durable \
         publish in flight, and the rate of appending 1 MiB at a time with an fdatasync after each.",
        ["Sync p50", "Sync p99", "Sync max", "Synced writes", "Range"].map(figures).to_vec(),
        vec![latencies.into_iter().chain([show_rate(rate.median), range]).collect()],
    )
}
