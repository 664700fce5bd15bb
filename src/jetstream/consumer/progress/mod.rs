//! How far a consumer has come: the part of it that survives a restart.
//!
//! Progress is logged as changes. A message that is delivered and acknowledged between two notes is in neither.

mod notes;
mod pending;
mod subject_queues;

use std::collections::BTreeSet;

use self::pending::Pending;
pub use self::pending::{PENDING_MAX, Unacked};
use self::subject_queues::SubjectQueues;
use super::dead_letters::{DEAD_LETTERS_MAX, DeadLetter, DeadLetters};
use crate::base::ids::{ConsumerSeq, StreamSeq};
use crate::base::time::{Nanos, Timestamp};
use crate::store::{Filter, Store, Wait};

/// A consumer delivers nothing new while this many of its messages are out of deliveries.
const EXHAUSTED_MAX: usize = 1 << 20;

/// A place among a consumer's deliveries, and in its stream.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Mark {
    pub consumer_seq: ConsumerSeq,
    pub seq: StreamSeq,
    /// When a reader last moved the mark, or `ZERO` if none has.
    pub active_at: Timestamp,
}

#[derive(Default)]
pub struct Progress {
    /// The last delivery, and the highest stream sequence that has been delivered.
    pub delivered: Mark,
    /// The ack floor: nothing up to here is pending.
    pub floor: Mark,
    pending: Pending,
    /// The messages that are out of deliveries. They are not pending, but a stream keeps them until they are acknowledged.
    exhausted: BTreeSet<StreamSeq>,
    /// What a limit on each subject holds back. The messages up to `delivered` that are not held have gone out.
    subject_queues: Option<Box<SubjectQueues>>,
    /// A held message may be further from the floor than its queue's position was.
    is_floor_loose: bool,
    /// The dead letters that are owed. None is for a pending message.
    dead_letters: Option<Box<DeadLetters>>,
    /// The log knows the messages up to here, but for those in `changed`.
    logged_until: StreamSeq,
    changed: Vec<StreamSeq>,
    /// The next note must replace all that the log knows.
    is_reset: bool,
}

impl Progress {
    pub fn starting_at(seq: StreamSeq) -> Self {
        let mark = Mark { seq: seq.previous(), ..Mark::default() };
        Self { delivered: mark, floor: mark, ..Self::default() }
    }

    #[inline]
    pub fn pending(&self) -> &Pending {
        &self.pending
    }

    /// Whether a limit on each subject's pending messages applies, or still holds messages back.
    #[inline]
    pub fn limits_subjects(&self) -> bool {
        self.subject_queues.is_some()
    }

    #[inline]
    pub(super) fn subject_queues(&self) -> Option<&SubjectQueues> {
        self.subject_queues.as_deref()
    }

    #[inline]
    pub(super) fn subject_queues_mut(&mut self) -> Option<&mut SubjectQueues> {
        self.subject_queues.as_deref_mut()
    }

    /// The message to deliver again next.
    #[inline]
    pub fn next_due(&mut self) -> Option<Unacked> {
        loop {
            let due = self.pending.next_due()?;
            if !self.subject_queues.as_ref().is_some_and(|queues| queues.is_beyond_limit(due.seq)) {
                return Some(due);
            }
            self.pending.set_next_aside();
        }
    }

    /// Starts anew at `seq`, and keeps only the dead letters that are owed for earlier messages.
    pub fn restart_at(&mut self, seq: StreamSeq) {
        let mut letters = self.dead_letters.take();
        if let Some(letters) = &mut letters {
            letters.seqs_from(seq).collect::<Vec<_>>().into_iter().for_each(|again| _ = letters.remove(again));
        }
        *self = Self { dead_letters: letters, is_reset: true, ..Self::starting_at(seq) };
    }

    /// See [`SubjectQueues::begin_recount`].
    pub fn begin_recount(&mut self, per_subject_max: Option<usize>, filter: &Filter) {
        if per_subject_max.is_some() || self.subject_queues.is_some() {
            self.subject_queues.get_or_insert_default().begin_recount(per_subject_max, filter);
            self.pending.queue_all();
        }
    }

