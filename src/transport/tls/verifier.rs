//! Admits the clients whose certificates nats-server admits.
//!
//! webpki judges chains. It has no place for two kinds that home-made authorities often produce, so those are judged
//! here: a certificate that is itself in `ca_file`, and one of version 1 that an authority in `ca_file` signed.

use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};
use x509_parser::certificate::X509Certificate;
use x509_parser::time::ASN1Time;
use x509_parser::x509::X509Version;

use super::der::{is_issued_by, parse_certificate, public_key};
use super::ocsp::PeerCheck;

#[derive(Debug)]
pub struct Verifier {
    webpki: Arc<dyn ClientCertVerifier>,
    authorities: Vec<CertificateDer<'static>>,
    peer_check: Option<PeerCheck>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub fn new(
        authorities: Vec<CertificateDer<'static>>,
        peer_check: Option<PeerCheck>,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Self, String> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.iter().cloned());
        let webpki = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), Arc::clone(provider)).build();
        let webpki = webpki.map_err(|_| "ca_file holds no certificate that can be parsed")?;
        Ok(Self { webpki, authorities, peer_check, algorithms: provider.signature_verification_algorithms })
    }

    fn is_trusted_directly(&self, certificate: &X509Certificate<'_>, now: UnixTime) -> bool {
        let Ok(now) = ASN1Time::from_timestamp(now.as_secs() as i64) else { return false };
        let vouches = |authority: X509Certificate<'_>| {
            let may_sign = authority.is_ca() || authority.version() == X509Version::V1;
            let has_signed = || {
                certificate.version() == X509Version::V1
                    && certificate.extensions().is_empty()
                    && matches!(authority.name_constraints(), Ok(None))
                    && is_issued_by(certificate, &authority)
            };
            (authority.as_raw() == certificate.as_raw() || may_sign && has_signed())
                && authority.validity().is_valid_at(now)
                && is_for_clients(&authority)
        };
        certificate.validity().is_valid_at(now)
            && self.authorities.iter().filter_map(|authority| parse_certificate(authority)).any(vouches)
    }
}

fn is_for_clients(certificate: &X509Certificate<'_>) -> bool {
    certificate.extended_key_usage().is_ok_and(|uses| uses.is_none_or(|uses| uses.value.any || uses.value.client_auth))
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, Error> {
    parse_certificate(der).ok_or(CertificateError::BadEncoding.into())
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.webpki.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        if let Err(error) = self.webpki.verify_client_cert(leaf, intermediates, now)
            && !self.is_trusted_directly(&parse(leaf)?, now)
        {
            return Err(error);
        }
        if let Some(check) = &self.peer_check
            && !check.admits(&parse(leaf)?, intermediates, &self.authorities)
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
        let certificate = parse(certificate)?;
        let (key_algorithm, key) = public_key(&certificate).ok_or(CertificateError::BadEncoding)?;
        let of_scheme = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let is_valid = of_scheme.flat_map(|(_, algorithms)| *algorithms).any(|algorithm| {
            *algorithm.public_key_alg_id() == *key_algorithm
                && algorithm.verify_signature(key, message, signed.signature()).is_ok()
        });
        is_valid.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let certificate = parse(certificate)?;
        verify_tls13_signature_with_raw_key(message, &certificate.public_key().raw.into(), signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
