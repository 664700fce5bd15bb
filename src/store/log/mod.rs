//! The writing end of a stream's log. Staged records are sealed into a commit, and commits become durable in order.
//!
//! A small commit goes to the shard's journal, and stays in the log's buffer. A **flush** writes that whole buffer to the
//! segment. A flush that is synced ends at a page boundary, so no later write can harm what it made durable.
//!
//! Each commit ends with a mark: a record of the last sequence and of how far the log is durable.

pub mod compressed;
pub mod copies;
pub mod header;
pub mod mark;
pub mod padding;
pub mod parity;
mod queue;
mod removed;
pub mod segment;

use std::sync::Arc;

use self::copies::{COPIED, Copies};
use self::header::{SEGMENT_HEADER_BYTES, Seed};
use self::mark::{Mark, Successor};
use self::queue::WriteQueue;
pub use self::queue::{Contents, RETRY_AFTER, SegmentWrite, Written};
use self::removed::Removed;
use super::Durability;
use super::disk::{Append, AppendError, FileId, SegmentId, Span};
use super::record::{self, HEADER_BYTES, Kind, Record, Stored};
use crate::base::ids::StreamSeq;
use crate::base::time::{SteadyTime, Timestamp};

/// A stream with more than this waiting for a sync is written only once, to its own segment.
pub const JOURNALED_BYTES_MAX: usize = 32 << 10;
/// A buffer of this much is flushed, so that no flush holds up the stream's commits for long.
const BUFFER_BYTES_ENOUGH: usize = 512 << 10;
/// The most that sealing a commit adds to it.
const MARK_BYTES_MAX: usize = 64;
/// A log that is synced by a timer writes its copies once they take this much.
const COPIES_BYTES_ENOUGH: usize = 64 << 10;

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

/// What the journal hands back once a commit is durable.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Receipt {
    file: FileId,
    end: u32,
    commit: CommitId,
}

impl Receipt {
    /// For an entry that holds no commit.
    pub fn of_file(file: FileId) -> Self {
        Self { file, end: 0, commit: CommitId::default() }
    }

    pub fn file(self) -> FileId {
        self.file
    }
}

/// Commits for the journal.
pub struct Journaled<'a> {
    pub file: FileId,
    pub offset: u32,
    pub bytes: &'a [u8],
    pub receipt: Receipt,
    /// The log's earlier commits are all in its segments.
    pub is_first: bool,
}

pub struct Log {
    file: FileId,
    seed: Seed,
    durability: Durability,
    /// What follows the last flush: first the commits that were sealed for the journal, and then the staged records.
    buffer: Vec<u8>,
    buffer_at: u32,
    sealed_len: usize,
    /// How much of the buffer the journal has taken.
    journaled_len: usize,
    /// The buffer holds more than marks.
    has_records: bool,
    removed: Removed,
    copies: Copies,
    /// The id of the commit that is being staged. It is sealed once it is `required` or `is_urgent`.
    staging: CommitId,
    required: CommitId,
    is_urgent: bool,
    is_flush_wanted: bool,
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
    /// The segment that follows the next commit.
    pub successor: Option<Successor>,
    queue: WriteQueue,
    /// The segment cannot be written to for now, since its directory could not be made.
    is_blocked: bool,
    written: CommitId,
    /// The offset up to which the active segment is durable, in its file or in the journal.
    synced_until: u32,
    sync_at: Option<SteadyTime>,
    /// The last commit held records, and no later mark says yet that they were synced.
    awaits_sync_mark: bool,
    spare: Option<Arc<Vec<u8>>>,
}

impl Log {
    /// Continues a log whose file is synced up to `end`.
    pub fn new(file: FileId, end: u32, seed: Seed) -> Self {
        Self {
            file,
            seed,
            durability: Durability::Always,
            buffer: Vec::new(),
            buffer_at: end,
            sealed_len: 0,
            journaled_len: 0,
            has_records: false,
            removed: Removed::default(),
            copies: Copies::default(),
            staging: CommitId(1),
            required: CommitId(0),
            is_urgent: false,
            is_flush_wanted: false,
            has_changes: false,
            last_change: CommitId(0),
            has_skipped: false,
            open_groups: 0,
            is_binding: false,
            successor: None,
            queue: WriteQueue::default(),
            is_blocked: false,
            written: CommitId(0),
            synced_until: end,
            sync_at: None,
            awaits_sync_mark: false,
            spare: None,
        }
    }

