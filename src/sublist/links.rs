//! The sublist's side of links: it takes other servers' interest, and says what they should hear of this one's.

use std::sync::Arc;

use super::announced::{Announced, Holder, HolderKind, StreamImport, key_of, split_key};
use super::interest::QueueEntry;
use super::matches::{Member, Target};
use super::tries::{Sublist, Watchers, is_announced};
use crate::base::ids::{AccountId, ImportId, ShardId};

/// One change to what a link wants.
pub struct LinkChange {
    pub account: AccountId,
    pub key: Arc<[u8]>,
    pub entry: EntryChange,
    /// How the weight that is passed on to other links changes, with whose it is.
    pub count: Option<WeightChange>,
}

/// The kind of holder, its leaf cluster if it has one, and the difference.
type WeightChange = (HolderKind, Option<Arc<[u8]>>, i64);

/// What happens to a link's entry in the trie.
pub enum EntryChange {
    /// The link's other origins keep it as it is.
    None,
    AddPlain(Target),
    /// Adds the member, or replaces the one with its target.
    SetMember(Member),
    Remove(Target),
}

impl Sublist {
    /// Applies a burst of one link's changes under one lock, and names the watchers of each filter.
    pub fn change_link_entries(
        &self,
        changes: impl Iterator<Item = LinkChange>,
        mut notify: impl FnMut(Watchers, &[u8]),
    ) {
        self.tries.write(|tries| {
            for LinkChange { account, key, entry, count } in changes {
                let (filter, group) = split_key(&key);
                let watchers = match entry {
                    EntryChange::None => Watchers::new(),
                    EntryChange::AddPlain(target) => tries.add(self, account, filter, |it| it.plain.push(target)),
                    EntryChange::SetMember(member) => tries.add(self, account, filter, |interest| {
                        interest.remove(member.target);
                        interest.add_member(QueueEntry { group: group.unwrap_or_default().into(), member });
                    }),
                    EntryChange::Remove(target) => tries.update(self, account, filter, |it| _ = it.remove(target)),
                };
                notify(watchers, filter);
                if let Some((kind, origin, delta)) = count {
                    tries.count(self, account, &key, Holder { kind, origin: origin.as_ref() }, delta);
                }
            }
        });
    }

    /// Starts to count interest for other servers, if that has not begun. It holds the lock for a pass over all of it.
    pub fn start_announcing(&self) {
        self.tries.write(|tries| {
            if std::mem::replace(&mut tries.announced.is_enabled, true) {
                return;
            }
            let mut keys = Vec::new();
            for (account, trie) in (0..).map(AccountId).zip(&tries.by_account) {
                trie.for_each(|filter, interest| {
                    let plain = interest.plain.entries().iter().filter(|it| is_announced(it)).map(|_| None);
                    let groups = interest.queue_entries().iter().map(|entry| Some(&*entry.group));
                    keys.extend(plain.chain(groups).map(|group| (account, key_of(filter, group))));
                });
            }
            keys.iter().for_each(|(account, key)| tries.count(self, *account, key, HolderKind::Local.into(), 1));
        });
    }

    /// Counts an imported service or a mapping, which draws messages from leaf links. Each start needs a stop.
    pub fn set_alias(&self, account: AccountId, filter: &[u8], is_on: bool) {
        let (key, delta) = (key_of(filter, None), if is_on { 1 } else { -1 });
        self.tries.write(|tries| tries.count(self, account, &key, HolderKind::Alias.into(), delta));
    }

    /// Begins an import of a stream, or with `None` ends it.
    pub fn set_stream_import(&self, importer: AccountId, id: ImportId, import: Option<StreamImport>) {
        self.tries.write(|tries| {
            tries.announced.remove_stream_import(&self.changes, importer, id);
            if let Some(import) = import {
                tries.announced.add_stream_import(&self.changes, importer, id, import);
            }
            tries.follow_shadows(self);
        });
    }

    /// `read` runs under the trie's lock, so it must be short.
    pub fn read_announced<T>(&self, shard: ShardId, read: impl FnOnce(&Announced) -> T) -> T {
        self.tries.read(shard, |tries| read(&tries.announced))
    }
}
