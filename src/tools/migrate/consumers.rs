//! Brings a copy's consumers into line with the source's. None skips a message that the source's has yet to settle.
//!
//! A consumer whose unsettled messages are not known goes back to its ack floor.

use std::collections::{BTreeMap, BTreeSet};

use super::acks::Acks;
use super::losses::{self, Loss};
use super::report::Notes;
use super::source::ConsumerInfo;
use super::{ownership, settings};
use crate::base::text::counted;
use crate::jetstream::standalone::{ConsumerStart, Provenance, Retention, StandaloneStream};

/// Which of a copy's consumers stay as they are, and which go.
#[derive(Default)]
pub struct Plan {
    /// No import made them.
    own: BTreeSet<String>,
    /// The source has lost them, or some of their progress.
    kept: BTreeMap<String, Loss>,
    /// They go, or give way to the source's of their names.
    leaving: Vec<String>,
    /// Those among them that the source has lost.
    given_up: BTreeMap<String, Loss>,
}

impl Plan {
    pub fn new(copy: &StandaloneStream<'_>, there: &[ConsumerInfo], overwrites: bool) -> Self {
        let own = ownership::own_consumers(copy);
        let lost = losses::of_consumers(copy, there);
        let (kept, given_up) = if overwrites { (BTreeMap::new(), lost) } else { (lost, BTreeMap::new()) };
        let names = copy.consumers().map(|view| view.config.name.clone());
        let leaving = names.filter(|name| !own.contains(name) && !kept.contains_key(name)).collect();
        Self { own, kept, leaving, given_up }
    }

    /// Returns how many of the source's consumers the stream has afterwards.
    pub fn carry_out(
        self,
        stream: &mut StandaloneStream<'_>,
        there: &[ConsumerInfo],
        acks: Vec<Acks>,
        notes: &mut Notes,
    ) -> u64 {
        // Whichever of them a crash leaves, the next run must know it for an imported one.
        let mut provenance = stream.provenance().cloned().unwrap_or_default();
        provenance.consumers.extend(there.iter().map(|info| info.created.0));
        stream.set_provenance(provenance.clone());

        for (name, loss) in &self.kept {
            notes.add_omission(&format!("consumer {name}"), &loss.as_refusal());
        }
        for (name, loss) in &self.given_up {
            notes.add(format!("consumer {name}: its copy is given up, since {loss}"));
        }
        // All go first, since a work queue's may have traded filters.
        let mut removed: BTreeMap<_, _> =
            self.leaving.iter().filter_map(|name| Some((name, stream.remove_consumer(name)?))).collect();
        let (mut count, mut refused) = (0, Vec::new());
        for (info, acks) in there.iter().zip(acks).filter(|(info, _)| !self.kept.contains_key(&info.name)) {
            let what = format!("consumer {}", info.name);
            if self.own.contains(&info.name) {
                notes.add_omission(&what, "one of this name was made on corelay");
            } else if let Err(cause) = put(stream, info, acks, notes) {
                notes.add_omission(&what, &format!("corelay refuses its settings: {cause}"));
                refused.extend(removed.remove_entry(&info.name));
            } else {
                provenance.deliveries.insert(info.name.clone(), info.delivered.consumer_seq);
                count += 1;
            }
        }
        for (name, earlier) in refused {
            if let Err(cause) = stream.put_back(earlier) {
                notes.add(format!("consumer {name}: its earlier copy no longer fits the stream: {cause}"));
            }
        }
        let imported = stream.consumers().filter(|view| !self.own.contains(&view.config.name));
        let created: BTreeMap<_, _> = imported.map(|view| (view.config.name.clone(), view.created.0)).collect();
        provenance.deliveries.retain(|name, _| created.contains_key(name));
        stream.set_provenance(Provenance { consumers: created.into_values().collect(), ..provenance });
        count
    }
}

/// The error says why corelay refuses it.
fn put(stream: &mut StandaloneStream<'_>, info: &ConsumerInfo, acks: Acks, notes: &mut Notes) -> Result<(), String> {
    let (mut config, adjustments) = settings::of_consumer(&info.config)?;
    // A name that the server chose is not in the config.
    config.name.clone_from(&info.name);
    let ConsumerInfo { delivered, ack_floor, .. } = *info;
    let shortfall = shortfall(stream, info);
    let (feature_state, cause) = match acks {
        Acks::Listed(progress) => (ConsumerStart::Exact(progress), None),
        acks if info.may_have_pending() => (ConsumerStart::AtFloor(ack_floor), Some(acks)),
        acks => (ConsumerStart::Settled { delivered, floor: ack_floor }, Some(acks)),
    };
    stream.put_consumer((config, info.created), feature_state).map_err(|error| error.to_string())?;
    adjustments.report(&format!("consumer {}", info.name), notes);
    match cause.zip(shortfall) {
        Some((Acks::Unknown(cause), shortfall)) => {
            notes.add_omission(&format!("the acks of consumer {}", info.name), &format!("{cause}, so {shortfall}"));
        }
        Some((Acks::Changing, shortfall)) => {
            notes.add(format!("consumer {}: still changing, so {shortfall}", info.name));
        }
        _ => {}
    }
    Ok(())
}

/// What goes wrong if only its info is known.
fn shortfall(stream: &StandaloneStream<'_>, info: &ConsumerInfo) -> Option<String> {
    let ConsumerInfo { delivered, ack_floor, num_ack_pending, num_redelivered, .. } = *info;
    let repeats = info.may_have_pending().then(|| {
        let (floor, last) = (ack_floor.stream_seq, delivered.stream_seq);
        format!(
            "it will deliver again what it had after sequence {floor}, up to {last} ({num_ack_pending} unacknowledged)"
        )
    });
    // With a `max_deliver` of 1 the info does not count them, and they matter only where an ack removes a message.
    let may_hide_spent = info.delivers_once()
        && stream.config().retention != Retention::Limits
        && stream.first_seq().is_some_and(|first| first.0 <= ack_floor.stream_seq);
    let spent = match num_redelivered.saturating_sub(num_ack_pending) {
        0 => may_hide_spent.then(|| "any messages".into()),
        count => Some(format!("at least {}", counted(count, "message"))),
    };
    let spent = spent.map(|spent| format!("{spent} out of deliveries will count as acknowledged"));
    repeats.into_iter().chain(spent).reduce(|one, other| format!("{one}, and {other}"))
}
