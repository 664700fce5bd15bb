//! Admits a client that holds the key of a certificate that `ca_file` vouches for, and that `ocsp_peer` lets pass.

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};
use x509_parser::certificate::X509Certificate;

use super::hello::unmask;
use super::ocsp::PeerCheck;
use super::x509::authorities::{Authorities, Role};
use super::x509::der::{parse_certificate, public_key};

#[derive(Debug)]
pub struct Verifier {
    authorities: Authorities,
    /// The subjects of all certificates in `ca_file`. A client presents only a certificate whose issuer is among these.
    hints: Vec<DistinguishedName>,
    peer_check: Option<PeerCheck>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub fn new(
        authorities: Vec<CertificateDer<'static>>,
        peer_check: Option<PeerCheck>,
        provider: &CryptoProvider,
    ) -> Result<Self, String> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.iter().cloned());
        if roots.is_empty() {
            return Err("ca_file holds no certificate that can be parsed".into());
        }
        let algorithms = provider.signature_verification_algorithms;
        let authorities = Authorities::new(Role::Client, authorities, algorithms.all);
        Ok(Self { authorities, hints: roots.subjects(), peer_check, algorithms })
    }
}

pub fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, Error> {
    parse_certificate(der).ok_or(CertificateError::BadEncoding.into())
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let leaf = parse(leaf)?;
        let issuers = self.authorities.verify_chain(&leaf, intermediates, now)?;
        if let Some(check) = &self.peer_check
            && !check.admits(&leaf, &issuers.iter().map(parse).collect::<Result<Vec<_>, _>>()?)
        {
            return Err(CertificateError::Revoked.into());
        }
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        // In TLS 1.2 the client signs the messages themselves rather than their hash, so they must be unmasked here.
        verify_tls12_signature(&unmask(message), certificate, signed, &self.algorithms)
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

/// rustls's own check would parse the certificate with webpki, which refuses some that are sound.
pub fn verify_tls12_signature(
    message: &[u8],
    certificate: &CertificateDer<'_>,
    signed: &DigitallySignedStruct,
    algorithms: &WebPkiSupportedAlgorithms,
) -> Result<HandshakeSignatureValid, Error> {
    let certificate = parse(certificate)?;
    let (key_algorithm, key) = public_key(&certificate).ok_or(CertificateError::BadEncoding)?;
    let of_scheme = algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
    let is_valid = of_scheme.flat_map(|(_, algorithms)| *algorithms).any(|algorithm| {
        *algorithm.public_key_alg_id() == *key_algorithm
            && algorithm.verify_signature(key, message, signed.signature()).is_ok()
    });
    is_valid.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
}

pub fn verify_tls13_signature(
    message: &[u8],
    certificate: &CertificateDer<'_>,
    signed: &DigitallySignedStruct,
    algorithms: &WebPkiSupportedAlgorithms,
) -> Result<HandshakeSignatureValid, Error> {
    let certificate = parse(certificate)?;
    verify_tls13_signature_with_raw_key(message, &certificate.public_key().raw.into(), signed, algorithms)
}
