//! The subscriptions of all shards: one trie per account, and what caches need in order to trust their copies.

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::CacheSizes;
use super::accounts::Names;
use super::generations::Generations;
use super::interest::{Interest, QueueEntry};
use super::l2::SharedMatches;
use super::lock::ShardedLock;
use super::matches::{Member, MemberBudget, Target};
use crate::base::ids::{AccountId, ClientId, EntryKind, ShardId};
use crate::subject::{Trie, Walk};

/// Those who should be told of a change.
pub type Watchers = SmallVec<[Target; 1]>;

pub struct Sublist {
    pub(super) tries: ShardedLock<Tries>,
    pub(super) generations: Generations,
    pub(super) l2: SharedMatches,
    pub(super) names: Names,
    pub(super) l1_entries: usize,
}

#[derive(Default)]
pub(super) struct Tries {
    pub by_account: Vec<Trie<Interest>>,
    last_version: u64,
    /// Who wants to hear of subscriptions to exactly these subjects.
    watchers: HashMap<AccountId, HashMap<Box<[u8]>, Watchers>>,
}

impl Sublist {
    pub fn new(shards: usize) -> Self {
        Self::with_caches(shards, CacheSizes::default())
    }

    pub(crate) fn with_caches(shards: usize, CacheSizes { l1_entries, stripes }: CacheSizes) -> Self {
        Self {
            tries: ShardedLock::new(shards, Tries::default()),
            generations: Generations::new(stripes),
            l2: SharedMatches::new(),
            names: Names::default(),
            l1_entries,
        }
    }

    /// `filter` must be valid.
    pub fn subscribe(&self, account: AccountId, filter: &[u8], target: Target) -> Watchers {
        self.add(account, filter, |interest| interest.plain.push(target))
    }

    /// `filter` must be valid, and `group` not empty.
    pub fn join_group(
        &self,
        account: AccountId,
        filter: &[u8],
        group: &[u8],
        target: Target,
        client: ClientId,
    ) -> Watchers {
        let member = Member { target, client, budget: MemberBudget::default(), deny_filter: None };
        let entry = QueueEntry { group: group.into(), member };
        self.add(account, filter, |interest| interest.add_member(entry))
    }

    pub fn change_member(&self, account: AccountId, filter: &[u8], target: Target, change: impl FnOnce(&mut Member)) {
        self.update(account, filter, |interest| _ = interest.member_mut(target).map(change));
    }

    pub fn unsubscribe(&self, account: AccountId, filter: &[u8], target: Target) -> Watchers {
        self.update(account, filter, |interest| interest.remove(target))
    }

    /// Starts or stops naming `watcher` for changes to the subscriptions to exactly this subject. Each start needs a stop.
    pub fn watch(&self, account: AccountId, subject: &[u8], watcher: Target, is_on: bool) {
        self.tries.write(|tries| {
            let by_subject = tries.watchers.entry(account).or_default();
            let watchers = by_subject.entry(subject.into()).or_default();
            if is_on {
                watchers.push(watcher);
            } else if let Some(position) = watchers.iter().position(|&other| other == watcher) {
                watchers.swap_remove(position);
            }
            if watchers.is_empty() {
                by_subject.remove(subject);
            }
        });
    }

    /// Whether a message to `subject` would reach anybody. It collects no matches.
    pub fn has_listener(&self, shard: ShardId, account: AccountId, subject: &[u8], walk: &mut Walk) -> bool {
        let mut any = false;
        self.tries.read(shard, |tries| {
            tries.by_account.get(account.index()).inspect(|trie| trie.for_each_match(subject, walk, |_| any = true));
        });
        any
    }

    /// Whether such a subscriber, in no queue group, would get a message to `subject`.
    pub fn has_plain(
        &self,
        shard: ShardId,
        account: AccountId,
        subject: &[u8],
        is_it: impl Fn(&Target) -> bool,
    ) -> bool {
        let (mut any, mut walk) = (false, Walk::default());
        self.tries.read(shard, |tries| {
            if let Some(trie) = tries.by_account.get(account.index()) {
                trie.for_each_match(subject, &mut walk, |interest| any |= interest.plain.entries().iter().any(&is_it));
            }
        });
        any
    }

    /// Somebody who subscribes to exactly `filter`, in this queue group or, if it is empty, in none. An import is nobody.
    pub fn subscriber(&self, shard: ShardId, account: AccountId, filter: &[u8], group: &[u8]) -> Option<Target> {
        self.tries.read(shard, |tries| {
            let interest = tries.by_account.get(account.index())?.get(filter)?;
            match group {
                [] => interest.plain.entries().iter().copied().find(|target| match target.sub.kind() {
                    EntryKind::Subscription | EntryKind::JetStream => true,
                    EntryKind::Import(_) | EntryKind::Responses => false,
                }),
                _ => interest.queue_entries().iter().find(|entry| *entry.group == *group).map(|it| it.member.target),
            }
        })
    }

    fn add(&self, account: AccountId, filter: &[u8], add: impl FnOnce(&mut Interest)) -> Watchers {
        self.write(account, filter, |trie, version| {
            let interest = trie.get_or_insert_with(filter, || Interest::new(version));
            interest.version = version;
            add(interest);
        })
    }

    fn update(&self, account: AccountId, filter: &[u8], change: impl FnOnce(&mut Interest)) -> Watchers {
        self.write(account, filter, |trie, version| {
            trie.update(filter, |interest| {
                interest.version = version;
                change(interest);
                interest.weight() > 0
            });
        })
    }

    /// A cache reads the generation before it walks. Bumping it under the lock therefore leaves no result that is both
    /// stale and marked current, and no shard sees the change while another's cache can still deny it.
    fn write(&self, account: AccountId, filter: &[u8], write: impl FnOnce(&mut Trie<Interest>, u64)) -> Watchers {
        self.tries.write(|tries| {
            if tries.by_account.len() <= account.index() {
                tries.by_account.resize_with(account.index() + 1, Trie::default);
            }
            tries.last_version += 1;
            write(&mut tries.by_account[account.index()], tries.last_version);
            self.generations.bump(account, filter);
            tries.watchers.get(&account).and_then(|by_subject| by_subject.get(filter)).cloned().unwrap_or_default()
        })
    }
}
