//! JetStream: streams, their consumers, and the API that manages both.
//!
//! A stream and its consumers live on one shard, in that shard's [`Engine`], and get their messages as any subscriber
//! does. A command applies at once, and every output waits for the commit that covers what it observed.
//!
//! Like the shard, nothing here does I/O or reads a clock, apart from [`Opened::read`] at start-up.

mod address;
mod consumer;
mod context;
mod engine;
mod front;
pub mod fuzz;
mod post;
mod registry;
mod schema;
mod service;
mod stream;

pub use address::StreamSlot;
pub use context::{Audience, Reach};
pub use engine::{Engine, Handled};
pub use post::{Output, Way};
pub use service::{Capacity, Opened, Service};
pub use stream::Saved;
