//! Adds up the disk space that the next checkpoints of all streams need.

use std::collections::{BTreeMap, BTreeSet};

use crate::store::disk::Folder;

/// The lengths of one stream's checkpoint files.
#[derive(Debug, Clone, Copy, Default)]
pub struct Lengths {
    pub current_bytes: u64,
    /// An upper bound on the length of the next checkpoint.
    pub next_bytes: u64,
}

impl Lengths {
    fn growth_bytes(self) -> u64 {
        self.next_bytes.saturating_sub(self.current_bytes)
    }
}

/// The lengths of every file stream's checkpoints.
#[derive(Default)]
pub struct Ledger {
    streams: BTreeMap<Folder, Lengths>,
    by_next_bytes: BTreeSet<(u64, Folder)>,
    growth_bytes: u64,
}

impl Ledger {
    pub fn get(&self, folder: Folder) -> Option<Lengths> {
        self.streams.get(&folder).copied()
    }

    pub fn set(&mut self, folder: Folder, lengths: Lengths) {
        self.remove(folder);
        self.streams.insert(folder, lengths);
        self.by_next_bytes.insert((lengths.next_bytes, folder));
        self.growth_bytes += lengths.growth_bytes();
    }

    pub fn remove(&mut self, folder: Folder) {
        if let Some(lengths) = self.streams.remove(&folder) {
            self.by_next_bytes.remove(&(lengths.next_bytes, folder));
            self.growth_bytes -= lengths.growth_bytes();
        }
    }

    pub fn largest_bytes(&self) -> u64 {
        self.by_next_bytes.last().map_or(0, |&(bytes, _)| bytes)
    }

    /// The space that lets the streams write any number of checkpoints, one at a time. That is the growth of every
    /// checkpoint, plus room for the largest to exist twice while it is replaced.
    pub fn needed_bytes(&self) -> u64 {
        self.growth_bytes + self.largest_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_share_the_room_for_a_draft_and_not_the_room_to_grow() {
        let mut ledger = Ledger::default();
        ledger.set(Folder(1), Lengths { current_bytes: 10, next_bytes: 100 });
        ledger.set(Folder(2), Lengths { current_bytes: 50, next_bytes: 70 });
        assert_eq!(ledger.needed_bytes(), 90 + 20 + 100);
        ledger.set(Folder(1), Lengths { current_bytes: 100, next_bytes: 10 });
        assert_eq!(ledger.needed_bytes(), 20 + 70);
        ledger.remove(Folder(2));
        assert_eq!(ledger.needed_bytes(), 10);
    }
}
