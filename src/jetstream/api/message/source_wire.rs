//! What passes between a copy and its origin, and the header that a sourced message gets. Names and formats are
//! nats-server's, so that streams and consumers which came from one carry on.

use std::ops::RangeInclusive;

use aws_lc_rs::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::json;

use super::headers;
use crate::base::time::{Nanos, Timestamp};
use crate::jetstream::api::level::Metadata;
use crate::jetstream::api::stream::source::{Source, or_everything};
use crate::jetstream::api::stream::source_rules::{SOURCE_HEARTBEAT, SourcingMode};
use crate::jetstream::api::{AckPolicy, ApiError, ConsumerConfig, DeliverPolicy, decimal};
use crate::protocol::headers::HeaderBlock;

pub const API_PREFIX: &str = "$JS.API";
pub const SOURCE_HEADER: &str = "Nats-Stream-Source";
/// Tells an origin from earlier streams of its name.
pub const IDENTITY_HEADER: &str = "Nats-Stream-Identity";
const IDENTITY_BYTES_MAX: usize = 64;
/// Gives a [`LastCopied`]. nats-server has no such header, and ignores it.
const LAST_COPIED_HEADER: &str = "Corelay-Last-Copied";
/// Gives an origin's creation time, in nanoseconds. nats-server does not send it.
const CREATED_HEADER: &str = "Corelay-Created";
const EMPTY_BLOCK: &[u8] = b"NATS/1.0\r\n";
/// How long an origin keeps a hidden consumer that nobody listens to.
const INACTIVE_THRESHOLD: Nanos = Nanos::from_secs(10);

/// Eight letters and digits.
pub fn short_hash(text: &str) -> String {
    const DIGITS: &[u8] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let hash = digest(&SHA256, text.as_bytes());
    hash.as_ref()[..8].iter().map(|&byte| char::from(DIGITS[usize::from(byte) % DIGITS.len()])).collect()
}

pub fn identity(created: Timestamp) -> String {
    short_hash(&created.to_string())
}

/// It goes into headers, so it may hold only letters and digits.
pub fn read_identity(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes)
        .ok()
        .filter(|_| bytes.len() <= IDENTITY_BYTES_MAX && bytes.iter().all(u8::is_ascii_alphanumeric))
}

/// What tells a source from the others of its stream.
pub struct Label {
    pub origin: String,
    /// Its filters, a space, and their destinations.
    subjects: String,
}

/// A label in short.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SourceKey(pub u64);

impl Label {
    pub fn text(&self) -> String {
        format!("{} {}", self.origin, self.subjects)
    }

    /// The origin, whichever consumer it is read through.
    pub fn stream(&self) -> &str {
        self.origin.rsplit_once(":C=").map_or(&self.origin, |(stream, _)| stream)
    }

    pub fn filters(&self) -> impl Iterator<Item = &str> {
        self.subjects.split(' ').take(1).flat_map(|filters| filters.split('\x0c'))
    }

    pub fn key(&self) -> SourceKey {
        let hash = digest(&SHA256, self.text().as_bytes());
        SourceKey(u64::from_le_bytes(*hash.as_ref().first_chunk().expect("it has 32 bytes")))
    }

    /// Appends the line of `Nats-Stream-Source`.
    #[inline]
    fn write(&self, out: &mut Vec<u8>, seq: u64, subject: &[u8], identity: &str) {
        for part in [SOURCE_HEADER, ": ", &self.origin, " "] {
            out.extend_from_slice(part.as_bytes());
        }
        decimal::append(out, seq);
        for part in [self.subjects.as_bytes(), subject, identity.as_bytes()].into_iter().filter(|it| !it.is_empty()) {
            out.push(b' ');
            out.extend_from_slice(part);
        }
        out.extend_from_slice(b"\r\n");
    }

    /// The source of a stored message, and its sequence in the origin.
    pub fn parse(block: &[u8]) -> Option<(Self, u64)> {
        let mut words = headers::find(block, SOURCE_HEADER.as_bytes())?.split(|&byte| byte == b' ');
        let mut word = || str::from_utf8(words.next()?).ok();
        let (origin, seq) = (word()?.into(), word()?.parse().ok()?);
        Some((Self { origin, subjects: format!("{} {}", word()?, word()?) }, seq))
    }
}

/// Where a sourced message comes from.
pub struct Provenance<'a> {
    pub label: &'a Label,
    pub seq: u64,
    pub subject: &'a [u8],
    pub identity: &'a str,
}

/// What a copy has for `Nats-Stream-Source`.
pub enum SourceHeader<'a> {
    /// The original's, if that has one.
    Kept,
    Own(Provenance<'a>),
    Dropped,
}

