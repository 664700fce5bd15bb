//! Finds what a copy has and its source has lost, so that catching up does not destroy the only one that is left.
//!
//! The API does not say why something is gone, so a deleted stream or consumer counts as lost, and so does a purge of
//! all that the copy holds. Where only some messages are gone, they count as removed, unless the server reports damage.

use std::collections::BTreeMap;

use super::source::{ConsumerInfo, State, StreamInfo};
use super::{Failure, Source, ownership, settings};
use crate::base::ids::StreamSeq;
use crate::base::text::counted;
use crate::base::time::{Nanos, SECOND, Timestamp};
use crate::jetstream::standalone::{
    ConsumerConfig, ConsumerView, Directives, LastMessage, Retention, Rollup, StandaloneStream, StreamConfig,
};

/// The longest inactivity that the official clients allow the consumers behind their watchers and ordered reads.
const SHORT_LIFE_MAX: Nanos = Nanos::from_secs(300);
/// Old versions of nats-server store another creation time for a consumer than they give until their next restart.
const CREATED_DRIFT_MAX: Nanos = SECOND;

#[derive(Debug, thiserror::Error)]
pub enum Loss {
    #[error("the source no longer has it")]
    Gone,
    #[error("the source has recreated it")]
    Recreated,
    #[error("the source has gone back to an earlier state of it")]
    WentBack,
    #[error("the source has lost {} of the copy to damage", counted(*.0, "message"))]
    Damaged(u64),
    #[error("the source has none of the copy's {} left, and no limit or ack explains that", counted(*.0, "message"))]
    Emptied(u64),
    #[error("its messages are kept for the consumer {0}, and {1}")]
    OfConsumer(String, Box<Loss>),
}

impl Loss {
    /// Whether the source's sequences no longer mean the copy's messages, so that no catching up can make them agree.
    pub fn needs_new_copy(&self) -> bool {
        matches!(self, Self::Recreated | Self::WentBack)
    }

    pub fn as_refusal(&self) -> String {
        format!("{self}; the copy was kept, and --overwrite gives it up")
    }
}

/// Such consumers come and go with their clients, so the end of one is no loss.
pub fn is_short_lived(config: &ConsumerConfig) -> bool {
    !config.is_durable() && config.inactive_threshold <= SHORT_LIFE_MAX
}

/// `info` is the source's stream of the copy's name, and `consumers` are its consumers.
pub fn of_stream(
    source: &mut Source,
    copy: &mut StandaloneStream<'_>,
    info: &StreamInfo,
    consumers: &[ConsumerInfo],
) -> Result<Option<Loss>, Failure> {
    let name = copy.config().name.clone();
    if info.created != copy.created() {
        return Ok(Some(Loss::Recreated));
    }
    if info.state.last_seq < copy.totals().last_seq.0 {
        return Ok(Some(Loss::WentBack));
    }
    let Some(last) = copy.last_message()? else { return Ok(None) };
    // A server that loses its last messages in a crash gives their sequences to others.
    let shared = source.last_message_until(&name, last.seq)?;
    if let Some(there) = &shared
        && copy.time_of(StreamSeq(there.seq))?.is_some_and(|time| time != there.time)
    {
        return Ok(Some(Loss::WentBack));
    }
    if let damaged @ 1.. = count_damaged(source, copy, info)? {
        return Ok(Some(Loss::Damaged(damaged)));
    }
    if copy.config().retention == Retention::Interest
        && let Some((consumer, loss)) = of_consumers(copy, consumers).pop_first()
    {
        return Ok(Some(Loss::OfConsumer(consumer, Box::new(loss))));
    }
    if shared.is_some() {
        return Ok(None);
    }
    // Both are read again, so that they cover whatever removed the last of those messages a moment ago.
    let info = source.info_of_copy(copy, false)?;
    let (config, _) = settings::of_stream(&info.config)?;
    let is_explained = has_expired(&config, &info, &last)
        || is_displaced(&config, &info.state, &last, copy.subject_count())
        || is_rolled_up(source, &config, &info.state)?
        || config.retention != Retention::Limits && consumers_explain_removal(copy, &source.consumers(&name)?, &last);
    Ok((!is_explained).then(|| Loss::Emptied(copy.totals().messages)))
}

/// How many of the copy's messages the source reports as lost.
fn count_damaged(source: &mut Source, copy: &mut StandaloneStream<'_>, info: &StreamInfo) -> Result<u64, Failure> {
    let lost = if info.state.can_list_gaps() { source.info_of_copy(copy, true)?.state.lost } else { None };
    let mut count = 0;
    for seq in lost.and_then(|lost| lost.msgs).unwrap_or_default() {
        count += u64::from(copy.time_of(StreamSeq(seq))?.is_some());
    }
    Ok(count)
}

