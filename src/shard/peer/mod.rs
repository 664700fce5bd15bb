//! What is spoken on a connection. Today that is the client protocol: logging in, and then its operations.

mod login;
mod permissions;
pub mod protocol_trace;
pub mod session;