/// The lines of a block's fields, with their ends.
#[inline]
fn field_lines(block: &[u8]) -> impl Iterator<Item = &[u8]> {
    HeaderBlock(block).lenient_lines_with_ends().skip(1).filter(|line| line.ends_with(b"\n") && *line != b"\r\n")
}

#[inline]
fn is_source_line(line: &[u8]) -> bool {
    line.strip_prefix(SOURCE_HEADER.as_bytes()).is_some_and(|rest| rest.starts_with(b":"))
}

/// The length of a block of headers before any source added its own.
pub fn published_len(block: &[u8]) -> usize {
    match field_lines(block).filter(|line| !is_source_line(line)).map(<[u8]>::len).sum() {
        0 => 0,
        len => EMPTY_BLOCK.len() + len + 2,
    }
}

/// Writes the headers of a message's copy into `out`. What the origin has checked is not for the copy to check again.
#[inline]
pub fn write_copied_headers(out: &mut Vec<u8>, block: &[u8], source: SourceHeader<'_>) {
    let keeps_source = matches!(source, SourceHeader::Kept);
    let is_dropped = |line: &[u8]| {
        line.starts_with(b"Nats-Expected-") || line.starts_with(b"Nats-Batch-") || !keeps_source && is_source_line(line)
    };
    out.clear();
    if !matches!(source, SourceHeader::Own(_)) && !field_lines(block).any(is_dropped) {
        return out.extend_from_slice(block);
    }
    out.extend_from_slice(EMPTY_BLOCK);
    field_lines(block).filter(|line| !is_dropped(line)).for_each(|line| out.extend_from_slice(line));
    // A last line that ends in a bare LF would swallow the next.
    if !out.ends_with(b"\r\n") {
        out.extend_from_slice(b"\r\n");
    }
    if let SourceHeader::Own(Provenance { label, seq, subject, identity }) = source {
        label.write(out, seq, subject, identity);
    }
    if out.len() == EMPTY_BLOCK.len() { out.clear() } else { out.extend_from_slice(b"\r\n") }
}

/// The last sequence of its origin that a copy has, and the bounds that it knows of that message's time.
#[derive(Debug, PartialEq)]
pub struct LastCopied {
    pub seq: u64,
    pub times: RangeInclusive<Timestamp>,
}

impl LastCopied {
    pub fn read(block: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(headers::find(block, LAST_COPIED_HEADER.as_bytes())?).ok()?.split(' ');
        Some(Self {
            seq: words.next()?.parse().ok()?,
            times: words.next()?.parse().ok()?..=words.next()?.parse().ok()?,
        })
    }
}

/// Which stream of its name has answered a copy.
pub struct OriginIdentity<'a> {
    /// Empty if it has not said.
    pub identity: &'a str,
    pub created: Option<Timestamp>,
}

impl<'a> OriginIdentity<'a> {
    pub fn read(block: &'a [u8]) -> Self {
        let identity = headers::find(block, IDENTITY_HEADER.as_bytes()).and_then(read_identity).unwrap_or_default();
        let created = headers::find(block, CREATED_HEADER.as_bytes()).and_then(decimal::number);
        Self { identity, created: created.and_then(|it| it.try_into().ok()).map(Timestamp) }
    }

    /// The headers of an answer from the stream that was `created` then.
    pub fn headers(created: Timestamp) -> Vec<u8> {
        let mut block = EMPTY_BLOCK.to_vec();
        headers::write_field(&mut block, IDENTITY_HEADER, identity(created).as_bytes());
        headers::write_number(&mut block, CREATED_HEADER, created.0.max(0) as u64);
        block.extend_from_slice(b"\r\n");
        block
    }
}

/// The headers that say which origin a request is meant for. `identity` may be empty.
pub fn expectations(identity: &str, last_copied: Option<&LastCopied>) -> Vec<u8> {
    let mut block = EMPTY_BLOCK.to_vec();
    if !identity.is_empty() {
        headers::write_field(&mut block, IDENTITY_HEADER, identity.as_bytes());
    }
    if let Some(LastCopied { seq, times }) = last_copied {
        headers::write_field(
            &mut block,
            LAST_COPIED_HEADER,
            format!("{seq} {} {}", times.start(), times.end()).as_bytes(),
        );
    }
    if block == EMPTY_BLOCK {
        block.clear()
    } else {
        block.extend_from_slice(b"\r\n")
    }
    block
}

/// The deliveries so far, as a heartbeat and an answer to flow control give them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Delivered {
    pub consumer_seq: u64,
    pub stream_seq: u64,
}

impl Delivered {
    pub fn read(block: &[u8]) -> Self {
        let number = |name| headers::find(block, name).and_then(decimal::number).unwrap_or(0);
        Self { consumer_seq: number(b"Nats-Last-Consumer"), stream_seq: number(b"Nats-Last-Stream") }
    }

