//! Pulls a whole stream in batches and acknowledges each message. It accepts only the next message, on its subject, and
//! is done only when the consumer's ack floor has reached the last one.

use std::time::Duration;

use serde::Deserialize;

use super::admin::CONSUMER;
use super::{Stream, frames};
use crate::base::text::printable;
use crate::protocol::server_op::Message;
use crate::tools::bench::load::role::{Context, Role};
use crate::tools::bench::load::subjects::Rows;
use crate::tools::bench::load::{Fault, stamp};
use crate::tools::client::parse_answer;

/// The pause between questions about the ack floor: short beside a run, and long enough to let the server work.
const INQUIRY_GAP_NS: u64 = 250_000;
const ACK_PREFIX: &[u8] = b"$JS.ACK.";

#[derive(Deserialize)]
struct ConsumerInfo {
    delivered: Position,
    ack_floor: Position,
}

#[derive(Deserialize)]
struct Position {
    consumer_seq: u64,
    stream_seq: u64,
}

/// What is known of the ack floor, once everything has been received.
#[derive(Default)]
struct Floor {
    seq: u64,
    /// When the server last reported a higher one.
    rose_ns: Option<u64>,
    /// When to ask again; never, while a question is open.
    ask_ns: u64,
}

pub struct Puller {
    subjects: Rows,
    size: usize,
    /// What follows the reply subject in a delivery's control line.
    line_end: Vec<u8>,
    /// A pull request, up to its length.
    pull_head: String,
    inquiry: String,
    inquiry_reply: String,
    batch: u64,
    /// The most messages that may be asked for and not yet received.
    window: u64,
    total: u64,
    requested: u64,
    received: u64,
    /// The acknowledgements and pulls of one read, which go out in one write.
    replies: Vec<u8>,
    floor: Floor,
    timeout_ns: u64,
}

impl Puller {
    /// Messages and answers come to `INBOX.*`, with sid 1.
    pub fn new(stream: &Stream, inbox: &str, timeout: Duration) -> Self {
        let (scenario, name) = (stream.scenario, &stream.name);
        Self {
            subjects: stream.subjects(),
            size: scenario.size.0,
            line_end: format!(" {}\r\n", scenario.size.0).into_bytes(),
            pull_head: format!("PUB $JS.API.CONSUMER.MSG.NEXT.{name}.{CONSUMER} {inbox}.pull"),
            inquiry: format!("PUB $JS.API.CONSUMER.INFO.{name}.{CONSUMER} {inbox}.info 0\r\n\r\n"),
            inquiry_reply: format!("{inbox}.info"),
            batch: scenario.batch,
            window: scenario.batch * scenario.pulls,
            total: stream.stored,
            requested: 0,
            received: 0,
            replies: Vec::new(),
            floor: Floor::default(),
            timeout_ns: timeout.as_nanos() as u64,
        }
    }

