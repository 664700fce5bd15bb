//! What a stream keeps in its store besides messages: its config, and its consumers with their progress.

mod unopened;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use super::Stream;
use super::backup::{self, Arrival};
use super::retention::agenda::{self, Agenda};
use super::retention::sweep::{SWEEP, Sweeps};
use super::sourcing::{POSITION, Positions};
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::config::GLOBAL_ACCOUNT;
use crate::jetstream::api::{ConsumerConfig, StreamConfig};
use crate::jetstream::catalog::registry::Place;
use crate::jetstream::consumer::{Consumer, ConsumerId, ConsumerTable};
use crate::jetstream::host::Host;
use crate::store::{self, Disk, Folder, Put, Reader, Recovered, Store};

/// A note starts with one of these.
const STREAM: u64 = 1;
const CONSUMER: u64 = 2;
const PROGRESS: u64 = 3;
const DELETION: u64 = 4;
/// A kind of its own, so that a corelay that knows no accounts leaves the stream alone rather than serve it in `$G`.
const STREAM_OF_ACCOUNT: u64 = 5;
const BEGAN_EMPTY: u64 = 6;
/// For progress with held messages or dead letters, which a corelay that knows neither would misread.
const EXTENDED_CONSUMER: u64 = 30;
const EXTENDED_PROGRESS: u64 = 31;

pub fn of_stream(account: &str, config: &StreamConfig, created: Timestamp) -> Vec<u8> {
    let mut note = Vec::new();
    if account == GLOBAL_ACCOUNT {
        note.put(STREAM);
    } else {
        note.put(STREAM_OF_ACCOUNT);
        note.put_bytes(account.as_bytes());
    }
    note.put_signed(created.0);
    note.put_bytes(&serde_json::to_vec(config).expect("a config serializes"));
    note
}

pub fn of_empty_beginning() -> Vec<u8> {
    let mut note = Vec::new();
    note.put(BEGAN_EMPTY);
    note
}

/// Reads what follows the `kind` of a note that `of_stream` made.
fn read_stream(kind: u64, note: &mut Reader<'_>) -> Option<(String, Timestamp, StreamConfig)> {
    let account = match kind {
        STREAM => GLOBAL_ACCOUNT,
        STREAM_OF_ACCOUNT => str::from_utf8(note.bytes()?).ok()?,
        _ => return None,
    };
    Some((account.into(), Timestamp(note.signed()?), serde_json::from_slice(note.bytes()?).ok()?))
}

/// All of a consumer, in place of whatever the log knew of it.
pub fn write_consumer(note: &mut Vec<u8>, consumer: &Consumer) {
    note.put(if consumer.progress().is_extended() { EXTENDED_CONSUMER } else { CONSUMER });
    note.put_signed(consumer.created().0);
    note.put(consumer.latest_until().0);
    note.put_bytes(consumer.config_json());
    consumer.progress().write(note, true);
}

/// Reads what follows the kind of a note that `write_consumer` made.
fn read_consumer(stream: &str, note: &mut Reader<'_>) -> Option<Consumer> {
    let (created, latest_until) = (Timestamp(note.signed()?), StreamSeq(note.number()?));
    let config: ConsumerConfig = serde_json::from_slice(note.bytes()?).ok()?;
    let mut consumer = Consumer::new(stream, config, created, latest_until);
    consumer.read_progress(note).map(|()| consumer)
}

pub fn write_deletion(note: &mut Vec<u8>, consumer: &Consumer) {
    note.put(DELETION);
    note.put_bytes(consumer.name().as_bytes());
}

impl Stream {
    pub(super) fn log_progress(&mut self) {
        while let Some(id) = self.consumers.poll_dirty() {
            self.log_progress_of(id);
        }
    }

    pub(super) fn log_progress_of(&mut self, id: ConsumerId) {
        let consumer = &mut self.consumers[id];
        if !consumer.config().mem_storage && consumer.progress().has_changed() {
            self.store.note(|note| {
                note.put(if consumer.progress().is_extended() { EXTENDED_PROGRESS } else { PROGRESS });
                note.put_bytes(consumer.name().as_bytes());
                consumer.progress().write(note, false);
            });
        }
        consumer.mark_logged();
    }

