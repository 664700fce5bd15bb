//! What a tool needs to fill the streams of a broker that is not running.

pub use super::api::message::directives::{Directives, Rollup};
pub use super::api::stream::transfer::read_foreign;
pub use super::api::{ConsumerConfig, Retention, Storage, StreamConfig, StreamDefaults};
pub use super::archive::{ConsumerStates, Entry, Format as SnapshotFormat, Pair};
pub use super::consumer::Progress as ConsumerProgress;
pub use super::stream::standalone::repair::{ConfigSource, Repair, Salvaged};
pub use super::stream::standalone::{
    ConsumerStart, ConsumerView, Creation, LastMessage, StandaloneError, StandaloneStore, StandaloneStream,
};
pub use super::stream::state::Provenance;
