//! The headers that ask for a trace. Names match exactly, but for `traceparent`, and the first of a repeated one counts.

use std::collections::BTreeMap;

use super::text;
use crate::config::SampledReports;
use crate::protocol::ContentEncoding;
use crate::protocol::headers::{HeaderBlock, LINE_END};

pub const DESTINATION: &[u8] = b"Nats-Trace-Dest";
pub const DRY_RUN: &[u8] = b"Nats-Trace-Only";
/// The links that the message has crossed. `2.1` is the first link out of the server behind the second link.
pub const HOP: &[u8] = b"Nats-Trace-Hop";
/// Older servers named the account of the report with this. Anybody could forge it, so it turns tracing off.
const ORIGIN_ACCOUNT: &[u8] = b"Nats-Trace-Origin-Account";
/// A destination that turns tracing off, `traceparent` included.
const DISABLED: &[u8] = b"trace disabled";
const VERSION_LINE: &[u8] = b"NATS/1.0\r\n";

#[derive(Debug, PartialEq)]
pub struct TraceRequest {
    /// Where the report goes. Nothing has checked yet that this is a subject.
    pub destination: Vec<u8>,
    pub is_dry_run: bool,
    pub encoding: ContentEncoding,
}

/// Why a message is not traced.
#[derive(Debug, PartialEq)]
pub enum NoTrace {
    NotAsked,
    /// It has a `traceparent`, and is not in the account's sample.
    NotSampled,
    NamesOriginAccount {
        is_dry_run: bool,
    },
}

impl TraceRequest {
    /// Allocates nothing unless the message is to be traced. Only the first server on a message's way draws the sample.
    pub fn read(
        block: &[u8],
        by_account: Option<&SampledReports>,
        is_first_server: bool,
        rng: &mut fastrand::Rng,
    ) -> Result<Self, NoTrace> {
        let (mut destination, mut only, mut encodings) = (None, None, None);
        let (mut has_parent, mut names_origin_account) = (false, false);
        for (name, value) in fields(block) {
            match name {
                DESTINATION => _ = destination.get_or_insert(value),
                DRY_RUN => _ = only.get_or_insert(value),
                ORIGIN_ACCOUNT => names_origin_account = true,
                b"Accept-Encoding" => _ = encodings.get_or_insert(value),
                _ => has_parent |= name.eq_ignore_ascii_case(b"traceparent") && is_sampled(value),
            }
        }
        let is_true = |value: &[u8]| ["1", "true", "on"].iter().any(|it| value.eq_ignore_ascii_case(it.as_bytes()));
        let is_dry_run = destination.and(only).is_some_and(is_true);
        let destination = match (destination, by_account.filter(|_| has_parent)) {
            (Some(DISABLED), _) | (None, None) => return Err(NoTrace::NotAsked),
            _ if names_origin_account => return Err(NoTrace::NamesOriginAccount { is_dry_run }),
            (Some(destination), _) => destination,
            (None, Some(reports)) if is_first_server && rng.u8(..100) >= reports.percent => {
                return Err(NoTrace::NotSampled);
            }
            (None, Some(reports)) => reports.subject.as_bytes(),
        };
        Ok(Self { destination: destination.to_vec(), is_dry_run, encoding: ContentEncoding::negotiate(encodings) })
    }
}

/// Whether a W3C `traceparent` has its sampled flag.
fn is_sampled(parent: &[u8]) -> bool {
    let mut flags = parent.split(|&byte| byte == b'-').skip(3);
    let Some((&[high, low], None)) = flags.next().map(|first| (first, flags.next())) else { return false };
    high.is_ascii_hexdigit() && char::from(low).to_digit(16).is_some_and(|low| low & 1 == 1)
}

/// The headers that have a name and a value. A block with a status has none.
fn fields(block: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let block = if block.starts_with(VERSION_LINE) { block } else { &[] };
    let trimmed = HeaderBlock(block).fields().map(|(name, value)| (name, value.trim_ascii()));
    trimmed.filter(|(name, value)| !name.is_empty() && !value.is_empty())
}

pub fn by_name(block: &[u8]) -> BTreeMap<String, Vec<String>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    fields(block).for_each(|(name, value)| all.entry(text(name)).or_default().push(text(value)));
    all
}

