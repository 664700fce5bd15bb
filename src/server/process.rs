//! The broker as a process: its log, its files, its signals and its exit status.
//!
//! One thread takes requests in turn, so a reload, a step of lame duck mode and the shutdown never overlap.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;
use tracing::{error, info};

use super::broker::Broker;
use super::lame_duck::LameDuck;
use super::log::Log;
use super::run_files::{PidFile, PortsFile};
use super::systemd;
use crate::config::Config;
use crate::transport;

/// Beyond this their senders wait, and further signals of one kind merge.
const REQUESTS_MAX: usize = 16;
/// What a service manager is asked to allow for the shutdown, besides `write_deadline`.
const SHUTDOWN_TIME: Duration = Duration::from_secs(15);

/// Reads the file, the environment and the flags again. An error has one line per problem.
pub(crate) type Reread<'a> = &'a dyn Fn() -> Result<Config, String>;

enum Request {
    Signal(i32),
    /// The broker's own certificate is revoked.
    Stop,
    /// From the system account, which waits for the outcome.
    Reload(SyncSender<Result<(), String>>),
}

struct Process<'a> {
    broker: Broker,
    log: &'a Log,
    reread: Reread<'a>,
    ports_file: Option<PortsFile>,
    lame_duck: Option<LameDuck>,
}

/// Runs a broker until a signal ends it.
pub(crate) fn run(config: &Config, reread: Reread) -> ExitCode {
    let log = match Log::install(&config.logging) {
        Ok(log) => log,
        Err(cause) => return fail(&cause),
    };
    let result = serve(config, reread, &log);
    if let Err(cause) = &result {
        log.fatal(cause);
    }
    log.finish();
    let logging = &config.logging;
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(cause) if logging.file.is_some() || logging.syslog || logging.remote_syslog.is_some() => fail(&cause),
        Err(_) => ExitCode::FAILURE,
    }
}

fn fail(cause: &str) -> ExitCode {
    // With standard error gone, the status is all that is left to say it.
    let _ = writeln!(io::stderr(), "corelay: {cause}");
    ExitCode::FAILURE
}

fn serve(config: &Config, reread: Reread, log: &Log) -> Result<(), String> {
    // A signal that arrives during start-up waits here, and is then handled in good order.
    let (sender, requests) = mpsc::sync_channel(REQUESTS_MAX);
    forward_signals(sender.clone()).map_err(|error| format!("cannot handle signals: {error}"))?;
    let revoked = sender.clone();
    transport::on_revocation(move || _ = revoked.send(Request::Stop));
    // Whoever can connect can rely on the pid file, so it is written first.
    let pid_file = config.pid_file.as_deref().map(PidFile::write).transpose()?;
    let broker = Broker::start(config).map_err(|error| error.to_string())?;
    broker.monitor.on_reload_request(move || ask_for_reload(&sender));
    pid_file.into_iter().for_each(PidFile::keep);
    let ports_file = config.ports_file_dir.as_deref().and_then(|directory| {
        PortsFile::write(directory, config, &broker).inspect_err(|cause| error!("Going on, but {cause}")).ok()
    });
    systemd::ready();

    let mut process = Process { broker, log, reread, ports_file, lame_duck: None };
    process.take_requests(requests);
    systemd::stopping(process.shutdown_time());
    drop(process);
    info!("Server exiting");
    Ok(())
}

fn ask_for_reload(requests: &SyncSender<Request>) -> Result<(), String> {
    let (sender, outcome) = mpsc::sync_channel(1);
    _ = requests.send(Request::Reload(sender));
    outcome.recv().unwrap_or_else(|_| Err("the server is shutting down".into()))
}

fn forward_signals(requests: SyncSender<Request>) -> io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2])?;
    // It outlasts the receiver, so that a signal during the shutdown is still caught.
    let forward = move || signals.forever().for_each(|signal| _ = requests.send(Request::Signal(signal)));
    std::thread::Builder::new().name("signals".into()).spawn(forward).map(drop)
}

