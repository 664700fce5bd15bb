//! Runs one scenario, once, against a server that is already running.

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{slice, thread};

use super::BenchError;
use super::explain::{Explainer, LogPosition, advice};
use super::host::{Cpus, Process, interrupt, reserve_connections};
use super::load::{self, Outcome, Setup};
use super::monitor::{Monitor, MonitorError};
use super::progress::{Progress, planned};
use super::report::{HdrLog, SampleFile};
use super::results::{Case, Origin, Report, ScenarioReport, ServerEntry, ServerKind, Spin};
use super::running::{Survey, survey};
use super::scenario::{Measure, Scenario};
use crate::tools::client::{ServerInfo, ServerUrl, Tls};

/// Rare enough that drawing the bar does not show in the figures.
const REDRAW: Duration = Duration::from_millis(250);

pub struct Options {
    pub url: ServerUrl,
    pub tls: Tls,
    /// The server's process, for its CPU time and memory.
    pub pid: Option<u32>,
    pub threads: usize,
    pub generator_cpus: Option<Cpus>,
    pub timeout: Duration,
    pub samples: Option<PathBuf>,
    pub hdr_log: Option<PathBuf>,
    /// Where to ask the server for its view of each message.
    pub explain: Option<Monitor>,
}

pub fn run(scenario: &Scenario, options: &Options) -> Result<Report, BenchError> {
    check(scenario, options)?;
    if scenario.kind.is_jetstream() {
        interrupt::catch()?;
    }
    let process = options.pid.map(Process::open).transpose()?;
    let mut samples = options.samples.as_deref().map(SampleFile::create).transpose()?;
    let mut hdr_log = options.hdr_log.as_deref().map(HdrLog::create).transpose()?;
    let url = ServerUrl { demands_tls: options.url.demands_tls || scenario.tls, ..options.url.clone() };
    let setup = Setup {
        url: &url,
        tls: &options.tls,
        speaks_nats: true,
        process: process.as_ref(),
        threads: options.threads,
        cpus: options.generator_cpus.as_ref(),
        shares_cpus: options.generator_cpus.is_none() && Cpus::allowed()?.count() <= options.threads,
        timeout: options.timeout,
        keep_samples: samples.is_some() || options.explain.is_some(),
    };
    let points = scenario.points();
    points.iter().try_for_each(|point| reserve_connections(point.connection_count()))?;
    let Survey { info, streams_checked } = survey(&url, &options.tls, options.timeout, slice::from_ref(scenario))?;
    options.explain.as_ref().map_or(Ok(()), |monitor| check_monitor(monitor, scenario, &url, &info))?;
    let progress = Progress::new(points.iter().map(planned).sum());
    progress.describe(scenario.name.clone());
    let label = url.to_string();
    let (mut cases, mut version) = (Vec::new(), String::new());
    let sampling = advice::sampling_for_all_steps(scenario);
    for point in &points {
        let position = options.explain.as_ref().map(|monitor| LogPosition::at_end(monitor, sampling));
        let position = position.transpose().map_err(unexplained)?;
        let outcome = run_with_progress(point, &setup, &progress)?;
        let mut case = Case::new(&label, Spin::Default, point, None);
        case.explanation = position.map(|position| {
            let mut explainer = Explainer::new(1, sampling).of_load(point);
            explainer.add(&outcome.samples, &outcome.join_keys, position.read_on());
            explainer.explanation()
        });
        samples.as_mut().map(|file| file.append(point.rate.unwrap_or(0), &outcome.samples)).transpose()?;
        hdr_log.as_mut().map(|log| log.append(&scenario.name, &case, &outcome)).transpose()?;
        case.add(&outcome);
        cases.push(case);
        version = outcome.server_version;
    }
    let mut report = Report::new(1, options.threads, None, options.generator_cpus.clone());
    let origin = Origin::Running { streams_checked };
    report.servers.push(ServerEntry { label, kind: ServerKind::Other, version, command: None, origin });
    report.scenarios.push(ScenarioReport::new(scenario, cases, Vec::new(), &report.servers));
    Ok(report)
}

fn check(scenario: &Scenario, options: &Options) -> Result<(), BenchError> {
    let refuse = |problem: &str| Err(BenchError::Input(format!("{}: {problem}", scenario.name)));
    // This comes first, since `compare` would refuse the same.
    let given = [
        ("--explain", options.explain.is_some()),
        ("--samples", options.samples.is_some()),
        ("--hdr-log", options.hdr_log.is_some()),
    ];
    if let Some((flag, _)) = given.iter().find(|(_, is_given)| *is_given && scenario.measure() != Measure::Latency) {
        let advice = match &options.explain {
            Some(monitor) => advice::timing_and_server_flags(scenario, monitor.port()),
            None => advice::timing(scenario),
        };
        return refuse(&format!("{flag} needs timed messages; {advice}"));
    }
    if !scenario.sweep.shards.is_empty() {
        return refuse("a sweep of shards restarts the server, so it needs `corelay bench compare`");
    }
    if scenario.measure() == Measure::Restart {
        return refuse("it kills and restarts the server, so it needs `corelay bench compare`");
    }
    options.generator_cpus.as_ref().map_or(Ok(()), |cpus| cpus.check_allowed("--generator-cpus"))
}

/// Client ids repeat from server to server, so another server's samples would match, and mean nothing.
fn check_monitor(monitor: &Monitor, scenario: &Scenario, url: &ServerUrl, info: &ServerInfo) -> Result<(), BenchError> {
    if info.product().starts_with("nats-server") {
        return Err(unexplained(format!(
            "{url} is {}, and only corelay times messages; leave the flag out",
            info.product()
        )));
    }
    let problem = match monitor.server_id() {
        Ok(id) if id == info.server_id => return Ok(()),
        Ok(_) => format!("it belongs to another server than {url}"),
        Err(MonitorError::NotFound(_)) => "it is no monitoring port, or its http_base_path is missing".into(),
        Err(error @ MonitorError::Connect(_)) => {
            let flags = advice::server_flags(scenario, monitor.port());
            let cure = format!("start corelay with `{flags}`, or name the port that it has with --monitor");
            return Err(unexplained(format!("{monitor}: {error}; {cure}")));
        }
        Err(error) => error.to_string(),
    };
    // Something else has this port, so corelay cannot.
    let flags = advice::server_flags(scenario, "PORT");
    Err(unexplained(format!(
        "{monitor}: {problem}; start corelay with `{flags}` on a free port, and add --monitor PORT"
    )))
}

fn unexplained(problem: String) -> BenchError {
    BenchError::Input(format!("--explain: {problem}"))
}

fn run_with_progress(point: &Scenario, setup: &Setup, progress: &Progress) -> Result<Outcome, BenchError> {
    if !progress.is_shown() {
        return load::run(point, setup);
    }
    let (running, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut left = planned(point);
            while ended.recv_timeout(REDRAW) == Err(RecvTimeoutError::Timeout) {
                progress.advance(REDRAW.min(left));
                left = left.saturating_sub(REDRAW);
            }
            progress.advance(left);
        });
        let _running = running;
        load::run(point, setup)
    })
}
