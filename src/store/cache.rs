//! Stretches of segments that were lately written or read. A record never straddles two of them.

use std::cell::Cell;
use std::collections::BTreeMap;

use slab::Slab;

use super::disk::{SegmentId, Span};

/// What one read fetches for a reader that goes in order, and what small writes are gathered into.
pub const EXTENT_BYTES: usize = 256 << 10;
const SPARE_BUFFERS_MAX: usize = 32;

struct Extent {
    start: (SegmentId, u32),
    bytes: Vec<u8>,
    /// It came from the log's own buffer, so its checksums need no checking.
    is_trusted: bool,
    used: Cell<u64>,
}

#[derive(Default)]
pub struct Cache {
    extents: Slab<Extent>,
    by_start: BTreeMap<(SegmentId, u32), usize>,
    /// The extent of the last hit, which the next usually shares.
    hint: Cell<usize>,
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
        let within = |key: usize| {
            let extent = self.extents.get(key).filter(|extent| extent.start.0 == segment)?;
            let bytes =
                extent.bytes.get(span.offset.checked_sub(extent.start.1)? as usize..)?.get(..span.len as usize)?;
            extent.used.set(self.tick());
            self.hint.set(key);
            Some((bytes, extent.is_trusted))
        };
        within(self.hint.get()).or_else(|| within(*self.by_start.range(..=(segment, span.offset)).next_back()?.1))
    }

    #[inline]
    fn tick(&self) -> u64 {
        self.clock.replace(self.clock.get() + 1)
    }

    /// A buffer of this length, with whatever it held before.
    pub fn buffer(&mut self, len: usize) -> Vec<u8> {
        let fits = |spare: &mut Vec<u8>| (len..=4 * len).contains(&spare.capacity());
        let Some(mut buffer) = self.spare.pop_if(fits) else { return vec![0; len] };
        buffer.resize(len, 0);
        buffer
    }

    pub fn insert(&mut self, segment: SegmentId, offset: u32, bytes: Vec<u8>, is_trusted: bool) {
        self.bytes += bytes.capacity();
        let start = (segment, offset);
        self.evict(start);
        self.by_start
            .insert(start, self.extents.insert(Extent { start, bytes, is_trusted, used: Cell::new(self.tick()) }));
    }

    /// Keeps bytes that were just written. It may take them, and leave another buffer in their place.
    pub fn keep_written(&mut self, segment: SegmentId, offset: u32, bytes: &mut Vec<u8>) {
        let used = self.tick();
        if let Some((&(found_in, start), &key)) = self.by_start.range(..(segment, offset)).next_back()
            && let last = &mut self.extents[key]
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
        while let Some((&key, _)) = self.by_start.range((segment, 0)..=(segment, u32::MAX)).next() {
            self.evict(key);
        }
    }

    /// Evicts the least recently used until `bytes_max` or only `extents_min` are left.
    pub fn trim(&mut self, bytes_max: usize, extents_min: usize) {
        if self.bytes > bytes_max && self.extents.len() > extents_min {
            let mut by_age: Vec<_> = self.extents.iter().map(|(_, extent)| (extent.used.get(), extent.start)).collect();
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

    fn evict(&mut self, start: (SegmentId, u32)) {
        let Some(key) = self.by_start.remove(&start) else { return };
        let buffer = self.extents.remove(key).bytes;
        self.bytes -= buffer.capacity();
        if self.spare.len() < SPARE_BUFFERS_MAX {
            self.spare.push(buffer);
        }
    }
}
