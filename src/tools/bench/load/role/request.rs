//! Request and reply. As the official clients do, a requester gives each request a new reply subject under one wildcard
//! subscription. It keeps one request in flight, or sends on a schedule. Responders echo the headers and the payload.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::{Context, Role};
use crate::base::text::printable;
use crate::protocol::server_op::Message;
use crate::tools::bench::load::body::Body;
use crate::tools::bench::load::frames::{Frames, TOKEN_BYTES, token};
use crate::tools::bench::load::pacer::Pacer;
use crate::tools::bench::load::receipts::Receipts;
use crate::tools::bench::load::tally::Sample;
use crate::tools::bench::load::{Fault, stamp};

/// One connection's requests, numbered from 0, and what their replies must look like.
pub struct Requests {
    frames: Frames,
    body: Arc<Body>,
    /// A reply subject without its token, and where that token lies in a frame.
    reply_prefix: Vec<u8>,
    token: Range<usize>,
    sent: u64,
}

impl Requests {
    /// Replies come to `INBOX.*`.
    pub fn new(subject: &str, inbox: &str, body: Arc<Body>, in_flight: u64) -> Self {
        let line = format!("{}PUB {subject} {inbox}.{}", body.op_prefix(), "0".repeat(TOKEN_BYTES)).into_bytes();
        let token = line.len() - TOKEN_BYTES..line.len();
        let frames = Frames::new(line, Arc::clone(&body), in_flight);
        Self { frames, body, reply_prefix: format!("{inbox}.").into_bytes(), token, sent: 0 }
    }

    fn send(&mut self, count: u64, cx: &mut Context) -> Result<(), Fault> {
        let frames = self.frames.fill(self.sent, count, |seq, head, payload| {
            head[self.token.clone()].copy_from_slice(&token(seq));
            stamp::put_seq(payload, seq);
        });
        self.sent += count;
        Ok(cx.output.send(frames)?)
    }

    /// Checks and counts the reply that says it is to request `seq`.
    fn accept(&self, seq: u64, reply: &Message, cx: &mut Context) -> Result<(), Fault> {
        if seq >= self.sent {
            return Err(Fault::Stray(printable(reply.subject)));
        }
        self.body.check(seq, reply)?;
        Fault::check_part(reply.subject.strip_prefix(&self.reply_prefix[..]) == Some(&token(seq)), seq, "subject")?;
        // A reply proves that its request was delivered too.
        cx.tally.counts.delivered += 2;
        Ok(())
    }
}

/// The request that a reply says it is to.
fn seq_of(reply: &Message, expected: u64) -> Result<u64, Fault> {
    let payload = reply.answer().map_err(|source| Fault::Api { action: "get a reply", source })?;
    stamp::read_seq(payload).ok_or(Fault::Damaged { expected, part: "payload" })
}

/// Sends a request for each reply.
pub struct Requester {
    requests: Requests,
    answered: u64,
    is_stopped: bool,
}

impl Requester {
    pub fn new(requests: Requests) -> Self {
        Self { requests, answered: 0, is_stopped: false }
    }
}

impl Role for Requester {
    fn start(&mut self, cx: &mut Context) -> Result<(), Fault> {
        self.requests.send(1, cx)
    }

    fn stop(&mut self) {
        self.is_stopped = true;
    }

    fn handle_message(&mut self, message: &Message, cx: &mut Context) -> Result<(), Fault> {
        Fault::check_order(self.answered, Some(seq_of(message, self.answered)?))?;
        self.requests.accept(self.answered, message, cx)?;
        self.answered += 1;
        if self.is_stopped { Ok(()) } else { self.requests.send(1, cx) }
    }

    fn outstanding(&self) -> Option<Fault> {
        (self.answered < self.requests.sent).then_some(Fault::Missing { expected: self.answered })
    }
}

/// Sends requests as they fall due, and times each to its reply. Several responders' replies may come in any order.
pub struct TimedRequester {
    index: u32,
    requests: Requests,
    pacer: Pacer,
    window_msgs: u64,
    receipts: Receipts,
    /// When each request was due and sent, from the oldest that awaits its reply. At most `window_msgs`.
    times_ns: VecDeque<(u64, u64)>,
}

