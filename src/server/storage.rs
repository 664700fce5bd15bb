//! Opens JetStream's store, and fits its limits to the machine.

use std::path::{Path, PathBuf};
use std::{env, fs};

use tracing::{info, warn};

use crate::config::{JetStream, SyncInterval};
use crate::driver::RealDisk;
use crate::jetstream::{Capacity, Opened};
use crate::store::{Disk, RootError};

/// nats-server keeps its data in a directory of this name too, which lets a broker notice it.
const SUBDIRECTORY: &str = "jetstream";

pub struct Storage {
    pub disk: RealDisk,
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
        opened.directory = disk.root().to_owned();
        let room_bytes = disk.space()?.free_bytes.saturating_add(opened.stored_bytes());
        let capacity = Capacity {
            memory_bytes: settings.max_memory_store.unwrap_or_else(|| memory_bytes() / 4 * 3),
            file_bytes: settings.max_file_store.unwrap_or(room_bytes / 4 * 3),
        };
        Ok(Self { disk, opened, capacity })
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

/// The machine's memory, or its container's limit if that is lower.
fn memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limits = limits.into_iter().filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok());
    limits.fold(system.totalram as u64 * u64::from(system.mem_unit), u64::min)
}
