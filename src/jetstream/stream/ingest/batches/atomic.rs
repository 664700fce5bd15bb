//! Atomic batches: the messages are stored side by side or not at all, across a crash too, and no reader sees a part.
//!
//! They wait in memory until their commit. That checks each against the stream and those before it, and then stores all
//! as one group of the log. It takes as many turns as it needs, and holds the stream meanwhile as any long command does.

use std::collections::{BTreeMap, VecDeque};

use super::share::BatchShare;
use crate::base::time::{Nanos, SteadyTime};
use crate::jetstream::api::ApiError;
use crate::jetstream::api::message::batch::{self, AbandonReason, ID_BYTES_MAX, Part, Step};
use crate::jetstream::api::message::headers;
use crate::jetstream::catalog::account::JetStreamAccount;
use crate::jetstream::context::Context;
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::jetstream::stream::ingest::{Draft, EarlierDrafts};
use crate::store::{Content, Store, Wait};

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

struct Atomic {
    staged: VecDeque<Staged>,
    messages_max: u32,
    timeout: Nanos,
    expires_at: SteadyTime,
    bytes: BatchShare,
    _place: BatchShare,
}

/// The atomic batches that are open on one stream, by their ids.
#[derive(Default)]
pub struct AtomicBatches(BTreeMap<Box<[u8]>, Atomic>);

/// What has become of a batch with one more message.
pub enum Staging {
    OpenUntil(SteadyTime),
    Complete(Box<BatchCommit>),
}

/// The error for the publisher, and the reason for an advisory if its batch has been abandoned for one.
pub type Refusal = (ApiError, Option<AbandonReason>);

