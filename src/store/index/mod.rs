//! What a store keeps in memory to find its messages: by sequence, by subject and by id.

pub mod block;
pub mod dedup;
pub mod messages;
pub mod prefetch;
pub mod recency;
pub mod recount;
pub mod subjects;
mod table;

/// The approximate overhead of one heap allocation, including its rounding.
pub const ALLOCATION_OVERHEAD_BYTES: usize = 16;
