//! `corelay store repair`: its flags, the directories that it refuses, and its report.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;
use indicatif::ProgressBar;

use super::read_only_disk::ReadOnlyDisk;
use super::store::{Checked, Refusal, describe_lost, describe_name, progress_bar};
use crate::base::text::{Text, counted};
use crate::base::time::Timestamp;
use crate::config::GLOBAL_ACCOUNT;
use crate::driver::RealDisk;
use crate::jetstream::standalone::{ConfigSource, Repair, Salvaged, Storage, StreamConfig, StreamDefaults};
use crate::store::{self, Disk, Folder, RootError};

/// The new store has this name until it is whole, so that no broker takes a part for all of it.
const UNFINISHED: &str = "jetstream.unfinished";
const CONFIG_BYTES_MAX: u64 = 64 << 20;

#[derive(Args)]
pub struct RepairArgs {
    /// The damaged store: the directory given to -sd, or the jetstream directory in it. It is never changed
    dir: PathBuf,
    /// Where the new store goes, to be given to -sd. It must be empty, or not exist
    new_dir: PathBuf,
    /// Give a damaged stream this config, in the API's JSON. NUMBER is that of its directory; it may be repeated
    #[arg(long = "config", value_name = "NUMBER=FILE", value_parser = parse_config_flag)]
    configs: Vec<(u64, PathBuf)>,
    /// The account that gets a stream whose own is lost
    #[arg(long, value_name = "NAME", default_value = GLOBAL_ACCOUNT, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    account: String,
}

fn parse_config_flag(text: &str) -> Result<(u64, PathBuf), &'static str> {
    let parsed = text.split_once('=').and_then(|(number, file)| Some((number.parse().ok()?, file.into())));
    parsed.ok_or("it must be the number of a stream's directory, `=` and a file, such as 1=orders.json")
}

pub fn main(args: &RepairArgs) -> ExitCode {
    match run(args) {
        Ok(0) => ExitCode::SUCCESS,
        Ok(_) => ExitCode::FAILURE,
        Err(problem) => super::report(&format!("cannot repair {:?}: {problem}", args.dir), ExitCode::from(2)),
    }
}

/// Returns how many streams and journals were damaged.
fn run(args: &RepairArgs) -> Result<usize, String> {
    let (old, folders) = open(&args.dir).map_err(|refusal| refusal.to_string())?;
    let new_dir = &args.new_dir;
    check_destination(&args.dir, new_dir).map_err(|problem| format!("cannot write to {new_dir:?}: {problem}"))?;
    let read = |(number, file): &(u64, PathBuf)| {
        read_config(file).map(|config| (Folder(*number), config)).map_err(|problem| format!("{file:?}: {problem}"))
    };
    let configs: BTreeMap<_, _> = args.configs.iter().map(read).collect::<Result<_, _>>()?;

    let bar = progress_bar(&old, &folders);
    let checks: BTreeMap<_, _> = folders.iter().map(|&it| (it, Checked::new(&old, it, &bar))).collect();
    bar.finish_and_clear();
    if let Some(folder) = configs.keys().find(|it| checks.get(*it).is_none_or(|checked| checked.as_sound().is_some())) {
        return Err(format!("--config names {}, which holds no damaged stream", folder.path().display()));
    }

    let unfinished = new_dir.join(UNFINISHED);
    let new = RealDisk::lock(&unfinished).map_err(|error| format!("cannot write to {new_dir:?}: {error}"))?;
    let publish = |damaged| {
        let renamed = fs::rename(&unfinished, new_dir.join("jetstream")).and_then(|()| File::open(new_dir)?.sync_all());
        renamed.map(|()| damaged).map_err(|error| format!("cannot write to {new_dir:?}: {error}"))
    };
    let damaged = fill(&old, &new, &checks, configs, &args.account).and_then(publish);
    let damaged = damaged.inspect_err(|_| _ = fs::remove_dir_all(&unfinished))?;
    let copied = counted((checks.len() - damaged) as u64, "stream");
    say(&format!("{copied} copied whole and {damaged} damaged; the new store is in {new_dir:?}"));
    let journal_damage = old.journal_damage();
    journal_damage.iter().for_each(|line| say(line));
    Ok(damaged + journal_damage.len())
}

/// With standard output gone, the status is all that is left to say it.
fn say(text: &str) {
    _ = writeln!(io::stdout(), "{text}");
}

fn open(dir: &Path) -> Result<(ReadOnlyDisk, Vec<Folder>), Refusal> {
    let disk = super::store::lock(dir)?;
    let folders = match store::check_root(&disk) {
        Err(RootError::NoManifest) => {
            say("corelay.json is missing or damaged; the new store gets a new one");
            store::list_folders(&disk).map_err(RootError::Io)?
        }
        folders => folders?.ok_or(Refusal::NoStore)?,
    };
    Ok((disk, folders))
}

fn check_destination(old: &Path, new: &Path) -> io::Result<()> {
    let new = std::path::absolute(new)?;
    let existing = new.ancestors().find(|path| path.exists()).unwrap_or(&new);
    let is_plain = new.strip_prefix(existing).is_ok_and(|rest| rest.iter().all(|part| part != ".."));
    if !is_plain {
        return Err(io::Error::other("it leads through a directory that does not exist"));
    }
    if existing.canonicalize()?.starts_with(old.canonicalize()?) {
        return Err(io::Error::other("it lies within the old store"));
    }
    if existing == new && new.read_dir()?.next().is_some() {
        return Err(io::Error::other("it is not empty"));
    }
    Ok(())
}

