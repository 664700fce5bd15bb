//! Cuts a log back to the end of an earlier commit, so that recovery yields the store as it was then.
//!
//! Only commits that were never [committed](Store::committed) may be cut off, since a checkpoint or an erasure cannot
//! be undone. A crash during the cut leaves a log that ends at some commit between the old end and the new, and the cut
//! can be repeated.

use std::io;

use crate::store::Store;
use crate::store::disk::{Disk, FileId, Folder, Form, SegmentId};
use crate::store::log::LogPosition;
use crate::store::log::header::SEGMENT_HEADER_BYTES;
use crate::store::maintenance::checkpoint::Checkpoint;

impl Store {
    /// Cuts the log at `end`, durably. It blocks, and no store may have the folder open.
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
            cut(disk, FileId { folder, segment: later }, SEGMENT_HEADER_BYTES)?;
        }
        cut(disk, FileId { folder, segment: end.segment }, end.offset)
    }
}

fn cut(disk: &dyn Disk, id: FileId, end: u32) -> io::Result<()> {
    let file = disk.open(&id.path())?;
    let len = file.len()?;
    file.truncate(len.min(end.into()))?;
    // Without the space, the next publish moves to a new segment.
    _ = file.allocate(len);
    file.sync()
}
