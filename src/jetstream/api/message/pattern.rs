//! When a schedule fires: once, at an interval, or whenever a zone's clock shows a time that six cron fields match.
//!
//! So a time that a change of clocks skips does not fire, and one that it repeats fires twice, as in nats-server.

use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;

use crate::base::time::{Nanos, SECOND, Timestamp};

/// A cron pattern that matches no time in this many years after the current one is invalid.
const YEARS_AHEAD_MAX: i16 = 5;
const MONTHS: &[&str] = &["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
const WEEKDAYS: &[&str] = &["sun", "mon", "tue", "wed", "thu", "fri", "sat"];

#[derive(Debug, Clone, PartialEq)]
pub enum Pattern {
    At(Timestamp),
    Every(Nanos),
    Cron(Cron, TimeZone),
}

impl Pattern {
    /// Only a cron pattern takes a zone, and without one it is in UTC.
    pub fn parse(text: &[u8], zone: Option<TimeZone>) -> Option<Self> {
        let fields = match str::from_utf8(text).ok()? {
            "@yearly" | "@annually" => "0 0 0 1 1 *",
            "@monthly" => "0 0 0 1 * *",
            "@weekly" => "0 0 0 * * 0",
            "@daily" | "@midnight" => "0 0 0 * * *",
            "@hourly" => "0 0 * * * *",
            text if text.starts_with('@') && zone.is_none() => return Self::parse_simple(text),
            text => text,
        };
        Some(Self::Cron(Cron::parse(fields)?, zone.unwrap_or(TimeZone::UTC)))
    }

    fn parse_simple(text: &str) -> Option<Self> {
        match text.split_once(' ')? {
            ("@at", time) if is_rfc3339(time.as_bytes()) => Some(Self::At(time.parse().ok()?)),
            ("@every", interval) => Some(Nanos::from(crate::base::duration::parse(interval).ok()?))
                .filter(|&it| it >= SECOND)
                .map(Self::Every),
            _ => None,
        }
    }

    pub fn repeats(&self) -> bool {
        !matches!(self, Self::At(_))
    }

    /// The firing that was planned for `at`, after the time of day has jumped by `step` to `now`.
    pub fn after_clock_step(&self, at: Timestamp, step: Nanos, now: Timestamp) -> Timestamp {
        match self {
            Self::Every(_) => at.saturating_add(step),
            // After a small correction, a firing that has just happened is not repeated.
            Self::Cron(..) if step < -60 * SECOND => self.next(now, now).map_or(at, |next| next.min(at)),
            Self::Cron(..) | Self::At(_) => at,
        }
    }

    /// The firing that follows the time `last`. Those that would be before `now` are left out, except for a single one.
    pub fn next(&self, last: Timestamp, now: Timestamp) -> Option<Timestamp> {
        let second_of = |time: Timestamp| time.0.div_euclid(SECOND.0);
        let nearest_second =
            |time: Timestamp| Timestamp(second_of(time.saturating_add(SECOND / 2)).saturating_mul(SECOND.0));
        let after = |time| match self {
            Self::At(at) => Some(*at),
            Self::Every(interval) => Some(nearest_second(time).saturating_add(*interval)),
            Self::Cron(cron, zone) => cron.after(second_of(time), zone)?.checked_mul(SECOND.0).map(Timestamp),
        };
        after(last).and_then(|next| if next < now { after(nearest_second(now)) } else { Some(next) })
    }

    /// A time in RFC 3339, with the offset of the pattern's zone.
    pub fn format(&self, time: Timestamp) -> String {
        let instant = jiff::Timestamp::from_nanosecond(time.0.into()).expect("an i64 spans 585 years");
        match self {
            Self::Cron(_, zone) if zone.to_offset(instant).seconds() != 0 => {
                instant.display_with_offset(zone.to_offset(instant)).to_string()
            }
            _ => instant.to_string(),
        }
    }
}

/// Whether it has the punctuation that Go insists on, where a `Timestamp` takes all of ISO 8601.
fn is_rfc3339(text: &[u8]) -> bool {
    matches!(text, [_, _, _, _, b'-', _, _, b'-', _, _, b'T', _, _, b':', _, _, b':', _, _, ..])
        && matches!(text, [.., b'Z'] | [.., b'+' | b'-', _, _, b':', _, _])
}

/// The values that a field takes, one bit each.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Field {
    values: u64,
    /// It was given as a star, which matters for the two fields that name days.
    is_open: bool,
}

impl Field {
    /// `names` stand for the numbers from `min` up.
    fn parse(text: &str, min: usize, max: usize, names: &[&str]) -> Option<Self> {
        let value = |text: &str| {
            let named = names.iter().position(|name| name.eq_ignore_ascii_case(text));
            named.map(|index| min + index).or_else(|| text.parse().ok()).filter(|value| (min..=max).contains(value))
        };
        let mut field = Self::default();
        for item in text.split(',').filter(|item| !item.is_empty()) {
            let (range, step) = match item.split_once('/') {
                Some((range, step)) => (range, Some(step.parse().ok().filter(|&step: &usize| step > 0)?)),
                None => (item, None),
            };
            let is_star = matches!(range, "*" | "?");
            let (first, last) = match range.split_once('-') {
                _ if is_star => (min, max),
                Some((first, last)) => (value(first)?, value(last)?),
                None => (value(range)?, if step.is_some() { max } else { value(range)? }),
            };
            if first > last {
                return None;
            }
            field.is_open |= is_star && step.is_none_or(|step| step == 1);
            (first..=last).step_by(step.unwrap_or(1)).for_each(|value| field.values |= 1 << value);
        }
        Some(field).filter(|field| field.values != 0)
    }

