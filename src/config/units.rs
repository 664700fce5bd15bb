//! The small notations inside values: switches, durations, addresses, subjects and CPU lists.

use std::time::Duration;

use super::error::quote;
use crate::base::{cpu_list, duration};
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
pub(super) fn duration(text: &str) -> Result<Duration, String> {
    duration::parse(text).map_err(|problem| format!("{} {problem}", quote(text)))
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
