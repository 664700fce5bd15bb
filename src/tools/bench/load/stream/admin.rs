//! The calls to JetStream's API that prepare a run, check it and clean up after it.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::acks::Ack;
use super::ledger::Published;
use super::requests::id_field;
use super::{Stream, new_inbox};
use crate::tools::bench::BenchError;
use crate::tools::bench::load::body::Body;
use crate::tools::bench::load::dialer::Dialer;
use crate::tools::bench::load::{Fault, Setup, stamp};
use crate::tools::bench::scenario::{Kind, Scenario, Storage};
use crate::tools::client::{ClientError, Connection, parse_answer};

/// Long enough that a stall never causes a redelivery, which would read as a duplicate.
const ACK_WAIT: Duration = Duration::from_secs(3600);
/// A consumer's default, which is raised only for a scenario that asks for more messages at once.
const MAX_ACK_PENDING: u64 = 1000;
/// Likewise, for open pulls.
const MAX_WAITING: u64 = 512;

pub fn consumer_name(number: u32) -> String {
    format!("reader-{number}")
}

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

/// The stream that nats.go makes for a bucket with nothing but a name and its storage.
fn bucket_config(name: &str, root: &str, storage: Storage) -> Value {
    json!({
        "name": name,
        "subjects": [format!("{root}.>")],
        "retention": "limits",
        "storage": storage,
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
    scenario: &'a Scenario,
    connection: Connection,
    inbox: String,
    requests: u64,
}

impl<'a> Admin<'a> {
    pub fn connect(scenario: &'a Scenario, setup: &Setup) -> Result<Self, BenchError> {
        let inbox = new_inbox();
        let connection = Dialer::new(scenario, setup).open(format!("SUB {inbox}.* 1\r\n").as_bytes())?;
        if !connection.info().jetstream {
            return Err(BenchError::Input(format!("{}: JetStream is not enabled there; start it with -js", setup.url)));
        }
        Ok(Self { scenario, connection, inbox, requests: 0 })
    }

    pub fn create_stream(&mut self, Stream { name, root, .. }: &Stream) -> Result<(), BenchError> {
        let Scenario { kind, subjects, storage, .. } = *self.scenario;
        let filter = if subjects == 1 { root.clone() } else { format!("{root}.>") };
        let config = if kind.is_key_value() {
            bucket_config(name, root, storage)
        } else {
            json!({ "name": name, "subjects": [filter], "storage": storage })
        };
        self.call::<IgnoredAny>("create the stream", &format!("STREAM.CREATE.{name}"), Some(config))?;
        Ok(())
    }

    pub fn delete_stream(&mut self, stream: &Stream) -> Result<(), BenchError> {
        self.call::<IgnoredAny>("delete the stream", &format!("STREAM.DELETE.{}", stream.name), None)?;
        Ok(())
    }

    pub fn create_consumers(&mut self, Stream { name, .. }: &Stream) -> Result<(), BenchError> {
        let scenario = self.scenario;
        let pulls = scenario.pulls * scenario.member_count() as u64;
        for consumer in (0..scenario.subscribers as u32).map(consumer_name) {
            let config = json!({
                "durable_name": consumer,
                "deliver_policy": "all",
                "ack_policy": "explicit",
                "ack_wait": ACK_WAIT.as_nanos() as u64,
                "max_ack_pending": MAX_ACK_PENDING.max(scenario.batch * pulls),
                "max_waiting": MAX_WAITING.max(pulls),
            });
            let body = json!({ "stream_name": name, "config": config });
            self.call::<IgnoredAny>("create the consumer", &format!("CONSUMER.CREATE.{name}.{consumer}"), Some(body))?;
        }
        Ok(())
    }

    /// Checks that the stream holds as many messages as were acknowledged, or one for each key, and that the last one
    /// reads back.
    pub fn check_contents(&mut self, stream: &Stream, body: &Body) -> Result<(), BenchError> {
        let (Scenario { kind, subjects, rate, .. }, name) = (self.scenario, &stream.name);
        let info: StreamInfo = self.call("read the stream's state", &format!("STREAM.INFO.{name}"), None)?;
        let (StreamState { messages, last_seq }, expected) = (info.state, stream.stored());
        let kept = if kind.is_key_value() { expected.min(*subjects as u64) } else { expected };
        if (messages, last_seq) != (kept, expected) {
            return Err(Fault::Count { expected, kept, messages, last_seq }.into());
        }
        let Some(Published { number, subject, .. }) = stream.ledger.acked().newest.clone() else { return Ok(()) };
        let last = json!({ "seq": expected });
        let Found { message } = self.call("read the last message", &format!("STREAM.MSG.GET.{name}"), Some(last))?;
        Fault::check_part(message.subject.as_bytes() == subject, expected, "subject")?;
        let payload = BASE64_STANDARD.decode(message.data).unwrap_or_default();
        let is_timed = *kind == Kind::Deliver && rate.is_some();
        let is_whole = payload.len() == body.size(number) && stamp::is_whole(&payload, number, is_timed);
        Ok(Fault::check_part(is_whole, expected, "payload")?)
    }

    /// Publishes the last id again, if there was one, which shows whether the server did the work of remembering ids.
    pub fn check_last_id_is_known(&mut self, stream: &Stream) -> Result<(), BenchError> {
        let newest = stream.ledger.acked().newest.clone();
        let Some(Published { seq, number, subject, id_prefix: Some(id_prefix) }) = newest else { return Ok(()) };
        let body = Body::plain(0).with_fields(&id_field(&id_prefix, number));
        let ack: Ack = self.request("repeat a message id", &subject, body.headers(), b"")?;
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
