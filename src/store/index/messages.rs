//! Records which messages a stream holds, and where. It always keeps a few bits per message, and caches the entries of
//! blocks.
//!
//! A block is dropped with its last message, and a sealed segment with its last block, so a search never has to cross
//! an empty stretch.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;

use super::block::{BLOCK_ENTRIES_MAX, Block, Entry, place_from};
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::store::Wait;
use crate::store::disk::{SegmentId, Span};
use crate::store::index::recency::Recency;

/// How many blocks can be requested between two polls. A request beyond that is dropped, and its caller repeats it.
const WANTED_MAX: usize = 8;
/// A memory segment's approximate overhead besides its entries and records: its block, and its slots in the tables.
const MEMORY_SEGMENT_BYTES: usize = 1024;

#[derive(Debug, Clone)]
pub struct Segment {
    pub id: SegmentId,
    /// This segment has no message before this sequence, and earlier segments have none from it on.
    pub first_seq: StreamSeq,
    /// The size of the segment's file, before any compression.
    pub file_bytes: u64,
    /// The size of the records of the messages that have not been removed.
    pub live_bytes: u64,
    /// Shared with a checkpoint or a compaction that is under way.
    pub blocks: Arc<VecDeque<Block>>,
}

impl Segment {
    pub fn new(id: SegmentId, first_seq: StreamSeq, file_bytes: u64) -> Self {
        Self { id, first_seq, file_bytes, live_bytes: 0, blocks: Arc::default() }
    }

    /// Adds a closed block with these entries. There must be at least one.
    pub fn push_block(&mut self, entries: &[Entry], index: Span) {
        let mut block = Block::starting_with(&entries[0]);
        entries.iter().enumerate().for_each(|(place, entry)| block.add(entry, place));
        block.index = index;
        Arc::make_mut(&mut self.blocks).push_back(block);
    }
}

/// Names a block for as long as it exists.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BlockKey {
    pub segment: SegmentId,
    pub first_seq: StreamSeq,
}

/// A block's position in the [`MessageIndex`]. It is valid only until the store next changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct At {
    pub segment: usize,
    pub block: usize,
}

/// A message that a search has found. It is valid only until the store next changes.
#[derive(Debug, Clone, Copy)]
pub struct Found {
    pub entry: Entry,
    pub(in crate::store) at: At,
    pub(in crate::store) place: usize,
}

struct Resident {
    key: BlockKey,
    entries: Vec<Entry>,
}

pub struct MessageIndex {
    /// The segments, in sequence order. The last is the active one, which takes new messages and may be empty.
    pub segments: VecDeque<Segment>,
    /// Segments that have left `segments`, for the owner to dispose of.
    pub emptied: Vec<Segment>,
    /// The entries of the last block while that is open. Empty otherwise.
    open: Vec<Entry>,
    resident: Recency<Resident>,
    resident_by_key: HashMap<BlockKey, usize>,
    resident_bytes: usize,
    spare: Vec<Entry>,
    /// Where the last search ended. The next search usually ends in the same block.
    hint: Cell<At>,
    wanted: RefCell<Vec<BlockKey>>,
}

impl MessageIndex {
    pub fn new(segments: VecDeque<Segment>) -> Self {
        Self {
            segments,
            emptied: Vec::new(),
            open: Vec::new(),
            resident: Recency::default(),
            resident_by_key: HashMap::new(),
            resident_bytes: 0,
            spare: Vec::new(),
            hint: Cell::new(At { segment: 0, block: 0 }),
            wanted: RefCell::default(),
        }
    }

    pub fn active(&self) -> &Segment {
        self.segments.back().expect("the active segment stays")
    }

    pub fn active_mut(&mut self) -> &mut Segment {
        self.segments.back_mut().expect("the active segment stays")
    }

    pub fn open_entries(&self) -> &[Entry] {
        &self.open
    }

    /// Adds a message to the open block, or opens one. `place` skips ahead only where recovery lost a record.
    #[inline]
    pub fn add(&mut self, entry: Entry, place: usize) {
        if self.open.is_empty() {
            let mut block = Block::starting_with(&entry);
            let lowest = self.active().blocks.back().map_or(self.active().first_seq, |last| last.last_seq.next());
            block.first_seq = StreamSeq(entry.seq.0.saturating_sub(place as u64)).max(lowest).min(entry.seq);
            block.last_time = block.last_time.max(self.latest_time_in(self.segments.len()));
            Arc::make_mut(&mut self.active_mut().blocks).push_back(block);
        }
        let segment = self.segments.back_mut().expect("the active segment stays");
        let blocks = Arc::make_mut(&mut segment.blocks);
        if place > self.open.len() {
            Entry::pad(&mut self.open, place);
        }
        blocks.back_mut().expect("a block is open").add(&entry, place);
        segment.live_bytes += u64::from(entry.span().len);
        self.open.push(entry);
    }

    /// An upper bound on the times of the messages in the first `count` segments.
    fn latest_time_in(&self, count: usize) -> Timestamp {
        let last = self.segments.range(..count).rev().find_map(|segment| segment.blocks.back());
        last.map_or(Timestamp::MIN, |block| block.last_time)
    }

