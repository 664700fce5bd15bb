//! Hands messages to consumers' readers: redeliveries first, then new ones in stream order.
//!
//! A message is taken only when a reader has room for it, so a backlog waits in the stream and not in a connection.

use crate::base::time::Nanos;
use crate::jetstream::api::consumer::priority::add_pin;
use crate::jetstream::api::message::headers;
use crate::jetstream::api::message::status::{self, PullEnd};
use crate::jetstream::api::{AckSubject, PriorityPolicy};
use crate::jetstream::consumer::{ConsumerId, Unacked};
use crate::jetstream::context::{Context, Readiness, Subscribers};
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::{PACING_POLL, Stream};
use crate::store::{Access, Cursor, Found, Wait, cost};

/// What a delivery is charged, besides a unit for every two bytes. That includes its send, which falls in the same turn.
pub(super) const DELIVERY_COST: u32 = 200;
/// A consumer makes way for the next after this many.
const DELIVERIES_IN_A_ROW_MAX: usize = 256;
/// Once the disk's margin is spent, a consumer with this many pending messages waits for acks.
const PENDING_ON_A_FULL_DISK_MAX: usize = 1000;
const FULL_DISK_POLL: Nanos = Nanos::from_millis(100);

/// Why a consumer has stopped delivering.
pub(in crate::jetstream::stream) enum Stop {
    /// It has no reader, or may have no more messages pending.
    Idle,
    /// It has delivered everything.
    Drained,
    /// It is paused, or none of its pulls may have the next message.
    Declined,
    /// It waits for the disk, or its slice is over.
    Wait,
    /// Its readers, or the shard's outputs, must catch up first.
    Paced,
    /// It can go on after the others.
    Yield,
}

impl From<Wait> for Stop {
    fn from(Wait: Wait) -> Self {
        Self::Wait
    }
}

impl Stream {
    pub(in crate::jetstream::stream) fn resume_flow(&mut self, cx: &mut Context, subject: &[u8]) {
        if let Some((id, _)) = self.consumer_in(subject, "$JS.FC.") {
            self.consumers[id].push.handle_answer(subject);
            if self.consumers[id].push.needs_question() {
                self.ask_for_flow(cx, id);
            }
            self.consumers.wake(id);
        }
    }

    pub(in crate::jetstream::stream) fn ask_for_flow(&mut self, cx: &mut Context, id: ConsumerId) {
        let consumer = &mut self.consumers[id];
        let reply = consumer.flow_control_prefix(&self.config.name) + &cx.random_name(4);
        let (destination, reply) = (consumer.config.deliver_subject.as_bytes(), consumer.push.ask(reply).as_bytes());
        let parts = Parts { destination, reply, headers: status::FLOW_CONTROL, ..Parts::default() };
        self.outbox.push(&mut cx.outputs, self.store.required(), OutputKind::Publish, parts);
    }

    pub(in crate::jetstream::stream) fn serve_consumers(
        &mut self,
        cx: &mut Context,
        subscribers: &mut impl Subscribers,
    ) {
        // Outputs reach connections only after this slice, so until then it cannot see them fill.
        let bytes_max = self.outbox.bytes() + cx.limits.delivery_window_bytes / 4;
        while self.resuming.is_none()
            && self.outbox.bytes() <= bytes_max
            && self.store.spend(DELIVERY_COST).is_ok()
            && let Some(id) = self.consumers.poll_awake()
        {
            let mut deliveries = 0..DELIVERIES_IN_A_ROW_MAX;
            let letters =
                if self.consumers[id].has_letters_to_send() { self.send_letters(cx, id, bytes_max) } else { Ok(()) };
            let stop =
                letters.and_then(|()| deliveries.try_for_each(|_| self.deliver_one(cx, subscribers, id, bytes_max)));
            match stop.err().unwrap_or(Stop::Yield) {
                Stop::Idle => {}
                Stop::Drained | Stop::Declined => self.end_impatient_pulls(cx, id),
                Stop::Wait if !self.store.is_spent() => self.consumers.stall(id),
                Stop::Wait | Stop::Yield => self.consumers.wake(id),
                Stop::Paced => {
                    self.consumers.stall(id);
                    self.retry_at.get_or_insert(cx.now + PACING_POLL);
                }
            }
            if deliveries.start > 1 {
                self.consumers.mark_dirty(id);
                self.consumers[id].redeliver_at.inspect(|&at| self.consumers.wake_by(id, at));
            }
        }
    }

