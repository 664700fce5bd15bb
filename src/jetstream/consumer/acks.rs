//! What readers say of their deliveries, and what becomes of a message that is not acknowledged in time.

use super::dead_letters::DeadLetter;
use super::{Consumer, ConsumerContext, Removal, TURN_SLACK, Unacked};
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SteadyTime, Timestamp};
use crate::jetstream::api::advisory::{Advisory, Delivery};
use crate::jetstream::api::consumer::dead_letter::Cause;
use crate::jetstream::api::{Ack, AckPolicy, AckSubject};
use crate::store::{Store, Wait, cost};

/// What flow control acknowledges is never overdue. This is a century, which a time can still be added to.
const FLOW_CONTROL_ACK_WAIT: Nanos = Nanos::from_secs(100 * 365 * 86_400);
/// Looking for overdue messages takes a pass over all that are pending, so passes are this far apart per message.
const PASS_GAP_PER_PENDING: Nanos = Nanos(200);

/// How far an ack has come. An ack that covers several messages settles one in each call, because a [`Removal`] holds
/// only until the store changes.
#[must_use]
pub struct Step {
    pub removal: Option<Removal>,
    /// If false, the caller carries out the removal and calls again with the same ack.
    pub is_done: bool,
}

impl Consumer {
    /// Whether an ack can be about this message. A crash may have taken back its delivery, and to confirm that ack would
    /// promise that the message will not come again.
    #[inline]
    pub fn has_delivered(&self, store: &Store, seq: StreamSeq) -> Result<bool, Wait> {
        if seq == StreamSeq::NONE || seq > self.progress.delivered.seq {
            return Ok(false);
        }
        Ok(!(self.progress.limits_subjects() && store.find(seq)?.is_some_and(|found| self.holds_back(store, &found))))
    }

    /// Takes an ack of a message that the consumer [has delivered](Self::has_delivered). `ack` is `None` if the payload
    /// means nothing. The pull that comes with [`Ack::Next`] is for [`Consumer::handle_pull`].
    #[inline]
    pub fn handle_ack(
        &mut self,
        cx: &mut ConsumerContext<'_>,
        about: &AckSubject,
        ack: Option<Ack<'_>>,
    ) -> Result<Step, Wait> {
        let seq = StreamSeq(about.stream_seq);
        self.active_at = cx.now();
        if self.config.ack_policy == AckPolicy::All
            && matches!(ack, Some(Ack::Done | Ack::Next { .. } | Ack::Term { .. }))
            && let Some(step) = self.settle_oldest(cx, seq.previous())?
        {
            return Ok(step);
        }
        let mut removal = None;
        match ack {
            Some(Ack::Done | Ack::Next { .. }) => removal = self.acknowledge(cx, about)?,
            Some(Ack::Term { reason }) => removal = self.terminate(cx, about, reason)?,
            Some(Ack::Nak { delay }) if self.progress.pending().get(seq).is_some() => {
                cx.advise(&Advisory::Nak(self.describe_delivery(cx.stream_name(), about)));
                match delay {
                    Some(delay) => self.postpone(cx, seq, Some(delay.into())),
                    None => self.make_due(cx, seq),
                }
            }
            Some(Ack::InProgress) => self.postpone(cx, seq, None),
            Some(Ack::Nak { .. }) | None => {}
        }
        Ok(Step { removal, is_done: true })
    }

    fn describe_delivery<'a>(&'a self, stream: &'a str, about: &AckSubject) -> Delivery<'a> {
        let AckSubject { consumer_seq, stream_seq, deliveries, .. } = *about;
        Delivery { stream, consumer: self.name(), consumer_seq, stream_seq, deliveries }
    }

    #[inline]
    fn acknowledge(&mut self, cx: &mut ConsumerContext<'_>, about: &AckSubject) -> Result<Option<Removal>, Wait> {
        let (removal, unacked) = self.settle_if_unsettled(cx, StreamSeq(about.stream_seq))?;
        if !self.config.sample_freq.is_empty()
            && let Some(unacked) = unacked
            && cx.shard.random() % 100 < self.config.sample_percent().unwrap_or(0).into()
        {
            let ack_time = (cx.time_of_day() - unacked.since).max(Nanos::ZERO);
            cx.advise(&Advisory::AckSample { delivery: self.describe_delivery(cx.stream_name(), about), ack_time });
        }
        Ok(removal)
    }

    /// A consumer with dead letters releases a terminated message only once its letter is stored.
    fn terminate(
        &mut self,
        cx: &mut ConsumerContext<'_>,
        about: &AckSubject,
        reason: &[u8],
    ) -> Result<Option<Removal>, Wait> {
        let (seq, mut removal) = (StreamSeq(about.stream_seq), None);
        if self.dead_letter_sender.is_none() {
            removal = self.settle_if_unsettled(cx, seq)?.0;
        } else if self.progress.is_unsettled(seq) {
            let claimed = about.deliveries.try_into().unwrap_or(u32::MAX);
            let deliveries = self.progress.settle(seq).map_or(claimed, |unacked| unacked.deliveries);
            self.progress.floor.active_at = cx.time_of_day();
            self.owe_dead_letter(cx, seq, DeadLetter { deliveries, cause: Cause::terminated(reason) });
            cx.mark_dirty();
            cx.wake();
        }
        cx.advise(&Advisory::Terminated { delivery: self.describe_delivery(cx.stream_name(), about), reason });
        Ok(removal)
    }

