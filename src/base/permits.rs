//! Counts connections against a `max_connections`, on any thread.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The number of permits that are out. A clone shares that number.
#[derive(Clone, Default)]
pub struct ConnectionPermits(Arc<AtomicUsize>);

/// Counts one connection until it is dropped.
#[derive(Debug)]
pub struct ConnectionPermit(Option<Arc<AtomicUsize>>);

impl ConnectionPermits {
    /// Returns `None` if `max` permits are out already.
    pub fn take(&self, max: usize) -> Option<ConnectionPermit> {
        self.0.fetch_update(Relaxed, Relaxed, |count| (count < max).then_some(count + 1)).ok()?;
        Some(ConnectionPermit(Some(Arc::clone(&self.0))))
    }
}

impl ConnectionPermit {
    /// For a connection that no limit applies to.
    pub const UNCOUNTED: Self = Self(None);

    /// Gives the permit back if more than `max` are out, and returns whether it did. Threads that do this at the same
    /// time give back no more than the excess between them.
    pub fn revoke_if_beyond(&mut self, max: usize) -> bool {
        let fewer = |count| (count > max).then(|| count - 1);
        self.0.take_if(|count| count.fetch_update(Relaxed, Relaxed, fewer).is_ok()).is_some()
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        if let Some(count) = &self.0 {
            count.fetch_sub(1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_permit_that_is_dropped_or_revoked_makes_room_for_exactly_one_more() {
        let permits = ConnectionPermits::default();
        let [mut first, mut second] = [(); 2].map(|()| permits.take(2).unwrap());
        assert!(permits.take(2).is_none());
        assert_eq!([first.revoke_if_beyond(1), second.revoke_if_beyond(1)], [true, false]);
        drop(first);
        assert!(permits.take(1).is_none());
        drop(second);
        assert!(permits.take(1).is_some());
    }
}
