//! A time for each of some messages, found by sequence or soonest first.
//!
//! An entry takes 16 bytes, and under 40 where removals have thinned its neighbours. A snapshot costs a pointer per
//! chunk: chunks are shared, and copied when they next change.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, Timestamp};

const CHUNK_ENTRIES_MAX: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Due {
    pub seq: StreamSeq,
    pub at: Timestamp,
}

/// One deadline or more, in order of sequence.
pub type Entries = Arc<Vec<Due>>;

struct Chunk {
    entries: Entries,
    soonest: Timestamp,
}

#[derive(Default)]
pub struct Deadlines {
    /// A chunk's entries lie from its key up to the next.
    chunks: BTreeMap<StreamSeq, Chunk>,
    by_time: BTreeSet<(Timestamp, StreamSeq)>,
    len: usize,
}

fn place_of(entries: &[Due], seq: StreamSeq) -> Result<usize, usize> {
    entries.binary_search_by_key(&seq, |due| due.seq)
}

impl Deadlines {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn get(&self, seq: StreamSeq) -> Option<Timestamp> {
        let entries = &self.chunks.range(..=seq).next_back()?.1.entries;
        place_of(entries, seq).ok().map(|place| entries[place].at)
    }

    #[inline]
    pub fn soonest(&self) -> Option<Timestamp> {
        self.by_time.first().map(|&(at, _)| at)
    }

    /// The soonest entry, if its time has come. Of equals, it is the one with the lowest sequence.
    #[inline]
    pub fn first_due(&self, now: Timestamp) -> Option<Due> {
        let (at, key) = self.by_time.first().filter(|(at, _)| *at <= now)?;
        self.chunks[key].entries.iter().find(|due| due.at == *at).copied()
    }

    /// The lowest sequence at or after `from`.
    pub fn first_from(&self, from: StreamSeq) -> Option<StreamSeq> {
        let chunks = self.chunks.range(..=from).next_back().into_iter().chain(self.chunks.range(from..));
        let first_in = |entries: &[Due]| entries.get(entries.partition_point(|due| due.seq < from)).map(|due| due.seq);
        chunks.into_iter().find_map(|(_, chunk)| first_in(&chunk.entries))
    }

    /// A new sequence should be beyond all the others.
    pub fn set(&mut self, due: Due) {
        let found = self.chunks.range_mut(..=due.seq).next_back();
        match found.map(|(&key, chunk)| (key, place_of(&chunk.entries, due.seq), chunk)) {
            Some((key, Ok(place), chunk)) => {
                Arc::make_mut(&mut chunk.entries)[place] = due;
                return self.retime(key);
            }
            Some((key, Err(place), chunk)) if place < CHUNK_ENTRIES_MAX || place < chunk.entries.len() => {
                Arc::make_mut(&mut chunk.entries).insert(place, due);
                if due.at < chunk.soonest {
                    self.retime(key);
                }
            }
            _ => {
                self.chunks.insert(due.seq, Chunk { entries: Arc::new(vec![due]), soonest: due.at });
                self.by_time.insert((due.at, due.seq));
            }
        }
        self.len += 1;
    }

    /// Moves every time but the highest, which means never.
    pub fn shift(&mut self, by: Nanos) {
        let shift = |at: &mut Timestamp| *at = if *at == Timestamp::MAX { *at } else { at.saturating_add(by) };
        for chunk in self.chunks.values_mut() {
            Arc::make_mut(&mut chunk.entries).iter_mut().for_each(|due| shift(&mut due.at));
            shift(&mut chunk.soonest);
        }
        self.by_time = self.chunks.iter().map(|(&key, chunk)| (chunk.soonest, key)).collect();
    }

