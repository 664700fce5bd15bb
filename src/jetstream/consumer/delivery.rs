//! Hands messages to a consumer's readers: redeliveries first, then new messages in stream order.
//!
//! A message is taken only when a reader has room for it, so a backlog waits in the stream and not in a connection.
//! A delivery has two steps, [`Consumer::peek`] and [`Consumer::deliver`]. Between them the stream checks its own room.

use super::progress::PENDING_MAX;
use super::{Consumer, ConsumerContext, Removal, Unacked};
use crate::base::time::SteadyTime;
use crate::jetstream::api::consumer::priority::add_pin;
use crate::jetstream::api::message::headers;
use crate::jetstream::api::message::status::PullEnd;
use crate::jetstream::api::{AckSubject, PriorityPolicy};
use crate::jetstream::context::Subscribers;
use crate::jetstream::output::{OutputKind, Parts};
use crate::store::{Access, Content, Cursor, Found, Wait, cost};

/// What a delivery is charged, besides a unit for every two bytes. That includes its send, which falls in the same turn.
pub const DELIVERY_COST: u32 = 200;

/// Why a consumer has stopped delivering.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// The consumer has no reader, may have no more messages pending, or waits for its timer.
    Idle,
    /// The consumer has delivered everything.
    Drained,
    /// The consumer is paused, or none of its pulls may have the next message.
    Declined,
    /// The consumer waits for the disk, or the stream's slice of the turn is over.
    Wait,
    /// The readers, or the shard's outputs, must catch up first.
    Paced,
    /// The consumer can go on after the others.
    Yield,
}

impl From<Wait> for Stop {
    fn from(Wait: Wait) -> Self {
        Self::Wait
    }
}

/// The message that a consumer would deliver now.
pub struct NextMessage {
    found: Found,
    /// The message's entry, if it has been delivered before.
    earlier: Option<Unacked>,
}

impl NextMessage {
    #[inline]
    pub fn is_redelivery(&self) -> bool {
        self.earlier.is_some()
    }

    /// How often the message will have been delivered, with this time.
    #[inline]
    fn deliveries(&self) -> u32 {
        self.earlier.map_or(1, |earlier| earlier.deliveries.saturating_add(1))
    }
}

impl Consumer {
    /// Whether the consumer has a reader and is not paused. If so, it needs a cursor for [`Consumer::peek`].
    #[inline]
    pub fn check_ready(&self, now: SteadyTime) -> Result<(), Stop> {
        if !self.has_reader() {
            Err(Stop::Idle)
        } else if self.resumes_at.is_some_and(|at| at > now) {
            Err(Stop::Declined)
        } else {
            Ok(())
        }
    }

    /// Finds the message to deliver next. It stays the next until it is delivered.
    #[inline]
    pub fn peek(&mut self, cx: &mut ConsumerContext<'_>) -> Result<NextMessage, Stop> {
        let store = cx.store();
        while let Some(due) = self.progress.next_due() {
            if let Some(found) = store.find(due.seq)? {
                return Ok(NextMessage { found, earlier: Some(due) });
            }
            self.progress.settle(due.seq);
            cx.mark_dirty();
        }
        if self.is_at_pending_limit() {
            return Err(Stop::Idle);
        }
        let first_delivery = |found| NextMessage { found, earlier: None };
        let cursor = self.cursor.as_mut().expect("the stream gives a consumer its cursor before serving it");
        let Some(queues) = self.progress.subject_queues_mut() else {
            return store.peek(cursor, &self.filter)?.map(first_delivery).ok_or(Stop::Drained);
        };
        if let Some(held) = queues.next_ready(store)? {
            return Ok(first_delivery(held));
        }
        loop {
            let found = store.peek(cursor, &self.filter)?.ok_or(Stop::Drained)?;
            if !queues.hold_back(store.subject(found.entry.subject), found.entry.seq) {
                return Ok(first_delivery(found));
            }
            cursor.pass(found.entry.seq);
            store.spend(2 * cost::MATCH)?;
        }
    }

    /// Sends the message that [`Consumer::peek`] has just found. `Ok` means that the caller should go on: the consumer has
    /// sent the message, or has dealt with something that stood in its way.
    #[inline]
    pub fn deliver(
        &mut self,
        cx: &mut ConsumerContext<'_>,
        subscribers: &mut impl Subscribers,
        next: &NextMessage,
    ) -> Result<Option<Removal>, Stop> {
        let (store, found) = (cx.store(), &next.found);
        let pending = self.undelivered_count() - u64::from(!next.is_redelivery());
        self.choose_reader(cx, subscribers, pending + 1)?;
        if let Some(replay) = self.replay.as_mut().filter(|_| !next.is_redelivery())
            && let Err(at) = replay.admit(cx.now(), found.entry.time)
        {
            cx.set_timer(Some(at));
            return Err(Stop::Idle);
        }
        let is_sparse = next.is_redelivery() || self.cursor.as_ref().is_some_and(Cursor::is_listed);
        let Some(stored) = store.read(found, if is_sparse { Access::Single } else { Access::InOrder })? else {
            return Ok(Some(Removal::Damaged(*found)));
        };
        let about = AckSubject {
            deliveries: next.deliveries().into(),
            stream_seq: stored.seq.0,
            consumer_seq: self.progress.delivered.consumer_seq.0 + 1,
            time: stored.time,
            pending,
        };
        let now = cx.now();
        let (mut parts, size) = self.compose(&mut cx.shard.scratch, &about, &stored.content);
        parts.destination = match self.pulls.first() {
            Some(pull) if pull.has_room_for(size) => pull.inbox(),
            Some(_) => {
                self.pulls.end_first(cx, PullEnd::ExceedsMaxBytes);
                return Ok(None);
            }
            None => self.config.deliver_subject.as_bytes(),
        };
        if self.config.priority_policy == PriorityPolicy::PinnedClient && self.pulls.first_needs_pin() {
            // The next call delivers the message, with the pin.
            self.pulls.pin_first(cx, &self.config);
            return Ok(None);
        }
        if self.config.rate_limit_bps > 0 {
            let size_max = u64::try_from(cx.stream.config.max_msg_size);
            let burst_bytes = size_max.unwrap_or_else(|_| cx.shard.host.max_payload() as u64);
            if let Err(at) = self.push.admit_at_rate(now, size, self.config.rate_limit_bps, burst_bytes) {
                cx.set_timer(Some(at));
                return Err(Stop::Idle);
            }
        }
        cx.outbox.push(&mut cx.shard.outputs, store.required(), OutputKind::Publish, parts);
        cx.outbox.note_delivery(now, found.entry.seq);
        store.charge(DELIVERY_COST + (size / 2) as u32);
        self.record_delivery(cx, next, size);
        Ok((!self.needs_acks() && cx.stream.keeps_for_consumers()).then_some(Removal::Release(*found)))
    }

