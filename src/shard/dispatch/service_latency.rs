//! Times the sampled requests to an exported service, and reports each in the exporter's account.
//!
//! A request that is sampled allocates; the others do not.

use std::time::{Duration, Instant};

use serde_json::{Map, Value, json};

use super::imports::ImportPath;
use super::requester::Requester;
use super::{Backpressure, Dispatcher};
use crate::base::ids::AccountId;
use crate::config::SampledReports;
use crate::protocol::Message;
use crate::protocol::headers::HeaderBlock;
use crate::rings::{Envelope, OriginKind};
use crate::sublist::Resolver;

/// A measurement's memory, besides the headers that it keeps.
const BYTES: usize = 1024;

pub struct Measurement {
    pub bytes: usize,
    account: AccountId,
    subject: String,
    began_at: Instant,
    requester: Value,
    responder: Value,
    /// The tracing headers that asked for it.
    headers: Map<String, Value>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Answered,
    NoReplySubject,
    /// The requester had stopped listening when the response came.
    Abandoned,
    NoResponders,
    Unanswered,
}

impl Measurement {
    /// `None` if this request is not in the sample.
    pub fn begin(
        latency: &SampledReports,
        (request, requester): (&Message<'_>, &Requester<'_>),
        (account, now): (AccountId, Instant),
        rng: &mut fastrand::Rng,
    ) -> Option<Box<Self>> {
        let is_drawn = rng.u8(..100) < latency.percent;
        let headers = if is_drawn { Map::new() } else { sampling_headers(str::from_utf8(request.headers()).ok()?)? };
        Some(Box::new(Self {
            bytes: BYTES + request.headers().len(),
            account,
            subject: latency.subject.clone(),
            began_at: now,
            requester: json!(requester),
            responder: Value::Null,
            headers,
        }))
    }

    pub fn note_responder(&mut self, json: &[u8]) {
        self.responder = serde_json::from_slice(json).unwrap_or_default();
    }
}

/// The headers of the Jaeger, Zipkin or W3C trace that a request belongs to, if they say that it is sampled.
fn sampling_headers(block: &str) -> Option<Map<String, Value>> {
    let text = |bytes| str::from_utf8(bytes).expect("text that is cut at ASCII stays text");
    let all = || HeaderBlock(block.as_bytes()).lenient_fields().map(|(name, value)| (text(name), text(value)));
    let get = |wanted: &str| all().find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value);
    let has_flag = |id: &str, separator: char| {
        let flags = id.split(separator).nth(3).filter(|_| id.split(separator).count() == 4);
        flags.and_then(|flags| u8::from_str_radix(flags, 16).ok()).is_some_and(|flags| flags & 1 == 1)
    };
    let (is_sampled, prefixes): (_, &[&str]) = if let Some(id) = get("uber-trace-id") {
        (has_flag(id, ':'), &["uber-trace-id", "uberctx-"])
    } else if let Some(choice) =
        get("x-b3-sampled").filter(|it| matches!(*it, "0" | "1")).or(get("x-b3-traceid").and(Some("1")))
    {
        (choice == "1", &["x-b3-"])
    } else if let Some(b3) = get("b3") {
        (b3 != "0" && b3.split('-').nth(2) != Some("0"), &["b3"])
    } else {
        (has_flag(get("traceparent")?, '-'), &["traceparent", "tracestate"])
    };
    let kept = all().filter(|(name, _)| prefixes.iter().any(|prefix| name.to_ascii_lowercase().starts_with(prefix)));
    is_sampled.then(|| kept.map(|(name, value)| (canonical(name), json!([value]))).collect())
}

/// As Go spells a header's name.
fn canonical(name: &str) -> String {
    let before = ['-'].into_iter().chain(name.chars());
    let cased = |(before, c): (char, char)| if before == '-' { c.to_ascii_uppercase() } else { c.to_ascii_lowercase() };
    before.zip(name.chars()).map(cased).collect()
}

impl Dispatcher {
    #[cold]
    pub fn report_latency(
        &mut self,
        resolver: &mut Resolver,
        measurement: Measurement,
        outcome: Outcome,
        backpressure: &mut Backpressure,
    ) {
        let Measurement { account, subject, began_at, requester, responder, headers, .. } = measurement;
        let rtt = |client: &Value| Duration::from_nanos(client["rtt"].as_u64().unwrap_or(0));
        let (status, description) = match outcome {
            Outcome::Answered => (200, None),
            Outcome::NoReplySubject => (400, Some("Bad Request")),
            Outcome::Abandoned => (408, Some("Request Timeout")),
            Outcome::NoResponders => (503, Some("Service Unavailable")),
            Outcome::Unanswered => (504, Some("Service Timeout")),
        };
        let (now, shared, is_answered) = (self.connections.now, &self.connections.shared, outcome == Outcome::Answered);
        let nanos = |time: Duration| if is_answered { time.as_nanos() as u64 } else { 0 };
        let mut event = json!({
            "type": "io.nats.server.metric.v1.service_latency",
            "id": std::iter::repeat_with(|| self.rng.alphanumeric()).take(22).collect::<String>(),
            "timestamp": shared.time_of(now).to_string(),
            "status": status,
            "description": description,
            "start": shared.time_of(began_at.checked_sub(rtt(&requester)).unwrap_or(began_at)).to_string(),
            "service": nanos((now - began_at).saturating_sub(rtt(&responder))),
            "system": 0,
            "total": nanos(now - began_at + rtt(&requester)),
            "requestor": requester,
            "responder": is_answered.then_some(responder),
            "header": Some(headers).filter(|headers| !headers.is_empty()),
        });
        event.as_object_mut().expect("it was just made").retain(|_, value| !value.is_null());
        let (json, mut tail) = (event.to_string(), Vec::new());
        let message = Message::compose(subject.as_bytes(), b"", b"", json.as_bytes(), &mut tail);
        let envelope = Envelope::new(message, self.connections.own_origin(OriginKind::LatencyReport, account));
        self.deliver_all(resolver, &envelope, ImportPath::of_latency_report(), backpressure);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tracing_headers_decide_whether_a_request_is_sampled() {
        let sampled = |lines: &str| sampling_headers(&format!("NATS/1.0\r\n{lines}\r\n\r\n")).map(Value::Object);
        assert_eq!(sampled("traceparent: 00-a-b-01\r\nOther: 1"), Some(json!({"Traceparent": ["00-a-b-01"]})));
        assert_eq!(sampled("X-B3-TraceId: 7"), Some(json!({"X-B3-Traceid": ["7"]})));
        assert!(sampled("Uber-Trace-Id: a:b:0:3").is_some() && sampled("B3: a-b").is_some());
        for unsampled in
            ["traceparent: 00-a-b-00", "Uber-Trace-Id: a:b:0:2", "X-B3-Sampled: 0\r\nX-B3-TraceId: 7", "B3: 0", ""]
        {
            assert_eq!(sampled(unsampled), None, "{unsampled}");
        }
    }
}
