//! Stores subjects by id. A vacant slot takes almost no memory, however scattered the remaining subjects are.
//!
//! A snapshot costs a pointer per 256 slots: chunks are shared, and copied when they next change.

use std::collections::BTreeSet;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::base::ids::StreamSeq;
use crate::store::index::ALLOCATION_OVERHEAD_BYTES;
pub use crate::store::record::SubjectId;

const GROUP_SLOTS: usize = u64::BITS as usize;
const CHUNK_GROUPS: usize = 4;
const CHUNK_SLOTS: usize = CHUNK_GROUPS * GROUP_SLOTS;

impl SubjectId {
    /// Returns the id's chunk, its group within that chunk, and its bit within that group.
    #[inline]
    fn address(self) -> (usize, usize, u64) {
        let id = self.0 as usize;
        (id / CHUNK_SLOTS, id % CHUNK_SLOTS / GROUP_SLOTS, 1 << (id % GROUP_SLOTS))
    }
}

#[derive(Debug, Clone, Default)]
pub struct Subject {
    pub text: SmallVec<[u8; 24]>,
    pub count: u64,
    /// The subject's messages lie between `first` and `last`. Both are only bounds: a removal leaves them loose, and a
    /// search tightens them.
    pub first: StreamSeq,
    pub last: StreamSeq,
}

#[derive(Clone, Default)]
struct Group {
    /// A bit for each slot that has a subject.
    taken: u64,
    subjects: Vec<Subject>,
}

impl Group {
    /// The position in `subjects` that the slot with this bit has, or would have.
    #[inline]
    fn place(&self, bit: u64) -> usize {
        let place = if self.taken == u64::MAX { bit.trailing_zeros() } else { (self.taken & (bit - 1)).count_ones() };
        place as usize
    }

    #[inline]
    fn find(&self, bit: u64) -> Option<usize> {
        (self.taken & bit != 0).then(|| self.place(bit))
    }
}

type Chunk = [Group; CHUNK_GROUPS];

/// All the slots. Cloning this takes a snapshot.
#[derive(Clone, Default)]
pub struct Chunks {
    chunks: Vec<Option<Arc<Chunk>>>,
    slots: u32,
}

impl Chunks {
    /// The number of slots. Every id is below it.
    pub fn slots(&self) -> u32 {
        self.slots
    }

    #[inline]
    pub fn get(&self, id: SubjectId) -> Option<&Subject> {
        let (chunk, group, bit) = id.address();
        let group = &self.chunks.get(chunk)?.as_ref()?[group];
        group.subjects.get(group.find(bit)?)
    }

    #[inline]
    pub fn text(&self, id: SubjectId) -> &[u8] {
        self.get(id).map_or(&[], |subject| &subject.text)
    }

    /// Skips vacant slots from `from` on. It looks at only one group, so the slot that it returns may be vacant too.
    pub fn skip_vacant(&self, from: SubjectId) -> SubjectId {
        let (chunk, group, bit) = from.address();
        let (taken, step) = match self.chunks.get(chunk) {
            Some(Some(chunk)) => (chunk[group].taken & !(bit - 1), GROUP_SLOTS as u32),
            _ => (0, CHUNK_SLOTS as u32),
        };
        SubjectId(from.0 / step * step + if taken == 0 { step } else { taken.trailing_zeros() })
    }
}

#[derive(Default)]
pub struct Slots {
    all: Chunks,
    /// The chunks that have a vacant slot.
    with_room: BTreeSet<usize>,
    /// The chunk and group that took the last subject. They keep their memory, so that a subject which comes and goes
    /// allocates nothing.
    filling: (usize, usize),
    chunks_held: usize,
    subjects_capacity: usize,
}

impl Slots {
    #[inline]
    pub fn all(&self) -> &Chunks {
        &self.all
    }

    #[inline]
    pub fn get_mut(&mut self, id: SubjectId) -> Option<&mut Subject> {
        let (chunk, group, bit) = id.address();
        let group = &mut unshare(self.all.chunks.get_mut(chunk)?.as_mut()?, &mut self.subjects_capacity)[group];
        let place = group.find(bit)?;
        group.subjects.get_mut(place)
    }

    /// Returns the lowest vacant id. Using that first lets the later chunks of a stream that has shrunk empty out.
    pub fn lowest_vacant(&self) -> SubjectId {
        let Some(&chunk) = self.with_room.first() else { return SubjectId(self.all.slots) };
        let groups = self.all.chunks[chunk].iter().flat_map(|chunk| chunk.iter()).enumerate();
        let mut vacant = groups.filter(|(_, group)| group.taken != u64::MAX);
        let slot =
            vacant.next().map_or(0, |(number, group)| number * GROUP_SLOTS + group.taken.trailing_ones() as usize);
        SubjectId((chunk * CHUNK_SLOTS + slot) as u32)
    }

    /// Makes sure that the slot exists.
    pub fn grow_to(&mut self, id: SubjectId) {
        self.all.slots = self.all.slots.max(id.0 + 1);
        while self.all.chunks.len() <= id.address().0 {
            self.with_room.insert(self.all.chunks.len());
            self.all.chunks.push(None);
        }
    }

