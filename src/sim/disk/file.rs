//! One file as the kernel shows it, and what else the medium may hold in its place.

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;

use super::Loss;

pub const SECTOR_BYTES: usize = 512;
const PAGE_BYTES: usize = 4096;

#[derive(Clone, Default)]
pub struct File {
    /// The file is zeros from here to `len`.
    pub data: Vec<u8>,
    pub len: usize,
    /// The lengths that it has had since the last sync.
    former_lens: Vec<usize>,
    unsynced: BTreeMap<usize, Unsynced>,
    pub has_flipped_bit: bool,
    /// A write was taken although there was no space to copy it to, so the next sync fails.
    pub is_overdrawn: bool,
}

#[derive(Clone, Default)]
struct Unsynced {
    /// What the sector held before each write, starting with what was synced. Missing bytes are zeros.
    versions: Vec<Vec<u8>>,
    /// A failed sync left it clean, so the kernel will never write it.
    is_dropped: bool,
}

impl File {
    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> usize {
        let len = self.len.saturating_sub(offset).min(buffer.len());
        let data = self.data.get(offset..).unwrap_or_default();
        let copied = data.len().min(len);
        buffer[..copied].copy_from_slice(&data[..copied]);
        buffer[copied..len].fill(0);
        len
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.dirty(offset..offset + bytes.len());
            self.set_len(self.len.max(offset + bytes.len()));
            self.put(offset, bytes);
        }
    }

    fn put(&mut self, offset: usize, bytes: &[u8]) {
        self.data.resize(self.data.len().max(offset + bytes.len()), 0);
        self.data[offset..offset + bytes.len()].copy_from_slice(bytes);
    }

    pub fn set_len(&mut self, len: usize) {
        if len < self.data.len() {
            self.dirty(len..self.data.len());
            self.data.truncate(len);
        }
        if len != self.len {
            self.former_lens.push(std::mem::replace(&mut self.len, len));
        }
    }

    fn dirty(&mut self, bytes: Range<usize>) {
        for sector in bytes.start / SECTOR_BYTES..bytes.end.div_ceil(SECTOR_BYTES) {
            let rest = self.data.get(sector * SECTOR_BYTES..).unwrap_or_default();
            let unsynced = self.unsynced.entry(sector).or_default();
            unsynced.versions.push(rest[..rest.len().min(SECTOR_BYTES)].to_vec());
            unsynced.is_dropped = false;
        }
    }

    pub fn sync(&mut self) {
        self.former_lens.clear();
        self.unsynced.retain(|_, sector| sector.is_dropped);
    }

    /// Some sectors were written before the error. A truncation is no page, so the next sync still covers it.
    pub fn fail_to_sync(&mut self, rng: &mut Rng) {
        self.unsynced.retain(|_, sector| sector.is_dropped || rng.u8(..4) != 0);
        let pages = self.unsynced.range_mut(..self.data.len().div_ceil(SECTOR_BYTES));
        pages.for_each(|(_, sector)| sector.is_dropped = true);
    }

    /// Has the sectors that a failed sync left clean read as the medium holds them.
    pub fn drop_cache(&mut self) {
        let (dropped, dirty) = std::mem::take(&mut self.unsynced).into_iter().partition(|it| it.1.is_dropped);
        self.unsynced = dirty;
        for (sector, Unsynced { mut versions, .. }) in dropped {
            let mut old = versions.swap_remove(0);
            old.resize(SECTOR_BYTES, 0);
            self.put(sector * SECTOR_BYTES, &old);
        }
        self.data.truncate(self.len);
    }

    pub fn is_synced(&self) -> bool {
        self.unsynced.is_empty() && self.former_lens.is_empty()
    }

    pub fn is_synced_at(&self, offset: usize) -> bool {
        !self.unsynced.contains_key(&(offset / SECTOR_BYTES))
    }

    pub fn cut_power(&mut self, loss: &mut Loss<'_>) {
        let spoilt = loss.spoils_page.then(|| loss.rng.choice(self.unsynced.keys().copied())).flatten();
        for (sector, Unsynced { mut versions, is_dropped }) in std::mem::take(&mut self.unsynced) {
            if is_dropped || loss.strikes() {
                let mut old = versions.swap_remove(if is_dropped { 0 } else { loss.rng.usize(..versions.len()) });
                old.resize(SECTOR_BYTES, 0);
                self.put(sector * SECTOR_BYTES, &old);
            }
        }
        if let Some(sector) = spoilt {
            self.put(sector * SECTOR_BYTES / PAGE_BYTES * PAGE_BYTES, &[0; PAGE_BYTES]);
        }
        let former_lens = std::mem::take(&mut self.former_lens);
        if !former_lens.is_empty() && loss.strikes() {
            self.len = former_lens[loss.rng.usize(..former_lens.len())];
        }
        self.data.truncate(self.len);
    }

    /// Whether these bytes are in the file, or may be after a power cut.
    pub fn holds(&self, bytes: &[u8]) -> bool {
        let finder = memchr::memmem::Finder::new(bytes);
        let versions = self.unsynced.values().flat_map(|sector| &sector.versions);
        versions.chain([&self.data]).any(|held| finder.find(held).is_some())
    }
}
