//! An open output, and the form that lines take on it.

use std::io::{self, Write};

use super::file::LogFile;
use super::line::{Line, Severity, Style};
use super::syslog::Syslog;
use crate::config::Logging;

/// Lines are gathered into writes of about this size.
pub const WRITE_BYTES: usize = 64 << 10;

pub enum Output {
    Stream(Box<dyn Write + Send>),
    File(LogFile),
    Syslog(Syslog),
}

pub struct Sink {
    pub output: Output,
    pub style: Style,
}

impl Sink {
    pub fn open(settings: &Logging) -> Result<Self, String> {
        let output = match (&settings.file, &settings.remote_syslog) {
            (Some(path), _) => Output::File(LogFile::open(path, settings)?),
            (None, Some(target)) => Output::Syslog(Syslog::remote(target)?),
            (None, None) if settings.syslog => Output::Syslog(Syslog::local()?),
            (None, None) => Output::Stream(Box::new(io::stderr())),
        };
        Ok(Self { output, style: Style::new(settings) })
    }

    /// A batch that is longer than this is due to be written.
    pub fn batch_bytes_max(&self) -> usize {
        match &self.output {
            Output::Stream(_) => WRITE_BYTES,
            Output::File(file) => file.room_bytes().min(WRITE_BYTES as u64) as usize,
            Output::Syslog(_) => 0,
        }
    }

    pub fn compose(&self, line: &Line, batch: &mut String) {
        match &self.output {
            Output::Syslog(syslog) => syslog.compose(&self.style, line, batch),
            _ => self.style.write(line, batch),
        }
    }

    pub fn write(&mut self, batch: &str) -> io::Result<()> {
        match &mut self.output {
            Output::Stream(stream) => stream.write_all(batch.as_bytes()),
            Output::Syslog(syslog) => syslog.write(batch),
            Output::File(file) => {
                let written = file.write(batch.as_bytes());
                // Written here, so that under a tiny limit they do not set off the next rotation.
                let mut notes = String::new();
                file.rotate_if_full(&self.style.zone).iter().for_each(|line| self.style.write(line, &mut notes));
                if !notes.is_empty() {
                    _ = file.write(notes.as_bytes());
                }
                written
            }
        }
    }

    /// Returns the line that says how it went.
    pub fn reopen(&mut self) -> Line {
        let Output::File(file) = &mut self.output else {
            return Line::now(Severity::Info, "Ignoring SIGUSR1: there is no log file to reopen".into());
        };
        match file.reopen() {
            Ok(()) => Line::now(Severity::Info, "Log file reopened".into()),
            Err(cause) => Line::now(Severity::Error, format!("Keeping the old log file: {cause}")),
        }
    }
}
