//! A stream's consumers, by name and by filter, with the lists of those that need attention. Each is at most once in
//! each list, so a turn's cost follows the consumers that are active.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Bound, Index, IndexMut};

use hashbrown::HashMap;
use slab::Slab;

use super::Consumer;
use crate::store::Nanos;
use crate::subject::{Trie, Walk};

/// A later consumer may reuse it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConsumerId(u32);

struct Member {
    consumer: Consumer,
    is_awake: bool,
    is_stalled: bool,
    is_dirty: bool,
    /// Its entry in the timers, which is at or before its deadline.
    timer: Option<Nanos>,
}

#[derive(Default)]
pub struct Roster {
    members: Slab<Member>,
    /// Those that feed a copy and are in no list.
    hidden: usize,
    by_name: BTreeMap<Box<[u8]>, ConsumerId>,
    unfiltered: Vec<ConsumerId>,
    by_filter: Trie<Vec<ConsumerId>>,
    walk: Walk,
    by_deliver_subject: HashMap<Box<[u8]>, Vec<ConsumerId>>,
    /// Those that may have something to deliver.
    awake: VecDeque<ConsumerId>,
    /// Those that wait for the disk or for a reader to catch up.
    stalled: Vec<ConsumerId>,
    /// Those whose progress the log lacks.
    dirty: Vec<ConsumerId>,
    timers: BTreeSet<(Nanos, ConsumerId)>,
}

impl Index<ConsumerId> for Roster {
    type Output = Consumer;

    #[inline]
    fn index(&self, id: ConsumerId) -> &Consumer {
        &self.members[id.0 as usize].consumer
    }
}

impl IndexMut<ConsumerId> for Roster {
    #[inline]
    fn index_mut(&mut self, id: ConsumerId) -> &mut Consumer {
        &mut self.members[id.0 as usize].consumer
    }
}

impl Roster {
    #[inline]
    pub fn len(&self) -> usize {
        self.members.len()
    }

    #[inline]
    pub fn find(&self, name: &[u8]) -> Option<ConsumerId> {
        self.by_name.get(name).copied()
    }

    pub fn pushing_to(&self, subject: &[u8]) -> Vec<ConsumerId> {
        self.by_deliver_subject.get(subject).cloned().unwrap_or_default()
    }

    /// Sorted by name.
    pub fn ids(&self) -> impl Iterator<Item = ConsumerId> {
        self.by_name.values().copied()
    }

    pub fn listed_len(&self) -> usize {
        self.len() - self.hidden
    }

    /// Those that lists show, from the first whose name sorts after this one.
    pub fn listed_after(&self, name: &[u8]) -> impl Iterator<Item = ConsumerId> + use<'_> {
        let ids = self.by_name.range::<[u8], _>((Bound::Excluded(name), Bound::Unbounded)).map(|(_, &id)| id);
        ids.filter(|&id| !self[id].config.direct)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Consumer> {
        self.members.iter().map(|(_, member)| &member.consumer)
    }

    /// Its name must be new. Its timer fires at once.
    pub fn insert(&mut self, consumer: Consumer) -> ConsumerId {
        let id = ConsumerId(self.members.vacant_key() as u32);
        self.hidden += usize::from(consumer.config.direct);
        self.by_name.insert(consumer.config.name.as_bytes().into(), id);
        if consumer.filter.is_everything() {
            self.unfiltered.push(id);
        }
        for pattern in consumer.filter.patterns() {
            self.by_filter.get_or_insert_with(pattern, Vec::new).push(id);
        }
        if consumer.config.is_push() {
            self.by_deliver_subject.entry(consumer.config.deliver_subject.as_bytes().into()).or_default().push(id);
        }
        self.members.insert(Member { consumer, is_awake: false, is_stalled: false, is_dirty: false, timer: None });
        self.wake_by(id, 0);
        id
    }

