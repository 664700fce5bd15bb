//! What a stream has acknowledged to all its publishers together, and so what it must hold.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use crate::tools::bench::load::Fault;

/// Some acknowledged publishes.
#[derive(Clone, Default)]
pub struct Acked {
    pub count: u64,
    /// The sum of their sequences' squares, which wraps.
    squares: u64,
    pub newest: Option<Published>,
}

/// One acknowledged publish.
#[derive(Clone)]
pub struct Published {
    pub seq: u64,
    /// Its number on its connection, which its payload and its id carry.
    pub number: u64,
    pub subject: Vec<u8>,
    pub id_prefix: Option<String>,
}

impl Acked {
    #[inline(always)]
    pub fn add(&mut self, seq: u64) {
        self.count += 1;
        self.squares = self.squares.wrapping_add(seq.wrapping_mul(seq));
    }
}

pub struct Ledger {
    acked: Mutex<Acked>,
    /// For each key of a bucket, its last revision in the high half, and the number in its value in the low half.
    keys: Box<[AtomicU64]>,
}

impl Ledger {
    /// A stream that is no bucket has no keys.
    pub fn new(keys: usize) -> Self {
        Self { acked: Mutex::default(), keys: (0..keys).map(|_| AtomicU64::new(0)).collect() }
    }

    pub fn acked(&self) -> MutexGuard<'_, Acked> {
        self.acked.lock().expect("a panic ends the process")
    }

    /// Adds what one publisher has been acknowledged.
    pub fn enter(&self, more: Acked) {
        let mut acked = self.acked();
        acked.count += more.count;
        acked.squares = acked.squares.wrapping_add(more.squares);
        acked.newest = acked.newest.take().into_iter().chain(more.newest).max_by_key(|published| published.seq);
    }

    /// Checks that the publishers together got each sequence once, which none of them can tell alone.
    pub fn check_sequences(&self) -> Result<(), Fault> {
        let Acked { count, squares, ref newest } = *self.acked();
        let last = u128::from(count);
        let is_each_once = newest.as_ref().map_or(0, |newest| newest.seq) == count
            && squares == (last * (last + 1) * (2 * last + 1) / 6) as u64;
        if is_each_once { Ok(()) } else { Err(Fault::Sequences { count }) }
    }

    #[inline(always)]
    pub fn key_count(&self) -> usize {
        self.keys.len()
    }

    #[inline(always)]
    pub fn note_put(&self, key: usize, revision: u64, number: u64) {
        self.keys[key].fetch_max(revision << 32 | number, Relaxed);
    }

    /// The key's last revision, and the number in its value.
    pub fn last_put(&self, key: usize) -> (u64, u64) {
        let both = self.keys[key].load(Relaxed);
        (both >> 32, both & u64::from(u32::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn publishers_together_must_get_each_sequence_once() {
        let is_accepted = |publishers: [&[u64]; 2]| {
            let ledger = Ledger::new(0);
            for seqs in publishers {
                let published = |&seq| Published { seq, number: 0, subject: Vec::new(), id_prefix: None };
                let mut acked = Acked { newest: seqs.last().map(published), ..Acked::default() };
                seqs.iter().for_each(|&seq| acked.add(seq));
                ledger.enter(acked);
            }
            ledger.check_sequences().is_ok()
        };
        assert!(is_accepted([&[1, 4, 5], &[2, 3]]) && is_accepted([&[], &[]]));
        assert!(!is_accepted([&[1, 3, 5], &[3, 4]]) && !is_accepted([&[1, 3, 5], &[3]]));
        assert!(!is_accepted([&[1, 4, 5], &[1, 4]]));
    }

    #[test]
    fn a_key_keeps_its_highest_revision_whichever_ack_came_last() {
        let ledger = Ledger::new(2);
        ledger.note_put(1, 9, 3);
        ledger.note_put(1, 8, 7);
        assert_eq!(ledger.last_put(1), (9, 3));
    }
}
