//! `ocsp`: staples a current response to one of the server's certificates. Without such a response, that certificate is
//! not presented.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use rustls::sign::CertifiedKey;
use tracing::{error, info, warn};
use x509_parser::certificate::X509Certificate;

use super::cache::Cache;
use super::fetch::fetch;
use super::message::{Answer, CertId, Status};
use super::responders;
use crate::config::{Config, OcspMode, Tls};
use crate::transport::tls::x509::der::{SEQUENCE, Values, is_issued_by, parse_certificate};
use crate::transport::tls::x509::pem;

const TIMEOUT: Duration = Duration::from_secs(30);
const CLOCK_SKEW: Duration = Duration::from_secs(30);
/// A response is renewed halfway to its expiry, within these bounds.
const RENEWAL_MIN: Duration = Duration::from_secs(1);
const RENEWAL_MAX: Duration = Duration::from_secs(24 * 3600);
/// How soon to retry once the response has expired. It is short, since no client can connect meanwhile.
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// RFC 7633: the TLS Feature extension, and `status_request` in it.
const TLS_FEATURE: &str = "1.3.6.1.5.5.7.1.24";
const STATUS_REQUEST: &[u8] = &[0x02, 0x01, 0x05];

static STOP: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();

/// Sets the function that stops the process when the OCSP mode demands that. Without one, the broker only refuses
/// handshakes.
pub fn on_revocation(stop: impl Fn() + Send + Sync + 'static) {
    _ = STOP.set(Box::new(stop));
}

/// Keeps one certificate's staple current, on a thread that ends when this is dropped.
#[derive(Debug)]
pub struct Stapler {
    renewal: Arc<Renewal>,
    _alive: Sender<()>,
}

#[derive(Debug)]
struct Renewal {
    cert_file: PathBuf,
    bare: Arc<CertifiedKey>,
    issuer: CertificateDer<'static>,
    urls: Vec<String>,
    must_be_good: bool,
    cache: Cache,
    current: Mutex<Option<(Arc<CertifiedKey>, Answer)>>,
}

impl Stapler {
    /// Returns `None` if this certificate gets no staple. Otherwise the first staple is ready when this returns.
    pub fn start(
        key: &Arc<CertifiedKey>,
        cert_file: &Path,
        tls: &Tls,
        config: &Config,
    ) -> Result<Option<Self>, String> {
        let (leaf, ocsp) = (parse_certificate(&key.cert[0]).expect("it was loaded"), &config.listeners.ocsp);
        if !gets_staple(&leaf, ocsp.mode) {
            if must_staple(&leaf) {
                warn!("The certificate in {cert_file:?} has MustStaple, but OCSP is disabled");
            }
            return Ok(None);
        }
        let has_issued = |der: &CertificateDer<'_>| parse_certificate(der).is_some_and(|it| is_issued_by(&leaf, &it));
        let issuer = key.cert[1..].iter().find(|der| has_issued(der)).cloned();
        let issuer = issuer.or_else(|| pem::authorities(tls.ca_file.as_deref()).ok()?.into_iter().find(has_issued));
        let store = config.jetstream.as_ref().and_then(|jetstream| jetstream.store_dir.as_ref());
        let renewal = Arc::new(Renewal {
            cert_file: cert_file.to_owned(),
            bare: Arc::clone(key),
            issuer: issuer.ok_or_else(|| format!("ocsp: the issuer of {cert_file:?} is in neither it nor ca_file"))?,
            urls: if ocsp.urls.is_empty() { responders(&leaf) } else { ocsp.urls.clone() },
            must_be_good: ocsp.mode != OcspMode::Auto,
            cache: Cache::new(store.map(|store| store.join("ocsp")), false),
            current: Mutex::new(None),
        });
        let kept = renewal.cache.get(&key.cert[0]).and_then(|response| renewal.adopt(response).ok());
        let status = kept.filter(|&status| status == Status::Good).map_or_else(|| renewal.renew(), Ok);
        match status.map_err(|cause| format!("ocsp: no status for the certificate in {cert_file:?}: {cause}"))? {
            status if renewal.forbids(status) => Err(format!("ocsp: the status of {cert_file:?} is {status}")),
            _ => Self::keep_current(renewal).map(Some),
        }
    }