    pub fn dead_letters(&self) -> Option<&DeadLetters> {
        self.dead_letters.as_deref()
    }

    #[inline]
    pub fn owes_dead_letter(&self, seq: StreamSeq) -> bool {
        self.dead_letters.as_ref().is_some_and(|letters| letters.get(seq).is_some())
    }

    pub fn owe_dead_letter(&mut self, seq: StreamSeq, letter: DeadLetter) {
        self.dead_letters.get_or_insert_default().insert(seq, letter);
    }

    /// Whether the exhausted messages or the dead letters are at their limit. Pending messages can still add to both.
    #[inline]
    pub fn has_given_up_too_many(&self) -> bool {
        self.exhausted.len() >= EXHAUSTED_MAX
            || self.dead_letters().is_some_and(|letters| letters.len() >= DEAD_LETTERS_MAX)
    }

    /// Returns whether a letter was owed for the message.
    #[inline]
    pub fn cancel_dead_letter(&mut self, seq: StreamSeq) -> bool {
        self.dead_letters.as_mut().is_some_and(|letters| letters.remove(seq))
    }

    /// Forgets a message that the stream does not have any more.
    pub fn forget(&mut self, seq: StreamSeq) {
        self.cancel_dead_letter(seq);
        self.settle(seq);
    }

    /// The first message from `seq` on that is unsettled, or for which a letter is owed.
    pub fn first_open_from(&self, seq: StreamSeq) -> Option<StreamSeq> {
        let owed = self.dead_letters().and_then(|letters| letters.seqs_from(seq).next());
        [self.pending.first_from(seq), self.exhausted.range(seq..).next().copied(), owed].into_iter().flatten().min()
    }

    /// Drops a letter that cannot be sent. Its message stays, as one that is out of deliveries does.
    pub fn give_up_dead_letter(&mut self, seq: StreamSeq) {
        if self.cancel_dead_letter(seq) && seq <= self.delivered.seq {
            self.exhaust(seq);
        }
    }

    pub fn give_up_dead_letters(&mut self) {
        while let Some(seq) = self.dead_letters().and_then(|letters| letters.seqs_from(StreamSeq::NONE).next()) {
            self.give_up_dead_letter(seq);
        }
    }

    pub fn exhausted(&self) -> impl Iterator<Item = StreamSeq> {
        self.exhausted.iter().copied()
    }

    pub fn exhausted_count(&self) -> usize {
        self.exhausted.len()
    }

    /// The oldest message that was delivered and has not been acknowledged.
    pub fn oldest_unsettled(&self) -> Option<StreamSeq> {
        self.pending.oldest().map(|oldest| oldest.seq).into_iter().chain(self.exhausted.first().copied()).min()
    }

    #[inline]
    pub fn is_unsettled(&self, seq: StreamSeq) -> bool {
        seq <= self.delivered.seq && (self.pending.get(seq).is_some() || self.exhausted.contains(&seq))
    }

    #[inline]
    fn note_change(&mut self, seq: StreamSeq) {
        if seq <= self.logged_until {
            self.changed.push(seq);
        }
    }

    /// Records a delivery. `earlier` is the message's entry if it is being delivered again.
    #[inline]
    pub fn deliver(&mut self, time_of_day: Timestamp, seq: StreamSeq, earlier: Option<Unacked>, needs_ack: bool) {
        let consumer_seq = ConsumerSeq(self.delivered.consumer_seq.0 + 1);
        self.delivered = Mark { consumer_seq, seq: seq.max(self.delivered.seq), active_at: time_of_day };
        match earlier {
            Some(it) => self.replace(Unacked::new(seq, it.consumer_seq, it.deliveries.saturating_add(1), time_of_day)),
            None if needs_ack => self.replace(Unacked::new(seq, consumer_seq, 1, time_of_day)),
            None => self.floor = Mark { active_at: Timestamp::ZERO, ..self.delivered },
        }
    }

    #[inline]
    pub fn replace(&mut self, unacked: Unacked) {
        self.pending.put(unacked);
        self.note_change(unacked.seq);
    }

