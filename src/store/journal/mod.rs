//! A shard's journal, through which one sync makes the small commits of all its streams durable.
//!
//! A commit that the journal has confirmed survives a crash: recovery copies it to its place in its segment. The stream
//! keeps it in memory, and writes it there later with many others. That is a **flush**.
//!
//! No stream depends on the journal. While it is absent, full or broken, each commit is a flush. The file is made for
//! the first small commit, and is **discarded**, once all streams have flushed, at a stop, for an erasure, and after an
//! error. So a store that was stopped cleanly has none, and nothing in one depends on the number of shards.

mod creations;
pub mod file;
pub mod format;
mod holds;
pub mod redo;
mod ring;
#[cfg(test)]
mod tests;
mod writes;

use std::collections::VecDeque;

use fastrand::Rng;
use tracing::warn;

use self::creations::Creations;
use self::file::JournalCompletion;
use self::format::{Entry, JournalId};
use self::holds::Holds;
pub use self::holds::Writer;
use self::writes::Writes;
use super::disk::{self, Disk, Folder};
use super::log::Receipt;
use super::{JobResult, Request};
use crate::base::time::{Nanos, SECOND, SteadyTime};

/// How long the journal waits after the disk has failed or refused a job.
const RETRY_AFTER: Nanos = SECOND;
/// How long streams go without a journal after a write to one has failed.
const REPLACE_BROKEN_AFTER: Nanos = Nanos::from_secs(10);
/// The messages of a deleted stream leave the journal within about this time.
const FORGET_AFTER: Nanos = SECOND;

/// What the journal has to tell a stream.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Notice {
    Durable(Receipt),
    Flush,
    FinishDraft,
    /// The discard that the stream waits for has ended, or cannot end.
    Discard,
}

/// The journal as a stream sees it.
#[derive(Debug, Clone, Copy, Default)]
pub struct View {
    pub file: Option<JournalId>,
    /// The most bytes that it takes now.
    pub room_bytes: usize,
    /// The file cannot be discarded for now.
    pub is_stuck: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Open,
    /// It takes no more entries, and is removed once no stream relies on it.
    Discarding,
    /// The same after a write has failed. No later write counts.
    Broken,
    /// No stream relies on it, but its removal has failed.
    Undeletable,
}

enum State {
    Absent,
    Creating(JournalId),
    Present(Writes, Phase),
}

pub struct Journal {
    state: State,
    holds: Holds,
    creations: Creations,
    /// The streams that wait for the file to be discarded.
    waiting: Vec<Writer>,
    is_wanted: bool,
    is_stopping: bool,
    discard_at: Option<SteadyTime>,
    /// No job starts before this.
    retry_at: SteadyTime,
    has_job: bool,
    writes_under_way: usize,
    notices: VecDeque<(Writer, Notice)>,
    requests: VecDeque<Request>,
    shards: usize,
    rng: Rng,
}

impl Journal {
    /// `shards` is the number of journals that share the disk.
    pub fn new(shards: usize, seed: u64) -> Self {
        Self {
            state: State::Absent,
            holds: Holds::default(),
            creations: Creations::default(),
            waiting: Vec::new(),
            is_wanted: false,
            is_stopping: false,
            discard_at: None,
            retry_at: SteadyTime::ZERO,
            has_job: false,
            writes_under_way: 0,
            notices: VecDeque::new(),
            requests: VecDeque::new(),
            shards,
            rng: Rng::with_seed(seed),
        }
    }

    #[inline]
    pub(super) fn view(&self) -> View {
        match &self.state {
            State::Absent | State::Creating(_) => View::default(),
            State::Present(writes, Phase::Open) => {
                View { file: Some(writes.id), room_bytes: writes.room_bytes(), is_stuck: false }
            }
            State::Present(writes, phase) => View {
                file: Some(writes.id),
                room_bytes: 0,
                is_stuck: *phase == Phase::Undeletable || self.holds.is_stuck(),
            },
        }
    }

    /// Adds an entry that the last view had room for. `is_first` says that the stream has flushed all its earlier ones.
    #[inline]
    pub(super) fn append(&mut self, writer: Writer, entry: Entry<'_>, receipt: Receipt, is_first: bool) {
        let State::Present(writes, Phase::Open) = &mut self.state else { panic!("only an open journal has room") };
        if is_first {
            self.holds.add(writer, writes.position());
        }
        writes.push(writer, entry, receipt);
    }

