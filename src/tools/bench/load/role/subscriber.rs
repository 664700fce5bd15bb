//! Receives one publisher's messages, and accepts each only if it is the next one, on the right subject and sid.
//!
//! The subscriber knows the exact control line that must come next, so the usual frame costs a few word comparisons and
//! is never parsed. Anything else takes the slow path, which either accepts another spelling or names the fault. With a
//! spread of sizes, every frame does.

use std::sync::Arc;

use super::{Context, Role};
use crate::protocol::server_op::Message;
use crate::tools::bench::load::flow::{Flow, Purpose};
use crate::tools::bench::load::subjects::Interest;
use crate::tools::bench::load::tally::{Sample, Tally};
use crate::tools::bench::load::{Fault, stamp};

/// A connection that receives a flow's messages, alone or in a queue group.
pub struct Receiver {
    pub flow: Arc<Flow>,
    /// Its number among those of its flow.
    pub index: u32,
}

impl Receiver {
    /// Checks all but the order of message `seq`. `line` has the subject and the sid that it should come with.
    pub fn check(&self, seq: u64, line: &[u8], message: &Message) -> Result<(), Fault> {
        self.flow.body.check(seq, message)?;
        let mut fields = line.split(|&byte| byte == b' ').skip(1);
        Fault::check_part(fields.next() == Some(message.subject), seq, "subject")?;
        Fault::check_part(fields.next() == Some(message.sid), seq, "sid")?;
        Fault::check_part(message.reply.is_none(), seq, "reply subject")
    }

    pub fn accept(&self, seq: u64, payload: &[u8], cx: &mut Context) {
        if self.flow.purpose == Purpose::Timed {
            self.time(seq, payload, cx.clock.now_ns(), cx.tally);
        }
        self.count(1, cx.tally);
    }

    #[inline(always)]
    pub fn time(&self, seq: u64, payload: &[u8], received_ns: u64, tally: &mut Tally) {
        let (publisher, subscriber, (due_ns, sent_ns)) = (self.flow.index, self.index, stamp::times(payload));
        tally.record(Sample { publisher, subscriber, seq, reply_seq: 0, due_ns, sent_ns, received_ns });
    }

    #[inline(always)]
    pub fn count(&self, count: usize, tally: &mut Tally) {
        match self.flow.purpose {
            Purpose::Background => tally.counts.background_delivered += count as u64,
            Purpose::Counted | Purpose::Timed => tally.counts.delivered += count as u64,
        }
    }
}

pub struct Subscriber {
    receiver: Receiver,
    interest: Arc<Interest>,
    next: Position,
}

/// The next message: its sequence number, and where its control line starts in the interest's table.
#[derive(Clone, Copy, Default)]
struct Position {
    seq: u64,
    line_at: usize,
}

impl Position {
    #[inline(always)]
    fn line(self, interest: &Interest) -> &[u8] {
        &interest.lines.bytes[self.line_at..][..interest.lines.width]
    }

    #[inline(always)]
    fn following(self, interest: &Interest) -> Self {
        let line_at = self.line_at + interest.lines.width;
        if line_at == interest.lines.bytes.len() {
            Self { seq: self.seq + interest.wrap_stride, line_at: 0 }
        } else {
            Self { seq: self.seq + interest.stride, line_at }
        }
    }
}

/// Compares lines of one length. Two overlapping words cover the usual ones, at a fraction of a call to `memcmp`.
#[inline(always)]
fn same_line(a: &[u8], b: &[u8]) -> bool {
    match (a.first_chunk::<16>(), a.last_chunk::<16>(), b.first_chunk::<16>(), b.last_chunk::<16>()) {
        (Some(a_head), Some(a_tail), Some(b_head), Some(b_tail)) if a.len() <= 32 => {
            a_head == b_head && a_tail == b_tail
        }
        _ => a == b,
    }
}

impl Subscriber {
    pub fn new(receiver: Receiver, interest: Arc<Interest>) -> Self {
        Self { receiver, interest, next: Position::default() }
    }

    /// Passes each leading frame that is as expected to `accept`, and returns the position after them and their number.
    #[inline(always)]
    fn scan(&self, input: &[u8], mut accept: impl FnMut(u64, &[u8])) -> (Position, usize) {
        let (interest, body) = (&*self.interest, &*self.receiver.flow.body);
        let (mut next, mut count) = (self.next, 0);
        let (Some(size), own_headers) = (body.fixed_size(), body.headers()) else { return (next, count) };
        for frame in input.chunks_exact(self.frame_len()) {
            let (line, rest) = frame.split_at(interest.lines.width);
            let (headers, rest) = rest.split_at(own_headers.len());
            let (payload, end) = rest.split_at(size);
            let has_head = same_line(line, next.line(interest)) && (own_headers.is_empty() || headers == own_headers);
            if !(has_head && stamp::seq(payload) == Some(next.seq) && end == b"\r\n") {
                break;
            }
            accept(next.seq, payload);
            next = next.following(interest);
            count += 1;
        }
        (next, count)
    }

