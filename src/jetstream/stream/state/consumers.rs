//! A stream's consumers as its state has them.
//!
//! A consumer changes its own progress, and a note sums that up later: before an answer that confirms it, or else within
//! a fifth of a second. So a message that is delivered and acknowledged between two notes is in no effect.
//!
//! A consumer with `mem_storage` has the same effects as any other, and none of them goes to the log.

use super::{OwedSweep, StreamState, note_kind as kind};
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::jetstream::api::{ConsumerConfig, StreamConfig};
use crate::jetstream::consumer::{Consumer, ConsumerId, ConsumerTable};
use crate::store::{Condition, Put, Reader, Store, Wait};

/// All of a consumer, in place of whatever was known of it.
fn write_consumer(note: &mut Vec<u8>, consumer: &Consumer) {
    note.put(if consumer.progress().is_extended() { kind::EXTENDED_CONSUMER } else { kind::CONSUMER });
    note.put_signed(consumer.created().0);
    note.put(consumer.latest_until().0);
    note.put_bytes(consumer.config_json());
    consumer.progress().write(note, true);
}

fn write_progress(note: &mut Vec<u8>, consumer: &Consumer) {
    note.put(if consumer.progress().is_extended() { kind::EXTENDED_PROGRESS } else { kind::PROGRESS });
    note.put_bytes(consumer.name().as_bytes());
    consumer.progress().write(note, false);
}

fn write_deletion(note: &mut Vec<u8>, consumer: &Consumer) {
    note.put(kind::DELETION);
    note.put_bytes(consumer.name().as_bytes());
}

/// The note that holds all of a consumer.
pub fn consumer_note(consumer: &Consumer) -> Vec<u8> {
    let mut note = Vec::new();
    write_consumer(&mut note, consumer);
    note
}

/// The consumer of this stream, if the note holds all of one.
pub fn consumer_in(stream: &str, note: &[u8]) -> Option<Consumer> {
    let mut note = Reader(note);
    note.number().filter(|&kind| matches!(kind, kind::CONSUMER | kind::EXTENDED_CONSUMER))?;
    let (created, latest_until) = (Timestamp(note.signed()?), StreamSeq(note.number()?));
    let config: ConsumerConfig = serde_json::from_slice(note.bytes()?).ok()?;
    let mut consumer = Consumer::new(stream, config, created, latest_until);
    consumer.read_progress(&mut note).map(|()| consumer)
}

/// Records a note as an effect, and logs it too if `is_logged`.
fn note(store: &mut Store, is_logged: bool, write: impl Fn(&mut Vec<u8>)) {
    if is_logged { store.note(write) } else { store.record_note(write) }
}

impl StreamState {
    #[inline]
    pub fn consumers(&self) -> &ConsumerTable {
        &self.consumers
    }

    /// See [`StreamState`] for the changes after which the caller must call [`StreamState::log_consumer`].
    #[inline]
    pub fn consumers_mut(&mut self) -> &mut ConsumerTable {
        &mut self.consumers
    }

    /// Lends the consumers together with the store and the config that they read.
    #[inline]
    pub fn split_consumers(&mut self) -> (&mut ConsumerTable, &Store, &StreamConfig) {
        (&mut self.consumers, &self.store, &self.definition.config)
    }

    /// Gives a consumer its cursor, if it has none since a restart.
    #[inline]
    pub fn ensure_cursor(&mut self, id: ConsumerId) -> Result<(), Wait> {
        self.consumers.ensure_cursor(&self.store, id)
    }

    /// Whether the log and checkpoints have this consumer.
    pub(super) fn logs(&self, consumer: &Consumer) -> bool {
        !consumer.config().mem_storage || self.logs_memory_consumers
    }

    /// Notes all of a consumer. If the log has it, the stream's outputs from here on wait until that is committed.
    pub fn log_consumer(&mut self, id: ConsumerId) {
        let is_logged = self.logs(&self.consumers[id]);
        note(&mut self.store, is_logged, |note| write_consumer(note, &self.consumers[id]));
        self.consumers[id].mark_logged();
        if is_logged {
            self.store.require();
        }
    }

