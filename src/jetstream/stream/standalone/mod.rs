//! A stream with no broker around it, for an import to fill. Every call blocks until the disk has done what it needs.
//!
//! The stream is dormant, so nothing in it expires, fires or is delivered. It is the broker's own code that writes it.

mod consumers;
mod positions;
pub mod repair;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

pub use self::consumers::{ConsumerStart, ConsumerView};
use super::state::{Change, Provenance, StreamDefinition, StreamState};
use super::{RecoveredStream, Role, Stream};
use crate::accounts::Accounts;
use crate::base::ids::{ShardId, StreamSeq};
use crate::base::time::{SteadyTime, Timestamp};
use crate::config::{Config, JetStream};
use crate::jetstream::address::Address;
use crate::jetstream::api::StreamConfig;
use crate::jetstream::archive::Entry;
use crate::jetstream::catalog::account::JetStreamAccount;
use crate::jetstream::catalog::registry::Place;
use crate::jetstream::context::Context;
use crate::jetstream::stream::error::CommandError;
use crate::jetstream::{Capacity, HealthProblem, Opened, Service};
use crate::rings::{RingLimits, Rings};
use crate::store::{self, Condition, Disk, Filter, Folder, Found, RootError, SubjectPass, Totals};
use crate::sublist::Sublist;

const CACHE_BYTES_MAX: usize = 8 << 20;
/// Steps in which nothing moves, before the disk is given up on.
const IDLE_STEPS_MAX: usize = 8;

/// A store's directory, and the means to open its streams.
pub struct StandaloneStore<'a> {
    disk: &'a dyn Disk,
    clock: fn() -> Timestamp,
    mode: Mode,
    service: Arc<Service>,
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
    /// By its own TTL.
    pub expires_at: Option<Timestamp>,
    pub is_schedule: bool,
}

impl<'a> StandaloneStore<'a> {
    /// Makes the store if there is none.
    pub fn open(disk: &'a dyn Disk, clock: fn() -> Timestamp) -> Result<Contents<'a>, RootError> {
        Ok(Self::with(disk, clock, Opened::read(disk, 1)?, Mode::ReadWrite))
    }

    /// For a disk that cannot be written to, and need hold no store. Its streams must only be read.
    pub fn inspect(disk: &'a dyn Disk, clock: fn() -> Timestamp) -> Result<Contents<'a>, RootError> {
        let folders = match store::check_root(disk) {
            Err(RootError::Io(error)) if error.kind() == io::ErrorKind::NotFound => None,
            folders => folders?,
        };
        Ok(Self::with(disk, clock, Opened::read_folders(disk, &folders.unwrap_or_default(), 1), Mode::ReadOnly))
    }

    fn with(disk: &'a dyn Disk, clock: fn() -> Timestamp, mut opened: Opened, mode: Mode) -> Contents<'a> {
        let streams = std::mem::take(&mut opened.streams);
        let unopened = opened.unopened.drain(..).map(HealthProblem::from).collect();
        let (config, last_folder) = (Config::default(), opened.last_folder);
        let rings = Rings::new(1, RingLimits::for_max_pending(config.limits.max_pending));
        let sublist = Arc::new(Sublist::new(1));
        let accounts = Accounts::new(&config, Arc::clone(&sublist));
        let (network, capacity) = ((sublist, Arc::new(rings)), Capacity { memory_bytes: 0, file_bytes: 0 });
        let service =
            Service::new((&JetStream::default(), &config, &accounts), String::new(), network, capacity, opened);
        (Self { disk, clock, mode, service, last_folder }, streams, unopened)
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

    fn place(account: &str) -> Place {
        let (address, js_account) = (Address::of_api(ShardId(0)), Arc::new(JetStreamAccount::named(account.into())));
        Place { address, js_account, listing: Arc::default() }
    }

    fn host(&self, stream: Stream, folder: Folder) -> StandaloneStream<'a> {
        let mut cx = Context::new(ShardId(0), Arc::<Service>::clone(&self.service), 0);
        cx.now = SteadyTime::starting_at((self.clock)());
        StandaloneStream { stream, folder, cx, disk: self.disk, clock: self.clock, mode: self.mode }
    }

    pub fn take(&self, saved: RecoveredStream) -> StandaloneStream<'a> {
        let (place, folder) = (Self::place(saved.state.account()), saved.folder);
        self.host(Stream::open(&*self.service, place, saved), folder)
    }

    /// An empty stream that is never stored, to find out which consumers it would take. The config has been checked.
    pub fn scratch(&self, config: StreamConfig, created: Timestamp) -> StandaloneStream<'a> {
        let state = StreamState::in_memory(StreamDefinition { account: String::new(), created, config: config.into() });
        self.host(Stream::new(&*self.service, Self::place(""), state, Role::OPENED), Folder(0))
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
        let stream = Stream::new(&*self.service, Self::place(account), state, Role::OPENED);
        let mut offline = self.host(stream, self.last_folder);
        offline.step().map(|_| offline)
    }
}

pub struct StandaloneStream<'a> {
    stream: Stream,
    folder: Folder,
    mode: Mode,
    cx: Context,
    disk: &'a dyn Disk,
    clock: fn() -> Timestamp,
}

