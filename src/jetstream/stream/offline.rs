//! A stream with no broker around it, for an import to fill. Every call blocks until the disk has done what it needs.
//!
//! The stream is dormant, so nothing in it expires, fires or is delivered. It is the broker's own code that writes it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::publish::Halt;
use super::transfers::Provenance;
use super::{Saved, Stream, notes};
use crate::config::{Config, JetStream};
use crate::ids::{ShardId, StreamSeq};
use crate::jetstream::address::Address;
use crate::jetstream::archive::{Entry, Pair, progress_at};
use crate::jetstream::consumer::{Consumer, Roster};
use crate::jetstream::context::Context;
use crate::jetstream::registry::Place;
use crate::jetstream::schema::source::Source;
use crate::jetstream::schema::{ConsumerConfig, ConsumerDefaults, DeliverPolicy, StreamConfig, Timestamp};
use crate::jetstream::tenant::Tenant;
use crate::jetstream::{Ailment, Capacity, Opened, Service};
use crate::mesh::{Mesh, RingLimits};
use crate::routing::Router;
use crate::store::{Condition, Disk, Filter, Folder, Found, Nanos, RootError, Store, SubjectPass, Totals, cost};

const CACHE_BYTES_MAX: usize = 8 << 20;
/// Steps in which nothing moves, before the disk is given up on.
const IDLE_STEPS_MAX: usize = 8;

/// A store's directory, and the means to open its streams.
pub struct Depot<'a> {
    disk: &'a dyn Disk,
    clock: fn() -> Nanos,
    service: Arc<Service>,
    last_folder: Folder,
}

/// Why a stream cannot take something.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Trouble(String);

impl<'a> Depot<'a> {
    /// With the streams, newest first, and what is wrong with those that cannot be read.
    pub fn open(disk: &'a dyn Disk, clock: fn() -> Nanos) -> Result<(Self, Vec<Saved>, Vec<Ailment>), RootError> {
        let mut opened = Opened::read(disk, 1)?;
        let (streams, unopened) = (std::mem::take(&mut opened.streams), std::mem::take(&mut opened.unopened));
        let (config, last_folder) = (Config::default(), opened.last_folder);
        let mesh = Mesh::new(1, RingLimits::for_max_pending(config.limits.max_pending));
        let (links, capacity) =
            ((Arc::new(Router::new(1)), Arc::new(mesh)), Capacity { memory_bytes: 0, file_bytes: 0 });
        let service = Service::new((&JetStream::default(), &config), String::new(), links, capacity, opened);
        Ok((Self { disk, clock, service, last_folder }, streams, unopened))
    }

    fn place(account: &str) -> Place {
        let (address, tenant) = (Address::of_api(ShardId(0)), Arc::new(Tenant::named(account.into())));
        Place { address, tenant, listing: Arc::default() }
    }

    fn host(&self, stream: Stream) -> Offline<'a> {
        let mut cx = Context::new(ShardId(0), Arc::clone(&self.service), 0);
        cx.now = (self.clock)();
        Offline { stream, cx, disk: self.disk, clock: self.clock }
    }

    pub fn take(&self, saved: Saved) -> Offline<'a> {
        let place = Self::place(&saved.account);
        self.host(saved.into_stream(&self.service, place))
    }

    /// A file stream, whose config has been checked. It has its provenance from the moment that it exists.
    pub fn create(
        &mut self,
        account: &str,
        (config, created): (StreamConfig, Timestamp),
        provenance: Provenance,
    ) -> Result<Offline<'a>, Trouble> {
        let mut first_notes = vec![notes::of_stream(account, &config, created), Vec::new()];
        provenance.write(&mut first_notes[1]);
        self.last_folder.0 += 1;
        let (store, place) = (Store::create(self.last_folder, fastrand::u64(..), first_notes), Self::place(account));
        let mut offline =
            self.host(Stream::new(&self.service, place, config.into(), created, store, Roster::default()));
        offline.stream.transfers.provenance = Some(provenance);
        offline.step().map(|_| offline)
    }
}

pub struct Offline<'a> {
    stream: Stream,
    cx: Context,
    disk: &'a dyn Disk,
    clock: fn() -> Nanos,
}

