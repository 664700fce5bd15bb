//! Brings a shard and its connections under new settings, a slice at a time.

use std::sync::Arc;

use super::{Live, Shard};

pub(crate) struct Reload {
    live: Arc<Live>,
}

impl Reload {
    pub fn new(live: Arc<Live>) -> Self {
        Self { live }
    }

    /// Returns whether it is done.
    pub fn step(&mut self, shard: &mut Shard) -> bool {
        shard.dispatcher.clients.adopt(Arc::clone(&self.live));
        true
    }
}