/// A complete batch on its way into the store.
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
    fn add(&mut self, seq: u64, step: Option<Step>, content: &Content<'_>) -> Result<(), Refusal> {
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

impl AtomicBatches {
    /// Adds a message to its batch, which it may open or complete. A batch that refuses a message is abandoned.
    pub fn stage(
        &mut self,
        cx: &Context,
        account: &JetStreamAccount,
        part: &Part<'_>,
        content: &Content<'_>,
    ) -> Result<Staging, Refusal> {
        if part.id.len() > ID_BYTES_MAX {
            return Err((ApiError::atomic_id_invalid(), None));
        }
        let seq = part.seq.ok_or_else(|| (ApiError::atomic_sequence_missing(), None))?;
        let (id, mut batch) = match self.0.remove_entry(part.id) {
            Some(open) => open,
            None => (part.id.into(), self.open(cx, account, seq, part.step).map_err(|error| (error, None))?),
        };
        batch.add(seq, part.step, content)?;
        if part.step == Some(Step::Add) {
            let expires_at = cx.now.saturating_add(batch.timeout);
            self.0.insert(id, Atomic { expires_at, ..batch });
            return Ok(Staging::OpenUntil(expires_at));
        }
        let (count, ahead, drafts) = (batch.staged.len() as u64, EarlierDrafts::default(), VecDeque::new());
        Ok(Staging::Complete(Box::new(BatchCommit { batch, count, ahead, drafts, log_len: 0, is_admitted: false })))
    }

    fn open(&self, cx: &Context, account: &JetStreamAccount, seq: u64, step: Option<Step>) -> Result<Atomic, ApiError> {
        let (limits, usage) = (account.effective_limits().batches, cx.host.batch_usage());
        let (messages_max, count) = (limits.messages_max(), seq.saturating_sub((step == Some(Step::End)).into()));
        let (stream_max, total_max) = limits.atomic_batches_max();
        // A publisher that waits for no answer but the last learns in this way why its batch has gone.
        if count > messages_max.into() {
            return Err(ApiError::atomic_too_large(messages_max));
        } else if seq != 1 {
            return Err(ApiError::atomic_incomplete());
        } else if self.0.len() >= stream_max as usize {
            return Err(ApiError::atomic_too_many());
        }
        Ok(Atomic {
            staged: VecDeque::new(),
            messages_max,
            timeout: Nanos::from(limits.silence_max()),
            expires_at: SteadyTime::ZERO,
            bytes: BatchShare::empty(&usage.staged_bytes),
            _place: BatchShare::one(&usage.atomic, total_max).ok_or_else(ApiError::atomic_too_many)?,
        })
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Abandons the batches whose publishers have fallen silent, and returns their ids.
    pub fn expire(&mut self, now: SteadyTime) -> Vec<Box<[u8]>> {
        let silent = self.0.iter().filter(|(_, batch)| batch.expires_at <= now).map(|(id, _)| id.clone()).collect();
        self.0.retain(|_, batch| batch.expires_at > now);
        silent
    }

    pub fn next_expiry(&self) -> Option<SteadyTime> {
        self.0.values().map(|batch| batch.expires_at).min()
    }
}

impl BatchCommit {
    pub fn message_count(&self) -> u64 {
        self.count
    }

    /// The next message for the stream to check, and the drafts that come before it.
    pub fn next_to_check(&mut self, store: &Store) -> Result<Option<(Content<'_>, &mut EarlierDrafts)>, CommandError> {
        let Some(Staged { subject, headers, payload }) = self.batch.staged.front() else { return Ok(None) };
        store.spend(0)?;
        let expects_id = headers::find(headers, EXPECTED_LAST_ID.as_bytes()).is_some();
        refuse_if(expects_id, || ApiError::atomic_header_unsupported(EXPECTED_LAST_ID))?;
        Ok(Some((Content { subject, headers, payload, id: 0..0 }, &mut self.ahead)))
    }

    /// Takes the draft that the stream has made of that message.
    pub fn handle_checked(&mut self, store: &Store, draft: Draft<'static>) {
        let Staged { subject, headers, payload } = self.batch.staged.pop_front().expect("the draft was made of it");
        store.charge(cost_of(subject.len() + headers.len() + payload.len()));
        self.log_len += draft.log_len();
        self.drafts.push_back(draft);
    }

    /// Begins the batch's group once the store has room for all the drafts. Later calls do nothing.
    pub fn admit(&mut self, store: &mut Store, now: SteadyTime) -> Result<(), CommandError> {
        if !self.is_admitted {
            let payload_len = self.drafts.iter().map(|it| it.payload.len()).sum();
            store.admit_group(now, self.drafts.len(), self.log_len, payload_len)?.map_err(ApiError::store_failed)?;
            store.begin_group();
            self.is_admitted = true;
        }
        Ok(())
    }

    /// The next draft for the stream to store. After the last one, this ends the group.
    pub fn next_to_store(&mut self, store: &mut Store) -> Result<Option<Draft<'static>>, Wait> {
        match self.drafts.front() {
            Some(draft) => store.spend(cost_of(draft.log_len()))?,
            None => store.end_group(),
        }
        Ok(self.drafts.pop_front())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::ShardId;
    use crate::jetstream::host::fake::FakeHost;

    struct Fixture {
        batches: AtomicBatches,
        cx: Context,
    }

    impl Fixture {
        fn new() -> Self {
            Self { batches: AtomicBatches::default(), cx: Context::new(ShardId(0), FakeHost::new(), 0) }
        }

        fn stage(&mut self, seq: u64, step: Step) -> Result<Staging, Refusal> {
            let part = Part { id: b"id", seq: Some(seq), step: Some(step) };
            let content = Content { subject: b"s", headers: b"", payload: b"x", id: 0..0 };
            self.batches.stage(&self.cx, &JetStreamAccount::named("A".into()), &part, &content)
        }
    }

    #[test]
    fn a_commit_takes_its_batch_out_of_the_open_ones() {
        let mut it = Fixture::new();
        assert!(matches!(it.stage(1, Step::Add), Ok(Staging::OpenUntil(_))));
        assert!(matches!(it.stage(2, Step::Commit), Ok(Staging::Complete(commit)) if commit.message_count() == 2));
        assert_eq!(it.batches.next_expiry(), None);
    }

    #[test]
    fn a_gap_abandons_a_batch_with_one_advisory() {
        let mut it = Fixture::new();
        assert!(it.stage(1, Step::Add).is_ok());
        assert!(matches!(it.stage(3, Step::Add), Err((_, Some(AbandonReason::Incomplete)))));
        assert!(matches!(it.stage(2, Step::Add), Err((_, None))));
    }

    #[test]
    fn each_message_puts_off_the_expiry_of_its_batch() {
        let mut it = Fixture::new();
        let Ok(Staging::OpenUntil(first)) = it.stage(1, Step::Add) else { panic!("the batch opens") };
        it.cx.now += Nanos(1);
        assert!(it.stage(2, Step::Add).is_ok());
        assert!(it.batches.expire(first).is_empty());
        assert_eq!(it.batches.expire(first + Nanos(1)), [Box::from(&b"id"[..])]);
    }
}
