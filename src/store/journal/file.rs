//! The work on a journal's file: its writes, and the blocking jobs that make, extend and remove it.
//!
//! The file is filled with zeros before it is used. So a write changes no metadata, and its sync has nothing else to do.

use std::io;
use std::path::Path;

use super::format::JournalId;
use crate::store::disk::{self, Disk, DiskFile, PAGE_BYTES, reserve};

/// A second write keeps the disk busy while the first is synced. More only make each one smaller.
pub const UNDER_WAY_MAX: usize = 2;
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

impl JournalWrite {
    pub const UNDER_WAY_MAX: usize = UNDER_WAY_MAX;

    /// Differs between the writes that are under way.
    pub fn lane(&self) -> u8 {
        (self.number % UNDER_WAY_MAX as u64) as u8
    }
}

pub enum JournalCompletion {
    Written(JournalWrite, io::Result<()>),
    /// Carries the file's new length.
    Extended(io::Result<u32>),
    Removed(io::Result<()>),
    TombstonesRemoved,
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
    let fill = |file: Box<dyn DiskFile>| {
        let filled = file.write(len.into(), &vec![0; step_bytes as usize]).and_then(|()| file.sync());
        // A direct write over cached pages would have to drop them first.
        filled.map(|()| _ = file.drop_cache()).inspect_err(|_| _ = file.truncate(len.into()))
    };
    if len > 0 {
        return disk.open(&id.path()).and_then(fill).map(|()| len + step_bytes);
    }
    // The file appears at its full length, so that a shorter one is known to be damaged.
    let draft = id.path().with_extension("tmp");
    let made = disk.create(&draft).and_then(fill).and_then(|()| disk.rename(&draft, &id.path()));
    let durable = made.and_then(|()| disk.sync_dir(Path::new("")));
    durable.map(|()| step_bytes).inspect_err(|_| [draft, id.path()].iter().for_each(|path| _ = disk.remove(path)))
}

pub fn is_draft(name: &str) -> bool {
    name.strip_suffix(".tmp").and_then(JournalId::from_name).is_some()
}

pub fn remove(disk: &dyn Disk, id: JournalId) -> io::Result<()> {
    disk::remove_if_there(disk, &id.path())?;
    disk.sync_dir(Path::new(""))
}