    pub fn is_open_block_full(&self) -> bool {
        self.open.len() == BLOCK_ENTRIES_MAX
    }

    pub fn close_block(&mut self, index: Span) {
        if self.open.is_empty() {
            return;
        }
        let entries = std::mem::replace(&mut self.open, std::mem::take(&mut self.spare));
        let at = At { segment: self.segments.len() - 1, block: self.active().blocks.len() - 1 };
        Arc::make_mut(&mut self.active_mut().blocks)[at.block].index = index;
        self.admit(self.key(at), entries);
        self.drop_if_dead(at);
    }

    /// Seals the active segment and makes `segment` the active one. The last block must be closed first.
    pub fn start_segment(&mut self, segment: Segment) {
        if self.active().blocks.is_empty() {
            self.emptied.extend(self.segments.pop_back());
        }
        self.segments.push_back(segment);
    }

    #[inline]
    pub fn kill(&mut self, found: &Found) {
        let segment = &mut self.segments[found.at.segment];
        segment.live_bytes = segment.live_bytes.saturating_sub(found.entry.span().len.into());
        let block = &mut Arc::make_mut(&mut segment.blocks)[found.at.block];
        block.kill(found.place);
        if block.live_count == 0 && !self.is_open(found.at) {
            self.drop_if_dead(found.at);
        }
    }

    fn drop_if_dead(&mut self, at: At) {
        if self.block(at).live_count == 0 {
            self.evict(self.key(at));
            let blocks = Arc::make_mut(&mut self.segments[at.segment].blocks);
            blocks.remove(at.block);
            if blocks.is_empty() && at.segment + 1 < self.segments.len() {
                self.emptied.extend(self.segments.remove(at.segment));
            }
        }
    }

    /// Replaces some sealed segments with one that holds the same messages, and returns the replaced ones.
    pub fn replace(&mut self, sealed: Range<usize>, mut packed: Segment) -> Vec<Segment> {
        let mut latest = self.latest_time_in(sealed.start);
        for block in Arc::make_mut(&mut packed.blocks) {
            latest = latest.max(block.last_time);
            block.last_time = latest;
        }
        let replaced: Vec<_> = self.segments.drain(sealed.clone()).collect();
        for segment in &replaced {
            segment
                .blocks
                .iter()
                .for_each(|block| self.evict(BlockKey { segment: segment.id, first_seq: block.first_seq }));
        }
        self.segments.insert(sealed.start, packed);
        replaced
    }

    /// Forgets every message. The result is slow to free, so drop it on another thread.
    pub fn clear(&mut self) -> impl Send + use<> {
        self.emptied.extend(self.segments.drain(..self.segments.len() - 1));
        let active = self.active_mut();
        (active.blocks, active.live_bytes) = (Arc::default(), 0);
        self.open = Vec::new();
        self.resident_bytes = 0;
        (std::mem::take(&mut self.resident), std::mem::take(&mut self.resident_by_key))
    }

    #[inline]
    pub fn block(&self, at: At) -> &Block {
        &self.segments[at.segment].blocks[at.block]
    }

    #[inline]
    pub fn key(&self, at: At) -> BlockKey {
        BlockKey { segment: self.segments[at.segment].id, first_seq: self.block(at).first_seq }
    }

    pub fn locate(&self, key: BlockKey) -> Option<At> {
        self.block_from(key.first_seq).filter(|&at| self.key(at) == key)
    }

    #[inline]
    fn is_open(&self, at: At) -> bool {
        !self.open.is_empty() && at.segment + 1 == self.segments.len() && at.block + 1 == self.active().blocks.len()
    }

    /// The first block that ends at or after `seq`.
    #[inline]
    pub fn block_from(&self, seq: StreamSeq) -> Option<At> {
        let hint = self.hint.get();
        let hinted = self.segments.get(hint.segment).and_then(|segment| segment.blocks.get(hint.block));
        if hinted.is_some_and(|block| block.first_seq <= seq && seq <= block.last_seq) {
            return Some(hint);
        }
        let segment = self.segments.partition_point(|segment| segment.first_seq <= seq).saturating_sub(1);
        let block = self.segments[segment].blocks.partition_point(|block| block.last_seq < seq);
        self.at_or_after(At { segment, block }).inspect(|&at| self.hint.set(at))
    }

    /// The first block that ends at or after `time`.
    pub fn block_from_time(&self, time: Timestamp) -> Option<At> {
        let is_earlier = |block: &Block| block.last_time < time;
        let segment = self.segments.partition_point(|segment| segment.blocks.back().is_some_and(is_earlier));
        self.at_or_after(At { segment, block: self.segments.get(segment)?.blocks.partition_point(is_earlier) })
    }

    #[inline]
    fn at_or_after(&self, at: At) -> Option<At> {
        if at.block < self.segments[at.segment].blocks.len() {
            return Some(at);
        }
        self.segments.get(at.segment + 1)?.blocks.front().map(|_| At { segment: at.segment + 1, block: 0 })
    }

