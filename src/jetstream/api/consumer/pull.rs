//! A request for a consumer's next messages.

use std::io::Write;
use std::time::Duration;

use serde::Deserialize;

use super::config::{ConsumerConfig, PriorityPolicy};
use super::priority::{PinId, PullPriority};
use super::rules::exceeds;
use crate::jetstream::api::time::{GoDuration, duration};
use crate::jetstream::api::{decimal, json, level};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PullRequest {
    /// At least 1.
    pub batch: u64,
    pub max_bytes: Option<u64>,
    /// Without it the request waits for ever. It is zero for a request that had expired when it was sent.
    pub expires: Option<Duration>,
    pub no_wait: bool,
    pub idle_heartbeat: Option<Duration>,
    pub priority: PullPriority,
}

/// Why a pull is not taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PullRefusal {
    PushBased,
    RequiredApiLevel,
    BadRequest(&'static str),
    ExceedsBatch(i64),
    ExceedsExpires(i64),
    ExceedsMaxBytes(i64),
}

/// With an `Option` for every field, what clients send parses without the detour through `json`, which allocates.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    batch: Option<i64>,
    max_bytes: Option<i64>,
    expires: Option<i64>,
    no_wait: Option<bool>,
    idle_heartbeat: Option<i64>,
    min_pending: Option<i64>,
    min_ack_pending: Option<i64>,
    id: Option<String>,
    priority: Option<i64>,
    group: Option<String>,
}

impl PullRequest {
    /// What a consumer listens to for pulls.
    pub fn subject(stream: &str, consumer: &str) -> String {
        format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}")
    }

    /// Reads a payload that is empty, a number or JSON, and holds it to the limits of the `consumer`.
    pub fn parse(headers: &[u8], payload: &[u8], consumer: &ConsumerConfig) -> Result<Self, PullRefusal> {
        let refuse_if = |is_broken: bool, refusal| if is_broken { Err(refusal) } else { Ok(()) };
        let bad_if = |is_broken, cause| refuse_if(is_broken, PullRefusal::BadRequest(cause));
        refuse_if(consumer.is_push(), PullRefusal::PushBased)?;
        refuse_if(level::check_required_level(headers).is_err(), PullRefusal::RequiredApiLevel)?;
        let payload = payload.trim_ascii();
        let fields = Fields::parse(payload).ok_or(PullRefusal::BadRequest("invalid JSON"))?;
        let [batch, max_bytes, expires, heartbeat] =
            [fields.batch, fields.max_bytes, fields.expires, fields.idle_heartbeat].map(Option::unwrap_or_default);
        bad_if(heartbeat > 0 && heartbeat > expires / 2, "heartbeat value too large")?;
        refuse_if(exceeds(batch, consumer.max_batch), PullRefusal::ExceedsBatch(consumer.max_batch))?;
        refuse_if(exceeds(expires, consumer.max_expires.0), PullRefusal::ExceedsExpires(consumer.max_expires.0))?;
        refuse_if(exceeds(max_bytes, consumer.max_bytes), PullRefusal::ExceedsMaxBytes(consumer.max_bytes))?;
        Ok(Self {
            batch: batch.max(1) as u64,
            max_bytes: (max_bytes > 0).then_some(max_bytes as u64),
            expires: (expires != 0).then(|| duration(expires).unwrap_or_default()),
            no_wait: fields.no_wait.unwrap_or(false),
            idle_heartbeat: duration(heartbeat),
            priority: if payload.starts_with(b"{") { fields.priority(consumer)? } else { PullPriority::default() },
        })
    }
}

impl Fields {
    fn priority(
        &self,
        ConsumerConfig { priority_policy, priority_groups, .. }: &ConsumerConfig,
    ) -> Result<PullPriority, PullRefusal> {
        let bad_if = |is_broken: bool, cause| if is_broken { Err(PullRefusal::BadRequest(cause)) } else { Ok(()) };
        let [min_pending, min_ack_pending, priority] =
            [self.min_pending, self.min_ack_pending, self.priority].map(Option::unwrap_or_default);
        let [id, group] = [&self.id, &self.group].map(|text| text.as_deref().filter(|text| !text.is_empty()));
        let sets_threshold = min_pending != 0 || min_ack_pending != 0;
        bad_if(sets_threshold && *priority_policy != PriorityPolicy::Overflow, "Not a Overflow Priority consumer")?;
        bad_if(
            id.is_some() && *priority_policy != PriorityPolicy::PinnedClient,
            "Not a Pinned Client Priority consumer",
        )?;
        bad_if(!(0..=9).contains(&priority), "Priority must be between 0 and 9")?;
        if *priority_policy == PriorityPolicy::None {
            return Ok(PullPriority::default());
        }
        bad_if(group.is_none(), "Priority Group missing")?;
        let place = priority_groups.iter().position(|name| Some(name.as_str()) == group);
        bad_if(place.is_none(), "Invalid Priority Group")?;
        Ok(PullPriority {
            group: place.map(|place| place as u32),
            priority: priority as u8,
            pin: id.map(PinId::new),
            min_pending: min_pending.max(0) as u64,
            min_ack_pending: min_ack_pending.max(0) as u64,
        })
    }

