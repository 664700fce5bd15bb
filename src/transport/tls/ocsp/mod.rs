//! Asks issuers whether certificates are revoked (RFC 6960): the server's own, for stapling, and its clients'.
//!
//! A response counts only if the issuer or its delegate has signed it. Everything here blocks, so no shard calls it.

mod cache;
mod fetch;
pub(super) mod message;
mod peer;
mod staple;

use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::{GeneralName, ParsedExtension};
use x509_parser::oid_registry::OID_PKIX_ACCESS_DESCRIPTOR_OCSP;

pub use self::peer::PeerCheck;
pub use self::staple::{Stapler, check_staple, gets_staple, on_revocation};

/// The responders that a certificate names.
fn responders(certificate: &X509Certificate<'_>) -> Vec<String> {
    let accesses = certificate.extensions().iter().flat_map(|extension| match extension.parsed_extension() {
        ParsedExtension::AuthorityInfoAccess(access) => &access.accessdescs[..],
        _ => &[],
    });
    let urls = accesses.filter_map(|access| match access.access_location {
        GeneralName::URI(url) if access.access_method == OID_PKIX_ACCESS_DESCRIPTOR_OCSP => Some(url),
        _ => None,
    });
    let is_web = |url: &&str| {
        url.split_once("://").is_some_and(|(scheme, _)| matches!(&*scheme.to_ascii_lowercase(), "http" | "https"))
    };
    urls.filter(is_web).map(str::to_owned).collect()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
