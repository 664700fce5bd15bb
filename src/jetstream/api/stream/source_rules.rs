//! The rules for mirrors, sources and the consumers that feed them, with nats-server's errors and in its order.
//!
//! Those that depend on other streams are in `jetstream::lineage`.

use std::borrow::Cow;
use std::fmt::Display;

use hashbrown::HashSet;

use super::source::Source;
use crate::base::time::{Nanos, SECOND};
use crate::jetstream::api::errors::{ApiError, refuse_if};
use crate::jetstream::api::names::{self, FILTERS_MAX};
use crate::jetstream::api::{AckPolicy, ConsumerConfig, StreamConfig};
use crate::subject::{self, filters_overlap, is_subset};

/// The sources of one stream.
pub const SOURCES_MAX: usize = 10_000;
/// How often an idle origin shows that it is there.
pub const SOURCE_HEARTBEAT: Nanos = SECOND;

fn bad_request(err_code: u16, description: impl Into<Cow<'static, str>>) -> ApiError {
    ApiError { code: 400, err_code, description: description.into() }
}

fn forbid(happens: bool, err_code: u16, description: &'static str) -> Result<(), ApiError> {
    refuse_if(happens, || bad_request(err_code, description))
}

/// Most errors have one code and text for a mirror, and another for a source.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SourcingMode {
    Mirror,
    Source,
}

impl SourcingMode {
    pub fn pick<T>(self, of_mirror: T, of_source: T) -> T {
        if self == Self::Mirror { of_mirror } else { of_source }
    }

    fn word(self) -> &'static str {
        self.pick("mirror", "source")
    }

    fn forbid(self, happens: bool, (mirror, source): (u16, u16), text: impl Display) -> Result<(), ApiError> {
        refuse_if(happens, || bad_request(self.pick(mirror, source), text.to_string()))
    }
}

impl ApiError {
    pub const IDENTITY_MISMATCH: u16 = 10225;

    pub fn identity_mismatch(identity: &str) -> Self {
        bad_request(Self::IDENTITY_MISMATCH, format!("consumer's stream identity does not match: {identity}"))
    }

    pub fn origin_takes_larger_messages(role: SourcingMode) -> Self {
        role.pick(
            bad_request(10030, "stream mirror must have max message size >= source"),
            bad_request(10046, "stream source must have max message size >= target"),
        )
    }

    pub fn deliver_prefix_overlaps(prefix: &str, subject: &str) -> Self {
        bad_request(10022, format!("stream external delivery prefix {prefix} overlaps with stream subject {subject}"))
    }

    pub fn copying_not_set_up(role: SourcingMode, cause: impl Display) -> Self {
        Self { code: 500, err_code: role.pick(10029, 10045), description: cause.to_string().into() }
    }

    pub fn mirror_has_diverged(last_seq: u64) -> Self {
        let cause = format_args!(
            "the origin was made anew or has lost messages, so its sequences up to {last_seq} are not those of the mirror; \
             promote or delete the mirror, and make another"
        );
        Self::copying_not_set_up(SourcingMode::Mirror, cause)
    }

    pub fn is_about_setup(&self) -> bool {
        matches!(self.err_code, 10029 | 10045)
    }

    pub fn copying_needs_flow_control_acks(role: SourcingMode) -> Self {
        let text = format!("stream {} consumer requires flow control ack policy", role.word());
        bad_request(role.pick(10214, 10217), text)
    }

    pub fn copying_stalled() -> Self {
        Self { code: 500, err_code: 10228, description: "stream source consumer stalled on flow control".into() }
    }
}

fn is_literal(text: &str) -> bool {
    names::is_valid_filter(text) && subject::is_valid_literal(text.as_bytes())
}

impl StreamConfig {
    pub fn role(&self) -> SourcingMode {
        if self.mirror.is_some() { SourcingMode::Mirror } else { SourcingMode::Source }
    }

    pub(super) fn check_origins(&self) -> Result<(), ApiError> {
        if self.mirror.is_some() {
            self.check_mirror()?;
        }
        let schedules = !self.sources.is_empty() && self.allow_msg_schedules;
        forbid(schedules, 10187, "stream source can not also schedule messages")?;
        refuse_if(self.sources.len() > SOURCES_MAX, || {
            ApiError::invalid_config(format_args!("a stream can have at most {SOURCES_MAX} sources"))
        })?;
        let (mut labels, mut consumers) = (HashSet::new(), HashSet::new());
        for source in self.origins() {
            let rule = self.role().pick("mirrored stream name is invalid", "sourced stream name is invalid");
            self.role().forbid(!names::is_well_formed(&source.name), (10142, 10141), rule)?;
            let label = source.label();
            forbid(!labels.insert(label.key()), 10140, "duplicate source configuration detected")?;
            source.check_filters(self.role())?;
            source.check_consumer(self.role())?;
            let is_shared = source.consumer.is_some() && !consumers.insert(label.origin);
            forbid(is_shared, 10216, "duplicate stream source consumer detected")?;
        }
        self.origins().iter().try_for_each(Source::check_external)
    }

    fn check_mirror(&self) -> Result<(), ApiError> {
        forbid(self.first_seq > 0, 10143, "stream mirrors can not have first sequence configured")?;
        forbid(!self.subjects.is_empty(), 10034, "stream mirrors can not contain subjects")?;
        forbid(!self.sources.is_empty(), 10031, "stream mirrors can not also contain other sources")?;
        forbid(self.allow_msg_counter, 10173, "stream mirrors can not also calculate counters")?;
        forbid(self.allow_atomic, 10198, "stream mirrors can not also use atomic publishing")?;
        forbid(self.allow_batched, 10209, "stream mirrors can not also use batch publishing")?;
        forbid(self.allow_msg_schedules, 10186, "stream mirrors can not also schedule messages")?;
        // A marker would take a sequence that is the origin's to give.
        refuse_if(self.subject_delete_marker_ttl.is_positive(), || {
            ApiError::invalid_config("subject delete markers forbidden on mirrors")
        })
    }

