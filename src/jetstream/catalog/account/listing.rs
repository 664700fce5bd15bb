//! An account's durable streams in the order of their names, and their sums, so that neither a page of a list nor the
//! account's info passes over all of them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::jetstream::address::StreamSlot;
use crate::jetstream::api::response::Usage;
use crate::jetstream::catalog::listing::StreamSummary;

#[derive(Default)]
pub struct AccountListing {
    /// A vector, so that a page is a slice. At the limit on streams, an insertion moves 1.5 MiB at most.
    streams: Mutex<Vec<(Arc<str>, StreamSlot)>>,
    /// In the order of [`figures`].
    sums: [AtomicU64; 5],
}

fn figures(summary: Option<&StreamSummary>) -> [u64; 5] {
    let mut usage = Usage::default();
    if let Some(summary) = summary {
        summary.add_to(&mut usage);
    }
    let consumers = summary.map_or(0, |summary| summary.state.consumer_count as u64);
    [usage.memory, usage.storage, usage.reserved_memory, usage.reserved_storage, consumers]
}

impl AccountListing {
    pub fn streams(&self) -> MutexGuard<'_, Vec<(Arc<str>, StreamSlot)>> {
        self.streams.lock().expect("a panic aborts")
    }

    pub fn insert(&self, name: &str, slot: StreamSlot) {
        let mut streams = self.streams();
        let place = streams.partition_point(|(other, _)| **other < *name);
        streams.insert(place, (name.into(), slot));
    }

    pub fn remove(&self, name: &str) {
        let mut streams = self.streams();
        let place = streams.binary_search_by(|(other, _)| (**other).cmp(name)).expect("it was listed");
        streams.remove(place);
    }

    /// Counts a stream's `new` summary in place of its `old` one.
    pub fn recount(&self, old: Option<&StreamSummary>, new: Option<&StreamSummary>) {
        for (sum, (old, new)) in self.sums.iter().zip(figures(old).into_iter().zip(figures(new))) {
            if old != new {
                sum.fetch_add(new.wrapping_sub(old), Ordering::Relaxed);
            }
        }
    }

    /// With the number of consumers.
    pub fn usage(&self) -> (Usage, usize) {
        let [memory, storage, reserved_memory, reserved_storage, consumers] =
            self.sums.each_ref().map(|sum| sum.load(Ordering::Relaxed));
        (Usage { memory, storage, reserved_memory, reserved_storage }, consumers as usize)
    }
}
