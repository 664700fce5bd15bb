//! The batches that are open on a stream. They are limited in number and in bytes, and go when their publishers fall
//! silent. None outlives the process.

mod atomic;
mod fast;
mod share;

pub use self::atomic::BatchCommit;
use self::atomic::{AtomicBatches, Staging};
use self::fast::FastBatches;
use super::publish::{PublishOutcome, check_size};
use super::{Checked, Producer};
use crate::base::time::{Nanos, SteadyTime};
use crate::jetstream::api::advisory::Advisory;
use crate::jetstream::api::message::batch::{self, AbandonReason, FastReply, ID_BYTES_MAX, Part};
use crate::jetstream::api::message::headers;
use crate::jetstream::api::{ApiError, PubAck, PublishHeaders, StreamConfig};
use crate::jetstream::context::Context;
use crate::jetstream::output::{Outbox, OutputKind, Parts};
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::jetstream::stream::{Stage, Stream};
use crate::jetstream::{StreamTrace, TraceLabel};
use crate::protocol::Message;
use crate::store::{CommitId, Content, Wait};

/// Looking for silent batches takes a pass over all that are open, so passes are this far apart.
const PASS_GAP: Nanos = Nanos::from_millis(10);

#[derive(Default)]
pub struct Batches {
    atomic: AtomicBatches,
    fast: FastBatches,
    /// No batch expires before this.
    expire_at: Option<SteadyTime>,
}

impl Batches {
    #[inline]
    pub fn deadline(&self) -> Option<SteadyTime> {
        self.expire_at
    }

    /// Drops the batches that the stream no longer allows.
    pub fn follow(&mut self, config: &StreamConfig) {
        if !config.allow_atomic {
            self.atomic.clear();
        }
        if !config.allow_batched {
            self.fast.clear();
        }
    }

    fn expire_by(&mut self, at: SteadyTime) {
        self.expire_at = Some(self.expire_at.map_or(at, |set| set.min(at)));
    }

    /// Drops the batches whose publishers have fallen silent, and returns the ids of the atomic ones.
    #[cold]
    fn expire(&mut self, now: SteadyTime) -> Vec<Box<[u8]>> {
        let abandoned = self.atomic.expire(now);
        self.fast.expire(now);
        let next = self.atomic.next_expiry().into_iter().chain(self.fast.next_expiry()).min();
        self.expire_at = next.map(|at| at.max(now + PASS_GAP));
        abandoned
    }
}

/// Sends answers to one message of a batch, each once all that is stored so far is durable.
pub struct Answers<'a> {
    cx: &'a mut Context,
    outbox: &'a mut Outbox,
    commit: CommitId,
    pub_ack: &'a PubAck,
    /// `None` if the stream has `no_ack`.
    reply: Option<&'a [u8]>,
}

