//! The log file and its backups, which have nats-server's names. No other file is ever renamed or removed.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use super::line::{Line, Severity};
use crate::config::Logging;

/// What follows the file's name in a backup's. Such names sort by age.
const STAMP: &str = ".%Y.%m.%d.%H.%M.%S%.9f";

pub struct LogFile {
    path: PathBuf,
    file: File,
    bytes: u64,
    bytes_max: u64,
    /// `bytes_max`, or more after a rotation that did not help.
    rotate_above_bytes: u64,
    files_max: Option<usize>,
}

impl LogFile {
    pub fn open(path: &Path, settings: &Logging) -> Result<Self, String> {
        let (file, bytes_max) = (open(path)?, settings.file_bytes_max.unwrap_or(u64::MAX));
        let bytes = size(&file);
        Ok(Self {
            path: path.into(),
            file,
            bytes,
            bytes_max,
            rotate_above_bytes: bytes_max,
            files_max: settings.files_max,
        })
    }

    pub fn reopen(&mut self) -> Result<(), String> {
        self.file = open(&self.path)?;
        (self.bytes, self.rotate_above_bytes) = (size(&self.file), self.bytes_max);
        Ok(())
    }

    /// What it takes before it is due for rotation.
    pub fn room_bytes(&self) -> u64 {
        self.rotate_above_bytes.saturating_sub(self.bytes)
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let written = self.file.write_all(bytes);
        // Asking, unlike counting, notices a file that something else has truncated.
        self.bytes = size(&self.file);
        written
    }

    /// Begins a new file if this one is over its limit, and returns the lines that say what was done.
    pub fn rotate_if_full(&mut self, zone: &TimeZone) -> Vec<Line> {
        if self.bytes <= self.rotate_above_bytes {
            return Vec::new();
        }
        let mut notes = Vec::new();
        if let Err(cause) = self.rotate(zone, &mut notes) {
            notes.push(Line::now(Severity::Error, format!("Log rotation failed, and will be tried again: {cause}")));
        }
        if self.bytes > self.bytes_max {
            self.rotate_above_bytes = self.bytes.saturating_add(self.bytes_max);
        }
        notes
    }

    fn rotate(&mut self, zone: &TimeZone, notes: &mut Vec<Line>) -> Result<(), String> {
        let path = match fs::canonicalize(&self.path) {
            // Something else has moved it away.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return self.reopen(),
            found => found.map_err(|error| format!("cannot find {:?}: {error}", self.path))?,
        };
        let mut backup = path.clone().into_os_string();
        backup.push(zone.to_datetime(jiff::Timestamp::now()).strftime(STAMP).to_string());
        fs::rename(&path, &backup).map_err(|error| format!("cannot rename {path:?}: {error}"))?;
        self.reopen()?;
        notes.push(Line::now(Severity::Info, format!("Rotated log, backup saved as {backup:?}")));
        let Some(files_max) = self.files_max else { return Ok(()) };
        let backups = backups(&path).map_err(|error| format!("cannot list the backups of {path:?}: {error}"))?;
        for old in &backups[..backups.len().saturating_sub(files_max.saturating_sub(1))] {
            fs::remove_file(old).map_err(|error| format!("cannot remove {old:?}: {error}"))?;
            notes.push(Line::now(Severity::Info, format!("Purged log file {old:?}")));
        }
        Ok(())
    }
}

fn open(path: &Path) -> Result<File, String> {
    // Traces hold clients' messages, so the file is not for everyone to read.
    let opened = OpenOptions::new().append(true).create(true).mode(0o640).open(path);
    opened.map_err(|error| format!("cannot open the log file {path:?}: {error}"))
}

/// A pipe or a device has none, and so is never rotated.
fn size(file: &File) -> u64 {
    file.metadata().ok().filter(fs::Metadata::is_file).map_or(0, |metadata| metadata.len())
}

/// Oldest first.
fn backups(path: &Path) -> io::Result<Vec<PathBuf>> {
    let is_backup = |entry: &fs::DirEntry| {
        let name = entry.file_name();
        let stamp = name.as_bytes().strip_prefix(path.file_name().unwrap_or_default().as_bytes());
        stamp.is_some_and(|stamp| DateTime::strptime(STAMP, stamp).is_ok())
            && entry.file_type().is_ok_and(|kind| kind.is_file())
    };
    let entries = fs::read_dir(path.parent().unwrap_or(path))?.flatten();
    let mut backups: Vec<_> = entries.filter(is_backup).map(|entry| entry.path()).collect();
    backups.sort();
    Ok(backups)
}
