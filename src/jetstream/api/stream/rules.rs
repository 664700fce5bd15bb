//! The defaults that a stream's settings get, and the rules that they must keep, in nats-server's order.

use std::time::Duration;

use super::config::{Discard, PersistMode, Retention, Storage, StreamConfig};
use super::placement::Placement;
use crate::base::time::Nanos;
use crate::config::JetStream;
use crate::jetstream::api::errors::{ApiError, refuse_if};
use crate::jetstream::api::level;
use crate::jetstream::api::names::{self, DESCRIPTION_BYTES_MAX, FILTERS_MAX, METADATA_BYTES_MAX, NAME_BYTES_MAX};
use crate::jetstream::api::time::GoDuration;
use crate::subject::{Trie, filters_overlap, is_subset};

const DUPLICATE_WINDOW: Duration = Duration::from_secs(120);
const REPLICAS_MAX: i64 = 5;
const WINDOW_MIN: Nanos = Nanos::from_millis(100);

/// What the configuration says of every stream of an account.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct StreamDefaults {
    pub duplicate_window: Duration,
    pub duplicate_window_max: Option<Duration>,
    pub memory_stream_bytes_max: Option<u64>,
    pub file_stream_bytes_max: Option<u64>,
    pub needs_max_bytes: bool,
}

impl From<&JetStream> for StreamDefaults {
    fn from(config: &JetStream) -> Self {
        Self {
            duplicate_window: config.max_dedup_pending.unwrap_or(DUPLICATE_WINDOW),
            duplicate_window_max: config.limits.duplicate_window,
            memory_stream_bytes_max: config.max_memory_stream_bytes,
            file_stream_bytes_max: config.max_file_stream_bytes,
            needs_max_bytes: false,
        }
    }
}

impl Default for StreamDefaults {
    fn default() -> Self {
        Self::from(&JetStream::default())
    }
}

impl StreamDefaults {
    fn stream_bytes_max(&self, storage: Storage) -> Option<u64> {
        match storage {
            Storage::Memory => self.memory_stream_bytes_max,
            Storage::File => self.file_stream_bytes_max,
        }
    }
}

impl StreamConfig {
    /// Fills in the defaults and checks all that does not depend on other streams. A `pedantic` request is refused
    /// where another would have a value adjusted.
    pub fn checked(mut self, defaults: &StreamDefaults, pedantic: bool) -> Result<Self, ApiError> {
        let required_level = self
            .message_level()
            .max(self.batch_level())
            .max(if self.persist_mode == PersistMode::Async { 2 } else { 0 });
        level::prepare_to_store(&mut self.metadata, required_level);
        // Clients send a placement such as `{"cluster":"","tags":[]}` to ask for none.
        self.placement = self.placement.filter(|placement| *placement != Placement::default());
        self.check_name()?;
        self.check_texts()?;
        self.settle_counts(pedantic)?;
        self.settle_windows(defaults, pedantic)?;
        self.check_origins()?;
        self.settle_message_settings(pedantic)?;
        self.check_policies()?;
        self.check_batching()?;
        self.check_subjects()?;
        if self.subjects.is_empty() && self.origins().is_empty() {
            self.subjects.push(self.name.clone());
        }
        refuse_if(defaults.needs_max_bytes && self.max_bytes <= 0, ApiError::max_bytes_required)?;
        let is_over_cap = defaults.stream_bytes_max(self.storage).is_some_and(|cap| self.reserved_bytes() > cap);
        refuse_if(is_over_cap, ApiError::max_stream_bytes_exceeded)?;
        self.settle_transforms(pedantic)?;
        self.placement.iter().try_for_each(Placement::check)?;
        refuse_if(self.num_replicas > 1, ApiError::replicas_not_supported)?;
        Ok(self)
    }

    /// Whether a stream may go from `old` to `new`, both of them checked.
    pub fn check_update(old: &Self, new: &Self) -> Result<(), ApiError> {
        let is_queue = |config: &Self| config.retention == Retention::WorkQueue;
        let forbid =
            |happens, change: &str| invalid_if(happens, &format!("stream configuration update can not {change}"));
        invalid_if(old.name != new.name, "stream configuration name must match original")?;
        forbid(old.storage != new.storage, "change storage type")?;
        forbid(is_queue(old) != is_queue(new), "change retention policy to/from workqueue")?;
        forbid(old.sealed && !new.sealed, "unseal a sealed stream")?;
        forbid(old.deny_delete && !new.deny_delete, "cancel deny message deletes")?;
        forbid(old.deny_purge && !new.deny_purge, "cancel deny purge")?;
        Self::check_mirror_update(old, new)?;
        Self::check_message_update(old, new)?;
        forbid(old.persist_mode != new.persist_mode, "change persist mode")
    }

