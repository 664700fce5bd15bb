//! `corelay store`, and its `check`, which reports on each stream of a stopped broker, and changes nothing.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Parser, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};

use super::read_only_disk::ReadOnlyDisk;
use crate::base::ids::StreamSeq;
use crate::base::text::counted;
use crate::config::GLOBAL_ACCOUNT;
use crate::jetstream::standalone::StreamConfig;
use crate::jetstream::{RecoveredStream, StreamDefinition};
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
    /// Salvage what can be read into a new store, and leave the old one as it is. Exits with 1 if there was damage, and
    /// with 2 if it made no new store
    Repair(super::repair::RepairArgs),
    /// Copy a running nats-server's streams and consumers, or catch up with them. Exits with 1 if any was not
    /// imported, and with 2 if it cannot go on
    #[cfg(feature = "tools")]
    Import(Box<super::import::ImportArgs>),
}

pub(super) fn command() -> clap::Command {
    <Store as clap::CommandFactory>::command().name("store")
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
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
        Command::Repair(args) => return super::repair::main(&args),
        #[cfg(feature = "tools")]
        Command::Import(args) => return super::import::main(*args),
    };
    match open(&dir) {
        Ok((disk, folders)) if check(&disk, &folders) => ExitCode::SUCCESS,
        Ok(_) => ExitCode::FAILURE,
        Err(refusal) => super::report(&format!("cannot check {dir:?}: {refusal}"), ExitCode::from(2)),
    }
}

pub(super) fn lock(dir: &Path) -> Result<ReadOnlyDisk, Refusal> {
    let inner = dir.join("jetstream");
    // This refuses what is no directory, such as a named pipe, whose opening would block.
    dir.read_dir().map_err(RootError::Io)?;
    Ok(ReadOnlyDisk::lock(if inner.is_dir() { &inner } else { dir })?)
}

fn open(dir: &Path) -> Result<(ReadOnlyDisk, Vec<Folder>), Refusal> {
    let disk = lock(dir)?;
    let folders = store::check_root(&disk)?.ok_or(Refusal::NoStore)?;
    Ok((disk, folders))
}

/// It counts the bytes of these streams.
pub(super) fn progress_bar(disk: &dyn Disk, folders: &[Folder]) -> ProgressBar {
    let style = ProgressStyle::with_template("[{bar:30}] {percent:>3}% {bytes}/{total_bytes} {wide_msg}");
    let bar = ProgressBar::new(folders.iter().map(|&folder| size_of_folder(disk, folder)).sum());
    bar.with_style(style.expect("a valid template").progress_chars("=> "))
}

/// Prints the report, and returns whether the store is sound.
fn check(disk: &ReadOnlyDisk, folders: &[Folder]) -> bool {
    let bar = progress_bar(disk, folders);
    // With standard output gone, the status is all that is left to say it.
    let print = |text: &str| bar.suspend(|| _ = writeln!(io::stdout(), "{text}"));
    let journal_damage = disk.journal_damage();
    journal_damage.iter().for_each(|line| print(line));
    let mut damaged = 0;
    for &folder in folders {
        let checked = Checked::new(disk, folder, &bar);
        damaged += usize::from(checked.inspection.is_damaged());
        print(&checked.describe(folder));
    }
    bar.finish_and_clear();
    let verdict = match (damaged, journal_damage.is_empty()) {
        (0, true) => "no damage".into(),
        (0, false) => "and a journal is damaged".into(),
        _ => format!("{damaged} damaged"),
    };
    print(&format!("{} checked, {verdict}", counted(folders.len() as u64, "stream")));
    damaged == 0 && journal_damage.is_empty()
}

/// For the progress bar alone. What cannot be read is reported by the check.
fn size_of_folder(disk: &dyn Disk, folder: Folder) -> u64 {
    let names = disk.list(&folder.path()).unwrap_or_default();
    names.iter().filter_map(|name| disk.open(&folder.path().join(name)).ok()?.data_len().ok()).sum()
}

pub(super) struct Checked {
    /// Its account's, and its own.
    name: Option<(String, String)>,
    /// `None` if it does not open.
    contents: Option<(Totals, Arc<StreamConfig>)>,
    inspection: Inspection,
}

impl Checked {
    pub(super) fn new(disk: &dyn Disk, folder: Folder, bar: &ProgressBar) -> Self {
        let end = bar.position() + size_of_folder(disk, folder);
        bar.set_message(folder.path().display().to_string());
        let (mut inspection, mut name) = (Inspection::new(folder), None);
        let logged = inspection.log(disk, |note| {
            name =
                name.take().or_else(|| StreamDefinition::in_note(note).map(|it| (it.account, it.config.name.clone())))
        });
        let contents = logged.and_then(|()| {
            let state = RecoveredStream::read(disk, folder)?.state;
            let (store, config) = (state.store(), Arc::clone(state.config()));
            inspection.messages(disk, store, |bytes| bar.inc(bytes)).map(|()| (*store.totals(), config))
        });
        let contents = contents.map_err(|cause| inspection.add(Finding::Unreadable(cause))).ok();
        bar.set_position(end);
        Self { name, contents, inspection }
    }

    /// Its account and its config, unless it is damaged.
    pub(super) fn as_sound(&self) -> Option<(String, Arc<StreamConfig>)> {
        let ((account, _), (_, config)) = self.name.clone().zip(self.contents.clone())?;
        (!self.inspection.is_damaged()).then_some((account, config))
    }

    pub(super) fn describe(&self, folder: Folder) -> String {
        let name = self.name.as_ref().map_or("a stream".into(), |(account, name)| describe_name(account, name));
        let verdict = match self.contents.as_ref().filter(|_| !self.inspection.is_damaged()) {
            Some((it, _)) => format!("ok, {}, last sequence {}", counted(it.messages, "message"), it.last_seq.0),
            None => "DAMAGED".into(),
        };
        let mut lines = vec![format!("{name} in {}: {verdict}", folder.path().display())];
        lines.extend(self.describe_findings());
        lines.extend(Some(&self.inspection.lost).filter(|lost| lost.count > 0).map(describe_lost));
        lines.join("\n  ")
    }

    pub(super) fn describe_findings(&self) -> impl Iterator<Item = String> {
        let Inspection { findings, damage_count, .. } = &self.inspection;
        let unlisted = damage_count.saturating_sub(findings.len() as u64);
        findings.iter().map(Finding::to_string).chain((unlisted > 0).then(|| format!("and {unlisted} more")))
    }
}

pub(super) fn describe_name(account: &str, name: &str) -> String {
    let name = name.escape_debug();
    if account == GLOBAL_ACCOUNT { name.to_string() } else { format!("{name} of account {}", account.escape_debug()) }
}

pub(super) fn describe_lost(lost: &Lost) -> String {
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
