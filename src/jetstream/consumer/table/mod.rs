//! A stream's consumers, by name and by filter, with the schedule of those that need attention. A turn's cost follows the
//! consumers that are active, and adding or removing one does not pass over the others.

mod events;
mod filter_index;
mod schedule;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Deref, DerefMut, Index, IndexMut};

use hashbrown::HashMap;
use slab::Slab;

use self::filter_index::FilterIndex;
use self::schedule::Schedule;
use super::Consumer;
use super::cursor::CursorRebuild;
use crate::base::ids::StreamSeq;
use crate::base::time::SteadyTime;
use crate::jetstream::api::response::Page;
use crate::jetstream::api::{ConsumerConfig, ExistingConsumers};
use crate::store::Filter;

/// A consumer's place in its table. A later consumer may reuse it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConsumerId(u32);

impl ConsumerId {
    const MIN: Self = Self(0);
    const MAX: Self = Self(u32::MAX);

    #[inline]
    fn index(self) -> usize {
        self.0 as usize
    }
}

struct Member {
    consumer: Consumer,
    /// The consumer feeds a mirror or a source, and counts against no limit on consumers.
    is_exempt: bool,
}

#[derive(Default)]
pub struct ConsumerTable {
    members: Slab<Member>,
    /// How many consumers are `direct`, and so in no list of the API.
    hidden_count: usize,
    exempt_count: usize,
    in_memory_count: usize,
    by_name: BTreeMap<Box<[u8]>, ConsumerId>,
    by_filter: FilterIndex,
    by_deliver_subject: HashMap<Box<[u8]>, BTreeSet<ConsumerId>>,
    /// Unsettled messages that their consumer's filter does not match, because it has changed since their delivery.
    outside_filter: BTreeSet<(StreamSeq, ConsumerId)>,
    /// How many consumers the last page of a list reached, and the last of them, so that the next need not count again.
    page_end: Cell<Option<(usize, ConsumerId)>>,
    schedule: Schedule,
    /// The one consumer that is getting a new cursor.
    rebuild: Option<Box<(ConsumerId, CursorRebuild)>>,
    /// Room for the consumers that a removal concerns.
    scratch: Vec<ConsumerId>,
}

/// A table, with the right to add, replace and remove its consumers. A stream's state has that right, since it must log
/// each such change, and lends others only the [`ConsumerTable`].
#[derive(Default)]
pub struct OwnedConsumerTable(ConsumerTable);

impl OwnedConsumerTable {
    /// Adds a consumer, or puts it in the place of the one that has its name and kind. Its timer fires at once.
    pub fn put(&mut self, consumer: Consumer) -> ConsumerId {
        let Some(id) = self.find(consumer.name().as_bytes()) else { return self.0.insert(consumer) };
        self.0.replace(id, consumer);
        id
    }

    pub fn remove(&mut self, id: ConsumerId) -> Consumer {
        self.0.remove(id)
    }
}

impl Deref for OwnedConsumerTable {
    type Target = ConsumerTable;

    #[inline]
    fn deref(&self) -> &ConsumerTable {
        &self.0
    }
}

impl DerefMut for OwnedConsumerTable {
    #[inline]
    fn deref_mut(&mut self) -> &mut ConsumerTable {
        &mut self.0
    }
}

impl Index<ConsumerId> for ConsumerTable {
    type Output = Consumer;

    #[inline]
    fn index(&self, id: ConsumerId) -> &Consumer {
        &self.members[id.index()].consumer
    }
}

impl IndexMut<ConsumerId> for ConsumerTable {
    #[inline]
    fn index_mut(&mut self, id: ConsumerId) -> &mut Consumer {
        &mut self.members[id.index()].consumer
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

    /// The push consumers with this deliver subject.
    pub fn pushing_to(&self, subject: &[u8]) -> Vec<ConsumerId> {
        self.by_deliver_subject.get(subject).into_iter().flatten().copied().collect()
    }

    /// All the consumers, sorted by name.
    pub fn ids(&self) -> impl Iterator<Item = ConsumerId> {
        self.by_name.values().copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Consumer> {
        self.members.iter().map(|(_, member)| &member.consumer)
    }

    /// How many consumers the API's lists show.
    pub fn listed_len(&self) -> usize {
        self.len() - self.hidden_count
    }

    /// The consumers that lists show, from the first whose name sorts after this one.
    pub fn listed_after(&self, name: &[u8]) -> impl Iterator<Item = ConsumerId> + use<'_> {
        let ids = self.by_name.range::<[u8], _>((Bound::Excluded(name), Bound::Unbounded)).map(|(_, &id)| id);
        ids.filter(|&id| !self[id].config.direct)
    }

    /// The consumers of one page of a list. Reading all pages in order passes over the consumers once.
    pub fn page(&self, page: Page) -> Vec<ConsumerId> {
        let known = self.page_end.get().filter(|&(count, _)| count <= page.offset);
        let (passed, last_name) = known.map_or((0, ""), |(count, last)| (count, self[last].name()));
        let rest = Page { offset: page.offset - passed, ..page };
        let ids: Vec<_> = rest.select(self.listed_after(last_name.as_bytes())).collect();
        self.page_end.set(ids.last().map(|&last| (page.offset + ids.len(), last)));
        ids
    }

    pub fn has_any_in_memory(&self) -> bool {
        self.in_memory_count > 0
    }

    /// What a consumer with this config would join. One that claims to feed a mirror or a source is checked against the
    /// exempt consumers too.
    pub fn siblings_of(&self, config: &ConsumerConfig, checks_overlap: bool) -> ExistingConsumers<'_> {
        let same_name = self.find(config.name.as_bytes());
        let counts_exempt = config.feeds_a_copy();
        let is_other = |id: ConsumerId| Some(id) != same_name && (counts_exempt || !self.members[id.index()].is_exempt);
        ExistingConsumers {
            same_name: same_name.map(|id| &self[id].config),
            count: if counts_exempt { self.len() } else { self.len() - self.exempt_count },
            overlaps: checks_overlap && self.by_filter.any_overlap(&Filter::new(config.filters()), is_other),
        }
    }

