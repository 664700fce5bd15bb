//! The changes to a stream's state besides those to messages, consumers and positions, and the notes that they become.
//!
//! A change that a message calls for is made in one group with that message. So a restart finds every TTL, schedule and
//! rollup of a message that survived, and reads no message to do so.

use std::sync::Arc;

use smallvec::SmallVec;

use super::ages::ClockStep;
use super::deadlines::Due;
use super::note_kind as kind;
use super::provenance::Provenance;
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, Timestamp};
use crate::config::GLOBAL_ACCOUNT;
use crate::jetstream::api::StreamConfig;
use crate::store::{Put, Reader, Store, SubjectId};
use crate::subject::is_valid_filter;

#[derive(Debug, Clone, PartialEq)]
pub enum Change {
    Configured(StreamDefinition),
    BeganEmpty,
    /// A restore or an import is filling the stream. Only a checkpoint makes this durable.
    Unfinished,
    /// The stream is whole. Only a checkpoint makes this durable.
    Finished,
    Imported(Box<Provenance>),
    /// When these messages expire, in order of sequence.
    TtlsSet(SmallVec<[Due; 1]>),
    /// When these schedules fire next, in order of sequence.
    FiringsPlanned(SmallVec<[Due; 1]>),
    /// A firing was refused. It is not logged, since the disk may be full, and a restart tries again at once.
    FiringPostponed(Due),
    /// A schedule stops, and its message stays.
    Unscheduled(StreamSeq),
    ClockStepped(ClockStep),
    /// The messages before this never expire. It only saves a search, so it is not logged.
    AgedFrom(StreamSeq),
    RollupOwed {
        rollup: OwedRollup,
        /// The removals of all earlier rollups have been made, so nobody need look at those again.
        are_earlier_done: bool,
    },
    SweepOwed(OwedSweep),
    SweepsFinished,
}

/// Whose stream it is, since when, and under which config.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct StreamDefinition {
    pub account: String,
    pub created: Timestamp,
    pub config: Arc<StreamConfig>,
}

/// Every message of the scope before `before` is to go.
#[derive(Debug, Clone, PartialEq)]
pub struct OwedRollup {
    pub scope: RollupScope,
    pub before: StreamSeq,
}

#[derive(Debug, Clone, PartialEq)]
pub enum RollupScope {
    All,
    /// One subject, by this store's number for it. If the number is used again, that is for messages after `before`.
    Subject(SubjectId),
    Matching(Box<[u8]>),
}

/// The messages from `from` on that match these patterns are to go, unless a consumer needs them.
#[derive(Debug, Clone, PartialEq)]
pub struct OwedSweep {
    pub from: StreamSeq,
    /// With no pattern, every subject matches.
    pub patterns: Vec<Vec<u8>>,
}

impl StreamDefinition {
    /// `None` unless the note holds a stream's config.
    pub fn in_note(note: &[u8]) -> Option<Self> {
        let mut note = Reader(note);
        let account = match note.number()? {
            kind::STREAM => GLOBAL_ACCOUNT,
            kind::STREAM_OF_ACCOUNT => str::from_utf8(note.bytes()?).ok()?,
            _ => return None,
        };
        let (created, config) = (Timestamp(note.signed()?), serde_json::from_slice(note.bytes()?).ok()?);
        Some(Self { account: account.into(), created, config: Arc::new(config) })
    }

    fn write(&self, note: &mut Vec<u8>) {
        if self.account == GLOBAL_ACCOUNT {
            note.put(kind::STREAM);
        } else {
            note.put(kind::STREAM_OF_ACCOUNT);
            note.put_bytes(self.account.as_bytes());
        }
        note.put_signed(self.created.0);
        note.put_bytes(&serde_json::to_vec(&*self.config).expect("a config serializes"));
    }
}

impl Change {
    /// Whether the change goes to the log. Every change is an effect either way.
    pub(super) fn is_logged(&self) -> bool {
        match self {
            Self::Unfinished | Self::Finished | Self::FiringPostponed(_) | Self::AgedFrom(_) => false,
            // This store has no message on that subject.
            Self::RollupOwed { rollup, .. } => rollup.scope != RollupScope::Subject(SubjectId::UNKNOWN),
            _ => true,
        }
    }

    /// The note for a log or a checkpoint. It is the effect too, unless it is a rollup of one subject.
    pub fn to_note(&self) -> Vec<u8> {
        let mut note = Vec::new();
        self.write(&mut note);
        note
    }

    /// The note that another store can apply, which names no subject by its number in `store`.
    pub(super) fn to_effect(&self, store: &Store) -> Vec<u8> {
        let Self::RollupOwed { rollup: OwedRollup { scope: RollupScope::Subject(id), before }, are_earlier_done } =
            *self
        else {
            return self.to_note();
        };
        let mut note = Vec::new();
        put_all(&mut note, [kind::ROLLUP_OF_SUBJECT, are_earlier_done.into(), before.0]);
        note.put_bytes(store.subject(id));
        note
    }