/// The file holds a config, or a stream's info with one in it.
fn read_config(file: &Path) -> Result<StreamConfig, Box<dyn std::error::Error>> {
    let json: serde_json::Value = serde_json::from_str(&Text::read(file, CONFIG_BYTES_MAX)?.strict()?)?;
    let config: StreamConfig = serde_json::from_value(json.get("config").unwrap_or(&json).clone())?;
    if config.storage != Storage::File {
        return Err("its storage must be file".into());
    }
    Ok(config.checked(&StreamDefaults::default(), false).map_err(|error| error.description)?.settle_seal())
}

/// Prints a report on each stream, and returns how many were damaged.
fn fill(
    old: &dyn Disk,
    new: &dyn Disk,
    checks: &BTreeMap<Folder, Checked>,
    mut configs: BTreeMap<Folder, StreamConfig>,
    account: &str,
) -> Result<usize, String> {
    let mut repair = Repair::new(old, new, Timestamp::now).map_err(|error| error.to_string())?;
    let failure = |folder: Folder, error: &dyn std::fmt::Display| format!("{}: {error}", folder.path().display());
    let bar = ProgressBar::new(checks.len() as u64);
    let mut damaged = Vec::new();
    for (&folder, checked) in checks {
        let Some((account, config)) = checked.as_sound() else {
            damaged.push((folder, checked));
            continue;
        };
        repair.copy(folder, account, config).map_err(|error| failure(folder, &error))?;
        bar.suspend(|| say(&checked.describe(folder)));
        bar.inc(1);
    }
    // Of two streams with one name, a broker serves the newer.
    for &(folder, checked) in damaged.iter().rev() {
        let salvaged =
            repair.salvage(folder, configs.remove(&folder), account).map_err(|error| failure(folder, &error))?;
        let lines = match salvaged {
            Some(salvaged) => describe(folder, checked, &salvaged),
            None => vec![format!("{}: left out, since it holds only an interrupted restore", folder.path().display())],
        };
        bar.suspend(|| say(&lines.join("\n  ")));
        bar.inc(1);
    }
    bar.finish_and_clear();
    Ok(damaged.len())
}

fn describe(folder: Folder, checked: &Checked, salvaged: &Salvaged) -> Vec<String> {
    let Salvaged { account, config, messages, last_seq, outcome, .. } = salvaged;
    let (name, messages) = (describe_name(account, &config.name), counted(*messages, "message"));
    let mut lines =
        vec![format!("{name} in {}: SALVAGED, {messages}, last sequence {}", folder.path().display(), last_seq.0)];
    lines.extend(checked.describe_findings());
    lines.extend(outcome.unreadable.iter().map(|id| format!("nothing in {} could be salvaged", id.name())));
    lines.extend((outcome.lost.count > 0).then(|| describe_lost(&outcome.lost)));
    if !outcome.has_checkpoint && outcome.doubtful_until.is_some() {
        lines.push("without a checkpoint, messages that were lost with a whole file cannot be counted".into());
    }
    if !outcome.is_end_known {
        let remedy = match (&config.mirror, outcome.last_seq.0) {
            (Some(_), _) => "the mirror copies them again".into(),
            (None, 0) => {
                format!("no sequence is on record, so {} is only a guess that is meant to be too high", last_seq.0)
            }
            (None, _) => format!("so that none is issued twice, the next is {}", last_seq.0 + 1),
        };
        lines.push(format!("any messages after sequence {} are lost; {remedy}", outcome.last_seq.0));
    }
    if let Some(until) = salvaged.may_have_returned_until {
        lines.push(format!("removals may be lost, so messages up to sequence {} may have returned", until.0));
    }
    lines.extend(describe_settings(folder, salvaged));
    lines
}

fn describe_settings(folder: Folder, salvaged: &Salvaged) -> Vec<String> {
    let Salvaged { config, config_source, consumers, unreadable_notes, outcome, .. } = salvaged;
    let (json, number) = (serde_json::to_string(&**config).expect("a config serializes"), folder.0);
    let mut lines = Vec::from_iter(match config_source {
        ConfigSource::Store if outcome.doubtful_until.is_some() => {
            Some(format!("its config may be out of date: {json}"))
        }
        ConfigSource::Store => None,
        ConfigSource::DamagedCheckpoint => {
            Some(format!("its config comes from the damaged checkpoint, so check it: {json}"))
        }
        ConfigSource::User => Some("it has the config that was given".into()),
        ConfigSource::Placeholder => Some(format!(
            "its config is lost, so it has no limits and the subjects {:?}; \
             to give it the right one, repair again with --config {number}=FILE, and --account if need be",
            config.subjects
        )),
    });
    if salvaged.was_renamed {
        lines.push(
            "another stream has its name or its subjects, so it was renamed and listens only on its new name".into(),
        );
    }
    if *unreadable_notes > 0 {
        lines.push(format!("{} to its settings or consumers could not be read", counted(*unreadable_notes, "change")));
    }
    let may_be_incomplete = outcome.doubtful_until.is_some() || !outcome.has_checkpoint;
    let names = consumers.iter().map(|name| name.escape_debug().to_string()).collect::<Vec<_>>().join(", ");
    lines.extend(match (consumers.is_empty(), may_be_incomplete) {
        (true, false) => None,
        (true, true) => Some("no consumer was found; any that it had are lost".into()),
        (false, false) => Some(format!("consumers kept: {names}")),
        (false, true) => {
            Some(format!("consumers kept, each at its last known ack floor: {names}; any others are lost"))
        }
    });
    lines
}
