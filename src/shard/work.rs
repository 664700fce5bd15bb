//! Measures a shard's work without a clock, so that no connection and no ring makes a turn long.
//!
//! The unit is one byte of output. Work that produces none is charged as about as many bytes as take as long.

/// What one read, or the rings together, may cause in a turn.
pub const BUDGET_MIN: usize = 1 << 20;
/// A wide fan-out gets a larger budget, or each of its sends would carry a single message.
const BUDGET_PER_SUBSCRIBER: usize = 56 << 10;
const BUDGET_MAX: usize = 8 << 20;

/// A change to the trie.
pub const TRIE_WRITE: usize = 2 << 10;
/// Matching a subject that no cache had. In a large trie that takes as long as several cache misses.
pub const TRIE_WALK: usize = 1 << 10;
/// Looking at one subscriber that matches, or copying it into a cached result.
pub const MATCH_ENTRY: usize = 16;

/// All the work that a shard has done. It wraps.
#[derive(Clone, Copy, Default)]
pub struct Work(usize);

impl Work {
    #[inline(always)]
    pub fn add(&mut self, amount: usize) {
        self.0 = self.0.wrapping_add(amount);
    }

    /// Adds the work of all the trie walks that the shard's resolver has counted.
    #[inline(always)]
    pub fn with_walks(self, walks: u64) -> Self {
        Self(self.0.wrapping_add((walks as usize).wrapping_mul(TRIE_WALK)))
    }
}

/// How much work one read, or the rings together, may still cause in this turn.
pub struct WorkBudget {
    began: Work,
    size: usize,
}

impl WorkBudget {
    #[inline]
    pub fn begin(work: Work) -> Self {
        Self { began: work, size: BUDGET_MIN }
    }

    /// An allowance of which `used` was spent before other work came between.
    #[inline]
    pub fn resume(work: Work, used: usize) -> Self {
        Self::begin(Work(work.0.wrapping_sub(used)))
    }

    #[inline(always)]
    pub fn used(&self, work: Work) -> usize {
        work.0.wrapping_sub(self.began.0)
    }

    /// A quick test that may say yes too early; `is_spent` has the last word.
    #[inline(always)]
    pub fn may_be_spent(&self, work: Work) -> bool {
        self.used(work) >= self.size
    }

    /// `subscribers` is how many connections have output to send in this turn.
    pub fn is_spent(&mut self, work: Work, subscribers: usize) -> bool {
        self.size = (subscribers * BUDGET_PER_SUBSCRIBER).clamp(BUDGET_MIN, BUDGET_MAX);
        self.may_be_spent(work)
    }
}
