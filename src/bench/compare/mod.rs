//! Compares server binaries on this machine. Every run gets a fresh, pinned server, and the servers take turns run by
//! run, so that a change in the machine's mood falls on all of them alike.

mod contender;
mod jitter;
mod launch;
mod placement;
pub mod relay;

use std::path::PathBuf;
use std::time::Duration;

use self::contender::Contender;
use self::launch::Running;
use self::placement::{Placement, Seats};
use super::BenchError;
use super::host::{Cpus, reserve_connections};
use super::load::{self, Outcome, Setup, histogram};
use super::progress::{Progress, planned};
use super::report::HdrLog;
use super::results::{Case, Latency, Report, ScenarioReport, Spin};
use super::scenario::Scenario;

pub struct Options {
    /// Command lines. Targets are judged for the first.
    pub servers: Vec<String>,
    pub peer: Option<String>,
    /// `LABEL=SCENARIO,...`, for a server that is to run only some scenarios.
    pub only: Vec<String>,
    pub runs: usize,
    pub baselines: bool,
    pub server_cpus: Option<Cpus>,
    pub generator_cpus: Option<Cpus>,
    pub threads: Option<usize>,
    pub timeout: Duration,
    pub hdr_log: Option<PathBuf>,
}

/// One load, and everything that is to run under it.
struct Heat<'a> {
    load: Scenario,
    seats: Seats,
    entries: Vec<(&'a Contender, Case)>,
}

struct Comparison<'a> {
    options: &'a Options,
    threads: usize,
    progress: Progress,
    hdr_log: Option<HdrLog>,
}

/// A failed run is recorded in its case and the rest go on, so that one fault does not cost a long comparison.
pub fn run(scenarios: &[Scenario], options: &Options) -> Result<Report, BenchError> {
    let placement = Placement::choose(options.server_cpus.as_ref(), options.generator_cpus.as_ref())?;
    let contenders = contender::line_up(options, scenarios)?;
    let plans: Vec<_> = scenarios.iter().map(|scenario| plan(scenario, &contenders, &placement)).collect();
    let heats = plans.iter().flat_map(|(heats, _)| heats);
    let run_time: Duration = heats.map(|heat| planned(&heat.load) * heat.entries.len() as u32).sum();
    let jitter_time = if options.baselines { jitter::DURATION } else { Duration::ZERO };
    let mut comparison = Comparison {
        options,
        threads: options.threads.unwrap_or(placement.generator.count()),
        hdr_log: options.hdr_log.as_deref().map(HdrLog::create).transpose()?,
        progress: Progress::new((run_time + jitter_time) * options.runs as u32),
    };

    let (server_cpus, generator_cpus) = (placement.server.clone(), placement.generator.clone());
    let mut report = Report::new(options.runs, comparison.threads, Some(server_cpus), Some(generator_cpus));
    report.servers = contenders.iter().map(Contender::entry).collect();
    if options.baselines {
        report.jitter = comparison.probe_jitter(&placement.server.one(0))?;
    }
    for (index, (scenario, (mut heats, skipped))) in scenarios.iter().zip(plans).enumerate() {
        comparison.progress.announce(&format!("[{}/{}] {}", index + 1, scenarios.len(), scenario.name));
        heats.iter_mut().try_for_each(|heat| comparison.run_heat(heat))?;
        let cases = heats.into_iter().flat_map(|heat| heat.entries).map(|(_, case)| case).collect();
        report.scenarios.push(ScenarioReport::new(scenario, cases, skipped, &report.servers));
    }
    Ok(report)
}

/// The heats of a scenario that this machine can hold, and why it cannot hold the others.
fn plan<'a>(scenario: &Scenario, contenders: &'a [Contender], placement: &Placement) -> (Vec<Heat<'a>>, Vec<String>) {
    let (mut heats, mut skipped) = (Vec::new(), Vec::new());
    for load in scenario.points() {
        match placement.seat(load.shards).and_then(|seats| reserve_connections(load.connection_count()).map(|()| seats))
        {
            Ok(seats) => {
                let entries = contenders.iter().flat_map(|contender| {
                    let case = |spin| Case::new(&contender.label, spin, &load, Some(seats.server.clone()));
                    contender.spins(&load).iter().map(move |&spin| (contender, case(spin)))
                });
                heats.push(Heat { entries: entries.collect(), load, seats });
            }
            Err(reason) => {
                // The steps of a sweep only grow.
                skipped.push(reason.to_string());
                break;
            }
        }
    }
    (heats, skipped)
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

    fn run_heat(&mut self, heat: &mut Heat) -> Result<(), BenchError> {
        let (runs, count) = (self.options.runs, heat.entries.len());
        for round in 0..runs {
            // Each round starts with another server, so that none always follows the same one.
            for turn in 0..count {
                let (contender, case) = &mut heat.entries[(round + turn) % count];
                self.progress.describe(format!("{}: {}, run {} of {runs}", heat.load.name, case.label(), round + 1));
                if case.error.is_none() {
                    match self.run_once(contender, case.spin, &heat.load, &heat.seats) {
                        Ok(outcome) => {
                            self.hdr_log.as_mut().map(|log| log.append(&heat.load.name, case, &outcome)).transpose()?;
                            case.add(&outcome);
                        }
                        Err(error) => case.fail(error),
                    }
                }
                self.progress.advance(planned(&heat.load));
            }
        }
        Ok(())
    }

    fn run_once(&self, contender: &Contender, spin: Spin, load: &Scenario, seats: &Seats) -> Result<Outcome, String> {
        let mut server = Running::start(|port| contender.command(port, spin, load), &seats.server)
            .map_err(|reason| format!("cannot start the server: {reason}"))?;
        let setup = Setup {
            url: &server.url,
            speaks_nats: contender.speaks_nats(),
            process: Some(&server.process),
            threads: self.threads,
            cpus: Some(&seats.generator),
            shares_cpus: seats.shared,
            timeout: self.options.timeout,
            keep_samples: false,
        };
        load::run(load, &setup).map_err(|error| match server.obituary() {
            Some(obituary) => format!("{error}; {obituary}"),
            None => error.to_string(),
        })
    }
}
