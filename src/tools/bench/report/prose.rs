//! What a report says in words: where and how it was measured, and what a reader should beware of.

use super::tables::{case_name, load_name};
use crate::tools::bench::results::{Case, RUNS_TRUSTED_MIN, Report, ScenarioReport, Warning};
use crate::tools::bench::scenario::{Arrivals, Kind, Measure, Scenario};
use crate::tools::bench::units::{show_bytes, show_nanos};

fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Pairs of a name and a value.
pub fn conditions(report: &Report) -> Vec<(String, String)> {
    let mut generator = plural(report.generator_threads, "thread");
    generator.extend(report.generator_cpus.iter().map(|cpus| format!(" on CPU {cpus}")));
    let mut lines = vec![("Date".into(), report.date.clone()), ("Machine".into(), report.machine.to_string())];
    match &report.server_cpus {
        Some(cpus) => {
            let runs = plural(report.runs, "interleaved run");
            lines.push((
                "Method".into(),
                format!("{runs} on loopback; servers on CPU {cpus}, generator with {generator}"),
            ));
        }
        None => {
            lines.push(("Generator".into(), generator));
            lines.extend(report.scenarios.iter().map(|scenario| (scenario.name.clone(), load(&scenario.settings))));
        }
    }
    if !report.grid.is_empty() {
        let axes: Vec<_> =
            report.grid.0.iter().map(|axis| format!("{}={}", axis.setting, axis.values.join(","))).collect();
        lines
            .push(("Grid".into(), format!("{}, of {}", plural(report.grid.points().len(), "point"), axes.join(" × "))));
    }
    lines.extend(report.store.iter().map(|store| ("Stores".into(), format!("on {}", store.filesystem))));
    for server in &report.servers {
        let command = server.command.as_ref().filter(|&command| *command != server.label);
        let command = command.map(|command| format!(", run as {command}")).unwrap_or_default();
        let version = server.version.strip_prefix(&format!("{}: ", server.label)).unwrap_or(&server.version);
        lines.push((server.label.clone(), format!("{version}{command}")));
    }
    lines
}

/// A scenario's description, followed by the settings that shape its figures.
pub fn load(scenario: &Scenario) -> String {
    let mut facts = vec![plural(scenario.connection_count(), "connection")];
    if scenario.kind != Kind::Idle {
        facts.push(format!("{} payloads", show_bytes(scenario.size.0 as f64)));
    }
    if scenario.measure() == Measure::Latency {
        facts.push(match scenario.arrivals {
            Arrivals::Constant => "constant arrivals".into(),
            Arrivals::Poisson => format!("Poisson arrivals from seed {}", scenario.seed),
            Arrivals::Burst => format!("bursts of {}", scenario.burst),
        });
    }
    let (duration, warmup) = (show_nanos(scenario.duration.0 as f64), show_nanos(scenario.warmup.0 as f64));
    if scenario.kind.is_jetstream() {
        facts.push(plural(scenario.subjects, if scenario.kind.is_key_value() { "key" } else { "subject" }));
        facts.extend(scenario.sync_interval.map(|interval| format!("sync_interval {interval}")));
    }
    facts.push(match scenario.kind {
        Kind::PubSub | Kind::Request | Kind::Idle => format!("{duration} after a warm-up of {warmup}"),
        Kind::Publish | Kind::Put | Kind::Get => {
            format!("{} in flight for {duration} after a warm-up of {warmup}", scenario.in_flight)
        }
        Kind::Consume => format!(
            "{} messages, {} of {} at a time",
            scenario.messages,
            plural(scenario.pulls as usize, "pull"),
            scenario.batch
        ),
        Kind::Restart => format!("{} messages", scenario.messages),
    });
    let description = scenario.description.replace(char::is_control, " ");
    let facts = facts.join(", ");
    if description.is_empty() { facts } else { format!("{}. {facts}.", description.trim_end_matches('.')) }
}

pub fn notes(report: &Report) -> Vec<String> {
    let mut notes = Vec::new();
    if report.server_cpus.is_some() && report.runs < RUNS_TRUSTED_MIN {
        let runs = plural(report.runs, "run");
        notes.push(format!("only {runs} of each case; figures to be quoted need at least {RUNS_TRUSTED_MIN}"));
    }
    let is_explained = |scenario: &ScenarioReport| scenario.cases.iter().any(|case| case.explanation.is_some());
    if report.scenarios.iter().any(is_explained) {
        notes.push("timing messages slows the server, so quote figures from runs without --explain".into());
        let untimed = report.scenarios.iter().filter(|scenario| scenario.measure != Measure::Latency);
        let untimed: Vec<_> = untimed.map(|scenario| scenario.name.as_str()).collect();
        notes.extend(
            (!untimed.is_empty()).then(|| format!("not explained, for lack of a rate: {}", untimed.join(", "))),
        );
    }
    if cfg!(debug_assertions) {
        notes.push("the rig is a debug build, which is too slow to measure anything".into());
    }
    if report.server_cpus.is_none() {
        let unmeasured =
            |scenario: &ScenarioReport| scenario.cases.iter().any(|case| case.summary.server_cpu.is_none());
        if report.measuring(Measure::Footprint).any(unmeasured) {
            notes.push("give --pid to measure the server's memory and CPU use".into());
        }
        for scenario in &report.scenarios {
            notes.extend(scenario.settings.sync_interval.map(|interval| {
                format!(
                    "{}: the scenario calls for sync_interval {interval}, which only the server's config can set",
                    scenario.name
                )
            }));
        }
    }
    if let Some(store) = report.store.as_ref().filter(|store| store.in_memory) {
        notes.push(format!(
            "the stores were on {}, where a sync does nothing; give a --store-dir on a disk",
            store.filesystem
        ));
    }
    report.scenarios.iter().for_each(|scenario| scenario_notes(report, scenario, &mut notes));
    notes
}

fn scenario_notes(report: &Report, scenario: &ScenarioReport, notes: &mut Vec<String>) {
    let name = &scenario.name;
    let case_name = |case: &Case| case_name(scenario, case);
    for case in &scenario.cases {
        let problems = case.explanation.iter().flat_map(|explanation| &explanation.problems);
        notes.extend(problems.map(|problem| format!("{name}: explaining {}: {problem}", case_name(case))));
        notes.extend(case.error.iter().map(|error| format!("{name}: FAILED for {}: {error}", case_name(case))));
    }
    notes.extend(scenario.skipped.iter().map(|reason| format!("{name}: skipped: {reason}")));
    let shares = |case: &&Case| {
        case.server_cpus.as_ref().zip(report.generator_cpus.as_ref()).is_some_and(|(a, b)| a.overlaps(b))
    };
    if let Some(case) = scenario.cases.iter().find(shares) {
        notes.push(format!("{}: the generator shared the server's CPUs", load_name(scenario, case)));
    }
    for warning in Warning::ALL {
        let cases: Vec<_> =
            scenario.cases.iter().filter(|c| c.summary.warnings.contains(&warning)).map(case_name).collect();
        if cases.len() > 1 && cases.len() == scenario.cases.len() {
            notes.push(format!("{name}: {} (in every case)", warning.text()));
        } else if !cases.is_empty() {
            notes.push(format!("{name}: {} ({})", warning.text(), cases.join(", ")));
        }
    }
}