/// Whether the copy's last message has come to its end, and so probably all before it.
fn has_expired(config: &StreamConfig, info: &StreamInfo, last: &LastMessage) -> bool {
    let now = info.ts.unwrap_or_else(Timestamp::now);
    let aged_at = (config.max_age.is_positive()).then(|| last.time.saturating_add(config.max_age));
    last.is_schedule || [aged_at, last.expires_at].into_iter().flatten().any(|at| at <= now)
}

/// Whether the source holds enough newer messages to have pushed out all of the copy's, which has `subject_count`.
fn is_displaced(config: &StreamConfig, state: &State, last: &LastMessage, subject_count: u64) -> bool {
    let added = state.last_seq.saturating_sub(last.seq.0);
    let by_count = config.max_msgs > 0 && added >= config.max_msgs as u64;
    // A stream that rolls is below its limit by up to a message, whose size is not known.
    let by_size = config.max_bytes > 0 && state.bytes.saturating_add(last.bytes) >= config.max_bytes as u64 / 2;
    let by_subject = (config.max_msgs_per_subject > 0 || config.allow_rollup_hdrs) && added >= subject_count;
    added > 0 && (by_count || by_size || by_subject)
}

/// Whether the source's first message has replaced all before it.
fn is_rolled_up(source: &mut Source, config: &StreamConfig, state: &State) -> Result<bool, Failure> {
    if !config.allow_rollup_hdrs || state.messages == 0 {
        return Ok(false);
    }
    let first = source.message(&config.name, StreamSeq(state.first_seq))?;
    let rollup = first.and_then(|first| Rollup::parse(Directives::scan(first.entry().content.headers).rollup?).ok());
    Ok(rollup == Some(Rollup::All))
}

/// Whether consumers could have been done with all of the copy's messages since it was made.
fn consumers_explain_removal(copy: &StandaloneStream<'_>, there: &[ConsumerInfo], last: &LastMessage) -> bool {
    let here: BTreeMap<_, _> = copy.consumers().map(|view| (&view.config.name, view)).collect();
    let settled_before = |info: &ConsumerInfo| {
        let view = here.get(&info.name).filter(|view| !is_recreated(view, info));
        view.map_or(0, |view| view.settled.min(imported_deliveries(copy, view)))
    };
    let deliveries = there.iter().map(|info| info.delivered.consumer_seq.saturating_sub(settled_before(info)));
    // A mirror or a source has its consumer count from 0 whenever it connects.
    let is_copied = there.iter().any(|info| info.is_sourcing() && info.ack_floor.stream_seq >= last.seq.0);
    let has_one_ended = here.values().any(|view| is_short_lived(view.config) && find(there, view).is_none());
    deliveries.fold(0, u64::saturating_add) >= copy.totals().messages || is_copied || has_one_ended
}

/// The imported consumers of the copy that the source's would set back. `there` is in the order of names.
pub fn of_consumers(copy: &StandaloneStream<'_>, there: &[ConsumerInfo]) -> BTreeMap<String, Loss> {
    let own = ownership::own_consumers(copy);
    let loss_of = |view: &ConsumerView<'_>| match find(there, view) {
        None => Some(Loss::Gone),
        Some(info) if info.is_sourcing() => None,
        Some(info) if is_recreated(view, info) => Some(Loss::Recreated),
        Some(info) => (info.delivered.consumer_seq < imported_deliveries(copy, view)).then_some(Loss::WentBack),
    };
    let lasting = copy.consumers().filter(|view| !is_short_lived(view.config) && !own.contains(&view.config.name));
    lasting.filter_map(|view| Some((view.config.name.clone(), loss_of(&view)?))).collect()
}

fn is_recreated(view: &ConsumerView<'_>, info: &ConsumerInfo) -> bool {
    view.created.0.abs_diff(info.created.0) > CREATED_DRIFT_MAX.0 as u64
}

fn find<'a>(there: &'a [ConsumerInfo], view: &ConsumerView<'_>) -> Option<&'a ConsumerInfo> {
    there.binary_search_by(|info| info.name.cmp(&view.config.name)).ok().map(|index| &there[index])
}

/// How many deliveries it had made at the source. Those that it has made on corelay since then do not count.
fn imported_deliveries(copy: &StandaloneStream<'_>, view: &ConsumerView<'_>) -> u64 {
    let recorded = copy.provenance().and_then(|provenance| provenance.deliveries.get(&view.config.name));
    recorded.copied().unwrap_or(view.deliveries)
}