impl Answers<'_> {
    fn send(&mut self, write: impl FnOnce(&PubAck, &mut Vec<u8>)) {
        let Some(destination) = self.reply else { return };
        let payload = &mut self.cx.scratch[0];
        payload.clear();
        write(self.pub_ack, payload);
        let parts = Parts { destination, payload, ..Parts::default() };
        self.outbox.push(&mut self.cx.outputs, self.commit, OutputKind::Answer, parts);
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
                self.answers(cx, message.reply()).1.send(|ack, out| ack.write_error(out, &error));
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

    /// Splits the stream into its batches and the means to answer a publisher.
    fn answers<'a>(&'a mut self, cx: &'a mut Context, reply: &'a [u8]) -> (&'a mut Batches, Answers<'a>) {
        let (commit, reply) = (self.state.store().required(), (!self.state.config().no_ack).then_some(reply));
        (&mut self.batches, Answers { cx, outbox: &mut self.outbox, commit, pub_ack: &self.pub_ack, reply })
    }

    /// Says nothing to the publisher before its last wait.
    fn take_fast(&mut self, cx: &mut Context, reply: &[u8], content: Content<'_>) -> Result<(), CommandError> {
        let asked = FastReply::parse(reply).ok_or_else(ApiError::fast_pattern_invalid)?;
        refuse_if(asked.id.len() > ID_BYTES_MAX, ApiError::fast_id_invalid)?;
        if !self.batches.fast.renew(asked.id, cx.now) {
            let expires_at = self.batches.fast.open(cx, &self.js_account, &asked)?;
            self.batches.expire_by(expires_at);
        }
        let asks_for_level = match batch::asks_for_level(content.headers) {
            Ok(asks) => asks,
            Err(error) => {
                self.batches.fast.end(asked.id);
                return Err(error.into());
            }
        };
        let outcome = match self.batches.fast.wants(&asked).then(|| self.store_fast(cx, content, asks_for_level)) {
            Some(Err(CommandError::Wait)) => return Err(CommandError::Wait),
            Some(Err(CommandError::Refused(error))) => Some(Err(error)),
            Some(Ok(stored)) => Some(Ok(stored)),
            None => None,
        };
        let (batches, mut answers) = self.answers(cx, reply);
        Ok(batches.fast.handle_outcome(&asked, outcome, &mut answers)?)
    }

    fn store_fast(
        &mut self,
        cx: &mut Context,
        content: Content<'_>,
        asks_for_level: bool,
    ) -> Result<PublishOutcome, CommandError> {
        if !asks_for_level {
            return self.store_message(cx, content, Producer::Publisher);
        }
        let mut block = Vec::new();
        headers::write_without(&mut block, content.headers, |name| name == batch::REQUIRED_LEVEL.as_bytes());
        self.store_message(cx, Content { headers: &block, ..content }, Producer::Publisher)
    }

    fn take_atomic(
        &mut self,
        cx: &mut Context,
        reply: &[u8],
        part: &Part<'_>,
        content: Content<'_>,
    ) -> Result<(), CommandError> {
        let staging = match std::mem::take(&mut self.stage) {
            Stage::Committing(commit) => Ok(Staging::Complete(commit)),
            _ => self.batches.atomic.stage(cx, &self.js_account, part, &content),
        };
        let mut commit = match staging {
            Ok(Staging::Complete(commit)) => commit,
            Ok(Staging::OpenUntil(at)) => {
                self.batches.expire_by(at);
                self.answers(cx, reply).1.send(|_, _| {});
                return Ok(());
            }
            Err((error, reason)) => {
                if let Some(reason) = reason {
                    self.announce_abandonment(cx, part.id, reason);
                }
                return Err(error.into());
            }
        };
        match self.commit_batch(cx, &mut commit) {
            Err(CommandError::Wait) => {
                self.stage = Stage::Committing(commit);
                return Err(CommandError::Wait);
            }
            outcome => outcome?,
        }
        let last = self.state.store().totals().last_seq;
        self.answers(cx, reply).1.send(|ack, out| {
            ack.write_stored(out, last.0);
            PubAck::add_batch(out, part.id, commit.message_count());
        });
        Ok(())
    }

    /// Checks every message of a batch, and then stores them all. After a wait it goes on from where it was.
    fn commit_batch(&mut self, cx: &mut Context, commit: &mut BatchCommit) -> Result<(), CommandError> {
        while let Some((content, ahead)) = commit.next_to_check(self.state.store())? {
            let headers = content.headers;
            let draft = match self.check_message(cx, content, Producer::Publisher, Some(ahead)) {
                Ok(Checked::Draft(draft)) => draft.into_owned(),
                Err(CommandError::Wait) => return Err(CommandError::Wait),
                // A batch that is sent again fails its guards too, and its publisher needs to know that it is stored.
                Err(refusal) if !self.has_seen_id(cx, headers) => return Err(refusal),
                Err(_) | Ok(Checked::Duplicate(_)) => return Err(ApiError::id_repeated_in_batch().into()),
            };
            commit.handle_checked(self.state.store(), draft);
        }
        commit.admit(self.state.store_mut(), cx.now)?;
        while let Some(draft) = commit.next_to_store(self.state.store_mut())? {
            self.apply_message(cx, &draft);
        }
        Ok(())
    }

    fn has_seen_id(&self, cx: &Context, headers: &[u8]) -> bool {
        let guards = PublishHeaders::scan(headers, cx.limits.takes_short_ids);
        guards.msg_id.is_some_and(|id| self.original_of(cx, id).is_some())
    }

    /// Whether a batch is half stored. The stream must not wait for its outputs to leave then, since what it has
    /// republished is held until the group has ended.
    pub(in crate::jetstream::stream) fn is_storing_batch(&self) -> bool {
        matches!(self.stage, Stage::Committing(_)) && self.state.store().is_in_group()
    }

    #[inline]
    pub(in crate::jetstream::stream) fn expire_batches(&mut self, cx: &mut Context) {
        if self.batches.deadline().is_some_and(|at| at <= cx.now) {
            for id in self.batches.expire(cx.now) {
                self.announce_abandonment(cx, &id, AbandonReason::Timeout);
            }
        }
    }

    fn announce_abandonment(&mut self, cx: &mut Context, id: &[u8], reason: AbandonReason) {
        let advisory = Advisory::BatchAbandoned { stream: &self.state.config().name, batch: id, reason };
        cx.advise(&mut self.outbox, self.state.store().required(), &advisory);
    }
}
