//! A stream's config, the rules that it must keep, and the requests for snapshots and restores.

pub mod config;
mod message_rules;
mod placement;
pub mod rules;
pub mod source;
pub mod source_rules;
pub mod transfer;
pub mod transform;