    pub fn remove(&mut self, seq: StreamSeq) {
        let Some((&key, chunk)) = self.chunks.range_mut(..=seq).next_back() else { return };
        let Ok(place) = place_of(&chunk.entries, seq) else { return };
        let entries = Arc::make_mut(&mut chunk.entries);
        let (removed, left) = (entries.remove(place), entries.len());
        self.len -= 1;
        if left == 0 {
            return drop(self.take_chunk(key));
        }
        if entries.capacity() > 2 * left.max(4) {
            entries.shrink_to(left + left / 2);
        }
        if removed.at == chunk.soonest {
            self.retime(key);
        }
        if left < CHUNK_ENTRIES_MAX / 2 {
            self.join_a_neighbour(key, CHUNK_ENTRIES_MAX / 2 - left);
        }
    }

    fn join_a_neighbour(&mut self, key: StreamSeq, room: usize) {
        let fitting = |(&key, chunk): (&StreamSeq, &Chunk)| (chunk.entries.len() <= room).then_some(key);
        let before = self.chunks.range(..key).next_back().and_then(fitting);
        let after = || self.chunks.range((Excluded(key), Unbounded)).next().and_then(fitting);
        let Some(other) = before.or_else(after) else { return };
        let (kept, later) = (key.min(other), self.take_chunk(key.max(other)));
        let entries = Arc::make_mut(&mut self.chunks.get_mut(&kept).expect("it was just seen").entries);
        entries.reserve_exact(later.len());
        entries.extend_from_slice(&later);
        self.retime(kept);
    }

    fn take_chunk(&mut self, key: StreamSeq) -> Entries {
        let Chunk { entries, soonest } = self.chunks.remove(&key).expect("it was just seen");
        self.by_time.remove(&(soonest, key));
        entries
    }

    fn retime(&mut self, key: StreamSeq) {
        let chunk = self.chunks.get_mut(&key).expect("it was just seen");
        let soonest = chunk.entries.iter().fold(Timestamp::MAX, |soonest, due| soonest.min(due.at));
        if soonest != chunk.soonest {
            self.by_time.insert((soonest, key));
            self.by_time.remove(&(std::mem::replace(&mut chunk.soonest, soonest), key));
        }
    }

    pub fn snapshot(&self) -> Vec<Entries> {
        self.chunks.values().map(|chunk| Arc::clone(&chunk.entries)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_map_and_stays_small() {
        for seed in 0..3 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut deadlines, mut model) = (Deadlines::default(), BTreeMap::new());
            let mut seqs: Vec<_> = (1..1500).map(|number| StreamSeq(2 * number)).collect();
            for &seq in &seqs {
                deadlines.set(Due { seq, at: *model.entry(seq).or_insert(Timestamp(rng.i64(0..500))) });
            }
            let (snapshot, before) = (deadlines.snapshot(), model.clone());
            rng.shuffle(&mut seqs);
            while let Some(seq) = seqs.pop() {
                deadlines.remove(seq.next());
                deadlines.remove(seq);
                model.remove(&seq);
                if let Some(&seq) = rng.choice(&seqs) {
                    model.insert(seq, Timestamp(rng.i64(0..500)));
                    deadlines.set(Due { seq, at: model[&seq] });
                    assert_eq!(deadlines.get(seq), Some(model[&seq]), "seed {seed}");
                }
                assert_eq!((deadlines.get(seq), deadlines.len()), (None, model.len()), "seed {seed}");
                assert_eq!(deadlines.first_from(seq), model.range(seq..).next().map(|(&seq, _)| seq), "seed {seed}");
                if seqs.len() % 16 == 0 {
                    let soonest = model.iter().map(|(&seq, &at)| Due { seq, at }).min_by_key(|due| due.at);
                    assert_eq!(deadlines.first_due(Timestamp(500)), soonest, "seed {seed}");
                    let bytes: usize = deadlines.chunks.values().map(|it| 16 * it.entries.capacity() + 160).sum();
                    assert!(bytes <= 40 * model.len() + 1024, "seed {seed}: {bytes} for {}", model.len());
                }
            }
            assert!(snapshot.iter().flat_map(|entries| entries.iter().map(|due| (due.seq, due.at))).eq(before));
        }
    }
}
