//! The small NATS client that corelay's tools share: addresses, logins, TLS and requests.
//!
//! It works with any NATS server. It does not reconnect, and it leaves the event loop to its user.

mod connection;
mod credentials;
mod jetstream;
mod tls;
mod url;

pub use connection::{ClientError, Connection, ServerInfo};
pub use credentials::Credentials;
pub use jetstream::parse_answer;
pub use tls::{Session, Tls};
pub use url::{ServerUrl, UrlError};
