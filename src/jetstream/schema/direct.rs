//! Direct get: a stored message comes back as a message, and a refusal as a status.

use super::request::{Get, GetFields};
use super::response::StoredMessage;
use super::{headers, json, level, status};

const PREFIX: &str = "$JS.API.DIRECT.GET.";

/// What a stream with `allow_direct` listens to.
pub fn filters(stream: &str) -> [String; 2] {
    [format!("{PREFIX}{stream}"), format!("{PREFIX}{stream}.>")]
}

/// Reads a request to one of `filters`. An error is the header block to answer with.
pub fn parse(subject: &[u8], headers: &[u8], payload: &[u8]) -> Result<Get, &'static [u8]> {
    level::check_required_level(headers).map_err(|_| status::REQUIRED_API_LEVEL)?;
    let mut fields: GetFields = json::decode(payload, false).map_err(|_| status::MALFORMED_REQUEST)?;
    if let Some(wanted) = subject.splitn(6, |&byte| byte == b'.').nth(5) {
        if fields != (GetFields { no_hdr: fields.no_hdr, max_bytes: fields.max_bytes, ..GetFields::default() }) {
            return Err(status::BAD_REQUEST);
        }
        fields.last_by_subj = String::from_utf8(wanted.into()).map_err(|_| status::BAD_REQUEST)?;
    }
    if fields.asks_for_many() {
        Err(status::BATCHES_NOT_SUPPORTED)
    } else if fields.names_no_message() {
        Err(status::EMPTY_REQUEST)
    } else {
        fields.into_get().ok_or(status::BAD_REQUEST)
    }
}

/// Appends the header block of an answer: the message's own headers, then those that say where it was stored.
pub fn write_headers(out: &mut Vec<u8>, stream: &str, message: &StoredMessage) {
    headers::reopen(out, message.headers);
    headers::write_field(out, "Nats-Stream", stream.as_bytes());
    headers::write_field(out, "Nats-Subject", message.subject);
    headers::write_number(out, "Nats-Sequence", message.seq);
    out.extend_from_slice(b"Nats-Time-Stamp: ");
    message.time.write(out);
    out.extend_from_slice(b"\r\n\r\n");
}

#[cfg(test)]
mod tests {
    use super::super::{Lookup, Timestamp};
    use super::*;

    #[test]
    fn a_request_names_one_message_in_its_body_or_its_subject() {
        for (names, payload, expected) in [
            ("S", r#"{"seq":2,"unknown":1}"#, Ok(Lookup::Seq(2))),
            ("S.a.b", "", Ok(Lookup::Last { filter: "a.b".into() })),
            ("S.a.b", r#"{"seq":2}"#, Err(status::BAD_REQUEST)),
            ("S", "", Err(status::EMPTY_REQUEST)),
            ("S", "{", Err(status::MALFORMED_REQUEST)),
            ("S", r#"{"seq":2,"last_by_subj":"a"}"#, Err(status::BAD_REQUEST)),
            ("S", r#"{"seq":2,"batch":5}"#, Err(status::BATCHES_NOT_SUPPORTED)),
            ("S", r#"{"multi_last":["a"]}"#, Err(status::BATCHES_NOT_SUPPORTED)),
        ] {
            let get = parse(format!("{PREFIX}{names}").as_bytes(), b"", payload.as_bytes());
            assert_eq!(get.map(|get| get.lookup), expected, "{names} {payload}");
        }
    }

    #[test]
    fn an_answer_keeps_the_headers_of_the_message() {
        let (headers, time) = (b"NATS/1.0\r\nA: b\r\n\r\n", Timestamp(1_000_000_000));
        let mut out = Vec::new();
        write_headers(&mut out, "S", &StoredMessage { subject: b"s.a", seq: 2, headers, payload: b"", time });
        let expected = "NATS/1.0\r\nA: b\r\nNats-Stream: S\r\nNats-Subject: s.a\r\nNats-Sequence: 2\r\n\
                        Nats-Time-Stamp: 1970-01-01T00:00:01Z\r\n\r\n";
        assert_eq!(out, expected.as_bytes());
    }
}
