//! The messages that streams send. A stream's outputs leave in order, and none before the commit that it waits for.

use std::collections::VecDeque;

use super::address::Address;
use super::undelivered::{StoredSample, Undelivered};
use crate::base::ids::{AccountId, ConnAddr, StreamSeq};
use crate::base::time::SteadyTime;
use crate::metrics::{StreamWaits, Timing};
use crate::protocol::{Message, Shape};
use crate::store::CommitId;

/// A batch takes no further output once it holds this much.
const BATCH_BYTES_ENOUGH: usize = 60 << 10;
const SPARE_BATCHES_MAX: usize = 64;
const FIELDS_BYTES: usize = 25;

/// How an output travels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OutputKind {
    Publish,
    /// A publish that answers a request. If its commit fails, the requester is told so.
    Answer,
    /// A request for a stream that has gone, which goes to the API again.
    Resubmit,
    /// What became of a traced message. Its destination is that message's label.
    Trace,
    /// A publish whose reply subject gets the status 503 if nobody hears it.
    Request,
    /// A request from a mirror or a source to the API of its origin's account, which no client gets.
    ToOrigin,
}

pub struct Output<'a> {
    pub kind: OutputKind,
    /// The subject that the output is routed by. A delivery shows another: the one that it was stored under.
    pub destination: &'a [u8],
    pub message: Message<'a>,
}

/// An output before it is put together. Without a `subject`, it shows its destination.
#[derive(Clone, Copy, Default)]
pub struct Parts<'a> {
    pub destination: &'a [u8],
    pub subject: &'a [u8],
    pub reply: &'a [u8],
    pub headers: &'a [u8],
    pub payload: &'a [u8],
}

#[inline]
fn is_api(sender: ConnAddr) -> bool {
    sender == Address::of_api(sender.shard()).conn()
}

/// Outputs, end to end.
#[derive(Default)]
pub struct OutputBatch {
    /// The account in which all the outputs are published.
    pub account: AccountId,
    /// The stream that sends them, or the API.
    pub sender: ConnAddr,
    bytes: Vec<u8>,
    /// For each output that answers or delivers a sampled message: where the output ends, and the message's times.
    timings: Vec<(usize, Timing, StreamWaits)>,
}

impl OutputBatch {
    #[inline]
    fn push(&mut self, kind: OutputKind, Parts { destination, subject, reply, headers, payload }: Parts<'_>) -> usize {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(&[0; FIELDS_BYTES]);
        self.bytes.extend_from_slice(destination);
        self.bytes.extend_from_slice(subject);
        let tail_start = self.bytes.len();
        let Shape { reply_len, header_len, body_len } = Message::append_tail(reply, headers, payload, &mut self.bytes);
        let lens = [destination.len(), subject.len(), self.bytes.len() - tail_start].map(|len| len as u32);
        let fields = &mut self.bytes[start..start + FIELDS_BYTES];
        for (room, len) in fields.chunks_exact_mut(4).zip(lens.into_iter().chain([reply_len, header_len, body_len])) {
            room.copy_from_slice(&len.to_ne_bytes());
        }
        fields[FIELDS_BYTES - 1] = kind as u8;
        self.bytes.len() - start
    }

    /// The times of the message that this output answers or delivers, if that was sampled.
    #[inline]
    pub fn timing(&self, output: &Output<'_>) -> Option<(&Timing, StreamWaits)> {
        let end = output.message.tail.as_ptr_range().end.addr() - self.bytes.as_ptr().addr();
        let index = self.timings.binary_search_by_key(&end, |&(end, ..)| end).ok()?;
        Some((&self.timings[index].1, self.timings[index].2))
    }