    fn has(self, value: i8) -> bool {
        self.values >> value & 1 == 1
    }

    fn from(self, first: i8) -> impl Iterator<Item = i8> {
        (first..60).filter(move |&value| self.has(value))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Cron {
    seconds: Field,
    minutes: Field,
    hours: Field,
    days: Field,
    months: Field,
    weekdays: Field,
}

impl Cron {
    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split_whitespace();
        let mut field = |min, max, names: &[&str]| Field::parse(fields.next()?, min, max, names);
        let cron = Self {
            seconds: field(0, 59, &[])?,
            minutes: field(0, 59, &[])?,
            hours: field(0, 23, &[])?,
            days: field(1, 31, &[])?,
            months: field(1, 12, MONTHS)?,
            weekdays: field(0, 6, WEEKDAYS)?,
        };
        fields.next().is_none().then_some(cron)
    }

    /// In seconds since the epoch. It searches one stretch of a constant offset after another.
    fn after(&self, second: i64, zone: &TimeZone) -> Option<i64> {
        let mut from = jiff::Timestamp::from_second(second + 1).ok()?;
        let last_year = zone.to_datetime(from).year() + YEARS_AHEAD_MAX;
        loop {
            let offset = zone.to_offset(from);
            let found = offset.to_timestamp(self.first_from(offset.to_datetime(from), last_year)?).ok()?;
            match zone.following(from).next().map(|change| change.timestamp()) {
                Some(change) if change <= found => from = change,
                _ => return Some(found.as_second()),
            }
        }
    }

    fn first_from(&self, from: DateTime, last_year: i16) -> Option<DateTime> {
        let (mut date, mut earliest) = (from.date(), (from.hour(), from.minute(), from.second()));
        while date.year() <= last_year {
            if !self.months.has(date.month()) {
                date = date.last_of_month();
            } else if self.has_day(date)
                && let Some((hour, minute, second)) = self.time_from(earliest)
            {
                return Some(date.at(hour, minute, second, 0));
            }
            (date, earliest) = (date.tomorrow().ok()?, (0, 0, 0));
        }
        None
    }

    /// If both fields name days, either will do.
    fn has_day(&self, date: Date) -> bool {
        let (by_number, by_name) =
            (self.days.has(date.day()), self.weekdays.has(date.weekday().to_sunday_zero_offset()));
        if self.days.is_open || self.weekdays.is_open { by_number && by_name } else { by_number || by_name }
    }

    fn time_from(&self, earliest: (i8, i8, i8)) -> Option<(i8, i8, i8)> {
        self.hours.from(earliest.0).find_map(|hour| {
            self.minutes.from(if hour == earliest.0 { earliest.1 } else { 0 }).find_map(|minute| {
                let first = if (hour, minute) == (earliest.0, earliest.1) { earliest.2 } else { 0 };
                Some((hour, minute, self.seconds.from(first).next()?))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next(pattern: &str, zone: Option<TimeZone>, last: &str) -> Option<String> {
        let (pattern, last) = (Pattern::parse(pattern.as_bytes(), zone)?, last.parse::<Timestamp>().unwrap());
        pattern.next(last, last).map(|next| pattern.format(next))
    }

    #[test]
    fn each_kind_of_pattern_names_its_next_time() {
        // A Friday.
        let now = "2026-12-25T10:20:30.6Z";
        for (pattern, expected) in [
            ("@at 2020-01-01T01:00:00+01:00", "2020-01-01T00:00:00Z"),
            ("@every 1m0.5s", "2026-12-25T10:21:31.5Z"),
            ("@hourly", "2026-12-25T11:00:00Z"),
            ("@weekly", "2026-12-27T00:00:00Z"),
            ("* * * * * *", "2026-12-25T10:20:31Z"),
            ("5/20 * * ? * *", "2026-12-25T10:20:45Z"),
            ("0 10,15 9-10 * * MON-fri", "2026-12-28T09:10:00Z"),
            ("0 0 0 1 * sat", "2026-12-26T00:00:00Z"),
            ("0 0 0 */1 * mon", "2026-12-28T00:00:00Z"),
            ("0 0 0 */2 * mon", "2026-12-27T00:00:00Z"),
            ("0 0 0 29 feb *", "2028-02-29T00:00:00Z"),
        ] {
            assert_eq!(next(pattern, None, now).as_deref(), Some(expected), "{pattern}");
        }
        for pattern in [
            "@at 2030-01-01 00:00:00Z",
            "@every 999ms",
            "* * * * *",
            "* * * * * * *",
            "60 * * * * *",
            "* * * * * 7",
            "*/0 * * * * *",
            "5-1 * * * * *",
            "0 0 0 L * *",
            "0 0 0 30 2 *",
        ] {
            assert_eq!(next(pattern, None, now), None, "{pattern}");
        }
        assert_eq!(next("@every 1s", Some(TimeZone::UTC), now), None);
    }

    #[test]
    fn a_skipped_time_does_not_fire_and_a_repeated_one_fires_twice() {
        let next = |last| next("0 30 2 * * *", TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").ok(), last).unwrap();
        assert_eq!(next("2027-03-27T02:30:00+01:00"), "2027-03-29T02:30:00+02:00");
        assert_eq!(next("2027-10-31T02:30:00+02:00"), "2027-10-31T02:30:00+01:00");
    }

    #[test]
    fn firings_that_were_missed_are_left_out() {
        assert_eq!(
            Pattern::Every(2 * SECOND).next(Timestamp::ZERO, Timestamp::ZERO + 101 * SECOND),
            Some(Timestamp::ZERO + 103 * SECOND)
        );
    }
}
