//! Routes what readers send to the consumer that it is for: pulls, acks, answers to flow control, and receipts for dead
//! letters.

use crate::base::ids::{ClientId, StreamSeq};
use crate::jetstream::api::consumer::dead_letter::is_letter;
use crate::jetstream::api::message::status;
use crate::jetstream::api::{Ack, AckSubject, ApiError};
use crate::jetstream::consumer::{Consumer, ConsumerContext, ConsumerId, Step};
use crate::jetstream::context::{Command, Context};
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::Stream;
use crate::protocol::Message;
use crate::store::{Content, Wait};
use crate::subject;

impl Stream {
    /// The consumer that a subject names after `prefix` and the stream, and what follows the consumer's name.
    #[inline]
    fn consumer_in<'a>(&self, subject: &'a [u8], prefix: &str) -> Option<(ConsumerId, &'a [u8])> {
        let rest = subject.get(prefix.len() + self.state.config().name.len() + 1..)?;
        let name = subject::first_token(rest);
        Some((self.state.consumers().find(name)?, rest.get(name.len() + 1..).unwrap_or_default()))
    }

    /// Calls `handle` until the consumer has settled all that an ack covers. After a wait, it goes on from where it was.
    #[inline]
    fn settle_with(
        &mut self,
        cx: &mut Context,
        id: ConsumerId,
        mut handle: impl FnMut(&mut Consumer, &mut ConsumerContext<'_>) -> Result<Step, Wait>,
    ) -> Result<(), Wait> {
        loop {
            let Step { removal, is_done } = self.with_consumer(cx, id, &mut handle)?;
            self.remove_for_consumer(cx, removal);
            if is_done {
                return Ok(());
            }
        }
    }

    pub(in crate::jetstream::stream) fn receive_pull(
        &mut self,
        cx: &mut Context,
        command: &Command<'_>,
    ) -> Result<(), Wait> {
        let message = &command.message;
        let Some((id, _)) = self.consumer_in(message.subject, "$JS.API.CONSUMER.MSG.NEXT.") else {
            self.send_status(cx, message.reply(), status::CONSUMER_DELETED);
            return Ok(());
        };
        self.state.ensure_cursor(id)?;
        self.with_consumer(cx, id, |consumer, cx| consumer.handle_pull(cx, command, message.payload()));
        Ok(())
    }

    /// An ack that asks for a reply gets it once its effect is durable.
    #[inline]
    pub(in crate::jetstream::stream) fn receive_ack(
        &mut self,
        cx: &mut Context,
        command: &Command<'_>,
    ) -> Result<(), Wait> {
        let message = &command.message;
        let Some((id, numbers)) = self.consumer_in(message.subject, "$JS.ACK.") else {
            self.send_status(cx, message.reply(), status::UNAVAILABLE);
            return Ok(());
        };
        let Some(about) = AckSubject::parse(numbers) else { return Ok(()) };
        if !self.state.consumers()[id].has_delivered(self.state.store(), StreamSeq(about.stream_seq))? {
            return Ok(());
        }
        let ack = Ack::parse(message.payload());
        if matches!(ack, Some(Ack::Next { .. })) {
            self.state.ensure_cursor(id)?;
        }
        self.settle_with(cx, id, |consumer, cx| consumer.handle_ack(cx, &about, ack))?;
        if let Some(Ack::Next { pull }) = ack {
            self.with_consumer(cx, id, |consumer, cx| consumer.handle_pull(cx, command, pull));
        } else if !message.reply().is_empty() {
            self.state.log_progress_of(id);
            self.state.store_mut().require();
            self.send(cx, OutputKind::Publish, Parts { destination: message.reply(), ..Parts::default() });
        }
        Ok(())
    }

    pub(in crate::jetstream::stream) fn receive_flow_answer(
        &mut self,
        cx: &mut Context,
        message: &Message<'_>,
    ) -> Result<(), Wait> {
        let Some((id, _)) = self.consumer_in(message.subject, "$JS.FC.") else { return Ok(()) };
        let answer = self.state.consumers()[id].read_flow_answer(message);
        self.settle_with(cx, id, |consumer, cx| consumer.handle_flow_answer(cx, &answer))
    }

    /// A subscription to this subject has come or gone, in the stream's account or in an importing one.
    pub(in crate::jetstream::stream) fn receive_interest(&mut self, cx: &mut Context, subject: &[u8]) {
        let deliver_subjects = self.subscriptions.deliver_subjects().affected_by(subject);
        for id in deliver_subjects.flat_map(|it| self.state.consumers().pushing_to(it)).collect::<Vec<_>>() {
            self.with_consumer(cx, id, Consumer::refresh_subscriber);
        }
    }

    /// The subject of a receipt ends in the consumer's name and the sequence of the message.
    pub(in crate::jetstream::stream) fn receive_dead_letter_receipt(
        &mut self,
        cx: &mut Context,
        Command { message, client, .. }: &Command<'_>,
    ) -> Result<(), Wait> {
        let mut tokens = message.subject.rsplit(|&byte| byte == b'.');
        let seq = tokens.next().and_then(|seq| str::from_utf8(seq).ok()?.parse().ok()).map(StreamSeq);
        let id = tokens.next().and_then(|name| self.state.consumers().find(name));
        // A client that subscribes to the letters may answer too, and has stored nothing.
        let Some((id, seq)) = id.zip(seq).filter(|_| *client == ClientId::BROKER) else { return Ok(()) };
        let removal =
            self.with_consumer(cx, id, |consumer, cx| consumer.handle_dead_letter_receipt(cx, seq, message.payload()))?;
        self.remove_for_consumer(cx, removal);
        Ok(())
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
        self.state.consumers_mut().matching(&self.ingest.rename(content.subject), &mut self.matched);
        if self.is_unwanted() { Err(ApiError::store_failed("no consumer wants this dead letter")) } else { Ok(()) }
    }
}
