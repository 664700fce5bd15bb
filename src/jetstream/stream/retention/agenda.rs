//! What a stream's messages have left it to do: rollups to finish, lifetimes to end and schedules to fire.
//!
//! Each item is logged as a note in one group with the message that calls for it, and a checkpoint holds those that
//! are still open. So a restart finds every item of a message that survived, and reads no message to do so.

use std::collections::VecDeque;

use super::ages::{Ages, ClockStep};
use super::deadlines::{Deadlines, Due, Entries};
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, Timestamp};
use crate::jetstream::api::StreamConfig;
use crate::jetstream::api::message::directives::{Directives, Ttl};
use crate::store::{MatchScan, Put, Reader, Store, SubjectId, Wait, cost};
use crate::subject::is_valid_filter;

/// The kinds of note.
pub const KINDS: [u64; 6] = [ROLLUP, TTLS, SCHEDULES, UNSCHEDULED, AGED, CLOCK_STEP];
const ROLLUP: u64 = 10;
const TTLS: u64 = 11;
const SCHEDULES: u64 = 12;
const UNSCHEDULED: u64 = 13;
const AGED: u64 = 14;
const CLOCK_STEP: u64 = 16;

/// Messages with a TTL in one stream, and likewise schedules. A publish of one more is refused.
pub const TIMED_MAX: usize = 1 << 26;
/// The deadline of a message that never expires.
pub const NEVER: Timestamp = Timestamp::MAX;
/// The time of a schedule that came from an archive, until its message has been read.
pub const UNPLANNED: Timestamp = Timestamp::MIN;
/// About what a deadline takes in a checkpoint.
const ENCODED_BYTES: usize = 8;

/// Every message of the scope before `before` is to go.
#[derive(Debug, Clone, PartialEq)]
pub struct Removals {
    pub scope: Scope,
    pub before: StreamSeq,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Scope {
    All,
    /// If the number is used again, that is for messages after `before`.
    Subject(SubjectId),
    Matching(Box<[u8]>),
}

#[derive(Default)]
pub struct Agenda {
    /// Two for each message of a batch at most, since they are finished before the next command.
    pub(in crate::jetstream::stream) rollups: VecDeque<Removals>,
    /// How far the first rollup has come, if its scope is a filter.
    pub(in crate::jetstream::stream) matches: Option<Box<MatchScan>>,
    pub(in crate::jetstream::stream) ttls: Deadlines,
    pub(in crate::jetstream::stream) schedules: Deadlines,
    pub(in crate::jetstream::stream) ages: Ages,
    /// Steps of the clock that the schedules have yet to follow, each with the next schedule to look at.
    pub(in crate::jetstream::stream) replans: VecDeque<(ClockStep, StreamSeq)>,
    /// No message before this can expire.
    pub(in crate::jetstream::stream) aged_from: StreamSeq,
    /// The log could not be written when a marker was due, so nothing expires before this.
    pub(in crate::jetstream::stream) stalled_until: Timestamp,
}

impl Agenda {
    pub(in crate::jetstream::stream) fn owe(&mut self, store: &mut Store, removals: Removals) {
        store.note(|note| write_rollup(note, &removals, self.rollups.is_empty()));
        self.rollups.push_back(removals);
    }

    pub(in crate::jetstream::stream) fn expire_at(&mut self, store: &mut Store, due: Due) {
        store.note(|note| write_deadlines(note, TTLS, &[due]));
        self.ttls.set(due);
    }

    pub(in crate::jetstream::stream) fn fire_at(&mut self, store: &mut Store, due: Due) {
        store.note(|note| write_deadlines(note, SCHEDULES, &[due]));
        self.schedules.set(due);
    }

    /// Stops a schedule whose message stays.
    pub(in crate::jetstream::stream) fn unschedule(&mut self, store: &mut Store, seq: StreamSeq) {
        store.note(|note| [UNSCHEDULED, seq.0].into_iter().for_each(|number| note.put(number)));
        self.schedules.remove(seq);
    }

    pub(super) fn log_clock_step(&mut self, store: &mut Store, step: ClockStep) {
        if store.totals().messages > 0 || store.oldest_id().is_some() {
            store.note(|note| write_clock_step(note, step));
            self.follow_clock_step(step);
        }
        self.stalled_until = Timestamp::ZERO;
        if !self.schedules.is_empty() {
            self.replans.push_back((step, StreamSeq::NONE));
        }
    }

