//! What lies between a socket and the NATS protocol: the PROXY protocol, TLS, WebSocket and S2.
//!
//! A connection that needs any of them has an [`Opening`] until they are set up, and a [`Codec`] from then on. Neither
//! does I/O or reads a clock. A plain connection has neither.

mod codec;
mod connectors;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
pub mod http_head;
mod opening;
mod pool;
mod proxy;
pub mod s2;
mod tls;
mod websocket;

use std::sync::Arc;

pub use self::codec::{Codec, EndOfInput, InflateMode, Workspace};
use self::connectors::Connectors;
pub use self::opening::{Opening, OpeningContext, Step};
pub use self::s2::{Decompressor, READ_BLOCK_BYTES_MAX};
use self::tls::Endpoint;
pub use self::tls::{
    ClientHandshake, Connector, Directory, HEADER_BYTES as RECORD_HEADER_BYTES, Handshake, HelloFilter, Identity,
    PeerCertificate, Progress, TlsFacts, client_config, on_revocation, record_len,
};
pub use self::websocket::{UpgradeRequest, WebFacts};
use crate::config::{Config, HandshakeFirst, LinkListener, Tls};

/// The listener that a connection came through.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ListenerKind {
    Tcp,
    Unix,
    WebSocket,
    /// The broker's own client in the system account. It needs no login, and counts as no connection.
    Internal,
    /// These three are also the kinds of the links that this server has dialled.
    Route,
    Leaf,
    Gateway,
    /// What a WebSocket connection becomes once it has asked for `/leafnode`.
    LeafWebSocket,
}

impl ListenerKind {
    /// Whether this is the client port or its Unix socket, which the top-level settings are for.
    fn is_client_port(self) -> bool {
        matches!(self, Self::Tcp | Self::Unix)
    }

    /// The `tls` block of a port that other servers connect to.
    fn link_tls(self, config: &Config) -> Option<&Tls> {
        let links = &config.links;
        let listener: &LinkListener = match self {
            Self::Route => &links.cluster.as_ref()?.listener,
            Self::Leaf => links.leafnodes.listener.as_ref()?,
            Self::Gateway => &links.gateway.as_ref()?.listener,
            _ => return None,
        };
        listener.tls.as_ref()
    }
}

/// The TLS setups of the listeners and for dialling, loaded from the files that the config names.
#[derive(Default)]
pub struct Transports {
    client: Option<Endpoint>,
    websocket: Option<Endpoint>,
    route: Option<Endpoint>,
    leaf: Option<Endpoint>,
    gateway: Option<Endpoint>,
    pub(crate) connectors: Connectors,
}

impl Transports {
    /// Reads the files and fetches OCSP staples, so it is not for a shard to call.
    pub fn load(config: &Config) -> Result<Self, String> {
        Self::read(config, true)
    }

    /// Checks the files as `load` would, without using the network.
    pub fn check(config: &Config) -> Result<(), String> {
        Self::read(config, false).map(drop)
    }

    fn read(config: &Config, staples: bool) -> Result<Self, String> {
        let load = |block: &str, tls: Option<&Tls>| {
            tls.map(|tls| Endpoint::load(tls, config, staples)).transpose().map_err(|cause| format!("{block}: {cause}"))
        };
        let mutual = |kind: ListenerKind| kind.link_tls(config).map(|tls| Tls { verify: true, ..tls.clone() });
        let listeners = &config.listeners;
        Ok(Self {
            client: load("tls", listeners.tls.as_ref())?,
            websocket: load("websocket tls", listeners.websocket.as_ref().and_then(|web| web.tls.as_ref()))?,
            route: load("cluster tls", mutual(ListenerKind::Route).as_ref())?,
            leaf: load("leafnodes tls", ListenerKind::Leaf.link_tls(config))?,
            gateway: load("gateway tls", mutual(ListenerKind::Gateway).as_ref())?,
            connectors: Connectors::load(config)?,
        })
    }

