//! Stores a published message, or says why not. A refusal uses up no sequence and no id.

use std::ops::Range;

use super::{Stage, Stream};
use crate::ids::StreamSeq;
use crate::jetstream::context::Context;
use crate::jetstream::post::{Parts, Way};
use crate::jetstream::schema::{ApiError, Discard, PublishHeaders, Retention, headers};
use crate::jetstream::{Label, Verdict};
use crate::protocol::Message;
use crate::store::{Content, Filter, SubjectId, Wait};
use crate::subject;

/// The subject, headers and payload of one message, whatever `max_payload` allows.
const CONTENT_BYTES_MAX: usize = 128 << 20;
const SUBJECT_BYTES_MAX: usize = u16::MAX as usize;

enum Stored {
    New(StreamSeq),
    Duplicate(StreamSeq),
}

/// Why a command has not been carried out.
pub(super) enum Halt {
    Wait,
    Refused(ApiError),
}

impl From<Wait> for Halt {
    fn from(Wait: Wait) -> Self {
        Self::Wait
    }
}

impl From<ApiError> for Halt {
    fn from(error: ApiError) -> Self {
        Self::Refused(error)
    }
}

#[inline]
pub(super) fn refuse_if(is_refused: bool, error: impl FnOnce() -> ApiError) -> Result<(), Halt> {
    if is_refused { Err(error().into()) } else { Ok(()) }
}

/// Where a part lies in the whole.
fn range_in(whole: &[u8], part: &[u8]) -> Range<usize> {
    let start = part.as_ptr().addr() - whole.as_ptr().addr();
    start..start + part.len()
}

impl Stream {
    #[inline]
    pub(super) fn publish(&mut self, cx: &mut Context, message: &Message<'_>) -> Result<(), Wait> {
        let outcome = self.take::<false>(cx, message);
        self.confirm(cx, message, outcome)
    }

    /// A dry run makes every check, and as in nats-server is acknowledged only if it fails one.
    #[cold]
    pub(super) fn publish_traced(&mut self, cx: &mut Context, labelled: &Message<'_>) -> Result<(), Wait> {
        let (label, subject) = Label::split(labelled.subject);
        let message = &Message { subject, ..*labelled };
        let outcome = if label.is_dry_run() { self.take::<true>(cx, message) } else { self.take::<false>(cx, message) };
        let verdict = match &outcome {
            Ok(Stored::New(_)) => Verdict {
                stream: self.config.name.clone(),
                subject: Some(String::from_utf8_lossy(subject).into_owned()),
                nointerest: self.matched.is_empty() && self.config.retention == Retention::Interest,
                error: None,
            },
            Ok(Stored::Duplicate(_)) => Verdict::refused(&self.config.name, "msgid is duplicate"),
            Err(Halt::Refused(error)) => Verdict::refused(&self.config.name, &error.description),
            Err(Halt::Wait) => return Err(Wait),
        };
        if !label.is_dry_run() || verdict.error.is_some() {
            self.confirm(cx, message, outcome)?;
        }
        self.send(cx, Way::Verdict, Parts { route: label.bytes(), payload: &verdict.to_json(), ..Parts::default() });
        Ok(())
    }

    #[inline(always)]
    fn confirm(&mut self, cx: &mut Context, message: &Message<'_>, outcome: Result<Stored, Halt>) -> Result<(), Wait> {
        let ack = &mut cx.scratch[0];
        ack.clear();
        match outcome {
            Ok(Stored::New(seq)) => self.pub_ack.write_stored(ack, seq.0),
            Ok(Stored::Duplicate(seq)) => self.pub_ack.write_duplicate(ack, seq.0),
            Err(Halt::Refused(error)) => self.pub_ack.write_error(ack, &error),
            Err(Halt::Wait) => return Err(Wait),
        }
        if !self.config.no_ack {
            let parts = Parts { route: message.reply(), payload: ack, ..Parts::default() };
            self.outbox.push(&mut cx.post, self.store.required(), Way::Answer, parts);
        }
        Ok(())
    }

    #[inline(always)]
    fn take<const IS_DRY_RUN: bool>(&mut self, cx: &mut Context, message: &Message<'_>) -> Result<Stored, Halt> {
        let (size, size_max) = (i64::from(message.shape.body_len), i64::from(self.config.max_msg_size));
        refuse_if(size_max >= 0 && size > size_max, ApiError::message_too_large)?;
        headers::check_reply(message.reply())?;
        let content =
            Content { subject: message.subject, headers: message.headers(), payload: message.payload(), id: 0..0 };
        refuse_if(content.headers.len() > headers::BLOCK_BYTES_MAX, ApiError::headers_too_large)?;
        let is_too_large = content.len() > CONTENT_BYTES_MAX || content.subject.len() > SUBJECT_BYTES_MAX;
        refuse_if(is_too_large, ApiError::too_large_to_store)?;
        if content.headers.is_empty() {
            return self.keep::<IS_DRY_RUN>(cx, content);
        }
        let takes_short_id = cx.service.settings.max_dedup_pending.is_some();
        let guards = PublishHeaders::scan(content.headers, takes_short_id);
        if !guards.needs_rewrite {
            return self.take_guarded::<IS_DRY_RUN>(cx, content, &guards);
        }
        let mut headers = Vec::new();
        headers::write_stored(&mut headers, content.headers);
        let guards = PublishHeaders::scan(&headers, takes_short_id);
        self.take_guarded::<IS_DRY_RUN>(cx, Content { headers: &headers, ..content }, &guards)
    }

