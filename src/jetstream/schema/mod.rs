//! What JetStream's clients send and receive, with nats-server's names, defaults, codes and texts.
//!
//! Nothing here keeps state, reads a clock or does I/O. What runs once per message (`headers`, `pull`, `ack` and
//! `status`) allocates only for odd input.

mod ack;
mod admission;
pub mod advisory;
pub mod batch;
mod consumer_config;
pub mod consumer_control;
mod consumer_extensions;
pub mod consumer_letter;
pub mod consumer_priority;
mod consumer_rules;
pub mod decimal;
pub mod direct;
pub mod directives;
mod endpoint;
mod errors;
pub mod headers;
mod json;
mod level;
mod message_rules;
mod names;
mod pattern;
mod placement;
mod pull;
mod request;
pub mod response;
pub mod source;
mod source_rules;
pub mod source_wire;
pub mod status;
mod stream_config;
mod stream_rules;
mod time;
pub mod transfer;
mod transform;

pub use ack::{Ack, AckSubject, PubAck};
pub use admission::{Admission, ConsumerAction, Siblings};
pub use consumer_config::{AckPolicy, ConsumerConfig, DeliverPolicy, PriorityPolicy, ReplayPolicy};
pub use consumer_rules::ConsumerDefaults;
pub use endpoint::Endpoint;
pub use errors::ApiError;
pub use headers::PublishHeaders;
pub use json::is_zero;
pub use pattern::Pattern;
pub use pull::PullRequest;
pub use request::{Body, Lookup, Purge, Request, StreamQuery};
pub use source_rules::{Role, SOURCES_MAX};
pub use stream_config::{Compression, Discard, PersistMode, Retention, Storage, StreamConfig};
pub use stream_rules::StreamDefaults;
pub use time::{GivenTime, GoDuration, Timestamp, nanos};
pub use transform::{Renaming, Republish, SubjectTransform};
