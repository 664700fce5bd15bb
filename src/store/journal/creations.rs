//! Tracks the streams whose creations are in a journal's file. Each has a place in the file, which limits their number.
//!
//! Their drafts are finished one by one once no more streams are being created, so that those syncs delay neither a run
//! of creations nor the commits of other streams. The tombstones of those that are deleted stay as long as the file.

use std::collections::VecDeque;

use super::holds::{Position, Writer};
use crate::base::time::{Nanos, SteadyTime};
use crate::store::disk::Folder;

const QUIET_ENOUGH: Nanos = Nanos::from_millis(100);
const FINISH_EVERY: Nanos = Nanos::from_millis(5);

#[derive(Default)]
pub struct Creations {
    /// Oldest first, each with the number of its write. A stream may have finished its draft already.
    drafts: VecDeque<(Writer, u64)>,
    finish_at: SteadyTime,
    tombstones: Vec<Folder>,
    /// The tombstones that no file needs any more.
    removable: Vec<Folder>,
}

impl Creations {
    pub fn add_draft(&mut self, now: SteadyTime, writer: Writer, since: Position, oldest_held: Position) {
        while self.drafts.front().is_some_and(|&(_, write_number)| write_number < oldest_held.write_number) {
            self.drafts.pop_front();
        }
        self.drafts.push_back((writer, since.write_number));
        self.finish_at = now + QUIET_ENOUGH;
    }

    /// The next stream to tell to finish its draft.
    #[inline]
    pub fn poll_draft(&mut self, now: SteadyTime) -> Option<Writer> {
        self.deadline().filter(|&at| at <= now)?;
        self.finish_at = now + FINISH_EVERY;
        self.drafts.pop_front().map(|(writer, _)| writer)
    }

    #[inline]
    pub fn deadline(&self) -> Option<SteadyTime> {
        (!self.drafts.is_empty()).then_some(self.finish_at)
    }

    /// `is_needed` says that the stream's creation is in the present file.
    pub fn add_tombstone(&mut self, folder: Folder, is_needed: bool) {
        if is_needed { &mut self.tombstones } else { &mut self.removable }.push(folder);
    }

    pub fn handle_file_removed(&mut self) {
        self.drafts.clear();
        self.removable.append(&mut self.tombstones);
    }

    #[inline]
    pub fn has_removable(&self) -> bool {
        !self.removable.is_empty()
    }

    pub fn take_removable(&mut self) -> Vec<Folder> {
        std::mem::take(&mut self.removable)
    }
}
