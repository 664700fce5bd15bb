//! The ballast: a file that keeps disk space from other programs. Only its size matters.
//!
//! Its growth is synced, since a disk may be too full by the next start to regain what a power cut took back.

use std::io;
use std::path::Path;

use crate::store::disk::{self, Disk};

const NAME: &str = "reserve";

/// The space that removing the ballast would free. That is less than its length if it was copied sparsely, or if the
/// filesystem reserves nothing on allocation.
pub fn len(disk: &dyn Disk) -> io::Result<u64> {
    match disk.open(Path::new(NAME)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
        file => file?.allocated_len(),
    }
}

/// Extends the ballast. After a failure, it may have any length up to `len`.
pub fn grow(disk: &dyn Disk, len: u64) -> io::Result<()> {
    let file = disk::open_or_create(disk, Path::new(NAME))?;
    let is_new = file.len()? == 0;
    let allocated = file.allocate(len);
    // A failure here costs nothing until a power cut, so it is no reason to refuse a message.
    _ = file.sync();
    if is_new {
        _ = disk.sync_dir(Path::new(""));
    }
    allocated
}

/// Syncs the growth that a broker was killed in. The caller syncs the directory.
pub fn sync(disk: &dyn Disk) {
    _ = disk.open(Path::new(NAME)).and_then(|file| file.sync());
}

pub fn shrink(disk: &dyn Disk, len: u64) {
    let is_cut = len > 0 && {
        let cut = disk.open(Path::new(NAME)).and_then(|file| file.truncate(len));
        !cut.is_err_and(|error| disk::is_full(&error))
    };
    // A copy-on-write filesystem may need space to truncate a file. Removing the file is the fallback.
    if !is_cut {
        _ = disk.remove(Path::new(NAME));
    }
}
