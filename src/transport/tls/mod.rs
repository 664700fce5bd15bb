//! TLS 1.2 and 1.3 for one listener or for dialling, as a `tls` block asks. What the block forbids is never
//! negotiated.
//!
//! Sessions are not resumed, so every client's certificate is checked against the current settings and OCSP responders.

mod certificates;
mod client;
mod client_handshake;
mod connector;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod handshake;
mod hello;
mod ocsp;
mod p521;
mod records;
mod server_messages;
#[cfg(test)]
mod tests;
mod verifier;
mod x509;

use self::x509::pem;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider, kx_group};
use rustls::crypto::{CryptoProvider, SupportedKxGroup};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{ServerConfig, SupportedCipherSuite, SupportedProtocolVersion};
use tracing::warn;

use self::certificates::{Certificate, Certificates};
pub use self::client::client_config;
pub use self::client_handshake::{ClientHandshake, Session};
pub use self::connector::Connector;
pub use self::handshake::{Handshake, Outcome, Progress, TlsFacts};
pub use self::hello::HelloFilter;
use self::ocsp::PeerCheck;
pub use self::ocsp::on_revocation;
pub use self::records::{End, HANDSHAKE, HEADER_BYTES, Records, record_len};
use self::verifier::Verifier;
pub use self::x509::identity::{Identity, PeerCertificate};
pub use self::x509::names::Directory;
use crate::config::{Config, Tls, TlsVersion};

/// The cipher suites, fastest first. That is also the order that nats-server prefers.
static SUITES: [SupportedCipherSuite; 9] = [
    cipher_suite::TLS13_AES_128_GCM_SHA256,
    cipher_suite::TLS13_AES_256_GCM_SHA384,
    cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
    cipher_suite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
    cipher_suite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
    cipher_suite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
    cipher_suite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
    cipher_suite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
    cipher_suite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256,
];
/// The key exchange groups under nats-server's names, which are the only ones that a config may use.
static CURVES: [(&str, &dyn SupportedKxGroup); 7] = [
    ("X25519MLKEM768", kx_group::X25519MLKEM768),
    ("SecP256r1MLKEM768", kx_group::SECP256R1MLKEM768),
    ("SecP384r1MLKEM1024", kx_group::SECP384R1MLKEM1024),
    ("X25519", kx_group::X25519),
    ("CurveP256", kx_group::SECP256R1),
    ("CurveP384", kx_group::SECP384R1),
    ("CurveP521", &p521::P521),
];
const RATE_PERIOD: Duration = Duration::from_secs(1);

/// One listener's TLS. Its clients' handshakes must pass through a [`HelloFilter`].
pub struct Endpoint {
    pub config: Arc<ServerConfig>,
    /// Like `config`, but it asks for no client certificate.
    pub anonymous: Arc<ServerConfig>,
    /// When the listener's first certificate expires.
    pub not_after: jiff::Timestamp,
    /// When the current second of `connection_rate_limit` began, and the handshakes since.
    rate: Mutex<Option<(Instant, u64)>>,
}

impl Endpoint {
    /// Loads the certificates. If `staples` is false, no OCSP responder is asked.
    pub fn load(tls: &Tls, config: &Config, staples: bool) -> Result<Self, String> {
        let provider =
            Arc::new(CryptoProvider { cipher_suites: suites(tls), kx_groups: curves(tls), ..default_provider() });
        let certificates = tls.certificates.iter().map(|(cert_file, key_file)| {
            let certificate = Certificate::load(cert_file, key_file, &provider)?;
            if staples { certificate.with_staple(cert_file, tls, config) } else { Ok(certificate) }
        });
        let certificates = Arc::new(Certificates(certificates.collect::<Result<_, String>>()?));
        if certificates.0.is_empty() {
            return Err("cert_file and key_file are missing".into());
        }
        // As in nats-server, this error stops the broker from starting, but `-t` does not report it.
        if staples && tls.ocsp_peer.is_some() && !verifies(tls) {
            return Err("ocsp_peer needs verify, or clients show no certificate to check".into());
        }
        let peer_check = tls.ocsp_peer.map(|settings| PeerCheck::new(settings, &config.listeners.ocsp_cache));
        let versions = versions(&provider);
        let build = |verifier| {
            let builder = ServerConfig::builder_with_provider(Arc::clone(&provider)).with_protocol_versions(versions);
            let builder = builder.map_err(|error| error.to_string())?.with_client_cert_verifier(verifier);
            let mut config = builder.with_cert_resolver(Arc::clone(&certificates) as _);
            config.ignore_client_order = true;
            config.enable_secret_extraction = true;
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
            Ok::<_, String>(Arc::new(config))
        };
        let anonymous = build(WebPkiClientVerifier::no_client_auth())?;
        // A ca_file that cannot be read is an error even while nothing needs it.
        let needs_authorities = verifies(tls) || tls.ca_file.is_some();
        let authorities = needs_authorities.then(|| pem::authorities(tls.ca_file.as_deref())).transpose()?;
        let config = match authorities.filter(|_| verifies(tls)) {
            Some(authorities) => build(Arc::new(Verifier::new(authorities, peer_check, &provider)?))?,
            None => Arc::clone(&anonymous),
        };
        Ok(Self { config, anonymous, not_after: certificates.0[0].not_after, rate: Mutex::new(None) })
    }

