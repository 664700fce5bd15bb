//! Compares servers. They take turns run by run, so that a change in the machine's speed falls on all of them alike.
//!
//! A binary is started afresh and pinned for every run. A server that is already running is taken as it is, and saved
//! results take no turns.

mod binary;
mod config;
mod disk;
mod external;
mod jitter;
mod launch;
mod link;
mod placement;
mod plan;
pub mod relay;
mod restart;
mod runner;
mod server;
mod spec;
mod store;

use std::path::PathBuf;
use std::time::Duration;

use self::binary::Binary;
use self::config::RunConfig;
use self::placement::Placement;
use self::plan::{Entry, Step};
use self::runner::Runner;
pub use self::server::Lineup;
use self::server::{Server, Source};
use self::store::StoreRoot;
use super::BenchError;
use super::explain::Explainer;
use super::grid::Grid;
use super::host::{Cpus, interrupt};
use super::load::{Outcome, histogram};
use super::progress::{Progress, planned};
use super::report::HdrLog;
use super::results::{Latency, Report, ScenarioReport, Spread, StoreReport};
use super::scenario::{Kind, Overrides, Scenario};
use crate::tools::client::{Credentials, Tls};

pub struct Options {
    /// `[LABEL=]PID`, for a running server whose CPU time and memory are to be measured.
    pub pids: Vec<String>,
    /// `LABEL=SCENARIO,...`, for a server that is to run only some scenarios.
    pub only: Vec<String>,
    /// The loads on which every server runs, and the settings of each corelay that the rig starts, unless it is the peer.
    pub grid: Grid,
    /// The flags that have changed the scenarios.
    pub overrides: Overrides,
    /// Whether to say where the time of timed scenarios went.
    pub explain: bool,
    pub runs: usize,
    pub baselines: bool,
    pub server_cpus: Option<Cpus>,
    pub generator_cpus: Option<Cpus>,
    pub threads: Option<usize>,
    pub timeout: Duration,
    pub hdr_log: Option<PathBuf>,
    /// Where each run that has a config file gets a directory.
    pub store_dir: PathBuf,
    /// For running servers, and for those whose own command asks for them in scenarios that do not configure their own.
    pub credentials: Credentials,
    pub tls: Tls,
}

struct Comparison<'a> {
    options: &'a Options,
    threads: usize,
    /// False if the rig starts no server and was given no CPUs, and so cannot know which are free.
    pins_generator: bool,
    progress: Progress,
    hdr_log: Option<HdrLog>,
    /// Present if any scenario needs a config file.
    stores: Option<StoreRoot>,
}

/// A failed run is recorded in its case and the rest go on, so that one fault does not cost a long comparison.
pub fn run(scenarios: &[Scenario], lineup: Lineup, options: &Options) -> Result<Report, BenchError> {
    let placement = Placement::choose(options.server_cpus.as_ref(), options.generator_cpus.as_ref())?;
    let servers = lineup.assemble(scenarios, options)?;
    plan::check(scenarios, &servers, options)?;
    let starts_servers = servers.iter().any(Server::is_started);
    let needs_stores = starts_servers && scenarios.iter().any(|scenario| scenario.kind.is_jetstream());
    let needs_configs = scenarios.iter().any(Scenario::needs_config);
    needs_configs.then(interrupt::catch).transpose()?;
    let stores = (starts_servers && needs_configs).then(|| StoreRoot::open(&options.store_dir)).transpose()?;
    let has_baselines = starts_servers && options.baselines;
    let plans: Vec<_> = scenarios
        .iter()
        .map(|scenario| plan::steps(scenario, &servers, &placement, stores.as_ref(), options))
        .collect::<Result<_, _>>()?;
    let steps = plans.iter().flat_map(|(steps, _)| steps);
    let run_time: Duration = steps
        .map(|step| planned(&step.load) * step.entries.iter().filter(|entry| entry.is_to_be_run()).count() as u32)
        .sum();
    let probe_time = (jitter::DURATION + disk::DURATION * u32::from(needs_stores)) * u32::from(has_baselines);
    let mut comparison = Comparison {
        options,
        threads: options.threads.unwrap_or(placement.generator.count()),
        pins_generator: starts_servers || options.generator_cpus.is_some(),
        hdr_log: options.hdr_log.as_deref().map(HdrLog::create).transpose()?,
        progress: Progress::new((run_time + probe_time) * options.runs as u32),
        stores,
    };

    let server_cpus = starts_servers.then(|| placement.server.clone());
    let generator_cpus = comparison.pins_generator.then(|| placement.generator.clone());
    let mut report = Report::new(options.runs, comparison.threads, server_cpus, generator_cpus);
    report.servers = servers.iter().map(Server::entry).collect();
    report.grid = options.grid.clone();
    if has_baselines {
        report.jitter = comparison.probe_jitter(&placement.server.one(0))?;
    }
    if needs_stores {
        report.store = comparison.describe_stores(&placement.server.one(0))?;
    }
    for (index, (scenario, (mut steps, skipped))) in scenarios.iter().zip(plans).enumerate() {
        comparison.progress.announce(&format!("[{}/{}] {}", index + 1, scenarios.len(), scenario.name));
        steps.iter_mut().try_for_each(|step| comparison.run_step(step))?;
        let cases = steps.into_iter().flat_map(|step| step.entries).map(|entry| entry.case).collect();
        report.scenarios.push(ScenarioReport::new(scenario, cases, skipped, &report.servers));
    }
    Ok(report)
}

