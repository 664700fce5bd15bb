//! The headers by which a message asks for more than to be stored: a rollup, a lifetime, an increment or a schedule.

use crate::base::time::{SECOND, Timestamp};
use crate::jetstream::api::decimal::number;
use crate::jetstream::api::errors::ApiError;
use crate::protocol::headers::HeaderBlock;
use crate::subject;

pub const MARKER_REASON: &str = "Nats-Marker-Reason";
pub const ROLLUP: &str = "Nats-Rollup";
pub const TTL: &str = "Nats-TTL";
pub const INCREMENT: &str = "Nats-Incr";
pub const SCHEDULE: &str = "Nats-Schedule";
pub const SCHEDULE_NEXT: &str = "Nats-Schedule-Next";
pub const SCHEDULER: &str = "Nats-Scheduler";
/// The `Nats-Schedule-Next` that ends a schedule.
pub const PURGE: &[u8] = b"purge";

/// Each as it was given.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Directives<'a> {
    pub rollup: Option<&'a [u8]>,
    pub ttl: Option<&'a [u8]>,
    pub increment: Option<&'a [u8]>,
    pub batch_id: Option<&'a [u8]>,
    pub stream_source: Option<&'a [u8]>,
    pub schedule: Option<&'a [u8]>,
    /// Unlike the others, it counts even if it is empty.
    pub schedule_zone: Option<&'a [u8]>,
    pub schedule_target: Option<&'a [u8]>,
    pub schedule_source: Option<&'a [u8]>,
    pub schedule_ttl: Option<&'a [u8]>,
    pub schedule_rollup: Option<&'a [u8]>,
    pub schedule_next: Option<&'a [u8]>,
    pub scheduler: Option<&'a [u8]>,
}

impl<'a> Directives<'a> {
    pub fn scan(block: &'a [u8]) -> Self {
        let mut found = Self::default();
        for (name, value) in HeaderBlock(block).fields() {
            let slot = match name {
                b"Nats-Schedule-Time-Zone" => &mut found.schedule_zone,
                _ if value.is_empty() => continue,
                b"Nats-Rollup" => &mut found.rollup,
                b"Nats-TTL" => &mut found.ttl,
                b"Nats-Incr" => &mut found.increment,
                b"Nats-Batch-Id" => &mut found.batch_id,
                b"Nats-Stream-Source" => &mut found.stream_source,
                b"Nats-Schedule" => &mut found.schedule,
                b"Nats-Schedule-Target" => &mut found.schedule_target,
                b"Nats-Schedule-Source" => &mut found.schedule_source,
                b"Nats-Schedule-TTL" => &mut found.schedule_ttl,
                b"Nats-Schedule-Rollup" => &mut found.schedule_rollup,
                b"Nats-Schedule-Next" => &mut found.schedule_next,
                b"Nats-Scheduler" => &mut found.scheduler,
                _ => continue,
            };
            slot.get_or_insert(value);
        }
        found
    }

    /// Whether a header of this name may be one of them.
    #[inline]
    pub(super) fn may_include(name: &[u8]) -> bool {
        matches!(name, b"Nats-Rollup" | b"Nats-TTL" | b"Nats-Incr" | b"Nats-Batch-Id" | b"Nats-Stream-Source")
            || name.starts_with(SCHEDULE.as_bytes())
    }

    /// The subject of the schedule that the message ends.
    pub fn ended_schedule(&self) -> Option<&'a [u8]> {
        self.scheduler.filter(|_| self.schedule_next == Some(PURGE))
    }
}

/// The earlier messages that a message replaces.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rollup {
    Subject,
    /// Those of every subject that its own matches, which has a wildcard.
    Matching,
    All,
}

impl Rollup {
    /// What it means on a message with this subject. Clients purge several keys at once by a rollup on a wildcard.
    pub fn on(self, subject: &[u8]) -> Self {
        let is_filter = || !subject::is_valid_literal(subject) && subject::is_valid_filter(subject);
        if self == Self::Subject && is_filter() { Self::Matching } else { self }
    }

    pub fn parse(value: &[u8]) -> Result<Self, ApiError> {
        if value.eq_ignore_ascii_case(b"sub") {
            Ok(Self::Subject)
        } else if value.eq_ignore_ascii_case(b"all") {
            Ok(Self::All)
        } else {
            let value = String::from_utf8_lossy(value).to_lowercase();
            Err(ApiError::rollup_failed(format_args!("rollup value invalid: {value:?}")))
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ttl {
    /// At least 1.
    Seconds(u64),
    Never,
}

impl Ttl {
    /// Takes whole seconds, or a duration as Go writes it, whose fraction of a second is dropped.
    pub fn parse(value: &[u8]) -> Option<Self> {
        if value.eq_ignore_ascii_case(b"never") {
            return Some(Self::Never);
        }
        let seconds = || Some(crate::base::duration::parse(str::from_utf8(value).ok()?).ok()?.as_secs());
        number(value).or_else(seconds).filter(|&seconds| seconds > 0).map(Self::Seconds)
    }

    /// When a message of this time expires. Only `Never` gives [`Timestamp::MAX`].
    pub fn deadline(self, time: Timestamp) -> Timestamp {
        let Self::Seconds(seconds) = self else { return Timestamp::MAX };
        Timestamp(time.0.saturating_add_unsigned(seconds.saturating_mul(SECOND.0 as u64)).min(i64::MAX - 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ttl_is_whole_seconds_and_cannot_overflow() {
        for (text, expected) in [
            ("5", Some(Ttl::Seconds(5))),
            ("1m1.9s", Some(Ttl::Seconds(61))),
            ("NEVER", Some(Ttl::Never)),
            ("0", None),
            ("999ms", None),
            ("-5", None),
            ("soon", None),
        ] {
            assert_eq!(Ttl::parse(text.as_bytes()), expected, "{text}");
        }
        assert_eq!(Ttl::Seconds(u64::MAX).deadline(Timestamp(1)), Timestamp(i64::MAX - 1));
    }
}