impl TimedRequester {
    pub fn new(index: u32, requests: Requests, pacer: Pacer, window_msgs: u64) -> Self {
        let times_ns = VecDeque::with_capacity(requests.frames.capacity() as usize);
        Self { index, requests, pacer, window_msgs, receipts: Receipts::new(0, window_msgs), times_ns }
    }
}

impl Role for TimedRequester {
    fn is_source(&self) -> bool {
        true
    }

    fn wake_ns(&self) -> u64 {
        self.pacer.wake_ns()
    }

    fn tick(&mut self, cx: &mut Context) -> Result<bool, Fault> {
        let (waiting, now_ns) = (self.times_ns.len(), cx.clock.now_ns());
        let room = (self.window_msgs - waiting as u64).min(self.requests.frames.capacity());
        let room = if cx.output.is_drained() { room } else { 0 };
        self.pacer.release(now_ns, room, cx.tally, |due_ns| self.times_ns.push_back((due_ns, now_ns)));
        let count = self.times_ns.len() - waiting;
        self.requests.send(count as u64, cx)?;
        Ok(count > 0)
    }

    fn handle_message(&mut self, message: &Message, cx: &mut Context) -> Result<(), Fault> {
        let (received_ns, oldest) = (cx.clock.now_ns(), self.receipts.oldest_awaited());
        let seq = seq_of(message, oldest)?;
        self.requests.accept(seq, message, cx)?;
        self.receipts.record(seq, |seq| seq + 1)?;
        let (due_ns, sent_ns) = self.times_ns[(seq - oldest) as usize];
        self.times_ns.drain(..(self.receipts.oldest_awaited() - oldest) as usize);
        let (subscriber, reply_seq) = stamp::responder(message.payload);
        cx.tally.record(Sample { publisher: self.index, subscriber, seq, reply_seq, due_ns, sent_ns, received_ns });
        Ok(())
    }

    fn outstanding(&self) -> Option<Fault> {
        let missing =
            (!self.times_ns.is_empty()).then_some(Fault::Missing { expected: self.receipts.oldest_awaited() });
        missing.or((!self.pacer.is_finished()).then_some(Fault::Stalled))
    }
}

pub struct Responder {
    index: u32,
    replied: u64,
    /// The replies to one read, which go out in one write.
    replies: Vec<u8>,
}

impl Responder {
    pub fn new(index: u32) -> Self {
        Self { index, replied: 0, replies: Vec::new() }
    }
}

impl Role for Responder {
    fn is_receiver(&self) -> bool {
        false
    }

    fn handle_message(&mut self, message: &Message, cx: &mut Context) -> Result<(), Fault> {
        let Message { headers, payload, .. } = *message;
        let reply = message.reply.ok_or_else(|| Fault::Stray(printable(message.subject)))?;
        let (mut digits, out) = (itoa::Buffer::new(), &mut self.replies);
        if headers.is_empty() {
            [b"PUB ", reply, b" "].into_iter().for_each(|part| out.extend_from_slice(part));
        } else {
            let headers_len = digits.format(headers.len()).as_bytes();
            [b"HPUB ", reply, b" ", headers_len, b" "].into_iter().for_each(|part| out.extend_from_slice(part));
        }
        let total_len = digits.format(headers.len() + payload.len()).as_bytes();
        [total_len, b"\r\n", headers, payload].into_iter().for_each(|part| out.extend_from_slice(part));
        if cx.tally.is_timed() && payload.len() >= stamp::TIMED_STAMP_BYTES {
            let payload_at = out.len() - payload.len();
            stamp::put_responder(&mut out[payload_at..], self.index, self.replied);
        }
        out.extend_from_slice(b"\r\n");
        self.replied += 1;
        Ok(())
    }

    fn end_read(&mut self, cx: &mut Context) -> Result<(), Fault> {
        cx.output.send(&self.replies)?;
        self.replies.clear();
        Ok(())
    }
}
