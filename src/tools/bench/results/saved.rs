//! Reads one server's results back from the JSON that `--json` or `--out` wrote, in this version or an earlier one.
//!
//! The file is outside input. Its scenarios pass the checks of a scenario file, its text is made printable, and medians
//! and ranges are worked out again from its runs. It holds no histograms, so merged percentiles are taken as they are.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::case::{IntervalLatency, Run};
use super::{Case, Conditions, Latency, Origin, Rounds, ServerEntry, ServerKind, Spin, Warning};
use crate::base::text::{Text, printable};
use crate::tools::bench::host::Machine;
use crate::tools::bench::scenario::{Overrides, Scenario};

/// Many times what all built-in scenarios give.
const FILE_BYTES_MAX: u64 = 64 << 20;
/// Settings that say how long, under which names or to what end a load runs, and leave the load itself as it is.
const INCIDENTAL_KEYS: [&str; 6] = ["description", "duration_ns", "warmup_ns", "prefix", "store_max", "target"];

#[derive(Deserialize)]
struct SavedReport {
    rig_version: String,
    date: String,
    machine: Machine,
    generator_threads: usize,
    server_cpus: Option<Vec<usize>>,
    store: Option<SavedStore>,
    servers: Vec<SavedEntry>,
    scenarios: Vec<SavedScenario>,
}

#[derive(Deserialize)]
struct SavedStore {
    filesystem: String,
}

#[derive(Deserialize)]
struct SavedEntry {
    label: String,
    version: String,
    command: Option<String>,
    standing: ServerKind,
    #[serde(default)]
    origin: Origin,
}

#[derive(Deserialize)]
struct SavedScenario {
    name: String,
    settings: Value,
    cases: Vec<SavedCase>,
}

#[derive(Deserialize)]
struct SavedCase {
    server: String,
    spin: Spin,
    /// Its point in a grid.
    settings: Option<IgnoredAny>,
    rate: Option<u64>,
    shards: Option<usize>,
    error: Option<String>,
    latency: Option<Latency>,
    send_lag_p99_ns: Option<u64>,
    warnings: Vec<Warning>,
    explanation: Option<IgnoredAny>,
    runs: Vec<Run>,
    timeline: Vec<IntervalLatency>,
}

/// One server's share of a saved report.
pub struct Saved {
    entry: ServerEntry,
    rounds: Rounds,
    /// Each has at least one case.
    scenarios: Vec<(Scenario, Vec<SavedCase>)>,
}

impl Saved {
    /// Reads the results of the server with this label, or else of the first.
    pub fn read(path: &Path, label: Option<&str>) -> Result<Self, String> {
        let text = Text::read(path, FILE_BYTES_MAX).map_err(|error| error.to_string())?;
        let file = printable(path.file_name().unwrap_or_default().as_encoded_bytes());
        Self::parse(&text.strict().map_err(|error| error.to_string())?, file, label)
    }

    fn parse(text: &str, file: String, label: Option<&str>) -> Result<Self, String> {
        let report: SavedReport = serde_json::from_str(text)
            .map_err(|error| format!("these are not results of `corelay bench`: {}", shown(&error.to_string())))?;
        let server = choose(&report.servers, label)?;
        let mut scenarios = Vec::new();
        for SavedScenario { name, settings, mut cases } in report.scenarios {
            cases.retain(|case| case.server == server.label && case.settings.is_none());
            let problem = |problem: &str| format!("scenario {}: {}", shown(&name), shown(problem));
            if !cases.iter().flat_map(|case| &case.runs).all(Run::is_plausible) {
                return Err(problem("a run has a time that is out of range"));
            }
            if !cases.is_empty() {
                scenarios.push((scenario_from(&name, settings).map_err(|error| problem(&error))?, cases));
            }
        }
        if scenarios.is_empty() {
            return Err(format!("it has no runs of {}, or only those of a grid", shown(&server.label)));
        }
        let conditions = Conditions {
            rig_version: shown(&report.rig_version),
            machine: report.machine.printable(),
            generator_threads: report.generator_threads,
            server_cpu_count: report.server_cpus.filter(|_| server.command.is_some()).map(|cpus| cpus.len()),
            filesystem: report.store.filter(|_| server.command.is_some()).map(|store| shown(&store.filesystem)),
            is_explained: scenarios.iter().flat_map(|(_, cases)| cases).any(|case| case.explanation.is_some()),
        };
        let entry = ServerEntry {
            label: shown(&server.label),
            kind: server.standing,
            version: shown(&server.version),
            command: server.command.as_deref().map(shown),
            origin: Origin::Saved { file, date: shown(&report.date), conditions: Box::new(conditions) },
        };
        let mut digest = DefaultHasher::new();
        text.hash(&mut digest);
        Ok(Self { entry, rounds: Rounds::Saved(digest.finish()), scenarios })
    }

