//! A stream with no broker around it, for an import to fill. Every call blocks until the disk has done what it needs.
//!
//! Such a stream is only a [`StreamState`], so nothing in it expires, fires or is delivered. It is filled by the same
//! [`Loader`] as a stream that is being restored.

mod consumers;
mod positions;
pub mod repair;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

pub use self::consumers::{ConsumerStart, ConsumerView};
use super::RecoveredStream;
use super::backup::{Loader, MessageIds};
use super::error::CommandError;
use super::state::{Change, Provenance, StreamDefinition, StreamState};
use crate::base::ids::StreamSeq;
use crate::base::time::{Clock, Nanos, SteadyTime, Timestamp};
use crate::config::JetStream;
use crate::jetstream::api::StreamConfig;
use crate::jetstream::archive::Entry;
use crate::jetstream::service::durability_of;
use crate::jetstream::{HealthProblem, Opened};
use crate::store::{self, Condition, Disk, Filter, Folder, Found, RootError, SubjectPass, Totals};

const CACHE_BYTES_MAX: usize = 8 << 20;
/// Steps in which nothing moves, before the disk is given up on.
const IDLE_STEPS_MAX: usize = 8;

/// A store's directory, and the means to open its streams.
pub struct StandaloneStore<'a> {
    disk: &'a dyn Disk,
    clock: fn() -> Timestamp,
    mode: Mode,
    last_folder: Folder,
}

/// Why a stream cannot take something.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StandaloneError(String);

/// A standalone store, its streams with the newest first, and what is wrong with those that cannot be read.
type Contents<'a> = (StandaloneStore<'a>, Vec<RecoveredStream>, Vec<HealthProblem>);

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    ReadWrite,
    ReadOnly,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Creation {
    First,
    /// The stream counts for nothing until [`StandaloneStream::replace`], and the next opening of the store removes it.
    Replacement,
}

/// The last message that a stream holds.
pub struct LastMessage {
    pub seq: StreamSeq,
    pub time: Timestamp,
    pub bytes: u64,
    /// When the message's own TTL ends.
    pub expires_at: Option<Timestamp>,
    pub is_schedule: bool,
}

impl<'a> StandaloneStore<'a> {
    /// Makes the store if there is none.
    pub fn open(disk: &'a dyn Disk, clock: fn() -> Timestamp) -> Result<Contents<'a>, RootError> {
        Ok(Self::with(disk, clock, Opened::read(disk, 1)?, Mode::ReadWrite))
    }

    /// Opens a disk that cannot be written to, and need hold no store. Its streams must only be read.
    pub fn inspect(disk: &'a dyn Disk, clock: fn() -> Timestamp) -> Result<Contents<'a>, RootError> {
        let folders = match store::check_root(disk) {
            Err(RootError::Io(error)) if error.kind() == io::ErrorKind::NotFound => None,
            folders => folders?,
        };
        Ok(Self::with(disk, clock, Opened::read_folders(disk, &folders.unwrap_or_default(), 1), Mode::ReadOnly))
    }

    fn with(disk: &'a dyn Disk, clock: fn() -> Timestamp, opened: Opened, mode: Mode) -> Contents<'a> {
        let unopened = opened.unopened.into_iter().map(HealthProblem::from).collect();
        (Self { disk, clock, mode, last_folder: opened.last_folder }, opened.streams, unopened)
    }

    /// Of several streams with one name only the newest counts, as in the broker. It is the first.
    pub fn take_newest(&self, streams: Vec<RecoveredStream>) -> Vec<StandaloneStream<'a>> {
        let mut newest = BTreeMap::<_, StandaloneStream<'a>>::new();
        for saved in streams {
            let key = (saved.state.account().to_owned(), saved.state.config().name.clone());
            let stream = self.take(saved);
            match newest.get(&key).map(|newer| newer.provenance().and_then(|it| it.replaces)) {
                None => _ = newest.insert(key, stream),
                // A run ended between the two steps of a replacement. If this fails too, the next tries again.
                Some(Some(folder)) if folder == stream.folder.0 && self.mode == Mode::ReadWrite => _ = stream.destroy(),
                Some(_) => {}
            }
        }
        newest.into_values().collect()
    }

    fn stream_of(&self, mut state: StreamState, folder: Folder) -> StandaloneStream<'a> {
        let durability = durability_of(&JetStream::default(), state.config());
        state.store_mut().set_durability(durability);
        let now = SteadyTime::starting_at((self.clock)());
        StandaloneStream { state, folder, now, disk: self.disk, clock: self.clock, mode: self.mode }
    }

    pub fn take(&self, mut saved: RecoveredStream) -> StandaloneStream<'a> {
        // This makes `StandaloneStream::first_seq` exact, unless it needs a read.
        _ = saved.state.store_mut().first();
        self.stream_of(saved.state, saved.folder)
    }

