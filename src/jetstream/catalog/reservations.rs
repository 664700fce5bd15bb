//! The sums of streams' `max_bytes`, for an account or for the server.

use crate::jetstream::api::{Storage, StreamConfig};

/// By `Storage`. Streams from the disk are held to no limit, so a sum may not fit in 64 bits.
#[derive(Clone, Copy, Default)]
pub struct Reservations([u128; 2]);

impl Reservations {
    pub fn of(config: &StreamConfig) -> Self {
        let mut bytes = [0; 2];
        bytes[config.storage as usize] = config.reserved_bytes().into();
        Self(bytes)
    }

    /// Puts `new` in the place of `old`, which must be part of the sums.
    pub fn replace(&mut self, old: Self, new: Self) {
        self.0 = std::array::from_fn(|index| self.0[index] - old.0[index] + new.0[index]);
    }

    pub fn has_room(&self, storage: Storage, more_bytes: u64, bytes_max: u64) -> bool {
        u64::try_from(self.0[storage as usize] + u128::from(more_bytes)).unwrap_or(u64::MAX) <= bytes_max
    }
}
