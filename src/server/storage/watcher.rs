//! The thread that looks after the store as a whole while the broker runs, so that no shard has to.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::disk_share::DiskShare;
use crate::driver::{self, RealDisk};
use crate::jetstream::Service;

const INTERVAL: Duration = Duration::from_millis(250);

/// Dropping it waits for the thread.
pub struct Watcher {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

pub struct Watched {
    pub disk: Arc<RealDisk>,
    /// `None` if the config sets `max_file_store`.
    pub disk_share: Option<DiskShare>,
}

impl Watcher {
    pub fn start(mut watched: Watched, service: Arc<Service>) -> io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                watched.follow_disk(&service);
            }
        };
        let thread = thread::Builder::new().name("corelay-store".into()).spawn(|| driver::or_abort(watch))?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Watched {
    /// While the disk cannot be asked, the last limit stays.
    fn follow_disk(&mut self, service: &Service) {
        let quota = service.quota();
        if let Some(share) = &mut self.disk_share
            && let Ok(file_bytes) = share.limit_bytes(&self.disk, quota.file_bytes_used())
        {
            quota.set_file_bytes_max(file_bytes);
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        _ = self.stop.send(());
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}
