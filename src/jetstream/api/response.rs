//! Answers to the API's requests. `write` gives each the `type` of its endpoint.

use std::collections::BTreeMap;

use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD;
use serde::{Serialize, Serializer};

use super::consumer::config::ConsumerConfig;
use super::consumer::control::FeatureState;
use super::errors::ApiError;
use super::json::{self, is_zero};
use super::level;
use super::stream::config::StreamConfig;
use super::stream::source::OriginsInfo;
use crate::base::time::Timestamp;
use crate::protocol::API_LEVEL;

/// The most that one page holds of names, of infos, and of a stream's subjects.
pub const NAMES_MAX: usize = 1024;
pub const INFOS_MAX: usize = 256;
pub const SUBJECTS_MAX: usize = 100_000;

/// The `type` of a refusal that comes from no endpoint.
pub const SYSTEM_RESPONSE: &str = "io.nats.jetstream.api.v1.system_response";

/// Appends a response whose fields are those of `body`.
pub fn write(out: &mut Vec<u8>, response_type: &str, body: &impl Serialize) {
    #[derive(Serialize)]
    struct Typed<'a, T> {
        r#type: &'a str,
        #[serde(flatten)]
        body: T,
    }
    json::append(out, &Typed { r#type: response_type, body });
}

pub fn write_error(out: &mut Vec<u8>, response_type: &str, error: &ApiError) {
    write(out, response_type, &BTreeMap::from([("error", error)]));
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Usage {
    pub memory: u64,
    pub storage: u64,
    /// The sums of the streams' `max_bytes`.
    pub reserved_memory: u64,
    pub reserved_storage: u64,
}

#[derive(Debug, Clone, Serialize)]
pub struct AccountInfo {
    #[serde(flatten)]
    pub usage: Usage,
    pub streams: usize,
    pub consumers: usize,
    pub limits: AccountLimits,
    #[serde(skip_serializing_if = "is_zero")]
    pub domain: String,
    pub api: ApiStats,
}

/// An account's own limits, which are not the server's; -1 sets none.
#[derive(Debug, Clone, Serialize)]
pub struct AccountLimits {
    pub max_memory: i64,
    pub max_storage: i64,
    pub max_streams: i64,
    pub max_consumers: i64,
    pub max_ack_pending: i64,
    pub memory_max_stream_bytes: i64,
    pub storage_max_stream_bytes: i64,
    pub max_bytes_required: bool,
}

#[derive(Debug, Clone, Serialize)]
pub struct ApiStats {
    pub level: u32,
    pub total: u64,
    pub errors: u64,
}

impl Default for ApiStats {
    fn default() -> Self {
        Self { level: API_LEVEL, total: 0, errors: 0 }
    }
}

/// Where a page lies in the whole.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Page {
    pub total: usize,
    pub offset: usize,
    pub limit: usize,
}

impl Page {
    pub fn new(total: usize, offset: usize, limit: usize) -> Self {
        Self { total, offset: offset.min(total), limit }
    }

    /// This page's share of `all`, which are sorted by name.
    pub fn select<I: IntoIterator>(self, all: I) -> impl Iterator<Item = I::Item> {
        all.into_iter().skip(self.offset).take(self.limit)
    }
}

/// A page of names or of `StreamInfo`s.
#[derive(Debug, Serialize)]
pub struct Streams<T> {
    #[serde(flatten)]
    pub page: Page,
    pub streams: Vec<T>,
}

/// A page of `StreamInfo`s. Offline streams are in no page, so that a client can count its way through the pages.
#[derive(Debug, Serialize)]
pub struct StreamList {
    #[serde(flatten)]
    pub online: Streams<StreamInfo>,
    /// The names of the offline streams.
    #[serde(skip_serializing_if = "is_zero")]
    pub missing: Vec<String>,
    /// The same, with their causes.
    #[serde(skip_serializing_if = "is_zero")]
    pub offline: BTreeMap<String, String>,
}

/// A page of names or of `ConsumerInfo`s.
#[derive(Debug, Serialize)]
pub struct Consumers<T> {
    #[serde(flatten)]
    pub page: Page,
    pub consumers: Vec<T>,
}

/// The answer to an update, and an entry in a list.
#[derive(Debug, Clone, Serialize)]
pub struct StreamInfo {
    #[serde(serialize_with = "report_stream")]
    pub config: StreamConfig,
    pub created: Timestamp,
    pub state: StateInfo,
    #[serde(skip_serializing_if = "is_zero")]
    pub domain: String,
    #[serde(flatten)]
    pub origins: OriginsInfo,
    /// When this was true.
    pub ts: Timestamp,
}

/// The answer to a create.
#[derive(Debug, Serialize)]
pub struct StreamCreated {
    #[serde(flatten)]
    pub info: StreamInfo,
    /// nats-server says `true` even of a stream that was there already.
    #[serde(skip_serializing_if = "is_zero")]
    pub did_create: bool,
}

/// The answer to a request for info.
#[derive(Debug, Serialize)]
pub struct StreamDetails {
    /// Of `state.subjects`; all zeros if there are none.
    #[serde(flatten)]
    pub page: Page,
    #[serde(flatten)]
    pub info: StreamInfo,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct StateInfo {
    pub messages: u64,
    pub bytes: u64,
    pub first_seq: u64,
    pub first_ts: Timestamp,
    pub last_seq: u64,
    pub last_ts: Timestamp,
    #[serde(skip_serializing_if = "is_zero")]
    pub num_subjects: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub subjects: BTreeMap<String, u64>,
    /// Gaps between the first and the last sequence.
    #[serde(skip_serializing_if = "is_zero")]
    pub num_deleted: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub deleted: Vec<u64>,
    #[serde(skip_serializing_if = "is_zero")]
    pub lost: Option<Lost>,
    pub consumer_count: usize,
}

/// What damage to the store has cost.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Lost {
    pub msgs: Vec<u64>,
    pub bytes: u64,
}

#[derive(Debug, Clone, Serialize)]
pub struct ConsumerInfo {
    pub stream_name: String,
    pub name: String,
    pub created: Timestamp,
    #[serde(serialize_with = "report_consumer", skip_serializing_if = "Option::is_none")]
    pub config: Option<ConsumerConfig>,
    pub delivered: Position,
    pub ack_floor: Position,
    pub num_ack_pending: usize,
    pub num_redelivered: usize,
    pub num_waiting: usize,
    pub num_pending: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub push_bound: bool,
    #[serde(flatten)]
    pub feature_state: FeatureState,
    pub ts: Timestamp,
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Position {
    pub consumer_seq: u64,
    pub stream_seq: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub last_active: Option<Timestamp>,
}

/// The answer to a get.
#[derive(Debug, Serialize)]
pub struct Found<'a> {
    pub message: StoredMessage<'a>,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct StoredMessage<'a> {
    #[serde(serialize_with = "as_text")]
    pub subject: &'a [u8],
    pub seq: u64,
    #[serde(rename = "hdrs", serialize_with = "as_base64", skip_serializing_if = "is_zero")]
    pub headers: &'a [u8],
    #[serde(rename = "data", serialize_with = "as_base64", skip_serializing_if = "is_zero")]
    pub payload: &'a [u8],
    pub time: Timestamp,
}

/// The answer to every kind of delete.
#[derive(Debug, Serialize)]
pub struct Deleted {
    pub success: bool,
}

/// The answer to the purge of an account.
#[derive(Debug, Serialize)]
pub struct Initiated {
    pub initiated: bool,
}

#[derive(Debug, Serialize)]
pub struct Purged {
    pub success: bool,
    pub purged: u64,
}

/// A stream's config as answers show it.
pub fn reported(config: &StreamConfig) -> serde_json::Value {
    report_stream(config, serde_json::value::Serializer).expect("a config serializes")
}

fn report_stream<S: Serializer>(config: &StreamConfig, serializer: S) -> Result<S::Ok, S::Error> {
    let mut config = config.clone();
    level::prepare_to_report(&mut config.metadata);
    config.serialize(serializer)
}

fn report_consumer<S: Serializer>(config: &Option<ConsumerConfig>, serializer: S) -> Result<S::Ok, S::Error> {
    let mut config = config.clone();
    config.iter_mut().for_each(|config| level::prepare_to_report(&mut config.metadata));
    config.serialize(serializer)
}

pub(super) fn as_text<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&String::from_utf8_lossy(bytes))
}

