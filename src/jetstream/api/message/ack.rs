//! Acknowledgements in both directions: a stream's to a publisher, and a reader's to a consumer.

use std::time::Duration;

use serde::Deserialize;

use crate::base::time::Timestamp;
use crate::jetstream::api::decimal;
use crate::jetstream::api::errors::ApiError;
use crate::jetstream::api::json;
use crate::jetstream::api::time::duration;

/// Writes a stream's answers to publishes.
#[derive(Debug, Clone)]
pub struct PubAck {
    /// `"stream":"<name>","seq":`, with the name escaped once.
    fields: Box<[u8]>,
}

impl PubAck {
    pub fn new(stream: &str) -> Self {
        let mut fields = br#""stream":"#.to_vec();
        json::append(&mut fields, stream);
        fields.extend_from_slice(br#","seq":"#);
        Self { fields: fields.into() }
    }

    /// An empty `domain` is left out.
    pub fn in_domain(self, domain: &str) -> Self {
        let mut fields = self.fields.into_vec();
        if !domain.is_empty() {
            fields.truncate(fields.len() - br#""seq":"#.len());
            fields.extend_from_slice(br#""domain":"#);
            json::append(&mut fields, domain);
            fields.extend_from_slice(br#","seq":"#);
        }
        Self { fields: fields.into() }
    }

    #[inline]
    pub fn write_stored(&self, out: &mut Vec<u8>, seq: u64) {
        self.write(out, b"{", seq, b"}");
    }

    /// `seq` is that of the original.
    pub fn write_duplicate(&self, out: &mut Vec<u8>, seq: u64) {
        self.write(out, b"{", seq, br#","duplicate":true}"#);
    }

    pub fn write_error(&self, out: &mut Vec<u8>, error: &ApiError) {
        out.extend_from_slice(br#"{"error":"#);
        json::append(out, error);
        self.write(out, b",", 0, b"}");
    }

    #[inline]
    fn write(&self, out: &mut Vec<u8>, before: &[u8], seq: u64, after: &[u8]) {
        for part in [before, &self.fields, itoa::Buffer::new().format(seq).as_bytes(), after] {
            out.extend_from_slice(part);
        }
    }
}

/// What a reader says of a delivery.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ack<'a> {
    Done,
    /// Deliver it again. A delay that cannot be read counts as none.
    Nak {
        delay: Option<Duration>,
    },
    /// Start `ack_wait` anew.
    InProgress,
    /// Never deliver it again.
    Term {
        reason: &'a [u8],
    },
    /// Done, and the payload of a pull whose messages go to the reply subject.
    Next {
        pull: &'a [u8],
    },
}

impl<'a> Ack<'a> {
    /// `None` for a payload that means nothing.
    #[inline]
    pub fn parse(payload: &'a [u8]) -> Option<Self> {
        Some(match payload {
            b"" | b"+ACK" | b"+OK" => Self::Done,
            b"+WPI" => Self::InProgress,
            [b'-', b'N', b'A', b'K', rest @ ..] => Self::Nak { delay: delay(rest.trim_ascii()) },
            [b'+', b'N', b'X', b'T', pull @ ..] => Self::Next { pull },
            _ => Self::Term { reason: payload.strip_prefix(b"+TERM")?.trim_ascii() },
        })
    }
}

fn delay(text: &[u8]) -> Option<Duration> {
    #[derive(Deserialize)]
    struct Fields {
        delay: i64,
    }
    match text.first()? {
        b'{' => duration(serde_json::from_slice::<Fields>(text).or_else(|_| json::decode(text, false)).ok()?.delay),
        _ => crate::base::duration::parse(str::from_utf8(text).ok()?).ok().filter(|delay| !delay.is_zero()),
    }
}

/// The numbers that follow `$JS.ACK.<stream>.<consumer>.` in the reply subject of a delivery.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AckSubject {
    pub deliveries: u64,
    pub stream_seq: u64,
    pub consumer_seq: u64,
    /// When the message was stored.
    pub time: Timestamp,
    /// Messages that the consumer has yet to deliver for the first time.
    pub pending: u64,
}

impl AckSubject {
    pub fn prefix(stream: &str, consumer: &str) -> String {
        format!("$JS.ACK.{stream}.{consumer}.")
    }

    /// What a consumer listens to for acks.
    pub fn filter(stream: &str, consumer: &str) -> String {
        Self::prefix(stream, consumer) + ">"
    }

    /// Reads what follows the prefix.
    #[inline]
    pub fn parse(numbers: &[u8]) -> Option<Self> {
        let (mut dotted, mut rest) = ([0; 4], numbers);
        for number in &mut dotted {
            (*number, rest) = decimal::leading_number(rest)?;
            rest = rest.strip_prefix(b".")?;
        }
        let [deliveries, stream_seq, consumer_seq, time] = dotted;
        let (time, pending) = (Timestamp(time.try_into().ok()?), decimal::number(rest)?);
        Some(Self { deliveries, stream_seq, consumer_seq, time, pending })
    }

    /// Appends what follows the prefix.
    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) {
        for number in [self.deliveries, self.stream_seq, self.consumer_seq, self.time.0.max(0) as u64] {
            decimal::append(out, number);
            out.push(b'.');
        }
        decimal::append(out, self.pending);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_publish_is_answered_in_json_whatever_the_stream_is_called() {
        let (ack, mut out) = (PubAck::new("S\""), Vec::new());
        ack.write_stored(&mut out, 1);
        ack.write_duplicate(&mut out, 2);
        ack.write_error(&mut out, &ApiError::wrong_last_sequence(3));
        let expected = concat!(
            r#"{"stream":"S\"","seq":1}{"stream":"S\"","seq":2,"duplicate":true}"#,
            r#"{"error":{"code":400,"err_code":10071,"description":"wrong last sequence: 3"},"stream":"S\"","seq":0}"#,
        );
        assert_eq!(out, expected.as_bytes());
    }

    #[test]
    fn every_kind_of_ack_parses() {
        for (payload, expected) in [
            ("", Some(Ack::Done)),
            ("+ACK", Some(Ack::Done)),
            ("+WPI", Some(Ack::InProgress)),
            ("-NAK", Some(Ack::Nak { delay: None })),
            ("-NAK soon", Some(Ack::Nak { delay: None })),
            ("-NAK 1.5s", Some(Ack::Nak { delay: Some(Duration::from_millis(1500)) })),
            (r#"-NAK {"delay": 7}"#, Some(Ack::Nak { delay: Some(Duration::from_nanos(7)) })),
            ("+TERM  no good ", Some(Ack::Term { reason: b"no good" })),
            ("+NXT 5", Some(Ack::Next { pull: b" 5" })),
            ("+ACK ", None),
        ] {
            assert_eq!(Ack::parse(payload.as_bytes()), expected, "{payload}");
        }
    }

    #[test]
    fn an_ack_subject_is_five_numbers() {
        let numbers = AckSubject { deliveries: 1, stream_seq: 2, consumer_seq: 3, time: Timestamp(4), pending: 5 };
        let mut out = Vec::new();
        numbers.write(&mut out);
        assert_eq!((&out[..], AckSubject::parse(&out)), (&b"1.2.3.4.5"[..], Some(numbers)));
        for bad in ["1.2.3.4", "1.2.3.4.5.6", "1..3.4.5", "1.-2.3.4.5", "1.99999999999999999999.3.4.5"] {
            assert_eq!(AckSubject::parse(bad.as_bytes()), None, "{bad}");
        }
    }
}
