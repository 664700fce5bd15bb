//! How far a consumer has come: the part of it that survives a restart.
//!
//! It is logged as changes. A message that is delivered and acknowledged between two notes is in neither.

use std::collections::BTreeSet;

use super::pending::{Pending, Unacked};
use crate::ids::{ConsumerSeq, StreamSeq};
use crate::store::{Nanos, Put, Reader};

/// Messages that ran out of deliveries and are remembered. Beyond it the oldest counts as acknowledged.
const EXHAUSTED_MAX: usize = 1 << 20;

/// How a note says what became of a message. A number from `DELIVERED` on is that many deliveries, less one.
const SETTLED: u64 = 0;
const EXHAUSTED: u64 = 1;
const DELIVERED: u64 = 2;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Mark {
    pub consumer_seq: ConsumerSeq,
    pub seq: StreamSeq,
    /// 0 for never.
    pub active_at: Nanos,
}

#[derive(Default)]
pub struct Progress {
    pub delivered: Mark,
    pub floor: Mark,
    pending: Pending,
    /// They take no place among the pending, but a stream keeps them until they are acknowledged.
    exhausted: BTreeSet<StreamSeq>,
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
        self.pending.next_due()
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
    pub fn deliver(&mut self, now: Nanos, seq: StreamSeq, earlier: Option<Unacked>, needs_ack: bool) {
        let consumer_seq = ConsumerSeq(self.delivered.consumer_seq.0 + 1);
        self.delivered = Mark { consumer_seq, seq: seq.max(self.delivered.seq), active_at: now };
        match earlier {
            Some(it) => self.replace(Unacked::new(seq, it.consumer_seq, it.deliveries.saturating_add(1), now)),
            None if needs_ack => self.pending.put(Unacked::new(seq, consumer_seq, 1, now)),
            None => self.floor = Mark { active_at: 0, ..self.delivered },
        }
    }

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
    }

    pub fn exhaust(&mut self, seq: StreamSeq) {
        self.settle(seq);
        self.exhausted.insert(seq);
        if let Some(&oldest) = self.exhausted.first().filter(|_| self.exhausted.len() > EXHAUSTED_MAX) {
            self.settle(oldest);
        }
    }

    /// Moves past messages that a purge has removed, which is all those before `first`. Returns whether it moved.
    pub fn skip_to(&mut self, first: StreamSeq) -> bool {
        let moves =
            self.delivered.seq.next() < first || self.delivered.seq < first && self.oldest_unsettled().is_some();
        if moves {
            (self.pending, self.is_reset) = (Pending::default(), true);
            self.exhausted.clear();
            self.delivered.seq = first.previous();
            self.raise_floor();
        }
        moves
    }

    pub fn has_changed(&self) -> bool {
        self.is_reset || !self.changed.is_empty() || self.delivered.seq > self.logged_until
    }

    pub fn shrink(&mut self) {
        self.pending.shrink();
        self.changed.shrink_to_fit();
    }

    /// Call once the changes so far have been logged, or need not be.
    pub fn mark_logged(&mut self) {
        (self.logged_until, self.is_reset) = (self.delivered.seq, false);
        self.changed.clear();
    }

    /// Appends all of it, or else the changes since `mark_logged`.
    pub fn write(&self, out: &mut Vec<u8>, is_whole: bool) {
        let is_whole = is_whole || self.is_reset;
        out.put(is_whole.into());
        for Mark { consumer_seq, seq, active_at } in [self.delivered, self.floor] {
            out.put(consumer_seq.0);
            out.put(seq.0);
            out.put_signed(active_at);
        }
        let (changed, from) =
            if is_whole { (&[][..], StreamSeq::NONE) } else { (&self.changed[..], self.logged_until.next()) };
        let new = self.pending.iter_from(from).map(|it| it.seq).chain(self.exhausted.range(from..).copied());
        let mut last = Unacked::new(StreamSeq::NONE, ConsumerSeq(0), 0, 0);
        for seq in changed.iter().copied().chain(new) {
            out.put_signed(seq.0.wrapping_sub(std::mem::replace(&mut last.seq, seq).0) as i64);
            let Some(unacked) = self.pending.get(seq) else {
                out.put(if self.exhausted.contains(&seq) { EXHAUSTED } else { SETTLED });
                continue;
            };
            // One that is due has waited since the epoch.
            let since = if unacked.is_due() { 0 } else { unacked.since };
            out.put(DELIVERED + u64::from(unacked.deliveries) - 1);
            out.put_signed(unacked.consumer_seq.0.wrapping_sub(last.consumer_seq.0) as i64);
            out.put_signed(since.wrapping_sub(last.since));
            (last.consumer_seq, last.since) = (unacked.consumer_seq, since);
        }
    }

    /// Applies what `write` wrote.
    pub fn read(&mut self, note: &mut Reader<'_>) -> Option<()> {
        if note.number()? != 0 {
            *self = Self::default();
        }
        for mark in [&mut self.delivered, &mut self.floor] {
            *mark = Mark {
                consumer_seq: ConsumerSeq(note.number()?),
                seq: StreamSeq(note.number()?),
                active_at: note.signed()?,
            };
        }
        let mut last = Unacked::new(StreamSeq::NONE, ConsumerSeq(0), 0, 0);
        while !note.is_empty() {
            last.seq.0 = last.seq.0.wrapping_add_signed(note.signed()?);
            match note.number()? {
                fate @ (SETTLED | EXHAUSTED) => {
                    self.pending.remove(last.seq);
                    _ = if fate == EXHAUSTED {
                        self.exhausted.insert(last.seq)
                    } else {
                        self.exhausted.remove(&last.seq)
                    };
                }
                fate => {
                    last.deliveries = (fate - DELIVERED + 1).try_into().ok()?;
                    last.consumer_seq.0 = last.consumer_seq.0.wrapping_add_signed(note.signed()?);
                    last.since = last.since.wrapping_add(note.signed()?);
                    self.pending.put(last);
                }
            }
        }
        self.mark_logged();
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a restart must bring back.
    fn essence(progress: &Progress) -> impl PartialEq + std::fmt::Debug {
        let pending = progress.pending.iter_from(StreamSeq::NONE);
        let pending: Vec<_> = pending
            .map(|it| (it.seq, it.consumer_seq, it.deliveries, if it.is_due() { 0 } else { it.since }))
            .collect();
        assert_eq!(pending.len(), progress.pending.len());
        (progress.delivered, progress.floor, pending, progress.exhausted.clone())
    }

    #[test]
    fn its_notes_bring_it_back_whenever_they_are_taken() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut live, mut replayed) = (Progress::starting_at(StreamSeq(3)), Progress::default());
            for now in 1..600 {
                let some = StreamSeq(live.delivered.seq.0.saturating_sub(rng.u64(..40)));
                match rng.u8(..100) {
                    0..35 => live.deliver(now, live.delivered.seq.plus(rng.u64(1..3)), None, true),
                    35..70 => _ = live.settle(some),
                    70..80 => live.make_due(some),
                    80..88 => live.next_due().into_iter().for_each(|it| live.deliver(now, it.seq, Some(it), true)),
                    88..91 if live.pending.get(some).is_some() => live.exhaust(some),
                    91 => _ = live.skip_to(live.delivered.seq.plus(rng.u64(1..3))),
                    _ => {
                        let mut note = Vec::new();
                        live.write(&mut note, rng.u8(..8) == 0);
                        live.mark_logged();
                        replayed.read(&mut Reader(&note)).unwrap();
                        assert_eq!(essence(&replayed), essence(&live), "seed {seed}");
                    }
                }
            }
        }
    }
}