    /// Queues a synced write to the active segment, ahead of any commit. Call it only on a new `Log`.
    pub fn repair_first(&mut self, offset: u32, bytes: Vec<u8>) {
        let (contents, segment) = (Contents::Repair, self.file.segment);
        self.queue.push(SegmentWrite { contents, segment, offset, bytes: Arc::new(bytes), is_synced: true });
    }

    /// Takes over the copies that a crash kept from being written. Call it only on a new `Log`.
    pub fn owe(&mut self, copies: Copies) {
        self.copies = copies;
    }

    pub fn set_durability(&mut self, durability: Durability) {
        self.durability = durability;
    }

    #[inline]
    pub fn end(&self) -> u32 {
        self.buffer_at + self.buffer.len() as u32
    }

    /// Where the log will end once its copies are written, apart from padding.
    #[inline]
    pub fn end_with_copies(&self) -> u32 {
        self.end() + self.copies.len() as u32
    }

    #[inline]
    pub fn unwritten_bytes(&self) -> usize {
        self.buffer.len() - self.sealed_len + self.queue.bytes()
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
        LogPosition { segment: self.file.segment, offset: self.buffer_at + self.sealed_len as u32 }
    }

    #[inline]
    pub fn has_staged(&self) -> bool {
        self.buffer.len() > self.sealed_len || !self.removed.is_empty() || self.has_skipped
    }

    /// Whether nothing is staged, and no flush is under way.
    pub fn is_settled(&self) -> bool {
        !self.has_staged() && self.queue.is_empty()
    }

    /// Whether the segments hold everything, durably and with a mark that says so.
    pub fn is_synced(&self) -> bool {
        self.is_settled() && self.queue.is_synced() && self.buffer.is_empty() && !self.awaits_sync_mark
    }

    #[inline]
    pub fn is_stuck(&self) -> bool {
        self.queue.is_stuck() || self.is_blocked
    }

    pub fn set_blocked(&mut self, is_blocked: bool) {
        self.is_blocked = is_blocked;
    }

