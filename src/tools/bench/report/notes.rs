//! What a reader of a report should beware of. Each thing is said once, followed by everywhere that it applies.

use super::tables::{case_name, load_name};
use crate::base::text::counted;
use crate::tools::bench::results::{
    Case, Origin, Pairing, RUNS_TRUSTED_MIN, Report, ScenarioReport, ServerEntry, ServerKind, Warning,
};
use crate::tools::bench::scenario::{Measure, Scenario};

/// Texts in the order of their first use, each with the places that it is about.
#[derive(Default)]
struct Notes(Vec<(String, Vec<String>)>);

impl Notes {
    fn add(&mut self, text: impl Into<String>) -> &mut Vec<String> {
        let text = text.into();
        let index = self.0.iter().position(|(known, _)| *known == text).unwrap_or_else(|| {
            self.0.push((text, Vec::new()));
            self.0.len() - 1
        });
        &mut self.0[index].1
    }

    fn add_at(&mut self, text: impl Into<String>, place: &str) {
        self.add(text).push(place.into());
    }

    /// Adds each text that any of the scenario's cases has, and names those cases.
    fn add_by_case(&mut self, scenario: &ScenarioReport, texts_of: impl Fn(&Case) -> Vec<String>) {
        let mut own = Self::default();
        for case in &scenario.cases {
            texts_of(case).into_iter().for_each(|text| own.add_at(text, &case_name(scenario, case)));
        }
        for (text, cases) in own.0 {
            let is_everywhere = cases.len() > 1 && cases.len() == scenario.cases.len();
            let cases = if is_everywhere { "every case".into() } else { cases.join(", ") };
            self.add_at(text, &format!("{}: {cases}", scenario.name));
        }
    }

    fn into_lines(self) -> Vec<String> {
        let line = |(text, places): (String, Vec<String>)| {
            if places.is_empty() { text } else { format!("{text} ({})", places.join("; ")) }
        };
        self.0.into_iter().map(line).collect()
    }
}

pub fn all(report: &Report) -> Vec<String> {
    let mut notes = Notes::default();
    for scenario in &report.scenarios {
        notes.add_by_case(scenario, |case| case.error.iter().map(|error| format!("FAILED: {error}")).collect());
    }
    about_method(report, &mut notes);
    for server in &report.servers {
        match server.origin {
            Origin::Started => {}
            Origin::Running { streams_checked } => about_running(report, server, streams_checked, &mut notes),
            Origin::Saved { .. } => about_saved(report, server, &mut notes),
        }
    }
    about_noise(report, &mut notes);
    about_explanations(report, &mut notes);
    report.scenarios.iter().for_each(|scenario| about_scenario(report, scenario, &mut notes));
    notes.into_lines()
}

fn about_method(report: &Report, notes: &mut Notes) {
    if report.is_comparison() && report.has_new_runs() && report.runs < RUNS_TRUSTED_MIN {
        let runs = counted(report.runs as u64, "run");
        notes.add(format!("only {runs} of each case; figures to be quoted need at least {RUNS_TRUSTED_MIN}"));
    }
    if cfg!(debug_assertions) && report.has_new_runs() {
        notes.add("the rig is a debug build, which is too slow to measure anything");
    }
    if let Some(store) = report.store.as_ref().filter(|store| store.in_memory) {
        let filesystem = &store.filesystem;
        notes.add(format!("the stores were on {filesystem}, where a sync does nothing; give a --store-dir on a disk"));
    }
}

fn about_running(report: &Report, server: &ServerEntry, streams_checked: bool, notes: &mut Notes) {
    if !streams_checked {
        notes.add_at("the rig could not find out whether a stream stores its subjects", &server.label);
    }
    for scenario in report.scenarios.iter().filter(|it| it.cases.iter().any(|case| case.server == server.label)) {
        let sync_interval = scenario.settings.sync_interval.map(|interval| format!("sync_interval {interval}"));
        let permissions = scenario.settings.permissions.as_ref().map(|_| "permissions".into());
        for setting in sync_interval.into_iter().chain(permissions) {
            let text = format!("the scenario calls for {setting}, which only a running server's own config can set");
            notes.add_at(text, &scenario.name);
        }
    }
    let has_process = report.cases_of(server).any(|case| case.summary.server_cpu.is_some());
    if !report.is_comparison() {
        if !has_process && report.measuring(Measure::Footprint).next().is_some() {
            notes.add("give --pid to measure the server's memory and CPU use");
        }
        return;
    }
    notes.add_at(
        "a running server keeps its own CPUs, settings, store and other clients, and is not restarted between runs, so \
         a ratio compares those too",
        &server.label,
    );
    let usage = if has_process {
        "a running server's CPU time includes any spinning, and its memory includes what it did before the run"
    } else {
        "a running server's CPU time and memory are not measured; on this machine, give --pid LABEL=PID"
    };
    notes.add_at(usage, &server.label);
    if let Some(cpus) = &report.generator_cpus {
        notes.add(format!("a server that runs on this machine must be kept off the generator's CPU {cpus}"));
    }
}

