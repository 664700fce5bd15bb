//! A hash table that never pauses to rehash all its entries. It consists of many small tables, each of which grows and
//! shrinks alone.

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use crate::base::short_hash::ShortHash;

const PARTS: usize = 256;

/// Holds small values by the hash of a key that its owner keeps elsewhere.
#[derive(Default)]
pub struct Table<T> {
    /// Empty until the first insertion.
    parts: Vec<HashTable<(ShortHash, T)>>,
    keys: RandomState,
    /// The memory that the parts have allocated, including spare capacity.
    allocated_bytes: usize,
}

/// The part that a key belongs to, and its hash within that part. The two come from different bits.
#[derive(Clone, Copy)]
pub struct Hashed(usize, ShortHash);

impl<T: Copy + PartialEq> Table<T> {
    #[inline]
    pub fn hash(&self, key: &[u8]) -> Hashed {
        let (hash, spare_bits) = ShortHash::with_spare_bits(key, &self.keys);
        Hashed(spare_bits as usize % PARTS, hash)
    }

    #[inline]
    pub fn find(&self, Hashed(part, hash): Hashed, is_it: impl Fn(T) -> bool) -> Option<T> {
        self.parts.get(part)?.find(hash.wide(), |&(other, value)| other == hash && is_it(value)).map(|found| found.1)
    }

    #[inline]
    pub fn insert(&mut self, Hashed(part, hash): Hashed, value: T) {
        if self.parts.is_empty() {
            self.parts.resize_with(PARTS, HashTable::new);
        }
        let part = &mut self.parts[part];
        self.allocated_bytes -= part.allocation_size();
        part.insert_unique(hash.wide(), (hash, value), |(hash, _)| hash.wide());
        self.allocated_bytes += part.allocation_size();
    }

    pub fn remove(&mut self, Hashed(part, hash): Hashed, value: T) {
        let Some(part) = self.parts.get_mut(part) else { return };
        if let Ok(entry) = part.find_entry(hash.wide(), |&(_, other)| other == value) {
            entry.remove();
        }
        // `capacity()` would not count the buckets that removed entries still occupy.
        if part.num_buckets() > 3 * part.len() + 16 {
            self.allocated_bytes -= part.allocation_size();
            part.shrink_to(part.len() + part.len() / 4, |(hash, _)| hash.wide());
            self.allocated_bytes += part.allocation_size();
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.parts.capacity() * size_of::<HashTable<T>>() + self.allocated_bytes
    }
}