    /// The last block that starts at or before `seq`.
    pub fn block_until(&self, seq: StreamSeq) -> Option<At> {
        let segments = self.segments.partition_point(|segment| segment.first_seq <= seq);
        (0..segments).rev().find_map(|segment| {
            let blocks = self.segments[segment].blocks.partition_point(|block| block.first_seq <= seq);
            Some(At { segment, block: blocks.checked_sub(1)? })
        })
    }

    /// Returns a block's entries. If they are not in memory, asks for them to be read and returns [`Wait`].
    #[inline]
    pub fn entries(&self, at: At) -> Result<&[Entry], Wait> {
        if self.is_open(at) {
            return Ok(&self.open);
        }
        let key = self.key(at);
        match self.resident.newest() {
            Some(newest) if newest.key == key => Ok(&newest.entries),
            _ => self.look_up(key),
        }
    }

    #[inline(never)]
    fn look_up(&self, key: BlockKey) -> Result<&[Entry], Wait> {
        let &place = self.resident_by_key.get(&key).ok_or_else(|| self.want(key))?;
        Ok(&self.resident.touch(place).entries)
    }

    #[cold]
    fn want(&self, key: BlockKey) -> Wait {
        let mut wanted = self.wanted.borrow_mut();
        if wanted.len() < WANTED_MAX && !wanted.contains(&key) {
            wanted.push(key);
        }
        Wait
    }

    pub fn poll_wanted(&mut self) -> Option<BlockKey> {
        self.wanted.get_mut().pop()
    }

    #[inline]
    pub fn find(&self, seq: StreamSeq) -> Result<Option<Found>, Wait> {
        let Some(at) = self.block_from(seq).filter(|&at| self.block(at).first_seq <= seq) else { return Ok(None) };
        let entries = self.entries(at)?;
        let place = place_from(entries, seq);
        let entry = entries.get(place).filter(|entry| entry.seq == seq && self.block(at).is_live(place));
        Ok(entry.map(|&entry| Found { entry, at, place }))
    }

    pub fn admit(&mut self, key: BlockKey, entries: Vec<Entry>) {
        self.evict(key);
        self.resident_bytes += entries.capacity() * size_of::<Entry>();
        self.resident_by_key.insert(key, self.resident.insert(Resident { key, entries }));
    }

    pub fn evict(&mut self, key: BlockKey) {
        if let Some(place) = self.resident_by_key.remove(&key) {
            let mut entries = self.resident.remove(place).entries;
            self.resident_bytes -= entries.capacity() * size_of::<Entry>();
            entries.clear();
            self.spare = entries;
        }
    }

    /// The sequence of each message, where that is known without a read. Leaves the order of eviction as it is.
    #[cfg(test)]
    pub fn known_seqs(&self) -> Vec<Option<StreamSeq>> {
        let mut seqs = Vec::new();
        for (segment, it) in self.segments.iter().enumerate() {
            for (index, block) in it.blocks.iter().enumerate() {
                let at = At { segment, block: index };
                let resident = self.resident_by_key.get(&self.key(at)).map(|&place| &self.resident[place].entries);
                let entries = if self.is_open(at) { Some(&self.open) } else { resident };
                seqs.extend(
                    block
                        .live_from(0)
                        .map(|place| entries.map(|entries| entries[place].seq).or(block.seq_if_dense(place))),
                );
            }
        }
        seqs
    }

    pub fn resident_bytes(&self) -> usize {
        self.resident_bytes
    }

    /// The index's memory use. It is valid only for a memory stream, whose segments have one block each.
    pub fn memory_bytes(&self) -> usize {
        let unsealed = self.open.capacity() + self.spare.capacity();
        self.resident_bytes + unsealed * size_of::<Entry>() + self.segments.len() * MEMORY_SEGMENT_BYTES
    }

    /// Evicts the entries of the least recently used blocks, until at most `bytes_max` or only `blocks_min` blocks are
    /// left.
    pub fn trim(&mut self, bytes_max: usize, blocks_min: usize, is_on_disk: impl Fn(SegmentId, Span) -> bool) {
        let mut next = self.resident.oldest_key();
        for _ in blocks_min..self.resident.len() {
            let Some(place) = next.filter(|_| self.resident_bytes > bytes_max) else { break };
            let key = self.resident[place].key;
            next = self.resident.key_after(place);
            if self.locate(key).is_none_or(|at| is_on_disk(key.segment, self.block(at).index)) {
                self.evict(key);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::SubjectId;

    #[test]
    fn a_block_whose_first_record_is_gone_gives_a_sequence_only_if_it_has_no_gap() {
        for (last, expected) in [(4, Some(StreamSeq(3))), (5, None)] {
            let mut index = MessageIndex::new([Segment::new(SegmentId::log(1), StreamSeq(1), 0)].into());
            let mut entries = Vec::new();
            Entry::pad(&mut entries, 1);
            let mut entry = entries[0];
            entry.subject = SubjectId(0);
            for (place, seq) in [(1, 2), (2, 3), (3, last)] {
                entry.seq = StreamSeq(seq);
                index.add(entry, place);
            }
            assert_eq!(index.active().blocks[0].seq_if_dense(2), expected);
        }
    }
}
