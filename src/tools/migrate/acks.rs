//! Finds out which messages each consumer at the source has yet to settle, and how often it has delivered them.
//!
//! The API only counts those messages. A snapshot lists them, so one is taken if a consumer that stands still has any.

use super::source::{self, ConsumerInfo};
use super::{Failure, Source};
use crate::jetstream::standalone::{ConsumerProgress, ConsumerStates, SnapshotFormat};

/// What is known of a consumer's progress besides its info.
pub enum Acks {
    /// It has nothing unsettled, so its info says all.
    Settled,
    Listed(Box<ConsumerProgress>),
    /// It has moved since its info was read, so a list could be ahead of the messages that were copied.
    Changing,
    /// With the reason.
    Unknown(String),
}

/// Gives an entry for each of `infos`. `later` is a later list. Both are in the order of names.
pub fn read(
    source: &mut Source,
    stream: &str,
    infos: &[ConsumerInfo],
    later: &[ConsumerInfo],
) -> Result<Vec<Acks>, Failure> {
    let is_wanted = |info: &ConsumerInfo| info.may_have_unsettled() && info.stands_still_in(later);
    let mut states = match infos.iter().any(is_wanted).then(|| source.consumer_states(stream)) {
        Some(Err(error)) if source::is_out_of_reach(&error) => return Err(error.into()),
        states => states,
    };
    let acks_of = |info: &ConsumerInfo| match &mut states {
        _ if !info.may_have_unsettled() => Acks::Settled,
        Some(Ok(states)) if is_wanted(info) => take_from(states, info),
        Some(Err(error)) if is_wanted(info) => Acks::Unknown(format!("the source gave no snapshot ({error})")),
        _ => Acks::Changing,
    };
    let mut all: Vec<_> = infos.iter().map(acks_of).collect();
    if all.iter().any(|acks| matches!(acks, Acks::Unknown(_))) {
        let latest = source.consumers(stream)?;
        for (acks, info) in all.iter_mut().zip(infos) {
            if matches!(acks, Acks::Unknown(_)) && !info.stands_still_in(&latest) {
                *acks = Acks::Changing;
            }
        }
    }
    Ok(all)
}

fn take_from(states: &mut ConsumerStates, info: &ConsumerInfo) -> Acks {
    let is_clustered = info.cluster.is_some();
    if is_clustered && states.format == SnapshotFormat::Entries {
        return Acks::Unknown("a cluster's snapshot does not list them".into());
    }
    // In a cluster it may be a follower's state. Elsewhere an old server still lists what is out of deliveries.
    let agrees = |progress: &ConsumerProgress| {
        let pending = progress.pending().len() as u64;
        progress.delivered.consumer_seq.0 == info.delivered.consumer_seq
            && (pending == info.num_ack_pending || pending > info.num_ack_pending && !is_clustered)
    };
    match states.by_name.remove(&info.name).filter(agrees) {
        Some(progress) => Acks::Listed(Box::new(progress)),
        None => Acks::Unknown("the source's snapshot does not agree with the consumer's info".into()),
    }
}
