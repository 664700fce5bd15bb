//! Maintenance of a stream's files: checkpoints, compaction and erasure. Tasks run one at a time, off the shard.
//!
//! A segment that is no longer needed is retired, and its file is deleted once a later checkpoint is durable.

pub mod checkpoint;
mod compaction;
pub mod space;

use super::JobResult;
use super::disk::reserve;
use std::io;

use tracing::warn;

use self::checkpoint::{Head, Snapshot};
use self::compaction::{Candidates, Compaction, Outcome};
use super::Files;
use super::disk::{self, AppendError, Disk, FileId, Form, SegmentId};
use super::effect::Effect;

use super::index::dedup::MessageId;
use super::index::messages::{Found, Segment};
use super::log::CommitId;
use super::log::segment;
use super::record::Kind;
use super::{Condition, Medium, Store, Wait};
use super::{Job, Request};
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SteadyTime};

/// A restart replays about this much log, or twice what a checkpoint takes to write if that is more.
const TAIL_BYTES_ENOUGH: u64 = 32 << 20;
/// A busy stream may waste this much in sealed segments, or as much as its messages take, before it compacts. Its oldest
/// segments are usually about to go by themselves.
const BUSY_WASTE_BYTES_MAX: u64 = 8 << 20;
/// A stream that has written nothing for this long counts as idle, and frees what it can.
const IDLE_AFTER: Nanos = Nanos::from_millis(1000);
const REVIEW_EVERY: Nanos = Nanos::from_millis(50);
const RETRY_AFTER: Nanos = Nanos::from_millis(1000);
/// After failing to read a segment, compaction leaves it alone for this long.
const UNREADABLE_FOR: Nanos = Nanos::from_secs(60);
/// Logged notes take room in the reserve until a checkpoint replaces them. Fewer bytes than this are not worth a
/// checkpoint.
const LOGGED_NOTES_BYTES_MIN: u64 = 64 << 10;
/// A stream that wastes more than this checks regularly whether other streams are short of space.
const SHARED_WASTE_BYTES_MIN: u64 = 128 << 10;

pub enum TaskResult {
    /// Carries the retired segments whose files could not be deleted.
    Checkpoint(io::Result<()>, Vec<Segment>),
    Compaction(Compaction, io::Result<Outcome>),
    Erasure(Result<(), AppendError>),
}

#[derive(Default)]
enum Task {
    #[default]
    None,
    /// The store is waiting for its owner to supply the notes for a checkpoint.
    CheckpointWanted,
    /// The job starts once this commit is committed, since what it does cannot be undone.
    Queued(CommitId, Job),
    Running,
}

#[derive(Default)]
pub struct Maintenance {
    task: Task,
    retired: Vec<Segment>,
    /// A snapshot is reading the segments with numbers below this, so their files must stay. 0 if there is no snapshot.
    pub held_below: u64,
    /// The retired segments that the running checkpoint will delete.
    leaving: Vec<SegmentId>,
    /// Some retired segments hold copies of live messages, which an erasure would miss.
    has_copies: bool,
    is_erasure_waiting: bool,
    /// An erasure has begun, and its outcome has not been asked for.
    is_erasing: bool,
    erased: Option<io::Result<()>>,
    /// The size of the sealed segments' logs since the last checkpoint, minus that checkpoint's offset. Adding the
    /// active log's end gives the bytes that a restart would replay.
    tail_bytes: i64,
    /// A new checkpoint is due in any case, for example because the last one's file is damaged.
    pub is_checkpoint_owed: bool,
    /// A compressed pack that had to be repaired from its parity, and is to be rewritten.
    repaired: Option<SegmentId>,
    /// Segments that compaction could not read, and when it tries them again.
    unreadable: (Vec<SegmentId>, SteadyTime),
    /// The size of the last checkpoint's notes.
    notes_bytes: u64,
    /// The size of the notes logged since the last checkpoint. It bounds how much the next checkpoint's notes can grow.
    logged_notes_bytes: u64,
    /// The size of a checkpoint's head and message index, as estimated at the last review.
    index_bytes: u64,
    review_at: Option<SteadyTime>,
    idle_at: SteadyTime,
    /// The last task failed. No further failure is reported until a task has succeeded.
    has_failed: bool,
    pause_until: SteadyTime,
    /// After a failed compaction, the earliest time for the next. Checkpoints go on, since they free the log's space.
    compact_at: SteadyTime,
}

