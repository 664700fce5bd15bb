//! Takes requests for a pull consumer's next messages, and ends those that will get no more.

mod queue;
mod request;

pub(super) use self::queue::Pulls;
pub use self::request::ImportedInbox;
use self::request::Pull;
use super::{Consumer, ConsumerContext};
use crate::jetstream::api::PullRequest;
use crate::jetstream::api::consumer::priority::PIN_MISMATCH;
use crate::jetstream::api::message::status::{self, PullEnd};
use crate::jetstream::context::Command;

impl Consumer {
    /// Queues a pull, or answers it with a status. `payload` is the request, which is only a part of the command's payload
    /// if it came with an ack. The consumer must have its cursor.
    pub fn handle_pull(&mut self, cx: &mut ConsumerContext<'_>, command: &Command<'_>, payload: &[u8]) {
        let inbox = command.message.reply();
        if inbox.is_empty() {
            return;
        }
        let request = match PullRequest::parse(command.message.headers(), payload, &self.config) {
            Ok(request) => request,
            Err(refusal) => return cx.write_status(inbox, |headers| refusal.write(headers)),
        };
        if !self.pulls.renew_pin(cx, &self.config, request.priority.pin) {
            return cx.send_status(inbox, PIN_MISMATCH);
        }
        let waiting_max = self.config.max_waiting as usize;
        if request.no_wait || self.pulls.len() >= waiting_max {
            self.prune_pulls(cx);
        }
        self.active_at = cx.now();
        let available = self.undelivered_count() + self.progress.pending().due_count() as u64;
        if request.no_wait && available == 0 && request.expires.is_none() {
            cx.send_status(inbox, status::NO_MESSAGES);
        } else if request.no_wait && available > 0 && available < self.pulls.messages_wanted() {
            cx.send_status(inbox, status::REQUESTS_PENDING);
        } else if self.pulls.len() < waiting_max {
            let pull = Pull::new(cx.now(), command, &request);
            cx.set_timer(pull.deadline());
            cx.wake();
            self.pulls.push(self.config.priority_policy, pull);
        } else if request.idle_heartbeat.is_none() {
            // A client that asked for heartbeats learns of it by missing them, and so does not retry at once.
            cx.send_status(inbox, status::EXCEEDED_MAX_WAITING);
        }
    }

    /// Ends every pull. Without a status, a reader that reconnects may go on waiting for a pull that no longer exists.
    pub(super) fn handle_shutdown(&mut self, cx: &mut ConsumerContext<'_>) {
        while !self.pulls.is_empty() {
            self.pulls.end_first(cx, PullEnd::ServerShutdown);
        }
    }

    /// A pull that has waited until its end counts as activity.
    pub(super) fn expire_pulls(&mut self, cx: &mut ConsumerContext<'_>) {
        if self.pulls.end_expired(cx) {
            self.active_at = cx.now();
        }
    }

    /// Ends the pulls that have expired, and forgets those whose inboxes have no subscriber any more.
    pub(super) fn prune_pulls(&mut self, cx: &mut ConsumerContext<'_>) {
        self.expire_pulls(cx);
        self.pulls.forget_abandoned(cx);
    }
}
