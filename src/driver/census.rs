//! How many connections each shard has, and how many count against `max_connections`.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::ids::{ConnId, ShardId};

/// Only the acceptor adds to these counts.
pub struct Census {
    by_shard: Box<[AtomicUsize]>,
    admitted: AtomicUsize,
}

/// Counts one connection until it is dropped.
pub struct Seat {
    census: Arc<Census>,
    pub shard: ShardId,
    pub is_admitted: bool,
}

impl Census {
    pub fn new(shards: usize) -> Arc<Self> {
        let by_shard = (0..shards).map(|_| AtomicUsize::new(0)).collect();
        Arc::new(Self { by_shard, admitted: AtomicUsize::new(0) })
    }

    /// The shard with the fewest connections, unless even that one is full.
    pub fn emptiest(&self) -> Option<ShardId> {
        let counts = ShardId::all(self.by_shard.len()).map(|shard| (self.by_shard[shard.index()].load(Relaxed), shard));
        counts.min().filter(|&(count, _)| count < ConnId::COUNT_MAX).map(|(_, shard)| shard)
    }

    pub fn seat(self: &Arc<Self>, shard: ShardId, admitted_max: usize) -> Seat {
        let is_admitted = self.admitted.load(Relaxed) < admitted_max;
        self.admitted.fetch_add(usize::from(is_admitted), Relaxed);
        self.by_shard[shard.index()].fetch_add(1, Relaxed);
        Seat { census: Arc::clone(self), shard, is_admitted }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.census.admitted.fetch_sub(usize::from(self.is_admitted), Relaxed);
        self.census.by_shard[self.shard.index()].fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_goes_where_there_are_fewest_and_a_freed_seat_admits_the_next() {
        let census = Census::new(2);
        let take = || census.seat(census.emptiest().unwrap(), 2);
        let [_first, second, third] = [take(), take(), take()];
        assert_eq!([&second, &third].map(|seat| (seat.shard.0, seat.is_admitted)), [(1, true), (0, false)]);
        drop(second);
        let next = take();
        assert_eq!((next.shard.0, next.is_admitted), (1, true));
    }
}
