//! Counts by key in bounded memory. The sum over all rows and the rest is always exact.
//!
//! A full table folds its less busy half into the rest. Busy keys therefore outlast any number of inboxes that are used
//! once, but a key that was folded and comes again counts from zero.

use std::cmp::Reverse;
use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

const ROWS_MAX: usize = 28_000;
const KEYS_BYTES_MAX: usize = 2 << 20;
/// Longer keys are cut. It is the default of `max_control_line`.
const KEY_BYTES_MAX: usize = 4096;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts {
    pub from_clients: u64,
    pub from_servers: u64,
    pub bytes: u64,
}

impl Counts {
    pub fn operations(&self) -> u64 {
        self.from_clients + self.from_servers
    }

    #[inline]
    pub fn add(&mut self, more: Self) {
        self.from_clients += more.from_clients;
        self.from_servers += more.from_servers;
        self.bytes += more.bytes;
    }
}

#[derive(Clone, Copy)]
struct Row<T> {
    key_at: u32,
    key_len: u32,
    hash: u64,
    counts: Counts,
    label: T,
}

impl<T> Row<T> {
    fn key<'k>(&self, keys: &'k [u8]) -> &'k [u8] {
        &keys[self.key_at as usize..][..self.key_len as usize]
    }
}

/// A key, its label and its counts.
pub type Ranked<'a, T> = (&'a [u8], T, Counts);

pub struct Tally<T> {
    rows: Vec<Row<T>>,
    keys: Vec<u8>,
    index: HashTable<u32>,
    hasher: RandomState,
    /// The row that was counted last, which is often the next too.
    last: usize,
    folded: Counts,
}

impl<T> Default for Tally<T> {
    fn default() -> Self {
        let (rows, keys, index, hasher, last, folded) = Default::default();
        Self { rows, keys, index, hasher, last, folded }
    }
}

impl<T: Copy> Tally<T> {
    #[inline]
    pub fn add(&mut self, key: &[u8], counts: Counts, label: impl FnOnce() -> T) {
        let key = &key[..key.len().min(KEY_BYTES_MAX)];
        if self.rows.get(self.last).is_none_or(|row| row.key(&self.keys) != key) {
            let hash = self.hasher.hash_one(key);
            let found = self.index.find(hash, |&row| self.rows[row as usize].key(&self.keys) == key).copied();
            self.last = found.map_or_else(|| self.insert(key, hash, label()), |row| row as usize);
        }
        self.rows[self.last].counts.add(counts);
    }

    fn insert(&mut self, key: &[u8], hash: u64, label: T) -> usize {
        while self.rows.len() == ROWS_MAX || self.keys.len() + key.len() > KEYS_BYTES_MAX {
            self.fold();
        }
        let (key_at, key_len) = (self.keys.len() as u32, key.len() as u32);
        self.keys.extend_from_slice(key);
        self.rows.push(Row { key_at, key_len, hash, counts: Counts::default(), label });
        self.index.insert_unique(hash, self.rows.len() as u32 - 1, |&row| self.rows[row as usize].hash);
        self.rows.len() - 1
    }

    #[cold]
    fn fold(&mut self) {
        let mut weights: Vec<_> = self.rows.iter().map(|row| row.counts.operations()).collect();
        let median = *weights.select_nth_unstable(self.rows.len() / 2).1;
        let mut keys_len = 0;
        self.rows.retain_mut(|row| {
            let stays = row.counts.operations() > median;
            if stays {
                self.keys.copy_within(row.key_at as usize..(row.key_at + row.key_len) as usize, keys_len as usize);
                (row.key_at, keys_len) = (keys_len, keys_len + row.key_len);
            } else {
                self.folded.add(row.counts);
            }
            stays
        });
        self.keys.truncate(keys_len as usize);
        self.index.clear();
        for (at, row) in self.rows.iter().enumerate() {
            self.index.insert_unique(row.hash, at as u32, |&row| self.rows[row as usize].hash);
        }
    }

    /// The `top` busiest rows, or all for 0, and the sum of the rest.
    pub fn ranking(&self, top: usize) -> (Vec<Ranked<'_, T>>, Counts) {
        let mut rows: Vec<_> = self.rows.iter().map(|row| (row.key(&self.keys), row.label, row.counts)).collect();
        rows.sort_unstable_by_key(|&(key, _, counts)| (Reverse(counts.operations()), key));
        let mut rest = self.folded;
        rows.drain(if top == 0 { rows.len() } else { top.min(rows.len()) }..).for_each(|row| rest.add(row.2));
        (rows, rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_key_outlasts_a_flood_and_the_sum_stays_exact() {
        let (mut tally, one) = (Tally::default(), Counts { from_clients: 1, from_servers: 0, bytes: 2 });
        for round in 0..70_000 {
            tally.add(format!("_INBOX.{round}").as_bytes(), one, || ());
            if round >= 30_000 && round % 100 == 0 {
                tally.add(b"orders", one, || ());
            }
        }
        let (rows, rest) = tally.ranking(1);
        assert_eq!((rows[0].0, rows[0].2.operations(), rest.operations()), (&b"orders"[..], 400, 70_000));
        assert!(tally.rows.len() <= ROWS_MAX);
    }
}
