//! Direct get: a stored message comes back as a message, and a refusal as a status.

use serde::Deserialize;

use super::{headers, status};
use crate::base::time::Timestamp;
use crate::jetstream::api::names::{self, FILTERS_MAX};
use crate::jetstream::api::request::{Get, GetFields, Lookup};
use crate::jetstream::api::response::StoredMessage;
use crate::jetstream::api::{json, level};
use crate::subject;

const PREFIX: &str = "$JS.API.DIRECT.GET.";
/// The most subjects that one `multi_last` may match.
pub const RESULTS_MAX: usize = 1024;

#[derive(Debug, PartialEq)]
pub enum DirectGet<'a> {
    /// The last message of this subject, which is what reading a key asks for.
    Last(&'a [u8]),
    One(Get),
    Many(Batch),
}

#[derive(Debug, PartialEq)]
pub struct Batch {
    pub selection: Selection,
    /// None matches everything.
    pub filters: Vec<String>,
    pub count: u64,
    /// The message that reaches it is the last.
    pub bytes_max: u64,
    pub no_headers: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Selection {
    From(u64),
    Since(Timestamp),
    /// Each subject's last message as of a sequence or before a time, without those before `from`.
    Latest {
        from: u64,
        up_to_seq: u64,
        up_to_time: Option<Timestamp>,
    },
}

/// What each answer of a batch says of the others.
#[derive(Debug, Clone, Copy, Default)]
pub struct Position {
    pub pending: u64,
    /// That of the answer before.
    pub last_seq: u64,
    pub up_to_seq: Option<u64>,
}

/// The bodies that clients send most, which can be read without an allocation.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Plain<'a> {
    Seq(u64),
    LastBySubj(&'a str),
}

/// What a stream with `allow_direct` listens to.
pub fn filters(stream: &str) -> [String; 2] {
    [format!("{PREFIX}{stream}"), format!("{PREFIX}{stream}.>")]
}

/// What follows the stream's name in the subject of a request.
#[inline]
pub fn appended_subject(subject: &[u8]) -> Option<&[u8]> {
    let names = subject.get(PREFIX.len()..)?;
    memchr::memchr(b'.', names).map(|dot| &names[dot + 1..])
}

/// Reads a request to one of `filters`. An error is the header block to answer with.
#[inline]
pub fn parse<'a>(subject: &'a [u8], headers: &[u8], payload: &'a [u8]) -> Result<DirectGet<'a>, &'static [u8]> {
    level::check_required_level(headers).map_err(|_| status::REQUIRED_API_LEVEL)?;
    let appended = appended_subject(subject);
    match appended {
        Some(wanted) if payload.is_empty() && subject::is_valid_literal(wanted) => return Ok(DirectGet::Last(wanted)),
        Some(_) => {}
        None => match serde_json::from_slice(payload) {
            Ok(Plain::Seq(seq @ 1..)) => {
                return Ok(DirectGet::One(Get { lookup: Lookup::Seq(seq), no_headers: false }));
            }
            Ok(Plain::LastBySubj(wanted)) if subject::is_valid_literal(wanted.as_bytes()) => {
                return Ok(DirectGet::Last(wanted.as_bytes()));
            }
            _ => {}
        },
    }
    parse_in_full(appended, payload)
}

fn parse_in_full(appended: Option<&[u8]>, payload: &[u8]) -> Result<DirectGet<'static>, &'static [u8]> {
    let mut fields: GetFields = json::decode(payload, false).map_err(|_| status::MALFORMED_REQUEST)?;
    if let Some(wanted) = appended {
        if fields != (GetFields { no_hdr: fields.no_hdr, max_bytes: fields.max_bytes, ..GetFields::default() }) {
            return Err(status::BAD_REQUEST);
        }
        fields.last_by_subj = String::from_utf8(wanted.into()).map_err(|_| status::BAD_REQUEST)?;
    }
    if fields.names_no_message() {
        Err(status::EMPTY_REQUEST)
    } else if fields.up_to_seq > 0 && fields.up_to_time.is_some() {
        Err(status::BAD_REQUEST)
    } else if fields.asks_for_many() {
        batch_of(fields).map(DirectGet::Many)
    } else {
        fields.into_get().map(DirectGet::One).ok_or(status::BAD_REQUEST)
    }
}

fn batch_of(fields: GetFields) -> Result<Batch, &'static [u8]> {
    let GetFields { seq, start_time, up_to_seq, up_to_time, next_by_subj, mut multi_last, .. } = fields;
    let has_next = !next_by_subj.is_empty();
    if !fields.last_by_subj.is_empty()
        || seq > 0 && start_time.is_some()
        || has_next && !multi_last.is_empty()
        || fields.batch < 0 && multi_last.is_empty()
    {
        return Err(status::BAD_REQUEST);
    }
    if has_next && !names::is_valid_filter(&next_by_subj) {
        return Err(status::MESSAGE_NOT_FOUND);
    }
    let or_unlimited = |limit: i64| if limit > 0 { limit as u64 } else { u64::MAX };
    let (count, bytes_max) = (or_unlimited(fields.batch), or_unlimited(fields.max_bytes));
    if multi_last.is_empty() {
        let selection = start_time.map_or(Selection::From(seq), Selection::Since);
        return Ok(Batch { selection, filters: vec![next_by_subj], count, bytes_max, no_headers: fields.no_hdr });
    }
    multi_last.retain(|filter| names::is_valid_filter(filter));
    let selection = Selection::Latest { from: seq, up_to_seq, up_to_time };
    match multi_last.len() {
        0 => Err(status::NO_RESULTS),
        1..=FILTERS_MAX => Ok(Batch { selection, filters: multi_last, count, bytes_max, no_headers: false }),
        _ => Err(status::TOO_MANY_RESULTS),
    }
}

