//! Verifies a peer's certificate chain by the rules of Go's `crypto/x509`. Each certificate in the chain must be
//! current, be fit for the peer's role, have no unknown critical extension, and be allowed to sign the one before it.
//!
//! webpki builds chains from [normalized](super::normalized) copies, and checks their signatures, dates, path lengths
//! and name constraints. This file checks the rest. That includes the trusted certificate, which webpki treats as a
//! bare key.

use std::sync::Arc;

use rustls::pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, TrustAnchor, UnixTime};
use rustls::{CertificateError, OtherError};
use webpki::{EndEntityCert, Error, KeyUsage, VerifiedPath};
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::{ParsedExtension, X509Extension};
use x509_parser::time::ASN1Time;
use x509_parser::x509::X509Version;

use super::der::parse_certificate;
use super::normalized::{Normalized, OnOriginals};
use super::policies;

/// The issuers of a certificate, nearest first. A certificate that is itself trusted has none.
type Issuers = Vec<CertificateDer<'static>>;

/// Whether the peer is a client or a server.
#[derive(Debug, Clone, Copy)]
pub enum Role {
    Client,
    Server,
}

#[derive(Debug)]
pub struct Authorities {
    role: Role,
    listed: Vec<CertificateDer<'static>>,
    /// The certificates in `listed` that may sign others. There may be none.
    signers: Vec<CertificateDer<'static>>,
    /// The trust anchor of each signer.
    anchors: Vec<TrustAnchor<'static>>,
    algorithms: &'static [&'static dyn SignatureVerificationAlgorithm],
}

impl Authorities {
    pub fn new(
        role: Role,
        listed: Vec<CertificateDer<'static>>,
        algorithms: &'static [&'static dyn SignatureVerificationAlgorithm],
    ) -> Self {
        let (signers, anchors) = listed
            .iter()
            .filter(|der| parse_certificate(der).is_some_and(|it| may_sign(&it, role)))
            .filter_map(|der| Some((der.clone(), webpki::anchor_from_trusted_cert(der).ok()?.to_owned())))
            .unzip();
        Self { role, listed, signers, anchors, algorithms }
    }

    pub fn verify_chain(
        &self,
        leaf: &X509Certificate<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<Issuers, CertificateError> {
        if !is_understood(leaf) {
            return Err(CertificateError::UnhandledCriticalExtension);
        }
        if !is_fit_for(leaf, self.role) {
            return Err(CertificateError::InvalidPurpose);
        }
        if self.listed.iter().any(|der| **der == *leaf.as_raw()) {
            return if is_current(leaf, now) { Ok(Vec::new()) } else { Err(CertificateError::Expired) };
        }
        let issuers = intermediates.iter().filter_map(|der| parse_certificate(der));
        let issuers: Vec<_> = issuers.filter(|issuer| may_sign(issuer, self.role)).collect();
        let sent = std::iter::once(leaf).chain(&issuers).zip(0..=u16::MAX);
        let copies: Option<Vec<_>> = sent.map(|(original, position)| Normalized::new(original, position)).collect();
        self.build_chain(&copies.ok_or(CertificateError::BadEncoding)?, now).map_err(explain)
    }

    /// Builds a chain for the first of `copies`, which is the peer's own certificate.
    fn build_chain(&self, copies: &[Normalized<'_>], now: UnixTime) -> Result<Issuers, Error> {
        let leaf = EndEntityCert::try_from(copies[0].der())?;
        let intermediates: Vec<_> = copies[1..].iter().map(|copy| CertificateDer::from(&**copy.der())).collect();
        let algorithms: Vec<_> = self.algorithms.iter().map(|&algorithm| OnOriginals { algorithm, copies }).collect();
        let algorithms: Vec<_> = algorithms.iter().map(|it| it as &dyn SignatureVerificationAlgorithm).collect();
        // The copies have no extended key usage, so webpki accepts them for either role.
        let usage = KeyUsage::client_auth();
        // After a refusal webpki tries other paths, such as the one to a renewed authority.
        let check = |path: &VerifiedPath<'_>| self.judge(path, copies, now).map(drop);
        let path = leaf.verify_for_usage(&algorithms, &self.anchors, &intermediates, now, usage, None, Some(&check))?;
        self.judge(&path, copies, now)
    }

    /// Makes the checks that webpki leaves out.
    fn judge<'a>(
        &self,
        path: &'a VerifiedPath<'a>,
        copies: &[Normalized<'_>],
        now: UnixTime,
    ) -> Result<Issuers, Error> {
        let mut chain = vec![copies[0].original()];
        for issuer in path.intermediate_certificates() {
            chain.push(copies.iter().find(|copy| *copy.der() == issuer.der()).ok_or(Error::UnknownIssuer)?.original());
        }
        if !policies::are_satisfied(&chain) {
            return Err(Error::UnsupportedCriticalExtension);
        }
        let at = self.anchors.iter().position(|anchor| std::ptr::eq(anchor, path.anchor()));
        let der = &self.signers[at.ok_or(Error::UnknownIssuer)?];
        let signer = parse_certificate(der).ok_or(Error::BadDer)?;
        if !is_current(&signer, now) {
            return Err(Error::InvalidCertValidity);
        }
        let intermediates = &chain[1..];
        let len_max = signer.basic_constraints().ok().flatten().and_then(|it| it.value.path_len_constraint);
        if len_max.is_some_and(|len_max| intermediates.len() > len_max as usize) {
            return Err(Error::PathLenConstraintViolated);
        }
        Ok(intermediates.iter().map(|issuer| issuer.as_raw().to_vec().into()).chain([der.clone()]).collect())
    }
}

/// Checks that a server's certificate has `name` among its alternative names.
pub fn check_name(leaf: &X509Certificate<'_>, name: &ServerName<'_>) -> Result<(), CertificateError> {
    let copy = Normalized::new(leaf, 0).ok_or(CertificateError::BadEncoding)?;
    EndEntityCert::try_from(copy.der()).and_then(|leaf| leaf.verify_is_valid_for_subject_name(name)).map_err(explain)
}

/// Whether a certificate may sign others. Version 1 passes here only to serve as a root: webpki refuses such an
/// intermediate, because it has no basic constraints.
fn may_sign(certificate: &X509Certificate<'_>, role: Role) -> bool {
    (certificate.is_ca() || certificate.version() == X509Version::V1)
        && certificate.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()))
        && is_understood(certificate)
        && is_fit_for(certificate, role)
}