fn as_base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&Base64Display::new(bytes, &STANDARD))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn written(body: &impl Serialize) -> Value {
        let mut out = Vec::new();
        write(&mut out, "t", body);
        serde_json::from_slice(&out).unwrap()
    }

    #[test]
    fn a_message_is_base64_and_its_empty_parts_are_left_out() {
        let message = StoredMessage { subject: b"a\"", seq: 1, headers: b"", payload: b"\xff\xfe", time: Timestamp(1) };
        let expected = json!({"subject": "a\"", "seq": 1, "data": "//4=", "time": "1970-01-01T00:00:00.000000001Z"});
        assert_eq!(written(&Found { message }), json!({"type": "t", "message": expected}));
    }

    #[test]
    fn info_is_flat_and_names_the_level_of_the_server() {
        let never = Timestamp::ZERO;
        let (config, state, domain) = Default::default();
        let info = StreamInfo { origins: OriginsInfo::default(), config, created: never, state, domain, ts: never };
        let answer = written(&StreamDetails { page: Page::default(), info });
        assert_eq!(answer["config"]["metadata"]["_nats.level"], API_LEVEL.to_string());
        assert_eq!((&answer["total"], answer["state"].as_object().unwrap().len()), (&json!(0), 7));
    }

    #[test]
    fn a_page_past_the_end_is_empty() {
        assert_eq!(Page::new(5, 1, 2).select(0..5).collect::<Vec<_>>(), [1, 2]);
        assert_eq!(Page::new(5, 9, 2), Page { total: 5, offset: 5, limit: 2 });
    }

    #[test]
    fn an_error_has_the_type_of_its_endpoint() {
        let mut out = Vec::new();
        write_error(&mut out, "t", &ApiError::stream_not_found());
        assert_eq!(out, br#"{"type":"t","error":{"code":404,"err_code":10059,"description":"stream not found"}}"#);
    }
}
