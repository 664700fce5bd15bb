//! A stream's consumers, by name and by filter, with the lists of those that need attention. A turn's cost follows the
//! consumers that are active, and adding or removing one does not pass over the others.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Bound, Index, IndexMut};

use hashbrown::HashMap;
use slab::Slab;

use super::Consumer;
use super::filter_index::FilterIndex;
use crate::base::ids::StreamSeq;
use crate::base::time::SteadyTime;
use crate::jetstream::api::response::Page;
use crate::jetstream::api::{ConsumerConfig, Siblings};
use crate::store::Filter;

/// A later consumer may reuse it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConsumerId(u32);

impl ConsumerId {
    const MIN: Self = Self(0);
    const MAX: Self = Self(u32::MAX);
}

struct Member {
    consumer: Consumer,
    /// It feeds a mirror or a source, and counts against no limit on consumers.
    is_exempt: bool,
    is_awake: bool,
    is_stalled: bool,
    is_dirty: bool,
    /// Its entry in the timers, which is at or before its deadline.
    timer: Option<SteadyTime>,
}

#[derive(Default)]
pub struct ConsumerTable {
    members: Slab<Member>,
    /// Those that feed a copy and are in no list.
    hidden: usize,
    exempt: usize,
    in_memory: usize,
    by_name: BTreeMap<Box<[u8]>, ConsumerId>,
    by_filter: FilterIndex,
    by_deliver_subject: HashMap<Box<[u8]>, BTreeSet<ConsumerId>>,
    /// Unsettled messages that their consumer's filter does not match, because it has changed since their delivery.
    strays: BTreeSet<(StreamSeq, ConsumerId)>,
    /// How many consumers the last page of a list reached, and the last of them, so that the next need not count again.
    page_end: Cell<Option<(usize, ConsumerId)>>,
    /// Those that may have something to deliver. An entry of this list or the next two counts only while its member's
    /// flag is set, so a removal leaves them alone.
    awake: VecDeque<ConsumerId>,
    /// Those that wait for the disk or for a reader to catch up.
    stalled: Vec<ConsumerId>,
    /// Those whose progress the log lacks.
    dirty: Vec<ConsumerId>,
    timers: BTreeSet<(SteadyTime, ConsumerId)>,
}

impl Index<ConsumerId> for ConsumerTable {
    type Output = Consumer;

    #[inline]
    fn index(&self, id: ConsumerId) -> &Consumer {
        &self.members[id.0 as usize].consumer
    }
}

impl IndexMut<ConsumerId> for ConsumerTable {
    #[inline]
    fn index_mut(&mut self, id: ConsumerId) -> &mut Consumer {
        &mut self.members[id.0 as usize].consumer
    }
}

impl ConsumerTable {
    #[inline]
    pub fn len(&self) -> usize {
        self.members.len()
    }

    #[inline]
    pub fn find(&self, name: &[u8]) -> Option<ConsumerId> {
        self.by_name.get(name).copied()
    }

    pub fn pushing_to(&self, subject: &[u8]) -> Vec<ConsumerId> {
        self.by_deliver_subject.get(subject).into_iter().flatten().copied().collect()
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

    /// The consumers of one page of a list. Reading all pages in order passes over the consumers once.
    pub fn page(&self, page: Page) -> Vec<ConsumerId> {
        let known = self.page_end.get().filter(|&(count, _)| count <= page.offset);
        let (passed, last_name) = known.map_or((0, ""), |(count, last)| (count, &self[last].config.name));
        let rest = Page { offset: page.offset - passed, ..page };
        let ids: Vec<_> = rest.select(self.listed_after(last_name.as_bytes())).collect();
        self.page_end.set(ids.last().map(|&last| (page.offset + ids.len(), last)));
        ids
    }

    pub fn has_any_in_memory(&self) -> bool {
        self.in_memory > 0
    }

    /// What a consumer with this config would join. One that claims to feed a copy is held to the exempt ones too.
    pub fn siblings_of(&self, config: &ConsumerConfig, checks_overlap: bool) -> Siblings<'_> {
        let namesake = self.find(config.name.as_bytes());
        let counts_exempt = config.feeds_a_copy();
        let is_rival =
            |id: ConsumerId| Some(id) != namesake && (counts_exempt || !self.members[id.0 as usize].is_exempt);
        Siblings {
            namesake: namesake.map(|id| &self[id].config),
            count: if counts_exempt { self.len() } else { self.len() - self.exempt },
            overlaps: checks_overlap && self.by_filter.any_overlap(&Filter::new(config.filters()), is_rival),
        }
    }

    /// For a consumer that a client has made, whatever its config claims.
    pub fn revoke_exemption(&mut self, id: ConsumerId) {
        self.exempt -= usize::from(std::mem::take(&mut self.members[id.0 as usize].is_exempt));
    }

    pub fn iter(&self) -> impl Iterator<Item = &Consumer> {
        self.members.iter().map(|(_, member)| &member.consumer)
    }

