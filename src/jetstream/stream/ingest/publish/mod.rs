//! Stores a published message, or says why not. A refusal uses up no sequence and no id.
//!
//! A message that asks for nothing but its guards, in a stream that only stores, takes the short way here. Any other goes
//! through `ingest`, which makes the same checks among its own.

mod quotas;

use std::ops::Range;

pub(in crate::jetstream::stream) use self::quotas::{Candidate, Displacement};
use super::{Checked, EarlierDrafts, Producer};
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, Timestamp};
use crate::jetstream::api::message::headers;
use crate::jetstream::api::{ApiError, Discard, PublishHeaders, Retention};
use crate::jetstream::context::Context;
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::Stream;
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::jetstream::{StreamTrace, TraceLabel};
use crate::protocol::Message;
use crate::store::{Content, Filter, Found, SubjectId, Wait};
use crate::subject;

/// The subject, headers and payload of one message, whatever `max_payload` allows.
const CONTENT_BYTES_MAX: usize = 128 << 20;
const SUBJECT_BYTES_MAX: usize = u16::MAX as usize;

pub(in crate::jetstream::stream) enum PublishOutcome {
    New(StreamSeq),
    /// The message is stored, and its counter has this total.
    Counted(StreamSeq, Box<str>),
    /// The message repeats the one with this sequence.
    Duplicate(StreamSeq),
}

impl PublishOutcome {
    pub fn seq(&self) -> StreamSeq {
        let (Self::New(seq) | Self::Counted(seq, _) | Self::Duplicate(seq)) = *self;
        seq
    }
}

/// What a message needs under `discard: new`.
#[derive(Clone, Copy)]
pub(in crate::jetstream::stream) enum Room<'a> {
    Own,
    /// A full subject does not refuse it.
    ForRollup,
    /// Room besides that of these drafts, and whether it is a rollup.
    After(&'a EarlierDrafts, bool),
}

#[inline]
fn is_full(count: u64, max: i64) -> bool {
    max > 0 && count >= max as u64
}

/// Where a part lies in the whole.
pub(in crate::jetstream::stream) fn range_in(whole: &[u8], part: &[u8]) -> Range<usize> {
    let start = part.as_ptr().addr() - whole.as_ptr().addr();
    start..start + part.len()
}

/// `size_max` is a `max_msg_size`.
#[inline]
pub(in crate::jetstream::stream) fn check_size(content: &Content<'_>, size_max: i32) -> Result<(), CommandError> {
    let size = content.headers.len() + content.payload.len();
    refuse_if(size_max >= 0 && size > size_max as usize, ApiError::message_too_large)?;
    refuse_if(content.headers.len() > headers::BLOCK_BYTES_MAX, ApiError::headers_too_large)?;
    let is_too_large = content.len() > CONTENT_BYTES_MAX || content.subject.len() > SUBJECT_BYTES_MAX;
    refuse_if(is_too_large, ApiError::too_large_to_store)
}

impl Stream {
    #[inline]
    pub(in crate::jetstream::stream) fn publish(
        &mut self,
        cx: &mut Context,
        message: &Message<'_>,
    ) -> Result<(), Wait> {
        let outcome = self.take::<false>(cx, message);
        self.confirm(cx, message, outcome)
    }

    /// A dry run makes every check, and as in nats-server is acknowledged only if it fails one.
    #[cold]
    pub(in crate::jetstream::stream) fn publish_traced(
        &mut self,
        cx: &mut Context,
        labelled: &Message<'_>,
    ) -> Result<(), Wait> {
        let (label, subject) = TraceLabel::split(labelled.subject);
        let message = &Message { subject, ..*labelled };
        let outcome = if label.is_dry_run() { self.take::<true>(cx, message) } else { self.take::<false>(cx, message) };
        let trace = match &outcome {
            Ok(PublishOutcome::New(_) | PublishOutcome::Counted(..)) => StreamTrace {
                stream: self.state.config().name.clone(),
                subject: Some(String::from_utf8_lossy(&self.ingest.rename(subject)).into_owned()),
                nointerest: self.matched.is_empty() && self.state.config().retention == Retention::Interest,
                error: None,
            },
            Ok(PublishOutcome::Duplicate(_)) => StreamTrace::refused(&self.state.config().name, "msgid is duplicate"),
            Err(CommandError::Refused(error)) => StreamTrace::refused(&self.state.config().name, &error.description),
            Err(CommandError::Wait) => return Err(Wait),
        };
        if !label.is_dry_run() || trace.error.is_some() {
            self.confirm(cx, message, outcome)?;
        }
        self.send(
            cx,
            OutputKind::Trace,
            Parts { destination: label.bytes(), payload: &trace.to_json(), ..Parts::default() },
        );
        Ok(())
    }