fn is_fit_for(certificate: &X509Certificate<'_>, role: Role) -> bool {
    certificate.extended_key_usage().is_ok_and(|uses| {
        uses.is_none_or(|uses| match role {
            Role::Client => uses.value.any || uses.value.client_auth,
            Role::Server => uses.value.any || uses.value.server_auth,
        })
    })
}

fn is_current(certificate: &X509Certificate<'_>, now: UnixTime) -> bool {
    ASN1Time::from_timestamp(now.as_secs() as i64).is_ok_and(|now| certificate.validity().is_valid_at(now))
}

/// Whether a certificate's extensions are unambiguous, and every critical one is checked.
fn is_understood(certificate: &X509Certificate<'_>) -> bool {
    let is_known = |extension: &X509Extension<'_>| {
        matches!(
            extension.parsed_extension(),
            ParsedExtension::BasicConstraints(_)
                | ParsedExtension::KeyUsage(_)
                | ParsedExtension::ExtendedKeyUsage(_)
                | ParsedExtension::SubjectAlternativeName(_)
                | ParsedExtension::NameConstraints(_)
                | ParsedExtension::CRLDistributionPoints(_)
                | ParsedExtension::CertificatePolicies(_)
                | ParsedExtension::PolicyMappings(_)
                | ParsedExtension::PolicyConstraints(_)
                | ParsedExtension::InhibitAnyPolicy(_)
        )
    };
    let extensions = certificate.extensions();
    (extensions.is_empty() || certificate.version() == X509Version::V3)
        && certificate.extensions_map().is_ok()
        && certificate.policy_constraints().is_ok()
        && certificate.policy_mappings().is_ok()
        && certificate.inhibit_anypolicy().is_ok()
        && extensions.iter().all(|extension| !extension.critical || is_known(extension))
}

/// Converts webpki's error. The result decides which alert the peer gets.
fn explain(error: Error) -> CertificateError {
    match error {
        Error::BadDer | Error::BadDerTime => CertificateError::BadEncoding,
        Error::CertExpired { time, not_after } => CertificateError::ExpiredContext { time, not_after },
        Error::CertNotValidYet { time, not_before } => CertificateError::NotValidYetContext { time, not_before },
        Error::CertNotValidForName(names) => {
            CertificateError::NotValidForNameContext { expected: names.expected, presented: names.presented }
        }
        Error::InvalidCertValidity => CertificateError::Expired,
        Error::UnknownIssuer => CertificateError::UnknownIssuer,
        Error::InvalidSignatureForPublicKey => CertificateError::BadSignature,
        error => CertificateError::Other(OtherError(Arc::new(error))),
    }
}
