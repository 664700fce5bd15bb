//! What the rig found, as `--json` prints it. Rates are medians of runs; percentiles come from merged histograms.

mod case;
mod figure;
mod origin;
mod ratio;
mod saved;
mod stats;
mod verdict;

use serde::{Deserialize, Serialize};

pub use self::case::{Case, Spin, Warning};
pub use self::figure::Figure;
use self::origin::Rounds;
pub use self::origin::{Conditions, Origin};
pub use self::ratio::{Interval, Pairing, Ratio};
pub use self::saved::Saved;
pub use self::stats::{Latency, Spread};
pub use self::verdict::{HeldRate, Verdict};
use super::grid::Grid;
use super::host::{Cpus, Machine};
use super::scenario::{Measure, Scenario};

/// Fewer runs than this are flagged as too few to quote.
pub const RUNS_TRUSTED_MIN: usize = 5;

#[derive(Serialize)]
pub struct Report {
    pub rig_version: &'static str,
    pub date: String,
    pub machine: Machine,
    pub runs: usize,
    pub generator_threads: usize,
    /// Present when the rig started a server.
    pub server_cpus: Option<Cpus>,
    pub generator_cpus: Option<Cpus>,
    pub servers: Vec<ServerEntry>,
    #[serde(skip_serializing_if = "Grid::is_empty")]
    pub grid: Grid,
    /// How late a thread that does nothing else meets its deadlines on the server's CPU.
    pub jitter: Option<Latency>,
    /// Present when the rig gave servers a place for their streams.
    pub store: Option<StoreReport>,
    pub scenarios: Vec<ScenarioReport>,
}

/// Where the streams were stored, and what the disk there can do with no server.
#[derive(Serialize)]
pub struct StoreReport {
    pub filesystem: String,
    pub in_memory: bool,
    /// Of a small overwrite and its `fdatasync`.
    pub sync_latency: Option<Latency>,
    /// Of large appends, each with an `fdatasync`.
    pub write_bytes_per_s: Option<Spread>,
}

#[derive(Serialize)]
pub struct ServerEntry {
    pub label: String,
    #[serde(rename = "standing")]
    pub kind: ServerKind,
    pub version: String,
    pub command: Option<String>,
    pub origin: Origin,
}

/// A server's place in a comparison.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ServerKind {
    /// Targets are judged for this one.
    Subject,
    Other,
    /// Ratios are to this one.
    Peer,
    /// The subject without a scenario's TLS and permissions, which shows what they cost it.
    Control,
    /// The bare relay.
    Baseline,
}

#[derive(Serialize)]
pub struct ScenarioReport {
    pub name: String,
    pub measure: Measure,
    pub settings: Scenario,
    /// One for each step of the sweep, server, and spin setting or point of the grid.
    pub cases: Vec<Case>,
    pub verdicts: Vec<Verdict>,
    pub held_rates: Vec<HeldRate>,
    /// What was left out, and why.
    pub skipped: Vec<String>,
}

impl Report {
    pub fn new(runs: usize, generator_threads: usize, server_cpus: Option<Cpus>, generator_cpus: Option<Cpus>) -> Self {
        Self {
            rig_version: env!("CARGO_PKG_VERSION"),
            date: jiff::Timestamp::now().strftime("%Y-%m-%d %H:%M UTC").to_string(),
            machine: Machine::describe(),
            runs,
            generator_threads,
            server_cpus,
            generator_cpus,
            servers: Vec::new(),
            grid: Grid::default(),
            jitter: None,
            store: None,
            scenarios: Vec::new(),
        }
    }

    pub fn label_of(&self, kind: ServerKind) -> Option<&str> {
        label_of(&self.servers, kind)
    }

    /// Whether anything was run for it, rather than read from saved results.
    pub fn has_new_runs(&self) -> bool {
        self.servers.iter().any(|server| !matches!(server.origin, Origin::Saved { .. }))
    }

    /// False for one run against one running server.
    pub fn is_comparison(&self) -> bool {
        self.server_cpus.is_some() || self.servers.len() > 1 || self.runs > 1
    }

    pub fn cases_of<'a>(&'a self, server: &'a ServerEntry) -> impl Iterator<Item = &'a Case> {
        self.scenarios.iter().flat_map(|scenario| &scenario.cases).filter(|case| case.server == server.label)
    }

    pub fn conditions_of(&self, server: &ServerEntry) -> Conditions {
        let is_started = match &server.origin {
            Origin::Saved { conditions, .. } => return (**conditions).clone(),
            Origin::Started => true,
            Origin::Running { .. } => false,
        };
        Conditions {
            rig_version: self.rig_version.into(),
            machine: self.machine.clone(),
            generator_threads: self.generator_threads,
            server_cpu_count: self.server_cpus.as_ref().filter(|_| is_started).map(Cpus::count),
            filesystem: self.store.as_ref().filter(|_| is_started).map(|store| store.filesystem.clone()),
            is_explained: self.cases_of(server).any(|case| case.explanation.is_some()),
        }
    }

