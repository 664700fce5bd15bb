//! What a report says in words: where and how it was measured.

use crate::tools::bench::results::{Origin, Report, ServerEntry};
use crate::tools::bench::scenario::{Arrivals, Kind, Measure, Scenario, Storage};
use crate::tools::bench::units::{show_bytes, show_nanos};

fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Pairs of a name and a value.
pub fn conditions(report: &Report) -> Vec<(String, String)> {
    let mut generator = plural(report.generator_threads, "thread");
    generator.extend(report.generator_cpus.iter().map(|cpus| format!(" on CPU {cpus}")));
    let mut lines = Vec::new();
    if report.has_new_runs() {
        lines.extend([("Date".into(), report.date.clone()), ("Machine".into(), report.machine.to_string())]);
        let runs = plural(report.runs, "interleaved run");
        let is_started = |server: &ServerEntry| matches!(server.origin, Origin::Started);
        lines.push(match &report.server_cpus {
            Some(cpus) if report.servers.iter().all(is_started) => {
                ("Method".into(), format!("{runs} on loopback; servers on CPU {cpus}, generator with {generator}"))
            }
            Some(cpus) => {
                ("Method".into(), format!("{runs}; started servers on CPU {cpus}, generator with {generator}"))
            }
            None if report.is_comparison() => ("Method".into(), format!("{runs}; generator with {generator}")),
            None => ("Generator".into(), generator),
        });
    }
    if !report.is_comparison() {
        lines.extend(report.scenarios.iter().map(|scenario| (scenario.name.clone(), load(&scenario.settings))));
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
        let origin = match &server.origin {
            Origin::Running { .. } if report.is_comparison() => ", already running".into(),
            Origin::Started | Origin::Running { .. } => String::new(),
            Origin::Saved { file, date, conditions } => {
                format!("; saved in {file} at {date}, on {}", conditions.machine)
            }
        };
        lines.push((server.label.clone(), format!("{version}{command}{origin}")));
    }
    lines
}

/// A scenario's description, followed by the settings that shape its figures.
pub fn load(scenario: &Scenario) -> String {
    let mut facts = vec![plural(scenario.connection_count(), "connection")];
    if scenario.kind != Kind::Idle {
        let largest = scenario.size_max.map(|size| format!(" to {}", show_bytes(size.0 as f64))).unwrap_or_default();
        facts.push(format!("{}{largest} payloads", show_bytes(scenario.size.0 as f64)));
    }
    facts.extend((!scenario.headers.is_empty()).then(|| plural(scenario.headers.count(), "header")));
    facts.extend(scenario.queue_members.map(|members| format!("groups of {members}")));
    if scenario.slow_workers > 0 {
        let work_time = show_nanos(scenario.work_time.0 as f64);
        facts.push(format!("{} at {work_time} a message", plural(scenario.slow_workers, "slow worker")));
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
        let (stream, subject) = if scenario.kind.is_key_value() { ("bucket", "key") } else { ("stream", "subject") };
        facts.push(format!("{} of {}", plural(scenario.streams, stream), plural(scenario.subjects, subject)));
        facts.extend((scenario.storage == Storage::Memory).then(|| "memory storage".into()));
        facts.extend(scenario.sync_interval.map(|interval| format!("sync_interval {interval}")));
    }
    facts.push(match scenario.kind {
        Kind::PubSub | Kind::Request | Kind::Idle => format!("{duration} after a warm-up of {warmup}"),
        Kind::Publish | Kind::Deliver | Kind::Put | Kind::Get => {
            let limit = if scenario.measure() == Measure::Latency { "up to " } else { "" };
            let each = if scenario.connections.max(scenario.streams) > 1 { " on each connection" } else { "" };
            format!("{limit}{} in flight{each} for {duration} after a warm-up of {warmup}", scenario.in_flight)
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
