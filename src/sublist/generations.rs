//! Counters that tell a cache whether a subject's subscribers may have changed.
//!
//! They are striped by account and first token, so that churn on `_INBOX.…` leaves `orders.…` cached. A filter that
//! starts with a wildcard can match any subject, and has a counter that every subject reads.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;
use foldhash::quality::RandomState;

use super::CacheSizes;
use crate::base::ids::AccountId;
use crate::subject::{first_token, is_wildcard};

/// Which counter covers a subject.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stripe(u8);

/// Changes whenever the subscribers of a stripe's subjects do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Generation(u64);

pub struct Generations {
    stripes: Box<[CachePadded<AtomicU64>; CacheSizes::STRIPES_MAX]>,
    /// How many of them are used. With one, any change invalidates every entry.
    count: u64,
    leading_wildcard: CachePadded<AtomicU64>,
    hasher: RandomState,
}

impl Generations {
    pub fn new(count: usize) -> Self {
        assert!((1..=CacheSizes::STRIPES_MAX).contains(&count), "the config is validated");
        Self {
            stripes: Box::new(std::array::from_fn(|_| CachePadded::default())),
            count: count as u64,
            leading_wildcard: CachePadded::default(),
            hasher: RandomState::default(),
        }
    }

    pub fn stripe(&self, account: AccountId, subject: &[u8]) -> Stripe {
        // Scaling the hash spares a division.
        Stripe((((self.hasher.hash_one((account, first_token(subject))) >> 32) * self.count) >> 32) as u8)
    }

    /// Both counters only grow, so their sum changes whenever either does.
    #[inline]
    pub fn current(&self, stripe: Stripe) -> Generation {
        let striped = self.stripes[usize::from(stripe.0)].load(Ordering::Acquire);
        Generation(striped + self.leading_wildcard.load(Ordering::Acquire))
    }

    /// Invalidates every cached subject that `filter` may match.
    pub fn bump(&self, account: AccountId, filter: &[u8]) {
        let counter = if is_wildcard(first_token(filter)) {
            &self.leading_wildcard
        } else {
            &self.stripes[usize::from(self.stripe(account, filter).0)]
        };
        counter.fetch_add(1, Ordering::Release);
    }
}
