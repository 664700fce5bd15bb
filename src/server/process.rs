//! The broker as a process: its log, its pid file, its signals and its exit status.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;
use tracing::{info, warn};

use super::broker::Broker;
use super::log::Log;
use crate::config::Config;

/// The most of an earlier pid file that is kept to be put back.
const PID_FILE_BYTES_MAX: u64 = 4096;

/// Runs a broker until SIGINT or SIGTERM.
pub(crate) fn run(config: &Config) -> ExitCode {
    let log = match Log::install(&config.logging) {
        Ok(log) => log,
        Err(cause) => return fail(&cause),
    };
    let result = serve(config, &log);
    if let Err(cause) = &result {
        log.fatal(cause);
    }
    log.finish();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(cause) if config.logging.file.is_some() => fail(&cause),
        Err(_) => ExitCode::FAILURE,
    }
}

fn fail(cause: &str) -> ExitCode {
    // With standard error gone, the status is all that is left to say it.
    let _ = writeln!(io::stderr(), "corelay: {cause}");
    ExitCode::FAILURE
}

fn serve(config: &Config, log: &Log) -> Result<(), String> {
    // A signal that arrives during start-up waits here, and then stops the broker in good order.
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2])
        .map_err(|error| format!("cannot handle signals: {error}"))?;
    // Whoever can connect can rely on the pid file, so it is written first.
    let pid_file = config.pid_file.as_deref().map(PidFile::write).transpose()?;
    let broker = Broker::start(config).map_err(|error| {
        if let Some(pid_file) = pid_file {
            pid_file.undo();
        }
        error.to_string()
    })?;
    for signal in signals.forever() {
        match signal {
            SIGHUP => warn!("Ignoring SIGHUP: reloading the configuration is not available"),
            SIGUSR2 => warn!("Ignoring SIGUSR2: lame duck mode is not available"),
            SIGUSR1 => log.reopen(),
            _ => {
                info!("Trapped {}, shutting down", if signal == SIGINT { "SIGINT" } else { "SIGTERM" });
                break;
            }
        }
    }
    broker.shutdown();
    info!("Server exiting");
    Ok(())
}

struct PidFile<'a> {
    path: &'a Path,
    earlier: io::Result<Vec<u8>>,
}

impl<'a> PidFile<'a> {
    fn write(path: &'a Path) -> Result<Self, String> {
        let earlier = fs::metadata(path).and_then(|metadata| {
            let is_plain = metadata.is_file() && metadata.len() <= PID_FILE_BYTES_MAX;
            if is_plain { fs::read(path) } else { Err(io::ErrorKind::InvalidData.into()) }
        });
        fs::write(path, std::process::id().to_string())
            .map_err(|error| format!("cannot write the pid file {path:?}: {error}"))?;
        Ok(Self { path, earlier })
    }

    /// A start often fails because a broker is already running, and the file is that broker's.
    fn undo(self) {
        let result = match self.earlier {
            Ok(bytes) => fs::write(self.path, bytes),
            Err(error) if error.kind() == io::ErrorKind::NotFound => fs::remove_file(self.path),
            Err(_) => Ok(()),
        };
        if let Err(error) = result {
            warn!("Cannot restore the pid file {:?}: {error}", self.path);
        }
    }
}
