//! Reads durations in Go's notation, which config files, flags and message headers all use.

use std::time::Duration;

/// Each reads as the end of a sentence that begins with the text.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum DurationError {
    #[error("is not a duration like 200us, 10s or 1m30s (ns, us, ms, s, m, h)")]
    Malformed,
    #[error("is negative")]
    Negative,
    #[error("is too long")]
    TooLong,
}

/// Reads text such as `1m30s` or `1.5ms`. Only `0` needs no unit, and what is less than a nanosecond is dropped.
pub fn parse(text: &str) -> Result<Duration, DurationError> {
    use DurationError::{Malformed, Negative, TooLong};

    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text.trim();
    let is_negative = rest.starts_with('-');
    rest = rest.strip_prefix(['+', '-']).unwrap_or(rest);
    if rest == "0" {
        return Ok(Duration::ZERO);
    }
    let mut total_ns = 0u64;
    loop {
        let (number, after) = rest.split_at(rest.find(|c| !is_numeric(c)).ok_or(Malformed)?);
        let (unit, after) = after.split_at(after.find(is_numeric).unwrap_or(after.len()));
        let unit_ns: u64 = match unit {
            "ns" => 1,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            _ => return Err(Malformed),
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || whole.len() + fraction.len() == 0 {
            return Err(Malformed);
        }
        let whole: u64 = if whole.is_empty() { 0 } else { whole.parse().map_err(|_| TooLong)? };
        let fraction_ns = fraction.bytes().rev().fold(0, |ns, digit| (ns + u64::from(digit - b'0') * unit_ns) / 10);
        total_ns = whole
            .checked_mul(unit_ns)
            .and_then(|ns| ns.checked_add(fraction_ns)?.checked_add(total_ns))
            .ok_or(TooLong)?;
        rest = after;
        if rest.is_empty() {
            break;
        }
    }
    if is_negative && total_ns > 0 {
        return Err(Negative);
    }
    Ok(Duration::from_nanos(total_ns))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_follow_go() {
        for (text, ns) in [
            ("0", 0),
            ("-0s", 0),
            ("7ns", 7),
            ("200us", 200_000),
            ("200µs", 200_000),
            ("+1.5ms", 1_500_000),
            (".25s", 250_000_000),
            ("1.s", 1_000_000_000),
            ("1h1m30s", 3_690_000_000_000),
            ("0.3333333333333333333333333h", 1_199_999_999_999),
        ] {
            assert_eq!(parse(text), Ok(Duration::from_nanos(ns)), "{text}");
        }
        for text in ["", "5", "s", ".s", "1d", "1 s", "1.2.3s", "1s5", "--1s", "1S"] {
            assert_eq!(parse(text), Err(DurationError::Malformed), "{text}");
        }
        assert_eq!(parse("-1s"), Err(DurationError::Negative));
        for text in ["99999999999999999999ns", "6000000h", "5000000h5000000h"] {
            assert_eq!(parse(text), Err(DurationError::TooLong), "{text}");
        }
    }
}
