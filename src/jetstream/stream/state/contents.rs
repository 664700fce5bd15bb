//! What a stream's state holds, in a form that tests can compare with another's.

use std::collections::BTreeMap;

use super::{ClockStep, Due, OwedSweep, Provenance, RollupScope, StreamDefinition, StreamState};
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::jetstream::consumer::Consumer;
use crate::store::Reader;
use crate::store::contents::StoreContents;

#[derive(Debug, Clone, PartialEq)]
pub struct Contents {
    store: StoreContents,
    definition: StreamDefinition,
    began_empty: bool,
    is_unfinished: bool,
    provenance: Option<Provenance>,
    consumers: BTreeMap<String, ConsumerContents>,
    ttls: Vec<Due>,
    schedules: Vec<Due>,
    clock_steps: Vec<ClockStep>,
    aged_from: StreamSeq,
    /// Each with its subject or filter, which is empty for a rollup of all.
    rollups: Vec<(StreamSeq, Vec<u8>)>,
    sweeps: Vec<OwedSweep>,
    positions: Vec<Vec<u8>>,
}

#[derive(Debug, Clone, PartialEq)]
struct ConsumerContents {
    config: String,
    is_in_memory: bool,
    created: Timestamp,
    latest_until: StreamSeq,
    /// `None` while it has changes that are in no note yet.
    progress: Option<ProgressContents>,
}

/// The parts of a note that holds all of a consumer's progress.
#[derive(Debug, Clone, PartialEq)]
struct ProgressContents {
    delivered: [u64; 3],
    /// `None` for a consumer that holds messages back by subject, since it works out its floor again when asked.
    floor: Option<[u64; 3]>,
    held_from: BTreeMap<Vec<u8>, u64>,
    /// The dead letters, and then what is pending or out of deliveries.
    rest: Vec<u8>,
}

impl ProgressContents {
    const HAS_LANES: u64 = 2;
    const HAS_LETTERS: u64 = 4;

    fn of(consumer: &Consumer) -> Option<Self> {
        let mut whole = Vec::new();
        consumer.progress().write(&mut whole, true);
        let note = &mut Reader(&whole);
        let bits = note.number()?;
        let mut mark = || Some([note.number()?, note.number()?, note.number()?]);
        let (delivered, floor) = (mark()?, mark()?);
        let lane_count = if bits & Self::HAS_LANES == 0 { 0 } else { note.number()? };
        let held_from =
            (0..lane_count).map(|_| Some((note.bytes()?.to_vec(), note.number()?))).collect::<Option<_>>()?;
        let no_letters: &[u8] = if bits & Self::HAS_LETTERS == 0 { &[0] } else { &[] };
        let floor = (bits & Self::HAS_LANES == 0).then_some(floor);
        Some(Self { delivered, floor, held_from, rest: [no_letters, note.0].concat() })
    }
}

impl StreamState {
    /// It changes nothing that the stream does next.
    pub fn contents(&self) -> Contents {
        let of_consumer = |consumer: &Consumer| ConsumerContents {
            config: serde_json::to_string(consumer.config()).expect("a config serializes"),
            is_in_memory: consumer.config().mem_storage,
            created: consumer.created(),
            latest_until: consumer.latest_until(),
            progress: (!consumer.progress().has_changed()).then(|| ProgressContents::of(consumer).expect("it reads")),
        };
        let [ttls, schedules] =
            [&self.ttls, &self.schedules].map(|it| it.snapshot().iter().flat_map(|chunk| chunk.to_vec()).collect());
        let rollups = self.rollups.iter().filter_map(|rollup| match &rollup.scope {
            RollupScope::All => Some((rollup.before, Vec::new())),
            RollupScope::Subject(id) => {
                (self.store.count_of(*id) > 0).then(|| (rollup.before, self.store.subject(*id).into()))
            }
            RollupScope::Matching(filter) => Some((rollup.before, filter.to_vec())),
        });
        Contents {
            store: self.store.contents(),
            definition: self.definition.clone(),
            began_empty: self.began_empty,
            is_unfinished: self.is_unfinished(),
            provenance: self.provenance.clone(),
            consumers: self.consumers.iter().map(|it| (it.name().into(), of_consumer(it))).collect(),
            ttls,
            schedules,
            clock_steps: self.ages.steps().collect(),
            aged_from: self.aged_from,
            rollups: rollups.collect(),
            sweeps: self.sweeps.clone(),
            positions: self.positions.notes().collect(),
        }
    }
}
