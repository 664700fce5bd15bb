//! The small NATS client that corelay's tools share: addresses, logins, TLS, requests, and a reader of server
//! operations.
//!
//! It works with any NATS server. It does not reconnect, and it leaves the event loop to its user.

mod connection;
mod credentials;
mod jetstream;
mod ops;
mod tls;
mod url;

pub use connection::{ClientError, Connection};
pub use credentials::Credentials;
pub use jetstream::parse_answer;
pub use ops::{Message, ProtocolError, ServerOp, parse_op};
pub use tls::{Session, Tls};
pub use url::{ServerUrl, UrlError};

/// Text from a server or a user, made safe for one line of a terminal.
pub fn printable(bytes: &[u8]) -> String {
    const CHARS_MAX: usize = 200;
    let text = String::from_utf8_lossy(bytes);
    let mut line = String::new();
    for c in text.trim().chars().take(CHARS_MAX) {
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line
}
