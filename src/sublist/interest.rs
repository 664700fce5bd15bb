//! The subscribers of one filter. Joining and leaving take constant time, however many there are.

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::matches::{Member, Target};

/// Up to here a scan finds a subscriber faster than an index would.
const UNINDEXED_MAX: usize = 16;

pub struct Interest {
    /// Names this filter for as long as it has subscribers.
    pub id: u64,
    /// Names its present subscribers. No two states of any filters share a version.
    pub version: u64,
    pub plain: IndexedList<Target>,
    queued: Option<Box<Queued>>,
}

#[derive(Default)]
struct Queued {
    members: IndexedList<QueueEntry>,
    names_weight: usize,
}

/// Caches limit results by their subscribers, so a long queue name counts as the subscribers that would be as large.
pub fn name_weight(name: &[u8]) -> usize {
    name.len() / 64
}

pub struct QueueEntry {
    pub group: Box<[u8]>,
    pub member: Member,
}

impl Interest {
    pub fn new(id: u64) -> Self {
        Self { id, version: id, plain: IndexedList::default(), queued: None }
    }

    #[inline]
    pub fn queue_entries(&self) -> &[QueueEntry] {
        self.queued.as_ref().map_or(&[], |queued| queued.members.entries())
    }

    /// The size of the filter's entries, in subscribers; 0 if it has none.
    #[inline]
    pub fn weight(&self) -> usize {
        let queued = self.queued.as_ref().map_or(0, |queued| queued.members.entries().len() + queued.names_weight);
        self.plain.entries().len() + queued
    }

    pub fn add_member(&mut self, entry: QueueEntry) {
        let queued = self.queued.get_or_insert_default();
        queued.names_weight += name_weight(&entry.group);
        queued.members.push(entry);
    }

    pub fn member_mut(&mut self, target: Target) -> Option<&mut Member> {
        self.queued.as_mut()?.members.get_mut(target).map(|entry| &mut entry.member)
    }

    pub fn remove(&mut self, target: Target) -> Option<Removed> {
        if self.plain.remove(target).is_some() {
            return Some(Removed { group: None });
        }
        let queued = self.queued.as_mut()?;
        let entry = queued.members.remove(target)?;
        queued.names_weight -= name_weight(&entry.group);
        Some(Removed { group: Some(entry.group) })
    }
}

pub struct Removed {
    pub group: Option<Box<[u8]>>,
}

pub trait Listed {
    fn target(&self) -> Target;
}

impl Listed for Target {
    fn target(&self) -> Target {
        *self
    }
}

impl Listed for QueueEntry {
    fn target(&self) -> Target {
        self.member.target
    }
}

/// A dense list in no particular order, with an index once it is long.
pub struct IndexedList<T> {
    entries: SmallVec<[T; 1]>,
    positions: Option<Box<HashMap<Target, usize>>>,
}

impl<T> Default for IndexedList<T> {
    fn default() -> Self {
        Self { entries: SmallVec::new(), positions: None }
    }
}

impl<T: Listed> IndexedList<T> {
    #[inline]
    pub fn entries(&self) -> &[T] {
        &self.entries
    }

    pub fn push(&mut self, entry: T) {
        if let Some(positions) = &mut self.positions {
            positions.insert(entry.target(), self.entries.len());
        }
        self.entries.push(entry);
        if self.positions.is_none() && self.entries.len() > UNINDEXED_MAX {
            self.positions = Some(Box::new(self.entries.iter().map(T::target).zip(0..).collect()));
        }
    }

    fn get_mut(&mut self, target: Target) -> Option<&mut T> {
        self.position(target).map(|position| &mut self.entries[position])
    }

    fn remove(&mut self, target: Target) -> Option<T> {
        let position = self.position(target)?;
        let removed = self.entries.swap_remove(position);
        if let Some(positions) = &mut self.positions {
            positions.remove(&target);
            positions.extend(self.entries.get(position).map(|moved| (moved.target(), position)));
        }
        Some(removed)
    }

    fn position(&self, target: Target) -> Option<usize> {
        match &self.positions {
            Some(positions) => positions.get(&target).copied(),
            None => self.entries.iter().position(|entry| entry.target() == target),
        }
    }
}
