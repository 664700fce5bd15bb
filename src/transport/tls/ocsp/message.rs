//! Writes an OCSP request, and reads a response only if it is authentic and about the certificate in question.

use std::time::Duration;

use aws_lc_rs::digest::{self, Algorithm};
use jiff::Timestamp;
use x509_parser::certificate::X509Certificate;

use crate::transport::tls::x509::der::{
    FIELD_0, IDENTIFIER, INTEGER, OCTET_STRING, SEQUENCE, Signed, Values, encode, is_issued_by, parse_certificate,
    public_key,
};

const NULL: u8 = 0x05;
pub const ENUMERATED: u8 = 0x0a;
pub const TIME: u8 = 0x18;

pub const SHA1: &[u8] = b"\x2b\x0e\x03\x02\x1a";
pub const SHA256: &[u8] = b"\x60\x86\x48\x01\x65\x03\x04\x02\x01";
pub const BASIC_RESPONSE: &[u8] = b"\x2b\x06\x01\x05\x05\x07\x30\x01\x01";

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Status {
    #[error("good")]
    Good,
    #[error("revoked")]
    Revoked,
    #[error("unknown")]
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Answer {
    pub status: Status,
    pub this_update: Timestamp,
    pub next_update: Option<Timestamp>,
}

impl Answer {
    /// Whether the answer is valid at `now`. An answer without a `next_update` lasts for `lifetime`.
    pub fn is_current(&self, now: Timestamp, skew: Duration, lifetime: Duration) -> bool {
        let later = |time: Timestamp, by| time.saturating_add(by).unwrap_or(Timestamp::MAX);
        let ends_at = self.next_update.unwrap_or(later(self.this_update, lifetime));
        self.this_update <= later(now, skew) && now <= later(ends_at, skew)
    }
}

/// The certificate that a request asks about. RFC 6960 names it by its issuer and its serial number.
#[derive(Clone, Copy)]
pub struct CertId<'a> {
    pub certificate: &'a X509Certificate<'a>,
    pub issuer: &'a X509Certificate<'a>,
}

impl CertId<'_> {
    /// The hashes of the issuer's name and key.
    fn hashes(self, algorithm: &'static Algorithm) -> [Vec<u8>; 2] {
        let key = public_key(self.issuer).map_or(&[][..], |(_, key)| key);
        [self.issuer.subject().as_raw(), key].map(|bytes| digest::digest(algorithm, bytes).as_ref().to_vec())
    }

    /// Encodes the request. It uses SHA-1, which RFC 5019 has every responder accept, and which only identifies the
    /// issuer here.
    pub fn request(self) -> Vec<u8> {
        let algorithm = encode(SEQUENCE, &[encode(IDENTIFIER, SHA1), encode(NULL, &[])].concat());
        let [name, key] = self.hashes(&digest::SHA1_FOR_LEGACY_USE_ONLY).map(|hash| encode(OCTET_STRING, &hash));
        let id = [algorithm, name, key, encode(INTEGER, self.certificate.raw_serial())].concat();
        // The five nested sequences are CertID, Request, requestList, TBSRequest and OCSPRequest.
        (0..5).fold(id, |content, _| encode(SEQUENCE, &content))
    }

    pub fn read(self, response: &[u8]) -> Result<Answer, &'static str> {
        let (signed, delegates) = open(response).ok_or("the response is a refusal, or cannot be parsed")?;
        let is_by_delegate = |delegate: X509Certificate<'_>| {
            matches!(delegate.extended_key_usage(), Ok(Some(uses)) if uses.value.ocsp_signing)
                && delegate.validity().is_valid()
                && is_issued_by(&delegate, self.issuer)
                && signed.is_by(&delegate)
        };
        if !signed.is_by(self.issuer) && !each(delegates).filter_map(parse_certificate).any(is_by_delegate) {
            return Err("the response is signed by neither the issuer nor its delegate");
        }
        let answers = answers(signed.message).ok_or("the response cannot be parsed")?;
        each(answers).find_map(|answer| self.read_answer(answer)).ok_or("the response is about another certificate")
    }

    fn read_answer(self, answer: &[u8]) -> Option<Answer> {
        let mut fields = Values(answer).enter(SEQUENCE)?;
        let mut id = fields.enter(SEQUENCE)?;
        let algorithm = match id.enter(SEQUENCE)?.take(IDENTIFIER)? {
            SHA1 => &digest::SHA1_FOR_LEGACY_USE_ONLY,
            SHA256 => &digest::SHA256,
            _ => return None,
        };
        let hashes = [id.take(OCTET_STRING)?, id.take(OCTET_STRING)?];
        if self.hashes(algorithm) != hashes || id.take(INTEGER)? != self.certificate.raw_serial() {
            return None;
        }
        let status = match fields.take_whole()?[0] {
            0x80 => Status::Good,
            0xa1 => Status::Revoked,
            _ => Status::Unknown,
        };
        let this_update = time(fields.take(TIME)?)?;
        let next_update = match fields.enter(FIELD_0) {
            Some(mut field) => Some(time(field.take(TIME)?)?),
            None => None,
        };
        Some(Answer { status, this_update, next_update })
    }
}

/// Whether a response has the form of an answer rather than a refusal. It may still be forged.
pub fn is_successful(response: &[u8]) -> bool {
    open(response).is_some()
}

/// The signed part of a successful response, and the certificates that came with it.
fn open(response: &[u8]) -> Option<(Signed<'_>, Values<'_>)> {
    let mut fields = Values(response).enter(SEQUENCE)?;
    fields.take(ENUMERATED).filter(|&status| status == [0])?;
    let mut fields = fields.enter(FIELD_0)?.enter(SEQUENCE)?;
    fields.take(IDENTIFIER).filter(|&kind| kind == BASIC_RESPONSE)?;
    let mut fields = fields.enter(OCTET_STRING)?.enter(SEQUENCE)?;
    let signed = Signed::take(&mut fields)?;
    Some((signed, fields.enter(FIELD_0).and_then(|mut field| field.enter(SEQUENCE)).unwrap_or(Values(&[]))))
}

fn answers(data: &[u8]) -> Option<Values<'_>> {
    let mut fields = Values(data).enter(SEQUENCE)?;
    let (_version, _responder, _produced_at) = (fields.take(FIELD_0), fields.take_whole()?, fields.take(TIME)?);
    fields.enter(SEQUENCE)
}

fn each(mut values: Values<'_>) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || values.take_whole())
}

/// A fraction of a second is ignored.
fn time(text: &[u8]) -> Option<Timestamp> {
    let civil = jiff::civil::DateTime::strptime("%Y%m%d%H%M%S", text.strip_suffix(b"Z")?.get(..14)?).ok()?;
    jiff::tz::Offset::UTC.to_timestamp(civil).ok()
}
