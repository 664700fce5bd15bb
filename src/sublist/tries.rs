//! The subscriptions of all shards: one trie per account, and what caches need in order to trust their copies.

use std::sync::Arc;

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::CacheSizes;
use super::accounts::Names;
use super::announced::{Announced, ChangeBoard, Holder, HolderKind, Tally, key_of, split_key};
use super::generations::Generations;
use super::interest::{Interest, QueueEntry, Removed};
use super::l2::SharedMatches;
use super::lock::ShardedLock;
use super::matches::{Member, Preference, RemoteMembers, Target};
use crate::base::ids::{AccountId, ClientId, EntryKind, ShardId, SubId, Via};
use crate::subject::{Trie, Walk};

/// Those who should be told of a change.
pub type Watchers = SmallVec<[Target; 1]>;

pub struct Sublist {
    pub(super) tries: ShardedLock<Tries>,
    pub(super) generations: Generations,
    pub(super) l2: SharedMatches,
    pub(super) names: Names,
    pub(super) l1_entries: usize,
    pub changes: ChangeBoard,
}

#[derive(Default)]
pub(super) struct Tries {
    pub by_account: Vec<Trie<Interest>>,
    pub announced: Announced,
    /// Tells apart the members that stand for shadows.
    shadow_ids: HashMap<(AccountId, Arc<[u8]>), u32>,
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
            changes: ChangeBoard::new(shards),
        }
    }

    /// `filter` must be valid.
    pub fn subscribe(&self, account: AccountId, filter: &[u8], target: Target) -> Watchers {
        self.tries.write(|tries| {
            if is_announced(&target) {
                tries.count_local(self, account, (filter, None), 1);
            }
            tries.add(self, account, filter, |interest| interest.plain.push(target))
        })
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
        let entry = QueueEntry { group: group.into(), member: Member::new(target, client) };
        self.tries.write(|tries| {
            tries.count_local(self, account, (filter, Some(group)), 1);
            tries.add(self, account, filter, |interest| interest.add_member(entry))
        })
    }

    pub fn change_member(&self, account: AccountId, filter: &[u8], target: Target, change: impl FnOnce(&mut Member)) {
        self.tries.write(|tries| tries.update(self, account, filter, |it| _ = it.member_mut(target).map(change)));
    }

    pub fn unsubscribe(&self, account: AccountId, filter: &[u8], target: Target) -> Watchers {
        self.tries.write(|tries| {
            let mut removed = None;
            let watchers = tries.update(self, account, filter, |interest| removed = interest.remove(target));
            if let Some(Removed { group }) = removed.filter(|_| is_announced(&target)) {
                tries.count_local(self, account, (filter, group.as_deref()), -1);
            }
            watchers
        })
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
                    EntryKind::Subscription | EntryKind::JetStream | EntryKind::Link(_) => true,
                    EntryKind::Import(_) | EntryKind::Responses => false,
                }),
                _ => {
                    let members = interest.queue_entries().iter().filter(|entry| *entry.group == *group);
                    members.map(|it| it.member.target).find(|target| target.sub.kind() != EntryKind::Link(Via::Local))
                }
            }
        })
    }
}

/// Whether other servers are told of a local entry as it is. An import is told as an alias or as its shadows.
pub(super) fn is_announced(target: &Target) -> bool {
    match target.sub.kind() {
        EntryKind::Subscription | EntryKind::JetStream | EntryKind::Responses => true,
        EntryKind::Import(_) | EntryKind::Link(_) => false,
    }
}

impl Tries {
    pub(super) fn add(
        &mut self,
        sublist: &Sublist,
        account: AccountId,
        filter: &[u8],
        add: impl FnOnce(&mut Interest),
    ) -> Watchers {
        self.write(sublist, account, filter, |trie, version| {
            let interest = trie.get_or_insert_with(filter, || Interest::new(version));
            interest.version = version;
            add(interest);
        })
    }

    pub(super) fn update(
        &mut self,
        sublist: &Sublist,
        account: AccountId,
        filter: &[u8],
        change: impl FnOnce(&mut Interest),
    ) -> Watchers {
        self.write(sublist, account, filter, |trie, version| {
            trie.update(filter, |interest| {
                interest.version = version;
                change(interest);
                interest.weight() > 0
            });
        })
    }

    /// A cache reads the generation before it walks. Bumping it under the lock therefore leaves no result that is both
    /// stale and marked current, and no shard sees the change while another's cache can still deny it.
    fn write(
        &mut self,
        sublist: &Sublist,
        account: AccountId,
        filter: &[u8],
        write: impl FnOnce(&mut Trie<Interest>, u64),
    ) -> Watchers {
        if self.by_account.len() <= account.index() {
            self.by_account.resize_with(account.index() + 1, Trie::default);
        }
        self.last_version += 1;
        write(&mut self.by_account[account.index()], self.last_version);
        sublist.generations.bump(account, filter);
        self.watchers.get(&account).and_then(|by_subject| by_subject.get(filter)).cloned().unwrap_or_default()
    }

    #[inline]
    fn count_local(&mut self, sublist: &Sublist, account: AccountId, key: (&[u8], Option<&[u8]>), delta: i64) {
        if self.announced.is_enabled {
            self.count(sublist, account, &key_of(key.0, key.1), HolderKind::Local.into(), delta);
        }
    }

    pub(super) fn count(
        &mut self,
        sublist: &Sublist,
        account: AccountId,
        key: &Arc<[u8]>,
        holder: Holder<'_>,
        delta: i64,
    ) {
        self.announced.count(&sublist.changes, account, key, holder, delta);
        self.follow_shadows(sublist);
    }

    /// Gives each queue group's shadows a member in the trie, so that they get their share beside other servers.
    pub(super) fn follow_shadows(&mut self, sublist: &Sublist) {
        while let Some((account, key)) = self.announced.changed_shadows.pop() {
            let weight = self.announced.get(account, &key).map_or(0, Tally::shadow_weight);
            let (filter, group) = split_key(&key);
            let next_id = self.last_version as u32;
            let id = *self.shadow_ids.entry((account, Arc::clone(&key))).or_insert(next_id);
            let target = Target::of_account(SubId::of_link(Via::Local, 0, id));
            self.update(sublist, account, filter, |interest| _ = interest.remove(target));
            if weight == 0 {
                self.shadow_ids.remove(&(account, Arc::clone(&key)));
                continue;
            }
            let weight = weight.try_into().unwrap_or(u32::MAX);
            let remote = RemoteMembers { weight, preference: Preference::Cluster, origin: None, link: Arc::default() };
            let member = Member { remote: Some(Arc::new(remote)), ..Member::new(target, ClientId::BROKER) };
            let entry = QueueEntry { group: group.unwrap_or_default().into(), member };
            self.add(sublist, account, filter, |interest| interest.add_member(entry));
        }
    }
}
