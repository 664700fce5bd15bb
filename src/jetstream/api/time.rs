//! Times and durations as Go writes them. On the wire a duration is a signed count of nanoseconds.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::civil::{DateTime, date};
use jiff::tz::Offset;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::base::time::{SECOND, Timestamp};

const NEVER: DateTime = date(1, 1, 1).at(0, 0, 0, 0);

impl FromStr for Timestamp {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(|GivenTime(time, ..)| time)
    }
}

/// A time in a config, which reads back as it was given. Its first field is the nearest [`Timestamp`], which lies
/// between 1677 and 2262, and two are equal if that is the same.
///
/// Civil times reach the end of the year 9999, a popular way to write "forever", and jiff's instants do not.
#[derive(Debug, Clone, Copy)]
pub struct GivenTime(pub Timestamp, DateTime, Offset);

impl GivenTime {
    /// Whether it is Go's zero time, which clients send for none.
    pub fn is_never(&self) -> bool {
        (self.1, self.2) == (NEVER, Offset::UTC)
    }
}

impl Default for GivenTime {
    fn default() -> Self {
        Self(Timestamp::ZERO, NEVER, Offset::UTC)
    }
}

impl PartialEq for GivenTime {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl fmt::Display for GivenTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(_, civil, offset) = self;
        let minutes = offset.seconds().abs() / 60;
        match offset.signum() {
            0 => write!(f, "{civil}Z"),
            sign => write!(f, "{civil}{}{:02}:{:02}", if sign < 0 { '-' } else { '+' }, minutes / 60, minutes % 60),
        }
    }
}

impl FromStr for GivenTime {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const MALFORMED: &str = "expected a time like 2006-01-02T15:04:05Z";
        let pieces = jiff::fmt::temporal::Pieces::parse(text).map_err(|_| MALFORMED)?;
        let (time, offset) = pieces.time().zip(pieces.to_numeric_offset()).ok_or(MALFORMED)?;
        let civil = pieces.date().to_datetime(time);
        // RFC 3339 has no way to write these, so no client could read them back.
        if civil.year() < 0 || offset.seconds() % 60 != 0 || offset.seconds().abs() >= 24 * 3600 {
            return Err(MALFORMED);
        }
        let since_epoch = civil.duration_since(date(1970, 1, 1).at(0, 0, 0, 0)) - offset.duration_since(Offset::UTC);
        let nearest = Timestamp(since_epoch.as_nanos().clamp(i64::MIN.into(), i64::MAX.into()) as i64);
        let given = Self(nearest, civil, offset);
        Ok(if given.is_never() { Self::default() } else { given })
    }
}

impl Serialize for GivenTime {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for GivenTime {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

/// A duration from the wire; `None` for zero or less, which mean that it is not set.
pub fn duration(ns: i64) -> Option<Duration> {
    (ns > 0).then(|| Duration::from_nanos(ns as u64))
}

/// Displays nanoseconds in Go's notation, such as `1m30s` or `1.5ms`.
pub struct GoDuration(pub i64);

impl fmt::Display for GoDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exact = Duration::from_nanos(self.0.unsigned_abs());
        f.write_str(if self.0 < 0 { "-" } else { "" })?;
        // Below a minute, Rust's notation is Go's, except for how a zero is written.
        let seconds = exact.as_secs();
        match seconds {
            0 if exact.is_zero() => return f.write_str("0s"),
            0..60 => return write!(f, "{exact:?}"),
            60..3600 => write!(f, "{}m", seconds / 60)?,
            _ => write!(f, "{}h{}m", seconds / 3600, seconds / 60 % 60)?,
        }
        write!(f, "{}s", (seconds % 60 * SECOND.0 as u64 + u64::from(exact.subsec_nanos())) as f64 / SECOND.0 as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::time::Nanos;

    #[test]
    fn times_are_written_as_go_writes_them() {
        for (ns, text) in [
            (0, "0001-01-01T00:00:00Z"),
            (SECOND.0, "1970-01-01T00:00:01Z"),
            (1_798_189_626_627_828_850, "2026-12-25T09:07:06.62782885Z"),
            (i64::MAX, "2262-04-11T23:47:16.854775807Z"),
            (i64::MIN, "1677-09-21T00:12:43.145224192Z"),
        ] {
            assert_eq!(Timestamp(ns).to_string(), text);
            assert_eq!(text.parse(), Ok(Timestamp(ns)));
        }
    }

    #[test]
    fn any_offset_parses_and_far_times_saturate() {
        assert_eq!("1970-01-01T01:00:01.5+01:00".parse(), Ok(Timestamp(1_500_000_000)));
        assert_eq!("9999-12-31T23:59:59Z".parse(), Ok(Timestamp(i64::MAX)));
        assert_eq!("1000-01-01T00:00:00Z".parse(), Ok(Timestamp(i64::MIN)));
        for text in ["", "2026-01-01", "2026-01-01T00:00:00", "2026-13-01T00:00:00Z"] {
            assert!(text.parse::<Timestamp>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_given_time_reads_back_as_it_was_given() {
        for (text, ns) in [
            ("1970-01-01T00:00:00Z", 0),
            ("0001-01-01T00:00:00Z", 0),
            ("1970-01-01T05:30:01.5+05:30", 1_500_000_000),
            ("9999-12-31T23:59:59.999999999-08:00", i64::MAX),
            ("1000-01-01T00:00:00Z", i64::MIN),
        ] {
            let given: GivenTime = text.parse().unwrap();
            assert_eq!(
                (given.to_string().as_str(), given.0.0, given.is_never()),
                (text, ns, text == Timestamp::NEVER_TEXT)
            );
        }
    }

    #[test]
    fn durations_are_written_as_go_writes_them() {
        for text in ["0s", "7ns", "1.5µs", "100ms", "1s", "59.25s", "1m0s", "1m0.5s", "2h0m1.000000001s"] {
            assert_eq!(GoDuration(Nanos::from(crate::base::duration::parse(text).unwrap()).0).to_string(), text);
        }
        assert_eq!(GoDuration(-SECOND.0).to_string(), "-1s");
    }
}
