//! Rations a store's work without a clock, so that no search or purge makes a turn long.

use super::Store;

/// What work is charged, in about as many nanoseconds as it takes.
pub mod cost {
    /// What one stream may use in a turn.
    pub const SLICE: u32 = 100_000;
    pub const BLOCK: u32 = 50;
    pub const MATCH: u32 = 25;
    pub const REMOVAL: u32 = 100;
}

/// Call again after a completion, or in the next turn if [`Store::is_spent`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Wait;

impl Store {
    /// Starts a slice.
    pub fn refuel(&self) {
        self.fuel.set(cost::SLICE);
    }

    /// Adds to the slice, for work that is rationed in another way.
    #[inline]
    pub fn grant(&self, fuel: u32) {
        self.fuel.set((self.fuel.get() + fuel).min(cost::SLICE));
    }

    #[inline]
    pub fn is_spent(&self) -> bool {
        self.fuel.get() == 0
    }

    #[inline]
    pub fn charge(&self, fuel: u32) {
        self.fuel.set(self.fuel.get().saturating_sub(fuel));
    }

    /// Charges for work, unless the slice is over.
    #[inline]
    pub fn spend(&self, fuel: u32) -> Result<(), Wait> {
        if self.is_spent() {
            return Err(Wait);
        }
        self.charge(fuel);
        Ok(())
    }
}
