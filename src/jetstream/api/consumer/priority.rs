//! Priority groups on the wire: a consumer's settings, what a pull claims, and the pin that deliveries carry.

use super::config::{ConsumerConfig, PriorityPolicy};
use crate::jetstream::api::errors::{ApiError, refuse_if};
use crate::jetstream::api::message::headers;

const GROUP_NAME_BYTES_MAX: usize = 16;

/// Answers a pull that comes with another id than the pinned client's.
pub const PIN_MISMATCH: &[u8] = b"NATS/1.0 423 Nats-Pin-Id mismatch\r\n\r\n";

/// Names a pinned client, in letters and digits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PinId([u8; Self::LEN]);

impl PinId {
    pub const LEN: usize = 22;

    /// Text of another form becomes an id that no client is given.
    pub fn new(text: &str) -> Self {
        Self(text.as_bytes().try_into().ok().filter(|_| text.is_ascii()).unwrap_or([b'?'; Self::LEN]))
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).expect("it is ASCII")
    }
}

/// What a pull says of its right to messages.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PullPriority {
    /// Its group's place in `priority_groups`. A pull that is not JSON can name none.
    pub group: Option<u32>,
    pub priority: u8,
    pub pin: Option<PinId>,
    /// 0 sets no threshold.
    pub min_pending: u64,
    pub min_ack_pending: u64,
}

impl PullPriority {
    /// The lowest is served first.
    pub fn rank(&self) -> u8 {
        if self.group.is_some() { self.priority } else { u8::MAX }
    }

    /// Whether a backlog reaches either threshold, or there is none.
    pub fn is_met_by(&self, pending: u64, ack_pending: u64) -> bool {
        (self.min_pending, self.min_ack_pending) == (0, 0)
            || (1..=pending).contains(&self.min_pending)
            || (1..=ack_pending).contains(&self.min_ack_pending)
    }
}

/// Adds the id of the pinned client to a header block, which may be empty.
pub fn add_pin(block: &mut Vec<u8>, pin: Option<PinId>) {
    while block.ends_with(b"\r\n") {
        block.truncate(block.len() - 2);
    }
    block.extend_from_slice(if block.is_empty() { b"NATS/1.0\r\n" } else { b"\r\n" });
    headers::write_field(block, "Nats-Pin-Id", pin.as_ref().map_or("", PinId::as_str).as_bytes());
    block.extend_from_slice(b"\r\n");
}

impl ConsumerConfig {
    pub(super) fn check_priority(&self) -> Result<(), ApiError> {
        let groups = &self.priority_groups;
        let rule = |is_broken, err_code, text| refuse_if(is_broken, || refusal(err_code, text));
        if self.priority_policy == PriorityPolicy::None {
            rule(!groups.is_empty(), 10196, "consumer can not have priority groups when policy is none")?;
            return rule(
                self.priority_timeout.is_positive(),
                10197,
                "PinnedTTL cannot be set when PriorityPolicy is none",
            );
        }
        rule(self.is_push(), 10178, "priority groups can not be used with push consumers")?;
        rule(groups.is_empty(), 10159, "Setting PriorityPolicy requires at least one PriorityGroup to be set")?;
        groups.iter().try_for_each(|group| {
            rule(group.is_empty(), 10161, "Group name cannot be an empty string")?;
            check_group_name(group)
        })
    }
}

pub(super) fn check_group_name(name: &str) -> Result<(), ApiError> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"/_=-".contains(&byte);
    refuse_if(name.len() > GROUP_NAME_BYTES_MAX || !name.bytes().all(is_allowed), || {
        refusal(10162, "Valid priority group name must match A-Z, a-z, 0-9, -_/=)+ and may not exceed 16 characters")
    })
}

fn refusal(err_code: u16, description: &'static str) -> ApiError {
    ApiError { code: 400, err_code, description: description.into() }
}

impl ApiError {
    pub fn no_such_priority_group() -> Self {
        refusal(10160, "Provided priority group does not exist for this consumer")
    }
}
