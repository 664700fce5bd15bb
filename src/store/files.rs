//! The part of a store that only a file stream has: its log, its cache and its requests for the driver.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use tracing::{error, warn};

use super::creation::{Draft, folder};
use super::disk::{self, FileId, Folder, reserve};
use super::index::block::encode_index;
use super::journaling::Journaling;
use super::log::{CommitId, Contents, Log, SegmentWrite, Written};
use super::maintenance::Maintenance;
use super::maintenance::checkpoint::Head;
use super::maintenance::space::LogSpace;
use super::read::Fetches;
use super::read::cache::Cache;
use super::record::Kind;
use super::{Completion, Durability, Files, JobResult, Medium, Request, Store};
use crate::base::ids::StreamSeq;
use crate::base::time::{SteadyTime, Timestamp};

/// A stream that waits for a read keeps this much cached, whatever its share of the cache, so that it always makes
/// progress.
const BLOCKS_KEPT_MIN: usize = 32;
const EXTENTS_KEPT_MIN: usize = 16;

/// Whether a store can be used.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Condition {
    /// The store would not survive a crash yet.
    Creating,
    /// Creating the directory failed, and left nothing behind.
    NotCreated(String),
    Ready,
    /// A write or sync failed. Memory is ahead of the disk, so the store must serve nothing until a restart.
    Failed(String),
    Destroying,
    Destroyed,
}

/// Queues requests for the driver, and counts those that have yet to complete.
#[derive(Default)]
pub struct Requests {
    unsent: VecDeque<Request>,
    unanswered: usize,
}

impl Requests {
    pub fn push(&mut self, request: Request) {
        self.unanswered += usize::from(!matches!(request, Request::Close(..)));
        self.unsent.push_back(request);
    }

    /// Frees something large on another thread.
    pub fn discard(&mut self, garbage: impl Send + 'static) {
        self.push(Request::BackgroundJob(Box::new(move |_| {
            drop(garbage);
            JobResult::Nothing
        })));
    }
}

impl Files {
    pub fn new(folder: Folder, head: &Head) -> Self {
        let segment = head.segments.back().expect("a checkpoint has the active segment").id;
        let mut maintenance = Maintenance::default();
        maintenance.note_checkpoint(head.offset, head.notes.iter().map(Vec::len).sum());
        Self {
            folder,
            seed: head.seed,
            log: Log::new(FileId { folder, segment }, head.offset, head.seed),
            draft: None,
            journaling: Journaling::default(),
            cache: Cache::default(),
            fetches: Fetches::default(),
            space: LogSpace::new(head.next_number),
            maintenance,
            keeps_written: false,
            compresses: false,
            replayed: None,
        }
    }
}

impl Store {
    /// Removes the store and its files. It is `Condition::Destroyed` once that is durable.
    pub fn destroy(&mut self) {
        let garbage = self.forget_all();
        self.requests.discard((garbage, std::mem::take(&mut self.ids)));
        self.condition = Condition::Destroying;
    }

    pub fn set_durability(&mut self, durability: Durability) {
        self.files_mut().into_iter().for_each(|files| files.log.set_durability(durability));
    }

    /// With compression on, every sealed segment is compressed eventually. Turning it off decompresses nothing.
    pub fn set_compression(&mut self, compresses: bool) {
        if let Some(files) = self.files_mut().filter(|files| files.compresses != compresses) {
            files.compresses = compresses;
            files.maintenance.review_soon();
        }
    }

    pub fn expect_readers(&mut self, are_expected: bool) {
        self.files_mut().into_iter().for_each(|files| files.keeps_written = are_expected);
    }

    /// Starts what is due: reads, the next commit, and housekeeping. Call it after each round of changes.
    pub fn advance(&mut self, now: SteadyTime) {
        if self.condition == Condition::Destroying && self.requests.unanswered == 0 {
            let Medium::Files(files) = &mut self.medium else { return self.condition = Condition::Destroyed };
            let (folder, is_in_journal) = (files.folder, files.journaling.may_hold_creation());
            self.requests.push(Request::Close(folder, None));
            self.requests.push(Request::Job(Box::new(move |disk| {
                JobResult::Destroyed(folder::remove(disk, folder, is_in_journal))
            })));
        }
        if let Some(draft) = self.live_draft() {
            draft.handle_timeout(now);
        }
        if self.condition != Condition::Ready {
            return;
        }
        self.seal_unlogged_effects();
        if self.files().is_none() {
            return;
        }
        self.start_fetches(now);
        self.maintain(now);
        self.reserve_for_checkpoint();
        if !self.is_in_group() {
            self.provide_space(now);
        }
        if self.files().is_some_and(|files| files.log.is_commit_due(now)) {
            self.commit(now);
        }
        if let Some(append) = self.files_mut().and_then(|files| files.log.poll_append(now)) {
            self.requests.push(Request::Append(append));
        }
    }