    /// The reply subject and the length of the frame that `input` starts with, if it is the next message.
    #[inline(always)]
    fn match_next<'a>(&self, input: &'a [u8]) -> Option<(&'a [u8], usize)> {
        let seq = self.received + 1;
        let rest = input.strip_prefix(b"MSG ")?.strip_prefix(frames::subject(&self.subjects, seq))?;
        let rest = rest.strip_prefix(b" 1 ")?;
        let (reply, rest) = rest.split_at(memchr::memchr2(b' ', b'\n', rest)?);
        let (payload, rest) = rest.strip_prefix(&self.line_end[..])?.split_at_checked(self.size)?;
        let rest = rest.strip_prefix(b"\r\n")?;
        (reply.starts_with(ACK_PREFIX) && stamp::seq(payload) == Some(seq)).then_some((reply, input.len() - rest.len()))
    }

    #[inline(always)]
    fn acknowledge(&mut self, reply: &[u8], cx: &mut Context) {
        self.replies.extend_from_slice(b"PUB ");
        self.replies.extend_from_slice(reply);
        self.replies.extend_from_slice(b" 4\r\n+ACK\r\n");
        self.received += 1;
        cx.tally.counts.delivered += 1;
    }

    /// Sends the acknowledgements that wait and the pulls that fit the window, and returns whether there were any.
    fn send_replies(&mut self, cx: &mut Context) -> Result<bool, Fault> {
        while self.requested < self.total && self.requested + self.batch <= self.received + self.window {
            let batch = self.batch.min(self.total - self.requested);
            let (mut count, mut len) = (itoa::Buffer::new(), itoa::Buffer::new());
            let body = ["{\"batch\":", count.format(batch), "}"];
            let line = [&self.pull_head, " ", len.format(body.map(str::len).iter().sum::<usize>()), "\r\n"];
            line.iter().chain(&body).chain(&["\r\n"]).for_each(|part| self.replies.extend_from_slice(part.as_bytes()));
            self.requested += batch;
        }
        let any = !self.replies.is_empty();
        cx.output.send(&self.replies)?;
        self.replies.clear();
        Ok(any)
    }

    fn handle_info(&mut self, message: &Message, now_ns: u64) -> Result<(), Fault> {
        let info = message.answer().and_then(parse_answer::<ConsumerInfo>);
        let info = info.map_err(|source| Fault::Api { action: "read the consumer's state", source })?;
        let (floor, total) = (info.ack_floor.stream_seq, self.total);
        if floor > self.floor.seq {
            self.floor.rose_ns = Some(now_ns);
        }
        if info.delivered.consumer_seq != total {
            return Err(Fault::Deliveries { expected: total, got: info.delivered.consumer_seq });
        }
        if floor > total || now_ns > *self.floor.rose_ns.get_or_insert(now_ns) + self.timeout_ns {
            return Err(Fault::AckFloor { expected: total, got: floor });
        }
        (self.floor.seq, self.floor.ask_ns) = (floor, now_ns + INQUIRY_GAP_NS);
        Ok(())
    }
}

impl Role for Puller {
    fn is_source(&self) -> bool {
        true
    }

    fn is_task(&self) -> bool {
        true
    }

    fn tick(&mut self, cx: &mut Context) -> Result<bool, Fault> {
        if self.received == self.total && self.floor.seq < self.total && cx.clock.now_ns() >= self.floor.ask_ns {
            self.replies.extend_from_slice(self.inquiry.as_bytes());
            self.floor.ask_ns = u64::MAX;
        }
        self.send_replies(cx)
    }

    fn take_expected(&mut self, input: &[u8], cx: &mut Context) -> usize {
        let mut used = 0;
        while self.received < self.requested
            && let Some((reply, len)) = self.match_next(&input[used..])
        {
            self.acknowledge(reply, cx);
            used += len;
        }
        used
    }

    fn handle_message(&mut self, message: &Message, cx: &mut Context) -> Result<(), Fault> {
        if message.subject == self.inquiry_reply.as_bytes() {
            return self.handle_info(message, cx.clock.now_ns());
        }
        let payload = message.answer().map_err(|source| Fault::Api { action: "pull messages", source })?;
        let expected = self.received + 1;
        let require = |holds: bool, part| if holds { Ok(()) } else { Err(Fault::Damaged { expected, part }) };
        require(payload.len() == self.size, "size")?;
        Fault::check_order(expected, stamp::seq(payload))?;
        require(message.subject == frames::subject(&self.subjects, expected), "subject")?;
        if expected > self.requested {
            return Err(Fault::Stray(printable(message.subject)));
        }
        let reply = message.reply.unwrap_or_default();
        require(reply.starts_with(ACK_PREFIX), "reply subject")?;
        self.acknowledge(reply, cx);
        Ok(())
    }

    fn end_read(&mut self, cx: &mut Context) -> Result<(), Fault> {
        self.send_replies(cx).map(drop)
    }

    fn outstanding(&self) -> Option<Fault> {
        if self.received < self.total {
            return Some(Fault::Missing { expected: self.received + 1 });
        }
        (self.floor.seq < self.total).then_some(Fault::Stalled)
    }
}
