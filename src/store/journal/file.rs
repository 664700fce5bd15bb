//! The work on a journal's file: its writes, and the blocking jobs that make, extend and remove it.
//!
//! The file is filled with zeros before it is used. So a write changes no metadata, and its sync has nothing else to do.

use std::io;
use std::path::Path;

use super::format::JournalId;
use crate::store::disk::{self, Disk, PAGE_BYTES, reserve};

/// A journal starts this small, so that a quiet broker takes little space.
pub const BYTES_MIN: u32 = 256 << 10;
/// Streams write their segments at least once for each half of this.
const BYTES_MAX: u32 = 32 << 20;
/// Commits wait behind the zeros of an extension, so each is short.
const EXTENSION_BYTES_MAX: u32 = 1 << 20;
/// The journals of all shards may grow to one part in this many of the disk.
const DISK_PARTS: u64 = 32;

/// Bytes that start at a page boundary in memory, as direct I/O requires.
#[derive(Default)]
pub struct PageBuffer {
    bytes: Vec<u8>,
    start: usize,
    len: usize,
}

impl PageBuffer {
    /// Sets the length, and returns the bytes, whose values are arbitrary.
    pub fn resized(&mut self, len: usize) -> &mut [u8] {
        if self.bytes.len() < len + PAGE_BYTES {
            self.bytes = vec![0; len.next_power_of_two() + PAGE_BYTES];
            self.start = self.bytes.as_ptr().addr().wrapping_neg() % PAGE_BYTES;
        }
        self.len = len;
        &mut self.bytes[self.start..][..len]
    }

    pub fn as_slice(&self) -> &[u8] {
        &self.bytes[self.start..][..self.len]
    }
}

/// Whole pages, to be written and synced. Several such writes may be under way.
pub struct JournalWrite {
    pub id: JournalId,
    pub number: u64,
    pub offset: u32,
    pub buffer: PageBuffer,
}

pub enum JournalCompletion {
    Written(JournalWrite, io::Result<()>),
    /// Carries the file's new length.
    Extended(io::Result<u32>),
    Removed(io::Result<()>),
}

/// Makes the file if `len` is 0, and otherwise extends it by a step. Returns its new length.
pub fn extend(disk: &dyn Disk, id: JournalId, len: u32, shards: usize) -> io::Result<u32> {
    let share_bytes =
        (disk.space()?.total_bytes / DISK_PARTS / shards as u64).clamp(BYTES_MIN.into(), BYTES_MAX.into());
    let step_bytes = len.clamp(BYTES_MIN, EXTENSION_BYTES_MAX);
    if u64::from(len + step_bytes) > share_bytes.min(disk.file_bytes_max()) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let _claim = reserve::claim_for_journal(disk, step_bytes)?;
    let file = if len == 0 { disk.create(&id.path()) } else { disk.open(&id.path()) }?;
    let filled = file.write(len.into(), &vec![0; step_bytes as usize]).and_then(|()| file.sync());
    match filled.and_then(|()| if len == 0 { disk.sync_dir(Path::new("")) } else { Ok(()) }) {
        // A direct write over cached pages would have to drop them first.
        Ok(()) => _ = file.drop_cache(),
        Err(error) => {
            _ = if len == 0 { disk.remove(&id.path()) } else { file.truncate(len.into()) };
            return Err(error);
        }
    }
    Ok(len + step_bytes)
}

/// Fails while a journal from an earlier start is left, which may hold any message of that time.
pub fn check_no_leftover(disk: &dyn Disk) -> io::Result<()> {
    match disk.list(Path::new(""))?.into_iter().find(|name| JournalId::from_leftover_name(name).is_some()) {
        Some(name) => Err(io::Error::other(format!("{name} may hold a copy of it until the broker is restarted"))),
        None => Ok(()),
    }
}

pub fn remove(disk: &dyn Disk, id: JournalId) -> io::Result<()> {
    disk::remove_if_there(disk, &id.path())?;
    disk.sync_dir(Path::new(""))
}
