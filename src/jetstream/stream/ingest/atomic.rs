//! Atomic batches: the messages are stored side by side or not at all, across a crash too, and no reader sees a part.
//!
//! They wait in memory until their commit. That checks each against the stream and those before it, and then stores all
//! as one group of the log. It takes as many turns as it needs, and holds the stream meanwhile as any long command does.

use std::collections::VecDeque;

use super::batch_share::BatchShare;
use super::{Checked, Draft, EarlierDrafts, Producer};
use crate::base::time::{Nanos, SteadyTime};
use crate::jetstream::api::message::batch::{self, AbandonReason, ID_BYTES_MAX, Part, Step};
use crate::jetstream::api::message::headers;
use crate::jetstream::api::{ApiError, PubAck, PublishHeaders};
use crate::jetstream::context::Context;
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::jetstream::stream::{Stage, Stream};
use crate::store::Content;

/// What one batch may stage, and what those of all streams may.
const BATCH_BYTES_MAX: usize = 128 << 20;
const TOTAL_BYTES_MAX: usize = 512 << 20;
/// What a staged message counts for besides its content.
const OVERHEAD_BYTES: usize = 128;
/// What checking a message is charged, and storing it, besides a unit for every four bytes.
const MESSAGE_COST: u32 = 400;
const EXPECTED_LAST_ID: &str = "Nats-Expected-Last-Msg-Id";

struct Staged {
    subject: Vec<u8>,
    headers: Vec<u8>,
    payload: Vec<u8>,
}

pub struct Atomic {
    staged: VecDeque<Staged>,
    messages_max: u32,
    timeout: Nanos,
    pub expires_at: SteadyTime,
    bytes: BatchShare,
    _place: BatchShare,
}

pub struct BatchCommit {
    /// The batch, with the messages that have yet to be checked.
    batch: Atomic,
    count: u64,
    ahead: EarlierDrafts,
    /// The messages that are checked, and have yet to be stored.
    drafts: VecDeque<Draft<'static>>,
    log_len: usize,
    /// The batch's group has begun, so nothing can refuse the batch any more.
    is_admitted: bool,
}

fn cost_of(content_len: usize) -> u32 {
    MESSAGE_COST + (content_len / 4) as u32
}

impl Atomic {
    /// After an error the batch is abandoned, with an advisory if there is a reason for one.
    fn add(
        &mut self,
        seq: u64,
        step: Option<Step>,
        content: &Content<'_>,
    ) -> Result<(), (ApiError, Option<AbandonReason>)> {
        let step = step.ok_or((ApiError::atomic_commit_invalid(), None))?;
        let asks_for_level =
            batch::asks_for_level(content.headers).map_err(|it| (it, Some(AbandonReason::Unsupported)))?;
        let incomplete = || (ApiError::atomic_incomplete(), Some(AbandonReason::Incomplete));
        if seq != self.staged.len() as u64 + 1 {
            return Err(incomplete());
        }
        if step == Step::End {
            let last = self.staged.back_mut().ok_or_else(incomplete)?;
            let block = std::mem::take(&mut last.headers);
            headers::write_with(&mut last.headers, &block, batch::COMMIT, b"1");
            return Ok(());
        }
        let bytes = OVERHEAD_BYTES + content.len();
        if seq > self.messages_max.into() {
            return Err((ApiError::atomic_too_large(self.messages_max), Some(AbandonReason::Large)));
        } else if self.bytes.own() + bytes > BATCH_BYTES_MAX {
            let error = ApiError::atomic_too_large(format_args!("{} MiB", BATCH_BYTES_MAX >> 20));
            return Err((error, Some(AbandonReason::Large)));
        } else if !self.bytes.grow(bytes, TOTAL_BYTES_MAX) {
            return Err((ApiError::atomic_too_many(), Some(AbandonReason::Large)));
        }
        let mut headers = Vec::new();
        match asks_for_level {
            true => {
                headers::write_without(&mut headers, content.headers, |name| name == batch::REQUIRED_LEVEL.as_bytes())
            }
            false => headers.extend_from_slice(content.headers),
        }
        self.staged.push_back(Staged { subject: content.subject.into(), headers, payload: content.payload.into() });
        Ok(())
    }
}

impl Stream {
    /// Whether a batch is half stored. The stream must not wait for its outputs to leave then, since what it has
    /// republished is held until the group has ended.
    pub(in crate::jetstream::stream) fn is_storing_batch(&self) -> bool {
        matches!(self.stage, Stage::Committing(_)) && self.state.store().is_in_group()
    }

    pub(super) fn take_atomic(
        &mut self,
        cx: &mut Context,
        reply: &[u8],
        part: &Part<'_>,
        content: Content<'_>,
    ) -> Result<(), CommandError> {
        let mut commit = match std::mem::take(&mut self.stage) {
            Stage::Committing(commit) => commit,
            _ => match self.stage_part(cx, part, &content)? {
                Some(commit) => commit,
                None => {
                    self.answer_publisher(cx, reply, |_, _| {});
                    return Ok(());
                }
            },
        };
        match self.go_on_committing(cx, &mut commit) {
            Err(CommandError::Wait) => {
                self.stage = Stage::Committing(commit);
                return Err(CommandError::Wait);
            }
            outcome => outcome?,
        }
        let last = self.state.store().totals().last_seq;
        self.answer_publisher(cx, reply, |ack, out| {
            ack.write_stored(out, last.0);
            PubAck::add_batch(out, part.id, commit.count);
        });
        Ok(())
    }

