//! Accepts a stream's acknowledgement only if it is a success, for the next publish, with the next sequence. Where
//! the stream has other publishers, any later sequence will do.
//!
//! The JSON of one acknowledgement is parsed, and shows how this server spells them. Those after it must be the same
//! bytes but for two counters, and cost one comparison. Any other takes the slow path again.

use std::ops::Range;

use serde::Deserialize;

use crate::base::text::printable;
use crate::protocol::server_op::Message;
use crate::tools::bench::load::Fault;
use crate::tools::bench::load::frames::{TOKEN_BYTES, token};
use crate::tools::client::parse_answer;

#[derive(Deserialize)]
pub struct Ack {
    pub stream: String,
    pub seq: u64,
    #[serde(default)]
    pub duplicate: bool,
}

pub struct Acks {
    stream: String,
    /// A reply subject without its token.
    reply_prefix: Vec<u8>,
    /// The number of the last publish that was acknowledged, and its sequence.
    count: u64,
    last_seq: u64,
    is_only_publisher: bool,
    /// The frame that should come next; empty while its spelling is unknown.
    expected: Vec<u8>,
    /// Where the sequence stands in that frame.
    digits: Range<usize>,
}

impl Acks {
    /// `stored` publishes have been acknowledged already.
    pub fn new(stream: &str, inbox: &str, stored: u64) -> Self {
        let reply_prefix = format!("{inbox}.").into_bytes();
        let (stream, expected) = (stream.into(), Vec::new());
        Self { stream, reply_prefix, count: stored, last_seq: stored, is_only_publisher: true, expected, digits: 0..0 }
    }

