//! Fast batches: each message is stored as it comes, and one ack stands for many. An ack leaves once all that it stands
//! for is durable. A gap or a refusal ends the batch, unless its publisher allows gaps.

use std::collections::BTreeMap;

use super::Answers;
use super::share::BatchShare;
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SteadyTime};
use crate::jetstream::api::message::batch::{FastReply, FlowControl, Step};
use crate::jetstream::api::{ApiError, PubAck};
use crate::jetstream::catalog::account::JetStreamAccount;
use crate::jetstream::context::Context;
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::jetstream::stream::ingest::publish::PublishOutcome;

/// Messages between two acks, which a stream's batches share.
const FLOW_MAX: u16 = 500;

/// The fast batches that are open on one stream, by their ids.
#[derive(Default)]
pub struct FastBatches(BTreeMap<Box<[u8]>, Fast>);

struct Fast {
    progress: BatchProgress,
    timeout: Nanos,
    expires_at: SteadyTime,
    _place: BatchShare,
}

/// How far a batch has come. Its sequences are the publisher's, but for `stored`.
struct BatchProgress {
    last: u64,
    acked: u64,
    flow: u16,
    flow_max: u16,
    allows_gaps: bool,
    stored: StreamSeq,
}

/// Where a message stands in its batch.
struct Arrival {
    seq: u64,
    /// The sequence that the batch expects.
    due: u64,
    /// The message has come out of order, or after a gap that the publisher does not allow.
    is_broken: bool,
    has_message: bool,
}

impl BatchProgress {
    fn arrival_of(&self, asked: &FastReply<'_>) -> Arrival {
        let due = self.last + 1;
        // A ping names the last message that was sent, and not the next.
        let seq = if asked.step == Step::Ping { (asked.seq + 1).max(due) } else { asked.seq };
        let is_broken = seq < due || seq > due && !self.allows_gaps;
        Arrival { seq, due, is_broken, has_message: !is_broken && matches!(asked.step, Step::Add | Step::Commit) }
    }

    /// Answers the publisher, and returns whether the batch goes on. It shares the stream with `batches`, itself included.
    fn follow(
        &mut self,
        asked: &FastReply<'_>,
        outcome: Option<Result<PublishOutcome, ApiError>>,
        batches: usize,
        answers: &mut Answers<'_>,
    ) -> Result<bool, ApiError> {
        let (Arrival { seq, due, is_broken, has_message }, step) = (self.arrival_of(asked), asked.step);
        if seq != due {
            answers.send(|_, out| FlowControl::Gap { last_seq: due, seq }.write(out));
        }
        if !is_broken {
            self.last = if has_message { seq } else { seq - 1 };
        }
        if seq == 1 && step == Step::Add && has_message {
            answers.send(|_, out| self.ack().write(out));
        }
        let is_first_and_strict = seq == 1 && !self.allows_gaps;
        let last = match outcome {
            Some(Err(error)) if is_first_and_strict => return Err(error),
            Some(Err(error)) => {
                answers.send(|_, out| FlowControl::Err { seq, error: &error }.write(out));
                if self.allows_gaps && step == Step::Add {
                    return Ok(true);
                }
                self.last -= 1;
                Some(PublishOutcome::New(self.stored))
            }
            Some(Ok(stored @ PublishOutcome::Duplicate(_))) => (step == Step::Commit)
                .then_some(if is_first_and_strict { stored } else { PublishOutcome::New(self.stored) }),
            Some(Ok(stored)) => {
                self.stored = stored.seq();
                (step == Step::Commit).then_some(stored)
            }
            None => (is_broken || step == Step::End).then_some(PublishOutcome::New(self.stored)),
        };
        if let Some(last) = &last {
            answers.send(|ack, out| {
                match last {
                    PublishOutcome::Duplicate(original) => ack.write_duplicate(out, original.0),
                    _ => ack.write_stored(out, last.seq().0),
                }
                PubAck::add_batch(out, asked.id, self.last);
            });
        } else if self.advance(batches) || step == Step::Ping {
            answers.send(|_, out| self.ack().write(out));
        }
        Ok(last.is_none())
    }

    fn ack(&self) -> FlowControl<'static> {
        FlowControl::Ack { seq: self.acked, msgs: self.flow }
    }

    /// Returns whether an ack is due, and then moves the flow towards the batch's share among `batches`.
    fn advance(&mut self, batches: usize) -> bool {
        let due = (self.last - self.acked) / u64::from(self.flow) * u64::from(self.flow);
        if due > 0 {
            let share = ((usize::from(FLOW_MAX) / batches) as u16).clamp(1, self.flow_max);
            (self.acked, self.flow) = (self.acked + due, share.clamp(self.flow / 2, self.flow * 2));
        }
        due > 0
    }
}

impl FastBatches {
    /// Puts off the expiry of the batch with this id, and returns whether there is one.
    pub fn renew(&mut self, id: &[u8], now: SteadyTime) -> bool {
        let Some(batch) = self.0.get_mut(id) else { return false };
        batch.expires_at = now.saturating_add(batch.timeout);
        true
    }

    /// Opens a batch for its first message, and returns when it expires.
    pub fn open(
        &mut self,
        cx: &Context,
        account: &JetStreamAccount,
        asked: &FastReply<'_>,
    ) -> Result<SteadyTime, CommandError> {
        let FastReply { id, flow_max, allows_gaps, seq, step } = *asked;
        refuse_if(seq != 1 || step == Step::Ping, ApiError::fast_id_unknown)?;
        let limits = account.effective_limits().batches;
        let ((stream_max, total_max), timeout) = (limits.fast_batches_max(), Nanos::from(limits.silence_max()));
        refuse_if(self.0.len() >= stream_max as usize, ApiError::fast_too_many)?;
        let _place = BatchShare::one(&cx.host.batch_usage().fast, total_max).ok_or_else(ApiError::fast_too_many)?;
        // A batch that shares the stream with others starts slowly.
        let flow = if self.0.is_empty() { flow_max.min(FLOW_MAX) } else { 1 };
        let progress = BatchProgress { last: 0, acked: 0, flow, flow_max, allows_gaps, stored: StreamSeq::NONE };
        let expires_at = cx.now.saturating_add(timeout);
        self.0.insert(id.into(), Fast { progress, timeout, expires_at, _place });
        Ok(expires_at)
    }

    /// Whether the stream is to store this message of an open batch.
    pub fn wants(&self, asked: &FastReply<'_>) -> bool {
        self.0[asked.id].progress.arrival_of(asked).has_message
    }

    /// Moves an open batch on, or ends it. `outcome` is that of storing the message, if the batch [wanted](Self::wants) it.
    pub fn handle_outcome(
        &mut self,
        asked: &FastReply<'_>,
        outcome: Option<Result<PublishOutcome, ApiError>>,
        answers: &mut Answers<'_>,
    ) -> Result<(), ApiError> {
        let batches = self.0.len();
        let batch = self.0.get_mut(asked.id).expect("the batch is open");
        let goes_on = batch.progress.follow(asked, outcome, batches, answers);
        if !matches!(goes_on, Ok(true)) {
            self.end(asked.id);
        }
        goes_on.map(drop)
    }

    pub fn end(&mut self, id: &[u8]) {
        self.0.remove(id);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Ends the batches whose publishers have fallen silent.
    pub fn expire(&mut self, now: SteadyTime) {
        self.0.retain(|_, batch| batch.expires_at > now);
    }

    pub fn next_expiry(&self) -> Option<SteadyTime> {
        self.0.values().map(|batch| batch.expires_at).min()
    }
}