    /// The slot must be vacant.
    pub fn insert(&mut self, id: SubjectId, subject: Subject) {
        self.grow_to(id);
        let (chunk_number, group_number, bit) = id.address();
        let chunk = &mut self.all.chunks[chunk_number];
        self.chunks_held += usize::from(chunk.is_none());
        let chunk = unshare(chunk.get_or_insert_default(), &mut self.subjects_capacity);
        let group = &mut chunk[group_number];
        assert!(group.find(bit).is_none(), "the slot is vacant");
        self.subjects_capacity -= group.subjects.capacity();
        if group.subjects.len() == group.subjects.capacity() {
            let len = group.subjects.len();
            group.subjects.reserve_exact(len.max(4).min(GROUP_SLOTS - len));
        }
        self.subjects_capacity += group.subjects.capacity();
        group.subjects.insert(group.place(bit), subject);
        group.taken |= bit;
        if chunk.iter().all(|group| group.taken == u64::MAX) {
            self.with_room.remove(&chunk_number);
        }
        self.filling = (chunk_number, group_number);
    }

    pub fn remove(&mut self, id: SubjectId) -> Option<Subject> {
        let (chunk_number, group_number, bit) = id.address();
        let chunk = unshare(self.all.chunks.get_mut(chunk_number)?.as_mut()?, &mut self.subjects_capacity);
        let was_full = chunk.iter().all(|group| group.taken == u64::MAX);
        let group = &mut chunk[group_number];
        let subject = group.subjects.remove(group.find(bit)?);
        group.taken &= !bit;
        if was_full {
            self.with_room.insert(chunk_number);
        }
        let (len, capacity) = (group.subjects.len(), group.subjects.capacity());
        if self.filling != (chunk_number, group_number) && capacity > len + len / 8 {
            group.subjects.shrink_to_fit();
            self.subjects_capacity -= capacity - group.subjects.capacity();
        }
        if self.filling.0 != chunk_number && chunk.iter().all(|group| group.taken == 0) {
            self.subjects_capacity -= capacity_of(chunk);
            self.chunks_held -= 1;
            self.all.chunks[chunk_number] = None;
        }
        Some(subject)
    }

    /// The memory use, not counting texts that are too long to be stored inline.
    pub fn memory_bytes(&self) -> usize {
        self.all.chunks.capacity() * size_of::<usize>()
            + self.chunks_held * (size_of::<Chunk>() + (CHUNK_GROUPS + 2) * ALLOCATION_OVERHEAD_BYTES)
            + self.subjects_capacity * size_of::<Subject>()
    }
}

fn capacity_of(chunk: &Chunk) -> usize {
    chunk.iter().map(|group| group.subjects.capacity()).sum()
}

/// Copies the chunk if a snapshot shares it. The copy has no spare capacity, so the running total is adjusted.
#[inline]
fn unshare<'a>(chunk: &'a mut Arc<Chunk>, subjects_capacity: &mut usize) -> &'a mut Chunk {
    if Arc::strong_count(chunk) > 1 {
        *subjects_capacity -= capacity_of(chunk);
        *chunk = Arc::new(Chunk::clone(chunk));
        *subjects_capacity += capacity_of(chunk);
    }
    Arc::make_mut(chunk)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn counts(chunks: &Chunks) -> BTreeMap<u32, u64> {
        let (mut counts, mut id) = (BTreeMap::new(), SubjectId(0));
        while id.0 < chunks.slots() {
            counts.extend(chunks.get(id).map(|subject| (id.0, subject.count)));
            id = chunks.skip_vacant(SubjectId(id.0 + 1));
        }
        counts
    }

    #[test]
    fn the_lowest_slot_is_reused_a_snapshot_stays_as_it_was_and_memory_goes_back() {
        let rng = &mut fastrand::Rng::with_seed(7);
        let (mut slots, mut expected) = (Slots::default(), BTreeMap::new());
        for (insertions, removals) in [(1500, 300), (200, 4000), (900, 100)] {
            let (snapshot, before) = (slots.all().clone(), expected.clone());
            for _ in 0..insertions {
                let (id, count) = (slots.lowest_vacant(), rng.u64(..));
                assert!(!expected.contains_key(&id.0) && expected.range(..id.0).count() == id.0 as usize);
                slots.insert(id, Subject::default());
                slots.get_mut(id).unwrap().count = count;
                expected.insert(id.0, count);
            }
            for id in std::iter::repeat_with(|| rng.u32(..1600)).take(removals) {
                assert_eq!(slots.remove(SubjectId(id)).map(|subject| subject.count), expected.remove(&id));
            }
            assert_eq!((counts(slots.all()), counts(&snapshot)), (expected.clone(), before));
        }
        expected.keys().for_each(|&id| drop(slots.remove(SubjectId(id))));
        assert!(slots.chunks_held <= 1 && slots.subjects_capacity <= GROUP_SLOTS);
    }
}
