//! A set of sequences that takes about a bit for each where they lie close together.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::base::ids::StreamSeq;

#[derive(Default)]
pub struct SeqSet {
    /// Bitmaps, keyed by the sequence of their lowest bit divided by 64. No stored bitmap is 0.
    words: BTreeMap<u64, u64>,
}

/// The bits of word `index` that lie in `run`. The run must overlap the word.
fn mask(index: u64, run: &RangeInclusive<u64>) -> u64 {
    let low = run.start().saturating_sub(index * 64);
    let high = (run.end() - index * 64).min(63);
    (u64::MAX << low) & (u64::MAX >> (63 - high))
}

impl SeqSet {
    pub fn insert(&mut self, seq: StreamSeq) {
        *self.words.entry(seq.0 / 64).or_default() |= 1 << (seq.0 % 64);
    }

    pub fn contains(&self, seq: StreamSeq) -> bool {
        self.words.get(&(seq.0 / 64)).is_some_and(|word| word >> (seq.0 % 64) & 1 != 0)
    }

    /// Removes a sequence, and returns whether it was in the set.
    pub fn remove(&mut self, seq: StreamSeq) -> bool {
        let was_there = self.contains(seq);
        self.remove_run(seq.0..=seq.0);
        was_there
    }

    /// Removes a run of sequences. The cost depends on how many of them are in the set, not on the run's length.
    pub fn remove_run(&mut self, run: RangeInclusive<u64>) {
        let mut from = run.start() / 64;
        while !run.is_empty()
            && from <= run.end() / 64
            && let Some((&index, word)) = self.words.range_mut(from..=run.end() / 64).next()
        {
            *word &= !mask(index, &run);
            if *word == 0 {
                self.words.remove(&index);
            }
            from = index + 1;
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = StreamSeq> {
        let seqs = |(&index, &word): (&u64, &u64)| {
            (0..64).filter(move |bit| word >> bit & 1 != 0).map(move |bit| StreamSeq(index * 64 + bit))
        };
        self.words.iter().flat_map(seqs)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set() {
        let (mut rng, mut set, mut model) = (fastrand::Rng::with_seed(1), SeqSet::default(), BTreeSet::new());
        for _ in 0..2000 {
            let (seq, end) = (rng.u64(..300), rng.u64(..300));
            match rng.u8(..20) {
                0 => {
                    set.remove_run(seq..=end);
                    model.retain(|it| !(seq..=end).contains(it));
                }
                1..5 => assert_eq!(set.remove(StreamSeq(seq)), model.remove(&seq)),
                _ => {
                    set.insert(StreamSeq(seq));
                    model.insert(seq);
                }
            }
            assert!(set.iter().map(|it| it.0).eq(model.iter().copied()));
        }
        set.remove_run(0..=u64::MAX);
        assert!(set.words.is_empty());
    }
}
