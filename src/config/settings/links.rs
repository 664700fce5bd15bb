//! The settings of links to other servers: the `cluster`, `leafnodes` and `gateway` blocks.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::WriteTimeout;
use super::access::{Secret, SubjectRules, User};
use super::link_url::UrlParts;
use super::listeners::Tls;

#[derive(Debug, Clone, PartialEq)]
pub struct Links {
    /// The configured name: the cluster's, or else the gateway's. It needs no cluster port.
    pub cluster_name: Option<String>,
    /// `None` without a cluster port.
    pub cluster: Option<Cluster>,
    pub leafnodes: Leafnodes,
    /// `None` without a gateway port.
    pub gateway: Option<Gateway>,
    /// Of the failed attempts at a first connection, the first and then every so manyth is logged as an error.
    pub connect_error_reports: u32,
    /// The same for a connection that has been lost.
    pub reconnect_error_reports: u32,
    /// `default_js_domain`, by account. An empty domain lets `$JS.API` cross that account's leaf links.
    pub default_js_domains: BTreeMap<String, String>,
}

impl Default for Links {
    fn default() -> Self {
        Self {
            cluster_name: None,
            cluster: None,
            leafnodes: Leafnodes::default(),
            gateway: None,
            connect_error_reports: 3600,
            reconnect_error_reports: 1,
            default_js_domains: BTreeMap::new(),
        }
    }
}

impl Links {
    pub fn has_leafnodes(&self) -> bool {
        self.leafnodes.listener.is_some() || !self.leafnodes.remotes.is_empty()
    }

    pub fn has_any(&self) -> bool {
        self.cluster.is_some() || self.gateway.is_some() || self.has_leafnodes()
    }
}

/// A port that other servers connect to.
#[derive(Debug, Clone, PartialEq)]
pub struct LinkListener {
    pub host: String,
    /// 0 takes any free port.
    pub port: u16,
    /// The host, and optionally the port, that other servers are told in place of these.
    pub advertise: Option<(String, Option<u16>)>,
    pub no_advertise: bool,
    /// Routes and gateways dial with it too, and its `verify` is always set for them.
    pub tls: Option<Tls>,
    /// Who may connect. A route or a gateway has one user at most, in `$G`. With none, anybody may open those, and a
    /// leaf node logs in as a client would.
    pub users: Vec<User>,
    pub auth_timeout: Option<Duration>,
}

/// Replaces the server's own settings for one kind of link.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct LinkTimeouts {
    pub ping_interval: Option<Duration>,
    pub ping_max: Option<u32>,
    pub write_deadline: Option<Duration>,
    pub write_timeout: Option<WriteTimeout>,
}

/// How a server that was learnt of, and not configured, is dialled again.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Retries {
    pub connect_retries: u32,
    /// The wait between attempts grows to 30 seconds, and not only to one. This applies to configured servers too.
    pub connect_backoff: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Cluster {
    pub listener: LinkListener,
    pub routes: Vec<LinkUrl>,
    /// `None` where pooling is off.
    pub pool_size: Option<usize>,
    /// The accounts with a connection of their own. The system account is among them, unless pooling is off.
    pub pinned_accounts: Vec<String>,
    pub compression: Compression,
    pub import: SubjectRules,
    pub export: SubjectRules,
    pub retries: Retries,
    pub timeouts: LinkTimeouts,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Leafnodes {
    pub listener: Option<LinkListener>,
    /// The account of leaf nodes that need no login, in place of `$G`.
    pub default_account: Option<String>,
    /// For the links that this server accepts.
    pub compression: Compression,
    /// The oldest version that may connect, as major, minor and patch.
    pub min_version: Option<[u32; 3]>,
    /// One leaf node is not told of another's interest.
    pub isolate: bool,
    /// Those that are `disabled` are left out.
    pub remotes: Vec<LeafRemote>,
    /// The wait between attempts to reach a remote; `None` is one second.
    pub reconnect_interval: Option<Duration>,
    pub timeouts: LinkTimeouts,
}

/// A server, or a cluster, that this one keeps one leaf link to.
#[derive(Debug, Clone, PartialEq)]
pub struct LeafRemote {
    /// At least one. Either all are WebSocket URLs or none is.
    pub urls: Vec<LinkUrl>,
    /// The local account.
    pub account: String,
    /// A user's seed, from `nkey`.
    pub nkey_seed: Option<Secret>,
    /// The user JWT and the seed in the `credentials` file.
    pub credentials: Option<(Secret, Secret)>,
    /// It may have no certificate.
    pub tls: Option<Tls>,
    /// This side acts as the hub, although it dials.
    pub is_hub: bool,
    pub deny_imports: Vec<String>,
    pub deny_exports: Vec<String>,
    pub compression: Compression,
    pub no_randomize: bool,
    pub ignore_discovered_servers: bool,
    pub ws_compression: bool,
    pub ws_no_masking: bool,
    /// For making the TCP connection.
    pub dial_timeout: Duration,
    pub first_info_timeout: Duration,
    /// This link is not told of other leaf nodes' interest.
    pub isolate: bool,
    /// The other side is asked for the same.
    pub request_isolation: bool,
    pub proxy: Option<HttpProxy>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct HttpProxy {
    pub host: String,
    pub port: u16,
    pub login: Option<(String, Secret)>,
    pub timeout: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Gateway {
    pub name: String,
    pub listener: LinkListener,
    /// The other clusters. An entry with this gateway's own name is left out.
    pub remotes: Vec<GatewayRemote>,
    /// The URLs of that entry.
    pub own_urls: Vec<LinkUrl>,
    pub reject_unknown: bool,
    pub retries: Retries,
    pub timeouts: LinkTimeouts,
}

#[derive(Debug, Clone, PartialEq)]
pub struct GatewayRemote {
    pub name: String,
    pub urls: Vec<LinkUrl>,
    /// `None` means the listener's.
    pub tls: Option<Tls>,
}

/// Where another server is. `Display` shows the host and the port alone.
#[derive(Debug, Clone, PartialEq)]
pub struct LinkUrl {
    pub scheme: LinkScheme,
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: u16,
    /// A user and its password. A user alone stands for a token.
    pub login: Option<(Secret, Option<Secret>)>,
    /// What precedes `/leafnode` in a WebSocket request; empty, or with a slash first and none last.
    pub path: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LinkScheme {
    /// `nats`, `nats-route`, `nats-leaf`, `tls` or any other that is not below.
    Nats,
    Ws,
    Wss,
}

impl LinkUrl {
    /// Reads a URL, or a bare `host:port` as servers gossip it. `default_port` is for a URL that has none.
    pub fn parse(text: &str, default_port: Option<u16>) -> Result<Self, String> {
        UrlParts::of(text)?.into_url(default_port)
    }
}

impl fmt::Display for LinkUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, .. } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// What one side of a link wants of compression.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Compression {
    NotSupported,
    Off,
    /// Compresses only if the other side asks.
    #[default]
    Accept,
    Fixed(S2Level),
    /// One to four ascending round-trip times: the longest for no compression, for `Fast`, for `Better` and for `Best`.
    /// A zero skips its level, and the last is never zero.
    Auto(Vec<Duration>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum S2Level {
    Uncompressed,
    Fast,
    Better,
    Best,
}
