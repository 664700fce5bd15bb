//! What a stream says, and when: each output, and each state that lists show, waits for the commit that covers it.

use std::sync::Arc;

use super::{Stage, Stream};
use crate::base::ids::StreamSeq;
use crate::jetstream::api::advisory::Advisory;
use crate::jetstream::api::{ApiError, Storage};
use crate::jetstream::catalog::listing::{Outage, StreamSummary};
use crate::jetstream::context::{Answer, Command, Context};
use crate::jetstream::host::{Host, StreamUsage};
use crate::jetstream::output::{OutputKind, Parts};
use crate::store::{Condition, Wait};

/// A stream's state cannot change unless one of these does.
#[derive(PartialEq)]
pub struct Outline {
    last_seq: StreamSeq,
    messages: u64,
    bytes: u64,
    subjects: u64,
    lost: u64,
    consumers: usize,
}

impl Stream {
    /// Sends an output once everything that it may have observed is durable.
    #[inline]
    pub(super) fn send(&mut self, cx: &mut Context, way: OutputKind, parts: Parts<'_>) {
        self.outbox.push(&mut cx.outputs, self.store.required(), way, parts);
    }

    /// Sends a message that is only a status.
    pub(super) fn send_status(&mut self, cx: &mut Context, destination: &[u8], headers: &[u8]) {
        self.send(cx, OutputKind::Publish, Parts { destination, headers, ..Parts::default() });
    }

    pub(super) fn advise(&mut self, cx: &mut Context, advisory: &Advisory<'_>) {
        cx.advise(&mut self.outbox, self.store.required(), advisory);
    }

    /// An answer of the API confirms everything so far, consumers' progress included.
    pub(super) fn answer(&mut self, cx: &mut Context, command: &Command<'_>, answer: &Answer) {
        self.log_progress();
        self.store.require();
        cx.answer(command, answer, |outputs, way, parts| self.outbox.push(outputs, self.store.required(), way, parts));
    }

    /// For a stream from the disk, which is durable as it is.
    pub(super) fn show_at_once(&mut self, host: &dyn Host) {
        self.publish_summary();
        self.summaries.drain(..).for_each(|(_, summary)| self.listing.set_summary(summary));
        self.report_usage(host);
    }

    /// A dormant stream's files count against no limit, as in nats-server. Its memory is still taken.
    pub(super) fn report_usage(&mut self, host: &dyn Host) {
        let storage = self.config.storage;
        let is_counted = !(self.is_gone
            || self.subscriptions.is_dormant() && !self.transfers.is_restoring() && storage == Storage::File);
        let held = StreamUsage { stored_bytes: self.store.totals().bytes, memory_bytes: self.store.memory_bytes() };
        let usage = if is_counted { held } else { StreamUsage::default() };
        let before = std::mem::replace(&mut self.reported, usage);
        if before != usage {
            host.report_usage(storage, before, usage);
            self.js_account.quota.report(storage, before.stored_bytes, usage.stored_bytes);
        }
    }

    /// Draws none if the last still holds.
    pub(super) fn publish_summary(&mut self) {
        let totals = self.store.totals();
        let outline = Some(Outline {
            last_seq: totals.last_seq,
            messages: totals.messages,
            bytes: totals.bytes,
            subjects: self.store.subject_count(),
            lost: self.store.lost().count,
            consumers: self.consumers.listed_len(),
        });
        if outline == self.drawn || matches!(self.stage, Stage::Committing(_)) || self.transfers.is_restoring() {
            return;
        }
        let (commit, config, created, state) =
            (self.store.covering(), Arc::clone(&self.config), self.created, self.state());
        self.drawn = outline.filter(|_| state.is_ok());
        let summary = StreamSummary {
            config,
            created,
            gauges: self.gauges(),
            state: state.unwrap_or_else(|Wait| self.rough_state()),
        };
        if self.summaries.back().is_some_and(|(other, _)| *other == commit) {
            self.summaries.pop_back();
        }
        self.summaries.push_back((commit, summary));
    }

    /// Lets go of what was waiting for commits that are done. Lists come first, so they never lag behind an ack.
    pub(super) fn release(&mut self, cx: &mut Context) {
        let durable = self.store.durable();
        while self.summaries.front().is_some_and(|(commit, _)| *commit <= durable) {
            self.summaries.pop_front().into_iter().for_each(|(_, summary)| self.listing.set_summary(summary));
        }
        self.outbox.release(&mut cx.outputs, durable);
        if let Some(error) = self.failure() {
            if self.listing.outage().is_none() {
                self.listing.set_outage(Some(Outage::Stopped(error.description.to_string())));
            }
            self.outbox.abandon(&mut cx.outputs, &self.refusal(&error));
            self.stage = Stage::Start;
        }
    }

    pub(super) fn failure(&self) -> Option<ApiError> {
        let Condition::Failed(cause) = self.store.condition() else { return None };
        Some(match self.listing.offline_cause() {
            Some(cause) => ApiError::stream_offline(cause),
            None => ApiError::store_failed(format_args!("the stream has stopped after a disk error: {cause}")),
        })
    }
}
