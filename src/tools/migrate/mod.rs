//! `corelay store import`: copies the streams of one account of a running NATS server into a stopped broker's store.
//!
//! It only ever reads from the source, and changes only those streams and consumers here that an import from the same
//! source made. It may be killed at any moment and run again: each run brings the copies into line with the source,
//! but keeps what the source has lost unless it is told to overwrite that.

mod acks;
mod consumers;
mod copy;
mod destination;
mod fetching;
mod losses;
mod messages;
mod ownership;
mod prefetcher;
mod preview;
mod progress;
mod report;
mod settings;
mod source;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use self::copy::{Job, SourceState};
use self::destination::{Destination, SeveralAccounts};
use self::losses::Loss;
pub use self::progress::Progress;
pub use self::report::Tally;
use self::report::{Notes, Outcome, Report};
pub use self::source::Source;
use self::source::StreamInfo;
use crate::base::text::counted;
use crate::base::text::printable;
use crate::base::time::Timestamp;
use crate::jetstream::HealthProblem;
use crate::jetstream::standalone::{StandaloneError, StandaloneStore, StandaloneStream, StreamConfig};
use crate::store::{Disk, RootError};
use crate::tools::client::ClientError;

/// Why an import cannot go on at all.
#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error(transparent)]
    Source(#[from] ClientError),
    #[error(transparent)]
    Store(#[from] RootError),
    #[error(transparent)]
    Account(#[from] SeveralAccounts),
}

/// Why one stream cannot be imported.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Source(#[from] ClientError),
    #[error(transparent)]
    Store(#[from] StandaloneError),
    #[error("{0}")]
    Refused(String),
}

pub struct Options {
    /// The store's directory, for the report.
    pub root: PathBuf,
    /// The account here, if the user names it.
    pub account: Option<String>,
    /// All, if it is empty.
    pub streams: Vec<String>,
    /// Copies give way to a source that has lost its own.
    pub overwrites: bool,
    pub is_dry_run: bool,
}

/// The source's streams by name, with `None` for one that it says it has not.
type Infos = BTreeMap<String, Option<StreamInfo>>;

/// Says what becomes of each stream through `progress`.
pub fn run(
    source: &mut Source,
    disk: &dyn Disk,
    options: &Options,
    progress: &mut Progress,
) -> Result<Tally, ImportError> {
    let open = if options.is_dry_run { StandaloneStore::inspect } else { StandaloneStore::open };
    let (standalone, saved, unopened) = open(disk, Timestamp::now)?;
    let streams = standalone.take_newest(saved);
    let (there, failures) = read_infos(source, &streams, &options.streams)?;
    let Destination { account, note } = match &options.account {
        Some(account) => Destination { account: account.clone(), note: None },
        None => Destination::choose(source.account(), accounts_with_copies(source, &streams, &there))?,
    };
    let verb = if options.is_dry_run { "Dry run, which writes nothing: importing" } else { "Importing" };
    let (from, into) = (printable(source.identity().as_bytes()), printable(account.as_bytes()));
    progress.say(&format!("{verb} from {from} into account {into} of {}", options.root.display()));
    for note in note.into_iter().chain(unopened.iter().map(ToString::to_string)) {
        progress.say(&format!("note: {note}"));
    }

    let streams: Vec<_> = streams.into_iter().filter(|stream| stream.account() == account).collect();
    let known_as = ownership::names_of_source(source.identity(), &streams, &there);
    let here = streams.into_iter().map(|stream| (stream.config().name.clone(), stream)).collect();
    let mut import =
        Import { source, standalone, account, options, here, unopened, known_as, progress, tally: Tally::default() };
    for (name, error) in failures {
        import.report(&name, Err(error.into()))?;
    }
    import.copy_all(there).map(|()| import.tally)
}

/// Asks for each stream that the source lists or that has a copy here. Also returns those that it fails to describe.
fn read_infos(
    source: &mut Source,
    here: &[StandaloneStream<'_>],
    chosen: &[String],
) -> Result<(Infos, Vec<(String, ClientError)>), ClientError> {
    let mut names: BTreeSet<_> = source.stream_names()?.into_iter().collect();
    names.extend(here.iter().filter(|stream| stream.provenance().is_some()).map(|it| it.config().name.clone()));
    if !chosen.is_empty() {
        names = chosen.iter().cloned().collect();
    }
    let (mut infos, mut failures) = (Infos::new(), Vec::new());
    for name in names {
        match source.stream_info(&name, false) {
            Ok(info) => _ = infos.insert(name, info),
            Err(error) if source::is_out_of_reach(&error) => return Err(error),
            Err(error) => failures.push((name, error)),
        }
    }
    Ok((infos, failures))
}

fn accounts_with_copies(source: &Source, streams: &[StandaloneStream<'_>], there: &Infos) -> BTreeSet<String> {
    let known_as = ownership::names_of_source(source.identity(), streams, there);
    streams.iter().filter(|stream| ownership::came_from(stream, &known_as)).map(|it| it.account().into()).collect()
}

struct Import<'a> {
    source: &'a mut Source,
    standalone: StandaloneStore<'a>,
    account: String,
    options: &'a Options,
    /// The account's streams that have not been dealt with.
    here: BTreeMap<String, StandaloneStream<'a>>,
    /// The streams of any account that cannot be opened.
    unopened: Vec<HealthProblem>,
    /// What earlier imports have called this source.
    known_as: BTreeSet<String>,
    progress: &'a mut Progress,
    tally: Tally,
}

impl Import<'_> {
    fn copy_all(&mut self, there: Infos) -> Result<(), ImportError> {
        let mut admitted = BTreeMap::new();
        for (name, info) in there {
            let is_copy = self.here.get(&name).is_some_and(|stream| ownership::came_from(stream, &self.known_as));
            match info {
                Some(info) => match self.admit(&name, &info) {
                    Ok(()) => _ = admitted.insert(name, info),
                    Err(failure) => self.report(&name, Err(failure))?,
                },
                None if is_copy => {
                    let outcome = self.remove(&name);
                    self.report(&name, outcome)?;
                }
                None if self.options.streams.contains(&name) => {
                    self.report(&name, Err(Failure::Refused("the source has no such stream".into())))?;
                }
                None => {}
            }
        }
        let staying = self.here.iter().filter(|(name, _)| !admitted.contains_key(*name));
        let staying: Vec<_> = staying.map(|(_, stream)| stream.config().clone()).collect();
        for (name, info) in admitted {
            let outcome = self.copy(&name, info, &staying);
            self.progress.end_stream();
            self.report(&name, outcome)?;
        }
        Ok(())
    }

    /// Refuses a stream whose namesake here must stay as it is.
    fn admit(&mut self, name: &str, info: &StreamInfo) -> Result<(), Failure> {
        let (config, _) = settings::of_stream(&info.config)?;
        let Some(stream) = self.here.get_mut(name) else { return self.check_name_is_free(name) };
        ownership::check(stream, Some(info), &self.known_as).map_err(Failure::Refused)?;
        // A copy that is kept keeps its subjects, which must be known before another stream is given them.
        if config.subjects != stream.config().subjects {
            SourceState::take(self.source, name)?.check(self.source, stream, self.options.overwrites)?;
        }
        Ok(())
    }

    /// A new stream would hide one of its name that cannot be opened, and one whose name cannot be read may have any.
    fn check_name_is_free(&self, name: &str) -> Result<(), Failure> {
        let may_have_name = |problem: &&HealthProblem| match problem {
            HealthProblem::Offline { account, stream, .. } => *account == self.account && stream == name,
            _ => true,
        };
        self.unopened.iter().find(may_have_name).map_or(Ok(()), |problem| {
            Err(Failure::Refused(format!("it could hide a stream that is here; mend or remove that first: {problem}")))
        })
    }

    /// For a copy whose source has no stream of its name.
    fn remove(&mut self, name: &str) -> Result<Report, Failure> {
        ownership::check(&self.here[name], None, &self.known_as).map_err(Failure::Refused)?;
        if !self.options.overwrites {
            return Err(Failure::Refused(Loss::Gone.as_refusal()));
        }
        let stream = self.here.remove(name).expect("it was just seen");
        let messages = counted(stream.totals().messages, "message");
        let verb = if self.options.is_dry_run {
            "would be removed"
        } else {
            stream.destroy()?;
            "removed"
        };
        let summary = format!("{verb} with its {messages}, since {}", Loss::Gone);
        Ok(Report { outcome: Outcome::Removed, summary, notes: Notes::default() })
    }

    /// `staying` are the streams here whose subjects it must not take.
    fn copy(&mut self, name: &str, info: StreamInfo, staying: &[StreamConfig]) -> Result<Report, Failure> {
        let (config, _) = settings::of_stream(&info.config)?;
        if let Some(other) = staying.iter().find(|other| config.subjects.iter().any(|subject| other.overlaps(subject)))
        {
            return Err(Failure::Refused(format!(
                "its subjects overlap with those of {}, which is here already",
                other.name
            )));
        }
        let (copy, overwrites) = (self.here.remove(name), self.options.overwrites);
        let Self { source, standalone, account, progress, .. } = self;
        if self.options.is_dry_run {
            preview::describe(source, standalone, name, copy, overwrites)
        } else {
            Job { source, standalone, account, name, overwrites, progress }.run(copy, info)
        }
    }

    /// A source that refuses one stream may still give the others.
    fn report(&mut self, name: &str, outcome: Result<Report, Failure>) -> Result<(), ImportError> {
        let lines = match outcome {
            Ok(report) => {
                self.tally.count(&report);
                [&[report.summary], report.notes.lines()].concat()
            }
            Err(Failure::Source(error)) if source::is_out_of_reach(&error) => return Err(error.into()),
            Err(failure) => {
                self.tally.count_failure();
                let whose = if matches!(failure, Failure::Source(_)) { "the source failed: " } else { "" };
                vec![format!("NOT IMPORTED: {whose}{failure}")]
            }
        };
        let lines: Vec<_> = lines.iter().map(|line| line.replace(char::is_control, " ")).collect();
        self.progress.say(&format!("{}: {}", printable(name.as_bytes()), lines.join("\n  ")));
        Ok(())
    }
}
