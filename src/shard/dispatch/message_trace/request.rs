//! The headers that ask for a trace. Names match exactly, but for `traceparent`, and the first of a repeated one counts.

use std::collections::BTreeMap;

use super::text;
use crate::config::SampledReports;
use crate::protocol::ContentEncoding;
use crate::protocol::headers::{HeaderBlock, LINE_END};

pub const DESTINATION: &[u8] = b"Nats-Trace-Dest";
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

impl TraceRequest {
    /// Allocates nothing unless the message is to be traced.
    pub fn read(block: &[u8], by_account: Option<&SampledReports>, rng: &mut fastrand::Rng) -> Option<Self> {
        let (mut destination, mut only, mut encodings, mut has_parent) = (None, None, None, false);
        for (name, value) in fields(block) {
            match name {
                DESTINATION => _ = destination.get_or_insert(value),
                b"Nats-Trace-Only" => _ = only.get_or_insert(value),
                b"Accept-Encoding" => _ = encodings.get_or_insert(value),
                _ => has_parent |= name.eq_ignore_ascii_case(b"traceparent") && is_sampled(value),
            }
        }
        let is_true = |value: &[u8]| ["1", "true", "on"].iter().any(|it| value.eq_ignore_ascii_case(it.as_bytes()));
        let is_dry_run = destination.and(only).is_some_and(is_true);
        let destination = match destination {
            Some(DISABLED) => return None,
            Some(destination) => destination,
            None => by_account.filter(|it| has_parent && rng.u8(..100) < it.percent)?.subject.as_bytes(),
        };
        Some(Self { destination: destination.to_vec(), is_dry_run, encoding: ContentEncoding::negotiate(encodings) })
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

/// A traced message's block for a stream or a service, whose headers may be published again and must not ask anew.
pub fn disarmed(block: &[u8]) -> Vec<u8> {
    let is_destination = |line: &[u8]| line.strip_prefix(DESTINATION).is_some_and(|rest| rest.starts_with(b":"));
    let kept = HeaderBlock(block).lines().filter(|line| !line.is_empty() && !is_destination(line));
    kept.flat_map(|line| [line, LINE_END])
        .chain([DESTINATION, b": ", DISABLED, LINE_END, LINE_END])
        .flatten()
        .copied()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(lines: &str, percent: u8, rng: &mut fastrand::Rng) -> Option<(String, bool)> {
        let by_account = SampledReports { subject: "account".into(), percent };
        let request = TraceRequest::read(format!("NATS/1.0\r\n{lines}\r\n\r\n").as_bytes(), Some(&by_account), rng)?;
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
    fn a_disarmed_block_keeps_the_rest_and_asks_for_nothing() {
        let block = disarmed(b"NATS/1.0\r\nNats-Trace-Dest: a\r\nK: 1\n2\r\nNats-Trace-Dest:b\r\n\r\n");
        assert_eq!(text(&block), "NATS/1.0\r\nK: 1\n2\r\nNats-Trace-Dest: trace disabled\r\n\r\n");
        assert_eq!(TraceRequest::read(&block, None, &mut fastrand::Rng::with_seed(1)), None);
    }
}