    #[inline(always)]
    fn confirm(
        &mut self,
        cx: &mut Context,
        message: &Message<'_>,
        outcome: Result<PublishOutcome, CommandError>,
    ) -> Result<(), Wait> {
        let ack = &mut cx.scratch[0];
        ack.clear();
        match outcome {
            Ok(PublishOutcome::New(seq)) => self.pub_ack.write_stored(ack, seq.0),
            Ok(PublishOutcome::Counted(seq, total)) => {
                self.pub_ack.write_stored(ack, seq.0);
                ack.pop();
                [br#","val":""#, total.as_bytes(), br#""}"#].into_iter().for_each(|part| ack.extend_from_slice(part));
            }
            Ok(PublishOutcome::Duplicate(seq)) => self.pub_ack.write_duplicate(ack, seq.0),
            Err(CommandError::Refused(error)) => self.pub_ack.write_error(ack, &error),
            Err(CommandError::Wait) => return Err(Wait),
        }
        if !self.state.config().no_ack {
            let parts = Parts { destination: message.reply(), payload: ack, ..Parts::default() };
            self.outbox.push(&mut cx.outputs, self.state.store().required(), OutputKind::Answer, parts);
        }
        Ok(())
    }

    #[inline(always)]
    fn take<const IS_DRY_RUN: bool>(
        &mut self,
        cx: &mut Context,
        message: &Message<'_>,
    ) -> Result<PublishOutcome, CommandError> {
        headers::check_reply(message.reply())?;
        let content =
            Content { subject: message.subject, headers: message.headers(), payload: message.payload(), id: 0..0 };
        if self.state.config().retention == Retention::Interest {
            self.refuse_unwanted_letter(&content)?;
        }
        if !self.ingest.is_plain {
            return self.take_fully(cx, content, IS_DRY_RUN);
        }
        check_size(&content, self.state.config().max_msg_size)?;
        if content.headers.is_empty() {
            return self.keep::<IS_DRY_RUN>(cx, content);
        }
        let guards = PublishHeaders::scan(content.headers, cx.limits.takes_short_ids);
        if guards.needs_rewrite || guards.has_directives {
            return self.take_fully(cx, content, IS_DRY_RUN);
        }
        guards.check_stream(&self.state.config().name)?;
        self.check_sequences(content.subject, &guards, None)?;
        if let Some(original) = guards.msg_id.and_then(|id| self.original_of(cx, id)) {
            return Ok(PublishOutcome::Duplicate(original));
        }
        self.check_last_id(&guards)?;
        let id = guards.msg_id.map_or(0..0, |id| range_in(content.headers, id));
        self.keep::<IS_DRY_RUN>(cx, Content { id, ..content })
    }

    #[inline(never)]
    fn take_fully(
        &mut self,
        cx: &mut Context,
        content: Content<'_>,
        is_dry_run: bool,
    ) -> Result<PublishOutcome, CommandError> {
        if !is_dry_run {
            return self.store_message(cx, content, Producer::Publisher);
        }
        Ok(match self.check_message(cx, content, Producer::Publisher, None)? {
            Checked::Draft(_) => PublishOutcome::New(StreamSeq::NONE),
            Checked::Duplicate(original) => PublishOutcome::Duplicate(original),
        })
    }

    /// In a group, a guard must be about what the group has left alone so far.
    #[inline]
    pub(super) fn check_sequences(
        &mut self,
        subject: &[u8],
        guards: &PublishHeaders<'_>,
        ahead: Option<&mut EarlierDrafts>,
    ) -> Result<(), CommandError> {
        let messages_ahead = ahead.as_ref().map_or(0, |ahead| ahead.messages);
        let lacks_sequence = guards.expected_last_subject.is_some() && guards.expected_last_subject_seq.is_none();
        refuse_if(lacks_sequence, ApiError::subject_sequence_missing)?;
        if let Some(expected) = guards.expected_last_subject_seq {
            let last = self.last_seq_for_guard(subject, guards.expected_last_subject, ahead)?;
            refuse_if(last.0 != expected, || ApiError::wrong_last_sequence(last.0))?;
        }
        let Some(expected) = guards.expected_last_seq else { return Ok(()) };
        let last = self.state.store().totals().last_seq.0 + messages_ahead;
        refuse_if(expected != last, || ApiError::wrong_last_sequence(last))?;
        refuse_if(messages_ahead > 0, ApiError::guard_overtaken)
    }

    fn last_seq_for_guard(
        &mut self,
        own: &[u8],
        other: Option<&[u8]>,
        ahead: Option<&mut EarlierDrafts>,
    ) -> Result<StreamSeq, CommandError> {
        let is_overtaken = ahead.as_ref().is_some_and(|ahead| ahead.subjects.contains_key(other.unwrap_or(own)));
        refuse_if(is_overtaken, ApiError::guard_overtaken)?;
        Ok(match (other, ahead) {
            (Some(filter), _) if !subject::is_valid_filter(filter) => StreamSeq::NONE,
            (Some(filter), None) if !subject::is_valid_literal(filter) => {
                self.stage.last_matching(self.state.store_mut(), &Filter::new([filter]))?
            }
            (Some(filter), Some(ahead)) if !subject::is_valid_literal(filter) => {
                let found = self.state.store_mut().last_matching(&mut ahead.search, &Filter::new([filter]))?;
                found.map_or(StreamSeq::NONE, |found| found.entry.seq)
            }
            _ => self.last_seq_of(other.unwrap_or(own))?,
        })
    }

    #[inline]
    pub(super) fn last_on(&mut self, subject: &[u8]) -> Result<Option<Found>, Wait> {
        self.state.store().find_subject(subject).map_or(Ok(None), |id| self.state.store_mut().last_of(id))
    }

    #[inline]
    pub(super) fn last_seq_of(&mut self, subject: &[u8]) -> Result<StreamSeq, Wait> {
        Ok(self.last_on(subject)?.map_or(StreamSeq::NONE, |found| found.entry.seq))
    }

    /// The message that had this id within the duplicate window.
    #[inline]
    pub(super) fn original_of(&self, cx: &Context, id: &[u8]) -> Option<StreamSeq> {
        let window = self.state.config().duplicate_window;
        let is_recent = |seq, time| self.state.age_start(seq, time) > cx.time_of_day() - window;
        self.state.store().seq_of_id(id, is_recent).filter(|_| window > Nanos::ZERO)
    }

    #[inline]
    pub(super) fn check_last_id(&self, guards: &PublishHeaders<'_>) -> Result<(), CommandError> {
        let last_id = self.state.store().last_id();
        let is_other_id = guards.expected_last_msg_id.is_some_and(|id| id != last_id);
        refuse_if(is_other_id, || ApiError::wrong_last_msg_id(String::from_utf8_lossy(last_id)))
    }

    #[inline]
    fn keep<const IS_DRY_RUN: bool>(
        &mut self,
        cx: &mut Context,
        content: Content<'_>,
    ) -> Result<PublishOutcome, CommandError> {
        self.check_publish_quotas(cx, Candidate { content: &content, rollup: None, ahead: None })?;
        let subject = self.check_space(&content, Room::Own)?;
        if IS_DRY_RUN {
            return Ok(PublishOutcome::New(StreamSeq::NONE));
        }
        self.state.store_mut().admit(cx.now, content.len())?.map_err(ApiError::store_failed)?;
        if self.is_unwanted() {
            return Ok(PublishOutcome::New(self.state.store_mut().skip(cx.time_of_day(), content.id())));
        }
        self.put(cx.time_of_day(), content, subject, None);
        Ok(PublishOutcome::New(self.state.store().totals().last_seq))
    }

    /// Whether the message whose consumers are `matched` only uses up a sequence.
    #[inline]
    pub(in crate::jetstream::stream) fn is_unwanted(&self) -> bool {
        self.matched.is_empty() && self.state.config().retention == Retention::Interest
    }

    /// Returns the message's subject if the store knows it, and leaves its consumers in `matched`.
    #[inline(always)]
    pub(super) fn check_space(
        &mut self,
        content: &Content<'_>,
        room: Room<'_>,
    ) -> Result<Option<SubjectId>, CommandError> {
        let (messages_ahead, bytes_ahead) =
            if let Room::After(it, _) = room { (it.messages, it.bytes) } else { (0, 0) };
        let size = bytes_ahead + self.state.store().size_of(content.len(), !content.headers.is_empty());
        self.state.consumers_mut().matching(content.subject, &mut self.matched);
        let subject = self.state.store().find_subject(content.subject);
        if self.state.config().discard == Discard::New && !self.is_unwanted() {
            match room {
                Room::Own | Room::ForRollup => self.check_room(subject, size, matches!(room, Room::ForRollup))?,
                Room::After(ahead, is_rollup) => {
                    let earlier = ahead.subjects.get(content.subject).map_or(0, |it| it.messages);
                    let count = earlier + subject.map_or(0, |id| self.state.store().count_of(id));
                    self.check_room_of_group(messages_ahead, size, if is_rollup { 0 } else { count })?;
                }
            }
        }
        let is_one_too_many =
            subject.is_none() && self.state.store().subject_count() + messages_ahead >= SubjectId::COUNT_MAX.into();
        refuse_if(is_one_too_many, || ApiError::store_failed("too many subjects"))?;
        Ok(subject)
    }

    /// Appends a message that the store has admitted, in the next place or this one, for the consumers in `matched`.
    #[inline(always)]
    pub(in crate::jetstream::stream) fn put(
        &mut self,
        now: Timestamp,
        content: Content<'_>,
        subject: Option<SubjectId>,
        place: Option<(StreamSeq, Timestamp)>,
    ) {
        // If a torn write kept this message and not the removals that made room for it, limits would take others.
        if self.cleanup.take_has_made_room() {
            self.state.store_mut().flush_removed();
        }
        let (seq, subject) = match place {
            None => self.state.store_mut().append(now, content, subject),
            Some((seq, time)) => (seq, self.state.store_mut().append_at(seq, time, content, subject)),
        };
        self.state.consumers_mut().handle_added(&self.matched, seq);
        self.cleanup.note_added(self.state.config(), subject);
    }

    /// As in nats-server, nothing gives way to a group. `bytes` includes the message, and the two counts do not.
    fn check_room_of_group(&self, messages: u64, bytes: u64, of_subject: u64) -> Result<(), CommandError> {
        let (config, totals) = (self.state.config(), self.state.store().totals());
        refuse_if(is_full(totals.messages + messages, config.max_msgs), ApiError::max_msgs_reached)?;
        refuse_if(totals.bytes + bytes > self.ingest.bytes_max, ApiError::max_bytes_reached)?;
        let is_refused = config.discard_new_per_subject && is_full(of_subject, config.max_msgs_per_subject);
        refuse_if(is_refused, ApiError::max_msgs_per_subject_reached)
    }

    /// Under `discard: new`, only a subject's own oldest message may give way.
    fn check_room(&mut self, subject: Option<SubjectId>, size: u64, is_rollup: bool) -> Result<(), CommandError> {
        let (config, totals) = (self.state.config(), *self.state.store().totals());
        let replacing = subject.filter(|&id| is_full(self.state.store().count_of(id), config.max_msgs_per_subject));
        let is_refused = replacing.is_some() && config.discard_new_per_subject && !is_rollup;
        refuse_if(is_refused, ApiError::max_msgs_per_subject_reached)?;
        refuse_if(replacing.is_none() && is_full(totals.messages, config.max_msgs), ApiError::max_msgs_reached)?;
        if totals.bytes + size <= self.ingest.bytes_max {
            return Ok(());
        }
        let oldest = replacing.map_or(Ok(None), |id| self.state.store_mut().first_of(id))?;
        let freed = oldest.map_or(0, |oldest| self.state.store().size_of_entry(&oldest.entry));
        // A bucket that is over a lowered limit must still take what shrinks it, such as a key's deletion.
        let is_growth = size > freed;
        refuse_if(is_growth && totals.bytes + size - freed > self.ingest.bytes_max, ApiError::max_bytes_reached)
    }
}
