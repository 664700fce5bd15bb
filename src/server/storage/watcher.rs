//! The thread that looks after the store as a whole while the broker runs, so that no shard has to. It follows the
//! disk's free space, keeps the index of names, and tries again the streams that could not be opened.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tracing::debug;

use super::disk_share::DiskShare;
use super::reopener::Reopener;
use super::throttle::Throttle;
use crate::driver::{self, RealDisk, Remote};
use crate::jetstream::{NameIndex, Service};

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
    pub name_index: NameIndex,
}

impl Watcher {
    pub fn start(mut watched: Watched, service: Arc<Service>, remote: Remote) -> io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            let (mut reopener, mut indexing) = (Reopener::default(), Throttle::default());
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                watched.follow_disk(&service);
                if reopener.try_due(&service, &watched.disk) {
                    remote.ask(|_| |shard, _| shard.follow_accounts().then_some(()));
                }
                let began = Instant::now();
                if indexing.allows(began) {
                    watched.follow_names(&service);
                    indexing.note_run(began, Instant::now());
                }
            }
            watched.follow_names(&service);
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

    /// Nothing is lost if that fails, and the next call tries again.
    fn follow_names(&mut self, service: &Service) {
        if let Err(error) = self.name_index.follow(service, &*self.disk) {
            debug!("Cannot write the index of streams' names for now: {error}");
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
