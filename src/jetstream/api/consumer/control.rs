//! Requests that steer a running consumer, with their answers: pause, unpin and reset.

use serde::{Deserialize, Serialize};

use super::config::{ConsumerConfig, DeliverPolicy};
use super::priority::check_group_name;
use crate::base::time::{Nanos, Timestamp};
use crate::jetstream::api::errors::{ApiError, refuse_if};
use crate::jetstream::api::json::{self, is_zero};
use crate::jetstream::api::response::ConsumerInfo;
use crate::jetstream::api::time::GivenTime;

#[derive(Debug, Clone, PartialEq)]
pub enum Control {
    /// Without a time, it resumes the consumer.
    Pause {
        until: Option<GivenTime>,
    },
    Unpin {
        group: String,
    },
    /// Without a sequence, it goes back to the ack floor.
    Reset {
        seq: Option<u64>,
    },
}

impl Control {
    pub(in crate::jetstream::api) fn pause(payload: &[u8], is_strict: bool) -> Result<Self, ApiError> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Fields {
            pause_until: Option<GivenTime>,
        }
        // A body that does not even look like JSON counts as none.
        let payload = if matches!(payload.trim_ascii_start(), [b'{' | b'[', ..]) { payload } else { b"" };
        let Fields { pause_until } = json::decode(payload, is_strict).map_err(ApiError::invalid_json)?;
        Ok(Self::Pause { until: pause_until.filter(|until| !until.is_never()) })
    }

    /// nats-server lets unknown fields pass here and in a reset, however strict it is.
    pub(in crate::jetstream::api) fn unpin(payload: &[u8], _is_strict: bool) -> Result<Self, ApiError> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Fields {
            group: String,
        }
        let Fields { group } = json::decode(payload, false).map_err(ApiError::invalid_json)?;
        refuse_if(group.is_empty(), || ApiError::invalid_json("consumer group not specified"))?;
        check_group_name(&group)?;
        Ok(Self::Unpin { group })
    }

    pub(in crate::jetstream::api) fn reset(payload: &[u8], _is_strict: bool) -> Result<Self, ApiError> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Fields {
            seq: u64,
        }
        let Fields { seq } = json::decode(payload, false).map_err(ApiError::invalid_json)?;
        Ok(Self::Reset { seq: (seq > 0).then_some(seq) })
    }
}

impl ConsumerConfig {
    /// Whether it may be reset to `seq`. `start_by_time` is where its `opt_start_time` falls in the stream.
    pub fn check_reset(&self, seq: u64, start_by_time: u64) -> Result<(), ApiError> {
        let cause = match self.deliver_policy {
            DeliverPolicy::ByStartSequence if seq < self.opt_start_seq => "below start seq",
            DeliverPolicy::ByStartTime if seq < start_by_time => "below start time",
            DeliverPolicy::All | DeliverPolicy::ByStartSequence | DeliverPolicy::ByStartTime => return Ok(()),
            DeliverPolicy::Last | DeliverPolicy::New | DeliverPolicy::LastPerSubject => "not allowed",
        };
        Err(ApiError { code: 400, err_code: 10204, description: format!("invalid reset: {cause}").into() })
    }

    /// Nanoseconds; 0 unless it is paused.
    pub fn pause_remaining(&self, now: Timestamp) -> Nanos {
        self.pause_until.map_or(Nanos::ZERO, |until| until.0.saturating_since(now).max(Nanos::ZERO))
    }
}

#[derive(Debug, Serialize)]
pub struct Paused {
    pub paused: bool,
    pub pause_until: GivenTime,
    #[serde(skip_serializing_if = "is_zero")]
    pub pause_remaining: Nanos,
}

#[derive(Debug, Serialize)]
pub struct Unpinned {}

#[derive(Debug, Serialize)]
pub struct WasReset {
    #[serde(flatten)]
    pub info: ConsumerInfo,
    pub reset_seq: u64,
}

/// The part of a consumer's info that is left out unless a feature is in use.
#[derive(Debug, Clone, Default, Serialize)]
pub struct FeatureState {
    #[serde(skip_serializing_if = "is_zero")]
    pub paused: bool,
    #[serde(skip_serializing_if = "is_zero")]
    pub pause_remaining: Nanos,
    #[serde(skip_serializing_if = "is_zero")]
    pub priority_groups: Vec<GroupState>,
    /// corelay's own: the dead letters that no stream has confirmed.
    #[serde(skip_serializing_if = "is_zero")]
    pub num_dead_letters_owed: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct GroupState {
    pub group: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub pinned_client_id: String,
    pub pinned_ts: Timestamp,
}