    #[inline]
    pub fn outputs(&self) -> impl Iterator<Item = Output<'_>> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let (fields, kind) = rest.split_off(..FIELDS_BYTES)?.as_chunks();
            let [destination_len, subject_len, tail_len, reply_len, header_len, body_len] =
                std::array::from_fn(|index| u32::from_ne_bytes(fields[index]));
            let mut take = |len: u32| rest.split_off(..len as usize);
            let (destination, subject, tail) = (take(destination_len)?, take(subject_len)?, take(tail_len)?);
            let subject = if subject.is_empty() { destination } else { subject };
            let message = Message { subject, tail, shape: Shape { reply_len, header_len, body_len } };
            Some(Output {
                kind: [
                    OutputKind::Publish,
                    OutputKind::Answer,
                    OutputKind::Resubmit,
                    OutputKind::Trace,
                    OutputKind::Request,
                    OutputKind::ToOrigin,
                ][usize::from(kind[0])],
                destination,
                message,
            })
        })
    }
}

/// One shard's outputs that wait for nothing but their turn.
#[derive(Default)]
pub struct OutputQueue {
    /// The account of the stream or the request being handled, in which new outputs are published.
    pub account: AccountId,
    sender: ConnAddr,
    ready: VecDeque<OutputBatch>,
    ready_bytes: usize,
    /// The part of `ready_bytes` that the API has sent, as opposed to a stream.
    api_ready_bytes: usize,
    /// Deliveries that all the shard's streams hold back for a commit.
    held_delivery_bytes: usize,
    spare: Vec<OutputBatch>,
}

impl OutputQueue {
    /// The outputs from now on come from this stream, or from the API in this account.
    #[inline]
    pub fn speak_for(&mut self, sender: Address) {
        self.account = sender.account;
        self.sender = sender.conn();
    }

    #[inline]
    pub fn ready_bytes(&self) -> usize {
        self.ready_bytes
    }

    pub fn api_ready_bytes(&self) -> usize {
        self.api_ready_bytes
    }

    #[inline]
    pub fn held_delivery_bytes(&self) -> usize {
        self.held_delivery_bytes
    }

    /// An output with an empty destination is dropped, since it answers a message that had no reply subject.
    pub fn push(&mut self, kind: OutputKind, parts: Parts<'_>) {
        if parts.destination.is_empty() {
            return;
        }
        let is_own = |batch: &OutputBatch| batch.account == self.account && batch.sender == self.sender;
        if self.ready.back().is_none_or(|batch| batch.bytes.len() >= BATCH_BYTES_ENOUGH || !is_own(batch)) {
            let batch = self.empty_batch();
            self.ready.push_back(batch);
        }
        let len = self.ready.back_mut().expect("it has room").push(kind, parts);
        self.count_ready(self.sender, len);
    }

    #[inline]
    fn count_ready(&mut self, sender: ConnAddr, len: usize) {
        self.ready_bytes += len;
        if is_api(sender) {
            self.api_ready_bytes += len;
        }
    }

    fn empty_batch(&mut self) -> OutputBatch {
        OutputBatch { account: self.account, sender: self.sender, ..self.spare.pop().unwrap_or_default() }
    }

    /// The batch should come back through `recycle`.
    pub fn poll(&mut self) -> Option<OutputBatch> {
        let batch = self.ready.pop_front()?;
        self.ready_bytes -= batch.bytes.len();
        if is_api(batch.sender) {
            self.api_ready_bytes -= batch.bytes.len();
        }
        Some(batch)
    }

    pub fn recycle(&mut self, mut batch: OutputBatch) {
        if self.spare.len() < SPARE_BATCHES_MAX && batch.bytes.capacity() <= 4 * BATCH_BYTES_ENOUGH {
            batch.bytes.clear();
            batch.timings.clear();
            self.spare.push(batch);
        }
    }
}

struct Held {
    commit: CommitId,
    batch: OutputBatch,
    delivery_bytes: usize,
}

/// One stream's outputs. The stream takes no further command while it holds too many.
#[derive(Default)]
pub struct Outbox {
    held: VecDeque<Held>,
    bytes: usize,
    undelivered: Undelivered,
}