impl Comparison<'_> {
    fn probe_jitter(&self, cpu: &Cpus) -> Result<Option<Latency>, BenchError> {
        self.progress.describe("jitter probe".into());
        let mut lateness = histogram();
        for _ in 0..self.options.runs {
            lateness += jitter::probe(cpu)?;
            self.progress.advance(jitter::DURATION);
        }
        Ok(Latency::of(&lateness))
    }

    fn describe_stores(&self, cpu: &Cpus) -> Result<Option<StoreReport>, BenchError> {
        let Some(stores) = &self.stores else { return Ok(None) };
        let (mut latencies, mut rates) = (histogram(), Vec::new());
        if self.options.baselines {
            self.progress.describe("disk probe".into());
            for _ in 0..self.options.runs {
                interrupt::check()?;
                let (run_latencies, rate) = disk::probe(stores, cpu)?;
                latencies += run_latencies;
                rates.push(rate);
                self.progress.advance(disk::DURATION);
            }
        }
        Ok(Some(StoreReport {
            filesystem: stores.filesystem.clone(),
            in_memory: stores.is_in_memory(),
            sync_latency: Latency::of(&latencies),
            write_bytes_per_s: Spread::of(rates.into_iter()),
        }))
    }

    fn run_step(&mut self, step: &mut Step) -> Result<(), BenchError> {
        let mut entries: Vec<_> = step.entries.iter_mut().filter(|entry| entry.is_to_be_run()).collect();
        let (runs, count) = (self.options.runs, entries.len());
        for round in 0..runs {
            // Each round starts with another server, so that none always follows the same one.
            for turn in 0..count {
                let entry = &mut *entries[(round + turn) % count];
                let label = entry.case.label();
                self.progress.describe(format!("{}: {label}, run {} of {runs}", step.load.name, round + 1));
                if entry.case.error.is_none() {
                    let (outcome, case) = (self.run_once(entry, &step.load), &mut entry.case);
                    match outcome {
                        Ok(outcome) => {
                            self.hdr_log.as_mut().map(|log| log.append(&step.load.name, case, &outcome)).transpose()?;
                            case.add(&outcome);
                            case.explanation = entry.explainer.as_ref().map(Explainer::explanation);
                        }
                        Err(error) => case.fail(error),
                    }
                }
                interrupt::check()?;
                self.progress.advance(planned(&step.load));
            }
        }
        Ok(())
    }

    fn run_once(&self, entry: &mut Entry, load: &Scenario) -> Result<Outcome, String> {
        let server = entry.server;
        match &server.source {
            Source::Started(binary) => self.start_and_run(binary, entry, &server.variant_of(load)),
            Source::Running(external) => {
                let cpus = self.pins_generator.then_some(&entry.cpus);
                external.run(load, cpus, self.threads).map_err(|error| error.to_string())
            }
            Source::Saved(_) => unreachable!("saved results take no turns"),
        }
    }

    fn start_and_run(&self, server: &Binary, entry: &mut Entry, load: &Scenario) -> Result<Outcome, String> {
        let Entry { cpus, case, explainer, .. } = entry;
        let stores = self.stores.as_ref().filter(|_| load.needs_config());
        let directory = stores.map(StoreRoot::fresh).transpose().map_err(|error| error.to_string())?;
        let Options { credentials, tls, timeout, .. } = self.options;
        let mut config = RunConfig::new(credentials.clone(), tls.clone());
        if let Some(directory) = &directory {
            config.prepare(load, directory).map_err(|error| error.to_string())?;
        }
        let runner = Runner {
            server,
            spin: case.spin,
            point: &case.settings,
            load,
            cpus,
            config,
            threads: self.threads,
            timeout: *timeout,
            is_explained: explainer.is_some(),
        };
        match load.kind {
            Kind::Restart => restart::run(&runner),
            _ => runner.run(explainer.as_mut()),
        }
    }
}
