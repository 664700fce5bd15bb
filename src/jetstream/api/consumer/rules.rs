//! The defaults that a consumer's settings get, and the rules that they must keep, in nats-server's order.

use super::config::{AckPolicy, ConsumerConfig, DeliverPolicy, PriorityPolicy};
use crate::base::time::{MILLISECOND, Nanos};
use crate::config::JetStream;
use crate::jetstream::api::errors::{ApiError, refuse_if};
use crate::jetstream::api::level;
use crate::jetstream::api::names::{self, DESCRIPTION_BYTES_MAX, FILTERS_MAX, METADATA_BYTES_MAX, NAME_BYTES_MAX};
use crate::jetstream::api::stream::config::{Retention, StreamConfig};
use crate::jetstream::api::time::{GivenTime, GoDuration};
use crate::subject::{self, Trie, Walk, is_subset};

const ACK_WAIT: Nanos = Nanos::from_secs(30);
const MAX_WAITING: i64 = 512;
const MAX_ACK_PENDING: i64 = 1000;
/// How long a consumer without a durable name outlives its last reader.
const INACTIVE_THRESHOLD: Nanos = Nanos::from_secs(5);
/// How long a pinned client may go without pulling.
const PRIORITY_TIMEOUT: Nanos = Nanos::from_secs(120);
const HEARTBEAT_MIN: Nanos = Nanos::from_millis(100);

/// What the configuration says of every consumer of an account.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ConsumerDefaults {
    pub ack_pending_max: Option<u32>,
    pub request_batch_max: Option<u32>,
    /// For a stream that sets no `max_consumers`, in an account that sets none.
    pub consumers_max: Option<u32>,
    /// For each stream, whatever it sets.
    pub account_consumers_max: Option<u32>,
}

impl From<&JetStream> for ConsumerDefaults {
    fn from(JetStream { limits, .. }: &JetStream) -> Self {
        Self {
            ack_pending_max: limits.max_ack_pending,
            request_batch_max: limits.max_request_batch,
            consumers_max: limits.default_max_consumers,
            account_consumers_max: None,
        }
    }
}

impl Default for ConsumerDefaults {
    fn default() -> Self {
        Self::from(&JetStream::default())
    }
}

impl ConsumerConfig {
    /// Fills in the defaults and checks all that does not depend on other consumers. A `pedantic` request is refused
    /// where another would have a value adjusted.
    pub fn checked(
        mut self,
        stream: &StreamConfig,
        defaults: &ConsumerDefaults,
        pedantic: bool,
    ) -> Result<Self, ApiError> {
        self.set_pause(self.pause_until);
        self.settle_negatives(pedantic)?;
        self.fill_defaults(stream, defaults, pedantic)?;
        self.check_feeding(pedantic)?;
        self.check_names()?;
        self.check_basics(stream)?;
        if self.is_push() { self.check_push(stream) } else { self.check_pull(stream, defaults) }?;
        self.check_ceilings(stream, defaults)?;
        self.check_filters()?;
        self.check_start()?;
        self.check_remainder()?;
        self.check_priority()?;
        self.check_extensions()?;
        if self.is_durable() {
            self.name.clone_from(&self.durable_name);
        } else if self.inactive_threshold <= Nanos::ZERO {
            self.inactive_threshold = INACTIVE_THRESHOLD;
        }
        Ok(self)
    }

    /// Also notes the API level that the config now needs.
    pub fn set_pause(&mut self, until: Option<GivenTime>) {
        self.pause_until = until.filter(|until| !until.is_never());
        let needs_level = self.pause_until.is_some() || self.priority_policy != PriorityPolicy::None;
        let required_level = if self.ack_policy == AckPolicy::FlowControl { 4 } else { needs_level.into() };
        level::prepare_to_store(&mut self.metadata, required_level);
    }

    fn settle_negatives(&mut self, pedantic: bool) -> Result<(), ApiError> {
        for (name, value, least) in [
            ("max_deliver", &mut self.max_deliver, -1),
            ("max_waiting", &mut self.max_waiting, 0),
            ("max_ack_pending", &mut self.max_ack_pending, -1),
            ("max_batch", &mut self.max_batch, 0),
            ("max_expires", &mut self.max_expires.0, 0),
            ("max_bytes", &mut self.max_bytes, 0),
            ("idle_heartbeat", &mut self.idle_heartbeat.0, 0),
            ("inactive_threshold", &mut self.inactive_threshold.0, 0),
            ("priority_timeout", &mut self.priority_timeout.0, 0),
        ] {
            let rule = if least == 0 { "must not be negative" } else { "must be set to -1" };
            refuse_if(pedantic && *value < least, || ApiError::pedantic(format_args!("{name} {rule}")))?;
            *value = least.max(*value);
        }
        Ok(())
    }

