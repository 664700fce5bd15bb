//! `/healthz`: whether the broker takes clients, and its streams are in service. It waits for no shard.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tracing::warn;

use super::sparse;
use crate::jetstream::{HealthProblem, HealthScope};
use crate::monitor::Observer;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct HealthOptions {
    /// Each of these three leaves the streams unchecked.
    pub js_enabled: bool,
    pub js_enabled_only: bool,
    pub js_server_only: bool,
    pub account: String,
    pub stream: String,
    pub consumer: String,
    /// Lists every trouble in place of the first.
    pub details: bool,
}

#[derive(Serialize)]
pub struct Health {
    status: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status_code: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    errors: Vec<Value>,
}

struct HealthError {
    status_code: u16,
    kind: &'static str,
    /// The account, stream and consumer, as far as they apply.
    place: [String; 3],
    text: String,
}

impl From<HealthProblem> for HealthError {
    fn from(problem: HealthProblem) -> Self {
        let (text, none) = (problem.to_string(), String::new);
        let (status_code, kind, place) = match problem {
            HealthProblem::Unopened { .. } => (503, "STREAM", Default::default()),
            HealthProblem::Offline { account, stream, .. } | HealthProblem::Stopped { account, stream, .. } => {
                (503, "STREAM", [account, stream, none()])
            }
            HealthProblem::NoAccount { account } => (404, "ACCOUNT", [account, none(), none()]),
            HealthProblem::NoStream { account, stream } => (404, "STREAM", [account, stream, none()]),
            HealthProblem::NoConsumer { account, stream, consumer } => (404, "CONSUMER", [account, stream, consumer]),
        };
        Self { status_code, kind, place, text }
    }
}

pub fn healthz(observer: &Observer, options: &HealthOptions) -> Health {
    let problems = problems(observer, options);
    let Some(first) = problems.first() else {
        return Health { status: "ok", status_code: Some(200), error: None, errors: Vec::new() };
    };
    // The other codes only say that the question was wrong, and anybody could fill the log with those.
    if first.status_code == 503 {
        warn!("Healthcheck failed: {:?}", first.text);
    }
    let detail = |HealthError { kind, place: [account, stream, consumer], text, .. }: &HealthError| {
        sparse(json!({"type": kind, "account": account, "stream": stream, "consumer": consumer, "error": text}))
    };
    Health {
        status: if options.details || matches!(first.status_code, 400 | 500) { "error" } else { "unavailable" },
        status_code: Some(first.status_code),
        error: (!options.details).then(|| first.text.clone()),
        errors: problems.iter().filter(|_| options.details).map(detail).collect(),
    }
}

pub fn is_healthy(observer: &Observer) -> bool {
    problems(observer, &HealthOptions::default()).is_empty()
}

fn problems(observer: &Observer, options: &HealthOptions) -> Vec<HealthError> {
    let HealthOptions { account, stream, consumer, .. } = options;
    let general = |status_code, kind, text: &str| {
        vec![HealthError { status_code, kind, place: Default::default(), text: text.into() }]
    };
    if account.is_empty() && !stream.is_empty() {
        return general(400, "BAD_REQUEST", r#""account" must not be empty when checking stream health"#);
    } else if stream.is_empty() && !consumer.is_empty() {
        return general(400, "BAD_REQUEST", r#""stream" must not be empty when checking consumer health"#);
    } else if observer.is_lame_duck() {
        return general(500, "CONNECTION", "failed to be ready for connections: the server is in lame duck mode");
    }
    let skips_streams = options.js_enabled || options.js_enabled_only || options.js_server_only;
    let service = observer.remote.shared.jetstream.get().into_iter().filter(|_| !skips_streams);
    service
        .flat_map(|service| service.health(HealthScope { account, stream, consumer }))
        .map(HealthError::from)
        .collect()
}
