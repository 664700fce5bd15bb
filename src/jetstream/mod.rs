//! JetStream: streams, their consumers, and the API that manages both.
//!
//! A stream and its consumers live on one shard, in that shard's [`Engine`], and get their messages as any subscriber
//! does. A command applies at once, and every output waits for the commit that covers what it observed.
//!
//! Each account has streams of its own. A stream subscribes and publishes in its account alone, so only an export and
//! an import take its messages to another.
//!
//! Like the shard, nothing here does I/O or reads a clock, apart from [`Opened::read`] at start-up.

mod address;
mod archive;
mod catalog;
mod charter;
mod consumer;
mod context;
mod engine;
mod front;
pub mod fuzz;
mod health;
mod lineage;
mod listing;
mod memory_limit;
pub mod offline;
mod outlet;
mod post;
mod registry;
mod report;
mod schema;
mod service;
mod stream;
mod tenant;
mod verdict;

pub use address::StreamSlot;
pub use catalog::NameIndex;
pub use charter::Charter;
pub use consumer::Inbox;
pub use context::{Audience, Reach};
pub use engine::{Engine, Handled};
pub use health::{Ailment, HealthScope};
pub use post::{Output, Way};
pub use report::{AccountDetail, Census, Report, ReportOptions, StreamDetail, UnservedStream};
pub use schema::GoDuration;
pub use schema::source_wire::is_request_of_a_copy;
pub use service::{Opened, Service};
pub use stream::Saved;
pub use tenant::Capacity;
pub use verdict::{Label, Verdict};