    pub fn remove(&mut self, id: ConsumerId) -> Consumer {
        let Member { consumer, timer, .. } = self.members.remove(id.0 as usize);
        self.hidden -= usize::from(consumer.config.direct);
        self.by_name.remove(consumer.config.name.as_bytes());
        let forget = |ids: &mut Vec<ConsumerId>| {
            ids.retain(|&other| other != id);
            !ids.is_empty()
        };
        consumer.filter.patterns().iter().for_each(|pattern| self.by_filter.update(pattern, forget));
        let deliver_subject = consumer.config.deliver_subject.as_bytes();
        if self.by_deliver_subject.get_mut(deliver_subject).is_some_and(|ids| !forget(ids)) {
            self.by_deliver_subject.remove(deliver_subject);
        }
        for ids in [&mut self.unfiltered, &mut self.stalled, &mut self.dirty] {
            forget(ids);
        }
        self.awake.retain(|&other| other != id);
        timer.inspect(|&at| _ = self.timers.remove(&(at, id)));
        consumer
    }

    /// Its name stays, and its id may not.
    pub fn replace(&mut self, id: ConsumerId, consumer: Consumer) -> ConsumerId {
        self.remove(id);
        self.insert(consumer)
    }

    /// Replaces the contents of `ids` with the consumers whose filters match.
    #[inline]
    pub fn matching(&mut self, subject: &[u8], ids: &mut Vec<ConsumerId>) {
        ids.clear();
        if self.unfiltered.len() < self.members.len() {
            let mut filters = 0;
            self.by_filter.for_each_match(subject, &mut self.walk, |more| {
                filters += 1;
                ids.extend_from_slice(more);
            });
            // One consumer's filters may intersect.
            if filters > 1 {
                ids.sort_unstable();
                ids.dedup();
            }
        }
        ids.extend_from_slice(&self.unfiltered);
    }

    #[inline]
    pub fn wake(&mut self, id: ConsumerId) {
        let member = &mut self.members[id.0 as usize];
        if member.consumer.has_work() && !member.is_stalled && !std::mem::replace(&mut member.is_awake, true) {
            self.awake.push_back(id);
        }
    }

    /// Each gets a new one when it next needs it.
    pub fn forget_cursors(&mut self) {
        self.members.iter_mut().for_each(|(_, member)| member.consumer.cursor = None);
    }

    pub fn has_awake(&self) -> bool {
        !self.awake.is_empty()
    }

    pub fn poll_awake(&mut self) -> Option<ConsumerId> {
        self.awake.pop_front().inspect(|id| self.members[id.0 as usize].is_awake = false)
    }

    pub fn stall(&mut self, id: ConsumerId) {
        if !std::mem::replace(&mut self.members[id.0 as usize].is_stalled, true) {
            self.stalled.push(id);
        }
    }

    pub fn wake_stalled(&mut self) {
        for index in 0..self.stalled.len() {
            self.members[self.stalled[index].0 as usize].is_stalled = false;
            self.wake(self.stalled[index]);
        }
        self.stalled.clear();
    }

    #[inline]
    pub fn mark_dirty(&mut self, id: ConsumerId) {
        if !std::mem::replace(&mut self.members[id.0 as usize].is_dirty, true) {
            self.dirty.push(id);
        }
    }

    pub fn has_dirty(&self) -> bool {
        !self.dirty.is_empty()
    }

    pub fn poll_dirty(&mut self) -> Option<ConsumerId> {
        self.dirty.pop().inspect(|id| self.members[id.0 as usize].is_dirty = false)
    }

    /// Makes its timer fire no later than `at`.
    pub fn wake_by(&mut self, id: ConsumerId, at: Nanos) {
        let timer = &mut self.members[id.0 as usize].timer;
        if timer.is_none_or(|set| at < set) {
            timer.replace(at).inspect(|&set| _ = self.timers.remove(&(set, id)));
            self.timers.insert((at, id));
        }
    }

    /// Call when its deadline may have moved earlier.
    pub fn reschedule(&mut self, id: ConsumerId) {
        self[id].deadline().inspect(|&at| self.wake_by(id, at));
    }

    pub fn deadline(&self) -> Option<Nanos> {
        self.timers.first().map(|&(at, _)| at)
    }

    pub fn poll_timer(&mut self, now: Nanos) -> Option<ConsumerId> {
        self.deadline().filter(|&at| at <= now)?;
        self.timers.pop_first().map(|(_, id)| id).inspect(|id| self.members[id.0 as usize].timer = None)
    }
}
