//! Pulls from a consumer in batches and acknowledges each message. It accepts only the next message, on its subject, or
//! any later one that no other reader of the consumer has had. The consumer is done only when its ack floor has reached
//! the last one.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;

use super::Stream;
use super::admin::consumer_name;
use super::requests::Order;
use crate::base::text::printable;
use crate::protocol::server_op::Message;
use crate::tools::bench::load::flow::Purpose;
use crate::tools::bench::load::receipts::Membership;
use crate::tools::bench::load::role::subscriber::Receiver;
use crate::tools::bench::load::role::{Context, Role};
use crate::tools::bench::load::subjects::Rows;
use crate::tools::bench::load::{Fault, stamp};
use crate::tools::bench::scenario::{Kind, Scenario};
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

/// The consumer that a connection pulls from.
pub struct Consumer<'a> {
    pub stream: &'a Stream,
    /// Among those of its stream.
    pub number: u32,
    /// Present if it has other readers.
    pub membership: Option<Membership>,
    /// The first reader watches the ack floor.
    pub is_first_member: bool,
}

/// Asks for a consumer's ack floor once everything has been received, until that has reached the last message.
struct FloorWatch {
    inquiry: String,
    reply: String,
    seq: u64,
    /// When the server last reported a higher one.
    rose_ns: Option<u64>,
    /// When to ask again; never, while a question is open.
    ask_ns: u64,
    timeout_ns: u64,
}

impl FloorWatch {
    fn handle_info(&mut self, message: &Message, total: u64, now_ns: u64) -> Result<(), Fault> {
        let info = message.answer().and_then(parse_answer::<ConsumerInfo>);
        let info = info.map_err(|source| Fault::Api { action: "read the consumer's state", source })?;
        let floor = info.ack_floor.stream_seq;
        if floor > self.seq {
            self.rose_ns = Some(now_ns);
        }
        if info.delivered.consumer_seq != total {
            return Err(Fault::Deliveries { expected: total, got: info.delivered.consumer_seq });
        }
        if floor > total || now_ns > *self.rose_ns.get_or_insert(now_ns) + self.timeout_ns {
            return Err(Fault::AckFloor { expected: total, got: floor });
        }
        (self.seq, self.ask_ns) = (floor, now_ns + INQUIRY_GAP_NS);
        Ok(())
    }
}

/// How every delivery is spelled around its subject, its reply subject and its payload.
struct Spelling {
    op: String,
    /// The lengths, and the headers.
    line_end: Vec<u8>,
    size: usize,
}

pub struct Puller {
    receiver: Receiver,
    consumer: u32,
    membership: Option<Membership>,
    subjects: Arc<Rows>,
    /// Present if the next delivery can be foretold: all have one size, and all come here.
    spelling: Option<Spelling>,
    /// A pull request, up to its length.
    pull_head: String,
    batch: u64,
    /// The most messages that may be asked for and not yet received.
    window: u64,
    requested: u64,
    received: u64,
    /// The acknowledgements and pulls of one read, which go out in one write.
    replies: Vec<u8>,
    floor: Option<FloorWatch>,
    is_task: bool,
}

impl Puller {
    /// Messages and answers come to `INBOX.*`, with sid 1.
    pub fn new(scenario: &Scenario, consumer: Consumer, receiver: Receiver, inbox: &str, timeout: Duration) -> Self {
        let (name, body) =
            (format!("{}.{}", consumer.stream.name, consumer_name(consumer.number)), &receiver.flow.body);
        let spelling = body.fixed_size().filter(|_| consumer.membership.is_none()).map(|size| {
            let mut line_end = Vec::new();
            body.push_lengths(&mut line_end, size);
            line_end.extend_from_slice(body.headers());
            Spelling { op: format!("{}MSG ", body.op_prefix()), line_end, size }
        });
        let floor = consumer.is_first_member.then(|| FloorWatch {
            inquiry: format!("PUB $JS.API.CONSUMER.INFO.{name} {inbox}.info 0\r\n\r\n"),
            reply: format!("{inbox}.info"),
            seq: 0,
            rose_ns: None,
            ask_ns: 0,
            timeout_ns: timeout.as_nanos() as u64,
        });
        Self {
            receiver,
            consumer: consumer.number,
            membership: consumer.membership,
            subjects: Arc::clone(&consumer.stream.subjects),
            spelling,
            pull_head: format!("PUB $JS.API.CONSUMER.MSG.NEXT.{name} {inbox}.pull"),
            batch: scenario.batch,
            window: scenario.batch * scenario.pulls,
            requested: 0,
            received: 0,
            replies: Vec::new(),
            floor,
            is_task: scenario.kind == Kind::Consume,
        }
    }

    #[inline(always)]
    fn subject(&self, seq: u64) -> &[u8] {
        self.subjects.get(Order::Rotation.index(seq, self.subjects.count()))
    }

    /// The consumer's readers have had every message up to this one.
    fn read_until(&self) -> u64 {
        self.receiver.flow.awaited(self.consumer)
    }

    /// How many messages the stream got in all, once the consumer's readers have had them.
    fn total_read(&self) -> Option<u64> {
        self.receiver.flow.total().filter(|&total| self.read_until() >= total)
    }

