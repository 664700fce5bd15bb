//! Remembers where the replies to requests from other clusters must go.
//!
//! A request can cross a gateway before the interest in its new reply subject does, since the two take different
//! connections. So its reply subject comes with a [`ReplyRoute`], which clients are not shown. That is kept here for two
//! to four seconds, by when the interest has come.

use std::hash::BuildHasher;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use foldhash::quality::RandomState;
use hashbrown::HashMap;

use crate::base::ids::AccountId;
use crate::protocol::link::ReplyRoute;

const PERIOD_SECS: u64 = 2;
const STRIPES: usize = 16;
/// The routes that one stripe takes in a period. Further replies go by interest alone.
const ROUTES_PER_STRIPE_MAX: usize = 1 << 16;
const BUCKETS: usize = 1 << 16;

pub struct RoutedReplies {
    epoch: Instant,
    /// The last period in which any route is kept. Periods count from 1.
    live_until: AtomicU32,
    table: OnceLock<Table>,
}

struct Table {
    hasher: RandomState,
    /// The same for each bucket of subjects, so that most publishes to other subjects take no lock.
    live_until: Box<[AtomicU32]>,
    stripes: [Mutex<Stripe>; STRIPES],
}

/// Routes by the hash of their account and subject. Those of two periods are kept, each in the map of its parity.
#[derive(Default)]
struct Stripe([(u32, HashMap<u64, ReplyRoute>); 2]);

impl Table {
    fn place_of(&self, account: AccountId, reply: &[u8]) -> (u64, &AtomicU32, &Mutex<Stripe>) {
        let hash = self.hasher.hash_one((account, reply));
        (hash, &self.live_until[hash as usize % BUCKETS], &self.stripes[hash as usize % STRIPES])
    }
}

impl RoutedReplies {
    pub(super) fn new(epoch: Instant) -> Self {
        Self { epoch, live_until: AtomicU32::new(0), table: OnceLock::new() }
    }

    fn period(&self, now: Instant) -> u32 {
        1 + (now.saturating_duration_since(self.epoch).as_secs() / PERIOD_SECS) as u32
    }

    /// Whether any route is kept.
    #[inline(always)]
    pub fn has_any(&self, now: Instant) -> bool {
        let live_until = self.live_until.load(Acquire);
        live_until != 0 && self.period(now) <= live_until
    }

    pub fn insert(&self, now: Instant, account: AccountId, reply: &[u8], route: ReplyRoute) {
        let table = self.table.get_or_init(|| {
            let live_until = (0..BUCKETS).map(|_| AtomicU32::new(0)).collect();
            Table { hasher: RandomState::default(), live_until, stripes: Default::default() }
        });
        let (period, (hash, bucket, stripe)) = (self.period(now), table.place_of(account, reply));
        let (its_period, routes) = &mut stripe.lock().expect("a panic aborts").0[period as usize % 2];
        if *its_period < period {
            *its_period = period;
            routes.clear();
        }
        if routes.len() < ROUTES_PER_STRIPE_MAX {
            routes.insert(hash, route);
        }
        for live_until in [bucket, &self.live_until].into_iter().filter(|it| it.load(Acquire) <= period) {
            live_until.fetch_max(period + 1, Release);
        }
    }

    #[inline]
    pub fn find(&self, now: Instant, account: AccountId, reply: &[u8]) -> Option<ReplyRoute> {
        if self.has_any(now) { self.look_up(self.period(now), account, reply) } else { None }
    }

    fn look_up(&self, period: u32, account: AccountId, reply: &[u8]) -> Option<ReplyRoute> {
        let (hash, bucket, stripe) = self.table.get()?.place_of(account, reply);
        if bucket.load(Acquire) < period {
            return None;
        }
        let maps = &stripe.lock().expect("a panic aborts").0;
        let kept = maps.iter().filter(|(its_period, _)| its_period + 1 >= period);
        kept.filter_map(|(its_period, routes)| Some((its_period, *routes.get(&hash)?)))
            .max_by_key(|it| it.0)
            .map(|it| it.1)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::protocol::link::NameHash;

    #[test]
    fn a_route_is_kept_for_two_to_four_seconds_and_in_its_own_account() {
        let (start, route) = (Instant::now(), ReplyRoute { cluster: NameHash::of("east"), server: NameHash::of("e1") });
        let (replies, at) = (RoutedReplies::new(start), |millis| start + Duration::from_millis(millis));
        assert!(!replies.has_any(start));
        replies.insert(at(1999), AccountId(1), b"inbox", route);
        assert_eq!([3999, 4000].map(|millis| replies.find(at(millis), AccountId(1), b"inbox")), [Some(route), None]);
        assert_eq!(replies.find(at(2000), AccountId(2), b"inbox"), None);
        replies.insert(at(4000), AccountId(1), b"other", route);
        assert_eq!(replies.find(at(4000), AccountId(1), b"inbox"), None);
    }
}
