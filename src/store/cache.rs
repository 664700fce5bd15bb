//! Stretches of segments that were lately written or read. A record never straddles two of them.

use std::cell::Cell;
use std::collections::BTreeMap;

use super::disk::{SegmentId, Span};

/// What one read fetches for a reader that goes in order, and what small writes are gathered into.
pub const EXTENT_BYTES: usize = 256 << 10;
const SPARE_BUFFERS_MAX: usize = 4;

struct Extent {
    bytes: Vec<u8>,
    /// It came from the log's own buffer, so its checksums need no checking.
    is_trusted: bool,
    used: Cell<u64>,
}

#[derive(Default)]
pub struct Cache {
    extents: BTreeMap<(SegmentId, u32), Extent>,
    bytes: usize,
    clock: Cell<u64>,
    spare: Vec<Vec<u8>>,
}

impl Cache {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The span's bytes, and whether they can be trusted.
    #[inline]
    pub fn get(&self, segment: SegmentId, span: Span) -> Option<(&[u8], bool)> {
        let (&(found_in, start), extent) = self.extents.range(..=(segment, span.offset)).next_back()?;
        let bytes = extent.bytes.get((span.offset.checked_sub(start)? as usize)..(span.end() - start) as usize)?;
        extent.used.set(self.tick());
        (found_in == segment).then_some((bytes, extent.is_trusted))
    }

    #[inline]
    fn tick(&self) -> u64 {
        self.clock.replace(self.clock.get() + 1)
    }

    /// A buffer of this length, with whatever it held before.
    pub fn buffer(&mut self, len: usize) -> Vec<u8> {
        let fits = |spare: &mut Vec<u8>| (len..=4 * len).contains(&spare.capacity());
        let mut buffer = self.spare.pop_if(fits).unwrap_or_default();
        buffer.resize(len, 0);
        buffer
    }

    pub fn insert(&mut self, segment: SegmentId, offset: u32, bytes: Vec<u8>, is_trusted: bool) {
        self.bytes += bytes.capacity();
        let extent = Extent { bytes, is_trusted, used: Cell::new(self.tick()) };
        let replaced = self.extents.insert((segment, offset), extent);
        replaced.into_iter().for_each(|extent| self.release(extent.bytes));
    }

    /// Keeps bytes that were just written. It may take them, and leave another buffer in their place.
    pub fn keep_written(&mut self, segment: SegmentId, offset: u32, bytes: &mut Vec<u8>) {
        let used = self.tick();
        if let Some((&(found_in, start), last)) = self.extents.range_mut(..(segment, offset)).next_back()
            && (found_in, start as usize + last.bytes.len(), last.is_trusted) == (segment, offset as usize, true)
            && last.bytes.len() + bytes.len() <= EXTENT_BYTES
        {
            self.bytes -= last.bytes.capacity();
            last.bytes.extend_from_slice(bytes);
            self.bytes += last.bytes.capacity();
            return last.used.set(used);
        }
        let kept = std::mem::replace(bytes, self.spare.pop().unwrap_or_default());
        self.insert(segment, offset, kept, true);
    }

    pub fn forget(&mut self, segment: SegmentId) {
        while let Some((&key, _)) = self.extents.range((segment, 0)..=(segment, u32::MAX)).next() {
            self.evict(key);
        }
    }

    /// Evicts the least recently used until `bytes_max` or only `extents_min` are left.
    pub fn trim(&mut self, bytes_max: usize, extents_min: usize) {
        if self.bytes > bytes_max && self.extents.len() > extents_min {
            let mut by_age: Vec<_> = self.extents.iter().map(|(&key, extent)| (extent.used.get(), key)).collect();
            by_age.sort_unstable_by_key(|&(used, _)| used);
            for &(_, key) in &by_age[..by_age.len() - extents_min] {
                if self.bytes > bytes_max {
                    self.evict(key);
                }
            }
        }
    }

    pub fn rest(&mut self) {
        self.spare = Vec::new();
    }

    fn evict(&mut self, key: (SegmentId, u32)) {
        let extent = self.extents.remove(&key).expect("it was just seen");
        self.release(extent.bytes);
    }

    fn release(&mut self, buffer: Vec<u8>) {
        self.bytes -= buffer.capacity();
        if self.spare.len() < SPARE_BUFFERS_MAX {
            self.spare.push(buffer);
        }
    }
}
