//! What consumers do as time passes and readers come and go: redelivery, heartbeats, and the end of pulls and of
//! consumers that nobody uses.

use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SteadyTime};
use crate::jetstream::api::message::status::{self, PullEnd};
use crate::jetstream::consumer::{ConsumerId, Pull};
use crate::jetstream::context::Context;
use crate::jetstream::stream::Stream;
use crate::store::cost;

/// Looking for overdue messages takes a pass over all that are pending, so passes are this far apart per message.
const PASS_GAP_PER_PENDING: Nanos = Nanos(200);
/// A consumer that has expired while a long command holds the stream is looked at again this often.
const BUSY_RETRY: Nanos = Nanos::from_millis(50);

impl Stream {
    pub(in crate::jetstream::stream) fn fire_timers(&mut self, cx: &mut Context) {
        while !self.store.is_spent()
            && let Some(id) = self.consumers.poll_timer(cx.now)
        {
            self.store.charge(cost::REMOVAL + 10 * self.consumers[id].pulls.len() as u32);
            if !self.consumers[id].has_started {
                self.start_stored(cx, id);
            }
            if self.consumers[id].active_at == SteadyTime::ZERO {
                self.consumers[id].active_at = cx.now;
                self.update_binding(cx, id);
            }
            if self.consumers[id].resumes_at.take_if(|at| *at <= cx.now).is_some() {
                self.advise_of_pause(cx, id);
            }
            if let Some(pin) = self.consumers[id].pin.take_if(|pin| pin.expires_at <= cx.now) {
                self.unpin(cx, id, &pin.group, "timeout");
            }
            self.review_letters(cx, id);
            self.redeliver_overdue(cx, id);
            self.expire_pulls(cx, id);
            self.tend_feed(cx, id);
            self.send_heartbeats(cx, id);
            if !self.expire_if_unused(cx, id) {
                self.consumers.wake(id);
                self.consumers.reschedule(id);
            }
        }
    }

    #[cold]
    fn start_stored(&mut self, cx: &Context, id: ConsumerId) {
        let consumer = &mut self.consumers[id];
        consumer.start(cx.clock(), self.store.totals().last_seq);
        if let Err(error) = consumer.config.check_extensions() {
            let (stream, name) = (&self.config.name, &consumer.config.name);
            tracing::warn!("Consumer '{stream} > {name}' does without a setting: {}", error.description);
        }
    }

    fn redeliver_overdue(&mut self, cx: &mut Context, id: ConsumerId) {
        let consumer = &mut self.consumers[id];
        if consumer.redeliver_at.take_if(|at| *at <= cx.now).is_none() {
            return;
        }
        let (mut overdue, mut next) = (Vec::new(), SteadyTime::MAX);
        let pending = consumer.progress.pending();
        for unacked in pending.iter_from(StreamSeq::NONE).filter(|unacked| !unacked.is_due()) {
            match cx.clock().timer_for(consumer.due_at(unacked)) {
                at if at <= cx.now => overdue.push(unacked.seq),
                at => next = next.min(at),
            }
        }
        let soonest = cx.now + pending.len() as i64 * PASS_GAP_PER_PENDING;
        self.store.charge(pending.len() as u32 * 2);
        consumer.redeliver_at = (next < SteadyTime::MAX).then_some(next.max(soonest));
        consumer.progress.shrink();
        overdue.into_iter().for_each(|seq| self.make_due(cx, id, seq));
    }

    /// Ends the pulls that have expired, and forgets those that nobody listens for any more.
    pub(super) fn prune_pulls(&mut self, cx: &mut Context, id: ConsumerId) {
        self.expire_pulls(cx, id);
        self.consumers[id].pulls.retain(|pull| {
            let (account, inbox) = pull.interest(self.address.account);
            cx.has_interest(account, inbox)
        });
    }

    fn expire_pulls(&mut self, cx: &mut Context, id: ConsumerId) {
        let mut pulls = std::mem::take(&mut self.consumers[id].pulls);
        pulls.retain(|pull| {
            if pull.has_expired(cx.now) {
                self.consumers[id].active_at = cx.now;
                self.end_pull(cx, pull, PullEnd::Timeout);
            }
            !pull.has_expired(cx.now)
        });
        self.consumers[id].pulls = pulls;
    }

    fn send_heartbeats(&mut self, cx: &mut Context, id: ConsumerId) {
        // The reader of a `no_wait` pull acknowledges nothing until that ends, so it would wait in vain for room.
        let is_overdue = |pull: &Pull| pull.is_impatient && pull.is_owed_heartbeat(cx.now);
        if self.consumers[id].is_at_pending_limit() && self.consumers[id].pulls.iter().any(is_overdue) {
            self.end_impatient_pulls(cx, id);
        }
        let consumer = &mut self.consumers[id];
        let beating =
            consumer.pulls.iter_mut().filter_map(|pull| pull.poll_heartbeat(cx.now).then(|| pull.inbox.clone()));
        let mut routes: Vec<_> = beating.collect();
        if consumer.heartbeat_at().is_some_and(|at| at <= cx.now) {
            consumer.push.last_sent_at = cx.now;
            routes.push(consumer.config.deliver_subject.as_bytes().into());
        }
        let (delivered, question) = (consumer.progress.delivered, consumer.push.question().map(Vec::from));
        let is_drained = consumer.cursor.is_some() && consumer.undelivered_count() == 0;
        let seq = if is_drained { delivered.seq.max(self.store.totals().last_seq) } else { delivered.seq };
        for destination in routes {
            self.send_composed(cx, &destination, |headers| {
                status::write_heartbeat(headers, delivered.consumer_seq.0, seq.0, question.as_deref());
            });
        }
    }

    /// Returns whether the consumer has gone, or has a timer of its own choosing.
    fn expire_if_unused(&mut self, cx: &mut Context, id: ConsumerId) -> bool {
        if self.consumers[id].expires_at().is_none_or(|at| at > cx.now) {
            return false;
        }
        self.prune_pulls(cx, id);
        let consumer = &mut self.consumers[id];
        // A reader may still be working on a message, until its ack is overdue.
        let pending = consumer.progress.pending();
        if !consumer.pulls.is_empty() || !consumer.config.is_push() && pending.len() > pending.due_count() {
            consumer.active_at = cx.now;
            return false;
        }
        if self.is_midway() || self.resuming.is_some() {
            self.consumers.wake_by(id, cx.now + BUSY_RETRY);
        } else {
            self.delete_consumer(cx, id);
        }
        true
    }

    /// A subscription to this subject has come or gone, in its account or in an importing one.
    pub(in crate::jetstream::stream) fn handle_interest(&mut self, cx: &mut Context, subject: &[u8]) {
        let ids: Vec<_> =
            self.subscriptions.subjects_behind(subject).flat_map(|it| self.consumers.pushing_to(it)).collect();
        ids.into_iter().for_each(|id| self.update_binding(cx, id));
    }

    pub(in crate::jetstream::stream) fn update_binding(&mut self, cx: &mut Context, id: ConsumerId) {
        let consumer = &mut self.consumers[id];
        let config = &consumer.config;
        let reader = config.is_push().then(|| self.subscriptions.reader(cx, config)).flatten();
        if consumer.push.is_bound() == reader.is_some() {
            consumer.push.reader = reader;
        } else {
            consumer.push.bind(cx.now, reader);
            consumer.active_at = cx.now;
            self.consumers.reschedule(id);
            self.consumers.wake(id);
        }
    }
}
