//! The ways in besides plain TCP: TLS, WebSocket, a Unix socket, and the monitoring port.

use std::path::PathBuf;
use std::time::Duration;

use super::access::Login;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Listeners {
    pub tls: Option<Tls>,
    /// Clients may do without `tls`.
    pub allow_non_tls: bool,
    pub websocket: Option<WebSocket>,
    pub unix_socket: Option<PathBuf>,
    /// Connections may open with a PROXY protocol header.
    pub proxy_protocol: bool,
    pub monitoring: Monitoring,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Tls {
    /// Pairs of a certificate file and its key file.
    pub certificates: Vec<(PathBuf, PathBuf)>,
    pub ca_file: Option<PathBuf>,
    /// Clients must show a certificate.
    pub verify: bool,
    /// That certificate names the user.
    pub verify_and_map: bool,
    pub handshake_first: HandshakeFirst,
    pub timeout: Duration,
}

impl Default for Tls {
    fn default() -> Self {
        Self {
            certificates: Vec::new(),
            ca_file: None,
            verify: false,
            verify_and_map: false,
            handshake_first: HandshakeFirst::No,
            timeout: Duration::from_secs(2),
        }
    }
}

/// Whether the TLS handshake comes before `INFO`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum HandshakeFirst {
    No,
    Always,
    /// A client that has not begun it after this long gets `INFO` in the clear.
    Within(Duration),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct WebSocket {
    pub host: String,
    /// 0 takes any free one.
    pub port: u16,
    pub tls: Option<Tls>,
    /// Each part that is given replaces the client port's.
    pub login: Login,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Monitoring {
    /// The client port's host unless given.
    pub host: Option<String>,
    /// `None` is off, and 0 takes any free port.
    pub port: Option<u16>,
    /// It speaks HTTPS, with the client port's certificates.
    pub is_secure: bool,
}