    /// Adds a consumer, or puts it in the place of the one that it updates, and logs it.
    pub fn put_consumer(&mut self, consumer: Consumer) -> ConsumerId {
        let id = self.consumers.put(consumer);
        self.log_consumer(id);
        id
    }

    /// Removes a consumer and logs that, after the sweep that its going calls for.
    pub fn delete_consumer(&mut self, id: ConsumerId, sweep: Option<OwedSweep>) -> Consumer {
        let consumer = self.consumers.remove(id);
        if let Some(sweep) = sweep {
            self.owe_sweep(sweep);
        }
        self.log_deletion(&consumer);
        consumer
    }

    /// Removes all consumers, in the order of their names, from a stream that has no files and so nothing to log.
    pub fn take_consumers(&mut self) -> Vec<Consumer> {
        assert!(*self.store.condition() != Condition::Ready, "a store that works must log each deletion");
        let ids: Vec<_> = self.consumers.ids().collect();
        ids.into_iter().map(|id| self.consumers.remove(id)).collect()
    }

    /// Has every consumer go back to its ack floor, for a salvage. Only a checkpoint makes it durable.
    pub fn rewind_consumers(&mut self) {
        for id in self.consumers.ids().collect::<Vec<_>>() {
            self.consumers[id].rewind_to_floor();
        }
    }

    fn log_deletion(&mut self, consumer: &Consumer) {
        let is_logged = self.logs(consumer);
        note(&mut self.store, is_logged, |note| write_deletion(note, consumer));
        if is_logged {
            self.store.require();
        }
    }

    /// Notes what all consumers have done since their last notes.
    pub fn log_progress(&mut self) {
        while let Some(id) = self.consumers.poll_dirty() {
            self.log_progress_of(id);
        }
    }

    pub fn log_progress_of(&mut self, id: ConsumerId) {
        let consumer = &self.consumers[id];
        if consumer.progress().has_changed() {
            let is_logged = self.logs(consumer);
            note(&mut self.store, is_logged, |note| write_progress(note, consumer));
        }
        self.consumers[id].mark_logged();
    }

    #[inline]
    pub fn logs_memory_consumers(&self) -> bool {
        self.logs_memory_consumers
    }

    /// Takes the consumers with `mem_storage` out of the log, so that no restart brings back their old state.
    pub fn stop_logging_memory_consumers(&mut self) {
        self.logs_memory_consumers = false;
        if *self.store.condition() != Condition::Ready {
            return;
        }
        for consumer in self.consumers.iter().filter(|consumer| consumer.config().mem_storage) {
            self.store.log_note(|note| write_deletion(note, consumer));
        }
    }

    pub(super) fn apply_consumer(&mut self, whole: &[u8]) -> Option<()> {
        let consumer = consumer_in(&self.definition.config.name, whole)?;
        if let Some(earlier) = self.consumers.find(consumer.name().as_bytes()) {
            self.consumers.remove(earlier);
        }
        let is_logged = self.logs(&consumer);
        note(&mut self.store, is_logged, |note| note.extend_from_slice(whole));
        self.consumers.put(consumer);
        Some(())
    }

    /// The consumer is unknown only if damage has taken its note, and then its progress counts for nothing.
    pub(super) fn apply_progress(&mut self, whole: &[u8], mut body: Reader<'_>) -> Option<()> {
        if let Some(id) = self.consumers.find(body.bytes()?) {
            self.consumers[id].read_progress(&mut body)?;
            let is_logged = self.logs(&self.consumers[id]);
            note(&mut self.store, is_logged, |note| note.extend_from_slice(whole));
        }
        Some(())
    }

    pub(super) fn apply_deletion(&mut self, mut body: Reader<'_>) -> Option<()> {
        if let Some(id) = self.consumers.find(body.bytes()?) {
            self.delete_consumer(id, None);
        }
        Some(())
    }
}
