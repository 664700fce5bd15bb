//! What a stream tells other threads of itself, so that lists, reports and health checks need not ask its shard.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use super::lineage::Gauges;
use super::schema::response::{StreamState, Usage};
use super::schema::{Storage, StreamConfig, Timestamp};

/// What lists say of a stream.
#[derive(Clone)]
pub struct Card {
    pub config: Arc<StreamConfig>,
    pub created: Timestamp,
    pub state: StreamState,
    pub gauges: Gauges,
}

impl Card {
    pub fn add_to(&self, usage: &mut Usage) {
        let (used, reserved) = match self.config.storage {
            Storage::Memory => (&mut usage.memory, &mut usage.reserved_memory),
            Storage::File => (&mut usage.storage, &mut usage.reserved_storage),
        };
        *used += self.state.bytes;
        *reserved = reserved.saturating_add(self.config.reserved_bytes());
    }
}

#[derive(Default)]
pub struct Listing {
    /// Empty until the stream is durable.
    card: Mutex<Option<Card>>,
    consumers: Mutex<BTreeSet<String>>,
    /// Why the stream has stopped.
    pub failure: OnceLock<String>,
}

impl Listing {
    pub fn set_card(&self, card: Card) {
        *self.card.lock().expect("a panic aborts") = Some(card);
    }

    pub fn card(&self) -> Option<Card> {
        self.card.lock().expect("a panic aborts").clone()
    }

    /// Their names.
    pub fn consumers(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.consumers.lock().expect("a panic aborts")
    }
}
