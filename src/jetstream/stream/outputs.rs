//! What a stream says, and when: each output, and each state that lists show, waits for the commit that covers it.

use super::sourcing::Sourcing;
use super::{Role, Stage, Stream};
use crate::jetstream::api::advisory::Advisory;
use crate::jetstream::api::{ApiError, Storage};
use crate::jetstream::catalog::listing::Outage;
use crate::jetstream::context::{Answer, Command, Context};
use crate::jetstream::host::{Host, StreamUsage};
use crate::jetstream::output::{OutputKind, Parts};
use crate::store::Condition;

impl Stream {
    /// Sends an output once everything that it may have observed is durable.
    #[inline]
    pub(super) fn send(&mut self, cx: &mut Context, kind: OutputKind, parts: Parts<'_>) {
        self.outbox.push(&mut cx.outputs, self.state.store().required(), kind, parts);
    }

    /// Sends a message that is only a status.
    pub(super) fn send_status(&mut self, cx: &mut Context, destination: &[u8], headers: &[u8]) {
        self.send(cx, OutputKind::Publish, Parts { destination, headers, ..Parts::default() });
    }

    pub(super) fn advise(&mut self, cx: &mut Context, advisory: &Advisory<'_>) {
        cx.advise(&mut self.outbox, self.state.store().required(), advisory);
    }

    /// An answer of the API confirms everything so far, consumers' progress included.
    pub(super) fn answer(&mut self, cx: &mut Context, command: &Command<'_>, answer: &Answer) {
        self.state.log_progress();
        self.state.store_mut().require();
        cx.answer(command, answer, |outputs, kind, parts| {
            self.outbox.push(outputs, self.state.store().required(), kind, parts)
        });
    }

    /// Lists a stream that is durable as it is, such as one from the disk, and counts it in the quotas.
    pub(super) fn show_at_once(&mut self, host: &dyn Host) {
        self.publish_summary();
        self.summaries.release(self.state.store().covering());
        self.report_usage(host);
    }

    /// A dormant stream's files count against no limit, as in nats-server. Its memory is still taken.
    pub(super) fn report_usage(&mut self, host: &dyn Host) {
        let storage = self.state.config().storage;
        let is_counted = match self.role {
            Role::Leaving { .. } | Role::Gone => false,
            Role::Dormant { .. } => storage == Storage::Memory,
            Role::Leader { .. } | Role::Restoring(_) | Role::Offline | Role::Deleting => true,
        };
        let held = StreamUsage {
            stored_bytes: self.state.store().totals().bytes,
            memory_bytes: self.state.store().memory_bytes(),
        };
        let usage = if is_counted { held } else { StreamUsage::default() };
        let before = std::mem::replace(&mut self.reported, usage);
        if before != usage {
            host.report_usage(storage, before, usage);
            self.js_account.quota.report(storage, before.stored_bytes, usage.stored_bytes);
        }
    }

    /// Lists show neither a half-stored batch nor a stream that is being restored.
    pub(super) fn publish_summary(&mut self) {
        if !matches!(self.stage, Stage::Committing(_)) && !self.role.is_restoring() {
            let gauges = || self.sourcing.as_deref().map(Sourcing::gauges).unwrap_or_default();
            self.summaries.update(&mut self.state, gauges);
        }
    }

    /// Lets go of what was waiting for commits that are now committed. Lists come first, so they never lag behind an ack.
    pub(super) fn release(&mut self, cx: &mut Context) {
        let committed = self.state.store().committed();
        self.summaries.release(committed);
        self.outbox.release(&mut cx.outputs, committed);
        self.outbox.note_commit(cx.now, committed);
        if let Some(error) = self.failure() {
            if self.summaries.listing().outage().is_none() {
                self.summaries.listing().set_outage(Some(Outage::Stopped(error.description.to_string())));
            }
            self.outbox.abandon(&mut cx.outputs, &self.refusal(&error));
            self.stage = Stage::Start;
        }
    }

    pub(super) fn failure(&self) -> Option<ApiError> {
        let Condition::Failed(cause) = self.state.store().condition() else { return None };
        Some(match self.summaries.listing().offline_cause() {
            Some(cause) => ApiError::stream_offline(cause),
            None => ApiError::store_failed(format_args!("the stream has stopped after a disk error: {cause}")),
        })
    }
}