    pub fn make_due(&mut self, seq: StreamSeq) {
        self.pending.make_due(seq);
        self.note_change(seq);
    }

    /// Stops waiting for a message's ack. Returns the message's entry if it was pending.
    #[inline]
    pub fn settle(&mut self, seq: StreamSeq) -> Option<Unacked> {
        let was_oldest = self.pending.oldest().is_some_and(|oldest| oldest.seq == seq);
        let settled = self.pending.remove(seq);
        if settled.is_some() || self.exhausted.remove(&seq) {
            self.note_change(seq);
        }
        if let Some(next) = self.subject_queues.as_mut().and_then(|queues| queues.remove_pending(seq)) {
            self.pending.queue(next);
        }
        if was_oldest {
            self.raise_floor();
        }
        settled
    }

    #[inline]
    fn raise_floor(&mut self) {
        (self.floor.consumer_seq, self.floor.seq) = match self.pending.oldest() {
            Some(oldest) => (ConsumerSeq(oldest.consumer_seq.0.saturating_sub(1)), oldest.seq.previous()),
            None => (self.delivered.consumer_seq, self.delivered.seq),
        };
        let held_from =
            self.subject_queues.as_ref().and_then(|queues| queues.held_from()).filter(|&from| from <= self.floor.seq);
        self.floor.seq = held_from.map_or(self.floor.seq, StreamSeq::previous);
        self.is_floor_loose = held_from.is_some();
    }

    /// Makes the floor exact, where held messages bear on it.
    pub fn tighten_floor(&mut self, store: &Store) -> Result<(), Wait> {
        if self.is_floor_loose {
            self.subject_queues.iter_mut().try_for_each(|queues| queues.tighten(store))?;
            self.raise_floor();
        }
        // The oldest message need not be the one that was delivered first.
        if self.subject_queues.is_some()
            && let Some(first) = self.pending.iter_from(StreamSeq::NONE).map(|it| it.consumer_seq.0).min()
        {
            self.floor.consumer_seq = ConsumerSeq(first.saturating_sub(1));
        }
        Ok(())
    }

    pub fn exhaust(&mut self, seq: StreamSeq) {
        self.settle(seq);
        if self.exhausted.insert(seq) {
            self.note_change(seq);
        }
    }

    /// Moves past messages that a purge has removed, which is all those before `first`. Returns whether it moved.
    pub fn skip_to(&mut self, first: StreamSeq) -> bool {
        let has_remains = self.oldest_unsettled().is_some() || self.dead_letters.is_some();
        let moves = self.delivered.seq.next() < first || self.delivered.seq < first && has_remains;
        if moves {
            self.pending = Pending::default();
            self.dead_letters = None;
            self.is_reset = true;
            self.subject_queues.iter_mut().for_each(|queues| queues.forget_pending());
            self.exhausted.clear();
            self.delivered.seq = first.previous();
            self.raise_floor();
        }
        moves
    }

    /// Moves the times at which the waits for acks began.
    pub fn shift_waits(&mut self, by: Nanos) {
        self.pending.shift_waits(by);
        self.is_reset |= self.pending.len() > 0;
    }

    pub fn shrink(&mut self) {
        self.pending.shrink();
        self.changed.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn at_the_limit_of_messages_out_of_deliveries_none_is_forgotten_and_an_ack_makes_room() {
        let (limit, mut progress) = (EXHAUSTED_MAX as u64, Progress::starting_at(StreamSeq(EXHAUSTED_MAX as u64 + 1)));
        progress.exhausted = (2..=limit).map(StreamSeq).collect();
        assert!(!progress.has_given_up_too_many());
        progress.deliver(Timestamp(1), StreamSeq(limit + 1), None, true);
        progress.exhaust(StreamSeq(limit + 1));
        progress.exhaust(StreamSeq(1));
        assert!(progress.has_given_up_too_many() && progress.is_unsettled(StreamSeq(1)));
        progress.settle(StreamSeq(1));
        progress.settle(StreamSeq(2));
        assert!(!progress.has_given_up_too_many());
    }
}