pub fn hop(block: &[u8]) -> Option<String> {
    fields(block).find(|&(name, _)| name == HOP).map(|(_, value)| text(value))
}

/// Appends the block with these headers in place of any that have their names. An empty value only removes.
pub fn write_replacing(block: &[u8], headers: &[(&[u8], &[u8])], out: &mut Vec<u8>) {
    let is_replaced = |line: &[u8]| {
        headers.iter().any(|&(name, _)| line.strip_prefix(name).is_some_and(|rest| rest.starts_with(b":")))
    };
    for line in HeaderBlock(block).lines().filter(|line| !line.is_empty() && !is_replaced(line)) {
        out.extend_from_slice(line);
        out.extend_from_slice(LINE_END);
    }
    for &(name, value) in headers.iter().filter(|(_, value)| !value.is_empty()) {
        [name, b": ", value, LINE_END].into_iter().for_each(|part| out.extend_from_slice(part));
    }
    out.extend_from_slice(LINE_END);
}

/// Appends the block in a form that starts no trace, on another server or if it is published again.
pub fn write_disarmed(block: &[u8], out: &mut Vec<u8>) {
    write_replacing(block, &[(DESTINATION, DISABLED)], out);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(lines: &str, percent: u8, rng: &mut fastrand::Rng) -> Option<(String, bool)> {
        let by_account = SampledReports { subject: "account".into(), percent };
        let block = format!("NATS/1.0\r\n{lines}\r\n\r\n");
        let request = TraceRequest::read(block.as_bytes(), Some(&by_account), true, rng).ok()?;
        Some((text(&request.destination), request.is_dry_run))
    }

    #[test]
    fn headers_choose_the_destination() {
        for (lines, expected) in [
            ("Nats-Trace-Dest:\ta \r\nNats-Trace-Dest: b\r\nNats-Trace-Only: On", Some(("a", true))),
            ("TraceParent: 00-a-b-0b\r\nNats-Trace-Only: true", Some(("account", false))),
            ("traceparent: 00-a-b-01\r\nNats-Trace-Dest: a", Some(("a", false))),
            ("traceparent: 00-a-b-01\r\nNats-Trace-Dest: trace disabled", None),
            ("traceparent: 00-a-b-02\r\ntraceparent: 00-a-b-1\r\ntraceparent: 00-a-b-01-c", None),
            ("Nats-Trace-Dest: a\r\nNats-Trace-Origin-Account: A", None),
            ("nats-trace-dest: a\r\nNats-Trace-Dest:\r\nX: Nats-Trace-Dest: a", None),
        ] {
            let expected = expected.map(|(destination, is_dry_run)| (destination.into(), is_dry_run));
            assert_eq!(read(lines, 100, &mut fastrand::Rng::with_seed(1)), expected, "{lines}");
        }
    }

    #[test]
    fn an_account_samples_its_percentage() {
        let mut rng = fastrand::Rng::with_seed(1);
        let traced = (0..10_000).filter_map(|_| read("traceparent: 00-a-b-01", 20, &mut rng)).count();
        assert!((1800..2200).contains(&traced), "{traced}");
    }

    #[test]
    fn later_servers_draw_no_sample() {
        let (by_account, mut rng) = (SampledReports { subject: "t".into(), percent: 1 }, fastrand::Rng::with_seed(1));
        let block = b"NATS/1.0\r\ntraceparent: 00-a-b-01\r\n\r\n";
        assert!((0..100).all(|_| TraceRequest::read(block, Some(&by_account), false, &mut rng).is_ok()));
    }

    #[test]
    fn a_disarmed_block_keeps_the_rest_and_asks_for_nothing() {
        let mut block = Vec::new();
        write_disarmed(b"NATS/1.0\r\nNats-Trace-Dest: a\r\nK: 1\n2\r\nNats-Trace-Dest:b\r\n\r\n", &mut block);
        assert_eq!(text(&block), "NATS/1.0\r\nK: 1\n2\r\nNats-Trace-Dest: trace disabled\r\n\r\n");
        assert_eq!(TraceRequest::read(&block, None, true, &mut fastrand::Rng::with_seed(1)), Err(NoTrace::NotAsked));
    }
}
