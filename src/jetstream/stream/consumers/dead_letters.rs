//! Publishes the messages that a consumer has given up, and lets go of each only once a stream has confirmed it.
//!
//! Until then the letter is part of the consumer's progress. A crash before that is logged leaves the message pending,
//! so it is delivered again; a crash after it repeats the letter, under the same id.

use super::delivery::{DELIVERY_COST, Stop};
use crate::base::ids::{ClientId, StreamSeq};
use crate::jetstream::address::CommandKind;
use crate::jetstream::api::ApiError;
use crate::jetstream::api::consumer::dead_letter::{DeadLetterOrigin, is_letter, read_receipt};
use crate::jetstream::consumer::{ConsumerId, Letter};
use crate::jetstream::context::{Command, Context};
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::Stream;
use crate::store::{Access, Content, Wait};

/// Whether a stream takes this subject, or an import that may lead to one.
fn is_captured(cx: &Context, subject: &str) -> bool {
    cx.host.is_captured(cx.shard(), cx.outputs.account, subject.as_bytes())
}

impl Stream {
    /// For a message that is not pending any more. Does nothing unless the consumer has dead letters.
    pub(super) fn owe_letter(&mut self, cx: &Context, id: ConsumerId, seq: StreamSeq, letter: Letter) {
        let consumer = &mut self.consumers[id];
        if let Some(dead_letter_sender) = consumer.dead_letter_sender.as_mut().filter(|_| !consumer.progress.owes(seq))
        {
            consumer.progress.owe(seq, letter);
            dead_letter_sender.handle_owed(cx.now, seq);
            dead_letter_sender.deadline().inspect(|&at| self.consumers.wake_by(id, at));
        }
    }

    pub(super) fn review_letters(&mut self, cx: &Context, id: ConsumerId) {
        let consumer = &mut self.consumers[id];
        if let Some(dead_letter_sender) = &mut consumer.dead_letter_sender {
            dead_letter_sender.handle_timeout(cx.now, consumer.progress.letters(), |subject| is_captured(cx, subject));
        }
    }

    /// Sends the letters that are due, until the stream's outputs have reached `bytes_max`.
    #[cold]
    pub(super) fn send_letters(&mut self, cx: &mut Context, id: ConsumerId, bytes_max: usize) -> Result<(), Stop> {
        let Some(subject) = self.consumers[id].dead_letter_sender.as_ref().map(|it| it.subject.clone()) else {
            return Ok(());
        };
        let (is_captured, is_heard) =
            (is_captured(cx, &subject), cx.has_interest(self.address.account, subject.as_bytes()));
        while let Some(seq) = self.consumers[id].next_letter() {
            self.store.spend(DELIVERY_COST)?;
            self.check_room_for_output(cx, bytes_max)?;
            let bytes = if is_heard { self.send_letter(cx, id, seq, &subject, is_captured)? } else { 0 };
            let consumer = &mut self.consumers[id];
            if let Some(dead_letter_sender) =
                consumer.dead_letter_sender.as_mut().filter(|_| consumer.progress.owes(seq))
            {
                dead_letter_sender.handle_sent(cx.now, seq, is_captured.then_some(bytes));
                dead_letter_sender.deadline().inspect(|&at| self.consumers.wake_by(id, at));
            } else {
                self.consumers.mark_dirty(id);
            }
        }
        Ok(())
    }

    /// Returns its size. A letter that can never be sent is not owed afterwards.
    fn send_letter(
        &mut self,
        cx: &mut Context,
        id: ConsumerId,
        seq: StreamSeq,
        subject: &str,
        wants_answer: bool,
    ) -> Result<usize, Wait> {
        let Some(found) = self.store.find(seq)? else {
            self.consumers[id].progress.forget(seq);
            return Ok(0);
        };
        let Some(stored) = self.store.read(&found, Access::Single)? else {
            self.consumers[id].progress.cancel_letter(seq);
            self.lose(cx, &found);
            return Ok(0);
        };
        let (consumer, content) = (&mut self.consumers[id], &stored.content);
        let Letter { deliveries, cause } = consumer.progress.letters().and_then(|it| it.get(seq)).expect("it is owed");
        let origin = DeadLetterOrigin {
            stream: &self.config.name,
            consumer: &consumer.config.name,
            subject: content.subject,
            seq: seq.0,
            time: stored.time,
            deliveries: *deliveries,
            cause,
        };
        let mut headers = Vec::new();
        if content.subject == subject.as_bytes() || !origin.write(&mut headers, content.headers) {
            consumer.progress.give_up_letter(seq);
            return Ok(0);
        }
        let mut reply = String::new();
        if wants_answer {
            let inbox =
                self.letter_inbox.get_or_insert_with(|| self.subscriptions.open_inbox(cx, CommandKind::DeadLetter));
            reply = format!("{inbox}{}.{}", consumer.config.name, seq.0);
        }
        let (destination, payload) = (subject.as_bytes(), content.payload);
        // With a subject of its own, it counts among the deliveries that wait for a commit.
        let parts = Parts { destination, subject: destination, reply: reply.as_bytes(), headers: &headers, payload };
        self.outbox.push(&mut cx.outputs, self.store.required(), OutputKind::Request, parts);
        let bytes = headers.len() + payload.len();
        self.store.charge(10 * DELIVERY_COST + (bytes / 2) as u32);
        Ok(bytes)
    }

    /// An interest stream confirms and drops a message that no consumer wants. For a dead letter that would be a loss.
    #[inline]
    pub(in crate::jetstream::stream) fn refuse_unwanted_letter(
        &mut self,
        content: &Content<'_>,
    ) -> Result<(), ApiError> {
        if !is_letter(content.headers) {
            return Ok(());
        }
        self.consumers.matching(&self.intake.rename(content.subject), &mut self.matched);
        if self.is_unwanted() { Err(ApiError::store_failed("no consumer wants this dead letter")) } else { Ok(()) }
    }

    pub(in crate::jetstream::stream) fn receive_receipt(
        &mut self,
        cx: &mut Context,
        command: &Command<'_>,
    ) -> Result<(), Wait> {
        let mut tokens = command.message.subject.rsplit(|&byte| byte == b'.');
        let seq = tokens.next().and_then(|seq| str::from_utf8(seq).ok()?.parse().ok()).map(StreamSeq);
        let id = tokens.next().and_then(|name| self.consumers.find(name));
        // A subscriber that overhears the letter may answer too, and has stored nothing.
        let Some((id, seq)) = id.zip(seq).filter(|_| command.client == ClientId::BROKER) else { return Ok(()) };
        let found = if self.keeps_for_consumers() { self.store.find(seq)? } else { None };
        let consumer = &mut self.consumers[id];
        let Some(dead_letter_sender) = &mut consumer.dead_letter_sender else { return Ok(()) };
        let receipt = read_receipt(command.message.payload());
        dead_letter_sender.handle_answer(seq, receipt.is_ok());
        match receipt {
            Ok(()) if consumer.progress.cancel_letter(seq) => {
                consumer.progress.settle(seq);
                self.consumers.mark_dirty(id);
                found.inspect(|found| self.release_message(cx, found));
            }
            Err(cause) if !std::mem::replace(&mut dead_letter_sender.has_complained, true) => {
                let (stream, name, subject) = (&self.config.name, &consumer.config.name, &dead_letter_sender.subject);
                tracing::warn!("Consumer '{stream} > {name}' keeps a dead letter for {subject:?}: {cause:?}");
            }
            _ => {}
        }
        self.consumers.wake(id);
        Ok(())
    }
}