    /// Turns off, in an update that has been checked, what could change a sealed stream.
    pub fn settle_seal(mut self) -> Self {
        if self.sealed {
            (self.max_age, self.discard) = (Nanos::ZERO, Discard::New);
            (self.deny_delete, self.deny_purge, self.allow_rollup_hdrs) = (true, true, false);
        }
        self
    }

    /// Whether a stream's consumers are within the limits that an update gives it.
    pub fn check_consumers<'a>(
        &self,
        consumers: impl Iterator<Item = &'a crate::jetstream::api::ConsumerConfig>,
    ) -> Result<(), ApiError> {
        let (limits, is_over) = (&self.consumer_limits, |value: i64, limit: i64| limit > 0 && value > limit);
        let violators = consumers.filter(|it| !it.feeds_a_copy()).filter(|it| {
            is_over(it.inactive_threshold.0, limits.inactive_threshold.0)
                || is_over(it.max_ack_pending, limits.max_ack_pending)
        });
        let names = violators.map(|consumer| consumer.name.as_str()).collect::<Vec<_>>().join(", ");
        refuse_if(!names.is_empty(), || {
            ApiError::stream_update_failed(format_args!("change to limits violates consumers: {names}"))
        })
    }

    /// What the stream sets aside of its account's and the server's space.
    pub fn reserved_bytes(&self) -> u64 {
        self.max_bytes.max(0) as u64
    }

    /// The most that the stream may hold: the lower of `max_bytes` and the server's cap on each stream.
    pub fn bytes_max(&self, defaults: &StreamDefaults) -> Option<u64> {
        let own = (self.max_bytes > 0).then_some(self.max_bytes as u64);
        own.into_iter().chain(defaults.stream_bytes_max(self.storage)).min()
    }

    /// Whether the stream captures any subject that `filter` matches.
    pub fn overlaps(&self, filter: &str) -> bool {
        self.subjects.iter().any(|subject| filters_overlap(subject.as_bytes(), filter.as_bytes()))
    }

    pub(in crate::jetstream::api) fn check_name(&self) -> Result<(), ApiError> {
        let rule = r"stream name is required and can not contain '.', '*', '>', '\', '/'";
        invalid_if(!names::is_well_formed(&self.name), rule)?;
        let rule = format!("stream name is too long, maximum allowed is {NAME_BYTES_MAX}");
        invalid_if(self.name.len() > NAME_BYTES_MAX, &rule)
    }

    fn check_texts(&self) -> Result<(), ApiError> {
        let rule = format!("stream description is too long, maximum allowed is {DESCRIPTION_BYTES_MAX}");
        invalid_if(self.description.len() > DESCRIPTION_BYTES_MAX, &rule)?;
        let rule = format!("stream metadata exceeds maximum size of {METADATA_BYTES_MAX} bytes");
        invalid_if(level::size(&self.metadata) > METADATA_BYTES_MAX, &rule)
    }

    fn settle_counts(&mut self, pedantic: bool) -> Result<(), ApiError> {
        invalid_if(self.num_replicas > REPLICAS_MAX, &format!("maximum replicas is {REPLICAS_MAX}"))?;
        refuse_if(self.num_replicas < 0, ApiError::replicas_negative)?;
        self.num_replicas = self.num_replicas.max(1);
        let seq_max = crate::store::Store::PLACED_SEQ_MAX.0;
        invalid_if(self.first_seq > seq_max, &format!("first sequence can be at most {seq_max}"))?;
        let limit = |name: &str, value: i64| {
            refuse_if(pedantic && value < -1, || ApiError::pedantic(format_args!("{name} must be set to -1")))
                .map(|()| if value > 0 { value } else { -1 })
        };
        self.max_msgs = limit("max_msgs", self.max_msgs)?;
        self.max_msgs_per_subject = limit("max_msgs_per_subject", self.max_msgs_per_subject)?;
        self.max_bytes = limit("max_bytes", self.max_bytes)?;
        self.max_msg_size = limit("max_msg_size", self.max_msg_size.into())? as i32;
        self.max_consumers = limit("max_consumers", self.max_consumers)?;
        Ok(())
    }

    fn settle_windows(&mut self, defaults: &StreamDefaults, pedantic: bool) -> Result<(), ApiError> {
        invalid_if(self.max_age < Nanos::ZERO, "max age can not be negative")?;
        invalid_if((Nanos(1)..WINDOW_MIN).contains(&self.max_age), "max age needs to be >= 100ms")?;
        let age_max = if self.max_age == Nanos::ZERO { Nanos::MAX } else { self.max_age };
        let server_max = defaults.duplicate_window_max.map_or(Nanos::MAX, Nanos::from);
        if self.duplicate_window == Nanos::ZERO && self.origins().is_empty() {
            let usual = Nanos::from(defaults.duplicate_window);
            let adjusts = |happens: bool, rule: &str| refuse_if(pedantic && happens, || ApiError::pedantic(rule));
            adjusts(usual > server_max, "duplicate window limits are higher than current limits")?;
            adjusts(usual > age_max, "duplicate window cannot be bigger than max age")?;
            self.duplicate_window = usual.min(server_max).min(age_max);
        }
        let window = self.duplicate_window;
        invalid_if(window < Nanos::ZERO, "duplicates window can not be negative")?;
        invalid_if(window > age_max, "duplicates window can not be larger then max age")?;
        let rule = format!("duplicates window can not be larger then server limit of {}", GoDuration(server_max.0));
        invalid_if(window > server_max, &rule)?;
        invalid_if((Nanos(1)..WINDOW_MIN).contains(&window), "duplicates window needs to be >= 100ms")
    }

    fn check_policies(&self) -> Result<(), ApiError> {
        if self.discard_new_per_subject {
            invalid_if(self.discard != Discard::New, "discard new per subject requires discard new policy to be set")?;
            invalid_if(self.max_msgs_per_subject <= 0, "discard new per subject requires max msgs per subject > 0")?;
        }
        if self.persist_mode == PersistMode::Async {
            invalid_if(self.storage != Storage::File, "async persist mode is only supported on file storage")?;
            invalid_if(self.num_replicas > 1, "async persist mode is not supported on replicated streams")?;
        }
        Ok(())
    }

    fn check_subjects(&self) -> Result<(), ApiError> {
        invalid_if(self.subjects.len() > FILTERS_MAX, &format!("a stream can have at most {FILTERS_MAX} subjects"))?;
        let mut counts = Trie::<usize>::default();
        for subject in &self.subjects {
            invalid_if(!names::is_valid_filter(subject), "invalid subject")?;
            *counts.get_or_insert_with(subject.as_bytes(), || 0) += 1;
        }
        for (index, subject) in self.subjects.iter().enumerate() {
            if !self.no_ack {
                check_answers_no_api(subject.as_bytes())?;
            }
            counts.update(subject.as_bytes(), |count| {
                *count -= 1;
                *count > 0
            });
            let mut later = self.subjects[index + 1..].iter();
            if counts.any_overlap(subject.as_bytes(), |_| true)
                && let Some(other) = later.find(|other| filters_overlap(subject.as_bytes(), other.as_bytes()))
            {
                return Err(ApiError::invalid_config(format_args!("subject {subject:?} overlaps with {other:?}")));
            }
        }
        Ok(())
    }
}

