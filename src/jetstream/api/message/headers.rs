//! The headers that steer a publish, and the blocks that are built on a stored one.
//!
//! Names match exactly, letter case included. The first of a repeated name counts, and an empty value counts as no
//! header. A value loses the spaces before it and keeps those after it.
//!
//! A stream stores a block as it came, guards included, except for a status and `Nats-Request-Info`. That header
//! describes the client of an imported service, which is no business of whoever reads the stream.

use super::directives::Directives;
use crate::jetstream::api::decimal::number;
use crate::jetstream::api::errors::{ApiError, refuse_if};
use crate::jetstream::api::response::StoredMessage;
use crate::protocol::REQUEST_INFO_HEADER;
pub use crate::protocol::headers::LINE_END;
use crate::protocol::headers::{HeaderBlock, VERSION, split_field};

/// The largest header block that a stream takes.
pub const BLOCK_BYTES_MAX: usize = u16::MAX as usize;

pub const LAST_SEQUENCE: &str = "Nats-Last-Sequence";
pub const MSG_SIZE: &str = "Nats-Msg-Size";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct PublishHeaders<'a> {
    pub msg_id: Option<&'a [u8]>,
    pub expected_stream: Option<&'a [u8]>,
    /// A sequence that is not a number becomes `u64::MAX`, which no stream reaches.
    pub expected_last_seq: Option<u64>,
    pub expected_last_subject_seq: Option<u64>,
    /// The filter that `expected_last_subject_seq` is about, in place of the message's own subject. It may be invalid.
    pub expected_last_subject: Option<&'a [u8]>,
    pub expected_last_msg_id: Option<&'a [u8]>,
    /// The block is to be stored as `write_stored` gives it.
    pub needs_rewrite: bool,
    /// It may have [`Directives`].
    pub has_directives: bool,
}

impl<'a> PublishHeaders<'a> {
    /// Reads a block, which may be empty, in one pass. With `takes_short_id`, `Msg-ID` stands in for `Nats-Msg-Id`.
    pub fn scan(block: &'a [u8], takes_short_id: bool) -> Self {
        let mut found = Self { needs_rewrite: has_status(block), ..Self::default() };
        let mut short_id = None;
        let sequence = |value| number(value).unwrap_or(u64::MAX);
        for (name, value) in HeaderBlock(block).fields().filter(|(_, value)| !value.is_empty()) {
            match name {
                b"Nats-Msg-Id" => keep_first(&mut found.msg_id, value),
                b"Msg-ID" if takes_short_id => keep_first(&mut short_id, value),
                b"Nats-Expected-Stream" => keep_first(&mut found.expected_stream, value),
                b"Nats-Expected-Last-Sequence" => keep_first(&mut found.expected_last_seq, sequence(value)),
                b"Nats-Expected-Last-Subject-Sequence" => {
                    keep_first(&mut found.expected_last_subject_seq, sequence(value))
                }
                b"Nats-Expected-Last-Subject-Sequence-Subject" => keep_first(&mut found.expected_last_subject, value),
                b"Nats-Expected-Last-Msg-Id" => keep_first(&mut found.expected_last_msg_id, value),
                REQUEST_INFO_HEADER => found.needs_rewrite = true,
                _ => found.has_directives |= Directives::may_include(name),
            }
        }
        found.msg_id = found.msg_id.or(short_id);
        found
    }

    #[inline]
    pub fn check_stream(&self, stream: &str) -> Result<(), ApiError> {
        refuse_if(self.expected_stream.is_some_and(|name| name != stream.as_bytes()), ApiError::wrong_stream)
    }

    pub fn expects_anything(&self) -> bool {
        self.expected_stream.or(self.expected_last_subject).or(self.expected_last_msg_id).is_some()
            || self.expected_last_seq.or(self.expected_last_subject_seq).is_some()
    }
}

/// Refuses a message of a fast batch, which its reply subject marks in place of a header.
#[inline]
pub fn check_reply(reply: &[u8]) -> Result<(), ApiError> {
    refuse_if(reply.ends_with(b".$FI"), ApiError::batches_disabled)
}

fn keep_first<T>(slot: &mut Option<T>, value: T) {
    slot.get_or_insert(value);
}

/// Appends a block without its status, which a reader would take for the server's, and without `Nats-Request-Info`.
/// Appends nothing if no header is left.
pub fn write_stored(out: &mut Vec<u8>, block: &[u8]) {
    write_without(out, block, |name| name == REQUEST_INFO_HEADER);
}