impl Maintenance {
    pub fn note_activity(&mut self, now: SteadyTime) {
        self.idle_at = now + IDLE_AFTER;
        self.review_by(now + REVIEW_EVERY);
    }

    pub fn review_by(&mut self, at: SteadyTime) {
        self.review_at = Some(self.review_at.map_or(at, |set| set.min(at)));
    }

    pub fn review_soon(&mut self) {
        self.review_at = Some(SteadyTime::ZERO);
    }

    pub fn note_sealed(&mut self, len: u32) {
        self.tail_bytes += i64::from(len);
        self.review_soon();
    }

    pub fn note_checkpoint(&mut self, offset: u32, notes_bytes: usize) {
        self.tail_bytes = -i64::from(offset);
        self.notes_bytes = notes_bytes as u64;
        self.logged_notes_bytes = 0;
    }

    pub fn note_logged_note(&mut self, len: u32) {
        self.logged_notes_bytes += u64::from(len);
    }

    pub fn want_checkpoint(&mut self) {
        self.is_checkpoint_owed = true;
        self.review_soon();
    }

    /// Whether a task is under way that may free space.
    pub fn is_busy(&self) -> bool {
        self.has_task() && !self.has_failed
    }

    /// Whether a task is under way, whatever became of the last one.
    pub fn has_task(&self) -> bool {
        !matches!(self.task, Task::None)
    }

    /// Whether some segments' files wait for a checkpoint to delete them.
    pub fn has_files_to_delete(&self) -> bool {
        !self.retired.is_empty() || !self.leaving.is_empty()
    }

    /// Notes that a pack was repaired from its parity. Returns `false` if that was already known.
    pub fn note_repaired(&mut self, segment: SegmentId) -> bool {
        self.review_soon();
        self.repaired.replace(segment) != Some(segment)
    }

    pub fn retire(&mut self, segment: Segment) {
        self.retired.push(segment);
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        match self.task {
            Task::None => self.review_at.map(|at| at.max(self.pause_until)),
            Task::CheckpointWanted => Some(SteadyTime::ZERO),
            Task::Queued(..) | Task::Running => None,
        }
    }
}

impl Store {
    /// An upper bound on the data of a checkpoint that began now.
    #[inline]
    pub(super) fn checkpoint_bytes(&self) -> u64 {
        let Some(Files { maintenance, .. }) = self.files() else { return 0 };
        self.subjects.count() * checkpoint::SUBJECT_BYTES
            + self.subjects.text_bytes()
            + self.ids.bytes()
            + maintenance.index_bytes
            + maintenance.notes_bytes
            + maintenance.logged_notes_bytes
    }

    pub(super) fn maintain(&mut self, now: SteadyTime) {
        let committed = self.committed();
        let Medium::Files(files) = &mut self.medium else { return };
        if files.space.pressure.handle_timeout(now) {
            files.maintenance.review_soon();
        }
        for emptied in self.index.emptied.drain(..) {
            files.cache.forget(emptied.id);
            files.maintenance.retire(emptied);
        }
        files.maintenance.task = match std::mem::take(&mut files.maintenance.task) {
            Task::Queued(commit, job) if commit <= committed => {
                self.requests.push(Request::BackgroundJob(job));
                Task::Running
            }
            Task::CheckpointWanted if self.recount.is_some() => {
                files.maintenance.review_soon();
                Task::None
            }
            task => task,
        };
        if matches!(files.maintenance.task, Task::None) && files.maintenance.deadline().is_some_and(|at| at <= now) {
            self.review(now);
        }
    }