    /// Where all payloads have one size.
    fn frame_len(&self) -> usize {
        let body = &self.receiver.flow.body;
        self.interest.lines.width + body.headers().len() + body.size(0) + 2
    }

    fn check(&self, message: &Message) -> Result<(), Fault> {
        Fault::check_order(self.next.seq, stamp::read_seq(message.payload))?;
        self.receiver.check(self.next.seq, self.next.line(&self.interest), message)
    }
}

impl Role for Subscriber {
    fn take_expected(&mut self, input: &[u8], cx: &mut Context) -> usize {
        let (next, count) = match (self.receiver.flow.body.fixed_size(), self.receiver.flow.purpose) {
            (None, _) => return 0,
            (_, Purpose::Timed) => {
                let received_ns = cx.clock.now_ns();
                self.scan(input, |seq, payload| self.receiver.time(seq, payload, received_ns, cx.tally))
            }
            _ => self.scan(input, |_, _| {}),
        };
        self.next = next;
        self.receiver.count(count, cx.tally);
        count * self.frame_len()
    }

    fn handle_message(&mut self, message: &Message, cx: &mut Context) -> Result<(), Fault> {
        self.check(message)?;
        self.receiver.accept(self.next.seq, message.payload, cx);
        self.next = self.next.following(&self.interest);
        Ok(())
    }

    fn end_read(&mut self, _cx: &mut Context) -> Result<(), Fault> {
        self.receiver.flow.set_awaited(self.receiver.index, self.next.seq);
        Ok(())
    }

    fn outstanding(&self) -> Option<Fault> {
        let expected = self.next.seq;
        self.receiver.flow.total().is_none_or(|total| expected < total).then_some(Fault::Missing { expected })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::server_op::{ServerOp, parse_op};
    use crate::tools::bench::load::body::Body;
    use crate::tools::bench::load::subjects::Subjects;

    /// Subscribed to subjects 0 and 2 of 5, so that it expects messages 0, 2, 5, 7 and so on.
    fn subscriber() -> Subscriber {
        let body = Arc::new(Body::plain(16));
        let interest = Subjects::new("bench".into(), 5, 0).literals(2, &body);
        let flow = Arc::new(Flow::new(0, Purpose::Counted, body, 1));
        Subscriber::new(Receiver { flow, index: 0 }, Arc::new(interest))
    }

    fn frame(line: &str, seq: u64) -> Vec<u8> {
        let mut payload = [0; 16];
        stamp::put_seq(&mut payload, seq);
        [line.as_bytes(), b"\r\n", &payload, b"\r\n"].concat()
    }

    #[test]
    fn the_fast_path_follows_the_rotation() {
        let frames = [frame("MSG bench.0.0 1 16", 0), frame("MSG bench.2.2 2 16", 2), frame("MSG bench.0.0 1 16", 5)];
        let (next, count) = subscriber().scan(&frames.concat(), |_, _| {});
        assert_eq!((next.seq, count), (7, 3));
    }

    #[test]
    fn the_fast_path_refuses_a_frame_with_any_byte_changed() {
        let good = frame("MSG bench.0.0 1 16", 0);
        for at in 0..good.len() {
            let mut bad = good.clone();
            bad[at] ^= 1;
            assert_eq!(subscriber().scan(&bad, |_, _| {}).1, 0, "byte {at}");
        }
    }

    #[test]
    fn the_slow_path_accepts_other_spellings_and_names_faults() {
        let check = |line, seq| {
            let frame = frame(line, seq);
            let Ok(Some((ServerOp::Message(message), _))) = parse_op(&frame) else { panic!("{line}") };
            subscriber().check(&message).map_err(|fault| fault.to_string())
        };
        assert_eq!(check("msg  bench.0.0\t1 16", 0), Ok(()));
        assert!(check("MSG bench.2.2 2 16", 2).unwrap_err().contains("lost or reordered"));
        assert!(check("MSG bench.0.1 1 16", 0).unwrap_err().contains("wrong subject"));
        assert!(check("MSG bench.0.0 2 16", 0).unwrap_err().contains("wrong sid"));
    }
}