    /// Counts a handshake that is about to begin, and says whether it is within `limit` for this second.
    pub fn admits(&self, limit: u64, now: Instant) -> bool {
        let mut rate = self.rate.lock().expect("a panic aborts");
        let (began, count) = rate.filter(|&(began, _)| now < began + RATE_PERIOD).unwrap_or((now, 0));
        *rate = Some((began, count + 1));
        if count == limit {
            warn!("Rejecting connections due to TLS rate limiting: more than {limit} in a second");
        }
        count < limit
    }
}

/// Whether clients must show a certificate.
pub fn verifies(tls: &Tls) -> bool {
    tls.verify || tls.verify_and_map
}

/// Whether `pinned_certs` lets this client in.
pub fn is_pinned(tls: &Tls, facts: Option<&TlsFacts>) -> bool {
    let client = facts.and_then(|facts| facts.client.as_ref());
    tls.pinned_certs.is_empty() || client.is_some_and(|client| tls.pinned_certs.contains(&client.chain[0].spki_sha256))
}

fn suite_name(suite: SupportedCipherSuite) -> &'static str {
    match suite.suite().as_str().unwrap_or_default() {
        "TLS13_AES_128_GCM_SHA256" => "TLS_AES_128_GCM_SHA256",
        "TLS13_AES_256_GCM_SHA384" => "TLS_AES_256_GCM_SHA384",
        "TLS13_CHACHA20_POLY1305_SHA256" => "TLS_CHACHA20_POLY1305_SHA256",
        name => name,
    }
}

/// A listener's suites.
fn suites(tls: &Tls) -> Vec<SupportedCipherSuite> {
    static UNMASKING: LazyLock<[SupportedCipherSuite; 9]> = LazyLock::new(|| SUITES.map(hello::with_unmasking));
    for name in tls.cipher_suites.iter().filter(|&name| SUITES.iter().all(|&suite| suite_name(suite) != name)) {
        warn!("The cipher suite {name} is not available, so no client will get it");
    }
    UNMASKING.into_iter().filter(|&suite| allows_suite(tls, suite)).collect()
}

/// As in Go, `cipher_suites` restricts only TLS 1.2.
fn allows_suite(tls: &Tls, suite: SupportedCipherSuite) -> bool {
    let is_listed = tls.cipher_suites.is_empty() || tls.cipher_suites.iter().any(|name| name == suite_name(suite));
    suite.tls13().is_some() || tls.min_version == TlsVersion::V1_2 && is_listed
}

fn versions(provider: &CryptoProvider) -> &'static [&'static SupportedProtocolVersion] {
    static NEWEST: &[&SupportedProtocolVersion] = &[&rustls::version::TLS13];
    let has_older = provider.cipher_suites.iter().any(|suite| suite.tls13().is_none());
    if has_older { rustls::ALL_VERSIONS } else { NEWEST }
}

fn curves(tls: &Tls) -> Vec<&'static dyn SupportedKxGroup> {
    let is_listed =
        |name| tls.curve_preferences.is_empty() || tls.curve_preferences.iter().any(|listed| listed == name);
    CURVES.iter().filter(|&&(name, _)| is_listed(name)).map(|&(_, group)| group).collect()
}