    /// Picks the next task, if one is worth its cost.
    fn review(&mut self, now: SteadyTime) {
        let Medium::Files(files) = &mut self.medium else { return };
        let is_idle = now >= files.maintenance.idle_at;
        let is_disk_full = files.space.is_disk_full() || files.space.pressure.is_active();
        files.maintenance.review_at = (!is_idle).then_some(files.maintenance.idle_at);
        if self.recount.is_some() {
            return files.maintenance.review_by(now + REVIEW_EVERY);
        }
        let (segments, vacant_slots) = (&self.index.segments, u64::from(self.subjects.slots()) - self.subjects.count());
        let bytes_of = |it: &Segment| checkpoint::SEGMENT_BYTES + it.blocks.len() as u64 * checkpoint::BLOCK_BYTES;
        files.maintenance.index_bytes =
            checkpoint::HEAD_BYTES + vacant_slots + segments.iter().map(bytes_of).sum::<u64>();
        let waste_bytes = files.space.spare_bytes() + segments.iter().map(compaction::waste_bytes).sum::<u64>();
        files.space.pressure.watch(now, waste_bytes > SHARED_WASTE_BYTES_MIN);
        if is_idle {
            files.log.handle_idle();
            files.cache.handle_idle();
        }
        if is_idle || is_disk_full {
            self.reclaim_space(now, is_idle, is_disk_full);
        }
        let Medium::Files(files) = &mut self.medium else { return };
        // An erasure that is still waiting sets the flag again before the next review.
        let is_erasure_waiting = std::mem::take(&mut files.maintenance.is_erasure_waiting);
        let is_pressing = is_idle || is_disk_full || is_erasure_waiting;
        if self.is_checkpoint_due(is_pressing) {
            self.files_mut().into_iter().for_each(|files| files.maintenance.task = Task::CheckpointWanted);
        } else if !is_erasure_waiting {
            self.compact(now, is_pressing, is_disk_full);
        }
    }

    fn is_checkpoint_due(&self, is_pressing: bool) -> bool {
        let Some(Files { maintenance, log, .. }) = self.files() else { return false };
        // Logged notes mostly replace each other, so they add little to a checkpoint.
        let data_bytes = self.checkpoint_bytes() - maintenance.logged_notes_bytes;
        let cost_bytes = 2 * data_bytes;
        let retired_bytes: u64 = maintenance
            .retired
            .iter()
            .filter(|it| it.id.number >= maintenance.held_below)
            .map(|it| it.file_bytes)
            .sum();
        let tail_bytes = (maintenance.tail_bytes + i64::from(log.end())) as u64;
        tail_bytes >= TAIL_BYTES_ENOUGH.max(2 * cost_bytes)
            || retired_bytes > if is_pressing { 0 } else { cost_bytes }
            || is_pressing && maintenance.logged_notes_bytes > LOGGED_NOTES_BYTES_MIN.max(data_bytes / 8)
            || maintenance.is_checkpoint_owed
    }

    /// Starts a compaction, if one is worth its cost.
    fn compact(&mut self, now: SteadyTime, is_pressing: bool, is_disk_full: bool) {
        let Medium::Files(files) = &mut self.medium else { return };
        let (maintenance, segments) = (&mut files.maintenance, &self.index.segments);
        if maintenance.held_below > 0
            || files.log.written_until(segments[segments.len().saturating_sub(2)].id) < u32::MAX
        {
            return;
        }
        if now < maintenance.compact_at {
            return maintenance.review_by(maintenance.compact_at);
        }
        match &mut maintenance.unreadable {
            (unreadable, retry_at) if unreadable.is_empty() || *retry_at <= now => unreadable.clear(),
            &mut (_, retry_at) => maintenance.review_by(retry_at),
        }
        let candidates = Candidates {
            segments,
            unreadable: &maintenance.unreadable.0,
            pack_bytes_max: files.space.pack_bytes_max(),
        };
        let chosen = if is_disk_full {
            candidates.cheapest(files.space.has_margin())
        } else {
            let allowed = BUSY_WASTE_BYTES_MAX.max(self.totals.bytes).max(2 * self.index.active().file_bytes);
            let waste_bytes: u64 = segments.range(..segments.len() - 1).map(compaction::waste_bytes).sum();
            let is_due =
                |id: SegmentId| maintenance.repaired == Some(id) || files.compresses && id.form != Form::CompressedPack;
            (is_pressing || waste_bytes > allowed)
                .then(|| candidates.sparsest())
                .flatten()
                .or_else(|| candidates.oldest(is_due))
        };
        let Some(chosen) = chosen else {
            // The shortage of space may have held up a compression that is due.
            if files.space.pressure.clear() {
                maintenance.review_by(now + REVIEW_EVERY);
            }
            return;
        };
        // A plain copy of a compressed pack would free nothing.
        let compresses = files.compresses || is_disk_full && segments[chosen.start].id.form == Form::CompressedPack;
        let form = if compresses { Form::CompressedPack } else { Form::Pack };
        let segment = SegmentId { number: files.space.take_number(), form };
        let (sources, target) = (segments.range(chosen).cloned().collect(), FileId { folder: files.folder, segment });
        let compaction = Compaction { sources, target, seed: files.seed };
        maintenance.task = Task::Running;
        self.requests.push(Request::BackgroundJob(Box::new(move |disk| {
            let outcome = compaction.run(disk);
            JobResult::Maintenance(TaskResult::Compaction(compaction, outcome))
        })));
    }

