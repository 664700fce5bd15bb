//! Reads certificates and keys from PEM files, however an editor has saved them, or says what is wrong with the file.

use std::path::Path;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::base::text::Text;

/// This is many times the size of a system's whole bundle of authorities.
const FILE_BYTES_MAX: u64 = 16 << 20;

/// Reads a file's certificates, of which there must be at least one. `key` names the setting, for error messages.
pub fn certificates(key: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(read(key, path)?.as_bytes()).collect();
    match found {
        Ok(found) if found.is_empty() => Err(format!("{key} {path:?} holds no certificate in PEM form")),
        found => found.map_err(|error| format!("{key} {path:?} is not valid PEM: {error}")),
    }
}

/// The authorities in `ca_file`, or else those that the system trusts.
pub fn authorities(ca_file: Option<&Path>) -> Result<Vec<CertificateDer<'static>>, String> {
    if let Some(path) = ca_file {
        return certificates("ca_file", path);
    }
    let found = rustls_native_certs::load_native_certs();
    match found.errors.first() {
        _ if !found.certs.is_empty() => Ok(found.certs),
        Some(error) => Err(format!("cannot read the system's authorities: {error}")),
        None => Err("there is no ca_file, and the system has no authorities".into()),
    }
}

/// Reads a key in PKCS#1, PKCS#8 or SEC1. No error message quotes the file's contents.
pub fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, String> {
    let text = read("key_file", path)?;
    if text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(format!("key_file {path:?} is encrypted; remove its passphrase with `openssl pkey`"));
    }
    let labelled = PrivateKeyDer::from_pem_slice(text.as_bytes())
        .map_err(|_| format!("key_file {path:?} holds no private key in PEM form"))?;
    // Some tools put one format under another's label, and Go goes by the content.
    Ok(PrivateKeyDer::try_from(labelled.secret_der().to_vec()).unwrap_or(labelled))
}

fn read(key: &str, path: &Path) -> Result<String, String> {
    let text = Text::read(path, FILE_BYTES_MAX).map_err(|error| format!("cannot read {key} {path:?}: {error}"))?;
    // UTF-16 is refused, since no other program that shares the file could read it.
    if text.was_utf16() {
        return Err(format!("{key} {path:?} is in UTF-16; save it as UTF-8"));
    }
    let text = text.lossy();
    // DER begins with the tag of a sequence, which reads as `0`, and then a long length, whose first byte is invalid
    // UTF-8.
    if text.starts_with("0\u{fffd}") {
        return Err(format!("{key} {path:?} is in DER; convert it to PEM"));
    }
    // Strip indentation, and the byte order marks of files that were concatenated.
    Ok(text.split(['\n', '\u{feff}']).flat_map(|line| [line.trim(), "\n"]).collect())
}