    fn parse(text: &[u8]) -> Option<Self> {
        if text.starts_with(b"{") {
            serde_json::from_slice(text).or_else(|_| json::decode(text, false)).ok()
        } else {
            Some(Self { batch: decimal::number(text).and_then(|batch| batch.try_into().ok()), ..Self::default() })
        }
    }
}

impl PullRefusal {
    /// Appends the header block to answer with.
    pub fn write(self, out: &mut Vec<u8>) {
        match self {
            Self::RequiredApiLevel => out.write_all(crate::jetstream::api::message::status::REQUIRED_API_LEVEL),
            Self::PushBased => write!(out, "NATS/1.0 409 Consumer is push based\r\n\r\n"),
            Self::BadRequest(cause) => write!(out, "NATS/1.0 400 Bad Request - {cause}\r\n\r\n"),
            Self::ExceedsBatch(max) => write!(out, "NATS/1.0 409 Exceeded MaxRequestBatch of {max}\r\n\r\n"),
            Self::ExceedsExpires(ns) => {
                write!(out, "NATS/1.0 409 Exceeded MaxRequestExpires of {}\r\n\r\n", GoDuration(ns))
            }
            Self::ExceedsMaxBytes(max) => write!(out, "NATS/1.0 409 Exceeded MaxRequestMaxBytes of {max}\r\n\r\n"),
        }
        .expect("a vector takes every write");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::time::Nanos;

    #[test]
    fn a_pull_is_empty_a_number_or_json() {
        let one = PullRequest {
            batch: 1,
            max_bytes: None,
            expires: None,
            no_wait: false,
            idle_heartbeat: None,
            priority: PullPriority::default(),
        };
        let ns = |ns| Some(Duration::from_nanos(ns));
        for (payload, expected) in [
            ("", one),
            ("next", one),
            (" 7 ", PullRequest { batch: 7, ..one }),
            (r#"{"batch":0,"no_wait":true,"group":null}"#, PullRequest { no_wait: true, ..one }),
            (r#"{"Batch":2,"max_bytes":9,"other":[]}"#, PullRequest { batch: 2, max_bytes: Some(9), ..one }),
            (r#"{"expires":10,"idle_heartbeat":5}"#, PullRequest { expires: ns(10), idle_heartbeat: ns(5), ..one }),
            (r#"{"expires":-5}"#, PullRequest { expires: ns(0), ..one }),
        ] {
            assert_eq!(PullRequest::parse(b"", payload.as_bytes(), &Default::default()), Ok(expected), "{payload}");
        }
    }

    #[test]
    fn a_refusal_says_which_limit_was_passed() {
        let consumer =
            ConsumerConfig { max_batch: 2, max_expires: Nanos(1_500_000_000), max_bytes: 3, ..Default::default() };
        for (payload, status) in [
            ("3", "409 Exceeded MaxRequestBatch of 2"),
            (r#"{"expires":2000000000}"#, "409 Exceeded MaxRequestExpires of 1.5s"),
            (r#"{"max_bytes":4}"#, "409 Exceeded MaxRequestMaxBytes of 3"),
            (r#"{"expires":9,"idle_heartbeat":5}"#, "400 Bad Request - heartbeat value too large"),
            (r#"{"min_pending":1}"#, "400 Bad Request - Not a Overflow Priority consumer"),
            ("{broken", "400 Bad Request - invalid JSON"),
        ] {
            let mut out = Vec::new();
            PullRequest::parse(b"", payload.as_bytes(), &consumer).unwrap_err().write(&mut out);
            assert_eq!(String::from_utf8(out).unwrap(), format!("NATS/1.0 {status}\r\n\r\n"));
        }
    }
}
