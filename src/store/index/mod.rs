//! What a store keeps in memory to find its messages: by sequence, by subject and by id.

pub mod block;
pub mod dedup;
pub mod messages;
pub mod prefetch;
pub mod recency;
pub mod recount;
pub mod subjects;
mod table;

/// About what the allocator adds to each block, with its rounding.
pub const ALLOCATION_OVERHEAD_BYTES: usize = 16;
