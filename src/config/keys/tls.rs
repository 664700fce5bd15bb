//! The `tls` block of any listener or remote, the `--tls*` flags, and OCSP.

use std::path::PathBuf;
use std::time::Duration;

use super::server::positive;
use super::{Draft, is_boolean, is_text};
use crate::config::did_you_mean;
use crate::config::error::{Origin, quote};
use crate::config::reader::{Block, Outcome, Reader, block, idle, key, nest, refused};
use crate::config::settings::listeners::{
    CIPHER_SUITES, CURVES, HandshakeFirst, INSECURE_CIPHER_SUITES, Ocsp, OcspCache, OcspMode, OcspPeer, Tls, TlsVersion,
};
use crate::config::unsupported::CERTIFICATE_STORE;
use crate::config::value::{Entry, Value};

/// How long `handshake_first: auto` waits for a client to begin.
const FALLBACK_DELAY: Duration = Duration::from_millis(50);

/// What a `tls` block secures, which decides what some of its keys mean.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A port for clients or leaf nodes.
    Listener,
    /// Routes or gateways, where both sides show a certificate.
    Mutual,
    LeafRemote,
}

pub struct TlsDraft {
    purpose: Purpose,
    pub tls: Tls,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    /// The block, or the first flag.
    origin: Origin,
}

impl TlsDraft {
    fn at(entry: &Entry) -> Self {
        let origin = entry.origin.clone();
        Self { purpose: Purpose::Listener, tls: Tls::default(), cert_file: None, key_file: None, origin }
    }

    pub fn finish(mut self, reader: &mut Reader) -> Option<Tls> {
        let is_flag = matches!(self.origin, Origin::Flag(_));
        match (self.cert_file, self.key_file) {
            (Some(cert), Some(key)) => self.tls.certificates = vec![(cert, key)],
            (None, None) if !self.tls.certificates.is_empty() => {}
            _ => {
                let both = if is_flag { "--tlscert and --tlskey" } else { "cert_file and key_file" };
                reader.problems.push(self.origin.about("tls", &format!("TLS needs both {both}")));
            }
        }
        self.tls.verify |= self.tls.verify_and_map;
        Some(self.tls)
    }

    /// The side that dials may do without a certificate.
    pub fn finish_for_dialling(self, reader: &mut Reader) -> Tls {
        if self.cert_file.is_none() && self.key_file.is_none() {
            return self.tls;
        }
        self.finish(reader).unwrap_or_default()
    }
}

#[rustfmt::skip]
pub static BLOCK: Block<TlsDraft> = block("tls", &[
    nest(&["cert_file"], |r, d, e| r.file(e).map(|path| d.cert_file = path)),
    nest(&["key_file"], |r, d, e| r.file(e).map(|path| d.key_file = path)),
    nest(&["certs", "certificates"], certificates),
    nest(&["ca_file"], |r, d, e| r.file(e).map(|path| d.tls.ca_file = path)),
    key(&["verify"], |d, v| v.boolean().map(|on| d.tls.verify = on)),
    key(&["verify_and_map"], |d, v| v.boolean().map(|on| d.tls.verify_and_map = on)),
    key(&["pinned_certs"], pinned_certs),
    nest(&["ocsp_peer"], ocsp_peer),
    key(&["handshake_first", "first", "immediate"], handshake_first),
    key(&["timeout"], |d, v| v.timeout().map(|time| d.tls.timeout = time.unwrap_or(Tls::default().timeout))),
    key(&["connection_rate_limit"], |d, v| positive(v).map(|n| d.tls.connection_rate_limit = n)),
    key(&["min_version"], min_version),
    key(&["cipher_suites"], |d, v| {
        names(v, &[CIPHER_SUITES, INSECURE_CIPHER_SUITES].concat()).map(|names| d.tls.cipher_suites = names)
    }),
    key(&["allow_insecure_cipher_suites"], |d, v| v.boolean().map(|on| d.tls.allow_insecure_cipher_suites = on)),
    key(&["curve_preferences"], |d, v| names(v, CURVES).map(|names| d.tls.curve_preferences = names)),
    key(&["insecure"], |d, v| v.boolean().map(|on| d.tls.insecure = on)),
    key(&["verify_cert_and_check_known_urls"], |d, v| match v.boolean()? {
        true if d.purpose != Purpose::Mutual => Err("it is for routes and gateways, not for clients or leaf nodes".into()),
        on => {
            d.tls.checks_known_urls = on;
            Ok(())
        }
    }),
    refused(&["cert_store"], CERTIFICATE_STORE),
    // These only pick from that store.
    idle(&["cert_match_by"], |v| v.choice(&[("issuer", ()), ("subject", ()), ("thumbprint", ())])),
    idle(&["cert_match"], is_text),
    idle(&["cert_match_skip_invalid"], is_boolean),
    idle(&["ca_certs_match"], |v| v.texts().map(drop)),
]);

