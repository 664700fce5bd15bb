//! Creates a file store. It is ready once it would survive a crash.
//!
//! The store first writes its directory as an unsynced **draft**, so that a lack of space shows at once. It then
//! **finishes** the draft, which takes four syncs. In a burst of creations, it is ready sooner: the shard's journal takes
//! its first checkpoint, from which a start can make the directory again. Such a draft is finished when the journal says
//! so, or when the store first needs its files.

pub mod folder;

use std::io;
use std::sync::Arc;

use tracing::warn;

use self::folder::{FIRST_SEGMENT, NewFolder};
use super::disk::reserve::SpaceGrant;
use super::disk::{self, Disk, Folder, SEGMENT_BYTES_MIN};
use super::index::messages::Segment;
use super::journal::format::Entry;
use super::log::RETRY_AFTER;
use super::log::header::{SEGMENT_HEADER_BYTES, Seed};
use super::maintenance::checkpoint::Head;
use super::{Condition, Files, JobResult, Medium, Request, Store, Totals};
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SteadyTime};

/// The wait after a failure to finish a draft doubles up to this, since thousands may be waiting for space.
const RETRY_AFTER_MAX: Nanos = Nanos::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Writing,
    /// It is finished at once, unless a journal takes it first.
    Written,
    /// It waits for a reason to be finished.
    Deferred,
    Due,
    Finishing,
    /// The disk had no space to finish it, and is tried again at this time.
    Stuck(SteadyTime),
    GivenUp,
}

/// A store's directory until it is finished. The store's other requests wait meanwhile.
pub struct Draft {
    contents: Arc<NewFolder>,
    phase: Phase,
    /// A journal or a redo file has the creation, so it is too late to refuse it.
    is_promised: bool,
    /// The last wait after a failure.
    waited: Option<Nanos>,
}

impl Draft {
    /// For a directory that a start could not make.
    pub fn recovered(contents: NewFolder) -> Self {
        Self { contents: Arc::new(contents), phase: Phase::Deferred, is_promised: true, waited: None }
    }

    /// The entry that a journal may take now. Call [`Draft::defer`] if it does.
    pub fn entry_for_journal(&self) -> Option<Entry<'_>> {
        (self.phase == Phase::Written).then(|| self.contents.entry())
    }

    pub fn defer(&mut self) {
        self.phase = Phase::Deferred;
        self.is_promised = true;
    }

    pub fn finish_soon(&mut self) {
        if self.phase == Phase::Deferred {
            self.phase = Phase::Due;
        }
    }

    fn retry_later(&mut self, now: SteadyTime) {
        let wait = self.waited.map_or(RETRY_AFTER, |waited| (waited + waited).min(RETRY_AFTER_MAX));
        self.waited = Some(wait);
        self.phase = Phase::Stuck(now + wait);
    }

    /// For a shutdown. The next start makes the directory.
    pub fn give_up_if_stuck(&mut self) {
        if let Phase::Stuck(_) = self.phase {
            self.phase = Phase::GivenUp;
        }
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        if let Phase::Stuck(retry_at) = self.phase { Some(retry_at) } else { None }
    }

    pub fn handle_timeout(&mut self, now: SteadyTime) {
        if self.deadline().is_some_and(|retry_at| retry_at <= now) {
            self.phase = Phase::Due;
        }
    }

    /// Whether the job that writes the draft has yet to end. That is the store's first request.
    pub fn is_being_written(&self) -> bool {
        self.phase == Phase::Writing
    }

    pub fn poll_finish(&mut self) -> Option<Request> {
        if !matches!(self.phase, Phase::Written | Phase::Due) {
            return None;
        }
        self.phase = Phase::Finishing;
        let (contents, is_promised, is_retry) = (Arc::clone(&self.contents), self.is_promised, self.waited.is_some());
        Some(Request::Job(Box::new(move |disk| {
            let finished = if is_retry { contents.finish(disk) } else { contents.finish_with_ballast(disk) };
            if finished.is_err() && !is_promised {
                _ = folder::remove(disk, contents.folder, false);
            }
            JobResult::Finished(finished)
        })))
    }
}

