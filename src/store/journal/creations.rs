//! Decides which creations of streams go to a journal, and tracks those. The file's size limits their number.
//!
//! Only a burst of creations does. Its drafts are finished one by one once it has ended, so that their syncs delay
//! neither the burst nor the commits of other streams. The tombstone of a deleted stream stays as long as the file.

use std::collections::VecDeque;

use super::holds::{Position, Writer};
use crate::base::time::{Nanos, SteadyTime};
use crate::store::disk::Folder;

/// A burst ends after this long without a creation.
const QUIET_ENOUGH: Nanos = Nanos::from_millis(100);
/// So many creations of a burst make their directories at once, since nobody would notice the time that a few save.
/// The simulator's brokers make too few streams to get beyond that.
const DIRECT_MAX: u32 = if cfg!(test) { 0 } else { 8 };
const FINISH_EVERY: Nanos = Nanos::from_millis(5);

#[derive(Default)]
pub struct Creations {
    burst_len: u32,
    burst_until: SteadyTime,
    /// Oldest first, each with the number of its write. A stream may have finished its draft already.
    drafts: VecDeque<(Writer, u64)>,
    finish_at: SteadyTime,
    tombstones: Vec<Folder>,
    /// The tombstones that no file needs any more.
    removable: Vec<Folder>,
}

impl Creations {
    /// Counts a creation, and returns whether it should go to the journal.
    pub fn note_creation(&mut self, now: SteadyTime) -> bool {
        self.burst_len = if now < self.burst_until { self.burst_len.saturating_add(1) } else { 1 };
        self.burst_until = now + QUIET_ENOUGH;
        self.finish_at = self.burst_until;
        self.burst_len > DIRECT_MAX
    }

    pub fn add_draft(&mut self, writer: Writer, since: Position, oldest_held: Position) {
        while self.drafts.front().is_some_and(|&(_, write_number)| write_number < oldest_held.write_number) {
            self.drafts.pop_front();
        }
        self.drafts.push_back((writer, since.write_number));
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
