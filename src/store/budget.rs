//! Rations a store's work without a clock, so that no search or purge makes a turn long.

use super::Store;

/// What work is charged, in about as many nanoseconds as it takes.
pub mod cost {
    /// What one stream may use in a turn.
    pub const SLICE: u32 = 100_000;
    pub const BLOCK: u32 = 50;
    pub const MATCH: u32 = 25;
    pub const REMOVAL: u32 = 100;
    /// A search of the subjects' index, or a change to it.
    pub const SEEK: u32 = 500;

    /// Matching one subject, which may be long.
    #[inline]
    pub fn of_match(subject: &[u8]) -> u32 {
        MATCH + subject.len() as u32 / 4
    }
}

/// Call again after a completion, or in the next turn if [`Store::is_spent`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Wait;

impl Store {
    /// Starts a slice.
    pub fn refuel(&self) {
        self.budget.set(cost::SLICE);
    }

    /// Adds to the slice, for work that is rationed in another way.
    #[inline]
    pub fn grant(&self, budget: u32) {
        self.budget.set((self.budget.get() + budget).min(cost::SLICE));
    }

    /// Cuts what is left of the slice down to `share`, and returns the rest, for [`Store::grant`].
    pub(super) fn withhold_beyond(&self, share: u32) -> u32 {
        let budget = self.budget.get();
        self.budget.set(budget.min(share));
        budget.saturating_sub(share)
    }

    #[inline]
    pub fn is_spent(&self) -> bool {
        self.budget.get() == 0
    }

    #[inline]
    pub fn charge(&self, budget: u32) {
        self.budget.set(self.budget.get().saturating_sub(budget));
    }

    /// Charges for work, unless the slice is over.
    #[inline]
    pub fn spend(&self, budget: u32) -> Result<(), Wait> {
        if self.is_spent() {
            return Err(Wait);
        }
        self.charge(budget);
        Ok(())
    }
}
