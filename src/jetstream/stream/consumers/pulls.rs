//! Takes requests for a consumer's next messages, and ends those that will get no more.

use crate::jetstream::api::PullRequest;
use crate::jetstream::api::consumer::priority::PIN_MISMATCH;
use crate::jetstream::api::message::status::{self, PullEnd};
use crate::jetstream::consumer::{ConsumerId, Inbox, Pull};
use crate::jetstream::context::{Command, Context};
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::Stream;
use crate::store::Wait;

impl Stream {
    pub(in crate::jetstream::stream) fn receive_pull(
        &mut self,
        cx: &mut Context,
        command: &Command<'_>,
    ) -> Result<(), Wait> {
        let message = &command.message;
        match self.consumer_in(message.subject, "$JS.API.CONSUMER.MSG.NEXT.") {
            Some((id, _)) => {
                self.ensure_cursor(id)?;
                self.take_pull(cx, id, command, message.payload());
            }
            None => self.send_status(cx, message.reply(), status::CONSUMER_DELETED),
        }
        Ok(())
    }

    pub(super) fn take_pull(&mut self, cx: &mut Context, id: ConsumerId, command: &Command<'_>, payload: &[u8]) {
        let (inbox, headers) = (command.message.reply(), command.message.headers());
        if inbox.is_empty() {
            return;
        }
        let request = match PullRequest::parse(headers, payload, &self.consumers[id].config) {
            Ok(request) => request,
            Err(refusal) => return self.send_composed(cx, inbox, |headers| refusal.write(headers)),
        };
        let consumer = &mut self.consumers[id];
        if let Some((pin, claimed)) = consumer.pin.as_mut().zip(request.claim.pin) {
            if claimed != pin.id {
                return self.send_status(cx, inbox, PIN_MISMATCH);
            }
            let expires_at = cx.now.saturating_add(consumer.config.priority_timeout);
            pin.expires_at = expires_at;
            self.consumers.wake_by(id, expires_at);
        }
        let waiting_max = self.consumers[id].config.max_waiting as usize;
        if request.no_wait || self.consumers[id].pulls.len() >= waiting_max {
            self.prune_pulls(cx, id);
        }
        let consumer = &mut self.consumers[id];
        consumer.active_at = cx.now;
        let available = consumer.undelivered_count() + consumer.progress.pending().due_count() as u64;
        let owed = || consumer.pulls.iter().fold(0_u64, |owed, pull| owed.saturating_add(pull.messages_left));
        if request.no_wait && available == 0 && request.expires.is_none() {
            self.send_status(cx, inbox, status::NO_MESSAGES);
        } else if request.no_wait && available > 0 && available < owed() {
            self.send_status(cx, inbox, status::REQUESTS_PENDING);
        } else if consumer.pulls.len() < waiting_max {
            let mut pull = Pull::new(cx.now, inbox, command.conn, &request);
            pull.behind = Inbox::read(command.message.subject);
            let deadline = pull.deadline();
            consumer.queue_pull(pull);
            deadline.inspect(|&at| self.consumers.wake_by(id, at));
            self.consumers.wake(id);
        } else if request.idle_heartbeat.is_none() {
            // A client that asked for heartbeats learns of it by missing them, and so does not retry at once.
            self.send_status(cx, inbox, status::EXCEEDED_MAX_WAITING);
        }
    }

    /// Sends a status that `write` puts together.
    pub(super) fn send_composed(&mut self, cx: &mut Context, destination: &[u8], write: impl FnOnce(&mut Vec<u8>)) {
        let headers = &mut cx.scratch[0];
        headers.clear();
        write(headers);
        self.outbox.push(
            &mut cx.outputs,
            self.store.required(),
            OutputKind::Publish,
            Parts { destination, headers, ..Parts::default() },
        );
    }

    pub(super) fn end_pull(&mut self, cx: &mut Context, pull: &Pull, end: PullEnd) {
        self.send_composed(cx, &pull.inbox, |out| {
            status::write_pull_end(out, end, pull.messages_left, pull.bytes_left)
        });
    }

    /// Without a status, a reader that reconnects may go on waiting for a pull that no longer exists.
    pub(in crate::jetstream::stream) fn end_all_pulls(&mut self, cx: &mut Context) {
        for id in self.consumers.ids().filter(|&id| !self.consumers[id].pulls.is_empty()).collect::<Vec<_>>() {
            for pull in std::mem::take(&mut self.consumers[id].pulls) {
                self.end_pull(cx, &pull, PullEnd::ServerShutdown);
            }
        }
    }

    pub(super) fn end_impatient_pulls(&mut self, cx: &mut Context, id: ConsumerId) {
        self.consumers[id].pulls.retain(|pull| {
            if pull.is_impatient {
                let parts = Parts { destination: &pull.inbox, headers: status::NO_MESSAGES, ..Parts::default() };
                self.outbox.push(&mut cx.outputs, self.store.required(), OutputKind::Publish, parts);
            }
            !pull.is_impatient
        });
    }
}