    /// Runs a job that may block on another thread. A completion follows.
    pub fn spawn_blocking(&mut self, job: impl FnOnce() + Send + 'static) {
        self.requests.push(Request::Job(Box::new(move |_| {
            job();
            JobResult::Nothing
        })));
    }

    pub fn poll_request(&mut self) -> Option<Request> {
        let has_unsent = !self.requests.unsent.is_empty();
        let Some(draft) = self.live_draft().filter(|draft| !draft.is_being_written()) else {
            return self.requests.unsent.pop_front();
        };
        if has_unsent {
            draft.finish_soon();
        }
        let request = draft.poll_finish()?;
        self.requests.unanswered += 1;
        Some(request)
    }

    /// When `advance` next has something to do, if no completion comes first.
    pub fn deadline(&self) -> Option<SteadyTime> {
        let Files { draft, log, fetches, maintenance, space, .. } = self.files()?;
        let of_draft = draft.as_ref().and_then(Draft::deadline);
        match self.condition {
            Condition::Creating => of_draft,
            Condition::Ready => [of_draft, log.deadline(), fetches.deadline(), maintenance.deadline()]
                .into_iter()
                .chain([space.pressure.deadline()])
                .flatten()
                .min(),
            _ => None,
        }
    }

    pub fn handle_completion(&mut self, now: SteadyTime, completion: Completion) {
        self.requests.unanswered -= 1;
        match completion {
            Completion::Job(JobResult::Nothing) => {}
            Completion::Job(JobResult::Drafted(result)) => self.handle_drafted(now, result),
            Completion::Job(JobResult::Finished(result)) => self.handle_finished(now, result),
            Completion::Job(JobResult::Destroyed(Ok(()))) => self.condition = Condition::Destroyed,
            Completion::Job(JobResult::Destroyed(Err(error))) => {
                self.fail(&error);
                self.has_outlived_destroy = true;
            }
            _ if self.condition != Condition::Ready => {}
            Completion::Appended(result) => self.handle_appended(now, result),
            Completion::Read(read, result) => self.handle_read(now, read, result),
            Completion::Job(JobResult::Decompressed(read, result)) => self.handle_decompressed(now, read, result),
            Completion::Job(JobResult::Rebuilt(key, result)) => self.handle_rebuilt(now, key, result),
            Completion::Job(JobResult::Prepared(result)) => self.handle_prepared(now, result),
            Completion::Job(JobResult::Reserved(result)) => self.handle_reserved(now, result),
            Completion::Job(JobResult::Maintenance(outcome)) => self.handle_maintenance(now, outcome),
            Completion::Job(JobResult::Journal(_)) => panic!("only the journal makes its requests"),
        }
    }

    fn handle_appended(&mut self, now: SteadyTime, result: Result<(), disk::AppendError>) {
        let Medium::Files(files) = &mut self.medium else { return };
        let was_stuck = files.log.is_stuck();
        match files.log.handle_appended(now, result) {
            Written::Done(SegmentWrite { contents: Contents::Repair, .. }) => {}
            Written::Done(SegmentWrite { segment, offset, mut bytes, .. }) => {
                if files.keeps_written {
                    files.cache.keep_written(segment, offset, Arc::make_mut(&mut bytes));
                }
                files.log.recycle(bytes);
                // This write was to a sealed segment, which compaction could not copy until now. An idle stream would
                // not review its segments again otherwise.
                if segment != self.index.active().id {
                    files.maintenance.review_soon();
                }
            }
            Written::Stuck(len, error) => {
                if !was_stuck {
                    warn!("Cannot write to {} for now: {error}", files.folder.path().display());
                }
                if disk::is_full(&error) {
                    self.requests.push(Request::Job(Box::new(move |disk| {
                        reserve::release(disk, len as u64);
                        JobResult::Nothing
                    })));
                }
                files.space.note_failed_write(now, &error);
            }
            Written::Failed(error) => self.fail(&error),
        }
    }

