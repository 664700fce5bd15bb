//! The headers of a dead letter, and the answer that shows a stream to have stored it.
//!
//! Nothing in the original's headers steers the stream that takes the letter, and no text of a client's ends a line.

use serde::Deserialize;

use crate::base::time::Timestamp;
use crate::jetstream::api::decimal;
use crate::jetstream::api::message::headers::{self, write_field, write_number};
use crate::protocol::headers::HeaderBlock;

/// A message that has been a dead letter this often is going round in a circle.
const HOPS_MAX: u64 = 8;
const DETAIL_BYTES_MAX: usize = 1024;

const OWN_PREFIX: &[u8] = b"Corelay-Dead-Letter-";
const HOPS: &str = "Corelay-Dead-Letter-Hops";
/// Any header that a stream acts on starts with the first, and gets the second before it.
const STEERING_PREFIX: &[u8] = b"Nats-";
const DISARMED_PREFIX: &[u8] = b"Corelay-Original-";

/// Why a message is a dead letter.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Cause {
    MaxDeliver,
    /// With the reader's words, which may be none.
    Terminated(Box<str>),
}

impl Cause {
    /// Makes one line of bounded length of what a reader said.
    pub fn terminated(words: &[u8]) -> Self {
        let words = String::from_utf8_lossy(&words[..words.len().min(2 * DETAIL_BYTES_MAX)]);
        let mut line = words.replace(|it: char| it.is_control() || matches!(it, '\u{2028}' | '\u{2029}'), " ");
        line.truncate((0..=DETAIL_BYTES_MAX).rfind(|&end| line.is_char_boundary(end)).unwrap_or(0));
        Self::Terminated(line.trim().into())
    }

    pub fn detail(&self) -> &str {
        if let Self::Terminated(detail) = self { detail } else { "" }
    }
}

/// Where a dead letter comes from.
pub struct DeadLetterOrigin<'a> {
    pub stream: &'a str,
    pub consumer: &'a str,
    pub subject: &'a [u8],
    pub seq: u64,
    pub time: Timestamp,
    pub deliveries: u32,
    pub cause: &'a Cause,
}

impl DeadLetterOrigin<'_> {
    /// Appends the letter's header block. Returns false if the message has travelled too far to be sent on.
    pub fn write(&self, out: &mut Vec<u8>, original: &[u8]) -> bool {
        let hops = headers::find(original, HOPS.as_bytes()).and_then(decimal::number).unwrap_or(0);
        if hops >= HOPS_MAX {
            return false;
        }
        let has_prefix = |line: &[u8], prefix: &[u8]| {
            line.trim_ascii_start().get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
        };
        out.extend_from_slice(b"NATS/1.0\r\n");
        // Some clients take a bare line feed for the end of a line, so it is one here too.
        for line in HeaderBlock(original).lenient_lines().skip(1) {
            if has_prefix(line, STEERING_PREFIX) {
                out.extend([DISARMED_PREFIX, line.trim_ascii_start(), b"\r\n"].into_iter().flatten());
            } else if !line.is_empty() && !has_prefix(line, OWN_PREFIX) {
                out.extend([line, b"\r\n"].into_iter().flatten());
            }
        }
        let Self { stream, consumer, subject, seq, time, deliveries, cause } = *self;
        write_field(out, "Nats-Msg-Id", format!("{stream}.{consumer}.{seq}.{}", time.0).as_bytes());
        write_field(out, "Corelay-Dead-Letter-Stream", stream.as_bytes());
        write_field(out, "Corelay-Dead-Letter-Consumer", consumer.as_bytes());
        write_field(out, "Corelay-Dead-Letter-Subject", subject);
        write_number(out, "Corelay-Dead-Letter-Sequence", seq);
        write_field(out, "Corelay-Dead-Letter-Time", time.to_string().as_bytes());
        write_number(out, "Corelay-Dead-Letter-Deliveries", deliveries.into());
        let reason = if *cause == Cause::MaxDeliver { "max_deliver" } else { "terminated" };
        write_field(out, "Corelay-Dead-Letter-Reason", reason.as_bytes());
        if !cause.detail().is_empty() {
            write_field(out, "Corelay-Dead-Letter-Detail", cause.detail().as_bytes());
        }
        write_number(out, HOPS, hops + 1);
        out.extend_from_slice(b"\r\n");
        true
    }
}

/// Whether a header block is a dead letter's. Most others are told by their length.
#[inline]
pub fn is_letter(block: &[u8]) -> bool {
    block.len() > 8 * OWN_PREFIX.len() && headers::find(block, HOPS.as_bytes()).is_some()
}

/// Reads a stream's answer to a letter. The error says why the letter is not stored.
pub fn read_receipt(payload: &[u8]) -> Result<(), String> {
    #[derive(Deserialize)]
    struct Refusal {
        description: String,
    }
    #[derive(Deserialize)]
    struct PublishResponse {
        error: Option<Refusal>,
        seq: u64,
    }
    match serde_json::from_slice(payload) {
        Ok(PublishResponse { error: None, seq: 1.. }) => Ok(()),
        Ok(PublishResponse { error: Some(refusal), .. }) => Err(refusal.description),
        _ => Err("no stream captures the subject".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn letter(original: &[u8], cause: &Cause) -> Option<String> {
        let (time, mut out) = (Timestamp(1_000_000_000), Vec::new());
        let origin =
            DeadLetterOrigin { stream: "S", consumer: "C", subject: b"s.a", seq: 7, time, deliveries: 2, cause };
        origin.write(&mut out, original).then(|| String::from_utf8(out).unwrap())
    }

    #[test]
    fn neither_the_original_nor_the_reader_can_steer_a_letter() {
        let original = "NATS/1.0\r\nA: b\r\nNats-Msg-Id: x\r\nC: d\nnats-rollup: all\r\n\
                        Corelay-Dead-Letter-Reason: forged\r\n\r\n";
        let expected = "NATS/1.0|A: b|Corelay-Original-Nats-Msg-Id: x|C: d|Corelay-Original-nats-rollup: all|\
                        Nats-Msg-Id: S.C.7.1000000000|@Stream: S|@Consumer: C|@Subject: s.a|@Sequence: 7|\
                        @Time: 1970-01-01T00:00:01Z|@Deliveries: 2|@Reason: terminated|\
                        @Detail: bad\u{fffd}  Nats-TTL: 1|@Hops: 1||";
        let written = letter(original.as_bytes(), &Cause::terminated(b"bad\xff\r\nNats-TTL: 1\r\n"));
        assert_eq!(written.unwrap(), expected.replace('|', "\r\n").replace('@', "Corelay-Dead-Letter-"));
        assert_eq!(Cause::terminated("€".repeat(5000).as_bytes()).detail(), "€".repeat(341));
    }

    #[test]
    fn a_letter_of_a_letter_comes_to_an_end() {
        let next = |block: &String| letter(block.as_bytes(), &Cause::MaxDeliver);
        assert_eq!(std::iter::successors(next(&String::new()), next).take(99).count(), 8);
    }
}
