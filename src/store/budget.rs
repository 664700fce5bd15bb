//! Rations a store's work without a clock, so that no search or purge makes a turn long.

use super::Store;

/// The costs of kinds of work. One unit is roughly a nanosecond.
pub mod cost {
    /// The budget of one stream for one turn, which is called its slice.
    pub const SLICE: u32 = 100_000;
    pub const BLOCK: u32 = 50;
    pub const MATCH: u32 = 25;
    pub const REMOVAL: u32 = 100;
    /// The cost of searching or changing the index of subjects.
    pub const SEEK: u32 = 500;

    /// The cost of matching one subject, which grows with its length.
    #[inline]
    pub fn of_match(subject: &[u8]) -> u32 {
        MATCH + subject.len() as u32 / 4
    }
}

/// The call could not finish. Repeat it after a completion, or in the next turn if [`Store::is_spent`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Wait;

impl Store {
    /// Gives the store a full budget, at the start of its slice of a turn.
    pub fn reset_budget(&self) {
        self.budget.set(cost::SLICE);
    }

    /// Adds to the budget, for work that the caller limits in another way.
    #[inline]
    pub fn grant(&self, budget: u32) {
        self.budget.set((self.budget.get() + budget).min(cost::SLICE));
    }

    /// Lowers the remaining budget to `share`. Returns what was taken away, which [`Store::grant`] can give back.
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

    /// Charges for work that is about to be done, or returns `Wait` if the budget is spent.
    #[inline]
    pub fn spend(&self, budget: u32) -> Result<(), Wait> {
        if self.is_spent() {
            return Err(Wait);
        }
        self.charge(budget);
        Ok(())
    }
}
