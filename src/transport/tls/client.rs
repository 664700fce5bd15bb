//! TLS for the tools that connect to a server. They verify certificates, and load their own, in the same way as the
//! broker.

use std::path::Path;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::SingleCertAndKey;
use rustls::{CipherSuite, ClientConfig, DigitallySignedStruct, Error, SignatureScheme};

use super::certificates::load_pair;
use super::default_provider;
use super::p521::P521;
use super::verifier::{parse, verify_tls12_signature, verify_tls13_signature};
use super::x509::authorities::{Authorities, Role, check_name};
use super::x509::pem;

/// `authorities` replace the system's. `identity` is a certificate file and its key file.
pub fn client_config(authorities: Option<&Path>, identity: Option<(&Path, &Path)>) -> Result<ClientConfig, String> {
    let mut provider = default_provider();
    // Go's servers choose this suite whatever the order. Putting it first gets the same from servers that follow the
    // client's order.
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    provider.kx_groups.push(&P521);
    let trusted = match authorities {
        Some(path) => pem::certificates("ca_file", path)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let identity = identity.map(|(cert_file, key_file)| load_pair(cert_file, key_file, &provider)).transpose()?;
    let algorithms = provider.signature_verification_algorithms;
    let verifier = ServerVerifier { authorities: Authorities::new(Role::Server, trusted, algorithms.all), algorithms };

    let builder = ClientConfig::builder_with_provider(Arc::new(provider)).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| error.to_string())?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
        None => builder.with_no_client_auth(),
    };
    // Each connection stands for a client of its own, which has no session to resume.
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// Accepts a server whose certificate has a trusted chain and the name that was dialled, if the server holds its key.
#[derive(Debug)]
struct ServerVerifier {
    authorities: Authorities,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _staple: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let leaf = parse(leaf)?;
        self.authorities.verify_chain(&leaf, intermediates, now)?;
        check_name(&leaf, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