    fn fill_defaults(
        &mut self,
        stream: &StreamConfig,
        defaults: &ConsumerDefaults,
        pedantic: bool,
    ) -> Result<(), ApiError> {
        let adjusts = |happens: bool, rule: &str| refuse_if(pedantic && happens, || ApiError::pedantic(rule));
        // Says whether the value changed.
        let fill = |value: &mut i64, default: i64| {
            let is_filled = *value == 0 && default != 0;
            *value = if is_filled { default } else { *value };
            is_filled
        };
        let (limits, needs_acks) = (stream.consumer_limits, self.ack_policy != AckPolicy::None);
        fill(&mut self.max_deliver, -1);
        if needs_acks && self.ack_policy != AckPolicy::FlowControl {
            fill(&mut self.ack_wait.0, ACK_WAIT.0);
        }
        if let Some(&first) = self.backoff.first() {
            adjusts(self.ack_wait != first, "first backoff value has to equal batch AckWait")?;
            self.ack_wait = first;
        }
        let is_inherited = fill(&mut self.max_ack_pending, limits.max_ack_pending) && limits.max_ack_pending > 0;
        adjusts(is_inherited, "max_ack_pending must be set if it's configured in stream limits")?;
        let is_inherited = fill(&mut self.inactive_threshold.0, limits.inactive_threshold.0.max(0));
        adjusts(is_inherited, "inactive_threshold must be set if it's configured in stream limits")?;
        if needs_acks {
            fill(&mut self.max_ack_pending, defaults.ack_pending_max.map_or(i64::MAX, i64::from).min(MAX_ACK_PENDING));
        }
        if self.priority_policy == PriorityPolicy::PinnedClient {
            fill(&mut self.priority_timeout.0, PRIORITY_TIMEOUT.0);
        }
        if !self.is_push() {
            fill(&mut self.max_waiting, MAX_WAITING);
            let is_inherited = fill(&mut self.max_batch, defaults.request_batch_max.map_or(0, i64::from));
            adjusts(is_inherited, "max_request_batch must be set if it's JetStream limits are set")?;
        }
        Ok(())
    }

    fn check_names(&self) -> Result<(), ApiError> {
        for (kind, name) in [("name", &self.name), ("durable name", &self.durable_name)] {
            refuse_if(!name.is_empty() && !names::is_well_formed(name), || {
                ApiError::invalid_config(format_args!(r"consumer {kind} can not contain '.', '*', '>', '\', '/'"))
            })?;
            refuse_if(name.len() > NAME_BYTES_MAX, || ApiError::consumer_name_too_long(NAME_BYTES_MAX))?;
        }
        Ok(())
    }

    fn check_basics(&self, stream: &StreamConfig) -> Result<(), ApiError> {
        refuse_if(self.num_replicas > stream.num_replicas, ApiError::replicas_exceed_stream)?;
        refuse_if(self.num_replicas < 0, ApiError::replicas_negative)?;
        refuse_if(self.backoff.iter().any(|&wait| wait < Nanos::ZERO), ApiError::backoff_negative)?;
        refuse_if(self.ack_wait < Nanos::ZERO, ApiError::ack_wait_negative)?;
        refuse_if(exceeds(self.backoff.len() as i64, self.max_deliver), ApiError::backoff_too_long)?;
        refuse_if(self.description.len() > DESCRIPTION_BYTES_MAX, || {
            ApiError::description_too_long(DESCRIPTION_BYTES_MAX)
        })
    }

    fn check_push(&self, stream: &StreamConfig) -> Result<(), ApiError> {
        let target = self.deliver_subject.as_str();
        refuse_if(subject::tokens(target.as_bytes()).any(subject::is_wildcard), ApiError::deliver_to_wildcards)?;
        refuse_if(!names::is_valid_filter(target), ApiError::invalid_deliver_subject)?;
        refuse_if(stream.overlaps(target), ApiError::deliver_cycle)?;
        refuse_if(self.max_waiting != 0, ApiError::push_max_waiting)?;
        refuse_if(
            self.max_ack_pending > 0 && self.ack_policy == AckPolicy::None,
            ApiError::max_ack_pending_needs_acks,
        )?;
        refuse_if((Nanos(1)..HEARTBEAT_MIN).contains(&self.idle_heartbeat), ApiError::small_heartbeat)
    }

    fn check_pull(&self, stream: &StreamConfig, defaults: &ConsumerDefaults) -> Result<(), ApiError> {
        let is_queue = stream.retention == Retention::WorkQueue;
        refuse_if(is_queue && self.ack_policy == AckPolicy::None, ApiError::work_queue_pull_needs_acks)?;
        refuse_if(self.rate_limit_bps > 0, ApiError::pull_rate_limit)?;
        refuse_if(self.idle_heartbeat.is_positive(), ApiError::heartbeat_needs_push)?;
        refuse_if(self.flow_control, ApiError::flow_control_needs_push)?;
        refuse_if((Nanos(1)..MILLISECOND).contains(&self.max_expires), ApiError::small_max_expires)?;
        let batch_max = defaults.request_batch_max.map_or(0, i64::from);
        refuse_if(exceeds(self.max_batch, batch_max), || ApiError::max_batch_exceeded(batch_max))
    }

