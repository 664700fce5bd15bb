//! Caches extents: byte ranges of segments that were recently written or read. A record never spans two extents.
//!
//! During a replay by one reader, each buffer is reused once the reader has passed it, so the replay evicts nothing
//! else and faults in no memory. An extent that several readers share, or that has been read only in small part, stays
//! for as long as there is room.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};

use crate::store::disk::{SegmentId, Span};
use crate::store::index::recency::Recency;

/// How much one read fetches for a sequential reader. Small writes are also gathered into extents of this size.
pub const EXTENT_BYTES: usize = 256 << 10;
/// A read of at least this much is assumed to be for a sequential reader.
const LONG_READ_BYTES: usize = 16 << 10;
/// A long read stays cached for at least this many further long reads, so that a second reader has time to use it.
const ON_TRIAL_MAX: usize = 4;
const SPARE_BUFFERS_MAX: usize = 32;

type Start = (SegmentId, u32);

struct Extent {
    start: Start,
    bytes: Vec<u8>,
    /// The bytes came from the log's own buffer, so their checksums need not be verified.
    is_trusted: bool,
    served_bytes: Cell<usize>,
}

impl Extent {
    #[inline]
    fn serve(&self, segment: SegmentId, span: Span) -> Option<(&[u8], bool)> {
        let offset = span.offset.checked_sub(self.start.1).filter(|_| self.start.0 == segment)?;
        let bytes = self.bytes.get(offset as usize..)?.get(..span.len as usize)?;
        self.served_bytes.set(self.served_bytes.get().saturating_add(bytes.len()));
        Some((bytes, self.is_trusted))
    }

    /// Whether about one reader's worth of bytes has been served. Fetching such an extent again costs at most about
    /// what its deliveries did.
    fn was_read_through_once(&self) -> bool {
        (self.bytes.len() / 2..self.bytes.len() / 2 * 3).contains(&self.served_bytes.get())
    }
}

#[derive(Default)]
pub struct Cache {
    extents: Recency<Extent>,
    by_start: BTreeMap<Start, usize>,
    /// The starts of the latest long reads. Some of those extents may have been evicted.
    on_trial: VecDeque<Start>,
    bytes: usize,
    spare: Vec<Vec<u8>>,
}

impl Cache {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns the span's bytes, and whether they can be trusted without verifying checksums.
    #[inline]
    pub fn get(&self, segment: SegmentId, span: Span) -> Option<(&[u8], bool)> {
        self.extents.newest()?.serve(segment, span).or_else(|| {
            let (_, &key) = self.by_start.range(..=(segment, span.offset)).next_back()?;
            self.extents[key].serve(segment, span).inspect(|_| _ = self.extents.touch(key))
        })
    }

    /// The start of the extent that `get` would try for this offset, or 0. That extent would hide a new one that starts
    /// earlier.
    pub fn last_start(&self, segment: SegmentId, offset: u32) -> u32 {
        self.by_start.range((segment, 0)..=(segment, offset)).next_back().map_or(0, |(&(_, start), _)| start)
    }

    /// Returns a buffer of this length, whose contents are arbitrary.
    pub fn buffer(&mut self, len: usize) -> Vec<u8> {
        let fitting = self.spare.iter().rposition(|spare| (len..=4 * len).contains(&spare.capacity()));
        let Some(mut buffer) = fitting.map(|position| self.spare.swap_remove(position)) else { return vec![0; len] };
        buffer.resize(len, 0);
        buffer
    }

    pub fn keep_read(&mut self, segment: SegmentId, offset: u32, bytes: Vec<u8>) {
        if bytes.len() >= LONG_READ_BYTES {
            self.on_trial.push_back((segment, offset));
        }
        if self.on_trial.len() > ON_TRIAL_MAX
            && let Some(start) = self.on_trial.pop_front()
            && self.by_start.get(&start).is_some_and(|&key| self.extents[key].was_read_through_once())
        {
            self.evict(start);
        }
        self.insert((segment, offset), bytes, false);
    }

    /// Caches bytes that were just written. It may take the buffer, and leave another in its place.
    pub fn keep_written(&mut self, segment: SegmentId, offset: u32, bytes: &mut Vec<u8>) {
        if let Some((&(found_in, start), &key)) = self.by_start.range(..(segment, offset)).next_back()
            && let last = &mut self.extents[key]
            && (found_in, start as usize + last.bytes.len(), last.is_trusted) == (segment, offset as usize, true)
            && last.bytes.len() + bytes.len() <= EXTENT_BYTES
        {
            self.bytes -= last.bytes.capacity();
            last.bytes.extend_from_slice(bytes);
            self.bytes += last.bytes.capacity();
            self.extents.touch(key);
            return;
        }
        let kept = std::mem::replace(bytes, self.spare.pop().unwrap_or_default());
        self.insert((segment, offset), kept, true);
    }

    fn insert(&mut self, start: Start, bytes: Vec<u8>, is_trusted: bool) {
        self.bytes += bytes.capacity();
        self.evict(start);
        self.by_start.insert(start, self.extents.insert(Extent { start, bytes, is_trusted, served_bytes: 0.into() }));
    }

    pub fn forget(&mut self, segment: SegmentId) {
        while let Some((&key, _)) = self.by_start.range((segment, 0)..=(segment, u32::MAX)).next() {
            self.evict(key);
        }
    }

    /// Evicts the least recently used extents, until at most `bytes_max` or only `extents_min` extents are left.
    pub fn trim(&mut self, bytes_max: usize, extents_min: usize) {
        while self.bytes > bytes_max
            && self.extents.len() > extents_min
            && let Some(key) = self.extents.oldest_key()
        {
            self.evict(self.extents[key].start);
        }
    }

    pub fn handle_idle(&mut self) {
        self.spare = Vec::new();
    }

    fn evict(&mut self, start: Start) {
        let Some(key) = self.by_start.remove(&start) else { return };
        let buffer = self.extents.remove(key).bytes;
        self.bytes -= buffer.capacity();
        if self.spare.len() < SPARE_BUFFERS_MAX {
            self.spare.push(buffer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Caches 20 extents in a row, reads the start of each `times` times, and returns how many stay cached.
    fn kept_after_serving(len: usize, times: usize) -> usize {
        let (mut cache, segment) = (Cache::default(), SegmentId::log(1));
        for offset in (0..20).map(|number| number * EXTENT_BYTES as u32) {
            let buffer = cache.buffer(EXTENT_BYTES);
            cache.keep_read(segment, offset, buffer);
            (0..times).for_each(|_| assert!(cache.get(segment, Span { offset, len: len as u32 }).is_some()));
        }
        cache.bytes() / EXTENT_BYTES
    }

    #[test]
    fn only_what_one_reader_has_gone_through_makes_way_early() {
        assert_eq!(kept_after_serving(EXTENT_BYTES, 1), ON_TRIAL_MAX);
        assert_eq!(kept_after_serving(EXTENT_BYTES, 2), 20);
        assert_eq!(kept_after_serving(EXTENT_BYTES / 100, 1), 20);
    }
}
