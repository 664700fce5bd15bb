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
mod api;
mod api_entry;
mod archive;
mod catalog;
mod consumer;
mod context;
mod engine;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod host;
mod outbound_import;
mod output;
mod report;
mod service;
mod service_config;
mod service_host;
pub mod standalone;
mod stream;
mod trace;
mod undelivered;
mod waiting_requests;

#[cfg(test)]
pub use address::StreamSlot;
pub use api::GoDuration;
pub use api::message::source_wire::is_request_of_a_copy;
pub use catalog::NameIndex;
pub use catalog::account::Capacity;
pub use catalog::health::{HealthProblem, HealthScope};
pub use consumer::ImportedInbox;
pub use context::{Readiness, Subscribers};
pub use engine::{DiskUser, Engine, Handled};
pub use output::{Output, OutputKind};
pub use report::{AccountDetail, ConsumerInfoJob, Report, ReportOptions, StreamDetail, UnservedStream};
pub use service::{Opened, Service};
pub use service_config::ServiceConfig;
pub use stream::RecoveredStream;
pub use stream::StreamMark;
pub use stream::state::StreamDefinition;
pub use trace::{StreamTrace, TraceLabel};
#[cfg(test)]
pub use {
    address::Address,
    stream::EffectObserver,
    stream::state::{Contents, StreamState, Unlogged},
};
