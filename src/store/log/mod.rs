//! The writing end of a stream's log. Staged records are sealed into a commit, and commits reach the disk one at a
//! time, in order.
//!
//! A commit holds everything that was staged while the previous one was being written, so one sync covers it all. Each
//! commit ends with a mark: a record of the last sequence and of how far the file is synced.

pub mod compressed;
pub mod header;
pub mod parity;
pub mod segment;

use super::record;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use self::header::{SEGMENT_HEADER_BYTES, Seed};
use super::Durability;
use super::codec::Put;
use super::disk::{self, Append, AppendError, FileId, SegmentId, Span};
use super::record::{HEADER_BYTES, Kind, Stored};
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SteadyTime, Timestamp};

/// Removals collect in a list of ranges, which is logged once it is this long.
const REMOVED_BYTES_ENOUGH: usize = 16 << 10;
const RETRY_AFTER: Nanos = Nanos::from_millis(100);

/// Identifies a commit. Later commits have higher ids.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CommitId(u64);

impl CommitId {
    pub(super) fn numbered(number: u64) -> Self {
        Self(number)
    }

    pub(super) fn previous(self) -> Self {
        Self(self.0 - 1)
    }
}

/// A place between two commits in one store's log. It means nothing to another store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogPosition {
    pub segment: SegmentId,
    pub offset: u32,
}

struct Commit {
    commit: CommitId,
    segment: SegmentId,
    offset: u32,
    bytes: Arc<Vec<u8>>,
    is_synced: bool,
    /// The bytes are zeros that overwrite a torn write. The next commit has the same offset.
    is_blank: bool,
}

/// Removed sequences, as runs. Each run is encoded as its distance from the end of the previous one, and its length
/// minus one.
#[derive(Default)]
struct Removed {
    runs: Vec<u8>,
    written_end: StreamSeq,
    open: Option<(StreamSeq, StreamSeq)>,
}

impl Removed {
    fn close_run(&mut self) {
        if let Some((first, last)) = self.open.take() {
            self.runs.put_signed(first.0.wrapping_sub(self.written_end.0) as i64);
            self.runs.put(last - first);
            self.written_end = last;
        }
    }
}

pub struct Log {
    file: FileId,
    seed: Seed,
    durability: Durability,
    staged: Vec<u8>,
    staged_at: u32,
    removed: Removed,
    /// The id of the commit that is being staged. It is sealed once it is `required` or `is_urgent`.
    staging: CommitId,
    required: CommitId,
    is_urgent: bool,
    /// The staged commit has a record that a client could notice. An index or an ordinary mark is not such a record.
    has_changes: bool,
    /// The last sealed commit that had a record which a client could notice, or that an output waits for.
    last_change: CommitId,
    /// A sequence was used up with no record of its own, so only a mark keeps it from being issued again.
    pub has_skipped: bool,
    /// The number of groups that have begun and not ended. Nothing is sealed while there are any.
    open_groups: u32,
    /// A group has begun in the staged commit, so the rest of that commit survives a crash whole or not at all.
    is_binding: bool,
    /// The number of the segment that follows the next commit, or 0. The commit's mark records it, so that recovery
    /// notices a missing file.
    pub successor: u64,
    /// Sealed commits. The first is being written, unless it awaits `retry_at`.
    queue: VecDeque<Commit>,
    queued_bytes: usize,
    is_writing: bool,
    retry_at: Option<SteadyTime>,
    written: CommitId,
    /// The last commit that was written has not been synced.
    has_unsynced: bool,
    /// The offset up to which the active segment is synced.
    synced_until: u32,
    sync_at: Option<SteadyTime>,
    /// The last commit held records, and no later mark says yet that they were synced.
    awaits_sync_mark: bool,
    spare: Option<Arc<Vec<u8>>>,
}