    fn follow_clock_step(&mut self, step: ClockStep) {
        self.ages.handle_step(step);
        self.ttls.shift(step.size);
    }

    /// Takes up the TTL and the schedule of a message that is stored as it is. Call it in one group with the append.
    pub fn track_archived(
        &mut self,
        store: &mut Store,
        config: &StreamConfig,
        seq: StreamSeq,
        time: Timestamp,
        headers: &[u8],
    ) {
        let directives = Directives::scan(headers);
        if let Some(ttl) = ttl_of_copy(config, &directives) {
            self.expire_at(store, Due { seq, at: ttl.deadline(self.ages.start(seq, time)) });
        }
        if config.allow_msg_schedules && directives.schedule.is_some() {
            self.fire_at(store, Due { seq, at: UNPLANNED });
        }
    }

    /// The log's record of the removal says the same to a restart.
    #[inline]
    pub(in crate::jetstream::stream) fn forget(&mut self, seq: StreamSeq) {
        for deadlines in [&mut self.ttls, &mut self.schedules] {
            if !deadlines.is_empty() {
                deadlines.remove(seq);
            }
        }
    }

    /// Forgets the messages that went all at once, in a purge.
    pub(super) fn forget_cleared(&mut self, store: &Store) -> Result<(), Wait> {
        for deadlines in [&mut self.ttls, &mut self.schedules].into_iter().filter(|it| !it.is_empty()) {
            let first = store.first_roughly().map_or(StreamSeq::MAX, |(first, _)| first);
            while let Some(seq) = deadlines.first_from(StreamSeq::NONE).filter(|&seq| seq < first) {
                store.spend(4 * cost::REMOVAL)?;
                deadlines.remove(seq);
            }
        }
        Ok(())
    }

    /// What a checkpoint holds of it: about how many bytes, and the means to write them on another thread.
    pub fn snapshot(&self) -> (usize, impl FnOnce() -> Vec<Vec<u8>> + Send + use<>) {
        let (rollups, aged_from) = (self.rollups.clone(), self.aged_from);
        let tables = [(TTLS, self.ttls.snapshot()), (SCHEDULES, self.schedules.snapshot())];
        // They come first, since each moves the TTLs that are known when it is read.
        let steps: Vec<_> = self.ages.steps().map(|step| note_of(|note| write_clock_step(note, step))).collect();
        let write = move || {
            let of_rollup = |removals| note_of(|note| write_rollup(note, &removals, false));
            let of_table = |(kind, chunks): (u64, Vec<Entries>)| {
                chunks.into_iter().map(move |entries| note_of(|note| write_deadlines(note, kind, &entries)))
            };
            let aged = note_of(|note| [AGED, aged_from.0].into_iter().for_each(|number| note.put(number)));
            let notes = steps
                .into_iter()
                .chain(rollups.into_iter().map(of_rollup))
                .chain(tables.into_iter().flat_map(of_table));
            notes.chain(Some(aged).filter(|_| aged_from != StreamSeq::NONE)).collect()
        };
        let filter_len =
            |removals: &Removals| if let Scope::Matching(filter) = &removals.scope { filter.len() } else { 0 };
        let filter_bytes: usize = self.rollups.iter().map(filter_len).sum();
        ((self.ttls.len() + self.schedules.len()) * ENCODED_BYTES + filter_bytes, write)
    }

    /// Applies a note of one of its [`KINDS`].
    pub(in crate::jetstream::stream) fn read(&mut self, kind: u64, note: &mut Reader<'_>) -> Option<()> {
        match kind {
            ROLLUP => {
                if note.number()? == 1 {
                    self.rollups.clear();
                }
                let before = StreamSeq(note.number()?);
                let scope = match note.narrow::<u32>()?.checked_sub(1) {
                    Some(id) => Scope::Subject(SubjectId(id)),
                    None if note.is_empty() => Scope::All,
                    None => Scope::Matching(note.bytes().filter(|filter| is_valid_filter(filter))?.into()),
                };
                self.rollups.push_back(Removals { scope, before });
            }
            TTLS | SCHEDULES => {
                let deadlines = if kind == TTLS { &mut self.ttls } else { &mut self.schedules };
                let mut last = Due { seq: StreamSeq::NONE, at: Timestamp::ZERO };
                while !note.is_empty() {
                    let seq = StreamSeq(last.seq.0.checked_add(note.number()?)?);
                    last = Due { seq, at: Timestamp(last.at.0.wrapping_add(note.signed()?)) };
                    deadlines.set(last);
                }
            }
            UNSCHEDULED => self.schedules.remove(StreamSeq(note.number()?)),
            CLOCK_STEP => {
                self.follow_clock_step(ClockStep { last_seq: StreamSeq(note.number()?), size: Nanos(note.signed()?) })
            }
            AGED => self.aged_from = StreamSeq(note.number()?),
            _ => return None,
        }
        Some(())
    }