impl Store {
    /// Creates a file store that starts with these notes. It is `Condition::Creating` until they are on disk.
    pub fn create(folder: Folder, seed: u64, notes: Vec<Vec<u8>>) -> Self {
        Self::create_after(StreamSeq::NONE, folder, seed, notes)
    }

    /// Like [`Store::create`], for a store whose first message will follow `last_seq`.
    pub fn create_after(last_seq: StreamSeq, folder: Folder, seed: u64, notes: Vec<Vec<u8>>) -> Self {
        let head = first_head(last_seq, seed, notes);
        let contents = Arc::new(NewFolder::new(folder, &head));
        let draft = Draft { contents: Arc::clone(&contents), phase: Phase::Writing, is_promised: false, waited: None };
        let files = Files { draft: Some(draft), ..Files::new(folder, &head) };
        let mut store = Self::new(Medium::Files(Box::new(files)), head.segments);
        let request = store.poll_space_request().expect("nothing is reserved yet");
        let job = move |disk: &dyn Disk| JobResult::Drafted(contents.write_draft(disk, request));
        store.requests.push(Request::Job(Box::new(job)));
        store.condition = Condition::Creating;
        store.totals = head.totals;
        store
    }

    /// A placeholder for a directory that could not be opened. It reads and writes nothing, and can only be destroyed.
    pub fn unopened(folder: Folder, cause: String) -> Self {
        let head = first_head(StreamSeq::NONE, 0, Vec::new());
        let store = Self::new(Medium::Files(Box::new(Files::new(folder, &head))), head.segments);
        Self { condition: Condition::Failed(cause), ..store }
    }

    /// The draft of a store that is in use, or is about to be.
    #[inline]
    pub(super) fn live_draft(&mut self) -> Option<&mut Draft> {
        let Medium::Files(files) = &mut self.medium else { return None };
        files.draft.as_mut().filter(|_| matches!(self.condition, Condition::Creating | Condition::Ready))
    }

    pub(super) fn handle_drafted(&mut self, now: SteadyTime, result: io::Result<SpaceGrant>) {
        match (result, self.live_draft()) {
            (Ok(grant), Some(draft)) => {
                draft.phase = Phase::Written;
                self.handle_reserved(now, Ok(grant));
            }
            (Err(error), Some(_)) => self.condition = Condition::NotCreated(error.to_string()),
            (_, None) => {}
        }
    }

    pub(super) fn handle_finished(&mut self, now: SteadyTime, result: io::Result<()>) {
        let Some(&mut Draft { is_promised, .. }) = self.live_draft() else { return };
        let Medium::Files(files) = &mut self.medium else { return };
        match result {
            Ok(()) => {
                files.draft = None;
                files.log.set_blocked(false);
                self.condition = Condition::Ready;
                // The journal asks only once, and commits may have gone to it since.
                if files.journaling.was_asked_to_flush {
                    files.log.flush_soon();
                }
            }
            Err(error) if !is_promised => self.condition = Condition::NotCreated(error.to_string()),
            Err(error) if disk::is_transient(&error) => {
                if !files.log.is_stuck() {
                    warn!("Cannot make {} for now: {error}", files.folder.path().display());
                }
                files.draft.iter_mut().for_each(|draft| draft.retry_later(now));
                files.log.set_blocked(true);
                files.space.note_failed_write(now, &error);
            }
            Err(error) => self.fail(&error),
        }
    }
}

fn first_head(last_seq: StreamSeq, seed: u64, notes: Vec<Vec<u8>>) -> Head {
    Head {
        seed: Seed(seed),
        offset: SEGMENT_HEADER_BYTES,
        next_number: FIRST_SEGMENT.number + 1,
        totals: Totals { last_seq, ..Totals::default() },
        last_id: Vec::new(),
        segments: [Segment::new(FIRST_SEGMENT, last_seq.next(), SEGMENT_BYTES_MIN.into())].into(),
        notes,
    }
}