    /// An empty stream that is never stored, to find out which consumers it would take. The config has been checked.
    pub fn scratch(&self, config: StreamConfig, created: Timestamp) -> StandaloneStream<'a> {
        let state = StreamState::in_memory(StreamDefinition { account: String::new(), created, config: config.into() });
        self.stream_of(state, Folder(0))
    }

    /// The config has been checked. Whatever its storage, the stream is kept in files until a broker serves it. It has
    /// its provenance from the moment that it exists.
    pub fn create(
        &mut self,
        account: &str,
        (config, created): (StreamConfig, Timestamp),
        provenance: Provenance,
        creation: Creation,
    ) -> Result<StandaloneStream<'a>, StandaloneError> {
        let mut state =
            StreamState::in_memory(StreamDefinition { account: account.into(), created, config: config.into() });
        state.change(Change::Imported(Box::new(provenance)));
        if creation == Creation::Replacement {
            state.change(Change::Unfinished);
        }
        self.last_folder.0 += 1;
        state.create_files(self.last_folder, fastrand::u64(..));
        let mut stream = self.stream_of(state, self.last_folder);
        stream.step().map(|_| stream)
    }
}

pub struct StandaloneStream<'a> {
    state: StreamState,
    folder: Folder,
    mode: Mode,
    /// The time of the last step.
    now: SteadyTime,
    disk: &'a dyn Disk,
    clock: fn() -> Timestamp,
}