impl Offline<'_> {
    pub fn config(&self) -> &StreamConfig {
        &self.stream.config
    }

    pub fn created(&self) -> Timestamp {
        self.stream.created
    }

    pub fn totals(&self) -> Totals {
        *self.stream.store.totals()
    }

    /// `None` unless it was imported.
    pub fn provenance(&self) -> Option<&Provenance> {
        self.stream.transfers.provenance.as_ref()
    }

    /// Their names, and when they were created.
    pub fn consumers(&self) -> Vec<(String, Timestamp)> {
        self.stream.consumers.iter().map(|consumer| (consumer.config.name.clone(), consumer.created)).collect()
    }

    /// Does a driver's work. Returns whether there was any.
    pub fn step(&mut self) -> Result<bool, Trouble> {
        let Self { stream, cx, disk, clock } = self;
        cx.now = cx.now.max(clock());
        if *stream.store.condition() == Condition::Ready {
            stream.store.hurry();
            stream.persist(cx, false);
            stream.cards.clear();
        }
        stream.store.advance(cx.now);
        stream.store.trim_cache(CACHE_BYTES_MAX);
        let has_run = stream.store.run_requests(*disk, cx.now);
        match stream.store.condition() {
            Condition::Failed(cause) | Condition::NotCreated(cause) => {
                Err(Trouble(format!("the disk failed: {cause}")))
            }
            _ => Ok(has_run),
        }
    }

    fn finish<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Stream, &mut Context) -> Result<T, Halt>,
    ) -> Result<T, Trouble> {
        let mut idle_steps = 0;
        while idle_steps < IDLE_STEPS_MAX {
            self.stream.store.refuel();
            let recounted = self.stream.store.recount().map_err(Halt::from);
            match recounted.and_then(|_| attempt(&mut self.stream, &mut self.cx)) {
                Ok(value) => return Ok(value),
                Err(Halt::Refused(error)) => return Err(Trouble(error.description.into())),
                Err(Halt::Wait) if self.stream.store.is_spent() => {}
                Err(Halt::Wait) => idle_steps = if self.step()? { 0 } else { idle_steps + 1 },
            }
        }
        Err(Trouble("the disk is full, or keeps failing".into()))
    }

    /// It reaches the log ahead of every later change.
    pub fn set_provenance(&mut self, provenance: Provenance) {
        self.stream.store.note(|note| provenance.write(note));
        self.stream.transfers.provenance = Some(provenance);
    }

    /// It has been checked.
    pub fn set_config(&mut self, config: StreamConfig) {
        let Stream { store, tenant, created, .. } = &mut self.stream;
        store.note(|note| note.extend(notes::of_stream(&tenant.name, &config, *created)));
        self.stream.config = Arc::new(config);
    }

    pub fn add_message(&mut self, entry: &Entry<'_>) -> Result<(), Trouble> {
        self.finish(|stream, cx| stream.load_message(cx, entry, true))
    }

    /// Uses up the sequences until this one.
    pub fn set_last(&mut self, seq: StreamSeq, time: Timestamp) {
        self.stream.load_last(seq, time.0);
    }

    /// The sequence and time of the last message that is there.
    pub fn last_message(&mut self) -> Result<Option<(StreamSeq, Nanos)>, Trouble> {
        let mut search = Default::default();
        let last = self.finish(|stream, _| Ok(stream.store.last_matching(&mut search, &Filter::default())?))?;
        Ok(last.map(|Found { entry, .. }| (entry.seq, entry.time)))
    }

    /// Removes the messages from `first` on that come before `end`.
    pub fn remove_between(&mut self, mut first: StreamSeq, end: StreamSeq) -> Result<(), Trouble> {
        self.finish(|stream, _| {
            while first < end
                && let Some(found) = stream.store.first_from(first)?.filter(|found| found.entry.seq < end)
            {
                stream.store.spend(0)?;
                stream.unload_message(&found);
                first = found.entry.seq.next();
            }
            Ok(())
        })
    }

    /// Removes all but each subject's last message, if the stream keeps only one. Under a higher limit the oldest may
    /// still be at the source, where a later one was deleted, acknowledged or expired in its place.
    pub fn remove_superseded(&mut self) -> Result<(), Trouble> {
        if self.config().max_msgs_per_subject != 1 {
            return Ok(());
        }
        let mut pass = SubjectPass::default();
        self.finish(|stream, _| {
            while let Some(id) = stream.store.next_subject(&mut pass, &Filter::default())? {
                while stream.store.count_of(id) > 1 {
                    stream.store.spend(0)?;
                    stream.store.first_of(id)?.inspect(|oldest| stream.unload_message(oldest));
                }
                pass.advance();
            }
            Ok(())
        })
    }

    /// Adds a consumer that has nothing pending, in place of any of its name. Without `delivered`, it stands at its floor.
    pub fn put_consumer(
        &mut self,
        (config, created): (ConsumerConfig, Timestamp),
        delivered: Option<Pair>,
        mut floor: Pair,
    ) -> Result<(), Trouble> {
        // Times do not say what the stream held when the consumer began if they are a mirror's origin's, or if a restore
        // has given the stream and its consumers new creation times.
        let oldest = self.finish(|stream, _| Ok(stream.store.first_from(StreamSeq::NONE)?))?;
        let is_restored = oldest.is_some_and(|oldest| oldest.entry.time < self.created().0);
        let has_own_times = self.config().mirror.is_none() && !is_restored;
        let at_creation = self.finish(|stream, _| Ok(stream.store.seq_from_time(created.0)?))?;
        let is_latest = has_own_times && config.deliver_policy == DeliverPolicy::LastPerSubject;
        let latest_until = if is_latest { at_creation.previous() } else { StreamSeq::NONE };
        let mut consumer = Consumer::new(&self.config().name, config, created, latest_until);
        // A server may give the floor as 0 until the first ack, wherever the consumer began.
        if delivered.is_none() && floor.stream_seq == 0 {
            let start = self.start_of(&consumer, Some(at_creation).filter(|_| has_own_times))?;
            floor.stream_seq = start.previous().0;
        }
        consumer.progress = progress_at(delivered.unwrap_or(floor), floor);
        let defaults = ConsumerDefaults { consumers_max: None, ..ConsumerDefaults::default() };
        self.stream.load_consumer(consumer, &defaults).map_err(|error| Trouble(error.description.into()))
    }

    /// At or before the first message that the consumer delivered.
    fn start_of(&mut self, consumer: &Consumer, at_creation: Option<StreamSeq>) -> Result<StreamSeq, Trouble> {
        let (Consumer { config, filter, .. }, mut next, mut last) = (consumer, StreamSeq::NONE, None);
        self.finish(|Stream { store, .. }, _| match (config.deliver_policy, at_creation) {
            (DeliverPolicy::ByStartSequence, _) => Ok(StreamSeq(config.opt_start_seq)),
            (DeliverPolicy::ByStartTime, _) => Ok(store.seq_from_time(config.opt_start_time.unwrap_or_default().0)?),
            (DeliverPolicy::New, Some(end)) => Ok(end),
            (DeliverPolicy::Last, Some(end)) => {
                while let Some(Found { entry, .. }) = store.first_from(next)?.filter(|found| found.entry.seq < end) {
                    store.spend(cost::MATCH)?;
                    last = filter.matches(store.subject(entry.subject)).then_some(entry.seq).or(last);
                    next = entry.seq.next();
                }
                Ok(last.unwrap_or(end))
            }
            _ => Ok(StreamSeq::NONE),
        })
    }

    pub fn remove_consumer(&mut self, name: &str) {
        if let Ok(id) = self.stream.find_consumer(name) {
            let consumer = self.stream.consumers.remove(id);
            self.stream.store.note(|note| notes::write_deletion(note, &consumer));
        }
    }

    /// Takes them from the `sources` of a stream's info. If that gives none, the messages' headers will.
    pub fn set_positions(&mut self, reported: &[Value]) {
        self.stream.forget_positions();
        let config = Arc::clone(&self.stream.config);
        // The info names no consumer.
        let key_of = |source: Source| Source { consumer: None, ..source }.label().key();
        let position = |info: &Value| Some((key_of(Source::deserialize(info).ok()?), info["seq"].as_u64()?));
        let positions: BTreeMap<_, _> = reported.iter().filter_map(position).collect();
        for source in &config.sources {
            positions
                .get(&key_of(source.clone()))
                .inspect(|&&seq| self.stream.load_position(source.label().key(), seq));
        }
    }

    /// Makes everything so far durable, and quick to open.
    pub fn save(&mut self) -> Result<(), Trouble> {
        let mut has_asked = false;
        self.finish(|stream, _| stream.save_loaded(&mut has_asked))
    }

    pub fn destroy(mut self) -> Result<(), Trouble> {
        self.stream.store.destroy();
        while *self.stream.store.condition() != Condition::Destroyed {
            self.step()?;
        }
        Ok(())
    }
}
