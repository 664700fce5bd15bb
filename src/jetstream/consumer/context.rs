//! What a consumer is lent for one event, and what it asks for in return.

use super::DeliverSubjects;
use crate::base::ids::{AccountId, StreamSeq};
use crate::base::time::{Clock, SteadyTime, Timestamp};
use crate::jetstream::api::advisory::Advisory;
use crate::jetstream::api::{Retention, StreamConfig};
use crate::jetstream::context::Context;
use crate::jetstream::output::{Outbox, OutputKind, Parts};
use crate::store::{Found, Store, Wait};

/// What a consumer may read of its stream. Reading the store uses up the stream's slice of the turn, and may [`Wait`].
#[derive(Clone, Copy)]
pub struct StreamView<'a> {
    pub config: &'a StreamConfig,
    pub account: AccountId,
    pub account_name: &'a str,
    pub store: &'a Store,
    pub deliver_subjects: &'a DeliverSubjects,
}

impl StreamView<'_> {
    /// Whether a message can leave the stream because consumers are done with it.
    #[inline]
    pub(super) fn keeps_for_consumers(&self) -> bool {
        self.config.retention != Retention::Limits
    }

    /// The removal to return for a message that the consumer is about to be done with.
    #[inline]
    pub(super) fn release_of(&self, seq: StreamSeq) -> Result<Option<Removal>, Wait> {
        Ok(if self.keeps_for_consumers() { self.store.find(seq)?.map(Removal::Release) } else { None })
    }
}

/// A removal that a consumer wants. The stream must act on it before it changes the store in any other way.
#[must_use]
#[derive(Debug, Clone, Copy)]
pub enum Removal {
    /// The consumer is done with this message. The retention policy decides whether the message goes.
    Release(Found),
    /// The record of this message has turned out to be damaged.
    Damaged(Found),
}

/// What a consumer asks of its [`ConsumerTable`](super::ConsumerTable) during one event.
#[derive(Default)]
pub(super) struct TableUpdate {
    /// The consumer may have something to send.
    pub wake: bool,
    /// Its progress has changes to log.
    pub is_dirty: bool,
    /// Its timer must fire by this time.
    pub timer: Option<SteadyTime>,
    /// The message that it has settled. No event settles more than one.
    pub settled: Option<StreamSeq>,
}

/// The time, the stream and the outputs, for one event.
pub struct ConsumerContext<'a> {
    pub(super) stream: StreamView<'a>,
    pub(super) shard: &'a mut Context,
    pub(super) outbox: &'a mut Outbox,
    pub(super) update: TableUpdate,
}

impl<'a> ConsumerContext<'a> {
    /// Each output waits in `outbox` for the commit that covers the store as it is now.
    #[inline]
    pub fn new(stream: StreamView<'a>, shard: &'a mut Context, outbox: &'a mut Outbox) -> Self {
        Self { stream, shard, outbox, update: TableUpdate::default() }
    }

    #[inline]
    pub(super) fn now(&self) -> SteadyTime {
        self.shard.now
    }

    #[inline]
    pub(super) fn time_of_day(&self) -> Timestamp {
        self.shard.time_of_day()
    }

    #[inline]
    pub(super) fn clock(&self) -> Clock {
        self.shard.clock()
    }

    #[inline]
    pub(super) fn store(&self) -> &'a Store {
        self.stream.store
    }

    pub(super) fn stream_name(&self) -> &'a str {
        &self.stream.config.name
    }

    /// Asks to be served, because the consumer may have something to send.
    #[inline]
    pub(super) fn wake(&mut self) {
        self.update.wake = true;
    }

    /// Asks for a timeout no later than `at`.
    #[inline]
    pub(super) fn set_timer(&mut self, at: Option<SteadyTime>) {
        if let Some(at) = at {
            self.update.timer = Some(self.update.timer.map_or(at, |earlier| earlier.min(at)));
        }
    }

    /// Asks for the consumer's progress to be logged.
    #[inline]
    pub(super) fn mark_dirty(&mut self) {
        self.update.is_dirty = true;
    }

    pub(super) fn send(&mut self, kind: OutputKind, parts: Parts<'_>) {
        self.outbox.push(&mut self.shard.outputs, self.stream.store.required(), kind, parts);
    }

    /// Sends a message that is only a status.
    pub(super) fn send_status(&mut self, destination: &[u8], headers: &[u8]) {
        self.send(OutputKind::Publish, Parts { destination, headers, ..Parts::default() });
    }

    /// Sends a status whose header block `write` puts together.
    pub(super) fn write_status(&mut self, destination: &[u8], write: impl FnOnce(&mut Vec<u8>)) {
        let headers = &mut self.shard.scratch[0];
        headers.clear();
        write(headers);
        let parts = Parts { destination, headers, ..Parts::default() };
        self.outbox.push(&mut self.shard.outputs, self.stream.store.required(), OutputKind::Publish, parts);
    }

    pub(super) fn advise(&mut self, advisory: &Advisory<'_>) {
        self.shard.advise(self.outbox, self.stream.store.required(), advisory);
    }
}
