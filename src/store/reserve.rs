//! Keeps space for deletes and checkpoints, so that a full disk can be emptied through the broker.
//!
//! Messages never take the last of the free space. Another program may, so a ballast file holds a little more: it is
//! given up when housekeeping finds the disk full, and must be back before messages get any further space.

use std::io;
use std::path::Path;

use super::disk::{self, Disk};

pub const BALLAST: &str = "reserve";
const BALLAST_BYTES: (u64, u64) = (192 << 10, 1 << 20);
/// Enough to compact a segment.
const KEPT_FREE_BYTES_MAX: u64 = 64 << 20;

/// How much a new segment may take: what is wanted if that leaves others their share, and at least what is needed.
pub fn share_of_space(disk: &dyn Disk, wanted_bytes: u32, needed_bytes: u32) -> io::Result<u32> {
    let ballast_bytes = (disk.space()?.total_bytes / 16).clamp(BALLAST_BYTES.0, BALLAST_BYTES.1);
    if disk.open(Path::new(BALLAST)).and_then(|ballast| ballast.len()).ok() != Some(ballast_bytes) {
        disk.create(Path::new(BALLAST))?.allocate(ballast_bytes).inspect_err(|_| release(disk))?;
    }
    let space = disk.space()?;
    let usable_bytes = space.free_bytes.saturating_sub((space.total_bytes / 16).min(KEPT_FREE_BYTES_MAX));
    if usable_bytes < needed_bytes.into() {
        return Err(io::Error::from_raw_os_error(libc::ENOSPC));
    }
    Ok(((usable_bytes / 8).min(wanted_bytes.into()) as u32).max(needed_bytes))
}

pub fn release(disk: &dyn Disk) {
    _ = disk.remove(Path::new(BALLAST));
}

/// Does `work`, and again without the ballast if the disk was full.
pub fn draw_on<T>(disk: &dyn Disk, work: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match work() {
        Err(error) if disk::is_full(&error) => {
            release(disk);
            work()
        }
        done => done,
    }
}
