//! Reads certificates and keys from PEM files, however an editor has saved them, or says what is wrong with the file.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// Many times a system's whole bundle of authorities.
const FILE_BYTES_MAX: u64 = 16 << 20;
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// At least one certificate. `key` names the setting, for messages.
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
    let named = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from);
    let bundle = named.or_else(|| SYSTEM_BUNDLES.iter().map(PathBuf::from).find(|path| path.exists()));
    certificates("the system's bundle", &bundle.ok_or("there is no ca_file, and the system has no authorities")?)
}

/// A key in PKCS#1, PKCS#8 or SEC1. No message quotes the file.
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
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {key} {path:?}: {error}"))?;
    match bytes[..] {
        _ if bytes.len() as u64 > FILE_BYTES_MAX => Err(format!("{key} {path:?} is larger than 16 MiB")),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Err(format!("{key} {path:?} is in UTF-16; save it as UTF-8")),
        [0x30, 0x81 | 0x82, ..] => Err(format!("{key} {path:?} is in DER; convert it to PEM")),
        // Files that were joined together have byte order marks in the middle.
        _ => Ok(String::from_utf8_lossy(&bytes)
            .split(['\r', '\n', '\u{feff}'])
            .flat_map(|line| [line.trim(), "\n"])
            .collect()),
    }
}