    /// Whether a checkpoint is due. If so, the owner should log any notes that it has held back, and call
    /// [`Store::checkpoint`].
    pub fn wants_checkpoint(&self) -> bool {
        let is_wanted =
            |files: &Files| matches!(files.maintenance.task, Task::CheckpointWanted) && !files.log.is_in_group();
        self.condition == Condition::Ready && self.recount.is_none() && self.files().is_some_and(is_wanted)
    }

    /// Starts a checkpoint. `notes` must describe the owner's whole state, since they replace all earlier notes.
    pub fn checkpoint(&mut self, now: SteadyTime, notes: Vec<Vec<u8>>) {
        self.checkpoint_with(now, notes, (0, Vec::new));
    }

    /// Like [`Store::checkpoint`], with about `more_bytes` of further notes. `more` encodes those on another thread,
    /// because that would take too long on the shard.
    pub fn checkpoint_with(
        &mut self,
        now: SteadyTime,
        notes: Vec<Vec<u8>>,
        (more_bytes, more): (usize, impl FnOnce() -> Vec<Vec<u8>> + Send + 'static),
    ) {
        self.close_block();
        let commit = self.flush(now, true);
        let Medium::Files(files) = &mut self.medium else { return };
        let (folder, maintenance, offset) = (files.folder, &mut files.maintenance, files.log.end());
        maintenance.note_checkpoint(offset, notes.iter().map(Vec::len).sum::<usize>() + more_bytes);
        let mut retired: Vec<_> =
            maintenance.retired.extract_if(.., |it| it.id.number >= maintenance.held_below).collect();
        maintenance.leaving = retired.iter().map(|segment| segment.id).collect();
        let head = Head {
            seed: files.seed,
            offset,
            next_number: files.space.next_number,
            totals: self.totals,
            last_id: self.last_id.clone(),
            segments: self.index.segments.clone(),
            notes,
        };
        let mut snapshot = Snapshot { head, subjects: self.subjects.snapshot(), ids: self.ids.snapshot() };
        let job = move |disk: &dyn Disk| {
            snapshot.head.notes.extend(more());
            let written = reserve::write_checkpoint(disk, folder, || snapshot.write(disk, &folder.path()));
            let result = written.and_then(|()| {
                let paths = retired.iter().map(|segment| FileId { folder, segment: segment.id }.path());
                paths.into_iter().try_for_each(|path| disk::remove_if_there(disk, &path))?;
                if !retired.is_empty() {
                    disk.sync_dir(&folder.path())?;
                }
                retired.clear();
                Ok(())
            });
            reserve::refill(disk);
            JobResult::Maintenance(TaskResult::Checkpoint(result, retired))
        };
        maintenance.task = Task::Queued(commit, Box::new(job));
    }

    /// Waits for a checkpoint that covers every change so far, and returns whether it could be written. Pass
    /// `has_asked` as false at the first call, and unchanged after that.
    pub fn force_checkpoint(&mut self, has_asked: &mut bool) -> Result<bool, Wait> {
        let Medium::Files(files) = &mut self.medium else { return Ok(true) };
        let maintenance = &mut files.maintenance;
        match maintenance.task {
            _ if files.log.is_stuck() => Ok(false),
            Task::None if !std::mem::replace(has_asked, true) => {
                maintenance.has_failed = false;
                maintenance.want_checkpoint();
                Err(Wait)
            }
            Task::None if maintenance.is_checkpoint_owed && maintenance.has_failed => Ok(false),
            _ if *has_asked && !maintenance.is_checkpoint_owed => Ok(true),
            _ => Err(Wait),
        }
    }

    pub(super) fn handle_maintenance(&mut self, now: SteadyTime, report: TaskResult) {
        let Medium::Files(files) = &mut self.medium else { return };
        let maintenance = &mut files.maintenance;
        maintenance.task = Task::None;
        maintenance.review_soon();
        let is_compaction = matches!(report, TaskResult::Compaction(..));
        let result = match report {
            TaskResult::Checkpoint(result, left) => {
                for segment in maintenance.leaving.drain(..) {
                    self.requests.push(Request::Close(files.folder, Some(segment)));
                }
                if result.is_ok() {
                    files.space.note_freed();
                }
                maintenance.retired.extend(left);
                let has_left =
                    result.is_err() || maintenance.retired.iter().any(|it| it.id.number < maintenance.held_below);
                (maintenance.has_copies, maintenance.is_checkpoint_owed) =
                    (maintenance.has_copies && has_left, result.is_err());
                result
            }
            TaskResult::Compaction(compaction, Ok(Outcome::Packed(packed))) => {
                let replaced = compaction.finish(&mut self.index, packed);
                self.index.emptied.extend(replaced);
                maintenance.has_copies = true;
                Ok(())
            }
            TaskResult::Compaction(_, Ok(Outcome::Damaged(key))) => {
                self.index.evict(key);
                _ = self.index.locate(key).map(|at| self.index.entries(at));
                maintenance.pause_until = now + REVIEW_EVERY;
                Ok(())
            }
            TaskResult::Compaction(_, Ok(Outcome::Unreadable(segment, error))) => {
                warn!("Cannot compact {} for now: {error}", FileId { folder: files.folder, segment }.path().display());
                maintenance.unreadable.0.push(segment);
                maintenance.unreadable.1 = now + UNREADABLE_FOR;
                Ok(())
            }
            TaskResult::Compaction(_, Err(error)) => Err(error),
            TaskResult::Erasure(Ok(())) => return maintenance.erased = Some(Ok(())),
            TaskResult::Erasure(Err(AppendError::Write(error))) => return maintenance.erased = Some(Err(error)),
            TaskResult::Erasure(Err(AppendError::Sync(error))) => return self.fail(&error),
        };
        if let Err(error) = &result {
            let retry_at = if is_compaction { &mut maintenance.compact_at } else { &mut maintenance.pause_until };
            *retry_at = now + RETRY_AFTER;
            if !maintenance.has_failed {
                warn!("Cannot tidy {} for now: {error}", files.folder.path().display());
            }
        }
        maintenance.has_failed = result.is_err();
        // Start the next task at once: a publish that waits for space is refused unless it finds a task under way.
        if files.space.is_disk_full() && !maintenance.is_erasure_waiting {
            self.maintain(now);
        }
    }

    /// Waits until a message is in only one file, and no task that could copy it is running. The inner error means
    /// that this is impossible for now.
    pub fn prepare_erasure(&mut self, seq: StreamSeq) -> Result<io::Result<()>, Wait> {
        assert!(!self.is_in_group(), "an erasure commits, so it cannot be part of a group");
        let Some(Files { maintenance, journaling, .. }) = self.files_mut() else { return Ok(Ok(())) };
        if let Err(error) = journaling.wait_until_gone(seq)? {
            return Ok(Err(error));
        }
        let is_free = matches!(maintenance.task, Task::None);
        maintenance.is_erasure_waiting =
            !is_free || maintenance.has_copies && !maintenance.has_failed && maintenance.held_below == 0;
        if maintenance.is_erasure_waiting {
            maintenance.review_soon();
            return Err(Wait);
        }
        Ok(if maintenance.has_copies { Err(io::Error::other("older copies of it cannot be removed")) } else { Ok(()) })
    }

    /// Removes a message and overwrites its record. Call `prepare_erasure` first. The message's id is still remembered.
    pub fn erase(&mut self, now: SteadyTime, found: &Found, id: &[u8]) {
        let (segment, entry, place) = (self.index.key(found.at).segment, found.entry, found.place as u16);
        let file_bytes = self.index.segments[found.at.segment].file_bytes;
        if let Medium::Memory(memory) = &mut self.medium {
            memory.erase(segment, entry.span());
        }
        self.record(|| Effect::Erased { seq: entry.seq, id });
        self.remove_unrecorded(found);
        let Medium::Files(files) = &mut self.medium else { return };
        files.maintenance.is_erasing = true;
        if !id.is_empty() {
            files.log.push_twice(Kind::Id, |body| MessageId { time: entry.time, seq: entry.seq, id }.write(body));
        }
        let (file, seed) = (FileId { folder: files.folder, segment }, files.seed);
        let job = move |disk: &dyn Disk| {
            JobResult::Maintenance(TaskResult::Erasure(segment::erase(disk, file, seed, file_bytes, &entry, place)))
        };
        let commit = self.flush(now, true);
        self.files_mut().into_iter().for_each(|files| files.maintenance.task = Task::Queued(commit, Box::new(job)));
    }

    /// Waits for the outcome of the last `erase`.
    pub fn erasure(&mut self) -> Result<io::Result<()>, Wait> {
        let Some(Files { maintenance, .. }) = self.files_mut() else { return Ok(Ok(())) };
        let outcome = maintenance.erased.take().ok_or(Wait)?;
        maintenance.is_erasing = false;
        Ok(outcome)
    }

    pub(super) fn is_erasing(&self) -> bool {
        self.files().is_some_and(|files| files.maintenance.is_erasing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::disk::{Image, SimDisk};
    use crate::store::{Content, Folder};

    const NOW: SteadyTime = SteadyTime::ZERO;

    fn settle(store: &mut Store, disk: &SimDisk) {
        loop {
            store.reset_budget();
            store.advance(NOW);
            let Some(request) = store.poll_request() else { return };
            request.run(disk).into_iter().for_each(|done| store.handle_completion(NOW, done));
        }
    }

    fn new_store() -> Store {
        let (mut store, disk) = (Store::create(Folder(1), 0, Vec::new()), SimDisk::new(Image::blank(), 0));
        crate::store::open_root(&disk).unwrap();
        settle(&mut store, &disk);
        store
    }

    #[test]
    fn a_failed_compaction_does_not_hold_up_a_checkpoint() {
        let mut store = new_store();
        let &Files { folder, seed, .. } = store.files().unwrap();
        let compaction =
            Compaction { sources: Vec::new(), target: FileId { folder, segment: SegmentId::log(9) }, seed };
        store.handle_maintenance(NOW, TaskResult::Compaction(compaction, Err(io::ErrorKind::StorageFull.into())));
        store.files_mut().unwrap().maintenance.want_checkpoint();
        store.maintain(NOW);
        assert!(store.wants_checkpoint());
    }

    #[test]
    fn on_a_full_disk_removals_wait_at_the_end_of_a_segment_until_files_have_been_deleted() {
        let mut store = new_store();
        let emptied = store.index.active().clone();
        let files = store.files_mut().unwrap();
        files.space.note_failed_write(NOW, &io::Error::from_raw_os_error(libc::ENOSPC));
        files.maintenance.retire(emptied);
        files.maintenance.task = Task::Running;
        assert_eq!(store.pace_removals(NOW), Ok(()));
        let payload = vec![0; store.index.active().file_bytes as usize - (10 << 10)];
        store.append(
            NOW.time_of_day(Nanos::ZERO),
            Content { subject: b"s", headers: b"", payload: &payload, id: 0..0 },
            None,
        );
        assert_eq!(store.pace_removals(NOW), Err(Wait));
        store.files_mut().unwrap().maintenance.retired.clear();
        assert_eq!(store.pace_removals(NOW), Ok(()));
    }
}
