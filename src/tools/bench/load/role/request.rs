//! Request and reply. Each requester keeps one request in flight and, as the official clients do, gives each a new
//! reply subject under one wildcard subscription. Responders echo the payload.

use std::ops::Range;

use super::{Context, Role};
use crate::base::text::printable;
use crate::protocol::server_op::Message;
use crate::tools::bench::load::{Fault, stamp};

/// Hex digits in the last token of a reply subject.
const TOKEN_BYTES: usize = 8;

pub struct Requester {
    frame: Vec<u8>,
    /// Where the reply subject and the payload lie in `frame`.
    reply: Range<usize>,
    payload: Range<usize>,
    /// The request in flight, or the next one after the run's end.
    seq: u64,
    stopped: bool,
    in_flight: bool,
}

impl Requester {
    /// Replies come to `INBOX.*`.
    pub fn new(subject: &str, inbox: &str, size: usize) -> Self {
        let head = format!("PUB {subject} ");
        let reply = format!("{inbox}.{}", "0".repeat(TOKEN_BYTES));
        let line = format!("{head}{reply} {size}\r\n");
        Self {
            frame: stamp::frame(line.as_bytes(), size),
            reply: head.len()..head.len() + reply.len(),
            payload: line.len()..line.len() + size,
            seq: 0,
            stopped: false,
            in_flight: false,
        }
    }

    fn send(&mut self, cx: &mut Context) -> Result<(), Fault> {
        let token = &mut self.frame[self.reply.end - TOKEN_BYTES..self.reply.end];
        for (place, digit) in token.iter_mut().rev().enumerate() {
            *digit = b"0123456789abcdef"[(self.seq >> (4 * place)) as usize & 15];
        }
        stamp::put_seq(&mut self.frame[self.payload.clone()], self.seq);
        self.in_flight = true;
        Ok(cx.output.send(&self.frame)?)
    }
}

impl Role for Requester {
    fn start(&mut self, cx: &mut Context) -> Result<(), Fault> {
        self.send(cx)
    }

    fn stop(&mut self) {
        self.stopped = true;
    }

    fn handle_message(&mut self, message: &Message, cx: &mut Context) -> Result<(), Fault> {
        let expected = self.seq;
        if message.payload.len() != self.payload.len() {
            return Err(Fault::Damaged { expected, part: "size" });
        }
        Fault::check_order(expected, stamp::seq(message.payload))?;
        if message.subject != &self.frame[self.reply.clone()] {
            return Err(Fault::Damaged { expected, part: "subject" });
        }
        // A reply proves that its request was delivered too.
        cx.tally.counts.delivered += 2;
        self.seq += 1;
        self.in_flight = false;
        if self.stopped { Ok(()) } else { self.send(cx) }
    }

    fn outstanding(&self) -> Option<Fault> {
        self.in_flight.then_some(Fault::Missing { expected: self.seq })
    }
}

#[derive(Default)]
pub struct Responder {
    /// The replies to one read, which go out in one write.
    replies: Vec<u8>,
}

impl Role for Responder {
    fn handle_message(&mut self, message: &Message, _cx: &mut Context) -> Result<(), Fault> {
        let reply = message.reply.ok_or_else(|| Fault::Stray(printable(message.subject)))?;
        let mut digits = itoa::Buffer::new();
        let size = digits.format(message.payload.len()).as_bytes();
        for part in [b"PUB ", reply, b" ", size, b"\r\n", message.payload, b"\r\n"] {
            self.replies.extend_from_slice(part);
        }
        Ok(())
    }

    fn end_read(&mut self, cx: &mut Context) -> Result<(), Fault> {
        cx.output.send(&self.replies)?;
        self.replies.clear();
        Ok(())
    }
}
