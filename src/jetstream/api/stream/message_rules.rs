//! The rules for the settings that say what a stream's messages may do, and for their errors, in nats-server's order.

use super::config::{Discard, Retention, StreamConfig};
use crate::base::time::{Nanos, SECOND};
use crate::jetstream::api::errors::{ApiError, refuse_if};

impl StreamConfig {
    /// The API level that these settings need.
    pub(super) fn message_level(&self) -> u32 {
        if self.allow_msg_counter || self.allow_msg_schedules {
            2
        } else {
            u32::from(self.allow_msg_ttl || self.subject_delete_marker_ttl.is_positive())
        }
    }

    pub fn allows_rollups(&self) -> bool {
        self.allow_rollup_hdrs && !self.deny_purge
    }

    /// Switches on what markers and schedules are built from.
    pub(super) fn settle_message_settings(&mut self, pedantic: bool) -> Result<(), ApiError> {
        let discards_new = self.discard == Discard::New;
        invalid_if(self.deny_purge && self.allow_rollup_hdrs, "roll-ups require the purge permission")?;
        if self.allow_msg_counter {
            invalid_if(discards_new, "counter stream cannot use discard new")?;
            invalid_if(self.allow_msg_ttl, "counter stream cannot use message TTLs")?;
            invalid_if(self.allow_msg_schedules, "counter stream cannot use message schedules")?;
            invalid_if(self.retention != Retention::Limits, "counter stream can only use limits retention")?;
        }
        let marker_ttl = self.subject_delete_marker_ttl;
        invalid_if(marker_ttl < Nanos::ZERO, "subject delete marker TTL must not be negative")?;
        if marker_ttl > Nanos::ZERO {
            invalid_if(marker_ttl < SECOND, "subject delete marker TTL must be at least 1 second")?;
            let rule = "subject delete marker cannot be set if message TTLs are disabled";
            invalid_if(pedantic && !self.allow_msg_ttl, rule)?;
            self.allow_msg_ttl = true;
            self.need_rollups(pedantic, "subject delete marker")?;
        }
        if self.allow_msg_schedules {
            invalid_if(discards_new, "message scheduling cannot use discard new")?;
            self.need_rollups(pedantic, "message scheduling")?;
        }
        Ok(())
    }

    fn need_rollups(&mut self, pedantic: bool, user: &str) -> Result<(), ApiError> {
        invalid_if(pedantic && !self.allow_rollup_hdrs, &format!("{user} cannot be set if roll-ups are disabled"))?;
        (self.allow_rollup_hdrs, self.deny_purge) = (true, false);
        Ok(())
    }

    /// Call once the subjects are settled.
    pub(super) fn settle_transforms(&mut self, pedantic: bool) -> Result<(), ApiError> {
        if let Some(transform) = &self.subject_transform {
            transform.check_source().map_err(ApiError::transform_source_invalid)?;
            transform.check_destination().map_err(ApiError::transform_destination_invalid)?;
        }
        let Some(mut republish) = self.republish.take() else { return Ok(()) };
        if republish.src.is_empty() {
            refuse_if(pedantic, || ApiError::pedantic("republish source can not be empty"))?;
            republish.src = ">".into();
        }
        if let (Some(transform), [only]) = (&self.subject_transform, &self.subjects[..])
            && (&*republish.src, &*republish.dest, &transform.src) == (">", ">", only)
        {
            refuse_if(pedantic, || ApiError::pedantic("implicit republish based on subject transform"))?;
            (republish.src, republish.dest) = (transform.dest.clone(), transform.dest.clone());
        }
        let (transform, setting) = (republish.transform(), "stream configuration for republish");
        if !transform.dest.is_empty() {
            invalid_if(self.overlaps(&transform.dest), &format!("{setting} destination forms a cycle"))?;
            let rule = format!("{setting} with transform from '{}' to '{}' not valid", transform.src, transform.dest);
            invalid_if(transform.compile().is_none(), &rule)?;
        }
        self.republish = Some(republish);
        Ok(())
    }

    /// Stored messages rely on these settings.
    pub(super) fn check_message_update(old: &Self, new: &Self) -> Result<(), ApiError> {
        invalid_if(old.allow_msg_ttl && !new.allow_msg_ttl, "message TTL status can not be disabled")?;
        let rule = "stream configuration update can not change message counter setting";
        invalid_if(old.allow_msg_counter != new.allow_msg_counter, rule)?;
        invalid_if(old.allow_msg_schedules && !new.allow_msg_schedules, "message schedules can not be disabled")
    }
}

fn invalid_if(is_broken: bool, rule: &str) -> Result<(), ApiError> {
    refuse_if(is_broken, || ApiError::invalid_config(rule))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::jetstream::api::json::convert;

    fn check(mut settings: Value, pedantic: bool) -> Result<StreamConfig, ApiError> {
        settings["name"] = "S".into();
        convert::<StreamConfig>(settings, true).unwrap().checked(&Default::default(), pedantic)
    }

    #[test]
    fn settings_that_contradict_each_other_are_refused() {
        for (settings, err_code, text) in [
            (json!({"allow_rollup_hdrs": true, "deny_purge": true}), 10052, "purge permission"),
            (json!({"allow_msg_counter": true, "allow_msg_ttl": true}), 10052, "cannot use message TTLs"),
            (json!({"allow_msg_counter": true, "retention": "interest"}), 10052, "limits retention"),
            (json!({"allow_msg_schedules": true, "discard": "new"}), 10052, "cannot use discard new"),
            (json!({"subject_delete_marker_ttl": 1}), 10052, "at least 1 second"),
            (json!({"subject_transform": {"src": "a..b", "dest": "c"}}), 10155, "invalid subject a..b"),
            (json!({"subject_transform": {"src": "a.*", "dest": "{{no(1)}}"}}), 10156, "unknown function in {{no(1)}}"),
            (json!({"republish": {"dest": ">"}}), 10052, "forms a cycle"),
            (json!({"republish": {"dest": "out"}}), 10052, "from '>' to 'out' not valid"),
        ] {
            let error = check(settings.clone(), false).unwrap_err();
            assert!(error.err_code == err_code && error.description.contains(text), "{settings}: {error}");
        }
    }

    #[test]
    fn markers_and_schedules_switch_on_what_they_need_unless_the_request_is_pedantic() {
        for (settings, level) in [
            (json!({"subject_delete_marker_ttl": SECOND, "deny_purge": true}), "1"),
            (json!({"allow_msg_schedules": true}), "2"),
        ] {
            let config = check(settings.clone(), false).unwrap();
            assert!(config.allows_rollups() && config.metadata["_nats.req.level"] == level, "{config:?}");
            assert_eq!(check(settings, true).unwrap_err().err_code, 10052);
        }
    }
}
