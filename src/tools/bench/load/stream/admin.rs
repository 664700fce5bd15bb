//! The calls to JetStream's API that prepare a run, check it and clean up after it.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::acks::Ack;
use super::{Stream, frames, new_inbox};
use crate::tools::bench::BenchError;
use crate::tools::bench::load::dialer::Dialer;
use crate::tools::bench::load::{Fault, Setup, stamp};
use crate::tools::client::{ClientError, Connection, parse_answer};

pub const CONSUMER: &str = "reader";
/// Long enough that a stall never causes a redelivery, which would read as a duplicate.
const ACK_WAIT: Duration = Duration::from_secs(3600);
/// A consumer's default, which is raised only for a scenario that asks for more messages at once.
const MAX_ACK_PENDING: u64 = 1000;

#[derive(Deserialize)]
struct StreamInfo {
    state: StreamState,
}

#[derive(Deserialize)]
struct StreamState {
    messages: u64,
    last_seq: u64,
}

#[derive(Deserialize)]
struct Found {
    message: StoredMessage,
}

#[derive(Deserialize)]
struct StoredMessage {
    subject: String,
    #[serde(default)]
    data: String,
}

/// The stream that nats.go makes for a bucket with nothing but a name.
fn bucket_config(name: &str, root: &str) -> Value {
    json!({
        "name": name,
        "subjects": [format!("{root}.>")],
        "retention": "limits",
        "storage": "file",
        "num_replicas": 1,
        "max_msgs_per_subject": 1,
        "discard": "new",
        "duplicate_window": Duration::from_secs(120).as_nanos() as u64,
        "deny_delete": true,
        "allow_rollup_hdrs": true,
        "allow_direct": true,
    })
}

/// A connection for a few calls in a row. It answers PINGs only during a call, so it is not kept through a run.
pub struct Admin<'a> {
    stream: &'a Stream<'a>,
    connection: Connection,
    inbox: String,
    requests: u64,
}

impl<'a> Admin<'a> {
    pub fn connect(stream: &'a Stream, setup: &Setup) -> Result<Self, BenchError> {
        let inbox = new_inbox();
        let connection = Dialer::new(stream.scenario, setup).open(format!("SUB {inbox}.* 1\r\n").as_bytes())?;
        if !connection.info().jetstream {
            return Err(BenchError::Input(format!("{}: JetStream is not enabled there; start it with -js", setup.url)));
        }
        Ok(Self { stream, connection, inbox, requests: 0 })
    }

    pub fn create_stream(&mut self) -> Result<(), BenchError> {
        let Stream { name, root, scenario, .. } = self.stream;
        let filter = if scenario.subjects == 1 { root.clone() } else { format!("{root}.>") };
        let config = if scenario.kind.is_key_value() {
            bucket_config(name, root)
        } else {
            json!({ "name": name, "subjects": [filter], "storage": "file" })
        };
        self.call::<IgnoredAny>("create the stream", &format!("STREAM.CREATE.{name}"), Some(config))?;
        Ok(())
    }

    pub fn delete_stream(&mut self) -> Result<(), BenchError> {
        self.call::<IgnoredAny>("delete the stream", &format!("STREAM.DELETE.{}", self.stream.name), None)?;
        Ok(())
    }

    pub fn create_consumer(&mut self) -> Result<(), BenchError> {
        let Stream { name, scenario, .. } = self.stream;
        let config = json!({
            "durable_name": CONSUMER,
            "deliver_policy": "all",
            "ack_policy": "explicit",
            "ack_wait": ACK_WAIT.as_nanos() as u64,
            "max_ack_pending": MAX_ACK_PENDING.max(scenario.batch * scenario.pulls),
        });
        let body = json!({ "stream_name": name, "config": config });
        self.call::<IgnoredAny>("create the consumer", &format!("CONSUMER.CREATE.{name}.{CONSUMER}"), Some(body))?;
        Ok(())
    }

    /// Checks that the stream holds as many messages as were acknowledged, or one for each key, and that the last one reads back.
    pub fn check_contents(&mut self) -> Result<(), BenchError> {
        let Stream { ref name, scenario, stored: expected, .. } = *self.stream;
        let info: StreamInfo = self.call("read the stream's state", &format!("STREAM.INFO.{name}"), None)?;
        let StreamState { messages, last_seq } = info.state;
        let kept = if scenario.kind.is_key_value() { expected.min(scenario.subjects as u64) } else { expected };
        if (messages, last_seq) != (kept, expected) {
            return Err(Fault::Count { expected, kept, messages, last_seq }.into());
        }
        let last = json!({ "seq": expected });
        let Found { message } = self.call("read the last message", &format!("STREAM.MSG.GET.{name}"), Some(last))?;
        let mut sent = vec![stamp::FILLER; scenario.size.0];
        stamp::put_seq(&mut sent, expected);
        let require = |holds: bool, part| if holds { Ok(()) } else { Err(Fault::Damaged { expected, part }) };
        let subjects = self.stream.subjects();
        let subject = subjects.get(self.stream.order().index(expected, subjects.count()));
        require(message.subject.as_bytes() == subject, "subject")?;
        Ok(require(message.data == BASE64_STANDARD.encode(sent), "payload")?)
    }

    /// Publishes the last id again, which shows whether the server did the work of remembering ids.
    pub fn check_last_id_is_known(&mut self, id_prefix: &str) -> Result<(), BenchError> {
        let (seq, subjects) = (self.stream.stored, self.stream.subjects());
        let (subject, headers) = (frames::subject(&subjects, seq), frames::id_headers(id_prefix, seq));
        let ack: Ack = self.request("repeat a message id", subject, &headers, b"")?;
        if ack.duplicate && ack.seq == seq { Ok(()) } else { Err(Fault::IdForgotten { seq }.into()) }
    }

    fn call<T: DeserializeOwned>(&mut self, action: &'static str, api: &str, body: Option<Value>) -> Result<T, Fault> {
        let body = body.map(|body| body.to_string()).unwrap_or_default();
        self.request(action, format!("$JS.API.{api}").as_bytes(), b"", body.as_bytes())
    }

    fn request<T: DeserializeOwned>(
        &mut self,
        action: &'static str,
        subject: &[u8],
        headers: &[u8],
        payload: &[u8],
    ) -> Result<T, Fault> {
        self.requests += 1;
        let reply = format!("{}.{}", self.inbox, self.requests);
        (self.connection.request(subject, reply.as_bytes(), headers, payload))
            .and_then(|answer| parse_answer(&answer))
            .map_err(|source: ClientError| Fault::Api { action, source })
    }
}
