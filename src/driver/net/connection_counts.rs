//! How many sockets each shard has.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::ids::{ConnId, ShardId};

pub struct ConnectionCounts {
    by_shard: Box<[AtomicUsize]>,
}

/// Counts one connection until it is dropped.
pub struct CountedConnection {
    counts: Arc<ConnectionCounts>,
    pub shard: ShardId,
}

impl ConnectionCounts {
    pub fn new(shards: usize) -> Arc<Self> {
        let by_shard = (0..shards).map(|_| AtomicUsize::new(0)).collect();
        Arc::new(Self { by_shard })
    }

    /// The shard with the fewest connections, unless even that one is full.
    pub fn emptiest(&self) -> Option<ShardId> {
        let counts = ShardId::all(self.by_shard.len()).map(|shard| (self.by_shard[shard.index()].load(Relaxed), shard));
        counts.min().filter(|&(count, _)| count < ConnId::COUNT_MAX).map(|(_, shard)| shard)
    }

    pub fn counted(self: &Arc<Self>, shard: ShardId) -> CountedConnection {
        self.by_shard[shard.index()].fetch_add(1, Relaxed);
        CountedConnection { counts: Arc::clone(self), shard }
    }
}

impl Drop for CountedConnection {
    fn drop(&mut self) {
        self.counts.by_shard[self.shard.index()].fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_goes_where_there_are_fewest() {
        let counts = ConnectionCounts::new(2);
        let take = || counts.counted(counts.emptiest().unwrap());
        let [_first, second, third] = [take(), take(), take()];
        assert_eq!([&second, &third].map(|counted| counted.shard.0), [1, 0]);
        drop(second);
        assert_eq!(take().shard.0, 1);
    }
}
