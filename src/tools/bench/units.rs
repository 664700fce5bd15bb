//! Sizes, times and counts, as people write them and as the reports show them.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, de};

use crate::base::duration;

/// Sums of a few such values still fit in 64 bits.
const VALUE_MAX: u64 = 10_u64.pow(18);

/// A number of bytes: `128`, `"16KiB"`, `"2 MB"`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Bytes(pub usize);

/// A length of time, in nanoseconds: `"250ms"`, `"1.5s"`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct TimeSpan(pub u64);

impl TimeSpan {
    pub const fn from_millis(millis: u64) -> Self {
        Self(millis * 1_000_000)
    }

    pub fn duration(self) -> Duration {
        Duration::from_nanos(self.0)
    }
}

/// Reads a number and one of `units`, whatever its case, as a whole count of the smallest unit.
fn parse_scaled(text: &str, units: &[(&str, f64)]) -> Option<u64> {
    let text = text.trim().replace('_', "").to_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let number: f64 = number.parse().ok()?;
    let (_, scale) = units.iter().find(|(name, _)| *name == unit.trim_start())?;
    let value = number * scale;
    (value < VALUE_MAX as f64 && (value - value.round()).abs() < 1e-3).then(|| value.round() as u64)
}

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const UNITS: [(&str, f64); 8] = [
            ("", 1.0),
            ("b", 1.0),
            ("kb", 1e3),
            ("mb", 1e6),
            ("gb", 1e9),
            ("kib", 1024.0),
            ("mib", 1_048_576.0),
            ("gib", 1_073_741_824.0),
        ];
        let bytes = parse_scaled(text, &UNITS).and_then(|bytes| usize::try_from(bytes).ok());
        bytes.map(Self).ok_or_else(|| format!("{text:?} is not a size such as 128, \"16KiB\" or \"2MiB\""))
    }
}

impl FromStr for TimeSpan {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // As in a size, the unit may be in capitals and may follow a space.
        let plain = text.replace('_', "").to_lowercase();
        let (number, rest) = plain.split_at(plain.find(char::is_alphabetic).unwrap_or(plain.len()));
        let time = duration::parse(&[number.trim_end(), rest].concat()).ok();
        let nanos = time.map(|time| time.as_nanos() as u64).filter(|&nanos| nanos < VALUE_MAX);
        nanos.map(Self).ok_or_else(|| format!("{text:?} is not a time with a unit, such as \"250ms\" or \"2s\""))
    }
}

/// Reads a count from the command line: `10000`, `10_000`, `150k`, `1.5M`.
pub fn parse_count(text: &str) -> Result<u64, String> {
    parse_scaled(text, &[("", 1.0), ("k", 1e3), ("m", 1e6)])
        .ok_or_else(|| format!("{text:?} is not a whole number such as 10000, 150k or 1.5M"))
}

/// Deserializes a string or a bare integer through the type's `FromStr`.
pub fn from_text<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(deserializer: D) -> Result<T, D::Error> {
    struct Text<T>(PhantomData<T>);

    impl<T: FromStr<Err = String>> de::Visitor<'_> for Text<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("text in quotes")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }

        fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
    }

    deserializer.deserialize_any(Text(PhantomData))
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer)
    }
}

impl<'de> Deserialize<'de> for TimeSpan {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer)
    }
}

/// Three significant digits, without trailing zeros.
pub fn digits(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize } else { 0 };
    let text = format!("{value:.decimals$}");
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}

fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= step - 0.5 && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    format!("{}{}", digits(value), units[unit])
}

pub fn show_count(count: f64) -> String {
    scaled(count, 1e3, &["", "k", "M", "G"])
}

pub fn show_nanos(nanos: f64) -> String {
    scaled(nanos, 1e3, &[" ns", " µs", " ms", " s"])
}

pub fn show_bytes(bytes: f64) -> String {
    scaled(bytes, 1024.0, &[" B", " KiB", " MiB", " GiB"])
}

pub fn show_percent(fraction: f64) -> String {
    if fraction < 0.095 { format!("{:.2}%", fraction * 100.0) } else { format!("{:.0}%", fraction * 100.0) }
}

pub fn show_ratio(ratio: f64) -> String {
    format!("{}×", digits(ratio))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_read_in_any_case() {
        assert_eq!("16 kib".parse(), Ok(Bytes(16_384)));
        assert_eq!("1.5MB".parse(), Ok(Bytes(1_500_000)));
        assert_eq!("0.25S".parse(), Ok(TimeSpan::from_millis(250)));
        assert_eq!("200µs".parse(), Ok(TimeSpan(200_000)));
        assert_eq!("1_000 ms".parse(), Ok(TimeSpan::from_millis(1000)));
        assert_eq!("1m30s".parse(), Ok(TimeSpan::from_millis(90_000)));
        assert_eq!(parse_count("1.5M"), Ok(1_500_000));
    }

    #[test]
    fn ambiguous_values_are_refused() {
        assert!("5".parse::<TimeSpan>().is_err());
        assert!("-1s".parse::<TimeSpan>().is_err());
        assert!("1.5".parse::<Bytes>().is_err());
        assert!("16K".parse::<Bytes>().is_err());
        assert!(parse_count("1,500").is_err());
    }

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!(show_count(23_456_789.0), "23.5M");
        assert_eq!(show_count(999_900.0), "1M");
        assert_eq!(show_nanos(100_000.0), "100 µs");
        assert_eq!(show_bytes(1536.0), "1.5 KiB");
        assert_eq!(show_ratio(0.04567), "0.0457×");
        assert_eq!(show_count(0.0), "0");
    }
}
