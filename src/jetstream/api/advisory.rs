//! What JetStream publishes about itself under `$JS.EVENT`. The subject comes apart from the body, so that an event
//! which nobody listens for need not be written.

use std::sync::Arc;

use serde::Serialize;

use super::json::{self, is_zero};
use super::message::headers;
use super::response::as_text;
use super::time::GivenTime;
use crate::base::time::{Nanos, Timestamp};
use crate::protocol::REQUEST_INFO_HEADER;

#[derive(Debug, Clone, Copy, Serialize)]
#[serde(untagged)]
pub enum Advisory<'a> {
    Stream {
        stream: &'a str,
        action: Action,
    },
    /// Sent when a consumer is created or deleted, and not when it is updated.
    Consumer {
        stream: &'a str,
        consumer: &'a str,
        action: Action,
    },
    BatchAbandoned {
        stream: &'a str,
        #[serde(serialize_with = "as_text")]
        batch: &'a [u8],
        reason: super::message::batch::AbandonReason,
    },
    /// A request to the API, and its answer.
    Audit {
        server: &'a str,
        client: &'a Client,
        #[serde(serialize_with = "as_text")]
        subject: &'a [u8],
        #[serde(serialize_with = "as_text", skip_serializing_if = "is_zero")]
        request: &'a [u8],
        #[serde(serialize_with = "as_text")]
        response: &'a [u8],
    },
    Transfer(super::stream::transfer::Transfer<'a>),
    Nak(Delivery<'a>),
    Terminated {
        #[serde(flatten)]
        delivery: Delivery<'a>,
        #[serde(serialize_with = "as_text", skip_serializing_if = "is_zero")]
        reason: &'a [u8],
    },
    MaxDeliveries {
        stream: &'a str,
        consumer: &'a str,
        stream_seq: u64,
        deliveries: u64,
    },
    Pause {
        stream: &'a str,
        consumer: &'a str,
        paused: bool,
        pause_until: GivenTime,
    },
    Pinned {
        account: &'a str,
        stream: &'a str,
        consumer: &'a str,
        group: &'a str,
        pinned_id: &'a str,
    },
    Unpinned {
        account: &'a str,
        stream: &'a str,
        consumer: &'a str,
        group: &'a str,
        reason: &'a str,
    },
    /// A metric, for the share of acks that `sample_freq` asks for.
    AckSample {
        #[serde(flatten)]
        delivery: Delivery<'a>,
        /// Nanoseconds from the delivery to its ack.
        ack_time: Nanos,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Create,
    Modify,
    Delete,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Delivery<'a> {
    pub stream: &'a str,
    pub consumer: &'a str,
    pub consumer_seq: u64,
    pub stream_seq: u64,
    pub deliveries: u64,
}

/// Who made a request.
#[derive(Debug, Clone)]
pub struct Client {
    /// The JSON of nats-server's `ClientInfo`, which the requester's shard has put in a header.
    info: Vec<u8>,
    account: Arc<str>,
}

impl Client {
    /// A request without that header is the broker's own, and has only its `account`.
    pub fn of(request_headers: &[u8], account: &Arc<str>) -> Self {
        let info = headers::find(request_headers, REQUEST_INFO_HEADER).unwrap_or_default();
        Self { info: info.into(), account: Arc::clone(account) }
    }
}

impl Serialize for Client {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let info = serde_json::from_slice(&self.info).unwrap_or_else(|_| serde_json::json!({"acc": *self.account}));
        info.serialize(serializer)
    }
}

impl Advisory<'_> {
    pub fn write_subject(&self, out: &mut Vec<u8>) {
        let past = |action: &Action| match action {
            Action::Create => "CREATED",
            Action::Modify => "UPDATED",
            Action::Delete => "DELETED",
        };
        let tokens: &[&str] = match self {
            Self::Stream { stream, action } => &["ADVISORY.STREAM", past(action), stream],
            Self::Consumer { stream, consumer, action } => &["ADVISORY.CONSUMER", past(action), stream, consumer],
            Self::BatchAbandoned { stream, .. } => &["ADVISORY.STREAM.BATCH_ABANDONED", stream],
            Self::Audit { .. } => &["ADVISORY.API"],
            Self::Transfer(it) => &["ADVISORY.STREAM", it.names().0, it.stream],
            Self::Nak(about) => &["ADVISORY.CONSUMER.MSG_NAKED", about.stream, about.consumer],
            Self::Terminated { delivery, .. } => {
                &["ADVISORY.CONSUMER.MSG_TERMINATED", delivery.stream, delivery.consumer]
            }
            Self::MaxDeliveries { stream, consumer, .. } => &["ADVISORY.CONSUMER.MAX_DELIVERIES", stream, consumer],
            Self::Pause { stream, consumer, .. } => &["ADVISORY.CONSUMER.PAUSE", stream, consumer],
            Self::Pinned { stream, consumer, .. } => &["ADVISORY.CONSUMER.PINNED", stream, consumer],
            Self::Unpinned { stream, consumer, .. } => &["ADVISORY.CONSUMER.UNPINNED", stream, consumer],
            Self::AckSample { delivery, .. } => &["METRIC.CONSUMER.ACK", delivery.stream, delivery.consumer],
        };
        out.extend_from_slice(b"$JS.EVENT");
        for token in tokens {
            out.push(b'.');
            out.extend_from_slice(token.as_bytes());
        }
    }

    /// Appends the body. No two events may have the same `id`.
    pub fn write(&self, out: &mut Vec<u8>, id: &str, timestamp: Timestamp, domain: &str) {
        #[derive(Serialize)]
        struct Event<'a> {
            r#type: &'a str,
            id: &'a str,
            timestamp: Timestamp,
            #[serde(flatten)]
            advisory: &'a Advisory<'a>,
            #[serde(skip_serializing_if = "is_zero")]
            domain: &'a str,
        }
        let r#type = match self {
            Self::Stream { .. } => "io.nats.jetstream.advisory.v1.stream_action",
            Self::Consumer { .. } => "io.nats.jetstream.advisory.v1.consumer_action",
            Self::BatchAbandoned { .. } => "io.nats.jetstream.advisory.v1.stream_batch_abandoned",
            Self::Audit { .. } => "io.nats.jetstream.advisory.v1.api_audit",
            Self::Transfer(transfer) => transfer.names().1,
            Self::Nak(_) => "io.nats.jetstream.advisory.v1.nak",
            Self::Terminated { .. } => "io.nats.jetstream.advisory.v1.terminated",
            Self::MaxDeliveries { .. } => "io.nats.jetstream.advisory.v1.max_deliver",
            Self::Pause { .. } => "io.nats.jetstream.advisory.v1.consumer_pause",
            Self::Pinned { .. } => "io.nats.jetstream.advisory.v1.consumer_group_pinned",
            Self::Unpinned { .. } => "io.nats.jetstream.advisory.v1.consumer_group_unpinned",
            Self::AckSample { .. } => "io.nats.jetstream.metric.v1.consumer_ack",
        };
        json::append(out, &Event { r#type, id, timestamp, advisory: self, domain });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn an_advisory_is_one_flat_object_on_a_subject_that_names_its_consumer() {
        let delivery = Delivery { stream: "S", consumer: "C", consumer_seq: 1, stream_seq: 2, deliveries: 3 };
        let advisory = Advisory::Terminated { delivery, reason: b"\"bad\"" };
        let (mut subject, mut body) = (Vec::new(), Vec::new());
        advisory.write_subject(&mut subject);
        advisory.write(&mut body, "x", Timestamp(1_000_000_000), "");
        assert_eq!(subject, b"$JS.EVENT.ADVISORY.CONSUMER.MSG_TERMINATED.S.C");
        let expected = json!({
            "type": "io.nats.jetstream.advisory.v1.terminated", "id": "x", "timestamp": "1970-01-01T00:00:01Z",
            "stream": "S", "consumer": "C", "consumer_seq": 1, "stream_seq": 2, "deliveries": 3, "reason": "\"bad\"",
        });
        assert_eq!(serde_json::from_slice::<Value>(&body).unwrap(), expected);
    }
}
