//! A stream's settings, as they are on the wire.

use serde::{Deserialize, Serialize};

use super::placement::Placement;
use super::source::Source;
use super::transform::{Republish, SubjectTransform};
use crate::base::time::Nanos;
use crate::jetstream::api::json::is_zero;
use crate::jetstream::api::level::Metadata;

/// Durations are in nanoseconds. After `checked`, a count or size is positive, or -1 for no limit, and two configs
/// that ask for the same stream are equal.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StreamConfig {
    pub name: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub description: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub subjects: Vec<String>,
    pub retention: Retention,
    pub max_consumers: i64,
    pub max_msgs: i64,
    pub max_bytes: i64,
    /// 0 keeps messages for ever.
    pub max_age: Nanos,
    pub max_msgs_per_subject: i64,
    /// Bytes of headers and payload together.
    #[serde(skip_serializing_if = "is_zero")]
    pub max_msg_size: i32,
    pub discard: Discard,
    #[serde(skip_serializing_if = "is_zero")]
    pub discard_new_per_subject: bool,
    pub storage: Storage,
    pub num_replicas: i64,
    #[serde(skip_serializing_if = "is_zero")]
    pub no_ack: bool,
    #[serde(skip_serializing_if = "is_zero")]
    pub duplicate_window: Nanos,
    pub allow_direct: bool,
    pub deny_delete: bool,
    pub deny_purge: bool,
    pub consumer_limits: ConsumerLimits,
    #[serde(skip_serializing_if = "is_zero")]
    pub persist_mode: PersistMode,
    #[serde(skip_serializing_if = "is_zero")]
    pub metadata: Metadata,
    #[serde(skip_serializing_if = "is_zero")]
    pub placement: Option<Placement>,
    #[serde(skip_serializing_if = "is_zero")]
    pub mirror: Option<Source>,
    #[serde(skip_serializing_if = "is_zero")]
    pub sources: Vec<Source>,
    pub compression: Compression,
    #[serde(skip_serializing_if = "is_zero")]
    pub first_seq: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub subject_transform: Option<SubjectTransform>,
    #[serde(skip_serializing_if = "is_zero")]
    pub republish: Option<Republish>,
    pub mirror_direct: bool,
    pub sealed: bool,
    pub allow_rollup_hdrs: bool,
    pub allow_msg_ttl: bool,
    #[serde(skip_serializing_if = "is_zero")]
    pub subject_delete_marker_ttl: Nanos,
    #[serde(skip_serializing_if = "is_zero")]
    pub allow_msg_counter: bool,
    #[serde(skip_serializing_if = "is_zero")]
    pub allow_atomic: bool,
    #[serde(skip_serializing_if = "is_zero")]
    pub allow_msg_schedules: bool,
    #[serde(skip_serializing_if = "is_zero")]
    pub allow_batched: bool,
}

/// Both the defaults and the ceilings for a stream's consumers; 0 sets neither.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ConsumerLimits {
    #[serde(skip_serializing_if = "is_zero")]
    pub inactive_threshold: Nanos,
    #[serde(skip_serializing_if = "is_zero")]
    pub max_ack_pending: i64,
}

/// What, besides the limits, removes a message.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Retention {
    #[default]
    Limits,
    Interest,
    WorkQueue,
}

/// Which message gives way when a stream is full.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Discard {
    #[default]
    #[serde(alias = "Old", alias = "OLD")]
    Old,
    #[serde(alias = "New", alias = "NEW")]
    New,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Storage {
    #[default]
    File,
    Memory,
}

/// Whether an ack waits for the sync that the server is configured to make.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PersistMode {
    #[default]
    #[serde(alias = "")]
    Default,
    Async,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    #[default]
    None,
    S2,
}
