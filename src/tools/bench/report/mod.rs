//! Shows a [`Report`]: as text, as Markdown, as JSON, as one self-contained HTML page, and as SVG plots.

mod chart;
mod explanation;
mod grid;
mod html;
mod logs;
mod notes;
mod plots;
mod prose;
mod stream_tables;
mod table;
mod tables;
mod whiskers;

use std::fs;
use std::path::Path;

pub use self::logs::{HdrLog, SampleFile};
use self::table::{Legends, Table};
use super::BenchError;
use super::results::Report;

/// For a terminal.
pub fn text(report: &Report) -> String {
    let mut parts = vec![prose::conditions(report).iter().map(|(name, value)| format!("{name}: {value}\n")).collect()];
    parts.extend(tables::all(report).iter().map(Table::text));
    for scenario in &report.scenarios {
        parts.extend(explanation::table(scenario).as_ref().map(Table::text));
        parts.push(explanation::findings(scenario).iter().map(|finding| format!("{finding}\n")).collect());
    }
    parts.push(notes::all(report).iter().map(|note| format!("Note: {note}\n")).collect());
    // The verdicts come last, where a terminal leaves them in view.
    parts.extend(tables::targets(report).as_ref().map(Table::text));
    parts.retain(|part: &String| !part.is_empty());
    parts.join("\n")
}

pub fn json(report: &Report) -> String {
    serde_json::to_string_pretty(report).expect("a report has only string keys") + "\n"
}

fn markdown(report: &Report) -> String {
    let bullet = |line: String| format!("- {}\n", table::escape_markdown(&line));
    let conditions = prose::conditions(report).into_iter().map(|(name, value)| bullet(format!("{name}: {value}")));
    let mut parts = vec!["# Benchmark results\n".into(), conditions.collect::<String>()];
    let mut legends = Legends::default();
    let mut show = |table: Table| table.markdown(legends.first_use(&table));
    parts.extend(tables::targets(report).into_iter().chain(tables::all(report)).map(&mut show));
    for scenario in &report.scenarios {
        let findings = || explanation::findings(scenario).into_iter().map(bullet).collect::<String>();
        parts.extend(explanation::table(scenario).map(|table| format!("{}\n{}", show(table), findings())));
    }
    let notes: String = notes::all(report).into_iter().map(bullet).collect();
    parts.extend((!notes.is_empty()).then(|| format!("## Notes\n\n{notes}")));
    parts.join("\n")
}

/// Called before the runs, so that a bad path costs no measurements.
pub fn prepare_directory(directory: &Path) -> Result<(), BenchError> {
    let probe = || fs::OpenOptions::new().create(true).append(true).open(directory.join("report.html"));
    fs::create_dir_all(directory).and_then(|()| probe()).map(drop).map_err(BenchError::write(directory))
}

/// Writes `report.html`, `results.json`, `results.md` and an SVG file for each plot.
pub fn write_directory(report: &Report, directory: &Path) -> Result<(), BenchError> {
    let write = |name: &str, content: &str| {
        let path = directory.join(name);
        fs::write(&path, content).map_err(BenchError::write(&path))
    };
    write("results.json", &json(report))?;
    write("results.md", &markdown(report))?;
    let plots = plots::all(report);
    plots.iter().try_for_each(|plot| write(&format!("{}.svg", plot.name), &plot.svg))?;
    write("report.html", &html::page(report, &plots))
}
