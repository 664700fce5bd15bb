//! What readers say of their deliveries. An ack that asks for a reply gets it once its effect is durable.

use crate::base::ids::StreamSeq;
use crate::base::time::Nanos;
use crate::jetstream::api::advisory::{Advisory, Delivery};
use crate::jetstream::api::consumer::dead_letter::Cause;
use crate::jetstream::api::message::status;
use crate::jetstream::api::{Ack, AckPolicy, AckSubject};
use crate::jetstream::consumer::{ConsumerId, Letter, Unacked};
use crate::jetstream::context::{Command, Context};
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::Stream;
use crate::store::{Wait, cost};
use crate::subject;

impl Stream {
    /// The consumer that a subject names after `prefix` and the stream, and what follows its name.
    #[inline]
    pub(in crate::jetstream::stream) fn consumer_in<'a>(
        &self,
        subject: &'a [u8],
        prefix: &str,
    ) -> Option<(ConsumerId, &'a [u8])> {
        let rest = subject.get(prefix.len() + self.config.name.len() + 1..)?;
        let name = subject::first_token(rest);
        Some((self.consumers.find(name)?, rest.get(name.len() + 1..).unwrap_or_default()))
    }

    #[inline]
    pub(in crate::jetstream::stream) fn acknowledge(
        &mut self,
        cx: &mut Context,
        command: &Command<'_>,
    ) -> Result<(), Wait> {
        let message = &command.message;
        let Some((id, numbers)) = self.consumer_in(message.subject, "$JS.ACK.") else {
            self.send_status(cx, message.reply(), status::UNAVAILABLE);
            return Ok(());
        };
        // A crash may have taken back the delivery. Confirming its ack would promise that it will not come again.
        let was_delivered =
            |about: &AckSubject| (1..=self.consumers[id].progress.delivered.seq.0).contains(&about.stream_seq);
        let Some(about) = AckSubject::parse(numbers).filter(was_delivered) else { return Ok(()) };
        let (seq, ack) = (StreamSeq(about.stream_seq), Ack::parse(message.payload()));
        if self.consumers[id].progress.lanes.is_some()
            && self.store.find(seq)?.is_some_and(|found| self.consumers[id].holds(&self.store, &found))
        {
            return Ok(());
        }
        self.consumers[id].active_at = cx.now;
        match ack {
            Some(Ack::Done) => self.settle_and_sample(cx, id, &about)?,
            Some(Ack::Next { pull }) => {
                self.ensure_cursor(id)?;
                self.settle_and_sample(cx, id, &about)?;
                self.take_pull(cx, id, command, pull);
                return Ok(());
            }
            Some(Ack::Term { reason }) => {
                self.terminate(cx, id, &about, reason)?;
                self.advise_of(cx, id, &about, |delivery| Advisory::Terminated { delivery, reason });
            }
            Some(Ack::Nak { delay }) if self.consumers[id].progress.pending().get(seq).is_some() => {
                self.advise_of(cx, id, &about, Advisory::Nak);
                match delay {
                    Some(delay) => self.postpone(cx, id, seq, Some(Nanos::from(delay))),
                    None => self.make_due(cx, id, seq),
                }
            }
            Some(Ack::InProgress) => self.postpone(cx, id, seq, None),
            Some(Ack::Nak { .. }) | None => {}
        }
        if !message.reply().is_empty() {
            self.log_progress_of(id);
            self.store.require();
            self.send(cx, OutputKind::Publish, Parts { destination: message.reply(), ..Parts::default() });
        }
        Ok(())
    }

    fn advise_of<'a>(
        &'a mut self,
        cx: &mut Context,
        id: ConsumerId,
        about: &AckSubject,
        make: impl FnOnce(Delivery<'a>) -> Advisory<'a>,
    ) {
        let AckSubject { consumer_seq, stream_seq, deliveries, .. } = *about;
        let (stream, consumer) = (&self.config.name, &self.consumers[id].config.name);
        let advisory = make(Delivery { stream, consumer, consumer_seq, stream_seq, deliveries });
        cx.advise(&mut self.outbox, self.store.required(), &advisory);
    }

    #[inline]
    fn settle_and_sample(&mut self, cx: &mut Context, id: ConsumerId, about: &AckSubject) -> Result<(), Wait> {
        let settled = self.settle(cx, id, StreamSeq(about.stream_seq))?;
        let config = &self.consumers[id].config;
        if !config.sample_freq.is_empty()
            && let Some(ack_time) = settled.map(|settled| (cx.time_of_day() - settled.since).max(Nanos::ZERO))
            && cx.random() % 100 < config.sample_percent().unwrap_or(0).into()
        {
            self.advise_of(cx, id, about, |delivery| Advisory::AckSample { delivery, ack_time });
        }
        Ok(())
    }

    /// Returns the message's entry if it was pending. After a wait it goes on from where it stopped.
    #[inline]
    fn settle(&mut self, cx: &mut Context, id: ConsumerId, seq: StreamSeq) -> Result<Option<Unacked>, Wait> {
        self.settle_earlier(cx, id, seq)?;
        let progress = &mut self.consumers[id].progress;
        if !progress.is_unsettled(seq) {
            return Ok(None);
        }
        // One that ran out of deliveries has been handled after all.
        progress.cancel_letter(seq);
        self.settle_one(cx, id, seq)
    }

    #[inline]
    fn settle_earlier(&mut self, cx: &mut Context, id: ConsumerId, seq: StreamSeq) -> Result<(), Wait> {
        if self.consumers[id].config.ack_policy == AckPolicy::All {
            while let Some(earlier) = self.consumers[id].progress.oldest_unsettled().filter(|&oldest| oldest < seq) {
                self.store.spend(cost::MATCH)?;
                self.settle_one(cx, id, earlier)?;
            }
        }
        Ok(())
    }

    fn terminate(&mut self, cx: &mut Context, id: ConsumerId, about: &AckSubject, reason: &[u8]) -> Result<(), Wait> {
        let seq = StreamSeq(about.stream_seq);
        if self.consumers[id].dead_letter_sender.is_none() {
            return self.settle(cx, id, seq).map(drop);
        }
        self.settle_earlier(cx, id, seq)?;
        let progress = &mut self.consumers[id].progress;
        if progress.is_unsettled(seq) {
            let claimed = about.deliveries.try_into().unwrap_or(u32::MAX);
            let deliveries = progress.settle(seq).map_or(claimed, |unacked| unacked.deliveries);
            progress.floor.active_at = cx.time_of_day();
            self.owe_letter(cx, id, seq, Letter { deliveries, cause: Cause::terminated(reason) });
            self.consumers.mark_dirty(id);
            self.consumers.wake(id);
        }
        Ok(())
    }

    #[inline]
    pub(in crate::jetstream::stream) fn settle_one(
        &mut self,
        cx: &mut Context,
        id: ConsumerId,
        seq: StreamSeq,
    ) -> Result<Option<Unacked>, Wait> {
        let found = if self.keeps_for_consumers() { self.store.find(seq)? } else { None };
        let consumer = &mut self.consumers[id];
        let was_at_limit = consumer.is_at_pending_limit() || consumer.progress.lanes.is_some();
        let settled = consumer.progress.settle(seq);
        consumer.progress.floor.active_at = cx.time_of_day();
        self.consumers.forget_stray(id, seq);
        self.consumers.mark_dirty(id);
        if was_at_limit {
            self.consumers.wake(id);
        }
        found.inspect(|found| self.release_message(cx, found));
        Ok(settled)
    }

    /// Has a pending message come again after a nak's delay, or else after a whole new wait.
    fn postpone(&mut self, cx: &Context, id: ConsumerId, seq: StreamSeq, delay: Option<Nanos>) {
        let consumer = &mut self.consumers[id];
        let Some(unacked) = consumer.progress.pending().get(seq).copied() else { return };
        let wait = consumer.ack_wait(unacked.deliveries);
        let since = cx.time_of_day().saturating_add(delay.map_or(Nanos::ZERO, |delay| delay - wait));
        let unacked = unacked.waiting(since, delay.is_some());
        consumer.progress.replace(unacked);
        let due_at = cx.clock().timer_for(consumer.due_at(&unacked));
        consumer.redeliver_by(due_at);
        self.consumers.wake_by(id, due_at);
        self.consumers.mark_dirty(id);
    }

    /// Queues a pending message for redelivery, or gives it up if it has had all its deliveries.
    pub(super) fn make_due(&mut self, cx: &mut Context, id: ConsumerId, seq: StreamSeq) {
        let consumer = &mut self.consumers[id];
        let Some(unacked) = consumer.progress.pending().get(seq).copied() else { return };
        if consumer.is_out_of_deliveries(&unacked) {
            let had_room = !consumer.progress.has_given_up_too_many();
            consumer.progress.exhaust(seq);
            if had_room && consumer.progress.has_given_up_too_many() {
                tracing::warn!(
                    "Consumer '{} > {}' has too many messages that are out of deliveries, and delivers nothing new \
                     until some are acknowledged or removed",
                    self.config.name,
                    consumer.config.name
                );
            }
            let (stream, consumer, deliveries) = (&self.config.name, &consumer.config.name, unacked.deliveries.into());
            let advisory = Advisory::MaxDeliveries { stream, consumer, stream_seq: seq.0, deliveries };
            cx.advise(&mut self.outbox, self.store.required(), &advisory);
            self.owe_letter(cx, id, seq, Letter { deliveries: unacked.deliveries, cause: Cause::MaxDeliver });
        } else {
            consumer.progress.make_due(seq);
        }
        self.consumers.mark_dirty(id);
        self.consumers.wake(id);
    }
}
