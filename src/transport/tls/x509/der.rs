//! Walks and writes DER values, and checks the signature on a certificate or an OCSP response.

use x509_parser::asn1_rs::{Any, FromDer};
use x509_parser::certificate::X509Certificate;

use crate::transport::tls::default_provider;

pub const INTEGER: u8 = 0x02;
pub const BIT_STRING: u8 = 0x03;
pub const OCTET_STRING: u8 = 0x04;
pub const IDENTIFIER: u8 = 0x06;
pub const SEQUENCE: u8 = 0x30;
pub const FIELD_0: u8 = 0xa0;

/// A reader of consecutive DER values.
#[derive(Clone, Copy)]
pub struct Values<'a>(pub &'a [u8]);

impl<'a> Values<'a> {
    /// Takes the next value if it has this tag, and returns its content.
    pub fn take(&mut self, tag: u8) -> Option<&'a [u8]> {
        self.0.first().filter(|&&first| first == tag)?;
        let (rest, value) = Any::from_der(self.0).ok()?;
        self.0 = rest;
        Some(value.data)
    }

    pub fn enter(&mut self, tag: u8) -> Option<Self> {
        self.take(tag).map(Self)
    }

    /// Takes the next value, with its header.
    pub fn take_whole(&mut self) -> Option<&'a [u8]> {
        let before = self.0;
        self.take(*before.first()?).map(|_| &before[..before.len() - self.0.len()])
    }
}

pub fn encode(tag: u8, content: &[u8]) -> Vec<u8> {
    let len = content.len().to_be_bytes();
    let len = &len[(content.len().leading_zeros() as usize / 8).min(len.len() - 1)..];
    let count = (content.len() >= 0x80).then_some(0x80 | len.len() as u8);
    [&[tag], count.as_slice(), len, content].concat()
}

/// The three fields that a certificate and an OCSP response both begin with.
pub struct Signed<'a> {
    pub message: &'a [u8],
    algorithm: &'a [u8],
    signature: &'a [u8],
}

impl<'a> Signed<'a> {
    pub fn take(fields: &mut Values<'a>) -> Option<Self> {
        let (message, algorithm) = (fields.take_whole()?, fields.take(SEQUENCE)?);
        Some(Self { message, algorithm, signature: fields.take(BIT_STRING)?.strip_prefix(&[0])? })
    }

    pub fn is_by(&self, signer: &X509Certificate<'_>) -> bool {
        let Some((key_algorithm, key)) = public_key(signer) else { return false };
        default_provider().signature_verification_algorithms.all.iter().any(|algorithm| {
            *algorithm.signature_alg_id() == *self.algorithm
                && *algorithm.public_key_alg_id() == *key_algorithm
                && algorithm.verify_signature(key, self.message, self.signature).is_ok()
        })
    }
}

/// Returns the identifier of the certificate's key algorithm, and the key.
pub fn public_key<'a>(certificate: &'a X509Certificate<'_>) -> Option<(&'a [u8], &'a [u8])> {
    let mut fields = Values(certificate.public_key().raw).enter(SEQUENCE)?;
    Some((fields.take(SEQUENCE)?, fields.take(BIT_STRING)?.strip_prefix(&[0])?))
}

pub fn parse_certificate(der: &[u8]) -> Option<X509Certificate<'_>> {
    X509Certificate::from_der(der).ok().map(|(_, certificate)| certificate)
}

pub fn is_issued_by(certificate: &X509Certificate<'_>, issuer: &X509Certificate<'_>) -> bool {
    let signed = Values(certificate.as_raw()).enter(SEQUENCE).and_then(|mut fields| Signed::take(&mut fields));
    certificate.issuer().as_raw() == issuer.subject().as_raw() && signed.is_some_and(|signed| signed.is_by(issuer))
}
