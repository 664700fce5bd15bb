//! The ways in besides plain TCP: TLS, WebSocket, a Unix socket, and the monitoring port.

use std::path::PathBuf;
use std::time::Duration;

use super::access::Login;
use crate::metrics::Sampling;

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
    pub ocsp: Ocsp,
    pub ocsp_cache: OcspCache,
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
    /// By their IANA names, each one of `CIPHER_SUITES`. They bind TLS 1.2 only, and empty allows every sound one.
    pub cipher_suites: Vec<String>,
    /// Lets that list name suites that are known to be weak.
    pub allow_insecure_cipher_suites: bool,
    /// By nats-server's names, each one of `CURVES`. Empty allows all.
    pub curve_preferences: Vec<String>,
    pub min_version: TlsVersion,
    /// SHA-256 hashes of SubjectPublicKeyInfo. If there are any, a client's certificate must have one of them.
    pub pinned_certs: Vec<[u8; 32]>,
    /// Handshakes that may begin in one second.
    pub connection_rate_limit: Option<u64>,
    /// `None` unless clients' certificates are checked with their issuers.
    pub ocsp_peer: Option<OcspPeer>,
    /// When this server dials, it takes any certificate.
    pub insecure: bool,
    /// The certificate of a route or a gateway that dials in must name the host of a configured URL.
    pub checks_known_urls: bool,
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
            cipher_suites: Vec::new(),
            allow_insecure_cipher_suites: false,
            curve_preferences: Vec::new(),
            min_version: TlsVersion::V1_2,
            pinned_certs: Vec::new(),
            connection_rate_limit: None,
            ocsp_peer: None,
            insecure: false,
            checks_known_urls: false,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TlsVersion {
    V1_2,
    V1_3,
}

/// The suites that a config may name.
pub const CIPHER_SUITES: &[&str] = &[
    "TLS_AES_128_GCM_SHA256",
    "TLS_AES_256_GCM_SHA384",
    "TLS_CHACHA20_POLY1305_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256",
    "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256",
];

/// And those that it may name with `allow_insecure_cipher_suites`.
pub const INSECURE_CIPHER_SUITES: &[&str] = &[
    "TLS_RSA_WITH_RC4_128_SHA",
    "TLS_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA",
    "TLS_RSA_WITH_AES_256_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA256",
    "TLS_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_ECDSA_WITH_RC4_128_SHA",
    "TLS_ECDHE_RSA_WITH_RC4_128_SHA",
    "TLS_ECDHE_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA256",
];

pub const CURVES: &[&str] =
    &["X25519MLKEM768", "SecP384r1MLKEM1024", "SecP256r1MLKEM768", "X25519", "CurveP256", "CurveP384", "CurveP521"];

/// How a client's certificate is checked with the responder that it names.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct OcspPeer {
    pub allowed_clockskew: Duration,
    pub ca_timeout: Duration,
    pub cache_ttl_when_next_update_unset: Duration,
    /// A failed check is logged, and the client is let in.
    pub warn_only: bool,
    pub unknown_is_good: bool,
    pub allow_when_ca_unreachable: bool,
}

impl Default for OcspPeer {
    fn default() -> Self {
        Self {
            allowed_clockskew: Duration::from_secs(30),
            ca_timeout: Duration::from_secs(2),
            cache_ttl_when_next_update_unset: Duration::from_secs(3600),
            warn_only: false,
            unknown_is_good: false,
            allow_when_ca_unreachable: false,
        }
    }
}

/// Stapling, for the server's own certificates.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Ocsp {
    pub mode: OcspMode,
    /// Responders to ask in place of those that the certificate names.
    pub urls: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum OcspMode {
    /// Staples to a certificate that is marked must-staple.
    #[default]
    Auto,
    /// The same, and the server stops if that certificate is revoked.
    Must,
    /// Staples to every certificate, and the server stops if one is revoked.
    Always,
    Never,
}

/// Keeps the responses about clients' certificates.
#[derive(Debug, Clone, PartialEq)]
pub struct OcspCache {
    pub is_enabled: bool,
    /// The directory that keeps them across restarts.
    pub local_store: PathBuf,
    /// A response that says "revoked" outlives its expiry.
    pub preserve_revoked: bool,
}

impl Default for OcspCache {
    fn default() -> Self {
        Self { is_enabled: true, local_store: "_rc_".into(), preserve_revoked: false }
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
    /// Allows a listener without `tls`. It does not switch off a `tls` that is given.
    pub no_tls: bool,
    /// The host, and optionally the port, that a cluster would announce for this listener.
    pub advertise: Option<(String, Option<u16>)>,
    /// A request's `Origin`, if it has one, must be its own scheme, host and port.
    pub same_origin: bool,
    /// If there are any, a request's `Origin`, if it has one, must be among them.
    pub allowed_origins: Vec<WebOrigin>,
    /// For TLS and the upgrade request together.
    pub handshake_timeout: Option<Duration>,
    /// Offers permessage-deflate.
    pub compression: bool,
    /// The names of cookies that stand in for what `CONNECT` leaves out.
    pub user_cookie: Option<String>,
    pub pass_cookie: Option<String>,
    pub token_cookie: Option<String>,
    /// Added to the upgrade response. The names are HTTP tokens, and the values hold no control characters but tabs.
    pub headers: Vec<(String, String)>,
    /// In place of `limits.ping_interval`.
    pub ping_interval: Option<Duration>,
}

/// Where a page came from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WebOrigin {
    pub is_https: bool,
    /// In lower case, and without the brackets of an IPv6 address.
    pub host: String,
    /// 80 or 443 unless given.
    pub port: u16,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Monitoring {
    /// The client port's host unless given.
    pub host: Option<String>,
    /// `None` is off, and 0 takes any free port.
    pub port: Option<u16>,
    /// It speaks HTTPS, with the client port's certificates.
    pub is_secure: bool,
    /// What every path starts with: empty, or like `/nats`, with a slash first and none last.
    pub base_path: String,
    /// Closed connections that `/connz` remembers.
    pub max_closed_clients: usize,
    /// The messages that `/latencyz` times.
    pub latency_sampling: Sampling,
}

impl Default for Monitoring {
    fn default() -> Self {
        Self {
            host: None,
            port: None,
            is_secure: false,
            base_path: String::new(),
            max_closed_clients: 10_000,
            latency_sampling: Sampling::Auto,
        }
    }
}
