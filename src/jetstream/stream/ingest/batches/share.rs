//! What one open batch has taken of the limits that all streams share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A share of one count of the [`BatchUsage`](crate::jetstream::host::BatchUsage), which goes back when it is dropped.
pub struct BatchShare {
    total: Arc<AtomicUsize>,
    own: usize,
}

impl BatchShare {
    pub fn empty(total: &Arc<AtomicUsize>) -> Self {
        Self { total: Arc::clone(total), own: 0 }
    }

    pub fn one(total: &Arc<AtomicUsize>, total_max: u32) -> Option<Self> {
        let mut claim = Self::empty(total);
        claim.grow(1, total_max as usize).then_some(claim)
    }

    pub fn own(&self) -> usize {
        self.own
    }

    /// Returns whether there was room.
    pub fn grow(&mut self, more: usize, total_max: usize) -> bool {
        let add = |total: usize| Some(total + more).filter(|&total| total <= total_max);
        self.total.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).map(|_| self.own += more).is_ok()
    }
}

impl Drop for BatchShare {
    fn drop(&mut self) {
        self.total.fetch_sub(self.own, Ordering::Relaxed);
    }
}
