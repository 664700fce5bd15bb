//! Runs one scenario, once, against a server that is already running, or several that are linked.

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{slice, thread};

use super::BenchError;
use super::explain::{Explainer, LogPosition, advice};
use super::host::{Cpus, Processes, interrupt, reserve_connections};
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
    /// At least one. Publishers and requesters connect to the first, and subscribers and responders to any others.
    pub urls: Vec<ServerUrl>,
    pub tls: Tls,
    /// The servers' processes, whose CPU time and memory are summed.
    pub pids: Vec<u32>,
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
    let processes = Processes::open(&options.pids)?;
    let mut samples = options.samples.as_deref().map(SampleFile::create).transpose()?;
    let mut hdr_log = options.hdr_log.as_deref().map(HdrLog::create).transpose()?;
    let secured = |url: &ServerUrl| ServerUrl { demands_tls: url.demands_tls || scenario.tls, ..url.clone() };
    let urls: Vec<_> = options.urls.iter().map(secured).collect();
    let setup = Setup {
        url: &urls[0],
        linked_urls: &urls[1..],
        tls: &options.tls,
        speaks_nats: true,
        processes: processes.as_ref(),
        threads: options.threads,
        cpus: options.generator_cpus.as_ref(),
        shares_cpus: options.generator_cpus.is_none() && Cpus::allowed()?.count() <= options.threads,
        timeout: options.timeout,
        keep_samples: samples.is_some() || options.explain.is_some(),
    };
    let points = scenario.points();
    points.iter().try_for_each(|point| reserve_connections(point.connection_count()))?;
    let surveys = survey_each(&urls, scenario, options)?;
    options.explain.as_ref().map_or(Ok(()), |monitor| check_monitor(monitor, scenario, &urls[0], &surveys[0].info))?;
    let progress = Progress::new(points.iter().map(planned).sum());
    progress.describe(scenario.name.clone());
    let label = urls.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    let mut cases = Vec::new();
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
    }
    let mut report = Report::new(1, options.threads, None, options.generator_cpus.clone());
    let origin = Origin::Running { streams_checked: surveys.iter().all(|survey| survey.streams_checked) };
    let mut products: Vec<_> = surveys.iter().map(|survey| survey.info.product()).collect();
    products.dedup();
    let version = products.join(" and ");
    report.servers.push(ServerEntry { label, kind: ServerKind::Other, version, command: None, origin });
    report.scenarios.push(ScenarioReport::new(scenario, cases, Vec::new(), &report.servers));
    Ok(report)
}

/// Refuses a server that is named twice, since its messages would cross no link.
fn survey_each(urls: &[ServerUrl], scenario: &Scenario, options: &Options) -> Result<Vec<Survey>, BenchError> {
    let mut surveys: Vec<Survey> = Vec::new();
    for url in urls {
        let found = survey(url, &options.tls, options.timeout, slice::from_ref(scenario))?;
        if let Some(earlier) = surveys.iter().position(|other| other.info.server_id == found.info.server_id) {
            return Err(BenchError::Input(format!("{} and {url} are the same server", urls[earlier])));
        }
        surveys.push(found);
    }
    Ok(surveys)
}

fn check(scenario: &Scenario, options: &Options) -> Result<(), BenchError> {
    let refuse = |problem: &str| Err(BenchError::Input(format!("{}: {problem}", scenario.name)));
    let has_several = options.urls.len() > 1;
    if has_several && options.explain.is_some() {
        return refuse("--explain cannot follow a message from one server to another");
    }
    // This comes early, since `compare` would refuse the same.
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
    if has_several && !scenario.kind.takes("link") {
        return refuse("only the kinds \"pubsub\" and \"request\" take several servers");
    }
    if !has_several && scenario.link.is_some() {
        return refuse("it needs two linked servers; give --server URL1,URL2, or use `corelay bench compare`");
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
