//! A consumer as nats-server's backups hold it. Whatever that cannot express errs towards redelivery.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Fault, damaged};
use crate::base::ids::{ConsumerSeq, StreamSeq};
use crate::base::time::Timestamp;
use crate::jetstream::api::{ConsumerConfig, is_zero};
use crate::jetstream::consumer::{Consumer, Progress, Unacked};

/// A consumer with more unsettled messages is written as if it stood at its ack floor, to keep its entry small.
const UNSETTLED_LISTED_MAX: usize = 1 << 19;

#[derive(Serialize, Deserialize)]
struct Saved {
    config: ConsumerConfig,
    state: State,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct State {
    pub delivered: Pair,
    pub ack_floor: Pair,
    #[serde(skip_serializing_if = "is_zero")]
    pub pending: BTreeMap<u64, Pending>,
    /// Deliveries after the first. A message that is here and not pending is out of deliveries.
    #[serde(skip_serializing_if = "is_zero")]
    pub redelivered: BTreeMap<u64, u64>,
}

/// A place among a consumer's deliveries, and in its stream.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pair {
    pub consumer_seq: u64,
    pub stream_seq: u64,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Pending {
    pub sequence: u64,
    /// Nanoseconds since the Unix epoch, as a number and not in RFC 3339.
    pub timestamp: i64,
}

impl State {
    pub(super) fn into_progress(self, max_deliver: i64, now: Timestamp) -> Progress {
        let mut progress = progress_at(self.delivered, self.ack_floor);
        let spent = self.redelivered.keys().filter(|seq| max_deliver > 0 && !self.pending.contains_key(seq));
        spent.for_each(|&seq| progress.exhaust(StreamSeq(seq)));
        for (&seq, pending) in &self.pending {
            let earlier = self.redelivered.get(&seq).map_or(0, |&count| count.min((u32::MAX - 1).into()) as u32);
            let since = Timestamp(pending.timestamp).clamp(Timestamp::ZERO, now);
            progress.replace(Unacked::new(StreamSeq(seq), ConsumerSeq(pending.sequence), earlier + 1, since));
        }
        progress
    }
}

/// With nothing pending.
pub fn progress_at(delivered: Pair, floor: Pair) -> Progress {
    let mut progress = Progress::default();
    for (mark, pair) in [(&mut progress.delivered, delivered), (&mut progress.floor, floor)] {
        (mark.consumer_seq, mark.seq) = (ConsumerSeq(pair.consumer_seq), StreamSeq(pair.stream_seq));
    }
    progress
}

pub fn write(consumer: &Consumer) -> Vec<u8> {
    let (config, progress) = (consumer.config(), consumer.progress());
    let [delivered, ack_floor] = [progress.delivered, progress.floor]
        .map(|mark| Pair { consumer_seq: mark.consumer_seq.0, stream_seq: mark.seq.0 });
    let mut state = State { delivered, ack_floor, ..State::default() };
    let owed = progress.dead_letters().into_iter().flat_map(|letters| letters.seqs_from(StreamSeq::NONE));
    let spent: Vec<_> = progress.exhausted().chain(owed).collect();
    // Nor has it a way to say that messages below the last delivery are still held back.
    if progress.pending().len() + spent.len() > UNSETTLED_LISTED_MAX || progress.limits_subjects() {
        state.ack_floor.stream_seq = spent.iter().map(|seq| seq.previous().0).fold(ack_floor.stream_seq, u64::min);
        state.delivered = state.ack_floor;
    } else {
        for unacked in progress.pending().iter_from(StreamSeq::NONE) {
            let pending = Pending { sequence: unacked.consumer_seq.0, timestamp: unacked.since.0 };
            state.pending.insert(unacked.seq.0, pending);
            state
                .redelivered
                .extend((unacked.deliveries > 1).then(|| (unacked.seq.0, (unacked.deliveries - 1).into())));
        }
        state.redelivered.extend(spent.iter().map(|seq| (seq.0, config.max_deliver.max(1) as u64)));
    }
    serde_json::to_vec(&Saved { config: config.clone(), state }).expect("it serializes")
}

/// Its config has yet to be checked.
pub fn read(stream: &str, name: &str, json: &[u8], now: Timestamp) -> Result<Consumer, Fault> {
    let Saved { mut config, state } =
        serde_json::from_slice(json).map_err(|error| damaged(format_args!("consumer {name:?}: {error}")))?;
    if config.name.is_empty() {
        config.name = if config.is_durable() { config.durable_name.clone() } else { name.into() };
    }
    let progress = state.into_progress(config.max_deliver, now);
    Ok(Consumer::new(stream, config, now, StreamSeq::NONE).with_progress(progress))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_time_of_a_pending_message_is_a_number_in_both_directions() {
        let pending = json!({"1": {"Sequence": 1, "Timestamp": 500}});
        let state = json!({"delivered": {"consumer_seq": 1, "stream_seq": 1}, "pending": pending});
        let entry = json!({"config": {"name": "C", "ack_policy": "explicit"}, "state": state}).to_string();
        let consumer = read("S", "C", entry.as_bytes(), Timestamp(1000)).ok().unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&write(&consumer)).unwrap()["state"]["pending"], pending);
    }
}
