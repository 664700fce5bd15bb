//! A 32-bit hash that a table keeps beside each index, so that growing the table reads nothing else.

use std::hash::{BuildHasher, Hasher};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ShortHash(u32);

impl ShortHash {
    #[inline]
    pub fn of(bytes: &[u8], keys: &impl BuildHasher) -> Self {
        Self::with_spare_bits(bytes, keys).0
    }

    /// Also returns bits that say nothing about the short hash, to choose between tables with.
    #[inline]
    pub fn with_spare_bits(bytes: &[u8], keys: &impl BuildHasher) -> (Self, u32) {
        let mut hasher = keys.build_hasher();
        hasher.write(bytes);
        let hash = hasher.finish();
        (Self((hash ^ hash >> 32) as u32), (hash >> 32) as u32)
    }

    /// `hashbrown` takes its bucket from a hash's low bits and its tag from the high ones.
    #[inline]
    pub fn wide(self) -> u64 {
        u64::from(self.0) << 32 | u64::from(self.0)
    }
}
