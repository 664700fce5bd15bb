//! What a user may publish and subscribe to.

use std::time::Duration;

use super::server::positive;
use crate::config::error::quote;
use crate::config::reader::{Block, Located, Outcome, Reader, block, key, nest};
use crate::config::settings::access::{Permissions, ResponseAllowance, SubjectRules, User};
use crate::config::units;
use crate::config::value::{Entry, Value};

/// Of default permissions, in all users together.
const COPIED_BYTES_MAX: usize = 256 << 20;
const USUAL_ALLOWANCE: ResponseAllowance =
    ResponseAllowance { messages_max: Some(1), expires_after: Some(Duration::from_secs(120)) };

#[rustfmt::skip]
pub static BLOCK: Block<Permissions> = block("permissions", &[
    nest(&["publish", "pub", "import"], |r, p, e| rules(r, e, false).map(|rules| p.publish = rules)),
    nest(&["subscribe", "sub", "export"], |r, p, e| rules(r, e, true).map(|rules| p.subscribe = rules)),
    nest(&["allow_responses", "publish_allow_responses"], responses),
]);

pub fn read(reader: &mut Reader, entry: &Entry) -> Outcome<Permissions> {
    let mut permissions = reader.read(&BLOCK, entry)?;
    let is_empty = |allowed: &mut Vec<String>| allowed.is_empty();
    let opens_publishing = permissions.publish.allow.take_if(is_empty).is_some() && permissions.responses.is_none();
    if permissions.subscribe.allow.take_if(is_empty).is_some() || opens_publishing {
        reader.warn(entry, "as in nats-server, an empty list allows everything; deny \">\" to allow nothing");
    }
    Ok(permissions)
}

pub fn apply_default(users: &mut [Located<User>], default: Option<&Permissions>, reader: &mut Reader) {
    let Some(default) = default else { return };
    let lists =
        [&default.publish, &default.subscribe].into_iter().flat_map(|rules| rules.allow.iter().chain([&rules.deny]));
    let bytes: usize = lists.flatten().map(|subject| size_of::<String>() + subject.len()).sum();
    for user in users.iter_mut().filter(|user| user.value.permissions.is_none()) {
        reader.copied_bytes += bytes;
        if reader.copied_bytes > COPIED_BYTES_MAX {
            let cause = format!("a copy for each user takes more than {} MiB", COPIED_BYTES_MAX >> 20);
            return reader.problems.push(user.origin.about("default_permissions", &cause));
        }
        user.value.permissions = Some(default.clone());
    }
}

#[derive(Default)]
pub struct RulesDraft {
    rules: SubjectRules,
    has_queues: bool,
}

#[rustfmt::skip]
pub static RULES: Block<RulesDraft> = block("publish, subscribe", &[
    key(&["allow"], |d, v| subjects(v, d.has_queues).map(|list| d.rules.allow = Some(list))),
    key(&["deny"], |d, v| subjects(v, d.has_queues).map(|list| d.rules.deny = list)),
]);

fn rules(reader: &mut Reader, entry: &Entry, has_queues: bool) -> Outcome<SubjectRules> {
    let mut draft = RulesDraft { has_queues, ..RulesDraft::default() };
    match &*entry.value {
        Value::Map(_) => reader.fill(&RULES, &mut draft, entry)?,
        value => draft.rules.allow = Some(subjects(value, has_queues)?),
    }
    Ok(draft.rules)
}

fn subjects(value: &Value, has_queues: bool) -> Result<Vec<String>, String> {
    let subject = |text: &str| match text.split_ascii_whitespace().collect::<Vec<_>>()[..] {
        [subject, queue] if has_queues => Ok(format!("{} {}", units::filter(subject)?, units::filter(queue)?)),
        [_, _] => Err(format!("{} is not a valid subject; only subscribe takes a queue", quote(text))),
        _ => units::filter(text),
    };
    value.texts()?.into_iter().map(subject).collect()
}

/// In both, 0 is the default and less than that is no limit.
#[rustfmt::skip]
pub static RESPONSES: Block<ResponseAllowance> = block("allow_responses", &[
    key(&["max", "max_msgs", "max_messages", "max_responses"], |allowance, v| {
        allowance.messages_max = if v.integer()? == 0 { USUAL_ALLOWANCE.messages_max } else { positive(v)? };
        Ok(())
    }),
    key(&["expires", "expiration", "ttl"], expiry),
]);

fn expiry(allowance: &mut ResponseAllowance, value: &Value) -> Result<(), String> {
    allowance.expires_after = match value.signed_duration()? {
        Some(Duration::ZERO) => USUAL_ALLOWANCE.expires_after,
        time => time,
    };
    Ok(())
}

fn responses(reader: &mut Reader, permissions: &mut Permissions, entry: &Entry) -> Outcome {
    let mut allowance = USUAL_ALLOWANCE;
    let is_on = reader.fill_or_switch(&RESPONSES, &mut allowance, entry)?.unwrap_or(true);
    permissions.responses = is_on.then_some(allowance);
    Ok(())
}
