//! A store's side of its shard's [`Journal`]. A store that is never shown one writes every commit to its own segment.
//!
//! The shard calls [`Store::look_at_journal`] before each slice of the stream's work, and [`Store::write_journal`] after
//! it. Nothing else may touch the journal in between.

use std::io;
use std::ops::RangeInclusive;

use super::creation::folder::NewFolder;
use super::journal::format::{Entry, JournalId};
use super::journal::{Journal, Notice, View, Writer};
use super::log::{JOURNALED_BYTES_MAX, Journaled, Receipt};
use super::{Condition, Files, Medium, Store, Wait};
use crate::base::ids::StreamSeq;
use crate::base::time::SteadyTime;

/// What a store knows of the journal, and wants from it.
#[derive(Default)]
pub struct Journaling {
    view: View,
    /// The last file that the store has written to, and the range of the messages that it put there.
    used: Option<(JournalId, RangeInclusive<StreamSeq>)>,
    /// The last sequence of the last commit.
    pub sealed_seq: StreamSeq,
    /// A journal from an earlier start may hold the messages up to this one, and stays until the next start.
    pub left_over_until: StreamSeq,
    /// The file that has the store's creation. Once the store is being destroyed, that is one which was still there.
    created_in: Option<JournalId>,
    /// The journal has asked a store that was still a draft to flush.
    pub was_asked_to_flush: bool,
    wants_file: bool,
    wants_discard: bool,
}

impl Journaling {
    /// Whether the journal takes a commit of this size, which ends with `last_seq`.
    #[inline]
    pub fn admit(&mut self, bytes: usize, last_seq: StreamSeq) -> bool {
        self.wants_file |= self.view.file.is_none();
        let Some(file) = self.view.file.filter(|_| bytes <= self.view.room_bytes) else { return false };
        let earlier = self.used.take().filter(|(used, seqs)| *used == file && !seqs.is_empty());
        self.used = Some((file, earlier.map_or(self.sealed_seq.next(), |(_, seqs)| *seqs.start())..=last_seq));
        true
    }

    pub fn may_hold_creation(&mut self) -> bool {
        self.created_in = self.created_in.filter(|&file| self.view.file == Some(file));
        self.created_in.is_some()
    }

    /// Waits until the journal has no copy of a message. The inner error means that this is impossible for now.
    pub fn wait_until_gone(&mut self, seq: StreamSeq) -> Result<io::Result<()>, Wait> {
        match &self.used {
            _ if seq <= self.left_over_until => {
                Ok(Err(io::Error::other("its copy in an old journal cannot be removed before a restart")))
            }
            Some((file, seqs)) if self.view.file == Some(*file) && seqs.contains(&seq) => {
                if self.view.is_stuck {
                    return Ok(Err(io::Error::other("its copy in the journal cannot be removed")));
                }
                self.wants_discard = true;
                Err(Wait)
            }
            _ => Ok(Ok(())),
        }
    }
}

impl Store {
    #[inline]
    pub fn look_at_journal(&mut self, journal: &Journal) {
        if let Some(Files { journaling, .. }) = self.files_mut() {
            journaling.view = journal.view();
            // An erasure that still waits asks again in this slice.
            journaling.wants_discard = false;
        }
    }

    /// Hands the journal the store's creation or the commit of this slice, if there is one for it.
    #[inline]
    pub fn write_journal(&mut self, now: SteadyTime, journal: &mut Journal, writer: Writer) {
        let Medium::Files(files) = &mut self.medium else { return };
        let Files { draft, log, journaling, .. } = &mut **files;
        if let Some(draft) = draft.as_mut().filter(|_| self.condition == Condition::Creating)
            && let Some(entry) = draft.entry_for_journal().filter(|entry| entry.bytes.len() <= JOURNALED_BYTES_MAX)
            && journal.note_creation(now)
            && journaling.admit(entry.bytes.len(), journaling.sealed_seq)
        {
            journal.append_creation(writer, entry, Receipt::of_file(entry.file));
            journaling.created_in = journaling.view.file;
            draft.defer();
        }
        let relies_for_creation = draft.is_some() && journaling.created_in.is_some();
        journaling.view.room_bytes = 0;
        if let Some(Journaled { file, offset, bytes, receipt, is_first }) = log.poll_journaled() {
            journal.append(writer, Entry { file, offset, bytes }, receipt, is_first && !relies_for_creation);
        } else if log.relies_on_journal() || relies_for_creation {
            let is_stuck = match self.condition {
                Condition::Creating | Condition::Ready => log.is_stuck(),
                Condition::Failed(_) => true,
                _ => false,
            };
            journal.set_stuck(writer, is_stuck);
        } else {
            journal.release(writer);
        }
        if std::mem::take(&mut journaling.wants_file) {
            journal.want_file();
        }
        if std::mem::take(&mut journaling.wants_discard) {
            journal.discard_for(writer);
        }
    }

    /// Call once the stream is gone.
    pub fn leave_journal(&self, now: SteadyTime, journal: &mut Journal, writer: Writer) {
        journal.release(writer);
        let Some(Files { folder, journaling, .. }) = self.files() else { return };
        if journaling.used.as_ref().is_some_and(|(file, _)| journal.view().file == Some(*file)) {
            journal.discard_soon(now);
        }
        if let Some(file) = journaling.created_in {
            journal.remove_tombstone_after(file, *folder);
        }
    }

    #[inline]
    pub fn handle_notice(&mut self, notice: Notice) {
        let (Medium::Files(files), Condition::Creating | Condition::Ready) = (&mut self.medium, &self.condition) else {
            return;
        };
        match (notice, &mut files.draft) {
            (Notice::Durable(receipt), _) if !NewFolder::is_creation(receipt.file()) => {
                files.log.handle_receipt(receipt)
            }
            (Notice::Durable(receipt), _) if receipt.file().folder == files.folder => self.condition = Condition::Ready,
            (Notice::Flush, None) => files.log.flush_soon(),
            (Notice::Flush, Some(draft)) => {
                draft.finish_soon();
                files.journaling.was_asked_to_flush = true;
            }
            (Notice::FinishDraft, Some(draft)) => draft.finish_soon(),
            (Notice::Durable(_) | Notice::FinishDraft | Notice::Discard, _) => {}
        }
    }
}
