//! The counters and histograms that shards keep. Each has one writer, so none is atomic, and none but the gauges
//! ever falls.

mod counters;
mod histograms;
mod recorder;
mod samples;
mod sampling;
mod timing;
mod turns;

use std::iter::Sum;
use std::ops::{AddAssign, Sub};

use serde::Serialize;

use crate::base::ids::AccountId;

pub use self::counters::{Counter, Counters};
pub use self::histograms::{Distribution, Distributions, Histograms, Measure};
pub use self::recorder::Recorder;
pub use self::samples::{SamplePage, SampledMessage, Stage};
pub use self::sampling::{Sampler, Sampling};
pub use self::timing::{Identity, StreamWaits, Timing};
pub use self::turns::{Phases, SlowTurn, ThreadUsage, TurnWork};

/// Messages, and the bytes of their headers and payloads.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Volume {
    pub msgs: u64,
    pub bytes: u64,
}

impl Volume {
    #[inline(always)]
    pub fn add(&mut self, msgs: usize, bytes: usize) {
        *self += Self { msgs: msgs as u64, bytes: bytes as u64 };
    }
}

impl AddAssign for Volume {
    #[inline(always)]
    fn add_assign(&mut self, more: Self) {
        (self.msgs, self.bytes) = (self.msgs + more.msgs, self.bytes + more.bytes);
    }
}

impl std::ops::Add for Volume {
    type Output = Self;

    fn add(mut self, more: Self) -> Self {
        self += more;
        self
    }
}

impl Sub for Volume {
    type Output = Self;

    #[inline(always)]
    fn sub(self, earlier: Self) -> Self {
        Self { msgs: self.msgs - earlier.msgs, bytes: self.bytes - earlier.bytes }
    }
}

/// What the clients of one account have done on one shard, or a sum of such.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    /// These two are the only gauges: what is open now.
    pub connections: u64,
    pub leaf_links: u64,
    pub received: Volume,
    pub delivered: Volume,
    /// The account's messages on routes, leaf links and gateways.
    pub received_on_links: [Volume; 3],
    pub sent_on_links: [Volume; 3],
    pub subscribes: u64,
    pub unsubscribes: u64,
    pub slow_consumers: u64,
    pub stale_connections: u64,
    /// Times that a publisher paused for a slow subscriber.
    pub stalls: u64,
}

impl Usage {
    /// From clients and other servers.
    pub fn all_received(&self) -> Volume {
        self.received_on_links.into_iter().fold(self.received, |sum, more| sum + more)
    }

    pub fn all_sent(&self) -> Volume {
        self.sent_on_links.into_iter().fold(self.delivered, |sum, more| sum + more)
    }

    pub fn subscriptions(&self) -> u64 {
        self.subscribes.saturating_sub(self.unsubscribes)
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |mut sum, part| {
            sum.connections += part.connections;
            sum.leaf_links += part.leaf_links;
            sum.received_on_links =
                std::array::from_fn(|kind| sum.received_on_links[kind] + part.received_on_links[kind]);
            sum.sent_on_links = std::array::from_fn(|kind| sum.sent_on_links[kind] + part.sent_on_links[kind]);
            sum.received += part.received;
            sum.delivered += part.delivered;
            sum.subscribes += part.subscribes;
            sum.unsubscribes += part.unsubscribes;
            sum.slow_consumers += part.slow_consumers;
            sum.stale_connections += part.stale_connections;
            sum.stalls += part.stalls;
            sum
        })
    }
}

/// What one shard's links of one kind have done.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LinkTotals {
    /// The only gauge.
    pub open: u64,
    pub slow_consumers: u64,
    pub stale_connections: u64,
}

/// One shard's counters since it started.
#[derive(Debug, Clone, Default)]
pub struct ShardTotals {
    /// By the account's index. One that has had no client here may lie beyond the end.
    pub accounts: Vec<Usage>,
    /// For routes, leaf links and gateways.
    pub links: [LinkTotals; 3],
    pub accepted: u64,
    pub failed_logins: u64,
    /// Subjects that were matched in the trie, because no cache had them.
    pub trie_walks: u64,
}

impl ShardTotals {
    #[inline]
    pub fn of_mut(&mut self, account: AccountId) -> &mut Usage {
        if self.accounts.len() <= account.index() {
            self.accounts.resize(account.index() + 1, Usage::default());
        }
        &mut self.accounts[account.index()]
    }

    pub fn usage(&self) -> Usage {
        self.accounts.iter().copied().sum()
    }
}
