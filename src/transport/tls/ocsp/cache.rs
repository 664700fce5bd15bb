//! Keeps OCSP responses across reloads and restarts, in one file for each certificate.
//!
//! Every response that is read from here is verified again, so a damaged or planted file is only a cache miss. If the
//! directory cannot be written, the responses are kept in memory.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use tracing::warn;

use super::fetch::RESPONSE_BYTES_MAX;
use super::message::Status;
use crate::transport::tls::x509::identity::sha256;

/// Beyond this size, the responses that are only in memory are all forgotten.
const UNSAVED_BYTES_MAX: usize = 64 << 20;
/// Files are deleted at this age. Public authorities' responses last ten days at most.
const FILE_AGE_MAX: Duration = Duration::from_secs(30 * 24 * 3600);
const SWEEP_INTERVAL: Duration = Duration::from_secs(24 * 3600);
const REVOKED: &str = "revoked";
const OTHER: &str = "ocsp";

#[derive(Debug)]
pub struct Cache {
    directory: Option<PathBuf>,
    /// Revocations stay until a newer response replaces them.
    preserves_revoked: bool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    unsaved: HashMap<String, Vec<u8>>,
    unsaved_bytes: usize,
    swept_at: Option<Instant>,
}

impl Cache {
    pub fn new(directory: Option<PathBuf>, preserves_revoked: bool) -> Self {
        Self { directory, preserves_revoked, state: Mutex::default() }
    }

    fn paths(&self, key: &str) -> impl Iterator<Item = PathBuf> {
        self.directory
            .iter()
            .flat_map(move |directory| [REVOKED, OTHER].map(|kind| directory.join(key).with_extension(kind)))
    }

    pub fn get(&self, certificate: &[u8]) -> Option<Vec<u8>> {
        let key = key(certificate);
        let unsaved = self.state.lock().expect("a panic aborts").unsaved.get(&key).cloned();
        unsaved.or_else(|| {
            let (file, mut response) = (self.paths(&key).find_map(|path| File::open(path).ok())?, Vec::new());
            file.take(RESPONSE_BYTES_MAX as u64).read_to_end(&mut response).ok().map(|_| response)
        })
    }

    /// Drops a response that is out of date, unless it is a revocation that must be preserved.
    pub fn expire(&self, certificate: &[u8], status: Status) {
        if status != Status::Revoked || !self.preserves_revoked {
            self.remove(&key(certificate), &mut self.state.lock().expect("a panic aborts"));
        }
    }

    fn remove(&self, key: &str, state: &mut State) {
        state.unsaved_bytes -= state.unsaved.remove(key).map_or(0, |response| response.len());
        self.paths(key).for_each(|path| _ = fs::remove_file(path));
    }

    pub fn put(&self, certificate: &[u8], response: &[u8], status: Status) {
        let (key, mut state) = (key(certificate), self.state.lock().expect("a panic aborts"));
        self.remove(&key, &mut state);
        if let Some(directory) = &self.directory {
            let path = directory.join(&key).with_extension(if status == Status::Revoked { REVOKED } else { OTHER });
            match fs::create_dir_all(directory).and_then(|()| fs::write(path, response)) {
                Ok(()) => return self.sweep(&mut state),
                Err(error) if state.unsaved.is_empty() => warn!("Cannot save OCSP responses in {directory:?}: {error}"),
                Err(_) => {}
            }
        }
        if state.unsaved_bytes >= UNSAVED_BYTES_MAX {
            (state.unsaved, state.unsaved_bytes) = Default::default();
        }
        state.unsaved_bytes += response.len();
        state.unsaved.insert(key, response.to_vec());
    }

    /// Removes old files, but only those whose names this cache could have given them.
    fn sweep(&self, state: &mut State) {
        if state.swept_at.is_some_and(|at| at.elapsed() < SWEEP_INTERVAL) {
            return;
        }
        state.swept_at = Some(Instant::now());
        for entry in self.directory.iter().flat_map(fs::read_dir).flatten().flatten() {
            let is_ours =
                entry.file_name().to_str().and_then(|name| name.split_once('.')).is_some_and(|(key, kind)| {
                    key.len() == 64 && (kind == OTHER || kind == REVOKED && !self.preserves_revoked)
                });
            let age = entry.metadata().and_then(|metadata| metadata.modified()).ok().and_then(|at| at.elapsed().ok());
            if is_ours && age.is_some_and(|age| age > FILE_AGE_MAX) {
                _ = fs::remove_file(entry.path());
            }
        }
    }
}

fn key(certificate: &[u8]) -> String {
    super::hex(&sha256(certificate))
}
