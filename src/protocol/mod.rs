//! The NATS wire formats: what clients send, what the broker says back, and in [`link`] what servers say to each other.

mod close_reason;
mod connect;
mod content_encoding;
mod decoder;
mod errors;
pub mod headers;
mod info;
mod line;
pub mod link;
mod message;
mod parse;
mod run;
pub mod server_op;

#[cfg(any(test, feature = "fuzzing"))]
pub mod split_check;

pub use close_reason::CloseReason;
pub use connect::{ClientMetadata, ConnectOptions, Credentials, SECRET_FIELDS, redact_connect};
pub use content_encoding::ContentEncoding;
pub use decoder::{Decoder, Handler, Scratch};
pub use errors::{ProtocolError, Refusal};
pub use info::{API_LEVEL, Greeting, NATS_VERSION, ServerInfo};
pub use line::{ControlLine, DeliveryLine, MESSAGE_BYTES_MAX, Sender, Verb};
pub use message::{Message, Shape};
pub use parse::{Op, ParseLimits};
pub use run::Run;

pub const OK: &[u8] = b"+OK\r\n";
pub const PING: &[u8] = b"PING\r\n";
pub const PONG: &[u8] = b"PONG\r\n";
/// Tells a service, or JetStream's API, who has made a request.
pub const REQUEST_INFO_HEADER: &[u8] = b"Nats-Request-Info";