    /// Call after a run of deliveries, with the reason why it ended. `has_advanced` says whether any call returned `Ok`.
    #[inline]
    pub fn handle_stop(&mut self, cx: &mut ConsumerContext<'_>, stop: Stop, has_advanced: bool) {
        if matches!(stop, Stop::Drained | Stop::Declined) {
            self.pulls.end_no_wait(cx);
        }
        if has_advanced {
            cx.mark_dirty();
            cx.set_timer(self.redeliver_at);
        }
    }

    /// Makes sure that the first pull, or the push subscriber, can take a message. `pending` counts that message too.
    #[inline]
    fn choose_reader(
        &mut self,
        cx: &mut ConsumerContext<'_>,
        subscribers: &mut impl Subscribers,
        pending: u64,
    ) -> Result<(), Stop> {
        match (self.config.priority_policy, self.push.subscriber()) {
            (PriorityPolicy::None, Some(subscriber)) => self.check_subscriber(cx, subscribers, subscriber),
            (PriorityPolicy::None, None) => self.pulls.choose_in_turn(cx, subscribers),
            (policy, _) => {
                let ack_pending = self.progress.pending().len() as u64;
                self.pulls.choose_by_priority(cx, subscribers, policy, pending, ack_pending)
            }
        }
    }

    /// Puts a delivery together, all but its destination. Also returns the size that it counts for in limits.
    #[inline]
    fn compose<'a>(
        &self,
        [reply, own_headers]: &'a mut [Vec<u8>; 2],
        about: &AckSubject,
        &Content { subject, headers, payload, .. }: &Content<'a>,
    ) -> (Parts<'a>, u64) {
        reply.clear();
        reply.extend_from_slice(self.ack_prefix.as_bytes());
        about.write(reply);
        let mut parts = Parts { destination: b"", subject, reply, headers, payload };
        let mut headers_len = headers.len();
        let is_pinning = self.config.priority_policy == PriorityPolicy::PinnedClient;
        if self.config.headers_only || is_pinning {
            own_headers.clear();
            if self.config.headers_only {
                headers::write_headers_only(own_headers, headers, payload.len());
                parts.payload = b"";
            } else {
                own_headers.extend_from_slice(headers);
            }
            // As in nats-server, the pin does not count against `max_bytes`.
            headers_len = own_headers.len();
            if is_pinning {
                add_pin(own_headers, self.pulls.pin().map(|pin| pin.id));
            }
            parts.headers = own_headers;
        }
        (parts, (subject.len() + parts.reply.len() + headers_len + parts.payload.len()) as u64)
    }

    #[inline]
    fn record_delivery(&mut self, cx: &mut ConsumerContext<'_>, next: &NextMessage, size: u64) {
        let (now, needs_ack) = (cx.now(), self.needs_acks());
        self.progress.deliver(cx.time_of_day(), next.found.entry.seq, next.earlier, needs_ack);
        if !next.is_redelivery() {
            self.pass(cx.store(), &next.found);
        }
        self.active_at = now;
        self.push.handle_sent(now);
        if needs_ack {
            self.redeliver_by(now.saturating_add(self.ack_wait(next.deliveries())));
        }
        if !self.pulls.is_empty() {
            self.pulls.count_delivery(cx, self.config.priority_policy, size);
        } else if self.config.flow_control {
            self.count_for_flow_control(cx, size);
        }
        // A replay has caught up once the consumer has to wait, with all delivered that was there at the start.
        if let Some(replay) = &self.replay
            && (self.undelivered_count() == 0 || self.progress.delivered.seq >= replay.until() && !self.has_reader())
        {
            self.replay = None;
        }
    }

    /// Whether the consumer may deliver nothing new, because too much of what it has delivered is not settled.
    #[inline]
    pub(super) fn is_at_pending_limit(&self) -> bool {
        let limit = usize::try_from(self.config.max_ack_pending).ok().filter(|&limit| limit > 0);
        self.progress.pending().len() >= limit.unwrap_or(PENDING_MAX).min(PENDING_MAX)
            || self.progress.has_given_up_too_many()
    }
}