    /// For a new stream only: a mirror that was promoted keeps the setting.
    pub fn check_mirror_direct(&self) -> Result<(), ApiError> {
        refuse_if(self.mirror_direct && self.mirror.is_none(), || {
            ApiError::invalid_config("stream has no mirror but does have mirror direct")
        })
    }

    /// A mirror may stop being one, and that is all.
    pub(super) fn check_mirror_update(old: &Self, new: &Self) -> Result<(), ApiError> {
        let has_changed = new.mirror.is_some() && new.mirror != old.mirror;
        forbid(has_changed, 10055, "stream mirror configuration can not be updated")
    }
}

impl Source {
    fn check_filters(&self, role: SourcingMode) -> Result<(), ApiError> {
        let (word, filter, transforms) = (role.word(), &self.filter_subject, &self.subject_transforms);
        let rule = format_args!("{word} with multiple subject transforms cannot also have a single subject filter");
        role.forbid(!filter.is_empty() && !transforms.is_empty(), (10150, 10144), rule)?;
        refuse_if(!filter.is_empty() && !names::is_valid_filter(filter), || {
            let whose = role.pick("mirror", "source:");
            ApiError::stream_create_failed(format_args!("subject filter '{filter}' for the {whose} invalid subject"))
        })?;
        refuse_if(transforms.len() > FILTERS_MAX, || {
            ApiError::invalid_config(format_args!("a {word} can have at most {FILTERS_MAX} subject transforms"))
        })?;
        for transform in transforms {
            let refusal = |codes: (u16, u16), text| bad_request(role.pick(codes.0, codes.1), text);
            transform.check_source().map_err(|it| refusal((10151, 10145), format!("{word} transform source: {it}")))?;
            transform.check_destination().map_err(|it| refusal((10154, 10146), format!("{word} transform: {it}")))?;
        }
        let filters: Vec<_> = self.filters().map(str::as_bytes).collect();
        let clash = |a, b| {
            if role == SourcingMode::Mirror { filters_overlap(a, b) } else { is_subset(a, b) || is_subset(b, a) }
        };
        let overlaps = filters.iter().enumerate().any(|(index, a)| filters[..index].iter().any(|b| clash(a, b)));
        let rule = role.pick("mirror subject filters can not overlap", "source filters can not overlap");
        role.forbid(overlaps, (10152, 10147), rule)
    }

    fn check_consumer(&self, role: SourcingMode) -> Result<(), ApiError> {
        let Some(consumer) = &self.consumer else { return Ok(()) };
        let is_named = names::is_well_formed(&consumer.name) && is_literal(&consumer.deliver_subject);
        let chooses = self.opt_start_seq != 0 || self.opt_start_time.is_some() || !self.filter_subject.is_empty();
        let rule = format_args!("stream {} consumer config is invalid", role.word());
        role.forbid(!is_named || chooses, (10213, 10215), rule)
    }

    fn check_external(&self) -> Result<(), ApiError> {
        let Some(super::source::External { api, deliver }) = &self.external else { return Ok(()) };
        refuse_if(!deliver.is_empty() && !is_literal(deliver), || {
            bad_request(10024, format!("stream external delivery prefix {deliver} must not contain wildcards"))
        })?;
        refuse_if(!api.is_empty() && !is_literal(api), || {
            let rule = "must be a valid subject without wildcards";
            ApiError::invalid_config(format_args!("stream external api prefix {api:?} {rule}"))
        })?;
        forbid(api == "$JS.API", 10021, "stream external api prefix $JS.API must not overlap with $JS.API")
    }
}

impl ConsumerConfig {
    /// Whether it serves a mirror or a source, and so counts against no limit and claims no work of a queue.
    pub fn feeds_a_copy(&self) -> bool {
        self.direct || self.sourcing
    }

    /// Comes between the other defaults and the other checks.
    pub(in crate::jetstream::api) fn check_feeding(&mut self, pedantic: bool) -> Result<(), ApiError> {
        forbid(self.direct && !self.is_push(), 10090, "consumer direct requires a push based consumer")?;
        forbid(self.direct && self.is_durable(), 10091, "consumer direct requires an ephemeral consumer")?;
        if self.ack_policy != AckPolicy::FlowControl {
            return Ok(());
        }
        if !pedantic {
            (self.flow_control, self.idle_heartbeat) = (true, SOURCE_HEARTBEAT);
        }
        forbid(!self.is_push(), 10218, "flow control ack policy requires a push based consumer")?;
        forbid(!self.flow_control, 10219, "flow control ack policy requires flow control")?;
        refuse_if(self.idle_heartbeat != SOURCE_HEARTBEAT, || {
            ApiError::invalid_config("flow control ack policy heartbeat needs to be 1s")
        })?;
        forbid(self.max_ack_pending < 0, 10220, "flow control ack policy requires max ack pending")?;
        let waits = self.ack_wait != Nanos::ZERO || !self.backoff.is_empty();
        forbid(waits, 10221, "flow control ack policy requires unset ack wait")?;
        forbid(self.max_deliver > 0, 10222, "flow control ack policy requires unset max deliver")
    }
}