    #[inline]
    fn take_guarded<const IS_DRY_RUN: bool>(
        &mut self,
        cx: &mut Context,
        content: Content<'_>,
        guards: &PublishHeaders<'_>,
    ) -> Result<Stored, Halt> {
        guards.check(&self.config.name)?;
        if let Some(expected) = guards.expected_last_subject_seq {
            let last = self.last_seq_for_guard(content.subject, guards.expected_last_subject)?;
            refuse_if(last.0 != expected, || ApiError::wrong_last_sequence(last.0))?;
        }
        let last = self.store.totals().last_seq.0;
        refuse_if(guards.expected_last_seq.is_some_and(|seq| seq != last), || ApiError::wrong_last_sequence(last))?;
        let expired_until = cx.now - self.config.duplicate_window;
        if let Some(original) = guards.msg_id.and_then(|id| self.store.seq_of_id(id, expired_until)) {
            return Ok(Stored::Duplicate(original));
        }
        let last_id = self.store.last_id();
        let is_other_id = guards.expected_last_msg_id.is_some_and(|id| id != last_id);
        refuse_if(is_other_id, || ApiError::wrong_last_msg_id(String::from_utf8_lossy(last_id)))?;
        let id = guards.msg_id.map_or(0..0, |id| range_in(content.headers, id));
        self.keep::<IS_DRY_RUN>(cx, Content { id, ..content })
    }

    fn last_seq_for_guard(&mut self, own: &[u8], other: Option<&[u8]>) -> Result<StreamSeq, Wait> {
        let found = match other {
            Some(filter) if !subject::is_valid_filter(filter) => None,
            Some(filter) if !subject::is_valid_literal(filter) => return self.last_matching(&Filter::new([filter])),
            _ => self.store.find_subject(other.unwrap_or(own)).map_or(Ok(None), |id| self.store.last_of(id))?,
        };
        Ok(found.map_or(StreamSeq::NONE, |found| found.entry.seq))
    }

    /// The last message that matches, or none. The command keeps the result as its stage.
    pub(super) fn last_matching(&mut self, filter: &Filter) -> Result<StreamSeq, Wait> {
        if !self.is_midway() {
            self.stage = Stage::FindingLast(Default::default());
        }
        if let Stage::FindingLast(search) = &mut self.stage {
            let found = self.store.last_matching(search, filter)?;
            self.stage = Stage::Found(found.map_or(StreamSeq::NONE, |found| found.entry.seq));
        }
        let Stage::Found(seq) = self.stage else { unreachable!("a command searches before its other stages") };
        Ok(seq)
    }

    #[inline]
    fn keep<const IS_DRY_RUN: bool>(&mut self, cx: &mut Context, content: Content<'_>) -> Result<Stored, Halt> {
        let (storage, reported, held) = (self.config.storage, self.reported_bytes, self.store.totals().bytes);
        let size = self.store.size_of(content.len(), !content.headers.is_empty());
        refuse_if(cx.service.registry.quota.is_exceeded_by(storage, reported, held), ApiError::insufficient_resources)?;
        refuse_if(self.tenant.quota.is_exceeded_by(storage, reported, held + size), ApiError::account_exceeded)?;
        // If a torn write kept this message and not the removals that made room for it, limits would take others.
        if std::mem::take(&mut self.has_made_room) {
            self.store.flush_removed();
        }
        self.consumers.matching(content.subject, &mut self.matched);
        let is_unwanted = self.matched.is_empty() && self.config.retention == Retention::Interest;
        let subject = self.store.find_subject(content.subject);
        if self.config.discard == Discard::New && !is_unwanted {
            self.check_room(subject, size)?;
        }
        let is_one_too_many = subject.is_none() && self.store.subject_count() >= SubjectId::COUNT_MAX.into();
        refuse_if(is_one_too_many, || ApiError::store_failed("too many subjects"))?;
        if IS_DRY_RUN {
            return Ok(Stored::New(StreamSeq::NONE));
        }
        self.store.admit(cx.now, content.len())?.map_err(ApiError::store_failed)?;
        if is_unwanted {
            return Ok(Stored::New(self.store.skip(cx.now, content.id())));
        }
        let (seq, subject) = self.store.append(cx.now, content, subject);
        for &id in &self.matched {
            self.consumers[id].cursor.iter_mut().for_each(|cursor| cursor.handle_added(seq));
            self.consumers.wake(id);
        }
        self.backlog.note_added(&self.config, subject);
        Ok(Stored::New(seq))
    }

    /// Under `discard: new`, only a subject's own oldest message may give way.
    fn check_room(&mut self, subject: Option<SubjectId>, size: u64) -> Result<(), Halt> {
        let (config, totals) = (&self.config, *self.store.totals());
        let is_full = |count: u64, max: i64| max > 0 && count >= max as u64;
        let replacing = subject.filter(|&id| is_full(self.store.count_of(id), config.max_msgs_per_subject));
        refuse_if(replacing.is_some() && config.discard_new_per_subject, ApiError::max_msgs_per_subject_reached)?;
        refuse_if(replacing.is_none() && is_full(totals.messages, config.max_msgs), ApiError::max_msgs_reached)?;
        if totals.bytes + size <= self.bytes_max {
            return Ok(());
        }
        let oldest = replacing.map_or(Ok(None), |id| self.store.first_of(id))?;
        let freed = oldest.map_or(0, |oldest| self.store.size_of_entry(&oldest.entry));
        refuse_if((totals.bytes + size).saturating_sub(freed) > self.bytes_max, ApiError::max_bytes_reached)
    }
}
