//! Where a memory stream keeps its records: each segment is one block and one buffer. Segments that are mostly gaps are
//! repacked, so memory stays within about twice what the messages take.

pub mod footprint;

use std::sync::Arc;

use hashbrown::HashMap;

use super::disk::{SegmentId, Span};
use super::index::block::BLOCK_ENTRIES_MAX;
use super::index::messages::{At, MessageIndex, Segment};
use super::record::{HEADER_BYTES, MESSAGE_OVERHEAD_BYTES, Stored};

/// A segment takes no message that would bring it beyond this, unless it is empty.
const MEMORY_SEGMENT_BYTES_MAX: usize = 256 << 10;
/// A repacked segment joins the one before it if both together are no larger.
const JOINED_BYTES_MAX: u64 = 32 << 10;

#[derive(Default)]
pub struct MemorySegments {
    /// Shared with the snapshots that are under way.
    sealed: HashMap<SegmentId, Arc<Vec<u8>>>,
    sealed_capacity: usize,
    active: Vec<u8>,
    active_number: u64,
    spare: Vec<u8>,
}

impl MemorySegments {
    /// Appends a record and returns its offset. In memory, a record's header holds only its length.
    #[inline]
    pub fn push(&mut self, index: &mut MessageIndex, stored: &Stored<'_>) -> u32 {
        let is_full = self.active.len() + MESSAGE_OVERHEAD_BYTES + stored.content.len() > MEMORY_SEGMENT_BYTES_MAX;
        if is_full || index.is_open_block_full() {
            self.roll(index, stored);
        }
        let offset = self.active.len() as u32;
        stored.write(&mut self.active);
        let record = &mut self.active[offset as usize..];
        let len = record.len() as u32;
        record[..4].copy_from_slice(&len.to_ne_bytes());
        offset
    }

    /// The length of the record at the start of `bytes`.
    pub fn record_len(bytes: &[u8]) -> usize {
        u32::from_ne_bytes(*bytes.first_chunk().expect("a record has a header")) as usize
    }

    /// Returns a snapshot of a segment's records.
    pub fn share(&self, segment: SegmentId) -> Arc<Vec<u8>> {
        self.sealed.get(&segment).map_or_else(|| Arc::new(self.active.clone()), Arc::clone)
    }

    #[cold]
    fn roll(&mut self, index: &mut MessageIndex, next: &Stored<'_>) {
        let mut full = std::mem::replace(&mut self.active, std::mem::take(&mut self.spare));
        self.active.reserve_exact(full.len().min(MEMORY_SEGMENT_BYTES_MAX));
        if full.capacity() > full.len() + full.len() / 4 {
            full.shrink_to_fit();
        }
        index.close_block(Span::default());
        index.active_mut().file_bytes = full.len() as u64;
        self.seal(SegmentId::log(self.active_number), full);
        self.active_number += 1;
        index.start_segment(Segment::new(SegmentId::log(self.active_number), next.seq, 0));
        self.tidy(index, index.segments.len().saturating_sub(2));
    }

    fn seal(&mut self, segment: SegmentId, bytes: Vec<u8>) {
        self.sealed_capacity += bytes.capacity();
        self.sealed.insert(segment, Arc::new(bytes));
    }

    fn unseal(&mut self, segment: SegmentId) -> Option<Arc<Vec<u8>>> {
        let bytes = self.sealed.remove(&segment)?;
        self.sealed_capacity -= bytes.capacity();
        Some(bytes)
    }

    pub fn memory_bytes(&self) -> usize {
        self.sealed_capacity + self.active.capacity() + self.spare.capacity()
    }

    #[inline]
    pub fn record(&self, segment: SegmentId, span: Span) -> &[u8] {
        let bytes = if segment.number == self.active_number { &self.active } else { &self.sealed[&segment] };
        &bytes[span.offset as usize..span.end() as usize]
    }

    pub fn erase(&mut self, segment: SegmentId, span: Span) {
        let body = span.offset as usize + HEADER_BYTES..span.end() as usize;
        let Some(bytes) = self.unseal(segment) else { return self.active[body].fill(0) };
        let mut bytes = Arc::unwrap_or_clone(bytes);
        bytes[body].fill(0);
        self.seal(segment, bytes);
    }

    /// Frees emptied segments, and repacks `segment` if it is mostly gaps. Call it after a removal from that segment.
    /// The oldest segment is never repacked, since it is usually about to empty.
    #[inline]
    pub fn tidy(&mut self, index: &mut MessageIndex, segment: usize) {
        while let Some(emptied) = index.emptied.pop() {
            let bytes = self.unseal(emptied.id).and_then(Arc::into_inner);
            self.spare = bytes.filter(|bytes| bytes.capacity() <= 2 * MEMORY_SEGMENT_BYTES_MAX).unwrap_or_default();
            self.spare.clear();
        }
        if (1..index.segments.len() - 1).contains(&segment)
            && index.segments[segment].live_bytes * 2 < index.segments[segment].file_bytes
        {
            self.repack(index, segment);
        }
    }

    #[cold]
    fn repack(&mut self, index: &mut MessageIndex, last: usize) {
        let pair = [&index.segments[last - 1], &index.segments[last]];
        let count: usize = pair.iter().map(|segment| usize::from(segment.blocks[0].live_count)).sum();
        let joins = count <= BLOCK_ENTRIES_MAX && pair[0].live_bytes + pair[1].live_bytes <= JOINED_BYTES_MAX;
        let first = last - usize::from(joins);
        let live_bytes: u64 = index.segments.range(first..=last).map(|segment| segment.live_bytes).sum();
        let (mut bytes, mut kept) = (Vec::with_capacity(live_bytes as usize), Vec::new());
        for segment in first..=last {
            let at = At { segment, block: 0 };
            let old = self.unseal(index.key(at).segment).expect("a sealed segment has its bytes");
            let entries = index.entries(at).expect("a memory stream keeps every block");
            for place in index.block(at).live_from(0) {
                let (mut entry, span) = (entries[place], entries[place].span());
                entry.offset = bytes.len() as u32;
                bytes.extend_from_slice(&old[span.offset as usize..span.end() as usize]);
                kept.push(entry);
            }
        }
        kept.shrink_to_fit();
        let Segment { id, first_seq, .. } = index.segments[first];
        let mut packed = Segment { live_bytes, ..Segment::new(id, first_seq, live_bytes) };
        packed.push_block(&kept, Span::default());
        self.seal(id, bytes);
        index.replace(first..last + 1, packed);
        index.admit(index.key(At { segment: first, block: 0 }), kept);
    }

    /// Forgets every record. The result is slow to free, so drop it on another thread.
    pub fn clear(&mut self) -> Self {
        std::mem::replace(self, Self { active_number: self.active_number, ..Self::default() })
    }
}