    pub(super) fn all_notes(&self) -> Vec<Vec<u8>> {
        let of_consumer = |consumer| {
            let mut note = Vec::new();
            write_consumer(&mut note, consumer);
            note
        };
        let stores_all = self.transfers.stores_memory_consumers();
        let consumers = self.consumers.iter().filter(|it| stores_all || !it.config().mem_storage).map(of_consumer);
        [of_stream(&self.js_account.name, &self.config, self.created)]
            .into_iter()
            .chain(self.began_empty.then(of_empty_beginning))
            .chain(consumers)
            .chain(self.sweeps.notes())
            .chain(self.position_notes())
            .chain(self.transfers.notes())
            .collect()
    }
}

/// A stream as it was on disk.
pub struct Saved {
    pub folder: Folder,
    pub account: String,
    pub config: Arc<StreamConfig>,
    pub store: Store,
    pub(super) created: Timestamp,
    began_empty: bool,
    consumers: BTreeMap<Vec<u8>, Consumer>,
    agenda: Agenda,
    sweeps: Sweeps,
    positions: Positions,
    pub(super) arrival: Arrival,
}

impl Saved {
    /// Before any note.
    pub(super) fn blank(folder: Folder, store: Store) -> Self {
        let (account, config, consumers, agenda, sweeps, positions, arrival) = Default::default();
        let (created, began_empty) = (Timestamp::ZERO, false);
        Self { folder, account, config, store, created, began_empty, consumers, agenda, sweeps, positions, arrival }
    }

    pub fn read(disk: &dyn Disk, folder: Folder) -> io::Result<Self> {
        let Recovered { store, notes, removed } = store::recover(disk, folder)?;
        let mut saved = Self::blank(folder, store);
        let is_read =
            notes.iter().all(|note| saved.apply(&mut Reader(note)).is_some()) && !saved.config.name.is_empty();
        saved.agenda.forget_runs(&removed);
        if is_read { Ok(saved) } else { Err(io::Error::new(io::ErrorKind::InvalidData, "its settings cannot be read")) }
    }

    /// The stream's account and name, if the note holds its config.
    pub fn names_in(note: &[u8]) -> Option<(String, String)> {
        let mut note = Reader(note);
        read_stream(note.number()?, &mut note).map(|(account, _, config)| (account, config.name))
    }

    /// The consumer, if the note holds all of one.
    pub fn consumer_in(stream: &str, note: &[u8]) -> Option<Consumer> {
        let mut note = Reader(note);
        note.number()
            .filter(|&kind| matches!(kind, CONSUMER | EXTENDED_CONSUMER))
            .and_then(|_| read_consumer(stream, &mut note))
    }

    pub(super) fn apply(&mut self, note: &mut Reader<'_>) -> Option<()> {
        match note.number()? {
            kind @ (STREAM | STREAM_OF_ACCOUNT) => {
                let (account, created, config) = read_stream(kind, note)?;
                (self.account, self.created, self.config) = (account, created, Arc::new(config));
            }
            CONSUMER | EXTENDED_CONSUMER => {
                let consumer = read_consumer(&self.config.name, note)?;
                self.consumers.insert(consumer.config().name.clone().into(), consumer);
            }
            PROGRESS | EXTENDED_PROGRESS => {
                self.consumers.get_mut(note.bytes()?).map_or(Some(()), |consumer| consumer.read_progress(note))?
            }
            kind if agenda::KINDS.contains(&kind) => self.agenda.read(kind, note)?,
            BEGAN_EMPTY => self.began_empty = true,
            SWEEP => self.sweeps.read(note)?,
            POSITION => self.positions.read(note)?,
            kind @ (backup::UNRESTORED | backup::IMPORTED) => self.arrival.apply(kind, note)?,
            DELETION => _ = self.consumers.remove(note.bytes()?),
            _ => return None,
        }
        Some(())
    }

    pub fn into_stream(self, host: &dyn Host, place: Place) -> Stream {
        let mut consumers = ConsumerTable::default();
        self.consumers.into_values().for_each(|consumer| _ = consumers.insert(consumer));
        let mut stream = Stream::new(host, place, self.config, self.created, self.store, consumers);
        stream.began_empty = self.began_empty;
        stream.agenda = self.agenda;
        stream.sweeps = self.sweeps;
        stream.resume_sourcing(self.positions);
        stream.transfers = self.arrival.into();
        stream.show_at_once(host);
        stream
    }
}
