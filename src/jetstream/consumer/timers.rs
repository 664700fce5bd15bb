//! What a consumer does as time passes: redelivery, heartbeats, and the end of pauses, pins, pulls and of the consumer
//! itself once nobody uses it.

use super::{Consumer, ConsumerContext};
use crate::base::time::{Clock, Nanos, SteadyTime};
use crate::jetstream::api::message::status;
use crate::store::cost;

/// A pull consumer outlives its `inactive_threshold` by this, so that a client which pulls at just that pace keeps it.
const INACTIVITY_GRACE: Nanos = Nanos::from_millis(250);

/// Whether a consumer is still wanted.
#[must_use]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Active,
    /// Its `inactive_threshold` has passed. It sets no timer: the stream deletes it, or asks again later.
    Expired,
}

impl Consumer {
    /// Does all that is due. A call before the [deadline](Self::deadline) is harmless.
    pub fn handle_timeout(&mut self, cx: &mut ConsumerContext<'_>) -> Activity {
        let now = cx.now();
        cx.store().charge(cost::REMOVAL + 10 * self.pulls.len() as u32);
        if !self.has_started {
            self.start_recovered(cx);
        }
        if !self.is_registered {
            self.handle_registered(cx);
        }
        if self.resumes_at.take_if(|at| *at <= now).is_some() {
            self.announce_pause(cx);
        }
        self.pulls.expire_pin(cx, &self.config);
        self.retry_dead_letters(cx);
        self.redeliver_overdue(cx);
        self.expire_pulls(cx);
        if self.heartbeat_at().is_some_and(|at| at <= now) {
            self.prepare_push_heartbeat(cx);
        }
        self.send_heartbeats(cx);
        if self.has_expired(cx) {
            return Activity::Expired;
        }
        cx.wake();
        cx.set_timer(self.deadline());
        Activity::Active
    }

    /// When [`Consumer::handle_timeout`] next has something to do.
    pub(super) fn deadline(&self) -> Option<SteadyTime> {
        let dead_letters = self.dead_letter_sender.as_ref().and_then(|sender| sender.deadline());
        [
            self.redeliver_at,
            self.heartbeat_at(),
            self.expires_at(),
            self.resumes_at,
            self.pulls.deadline(),
            dead_letters,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// The time of day has jumped by `size`, and `clock` has the new one. A pause follows it, and waits for acks do not.
    pub(super) fn handle_clock_step(&mut self, clock: Clock, size: Nanos) {
        let is_announced = self.resumes_at.is_none();
        self.resumes_at = self.end_of_pause(clock).filter(|&at| at > clock.now || !is_announced);
        self.progress.shift_waits(size);
    }

    /// Has the next timeout look for the subscriber again, and give a reader the usual time to come.
    pub(super) fn forget_activity(&mut self) {
        self.is_registered = false;
    }

    #[cold]
    fn start_recovered(&mut self, cx: &ConsumerContext<'_>) {
        self.start(cx.clock(), cx.store().totals().last_seq);
        if let Err(error) = self.config.check_extensions() {
            let (stream, name) = (cx.stream_name(), self.name());
            tracing::warn!("Consumer '{stream} > {name}' does without a setting: {}", error.description);
        }
    }

    /// When the push subscriber is owed a heartbeat.
    fn heartbeat_at(&self) -> Option<SteadyTime> {
        let interval = self.config.idle_heartbeat;
        if !interval.is_positive() || !self.push.is_bound() {
            return None;
        }
        // The heartbeats to mirrors and sources fall together, so that an idle shard wakes once for all of them.
        let last = self.push.last_sent_at();
        Some(if self.config.feeds_a_copy() { last.round_down(interval) } else { last }.saturating_add(interval))
    }

    fn send_heartbeats(&mut self, cx: &mut ConsumerContext<'_>) {
        let now = cx.now();
        // The reader of a `no_wait` pull acknowledges nothing until that ends, so it would wait in vain for room.
        if self.is_at_pending_limit() && self.pulls.has_silent_no_wait(now) {
            self.pulls.end_no_wait(cx);
        }
        let is_push_due = self.heartbeat_at().is_some_and(|at| at <= now);
        if is_push_due {
            self.push.handle_sent(now);
        }
        let delivered = self.progress.delivered;
        let is_drained = self.has_cursor() && self.undelivered_count() == 0;
        let seq = if is_drained { delivered.seq.max(cx.store().totals().last_seq) } else { delivered.seq };
        let push = is_push_due.then_some(self.config.deliver_subject.as_bytes());
        for destination in self.pulls.poll_heartbeats(now).chain(push) {
            cx.write_status(destination, |headers| {
                status::write_heartbeat(headers, delivered.consumer_seq.0, seq.0, self.push.open_request());
            });
        }
    }

    /// When the consumer is deleted, unless a reader shows itself.
    fn expires_at(&self) -> Option<SteadyTime> {
        let threshold = self.config.inactive_threshold;
        if !threshold.is_positive() || self.push.is_bound() {
            return None;
        }
        let grace = if self.config.is_push() { Nanos::ZERO } else { INACTIVITY_GRACE };
        Some(self.active_at.saturating_add(threshold).saturating_add(grace))
    }

    fn has_expired(&mut self, cx: &mut ConsumerContext<'_>) -> bool {
        if self.expires_at().is_none_or(|at| at > cx.now()) {
            return false;
        }
        self.prune_pulls(cx);
        // A reader may still be working on a message, until its ack is overdue.
        let pending = self.progress.pending();
        let is_in_use = !self.pulls.is_empty() || !self.config.is_push() && pending.len() > pending.due_count();
        if is_in_use {
            self.active_at = cx.now();
        }
        !is_in_use
    }
}
