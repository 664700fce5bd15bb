//! Says what an import would do to one stream. It copies no message, and tries the consumers out on a stream in memory.

use super::consumers::Plan;
use super::copy::SourceState;
use super::report::{Notes, Outcome, Report};
use super::source::State;
use super::{Failure, Source, acks, ownership, settings};
use crate::base::text::counted;
use crate::jetstream::standalone::{StandaloneStore, StandaloneStream};

pub fn describe(
    source: &mut Source,
    standalone: &StandaloneStore<'_>,
    name: &str,
    mut copy: Option<StandaloneStream<'_>>,
    overwrites: bool,
) -> Result<Report, Failure> {
    let at_source = SourceState::take(source, name)?;
    let SourceState { consumers, info } = &at_source;
    let mut notes = Notes::default();
    if let Some(stream) = &mut copy
        && let Some(loss) = at_source.check(source, stream, overwrites)?
    {
        notes.add(format!("its {} would be overwritten, since {loss}", counted(stream.totals().messages, "message")));
        copy.take_if(|_| loss.needs_new_copy());
    }
    let (config, adjustments) = settings::of_stream(&info.config)?;
    adjustments.report("the stream", &mut notes);
    let state = source.info(name, copy.is_some() && info.state.can_list_gaps())?.state;
    let (added, removed) = match &copy {
        Some(copy) => compare(copy, &state, &mut notes)?,
        None => (state.messages, 0),
    };
    if copy.as_ref().is_some_and(|copy| *copy.config() != config) {
        notes.add("its settings would be updated");
    }
    let plan = copy.as_ref().map_or_else(Plan::default, |copy| Plan::new(copy, consumers, overwrites));
    let acks = acks::read(source, name, consumers, consumers)?;
    let consumer_count = plan.carry_out(&mut standalone.scratch(config, info.created), consumers, acks, &mut notes);
    let summary = format!(
        "would have {} ({added} added, {removed} removed), last sequence {}, {}{}",
        counted(state.messages, "message"),
        state.last_seq,
        counted(consumer_count, "consumer"),
        if notes.has_omission() { "; INCOMPLETE" } else { "" },
    );
    Ok(Report { outcome: Outcome::Verified, summary, notes })
}

/// How many messages would be added and removed. Both may be too high if the state does not list its gaps.
fn compare(copy: &StandaloneStream<'_>, state: &State, notes: &mut Notes) -> Result<(u64, u64), Failure> {
    let totals = copy.totals();
    let first_new = state.first_seq.max(totals.last_seq.next().0);
    let gaps = state.deleted.iter().filter(|&&seq| seq >= first_new).count() as u64;
    let added = state.last_seq.saturating_add(1).saturating_sub(first_new + gaps).min(state.messages);
    if totals.messages + added < state.messages {
        ownership::check_disposable(copy).map_err(Failure::Refused)?;
        notes.add("it would be copied afresh, since it lacks messages that the source has");
    }
    Ok((added, (totals.messages + added).saturating_sub(state.messages)))
}
