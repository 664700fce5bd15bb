//! What the publishers of atomic and fast batches send and are told.

use serde::Serialize;

use super::headers;
use crate::jetstream::api::decimal::number;
use crate::jetstream::api::errors::{ApiError, refuse_if};
use crate::jetstream::api::{PersistMode, PubAck, StreamConfig, json, level};
use crate::protocol::headers::HeaderBlock;

pub const ID_BYTES_MAX: usize = 64;
pub const COMMIT: &str = "Nats-Batch-Commit";
pub const REQUIRED_LEVEL: &str = "Nats-Required-Api-Level";
const FAST_SUFFIX: &[u8] = b".$FI";
/// For a publisher that asks for none.
const USUAL_FLOW: u16 = 10;

fn error(code: u16, err_code: u16, description: impl Into<std::borrow::Cow<'static, str>>) -> ApiError {
    ApiError { code, err_code, description: description.into() }
}

impl ApiError {
    pub fn atomic_sequence_missing() -> Self {
        error(400, 10175, "atomic publish sequence is missing")
    }

    pub fn atomic_incomplete() -> Self {
        error(400, 10176, "atomic publish batch is incomplete")
    }

    pub fn atomic_header_unsupported(name: &str) -> Self {
        error(400, 10177, format!("atomic publish unsupported header used: {name}"))
    }

    pub fn atomic_id_invalid() -> Self {
        error(400, 10179, "atomic publish batch ID is invalid")
    }

    pub fn atomic_too_large(limit: impl std::fmt::Display) -> Self {
        error(400, 10199, format!("atomic publish batch is too large: {limit}"))
    }

    pub fn atomic_commit_invalid() -> Self {
        error(400, 10200, "atomic publish batch commit is invalid")
    }

    pub fn atomic_too_many() -> Self {
        error(429, 10210, "atomic publish too many inflight")
    }

    pub fn fast_pattern_invalid() -> Self {
        error(400, 10206, "batch publish pattern is invalid")
    }

    pub fn fast_id_invalid() -> Self {
        error(400, 10207, "batch publish ID is invalid")
    }

    pub fn fast_id_unknown() -> Self {
        error(400, 10208, "batch publish ID unknown")
    }

    pub fn fast_too_many() -> Self {
        error(429, 10211, "batch publish too many inflight")
    }
}

impl StreamConfig {
    /// The API level that its batches need.
    pub(in crate::jetstream::api) fn batch_level(&self) -> u32 {
        if self.allow_batched { 4 } else { 2 * u32::from(self.allow_atomic) }
    }

    pub(in crate::jetstream::api) fn check_batching(&self) -> Result<(), ApiError> {
        refuse_if(self.allow_atomic && self.persist_mode == PersistMode::Async, || {
            ApiError::invalid_config("async persist mode is not supported with atomic batch publish")
        })?;
        let is_mirror = self.mirror.is_some();
        refuse_if(is_mirror && self.allow_atomic, || {
            error(400, 10198, "stream mirrors can not also use atomic publishing")
        })?;
        refuse_if(is_mirror && self.allow_batched, || {
            error(400, 10209, "stream mirrors can not also use batch publishing")
        })
    }
}

/// Whether a message of a batch asks for an API level. It is refused if that is too high.
pub fn asks_for_level(block: &[u8]) -> Result<bool, ApiError> {
    level::check_required_level(block).map(|()| headers::find(block, REQUIRED_LEVEL.as_bytes()).is_some())
}

/// What a message does to its batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Add,
    /// It is the last.
    Commit,
    /// The one before it was the last.
    End,
    /// It asks how far a fast batch has come.
    Ping,
}

/// The headers of a message in an atomic batch.
#[derive(Debug, PartialEq)]
pub struct Part<'a> {
    pub id: &'a [u8],
    pub seq: Option<u64>,
    /// `None` for a commit header that means nothing.
    pub step: Option<Step>,
}

impl<'a> Part<'a> {
    pub fn find(block: &'a [u8]) -> Option<Self> {
        let id = headers::find(block, b"Nats-Batch-Id")?;
        // Unlike other headers, it counts even if it is empty.
        let commit = HeaderBlock(block).fields().find(|&(name, _)| name == COMMIT.as_bytes());
        let step = match commit.map(|(_, value)| value) {
            None => Some(Step::Add),
            Some(b"1") => Some(Step::Commit),
            Some(b"eob") => Some(Step::End),
            Some(_) => None,
        };
        Some(Self { id, seq: headers::find(block, b"Nats-Batch-Sequence").and_then(number), step })
    }
}

