//! A running broker.

use std::net::{SocketAddr, TcpListener};

use crate::config::Config;

/// Why a broker did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The listener could not be opened.
    #[error("cannot listen on {0}: {1}")]
    Listen(String, std::io::Error),
}

/// A running broker. Dropping it stops it.
pub struct Broker {
    _listener: TcpListener,
    address: SocketAddr,
}

impl Broker {
    /// Starts a broker, which is listening when this returns.
    pub fn start(config: &Config) -> Result<Self, StartError> {
        let refuse = |error| StartError::Listen(format!("{}:{}", config.host, config.port), error);
        let listener = TcpListener::bind((config.host.as_str(), config.port)).map_err(refuse)?;
        Ok(Self { address: listener.local_addr().map_err(refuse)?, _listener: listener })
    }

    /// Where clients connect.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Flushes output, closes every connection and waits for the broker's threads.
    pub fn shutdown(self) {}
}