/// Appends the header block of an answer: the message's own headers, then those that say where it was stored.
#[inline]
pub fn write_headers(out: &mut Vec<u8>, stream: &str, message: &StoredMessage, position: Option<Position>) {
    let numbers = position.map(Position::numbers);
    headers::write_located(out, stream, message, numbers.as_ref().map_or(&[], |numbers| numbers));
}

pub fn end_of_batch(position: Position) -> Vec<u8> {
    let mut out = b"NATS/1.0 204 EOB\r\n".to_vec();
    position.numbers().into_iter().for_each(|(name, number)| headers::write_number(&mut out, name, number));
    position.up_to_seq.inspect(|&seq| headers::write_number(&mut out, "Nats-UpTo-Sequence", seq));
    out.extend_from_slice(b"\r\n");
    out
}

impl Position {
    fn numbers(self) -> [(&'static str, u64); 2] {
        [("Nats-Num-Pending", self.pending), (headers::LAST_SEQUENCE, self.last_seq)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_names_its_messages_in_its_body_or_its_subject() {
        let one = |lookup| Ok(DirectGet::One(Get { lookup, no_headers: false }));
        let many = |selection, filter: &str, count| {
            let filters = vec![filter.into()];
            Ok(DirectGet::Many(Batch { selection, filters, count, bytes_max: u64::MAX, no_headers: false }))
        };
        let latest = Selection::Latest { from: 0, up_to_seq: 7, up_to_time: None };
        for (names, payload, expected) in [
            ("S", r#"{"seq":2}"#, one(Lookup::Seq(2))),
            ("S", r#"{"seq":2,"unknown":1}"#, one(Lookup::Seq(2))),
            ("S", r#"{"last_by_subj":"a.b"}"#, Ok(DirectGet::Last(b"a.b"))),
            ("S", r#"{"last_by_subj":"a.\u003e"}"#, one(Lookup::Last { filter: "a.>".into() })),
            ("S.a.b", "", Ok(DirectGet::Last(b"a.b"))),
            ("S.a.*", "", one(Lookup::Last { filter: "a.*".into() })),
            ("S.a.b", r#"{"seq":2}"#, Err(status::BAD_REQUEST)),
            ("S", "", Err(status::EMPTY_REQUEST)),
            ("S", r#"{"seq":0}"#, Err(status::EMPTY_REQUEST)),
            ("S", "{", Err(status::MALFORMED_REQUEST)),
            ("S", r#"{"seq":2,"last_by_subj":"a"}"#, Err(status::BAD_REQUEST)),
            ("S", r#"{"seq":2,"batch":5}"#, many(Selection::From(2), "", 5)),
            ("S", r#"{"multi_last":["a","b..c"],"up_to_seq":7}"#, many(latest, "a", u64::MAX)),
            ("S", r#"{"last_by_subj":"a."}"#, one(Lookup::Malformed)),
            ("S", r#"{"next_by_subj":"a.>.b"}"#, one(Lookup::Malformed)),
            ("S", r#"{"next_by_subj":"a..b","batch":2}"#, Err(status::MESSAGE_NOT_FOUND)),
            ("S", r#"{"seq":2,"last_by_subj":"a."}"#, Err(status::BAD_REQUEST)),
            ("S", r#"{"multi_last":[""]}"#, Err(status::NO_RESULTS)),
            ("S", r#"{"multi_last":["a"],"next_by_subj":"a"}"#, Err(status::BAD_REQUEST)),
        ] {
            let subject = format!("{PREFIX}{names}");
            assert_eq!(parse(subject.as_bytes(), b"", payload.as_bytes()), expected, "{names} {payload}");
        }
    }

    #[test]
    fn an_answer_keeps_the_headers_of_the_message() {
        let (headers, time) = (b"NATS/1.0\r\nA: b\r\n\r\n", Timestamp(1_000_000_000));
        let mut out = Vec::new();
        write_headers(&mut out, "S", &StoredMessage { subject: b"s.a", seq: 2, headers, payload: b"", time }, None);
        let expected = "NATS/1.0\r\nA: b\r\nNats-Stream: S\r\nNats-Subject: s.a\r\nNats-Sequence: 2\r\n\
                        Nats-Time-Stamp: 1970-01-01T00:00:01Z\r\n\r\n";
        assert_eq!(out, expected.as_bytes());
    }
}
