//! The stream's side of its consumers. What a consumer does is in [`crate::jetstream::consumer`].
//!
//! The stream routes each pull, ack, answer to flow control and receipt of a dead letter to its consumer, shares its
//! slice of the turn between consumers, and carries out the removals that they return. A [`ConsumerManager`] creates,
//! changes and deletes them.

mod feeding;
mod manager;
mod serve;

pub use self::manager::ConsumerManager;
use super::Stream;
use super::access::StreamAccess;
use crate::base::ids::{ClientId, StreamSeq};
use crate::jetstream::api::consumer::dead_letter::is_letter;
use crate::jetstream::api::message::status;
use crate::jetstream::api::response::ConsumerInfo;
use crate::jetstream::api::{Ack, AckSubject, ApiError};
use crate::jetstream::consumer::{Consumer, ConsumerContext, ConsumerId, Removal, Step};
use crate::jetstream::context::{Command, Context};
use crate::jetstream::output::{OutputKind, Parts};
use crate::protocol::Message;
use crate::store::{Condition, Content, Wait};
use crate::subject;

const DESCRIPTIONS_PER_STEP_MAX: usize = 32;

impl Stream {
    pub(super) fn consumer_manager(&mut self) -> ConsumerManager<'_> {
        let Self { address, js_account, state, outbox, subscriptions, stage, cleanup, summaries, .. } = self;
        let stream = StreamAccess { address: *address, account: js_account, state, outbox, subscriptions };
        ConsumerManager { stream, stage, cleanup, listing: summaries.listing() }
    }

    #[inline]
    fn with_consumer<T>(
        &mut self,
        cx: &mut Context,
        id: ConsumerId,
        handle: impl FnOnce(&mut Consumer, &mut ConsumerContext<'_>) -> T,
    ) -> T {
        self.access().with_consumer(cx, id, handle)
    }

    #[inline]
    fn remove_for_consumer(&mut self, cx: &mut Context, removal: Option<Removal>) {
        match removal {
            None => {}
            Some(Removal::Release(found)) => self.release_message(cx, &found),
            Some(Removal::Damaged(found)) => self.remove_damaged(cx, &found),
        }
    }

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

    pub(super) fn receive_pull(&mut self, cx: &mut Context, command: &Command<'_>) -> Result<(), Wait> {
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
    pub(super) fn receive_ack(&mut self, cx: &mut Context, command: &Command<'_>) -> Result<(), Wait> {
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

    pub(super) fn receive_flow_answer(&mut self, cx: &mut Context, message: &Message<'_>) -> Result<(), Wait> {
        let Some((id, _)) = self.consumer_in(message.subject, "$JS.FC.") else { return Ok(()) };
        let answer = self.state.consumers()[id].read_flow_answer(message);
        self.settle_with(cx, id, |consumer, cx| consumer.handle_flow_answer(cx, &answer))
    }

    /// A subscription to this subject has come or gone, in the stream's account or in an importing one.
    pub(super) fn receive_interest(&mut self, cx: &mut Context, subject: &[u8]) {
        let deliver_subjects = self.subscriptions.deliver_subjects().affected_by(subject);
        for id in deliver_subjects.flat_map(|it| self.state.consumers().pushing_to(it)).collect::<Vec<_>>() {
            self.with_consumer(cx, id, Consumer::refresh_subscriber);
        }
    }

    /// The subject of a receipt ends in the consumer's name and the sequence of the message.
    pub(super) fn receive_dead_letter_receipt(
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
    pub(super) fn refuse_unwanted_letter(&mut self, content: &Content<'_>) -> Result<(), ApiError> {
        if !is_letter(content.headers) {
            return Ok(());
        }
        self.state.consumers_mut().matching(&self.ingest.rename(content.subject), &mut self.matched);
        if self.is_unwanted() { Err(ApiError::store_failed("no consumer wants this dead letter")) } else { Ok(()) }
    }

    /// Adds a few consumers to those `found`, in the order of their names. Returns whether there are no more.
    pub fn describe_more_consumers(&mut self, cx: &mut Context, found: &mut Vec<ConsumerInfo>, may_wait: bool) -> bool {
        self.state.store().reset_budget();
        for _ in 0..DESCRIPTIONS_PER_STEP_MAX {
            let last = found.last().map_or("", |last| &last.name);
            let Some(id) = self.state.consumers().listed_after(last.as_bytes()).next() else { return true };
            let needs_cursor =
                !self.state.consumers()[id].has_cursor() && *self.state.store().condition() == Condition::Ready;
            if needs_cursor
                && may_wait
                && (self.is_midway() || self.catch_up(cx).and_then(|()| self.state.ensure_cursor(id)).is_err())
            {
                return false;
            }
            found.push(self.state.consumers()[id].info(&self.state.config().name, cx.time_of_day()));
        }
        false
    }
}
