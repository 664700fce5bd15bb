//! How far a consumer has come: the part of it that survives a restart.
//!
//! It is logged as changes. A message that is delivered and acknowledged between two notes is in neither.

mod notes;

use std::collections::BTreeSet;

use super::dead_letters::{LETTERS_MAX, Letter, Letters};
use super::lanes::Lanes;
use super::pending::{Pending, Unacked};
use crate::base::ids::{ConsumerSeq, StreamSeq};
use crate::base::time::{Nanos, Timestamp};
use crate::store::{Filter, Store, Wait};

/// A consumer delivers nothing new while this many of its messages are out of deliveries.
const EXHAUSTED_MAX: usize = 1 << 20;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Mark {
    pub consumer_seq: ConsumerSeq,
    pub seq: StreamSeq,
    /// 0 for never.
    pub active_at: Timestamp,
}

#[derive(Default)]
pub struct Progress {
    pub delivered: Mark,
    pub floor: Mark,
    pending: Pending,
    /// They take no place among the pending, but a stream keeps them until they are acknowledged.
    exhausted: BTreeSet<StreamSeq>,
    /// What it holds back, if it limits each subject. The messages up to `delivered` that are not held have gone out.
    pub lanes: Option<Box<Lanes>>,
    /// A held message may be further from the floor than its lane's position was.
    is_floor_loose: bool,
    /// None of them is for a pending message.
    letters: Option<Box<Letters>>,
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

    #[inline]
    pub fn next_due(&mut self) -> Option<Unacked> {
        loop {
            let due = self.pending.next_due()?;
            if !self.lanes.as_ref().is_some_and(|lanes| lanes.is_beyond_limit(due.seq)) {
                return Some(due);
            }
            self.pending.set_next_aside();
        }
    }

    /// Starts anew, but for the letters that it owes of earlier messages.
    pub fn restart_at(&mut self, seq: StreamSeq) {
        let mut letters = self.letters.take();
        if let Some(letters) = &mut letters {
            letters.seqs_from(seq).collect::<Vec<_>>().into_iter().for_each(|again| _ = letters.remove(again));
        }
        *self = Self { letters, is_reset: true, ..Self::starting_at(seq) };
    }

    /// See [`Lanes::begin_recount`].
    pub fn begin_recount(&mut self, per_subject_max: Option<usize>, filter: &Filter) {
        if per_subject_max.is_some() || self.lanes.is_some() {
            self.lanes.get_or_insert_default().begin_recount(per_subject_max, filter);
            self.pending.queue_all();
        }
    }

    pub fn letters(&self) -> Option<&Letters> {
        self.letters.as_deref()
    }

    #[inline]
    pub fn owes(&self, seq: StreamSeq) -> bool {
        self.letters.as_ref().is_some_and(|letters| letters.get(seq).is_some())
    }

    pub fn owe(&mut self, seq: StreamSeq, letter: Letter) {
        self.letters.get_or_insert_default().insert(seq, letter);
    }

    /// Whether it remembers as many messages that it will not deliver again as it may. Those pending can add to them.
    #[inline]
    pub fn has_given_up_too_many(&self) -> bool {
        self.exhausted.len() >= EXHAUSTED_MAX || self.letters().is_some_and(|letters| letters.len() >= LETTERS_MAX)
    }

    /// Returns whether it was owed.
    #[inline]
    pub fn cancel_letter(&mut self, seq: StreamSeq) -> bool {
        self.letters.as_mut().is_some_and(|letters| letters.remove(seq))
    }

    /// For a message that the stream does not have any more.
    pub fn forget(&mut self, seq: StreamSeq) {
        self.cancel_letter(seq);
        self.settle(seq);
    }

    /// The first message from `seq` on that is unsettled, or for which a letter is owed.
    pub fn first_open_from(&self, seq: StreamSeq) -> Option<StreamSeq> {
        let owed = self.letters().and_then(|letters| letters.seqs_from(seq).next());
        [self.pending.first_from(seq), self.exhausted.range(seq..).next().copied(), owed].into_iter().flatten().min()
    }

    /// Its message stays, as one that is out of deliveries does.
    pub fn give_up_letter(&mut self, seq: StreamSeq) {
        if self.cancel_letter(seq) && seq <= self.delivered.seq {
            self.exhaust(seq);
        }
    }

    pub fn give_up_letters(&mut self) {
        while let Some(seq) = self.letters().and_then(|letters| letters.seqs_from(StreamSeq::NONE).next()) {
            self.give_up_letter(seq);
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

    /// `earlier` is the message's entry if it is being delivered again.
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

    /// Returns its entry if it was pending.
    #[inline]
    pub fn settle(&mut self, seq: StreamSeq) -> Option<Unacked> {
        let was_oldest = self.pending.oldest().is_some_and(|oldest| oldest.seq == seq);
        let settled = self.pending.remove(seq);
        if settled.is_some() || self.exhausted.remove(&seq) {
            self.note_change(seq);
        }
        if let Some(next) = self.lanes.as_mut().and_then(|lanes| lanes.remove_pending(seq)) {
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
        let held_from = self.lanes.as_ref().and_then(|lanes| lanes.held_from()).filter(|&from| from <= self.floor.seq);
        self.floor.seq = held_from.map_or(self.floor.seq, StreamSeq::previous);
        self.is_floor_loose = held_from.is_some();
    }

    /// Makes the floor exact, where held messages bear on it.
    pub fn tighten_floor(&mut self, store: &Store) -> Result<(), Wait> {
        if self.is_floor_loose {
            self.lanes.iter_mut().try_for_each(|lanes| lanes.tighten(store))?;
            self.raise_floor();
        }
        // The oldest message need not be the one that was delivered first.
        if self.lanes.is_some()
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
        let has_remains = self.oldest_unsettled().is_some() || self.letters.is_some();
        let moves = self.delivered.seq.next() < first || self.delivered.seq < first && has_remains;
        if moves {
            (self.pending, self.letters, self.is_reset) = (Pending::default(), None, true);
            self.lanes.iter_mut().for_each(|lanes| lanes.forget_pending());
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