    /// The server, under its label and standing in the file.
    pub fn entry(&self) -> &ServerEntry {
        &self.entry
    }

    pub fn scenarios(&self) -> impl Iterator<Item = &Scenario> {
        self.scenarios.iter().map(|(scenario, _)| scenario)
    }

    /// Its cases under `load`, which is one step of a scenario, labelled `label`. The error says why there are none.
    pub fn cases(&self, label: &str, load: &Scenario) -> Result<Vec<Case>, String> {
        let found = self.scenarios.iter().find(|(scenario, _)| scenario.name.eq_ignore_ascii_case(&load.name));
        let (scenario, cases) = found.ok_or("its results do not have the scenario")?;
        let steps = scenario.points().into_iter().map(|step| (differences(&step, load), step));
        let (keys, step) = steps.min_by_key(|(keys, _)| keys.len()).expect("a scenario has a step");
        if !keys.is_empty() {
            return Err(format!("its results are of a load that differs in {}", keys.join(", ")));
        }
        let cases = cases.iter().filter(|case| (case.rate, case.shards) == (step.rate, step.shards));
        let cases: Vec<_> = cases.map(|case| self.restore(case, label, &step)).collect();
        if cases.is_empty() { Err("its results lack a step of the sweep".into()) } else { Ok(cases) }
    }

    fn restore(&self, saved: &SavedCase, label: &str, load: &Scenario) -> Case {
        let mut case = Case::new(label, saved.spin, load, None);
        case.restore(self.rounds, saved.runs.clone());
        case.timeline = saved.timeline.iter().filter(|interval| interval.is_plausible()).cloned().collect();
        case.summary.latency = saved.latency.clone().map(Latency::with_curve);
        case.summary.send_lag_p99_ns = saved.send_lag_p99_ns;
        case.summary.warnings.clone_from(&saved.warnings);
        if let Some(error) = &saved.error {
            case.fail(format!("when it was measured: {}", shown(error)));
        }
        case
    }
}

fn shown(text: &str) -> String {
    printable(text.as_bytes())
}

fn choose<'a>(servers: &'a [SavedEntry], label: Option<&str>) -> Result<&'a SavedEntry, String> {
    let servers = || servers.iter().filter(|server| server.standing != ServerKind::Baseline);
    let server = servers().find(|server| label.is_none_or(|label| server.label == label)).ok_or_else(|| {
        let labels: Vec<_> = servers().map(|server| server.label.as_str()).collect();
        format!("it has no such server; after # may come one of: {}", shown(&labels.join(", ")))
    })?;
    match &server.origin {
        // The report's date and machine are not this server's.
        Origin::Saved { file, .. } => Err(format!("it took {} from {}; name that", shown(&server.label), shown(file))),
        Origin::Started | Origin::Running { .. } => Ok(server),
    }
}

fn scenario_from(name: &str, settings: Value) -> Result<Scenario, String> {
    // Plots are written to files that are named after it.
    if name.is_empty() || name.contains('/') {
        return Err("its name is not that of a file".into());
    }
    let table = toml::Value::try_from(as_in_a_file(settings)).map_err(|error| error.to_string())?;
    let scenario = Scenario::deserialize(table).map_err(|error| error.message().to_owned())?;
    Overrides::default().apply(&Scenario { name: shown(name), ..scenario }).map_err(|error| error.to_string())
}

/// Results give a time as `NAME_ns` and an unset key as null. A scenario file gives `NAME` with a unit, and no key.
fn as_in_a_file(settings: Value) -> Value {
    let Value::Object(keys) = settings else { return settings };
    let convert = |(key, value): (String, Value)| match key.strip_suffix("_ns").zip(value.as_u64()) {
        Some((name, nanos)) => (name.into(), format!("{nanos}ns").into()),
        None => (key, as_in_a_file(value)),
    };
    Value::Object(keys.into_iter().filter(|(_, value)| !value.is_null()).map(convert).collect())
}