/// Appends a block without its status and the headers that are named. Appends nothing if no header is left.
pub fn write_without(out: &mut Vec<u8>, block: &[u8], is_dropped: impl Fn(&[u8]) -> bool) {
    let start = out.len();
    reopen_without(out, block, is_dropped);
    if out.len() - start > VERSION.len() + LINE_END.len() {
        out.extend_from_slice(LINE_END);
    } else {
        out.truncate(start);
    }
}

/// Appends a block, which may be empty, with this value as the only one of its name.
pub fn write_with(out: &mut Vec<u8>, block: &[u8], name: &str, value: &[u8]) {
    reopen_without(out, block, |other| other == name.as_bytes());
    write_field(out, name, value);
    out.extend_from_slice(LINE_END);
}

/// Appends a block without its status and the headers that are named, so that more fields can follow.
pub fn reopen_without(out: &mut Vec<u8>, block: &[u8], is_dropped: impl Fn(&[u8]) -> bool) {
    let is_kept = |line: &&[u8]| !line.is_empty() && split_field(line).is_none_or(|(name, _)| !is_dropped(name));
    for line in [VERSION].into_iter().chain(HeaderBlock(block).lines().skip(1).filter(is_kept)) {
        out.extend_from_slice(line);
        out.extend_from_slice(LINE_END);
    }
}

/// Appends the block that a `headers_only` consumer delivers in place of a message.
pub fn write_headers_only(out: &mut Vec<u8>, stored: &[u8], payload_len: usize) {
    reopen_to_replace(out, stored, |name| name == MSG_SIZE.as_bytes());
    write_number(out, MSG_SIZE, payload_len as u64);
    out.extend_from_slice(LINE_END);
}

/// Appends the block of a direct get's answer or of a republish: the message's own headers, then those that say where it
/// is stored, then `numbers`.
///
/// A message that an earlier stream sent has headers of those names already. They go, since clients read the first.
#[inline]
pub fn write_located(out: &mut Vec<u8>, stream: &str, message: &StoredMessage<'_>, numbers: &[(&str, u64)]) {
    reopen_to_replace(out, message.headers, |name| {
        matches!(name, b"Nats-Stream" | b"Nats-Subject" | b"Nats-Sequence" | b"Nats-Time-Stamp")
            || numbers.iter().any(|(other, _)| other.as_bytes() == name)
    });
    write_field(out, "Nats-Stream", stream.as_bytes());
    write_field(out, "Nats-Subject", message.subject);
    write_number(out, "Nats-Sequence", message.seq);
    out.extend_from_slice(b"Nats-Time-Stamp: ");
    message.time.write(out);
    out.extend_from_slice(LINE_END);
    numbers.iter().for_each(|&(name, number)| write_number(out, name, number));
    out.extend_from_slice(LINE_END);
}

/// As [`reopen_without`], but a block that has none of those headers keeps its bytes, however malformed.
#[inline]
fn reopen_to_replace(out: &mut Vec<u8>, block: &[u8], is_replaced: impl Fn(&[u8]) -> bool) {
    if !block.is_empty() && HeaderBlock(block).fields().any(|(name, _)| is_replaced(name)) {
        reopen_without(out, block, is_replaced);
    } else {
        reopen(out, block);
    }
}

/// Appends a block, which may be empty or malformed, so that more fields can follow.
pub fn reopen(out: &mut Vec<u8>, block: &[u8]) {
    let mut open = block;
    while let Some(shorter) = open.strip_suffix(LINE_END) {
        open = shorter;
    }
    out.extend_from_slice(if open.is_empty() { VERSION } else { open });
    out.extend_from_slice(LINE_END);
}

pub fn write_field(out: &mut Vec<u8>, name: &str, value: &[u8]) {
    for part in [name.as_bytes(), b": ", value, LINE_END] {
        out.extend_from_slice(part);
    }
}

pub fn write_number(out: &mut Vec<u8>, name: &str, value: u64) {
    write_field(out, name, itoa::Buffer::new().format(value).as_bytes());
}

pub fn find<'a>(block: &'a [u8], wanted: &[u8]) -> Option<&'a [u8]> {
    HeaderBlock(block).get(wanted)
}

