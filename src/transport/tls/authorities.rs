//! Finds the chain by which `ca_file` vouches for a client. Every certificate in it is current, is fit for clients, and
//! may sign the one before it.
//!
//! webpki builds chains, but takes an anchor for a bare name and key and ignores key usage, so those are judged here.
//! So are three kinds of certificate that home-made authorities often produce, and that webpki has no place for: one
//! that is itself in `ca_file`, one of version 1, and one that calls itself a CA.

use std::sync::Arc;

use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, TrustAnchor, UnixTime};
use rustls::{CertificateError, OtherError};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::{ParsedExtension, X509Extension};
use x509_parser::time::ASN1Time;
use x509_parser::x509::X509Version;

use super::der::{is_issued_by, parse_certificate};

/// The issuers of a certificate, nearest first. One that is itself in `ca_file` has none.
type Issuers = Vec<CertificateDer<'static>>;

#[derive(Debug)]
pub struct Authorities {
    listed: Vec<CertificateDer<'static>>,
    /// Those of `listed` that may sign, which can be none.
    signers: Vec<CertificateDer<'static>>,
    /// One for each signer.
    anchors: Vec<TrustAnchor<'static>>,
    algorithms: &'static [&'static dyn SignatureVerificationAlgorithm],
}

impl Authorities {
    pub fn new(
        listed: Vec<CertificateDer<'static>>,
        algorithms: &'static [&'static dyn SignatureVerificationAlgorithm],
    ) -> Self {
        let (signers, anchors) = listed
            .iter()
            .filter(|der| parse_certificate(der).is_some_and(|it| may_sign(&it)))
            .filter_map(|der| Some((der.clone(), webpki::anchor_from_trusted_cert(der).ok()?.to_owned())))
            .unzip();
        Self { listed, signers, anchors, algorithms }
    }

    pub fn vouch_for(
        &self,
        leaf: &X509Certificate<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<Issuers, CertificateError> {
        let is_usable = is_current(leaf, now) && is_for_clients(leaf);
        if is_usable && self.listed.iter().any(|der| **der == *leaf.as_raw()) {
            return Ok(Vec::new());
        }
        self.build_chain(&leaf.as_raw().into(), intermediates, now).or_else(|error| {
            let signer = (is_usable && is_home_made(leaf)).then(|| self.direct_signer(leaf, now)).flatten();
            signer.map(|signer| vec![signer.clone()]).ok_or_else(|| explain(error))
        })
    }

    fn build_chain(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<Issuers, webpki::Error> {
        let (leaf, usage) = (EndEntityCert::try_from(leaf)?, KeyUsage::client_auth());
        // After a refusal webpki tries other paths, such as the one to a renewed authority.
        let check = |path: &VerifiedPath<'_>| self.judge(path, now).map(drop);
        let path =
            leaf.verify_for_usage(self.algorithms, &self.anchors, intermediates, now, usage, None, Some(&check))?;
        self.judge(&path, now)
    }

    /// Checks what webpki leaves out.
    fn judge<'a>(&self, path: &'a VerifiedPath<'a>, now: UnixTime) -> Result<Issuers, webpki::Error> {
        let mut issuers: Issuers = path.intermediate_certificates().map(|it| it.der().into_owned()).collect();
        if !issuers.iter().all(|der| parse_certificate(der).is_some_and(|it| may_sign(&it))) {
            return Err(webpki::Error::EndEntityUsedAsCa);
        }
        let at = self.anchors.iter().position(|anchor| std::ptr::eq(anchor, path.anchor()));
        let der = &self.signers[at.ok_or(webpki::Error::UnknownIssuer)?];
        let signer = parse_certificate(der).ok_or(webpki::Error::BadDer)?;
        if !is_current(&signer, now) {
            return Err(webpki::Error::InvalidCertValidity);
        }
        let len_max = signer.basic_constraints().ok().flatten().and_then(|it| it.value.path_len_constraint);
        if len_max.is_some_and(|len_max| issuers.len() > len_max as usize) {
            return Err(webpki::Error::PathLenConstraintViolated);
        }
        issuers.push(der.clone());
        Ok(issuers)
    }

    /// Only webpki can apply name constraints, so an authority that has any does not count.
    fn direct_signer(&self, leaf: &X509Certificate<'_>, now: UnixTime) -> Option<&CertificateDer<'static>> {
        self.signers.iter().find(|der| {
            parse_certificate(der).is_some_and(|signer| {
                is_current(&signer, now) && matches!(signer.name_constraints(), Ok(None)) && is_issued_by(leaf, &signer)
            })
        })
    }
}

fn may_sign(certificate: &X509Certificate<'_>) -> bool {
    (certificate.is_ca() || is_version_1(certificate))
        && certificate.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()))
        && is_for_clients(certificate)
}

fn is_for_clients(certificate: &X509Certificate<'_>) -> bool {
    certificate.extended_key_usage().is_ok_and(|uses| uses.is_none_or(|uses| uses.value.any || uses.value.client_auth))
}

fn is_current(certificate: &X509Certificate<'_>, now: UnixTime) -> bool {
    ASN1Time::from_timestamp(now.as_secs() as i64).is_ok_and(|now| certificate.validity().is_valid_at(now))
}

fn is_version_1(certificate: &X509Certificate<'_>) -> bool {
    certificate.version() == X509Version::V1 && certificate.extensions().is_empty()
}

/// Whether it is of version 1 or calls itself a CA, and demands nothing that goes unchecked here.
fn is_home_made(leaf: &X509Certificate<'_>) -> bool {
    use ParsedExtension::{BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAlternativeName};
    let is_understood = |extension: &X509Extension<'_>| {
        !extension.critical
            || matches!(
                extension.parsed_extension(),
                BasicConstraints(_) | KeyUsage(_) | ExtendedKeyUsage(_) | SubjectAlternativeName(_)
            )
    };
    is_version_1(leaf) || leaf.is_ca() && leaf.extensions_map().is_ok() && leaf.extensions().iter().all(is_understood)
}

/// This chooses the alert that the client gets.
fn explain(error: webpki::Error) -> CertificateError {
    match error {
        webpki::Error::BadDer | webpki::Error::BadDerTime => CertificateError::BadEncoding,
        webpki::Error::CertExpired { time, not_after } => CertificateError::ExpiredContext { time, not_after },
        webpki::Error::CertNotValidYet { time, not_before } => {
            CertificateError::NotValidYetContext { time, not_before }
        }
        webpki::Error::InvalidCertValidity => CertificateError::Expired,
        webpki::Error::UnknownIssuer => CertificateError::UnknownIssuer,
        webpki::Error::InvalidSignatureForPublicKey => CertificateError::BadSignature,
        webpki::Error::RequiredEkuNotFoundContext(_) => CertificateError::InvalidPurpose,
        error => CertificateError::Other(OtherError(Arc::new(error))),
    }
}