    /// Makes a consumer that a client has created count against the limits, whatever its config claims.
    pub fn revoke_exemption(&mut self, id: ConsumerId) {
        self.exempt_count -= usize::from(std::mem::take(&mut self.members[id.index()].is_exempt));
    }

    /// The consumer's name must be new. Its timer fires at once.
    pub(super) fn insert(&mut self, consumer: Consumer) -> ConsumerId {
        let id = ConsumerId(self.members.vacant_key() as u32);
        let is_exempt = consumer.config.feeds_a_copy();
        self.exempt_count += usize::from(is_exempt);
        self.hidden_count += usize::from(consumer.config.direct);
        self.in_memory_count += usize::from(consumer.config.mem_storage);
        self.by_name.insert(consumer.name().as_bytes().into(), id);
        self.page_end.set(None);
        self.members.insert(Member { consumer, is_exempt });
        self.schedule.insert(id);
        self.add_to_indexes(id);
        id
    }

    pub(super) fn remove(&mut self, id: ConsumerId) -> Consumer {
        self.remove_from_indexes(id);
        let Member { consumer, is_exempt } = self.members.remove(id.index());
        self.exempt_count -= usize::from(is_exempt);
        self.hidden_count -= usize::from(consumer.config.direct);
        self.in_memory_count -= usize::from(consumer.config.mem_storage);
        self.by_name.remove(consumer.name().as_bytes());
        self.page_end.set(None);
        if consumer.progress.first_open_from(StreamSeq::NONE).is_some() {
            self.outside_filter.retain(|&(_, other)| other != id);
        }
        self.schedule.remove(id);
        consumer
    }

    /// Puts an updated consumer, of the same name and kind, in the place of the old one. Its timer fires at once.
    pub(super) fn replace(&mut self, id: ConsumerId, consumer: Consumer) {
        self.remove_from_indexes(id);
        self[id] = consumer;
        self.add_to_indexes(id);
    }

    fn add_to_indexes(&mut self, id: ConsumerId) {
        let Consumer { config, filter, .. } = &self.members[id.index()].consumer;
        self.by_filter.insert(id, filter);
        if config.is_push() {
            self.by_deliver_subject.entry(config.deliver_subject.as_bytes().into()).or_default().insert(id);
        }
        self.schedule.set_timer(id, SteadyTime::ZERO);
    }

    fn remove_from_indexes(&mut self, id: ConsumerId) {
        let Consumer { config, filter, .. } = &self.members[id.index()].consumer;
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
        self.by_filter.find(subject, |id| accepts(&self.members[id.index()].consumer))
    }

    /// Queues a consumer to be served, unless it has no reader and no dead letters, or is stalled.
    #[inline]
    pub fn wake(&mut self, id: ConsumerId) {
        if self[id].has_work() {
            self.schedule.wake(id);
        }
    }

    pub fn has_awake(&self) -> bool {
        self.schedule.has_awake()
    }

    /// The consumer that has waited longest to be served.
    pub fn poll_awake(&mut self) -> Option<ConsumerId> {
        self.schedule.poll_awake()
    }

    /// Sets aside a consumer that waits for the disk or for its reader, until [`ConsumerTable::wake_stalled`].
    pub fn stall(&mut self, id: ConsumerId) {
        self.schedule.stall(id);
    }

    pub fn wake_stalled(&mut self) {
        self.schedule.wake_stalled(|id| self.members[id.index()].consumer.has_work());
    }

    pub fn has_dirty(&self) -> bool {
        self.schedule.has_dirty()
    }

    /// A consumer whose progress the log lacks.
    pub fn poll_dirty(&mut self) -> Option<ConsumerId> {
        self.schedule.poll_dirty()
    }

    /// Makes a consumer's timer fire no later than `at`.
    pub fn set_timer(&mut self, id: ConsumerId, at: SteadyTime) {
        self.schedule.set_timer(id, at);
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        self.schedule.deadline()
    }

    /// A consumer whose timer has fired, for [`Consumer::handle_timeout`].
    pub fn poll_timer(&mut self, now: SteadyTime) -> Option<ConsumerId> {
        self.schedule.poll_timer(now)
    }
}
