//! What a stream's state holds, in a form that tests can compare with another's.

use std::collections::BTreeMap;

use super::{ClockStep, Due, OwedSweep, Provenance, RollupScope, StreamDefinition, StreamState, note_kind};
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::jetstream::consumer::Consumer;
use crate::store::contents::StoreContents;
use crate::store::{Effect, Reader};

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

/// What a state's effects have done that its log does not show.
#[derive(Debug, Clone, Default)]
pub struct Unlogged {
    ids_expired_until: StreamSeq,
    /// The log keeps an erased message's id, even one that had expired.
    erased: Vec<StreamSeq>,
    has_postponed_firings: bool,
}

impl Unlogged {
    pub fn handle_effect(&mut self, effect: &Effect<'_>) {
        match *effect {
            Effect::IdsExpired { until } => self.ids_expired_until = self.ids_expired_until.max(until),
            Effect::Erased { seq, .. } => self.erased.push(seq),
            Effect::Note(note) => self.has_postponed_firings |= Reader(note).number() == Some(note_kind::POSTPONED),
            _ => {}
        }
    }
}

impl Contents {
    /// Panics unless a follower that has applied all of this leader's effects holds the same.
    #[track_caller]
    pub fn assert_matches_follower(mut self, mut follower: Self, unlogged: &Unlogged) {
        // An erased message's id is listed again after later ones, so a leader may come to that entry in its next turn.
        self.store.ids.retain(|(seq, ..)| *seq > unlogged.ids_expired_until);
        follower.store.ids.retain(|(seq, ..)| *seq > unlogged.ids_expired_until);
        // A follower keeps a finished rollup until the next one says that it is done.
        follower.rollups.retain(|rollup| self.rollups.contains(rollup));
        self.settle_unknowns(&mut follower);
        assert!(self == follower, "the follower differs.\nLeader:   {self:?}\nFollower: {follower:?}");
    }

    /// Panics unless a state that was read from the log of this one holds the same, as far as a log holds it.
    #[track_caller]
    pub fn assert_matches_reopened(mut self, mut reopened: Self, unlogged: &Unlogged) {
        reopened.store.ids.retain(|id| !unlogged.erased.contains(&id.0) || self.store.ids.contains(id));
        for it in [&mut self, &mut reopened] {
            it.store.ids.retain(|(seq, ..)| *seq > unlogged.ids_expired_until);
            it.consumers.retain(|_, consumer| !consumer.is_in_memory);
            it.aged_from = StreamSeq::NONE;
            // A checkpoint leaves out those that are finished.
            it.rollups.clear();
            if unlogged.has_postponed_firings {
                it.schedules.iter_mut().for_each(|due| due.at = Timestamp::ZERO);
            }
        }
        self.settle_unknowns(&mut reopened);
        // A log keeps the deadline of a message that damage has taken, until that deadline comes.
        if let Some(seqs) = self.store.seqs.iter().copied().collect::<Option<Vec<_>>>() {
            for deadlines in [&mut self.ttls, &mut self.schedules, &mut reopened.ttls, &mut reopened.schedules] {
                deadlines.retain(|due| seqs.binary_search(&due.seq).is_ok());
            }
        }
        assert!(self == reopened, "the reopened state differs.\nExpected: {self:?}\nReopened: {reopened:?}");
    }

    /// Leaves out of both what one of them cannot tell.
    fn settle_unknowns(&mut self, other: &mut Self) {
        for (own, other) in self.store.seqs.iter_mut().zip(&mut other.store.seqs) {
            *own = own.or(*other);
            *other = other.or(*own);
        }
        // The deadlines of the messages that a purge has cleared are forgotten a few at a time.
        let first = self.store.seqs.first().map_or(StreamSeq::MAX, |first| first.unwrap_or(StreamSeq::NONE));
        for deadlines in [&mut self.ttls, &mut self.schedules, &mut other.ttls, &mut other.schedules] {
            deadlines.retain(|due| due.seq >= first);
        }
        for (name, own) in &mut self.consumers {
            match (&mut own.progress, other.consumers.get_mut(name).map(|it| &mut it.progress)) {
                (Some(own), Some(Some(other))) if own.floor.is_none() || other.floor.is_none() => {
                    own.floor = None;
                    other.floor = None;
                }
                (None, Some(other)) => *other = None,
                _ => {}
            }
        }
    }
}
