//! Whether a checked consumer may join those that a stream has, or replace the one of its name.

use serde::Deserialize;

use super::config::{AckPolicy, ConsumerConfig, DeliverPolicy};
use super::rules::{ConsumerDefaults, exceeds};
use crate::jetstream::api::errors::{ApiError, refuse_if};
use crate::jetstream::api::stream::config::{Retention, StreamConfig};

/// What a request to create a consumer is willing to do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConsumerAction {
    #[default]
    #[serde(rename = "")]
    CreateOrUpdate,
    Create,
    Update,
}

/// What the stream is to do with a consumer's config.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    Create,
    Update,
    Unchanged,
}

/// What an admission needs to know of the consumers that a stream has.
#[derive(Default)]
pub struct ExistingConsumers<'a> {
    pub same_name: Option<&'a ConsumerConfig>,
    /// Those that count against the limit on consumers.
    pub count: usize,
    /// Another than the namesake could get a message that the new config matches. Only a work queue asks.
    pub overlaps: bool,
}

impl ConsumerConfig {
    /// `is_bound` says whether its namesake, if it has one, is a push consumer that somebody listens to.
    pub fn admit(
        &self,
        action: ConsumerAction,
        stream: &StreamConfig,
        defaults: &ConsumerDefaults,
        existing_consumers: ExistingConsumers<'_>,
        is_bound: bool,
    ) -> Result<Admission, ApiError> {
        let is_queue = stream.retention == Retention::WorkQueue;
        let shares_work = is_queue && existing_consumers.overlaps;
        if let Some(old) = existing_consumers.same_name {
            if old == self {
                return Ok(Admission::Unchanged);
            }
            refuse_if(action == ConsumerAction::Create, ApiError::consumer_already_exists)?;
            refuse_if(shares_work, ApiError::work_queue_not_unique)?;
            return Self::check_update(old, self, is_bound).map(|()| Admission::Update);
        }
        refuse_if(action == ConsumerAction::Update, ApiError::consumer_does_not_exist)?;
        let own_max = Some(stream.max_consumers).filter(|&max| max > 0);
        let chosen_max = own_max.into_iter().chain(defaults.account_consumers_max.map(i64::from)).min();
        let consumers_max = chosen_max.or(defaults.consumers_max.map(i64::from)).unwrap_or(0);
        refuse_if(exceeds(existing_consumers.count as i64 + 1, consumers_max), ApiError::maximum_consumers)?;
        refuse_if(
            is_queue && !matches!(self.ack_policy, AckPolicy::Explicit | AckPolicy::FlowControl),
            ApiError::work_queue_needs_explicit_acks,
        )?;
        refuse_if(is_queue && self.deliver_policy != DeliverPolicy::All, ApiError::work_queue_needs_deliver_all)?;
        refuse_if(shares_work && self.filters().is_empty(), ApiError::work_queue_unfiltered)?;
        refuse_if(shares_work, ApiError::work_queue_not_unique)?;
        Ok(Admission::Create)
    }

    fn check_update(old: &Self, new: &Self, is_bound: bool) -> Result<(), ApiError> {
        let forbid = |happens, rule: &str| refuse_if(happens, || ApiError::consumer_create_failed(rule));
        let fixed = |changes, setting: &str| forbid(changes, &format!("{setting} can not be updated"));
        fixed(old.deliver_policy != new.deliver_policy, "deliver policy")?;
        fixed(old.direct != new.direct, "direct")?;
        fixed(old.sourcing != new.sourcing, "sourcing")?;
        fixed(old.mem_storage != new.mem_storage, "storage type")?;
        fixed(old.opt_start_seq != new.opt_start_seq, "start sequence")?;
        fixed(old.opt_start_time != new.opt_start_time, "start time")?;
        fixed(old.ack_policy != new.ack_policy, "ack policy")?;
        fixed(old.replay_policy != new.replay_policy, "replay policy")?;
        fixed(old.idle_heartbeat != new.idle_heartbeat, "heart beats")?;
        fixed(old.flow_control != new.flow_control, "flow control")?;
        forbid(!old.is_push() && new.is_push(), "can not update pull consumer to push based")?;
        forbid(old.is_push() && !new.is_push(), "can not update push consumer to pull based")?;
        refuse_if(is_bound && old.deliver_subject != new.deliver_subject, ApiError::consumer_name_in_use)?;
        fixed(old.max_waiting != new.max_waiting, "max waiting")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::ConsumerAction::{Create, CreateOrUpdate, Update};
    use super::*;
    use crate::base::ids::StreamSeq;
    use crate::jetstream::api::consumer::rules::tests::{check, stream};
    use crate::jetstream::consumer::{Consumer, OwnedConsumerTable};

    fn table(configs: impl IntoIterator<Item = ConsumerConfig>) -> OwnedConsumerTable {
        let mut table = OwnedConsumerTable::default();
        for config in configs {
            table.put(Consumer::new("S", config, Default::default(), StreamSeq::NONE));
        }
        table
    }

    fn consumer(name: &str, mut settings: Value) -> ConsumerConfig {
        settings["durable_name"] = name.into();
        settings.as_object_mut().unwrap().entry("ack_policy").or_insert("explicit".into());
        check(settings).unwrap()
    }

    #[test]
    fn the_action_says_what_may_happen_to_a_consumer_of_that_name() {
        let stream = StreamConfig { max_consumers: 1, ..stream(Retention::Limits) };
        let old = table([consumer("A", json!({"deliver_subject": "out"}))]);
        let admit = |name, settings, action, is_bound| {
            let new = consumer(name, settings);
            let admission = new.admit(action, &stream, &Default::default(), old.siblings_of(&new, false), is_bound);
            admission.map_err(|error| error.err_code)
        };
        assert_eq!(admit("A", json!({"deliver_subject": "out"}), Create, true), Ok(Admission::Unchanged));
        assert_eq!(admit("A", json!({"deliver_subject": "new"}), Update, false), Ok(Admission::Update));
        assert_eq!(admit("A", json!({"deliver_subject": "new"}), Update, true), Err(10013));
        assert_eq!(admit("A", json!({"deliver_subject": "new"}), Create, false), Err(10148));
        assert_eq!(admit("A", json!({}), CreateOrUpdate, false), Err(10012));
        assert_eq!(admit("B", json!({}), Update, false), Err(10149));
        assert_eq!(admit("B", json!({}), Create, false), Err(10026));
    }

    #[test]
    fn the_consumers_of_a_work_queue_never_share_a_message() {
        let old =
            table([consumer("A", json!({"filter_subject": "s.a.*"})), consumer("B", json!({"filter_subject": "s.b"}))]);
        for (name, settings, expected) in [
            ("X", json!({"filter_subject": "s.c"}), Ok(Admission::Create)),
            ("X", json!({}), Err(10099)),
            ("X", json!({"filter_subjects": ["s.c", "s.*.x"]}), Err(10100)),
            ("X", json!({"ack_policy": "all"}), Err(10098)),
            ("X", json!({"deliver_policy": "new"}), Err(10101)),
            ("A", json!({"filter_subject": "s.a.>"}), Ok(Admission::Update)),
            ("A", json!({}), Err(10100)),
        ] {
            let (new, queue) = (consumer(name, settings), stream(Retention::WorkQueue));
            let admission = new.admit(CreateOrUpdate, &queue, &Default::default(), old.siblings_of(&new, true), false);
            assert_eq!(admission.map_err(|error| error.err_code), expected, "{new:?}");
        }
    }
}
