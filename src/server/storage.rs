//! Opens JetStream's store, and fits its limits to the machine.

mod disk_share;
mod throttle;
mod watcher;

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tracing::{info, warn};

use self::disk_share::DiskShare;
pub use self::watcher::{Watched, Watcher};
use super::machine::memory_bytes;
use crate::config::{JetStream, SyncInterval};
use crate::driver::RealDisk;
use crate::jetstream::{Capacity, Opened};
use crate::store::RootError;

/// nats-server keeps its data in a directory of this name too, which lets a broker notice it.
const SUBDIRECTORY: &str = "jetstream";

pub struct Storage {
    pub watched: Watched,
    pub opened: Opened,
    pub capacity: Capacity,
}

pub fn directory(settings: &JetStream) -> PathBuf {
    settings.store_dir.clone().unwrap_or_else(|| env::temp_dir().join("nats")).join(SUBDIRECTORY)
}

impl Storage {
    pub fn open(settings: &JetStream, threads: usize) -> Result<Self, RootError> {
        let root = directory(settings);
        // nats-server also takes a `store_dir` that names its own `jetstream` directory.
        if root.with_file_name("$G").join("streams").is_dir() {
            return Err(RootError::NatsServer("../$G/streams".into()));
        }
        let disk = RealDisk::lock(&root)?;
        let mut opened = Opened::read(&disk, threads)?;
        opened.load_memory_streams(&disk);
        opened.directory = disk.root().to_owned();
        let mut share = DiskShare::default();
        let (file_bytes, disk_share) = match settings.max_file_store {
            Some(bytes) => (bytes, None),
            None => (share.limit_bytes(&disk, opened.stored_bytes())?, Some(share)),
        };
        let capacity =
            Capacity { memory_bytes: settings.max_memory_store.unwrap_or_else(|| memory_bytes() / 4 * 3), file_bytes };
        Ok(Self { watched: Watched { disk: Arc::new(disk), disk_share }, opened, capacity })
    }
}

pub fn log(settings: &JetStream, root: &Path, Capacity { memory_bytes, file_bytes }: Capacity) {
    info!(
        "  Store:    {}, for {} MiB in files and {} MiB in memory",
        root.display(),
        file_bytes >> 20,
        memory_bytes >> 20
    );
    match settings.sync_interval {
        SyncInterval::Always => info!("  Sync:     before every ack"),
        SyncInterval::Every(interval) => info!("  Sync:     every {interval:?}"),
    }
    if settings.store_dir.is_none() {
        warn!("JetStream is using a temporary directory, which a reboot may empty; set store_dir");
    }
}
