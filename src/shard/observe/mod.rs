//! What a shard reports about itself: latency samples, surveys of its connections, events and totals.
//!
//! Nothing that a shard decides depends on any of it.

pub mod events;
pub mod facts;
pub(crate) mod links;
pub mod probe;
pub(crate) mod survey;
pub mod totals;