    /// After the notes: forgets the runs of messages that the log has removed since its checkpoint.
    pub(in crate::jetstream::stream) fn forget_runs(&mut self, runs: &[(StreamSeq, StreamSeq)]) {
        for deadlines in [&mut self.ttls, &mut self.schedules].into_iter().filter(|it| !it.is_empty()) {
            for &(first, last) in runs {
                while let Some(seq) = deadlines.first_from(first).filter(|&seq| seq <= last) {
                    deadlines.remove(seq);
                }
            }
        }
    }
}

/// A message from another stream is never refused for its TTL. As in nats-server, `never` holds even where others do not.
pub fn ttl_of_copy(config: &StreamConfig, directives: &Directives<'_>) -> Option<Ttl> {
    directives.ttl.and_then(Ttl::parse).filter(|&ttl| config.allow_msg_ttl || ttl == Ttl::Never)
}

fn note_of(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut note = Vec::new();
    write(&mut note);
    note
}

/// With `are_others_done`, the log has all the removals of the earlier ones, so a restart need not look at them.
fn write_rollup(note: &mut Vec<u8>, Removals { scope, before }: &Removals, are_others_done: bool) {
    let subject = if let Scope::Subject(id) = scope { u64::from(id.0) + 1 } else { 0 };
    [ROLLUP, are_others_done.into(), before.0, subject].into_iter().for_each(|number| note.put(number));
    if let Scope::Matching(filter) = scope {
        note.put_bytes(filter);
    }
}

fn write_clock_step(note: &mut Vec<u8>, step: ClockStep) {
    note.put(CLOCK_STEP);
    note.put(step.last_seq.0);
    note.put_signed(step.size.0);
}

fn write_deadlines(note: &mut Vec<u8>, kind: u64, entries: &[Due]) {
    note.put(kind);
    let mut last = Due { seq: StreamSeq::NONE, at: Timestamp::ZERO };
    for &due in entries {
        note.put(due.seq - last.seq);
        note.put_signed(due.at.0.wrapping_sub(last.at.0));
        last = due;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_gives_back_every_item_but_those_of_messages_removed_since() {
        let (mut agenda, store) = (Agenda { aged_from: StreamSeq(9), ..Agenda::default() }, &mut Store::in_memory());
        agenda.owe(store, Removals { scope: Scope::Subject(SubjectId(0)), before: StreamSeq(5) });
        agenda.owe(store, Removals { scope: Scope::All, before: StreamSeq(6) });
        agenda.owe(store, Removals { scope: Scope::Matching(b"a.*"[..].into()), before: StreamSeq(7) });
        for (seq, at) in (1..600).map(StreamSeq).zip([NEVER, Timestamp(7), UNPLANNED].into_iter().cycle()) {
            agenda.expire_at(store, Due { seq, at });
            agenda.fire_at(store, Due { seq, at: Timestamp(at.0 / 2) });
        }
        let mut copy = Agenda::default();
        for note in agenda.snapshot().1() {
            let note = &mut Reader(&note);
            copy.read(note.number().unwrap(), note).unwrap();
        }
        copy.forget_runs(&[(StreamSeq(200), StreamSeq(300))]);
        (200..=300).for_each(|seq| agenda.forget(StreamSeq(seq)));
        let all = |it: &Agenda| {
            let times = (0..700).map(|seq| (it.ttls.get(StreamSeq(seq)), it.schedules.get(StreamSeq(seq))));
            (it.rollups.clone(), it.aged_from, it.ttls.len(), times.collect::<Vec<_>>())
        };
        assert_eq!(all(&copy), all(&agenda));
        while copy.forget_cleared(store).is_err() {
            store.refuel();
        }
        assert!(copy.ttls.is_empty() && copy.schedules.is_empty());
    }
}
