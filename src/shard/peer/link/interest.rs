//! What the server at the other end of one link wants, and its entries in the trie.
//!
//! The tables are B-trees, so that no change rehashes them, however large they are.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::base::ids::{AccountId, ClientId, LinkId, SubId, Via};
use crate::subject::DenyFilter;
use crate::sublist::announced::{HolderKind, split_key};
use crate::sublist::{EntryChange, LinkChange, LinkTraits, Member, Preference, RemoteMembers, Target};

/// The filters and groups that one link may want.
pub const ENTRIES_MAX: usize = 1 << SubId::LINK_INDEX_BITS;

/// An account, a key, and on a route the leaf cluster whose interest it is.
type Name = (AccountId, Arc<[u8]>, Option<Arc<[u8]>>);

struct Entry {
    weight: u32,
    /// Tells a group's entry from the link's others under its filter. All plain ones share 0.
    index: u32,
}

pub struct RemoteInterest {
    link: LinkId,
    via: Via,
    /// Set for a leaf link.
    origin: Option<Arc<[u8]>>,
    traits: Arc<LinkTraits>,
    /// Whether any other kind of link could be told of it.
    is_passed_on: bool,
    entries: BTreeMap<Name, Entry>,
    vacant: Vec<u32>,
    last_index: u32,
    /// The changes that the trie has yet to be given.
    pub pending: Vec<LinkChange>,
}

impl RemoteInterest {
    pub fn new(link: LinkId, via: Via, origin: &Arc<[u8]>, traits: Arc<LinkTraits>, is_passed_on: bool) -> Self {
        let (origin, (entries, vacant, pending)) = (via.is_leaf_link().then(|| Arc::clone(origin)), Default::default());
        Self { link, via, origin, traits, is_passed_on, entries, vacant, last_index: 0, pending }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Each account and key, in order, from after `cursor`. A key comes once for each origin.
    pub fn keys_after(
        &self,
        cursor: Option<(AccountId, Arc<[u8]>)>,
    ) -> impl Iterator<Item = (AccountId, &Arc<[u8]>, u32)> {
        let start = cursor.clone().map_or_else(Default::default, |(account, key)| (account, key, None));
        let all = self.entries.range(start..).map(|((account, key, _), entry)| (*account, key, entry.weight));
        all.skip_while(move |(account, key, _)| cursor.as_ref().is_some_and(|it| it.0 == *account && it.1 == **key))
    }

    /// The first leaf cluster on a route that wants this key.
    pub fn any_origin(&self, account: AccountId, key: &Arc<[u8]>) -> Option<Arc<[u8]>> {
        let (name, _) = self.entries.range((account, Arc::clone(key), Some(Arc::default()))..).next()?;
        name.2.clone().filter(|_| name.0 == account && name.1 == *key)
    }

    fn has_key(&self, account: AccountId, key: &Arc<[u8]>) -> bool {
        let first = self.entries.range((account, Arc::clone(key), None)..).next();
        first.is_some_and(|((other_account, other, _), _)| *other_account == account && other == key)
    }

    /// Sets a weight, where 0 ends the interest. `deny_filter` is for a group's members.
    pub fn set(&mut self, name: Name, weight: u32, deny_filter: Option<Arc<DenyFilter>>) {
        let (account, key, origin) = (name.0, Arc::clone(&name.1), name.2.clone().or_else(|| self.origin.clone()));
        let before = self.entries.remove(&name);
        let (weight_before, is_group) = (before.as_ref().map_or(0, |it| it.weight), split_key(&key).1.is_some());
        let index = match before {
            Some(entry) => entry.index,
            None if is_group && weight > 0 => self.take_index(),
            None => 0,
        };
        let target = Target { conn: self.link.conn, sub: SubId::of_link(self.via, index, self.link.serial) };
        let entry = match weight {
            _ if weight == weight_before || !is_group && self.has_key(account, &key) => EntryChange::None,
            0 => EntryChange::Remove(target),
            _ if is_group => EntryChange::SetMember(self.member(target, weight, origin.clone(), deny_filter)),
            _ => EntryChange::AddPlain(target),
        };
        if weight > 0 {
            self.entries.insert(name, Entry { weight, index });
        } else if index != 0 {
            self.vacant.push(index);
        }
        if weight != weight_before {
            let kind = match (self.via, &origin) {
                (Via::Route, Some(_)) => HolderKind::LeafOfRoute,
                (Via::Route | Via::Local, _) => HolderKind::Route,
                (Via::Leaf, _) => HolderKind::Leaf,
                (Via::Hub, _) => HolderKind::Hub,
                (Via::Gateway, _) => HolderKind::Gateway,
            };
            let count = self.is_passed_on.then(|| (kind, origin, i64::from(weight) - i64::from(weight_before)));
            self.pending.push(LinkChange { account, key, entry, count });
        }
    }

    fn take_index(&mut self) -> u32 {
        self.vacant.pop().unwrap_or_else(|| {
            self.last_index += 1;
            self.last_index
        })
    }

    fn member(
        &self,
        target: Target,
        weight: u32,
        origin: Option<Arc<[u8]>>,
        deny_filter: Option<Arc<DenyFilter>>,
    ) -> Member {
        let preference = match (self.via, &origin) {
            (Via::Gateway, _) => Preference::Gateway,
            (_, Some(_)) => Preference::LeafLink,
            (_, None) => Preference::Cluster,
        };
        let remote = RemoteMembers { weight, preference, origin, link: Arc::clone(&self.traits) };
        Member { deny_filter, remote: Some(Arc::new(remote)), ..Member::new(target, ClientId::BROKER) }
    }

    /// Ends up to `count` of the interests.
    pub fn end_some(&mut self, count: usize) {
        for _ in 0..count {
            let Some((name, _)) = self.entries.last_key_value() else { return };
            self.set(name.clone(), 0, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::ConnAddr;

    fn route() -> RemoteInterest {
        RemoteInterest::new(
            LinkId { conn: ConnAddr::default(), serial: 1 },
            Via::Route,
            &Arc::default(),
            Arc::default(),
            true,
        )
    }

    fn name(key: &str, origin: Option<&str>) -> Name {
        (AccountId::GLOBAL, key.as_bytes().into(), origin.map(|origin| origin.as_bytes().into()))
    }

    fn take(interest: &mut RemoteInterest) -> Vec<(&'static str, i64)> {
        let describe = |change: LinkChange| match change.entry {
            EntryChange::None => ("none", change.count.unwrap().2),
            EntryChange::AddPlain(_) | EntryChange::SetMember(_) => ("set", change.count.unwrap().2),
            EntryChange::Remove(_) => ("remove", change.count.unwrap().2),
        };
        interest.pending.drain(..).map(describe).collect()
    }

    #[test]
    fn a_filter_has_one_entry_while_any_origin_wants_it_and_a_repeat_changes_nothing() {
        let mut interest = route();
        for (origin, weight) in [(None, 1), (None, 1), (Some("EDGE"), 1), (None, 0), (None, 0), (Some("EDGE"), 0)] {
            interest.set(name("a", origin), weight, None);
        }
        assert_eq!(take(&mut interest), [("set", 1), ("none", 1), ("none", -1), ("remove", -1)]);
    }

    #[test]
    fn a_group_follows_its_weight_until_the_link_ends() {
        let mut interest = route();
        [3, 5].into_iter().for_each(|weight| interest.set(name("a q", None), weight, None));
        interest.end_some(10);
        assert_eq!((take(&mut interest), interest.len()), (vec![("set", 3), ("set", 2), ("remove", -5)], 0));
    }
}
