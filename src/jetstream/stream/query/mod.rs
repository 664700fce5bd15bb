//! Reads a stream without a consumer.

pub mod direct;
pub mod lookup;