    /// The same for the entry with which a new stream begins.
    pub(super) fn append_creation(&mut self, writer: Writer, entry: Entry<'_>, receipt: Receipt) {
        self.append(writer, entry, receipt, true);
        if let (State::Present(writes, _), Some(oldest_held)) = (&self.state, self.holds.oldest()) {
            self.creations.add_draft(writer, writes.position(), oldest_held);
        }
    }

    /// Call once for each new stream. Returns whether its creation should go to the journal.
    pub(super) fn note_creation(&mut self, now: SteadyTime) -> bool {
        self.creations.note_creation(now)
    }

    /// Removes a deleted stream's tombstone once the file that has its creation is gone.
    pub(super) fn remove_tombstone_after(&mut self, file: JournalId, folder: Folder) {
        self.creations.add_tombstone(folder, self.view().file == Some(file));
    }

    /// The stream no longer relies on the journal.
    #[inline]
    pub(super) fn release(&mut self, writer: Writer) {
        self.holds.release(writer);
    }

    #[inline]
    pub(super) fn set_stuck(&mut self, writer: Writer, is_stuck: bool) {
        self.holds.set_stuck(writer, is_stuck);
    }

    /// A stream had a small commit, and found no journal.
    pub(super) fn want_file(&mut self) {
        self.is_wanted = true;
    }

    /// Discards the file, and then tells the stream.
    pub(super) fn discard_for(&mut self, writer: Writer) {
        if !self.waiting.contains(&writer) {
            self.waiting.push(writer);
        }
        self.begin_discard();
    }

    pub(super) fn discard_soon(&mut self, now: SteadyTime) {
        self.discard_at.get_or_insert(now + FORGET_AFTER);
    }

    fn begin_discard(&mut self) {
        if let State::Present(_, phase @ Phase::Open) = &mut self.state {
            *phase = Phase::Discarding;
        }
    }

    pub fn stop(&mut self) {
        self.is_stopping = true;
        self.begin_discard();
    }

    /// After `stop`: whether the file is gone, or must stay for the next start.
    pub fn has_stopped(&self) -> bool {
        let is_idle = !self.has_job && self.writes_under_way == 0 && !self.creations.has_removable();
        is_idle && (matches!(self.state, State::Absent) || self.view().is_stuck)
    }

    /// Starts what is due. Call it once the streams have had their turn, so that one write takes all their commits.
    #[inline]
    pub fn advance(&mut self, now: SteadyTime) {
        if self.discard_at.take_if(|at| *at <= now).is_some() {
            self.begin_discard();
        }
        self.notices.extend(self.creations.poll_draft(now).map(|writer| (writer, Notice::FinishDraft)));
        if self.creations.has_removable() && !self.has_job {
            let folders = self.creations.take_removable();
            self.start_job(move |disk| {
                // A start removes any that are left.
                folders.iter().for_each(|folder| _ = disk.remove(&folder.removed_path()));
                JournalCompletion::TombstonesRemoved
            });
        }
        let may_start_job = !self.has_job && self.retry_at <= now;
        let State::Present(writes, phase) = &mut self.state else {
            if std::mem::take(&mut self.is_wanted) && may_start_job && !self.is_stopping {
                let id = JournalId(self.rng.u64(..));
                self.state = State::Creating(id);
                self.extend(id, 0);
            }
            return;
        };
        let (id, phase, oldest) = (writes.id, *phase, self.holds.oldest());
        if matches!(phase, Phase::Open | Phase::Discarding)
            && (phase == Phase::Open || oldest.is_some())
            && let Some(write) = writes.poll_write(oldest)
        {
            self.writes_under_way += 1;
            self.requests.push_back(Request::Journal(write));
        }
        let (written_bytes, file_bytes) = (writes.ring.written_bytes(), writes.ring.file_bytes());
        let flush_before = if phase == Phase::Open { writes.ring.flush_before() } else { u64::MAX };
        let may_extend = phase == Phase::Open && may_start_job && writes.extend_at <= now;
        let Some(oldest) = oldest else {
            if phase != Phase::Open && may_start_job && self.writes_under_way == 0 {
                self.requests.push_back(Request::CloseJournal(id));
                self.start_job(move |disk| JournalCompletion::Removed(file::remove(disk, id)));
            }
            return;
        };
        if may_extend && written_bytes - oldest.bytes > u64::from(file_bytes / 4) {
            self.extend(id, file_bytes);
        }
        while let Some(writer) = self.holds.poll_older_than(flush_before) {
            self.notices.push_back((writer, Notice::Flush));
        }
        if !self.waiting.is_empty() && self.holds.is_stuck() {
            self.end_waits();
        }
    }

