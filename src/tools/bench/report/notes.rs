//! What a reader of a report should beware of. Each thing is said once, followed by everywhere that it applies.

use super::tables::{case_name, load_name};
use crate::base::text::counted;
use crate::tools::bench::results::{Case, RUNS_TRUSTED_MIN, Report, ScenarioReport, ServerKind, Warning};
use crate::tools::bench::scenario::Measure;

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
    about_noise(report, &mut notes);
    about_explanations(report, &mut notes);
    report.scenarios.iter().for_each(|scenario| about_scenario(report, scenario, &mut notes));
    notes.into_lines()
}

fn about_method(report: &Report, notes: &mut Notes) {
    if report.server_cpus.is_some() && report.runs < RUNS_TRUSTED_MIN {
        let runs = counted(report.runs as u64, "run");
        notes.add(format!("only {runs} of each case; figures to be quoted need at least {RUNS_TRUSTED_MIN}"));
    }
    if cfg!(debug_assertions) {
        notes.add("the rig is a debug build, which is too slow to measure anything");
    }
    if report.server_cpus.is_none() {
        let unmeasured =
            |scenario: &ScenarioReport| scenario.cases.iter().any(|case| case.summary.server_cpu.is_none());
        if report.measuring(Measure::Footprint).any(unmeasured) {
            notes.add("give --pid to measure the server's memory and CPU use");
        }
        for scenario in &report.scenarios {
            if let Some(interval) = scenario.settings.sync_interval {
                let text =
                    format!("the scenario calls for sync_interval {interval}, which only the server's config can set");
                notes.add_at(text, &scenario.name);
            }
        }
    }
    if let Some(store) = report.store.as_ref().filter(|store| store.in_memory) {
        let filesystem = &store.filesystem;
        notes.add(format!("the stores were on {filesystem}, where a sync does nothing; give a --store-dir on a disk"));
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
    if ratios().any(|ratio| ratio.interval.is_none()) {
        notes.add("a ratio has a confidence interval only if both servers have two runs or more, none of them zero");
    }
}

fn about_explanations(report: &Report, notes: &mut Notes) {
    if report.scenarios.iter().flat_map(|scenario| &scenario.cases).all(|case| case.explanation.is_none()) {
        return;
    }
    notes.add("timing messages slows the server, so quote figures from runs without --explain");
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