    fn keep_current(renewal: Arc<Renewal>) -> Result<Self, String> {
        let ((alive, dropped), own) = (mpsc::channel(), Arc::clone(&renewal));
        let run = move || {
            while dropped.recv_timeout(own.pause()) == Err(RecvTimeoutError::Timeout) {
                match own.renew() {
                    Ok(status) if own.forbids(status) => {
                        // A reload may have replaced the certificate meanwhile.
                        if dropped.try_recv() == Err(mpsc::TryRecvError::Empty) {
                            error!("Stopping, because the OCSP status of {:?} is {status}", own.cert_file);
                            STOP.get().inspect(|stop| stop());
                        }
                        return;
                    }
                    Ok(_) => {}
                    Err(cause) => error!("Bad OCSP status update for {:?}: {cause}", own.cert_file),
                }
            }
        };
        let started = std::thread::Builder::new().name("corelay-ocsp".into()).spawn(run);
        started
            .map(|_| Self { renewal, _alive: alive })
            .map_err(|error| format!("ocsp: cannot start a thread: {error}"))
    }

    /// Returns the certificate with its staple, unless the staple has expired or its status is forbidden.
    pub fn stapled(&self) -> Option<Arc<CertifiedKey>> {
        let (key, answer) = self.renewal.current.lock().expect("a panic aborts").clone()?;
        (is_current(answer) && !self.renewal.forbids(answer.status)).then_some(key)
    }
}

impl Renewal {
    fn forbids(&self, status: Status) -> bool {
        self.must_be_good && status != Status::Good
    }

    fn ask<T>(&self, with: impl FnOnce(CertId<'_>) -> T) -> T {
        let [certificate, issuer] =
            [&self.bare.cert[0], &self.issuer].map(|der| parse_certificate(der).expect("it was loaded"));
        with(CertId { certificate: &certificate, issuer: &issuer })
    }

    fn renew(&self) -> Result<Status, String> {
        let response = fetch(&self.urls, &self.ask(|cert_id| cert_id.request()), TIMEOUT)?;
        let status = self.adopt(response.clone())?;
        self.cache.put(&self.bare.cert[0], &response, status);
        info!("Received OCSP status for the certificate in {:?}: {status}", self.cert_file);
        Ok(status)
    }

    fn adopt(&self, response: Vec<u8>) -> Result<Status, &'static str> {
        let answer = self.ask(|cert_id| cert_id.read(&response))?;
        if !is_current(answer) {
            return Err("the response is not current");
        }
        let key = CertifiedKey { ocsp: Some(response), ..CertifiedKey::clone(&self.bare) };
        *self.current.lock().expect("a panic aborts") = Some((Arc::new(key), answer));
        Ok(answer.status)
    }

    fn pause(&self) -> Duration {
        let ends_at = self.current.lock().expect("a panic aborts").as_ref().and_then(|(_, answer)| answer.next_update);
        let Some(ends_at) = ends_at else { return RENEWAL_MAX };
        let left = Duration::try_from(ends_at.duration_since(Timestamp::now()));
        left.map_or(RETRY_AFTER, |left| (left / 2).clamp(RENEWAL_MIN, RENEWAL_MAX))
    }
}

pub fn gets_staple(certificate: &X509Certificate<'_>, mode: OcspMode) -> bool {
    mode == OcspMode::Always || mode != OcspMode::Never && must_staple(certificate)
}

/// Checks that another server's staple is its issuer's current word that the certificate is good.
pub fn check_staple(
    certificate: &X509Certificate<'_>,
    issuer: &X509Certificate<'_>,
    staple: &[u8],
) -> Result<(), String> {
    if staple.is_empty() {
        return Err("it is missing".into());
    }
    match (CertId { certificate, issuer }).read(staple)? {
        answer if !is_current(answer) => Err("it is not current".into()),
        Answer { status: Status::Good, .. } => Ok(()),
        Answer { status, .. } => Err(format!("its status is {status}")),
    }
}

fn is_current(answer: Answer) -> bool {
    answer.is_current(Timestamp::now(), CLOCK_SKEW, Duration::MAX)
}

fn must_staple(certificate: &X509Certificate<'_>) -> bool {
    let extensions = certificate.extensions().iter().filter(|extension| extension.oid.to_id_string() == TLS_FEATURE);
    extensions
        .filter_map(|extension| Values(extension.value).enter(SEQUENCE))
        .any(|mut features| std::iter::from_fn(|| features.take_whole()).any(|feature| feature == STATUS_REQUEST))
}
