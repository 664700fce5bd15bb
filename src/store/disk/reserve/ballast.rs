//! The file that holds space back from other programs. Only its size matters, so a crash can do it no harm.

use std::io;
use std::path::Path;

use crate::store::disk::{self, Disk};

const NAME: &str = "reserve";

/// What removing it would free. That is less than its length in a sparse copy, and where allocating reserves nothing.
pub fn len(disk: &dyn Disk) -> io::Result<u64> {
    match disk.open(Path::new(NAME)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
        file => file?.allocated_len(),
    }
}

/// A failure may leave it at any length up to the new one.
pub fn grow(disk: &dyn Disk, len: u64) -> io::Result<()> {
    let file = match disk.open(Path::new(NAME)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => disk.create(Path::new(NAME)),
        file => file,
    };
    file?.allocate(len)
}

pub fn shrink(disk: &dyn Disk, len: u64) {
    let is_cut = len > 0 && {
        let cut = disk.open(Path::new(NAME)).and_then(|file| file.truncate(len));
        !cut.is_err_and(|error| disk::is_full(&error))
    };
    // A filesystem that copies on write may need space to cut a file.
    if !is_cut {
        _ = disk.remove(Path::new(NAME));
    }
}
