//! What lists say of a stream. A summary reaches the stream's listing only once the commit that covers it is committed.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::jetstream::catalog::listing::{Listing, StreamSummary};
use crate::store::{CommitId, Store};

pub struct Summaries {
    listing: Arc<Listing>,
    /// One for each commit at most.
    waiting: VecDeque<(CommitId, StreamSummary)>,
    /// That of the last summary; `None` if the next must be made whether or not the key has changed.
    last_key: Option<SummaryKey>,
}

/// Under one config, a stream's summary cannot change unless one of these does.
#[derive(Clone, Copy, PartialEq)]
pub struct SummaryKey {
    last_seq: u64,
    messages: u64,
    bytes: u64,
    subjects: u64,
    lost: u64,
    consumers: usize,
}

impl SummaryKey {
    pub fn new(store: &Store, consumers: usize) -> Self {
        let (totals, subjects, lost) = (store.totals(), store.subject_count(), store.lost().count);
        Self { last_seq: totals.last_seq.0, messages: totals.messages, bytes: totals.bytes, subjects, lost, consumers }
    }
}

impl Summaries {
    pub fn new(listing: Arc<Listing>) -> Self {
        Self { listing, waiting: VecDeque::new(), last_key: None }
    }

    pub fn listing(&self) -> &Arc<Listing> {
        &self.listing
    }

    pub fn is_current(&self, key: SummaryKey) -> bool {
        self.last_key == Some(key)
    }

    /// For a change that the key does not show.
    pub fn invalidate(&mut self) {
        self.last_key = None;
    }

    /// A summary without a key is only approximate, and is followed by another.
    pub fn push(&mut self, commit: CommitId, summary: StreamSummary, key: Option<SummaryKey>) {
        if self.waiting.back().is_some_and(|(other, _)| *other == commit) {
            self.waiting.pop_back();
        }
        self.waiting.push_back((commit, summary));
        self.last_key = key;
    }

    /// Lists the summaries that wait for no later commit.
    pub fn release(&mut self, committed: CommitId) {
        while self.waiting.front().is_some_and(|(commit, _)| *commit <= committed) {
            let (_, summary) = self.waiting.pop_front().expect("it was just seen");
            self.listing.set_summary(summary);
        }
    }
}
