//! Reads the NATS protocol from a connection's bytes: operations, their headers and options, and which are secret.

pub mod headers;
pub mod options;
pub mod reader;
pub mod requests;
pub mod secrets;