impl StandaloneStream<'_> {
    pub fn account(&self) -> &str {
        &self.stream.js_account.name
    }

    pub fn config(&self) -> &StreamConfig {
        self.stream.state.config()
    }

    pub fn created(&self) -> Timestamp {
        self.stream.state.created()
    }

    pub fn totals(&self) -> Totals {
        *self.stream.state.store().totals()
    }

    pub fn subject_count(&self) -> u64 {
        self.stream.state.store().subject_count()
    }

    /// `None` unless it was imported.
    pub fn provenance(&self) -> Option<&Provenance> {
        self.stream.state.provenance()
    }

    /// Does a driver's work. Returns whether there was any.
    pub fn step(&mut self) -> Result<bool, StandaloneError> {
        let Self { stream, cx, disk, clock, mode, .. } = self;
        cx.now = cx.now.max(SteadyTime::starting_at(clock()));
        if *mode == Mode::ReadOnly {
            return Ok(stream.state.store_mut().run_reads(*disk, cx.now, CACHE_BYTES_MAX));
        }
        if *stream.state.store().condition() == Condition::Ready {
            stream.state.store_mut().hurry();
            stream.state.maintain(cx.now);
        }
        stream.state.store_mut().advance(cx.now);
        stream.state.store_mut().trim_cache(CACHE_BYTES_MAX);
        let has_run = stream.state.store_mut().run_requests(*disk, cx.now);
        match stream.state.store().condition() {
            Condition::Failed(cause) | Condition::NotCreated(cause) => {
                Err(StandaloneError(format!("the disk failed: {cause}")))
            }
            _ => Ok(has_run),
        }
    }

    fn finish<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Stream, &mut Context) -> Result<T, CommandError>,
    ) -> Result<T, StandaloneError> {
        let mut idle_steps = 0;
        while idle_steps < IDLE_STEPS_MAX {
            self.stream.state.store().refuel();
            let recounted = self.stream.state.store_mut().recount().map_err(CommandError::from);
            match recounted.and_then(|_| attempt(&mut self.stream, &mut self.cx)) {
                Ok(value) => return Ok(value),
                Err(CommandError::Refused(error)) => return Err(StandaloneError(error.description.into())),
                Err(CommandError::Wait) if self.stream.state.store().is_spent() => {}
                Err(CommandError::Wait) => idle_steps = if self.step()? { 0 } else { idle_steps + 1 },
            }
        }
        Err(StandaloneError("the disk is full, or keeps failing".into()))
    }

    /// The provenance reaches the log ahead of every later change.
    pub fn set_provenance(&mut self, provenance: Provenance) {
        self.stream.state.change(Change::Imported(Box::new(provenance)));
    }

    /// The caller has checked the config.
    pub fn set_config(&mut self, config: StreamConfig) {
        self.stream.state.set_config(Arc::new(config));
    }

    pub fn add_message(&mut self, entry: &Entry<'_>) -> Result<(), StandaloneError> {
        self.finish(|stream, cx| stream.load_message(cx, entry, true))
    }

    /// Uses up the sequences until this one.
    pub fn set_last(&mut self, seq: StreamSeq, time: Timestamp) {
        self.stream.load_last(self.cx.now, seq, time);
    }

    /// `None` if there is no such message.
    pub fn time_of(&mut self, seq: StreamSeq) -> Result<Option<Timestamp>, StandaloneError> {
        self.finish(|stream, _| Ok(stream.state.store().find(seq)?.map(|found| found.entry.time)))
    }

    /// At or shortly before the first message.
    pub fn first_seq(&self) -> Option<StreamSeq> {
        self.stream.state.store().first_roughly().map(|(seq, _)| seq)
    }

    pub fn last_message(&mut self) -> Result<Option<LastMessage>, StandaloneError> {
        let mut search = Default::default();
        let last =
            self.finish(|stream, _| Ok(stream.state.store_mut().last_matching(&mut search, &Filter::default())?))?;
        let state = &self.stream.state;
        Ok(last.map(|Found { entry, .. }| LastMessage {
            seq: entry.seq,
            time: entry.time,
            bytes: self.stream.state.store().size_of_entry(&entry),
            expires_at: state.ttls().get(entry.seq),
            is_schedule: state.schedules().get(entry.seq).is_some(),
        }))
    }

    /// Removes the messages from `first` on that come before `end`.
    pub fn remove_between(&mut self, mut first: StreamSeq, end: StreamSeq) -> Result<(), StandaloneError> {
        self.finish(|stream, _| {
            while first < end
                && let Some(found) = stream.state.store().first_from(first)?.filter(|found| found.entry.seq < end)
            {
                stream.state.store().spend(0)?;
                stream.state.remove(&found);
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
        self.finish(|stream, _| {
            while let Some(id) = stream.state.store().next_subject(&mut pass, &Filter::default())? {
                while stream.state.store().count_of(id) > 1 {
                    stream.state.store().spend(0)?;
                    stream.state.store_mut().first_of(id)?.inspect(|oldest| stream.state.remove(oldest));
                }
                pass.advance();
            }
            Ok(())
        })
    }

    /// Makes everything so far durable, and quick to open.
    pub fn save(&mut self) -> Result<(), StandaloneError> {
        let mut has_asked = false;
        self.finish(|stream, _| stream.save_loaded(&mut has_asked))
    }

    /// Makes a [`Creation::Replacement`] count, and only then removes the stream that it replaces.
    pub fn replace(&mut self, old: StandaloneStream<'_>) -> Result<(), StandaloneError> {
        self.set_provenance(Provenance {
            replaces: Some(old.folder.0),
            ..self.provenance().cloned().unwrap_or_default()
        });
        self.finish(|stream, cx| stream.finish_loading(cx.now))?;
        self.save()?;
        old.destroy()
    }

    pub fn destroy(mut self) -> Result<(), StandaloneError> {
        self.stream.state.store_mut().destroy();
        while *self.stream.state.store().condition() != Condition::Destroyed {
            self.step()?;
        }
        Ok(())
    }
}