    fn extend(&mut self, id: JournalId, len: u32) {
        let shards = self.shards;
        self.start_job(move |disk| JournalCompletion::Extended(file::extend(disk, id, len, shards)));
    }

    fn start_job(&mut self, job: impl FnOnce(&dyn Disk) -> JournalCompletion + Send + 'static) {
        self.has_job = true;
        self.requests.push_back(Request::Job(Box::new(move |disk| JobResult::Journal(job(disk)))));
    }

    fn end_waits(&mut self) {
        self.notices.extend(self.waiting.drain(..).map(|writer| (writer, Notice::Discard)));
    }

    pub fn handle_completion(&mut self, now: SteadyTime, completion: JournalCompletion) {
        match (completion, &mut self.state) {
            (JournalCompletion::Written(write, result), State::Present(writes, phase)) => {
                self.writes_under_way -= 1;
                match result {
                    _ if *phase == Phase::Broken => {}
                    Ok(()) => writes.handle_written(write, |writer, receipt| {
                        self.notices.push_back((writer, Notice::Durable(receipt)))
                    }),
                    Err(error) => {
                        warn!("Cannot write to {}, so each stream syncs its own: {error}", write.id.path().display());
                        *phase = Phase::Broken;
                    }
                }
                return;
            }
            (JournalCompletion::Extended(Ok(len)), &mut State::Creating(id)) => {
                let phase = if self.is_stopping { Phase::Discarding } else { Phase::Open };
                self.state = State::Present(Writes::new(id, len), phase);
            }
            (JournalCompletion::Extended(Ok(len)), State::Present(writes, _)) => writes.ring.extend_to(len),
            (JournalCompletion::Extended(Err(error)), State::Creating(id)) => {
                if !disk::is_transient(&error) {
                    warn!("Cannot make {}, so each stream syncs its own commits: {error}", id.path().display());
                }
                self.state = State::Absent;
                self.retry_at = now + RETRY_AFTER;
            }
            (JournalCompletion::Extended(Err(_)), State::Present(writes, _)) => writes.extend_at = now + RETRY_AFTER,
            (JournalCompletion::Removed(result), State::Present(writes, phase)) => {
                if result.is_err() {
                    self.retry_at = now + RETRY_AFTER;
                } else if *phase == Phase::Broken {
                    self.retry_at = now + REPLACE_BROKEN_AFTER;
                }
                match result {
                    Ok(()) => {
                        (self.state, self.discard_at) = (State::Absent, None);
                        self.creations.handle_file_removed();
                    }
                    Err(error) if std::mem::replace(phase, Phase::Undeletable) != Phase::Undeletable => {
                        warn!("Cannot remove {} for now: {error}", writes.id.path().display());
                    }
                    Err(_) => {}
                }
                self.end_waits();
            }
            (JournalCompletion::TombstonesRemoved, _) => {}
            _ => panic!("a completion answers a request"),
        }
        self.has_job = false;
    }

    #[inline]
    pub fn poll_notice(&mut self) -> Option<(Writer, Notice)> {
        self.notices.pop_front()
    }

    #[inline]
    pub fn poll_request(&mut self) -> Option<Request> {
        self.requests.pop_front()
    }

    pub fn has_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    /// When `advance` next has something to do, if nothing else happens first.
    pub fn deadline(&self) -> Option<SteadyTime> {
        let retries = matches!(self.state, State::Present(_, Phase::Undeletable)) && !self.has_job;
        [self.discard_at, retries.then_some(self.retry_at), self.creations.deadline()].into_iter().flatten().min()
    }
}
