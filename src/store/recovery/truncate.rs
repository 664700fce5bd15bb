//! Cuts a log back to the end of an earlier commit, so that recovery yields the store as it was then.
//!
//! Only commits that were never [committed](Store::committed) may be cut off, since a checkpoint or an erasure cannot
//! be undone. After a crash during the cut, repeat it before the log is opened.

use std::io;

use super::newest::Repair;
use crate::store::Store;
use crate::store::disk::{Disk, FileId, Folder, Form, SegmentId};
use crate::store::log::LogPosition;
use crate::store::log::header::{SEGMENT_HEADER_BYTES, Seed};
use crate::store::maintenance::checkpoint::Checkpoint;

impl Store {
    /// Cuts the log at `end`, durably. It blocks. No store may have the folder open, and no journal may hold its commits.
    ///
    /// It fails with [`io::ErrorKind::InvalidInput`], and changes nothing, if the checkpoint is later than `end`.
    pub fn truncate_log(disk: &dyn Disk, folder: Folder, end: LogPosition) -> io::Result<()> {
        let head = Checkpoint::read(disk, &folder.path())?.0.head;
        let segment = head.segments.back().expect("a checkpoint has the active segment").id;
        if end < (LogPosition { segment, offset: head.offset }) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "its checkpoint is beyond that commit"));
        }
        let names = disk.list(&folder.path())?;
        let segments = names.iter().filter_map(|name| SegmentId::from_name(name));
        // A mark may name the next segment, so later segments are emptied rather than removed. Recovery removes those
        // that it can.
        for later in segments.filter(|id| id.form == Form::Log && id.number > end.segment.number).rev() {
            cut(disk, FileId { folder, segment: later }, head.seed, SEGMENT_HEADER_BYTES)?;
        }
        cut(disk, FileId { folder, segment: end.segment }, head.seed, end.offset)
    }
}

fn cut(disk: &dyn Disk, id: FileId, seed: Seed, end: u32) -> io::Result<()> {
    let data_end = disk.open(&id.path())?.data_len()? as u32;
    Repair::new(seed.salt(id.segment), end, data_end).run(disk, id)
}