fn has_status(block: &[u8]) -> bool {
    block.strip_prefix(VERSION).is_some_and(|rest| rest.first().is_some_and(|&byte| byte != b'\r'))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::time::Timestamp;

    fn block(lines: &str) -> Vec<u8> {
        format!("NATS/1.0\r\n{}\r\n\r\n", lines.replace('|', "\r\n")).into()
    }

    #[test]
    fn names_match_exactly_and_the_first_counts() {
        let block = block(
            "nats-msg-id: no|X-Nats-Msg-Id: no|Nats-Msg-Id:  a:b |Nats-Msg-Id: no|Nats-Expected-Stream:|\
             Nats-Expected-Last-Sequence: x|Nats-Expected-Last-Subject-Sequence-Subject: s.*|\
             Nats-Expected-Last-Subject-Sequence:0|Nats-Expected-Last-Msg-Id: z",
        );
        let expected = PublishHeaders {
            msg_id: Some(b"a:b "),
            expected_last_seq: Some(u64::MAX),
            expected_last_subject_seq: Some(0),
            expected_last_subject: Some(b"s.*"),
            expected_last_msg_id: Some(b"z"),
            ..PublishHeaders::default()
        };
        assert_eq!(PublishHeaders::scan(&block, false), expected);
    }

    #[test]
    fn the_short_id_counts_only_when_asked_for_and_alone() {
        let id = |lines, takes_short_id| PublishHeaders::scan(&block(lines), takes_short_id).msg_id.map(<[u8]>::to_vec);
        assert_eq!(id("Msg-ID: a", false), None);
        assert_eq!(id("Msg-ID: a", true), Some(b"a".into()));
        assert_eq!(id("Msg-ID: a|Nats-Msg-Id: b", true), Some(b"b".into()));
    }

    #[test]
    fn any_header_that_asks_for_more_is_noticed() {
        for name in ["Rollup", "TTL", "Incr", "Batch-Id", "Stream-Source", "Schedule", "Schedule-Next", "Scheduler"] {
            let block = block(&format!("A: b|Nats-{name}: x|C: d"));
            assert!(PublishHeaders::scan(&block, false).has_directives, "{name}");
            assert_ne!(Directives::scan(&block), Directives::default(), "{name}");
        }
        assert!(!PublishHeaders::scan(&block("Nats-Msg-Id: a|nats-rollup: sub"), false).has_directives);
    }

    #[test]
    fn a_status_and_request_info_are_not_stored() {
        for (given, stored) in [
            ("NATS/1.0 503 hi\r\nA: b\r\n\r\n", "NATS/1.0\r\nA: b\r\n\r\n"),
            ("NATS/1.0\r\nNats-Request-Info: {}\r\nA: b\r\n\r\n", "NATS/1.0\r\nA: b\r\n\r\n"),
            ("NATS/1.0 503\r\n\r\n", ""),
        ] {
            assert!(PublishHeaders::scan(given.as_bytes(), false).needs_rewrite);
            let mut out = Vec::new();
            write_stored(&mut out, given.as_bytes());
            assert_eq!(out, stored.as_bytes());
        }
    }

    #[test]
    fn a_header_that_the_broker_adds_replaces_those_of_its_name() {
        let stored =
            block("Nats-Stream: OLD|A: b|Nats-Sequence:|Nats-Msg-Size: 9|Nats-Stream: OLDER|Nats-Last-Sequence: 7");
        let time = Timestamp(1_000_000_000);
        let message = StoredMessage { subject: b"s.a", seq: 2, headers: &stored, payload: b"", time };
        let mut out = Vec::new();
        write_located(&mut out, "S", &message, &[(LAST_SEQUENCE, 1)]);
        let expected = "A: b|Nats-Msg-Size: 9|Nats-Stream: S|Nats-Subject: s.a|Nats-Sequence: 2|\
                        Nats-Time-Stamp: 1970-01-01T00:00:01Z|Nats-Last-Sequence: 1";
        assert_eq!(out, block(expected));
        out.clear();
        write_headers_only(&mut out, &block("Nats-Msg-Size: 9|A: b"), 0);
        assert_eq!(out, block("A: b|Nats-Msg-Size: 0"));
    }

    #[test]
    fn any_bytes_can_be_scanned_and_extended() {
        let pieces = ["NATS/1.0", "\r", "\n", "\r\n", ":", " ", "Nats-Msg-Id", "x"];
        for seed in 0..5000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let block: String = (0..rng.usize(..10)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            assert_ne!(PublishHeaders::scan(block.as_bytes(), true).msg_id, Some(&b""[..]));
            let mut out = Vec::new();
            write_headers_only(&mut out, block.as_bytes(), 7);
            assert_eq!(find(&out, b"Nats-Msg-Size"), Some(&b"7"[..]), "{block:?}");
        }
    }
}
