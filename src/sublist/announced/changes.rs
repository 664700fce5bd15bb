//! Carries word of changed interest to the shards whose links must tell of it.
//!
//! A change is posted before the write that made it returns. A shard takes its changes before it sends a message over a
//! link, so no request overtakes the subscription to its reply subject.

use std::ops::BitOr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::sync::{Arc, Mutex};

use crossbeam_utils::CachePadded;

use crate::base::ids::{AccountId, ShardId};

/// While a shard has this many changes to take, each connection makes one change in a turn at most.
const CHANGES_ENOUGH: usize = 1024;

/// A set of kinds of link.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Audiences(u8);

impl Audiences {
    pub const ROUTES: Self = Self(1);
    pub const GATEWAYS: Self = Self(2);
    pub const LEAF_LINKS: Self = Self(4);

    pub fn only_if(self, condition: bool) -> Self {
        if condition { self } else { Self::default() }
    }

    pub fn overlap(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl BitOr for Audiences {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Change {
    pub account: AccountId,
    pub key: Arc<[u8]>,
    /// The cluster whose interest it is, if that came over one of this server's leaf links.
    pub leaf: Option<Arc<[u8]>>,
    pub audiences: Audiences,
}

#[derive(Default)]
struct Inbox {
    /// The kinds of link that the shard has.
    audiences: AtomicU8,
    has_changes: AtomicBool,
    changes: Mutex<Vec<Change>>,
}

pub struct ChangeBoard {
    inboxes: Box<[CachePadded<Inbox>]>,
    /// An inbox has changes whose shard may be asleep.
    needs_wakes: CachePadded<AtomicBool>,
    /// How many inboxes have `CHANGES_ENOUGH`.
    full_inboxes: CachePadded<AtomicUsize>,
}

impl ChangeBoard {
    pub fn new(shards: usize) -> Self {
        let inboxes = (0..shards).map(|_| CachePadded::default()).collect();
        Self { inboxes, needs_wakes: CachePadded::default(), full_inboxes: CachePadded::default() }
    }

    /// Call before the shard lists interest for a new link. That takes the trie's lock, so a change that the listing
    /// misses is posted.
    pub fn follow(&self, shard: ShardId, audiences: Audiences) {
        self.inboxes[shard.index()].audiences.store(audiences.0, Release);
    }

    pub(super) fn post(&self, audiences: Audiences, change: impl Fn() -> Change) {
        for inbox in self.inboxes.iter().filter(|inbox| audiences.overlap(Audiences(inbox.audiences.load(Acquire)))) {
            let (mut changes, change) = (inbox.changes.lock().expect("a panic aborts"), change());
            if changes.last() == Some(&change) {
                continue;
            }
            changes.push(change);
            if changes.len() == 1 {
                inbox.has_changes.store(true, Release);
                self.needs_wakes.store(true, Release);
            } else if changes.len() == CHANGES_ENOUGH {
                self.full_inboxes.fetch_add(1, Relaxed);
            }
        }
    }

    #[inline(always)]
    pub fn has_changes(&self, shard: ShardId) -> bool {
        self.inboxes[shard.index()].has_changes.load(Acquire)
    }

    /// Exchanges an empty vector for the shard's changes.
    pub fn take(&self, shard: ShardId, into: &mut Vec<Change>) {
        let inbox = &self.inboxes[shard.index()];
        let mut changes = inbox.changes.lock().expect("a panic aborts");
        inbox.has_changes.store(false, Relaxed);
        if changes.len() >= CHANGES_ENOUGH {
            self.full_inboxes.fetch_sub(1, Relaxed);
        }
        std::mem::swap(&mut *changes, into);
    }

    #[inline]
    pub fn is_lagging(&self) -> bool {
        self.full_inboxes.load(Relaxed) > 0
    }

    #[inline(always)]
    pub fn needs_wakes(&self) -> bool {
        self.needs_wakes.load(Relaxed)
    }

    /// The shards that the caller must wake if they sleep. Each shard calls it at the end of its turn.
    pub fn take_wakes(&self) -> impl Iterator<Item = ShardId> {
        let count = if self.needs_wakes.swap(false, AcqRel) { self.inboxes.len() } else { 0 };
        ShardId::all(count).filter(|&shard| self.has_changes(shard))
    }
}