    /// The message to deliver next, with its entry if it has been delivered before.
    #[inline]
    fn next_message(&mut self, id: ConsumerId) -> Result<(Found, Option<Unacked>), Stop> {
        while let Some(due) = self.consumers[id].progress.next_due() {
            if let Some(found) = self.store.find(due.seq)? {
                return Ok((found, Some(due)));
            }
            self.consumers[id].progress.settle(due.seq);
            self.consumers.mark_dirty(id);
        }
        let consumer = &mut self.consumers[id];
        if consumer.is_at_pending_limit() {
            return Err(Stop::Idle);
        }
        let cursor = consumer.cursor.as_mut().expect("it was prepared");
        let Some(lanes) = &mut consumer.progress.lanes else {
            return Ok((self.store.peek(cursor, &consumer.filter)?.ok_or(Stop::Drained)?, None));
        };
        if let Some(held) = lanes.next_ready(&self.store)? {
            return Ok((held, None));
        }
        loop {
            let found = self.store.peek(cursor, &consumer.filter)?.ok_or(Stop::Drained)?;
            if !lanes.hold_back(self.store.subject(found.entry.subject), found.entry.seq) {
                return Ok((found, None));
            }
            cursor.pass(found.entry.seq);
            self.store.spend(2 * cost::MATCH)?;
        }
    }

    /// Whether the stream may add to its outputs in this slice.
    #[inline]
    pub(super) fn check_room_for_output(&self, cx: &Context, bytes_max: usize) -> Result<(), Stop> {
        if self.store.is_spent() || self.outbox.bytes() > bytes_max {
            return Err(Stop::Yield);
        }
        let window_bytes = cx.limits.delivery_window_bytes;
        let must_hold = self.store.required() > self.store.durable();
        if self.hold(cx).is_some()
            || cx.outputs.ready_bytes() > window_bytes
            || must_hold && cx.outputs.held_delivery_bytes() > window_bytes
        {
            return Err(Stop::Paced);
        }
        Ok(())
    }

    /// Whether the disk has room to record one more pending message of this consumer.
    #[inline]
    fn check_room_for_progress(&mut self, cx: &Context, id: ConsumerId) -> Result<(), Stop> {
        if self.consumers[id].progress.pending().len() < PENDING_ON_A_FULL_DISK_MAX || self.store.admit_progress(cx.now)
        {
            return Ok(());
        }
        self.retry_at.get_or_insert(cx.now + FULL_DISK_POLL);
        Err(Stop::Wait)
    }

    /// Makes sure that the first pull, or the push subject, can take a message.
    #[inline]
    fn find_reader(
        &mut self,
        cx: &mut Context,
        subscribers: &mut impl Subscribers,
        id: ConsumerId,
    ) -> Result<(), Stop> {
        let consumer = &self.consumers[id];
        if let Some(reader) = consumer.push.reader {
            return match subscribers.readiness(self.address.account, consumer.config.deliver_subject.as_bytes(), reader)
            {
                Readiness::Ready => Ok(()),
                Readiness::Busy => Err(Stop::Paced),
                Readiness::NoInterest => {
                    self.update_binding(cx, id);
                    Err(Stop::Paced)
                }
            };
        }
        for _ in 0..consumer.pulls.len() {
            let pulls = &mut self.consumers[id].pulls;
            let (account, inbox) = pulls[0].interest(self.address.account);
            match subscribers.readiness(account, inbox, pulls[0].reader) {
                Readiness::NoInterest => _ = pulls.pop_front(),
                _ if pulls[0].has_expired(cx.now) => {
                    pulls.pop_front().inspect(|expired| self.end_pull(cx, expired, PullEnd::Timeout));
                }
                Readiness::Ready => return Ok(()),
                Readiness::Busy => pulls.rotate_left(1),
            }
        }
        Err(if self.consumers[id].pulls.is_empty() { Stop::Idle } else { Stop::Paced })
    }