fn about_saved(report: &Report, server: &ServerEntry, notes: &mut Notes) {
    let own = report.conditions_of(server);
    // Two saved servers would otherwise each name the other.
    let earlier = report.servers.iter().take_while(|other| other.label != server.label).count();
    for (index, other) in report.servers.iter().enumerate() {
        let is_new = !matches!(other.origin, Origin::Saved { .. });
        let is_rival = !matches!(other.kind, ServerKind::Baseline | ServerKind::Control) && (is_new || index < earlier);
        let differences = own.differences(&report.conditions_of(other));
        if is_rival && !differences.is_empty() {
            let text = format!("saved results were measured under other conditions: {}", differences.join(", "));
            notes.add_at(text, &format!("{} against {}", server.label, other.label));
        }
    }
    for scenario in &report.scenarios {
        let times = |load: &Scenario| (load.duration, load.warmup);
        let mut cases = scenario.cases.iter().filter(|case| case.server == server.label);
        if cases.any(|case| times(case.load()) != times(&scenario.settings)) {
            let place = format!("{}: {}", scenario.name, server.label);
            notes.add_at("saved runs had another duration or warm-up", &place);
        }
    }
    if report.cases_of(server).any(|case| case.error.is_none() && case.runs.len() < RUNS_TRUSTED_MIN) {
        notes.add_at(
            format!("saved results have under {RUNS_TRUSTED_MIN} runs of a case, too few to quote"),
            &server.label,
        );
    }
}

fn about_noise(report: &Report, notes: &mut Notes) {
    let Some(peer) = report.label_of(ServerKind::Peer) else { return };
    let ratios = || report.scenarios.iter().flat_map(|s| &s.cases).flat_map(|case| case.ratios.values());
    if ratios().any(|ratio| ratio.is_within_noise()) {
        notes.add(format!(
            "a ratio marked ~ is within noise: its 95% confidence interval holds 1, so these runs do not show a \
             difference from {peer}; more --runs narrow the interval"
        ));
    }
    if ratios().filter_map(|ratio| ratio.interval).any(|interval| interval.pairing == Pairing::Unpaired) {
        notes.add(
            "saved runs did not take turns with the others and cannot be paired with them, so a change in the \
             machine's speed since then passes for a difference, whatever the interval says",
        );
    }
    if ratios().any(|ratio| ratio.interval.is_none()) {
        notes.add("a ratio has a confidence interval only if both servers have two runs or more, none of them zero");
    }
}

fn about_explanations(report: &Report, notes: &mut Notes) {
    if report.scenarios.iter().flat_map(|scenario| &scenario.cases).all(|case| case.explanation.is_none()) {
        return;
    }
    notes.add("timing messages slows the server, so quote figures from runs without --explain");
    let is_started = |server: &&ServerEntry| matches!(server.origin, Origin::Started);
    for server in report.servers.iter().filter(|server| report.is_comparison() && !is_started(server)) {
        notes.add_at("compare explains only a server that it starts", &server.label);
    }
    for scenario in &report.scenarios {
        if scenario.measure != Measure::Latency {
            notes.add_at("not explained, for lack of a rate", &scenario.name);
        }
        notes.add_by_case(scenario, |case| {
            let problems = case.explanation.iter().flat_map(|explanation| &explanation.problems);
            problems.map(|problem| format!("--explain: {problem}")).collect()
        });
    }
}

fn about_scenario(report: &Report, scenario: &ScenarioReport, notes: &mut Notes) {
    for reason in &scenario.skipped {
        notes.add_at(format!("skipped: {reason}"), &scenario.name);
    }
    let has = |kind| report.label_of(kind).is_some();
    if scenario.settings.target.kept.is_some() && has(ServerKind::Subject) && !has(ServerKind::Control) {
        notes.add_at("what TLS and permissions cost is judged only for a server that the rig starts", &scenario.name);
    }
    let shares = |case: &&Case| {
        case.server_cpus.as_ref().zip(report.generator_cpus.as_ref()).is_some_and(|(a, b)| a.overlaps(b))
    };
    if let Some(case) = scenario.cases.iter().find(shares) {
        notes.add_at("the generator shared the server's CPUs", &load_name(scenario, case));
    }
    notes.add_by_case(scenario, |case| {
        case.summary.warnings.iter().copied().map(Warning::text).map(Into::into).collect()
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::bench::results::Spin;
    use crate::tools::bench::scenario::load;

    #[test]
    fn what_holds_in_several_scenarios_is_said_once() {
        let mut report = Report::new(RUNS_TRUSTED_MIN, 1, None, None);
        for (name, disturbed) in [("small", &["a", "b"][..]), ("medium", &["b"])] {
            let scenario = load(name).unwrap();
            let cases = ["a", "b", "c"].into_iter().take(if name == "small" { 2 } else { 3 }).map(|server| {
                let mut case = Case::new(server, Spin::Default, &scenario, None);
                case.summary.warnings.extend(disturbed.contains(&server).then_some(Warning::Disturbed));
                case.error = (server == "c").then(|| "it broke".into());
                case
            });
            report.scenarios.push(ScenarioReport::new(&scenario, cases.collect(), vec!["no room".into()], &[]));
        }
        let notes: Vec<_> = all(&report).into_iter().filter(|note| !note.contains("debug build")).collect();
        let disturbed = format!("{} (small: every case; medium: b)", Warning::Disturbed.text());
        assert_eq!(notes, ["FAILED: it broke (medium: c)", "skipped: no room (small; medium)", &disturbed]);
    }
}
