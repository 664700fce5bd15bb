//! One stream's messages, in memory or in a segmented log. `docs/reference/store-format.md` specifies the files.
//!
//! A change applies at once, and is safe when [`Store::committed`] reaches the [`Store::required`] of that moment. Each
//! change is also an [`Effect`], which another store can [apply](Store::apply). A file store's memory use depends on
//! its cache, its subjects and its ids, plus a few bits per message.
//!
//! A store does no I/O and never blocks. A call that needs something from the disk, or has used up its slice of the
//! turn, changes nothing that can be seen and returns [`Wait`].
//!
//! The store's **owner** is the stream's state. It keeps its config, consumers and so on in the same log, as opaque
//! **notes**.

mod apply;
mod budget;
mod changes;
mod codec;
mod commits;
#[cfg(test)]
pub mod contents;
mod creation;
mod disk;
mod effect;
mod files;
pub mod filter;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod index;
mod journal;
mod journaling;
mod log;
mod maintenance;
mod memory;
mod read;
pub mod record;
mod recorder;
pub mod recovery;
mod request;
mod root;
mod transfer;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;

pub use self::apply::ApplyError;
pub use self::budget::{Wait, cost};
pub use self::codec::{Put, Reader};
use self::creation::Draft;
pub use self::disk::reserve::Reserve;
use self::disk::{Append, Read, reserve};
pub use self::disk::{AppendError, Disk, DiskFile, Folder, SegmentId, Space};
pub use self::effect::{Effect, EffectBatch};
pub use self::files::Condition;
use self::files::Requests;
pub use self::filter::Filter;
pub use self::index::block::Entry;
use self::index::dedup::Dedup;
pub use self::index::dedup::MessageId;
use self::index::messages::BlockKey;
pub use self::index::messages::Found;
use self::index::messages::{MessageIndex, Segment};
pub use self::index::prefetch::WARMED_AT_ONCE;
use self::index::recount::Recount;
use self::index::subjects::Subjects;
pub use self::index::subjects::{SubjectId, SubjectPass};
pub use self::journal::file::{JournalCompletion, JournalWrite};
pub use self::journal::format::JournalId;
pub use self::journal::{Journal, Writer};
use self::journaling::Journaling;
pub use self::log::CommitId;
use self::log::Log;
use self::log::header::Seed;
use self::log::segment;
use self::maintenance::space::LogSpace;
use self::maintenance::{Maintenance, TaskResult};
use self::memory::MemorySegments;
pub use self::read::Access;
use self::read::Fetches;
use self::read::cache::Cache;
use self::read::cursor::KnownCounts;
pub use self::read::cursor::{Cursor, CursorBuilder, MatchScan};
pub use self::read::frozen::{Frozen, FrozenMessage};
use self::read::search::Chain;
pub use self::read::search::{AsOfSearch, LastSearch, NextSearch, SubjectListing};
pub use self::record::Content;
use self::recorder::Recorder;
pub use self::recovery::check::{Finding, Inspection};
pub use self::recovery::replay::Unreplayed;
pub use self::recovery::{Owner, recover};
pub use self::request::FileName;
pub use self::root::{RootError, check_root, last_leftover, list_folders, open_root};
pub use self::transfer::Delegated;
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, Timestamp};

/// The version of everything in a store's directory. Each earlier format is a subset of it.
pub const FORMAT: u32 = 3;
/// The oldest format that opens.
const FORMAT_MIN: u32 = 2;
/// The lowest format number that a segment or a checkpoint may carry. A store of format 2 can hold files that were
/// created under format 1.
const FILE_FORMAT_MIN: u32 = 1;

/// The most lost sequences that a store lists. It only counts the rest.
const LOST_LISTED_MAX: usize = 1024;

/// When a commit counts as done.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// A commit is done when it is synced.
    Always,
    /// A commit is done when the kernel has it. It is synced within this time.
    Every(Nanos),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    pub messages: u64,
    /// The messages' total size, as [`Store::size_of`] counts it.
    pub bytes: u64,
    pub last_seq: StreamSeq,
    pub last_time: Timestamp,
}

/// The messages that have been lost to damage since the store was opened.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Lost {
    pub count: u64,
    pub bytes: u64,
    pub seqs: Vec<StreamSeq>,
    /// How many were lost together with their index. Their sequences may be unknown, so no effect records their
    /// removal.
    pub with_index: u64,
}

