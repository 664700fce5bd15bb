//! What a stream tells other threads of itself, so that lists, reports and health checks need not ask its shard.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};

use super::AccountListing;
use super::lineage::SourceStatuses;
use crate::base::time::Timestamp;
use crate::jetstream::address::StreamSlot;
use crate::jetstream::api::response::{StateInfo, Usage};
use crate::jetstream::api::{Storage, StreamConfig};

/// What lists say of a stream.
#[derive(Clone)]
pub struct StreamSummary {
    pub config: Arc<StreamConfig>,
    pub created: Timestamp,
    pub state: StateInfo,
    pub gauges: SourceStatuses,
}

impl StreamSummary {
    pub fn add_to(&self, usage: &mut Usage) {
        let (used, reserved) = match self.config.storage {
            Storage::Memory => (&mut usage.memory, &mut usage.reserved_memory),
            Storage::File => (&mut usage.storage, &mut usage.reserved_storage),
        };
        *used += self.state.bytes;
        *reserved = reserved.saturating_add(self.config.reserved_bytes());
    }
}

/// Why a stream is out of service.
#[derive(Clone)]
pub enum Outage {
    /// Its files could not be opened.
    Offline(String),
    /// A disk error has stopped it until a restart.
    Stopped(String),
}

/// The default is in no account's lists, which suits a stream that a tool has opened.
#[derive(Default)]
pub struct Listing {
    owner: Option<(Arc<AccountListing>, StreamSlot)>,
    /// Empty until the stream is durable.
    summary: Mutex<Option<StreamSummary>>,
    consumers: Mutex<BTreeSet<String>>,
    outage: Mutex<Option<Outage>>,
}

impl Listing {
    pub fn new(account: Arc<AccountListing>, slot: StreamSlot) -> Self {
        Self { owner: Some((account, slot)), ..Self::default() }
    }

    /// The first summary puts the stream in its account's lists.
    pub fn set_summary(&self, summary: StreamSummary) {
        self.replace_summary(Some(summary));
    }

    /// Takes the stream out of its account's lists.
    pub fn withdraw(&self) {
        self.replace_summary(None);
    }

    fn replace_summary(&self, new: Option<StreamSummary>) {
        let mut summary = self.summary.lock().expect("a panic aborts");
        let old = std::mem::replace(&mut *summary, new);
        let Some((account, slot)) = &self.owner else { return };
        account.recount(old.as_ref(), summary.as_ref());
        match (&old, &*summary) {
            (None, Some(first)) => account.insert(&first.config.name, *slot),
            (Some(last), None) => account.remove(&last.config.name),
            _ => {}
        }
    }

    pub fn set_outage(&self, outage: Option<Outage>) {
        *self.outage.lock().expect("a panic aborts") = outage;
    }

    pub fn outage(&self) -> Option<Outage> {
        self.outage.lock().expect("a panic aborts").clone()
    }

    /// The cause, if the stream is offline.
    pub fn offline_cause(&self) -> Option<String> {
        if let Some(Outage::Offline(cause)) = self.outage() { Some(cause) } else { None }
    }

    pub fn summary(&self) -> Option<StreamSummary> {
        self.summary.lock().expect("a panic aborts").clone()
    }

    /// Their names.
    pub fn consumers(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.consumers.lock().expect("a panic aborts")
    }
}
