//! corelay is a NATS-compatible message broker with one pinned shard per core.
//!
//! The library runs a broker inside another program:
//!
//! ```
//! let mut config = corelay::Config::default();
//! config.port = 0;
//! let broker = corelay::Broker::start(&config)?;
//! assert!(broker.local_addr().ip().is_loopback() && broker.local_addr().port() != 0);
//! broker.shutdown();
//! # Ok::<(), corelay::StartError>(())
//! ```
//!
//! Such a program can turn off the default feature `tools`, which holds the commands that come with the broker.

// Parts of the broker serve only the tools. The default build is the one that finds unused code.
#![cfg_attr(not(feature = "tools"), allow(dead_code, unused_imports))]

mod accounts;
mod auth;
mod base;
#[doc(hidden)]
pub mod cli;
mod cluster;
mod config;
mod driver;
mod jetstream;
mod metrics;
mod monitor;
mod protocol;
mod rings;
mod server;
mod shard;
#[cfg(test)]
mod sim;
mod store;
mod subject;
mod sublist;
#[cfg(feature = "tools")]
mod tools;
mod transport;

pub use config::{
    BatchLimits, Config, ConfigError, IoMode, JetStream, JetStreamLimits, Limits, Logging, Runtime, SyncInterval,
    Tuning,
};
pub use server::{Broker, ReloadError, StartError};

/// The parts that benchmarks and allocation tests drive directly. Any release may change them.
#[doc(hidden)]
pub mod internals {
    pub use crate::base::ids::{AccountId, ClientId, ConnAddr, ConnId, ShardId, StreamSeq, SubId, Via};
    pub use crate::base::permits::ConnectionPermit;
    pub use crate::protocol::{Decoder, Message, Op, ParseLimits, Scratch, ServerInfo};
    pub use crate::rings::{BatchItem, Envelope, Origin, OriginKind, Port, Recipient, RingLimits, Rings};
    pub use crate::shard::{Action, NewConnection, Sent, Shard, Shared};
    pub use crate::store::{Content, Store};
    pub use crate::subject::{Trie, Walk};
    pub use crate::sublist::{Resolver, Sublist, Target};
    pub use crate::transport::ListenerKind;
}

/// The checks that the fuzz targets call. Any release may change them.
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzz {
    pub use crate::config::read_in_memory;
    pub use crate::jetstream::fuzz::{
        assert_archives_are_read_soundly, assert_notes_are_read_soundly, assert_requests_are_judged_soundly,
    };
    pub use crate::monitor::assert_requests_are_read_soundly;
    pub use crate::protocol::link::fuzz::assert_links_are_read_soundly;
    pub use crate::protocol::split_check::assert_cuts_do_not_matter;
    pub use crate::store::fuzz::{
        assert_damage_is_contained, assert_forgery_is_survived, assert_journals_are_survived,
    };
    #[cfg(feature = "tools")]
    pub use crate::tools::dissect::fuzz::{
        assert_captures_are_survived, assert_delivery_does_not_matter, assert_filters_are_read_soundly,
    };
    pub use crate::transport::fuzz::{
        assert_frames_ignore_cuts, assert_only_authentic_records_count, assert_only_signed_answers_count,
        assert_proxy_headers_ignore_cuts, assert_s2_streams_are_read_soundly, assert_upgrades_ignore_cuts,
    };
}
