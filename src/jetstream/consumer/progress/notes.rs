//! Progress as the log has it. Each note leaves it as it was at one moment, with its subject queues and its dead letters.

use super::{Mark, Progress};
use crate::base::ids::{ConsumerSeq, StreamSeq};
use crate::base::time::Timestamp;
use crate::jetstream::consumer::Unacked;
use crate::store::{Put, Reader};

/// The bits of a note's first number.
const IS_WHOLE: u64 = 1;
const HAS_SUBJECT_QUEUES: u64 = 2;
const HAS_DEAD_LETTERS: u64 = 4;
/// Set in every note since format 3.
const MARKS_DELAYS: u64 = 8;

/// How a note says what became of a message. Any other number is twice its deliveries, plus 1 if a nak has delayed it.
/// Without [`MARKS_DELAYS`] it is its deliveries plus 1.
const SETTLED: u64 = 0;
const EXHAUSTED: u64 = 1;

impl Progress {
    /// Whether the notes of this progress may have subject queues or dead letters.
    pub fn is_extended(&self) -> bool {
        self.subject_queues.is_some() || self.dead_letters.is_some()
    }

    pub fn has_changed(&self) -> bool {
        self.is_reset
            || !self.changed.is_empty()
            || self.delivered.seq > self.logged_until
            || self.subject_queues.as_ref().is_some_and(|queues| queues.has_changed())
            || self.dead_letters.as_ref().is_some_and(|letters| letters.has_changed())
    }

    /// Call once the changes so far have been logged, or need not be.
    pub fn mark_logged(&mut self) {
        (self.logged_until, self.is_reset) = (self.delivered.seq, false);
        self.changed.clear();
        self.subject_queues.iter_mut().for_each(|queues| queues.mark_logged());
        self.subject_queues.take_if(|queues| queues.is_spent());
        self.dead_letters.iter_mut().for_each(|letters| letters.mark_logged());
        self.dead_letters.take_if(|letters| letters.len() == 0);
    }

    /// Appends the whole progress, or else the changes since `mark_logged`.
    pub fn write(&self, out: &mut Vec<u8>, is_whole: bool) {
        let is_whole = is_whole || self.is_reset;
        let bits = [
            (is_whole, IS_WHOLE),
            (self.subject_queues.is_some(), HAS_SUBJECT_QUEUES),
            (self.dead_letters.is_some(), HAS_DEAD_LETTERS),
        ];
        out.put(MARKS_DELAYS + bits.into_iter().filter_map(|(is_set, bit)| is_set.then_some(bit)).sum::<u64>());
        for Mark { consumer_seq, seq, active_at } in [self.delivered, self.floor] {
            out.put(consumer_seq.0);
            out.put(seq.0);
            out.put_signed(active_at.0);
        }
        self.subject_queues.iter().for_each(|queues| queues.write(out, is_whole));
        self.dead_letters.iter().for_each(|letters| letters.write(out, is_whole));
        let (changed, from) =
            if is_whole { (&[][..], StreamSeq::NONE) } else { (&self.changed[..], self.logged_until.next()) };
        let new = self.pending.iter_from(from).map(|it| it.seq).chain(self.exhausted.range(from..).copied());
        let mut last = Unacked::new(StreamSeq::NONE, ConsumerSeq(0), 0, Timestamp::ZERO);
        for seq in changed.iter().copied().chain(new) {
            out.put_signed(seq.0.wrapping_sub(std::mem::replace(&mut last.seq, seq).0) as i64);
            let Some(unacked) = self.pending.get(seq) else {
                out.put(if self.exhausted.contains(&seq) { EXHAUSTED } else { SETTLED });
                continue;
            };
            // One that is due has waited since the epoch.
            let since = if unacked.is_due() { Timestamp::ZERO } else { unacked.since };
            out.put(2 * u64::from(unacked.deliveries) + u64::from(unacked.is_delayed()));
            out.put_signed(unacked.consumer_seq.0.wrapping_sub(last.consumer_seq.0) as i64);
            out.put_signed(since.0.wrapping_sub(last.since.0));
            (last.consumer_seq, last.since) = (unacked.consumer_seq, since);
        }
    }

