//! The small notations inside values: switches, durations, addresses, subjects and CPU lists.

use std::time::Duration;

use super::error::quote;
use crate::base::cpu_list;
use crate::subject::{is_valid_filter, is_valid_literal};

/// The value of a flag such as `-D=false`.
pub(super) fn switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "t" | "true" => Some(true),
        "0" | "f" | "false" => Some(false),
        _ => None,
    }
}

/// A duration in Go's notation, such as `1m30s` or `1.5ms`.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let malformed = || format!("{} is not a duration like 200us, 10s or 1m30s (ns, us, ms, s, m, h)", quote(text));
    let too_long = || format!("{} is too long", quote(text));
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text.trim();
    let is_negative = rest.starts_with('-');
    rest = rest.strip_prefix(['+', '-']).unwrap_or(rest);
    if rest == "0" {
        return Ok(Duration::ZERO);
    }
    let mut total_ns = 0u64;
    loop {
        let (number, after) = rest.split_at(rest.find(|c| !is_numeric(c)).ok_or_else(malformed)?);
        let (unit, after) = after.split_at(after.find(is_numeric).unwrap_or(after.len()));
        let unit_ns: u64 = match unit {
            "ns" => 1,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            _ => return Err(malformed()),
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || whole.len() + fraction.len() == 0 {
            return Err(malformed());
        }
        let whole: u64 = if whole.is_empty() { 0 } else { whole.parse().map_err(|_| too_long())? };
        let fraction_ns = fraction.bytes().rev().fold(0, |ns, digit| (ns + u64::from(digit - b'0') * unit_ns) / 10);
        total_ns = whole
            .checked_mul(unit_ns)
            .and_then(|ns| ns.checked_add(fraction_ns)?.checked_add(total_ns))
            .ok_or_else(too_long)?;
        rest = after;
        if rest.is_empty() {
            break;
        }
    }
    if is_negative && total_ns > 0 {
        return Err(format!("{} is negative", quote(text)));
    }
    Ok(Duration::from_nanos(total_ns))
}

/// Splits `host`, `host:port`, `[v6]` or `[v6]:port`. The host comes without brackets and may be empty.
pub(super) fn host_and_port(text: &str) -> Result<(&str, Option<i64>), String> {
    let malformed = || format!("{} is not an address like localhost:4222 or [::1]:4222", quote(text));
    let text = text.trim();
    let (host, rest) = match text.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']').ok_or_else(malformed)?,
        None => text.split_at(text.find(':').unwrap_or(text.len())),
    };
    if rest.is_empty() {
        return Ok((host, None));
    }
    let port = rest.strip_prefix(':').and_then(|port| port.trim().parse().ok()).ok_or_else(malformed)?;
    Ok((host.trim(), Some(port)))
}

/// A subject that may hold wildcards.
pub(super) fn filter(text: &str) -> Result<String, String> {
    let is_valid = is_valid_filter(text.as_bytes()) && !text.bytes().any(|byte| byte.is_ascii_whitespace());
    if is_valid { Ok(text.into()) } else { Err(format!("{} is not a valid subject", quote(text))) }
}

/// A subject to publish to.
pub(super) fn literal(text: &str) -> Result<String, String> {
    let subject = filter(text)?;
    if is_valid_literal(text.as_bytes()) { Ok(subject) } else { Err(format!("{} cannot hold wildcards", quote(text))) }
}

/// Appends the CPUs of a list like `0-3,8`, in the order written.
pub(super) fn extend_cpus(cpus: &mut Vec<usize>, text: &str) -> Result<(), String> {
    cpu_list::extend(cpus, text).map_err(|problem| format!("{} {problem}", quote(text)))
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
            assert_eq!(duration(text), Ok(Duration::from_nanos(ns)), "{text}");
        }
        for text in ["", "5", "s", ".s", "1d", "1 s", "1.2.3s", "1s5", "--1s", "1S"] {
            assert!(duration(text).unwrap_err().contains("not a duration"), "{text}");
        }
        assert!(duration("-1s").unwrap_err().contains("negative"));
        for text in ["99999999999999999999ns", "6000000h", "5000000h5000000h"] {
            assert!(duration(text).unwrap_err().contains("too long"), "{text}");
        }
    }

    #[test]
    fn addresses_split_at_the_port() {
        assert_eq!(host_and_port("a:1"), Ok(("a", Some(1))));
        assert_eq!(host_and_port(":-1"), Ok(("", Some(-1))));
        assert_eq!(host_and_port("[::1]:2"), Ok(("::1", Some(2))));
        assert_eq!(host_and_port("[::1]"), Ok(("::1", None)));
        for text in ["::1", "a:", "a:b", "[::1", "[::1]2", "nats://a:1"] {
            assert!(host_and_port(text).is_err(), "{text}");
        }
    }
}