    /// What went wrong, if a run failed, if nothing could be run, or, with `check_targets`, if a target was missed.
    pub fn failure(&self, check_targets: bool) -> Option<String> {
        let cases =
            || self.scenarios.iter().flat_map(|scenario| scenario.cases.iter().map(move |case| (scenario, case)));
        let failed = cases().find_map(|(scenario, case)| {
            case.error.as_ref().map(|error| format!("{} failed for {}: {error}", scenario.name, case.label()))
        });
        let skipped = self.scenarios.iter().flat_map(|scenario| &scenario.skipped).next();
        let nothing_ran =
            skipped.filter(|_| cases().next().is_none()).map(|why| format!("nothing could be run: {why}"));
        let missed = self.scenarios.iter().filter(|scenario| scenario.verdicts.iter().any(|verdict| !verdict.met));
        let name = |scenario: &ScenarioReport| {
            let is_measured = scenario.verdicts.iter().any(|verdict| !verdict.met && !scenario.lacks_figure(verdict));
            format!("{}{}", scenario.name, if is_measured { "" } else { " (not measured)" })
        };
        let missed: Vec<_> = missed.map(name).collect();
        failed
            .or(nothing_ran)
            .or((check_targets && !missed.is_empty()).then(|| format!("missed: {}", missed.join(", "))))
    }

    pub fn measuring(&self, measure: Measure) -> impl Iterator<Item = &ScenarioReport> {
        self.scenarios.iter().filter(move |scenario| scenario.measure == measure)
    }
}

fn label_of(servers: &[ServerEntry], kind: ServerKind) -> Option<&str> {
    servers.iter().find(|server| server.kind == kind).map(|server| server.label.as_str())
}

impl ScenarioReport {
    pub fn new(settings: &Scenario, cases: Vec<Case>, skipped: Vec<String>, servers: &[ServerEntry]) -> Self {
        let mut report = Self {
            name: settings.name.clone(),
            measure: settings.measure(),
            settings: settings.clone(),
            cases,
            verdicts: Vec::new(),
            held_rates: Vec::new(),
            skipped,
        };
        if let Some(peer) = label_of(servers, ServerKind::Peer) {
            report.relate_to(peer);
        }
        if let Some((subject, peer)) = label_of(servers, ServerKind::Subject).zip(label_of(servers, ServerKind::Peer)) {
            report.verdicts = verdict::judge(&report, subject, peer);
            if let Some(control) = label_of(servers, ServerKind::Control) {
                report.verdicts.extend(verdict::judge_cost(&report, subject, control));
            }
        }
        report.held_rates = verdict::held_rates(&report);
        report
    }

    /// Gives the other servers' cases their ratios.
    fn relate_to(&mut self, peer: &str) {
        for index in 0..self.cases.len() {
            let case = &self.cases[index];
            let figures = Figure::compared(self.measure).iter().filter(|_| case.server != peer);
            let ratios = figures.filter_map(|&figure| Some((figure, figure.ratio(self, case, peer)?))).collect();
            self.cases[index].ratios = ratios;
        }
    }

    /// Whether the verdict has nothing to go by, though no run failed: a server was left out, or cannot give the figure.
    pub fn lacks_figure(&self, verdict: &Verdict) -> bool {
        let judged = if verdict.figure == Figure::Cpu { verdict.measured } else { verdict.ratio };
        judged.is_none() && self.cases.iter().all(|case| case.error.is_none())
    }

    /// The cases on default settings that have figures: one for each step of the sweep and server.
    pub fn defaults(&self) -> impl Iterator<Item = &Case> {
        self.cases.iter().filter(|case| case.spin == Spin::Default && case.error.is_none())
    }

    /// The case of `server` on default settings, under the same load as `case`.
    pub fn counterpart(&self, case: &Case, server: &str) -> Option<&Case> {
        self.defaults().find(|other| other.server == server && other.has_load_of(case))
    }

    /// The case whose CPU time stands for `case`: the same without spinning, if the server has that setting.
    pub fn without_spin<'a>(&'a self, case: &'a Case) -> &'a Case {
        let matches = |other: &&Case| other.spin == Spin::Off && other.server == case.server && other.has_load_of(case);
        self.cases.iter().find(matches).unwrap_or(case)
    }

    /// The cases of each server, and spin setting or point of the grid, through the steps of the sweep.
    pub fn series(&self) -> Vec<Vec<&Case>> {
        let mut series: Vec<Vec<&Case>> = Vec::new();
        for case in self.cases.iter().filter(|case| case.error.is_none()) {
            match series.iter_mut().find(|cases| cases[0].label() == case.label()) {
                Some(cases) => cases.push(case),
                None => series.push(vec![case]),
            }
        }
        series
    }
}
