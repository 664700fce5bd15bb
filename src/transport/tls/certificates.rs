//! The server's own certificates. A client gets the first one that it supports and that has the name it asked for.

use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::crypto::CryptoProvider;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use super::ocsp::{Stapler, gets_staple};
use super::x509::der::parse_certificate;
use super::x509::identity::{covers_host, dns_names};
use super::x509::pem;
use crate::config::{Config, OcspMode, Tls};

#[derive(Debug)]
pub struct Certificate {
    key: Arc<CertifiedKey>,
    stapler: Option<Stapler>,
    hosts: Vec<String>,
    pub not_after: Timestamp,
}

impl Certificate {
    pub fn load(cert_file: &Path, key_file: &Path, provider: &CryptoProvider) -> Result<Self, String> {
        let key = load_pair(cert_file, key_file, provider)?;
        let leaf = parse_certificate(&key.cert[0]).expect("it was loaded");
        let not_after = Timestamp::from_second(leaf.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX);
        Ok(Self { hosts: dns_names(&leaf), not_after, stapler: None, key: Arc::new(key) })
    }

    pub fn with_staple(self, cert_file: &Path, tls: &Tls, config: &Config) -> Result<Self, String> {
        Ok(Self { stapler: Stapler::start(&self.key, cert_file, tls, config)?, ..self })
    }

    pub fn gets_staple(&self, mode: OcspMode) -> bool {
        gets_staple(&parse_certificate(&self.key.cert[0]).expect("it was loaded"), mode)
    }

    /// Whether one of these distinguished names has issued a certificate of the chain.
    fn has_issuer_among(&self, names: &[&[u8]]) -> bool {
        self.key.cert.iter().filter_map(|der| parse_certificate(der)).any(|it| names.contains(&it.issuer().as_raw()))
    }

    /// Whether the certificate is for `host`, which rustls gives in lower case.
    fn is_for_host(&self, host: &str) -> bool {
        covers_host(&self.hosts, host)
    }
}

/// Loads a certificate chain, and the key of its first certificate.
pub fn load_pair(cert_file: &Path, key_file: &Path, provider: &CryptoProvider) -> Result<CertifiedKey, String> {
    let chain = pem::certificates("cert_file", cert_file)?;
    let key = provider.key_provider.load_private_key(pem::private_key(key_file)?).map_err(|_| {
        format!(
            "key_file {key_file:?} is none of RSA with 2048 to 8192 bits, ECDSA on P-256, P-384 or P-521, and Ed25519"
        )
    })?;
    let leaf = parse_certificate(&chain[0])
        .ok_or_else(|| format!("cert_file {cert_file:?} does not begin with an X.509 certificate"))?;
    if key.public_key().is_some_and(|public| *public != *leaf.public_key().raw) {
        return Err(format!("key_file {key_file:?} does not match the first certificate in {cert_file:?}"));
    }
    Ok(CertifiedKey::new(chain, key))
}

/// A `tls` block's certificates. A listener has at least one.
#[derive(Debug)]
pub struct Certificates(pub Vec<Certificate>);

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let suits = |certificate: &&Certificate| {
            hello.server_name().is_none_or(|host| certificate.is_for_host(host))
                && certificate.key.key.choose_scheme(hello.signature_schemes()).is_some()
        };
        let chosen = self.0.iter().find(suits).or(self.0.first())?;
        chosen.stapler.as_ref().map_or_else(|| Some(Arc::clone(&chosen.key)), Stapler::stapled)
    }
}

/// A server that this one dials gets the first certificate from an authority that it asks for, or else the first.
impl ResolvesClientCert for Certificates {
    fn resolve(&self, authorities: &[&[u8]], schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let mut usable = self.0.iter().filter(|certificate| certificate.key.key.choose_scheme(schemes).is_some());
        let chosen = usable.clone().find(|certificate| certificate.has_issuer_among(authorities)).or(usable.next())?;
        Some(Arc::clone(&chosen.key))
    }

    fn has_certs(&self) -> bool {
        !self.0.is_empty()
    }
}
