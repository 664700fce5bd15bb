//! What lies between a socket and the NATS protocol.

use crate::config::Config;

/// The listener that a connection came through.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Entrance {
    Tcp,
    Unix,
    WebSocket,
    /// The broker's own client in the system account. It needs no login, and counts as no connection.
    Internal,
}

/// What connections need from files that the config names.
#[derive(Default)]
pub struct Transports {}

impl Transports {
    /// Reads the files, so it is not for a shard to call.
    pub fn load(_config: &Config) -> Result<Self, String> {
        Ok(Self {})
    }
}
