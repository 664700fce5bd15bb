//! The batches that are open on a stream. They are limited in number and in bytes, and go when their publishers fall
//! silent. None outlives the process.

use std::collections::BTreeMap;

use super::atomic::Atomic;
use super::fast::Fast;
use super::publish::check_size;
use crate::base::time::{Nanos, SteadyTime};
use crate::jetstream::api::advisory::Advisory;
use crate::jetstream::api::message::batch::{AbandonReason, FastReply, Part};
use crate::jetstream::api::{ApiError, PubAck, StreamConfig};
use crate::jetstream::context::Context;
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::Stream;
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::jetstream::{StreamTrace, TraceLabel};
use crate::protocol::Message;
use crate::store::{Content, Wait};

/// Looking for silent batches takes a pass over all that are open, so passes are this far apart.
const PASS_GAP: Nanos = Nanos::from_millis(10);

#[derive(Default)]
pub struct Batches {
    pub(in crate::jetstream::stream) atomic: BTreeMap<Box<[u8]>, Atomic>,
    pub(super) fast: BTreeMap<Box<[u8]>, Fast>,
    /// No batch expires before this.
    pub expire_at: Option<SteadyTime>,
}

impl Batches {
    pub(super) fn expire_by(&mut self, at: SteadyTime) {
        self.expire_at = Some(self.expire_at.map_or(at, |set| set.min(at)));
    }

    /// Drops those that the stream no longer allows.
    pub fn follow(&mut self, config: &StreamConfig) {
        self.atomic.retain(|_, _| config.allow_atomic);
        self.fast.retain(|_, _| config.allow_batched);
    }
}

impl Stream {
    /// Whether a message belongs to a kind of batch that the stream allows. Any other is an ordinary publish.
    #[inline]
    pub(in crate::jetstream::stream) fn is_batched(&self, message: &Message<'_>) -> bool {
        let StreamConfig { allow_atomic, allow_batched, .. } = **self.state.config();
        (allow_atomic | allow_batched)
            && match FastReply::is_meant_by(message.reply()) {
                true => allow_batched,
                false => allow_atomic && Part::find(message.headers()).is_some(),
            }
    }

    pub(in crate::jetstream::stream) fn publish_batched(
        &mut self,
        cx: &mut Context,
        message: &Message<'_>,
    ) -> Result<(), Wait> {
        self.take_batched(cx, message).map(drop)
    }

    /// A dry run leaves the batch as it is.
    #[cold]
    pub(in crate::jetstream::stream) fn publish_batched_traced(
        &mut self,
        cx: &mut Context,
        labelled: &Message<'_>,
    ) -> Result<(), Wait> {
        let (label, subject) = TraceLabel::split(labelled.subject);
        let refusal = if label.is_dry_run() { None } else { self.take_batched(cx, &Message { subject, ..*labelled })? };
        let (stream, subject) = (self.state.config().name.clone(), Some(String::from_utf8_lossy(subject).into_owned()));
        let trace = match refusal {
            Some(error) => StreamTrace::refused(&stream, &error.description),
            None => StreamTrace { stream, subject, nointerest: false, error: None },
        };
        self.send(
            cx,
            OutputKind::Trace,
            Parts { destination: label.bytes(), payload: &trace.to_json(), ..Parts::default() },
        );
        Ok(())
    }

    /// Returns the refusal that it answered with, if any.
    fn take_batched(&mut self, cx: &mut Context, message: &Message<'_>) -> Result<Option<ApiError>, Wait> {
        match self.try_batched(cx, message) {
            Ok(()) => Ok(None),
            Err(CommandError::Wait) => Err(Wait),
            Err(CommandError::Refused(error)) => {
                self.answer_publisher(cx, message.reply(), |ack, out| ack.write_error(out, &error));
                Ok(Some(error))
            }
        }
    }

    fn try_batched(&mut self, cx: &mut Context, message: &Message<'_>) -> Result<(), CommandError> {
        let (reply, headers) = (message.reply(), message.headers());
        let content = Content { subject: message.subject, headers, payload: message.payload(), id: 0..0 };
        refuse_if(self.state.config().sealed, ApiError::stream_sealed)?;
        check_size(&content, self.state.config().max_msg_size)?;
        if FastReply::is_meant_by(reply) {
            return self.take_fast(cx, reply, content);
        }
        self.take_atomic(cx, reply, &Part::find(headers).expect("it is batched"), content)
    }

    /// Answers a publisher, once all that is stored so far is durable.
    pub(in crate::jetstream::stream) fn answer_publisher(
        &mut self,
        cx: &mut Context,
        reply: &[u8],
        write: impl FnOnce(&PubAck, &mut Vec<u8>),
    ) {
        if !self.state.config().no_ack {
            let payload = &mut cx.scratch[0];
            payload.clear();
            write(&self.pub_ack, payload);
            let parts = Parts { destination: reply, payload, ..Parts::default() };
            self.outbox.push(&mut cx.outputs, self.state.store().required(), OutputKind::Answer, parts);
        }
    }

    pub(super) fn announce_abandonment(&mut self, cx: &mut Context, id: &[u8], reason: AbandonReason) {
        let advisory = Advisory::BatchAbandoned { stream: &self.state.config().name, batch: id, reason };
        cx.advise(&mut self.outbox, self.state.store().required(), &advisory);
    }

    #[inline]
    pub(in crate::jetstream::stream) fn expire_batches(&mut self, cx: &mut Context) {
        if self.batches.expire_at.is_some_and(|at| at <= cx.now) {
            self.drop_silent_batches(cx);
        }
    }

    #[cold]
    fn drop_silent_batches(&mut self, cx: &mut Context) {
        let Batches { atomic, fast, expire_at } = &mut self.batches;
        let silent: Vec<_> =
            atomic.iter().filter(|(_, batch)| batch.expires_at <= cx.now).map(|(id, _)| id.clone()).collect();
        atomic.retain(|_, batch| batch.expires_at > cx.now);
        fast.retain(|_, batch| batch.expires_at > cx.now);
        let times = atomic.values().map(|batch| batch.expires_at).chain(fast.values().map(|batch| batch.expires_at));
        *expire_at = times.min().map(|at| at.max(cx.now + PASS_GAP));
        silent.iter().for_each(|id| self.announce_abandonment(cx, id, AbandonReason::Timeout));
    }
}