    fn check_ceilings(&self, stream: &StreamConfig, defaults: &ConsumerDefaults) -> Result<(), ApiError> {
        for ceiling in [defaults.ack_pending_max.map_or(0, i64::from), stream.consumer_limits.max_ack_pending] {
            refuse_if(exceeds(self.max_ack_pending, ceiling), || ApiError::max_ack_pending_exceeded(ceiling))?;
        }
        let ceiling = stream.consumer_limits.inactive_threshold.0;
        refuse_if(exceeds(self.inactive_threshold.0, ceiling), || {
            ApiError::inactive_threshold_exceeded(GoDuration(ceiling))
        })
    }

    fn check_filters(&self) -> Result<(), ApiError> {
        refuse_if(!self.filter_subject.is_empty() && !self.filter_subjects.is_empty(), ApiError::both_filter_settings)?;
        let filters = self.filters();
        refuse_if(filters.iter().any(String::is_empty), ApiError::empty_filter)?;
        refuse_if(filters.len() > FILTERS_MAX, || {
            ApiError::consumer_create_failed(format_args!("a consumer can have at most {FILTERS_MAX} filters"))
        })?;
        let (mut places, mut walk) = (Trie::default(), Walk::default());
        for (index, filter) in filters.iter().enumerate() {
            refuse_if(!names::is_valid_filter(filter), || ApiError::invalid_config("invalid subject"))?;
            refuse_if(*places.get_or_insert_with(filter.as_bytes(), || index) != index, ApiError::filters_overlap)?;
        }
        // Whatever contains a filter matches its text. Filters that only share some subjects, as `a.*` and `*.b` do,
        // are allowed.
        for (index, filter) in filters.iter().map(String::as_bytes).enumerate() {
            let mut is_contained = false;
            places.for_each_match(filter, &mut walk, |&other| {
                is_contained |= other != index && is_subset(filter, filters[other].as_bytes());
            });
            refuse_if(is_contained, ApiError::filters_overlap)?;
        }
        Ok(())
    }

    fn check_start(&self) -> Result<(), ApiError> {
        let policy = match self.deliver_policy {
            DeliverPolicy::All => "all",
            DeliverPolicy::Last => "last",
            DeliverPolicy::New => "new",
            DeliverPolicy::ByStartSequence => "by start sequence",
            DeliverPolicy::ByStartTime => "by start time",
            DeliverPolicy::LastPerSubject => "last per subject",
        };
        let problem = match (self.deliver_policy, self.opt_start_seq != 0, self.opt_start_time.is_some()) {
            (DeliverPolicy::ByStartSequence, true, false) | (DeliverPolicy::ByStartTime, false, true) => return Ok(()),
            (DeliverPolicy::ByStartSequence, false, _) => "start sequence is not set",
            (DeliverPolicy::ByStartTime, _, false) => "start time is not set",
            (DeliverPolicy::ByStartSequence, ..) | (_, false, true) => "start time is also set",
            (_, true, _) => "start sequence is also set",
            (DeliverPolicy::LastPerSubject, ..) if self.filters().is_empty() => "filter subject is not set",
            _ => return Ok(()),
        };
        Err(ApiError::invalid_deliver_policy(format_args!(
            "consumer delivery policy is deliver {policy}, but optional {problem}"
        )))
    }

    fn check_remainder(&self) -> Result<(), ApiError> {
        refuse_if(self.sample_percent().is_none(), || {
            ApiError::invalid_sampling(format_args!("{:?} is not a percentage", self.sample_freq))
        })?;
        refuse_if(self.flow_control && self.idle_heartbeat == Nanos::ZERO, ApiError::flow_control_needs_heartbeats)?;
        let names_differ = self.is_durable() && !self.name.is_empty() && self.name != self.durable_name;
        refuse_if(names_differ, ApiError::durable_and_name_differ)?;
        refuse_if(level::size(&self.metadata) > METADATA_BYTES_MAX, || {
            ApiError::metadata_too_large(format_args!("{}KB", METADATA_BYTES_MAX >> 10))
        })
    }
}

/// Whether `value` is above a `ceiling` that is set.
pub(in crate::jetstream::api) fn exceeds(value: i64, ceiling: i64) -> bool {
    ceiling > 0 && value > ceiling
}

