//! Receives one publisher's messages, and accepts each only if it is the next one, on the right subject and sid.
//!
//! The subscriber knows the exact control line that must come next, so the usual frame costs a few word comparisons and
//! is never parsed. Anything else takes the slow path, which either accepts another spelling or names the fault.

use std::sync::Arc;

use super::{Context, Role};
use crate::protocol::server_op::Message;
use crate::tools::bench::load::flow::{Flow, Purpose};
use crate::tools::bench::load::subjects::Interest;
use crate::tools::bench::load::tally::{Sample, Tally};
use crate::tools::bench::load::{Fault, stamp};

pub struct Subscriber {
    flow: Arc<Flow>,
    index: u32,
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
    pub fn new(flow: Arc<Flow>, index: u32, interest: Arc<Interest>) -> Self {
        Self { flow, index, interest, next: Position::default() }
    }

    /// Passes each leading frame that is as expected to `accept`, and returns the position after them and their number.
    #[inline(always)]
    fn scan(&self, input: &[u8], mut accept: impl FnMut(u64, &[u8])) -> (Position, usize) {
        let (interest, size) = (&*self.interest, self.flow.size);
        let (mut next, mut count) = (self.next, 0);
        for frame in input.chunks_exact(self.frame_len()) {
            let (line, rest) = frame.split_at(interest.lines.width);
            let (payload, end) = rest.split_at(size);
            if !(same_line(line, next.line(interest)) && stamp::seq(payload) == Some(next.seq) && end == b"\r\n") {
                break;
            }
            accept(next.seq, payload);
            next = next.following(interest);
            count += 1;
        }
        (next, count)
    }

    fn frame_len(&self) -> usize {
        self.interest.lines.width + self.flow.size + 2
    }

    #[inline(always)]
    fn time(&self, seq: u64, payload: &[u8], received_ns: u64, tally: &mut Tally) {
        let (due_ns, sent_ns) = stamp::times(payload);
        tally.record(Sample { publisher: self.flow.index, subscriber: self.index, seq, due_ns, sent_ns, received_ns });
    }

    fn count(&self, count: usize, tally: &mut Tally) {
        match self.flow.purpose {
            Purpose::Background => tally.counts.background_delivered += count as u64,
            Purpose::Counted | Purpose::Timed => tally.counts.delivered += count as u64,
        }
    }

    fn check(&self, message: &Message) -> Result<(), Fault> {
        let expected = self.next.seq;
        let require = |holds: bool, part| if holds { Ok(()) } else { Err(Fault::Damaged { expected, part }) };
        require(message.payload.len() == self.flow.size, "size")?;
        Fault::check_order(expected, stamp::seq(message.payload))?;
        let mut fields = self.next.line(&self.interest).split(|&byte| byte == b' ').skip(1);
        require(fields.next() == Some(message.subject), "subject")?;
        require(fields.next() == Some(message.sid), "sid")?;
        require(message.reply.is_none(), "reply subject")
    }
}

impl Role for Subscriber {
    fn take_expected(&mut self, input: &[u8], cx: &mut Context) -> usize {
        let (next, count) = if self.flow.purpose == Purpose::Timed {
            let received_ns = cx.clock.now_ns();
            self.scan(input, |seq, payload| self.time(seq, payload, received_ns, cx.tally))
        } else {
            self.scan(input, |_, _| {})
        };
        self.next = next;
        self.count(count, cx.tally);
        count * self.frame_len()
    }

    fn handle_message(&mut self, message: &Message, cx: &mut Context) -> Result<(), Fault> {
        self.check(message)?;
        if self.flow.purpose == Purpose::Timed {
            self.time(self.next.seq, message.payload, cx.clock.now_ns(), cx.tally);
        }
        self.next = self.next.following(&self.interest);
        self.count(1, cx.tally);
        Ok(())
    }

    fn end_read(&mut self, _cx: &mut Context) -> Result<(), Fault> {
        self.flow.set_awaited(self.index, self.next.seq);
        Ok(())
    }

    fn outstanding(&self) -> Option<Fault> {
        self.flow
            .total()
            .is_none_or(|total| self.next.seq < total)
            .then_some(Fault::Missing { expected: self.next.seq })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::server_op::{ServerOp, parse_op};
    use crate::tools::bench::load::subjects::Subjects;

    /// Subscribed to subjects 0 and 2 of 5, so that it expects messages 0, 2, 5, 7 and so on.
    fn subscriber() -> Subscriber {
        let interest = Subjects::new("bench".into(), 5, 0).literals(2, 16);
        Subscriber::new(Arc::new(Flow::new(0, Purpose::Counted, 16, 1)), 0, Arc::new(interest))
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
