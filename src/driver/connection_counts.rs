//! How many connections each shard has, and how many count against `max_connections`.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::ids::{ConnId, ShardId};

/// Only the acceptor adds to these counts.
pub struct ConnectionCounts {
    by_shard: Box<[AtomicUsize]>,
    admitted: AtomicUsize,
}

/// Counts one connection until it is dropped.
pub struct CountedConnection {
    counts: Arc<ConnectionCounts>,
    pub shard: ShardId,
    pub is_admitted: bool,
}

impl ConnectionCounts {
    pub fn new(shards: usize) -> Arc<Self> {
        let by_shard = (0..shards).map(|_| AtomicUsize::new(0)).collect();
        Arc::new(Self { by_shard, admitted: AtomicUsize::new(0) })
    }

    /// The shard with the fewest connections, unless even that one is full.
    pub fn emptiest(&self) -> Option<ShardId> {
        let counts = ShardId::all(self.by_shard.len()).map(|shard| (self.by_shard[shard.index()].load(Relaxed), shard));
        counts.min().filter(|&(count, _)| count < ConnId::COUNT_MAX).map(|(_, shard)| shard)
    }

    pub fn counted(self: &Arc<Self>, shard: ShardId, admitted_max: usize) -> CountedConnection {
        let is_admitted = self.admitted.load(Relaxed) < admitted_max;
        self.admitted.fetch_add(usize::from(is_admitted), Relaxed);
        self.by_shard[shard.index()].fetch_add(1, Relaxed);
        CountedConnection { counts: Arc::clone(self), shard, is_admitted }
    }
}

impl Drop for CountedConnection {
    fn drop(&mut self) {
        self.counts.admitted.fetch_sub(usize::from(self.is_admitted), Relaxed);
        self.counts.by_shard[self.shard.index()].fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_goes_where_there_are_fewest_and_one_that_closes_admits_the_next() {
        let counts = ConnectionCounts::new(2);
        let take = || counts.counted(counts.emptiest().unwrap(), 2);
        let [_first, second, third] = [take(), take(), take()];
        assert_eq!([&second, &third].map(|counted| (counted.shard.0, counted.is_admitted)), [(1, true), (0, false)]);
        drop(second);
        let next = take();
        assert_eq!((next.shard.0, next.is_admitted), (1, true));
    }
}