    /// Returns the commit, if the message calls for it.
    fn stage_part(
        &mut self,
        cx: &mut Context,
        part: &Part<'_>,
        content: &Content<'_>,
    ) -> Result<Option<Box<BatchCommit>>, CommandError> {
        refuse_if(part.id.len() > ID_BYTES_MAX, ApiError::atomic_id_invalid)?;
        let seq = part.seq.ok_or_else(ApiError::atomic_sequence_missing)?;
        let (id, mut batch) = match self.batches.atomic.remove_entry(part.id) {
            Some(open) => open,
            None => (part.id.into(), self.open_atomic(cx, seq, part.step)?),
        };
        if let Err((error, reason)) = batch.add(seq, part.step, content) {
            reason.into_iter().for_each(|reason| self.announce_abandonment(cx, &id, reason));
            return Err(error.into());
        }
        if part.step == Some(Step::Add) {
            batch.expires_at = cx.now.saturating_add(batch.timeout);
            self.batches.expire_by(batch.expires_at);
            self.batches.atomic.insert(id, batch);
            return Ok(None);
        }
        let (count, ahead, drafts) = (batch.staged.len() as u64, EarlierDrafts::default(), VecDeque::new());
        Ok(Some(Box::new(BatchCommit { batch, count, ahead, drafts, log_len: 0, is_admitted: false })))
    }

    fn open_atomic(&self, cx: &Context, seq: u64, step: Option<Step>) -> Result<Atomic, CommandError> {
        let (limits, usage) = (self.js_account.effective_limits().batches, cx.host.batch_usage());
        let (messages_max, count) = (limits.messages_max(), seq.saturating_sub((step == Some(Step::End)).into()));
        // A publisher that waits for no answer but the last learns in this way why its batch has gone.
        refuse_if(count > messages_max.into(), || ApiError::atomic_too_large(messages_max))?;
        refuse_if(seq != 1, ApiError::atomic_incomplete)?;
        let (stream_max, total_max) = limits.atomic_batches_max();
        refuse_if(self.batches.atomic.len() >= stream_max as usize, ApiError::atomic_too_many)?;
        Ok(Atomic {
            staged: VecDeque::new(),
            messages_max,
            timeout: Nanos::from(limits.silence_max()),
            expires_at: SteadyTime::ZERO,
            bytes: BatchShare::empty(&usage.staged_bytes),
            _place: BatchShare::one(&usage.atomic, total_max).ok_or_else(ApiError::atomic_too_many)?,
        })
    }

    fn has_seen_id(&self, cx: &Context, headers: &[u8]) -> bool {
        let guards = PublishHeaders::scan(headers, cx.limits.takes_short_ids);
        guards.msg_id.is_some_and(|id| self.original_of(cx, id).is_some())
    }

    fn go_on_committing(&mut self, cx: &mut Context, commit: &mut BatchCommit) -> Result<(), CommandError> {
        while let Some(Staged { subject, headers, payload }) = commit.batch.staged.front() {
            let content = Content { subject, headers, payload, id: 0..0 };
            let cost = cost_of(content.len());
            self.state.store().spend(0)?;
            let expects_id = headers::find(headers, EXPECTED_LAST_ID.as_bytes()).is_some();
            refuse_if(expects_id, || ApiError::atomic_header_unsupported(EXPECTED_LAST_ID))?;
            let draft = match self.check_message(cx, content, Producer::Publisher, Some(&mut commit.ahead)) {
                Ok(Checked::Draft(draft)) => draft.into_owned(),
                Err(CommandError::Wait) => return Err(CommandError::Wait),
                // A batch that is sent again fails its guards too, and its publisher needs to know that it is stored.
                Err(refusal) if !self.has_seen_id(cx, headers) => return Err(refusal),
                Err(_) | Ok(Checked::Duplicate(_)) => return Err(ApiError::id_repeated_in_batch().into()),
            };
            self.state.store().charge(cost);
            commit.log_len += draft.log_len();
            commit.drafts.push_back(draft);
            commit.batch.staged.pop_front();
        }
        if !commit.is_admitted {
            let (count, payload_len) = (commit.drafts.len(), commit.drafts.iter().map(|it| it.payload.len()).sum());
            self.state
                .store_mut()
                .admit_group(cx.now, count, commit.log_len, payload_len)?
                .map_err(ApiError::store_failed)?;
            self.state.store_mut().begin_group();
            commit.is_admitted = true;
        }
        while let Some(draft) = commit.drafts.front() {
            self.state.store().spend(cost_of(draft.log_len()))?;
            self.apply_message(cx, draft);
            commit.drafts.pop_front();
        }
        self.state.store_mut().end_group();
        Ok(())
    }
}
