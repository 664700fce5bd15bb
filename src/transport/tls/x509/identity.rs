//! The names in a client's certificate, in the forms and the order in which nats-server tries them to find its user.

use aws_lc_rs::digest::{SHA256, digest};
use rustls::pki_types::CertificateDer;
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::GeneralName;

use super::der::parse_certificate;
use super::names::{Directory, DistinguishedName, Subject};

#[derive(Debug)]
pub struct Identity {
    /// The client's own certificate comes first.
    pub chain: Vec<PeerCertificate>,
    /// Email addresses, then DNS names, then URIs.
    names: Vec<String>,
    /// The DNS names alone.
    hosts: Vec<String>,
    /// `None` if the subject has an attribute that a user's name cannot spell.
    distinguished_name: Option<DistinguishedName>,
    /// The subject as Go prints it: with its domain components last, and without them.
    spellings: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct PeerCertificate {
    pub subject: String,
    /// The hash of the public key, which is what `pinned_certs` lists.
    pub spki_sha256: [u8; 32],
    pub cert_sha256: [u8; 32],
}

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    digest(&SHA256, bytes).as_ref().try_into().expect("that is its length")
}

pub fn alternative_names<'a>(certificate: &'a X509Certificate<'_>) -> &'a [GeneralName<'a>] {
    certificate.subject_alternative_name().ok().flatten().map_or(&[], |names| &names.value.general_names)
}

/// A certificate's DNS names, in lower case.
pub fn dns_names(certificate: &X509Certificate<'_>) -> Vec<String> {
    let names = alternative_names(certificate).iter().filter_map(|name| match name {
        GeneralName::DNSName(host) => Some(host.to_ascii_lowercase()),
        _ => None,
    });
    names.collect()
}

/// Whether one of `dns_names` stands for `host`. All are in lower case, and a wildcard stands for one label.
pub fn covers_host(dns_names: &[String], host: &str) -> bool {
    let parent = host.split_once('.').map(|(_, parent)| parent);
    dns_names.iter().any(|name| name == host || parent.is_some() && name.strip_prefix("*.") == parent)
}

impl Identity {
    pub fn of(chain: &[CertificateDer<'_>]) -> Result<Self, &'static str> {
        let chain: Option<Vec<_>> = chain.iter().map(|der| parse_certificate(der)).collect();
        let chain = chain.filter(|chain| !chain.is_empty()).ok_or("a certificate cannot be parsed")?;
        let mut names: Vec<_> = alternative_names(&chain[0])
            .iter()
            .filter_map(|name| match *name {
                GeneralName::RFC822Name(name) => Some((0, name)),
                GeneralName::DNSName(name) => Some((1, name)),
                GeneralName::URI(name) => Some((2, name)),
                _ => None,
            })
            .collect();
        names.sort_by_key(|&(rank, _)| rank);
        let subject = Subject::of(chain[0].subject());
        let describe = |certificate: &X509Certificate<'_>| PeerCertificate {
            subject: Subject::of(certificate.subject()).to_string(),
            spki_sha256: sha256(certificate.public_key().raw),
            cert_sha256: sha256(certificate.as_raw()),
        };
        Ok(Self {
            chain: chain.iter().map(describe).collect(),
            hosts: dns_names(&chain[0]),
            names: names.into_iter().map(|(_, name)| name.to_owned()).collect(),
            distinguished_name: subject.distinguished_name(),
            spellings: subject.spellings(),
        })
    }

    /// Whether one of the certificate's DNS names stands for `host`.
    pub fn is_for_host(&self, host: &str) -> bool {
        covers_host(&self.hosts, &host.to_ascii_lowercase())
    }

    /// The user that this certificate names. `named` finds a user by its exact name.
    pub fn find_user<User>(&self, directory: &Directory, named: impl Fn(&str) -> Option<User>) -> Option<User> {
        let by_parts = self.distinguished_name.iter().flat_map(|name| directory.matches(name));
        let names = self.names.iter().chain(by_parts).chain(&self.spellings);
        names.filter(|name| !name.is_empty()).find_map(|name| named(name))
    }
}
