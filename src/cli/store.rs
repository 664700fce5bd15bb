//! `corelay store`. Its `check` reports on each stream of a stopped broker, and changes nothing.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};

use super::read_only_disk::ReadOnlyDisk;
use crate::config::GLOBAL_ACCOUNT;
use crate::ids::StreamSeq;
use crate::import::counted;
use crate::jetstream::Saved;
use crate::store::{self, Disk, Finding, Folder, Inspection, Lost, RootError, Totals};

/// Works on the data of a stopped broker
#[derive(Parser)]
#[command(name = "corelay store", no_binary_name = true, bin_name = "corelay store")]
struct Store {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Verify every stream, changing nothing. Exits with 1 on damage, and with 2 if it cannot check
    Check {
        /// The directory given to -sd, or the jetstream directory in it
        dir: PathBuf,
    },
    /// Copy a running nats-server's streams and consumers, or catch up with them. Exits with 1 if any was not
    /// imported, and with 2 if it cannot go on
    Import(Box<super::import::ImportArgs>),
}

pub(super) fn command() -> clap::Command {
    <Store as clap::CommandFactory>::command().name("store")
}

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("it holds no store")]
    NoStore,
    #[error("a broker has it open; stop that first")]
    InUse,
    #[error("it holds nats-server's data, not corelay's")]
    NatsServer,
    #[error(transparent)]
    Root(RootError),
}

impl From<RootError> for Refusal {
    fn from(error: RootError) -> Self {
        match error {
            RootError::InUse => Self::InUse,
            RootError::NatsServer(_) => Self::NatsServer,
            error => Self::Root(error),
        }
    }
}

/// Runs `corelay store`, given the arguments after `store`.
pub fn main(arguments: Vec<OsString>) -> ExitCode {
    let dir = match Store::parse_from(arguments).command {
        Command::Check { dir } => dir,
        Command::Import(args) => return super::import::main(*args),
    };
    match open(&dir) {
        Ok((disk, folders)) if check(&disk, &folders) == 0 => ExitCode::SUCCESS,
        Ok(_) => ExitCode::FAILURE,
        Err(refusal) => super::report(&format!("cannot check {dir:?}: {refusal}"), ExitCode::from(2)),
    }
}

fn open(dir: &Path) -> Result<(ReadOnlyDisk, Vec<Folder>), Refusal> {
    let inner = dir.join("jetstream");
    // This refuses what is no directory, such as a named pipe, whose opening would block.
    dir.read_dir().map_err(RootError::Io)?;
    let disk = ReadOnlyDisk::lock(if inner.is_dir() { &inner } else { dir })?;
    let folders = store::check_root(&disk)?.ok_or(Refusal::NoStore)?;
    Ok((disk, folders))
}

/// Prints the report, and returns how many streams are damaged.
fn check(disk: &dyn Disk, folders: &[Folder]) -> usize {
    let sizes: Vec<_> = folders.iter().map(|&folder| size_of_folder(disk, folder)).collect();
    let style = ProgressStyle::with_template("[{bar:30}] {percent:>3}% {bytes}/{total_bytes} {wide_msg}");
    let bar = ProgressBar::new(sizes.iter().sum()).with_style(style.expect("a valid template").progress_chars("=> "));
    // With standard output gone, the status is all that is left to say it.
    let print = |text: &str| bar.suspend(|| _ = writeln!(io::stdout(), "{text}"));
    let mut damaged = 0;
    for (&folder, size) in folders.iter().zip(sizes) {
        let end = bar.position() + size;
        bar.set_message(folder.path().display().to_string());
        let checked = Checked::new(disk, folder, |bytes| bar.inc(bytes));
        bar.set_position(end);
        damaged += usize::from(checked.inspection.is_damaged());
        print(&checked.describe(folder));
    }
    bar.finish_and_clear();
    let verdict = if damaged == 0 { "no damage".into() } else { format!("{damaged} damaged") };
    print(&format!("{} checked, {verdict}", counted(folders.len() as u64, "stream")));
    damaged
}

/// For the progress bar alone. What cannot be read is reported by the check.
fn size_of_folder(disk: &dyn Disk, folder: Folder) -> u64 {
    let names = disk.list(&folder.path()).unwrap_or_default();
    names.iter().filter_map(|name| disk.open(&folder.path().join(name)).ok()?.data_len().ok()).sum()
}

struct Checked {
    /// Its account's, and its own.
    name: Option<(String, String)>,
    totals: Option<Totals>,
    inspection: Inspection,
}

impl Checked {
    fn new(disk: &dyn Disk, folder: Folder, advance: impl FnMut(u64)) -> Self {
        let (mut inspection, mut name) = (Inspection::new(folder), None);
        let logged = inspection.log(disk, |note| name = name.take().or_else(|| Saved::names_in(note)));
        let totals = logged.and_then(|()| {
            let Saved { store, .. } = Saved::read(disk, folder)?;
            inspection.messages(disk, &store, advance).map(|()| *store.totals())
        });
        let totals = totals.map_err(|cause| inspection.add(Finding::Unreadable(cause))).ok();
        Self { name, totals, inspection }
    }

    fn describe(&self, folder: Folder) -> String {
        let Inspection { findings, damage_count, lost, .. } = &self.inspection;
        let name = match &self.name {
            None => "a stream".into(),
            Some((account, name)) if account == GLOBAL_ACCOUNT => name.escape_debug().to_string(),
            Some((account, name)) => format!("{} of account {}", name.escape_debug(), account.escape_debug()),
        };
        let verdict = match self.totals.filter(|_| !self.inspection.is_damaged()) {
            Some(it) => format!("ok, {}, last sequence {}", counted(it.messages, "message"), it.last_seq.0),
            None => "DAMAGED".into(),
        };
        let mut lines = vec![format!("{name} in {}: {verdict}", folder.path().display())];
        lines.extend(findings.iter().map(Finding::to_string));
        if let unlisted @ 1.. = damage_count.saturating_sub(findings.len() as u64) {
            lines.push(format!("and {unlisted} more"));
        }
        lines.extend((lost.count > 0).then(|| describe_lost(lost)));
        lines.join("\n  ")
    }
}

fn describe_lost(lost: &Lost) -> String {
    let run = |run: &[StreamSeq]| match run {
        [first, .., last] => format!("{}-{}", first.0, last.0),
        _ => run[0].0.to_string(),
    };
    let mut parts: Vec<_> = lost.seqs.chunk_by(|one, next| one.next() == *next).map(run).collect();
    if let unlisted @ 1.. = lost.count - lost.seqs.len() as u64 {
        parts.push(format!("{unlisted} not listed"));
    }
    format!("{} lost, by sequence: {}", counted(lost.count, "message"), parts.join(", "))
}
