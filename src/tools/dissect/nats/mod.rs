//! Reads the NATS protocol from a connection's bytes: operations, their headers and options, and which are secret.

pub mod direction;
pub mod headers;
pub mod link;
pub mod options;
pub mod reader;
pub mod requests;
pub mod secrets;
