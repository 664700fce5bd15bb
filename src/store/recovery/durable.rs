//! Makes sure that bytes are really on the disk, without writing a page that already is.
//!
//! After a failed sync, the kernel's cache shows pages that it will never write. Writing everything again would cure
//! that, but a power cut could then spoil a page that was safe. So the cache is dropped, and the file is read again.
//! Whatever may be nowhere else must go through [`rescue`](super::rescue).

use std::io;

use crate::store::disk::{self, Disk, DiskFile, PAGE_BYTES, read_around_damage, reserve};

/// Has reads show only what the disk holds.
pub fn sync_and_drop_cache(file: &dyn DiskFile) -> io::Result<()> {
    file.sync().or_else(|error| if disk::is_full(&error) { Ok(()) } else { Err(error) })?;
    file.drop_cache()
}

/// Writes those pages of each offset's bytes that the disk does not hold, and syncs them.
pub fn make_durable(disk: &dyn Disk, file: &dyn DiskFile, wanted: &[(u32, &[u8])]) -> io::Result<()> {
    sync_and_drop_cache(file)?;
    let mut missing = Vec::new();
    for &(offset, bytes) in wanted {
        let held = read_around_damage(file, offset.into(), bytes.len())?;
        let mut at = 0;
        while at < bytes.len() {
            let end = ((offset as usize + at + 1).next_multiple_of(PAGE_BYTES) - offset as usize).min(bytes.len());
            missing.extend((held[at..end] != bytes[at..end]).then(|| (u64::from(offset) + at as u64, &bytes[at..end])));
            at = end;
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    reserve::with_ballast(disk, (missing.len() * PAGE_BYTES) as u64, || {
        missing.iter().try_for_each(|(offset, page)| file.write(*offset, page))?;
        file.sync()
    })
}