pub fn read(reader: &mut Reader, entry: &Entry) -> Outcome<TlsDraft> {
    read_for(reader, entry, Purpose::Listener)
}

pub fn read_for(reader: &mut Reader, entry: &Entry, purpose: Purpose) -> Outcome<TlsDraft> {
    let mut draft = TlsDraft { purpose, ..TlsDraft::at(entry) };
    reader.fill(&BLOCK, &mut draft, entry)?;
    let weak = draft.tls.cipher_suites.iter().find(|name| INSECURE_CIPHER_SUITES.contains(&name.as_str()));
    if let Some(name) = weak.filter(|_| !draft.tls.allow_insecure_cipher_suites) {
        return Err(format!("{name} is insecure, and needs allow_insecure_cipher_suites").into());
    } else if draft.cert_file.is_some() && !draft.tls.certificates.is_empty() {
        return Err("cert_file and certs cannot be combined".into());
    }
    fit_to_purpose(&mut draft.tls, purpose, reader);
    Ok(draft)
}

fn fit_to_purpose(tls: &mut Tls, purpose: Purpose, reader: &mut Reader) {
    let is_handshake_first = tls.handshake_first != HandshakeFirst::No;
    match purpose {
        Purpose::Listener if tls.insecure => {
            tls.insecure = false;
            reader.idle.insert("tls.insecure".into());
        }
        Purpose::Mutual => {
            tls.verify = true;
            tls.handshake_first = HandshakeFirst::No;
            reader.idle.extend(is_handshake_first.then(|| "tls.handshake_first of routes and gateways".into()));
        }
        // Only the side that listens can wait and see.
        Purpose::LeafRemote if is_handshake_first => tls.handshake_first = HandshakeFirst::Always,
        Purpose::Listener | Purpose::LeafRemote => {}
    }
}

/// A flag overrides only its own part of the block, so that it cannot drop a check that the file asks for.
pub fn by_flag<T>(draft: &mut Draft, entry: &Entry, value: Option<T>, set: fn(&mut TlsDraft, T)) {
    if let Some(value) = value {
        set(draft.tls.get_or_insert_with(|| TlsDraft::at(entry)), value);
    }
}

pub fn verify_flag(_: &mut Reader, draft: &mut Draft, entry: &Entry) -> Outcome {
    let on = entry.value.boolean()?;
    by_flag(draft, entry, (on || draft.tls.is_some()).then_some(on), |draft, on| draft.tls.verify = on);
    Ok(())
}

pub fn switch_flag(_: &mut Reader, draft: &mut Draft, entry: &Entry) -> Outcome {
    draft.tls = entry.value.boolean()?.then(|| draft.tls.take().unwrap_or_else(|| TlsDraft::at(entry)));
    Ok(())
}

#[rustfmt::skip]
pub static PAIR: Block<(Option<PathBuf>, Option<PathBuf>)> = block("tls.certs", &[
    nest(&["cert_file"], |r, pair, e| r.file(e).map(|path| pair.0 = path)),
    nest(&["key_file"], |r, pair, e| r.file(e).map(|path| pair.1 = path)),
]);

fn certificates(reader: &mut Reader, draft: &mut TlsDraft, entry: &Entry) -> Outcome {
    reader.each_member(entry, |reader, member| {
        let (cert, key) = reader.read(&PAIR, member)?;
        draft.tls.certificates.push(cert.zip(key).ok_or("an entry needs both cert_file and key_file")?);
        Ok(())
    })
}