#[cfg(test)]
pub(in crate::jetstream::api) mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::base::time::SECOND;
    use crate::jetstream::api::StreamDefaults;
    use crate::jetstream::api::json::convert;
    use crate::jetstream::api::stream::config::ConsumerLimits;

    pub fn stream(retention: Retention) -> StreamConfig {
        let config = StreamConfig { name: "S".into(), subjects: vec!["s.>".into()], retention, ..Default::default() };
        config.checked(&StreamDefaults::default(), false).unwrap()
    }

    fn check_on(stream: &StreamConfig, settings: Value, pedantic: bool) -> Result<ConsumerConfig, ApiError> {
        let config: ConsumerConfig = convert(settings, true).unwrap();
        config.checked(stream, &ConsumerDefaults::default(), pedantic)
    }

    pub fn check(settings: Value) -> Result<ConsumerConfig, ApiError> {
        check_on(&stream(Retention::Limits), settings, false)
    }

    #[test]
    fn the_defaults_are_those_of_nats_server() {
        let expected = json!({
            "durable_name": "C", "name": "C", "deliver_policy": "all", "ack_policy": "explicit",
            "ack_wait": 30 * SECOND, "max_deliver": -1, "replay_policy": "instant", "max_waiting": 512,
            "max_ack_pending": 1000, "num_replicas": 0, "metadata": {"_nats.req.level": "0"},
        });
        let given = json!({"durable_name": "C", "ack_policy": "explicit", "pause_until": "0001-01-01T00:00:00Z"});
        let config = check(given).unwrap();
        assert_eq!(serde_json::to_value(&config).unwrap(), expected);
        assert_eq!(check(expected), Ok(config));
        let ephemeral = check(json!({})).unwrap();
        assert_eq!(
            (ephemeral.inactive_threshold, ephemeral.ack_wait, ephemeral.max_ack_pending),
            (5 * SECOND, Nanos::ZERO, 0)
        );
        assert_eq!(check(json!({"ack_wait": 9, "backoff": [2, 3]})).unwrap().ack_wait, Nanos(2));
    }

    #[test]
    fn contradictory_settings_are_refused() {
        for (settings, err_code) in [
            (json!({"name": "a/b"}), 10052),
            (json!({"name": "n".repeat(256)}), 10102),
            (json!({"name": "A", "durable_name": "B"}), 10132),
            (json!({"deliver_policy": "by_start_sequence"}), 10094),
            (json!({"deliver_policy": "by_start_time"}), 10094),
            (json!({"opt_start_seq": 3}), 10094),
            (json!({"deliver_policy": "last_per_subject"}), 10094),
            (json!({"filter_subject": "s.a", "filter_subjects": ["s.b"]}), 10136),
            (json!({"filter_subjects": ["s.*", "s.a"]}), 10138),
            (json!({"filter_subjects": ["s.a", ""]}), 10139),
            (json!({"filter_subject": "s..a"}), 10052),
            (json!({"max_deliver": 1, "backoff": [1, 1]}), 10116),
            (json!({"idle_heartbeat": SECOND}), 10088),
            (json!({"rate_limit_bps": 1}), 10086),
            (json!({"sample_freq": "often"}), 10095),
            (json!({"deliver_subject": "out.*"}), 10079),
            (json!({"deliver_subject": "out\r\nPING"}), 10112),
            (json!({"deliver_subject": "s.loop"}), 10081),
            (json!({"deliver_subject": "out", "max_waiting": 5}), 10080),
            (json!({"deliver_subject": "out", "flow_control": true}), 10108),
            (json!({"priority_timeout": 1}), 10197),
            (json!({"priority_policy": "overflow", "priority_groups": ["a", ""]}), 10161),
            (json!({"priority_policy": "overflow", "priority_groups": ["g".repeat(17)]}), 10162),
        ] {
            assert_eq!(check(settings.clone()).unwrap_err().err_code, err_code, "{settings}");
        }
        assert!(check(json!({"filter_subjects": ["s.a.*", "s.*.b"], "sample_freq": "5%"})).is_ok());
    }

    #[test]
    fn the_limits_of_a_stream_are_defaults_and_ceilings() {
        let consumer_limits = ConsumerLimits { inactive_threshold: SECOND, max_ack_pending: 7 };
        let stream = StreamConfig { consumer_limits, ..stream(Retention::Limits) };
        let config = check_on(&stream, json!({}), false).unwrap();
        assert_eq!((config.inactive_threshold, config.max_ack_pending), (SECOND, 7));
        let refusal = |settings, pedantic| check_on(&stream, settings, pedantic).unwrap_err().err_code;
        assert_eq!(refusal(json!({}), true), 10157);
        assert_eq!(refusal(json!({"max_ack_pending": 8}), false), 10121);
        assert_eq!(refusal(json!({"inactive_threshold": 2 * SECOND}), false), 10153);
    }
}
