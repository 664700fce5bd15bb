//! The headers, acks and statuses that travel with single messages. Reading and writing them allocates only for odd input.

pub mod ack;
pub mod batch;
pub mod direct;
pub mod directives;
pub mod headers;
pub mod pattern;
pub mod source_wire;
pub mod status;