impl Lost {
    fn add(&mut self, seq: Option<StreamSeq>, bytes: u64) {
        (self.count, self.bytes) = (self.count + 1, self.bytes + bytes);
        self.seqs.extend(seq.filter(|_| self.seqs.len() < LOST_LISTED_MAX));
    }

    fn add_run(&mut self, first: StreamSeq, end: StreamSeq) {
        self.count = self.count.saturating_add(end - first);
        self.seqs.extend((first.0..end.0).map(StreamSeq).take(LOST_LISTED_MAX - self.seqs.len()));
    }
}

/// Work on files, for a thread that may block.
pub type Job = Box<dyn FnOnce(&dyn Disk) -> JobResult + Send>;

pub enum Request {
    Append(Append),
    Read(Read),
    Journal(JournalWrite),
    /// Short work that clients may be waiting for.
    Job(Job),
    /// Long work, which must not hold up the other requests.
    BackgroundJob(Job),
    /// Closes a deleted segment, or all of a folder's, since an open descriptor would keep the space in use. It has no
    /// completion.
    Close(Folder, Option<SegmentId>),
    /// The same for a journal.
    CloseJournal(JournalId),
}

pub enum Completion {
    Appended(Result<(), AppendError>),
    Read(Read, io::Result<()>),
    Job(JobResult),
}

impl Completion {
    fn of_journal_write(write: JournalWrite, result: io::Result<()>) -> Self {
        Self::Job(JobResult::Journal(JournalCompletion::Written(write, result)))
    }

    pub fn is_of_journal_write(&self) -> bool {
        matches!(self, Self::Job(JobResult::Journal(JournalCompletion::Written(..))))
    }
}

/// What a job has to report.
pub enum JobResult {
    Nothing,
    Drafted(io::Result<reserve::SpaceGrant>),
    Finished(io::Result<()>),
    Destroyed(io::Result<()>),
    Prepared(io::Result<segment::Prepared>),
    Reserved(io::Result<reserve::SpaceGrant>),
    Rebuilt(BlockKey, io::Result<Vec<Entry>>),
    /// Carries the offset of a page that had to be rebuilt from parity, if any.
    Decompressed(Read, io::Result<Option<u64>>),
    Maintenance(TaskResult),
    /// This is for the shard's [`Journal`], not for a store.
    Journal(JournalCompletion),
}

struct Files {
    folder: Folder,
    seed: Seed,
    log: Log,
    draft: Option<Draft>,
    journaling: Journaling,
    cache: Cache,
    fetches: Fetches,
    space: LogSpace,
    maintenance: Maintenance,
    /// Whether written bytes stay in the cache, because they are likely to be read soon.
    keeps_written: bool,
    /// Whether sealed segments are to be compressed.
    compresses: bool,
    /// Where the last replayed message lies. It is set only while recovery replays the log, and nothing is logged
    /// meanwhile.
    replayed: Option<MessageSlot>,
}

/// What a message's record says besides its effect. All of it is local to one store.
#[derive(Clone, Copy)]
struct MessageSlot {
    offset: u32,
    /// The message's position in its block.
    place: usize,
    subject_id: SubjectId,
}

enum Medium {
    Memory(MemorySegments),
    Files(Box<Files>),
}

pub struct Store {
    medium: Medium,
    condition: Condition,
    index: MessageIndex,
    subjects: Subjects,
    ids: Dedup,
    totals: Totals,
    /// The first message's sequence and time, where they are known without a search.
    first: Option<(StreamSeq, Timestamp)>,
    last_id: Vec<u8>,
    lost: Lost,
    recount: Option<Box<Recount>>,
    chain: Option<Chain>,
    known_counts: RefCell<KnownCounts>,
    requests: Requests,
    /// `None` unless the store is recording its effects.
    recorder: Option<Box<Recorder>>,
    budget: Cell<u32>,
    has_fetched: bool,
    has_outlived_destroy: bool,
}

impl Store {
    pub fn in_memory() -> Self {
        Self::new(Medium::Memory(MemorySegments::default()), [Segment::new(SegmentId::log(0), StreamSeq(1), 0)].into())
    }

    fn new(medium: Medium, segments: VecDeque<Segment>) -> Self {
        Self {
            medium,
            condition: Condition::Ready,
            index: MessageIndex::new(segments),
            subjects: Subjects::default(),
            ids: Dedup::default(),
            totals: Totals::default(),
            first: None,
            last_id: Vec::new(),
            lost: Lost::default(),
            recount: None,
            chain: None,
            known_counts: RefCell::default(),
            requests: Requests::default(),
            recorder: None,
            budget: Cell::new(cost::SLICE),
            has_fetched: false,
            has_outlived_destroy: false,
        }
    }

