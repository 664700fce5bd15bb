//! Fast batches: each message is stored as it comes, and one ack stands for many. An ack leaves once all that it stands
//! for is durable. A gap or a refusal ends the batch, unless its publisher allows gaps.

use super::Producer;
use super::batch_share::BatchShare;
use super::publish::PublishOutcome;
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SteadyTime};
use crate::jetstream::api::message::batch::{self, FastReply, FlowControl, ID_BYTES_MAX, Step};
use crate::jetstream::api::message::headers;
use crate::jetstream::api::{ApiError, PubAck};
use crate::jetstream::context::Context;
use crate::jetstream::stream::Stream;
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::store::Content;

/// Messages between two acks, which a stream's batches share.
const FLOW_MAX: u16 = 500;

pub struct Fast {
    progress: BatchProgress,
    timeout: Nanos,
    pub expires_at: SteadyTime,
    _place: BatchShare,
}

/// How far a batch has come. Its sequences are the publisher's, but for `stored`.
#[derive(Clone, Copy)]
struct BatchProgress {
    last: u64,
    acked: u64,
    flow: u16,
    flow_max: u16,
    allows_gaps: bool,
    stored: StreamSeq,
}

impl BatchProgress {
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

impl Stream {
    pub(super) fn take_fast(
        &mut self,
        cx: &mut Context,
        reply: &[u8],
        content: Content<'_>,
    ) -> Result<(), CommandError> {
        let asked = FastReply::parse(reply).ok_or_else(ApiError::fast_pattern_invalid)?;
        refuse_if(asked.id.len() > ID_BYTES_MAX, ApiError::fast_id_invalid)?;
        let mut progress = match self.batches.fast.get_mut(asked.id) {
            Some(batch) => {
                batch.expires_at = cx.now.saturating_add(batch.timeout);
                batch.progress
            }
            None => self.open_fast(cx, &asked)?,
        };
        match self.follow_fast(cx, reply, &asked, &mut progress, content) {
            Err(CommandError::Wait) => Err(CommandError::Wait),
            Ok(true) => {
                self.batches.fast.get_mut(asked.id).expect("it is open").progress = progress;
                Ok(())
            }
            ended => {
                self.batches.fast.remove(asked.id);
                ended.map(drop)
            }
        }
    }

    fn open_fast(&mut self, cx: &Context, asked: &FastReply<'_>) -> Result<BatchProgress, CommandError> {
        let FastReply { id, flow_max, allows_gaps, seq, step } = *asked;
        refuse_if(seq != 1 || step == Step::Ping, ApiError::fast_id_unknown)?;
        let limits = self.js_account.effective_limits().batches;
        let ((stream_max, total_max), timeout) = (limits.fast_batches_max(), Nanos::from(limits.silence_max()));
        refuse_if(self.batches.fast.len() >= stream_max as usize, ApiError::fast_too_many)?;
        let _place = BatchShare::one(&cx.host.batch_usage().fast, total_max).ok_or_else(ApiError::fast_too_many)?;
        // A batch that shares the stream with others starts slowly.
        let flow = if self.batches.fast.is_empty() { flow_max.min(FLOW_MAX) } else { 1 };
        let progress = BatchProgress { last: 0, acked: 0, flow, flow_max, allows_gaps, stored: StreamSeq::NONE };
        let expires_at = cx.now.saturating_add(timeout);
        self.batches.fast.insert(id.into(), Fast { progress, timeout, expires_at, _place });
        self.batches.expire_by(expires_at);
        Ok(progress)
    }

    /// Returns whether the batch goes on. It says nothing before its last wait.
    fn follow_fast(
        &mut self,
        cx: &mut Context,
        reply: &[u8],
        asked: &FastReply<'_>,
        progress: &mut BatchProgress,
        content: Content<'_>,
    ) -> Result<bool, CommandError> {
        let asks_for_level = batch::asks_for_level(content.headers)?;
        // A ping names the last message that was sent, and not the next.
        let (due, step) = (progress.last + 1, asked.step);
        let seq = if step == Step::Ping { (asked.seq + 1).max(due) } else { asked.seq };
        let is_broken = seq < due || seq > due && !progress.allows_gaps;
        let has_message = !is_broken && matches!(step, Step::Add | Step::Commit);
        let outcome = match has_message.then(|| self.store_fast(cx, content, asks_for_level)) {
            Some(Err(CommandError::Wait)) => return Err(CommandError::Wait),
            Some(Err(CommandError::Refused(error))) => Some(Err(error)),
            Some(Ok(stored)) => Some(Ok(stored)),
            None => None,
        };

        if seq != due {
            self.answer_publisher(cx, reply, |_, out| FlowControl::Gap { last_seq: due, seq }.write(out));
        }
        if !is_broken {
            progress.last = if has_message { seq } else { seq - 1 };
        }
        if seq == 1 && step == Step::Add && has_message {
            self.answer_publisher(cx, reply, |_, out| progress.ack().write(out));
        }
        let is_first_and_strict = seq == 1 && !progress.allows_gaps;
        let last = match outcome {
            Some(Err(error)) if is_first_and_strict => return Err(error.into()),
            Some(Err(error)) => {
                self.answer_publisher(cx, reply, |_, out| FlowControl::Err { seq, error: &error }.write(out));
                if progress.allows_gaps && step == Step::Add {
                    return Ok(true);
                }
                progress.last -= 1;
                Some(PublishOutcome::New(progress.stored))
            }
            Some(Ok(stored @ PublishOutcome::Duplicate(_))) => (step == Step::Commit)
                .then_some(if is_first_and_strict { stored } else { PublishOutcome::New(progress.stored) }),
            Some(Ok(stored)) => {
                progress.stored = stored.seq();
                (step == Step::Commit).then_some(stored)
            }
            None => (is_broken || step == Step::End).then_some(PublishOutcome::New(progress.stored)),
        };
        if let Some(last) = &last {
            self.answer_publisher(cx, reply, |ack, out| {
                match last {
                    PublishOutcome::Duplicate(original) => ack.write_duplicate(out, original.0),
                    _ => ack.write_stored(out, last.seq().0),
                }
                PubAck::add_batch(out, asked.id, progress.last);
            });
        } else if progress.advance(self.batches.fast.len()) || step == Step::Ping {
            self.answer_publisher(cx, reply, |_, out| progress.ack().write(out));
        }
        Ok(last.is_none())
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
}