impl StandaloneStream<'_> {
    pub fn account(&self) -> &str {
        self.state.account()
    }

    pub fn config(&self) -> &StreamConfig {
        self.state.config()
    }

    pub fn created(&self) -> Timestamp {
        self.state.created()
    }

    pub fn totals(&self) -> Totals {
        *self.state.store().totals()
    }

    pub fn subject_count(&self) -> u64 {
        self.state.store().subject_count()
    }

    /// `None` unless the stream was imported.
    pub fn provenance(&self) -> Option<&Provenance> {
        self.state.provenance()
    }

    /// Does a driver's work. Returns whether there was any.
    pub fn step(&mut self) -> Result<bool, StandaloneError> {
        self.now = self.now.max(SteadyTime::starting_at((self.clock)()));
        let Self { ref mut state, now, disk, mode, .. } = *self;
        if mode == Mode::ReadOnly {
            return Ok(state.store_mut().run_reads(disk, now, CACHE_BYTES_MAX));
        }
        if *state.store().condition() == Condition::Ready {
            state.store_mut().write_soon();
            state.maintain(now);
        }
        state.store_mut().advance(now);
        state.store_mut().trim_cache(CACHE_BYTES_MAX);
        let has_run = state.store_mut().run_requests(disk, now);
        match state.store().condition() {
            Condition::Failed(cause) | Condition::NotCreated(cause) => {
                Err(StandaloneError(format!("the disk failed: {cause}")))
            }
            _ => Ok(has_run),
        }
    }

    /// Calls `attempt` until it needs nothing more from the disk.
    fn finish<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> Result<T, CommandError>,
    ) -> Result<T, StandaloneError> {
        let mut idle_steps = 0;
        while idle_steps < IDLE_STEPS_MAX {
            self.state.store().reset_budget();
            let recounted = self.state.store_mut().recount().map_err(CommandError::from);
            match recounted.and_then(|_| attempt(self)) {
                Ok(value) => return Ok(value),
                Err(CommandError::Refused(error)) => return Err(StandaloneError(error.description.into())),
                Err(CommandError::Wait) if self.state.store().is_spent() => {}
                Err(CommandError::Wait) => idle_steps = if self.step()? { 0 } else { idle_steps + 1 },
            }
        }
        Err(StandaloneError("the disk is full, or keeps failing".into()))
    }

    fn loader(&mut self) -> Loader<'_> {
        Loader::new(&mut self.state, Clock { now: self.now, time_of_day: self.now.time_of_day(Nanos::ZERO) })
    }

    /// The provenance reaches the log ahead of every later change.
    pub fn set_provenance(&mut self, provenance: Provenance) {
        self.state.change(Change::Imported(Box::new(provenance)));
    }

    /// The caller has checked the config.
    pub fn set_config(&mut self, config: StreamConfig) {
        self.state.set_config(Arc::new(config));
    }

    pub fn add_message(&mut self, entry: &Entry<'_>) -> Result<(), StandaloneError> {
        self.finish(|stream| stream.loader().load_message(entry, MessageIds::FromHeaders { takes_short_ids: false }))
    }

    /// Uses up the sequences until this one.
    pub fn set_last(&mut self, seq: StreamSeq, time: Timestamp) {
        self.loader().load_last(seq, time);
    }

    /// `None` if there is no such message.
    pub fn time_of(&mut self, seq: StreamSeq) -> Result<Option<Timestamp>, StandaloneError> {
        self.finish(|Self { state, .. }| Ok(state.store().find(seq)?.map(|found| found.entry.time)))
    }

    /// At or shortly before the first message.
    pub fn first_seq(&self) -> Option<StreamSeq> {
        self.state.store().first_roughly().map(|(seq, _)| seq)
    }

    pub fn last_message(&mut self) -> Result<Option<LastMessage>, StandaloneError> {
        let mut search = Default::default();
        let last =
            self.finish(|Self { state, .. }| Ok(state.store_mut().last_matching(&mut search, &Filter::default())?))?;
        let state = &self.state;
        Ok(last.map(|Found { entry, .. }| LastMessage {
            seq: entry.seq,
            time: entry.time,
            bytes: self.state.store().size_of_entry(&entry),
            expires_at: state.ttls().get(entry.seq),
            is_schedule: state.schedules().get(entry.seq).is_some(),
        }))
    }

    /// Removes the messages from `first` on that come before `end`.
    pub fn remove_between(&mut self, mut first: StreamSeq, end: StreamSeq) -> Result<(), StandaloneError> {
        self.finish(|Self { state, .. }| {
            while first < end
                && let Some(found) = state.store().first_from(first)?.filter(|found| found.entry.seq < end)
            {
                state.store().spend(0)?;
                state.remove(&found);
                first = found.entry.seq.next();
            }
            Ok(())
        })
    }

    /// Removes all but each subject's last message, if the stream keeps only one. Under a higher limit the oldest may
    /// still be at the source, where a later one was deleted, acknowledged or expired in its place.
    pub fn remove_superseded(&mut self) -> Result<(), StandaloneError> {
        if self.config().max_msgs_per_subject != 1 {
            return Ok(());
        }
        let mut pass = SubjectPass::default();
        self.finish(|Self { state, .. }| {
            while let Some(id) = state.store().next_subject(&mut pass, &Filter::default())? {
                while state.store().count_of(id) > 1 {
                    state.store().spend(0)?;
                    state.store_mut().first_of(id)?.inspect(|oldest| state.remove(oldest));
                }
                pass.advance();
            }
            Ok(())
        })
    }

    /// Makes everything so far durable, and quick to open.
    pub fn save(&mut self) -> Result<(), StandaloneError> {
        let mut has_asked = false;
        self.finish(|stream| stream.loader().save(&mut has_asked))
    }

    /// Makes a [`Creation::Replacement`] count, and only then removes the stream that it replaces.
    pub fn replace(&mut self, old: StandaloneStream<'_>) -> Result<(), StandaloneError> {
        self.set_provenance(Provenance {
            replaces: Some(old.folder.0),
            ..self.provenance().cloned().unwrap_or_default()
        });
        self.finish(|stream| stream.loader().finish())?;
        self.save()?;
        old.destroy()
    }

    pub fn destroy(mut self) -> Result<(), StandaloneError> {
        self.state.store_mut().destroy();
        while *self.state.store().condition() != Condition::Destroyed {
            self.step()?;
        }
        Ok(())
    }
}