impl Process<'_> {
    /// Returns when it is time to shut down.
    fn take_requests(&mut self, requests: Receiver<Request>) {
        loop {
            let request = match &self.lame_duck {
                None => requests.recv().map_err(RecvTimeoutError::from),
                Some(duck) if duck.due <= Instant::now() => Err(RecvTimeoutError::Timeout),
                Some(duck) => requests.recv_timeout(duck.due.saturating_duration_since(Instant::now())),
            };
            let goes_on = match request {
                Ok(Request::Signal(signal)) => self.handle_signal(signal),
                Ok(Request::Stop) => false,
                Ok(Request::Reload(outcome)) => {
                    _ = outcome.send(self.reload());
                    true
                }
                Err(_) => self.lame_duck.as_mut().is_some_and(|duck| duck.advance(&self.broker)),
            };
            if !goes_on {
                return;
            }
        }
    }

    /// Returns whether the broker goes on.
    fn handle_signal(&mut self, signal: i32) -> bool {
        match signal {
            SIGHUP => _ = self.reload(),
            SIGUSR1 => self.log.reopen(),
            SIGUSR2 if self.lame_duck.is_some() => {}
            SIGUSR2 => {
                systemd::stopping(
                    self.broker.remote.shared.settings().config.lame_duck_duration + self.shutdown_time(),
                );
                self.lame_duck = LameDuck::begin(&self.broker);
                return self.lame_duck.is_some();
            }
            // A service manager sends it right after the command that begins lame duck mode.
            SIGTERM if self.lame_duck.is_some() => info!("Ignoring SIGTERM in lame duck mode; SIGINT ends it early"),
            _ => {
                info!("Trapped {}, shutting down", if signal == SIGINT { "SIGINT" } else { "SIGTERM" });
                return false;
            }
        }
        true
    }

    fn shutdown_time(&self) -> Duration {
        self.broker.remote.shared.settings().config.limits.write_deadline + SHUTDOWN_TIME
    }

    fn reload(&mut self) -> Result<(), String> {
        let is_stopping = self.lame_duck.is_some();
        if !is_stopping {
            systemd::reloading();
        }
        let result = self.try_reload();
        for problem in result.as_ref().err().into_iter().flat_map(|problems| problems.lines()) {
            error!("Failed to reload server configuration: {problem}");
        }
        if !is_stopping {
            systemd::ready();
        }
        result
    }

    /// Whatever was prepared is undone when it is dropped.
    fn try_reload(&mut self) -> Result<(), String> {
        let settings = self.broker.remote.shared.settings();
        let old = &settings.config;
        if old.file.is_none() {
            return Err("there is no config file; name one with -c".into());
        }
        let new = (self.reread)()?;
        let reload = self.broker.prepare_reload(&new).map_err(|error| error.to_string())?;
        let pid_file = if_moved(&old.pid_file, &new.pid_file).map(PidFile::write).transpose()?;
        let ports_file = if_moved(&old.ports_file_dir, &new.ports_file_dir)
            .map(|directory| PortsFile::write(directory, &new, &self.broker))
            .transpose()?;
        let log = (old.logging != new.logging).then(|| Log::prepare(&new.logging)).transpose()?;
        let committed = reload.commit(|| {
            log.into_iter().for_each(|prepared| self.log.switch(prepared));
            pid_file.into_iter().for_each(PidFile::keep);
            if ports_file.is_some() || new.ports_file_dir.is_none() {
                self.ports_file = ports_file;
            }
        });
        committed.map_err(|error| error.to_string())
    }
}

/// The new path, if it names another place than the old.
fn if_moved<'a>(old: &Option<PathBuf>, new: &'a Option<PathBuf>) -> Option<&'a Path> {
    let place = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
    new.as_deref().filter(|new| old.as_deref().map(place) != Some(place(new)))
}
