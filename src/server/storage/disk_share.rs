//! The default `max_file_store`: three quarters of the room that the store has on its disk.
//!
//! That room is what is free and what the store's files take already. So only other programs change it, and neither the
//! broker's own writes nor a restart do.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Instant;

use super::throttle::Throttle;
use crate::driver::RealDisk;
use crate::store::Disk;

/// The unit of `st_blocks`.
const BLOCK_BYTES: u64 = 512;

#[derive(Default)]
pub struct DiskShare {
    /// What was free when the store was last measured.
    free_bytes: Option<u64>,
    room_bytes: u64,
    measuring: Throttle,
}

impl DiskShare {
    /// `stored_bytes` is what the limit counts now. For compressed streams that is more than their files take.
    pub fn limit_bytes(&mut self, disk: &RealDisk, stored_bytes: u64) -> io::Result<u64> {
        let (free_bytes, began) = (disk.space()?.free_bytes, Instant::now());
        if self.free_bytes != Some(free_bytes) && self.measuring.allows(began) {
            let store_bytes = allocated_bytes(disk.root());
            // A segment that goes meanwhile is in neither the first figure nor the walk.
            self.room_bytes = free_bytes.max(disk.space()?.free_bytes).saturating_add(store_bytes);
            self.free_bytes = Some(free_bytes);
            self.measuring.note_run(began, Instant::now());
        }
        Ok(self.room_bytes.max(free_bytes.saturating_add(stored_bytes)) / 4 * 3)
    }
}

/// What has gone, or cannot be read, counts for nothing.
fn allocated_bytes(directory: &Path) -> u64 {
    let of_entry = |entry: std::fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some(metadata.blocks() * BLOCK_BYTES + if metadata.is_dir() { allocated_bytes(&entry.path()) } else { 0 })
    };
    directory.read_dir().into_iter().flatten().flatten().filter_map(of_entry).sum()
}
