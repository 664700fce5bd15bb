//! What JetStream's clients send and receive, with nats-server's names, defaults, codes and texts.
//!
//! Nothing here keeps state, reads a clock or does I/O. What runs once per message (`headers`, `pull`, `ack` and
//! `status`) allocates only for odd input.

pub mod advisory;
pub mod consumer;
pub mod decimal;
mod endpoint;
mod errors;
mod json;
mod level;
pub mod message;
mod names;
mod request;
pub mod response;
pub mod stream;
mod time;

pub use consumer::admission::{Admission, ConsumerAction, ExistingConsumers};
pub use consumer::config::{AckPolicy, ConsumerConfig, DeliverPolicy, PriorityPolicy, ReplayPolicy};
pub use consumer::pull::PullRequest;
pub use consumer::rules::ConsumerDefaults;
pub use endpoint::Endpoint;
pub use errors::ApiError;
pub use json::is_zero;
pub use message::ack::{Ack, AckSubject, PubAck};
pub use message::headers::PublishHeaders;
pub use message::pattern::Pattern;
pub use request::{Body, Lookup, Purge, Request, StreamQuery};
pub use stream::config::{Compression, Discard, PersistMode, Retention, Storage, StreamConfig};
pub use stream::rules::StreamDefaults;
pub use stream::source_rules::{SOURCES_MAX, SourcingMode};
pub use stream::transform::{Renaming, Republish, SubjectTransform};
pub use time::{GivenTime, GoDuration};
