//! A copy of a certificate in the one form that webpki accepts. Its signature is still checked against the original
//! bytes.
//!
//! webpki refuses some sound certificates: those of version 1, a peer's that calls itself a CA, and those with
//! `anyExtendedKeyUsage` or critical policies. So it gets a copy of version 3 with only the extensions that it is
//! trusted to check: names, name constraints, and an issuer's basic constraints. The caller must check all other
//! extensions on the original.

use rustls::pki_types::{AlgorithmIdentifier, CertificateDer, InvalidSignature, SignatureVerificationAlgorithm};
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::X509Extension;
use x509_parser::oid_registry::{
    OID_X509_EXT_BASIC_CONSTRAINTS, OID_X509_EXT_NAME_CONSTRAINTS, OID_X509_EXT_SUBJECT_ALT_NAME,
};

use super::der::{FIELD_0, IDENTIFIER, INTEGER, OCTET_STRING, SEQUENCE, Values, encode};

const EXTENSIONS: u8 = 0xa3;
const VERSION_3: u8 = 2;
/// The signature's algorithm, the issuer, the validity, the subject and the key.
const COPIED_FIELDS: usize = 5;

#[derive(Debug)]
pub struct Normalized<'a> {
    original: &'a X509Certificate<'a>,
    original_body: &'a [u8],
    body: Vec<u8>,
    der: CertificateDer<'static>,
}

impl<'a> Normalized<'a> {
    /// `position` is the certificate's index among those that the peer sent, where the peer's own is 0. It replaces the
    /// serial number, so that no two copies are equal and each identifies its original.
    pub fn new(original: &'a X509Certificate<'a>, position: u16) -> Option<Self> {
        let mut outer = Values(original.as_raw()).enter(SEQUENCE)?;
        let original_body = outer.take_whole()?;
        let mut fields = Values(original_body).enter(SEQUENCE)?;
        fields.take(FIELD_0);
        fields.take(INTEGER)?;

        let [high, low] = position.to_be_bytes();
        let mut content = [encode(FIELD_0, &encode(INTEGER, &[VERSION_3])), encode(INTEGER, &[1, high, low])].concat();
        for _ in 0..COPIED_FIELDS {
            content.extend_from_slice(fields.take_whole()?);
        }
        let is_kept = |extension: &&X509Extension<'_>| {
            [OID_X509_EXT_SUBJECT_ALT_NAME, OID_X509_EXT_NAME_CONSTRAINTS].contains(&extension.oid)
                || position > 0 && extension.oid == OID_X509_EXT_BASIC_CONSTRAINTS
        };
        let extensions: Vec<u8> = original.extensions().iter().filter(is_kept).flat_map(encode_extension).collect();
        if !extensions.is_empty() {
            content.extend(encode(EXTENSIONS, &encode(SEQUENCE, &extensions)));
        }
        let body = encode(SEQUENCE, &content);
        let der = encode(SEQUENCE, &[&body, outer.0].concat()).into();
        Some(Self { original, original_body, body, der })
    }

    pub fn original(&self) -> &'a X509Certificate<'a> {
        self.original
    }

    pub fn der(&self) -> &CertificateDer<'static> {
        &self.der
    }
}

fn encode_extension(extension: &X509Extension<'_>) -> Vec<u8> {
    encode(SEQUENCE, &[encode(IDENTIFIER, extension.oid.as_bytes()), encode(OCTET_STRING, extension.value)].concat())
}

/// Wraps a signature algorithm, so that the signature on a copy is verified against the original certificate.
#[derive(Debug)]
pub struct OnOriginals<'a> {
    pub algorithm: &'static dyn SignatureVerificationAlgorithm,
    pub copies: &'a [Normalized<'a>],
}

impl SignatureVerificationAlgorithm for OnOriginals<'_> {
    fn verify_signature(&self, public_key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        let copy = self.copies.iter().find(|copy| copy.body == message).ok_or(InvalidSignature)?;
        self.algorithm.verify_signature(public_key, copy.original_body, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.signature_alg_id()
    }
}
