//! `ocsp_peer`: lets a client in only if no certificate in its chain that names a responder is revoked.

use jiff::Timestamp;
use tracing::warn;
use x509_parser::certificate::X509Certificate;

use super::cache::Cache;
use super::fetch::fetch;
use super::message::{Answer, CertId, Status};
use super::responders;
use crate::config::{OcspCache, OcspPeer};

#[derive(Debug)]
pub struct PeerCheck {
    settings: OcspPeer,
    cache: Option<Cache>,
}

impl PeerCheck {
    pub fn new(settings: OcspPeer, cache: &OcspCache) -> Self {
        let cache = cache.is_enabled.then(|| Cache::new(Some(cache.local_store.clone()), cache.preserve_revoked));
        Self { settings, cache }
    }

    /// Whether the client may connect. Pass only a chain that has been verified, so that no stranger chooses which URL
    /// is dialled or who may answer.
    pub fn admits(&self, leaf: &X509Certificate<'_>, issuers: &[X509Certificate<'_>]) -> bool {
        let mut links = std::iter::once(leaf).chain(issuers).zip(issuers);
        let verdict = links.try_for_each(|(certificate, issuer)| self.judge(CertId { certificate, issuer }));
        if let Err(cause) = &verdict {
            let outcome = if self.settings.warn_only { "allowed by warn_only" } else { "rejected" };
            warn!("The peer {:?} is not OCSP valid, and is {outcome}: {cause}", leaf.subject().to_string());
        }
        verdict.is_ok() || self.settings.warn_only
    }

    fn judge(&self, cert_id: CertId<'_>) -> Result<(), String> {
        let urls = responders(cert_id.certificate);
        if urls.is_empty() {
            return Ok(());
        }
        let der = cert_id.certificate.as_raw();
        let cached = self.cache.as_ref().and_then(|cache| cert_id.read(&cache.get(der)?).ok());
        if let Some((cache, answer)) = self.cache.as_ref().zip(cached) {
            if self.is_current(answer) {
                return self.accept(answer.status);
            }
            cache.expire(der, answer.status);
        }
        let was_revoked = cached.is_some_and(|answer| answer.status == Status::Revoked);
        let response = match fetch(&urls, &cert_id.request(), self.settings.ca_timeout) {
            Err(cause) if self.settings.allow_when_ca_unreachable && !was_revoked => {
                warn!("Allowing {:?} without its OCSP status: {cause}", cert_id.certificate.subject().to_string());
                return Ok(());
            }
            response => response?,
        };
        let answer = cert_id.read(&response)?;
        if !self.is_current(answer) {
            return Err("the response is not current".into());
        }
        self.cache.iter().for_each(|cache| cache.put(der, &response, answer.status));
        self.accept(answer.status)
    }

    fn is_current(&self, answer: Answer) -> bool {
        let OcspPeer { allowed_clockskew, cache_ttl_when_next_update_unset, .. } = self.settings;
        answer.is_current(Timestamp::now(), allowed_clockskew, cache_ttl_when_next_update_unset)
    }

    fn accept(&self, status: Status) -> Result<(), String> {
        let is_good = status == Status::Good || status == Status::Unknown && self.settings.unknown_is_good;
        if is_good { Ok(()) } else { Err(format!("a certificate's status is {status}")) }
    }
}