    pub(super) fn fail(&mut self, cause: &io::Error) {
        let path = self.files().map(|files| files.folder.path()).unwrap_or_default();
        error!("Cannot write to {}, so its stream is stopped until a restart: {cause}", path.display());
        self.condition = Condition::Failed(cause.to_string());
    }

    /// Logs any skipped sequences. Call it before logging a later record, which could otherwise survive a torn write
    /// without them.
    pub(super) fn flush_skipped(&mut self) {
        let last = (self.totals.last_seq, self.totals.last_time);
        self.files_mut()
            .into_iter()
            .filter(|files| files.log.has_skipped)
            .for_each(|files| files.log.push_mark(last, None));
    }

    pub fn flush_removed(&mut self) {
        if self.files().is_some_and(|files| files.log.has_removed()) {
            self.flush_skipped();
        }
        self.files_mut().into_iter().for_each(|files| files.log.flush_removed());
        self.subjects.release_emptied();
    }

    /// Seals the staged changes for the journal if that takes them, and otherwise for the segment.
    fn commit(&mut self, now: SteadyTime) {
        self.seal(now, |Files { log, journaling, .. }, last| {
            match log.bytes_for_journal().is_some_and(|bytes| journaling.admit(bytes, last.0)) {
                true => log.commit_to_journal(last),
                false => log.flush(now, last, false),
            }
        });
    }

    /// Seals the staged changes. Once that commit is written, the segments hold every change so far.
    pub(super) fn flush(&mut self, now: SteadyTime, must_sync: bool) -> CommitId {
        self.seal(now, |files, last| files.log.flush(now, last, must_sync))
    }

    fn seal(&mut self, now: SteadyTime, seal: impl FnOnce(&mut Files, (StreamSeq, Timestamp)) -> CommitId) -> CommitId {
        self.flush_removed();
        let Medium::Files(files) = &mut self.medium else { return self.covering() };
        if files.log.has_staged() {
            files.maintenance.note_activity(now);
        }
        let commit = seal(files, (self.totals.last_seq, self.totals.last_time));
        files.journaling.sealed_seq = self.totals.last_seq;
        self.seal_effects(commit);
        commit
    }

    /// Closes the open block by logging its index.
    pub(super) fn close_block(&mut self) {
        self.flush_skipped();
        if let Medium::Files(files) = &mut self.medium
            && !self.index.open_entries().is_empty()
        {
            // The index leaves removed messages out of their subjects' chains, so those removals must be in the log
            // before it.
            files.log.flush_removed();
            let index = files.log.push(Kind::Index, |body| encode_index(self.index.open_entries(), body));
            self.index.close_block(index);
        }
    }

    /// Commits and syncs everything, for a shutdown. Returns whether that is finished.
    pub fn sync_all(&mut self, now: SteadyTime) -> bool {
        let Medium::Files(files) = &mut self.medium else { return true };
        files.draft.iter_mut().for_each(Draft::give_up_if_stuck);
        match self.condition {
            Condition::Creating | Condition::Ready if files.log.is_stuck() => true,
            Condition::Ready if files.log.is_synced() => true,
            Condition::Ready => {
                if !files.log.is_in_group() && (files.log.has_staged() || files.log.is_settled()) {
                    self.flush(now, true);
                }
                false
            }
            Condition::Creating | Condition::Destroying => false,
            _ => true,
        }
    }

    pub fn cache_bytes(&self) -> usize {
        self.files().map_or(0, |files| files.cache.bytes() + self.index.resident_bytes())
    }

    /// Trims the cache to about `bytes_max`. Index entries have priority over message bytes, since they are smaller and
    /// used more.
    pub fn trim_cache(&mut self, bytes_max: usize) {
        let Medium::Files(files) = &mut self.medium else { return };
        let is_reading = !files.fetches.is_empty() || self.has_fetched;
        let (blocks_min, extents_min) = if is_reading { (BLOCKS_KEPT_MIN, EXTENTS_KEPT_MIN) } else { (0, 0) };
        files.cache.trim(bytes_max.saturating_sub(self.index.resident_bytes()).max(bytes_max / 2), extents_min);
        let bytes_max = bytes_max.saturating_sub(files.cache.bytes());
        self.index.trim(bytes_max, blocks_min, |segment, index| index.end() <= files.log.written_until(segment));
    }
}
