//! The commands that come with the broker, and the NATS client that they share. The broker itself uses none of them.

pub mod bench;
pub mod client;
pub mod dissect;
pub mod migrate;
