//! How large the caches are. Results are the same at every size.

use std::ops::RangeInclusive;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheSizes {
    /// On each shard: 0, or a power of two within [`Self::L1_ENTRIES`].
    pub l1_entries: usize,
    /// Generation counters, from 1 to [`Self::STRIPES_MAX`].
    pub stripes: usize,
}

impl CacheSizes {
    /// From one set, to as many as a set can name in 16 bits.
    pub const L1_ENTRIES: RangeInclusive<usize> = 4..=1 << 16;
    /// An entry names its stripe in 8 bits.
    pub const STRIPES_MAX: usize = 256;
}

impl Default for CacheSizes {
    fn default() -> Self {
        Self { l1_entries: 16_384, stripes: Self::STRIPES_MAX }
    }
}