    /// Whether the journal has commits that the segments may lack.
    #[inline]
    pub fn relies_on_journal(&self) -> bool {
        self.journaled_len > 0 || self.queue.has_journaled()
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

    /// Has all that the segments lack written to them soon.
    pub fn flush_soon(&mut self) {
        self.is_flush_wanted |= self.sealed_len > 0 || !self.copies.is_empty();
    }

    /// Has the next flush synced, even in a log that is synced by a timer.
    pub fn sync_soon(&mut self) {
        self.sync_at = Some(SteadyTime::ZERO);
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

    #[inline]
    fn salt(&self) -> u32 {
        self.seed.salt(self.file.segment)
    }

    /// Stages a message's record, and returns its offset.
    #[inline]
    pub fn push_message(&mut self, stored: &Stored<'_>, place: usize) -> u32 {
        let (start, offset, salt) = (self.buffer.len(), self.end(), self.salt());
        stored.write(&mut self.buffer);
        record::seal_bound(&mut self.buffer[start..], Kind::Message, self.is_binding, place as u16, salt, offset);
        self.required = self.staging;
        offset
    }

    pub fn push(&mut self, kind: Kind, write_body: impl FnOnce(&mut Vec<u8>)) -> Span {
        self.push_at(kind, 0, write_body)
    }

    fn push_at(&mut self, kind: Kind, place: u16, write_body: impl FnOnce(&mut Vec<u8>)) -> Span {
        let (start, offset, salt) = (self.buffer.len(), self.end(), self.salt());
        self.has_changes |= !matches!(kind, Kind::Index | Kind::Mark);
        self.buffer.extend_from_slice(&[0; HEADER_BYTES]);
        write_body(&mut self.buffer);
        record::seal_bound(&mut self.buffer[start..], kind, self.is_binding, place, salt, offset);
        Span { offset, len: self.end() - offset }
    }

    /// Stages a record that gets a second copy in another page.
    pub fn push_twice(&mut self, kind: Kind, write_body: impl FnOnce(&mut Vec<u8>)) -> Span {
        let body_start = self.buffer.len() + HEADER_BYTES;
        let span = self.push_at(kind, COPIED, write_body);
        let original = Record { kind, place: COPIED, is_bound: self.is_binding, body: &self.buffer[body_start..] };
        self.copies.push(span.offset, &original);
        span
    }

    /// Adds a sequence to the list of removals. Returns whether the list is now long enough to be logged.
    #[inline]
    pub fn list_removed(&mut self, seq: StreamSeq) -> bool {
        self.removed.add(seq);
        self.removed.is_long()
    }

    pub fn flush_removed(&mut self) {
        if !self.removed.is_empty() {
            let mut removed = std::mem::take(&mut self.removed);
            self.is_urgent |= removed.is_long();
            self.push_twice(Kind::Removed, |body| removed.drain_into(body));
            self.removed = removed;
        }
    }

    pub fn has_removed(&self) -> bool {
        !self.removed.is_empty()
    }

    pub fn push_mark(&mut self, (last_seq, last_time): (StreamSeq, Timestamp), successor: Option<Successor>) {
        let mark = Mark { synced_until: self.synced_until, last_seq, last_time, successor };
        if std::mem::take(&mut self.has_skipped) {
            self.has_changes = true;
            self.push_twice(Kind::Mark, |body| mark.write(body));
        } else {
            self.push(Kind::Mark, |body| mark.write(body));
        }
    }

    /// A commit waits for a flush that is under way, and then takes all that was staged meanwhile.
    #[inline]
    pub fn is_commit_due(&self, now: SteadyTime) -> bool {
        let is_wanted = self.required == self.staging || self.is_urgent || self.is_flush_wanted;
        self.queue.is_empty() && !self.is_in_group() && (is_wanted || self.sync_at.is_some_and(|at| at <= now))
    }

    /// The most that the staged commit would take in the journal, or `None` if it should be a flush.
    #[inline]
    pub fn bytes_for_journal(&self) -> Option<usize> {
        let is_suitable = self.durability == Durability::Always
            && self.queue.is_synced()
            && !self.is_flush_wanted
            && self.buffer.len() < BUFFER_BYTES_ENOUGH
            && (self.end() - self.synced_until) as usize <= JOURNALED_BYTES_MAX;
        is_suitable.then(|| self.buffer.len() - self.journaled_len + MARK_BYTES_MAX)
    }

    /// Ends the staged commit with its mark. Call `flush_removed` first.
    fn seal(&mut self, last: (StreamSeq, Timestamp)) -> CommitId {
        assert!(!self.is_in_group(), "a group lies within one commit");
        self.has_records |= self.has_staged();
        let successor = self.successor.take();
        // A group's records count only if this mark is on disk. It gets a copy, so that damage cannot undo them.
        self.has_skipped |= std::mem::take(&mut self.is_binding);
        self.push_mark(last, successor);
        let commit = self.staging;
        if std::mem::take(&mut self.has_changes) || self.required == commit {
            self.last_change = commit;
        }
        self.staging = CommitId(commit.0 + 1);
        self.is_urgent = false;
        self.sealed_len = self.buffer.len();
        commit
    }

    /// Seals the staged records into a commit, which [`Log::poll_journaled`] then returns.
    pub fn commit_to_journal(&mut self, last: (StreamSeq, Timestamp)) -> CommitId {
        self.awaits_sync_mark = self.has_staged();
        self.sync_at = None;
        self.seal(last)
    }

    #[inline]
    pub fn poll_journaled(&mut self) -> Option<Journaled<'_>> {
        let start = std::mem::replace(&mut self.journaled_len, self.sealed_len);
        let receipt = Receipt { file: self.file, end: self.position().offset, commit: self.staging.previous() };
        let (offset, bytes) = (self.buffer_at + start as u32, &self.buffer[start..self.sealed_len]);
        (!bytes.is_empty()).then_some(Journaled { file: self.file, offset, bytes, receipt, is_first: start == 0 })
    }

    /// The receipt may be late, or be for an earlier stream in this one's place.
    #[inline]
    pub fn handle_receipt(&mut self, Receipt { file, end, commit }: Receipt) {
        if file.folder == self.file.folder {
            self.written = self.written.max(commit);
        }
        if file == self.file {
            self.synced_until = self.synced_until.max(end);
        }
    }

    /// Seals the staged records into a commit, and queues the whole buffer for the segment.
    pub fn flush(&mut self, now: SteadyTime, last: (StreamSeq, Timestamp), must_sync: bool) -> CommitId {
        let is_synced = match self.durability {
            Durability::Every(interval) if !must_sync && self.sealed_len == 0 => {
                *self.sync_at.get_or_insert(now.saturating_add(interval)) <= now
            }
            _ => true,
        };
        self.sync_at.take_if(|_| is_synced);
        let commit = self.seal(last);
        self.awaits_sync_mark = std::mem::take(&mut self.has_records) && is_synced;
        if std::mem::take(&mut self.is_flush_wanted) || is_synced || self.copies.len() >= COPIES_BYTES_ENOUGH {
            self.close_page();
        }
        let contents = if self.journaled_len > 0 { Contents::JournaledCommits } else { Contents::Commits }(commit);
        let (offset, mut bytes) = (self.buffer_at, self.spare.take().unwrap_or_default());
        self.buffer_at = self.end();
        (self.sealed_len, self.journaled_len) = (0, 0);
        std::mem::swap(&mut self.buffer, Arc::make_mut(&mut bytes));
        self.buffer.clear();
        self.queue.push(SegmentWrite { contents, segment: self.file.segment, offset, bytes, is_synced });
        commit
    }

    /// Pads the buffer to a page boundary, and adds the copies in pages of their own.
    fn close_page(&mut self) {
        let (salt, end) = (self.salt(), self.end());
        padding::push(&mut self.buffer, salt, end);
        let end = self.end();
        self.copies.drain_into(&mut self.buffer, salt, end);
        let end = self.end();
        padding::push(&mut self.buffer, salt, end);
    }

    /// Moves on to a new segment. Call it after a synced `flush`, so that only the newest segment can ever have a torn
    /// end.
    pub fn roll(&mut self, segment: SegmentId) {
        self.file.segment = segment;
        (self.buffer_at, self.synced_until) = (SEGMENT_HEADER_BYTES, SEGMENT_HEADER_BYTES);
        self.awaits_sync_mark = false;
    }

    /// Call when the stream is idle. It frees buffers, and has a mark record that the last commit was synced, so that
    /// damage to that commit cannot be mistaken for a torn write.
    pub fn handle_idle(&mut self) {
        self.is_urgent |= self.awaits_sync_mark;
        self.spare = None;
        self.buffer.shrink_to_fit();
        self.copies.shrink();
    }

    #[inline]
    pub fn poll_append(&mut self, now: SteadyTime) -> Option<Append> {
        self.queue.poll_append(now, self.file.folder)
    }

    /// Pass the buffer of a write that is done, or another one, to [`Log::recycle`].
    pub fn handle_appended(&mut self, now: SteadyTime, result: Result<(), AppendError>) -> Written {
        let written = self.queue.handle_appended(now, result);
        if let Written::Done(write) = &written
            && let Contents::Commits(commit) | Contents::JournaledCommits(commit) = write.contents
        {
            self.written = commit;
            if write.is_synced && write.segment == self.file.segment {
                self.synced_until = write.offset + write.bytes.len() as u32;
            }
        }
        written
    }

    pub fn recycle(&mut self, buffer: Arc<Vec<u8>>) {
        self.spare = Some(buffer);
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        if self.queue.is_empty() { self.sync_at.filter(|_| !self.is_in_group()) } else { self.queue.deadline() }
    }

    /// The offset up to which a segment can be read from its file.
    pub fn written_until(&self, segment: SegmentId) -> u32 {
        let buffer_at = if segment == self.file.segment { self.buffer_at } else { u32::MAX };
        self.queue.first_offset(segment).unwrap_or(buffer_at)
    }

    /// The bytes from `offset` on, if their segment's file has yet to get them.
    #[inline]
    pub fn unwritten(&self, segment: SegmentId, offset: u32) -> Option<&[u8]> {
        if segment == self.file.segment && offset >= self.buffer_at {
            return self.buffer.get((offset - self.buffer_at) as usize..);
        }
        self.queue.bytes_from(segment, offset)
    }
}
