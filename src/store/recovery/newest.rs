//! Makes the end of a stream's newest segment safe to serve and to write after.
//!
//! The log goes on at a page boundary, so that no later write shares a page with what was kept. The file keeps its
//! length, so one that is shorter than it was allocated has been cut by something else.

use std::io;

use super::durable::{make_durable, sync_and_drop_cache};
use super::rescue;
use crate::store::disk::{self, AppendError, Disk, DiskFile, FileId, PAGE_BYTES, read_around_damage};
use crate::store::journal::redo;
use crate::store::log::copies::{COPIED, Copies};
use crate::store::log::header::{self, SEGMENT_HEADER_BYTES};
use crate::store::log::mark::Mark;
use crate::store::log::{padding, segment};
use crate::store::record::{HEADER_BYTES, Kind};

/// The log of the newest segment, as it was found.
pub struct Newest {
    pub end: u32,
    /// The file is zeros from here on.
    pub data_end: u32,
    pub is_torn: bool,
    /// The last record is not a mark, which means that a write was cut short after it.
    pub is_unfinished: bool,
    /// The records whose second copies never reached the file.
    pub copies: Copies,
}

/// The writes that end the log cleanly, each an offset and its bytes.
pub struct Repair {
    /// Zeros over a torn write.
    blank: Option<(u32, Vec<u8>)>,
    /// Fills the last page.
    padding: Option<(u32, Vec<u8>)>,
    /// Where the log goes on after these.
    pub end: u32,
}

/// Returns those of `cached`, the bytes that the file showed from `start` on, that are or can be made durable.
pub fn keep_durable(disk: &dyn Disk, id: FileId, salt: u32, start: u32, cached: Vec<u8>) -> io::Result<Vec<u8>> {
    match rescue::make_cached_durable(disk, id, start, &cached, unsynced_from(&cached, salt, start)) {
        Err(error) if disk::is_full_or_too_large(&error) => {
            let file = disk.open(&id.path())?;
            sync_and_drop_cache(&*file)?;
            read_around_damage(&*file, start.into(), cached.len())
        }
        made => made.map(|()| cached),
    }
}

/// The offset up to which the marks say that the log is durable, if any change lies beyond it.
fn unsynced_from(bytes: &[u8], salt: u32, start: u32) -> Option<u32> {
    let (mut synced_until, mut last_change) = (start, None);
    for (offset, record) in segment::records(bytes, salt, start) {
        if let Some(mark) = Mark::read(&record) {
            synced_until = synced_until.max(mark.synced_until);
        }
        // A mark has a copy if it alone shows a change.
        if record.place == COPIED || !matches!(record.kind, Kind::Mark | Kind::Index | Kind::Padding | Kind::Copy) {
            last_change = Some(offset);
        }
    }
    (last_change? >= synced_until).then_some(synced_until)
}

/// Whether a segment whose log ends at `end` may have lost records with the end of its file.
pub fn is_cut_short(file: &dyn DiskFile, allocated_bytes: u64, end: u32, is_torn: bool) -> io::Result<bool> {
    let (len, end) = (file.len()?, u64::from(end));
    if len >= allocated_bytes || is_torn {
        return Ok(len < allocated_bytes);
    }
    // Under format 2, a broker trimmed a torn write by shortening the file. Its writes did not end at page boundaries.
    let header = read_around_damage(file, 0, SEGMENT_HEADER_BYTES as usize)?;
    let was_trimmed = len == end
        && !end.is_multiple_of(PAGE_BYTES as u64)
        && header::format_in(&header).is_some_and(|format| format <= 2);
    Ok(!was_trimmed && len < end + HEADER_BYTES as u64)
}

impl Repair {
    /// For a log that ends at `end`, in a file that has other bytes up to `torn_end`.
    pub fn new(salt: u32, end: u32, torn_end: u32) -> Self {
        let mut padding = Vec::new();
        if end != SEGMENT_HEADER_BYTES {
            padding::push(&mut padding, salt, end);
        }
        let padded_end = end + padding.len() as u32;
        let blank = (torn_end > padded_end).then(|| (padded_end, vec![0; (torn_end - padded_end) as usize]));
        Self { blank, padding: (!padding.is_empty()).then_some((end, padding)), end: padded_end }
    }

    /// Carries out the writes. The zeros come first, since the padding would join the log to what follows it.
    pub fn run(&mut self, disk: &dyn Disk, id: FileId) -> io::Result<()> {
        if let Some((offset, zeros)) = &self.blank {
            make_durable(disk, &*disk.open(&id.path())?, &[(*offset, zeros)])?;
            self.blank = None;
        }
        if let Some((offset, padding)) = &self.padding {
            redo::overwrite(disk, id, *offset, padding)
                .map_err(|(AppendError::Write(it) | AppendError::Sync(it))| it)?;
            self.padding = None;
        }
        Ok(())
    }

    /// The writes that `run` has not done, in order.
    pub fn into_remaining(self) -> impl Iterator<Item = (u32, Vec<u8>)> {
        self.blank.into_iter().chain(self.padding)
    }
}