    pub fn write(self, out: &mut Vec<u8>) {
        headers::reopen(out, b"");
        headers::write_number(out, "Nats-Last-Consumer", self.consumer_seq);
        headers::write_number(out, "Nats-Last-Stream", self.stream_seq);
        out.extend_from_slice(b"\r\n");
    }
}

/// What a copy needs of its origin's answer.
pub struct CreatedConsumer {
    pub consumer: String,
    pub takes_acks: bool,
    /// There is at least one.
    pub filters: Vec<String>,
    pub delivered: Delivered,
    pub pending: u64,
}

impl CreatedConsumer {
    pub fn read(role: SourcingMode, payload: &[u8]) -> Result<Self, ApiError> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Fields {
            error: Option<ErrorFields>,
            name: String,
            config: Option<ConfigFields>,
            delivered: Delivered,
            num_pending: u64,
        }
        #[derive(Deserialize)]
        struct ErrorFields {
            code: u16,
            err_code: u16,
            description: String,
        }
        #[derive(Deserialize)]
        struct ConfigFields {
            ack_policy: AckPolicy,
            #[serde(default)]
            filter_subject: String,
            #[serde(default)]
            filter_subjects: Vec<String>,
        }
        match serde_json::from_slice(payload).unwrap_or_default() {
            Fields { error: Some(ErrorFields { code, err_code, description }), .. } => {
                Err(ApiError { code, err_code, description: description.into() })
            }
            Fields { name, config: Some(config), delivered, num_pending, .. }
                if crate::jetstream::api::names::is_well_formed(&name) =>
            {
                let takes_acks = config.ack_policy == AckPolicy::FlowControl;
                let mut filters = config.filter_subjects;
                if filters.is_empty() {
                    filters.push(or_everything(&config.filter_subject).into());
                }
                Ok(Self { consumer: name, takes_acks, filters, delivered, pending: num_pending })
            }
            _ => Err(ApiError::copying_not_set_up(role, "invalid consumer create response")),
        }
    }
}

fn metadata_key(role: SourcingMode, key: &str) -> String {
    format!("_nats.{}.{key}", role.pick("mirror", "src"))
}

/// What the names of the consumers of copies in this role start with.
pub fn consumer_prefix(role: SourcingMode) -> &'static str {
    role.pick("JS_MIRROR_", "JS_SRC_")
}

/// Whether a copy with this deliver subject has no `external`, or one without a deliver prefix.
pub fn is_local_delivery(subject: &str) -> bool {
    subject.starts_with("$JS.S.") || subject.starts_with("$JS.M.")
}

/// The stream that asks.
pub struct SourcingStream<'a> {
    pub role: SourcingMode,
    pub stream: &'a str,
    pub account: &'a str,
    pub domain: &'a str,
}

impl<'a> SourcingStream<'a> {
    /// The copy that a consumer was made for.
    pub fn of(config: &'a ConsumerConfig) -> Option<Self> {
        [SourcingMode::Source, SourcingMode::Mirror].into_iter().find_map(|role| {
            let entry = |key| config.metadata.get(&metadata_key(role, key)).map(String::as_str);
            let (account, domain) = (entry("acc").unwrap_or_default(), entry("domain").unwrap_or_default());
            Some(Self { role, stream: entry("stream")?, account, domain })
        })
    }

    /// The names of the consumers of a config's origins, in their order.
    pub fn consumer_names(&self, origins: &[Source]) -> Vec<String> {
        let mut counts = hashbrown::HashMap::<&str, usize>::new();
        origins.iter().for_each(|source| *counts.entry(&source.name).or_default() += 1);
        origins.iter().map(|it| self.consumer_name((counts[&*it.name] > 1).then(|| it.label()).as_ref())).collect()
    }

    /// It stays the same across restarts. Only a stream with several sources of one name needs their `label`.
    fn consumer_name(&self, label: Option<&Label>) -> String {
        let words = [self.stream, self.account, self.domain];
        let own = short_hash(&words.into_iter().filter(|it| !it.is_empty()).collect::<Vec<_>>().join(" "));
        let hash = match (self.role, label) {
            (SourcingMode::Mirror, _) => own,
            (SourcingMode::Source, None) => short_hash(&own),
            (SourcingMode::Source, Some(label)) => short_hash(&format!("{own} {}", label.text())),
        };
        format!("{}{hash}", consumer_prefix(self.role))
    }

    fn metadata(&self) -> Metadata {
        let entries = [("stream", self.stream), ("acc", self.account), ("domain", self.domain)];
        let key = |key| metadata_key(self.role, key);
        entries.into_iter().filter(|(_, value)| !value.is_empty()).map(|(it, value)| (key(it), value.into())).collect()
    }
}

