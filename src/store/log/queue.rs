//! The writes that are on their way to a stream's segments. They reach the disk one at a time, in order.
//!
//! Two at once would be unsafe: the kernel reports a failed write to only one of the syncs that are waiting for a file.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::CommitId;
use crate::base::time::{Nanos, SteadyTime};
use crate::store::disk::{self, Append, AppendError, FileId, Folder, SegmentId};

pub const RETRY_AFTER: Nanos = Nanos::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum Contents {
    /// Commits, up to this one.
    Commits(CommitId),
    /// The same, but the earlier ones are in the journal.
    JournaledCommits(CommitId),
    /// What recovery had no space to write.
    Repair,
}

pub struct SegmentWrite {
    pub contents: Contents,
    pub segment: SegmentId,
    pub offset: u32,
    pub bytes: Arc<Vec<u8>>,
    pub is_synced: bool,
}

/// The outcome of a write.
pub enum Written {
    Done(SegmentWrite),
    /// The write, of this many bytes, failed and will be retried.
    Stuck(usize, io::Error),
    Failed(io::Error),
}

#[derive(Default)]
pub struct WriteQueue {
    /// The first is being written, unless it awaits `retry_at`.
    writes: VecDeque<SegmentWrite>,
    bytes: usize,
    is_writing: bool,
    retry_at: Option<SteadyTime>,
    /// The last write has not been synced.
    has_unsynced: bool,
}

impl WriteQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn is_stuck(&self) -> bool {
        self.retry_at.is_some()
    }

    /// Whether every write so far is durable.
    #[inline]
    pub fn is_synced(&self) -> bool {
        self.writes.is_empty() && !self.has_unsynced
    }

    #[inline]
    pub fn has_journaled(&self) -> bool {
        self.writes.iter().any(|write| matches!(write.contents, Contents::JournaledCommits(_)))
    }

    pub fn push(&mut self, write: SegmentWrite) {
        self.bytes += write.bytes.len();
        self.writes.push_back(write);
    }

    pub fn poll_append(&mut self, now: SteadyTime, folder: Folder) -> Option<Append> {
        let write = self.writes.front().filter(|_| !self.is_writing && self.retry_at.is_none_or(|at| at <= now))?;
        self.is_writing = true;
        let file = FileId { folder, segment: write.segment };
        Some(Append { file, offset: write.offset, bytes: Arc::clone(&write.bytes), is_synced: write.is_synced })
    }

    pub fn handle_appended(&mut self, now: SteadyTime, result: Result<(), AppendError>) -> Written {
        self.is_writing = false;
        match result {
            Err(AppendError::Write(error)) if disk::is_transient(&error) => return self.retry_later(now, error),
            // A copy-on-write filesystem may run out of space only at the sync. A retry is safe, because it rewrites
            // all that was unsynced.
            Err(AppendError::Sync(error)) if disk::is_full(&error) && !self.has_unsynced => {
                return self.retry_later(now, error);
            }
            // The kernel may have dropped the pages, so a second sync would succeed without them.
            Err(AppendError::Write(error) | AppendError::Sync(error)) => return Written::Failed(error),
            Ok(()) => {}
        }
        let write = self.writes.pop_front().expect("it was written");
        self.retry_at = None;
        self.has_unsynced = !write.is_synced;
        self.bytes -= write.bytes.len();
        Written::Done(write)
    }

    fn retry_later(&mut self, now: SteadyTime, error: io::Error) -> Written {
        self.retry_at = Some(now + RETRY_AFTER);
        Written::Stuck(self.writes.front().map_or(0, |write| write.bytes.len()), error)
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        self.retry_at.filter(|_| !self.is_writing)
    }

    /// The offset of the first write to a segment.
    pub fn first_offset(&self, segment: SegmentId) -> Option<u32> {
        self.writes.iter().find(|write| write.segment == segment).map(|write| write.offset)
    }

    /// The rest of the write that holds this offset.
    #[inline]
    pub fn bytes_from(&self, segment: SegmentId, offset: u32) -> Option<&[u8]> {
        let write = self.writes.iter().rfind(|write| write.segment == segment && write.offset <= offset)?;
        write.bytes.get((offset - write.offset) as usize..)
    }
}