/// The outcome of a write.
pub enum Written {
    /// The bytes are now at this offset. Pass the buffer, or another one, to [`Log::recycle`].
    Done(SegmentId, u32, Arc<Vec<u8>>),
    /// A torn write has been overwritten.
    Blanked,
    /// The write, of this many bytes, failed and will be retried.
    Stuck(usize, io::Error),
    Failed(io::Error),
}

impl Log {
    /// Continues a log whose file is synced up to `end`.
    pub fn new(file: FileId, end: u32, seed: Seed) -> Self {
        Self {
            file,
            seed,
            durability: Durability::Always,
            staged: Vec::new(),
            staged_at: end,
            removed: Removed::default(),
            staging: CommitId(1),
            required: CommitId(0),
            is_urgent: false,
            has_changes: false,
            last_change: CommitId(0),
            has_skipped: false,
            open_groups: 0,
            is_binding: false,
            successor: 0,
            queue: VecDeque::new(),
            queued_bytes: 0,
            is_writing: false,
            retry_at: None,
            written: CommitId(0),
            has_unsynced: false,
            synced_until: end,
            sync_at: None,
            awaits_sync_mark: false,
            spare: None,
        }
    }

    /// Queues a synced write of `len` zeros at the log's end, ahead of any commit. Call it only on a new `Log`.
    pub fn blank_first(&mut self, len: u32) {
        let (segment, offset, bytes) = (self.file.segment, self.staged_at, Arc::new(vec![0; len as usize]));
        self.queued_bytes += bytes.len();
        self.queue.push_back(Commit { commit: self.written, segment, offset, bytes, is_synced: true, is_blank: true });
    }

    pub fn set_durability(&mut self, durability: Durability) {
        self.durability = durability;
    }

    #[inline]
    pub fn end(&self) -> u32 {
        self.staged_at + self.staged.len() as u32
    }

    #[inline]
    pub fn unwritten_bytes(&self) -> usize {
        self.staged.len() + self.queued_bytes
    }

    #[inline]
    pub fn required(&self) -> CommitId {
        self.required
    }

    #[inline]
    pub fn written(&self) -> CommitId {
        self.written
    }

    /// The commit that is being staged.
    pub fn staging(&self) -> CommitId {
        self.staging
    }

    /// The end of the last commit that was sealed.
    pub fn position(&self) -> LogPosition {
        LogPosition { segment: self.file.segment, offset: self.staged_at }
    }

    pub fn has_staged(&self) -> bool {
        !self.staged.is_empty() || self.removed.open.is_some() || self.has_skipped
    }

    /// Whether all that was staged has been written.
    pub fn is_settled(&self) -> bool {
        !self.has_staged() && self.queue.is_empty()
    }

    pub fn is_synced(&self) -> bool {
        self.is_settled() && self.synced_until == self.staged_at && !self.awaits_sync_mark
    }

    pub fn is_stuck(&self) -> bool {
        self.retry_at.is_some()
    }

    /// The commit that will cover every change so far. Commits of pure maintenance do not count, so that one which
    /// finds the disk full holds up no read.
    pub fn covering(&self) -> CommitId {
        if self.has_staged() { self.staging } else { self.last_change }
    }

    /// Makes all later outputs wait for every change so far.
    #[inline]
    pub fn require(&mut self) {
        self.required = self.covering();
    }

    /// Has the staged records written soon, without making outputs wait for them.
    pub fn write_soon(&mut self) {
        self.is_urgent |= self.has_staged();
    }

    #[inline]
    pub fn begin_group(&mut self) {
        (self.open_groups, self.is_binding) = (self.open_groups + 1, true);
    }

    #[inline]
    pub fn end_group(&mut self) {
        self.open_groups = self.open_groups.checked_sub(1).expect("a group has begun");
    }

    #[inline]
    pub fn is_in_group(&self) -> bool {
        self.open_groups > 0
    }

