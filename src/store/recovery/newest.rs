//! Makes the end of a stream's newest segment safe to serve and to write after.
//!
//! After a failed sync, the kernel's cache shows pages that it will never write. Writing them again cures that, but
//! needs space on a copy-on-write filesystem. Without space the pages are dropped instead, and the log is read again
//! from the disk.

use std::io;

use crate::store::disk::SEGMENT_BYTES_MAX;
use crate::store::disk::reserve;
use crate::store::disk::{self, Disk, DiskFile};
use crate::store::record::Kind;

const PAGE_BYTES: u64 = 4096;

/// The log of the newest segment, as it was found.
pub struct Newest {
    pub start: u32,
    pub bytes: Vec<u8>,
    pub synced_until: u32,
    pub end: u32,
    pub is_torn: bool,
    /// The last record, if it is not a mark. That means that a write was cut short after it.
    pub unfinished: Option<(Kind, Vec<u8>)>,
}

impl Newest {
    /// Trims a torn write, and rewrites whatever no mark shows to be synced. If the file has no room for that, this
    /// drops its cached pages before it returns the error.
    pub fn rewrite(&self, disk: &dyn Disk, file: &dyn DiskFile) -> io::Result<()> {
        let (len, unvouched_bytes) = (file.len()?, self.end - self.synced_until);
        match reserve::with_ballast(disk, unvouched_bytes.into(), || self.trim_and_write(disk, file, len)) {
            Err(error) if disk::is_full_or_too_large(&error) => {
                sync_if_room(file)?;
                file.drop_cache()?;
                Err(error)
            }
            done => done,
        }
    }

    fn trim_and_write(&self, disk: &dyn Disk, file: &dyn DiskFile, len: u64) -> io::Result<()> {
        let Self { start, synced_until, end, .. } = *self;
        if self.is_torn {
            file.truncate(end.into())?;
            // Without the space, the next publish moves to a new segment.
            _ = file.allocate(len.min(SEGMENT_BYTES_MAX.into()).min(disk::log_bytes_max(disk)));
        }
        // The last page is included, because an earlier start may have trimmed a torn write in it.
        let mut unvouched = self.bytes[(synced_until - start) as usize..(end - start) as usize].to_vec();
        let page_end = u64::from(end).next_multiple_of(PAGE_BYTES).min(file.len()?).max(end.into());
        unvouched.resize(page_end as usize - synced_until as usize, 0);
        file.write(synced_until.into(), &unvouched)?;
        file.sync()
    }

    /// Truncates the file at the end of its log, which also frees the space that was allocated ahead. Returns how many
    /// torn bytes may remain after the end.
    pub fn cut(&self, file: &dyn DiskFile) -> io::Result<u32> {
        match file.truncate(self.end.into()).and_then(|()| file.sync()) {
            Err(error) if disk::is_full(&error) && !self.is_torn => Ok(0),
            Err(error) if disk::is_full(&error) => Ok(self.start + self.bytes.len() as u32 - self.end),
            done => done.map(|()| 0),
        }
    }
}

fn sync_if_room(file: &dyn DiskFile) -> io::Result<()> {
    file.sync().or_else(|error| if disk::is_full(&error) { Ok(()) } else { Err(error) })
}
