//! Opens JetStream's store, fits its limits to the machine, and starts the threads that work on it.

mod disk_share;
mod location;
mod reopener;
mod throttle;
mod watcher;

use std::sync::Arc;

use tracing::info;

use self::disk_share::DiskShare;
use self::location::Location;
use self::watcher::Watched;
pub use self::watcher::Watcher;
use super::StartError;
use super::machine::memory_bytes;
use crate::config::{Config, JetStream, SyncInterval};
use crate::driver::{RealDisk, Remote, Workers};
use crate::jetstream::{Capacity, Opened, Service, ServiceConfig};
use crate::store::RootError;

/// A store that is locked and read. Its streams go to the shards, and the rest to a [`Watcher`].
pub struct Storage {
    pub workers: Arc<Workers>,
    pub capacity: Capacity,
    location: Location,
    watched: Watched,
}

impl Storage {
    /// `settings` are those in `config`.
    pub fn open(settings: &JetStream, config: &Config, threads: usize) -> Result<(Self, Opened), StartError> {
        let location = Location::find(settings)
            .map_err(|cause| StartError::Store("its default place".into(), cause.to_string()))?;
        let refusal = |cause: String| StartError::Store(location.root().display().to_string(), cause);
        let (disk, mut opened) = read(&location, threads).map_err(|cause| refusal(cause.to_string()))?;
        let mut share = DiskShare::default();
        let (file_bytes, disk_share) = match settings.max_file_store {
            Some(bytes) => (bytes, None),
            None => {
                (share.limit_bytes(&disk, opened.stored_bytes()).map_err(|it| refusal(it.to_string()))?, Some(share))
            }
        };
        let memory_bytes = settings.max_memory_store.unwrap_or_else(|| memory_bytes() / 4 * 3);
        let capacity = Capacity { memory_bytes, file_bytes };
        ServiceConfig::check(config, capacity).map_err(refusal)?;
        let workers = Arc::new(Workers::start(Arc::clone(&disk)).map_err(StartError::Threads)?);
        let watched = Watched { disk, disk_share, name_index: std::mem::take(&mut opened.name_index) };
        Ok((Self { workers, capacity, location, watched }, opened))
    }

    pub fn log(&self, settings: &JetStream) {
        let (root, Capacity { memory_bytes, file_bytes }) = (self.watched.disk.root().display(), self.capacity);
        info!("  Store:    {root}, for {} MiB in files and {} MiB in memory", file_bytes >> 20, memory_bytes >> 20);
        match settings.sync_interval {
            SyncInterval::Always => info!("  Sync:     before every ack"),
            SyncInterval::Every(interval) => info!("  Sync:     every {interval:?}"),
        }
        self.location.log_warning();
    }

    pub fn watch(self, service: Arc<Service>, remote: Remote) -> Result<Watcher, StartError> {
        Watcher::start(self.watched, service, remote).map_err(StartError::Threads)
    }
}

fn read(location: &Location, threads: usize) -> Result<(Arc<RealDisk>, Opened), RootError> {
    // nats-server also takes a `store_dir` that names its own `jetstream` directory.
    if location.root().with_file_name("$G").join("streams").is_dir() {
        return Err(RootError::NatsServer("../$G/streams".into()));
    }
    let disk = RealDisk::lock(location.root())?;
    let mut opened = Opened::read(&disk, threads)?;
    opened.load_memory_streams(&disk);
    opened.directory = disk.root().to_owned();
    Ok((Arc::new(disk), opened))
}
