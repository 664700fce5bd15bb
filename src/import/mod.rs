//! `corelay store import`: copies the streams of one account of a running NATS server into a stopped broker's store.
//!
//! It only ever reads from the source, and changes only those streams and consumers here that an import from the same
//! source made. It may be killed at any moment and run again: each run brings the copies into line with the source.

mod consumers;
mod copy;
mod fetching;
mod lanes;
mod ownership;
mod progress;
mod settings;
mod source;

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use self::copy::Job;
pub use self::progress::Progress;
pub use self::source::Source;
use self::source::StreamInfo;
use crate::client::{ClientError, printable};
use crate::jetstream::offline::{Depot, Offline, Storage, StreamConfig, Trouble};
use crate::store::{Disk, Nanos, RootError};

/// Why an import cannot go on at all.
#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error(transparent)]
    Source(#[from] ClientError),
    #[error(transparent)]
    Store(#[from] RootError),
}

/// Why one stream cannot be imported.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Source(#[from] ClientError),
    #[error(transparent)]
    Store(#[from] Trouble),
    #[error("{0}")]
    Refused(String),
}

/// What became of the streams.
#[derive(Debug, Default)]
pub struct Tally {
    /// Their counts are the source's.
    pub verified: u64,
    /// The source changed them as fast as they were copied.
    pub changing: u64,
    pub removed: u64,
    /// Memory streams, which no store holds.
    pub left_out: u64,
    /// Streams and consumers that should have been carried over, and were not.
    pub failed: u64,
}

pub struct Options {
    /// The account here.
    pub account: String,
    /// All, if it is empty.
    pub streams: Vec<String>,
}

fn wall_clock() -> Nanos {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_nanos() as Nanos)
}

/// Says what becomes of each stream through `progress`.
pub fn run(
    source: &mut Source,
    disk: &dyn Disk,
    options: &Options,
    progress: &mut Progress,
) -> Result<Tally, ImportError> {
    let (depot, saved, unopened) = Depot::open(disk, wall_clock)?;
    unopened.iter().for_each(|ailment| progress.say(&format!("note: {ailment}")));
    let mut here = BTreeMap::new();
    for saved in saved.into_iter().filter(|saved| saved.account == options.account) {
        here.entry(saved.config.name.clone()).or_insert_with(|| depot.take(saved));
    }
    let imported = here.iter().filter(|(_, stream)| stream.provenance().is_some()).map(|(name, _)| name.clone());
    let mut names: BTreeSet<_> = source.stream_names()?.into_iter().chain(imported).collect();
    names.extend(options.streams.iter().cloned());
    names.retain(|name| options.streams.is_empty() || options.streams.contains(name));

    let mut import = Import { source, depot, account: &options.account, here, progress, tally: Tally::default() };
    let mut there = BTreeMap::new();
    for name in names {
        let is_copy = import.here.get(&name).is_some_and(|stream| stream.provenance().is_some());
        match import.source.stream_info(&name, false) {
            Ok(None) if !is_copy && options.streams.contains(&name) => {
                import.report(&name, Err(Failure::Refused("the source has no such stream".into())))?
            }
            Ok(info) => _ = there.insert(name, info),
            Err(error) => import.report(&name, Err(error.into()))?,
        }
    }
    import.copy_all(&there).map(|()| import.tally)
}

struct Import<'a> {
    source: &'a mut Source,
    depot: Depot<'a>,
    account: &'a str,
    /// The account's streams that have not been dealt with.
    here: BTreeMap<String, Offline<'a>>,
    progress: &'a mut Progress,
    tally: Tally,
}

impl Import<'_> {
    /// `there` has `None` for a stream that the source has not.
    fn copy_all(&mut self, there: &BTreeMap<String, Option<StreamInfo>>) -> Result<(), ImportError> {
        let known_as = ownership::names_of_source(self.source.identity(), &self.here, there);
        let (mut verdicts, mut staying) = (Vec::new(), Vec::new());
        for (name, info) in there {
            let verdict =
                self.here.get(name).map_or(Ok(()), |stream| ownership::check(stream, info.as_ref(), &known_as));
            let is_ours = self.here.get(name).is_some_and(|stream| ownership::came_from(stream, &known_as));
            match (info, verdict) {
                (Some(info), Ok(())) => verdicts.push((name, info)),
                (None, _) if !is_ours => {}
                (None, Ok(())) => self.remove(name)?,
                (_, Err(cause)) => self.report(name, Err(Failure::Refused(cause)))?,
            }
        }
        let is_staying = |name: &&String| verdicts.iter().all(|(other, _)| other != name);
        staying.extend(self.here.iter().filter(|(name, _)| is_staying(name)).map(|(_, it)| it.config().clone()));
        for (name, info) in verdicts {
            let outcome = self.copy(name, info, &staying);
            self.progress.end_stream();
            self.report(name, outcome)?;
        }
        Ok(())
    }

    fn remove(&mut self, name: &str) -> Result<(), ImportError> {
        let destroyed = self.here.remove(name).map_or(Ok(()), Offline::destroy);
        self.tally.removed += u64::from(destroyed.is_ok());
        self.report(
            name,
            destroyed.map(|()| vec!["removed, since the source no longer has it".into()]).map_err(Failure::from),
        )
    }

    /// Returns the lines of its report. `staying` are the streams here whose subjects it must not take.
    fn copy(&mut self, name: &str, info: &StreamInfo, staying: &[StreamConfig]) -> Result<Vec<String>, Failure> {
        let (config, _) = settings::of_stream(&info.config)?;
        if config.storage == Storage::Memory {
            self.here.remove(name).map_or(Ok(()), Offline::destroy)?;
            self.tally.left_out += 1;
            let advice = "move it with `nats stream backup` and `nats stream restore` once corelay runs";
            return Ok(vec![format!("left out, since a store holds no memory stream; {advice}")]);
        }
        if let Some(other) = staying.iter().find(|other| config.subjects.iter().any(|subject| other.overlaps(subject)))
        {
            return Err(Failure::Refused(format!(
                "its subjects overlap with those of {}, which is here already",
                other.name
            )));
        }
        let Self { source, depot, account, progress, tally, .. } = self;
        Job { source, depot, account, name, progress, tally }.run(self.here.remove(name))
    }

    /// A source that refuses one stream may still give the others.
    fn report(&mut self, name: &str, outcome: Result<Vec<String>, Failure>) -> Result<(), ImportError> {
        let lines = match outcome {
            Ok(lines) => lines,
            Err(Failure::Source(error)) if source::is_out_of_reach(&error) => return Err(error.into()),
            Err(failure) => {
                self.tally.failed += 1;
                let whose = if matches!(failure, Failure::Source(_)) { "the source failed: " } else { "" };
                vec![format!("NOT IMPORTED: {whose}{failure}")]
            }
        };
        let lines: Vec<_> = lines.iter().map(|line| line.replace(char::is_control, " ")).collect();
        self.progress.say(&format!("{}: {}", printable(name.as_bytes()), lines.join("\n  ")));
        Ok(())
    }
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