/// The reply subject of a message in a fast batch: `<prefix>.<id>.<flow>.<ok or fail>.<sequence>.<operation>.$FI`.
#[derive(Debug, PartialEq)]
pub struct FastReply<'a> {
    pub id: &'a [u8],
    /// The most messages that the publisher wants between two acks.
    pub flow_max: u16,
    pub allows_gaps: bool,
    pub seq: u64,
    pub step: Step,
}

impl<'a> FastReply<'a> {
    #[inline]
    pub fn is_meant_by(reply: &[u8]) -> bool {
        reply.ends_with(FAST_SUFFIX)
    }

    pub fn parse(reply: &'a [u8]) -> Option<Self> {
        let mut tokens = reply.strip_suffix(FAST_SUFFIX)?.rsplit(|&byte| byte == b'.');
        let (operation, seq) = (number(tokens.next()?)?, number(tokens.next()?)?);
        let step = match (operation, seq) {
            (_, 0 | u64::MAX) => return None,
            (0, 1) | (1, 2..) => Step::Add,
            (2, _) => Step::Commit,
            (3, 2..) => Step::End,
            (4, _) => Step::Ping,
            _ => return None,
        };
        let allows_gaps = Some(tokens.next()?).filter(|mode| matches!(*mode, b"ok" | b"fail"))? == b"ok";
        let flow = number(tokens.next()?).filter(|&flow| flow > 0);
        let flow_max = flow.map_or(USUAL_FLOW, |flow| flow.try_into().unwrap_or(u16::MAX));
        let (id, _prefix) = (tokens.next()?, tokens.next()?);
        Some(Self { id, flow_max, allows_gaps, seq, step })
    }
}

/// What the publisher of a fast batch hears before its end.
#[derive(Debug, Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum FlowControl<'a> {
    /// All up to `seq` is dealt with, and the next ack comes after `msgs` more.
    Ack {
        seq: u64,
        msgs: u16,
    },
    /// `seq` came where `last_seq` was due.
    Gap {
        last_seq: u64,
        seq: u64,
    },
    Err {
        seq: u64,
        error: &'a ApiError,
    },
}

impl FlowControl<'_> {
    pub fn write(&self, out: &mut Vec<u8>) {
        json::append(out, self);
    }
}

impl PubAck {
    /// Adds to an ack that has just been written.
    pub fn add_batch(out: &mut Vec<u8>, id: &[u8], count: u64) {
        out.pop();
        out.extend_from_slice(br#","batch":"#);
        json::append(out, &*String::from_utf8_lossy(id));
        for part in [r#","count":"#, itoa::Buffer::new().format(count), "}"] {
            out.extend_from_slice(part.as_bytes());
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AbandonReason {
    Timeout,
    Large,
    Incomplete,
    Unsupported,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fast_reply_is_read_from_its_end() {
        let expected = FastReply { id: b"id", flow_max: u16::MAX, allows_gaps: true, seq: 7, step: Step::End };
        assert_eq!(FastReply::parse(b"a.b.id.70000.ok.7.3.$FI"), Some(expected));
        assert_eq!(FastReply::parse(b"a.id.x.fail.1.0.$FI").unwrap().flow_max, USUAL_FLOW);
        for reply in
            ["id.1.ok.1.0", "a.id.1.no.1.0", "a.id.1.ok.2.0", "a.id.1.ok.1.1", "a.id.1.ok.1.3", "a.id.1.ok.0.4"]
        {
            assert_eq!(FastReply::parse(format!("{reply}.$FI").as_bytes()), None, "{reply}");
        }
    }

    #[test]
    fn an_id_stays_text_in_an_ack() {
        let mut ack = Vec::new();
        PubAck::new("S").write_stored(&mut ack, 4);
        PubAck::add_batch(&mut ack, b"\"\xff", 3);
        assert_eq!(
            String::from_utf8(ack).unwrap(),
            "{\"stream\":\"S\",\"seq\":4,\"batch\":\"\\\"\u{fffd}\",\"count\":3}"
        );
    }
}
