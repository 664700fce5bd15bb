//! corelay is a NATS-compatible message broker with one pinned shard per core.

#[doc(hidden)]
pub mod cli;
mod config;
mod server;

pub use config::{Config, IoMode, Limits, Logging, Runtime};
pub use server::{Broker, StartError};
