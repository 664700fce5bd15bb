//! The envelope of an answer: which requests are meant for this broker, how errors look, and compression.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::SystemContext;
use super::internal_client::Request;
use crate::shard::Settings;

/// Why a request gets no report.
pub enum Refusal {
    /// It is for other servers, or there is nothing to say.
    Silence,
    Malformed(String),
    Failed(String),
}

impl From<String> for Refusal {
    fn from(cause: String) -> Self {
        Self::Failed(cause)
    }
}

/// Any request may say which servers should answer it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ServerFilter {
    server_name: String,
    cluster: String,
    host: String,
    /// Without it, a part of each of those three is enough.
    exact_match: bool,
    tags: Vec<String>,
    domain: String,
}

impl ServerFilter {
    fn admits(&self, Settings { info, config, .. }: &Settings, cluster: &str) -> bool {
        let fits = |ours: &str, wanted: &str| {
            wanted.is_empty() || if self.exact_match { ours == wanted } else { ours.contains(wanted) }
        };
        let domain = config.jetstream.as_ref().and_then(|settings| settings.domain.as_ref());
        fits(&info.server_name, &self.server_name)
            && fits(&info.host, &self.host)
            && fits(cluster, &self.cluster)
            && self.tags.iter().all(|tag| config.server_tags.contains(&tag.trim().to_lowercase()))
            && (self.domain.is_empty() || domain == Some(&self.domain))
    }
}

impl Request {
    /// As in nats-server, names ignore case, and `null` or no body at all leaves the defaults.
    pub fn options<T: DeserializeOwned>(&self) -> Result<T, Refusal> {
        let malformed = |error: serde_json::Error| Refusal::Malformed(error.to_string());
        let body = if self.body.is_empty() { b"null" } else { &self.body[..] };
        let fields: Option<serde_json::Map<_, _>> = serde_json::from_slice(body).map_err(malformed)?;
        let fields = fields.into_iter().flatten().filter(|(_, value)| !value.is_null());
        T::deserialize(Value::Object(fields.map(|(name, value)| (name.to_lowercase(), value)).collect()))
            .map_err(malformed)
    }
}

#[derive(Serialize)]
struct Envelope<'a, T> {
    server: Value,
    data: &'a T,
}

impl SystemContext {
    pub(super) fn check_filter(&self, request: &Request) -> Result<(), Refusal> {
        request
            .options::<ServerFilter>()?
            .admits(&self.observer.settings(), &self.observer.directory().cluster_name)
            .then_some(())
            .ok_or(Refusal::Silence)
    }

    pub(super) fn report(&self, request: &Request, data: &impl Serialize) -> Result<(), Refusal> {
        let reply = request.reply.as_ref().ok_or(Refusal::Silence)?;
        let json = serde_json::to_vec(&Envelope { server: self.server(), data }).expect("reports serialize");
        let (headers, payload) = request.encoding.encode(json, usize::MAX);
        // The requester would be cut off as a slow consumer.
        let bytes_max =
            (self.observer.settings().config.limits.max_pending / 4 * 3).min(crate::shard::INTERNAL_BYTES_MAX / 2);
        if payload.len() > bytes_max {
            return Err(format!(
                "the report has {} bytes, and only {bytes_max} can be sent; ask for less",
                payload.len()
            )
            .into());
        }
        self.client.publish(reply, &headers, &payload);
        Ok(())
    }

    /// Answers a request that has no report.
    pub(super) fn confirm(&self, request: &Request, outcome: Result<(), impl Into<Refusal>>) {
        let Some(reply) = &request.reply else { return };
        let error = |code, text| json!({"server": self.server(), "error": {"code": code, "description": text}});
        match outcome.map_err(Into::into) {
            Ok(()) => self.publish(reply, &json!({"server": self.server()})),
            Err(Refusal::Silence) => {}
            Err(Refusal::Malformed(text)) => self.publish(reply, &error(400, text)),
            Err(Refusal::Failed(text)) => self.publish(reply, &error(500, text)),
        }
    }
}