    /// Stages a message's record, and returns its offset.
    #[inline]
    pub fn push_message(&mut self, stored: &Stored<'_>, place: usize) -> u32 {
        let (start, offset) = (self.staged.len(), self.end());
        stored.write(&mut self.staged);
        let salt = self.seed.salt(self.file.segment);
        record::seal_bound(&mut self.staged[start..], Kind::Message, self.is_binding, place as u16, salt, offset);
        self.required = self.staging;
        offset
    }

    pub fn push(&mut self, kind: Kind, write_body: impl FnOnce(&mut Vec<u8>)) -> Span {
        let (start, offset) = (self.staged.len(), self.end());
        self.has_changes |= !matches!(kind, Kind::Index | Kind::Mark);
        self.staged.extend_from_slice(&[0; HEADER_BYTES]);
        write_body(&mut self.staged);
        record::seal_bound(
            &mut self.staged[start..],
            kind,
            self.is_binding,
            0,
            self.seed.salt(self.file.segment),
            offset,
        );
        Span { offset, len: self.end() - offset }
    }

    /// Stages two copies of a record whose loss would bring back removed messages or lose others.
    pub fn push_twice(&mut self, kind: Kind, write_body: impl FnOnce(&mut Vec<u8>)) {
        let start = self.staged.len();
        self.push(kind, write_body);
        let (copy, offset) = (self.staged.len(), self.end());
        self.staged.extend_from_within(start..);
        record::reseal(&mut self.staged[copy..], kind, self.is_binding, 1, self.seed.salt(self.file.segment), offset);
    }

    /// Adds a sequence to the list of removals. Returns whether the list is now long enough to be flushed.
    #[inline]
    pub fn list_removed(&mut self, seq: StreamSeq) -> bool {
        match &mut self.removed.open {
            Some((_, last)) if last.next() == seq => *last = seq,
            _ => {
                self.removed.close_run();
                self.removed.open = Some((seq, seq));
            }
        }
        self.removed.runs.len() >= REMOVED_BYTES_ENOUGH
    }

    pub fn flush_removed(&mut self) {
        if self.removed.open.is_some() {
            self.removed.close_run();
            let mut runs = std::mem::take(&mut self.removed).runs;
            self.is_urgent |= runs.len() >= REMOVED_BYTES_ENOUGH;
            self.push_twice(Kind::Removed, |body| body.append(&mut runs));
            self.removed.runs = runs;
        }
    }

    pub fn has_removed(&self) -> bool {
        self.removed.open.is_some()
    }

    pub fn push_mark(&mut self, (last_seq, last_time): (StreamSeq, Timestamp), successor: u64) {
        let synced_until = self.synced_until;
        let mark = |body: &mut Vec<u8>| {
            body.put(synced_until.into());
            body.put(last_seq.0);
            body.put_signed(last_time.0);
            body.put(successor);
        };
        if std::mem::take(&mut self.has_skipped) {
            self.has_changes = true;
            self.push_twice(Kind::Mark, mark);
        } else {
            self.push(Kind::Mark, mark);
        }
    }

    pub fn is_commit_due(&self, now: SteadyTime) -> bool {
        self.queue.is_empty()
            && !self.is_in_group()
            && (self.required == self.staging || self.is_urgent || self.sync_at.is_some_and(|at| at <= now))
    }