impl Source {
    pub fn label(&self) -> Label {
        let mut origin = self.name.clone();
        origin.extend(self.external.iter().map(|external| format!(":{}", short_hash(&external.api))));
        origin.extend(self.consumer.iter().map(|consumer| format!(":C={}", short_hash(&consumer.name))));
        let destinations: Vec<_> = self.subject_transforms.iter().map(|it| or_everything(&it.dest)).collect();
        let filters = self.filters().collect::<Vec<_>>().join("\x0c");
        Label { origin, subjects: format!("{filters} {}", or_everything(&destinations.join("\x0c"))) }
    }

    fn api(&self) -> &str {
        self.external.as_ref().map(|it| &*it.api).filter(|api| !api.is_empty()).unwrap_or(API_PREFIX)
    }

    /// The subject of a request about one of the origin's consumers.
    pub fn request_subject(&self, verb: &str, consumer: &str) -> String {
        format!("{}.CONSUMER.{verb}.{}.{consumer}", self.api(), self.name)
    }

    pub fn deliver_subject(&self, role: SourcingMode, token: &str) -> String {
        let prefix = self.external.as_ref().map(|it| &*it.deliver).filter(|it| !it.is_empty()).unwrap_or("$JS");
        format!("{prefix}.{}.{token}", role.pick("M", "S"))
    }

    /// The subject and body of a request for the messages after `last_seq`, or from its start if that is 0. A single
    /// filter is in the subject, where an export can insist on it.
    pub fn creation(
        &self,
        sourcing_stream: &SourcingStream<'_>,
        name: &str,
        deliver_subject: &str,
        last_seq: u64,
    ) -> (String, Vec<u8>) {
        let mut config = ConsumerConfig {
            name: name.into(),
            deliver_subject: deliver_subject.into(),
            flow_control: true,
            idle_heartbeat: SOURCE_HEARTBEAT,
            inactive_threshold: INACTIVE_THRESHOLD,
            direct: true,
            sourcing: true,
            metadata: sourcing_stream.metadata(),
            opt_start_seq: if last_seq > 0 { last_seq.saturating_add(1) } else { self.opt_start_seq },
            ..ConsumerConfig::default()
        };
        if config.opt_start_seq > 0 {
            config.deliver_policy = DeliverPolicy::ByStartSequence;
        } else if let Some(time) = self.opt_start_time.filter(|time| time.0 != Timestamp::ZERO) {
            (config.deliver_policy, config.opt_start_time) = (DeliverPolicy::ByStartTime, Some(time));
        }
        match &self.subject_transforms[..] {
            [] => config.filter_subject.clone_from(&self.filter_subject),
            [only] => config.filter_subject.clone_from(&only.src),
            _ => config.filter_subjects = self.filters().map(String::from).collect(),
        }
        let subject = match &*config.filter_subject {
            "" => format!("{}.CONSUMER.CREATE.{}", self.api(), self.name),
            filter => format!("{}.{filter}", self.request_subject("CREATE", name)),
        };
        (subject, json!({"stream_name": self.name, "config": config}).to_string().into())
    }
}

/// Whether a copy may ask this of an account's API.
pub fn is_request_of_a_copy(subject: &[u8]) -> bool {
    let rest = subject.strip_prefix(b"$JS.API.CONSUMER.").unwrap_or_default();
    ["CREATE.", "DELETE.", "RESET."].iter().any(|verb| rest.starts_with(verb.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_loses_the_guards_and_names_only_its_own_origin() {
        let source = Source { name: "S".into(), filter_subject: "s.*".into(), ..Source::default() };
        let (label, mut out) = (source.label(), Vec::new());
        let block = b"NATS/1.0\r\nNats-Expected-Stream: S\r\nA: b\r\nNats-Stream-Source: R 1 > > s.a\r\n\r\n";
        write_copied_headers(
            &mut out,
            block,
            SourceHeader::Own(Provenance { label: &label, seq: 7, subject: b"s.a", identity: "I" }),
        );
        assert_eq!(out, b"NATS/1.0\r\nA: b\r\nNats-Stream-Source: S 7 s.* > s.a I\r\n\r\n");
        assert_eq!(Label::parse(&out).map(|(label, seq)| (label.key(), seq)), Some((label.key(), 7)));
        assert_eq!(published_len(&out), b"NATS/1.0\r\nA: b\r\n\r\n".len());
        write_copied_headers(&mut out, block, SourceHeader::Dropped);
        assert_eq!(out, b"NATS/1.0\r\nA: b\r\n\r\n");
        write_copied_headers(&mut out, block, SourceHeader::Kept);
        assert_eq!(out, b"NATS/1.0\r\nA: b\r\nNats-Stream-Source: R 1 > > s.a\r\n\r\n");
        write_copied_headers(&mut out, b"NATS/1.0\r\nNats-Batch-Id: x\r\n\r\n", SourceHeader::Kept);
        assert_eq!(out, b"");
    }
}
