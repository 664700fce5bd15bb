//! Hands a stream's effects to whoever keeps a copy of its state. The crash simulator does, to check them.

use super::Stream;
use super::state::StreamState;
use crate::jetstream::address::Address;
use crate::store::{Condition, EffectBatch};

/// Every call comes from the stream's shard.
pub trait EffectObserver: Send + Sync {
    /// The stream at this address has been created or opened, and its effects start from this state.
    fn handle_start(&self, address: Address, state: &StreamState);

    /// The batch counts as confirmed when the call returns.
    fn handle_batch(&self, address: Address, batch: EffectBatch);

    /// The batches so far are all the changes that this state has had, but for progress that consumers have yet to note.
    fn handle_caught_up(&self, address: Address, state: &StreamState);
}

impl Stream {
    /// Call before the stream's first command. From then on [`Stream::share_effects`] must follow each `run`.
    pub fn start_sharing_effects(&mut self, observer: &dyn EffectObserver) {
        if !self.state.store().is_recording() {
            self.state.store_mut().record_effects();
            observer.handle_start(self.address, &self.state);
        }
    }

    /// Returns whether that has committed more, so that the stream must run again.
    pub fn share_effects(&mut self, observer: &dyn EffectObserver) -> bool {
        let store = self.state.store_mut();
        let (committed, mut has_shared) = (store.committed(), false);
        while let Some(batch) = store.poll_effects() {
            let number = batch.number;
            observer.handle_batch(self.address, batch);
            store.confirm_effects(number);
            has_shared = true;
        }
        if has_shared && !store.has_unsealed_effects() && *store.condition() == Condition::Ready {
            observer.handle_caught_up(self.address, &self.state);
        }
        self.state.store().committed() > committed
    }
}