    /// Seals the staged records into a commit. Call `flush_removed` first.
    pub fn commit(&mut self, now: SteadyTime, last: (StreamSeq, Timestamp), must_sync: bool) -> CommitId {
        assert!(!self.is_in_group(), "a group lies within one commit");
        let is_synced = match self.durability {
            Durability::Always => true,
            Durability::Every(interval) => {
                must_sync || *self.sync_at.get_or_insert(now.saturating_add(interval)) <= now
            }
        };
        self.sync_at.take_if(|_| is_synced);
        self.awaits_sync_mark = is_synced && self.has_staged();
        let successor = std::mem::take(&mut self.successor);
        // A group's records count only if this mark is on disk. It is written twice, so that damage to one copy cannot
        // undo them.
        self.has_skipped |= std::mem::take(&mut self.is_binding);
        self.push_mark(last, successor);
        let (commit, offset, mut bytes) = (self.staging, self.staged_at, self.spare.take().unwrap_or_default());
        if std::mem::take(&mut self.has_changes) || self.required == commit {
            self.last_change = commit;
        }
        (self.staged_at, self.staging, self.is_urgent) = (self.end(), CommitId(commit.0 + 1), false);
        self.queued_bytes += self.staged.len();
        std::mem::swap(&mut self.staged, Arc::make_mut(&mut bytes));
        self.staged.clear();
        self.queue.push_back(Commit { commit, segment: self.file.segment, offset, bytes, is_synced, is_blank: false });
        commit
    }

    /// Moves on to a new segment. Call it after a synced `commit`, so that only the newest segment can ever have a torn
    /// end.
    pub fn roll(&mut self, segment: SegmentId) {
        self.file.segment = segment;
        (self.staged_at, self.synced_until) = (SEGMENT_HEADER_BYTES, SEGMENT_HEADER_BYTES);
        self.awaits_sync_mark = false;
    }

    /// Call when the stream is idle. It frees buffers, and has a mark record that the last commit was synced, so that
    /// damage to that commit cannot be mistaken for a torn write.
    pub fn handle_idle(&mut self) {
        self.is_urgent |= self.awaits_sync_mark;
        self.spare = None;
        self.staged.shrink_to_fit();
    }

    pub fn poll_append(&mut self, now: SteadyTime) -> Option<Append> {
        let commit = self.queue.front().filter(|_| !self.is_writing && self.retry_at.is_none_or(|at| at <= now))?;
        self.is_writing = true;
        let file = FileId { segment: commit.segment, ..self.file };
        Some(Append { file, offset: commit.offset, bytes: Arc::clone(&commit.bytes), is_synced: commit.is_synced })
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
        let Commit { commit, segment, offset, bytes, is_synced, is_blank } =
            self.queue.pop_front().expect("it was written");
        (self.written, self.retry_at) = (commit, None);
        self.has_unsynced = !is_synced;
        self.queued_bytes -= bytes.len();
        if is_blank {
            return Written::Blanked;
        }
        if is_synced && segment == self.file.segment {
            self.synced_until = offset + bytes.len() as u32;
        }
        Written::Done(segment, offset, bytes)
    }

    fn retry_later(&mut self, now: SteadyTime, error: io::Error) -> Written {
        self.retry_at = Some(now + RETRY_AFTER);
        Written::Stuck(self.queue.front().map_or(0, |commit| commit.bytes.len()), error)
    }

    pub fn recycle(&mut self, buffer: Arc<Vec<u8>>) {
        self.spare = Some(buffer);
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        if self.queue.is_empty() {
            self.sync_at.filter(|_| !self.is_in_group())
        } else {
            self.retry_at.filter(|_| !self.is_writing)
        }
    }

    /// The offset up to which a segment can be read from its file.
    pub fn written_until(&self, segment: SegmentId) -> u32 {
        let staged_at = if segment == self.file.segment { self.staged_at } else { u32::MAX };
        self.queue.iter().find(|commit| commit.segment == segment).map_or(staged_at, |commit| commit.offset)
    }

    /// The bytes from `offset` on, if they have yet to be written.
    #[inline]
    pub fn unwritten(&self, segment: SegmentId, offset: u32) -> Option<&[u8]> {
        if segment == self.file.segment && offset >= self.staged_at {
            return self.staged.get((offset - self.staged_at) as usize..);
        }
        let commit = self.queue.iter().rfind(|commit| commit.segment == segment && commit.offset <= offset)?;
        commit.bytes.get((offset - commit.offset) as usize..)
    }
}