impl Outbox {
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// An output with an empty destination is dropped, since it answers a message that had no reply subject.
    #[inline]
    pub fn push(&mut self, outputs: &mut OutputQueue, commit: CommitId, kind: OutputKind, parts: Parts<'_>) {
        if parts.destination.is_empty() {
            return;
        }
        if self.held.back().is_none_or(|last| last.commit != commit || last.batch.bytes.len() >= BATCH_BYTES_ENOUGH) {
            self.held.push_back(Held { commit, batch: outputs.empty_batch(), delivery_bytes: 0 });
        }
        let last = self.held.back_mut().expect("it has room");
        let len = last.batch.push(kind, parts);
        self.bytes += len;
        if !parts.subject.is_empty() {
            last.delivery_bytes += len;
            outputs.held_delivery_bytes += len;
        }
    }

    /// Gives the timing to the last output, which has just been pushed.
    pub fn attach(&mut self, timing: &Timing, waits: StreamWaits) {
        if let Some(Held { batch, .. }) = self.held.back_mut() {
            batch.timings.push((batch.bytes.len(), *timing, waits));
        }
    }

    pub fn await_delivery(&mut self, sample: StoredSample) {
        self.undelivered.push(sample);
    }

    /// Call when the delivery of this message has just been pushed.
    #[inline]
    pub fn note_delivery(&mut self, now: SteadyTime, seq: StreamSeq) {
        if !self.undelivered.is_empty()
            && let Some((timing, waits)) = self.undelivered.take(now, seq)
        {
            self.attach(&timing, waits);
        }
    }

    #[inline]
    pub fn note_commit(&mut self, now: SteadyTime, committed: CommitId) {
        if !self.undelivered.is_empty() {
            self.undelivered.handle_commit(now, committed);
        }
    }

    fn pop_until(&mut self, outputs: &mut OutputQueue, durable: Option<CommitId>) -> Option<OutputBatch> {
        self.held.front().filter(|first| durable.is_none_or(|durable| first.commit <= durable))?;
        let Held { batch, delivery_bytes, .. } = self.held.pop_front()?;
        self.bytes -= batch.bytes.len();
        outputs.held_delivery_bytes -= delivery_bytes;
        Some(batch)
    }

    pub fn release(&mut self, outputs: &mut OutputQueue, durable: CommitId) {
        while let Some(batch) = self.pop_until(outputs, Some(durable)) {
            outputs.count_ready(batch.sender, batch.bytes.len());
            outputs.ready.push_back(batch);
        }
    }

    /// Drops what waits for a commit that will never come. Whoever awaits an answer gets `refusal` in its place.
    pub fn abandon(&mut self, outputs: &mut OutputQueue, refusal: &[u8]) {
        while let Some(batch) = self.pop_until(outputs, None) {
            for Output { kind, destination, message } in batch.outputs() {
                match kind {
                    OutputKind::Answer => {
                        outputs.push(OutputKind::Publish, Parts { destination, payload: refusal, ..Parts::default() })
                    }
                    OutputKind::Trace => outputs.retract_trace(destination, message.payload()),
                    OutputKind::Publish | OutputKind::Resubmit | OutputKind::Request | OutputKind::ToOrigin => {}
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::ShardId;
    use crate::jetstream::address::StreamSlot;

    #[test]
    fn a_streams_outputs_do_not_count_against_the_api() {
        let (mut outputs, api) = (OutputQueue::default(), Address::of_api(ShardId(0)));
        let parts = || Parts { destination: b"inbox", payload: b"answer", ..Parts::default() };
        outputs.speak_for(Address { slot: StreamSlot(0), ..api });
        outputs.push(OutputKind::Publish, parts());
        let len = outputs.ready_bytes();
        assert_eq!(outputs.api_ready_bytes(), 0);
        outputs.speak_for(api);
        outputs.push(OutputKind::Publish, parts());
        assert_eq!((outputs.ready_bytes(), outputs.api_ready_bytes()), (2 * len, len));
        while outputs.poll().is_some() {}
        assert_eq!(outputs.api_ready_bytes(), 0);
    }
}
