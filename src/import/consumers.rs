//! Brings a copy's consumers into line with the source's. None skips a message that the source's has yet to settle.
//!
//! The API tells how many messages are pending but not which, so a consumer that has any goes back to its ack floor.

use std::collections::BTreeSet;

use super::source::ConsumerInfo;
use super::{counted, ownership, settings};
use crate::jetstream::offline::{Offline, Provenance};

/// Ephemeral consumers that a report names.
const NAMED_MAX: usize = 10;

#[derive(Default)]
pub struct Outcome {
    pub imported: u64,
    pub failed: u64,
    pub notes: Vec<String>,
}

fn is_durable(info: &ConsumerInfo) -> bool {
    info.config["durable_name"].as_str().is_some_and(|name| !name.is_empty())
}

pub fn copy(stream: &mut Offline<'_>, there: &[ConsumerInfo]) -> Outcome {
    let (mut outcome, own) = (Outcome::default(), BTreeSet::from_iter(ownership::own_consumers(stream)));
    let (durable, ephemeral): (Vec<_>, Vec<_>) = there.iter().partition(|info| is_durable(info));
    // Whichever of them a crash leaves, the next run must know it for an imported one.
    let mut provenance = stream.provenance().cloned().unwrap_or_default();
    provenance.consumers.extend(durable.iter().map(|info| info.created.0));
    stream.set_provenance(provenance.clone());

    // All go first, since a work queue's may have traded filters.
    let names: BTreeSet<_> = durable.iter().map(|info| &info.name).collect();
    for (name, _) in stream.consumers().into_iter().filter(|(name, _)| !own.contains(name)) {
        stream.remove_consumer(&name);
        if !names.contains(&name) {
            outcome.notes.push(format!("consumer {name}: removed, since the source no longer has it"));
        }
    }
    for info in &durable {
        let is_taken = own.contains(&info.name);
        let made = if is_taken { Err("one of this name was made on corelay".into()) } else { put(stream, info) };
        let notes = match made {
            Ok(notes) => notes,
            Err(cause) => {
                outcome.failed += 1;
                vec![format!("NOT IMPORTED: {cause}")]
            }
        };
        outcome.notes.extend(notes.iter().map(|note| format!("consumer {}: {note}", info.name)));
    }
    if !ephemeral.is_empty() {
        let names: Vec<_> = ephemeral.iter().take(NAMED_MAX).map(|info| info.name.as_str()).collect();
        let (count, more) = (ephemeral.len() as u64, if ephemeral.len() > NAMED_MAX { " and more" } else { "" });
        outcome.notes.push(format!("{} left out: {}{more}", counted(count, "ephemeral consumer"), names.join(", ")));
    }
    let imported = stream.consumers().into_iter().filter(|(name, _)| !own.contains(name));
    let consumers: Vec<_> = imported.map(|(_, created)| created.0).collect();
    outcome.imported = consumers.len() as u64;
    stream.set_provenance(Provenance { consumers, ..provenance });
    outcome
}

/// Returns what it has to say.
fn put(stream: &mut Offline<'_>, info: &ConsumerInfo) -> Result<Vec<String>, String> {
    let (config, mut notes) = settings::of_consumer(&info.config)?;
    if config.mem_storage {
        return Ok(vec!["left out, since a store holds no consumer with mem_storage".into()]);
    }
    let ConsumerInfo { delivered, ack_floor, num_ack_pending, num_redelivered, .. } = *info;
    // Under this setting corelay holds back messages that lie before its last delivery.
    let may_hold_back = config.max_ack_pending_per_subject().is_some() && ack_floor != delivered;
    let goes_back = num_ack_pending > 0 || may_hold_back;
    if goes_back {
        notes.push(format!(
            "acks above its floor cannot be read, so it will deliver again what it had after sequence {}, up to {} \
             ({num_ack_pending} unacknowledged)",
            ack_floor.stream_seq, delivered.stream_seq,
        ));
    }
    if let spent @ 1.. = num_redelivered.saturating_sub(num_ack_pending) {
        notes.push(format!("at least {} out of deliveries will count as acknowledged", counted(spent, "message")));
    }
    let put = stream.put_consumer((config, info.created), (!goes_back).then_some(delivered), ack_floor);
    put.map(|()| notes).map_err(|cause| format!("corelay refuses its settings: {cause}"))
}