    /// Applies what `write` wrote.
    pub fn read(&mut self, note: &mut Reader<'_>) -> Option<()> {
        let bits =
            note.number().filter(|&bits| bits <= IS_WHOLE | HAS_SUBJECT_QUEUES | HAS_DEAD_LETTERS | MARKS_DELAYS)?;
        if bits & IS_WHOLE != 0 {
            *self = Self::default();
        }
        for mark in [&mut self.delivered, &mut self.floor] {
            *mark = Mark {
                consumer_seq: ConsumerSeq(note.number()?),
                seq: StreamSeq(note.number()?),
                active_at: Timestamp(note.signed()?),
            };
        }
        if bits & HAS_SUBJECT_QUEUES != 0 {
            self.subject_queues.get_or_insert_default().read(note)?;
            self.is_floor_loose = true;
        }
        if bits & HAS_DEAD_LETTERS != 0 {
            self.dead_letters.get_or_insert_default().read(note)?;
        }
        let mut last = Unacked::new(StreamSeq::NONE, ConsumerSeq(0), 0, Timestamp::ZERO);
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
                    let (deliveries, is_delayed) =
                        if bits & MARKS_DELAYS != 0 { (fate / 2, fate % 2 == 1) } else { (fate - 1, false) };
                    last.deliveries = deliveries.try_into().ok()?;
                    last.consumer_seq.0 = last.consumer_seq.0.wrapping_add_signed(note.signed()?);
                    last.since.0 = last.since.0.wrapping_add(note.signed()?);
                    self.pending.put(last.waiting(last.since, is_delayed));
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
    use crate::jetstream::api::consumer::dead_letter::Cause;
    use crate::jetstream::consumer::dead_letters::DeadLetter;

    /// What a restart must bring back.
    fn essence(progress: &Progress) -> impl PartialEq + std::fmt::Debug {
        let pending = progress.pending.iter_from(StreamSeq::NONE);
        let pending: Vec<_> = pending
            .map(|it| {
                (
                    it.seq,
                    it.consumer_seq,
                    it.deliveries,
                    it.is_delayed(),
                    if it.is_due() { Timestamp::ZERO } else { it.since },
                )
            })
            .collect();
        assert_eq!(pending.len(), progress.pending.len());
        let letters = progress.dead_letters().into_iter();
        let letters = letters.flat_map(|all| all.seqs_from(StreamSeq::NONE).map(|seq| (seq, all.get(seq).cloned())));
        (progress.delivered, progress.floor, pending, progress.exhausted.clone(), letters.collect::<Vec<_>>())
    }

    #[test]
    fn its_notes_bring_it_back_whenever_they_are_taken() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut live, mut replayed) = (Progress::starting_at(StreamSeq(3)), Progress::default());
            for now in (1..600).map(Timestamp) {
                let some = StreamSeq(live.delivered.seq.0.saturating_sub(rng.u64(..40)));
                match rng.u8(..100) {
                    0..35 => live.deliver(now, live.delivered.seq.plus(rng.u64(1..3)), None, true),
                    35..70 => _ = live.settle(some),
                    70..80 => live.make_due(some),
                    80..88 => live.next_due().into_iter().for_each(|it| live.deliver(now, it.seq, Some(it), true)),
                    88..91 if live.pending.get(some).is_some() => live.exhaust(some),
                    92 | 93 if live.settle(some).is_some() => {
                        let cause = if rng.bool() { Cause::MaxDeliver } else { Cause::terminated(b"why") };
                        live.owe_dead_letter(some, DeadLetter { deliveries: rng.u32(1..9), cause });
                    }
                    96 => {
                        live.pending.get(some).copied().into_iter().for_each(|it| live.replace(it.waiting(now, true)))
                    }
                    94 => _ = live.cancel_dead_letter(some),
                    95 => live.give_up_dead_letter(some),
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
