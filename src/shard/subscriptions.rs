//! One shard's subscriptions, by slot. The id of one that has ended never finds another.

use std::sync::Arc;

use hashbrown::HashTable;

use crate::base::ids::{ConnId, SubId};
use crate::base::short_hash::ShortHash;
use crate::subject::DenyFilter;

#[cfg(not(test))]
type SidHasher = foldhash::fast::RandomState;
/// A closed connection's subscriptions end in the order of their hashes, which a simulation must be able to replay.
#[cfg(test)]
type SidHasher = foldhash::fast::FixedState;

pub struct Subscription {
    pub conn: ConnId,
    pub sid: Sid,
    pub delivered: u64,
    /// The subscription ends when `delivered` gets here; 0 for never.
    pub delivered_max: u32,
    pub filter: Box<[u8]>,
    details: Option<Box<Details>>,
}

/// What most subscriptions do without.
#[derive(Default)]
struct Details {
    group: Option<Box<[u8]>>,
    deny_filter: Option<Arc<DenyFilter>>,
    /// Each delivery needs a look at the permissions: there is a deny filter, or the user may answer what it receives.
    is_restricted: bool,
}

impl Subscription {
    pub fn new(conn: ConnId, filter: &[u8], group: Option<&[u8]>, sid: &[u8]) -> Self {
        let details = group.map(|group| Box::new(Details { group: Some(group.into()), ..Details::default() }));
        Self { conn, sid: Sid::new(sid), delivered: 0, delivered_max: 0, filter: filter.into(), details }
    }

    pub fn group(&self) -> Option<&[u8]> {
        self.details.as_ref()?.group.as_deref()
    }

    pub fn deny_filter(&self) -> Option<&DenyFilter> {
        self.details.as_ref()?.deny_filter.as_deref()
    }

    #[inline(always)]
    pub fn is_restricted(&self) -> bool {
        self.details.as_ref().is_some_and(|details| details.is_restricted)
    }

    pub fn restrict(&mut self, deny_filter: Option<Arc<DenyFilter>>, opens_replies: bool) {
        let is_restricted = deny_filter.is_some() || opens_replies;
        if is_restricted || self.is_restricted() {
            let details = self.details.get_or_insert_default();
            details.deny_filter = deny_filter;
            details.is_restricted = is_restricted;
        }
    }
}

/// The name that a client gave a subscription. Nearly always it is a short number, which a delivery copies as one word.
pub struct Sid {
    /// A space, then the sid if it fits.
    spaced: [u8; 8],
    len: u32,
    #[expect(clippy::box_collection, reason = "a thin pointer keeps the subscription within a cache line")]
    long: Option<Box<Vec<u8>>>,
}

impl Sid {
    pub fn new(sid: &[u8]) -> Self {
        let mut spaced = [b' '; 8];
        let fits = spaced.get_mut(1..=sid.len()).map(|room| room.copy_from_slice(sid)).is_some();
        Self { spaced, len: sid.len() as u32, long: (!fits).then(|| Box::new(sid.to_vec())) }
    }

    pub fn bytes(&self) -> &[u8] {
        match &self.long {
            Some(long) => long,
            None => &self.spaced[1..=self.len as usize],
        }
    }

    /// The word, and the length of a space and the sid, which may be more than the word holds.
    #[inline(always)]
    pub fn spaced(&self) -> (&[u8; 8], usize) {
        (&self.spaced, 1 + self.len as usize)
    }
}

struct Slot {
    generation: u32,
    occupant: Option<Subscription>,
}

/// One connection's subscriptions, by the sids that its client chose.
#[derive(Default)]
pub struct Sids {
    slots: HashTable<(ShortHash, u32)>,
    /// How many sets of orphans the connection still has in the trie.
    orphan_sets: u32,
}

/// The subscriptions that a connection has left behind.
pub struct Orphans(hashbrown::hash_table::IntoIter<(ShortHash, u32)>);

#[derive(Default)]
pub struct Subscriptions {
    slots: Vec<Slot>,
    vacant: Vec<u32>,
    hasher: SidHasher,
}

impl Sids {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// Takes all the subscriptions, for the caller to end at once.
    pub fn take(&mut self) -> Orphans {
        Orphans(std::mem::take(&mut self.slots).into_iter())
    }

    /// Takes all the subscriptions, to be ended over the next turns. Call `note_orphans_removed` afterwards.
    pub fn orphan(&mut self) -> Orphans {
        self.orphan_sets += 1;
        self.take()
    }

    pub fn note_orphans_removed(&mut self) {
        self.orphan_sets -= 1;
    }

    pub fn has_orphans(&self) -> bool {
        self.orphan_sets > 0
    }
}

impl Subscriptions {
    #[inline(always)]
    pub fn get_mut(&mut self, id: SubId) -> Option<&mut Subscription> {
        let slot = &mut self.slots[id.slot as usize];
        slot.occupant.as_mut().filter(|_| slot.generation == id.generation)
    }

    pub fn find(&self, sids: &Sids, sid: &[u8]) -> Option<SubId> {
        let has_sid = |slot: u32| self.slots[slot as usize].occupant.as_ref().is_some_and(|sub| sub.sid.bytes() == sid);
        sids.slots.find(self.hash(sid).wide(), |&(_, slot)| has_sid(slot)).map(|&(_, slot)| self.id(slot))
    }

    /// The sid must be new to the connection.
    pub fn insert(&mut self, sids: &mut Sids, sub: Subscription) -> SubId {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(Slot { generation: 0, occupant: None });
            u32::try_from(self.slots.len() - 1).expect("memory runs out first")
        });
        let hash = self.hash(sub.sid.bytes());
        sids.slots.insert_unique(hash.wide(), (hash, slot), |&(hash, _)| hash.wide());
        self.slots[slot as usize].occupant = Some(sub);
        self.id(slot)
    }

    /// The subscription must exist.
    pub fn remove(&mut self, sids: &mut Sids, id: SubId) -> Subscription {
        let slot = &mut self.slots[id.slot as usize];
        let sub = slot.occupant.take().expect("the subscription exists");
        slot.generation = slot.generation.wrapping_add(1);
        self.vacant.push(id.slot);
        if let Ok(entry) = sids.slots.find_entry(self.hash(sub.sid.bytes()).wide(), |&(_, slot)| slot == id.slot) {
            entry.remove();
        }
        sub
    }

    pub fn ids(&self, sids: &Sids) -> Vec<SubId> {
        sids.slots.iter().map(|&(_, slot)| self.id(slot)).collect()
    }

    pub fn next_orphan(&self, orphans: &mut Orphans) -> Option<SubId> {
        orphans.0.next().map(|(_, slot)| self.id(slot))
    }

    pub fn slot_count(&self) -> usize {
        self.slots.len()
    }

    pub fn in_slot(&self, slot: u32) -> Option<&Subscription> {
        self.slots[slot as usize].occupant.as_ref()
    }

    /// One connection's subscriptions, in no particular order.
    pub fn of<'a>(&'a self, sids: &'a Sids) -> impl Iterator<Item = &'a Subscription> {
        sids.slots.iter().filter_map(|&(_, slot)| self.in_slot(slot))
    }

    fn id(&self, slot: u32) -> SubId {
        SubId { slot, generation: self.slots[slot as usize].generation }
    }

    fn hash(&self, sid: &[u8]) -> ShortHash {
        ShortHash::of(sid, &self.hasher)
    }
}
