//! The three kinds of time that streams deal in. Mixing two of them does not compile.
//!
//! | Type | Meaning | Stored |
//! | --- | --- | --- |
//! | [`SteadyTime`] | A reading of a shard's clock, which never steps. Timers use it. | Never |
//! | [`Timestamp`] | A time of day, which steps when the system's clock is set. Clients see it. | Yes |
//! | [`Nanos`] | A signed length of time, such as the difference between two of either. | Yes |
//!
//! Each is an `i64` of nanoseconds. The operators are for values that the broker has bounded. What a client or a disk
//! has given may be anything, and needs the `saturating_*` methods.

use std::fmt;
use std::io::Write;
use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize, Serializer};

pub const MILLISECOND: Nanos = Nanos(1_000_000);
pub const SECOND: Nanos = Nanos::from_secs(1);

/// A signed length of time. In JSON it is a number of nanoseconds, as Go writes a duration.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Nanos(pub i64);

/// A reading of a clock that starts at the time of day and then never steps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SteadyTime(pub i64);

/// A time of day, in nanoseconds since the Unix epoch. [`Timestamp::ZERO`] means never, and is written as Go's zero time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(pub i64);

impl Nanos {
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(i64::MAX);

    pub const fn from_millis(milliseconds: i64) -> Self {
        Self(milliseconds * 1_000_000)
    }

    pub const fn from_secs(seconds: i64) -> Self {
        Self(seconds * 1_000_000_000)
    }

    /// Whole seconds, rounded towards zero.
    #[inline]
    pub fn as_secs(self) -> i64 {
        self.0 / SECOND.0
    }

    /// In a config, a length that is not positive means that the setting is off.
    #[inline]
    pub fn is_positive(self) -> bool {
        self.0 > 0
    }

    pub fn abs(self) -> Self {
        Self(self.0.abs())
    }

    #[inline]
    pub fn saturating_add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    #[inline]
    pub fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

/// A duration of more than 292 years becomes [`Nanos::MAX`].
impl From<Duration> for Nanos {
    #[inline]
    fn from(duration: Duration) -> Self {
        Self(duration.as_nanos().try_into().unwrap_or(i64::MAX))
    }
}

impl Add for Nanos {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl AddAssign for Nanos {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.0 += other.0;
    }
}

impl Sub for Nanos {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self(self.0 - other.0)
    }
}

impl Neg for Nanos {
    type Output = Self;

    #[inline]
    fn neg(self) -> Self {
        Self(-self.0)
    }
}

impl Mul<Nanos> for i64 {
    type Output = Nanos;

    #[inline]
    fn mul(self, length: Nanos) -> Nanos {
        Nanos(self * length.0)
    }
}

impl Div<i64> for Nanos {
    type Output = Self;

    #[inline]
    fn div(self, divisor: i64) -> Self {
        Self(self.0 / divisor)
    }
}

/// The arithmetic that both kinds of instant have.
macro_rules! instant {
    ($name:ident) => {
        impl $name {
            pub const MIN: Self = Self(i64::MIN);
            /// The Unix epoch, which is before anything that a broker does.
            pub const ZERO: Self = Self(0);
            pub const MAX: Self = Self(i64::MAX);

            #[inline]
            pub fn saturating_add(self, length: Nanos) -> Self {
                Self(self.0.saturating_add(length.0))
            }

            #[inline]
            pub fn saturating_sub(self, length: Nanos) -> Self {
                Self(self.0.saturating_sub(length.0))
            }

            /// Negative if `earlier` is in fact later.
            #[inline]
            pub fn saturating_since(self, earlier: Self) -> Nanos {
                Nanos(self.0.saturating_sub(earlier.0))
            }
        }

        impl Add<Nanos> for $name {
            type Output = Self;

            #[inline]
            fn add(self, length: Nanos) -> Self {
                Self(self.0 + length.0)
            }
        }

        impl AddAssign<Nanos> for $name {
            #[inline]
            fn add_assign(&mut self, length: Nanos) {
                self.0 += length.0;
            }
        }

        impl Sub<Nanos> for $name {
            type Output = Self;

            #[inline]
            fn sub(self, length: Nanos) -> Self {
                Self(self.0 - length.0)
            }
        }

        impl Sub for $name {
            type Output = Nanos;

            #[inline]
            fn sub(self, earlier: Self) -> Nanos {
                Nanos(self.0 - earlier.0)
            }
        }
    };
}

instant!(SteadyTime);
instant!(Timestamp);

impl SteadyTime {
    /// The reading of a clock that starts at this time of day.
    pub fn starting_at(time_of_day: Timestamp) -> Self {
        Self(time_of_day.0)
    }

    /// The time of day at this reading. `stepped` is the sum of its steps since the clock started.
    #[inline]
    pub fn time_of_day(self, stepped: Nanos) -> Timestamp {
        Timestamp(self.0 + stepped.0)
    }

    /// The last whole multiple of `period`. Timers that are rounded so fall together, and wake their shard once.
    #[inline]
    pub fn round_down(self, period: Nanos) -> Self {
        Self(self.0 - self.0 % period.0)
    }
}

impl Timestamp {
    /// How Go writes its zero time.
    pub const NEVER_TEXT: &str = "0001-01-01T00:00:00Z";

    /// Reads the system's clock, which is for commands to do. A shard is given the time.
    pub fn now() -> Self {
        Self::ZERO + Nanos::from(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
    }

    /// Appends the time in RFC 3339, in UTC and without trailing zeros.
    pub fn write(self, out: &mut Vec<u8>) {
        write!(out, "{self}").expect("a vector takes every write");
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => f.write_str(Self::NEVER_TEXT),
            ns => write!(f, "{}", jiff::Timestamp::from_nanosecond(ns.into()).expect("an i64 spans 585 years")),
        }
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// One moment, as timers and as timestamps have it.
#[derive(Debug, Clone, Copy)]
pub struct Clock {
    pub now: SteadyTime,
    pub time_of_day: Timestamp,
}

impl Clock {
    /// When a timer must fire to meet this time of day, unless that steps meanwhile.
    #[inline]
    pub fn timer_for(self, time_of_day: Timestamp) -> SteadyTime {
        SteadyTime(time_of_day.0.saturating_sub(self.time_of_day.0 - self.now.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timer_follows_the_steps_that_the_time_of_day_has_made() {
        let now = SteadyTime::ZERO + 100 * SECOND;
        let clock = Clock { now, time_of_day: now.time_of_day(-30 * SECOND) };
        assert_eq!(clock.timer_for(clock.time_of_day + SECOND), now + SECOND);
        assert_eq!(clock.timer_for(Timestamp::MAX), SteadyTime::MAX);
    }

    #[test]
    fn values_from_outside_saturate() {
        assert_eq!(Nanos::from(Duration::MAX), Nanos::MAX);
        assert_eq!(Timestamp(1).saturating_add(Nanos::MAX), Timestamp::MAX);
        assert_eq!(Timestamp::MAX.saturating_since(Timestamp::MIN), Nanos::MAX);
    }
}