    #[inline]
    fn deliver_one(
        &mut self,
        cx: &mut Context,
        subscribers: &mut impl Subscribers,
        id: ConsumerId,
        bytes_max: usize,
    ) -> Result<(), Stop> {
        if !self.consumers[id].has_reader() {
            return Err(Stop::Idle);
        }
        if self.consumers[id].resumes_at.is_some_and(|at| at > cx.now) {
            return Err(Stop::Declined);
        }
        self.ensure_quick_cursor(id)?;
        let (found, earlier) = self.next_message(id)?;
        self.check_room_for_output(cx, bytes_max)?;
        if earlier.is_none() {
            self.check_room_for_progress(cx, id)?;
        }
        let pending = self.consumers[id].undelivered_count() - u64::from(earlier.is_none());
        let policy = self.consumers[id].config.priority_policy;
        match policy {
            PriorityPolicy::None => self.find_reader(cx, subscribers, id)?,
            _ => self.choose_pull(cx, subscribers, id, pending + 1)?,
        }
        let consumer = &mut self.consumers[id];
        if let Some(replay) = consumer.replay.as_mut().filter(|_| earlier.is_none())
            && let Err(at) = replay.admit(cx.now, found.entry.time)
        {
            self.consumers.wake_by(id, at);
            return Err(Stop::Idle);
        }
        let is_sparse = earlier.is_some() || consumer.cursor.as_ref().is_some_and(Cursor::is_listed);
        let Some(stored) = self.store.read(&found, if is_sparse { Access::Single } else { Access::InOrder })? else {
            self.lose(cx, &found);
            return Ok(());
        };

        let [reply, own_headers] = &mut cx.scratch;
        let deliveries = earlier.map_or(1, |earlier| earlier.deliveries.saturating_add(1));
        let (consumer_seq, time) = (consumer.progress.delivered.consumer_seq.0 + 1, stored.time);
        reply.clear();
        reply.extend_from_slice(consumer.ack_prefix.as_bytes());
        AckSubject { deliveries: deliveries.into(), stream_seq: stored.seq.0, consumer_seq, time, pending }
            .write(reply);
        let content = &stored.content;
        let mut parts = Parts {
            destination: b"",
            subject: content.subject,
            reply,
            headers: content.headers,
            payload: content.payload,
        };
        let (is_pinning, mut headers_len) = (policy == PriorityPolicy::PinnedClient, content.headers.len());
        if consumer.config.headers_only || is_pinning {
            own_headers.clear();
            if consumer.config.headers_only {
                headers::write_headers_only(own_headers, content.headers, content.payload.len());
                parts.payload = b"";
            } else {
                own_headers.extend_from_slice(content.headers);
            }
            // As in nats-server, the pin does not count against `max_bytes`.
            headers_len = own_headers.len();
            if is_pinning {
                add_pin(own_headers, consumer.pin.as_ref().map(|pin| pin.id));
            }
            parts.headers = own_headers;
        }
        let size = (parts.subject.len() + parts.reply.len() + headers_len + parts.payload.len()) as u64;

        parts.destination = match consumer.pulls.front() {
            Some(pull) if pull.has_room_for(size) => &pull.inbox,
            Some(_) => {
                consumer.pulls.pop_front().inspect(|pull| self.end_pull(cx, pull, PullEnd::ExceedsMaxBytes));
                return Ok(());
            }
            None => consumer.config.deliver_subject.as_bytes(),
        };
        if is_pinning && consumer.pin.is_none() && consumer.pulls[0].claim.group.is_some() {
            // The next call delivers the message, with the pin.
            self.pin_first(cx, id);
            return Ok(());
        }
        if consumer.config.rate_limit_bps > 0 {
            let burst_bytes = u64::try_from(self.config.max_msg_size).unwrap_or(cx.host.max_payload() as u64);
            if let Err(at) = consumer.push.pay(cx.now, size, consumer.config.rate_limit_bps, burst_bytes) {
                self.consumers.wake_by(id, at);
                return Err(Stop::Idle);
            }
        }
        self.outbox.push(&mut cx.outputs, self.store.required(), OutputKind::Publish, parts);
        self.store.charge(DELIVERY_COST + (size / 2) as u32);
        self.account_for_delivery(cx, id, &found, earlier, size);
        Ok(())
    }

    #[inline]
    fn account_for_delivery(
        &mut self,
        cx: &mut Context,
        id: ConsumerId,
        found: &Found,
        earlier: Option<Unacked>,
        size: u64,
    ) {
        let consumer = &mut self.consumers[id];
        let (seq, needs_ack) = (found.entry.seq, consumer.needs_acks());
        consumer.progress.deliver(cx.time_of_day(), seq, earlier, needs_ack);
        if earlier.is_none() {
            consumer.pass(&self.store, found);
        }
        (consumer.active_at, consumer.push.last_sent_at) = (cx.now, cx.now);
        if needs_ack {
            let deliveries = earlier.map_or(1, |earlier| earlier.deliveries.saturating_add(1));
            consumer.redeliver_by(cx.now.saturating_add(consumer.ack_wait(deliveries)));
        }
        match consumer.pulls.front_mut().map(|pull| pull.take(cx.now, size)) {
            Some(true) => {
                let done = consumer.pulls.pop_front().filter(|pull| pull.bytes_left > 0);
                done.inspect(|pull| self.end_pull(cx, pull, PullEnd::BatchCompleted));
            }
            Some(false) if consumer.pulls.len() > 1 => consumer.rotate_pulls(),
            None if consumer.config.flow_control && (consumer.push.count(size) || consumer.wants_acks()) => {
                self.ask_for_flow(cx, id)
            }
            _ => {}
        }
        self.consumers[id].end_replay_if_caught_up();
        if !needs_ack {
            self.release_message(cx, found);
        }
    }
}