/// A stream that acknowledged requests to the server's own APIs would race with the real answers.
fn check_answers_no_api(subject: &[u8]) -> Result<(), ApiError> {
    invalid_if(subject == b">", "capturing all subjects requires no-ack to be true")?;
    let touches = |api: &str| filters_overlap(subject, api.as_bytes());
    let touches_jetstream = ["$JS.>", "$JSC.>", "$NRG.>"].into_iter().any(touches);
    let rule = "subjects that overlap with jetstream api require no-ack to be true";
    invalid_if(touches_jetstream && !is_subset(subject, b"$JS.EVENT.>"), rule)?;
    let rule = "subjects that overlap with system api require no-ack to be true";
    invalid_if(touches("$SYS.>") && !is_subset(subject, b"$SYS.ACCOUNT.>"), rule)
}

fn invalid_if(is_broken: bool, rule: &str) -> Result<(), ApiError> {
    refuse_if(is_broken, || ApiError::invalid_config(rule))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::base::time::SECOND;
    use crate::jetstream::api::json::convert;

    fn parsed(mut settings: Value) -> StreamConfig {
        settings.as_object_mut().unwrap().entry("name").or_insert("S".into());
        convert(settings, true).unwrap()
    }

    fn check(settings: Value) -> Result<StreamConfig, ApiError> {
        parsed(settings).checked(&StreamDefaults::default(), false)
    }

    #[test]
    fn a_name_alone_gets_the_defaults_of_nats_server() {
        let expected = json!({
            "name": "S", "subjects": ["S"], "retention": "limits", "max_consumers": -1, "max_msgs": -1,
            "max_bytes": -1, "max_age": 0, "max_msgs_per_subject": -1, "max_msg_size": -1, "discard": "old",
            "storage": "file", "num_replicas": 1, "duplicate_window": 120 * SECOND, "compression": "none",
            "allow_direct": false, "mirror_direct": false, "sealed": false, "deny_delete": false, "deny_purge": false,
            "allow_rollup_hdrs": false, "consumer_limits": {}, "allow_msg_ttl": false,
            "metadata": {"_nats.req.level": "0"},
        });
        let config = check(json!({})).unwrap();
        assert_eq!(serde_json::to_value(&config).unwrap(), expected);
        let spelled_out = json!({
            "max_msgs": -7, "placement": {"cluster": "", "tags": []}, "sources": [], "persist_mode": "",
            "metadata": {"_nats.ver": "1", "_nats.level": "9"},
        });
        assert_eq!([check(expected), check(spelled_out)], [Ok(config.clone()), Ok(config)]);
    }

    #[test]
    fn impossible_settings_are_refused() {
        for (settings, err_code, text) in [
            (json!({"name": "a.b"}), 10052, "stream name is required"),
            (json!({"name": "n".repeat(256)}), 10052, "too long"),
            (json!({"subjects": ["a..b"]}), 10052, "invalid subject"),
            (json!({"subjects": ["a b"]}), 10052, "invalid subject"),
            (json!({"subjects": ["a.*", "a.b"]}), 10052, r#"subject "a.*" overlaps with "a.b""#),
            (json!({"subjects": [">"]}), 10052, "capturing all"),
            (json!({"subjects": ["*.x"]}), 10052, "jetstream api"),
            (json!({"subjects": ["$SYS.x"]}), 10052, "system api"),
            (json!({"max_age": 1}), 10052, ">= 100ms"),
            (json!({"max_age": SECOND, "duplicate_window": 2 * SECOND}), 10052, "larger then max age"),
            (json!({"discard_new_per_subject": true}), 10052, "discard new policy"),
            (json!({"persist_mode": "async", "storage": "memory"}), 10052, "file storage"),
            (json!({"num_replicas": 3}), 10074, "replicas > 1"),
            (json!({"num_replicas": -1}), 10133, "negative"),
            (json!({"first_seq": u64::MAX}), 10052, "first sequence can be at most"),
            (json!({"placement": {"preferred": "a"}}), 10052, "preferred server not permitted"),
        ] {
            let error = check(settings.clone()).unwrap_err();
            assert!(error.err_code == err_code && error.description.contains(text), "{settings}: {error}");
        }
        assert!(check(json!({"subjects": ["$JS.EVENT.>"]})).is_ok());
        assert!(check(json!({"subjects": [">"], "no_ack": true})).is_ok());
    }

    #[test]
    fn the_default_window_shrinks_to_fit_unless_the_request_is_pedantic() {
        let short_lived = parsed(json!({"max_age": SECOND}));
        assert_eq!(short_lived.clone().checked(&StreamDefaults::default(), false).unwrap().duplicate_window, SECOND);
        assert_eq!(short_lived.checked(&StreamDefaults::default(), true).unwrap_err().err_code, 10157);
    }

    #[test]
    fn the_cap_on_each_stream_holds_with_or_without_max_bytes() {
        let defaults = StreamDefaults { file_stream_bytes_max: Some(100), ..StreamDefaults::default() };
        let limit = |settings| parsed(settings).checked(&defaults, false).map(|config| config.bytes_max(&defaults));
        assert_eq!(limit(json!({})), Ok(Some(100)));
        assert_eq!(limit(json!({"max_bytes": 10})), Ok(Some(10)));
        assert_eq!(limit(json!({"storage": "memory"})), Ok(None));
        assert_eq!(limit(json!({"max_bytes": 101})), Err(ApiError::max_stream_bytes_exceeded()));
    }

    #[test]
    fn an_update_keeps_the_nature_of_a_stream() {
        let may = |old, new| StreamConfig::check_update(&check(old).unwrap(), &check(new).unwrap()).is_ok();
        assert!(may(json!({}), json!({"retention": "interest", "deny_purge": true})));
        for old in [
            json!({"storage": "memory"}),
            json!({"retention": "workqueue"}),
            json!({"deny_delete": true}),
            json!({"deny_purge": true}),
            json!({"persist_mode": "async"}),
        ] {
            assert!(!may(old.clone(), json!({})), "{old}");
        }
    }
}
