//! The subscribers of one filter. Joining and leaving take constant time, however many there are.

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::route::{Member, Target};

/// Up to here a scan finds a subscriber faster than an index would.
const UNINDEXED_MAX: usize = 16;

pub struct Interest {
    /// Names this filter for as long as it has subscribers.
    pub id: u64,
    /// Names its present subscribers. No two states of any filters share a version.
    pub version: u64,
    pub plain: Roster<Target>,
    pub queued: Option<Box<Roster<QueueEntry>>>,
}

pub struct QueueEntry {
    pub group: Box<[u8]>,
    pub member: Member,
}

impl Interest {
    pub fn new(id: u64) -> Self {
        Self { id, version: id, plain: Roster::default(), queued: None }
    }

    #[inline]
    pub fn queue_entries(&self) -> &[QueueEntry] {
        self.queued.as_ref().map_or(&[], |queued| queued.entries())
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.plain.entries().len() + self.queue_entries().len()
    }

    pub fn remove(&mut self, target: Target) {
        if !self.plain.remove(target)
            && let Some(queued) = &mut self.queued
        {
            queued.remove(target);
        }
    }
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
pub struct Roster<T> {
    entries: SmallVec<[T; 1]>,
    positions: Option<Box<HashMap<Target, usize>>>,
}

impl<T> Default for Roster<T> {
    fn default() -> Self {
        Self { entries: SmallVec::new(), positions: None }
    }
}

impl<T: Listed> Roster<T> {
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

    pub fn get_mut(&mut self, target: Target) -> Option<&mut T> {
        self.position(target).map(|position| &mut self.entries[position])
    }

    fn remove(&mut self, target: Target) -> bool {
        let Some(position) = self.position(target) else { return false };
        self.entries.swap_remove(position);
        if let Some(positions) = &mut self.positions {
            positions.remove(&target);
            positions.extend(self.entries.get(position).map(|moved| (moved.target(), position)));
        }
        true
    }

    fn position(&self, target: Target) -> Option<usize> {
        match &self.positions {
            Some(positions) => positions.get(&target).copied(),
            None => self.entries.iter().position(|entry| entry.target() == target),
        }
    }
}