    /// The TLS config of the monitoring port. It has the client port's certificates, and asks for no client
    /// certificate.
    pub fn https(&self) -> Option<Arc<rustls::ServerConfig>> {
        self.client.as_ref().map(|endpoint| Arc::clone(&endpoint.anonymous))
    }

    /// When the listener's first certificate expires.
    pub fn not_after(&self, listener_kind: ListenerKind) -> Option<jiff::Timestamp> {
        self.endpoint(listener_kind).map(|endpoint| endpoint.not_after)
    }

    fn endpoint(&self, listener_kind: ListenerKind) -> Option<&Endpoint> {
        match listener_kind {
            ListenerKind::Tcp | ListenerKind::Unix | ListenerKind::Internal => self.client.as_ref(),
            ListenerKind::WebSocket | ListenerKind::LeafWebSocket => self.websocket.as_ref(),
            ListenerKind::Route => self.route.as_ref(),
            ListenerKind::Leaf => self.leaf.as_ref(),
            ListenerKind::Gateway => self.gateway.as_ref(),
        }
    }
}

/// What TLS a listener asks of its clients.
#[derive(Clone, Copy)]
pub struct Security<'a> {
    pub tls: &'a Tls,
    /// A client that has received `INFO` in the clear may continue without TLS.
    pub is_optional: bool,
    first: HandshakeFirst,
}

impl<'a> Security<'a> {
    /// `None` if the listener has no TLS.
    pub fn of(listener_kind: ListenerKind, config: &'a Config) -> Option<Self> {
        let listeners = &config.listeners;
        match listener_kind {
            ListenerKind::Internal => None,
            ListenerKind::Route | ListenerKind::Gateway => {
                Some(Self { tls: listener_kind.link_tls(config)?, is_optional: false, first: HandshakeFirst::Always })
            }
            ListenerKind::Leaf => {
                let tls = listener_kind.link_tls(config)?;
                Some(Self { tls, is_optional: false, first: tls.handshake_first })
            }
            ListenerKind::WebSocket | ListenerKind::LeafWebSocket => {
                let tls = listeners.websocket.as_ref()?.tls.as_ref()?;
                Some(Self { tls, is_optional: false, first: HandshakeFirst::Always })
            }
            ListenerKind::Tcp | ListenerKind::Unix => {
                let tls = listeners.tls.as_ref()?;
                // Nobody can overhear a Unix socket, so TLS is optional there unless client certificates decide who may
                // connect.
                if listener_kind == ListenerKind::Unix && !tls::verifies(tls) && tls.pinned_certs.is_empty() {
                    return Some(Self { tls, is_optional: true, first: HandshakeFirst::No });
                }
                let is_optional = listeners.allow_non_tls && tls.handshake_first != HandshakeFirst::Always;
                Some(Self { tls, is_optional, first: tls.handshake_first })
            }
        }
    }

    pub fn verifies(&self) -> bool {
        tls::verifies(self.tls)
    }

    /// Whether a connection may begin the protocol, given its TLS session if it has one. A reload during the opening
    /// may have unpinned its certificate, or started to require one.
    pub fn may_begin_protocol(listener_kind: ListenerKind, config: &Config, facts: Option<&TlsFacts>) -> bool {
        let needs_certificate = Security::of(listener_kind, config).is_some_and(|security| security.verifies());
        Self::allows(listener_kind, config, facts)
            && !(needs_certificate && facts.is_some_and(|it| it.client.is_none()))
    }

    /// Whether a connection passes its listener's `pinned_certs`, given its TLS session if it has one.
    pub fn allows(listener_kind: ListenerKind, config: &Config, facts: Option<&TlsFacts>) -> bool {
        Security::of(listener_kind, config)
            .is_none_or(|security| facts.is_none() && security.is_optional || tls::is_pinned(security.tls, facts))
    }
}
