//! The subscriptions of all shards: one trie per account, and what caches need in order to trust their copies.

use super::generations::Generations;
use super::interest::{Interest, QueueEntry};
use super::l2::SharedRoutes;
use super::lock::ShardedLock;
use super::route::{Budget, Member, Target};
use crate::ids::{AccountId, ClientId};
use crate::subject::Trie;

pub struct Router {
    pub(super) tries: ShardedLock<Tries>,
    pub(super) generations: Generations,
    pub(super) l2: SharedRoutes,
}

#[derive(Default)]
pub(super) struct Tries {
    pub by_account: Vec<Trie<Interest>>,
    last_version: u64,
}

impl Router {
    pub fn new(shards: usize) -> Self {
        Self {
            tries: ShardedLock::new(shards, Tries::default()),
            generations: Generations::new(),
            l2: SharedRoutes::new(),
        }
    }

    /// `filter` must be valid.
    pub fn subscribe(&self, account: AccountId, filter: &[u8], target: Target) {
        self.add(account, filter, |interest| interest.plain.push(target));
    }

    /// `filter` must be valid, and `group` not empty.
    pub fn join_group(&self, account: AccountId, filter: &[u8], group: &[u8], target: Target, client: ClientId) {
        let entry = QueueEntry { group: group.into(), member: Member { target, client, budget: Budget::default() } };
        self.add(account, filter, |interest| interest.add_member(entry));
    }

    /// Replaces a queue member's budget.
    pub fn limit_member(&self, account: AccountId, filter: &[u8], target: Target, budget: Budget) {
        self.update(account, filter, |interest| {
            if let Some(member) = interest.member_mut(target) {
                member.budget = budget;
            }
        });
    }

    pub fn unsubscribe(&self, account: AccountId, filter: &[u8], target: Target) {
        self.update(account, filter, |interest| interest.remove(target));
    }

    fn add(&self, account: AccountId, filter: &[u8], add: impl FnOnce(&mut Interest)) {
        self.write(account, filter, |trie, version| {
            let interest = trie.get_or_insert_with(filter, || Interest::new(version));
            interest.version = version;
            add(interest);
        });
    }

    fn update(&self, account: AccountId, filter: &[u8], change: impl FnOnce(&mut Interest)) {
        self.write(account, filter, |trie, version| {
            trie.update(filter, |interest| {
                interest.version = version;
                change(interest);
                interest.weight() > 0
            });
        });
    }

    /// A cache reads the generation before it walks. Bumping it under the lock therefore leaves no result that is both
    /// stale and marked current, and no shard sees the change while another's cache can still deny it.
    fn write(&self, account: AccountId, filter: &[u8], write: impl FnOnce(&mut Trie<Interest>, u64)) {
        self.tries.write(|tries| {
            if tries.by_account.len() <= account.index() {
                tries.by_account.resize_with(account.index() + 1, Trie::default);
            }
            tries.last_version += 1;
            write(&mut tries.by_account[account.index()], tries.last_version);
            self.generations.bump(account, filter);
        });
    }
}