    #[inline]
    fn files(&self) -> Option<&Files> {
        if let Medium::Files(files) = &self.medium { Some(files) } else { None }
    }

    #[inline]
    fn files_mut(&mut self) -> Option<&mut Files> {
        if let Medium::Files(files) = &mut self.medium { Some(files) } else { None }
    }

    /// The log in which changes are staged. It is `None` for a memory store, and during a replay.
    #[inline]
    fn log_mut(&mut self) -> Option<&mut Log> {
        self.files_mut().filter(|files| files.replayed.is_none()).map(|files| &mut files.log)
    }

    /// `None` for a store in memory.
    pub fn folder(&self) -> Option<Folder> {
        self.files().map(|files| files.folder)
    }

    /// Unless the store is ready, call only the methods that drive its I/O.
    #[inline]
    pub fn condition(&self) -> &Condition {
        &self.condition
    }

    #[inline]
    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    pub fn lost(&self) -> &Lost {
        &self.lost
    }

    /// The first message's sequence and time.
    #[inline]
    pub fn first(&mut self) -> Result<Option<(StreamSeq, Timestamp)>, Wait> {
        if self.first.is_none() && self.totals.messages > 0 {
            self.first = self.first_from(StreamSeq::NONE)?.map(|found| (found.entry.seq, found.entry.time));
        }
        Ok(self.first)
    }

    /// Like [`Store::first`], but without a read. It may name a message that was removed a moment ago.
    pub fn first_roughly(&self) -> Option<(StreamSeq, Timestamp)> {
        let block = || self.index.block_from(StreamSeq::NONE).map(|at| self.index.block(at));
        self.first.or_else(|| block().map(|block| (block.first_seq, block.last_time)))
    }

    /// A message's size for limits and statistics. That is the size that it would have in nats-server's stores.
    #[inline]
    pub fn size_of(&self, content_len: usize, has_headers: bool) -> u64 {
        content_len as u64 + if self.files().is_some() { 30 + 4 * u64::from(has_headers) } else { 16 }
    }

    #[inline]
    pub fn size_of_entry(&self, entry: &Entry) -> u64 {
        self.size_of(entry.content_len() as usize, entry.has_headers())
    }

    pub fn subject_count(&self) -> u64 {
        self.subjects.count()
    }

    #[inline]
    pub fn find_subject(&self, text: &[u8]) -> Option<SubjectId> {
        self.subjects.find(text)
    }

    #[inline]
    pub fn subject(&self, id: SubjectId) -> &[u8] {
        self.subjects.text(id)
    }

    #[inline]
    pub fn count_of(&self, id: SubjectId) -> u64 {
        self.subjects.get(id).map_or(0, |subject| subject.count)
    }

    /// The id of the last message, even if that message has been removed.
    pub fn last_id(&self) -> &[u8] {
        &self.last_id
    }

    /// Finds the sequence of a message that had this id, and for whose sequence and time `is_recent` holds.
    #[inline]
    pub fn seq_of_id(&self, id: &[u8], is_recent: impl Fn(StreamSeq, Timestamp) -> bool) -> Option<StreamSeq> {
        self.ids.find(id, |seen| is_recent(seen.seq, seen.time)).map(|seen| seen.seq)
    }

    /// The sequence and time of the message that had the oldest id.
    pub fn oldest_id(&self) -> Option<(StreamSeq, Timestamp)> {
        self.ids.oldest().map(|seen| (seen.seq, seen.time))
    }

    #[inline]
    pub fn unwritten_bytes(&self) -> usize {
        self.files().map_or(0, |files| files.log.unwritten_bytes())
    }

    /// Returns whether a read has finished since the last call. If so, calls that returned `Wait` should be repeated.
    pub fn take_has_fetched(&mut self) -> bool {
        std::mem::take(&mut self.has_fetched)
    }

    pub fn has_fetched(&self) -> bool {
        self.has_fetched
    }

    /// Whether the changes so far can be expected to be committed soon.
    pub fn is_writing(&self) -> bool {
        self.condition == Condition::Ready && self.files().is_none_or(|files| !files.log.is_stuck())
    }

    /// Returns whether an attempt to destroy the store has failed since the last call.
    pub fn take_has_outlived_destroy(&mut self) -> bool {
        std::mem::take(&mut self.has_outlived_destroy)
    }
}
