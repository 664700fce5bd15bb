//! Signs OCSP responses as an authority or as one of its would-be delegates. A script damages them before or after the
//! signing.

use std::sync::LazyLock;

use aws_lc_rs::digest;
use memchr::memmem;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa};
use rcgen::{KeyPair, PKCS_ED25519, SigningKey};

use super::{next_byte, next_u16};
use crate::transport::tls::ocsp::message::{Answer, BASIC_RESPONSE, ENUMERATED, SHA1, SHA256, TIME};
use crate::transport::tls::ocsp::message::{CertId, Status, is_successful};
use crate::transport::tls::x509::der::{BIT_STRING, FIELD_0, IDENTIFIER, INTEGER, OCTET_STRING, SEQUENCE};
use crate::transport::tls::x509::der::{encode, parse_certificate};

const ED25519: &[u8] = b"\x2b\x65\x70";
/// Each time is given in DER's form and in RFC 3339's.
const THIS_UPDATE: (&[u8], &str) = (b"20260102030405Z", "2026-01-02T03:04:05Z");
const NEXT_UPDATE: (&[u8], &str) = (b"20270203040506.7Z", "2027-02-03T04:05:06Z");

struct Signer {
    key: KeyPair,
    certificate: Vec<u8>,
    /// Whether this signer may answer for the issuer.
    is_authorized: bool,
}

/// The issuer, the certificate in question, and then the others who might sign.
static SIGNERS: LazyLock<[Signer; 5]> = LazyLock::new(|| {
    let new_key = || KeyPair::generate_for(&PKCS_ED25519).unwrap();
    // The two authorities have the same name.
    let [issuer, impostor] = [(); 2].map(|()| {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        CertifiedIssuer::self_signed(params, new_key()).unwrap()
    });
    let issue = |by: &CertifiedIssuer<KeyPair>, purpose, last_year, is_authorized| {
        let (mut params, key) = (CertificateParams::default(), new_key());
        params.distinguished_name.push(DnType::CommonName, "leaf");
        params.extended_key_usages.push(purpose);
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        Signer { certificate: params.signed_by(&key, by).unwrap().der().to_vec(), key, is_authorized }
    };
    let key = KeyPair::try_from(issuer.key().serialize_der()).unwrap();
    [
        Signer { key, certificate: issuer.der().to_vec(), is_authorized: true },
        issue(&issuer, ExtendedKeyUsagePurpose::ClientAuth, 4000, false),
        issue(&issuer, ExtendedKeyUsagePurpose::OcspSigning, 4000, true),
        issue(&issuer, ExtendedKeyUsagePurpose::OcspSigning, 2000, false),
        issue(&impostor, ExtendedKeyUsagePurpose::OcspSigning, 4000, false),
    ]
});

/// Asserts that a response is accepted only if the issuer or its valid delegate has signed it and it names the
/// certificate. It must then read as it was written, and no change after the signing may give another answer.
pub fn assert_only_signed_answers_count(input: &[u8]) {
    let [issuer, certificate] = [0, 1].map(|index| parse_certificate(&SIGNERS[index].certificate).unwrap());
    let cert_id = CertId { certificate: &certificate, issuer: &issuer };
    assert!(cert_id.read(input).is_err());

    let mut script = input;
    let signer = &SIGNERS[usize::from(next_byte(&mut script)) % SIGNERS.len()];
    let choice = next_byte(&mut script);
    let (algorithm, hash) =
        if choice & 0x80 == 0 { (SHA1, &digest::SHA1_FOR_LEGACY_USE_ONLY) } else { (SHA256, &digest::SHA256) };
    let hashed = [issuer.subject().as_raw(), &issuer.public_key().subject_public_key.data];
    let [name, key] = hashed.map(|bytes| digest::digest(hash, bytes).as_ref().to_vec());
    let serial = certificate.raw_serial();
    let id = sequence(&[
        &sequence(&[&encode(IDENTIFIER, algorithm)]),
        &encode(OCTET_STRING, &name),
        &encode(OCTET_STRING, &key),
        &encode(INTEGER, serial),
    ]);
    let (answer, fields) = chosen_answer(choice);
    let data = response_data(&id, &fields);

    let response = signer.sign(&data);
    assert!(is_successful(&response));
    let genuine = cert_id.read(&response).ok();
    assert_eq!(genuine, signer.is_authorized.then_some(answer));
    let forged = cert_id.read(&damaged(&response, script)).ok();
    assert!(forged.is_none() || forged == genuine, "{forged:?}");

    for data in [damaged(&data, script), response_data(&id, script)] {
        if cert_id.read(&signer.sign(&data)).is_ok() {
            assert!(signer.is_authorized);
            assert!([&name, &key, serial].iter().all(|part| memmem::find(&data, part).is_some()));
        }
    }
}

/// Returns an answer, and the fields that encode it in a `SingleResponse`.
fn chosen_answer(choice: u8) -> (Answer, Vec<u8>) {
    let this_update = encode(TIME, THIS_UPDATE.0);
    let (status, mut fields) = match choice % 3 {
        0 => (Status::Good, encode(0x80, &[])),
        1 => (Status::Revoked, encode(0xa1, &this_update)),
        _ => (Status::Unknown, encode(0x82, &[])),
    };
    fields.extend(this_update);
    let mut answer = Answer { status, this_update: THIS_UPDATE.1.parse().unwrap(), next_update: None };
    if choice & 0x40 != 0 {
        fields.extend(encode(FIELD_0, &encode(TIME, NEXT_UPDATE.0)));
        answer.next_update = Some(NEXT_UPDATE.1.parse().unwrap());
    }
    (answer, fields)
}

/// RFC 6960's `ResponseData`, with one `SingleResponse`.
fn response_data(id: &[u8], fields: &[u8]) -> Vec<u8> {
    let responder = encode(0xa2, &encode(OCTET_STRING, &[0; 20]));
    sequence(&[&responder, &encode(TIME, THIS_UPDATE.0), &sequence(&[&sequence(&[id, fields])])])
}

impl Signer {
    /// A whole `OCSPResponse`, which carries the signer's certificate.
    fn sign(&self, data: &[u8]) -> Vec<u8> {
        let signature = encode(BIT_STRING, &[&[0], &self.key.sign(data).unwrap()[..]].concat());
        let certificates = encode(FIELD_0, &sequence(&[&self.certificate]));
        let basic = sequence(&[data, &sequence(&[&encode(IDENTIFIER, ED25519)]), &signature, &certificates]);
        let typed = sequence(&[&encode(IDENTIFIER, BASIC_RESPONSE), &encode(OCTET_STRING, &basic)]);
        sequence(&[&encode(ENUMERATED, &[0]), &encode(FIELD_0, &typed)])
    }
}

fn sequence(fields: &[&[u8]]) -> Vec<u8> {
    encode(SEQUENCE, &fields.concat())
}

/// Each four bytes of the script replace, insert or remove one byte.
fn damaged(bytes: &[u8], mut script: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    while !script.is_empty() && !bytes.is_empty() {
        let at = next_u16(&mut script) % bytes.len();
        match (next_byte(&mut script) % 4, next_byte(&mut script)) {
            (0 | 1, byte) => bytes[at] = byte,
            (2, byte) => bytes.insert(at, byte),
            _ => _ = bytes.remove(at),
        }
    }
    bytes
}