    /// Its name must be new. Its timer fires at once.
    pub fn insert(&mut self, consumer: Consumer) -> ConsumerId {
        let id = ConsumerId(self.members.vacant_key() as u32);
        let is_exempt = consumer.config.feeds_a_copy();
        self.exempt += usize::from(is_exempt);
        self.hidden += usize::from(consumer.config.direct);
        self.in_memory += usize::from(consumer.config.mem_storage);
        self.by_name.insert(consumer.config.name.as_bytes().into(), id);
        self.page_end.set(None);
        let member = Member { consumer, is_exempt, is_awake: false, is_stalled: false, is_dirty: false, timer: None };
        self.members.insert(member);
        self.index(id);
        id
    }

    pub fn remove(&mut self, id: ConsumerId) -> Consumer {
        self.unindex(id);
        let Member { consumer, is_exempt, timer, .. } = self.members.remove(id.0 as usize);
        self.exempt -= usize::from(is_exempt);
        self.hidden -= usize::from(consumer.config.direct);
        self.in_memory -= usize::from(consumer.config.mem_storage);
        self.by_name.remove(consumer.config.name.as_bytes());
        self.page_end.set(None);
        if consumer.progress.first_open_from(StreamSeq::NONE).is_some() {
            self.strays.retain(|&(_, other)| other != id);
        }
        if let Some(at) = timer {
            self.timers.remove(&(at, id));
        }
        consumer
    }

    /// For an update, which changes neither its name nor its kind. Its timer fires at once.
    pub fn replace(&mut self, id: ConsumerId, consumer: Consumer) {
        self.unindex(id);
        self[id] = consumer;
        self.index(id);
    }

    fn index(&mut self, id: ConsumerId) {
        let Consumer { config, filter, .. } = &self.members[id.0 as usize].consumer;
        self.by_filter.insert(id, filter);
        if config.is_push() {
            self.by_deliver_subject.entry(config.deliver_subject.as_bytes().into()).or_default().insert(id);
        }
        self.wake_by(id, SteadyTime::ZERO);
    }

    fn unindex(&mut self, id: ConsumerId) {
        let Consumer { config, filter, .. } = &self.members[id.0 as usize].consumer;
        self.by_filter.remove(id, filter);
        if let Some(ids) = self.by_deliver_subject.get_mut(config.deliver_subject.as_bytes()) {
            ids.remove(&id);
            if ids.is_empty() {
                self.by_deliver_subject.remove(config.deliver_subject.as_bytes());
            }
        }
    }

    /// Replaces the contents of `ids` with the consumers whose filters match.
    #[inline]
    pub fn matching(&mut self, subject: &[u8], ids: &mut Vec<ConsumerId>) {
        self.by_filter.matching(subject, ids);
    }

    /// The first consumer whose filter matches and that `accepts` holds for.
    #[inline]
    pub fn find_matching(&mut self, subject: &[u8], mut accepts: impl FnMut(&Consumer) -> bool) -> Option<ConsumerId> {
        self.by_filter.find(subject, |id| accepts(&self.members[id.0 as usize].consumer))
    }

    pub fn add_stray(&mut self, id: ConsumerId, seq: StreamSeq) {
        self.strays.insert((seq, id));
    }

    #[inline]
    pub fn forget_stray(&mut self, id: ConsumerId, seq: StreamSeq) {
        if !self.strays.is_empty() {
            self.strays.remove(&(seq, id));
        }
    }

    pub fn forget_strays_before(&mut self, seq: StreamSeq) {
        self.strays = self.strays.split_off(&(seq, ConsumerId::MIN));
    }

    /// Adds to `ids` the consumers that may have this message unsettled outside their filter, and forgets that they do.
    #[inline]
    pub fn take_strays(&mut self, seq: StreamSeq, ids: &mut Vec<ConsumerId>) {
        if self.strays.is_empty() {
            return;
        }
        while let Some(&(_, id)) = self.strays.range((seq, ConsumerId::MIN)..=(seq, ConsumerId::MAX)).next() {
            self.strays.remove(&(seq, id));
            if self.members.contains(id.0 as usize) {
                ids.push(id);
            }
        }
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
        let mut ids = std::iter::from_fn(|| self.awake.pop_front());
        ids.find(|id| self.members.get_mut(id.0 as usize).is_some_and(|member| std::mem::take(&mut member.is_awake)))
    }

    pub fn stall(&mut self, id: ConsumerId) {
        if !std::mem::replace(&mut self.members[id.0 as usize].is_stalled, true) {
            self.stalled.push(id);
        }
    }

    pub fn wake_stalled(&mut self) {
        for index in 0..self.stalled.len() {
            let id = self.stalled[index];
            if self.members.get_mut(id.0 as usize).is_some_and(|member| std::mem::take(&mut member.is_stalled)) {
                self.wake(id);
            }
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
        let mut ids = std::iter::from_fn(|| self.dirty.pop());
        ids.find(|id| self.members.get_mut(id.0 as usize).is_some_and(|member| std::mem::take(&mut member.is_dirty)))
    }

    /// Makes its timer fire no later than `at`.
    pub fn wake_by(&mut self, id: ConsumerId, at: SteadyTime) {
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

    pub fn deadline(&self) -> Option<SteadyTime> {
        self.timers.first().map(|&(at, _)| at)
    }

    pub fn poll_timer(&mut self, now: SteadyTime) -> Option<ConsumerId> {
        self.deadline().filter(|&at| at <= now)?;
        self.timers.pop_first().map(|(_, id)| id).inspect(|id| self.members[id.0 as usize].timer = None)
    }
}
