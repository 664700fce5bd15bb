//! How a stream keeps up: commands wait in its inbox, a full inbox pauses their senders, and slow receivers pause it.

pub mod congestion;
pub mod inbox;
pub mod pacing;
