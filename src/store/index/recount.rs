//! Counts a store's messages again after one was lost together with its index, since nothing then says which subject it
//! had or how large it was.
//!
//! No checkpoint is taken meanwhile, so a restart before the recount ends finds the loss again.

use super::subjects::SubjectId;
use crate::base::ids::StreamSeq;
use crate::store::{Store, Wait, cost};

/// The progress of a recount. Any removal makes it start over.
#[derive(Default)]
pub struct Recount {
    next: StreamSeq,
    bytes: u64,
    /// The new counts, by subject id, of the subjects that have yet to be corrected.
    counts: Vec<u64>,
}

impl Store {
    /// Continues any recount. Returns `true` when one has just finished, which makes every cursor out of date.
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
