//! Pairs a reply with its request: the latest message that went the other way on the same connection and named the
//! reply's subject as its reply. Only the first reply is paired.

use std::hash::BuildHasher;

use foldhash::quality::RandomState;
use hashbrown::HashTable;

use crate::protocol::{ControlLine, Sender};
use crate::tools::dissect::item::{Place, Stamp};

/// A request is remembered until at least this many later ones wait too, and at most twice as many.
const GENERATION_MAX: usize = 50_000;

/// Requests are known by a randomly keyed 64-bit hash, so that none needs a copy of its subject.
#[derive(Default)]
pub struct Requests {
    recent: HashTable<(u64, Stamp)>,
    older: HashTable<(u64, Stamp)>,
    hasher: RandomState,
}

impl Requests {
    /// Notes a message, and returns the request that it answers.
    #[inline]
    pub fn handle_message(&mut self, place: &Place, line: &ControlLine<'_>) -> Option<Stamp> {
        let is_from_server = place.sender == Sender::Server;
        let mut request = None;
        if !(self.recent.is_empty() && self.older.is_empty()) {
            request = self.take(self.hasher.hash_one((place.connection, is_from_server, line.subject)));
        }
        if !line.reply.is_empty() {
            let key = self.hasher.hash_one((place.connection, !is_from_server, line.reply));
            self.take(key);
            if self.recent.len() == GENERATION_MAX {
                std::mem::swap(&mut self.recent, &mut self.older);
                self.recent.clear();
            }
            self.recent.insert_unique(key, (key, place.stamp), |entry| entry.0);
        }
        request
    }

    fn take(&mut self, key: u64) -> Option<Stamp> {
        let found = |table: &mut HashTable<(u64, Stamp)>| {
            table.find_entry(key, |entry| entry.0 == key).ok().map(|entry| entry.remove().0.1)
        };
        found(&mut self.recent).or_else(|| found(&mut self.older))
    }
}
