//! What a tool needs to fill the streams of a broker that is not running.

pub use super::archive::{Entry, Pair};
pub use super::schema::transfer::read_foreign;
pub use super::schema::{ConsumerConfig, Storage, StreamConfig, StreamDefaults, Timestamp};
pub use super::stream::offline::{Depot, Offline, Trouble};
pub use super::stream::transfers::Provenance;
