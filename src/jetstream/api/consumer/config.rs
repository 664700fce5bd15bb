//! A consumer's settings, as they are on the wire.

use std::slice;

use serde::{Deserialize, Serialize};

use crate::base::time::Nanos;
use crate::jetstream::api::json::is_zero;
use crate::jetstream::api::level::Metadata;
use crate::jetstream::api::time::GivenTime;

/// Durations are in nanoseconds. After `checked`, a number that is not positive sets no limit, and two configs that
/// ask for the same consumer are equal.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ConsumerConfig {
    #[serde(skip_serializing_if = "is_zero")]
    pub durable_name: String,
    /// Empty only in a request that leaves the server to choose one.
    #[serde(skip_serializing_if = "is_zero")]
    pub name: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub description: String,
    pub deliver_policy: DeliverPolicy,
    #[serde(skip_serializing_if = "is_zero")]
    pub opt_start_seq: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub opt_start_time: Option<GivenTime>,
    pub ack_policy: AckPolicy,
    #[serde(skip_serializing_if = "is_zero")]
    pub ack_wait: Nanos,
    #[serde(skip_serializing_if = "is_zero")]
    pub max_deliver: i64,
    /// Replaces `ack_wait`, delivery by delivery; the last value repeats.
    #[serde(skip_serializing_if = "is_zero")]
    pub backoff: Vec<Nanos>,
    #[serde(skip_serializing_if = "is_zero")]
    pub filter_subject: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub filter_subjects: Vec<String>,
    /// In bits.
    #[serde(skip_serializing_if = "is_zero")]
    pub rate_limit_bps: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub sample_freq: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub max_waiting: i64,
    #[serde(skip_serializing_if = "is_zero")]
    pub max_ack_pending: i64,
    #[serde(skip_serializing_if = "is_zero")]
    pub flow_control: bool,
    #[serde(skip_serializing_if = "is_zero")]
    pub headers_only: bool,
    #[serde(skip_serializing_if = "is_zero")]
    pub max_batch: i64,
    #[serde(skip_serializing_if = "is_zero")]
    pub max_expires: Nanos,
    #[serde(skip_serializing_if = "is_zero")]
    pub max_bytes: i64,
    /// Empty for a pull consumer.
    #[serde(skip_serializing_if = "is_zero")]
    pub deliver_subject: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub deliver_group: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub idle_heartbeat: Nanos,
    #[serde(skip_serializing_if = "is_zero")]
    pub inactive_threshold: Nanos,
    pub num_replicas: i64,
    #[serde(skip_serializing_if = "is_zero")]
    pub mem_storage: bool,
    #[serde(skip_serializing_if = "is_zero")]
    pub metadata: Metadata,
    pub replay_policy: ReplayPolicy,
    /// It stays once it has passed. Only a request to pause changes it.
    #[serde(skip_serializing_if = "is_zero")]
    pub pause_until: Option<GivenTime>,
    #[serde(skip_serializing_if = "is_zero")]
    pub priority_groups: Vec<String>,
    #[serde(skip_serializing_if = "is_zero")]
    pub priority_policy: PriorityPolicy,
    #[serde(skip_serializing_if = "is_zero")]
    pub priority_timeout: Nanos,

    /// It is hidden from lists, and never stored.
    #[serde(skip_serializing_if = "is_zero")]
    pub direct: bool,
    /// It feeds a mirror or a source.
    #[serde(skip_serializing_if = "is_zero")]
    pub sourcing: bool,
}

impl ConsumerConfig {
    /// The filters, from whichever setting holds them. With none, the consumer takes the whole stream.
    pub fn filters(&self) -> &[String] {
        if self.filter_subject.is_empty() { &self.filter_subjects } else { slice::from_ref(&self.filter_subject) }
    }

    pub fn is_push(&self) -> bool {
        !self.deliver_subject.is_empty()
    }

    pub fn is_durable(&self) -> bool {
        !self.durable_name.is_empty()
    }

    /// How many acks in a hundred are reported as metrics; `None` if `sample_freq` is not a number like `5` or `5%`.
    pub fn sample_percent(&self) -> Option<u8> {
        let text = self.sample_freq.strip_suffix('%').unwrap_or(&self.sample_freq);
        if self.sample_freq.is_empty() { Some(0) } else { text.parse::<u64>().ok().map(|share| share.min(100) as u8) }
    }
}

/// Where in the stream a consumer starts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeliverPolicy {
    #[default]
    #[serde(alias = "undefined")]
    All,
    Last,
    New,
    ByStartSequence,
    ByStartTime,
    LastPerSubject,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AckPolicy {
    #[default]
    None,
    /// An ack covers every earlier delivery too.
    All,
    Explicit,
    /// An answer to flow control covers every delivery up to the one that it names.
    FlowControl,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplayPolicy {
    #[default]
    Instant,
    Original,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PriorityPolicy {
    #[default]
    None,
    Overflow,
    PinnedClient,
    Prioritized,
}