    /// The reply subject, the payload and the length of the frame that `input` starts with, if it is the next message.
    #[inline(always)]
    fn match_next<'a>(&self, input: &'a [u8]) -> Option<(&'a [u8], &'a [u8], usize)> {
        let (Spelling { op, line_end, size }, seq) = (self.spelling.as_ref()?, self.received + 1);
        let rest = input.strip_prefix(op.as_bytes())?.strip_prefix(self.subject(seq))?.strip_prefix(b" 1 ")?;
        let (reply, rest) = rest.split_at(memchr::memchr2(b' ', b'\n', rest)?);
        let (payload, rest) = rest.strip_prefix(&line_end[..])?.split_at_checked(*size)?;
        let len = input.len() - rest.strip_prefix(b"\r\n")?.len();
        (reply.starts_with(ACK_PREFIX) && stamp::seq(payload) == Some(seq)).then_some((reply, payload, len))
    }

    #[inline(always)]
    fn acknowledge(&mut self, reply: &[u8]) {
        self.replies.extend_from_slice(b"PUB ");
        self.replies.extend_from_slice(reply);
        self.replies.extend_from_slice(b" 4\r\n+ACK\r\n");
        self.received += 1;
    }

    /// Sends the acknowledgements that wait and the pulls that fit the window, and returns whether there were any.
    fn send_replies(&mut self, cx: &mut Context) -> Result<bool, Fault> {
        let total = self.receiver.flow.total().unwrap_or(u64::MAX);
        while self.requested < total && self.requested + self.batch <= self.received + self.window {
            let batch = self.batch.min(total - self.requested);
            let (mut count, mut len) = (itoa::Buffer::new(), itoa::Buffer::new());
            let body = ["{\"batch\":", count.format(batch), "}"];
            let line = [&self.pull_head, " ", len.format(body.map(str::len).iter().sum::<usize>()), "\r\n"];
            line.iter().chain(&body).chain(&["\r\n"]).for_each(|part| self.replies.extend_from_slice(part.as_bytes()));
            self.requested += batch;
        }
        if self.replies.is_empty() {
            return Ok(false);
        }
        cx.output.send(&self.replies)?;
        self.replies.clear();
        Ok(true)
    }

    /// Returns the sequence of a delivery that may come now.
    fn check_order(&mut self, payload: &[u8]) -> Result<u64, Fault> {
        let (stamped, oldest) = (stamp::read_seq(payload), self.read_until() + 1);
        let Some(membership) = &mut self.membership else {
            return Fault::check_order(self.received + 1, stamped).map(|()| self.received + 1);
        };
        let seq = stamped.filter(|&seq| seq > 0).ok_or(Fault::Damaged { expected: oldest, part: "payload" })?;
        membership.take(seq).map(|()| seq)
    }
}

impl Role for Puller {
    fn is_source(&self) -> bool {
        true
    }

    fn is_task(&self) -> bool {
        self.is_task
    }

    fn tick(&mut self, cx: &mut Context) -> Result<bool, Fault> {
        if let Some((total, floor)) = self.total_read().zip(self.floor.as_mut())
            && floor.seq < total
            && cx.clock.now_ns() >= floor.ask_ns
        {
            self.replies.extend_from_slice(floor.inquiry.as_bytes());
            floor.ask_ns = u64::MAX;
        }
        self.send_replies(cx)
    }

    fn take_expected(&mut self, input: &[u8], cx: &mut Context) -> usize {
        let is_timed = self.spelling.is_some() && self.receiver.flow.purpose == Purpose::Timed;
        let (received_ns, before, mut used) = (is_timed.then(|| cx.clock.now_ns()), self.received, 0);
        while self.received < self.requested
            && let Some((reply, payload, len)) = self.match_next(&input[used..])
        {
            if let Some(received_ns) = received_ns {
                self.receiver.time(self.received, payload, received_ns, cx.tally);
            }
            self.acknowledge(reply);
            used += len;
        }
        self.receiver.count((self.received - before) as usize, cx.tally);
        used
    }

    fn handle_message(&mut self, message: &Message, cx: &mut Context) -> Result<(), Fault> {
        if let Some((total, floor)) = self.total_read().zip(self.floor.as_mut())
            && message.subject == floor.reply.as_bytes()
        {
            return floor.handle_info(message, total, cx.clock.now_ns());
        }
        let payload = message.answer().map_err(|source| Fault::Api { action: "pull messages", source })?;
        let seq = self.check_order(payload)?;
        self.receiver.flow.body.check(seq, message)?;
        Fault::check_part(message.subject == self.subject(seq), seq, "subject")?;
        if self.received == self.requested {
            return Err(Fault::Stray(printable(message.subject)));
        }
        let reply = message.reply.unwrap_or_default();
        Fault::check_part(reply.starts_with(ACK_PREFIX), seq, "reply subject")?;
        self.receiver.accept(seq - 1, payload, cx);
        self.acknowledge(reply);
        Ok(())
    }

    fn end_read(&mut self, cx: &mut Context) -> Result<(), Fault> {
        let report = |read_until| self.receiver.flow.set_awaited(self.consumer, read_until);
        match &mut self.membership {
            Some(membership) => membership.end_read(|seq| seq + 1, |oldest| report(oldest - 1))?,
            None => report(self.received),
        }
        self.send_replies(cx).map(drop)
    }

    fn outstanding(&self) -> Option<Fault> {
        let Some(total) = self.total_read() else { return Some(Fault::Missing { expected: self.read_until() + 1 }) };
        self.floor.as_ref().is_some_and(|floor| floor.seq < total).then_some(Fault::Stalled)
    }
}