/// The keys in which two loads differ.
fn differences(ours: &Scenario, theirs: &Scenario) -> Vec<String> {
    let keys_of = |load| -> Map<String, Value> {
        serde_json::to_value(load).and_then(serde_json::from_value).expect("a scenario is an object")
    };
    let (ours, theirs) = (keys_of(ours), keys_of(theirs));
    let differs = |key: &&String| !INCIDENTAL_KEYS.contains(&key.as_str()) && ours.get(*key) != theirs.get(*key);
    let keys = ours.keys().chain(theirs.keys().filter(|key| !ours.contains_key(*key)));
    keys.filter(differs).map(|key| key.trim_end_matches("_ns").into()).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::tools::bench::results::case::tests::outcome;
    use crate::tools::bench::results::{Report, ScenarioReport};
    use crate::tools::bench::scenario::{all, load};
    use crate::tools::bench::units::{Bytes, TimeSpan};

    /// Two runs of the server `a` at each step of the scenario.
    fn saved(scenario: &Scenario) -> Value {
        let mut report = Report::new(2, 1, None, None);
        let (label, version) = ("a".into(), "corelay: v1".into());
        report.servers.push(ServerEntry {
            label,
            kind: ServerKind::Subject,
            version,
            command: None,
            origin: Origin::Started,
        });
        let case = |step: &Scenario| {
            let mut case = Case::new("a", Spin::Default, step, None);
            [10, 30].into_iter().for_each(|count| case.add(&outcome(count, 1000, &[(500, count)])));
            case
        };
        let cases = scenario.points().iter().map(case).collect();
        report.scenarios.push(ScenarioReport::new(scenario, cases, Vec::new(), &[]));
        serde_json::to_value(report).unwrap()
    }

    fn parse(report: &Value) -> Result<Saved, String> {
        Saved::parse(&report.to_string(), "old.json".into(), None)
    }

    #[test]
    fn every_built_in_scenario_and_its_cases_read_back_as_they_were_saved() {
        for scenario in all() {
            let report = saved(&scenario);
            let read = parse(&report).unwrap();
            assert_eq!(read.scenarios().collect::<Vec<_>>(), [&scenario]);
            let cases: Vec<_> = scenario.points().iter().flat_map(|step| read.cases("a", step).unwrap()).collect();
            assert_eq!(serde_json::to_value(cases).unwrap(), report["scenarios"][0]["cases"], "{}", scenario.name);
        }
    }

    #[test]
    fn only_the_same_load_is_compared_though_it_may_run_for_another_time() {
        let quiet = load("quiet").unwrap();
        let read = parse(&saved(&quiet)).unwrap();
        let why_not = |load: Scenario| read.cases("a", &load).err();
        assert_eq!(why_not(Scenario { duration: TimeSpan(1), prefix: "other".into(), ..quiet.clone() }), None);
        let changed = Scenario { size: Bytes(999), ..quiet };
        assert_eq!(why_not(changed).unwrap(), "its results are of a load that differs in size");
        assert_eq!(why_not(load("small").unwrap()).unwrap(), "its results do not have the scenario");
    }

    #[test]
    fn each_fault_of_a_file_is_named() {
        for (pointer, value, expected) in [
            ("/machine", json!(7), "these are not results of `corelay bench`"),
            ("/scenarios/0/name", json!("../x"), "its name is not that of a file"),
            ("/scenarios/0/settings/size", json!(1), "size must be from"),
            ("/scenarios/0/settings/kind", json!("other"), "not a kind of scenario"),
            ("/scenarios/0/cases/0/runs/0/elapsed_s", json!(0), "out of range"),
            ("/scenarios/0/cases/0/server", json!("b"), "it has no runs of a"),
            ("/servers", json!([]), "it has no such server"),
        ] {
            let mut report = saved(&load("small").unwrap());
            *report.pointer_mut(pointer).unwrap() = value;
            let error = parse(&report).err().unwrap();
            assert!(error.contains(expected), "{pointer}: {error}");
        }
    }
}