    /// Settles the oldest unsettled message, unless there is none up to `until`.
    #[inline]
    pub(super) fn settle_oldest(
        &mut self,
        cx: &mut ConsumerContext<'_>,
        until: StreamSeq,
    ) -> Result<Option<Step>, Wait> {
        let Some(oldest) = self.progress.oldest_unsettled().filter(|&oldest| oldest <= until) else { return Ok(None) };
        cx.store().spend(cost::MATCH)?;
        Ok(Some(Step { removal: self.settle(cx, oldest)?.0, is_done: false }))
    }

    #[inline]
    fn settle_if_unsettled(
        &mut self,
        cx: &mut ConsumerContext<'_>,
        seq: StreamSeq,
    ) -> Result<(Option<Removal>, Option<Unacked>), Wait> {
        if !self.progress.is_unsettled(seq) {
            return Ok((None, None));
        }
        // A message that ran out of deliveries has been handled after all.
        self.progress.cancel_dead_letter(seq);
        self.settle(cx, seq)
    }

    /// Also returns the message's entry, if it was pending.
    #[inline]
    fn settle(
        &mut self,
        cx: &mut ConsumerContext<'_>,
        seq: StreamSeq,
    ) -> Result<(Option<Removal>, Option<Unacked>), Wait> {
        let removal = cx.stream.release_of(seq)?;
        if self.is_at_pending_limit() || self.progress.limits_subjects() {
            cx.wake();
        }
        let unacked = self.progress.settle(seq);
        self.progress.floor.active_at = cx.time_of_day();
        cx.update.settled = Some(seq);
        cx.mark_dirty();
        Ok((removal, unacked))
    }

    /// Has a pending message come again after a nak's delay, or else after a whole new wait.
    fn postpone(&mut self, cx: &mut ConsumerContext<'_>, seq: StreamSeq, delay: Option<Nanos>) {
        let Some(unacked) = self.progress.pending().get(seq).copied() else { return };
        let wait = self.ack_wait(unacked.deliveries);
        let since = cx.time_of_day().saturating_add(delay.map_or(Nanos::ZERO, |delay| delay - wait));
        let unacked = unacked.waiting(since, delay.is_some());
        self.progress.replace(unacked);
        let due_at = cx.clock().timer_for(self.due_at(&unacked));
        self.redeliver_by(due_at);
        cx.set_timer(Some(due_at));
        cx.mark_dirty();
    }

    /// Queues a pending message for redelivery, or gives it up if it has had all its deliveries.
    pub(super) fn make_due(&mut self, cx: &mut ConsumerContext<'_>, seq: StreamSeq) {
        let Some(&Unacked { deliveries, .. }) = self.progress.pending().get(seq) else { return };
        if self.config.max_deliver > 0 && i64::from(deliveries) >= self.config.max_deliver {
            self.give_up(cx, seq, deliveries);
        } else {
            self.progress.make_due(seq);
        }
        cx.mark_dirty();
        cx.wake();
    }

    fn give_up(&mut self, cx: &mut ConsumerContext<'_>, seq: StreamSeq, deliveries: u32) {
        let had_room = !self.progress.has_given_up_too_many();
        self.progress.exhaust(seq);
        let (stream, consumer) = (cx.stream_name(), self.name());
        if had_room && self.progress.has_given_up_too_many() {
            tracing::warn!(
                "Consumer '{stream} > {consumer}' has too many messages that are out of deliveries, and delivers nothing \
                 new until some are acknowledged or removed"
            );
        }
        cx.advise(&Advisory::MaxDeliveries { stream, consumer, stream_seq: seq.0, deliveries: deliveries.into() });
        self.owe_dead_letter(cx, seq, DeadLetter { deliveries, cause: Cause::MaxDeliver });
    }

    /// Makes due the messages whose acks are overdue, and notes when to look again.
    pub(super) fn redeliver_overdue(&mut self, cx: &mut ConsumerContext<'_>) {
        let clock = cx.clock();
        if self.redeliver_at.take_if(|at| *at <= clock.now).is_none() {
            return;
        }
        let (mut overdue, mut next) = (Vec::new(), SteadyTime::MAX);
        let pending = self.progress.pending();
        for unacked in pending.iter_from(StreamSeq::NONE).filter(|unacked| !unacked.is_due()) {
            match clock.timer_for(self.due_at(unacked)) {
                at if at <= clock.now => overdue.push(unacked.seq),
                at => next = next.min(at),
            }
        }
        let soonest = clock.now + pending.len() as i64 * PASS_GAP_PER_PENDING;
        cx.store().charge(pending.len() as u32 * 2);
        self.redeliver_at = (next < SteadyTime::MAX).then_some(next.max(soonest));
        self.progress.shrink();
        overdue.into_iter().for_each(|seq| self.make_due(cx, seq));
    }

    /// How long an ack may take after this many deliveries.
    #[inline]
    pub(super) fn ack_wait(&self, deliveries: u32) -> Nanos {
        if self.config.ack_policy == AckPolicy::FlowControl {
            return FLOW_CONTROL_ACK_WAIT;
        }
        let backoff = &self.config.backoff;
        *backoff.get(deliveries as usize - 1).or(backoff.last()).unwrap_or(&self.config.ack_wait)
    }

    #[inline]
    fn due_at(&self, unacked: &Unacked) -> Timestamp {
        unacked.since.saturating_add(self.ack_wait(unacked.deliveries)).saturating_add(TURN_SLACK)
    }

    #[inline]
    pub(super) fn redeliver_by(&mut self, at: SteadyTime) {
        self.redeliver_at = Some(self.redeliver_at.map_or(at, |earlier| earlier.min(at)));
    }
}