fn names(value: &Value, known: &[&'static str]) -> Result<Vec<String>, String> {
    let names = value.array_of_texts()?;
    match names.iter().find(|name| !known.contains(&name.as_str())) {
        Some(name) => Err(format!("{} is unknown{}", quote(name), did_you_mean(name, known.iter().copied()))),
        None if names.is_empty() => Err("the list is empty".into()),
        None => Ok(names),
    }
}

fn pinned_certs(draft: &mut TlsDraft, value: &Value) -> Result<(), String> {
    let hash = |text: &String| {
        let digits: Vec<u32> = text.chars().map(|c| c.to_digit(16)).collect::<Option<_>>().unwrap_or_default();
        if digits.len() != 64 {
            return Err(format!("{} is not a SHA-256 hash in 64 hexadecimal digits", quote(text)));
        }
        Ok(std::array::from_fn(|index| (digits[2 * index] * 16 + digits[2 * index + 1]) as u8))
    };
    value.array_of_texts()?.iter().map(hash).collect::<Result<_, _>>().map(|hashes| draft.tls.pinned_certs = hashes)
}

fn handshake_first(draft: &mut TlsDraft, value: &Value) -> Result<(), String> {
    use HandshakeFirst::{Always, No, Within};
    let auto = Within(FALLBACK_DELAY);
    let words = [("true", Always), ("on", Always), ("false", No), ("off", No), ("auto", auto), ("auto_fallback", auto)];
    let switch = value.boolean().map(|on| if on { Always } else { No });
    let delay = |_| value.duration_with_unit().map(|delay| if delay.is_zero() { Always } else { Within(delay) });
    let when = switch.or_else(|_| value.choice(&words)).or_else(delay);
    draft.tls.handshake_first = when.map_err(|_| value.mismatch("true, false, auto or a duration like \"50ms\""))?;
    Ok(())
}

fn min_version(draft: &mut TlsDraft, value: &Value) -> Result<(), String> {
    let version = value.choice(&[("1.2", TlsVersion::V1_2), ("1.3", TlsVersion::V1_3)]);
    draft.tls.min_version = version.map_err(|_| value.mismatch("\"1.2\" or \"1.3\", in quotes"))?;
    Ok(())
}

/// The settings, and whether they are in force.
#[rustfmt::skip]
pub static OCSP_PEER: Block<(OcspPeer, bool)> = block("tls.ocsp_peer", &[
    key(&["verify"], |(_, verify), v| v.boolean().map(|on| *verify = on)),
    key(&["allowed_clockskew"], |(peer, _), v| seconds(v, &mut peer.allowed_clockskew)),
    key(&["ca_timeout"], |(peer, _), v| seconds(v, &mut peer.ca_timeout)),
    key(&["cache_ttl_when_next_update_unset"], |(peer, _), v| seconds(v, &mut peer.cache_ttl_when_next_update_unset)),
    key(&["warn_only"], |(peer, _), v| v.boolean().map(|on| peer.warn_only = on)),
    key(&["unknown_is_good"], |(peer, _), v| v.boolean().map(|on| peer.unknown_is_good = on)),
    key(&["allow_when_ca_unreachable"], |(peer, _), v| v.boolean().map(|on| peer.allow_when_ca_unreachable = on)),
]);

/// A negative number keeps the default.
fn seconds(value: &Value, setting: &mut Duration) -> Result<(), String> {
    if !value.integer().is_ok_and(i64::is_negative) {
        *setting = value.timeout()?.unwrap_or_default();
    }
    Ok(())
}

fn ocsp_peer(reader: &mut Reader, draft: &mut TlsDraft, entry: &Entry) -> Outcome {
    let mut given = (OcspPeer::default(), false);
    let is_on = reader.fill_or_switch(&OCSP_PEER, &mut given, entry)?.unwrap_or(given.1);
    draft.tls.ocsp_peer = is_on.then_some(given.0);
    Ok(())
}

#[rustfmt::skip]
pub static OCSP: Block<Ocsp> = block("ocsp", &[
    key(&["mode"], |ocsp, v| {
        use OcspMode::{Always, Auto, Must, Never};
        v.choice(&[("auto", Auto), ("must", Must), ("always", Always), ("never", Never)]).map(|mode| ocsp.mode = mode)
    }),
    key(&["url", "urls"], |ocsp, v| v.texts().map(|urls| ocsp.urls = urls.into_iter().map(Into::into).collect())),
]);

pub fn ocsp(reader: &mut Reader, entry: &Entry) -> Outcome<Ocsp> {
    let mut ocsp = Ocsp::default();
    if reader.fill_or_switch(&OCSP, &mut ocsp, entry)? == Some(false) {
        ocsp.mode = OcspMode::Never;
    }
    Ok(ocsp)
}

#[rustfmt::skip]
pub static OCSP_CACHE: Block<OcspCache> = block("ocsp_cache", &[
    key(&["type"], |cache, v| v.choice(&[("local", true), ("none", false)]).map(|on| cache.is_enabled = on)),
    key(&["local_store"], |cache, v| {
        v.path().map(|path| cache.local_store = path.unwrap_or(OcspCache::default().local_store))
    }),
    key(&["preserve_revoked"], |cache, v| v.boolean().map(|on| cache.preserve_revoked = on)),
    idle(&["save_interval"], |v| v.timeout().map(drop)),
]);

pub fn ocsp_cache(reader: &mut Reader, entry: &Entry) -> Outcome<OcspCache> {
    let mut cache = OcspCache::default();
    cache.is_enabled = reader.fill_or_switch(&OCSP_CACHE, &mut cache, entry)?.unwrap_or(cache.is_enabled);
    Ok(cache)
}
