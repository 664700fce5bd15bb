//! The requests, answers and advisories of snapshots and restores.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::config::StreamConfig;
use crate::base::time::Timestamp;
use crate::jetstream::api::advisory::Client;
use crate::jetstream::api::errors::{ApiError, refuse_if};
use crate::jetstream::api::json::{self, is_zero};
use crate::jetstream::api::names;
use crate::jetstream::api::response::StateInfo;
use crate::subject;

const CHUNK_BYTES: (i64, i64, i64) = (1 << 10, 128 << 10, 1 << 20);
const WINDOW_BYTES: (i64, i64, i64) = (1 << 10, 8 << 20, 32 << 20);

/// The `type` of the answer that ends a restore.
pub const RESTORED_RESPONSE: &str = "io.nats.jetstream.api.v1.stream_create_response";

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct SnapshotRequest {
    pub deliver_subject: String,
    pub no_consumers: bool,
    chunk_size: i64,
    window_size: i64,
    /// A damaged message ends the snapshot, which otherwise goes on without it.
    pub jsck: bool,
}

impl SnapshotRequest {
    pub fn check(&self) -> Result<(), ApiError> {
        let target = &self.deliver_subject;
        let is_valid = names::is_valid_filter(target) && subject::is_valid_literal(target.as_bytes());
        refuse_if(!is_valid, || ApiError::plain(400, 10015, "deliver subject not valid"))
    }

    pub fn chunk_bytes(&self) -> usize {
        within(self.chunk_size, CHUNK_BYTES)
    }

    /// How many may be unacknowledged.
    pub fn chunks_max(&self) -> usize {
        (within(self.window_size, WINDOW_BYTES) / self.chunk_bytes()).max(1)
    }
}

fn within(given: i64, (least, usual, most): (i64, i64, i64)) -> usize {
    (if given == 0 { usual } else { given.clamp(least, most) }) as usize
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::jetstream::api) struct RestoreRequest {
    config: Box<StreamConfig>,
    /// The archive has its own.
    #[serde(rename = "state")]
    _state: Value,
}

impl RestoreRequest {
    pub fn into_config(self, stream: &str) -> Result<Box<StreamConfig>, ApiError> {
        let Self { mut config, .. } = self;
        if config.name.is_empty() {
            config.name = stream.into();
        }
        refuse_if(config.name != stream, ApiError::stream_mismatch)?;
        refuse_if(names::has_path_separator(stream), ApiError::stream_name_has_separators).map(|()| config)
    }
}

/// Reads another server's config. Also names its settings that are switched on, and that corelay does not know whole.
pub fn read_foreign<T: DeserializeOwned>(config: &Value) -> Result<(T, Vec<String>), serde_json::Error> {
    let is_off = |value: &Value| [Value::Null, false.into(), 0.into(), "".into()].contains(value);
    let is_unknown = |key: &String, value: &Value| json::convert::<T>(serde_json::json!({key: value}), true).is_err();
    let members = config.as_object().into_iter().flatten();
    let unknown = members.filter(|(key, value)| !is_off(value) && is_unknown(key, value)).map(|(key, _)| key.clone());
    Ok((json::convert(config.clone(), false)?, unknown.collect()))
}

#[derive(Serialize)]
pub struct SnapshotBegun<'a> {
    pub config: &'a StreamConfig,
    pub state: &'a StateInfo,
}

#[derive(Serialize)]
pub struct RestoreBegun<'a> {
    pub deliver_subject: &'a str,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Transfer<'a> {
    pub stream: &'a str,
    #[serde(flatten)]
    pub event: Event<'a>,
    pub client: &'a Client,
}

#[derive(Debug, Clone, Copy, Serialize)]
#[serde(untagged)]
pub enum Event<'a> {
    SnapshotCreate {
        state: &'a StateInfo,
    },
    SnapshotComplete {
        start: Timestamp,
        end: Timestamp,
        #[serde(skip_serializing_if = "is_zero")]
        error: &'a str,
    },
    RestoreCreate {},
    /// Whether or not it succeeded.
    RestoreComplete {
        start: Timestamp,
        end: Timestamp,
        bytes: u64,
    },
}

impl Transfer<'_> {
    /// Its token in the subject, and its `type`.
    pub(in crate::jetstream::api) fn names(&self) -> (&'static str, &'static str) {
        match self.event {
            Event::SnapshotCreate { .. } => ("SNAPSHOT_CREATE", "io.nats.jetstream.advisory.v1.snapshot_create"),
            Event::SnapshotComplete { .. } => ("SNAPSHOT_COMPLETE", "io.nats.jetstream.advisory.v1.snapshot_complete"),
            Event::RestoreCreate {} => ("RESTORE_CREATE", "io.nats.jetstream.advisory.v1.restore_create"),
            Event::RestoreComplete { .. } => ("RESTORE_COMPLETE", "io.nats.jetstream.advisory.v1.restore_complete"),
        }
    }
}

impl ApiError {
    fn plain(code: u16, err_code: u16, description: impl Display) -> Self {
        Self { code, err_code, description: description.to_string().into() }
    }

    pub fn restore_failed(cause: impl Display) -> Self {
        Self::plain(500, 10062, format_args!("restore failed: {cause}"))
    }

    pub fn snapshot_failed(cause: impl Display) -> Self {
        Self::plain(500, 10064, format_args!("snapshot failed: {cause}"))
    }

    pub fn restore_name_in_use() -> Self {
        Self::plain(400, 10130, "stream name already in use, cannot restore")
    }
}
