//! What lists say of a stream. A summary reaches the stream's listing only once the commit that covers it is committed.

use std::collections::VecDeque;
use std::sync::Arc;

use super::query::{rough_state_info, state_info};
use super::state::StreamState;
use crate::jetstream::catalog::lineage::SourceStatuses;
use crate::jetstream::catalog::listing::{Listing, StreamSummary};
use crate::store::{CommitId, Store, Wait};

pub struct Summaries {
    listing: Arc<Listing>,
    /// The summaries that wait for their commits, one for each commit at most.
    waiting: VecDeque<(CommitId, StreamSummary)>,
    /// The key of the last summary. `None` has the next one made whether or not the key has changed.
    last_key: Option<SummaryKey>,
}

/// Under one config, a stream's summary cannot change unless one of these does.
#[derive(Clone, Copy, PartialEq)]
struct SummaryKey {
    last_seq: u64,
    messages: u64,
    bytes: u64,
    subjects: u64,
    lost: u64,
    consumers: usize,
}

impl SummaryKey {
    fn new(store: &Store, consumers: usize) -> Self {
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

    /// Adds the names of consumers that the state has from the disk or from an archive to the listing.
    pub fn list_consumers(&self, state: &StreamState) {
        self.listing.consumers().extend(state.consumers().iter().map(|consumer| consumer.name().into()));
    }

    /// Has the next summary made, after a change of the config.
    pub fn invalidate(&mut self) {
        self.last_key = None;
    }

    /// Makes a new summary, unless the stream is unchanged since the last one.
    pub fn update(&mut self, state: &mut StreamState, gauges: impl FnOnce() -> SourceStatuses) {
        let key = SummaryKey::new(state.store(), state.consumers().listed_len());
        if self.last_key == Some(key) {
            return;
        }
        let commit = state.store().covering();
        let exact = state_info(state);
        // A summary that is only approximate is followed by another.
        self.last_key = exact.is_ok().then_some(key);
        let summary = StreamSummary {
            config: Arc::clone(state.config()),
            created: state.created(),
            gauges: gauges(),
            state: exact.unwrap_or_else(|Wait| rough_state_info(state)),
        };
        if self.waiting.back().is_some_and(|(other, _)| *other == commit) {
            self.waiting.pop_back();
        }
        self.waiting.push_back((commit, summary));
    }

    /// Lists the summaries that wait for no later commit.
    pub fn release(&mut self, committed: CommitId) {
        while self.waiting.front().is_some_and(|(commit, _)| *commit <= committed) {
            let (_, summary) = self.waiting.pop_front().expect("it was just seen");
            self.listing.set_summary(summary);
        }
    }
}
