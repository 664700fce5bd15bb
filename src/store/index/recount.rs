//! Corrects the totals after a message was lost together with its index, when nothing says whose count it was in.
//!
//! No checkpoint is taken meanwhile, so a restart before the end finds the loss again.

use super::subjects::SubjectId;
use crate::base::ids::StreamSeq;
use crate::store::{Store, Wait, cost};

/// A removal starts it again.
#[derive(Default)]
pub struct Recount {
    next: StreamSeq,
    bytes: u64,
    /// By subject id, for those that have yet to be corrected.
    counts: Vec<u64>,
}

impl Store {
    /// Returns whether it corrected anything, in which case every cursor is wrong.
    #[inline]
    pub fn recount(&mut self) -> Result<bool, Wait> {
        let Some(mut recount) = self.recount.take() else { return Ok(false) };
        let outcome = self.go_on_counting(&mut recount);
        self.recount = outcome.is_err().then_some(recount);
        outcome.map(|()| true)
    }

    #[cold]
    fn go_on_counting(&mut self, Recount { next, bytes, counts }: &mut Recount) -> Result<(), Wait> {
        if *next == StreamSeq::NONE {
            *counts = vec![0; self.subjects.slots() as usize];
        }
        while *next < StreamSeq::MAX {
            self.spend(cost::BLOCK)?;
            let entry = self.first_from(*next)?.map(|found| found.entry);
            *next = entry.map_or(StreamSeq::MAX, |entry| entry.seq.next());
            if let Some(entry) = entry {
                *bytes += self.size_of_entry(&entry);
                counts.get_mut(entry.subject.0 as usize).into_iter().for_each(|count| *count += 1);
            }
        }
        self.totals.bytes = *bytes;
        while let Some(&count) = counts.last() {
            self.spend(cost::MATCH)?;
            counts.pop();
            self.subjects.correct_count(SubjectId(counts.len() as u32), count);
        }
        Ok(())
    }
}
