//! Counts the messages that match a filter. A count starts from a known number, and scans ranges of the stream to add
//! to it or subtract from it.

use std::ops::Range;

use smallvec::SmallVec;

use crate::base::ids::StreamSeq;
use crate::store::index::block::place_from;
use crate::store::{Filter, Store, Wait, cost};

#[derive(Debug, Default)]
pub struct Count {
    added: u64,
    subtracted: u64,
    stretches: SmallVec<[(Range<StreamSeq>, Sign); 2]>,
    /// How many entries and whole blocks have been scanned.
    steps: u64,
}

#[derive(Debug, Clone, Copy)]
enum Sign {
    Plus,
    Minus,
}

impl Count {
    pub fn starting_at(known: u64) -> Self {
        Self { added: known, ..Self::default() }
    }

    pub fn plus(self, seqs: Range<StreamSeq>) -> Self {
        self.with(seqs, Sign::Plus)
    }

    pub fn minus(self, seqs: Range<StreamSeq>) -> Self {
        self.with(seqs, Sign::Minus)
    }

    fn with(mut self, seqs: Range<StreamSeq>, sign: Sign) -> Self {
        if !seqs.is_empty() {
            self.stretches.push((seqs, sign));
        }
        self
    }

    /// How many sequences are left to scan.
    pub fn span(&self) -> u64 {
        self.stretches.iter().fold(0, |sum, (seqs, _)| sum.saturating_add(seqs.end - seqs.start))
    }

    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Switches to `other` if that has less to scan. Both must lead to the same number.
    pub fn prefer(&mut self, other: Self) {
        if other.span() < self.span() {
            *self = other;
        }
    }

    pub fn go_on(&mut self, store: &Store, filter: &Filter) -> Result<u64, Wait> {
        let (cost_each, matches) = store.matcher(filter);
        while let Some((seqs, sign)) = self.stretches.last_mut() {
            let is_within = |&at: &_| !seqs.is_empty() && store.index.block(at).first_seq < seqs.end;
            let Some(at) = store.index.block_from(seqs.start).filter(is_within) else {
                self.stretches.pop();
                continue;
            };
            store.spend(cost::BLOCK)?;
            let block = store.index.block(at);
            let count = if filter.is_everything() && seqs.start <= block.first_seq && block.last_seq < seqs.end {
                usize::from(block.live_count)
            } else {
                let entries = store.index.entries(at)?;
                let places = place_from(entries, seqs.start)..place_from(entries, seqs.end);
                store.charge(places.len() as u32 * cost_each);
                self.steps += places.len() as u64;
                let live = block.live_from(places.start).take_while(|&place| place < places.end);
                live.filter(|&place| matches(&entries[place])).count()
            };
            match sign {
                Sign::Plus => self.added += count as u64,
                Sign::Minus => self.subtracted += count as u64,
            }
            self.steps += 1;
            seqs.start = block.last_seq.next();
        }
        Ok(self.added.saturating_sub(self.subtracted))
    }
}