    /// Appends the note that [`Change::to_note`] returns.
    pub fn write(&self, note: &mut Vec<u8>) {
        match self {
            Self::Configured(definition) => definition.write(note),
            Self::BeganEmpty => note.put(kind::BEGAN_EMPTY),
            Self::Unfinished => note.put(kind::UNFINISHED),
            Self::Finished => note.put(kind::FINISHED),
            Self::Imported(provenance) => {
                note.put(kind::IMPORTED);
                note.put_bytes(&serde_json::to_vec(provenance).expect("it serializes"));
            }
            Self::TtlsSet(entries) => write_deadlines(note, kind::TTLS, entries),
            Self::FiringsPlanned(entries) => write_deadlines(note, kind::SCHEDULES, entries),
            Self::FiringPostponed(due) => write_deadlines(note, kind::POSTPONED, &[*due]),
            Self::Unscheduled(seq) => put_all(note, [kind::UNSCHEDULED, seq.0]),
            Self::ClockStepped(step) => {
                put_all(note, [kind::CLOCK_STEP, step.last_seq.0]);
                note.put_signed(step.size.0);
            }
            Self::AgedFrom(seq) => put_all(note, [kind::AGED, seq.0]),
            Self::RollupOwed { rollup: OwedRollup { scope, before }, are_earlier_done } => {
                let subject = if let RollupScope::Subject(id) = scope { u64::from(id.0) + 1 } else { 0 };
                put_all(note, [kind::ROLLUP, (*are_earlier_done).into(), before.0, subject]);
                if let RollupScope::Matching(filter) = scope {
                    note.put_bytes(filter);
                }
            }
            Self::SweepOwed(OwedSweep { from, patterns }) => {
                put_all(note, [kind::SWEEP, from.0]);
                patterns.iter().for_each(|pattern| note.put_bytes(pattern));
            }
            Self::SweepsFinished => note.put(kind::SWEEP),
        }
    }

    /// Reads a note in either form, for `store`.
    pub(super) fn read(whole: &[u8], store: &Store) -> Option<Self> {
        let note = &mut Reader(whole);
        Some(match note.number()? {
            kind::STREAM | kind::STREAM_OF_ACCOUNT => Self::Configured(StreamDefinition::in_note(whole)?),
            kind::BEGAN_EMPTY => Self::BeganEmpty,
            kind::UNFINISHED => Self::Unfinished,
            kind::FINISHED => Self::Finished,
            kind::IMPORTED => Self::Imported(serde_json::from_slice(note.bytes()?).ok()?),
            kind::TTLS => Self::TtlsSet(read_deadlines(note)?),
            kind::SCHEDULES => Self::FiringsPlanned(read_deadlines(note)?),
            kind::POSTPONED => Self::FiringPostponed(read_deadlines(note)?.pop()?),
            kind::UNSCHEDULED => Self::Unscheduled(StreamSeq(note.number()?)),
            kind::CLOCK_STEP => {
                Self::ClockStepped(ClockStep { last_seq: StreamSeq(note.number()?), size: Nanos(note.signed()?) })
            }
            kind::AGED => Self::AgedFrom(StreamSeq(note.number()?)),
            form @ (kind::ROLLUP | kind::ROLLUP_OF_SUBJECT) => {
                let (are_earlier_done, before) = (note.number()? == 1, StreamSeq(note.number()?));
                let scope = match form {
                    kind::ROLLUP => read_scope(note)?,
                    _ => RollupScope::Subject(store.find_subject(note.bytes()?).unwrap_or(SubjectId::UNKNOWN)),
                };
                Self::RollupOwed { rollup: OwedRollup { scope, before }, are_earlier_done }
            }
            kind::SWEEP if note.is_empty() => Self::SweepsFinished,
            kind::SWEEP => {
                let (from, mut patterns) = (StreamSeq(note.number()?), Vec::new());
                while !note.is_empty() {
                    patterns.push(note.bytes()?.to_vec());
                }
                Self::SweepOwed(OwedSweep { from, patterns })
            }
            _ => return None,
        })
    }
}

fn put_all<const N: usize>(note: &mut Vec<u8>, numbers: [u64; N]) {
    numbers.into_iter().for_each(|number| note.put(number));
}

fn read_scope(note: &mut Reader<'_>) -> Option<RollupScope> {
    Some(match note.narrow::<u32>()?.checked_sub(1) {
        Some(id) => RollupScope::Subject(SubjectId(id)),
        None if note.is_empty() => RollupScope::All,
        None => RollupScope::Matching(note.bytes().filter(|filter| is_valid_filter(filter))?.into()),
    })
}

/// Each entry is given by its difference from the one before.
fn write_deadlines(note: &mut Vec<u8>, kind: u64, entries: &[Due]) {
    note.put(kind);
    let mut last = Due { seq: StreamSeq::NONE, at: Timestamp::ZERO };
    for &due in entries {
        note.put(due.seq - last.seq);
        note.put_signed(due.at.0.wrapping_sub(last.at.0));
        last = due;
    }
}

fn read_deadlines(note: &mut Reader<'_>) -> Option<SmallVec<[Due; 1]>> {
    let (mut entries, mut last) = (SmallVec::new(), Due { seq: StreamSeq::NONE, at: Timestamp::ZERO });
    while !note.is_empty() {
        let seq = StreamSeq(last.seq.0.checked_add(note.number()?)?);
        last = Due { seq, at: Timestamp(last.at.0.wrapping_add(note.signed()?)) };
        entries.push(last);
    }
    Some(entries)
}