    pub fn among_other_publishers(self) -> Self {
        Self { is_only_publisher: false, ..self }
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn last_seq(&self) -> u64 {
        self.last_seq
    }

    /// Takes the leading frames that are as expected, up to the one for publish `last`, and returns their length.
    /// `accept` gets the number and the sequence of each publish.
    #[inline]
    pub fn take_expected(&mut self, input: &[u8], last: u64, mut accept: impl FnMut(u64, u64)) -> usize {
        let mut used = 0;
        while self.count < last
            && !self.expected.is_empty()
            && let Some(seq) = self.match_next(&input[used..])
        {
            used += self.expected.len();
            self.advance(seq);
            accept(self.count, seq);
        }
        used
    }

    /// The sequence in the frame that `input` starts with, if that is as expected.
    #[inline(always)]
    fn match_next(&self, input: &[u8]) -> Option<u64> {
        let frame = input.get(..self.expected.len())?;
        if self.is_only_publisher {
            return (frame == self.expected).then_some(self.last_seq + 1);
        }
        let Range { start, end } = self.digits;
        let push_digit =
            |seq: u64, digit: &u8| seq.checked_mul(10)?.checked_add(char::from(*digit).to_digit(10)?.into());
        let seq = frame[start..end].iter().try_fold(0, push_digit)?;
        (seq > self.last_seq && frame[..start] == self.expected[..start] && frame[end..] == self.expected[end..])
            .then_some(seq)
    }

    /// Accepts another spelling, or names the fault. `last` is the last publish that was sent.
    pub fn handle(&mut self, message: &Message, last: u64) -> Result<(), Fault> {
        let expected = self.count + 1;
        let bad = |problem: String| Fault::Ack { expected, problem };
        let answered = (message.subject.strip_prefix(&self.reply_prefix[..]))
            .filter(|token| token.len() == TOKEN_BYTES)
            .and_then(|token| u64::from_str_radix(str::from_utf8(token).ok()?, 16).ok())
            .filter(|&answered| answered <= last)
            .ok_or_else(|| Fault::Stray(printable(message.subject)))?;
        let answer = message.answer().and_then(parse_answer::<Ack>);
        // A server that sheds load refuses at once, ahead of the acknowledgements that it still owes.
        let ack = answer.map_err(|error| Fault::Ack { expected: answered, problem: error.to_string() })?;
        if answered != expected {
            return Err(bad(format!("the acknowledgement of publish {answered} came in its place")));
        }
        let is_in_order = if self.is_only_publisher { ack.seq == self.last_seq + 1 } else { ack.seq > self.last_seq };
        if ack.stream != self.stream || !is_in_order || ack.duplicate {
            return Err(bad(format!("it answered {}", printable(message.payload))));
        }
        self.learn(message, ack.seq);
        self.advance(ack.seq);
        Ok(())
    }

    fn learn(&mut self, message: &Message, seq: u64) {
        let Message { subject, sid, payload, .. } = *message;
        self.expected.clear();
        let Some(key_at) = memchr::memmem::find(payload, b"\"seq\"") else { return };
        let mut text = itoa::Buffer::new();
        for part in [b"MSG ", subject, b" ", sid, b" ", text.format(payload.len()).as_bytes(), b"\r\n"] {
            self.expected.extend_from_slice(part);
        }
        let seq = text.format(seq).as_bytes();
        let Some(gap) = memchr::memmem::find(&payload[key_at..], seq) else { return self.expected.clear() };
        let digits_at = self.expected.len() + key_at + gap;
        self.digits = digits_at..digits_at + seq.len();
        self.expected.extend_from_slice(payload);
        self.expected.extend_from_slice(b"\r\n");
    }

    /// Counts one acknowledgement, and turns its frame into the next one's.
    #[inline(always)]
    fn advance(&mut self, seq: u64) {
        self.count += 1;
        self.last_seq = seq;
        if self.expected.is_empty() {
            return;
        }
        let token_at = b"MSG ".len() + self.reply_prefix.len();
        self.expected[token_at..][..TOKEN_BYTES].copy_from_slice(&token(self.count + 1));
        if !self.is_only_publisher {
            return;
        }
        for digit in self.expected[self.digits.clone()].iter_mut().rev() {
            if *digit < b'9' {
                *digit += 1;
                return;
            }
            *digit = b'0';
        }
        // The sequence has grown by a digit.
        self.expected.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::server_op::{ServerOp, parse_op};

    fn frame(answered: u64, json: &str) -> String {
        format!("MSG in.{answered:08x} 1 {}\r\n{json}\r\n", json.len())
    }

    fn good(seq: u64) -> String {
        frame(seq, &format!(r#"{{"stream":"S1","seq":{seq}}}"#))
    }

    /// How many acknowledgements were accepted, and how many of them had to be parsed.
    fn read(input: &str, last: u64) -> Result<(u64, u64), String> {
        read_with(Acks::new("S1", "in", 0), input, last)
    }

    fn read_with(mut acks: Acks, input: &str, last: u64) -> Result<(u64, u64), String> {
        let (mut input, mut parsed) = (input.as_bytes(), 0);
        loop {
            input = &input[acks.take_expected(input, last, |_, _| {})..];
            let Ok(Some((ServerOp::Message(message), len))) = parse_op(input) else {
                return Ok((acks.count(), parsed));
            };
            acks.handle(&message, last).map_err(|fault| fault.to_string())?;
            (input, parsed) = (&input[len..], parsed + 1);
        }
    }

    #[test]
    fn any_spelling_is_parsed_once_for_each_length_of_the_sequence() {
        assert_eq!(read(&(1..=1200).map(good).collect::<String>(), 1200), Ok((1200, 4)));
        let other = |seq| frame(seq, &format!(r#"{{"domain":"1", "seq": {seq}, "stream":"S1"}}"#));
        assert_eq!(read(&(1..=1200).map(other).collect::<String>(), 1200), Ok((1200, 4)));
    }

    #[test]
    fn among_other_publishers_any_later_sequence_is_accepted() {
        let read = |seqs: &[u64]| {
            let frames =
                seqs.iter().zip(1..).map(|(seq, number)| frame(number, &format!(r#"{{"stream":"S1","seq":{seq}}}"#)));
            read_with(Acks::new("S1", "in", 0).among_other_publishers(), &frames.collect::<String>(), 9)
        };
        assert_eq!(read(&[3, 7, 8, 40, 99, 100]), Ok((6, 3)));
        assert!([[3, 7, 7], [3, 7, 5]].iter().all(|seqs| read(seqs).unwrap_err().starts_with("publish 3 was not")));
    }

    #[test]
    fn anything_but_the_next_success_is_a_fault() {
        let no_responders = "HMSG in.00000003 1 16 16\r\nNATS/1.0 503\r\n\r\n\r\n";
        for (third, last, part) in [
            (good(4), 9, "publish 3 was not acknowledged as it should be: the acknowledgement of publish 4 came"),
            (good(2), 9, "the acknowledgement of publish 2 came"),
            (good(3), 2, "this run did not send"),
            (frame(3, r#"{"stream":"S1","seq":4}"#), 9, r#"it answered {"stream":"S1","seq":4}"#),
            (frame(3, r#"{"stream":"S2","seq":3}"#), 9, "S2"),
            (frame(3, r#"{"stream":"S1","seq":3,"duplicate":true}"#), 9, "duplicate"),
            (frame(7, r#"{"error":{"err_code":5,"description":"full"}}"#), 9, "publish 7 was not"),
            (frame(3, ""), 9, "cannot be read"),
            (no_responders.into(), 9, "nothing is listening"),
        ] {
            let fault = read(&(good(1) + &good(2) + &third), last).unwrap_err();
            assert!(fault.contains(part), "{third}: {fault}");
        }
    }
}
