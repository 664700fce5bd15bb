//! The TLS with which this server dials others, as one `tls` block asks. Unless the block is `insecure`, it accepts
//! only a server whose certificate has a trusted chain and the name that was dialled. The server must hold that
//! certificate's key in either case.

use std::sync::Arc;
use std::time::Duration;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, UnbufferedClientConnection};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, SignatureScheme};

use super::certificates::{Certificate, Certificates};
use super::ocsp::{PeerCheck, check_staple};
use super::verifier::{parse, verify_tls12_signature, verify_tls13_signature};
use super::x509::authorities::{Authorities, Role, check_name};
use super::x509::identity::sha256;
use super::x509::pem;
use super::{SUITES, allows_suite, curves, default_provider, versions};
use crate::config::{Config, Tls};
use crate::transport::ListenerKind;

pub struct Connector {
    provider: Arc<CryptoProvider>,
    certificates: Arc<Certificates>,
    policy: Arc<Policy>,
    /// For the whole handshake.
    pub timeout: Duration,
}

/// What is asked of any server's certificate.
#[derive(Debug)]
struct Policy {
    /// `None` with `insecure`.
    authorities: Option<Authorities>,
    /// The `pinned_certs` of the block and of the listener of its kind. Each list that is not empty must have the key.
    pins: [Vec<[u8; 32]>; 2],
    peer_check: Option<PeerCheck>,
    needs_staple: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Connector {
    /// `kind` is that of the links that it dials.
    pub fn load(tls: &Tls, kind: ListenerKind, config: &Config) -> Result<Self, String> {
        let cipher_suites = SUITES.into_iter().filter(|&suite| allows_suite(tls, suite)).collect();
        let provider = Arc::new(CryptoProvider { cipher_suites, kx_groups: curves(tls), ..default_provider() });
        let certificates = tls.certificates.iter().map(|(cert, key)| Certificate::load(cert, key, &provider));
        let certificates = Certificates(certificates.collect::<Result<_, _>>()?);
        // A ca_file that cannot be read is an error even while nothing needs it.
        let needs_authorities = !tls.insecure || tls.ca_file.is_some();
        let trusted = needs_authorities.then(|| pem::authorities(tls.ca_file.as_deref())).transpose()?;
        let algorithms = provider.signature_verification_algorithms;
        let listeners = &config.listeners;
        // As in nats-server, a leaf node asks its hub's responder, and routes and gateways that staple expect a staple.
        let is_leaf = kind == ListenerKind::Leaf;
        let policy = Policy {
            authorities: trusted.filter(|_| !tls.insecure).map(|it| Authorities::new(Role::Server, it, algorithms.all)),
            pins: [Some(tls), kind.link_tls(config)].map(|it| it.map(|it| it.pinned_certs.clone()).unwrap_or_default()),
            peer_check: tls.ocsp_peer.filter(|_| is_leaf).map(|it| PeerCheck::new(it, &listeners.ocsp_cache)),
            needs_staple: !is_leaf && certificates.0.iter().any(|own| own.gets_staple(listeners.ocsp.mode)),
            algorithms,
        };
        if tls.insecure && (policy.peer_check.is_some() || policy.needs_staple) {
            return Err("insecure leaves no verified chain for OCSP to check".into());
        }
        Ok(Self { provider, certificates: Arc::new(certificates), policy: Arc::new(policy), timeout: tls.timeout })
    }

    pub(super) fn connect(&self, host: &str, tls_name: Option<&str>) -> Result<UnbufferedClientConnection, String> {
        let read_name = |name: &str| ServerName::try_from(name.to_owned()).ok();
        let host = read_name(host).ok_or("the host is not a name that a certificate can have")?;
        let alias = tls_name.filter(|_| matches!(host, ServerName::IpAddress(_))).and_then(read_name);
        // Only a name can be sent, and a server with several certificates chooses by it.
        let sent_name = alias.unwrap_or_else(|| host.clone());
        let verifier = Arc::new(HostVerifier { policy: Arc::clone(&self.policy), host });

        let builder = ClientConfig::builder_with_provider(Arc::clone(&self.provider));
        let builder = builder.with_protocol_versions(versions(&self.provider)).map_err(|error| error.to_string())?;
        let builder = builder.dangerous().with_custom_certificate_verifier(verifier);
        let mut config = builder.with_client_cert_resolver(Arc::clone(&self.certificates) as _);
        config.enable_secret_extraction = true;
        config.resumption = Resumption::disabled();
        UnbufferedClientConnection::new(Arc::new(config), sent_name).map_err(|error| error.to_string())
    }
}

#[derive(Debug)]
struct HostVerifier {
    policy: Arc<Policy>,
    host: ServerName<'static>,
}

impl ServerCertVerifier for HostVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        sent_name: &ServerName<'_>,
        staple: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let (policy, leaf) = (&self.policy, parse(leaf)?);
        let key_hash = sha256(leaf.public_key().raw);
        if policy.pins.iter().any(|pins| !pins.is_empty() && !pins.contains(&key_hash)) {
            return Err(Error::General("certificate not pinned".into()));
        }
        let Some(authorities) = &policy.authorities else { return Ok(ServerCertVerified::assertion()) };
        let issuers = authorities.verify_chain(&leaf, intermediates, now)?;
        let issuers = issuers.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
        check_name(&leaf, &self.host).or_else(|_| check_name(&leaf, sent_name))?;
        if policy.needs_staple {
            check_staple(&leaf, issuers.first().unwrap_or(&leaf), staple)
                .map_err(|cause| Error::General(format!("bad OCSP staple: {cause}")))?;
        }
        if policy.peer_check.as_ref().is_some_and(|check| !check.admits(&leaf, &issuers)) {
            return Err(CertificateError::Revoked.into());
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signed, &self.policy.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signed, &self.policy.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.policy.algorithms.supported_schemes()
    }
}
