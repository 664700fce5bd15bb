//! corelay's own settings of a consumer. They are in its `metadata`, so that stock clients can give them.
//!
//! A request with a bad one is refused. A consumer that was stored with one opens, and does without that setting.

use super::config::{AckPolicy, ConsumerConfig};
use crate::jetstream::api::errors::{ApiError, refuse_if};
use crate::jetstream::api::names;
use crate::subject;

const PREFIX: &str = "corelay.";
const DEAD_LETTER_SUBJECT: &str = "corelay.dead_letter_subject";
const PER_SUBJECT: &str = "corelay.max_ack_pending_per_subject";

/// The broker acts on what is published under these.
const RESERVED_TOKENS: [&str; 4] = ["$JS", "$JSC", "$NRG", "$SYS"];
const SUBJECT_BYTES_MAX: usize = 4096;

impl ConsumerConfig {
    pub fn dead_letter_subject(&self) -> Option<&str> {
        self.read_dead_letter_subject().ok().flatten()
    }

    pub fn max_ack_pending_per_subject(&self) -> Option<usize> {
        self.read_per_subject().ok().flatten()
    }

    pub fn check_extensions(&self) -> Result<(), ApiError> {
        let is_ours = |key: &str| key.trim().get(..PREFIX.len()).is_some_and(|it| it.eq_ignore_ascii_case(PREFIX));
        for key in self.metadata.keys().filter(|key| is_ours(key)) {
            refuse_if(![DEAD_LETTER_SUBJECT, PER_SUBJECT].contains(&key.as_str()), || {
                invalid(
                    &format!("{key:?}"),
                    &format!("is unknown; corelay has {DEAD_LETTER_SUBJECT} and {PER_SUBJECT}"),
                )
            })?;
        }
        self.read_dead_letter_subject()?;
        self.read_per_subject().map(drop)
    }

    fn read_dead_letter_subject(&self) -> Result<Option<&str>, ApiError> {
        let Some(target) = self.metadata.get(DEAD_LETTER_SUBJECT) else { return Ok(None) };
        let forbid = |happens, rule: &str| refuse_if(happens, || invalid(DEAD_LETTER_SUBJECT, rule));
        forbid(target.len() > SUBJECT_BYTES_MAX, &format!("can have at most {SUBJECT_BYTES_MAX} bytes"))?;
        let is_valid = names::is_valid_filter(target) && !target.contains(char::is_control);
        forbid(!is_valid, &format!("must be a subject, and {target:?} is not"))?;
        forbid(subject::tokens(target.as_bytes()).any(subject::is_wildcard), "can not have wildcards")?;
        let first = target.split('.').next().unwrap_or_default();
        forbid(RESERVED_TOKENS.contains(&first), &format!("can not be under {first}, which is the broker's own"))?;
        forbid(self.ack_policy == AckPolicy::None, "needs ack_policy explicit or all")?;
        Ok(Some(target))
    }

    fn read_per_subject(&self) -> Result<Option<usize>, ApiError> {
        let Some(text) = self.metadata.get(PER_SUBJECT) else { return Ok(None) };
        let limit = text.trim().parse::<u32>().ok().filter(|&limit| limit > 0).ok_or_else(|| {
            invalid(PER_SUBJECT, &format!("must be a whole number from 1 to {}, and {text:?} is not", u32::MAX))
        })?;
        // An ack that covers all earlier messages would cover those that are still held back.
        refuse_if(self.ack_policy != AckPolicy::Explicit, || invalid(PER_SUBJECT, "needs ack_policy explicit"))?;
        Ok(Some(limit as usize))
    }
}

fn invalid(key: &str, rule: &str) -> ApiError {
    ApiError { code: 400, ..ApiError::consumer_create_failed(format_args!("consumer metadata {key} {rule}")) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::jetstream::api::consumer::rules::tests::check;

    #[test]
    fn a_bad_setting_is_refused_by_name_and_ignored_once_stored() {
        for (key, value, ack_policy, cause) in [
            ("corelay.dead_letter", "dead", "explicit", "is unknown"),
            ("Corelay.dead_letter_subject", "dead", "explicit", "is unknown"),
            (" corelay.dead_letter_subject", "dead", "explicit", "is unknown"),
            (DEAD_LETTER_SUBJECT, "", "explicit", "must be a subject"),
            (DEAD_LETTER_SUBJECT, "a\r\nPING", "explicit", "must be a subject"),
            (DEAD_LETTER_SUBJECT, "dead.>", "explicit", "wildcards"),
            (DEAD_LETTER_SUBJECT, "$JS.API.STREAM.PURGE.S", "explicit", "under $JS,"),
            (DEAD_LETTER_SUBJECT, "$SYS.REQ.USER.INFO", "all", "under $SYS,"),
            (DEAD_LETTER_SUBJECT, "dead", "none", "ack_policy"),
            (PER_SUBJECT, "0", "explicit", "whole number"),
            (PER_SUBJECT, "-1", "explicit", "whole number"),
            (PER_SUBJECT, "one", "explicit", "whole number"),
            (PER_SUBJECT, "1", "all", "ack_policy"),
        ] {
            let settings = json!({"ack_policy": ack_policy, "metadata": {key: value}});
            let refusal = check(settings.clone()).unwrap_err().description;
            assert!(refusal.contains(key) && refusal.contains(cause), "{refusal}");
            let stored: ConsumerConfig = serde_json::from_value(settings).unwrap();
            assert_eq!((stored.dead_letter_subject(), stored.max_ack_pending_per_subject()), (None, None));
        }
        let metadata = json!({DEAD_LETTER_SUBJECT: "dead.a", PER_SUBJECT: "2", "corelayer": "", "é": ""});
        let good = check(json!({"ack_policy": "explicit", "metadata": metadata})).unwrap();
        assert_eq!((good.dead_letter_subject(), good.max_ack_pending_per_subject()), (Some("dead.a"), Some(2)));
    }
}
