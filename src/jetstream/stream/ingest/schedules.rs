//! Schedules: messages that make their stream store another, later or again and again. This is what their headers mean.

use super::{Draft, Zones};
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::jetstream::api::message::directives::{self, Directives, Rollup, Ttl};
use crate::jetstream::api::message::headers;
use crate::jetstream::api::{ApiError, Pattern};
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::jetstream::stream::state::StreamState;
use crate::store::{Store, Wait};
use crate::subject;

/// What working out a time is charged.
const PLANNING_COST: u32 = 2_000;

/// Returns `None` unless the message is a schedule. It waits while the schedule's time zone is being read.
pub fn pattern_of(
    store: &mut Store,
    zones: &mut Zones,
    asked: &Directives<'_>,
) -> Result<Option<Pattern>, CommandError> {
    let zone = asked.schedule_zone.map(|name| zones.get(store, name)).transpose()?;
    let zone = zone.map(|zone| zone.ok_or_else(ApiError::schedule_zone_invalid)).transpose()?;
    store.charge(PLANNING_COST);
    let parse = |text| Pattern::parse(text, zone).ok_or_else(ApiError::schedule_pattern_invalid);
    Ok(asked.schedule.map(parse).transpose()?)
}

/// Makes a publisher's draft a schedule, if it asks to be one.
pub fn check_schedule(
    state: &mut StreamState,
    zones: &mut Zones,
    now: Timestamp,
    draft: &mut Draft<'_>,
    asked: &Directives<'_>,
) -> Result<(), CommandError> {
    if asked.schedule.or(asked.schedule_zone).is_none() {
        return Ok(());
    }
    refuse_if(!state.config().allow_msg_schedules, ApiError::schedules_disabled)?;
    let Some(pattern) = pattern_of(state.store_mut(), zones, asked)? else { return Ok(()) };
    let first = pattern.next(now, now).ok_or_else(ApiError::schedule_pattern_invalid)?;
    refuse_if(asked.schedule_ttl.is_some_and(|ttl| Ttl::parse(ttl).is_none()), ApiError::schedule_ttl_invalid)?;
    refuse_if(asked.schedule_rollup.is_some_and(|rollup| rollup != b"sub"), ApiError::schedule_rollup_invalid)?;
    refuse_if(asked.schedule_ttl.is_some() && !state.config().allow_msg_ttl, ApiError::ttl_disabled)?;
    let is_sibling = |other: &[u8]| {
        let is_own = |own: &String| subject::filter_matches(own.as_bytes(), other);
        is_publishable(other) && *other != *draft.subject && state.config().subjects.iter().any(is_own)
    };
    refuse_if(!asked.schedule_target.is_some_and(is_sibling), ApiError::schedule_target_invalid)?;
    let is_unfit = |source| !is_sibling(source) || Some(source) == asked.schedule_target;
    refuse_if(asked.schedule_source.is_some_and(is_unfit), ApiError::schedule_source_invalid)?;
    match asked.rollup {
        Some(rollup) => refuse_if(Rollup::parse(rollup) != Ok(Rollup::Subject), ApiError::schedule_rollup_invalid)?,
        None => draft.set_header(directives::ROLLUP, b"sub"),
    }
    draft.consequences.rollup = Some(Rollup::Subject);
    draft.consequences.fires_at = Some(first.max(Timestamp::ZERO));
    Ok(())
}

/// The running schedule on a subject. It has rolled up the earlier messages, so it is the first.
pub fn schedule_on(state: &mut StreamState, subject: &[u8]) -> Result<Option<StreamSeq>, Wait> {
    if state.schedules().is_empty() {
        return Ok(None);
    }
    let first = state.store().find_subject(subject).map_or(Ok(None), |id| state.store_mut().first_of(id))?;
    Ok(first.map(|found| found.entry.seq).filter(|&seq| state.schedules().get(seq).is_some()))
}

/// A header's value may hold what no subject on the wire can.
pub fn is_publishable(subject: &[u8]) -> bool {
    subject::is_valid_literal(subject) && !subject.iter().any(u8::is_ascii_whitespace)
}

/// `next` is the time of the firing after this one.
pub fn firing_headers(carried: &[u8], scheduler: &[u8], asked: &Directives<'_>, next: Option<String>) -> Vec<u8> {
    let mut block = Vec::new();
    headers::reopen_without(&mut block, carried, is_left_behind);
    let next = next.as_ref().map_or(directives::PURGE, |next| next.as_bytes());
    let fields = [
        (directives::SCHEDULER, Some(scheduler)),
        (directives::SCHEDULE_NEXT, Some(next)),
        (directives::TTL, asked.schedule_ttl),
        (directives::ROLLUP, asked.schedule_rollup),
    ];
    for (name, value) in fields {
        value.inspect(|value| headers::write_field(&mut block, name, value));
    }
    block.extend_from_slice(headers::LINE_END);
    block
}

/// Whether a firing goes without this header, which would make it a schedule or a republish itself, or keep it from
/// being stored.
fn is_left_behind(name: &[u8]) -> bool {
    name.starts_with(directives::SCHEDULE.as_bytes())
        || name.starts_with(b"Nats-Expected-")
        || name.starts_with(b"Corelay-Republish-")
        || matches!(name, b"Nats-Msg-Id" | b"Msg-ID" | b"Nats-TTL" | b"Nats-Rollup")
}
