//! Everyone who matches one subject: plain subscribers, and queue groups apart from them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use smallvec::SmallVec;

use super::interest::{Interest, name_weight};
use crate::base::ids::{ClientId, ConnAddr, ConnId, EntryKind, ShardId, SubId};
use crate::subject::DenyFilter;

/// An entry of the trie, as any shard can name it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Target {
    pub conn: ConnAddr,
    pub sub: SubId,
}

// Cached matches are arrays of these, so their size decides how many fit in a cache line.
const _: () = assert!(size_of::<Target>() == 12);

impl Target {
    /// For an import or [`SubId::RESPONSES`], which belong to no shard. Such an entry sorts behind the streams.
    pub fn of_account(sub: SubId) -> Self {
        Self { conn: ConnAddr::new(ShardId(0), ConnId::of_stream(u16::MAX)), sub }
    }
}

/// A subscription in a queue group.
#[derive(Debug, Clone)]
pub struct Member {
    pub target: Target,
    pub client: ClientId,
    pub budget: MemberBudget,
    /// What its permissions keep from it, which must go to another member.
    pub deny_filter: Option<Arc<DenyFilter>>,
}

/// How many more messages may be sent to a queue member, from all shards together. The default has no limit.
///
/// The member's own shard enforces its count; this only keeps other shards from sending what it would turn away.
#[derive(Debug, Clone, Default)]
pub struct MemberBudget(Option<Arc<AtomicU32>>);

impl MemberBudget {
    pub fn of(messages: u32) -> Self {
        Self(Some(Arc::new(AtomicU32::new(messages))))
    }

    pub fn has_any(&self) -> bool {
        self.0.as_ref().is_none_or(|left| left.load(Ordering::Relaxed) > 0)
    }

    /// Takes one message from the budget, if any is left.
    #[inline]
    pub fn claim(&self) -> bool {
        let take =
            |left: &Arc<AtomicU32>| left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| n.checked_sub(1));
        self.0.as_ref().is_none_or(|left| take(left).is_ok())
    }
}

/// The matching members that share a queue name, whichever filters they subscribed to.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    pub name: &'a [u8],
    members: &'a [NamedMember],
}

impl<'a> Group<'a> {
    /// Every member once, starting from the one that `random` selects.
    #[inline]
    pub fn members_from(self, random: u32) -> impl Iterator<Item = &'a Member> {
        let (before, after) = self.members.split_at(((u64::from(random) * self.members.len() as u64) >> 32) as usize);
        after.iter().chain(before).map(|named| &named.member)
    }
}

/// The result of matching one subject. Refilling it reuses its memory.
#[derive(Clone, Default)]
pub struct Matches {
    /// Sorted by connection, so subscriptions come first.
    plain: SmallVec<[Target; 2]>,
    repeats_a_connection: bool,
    queues: Option<Box<Queues>>,
}

#[derive(Clone, Default)]
struct Queues {
    names: Vec<u8>,
    /// Sorted by name.
    members: Vec<NamedMember>,
    groups: Vec<Range<usize>>,
}

#[derive(Clone)]
struct NamedMember {
    name: Range<usize>,
    member: Member,
}

impl Matches {
    #[inline]
    pub fn plain(&self) -> &[Target] {
        &self.plain
    }

    /// Splits the plain entries into connections' subscriptions and the entries of all other kinds.
    #[inline(always)]
    pub fn subscriptions_and_others(&self) -> (&[Target], &[Target]) {
        let last = self.plain.iter().rposition(|target| matches!(target.sub.kind(), EntryKind::Subscription));
        self.plain.split_at(last.map_or(0, |last| last + 1))
    }

    /// The entry that matches, if there is just one and it is in no queue group.
    #[inline(always)]
    pub fn only(&self) -> Option<Target> {
        if let [only] = *self.plain { Some(only).filter(|_| self.group_count() == 0) } else { None }
    }

    /// Whether any connection has more than one of the plain subscriptions.
    #[inline]
    pub fn repeats_a_connection(&self) -> bool {
        self.repeats_a_connection
    }

    #[inline]
    pub fn group_count(&self) -> usize {
        self.queues.as_ref().map_or(0, |queues| queues.groups.len())
    }

    #[inline]
    pub fn groups(&self) -> impl Iterator<Item = Group<'_>> {
        self.queues.iter().flat_map(|queues| {
            queues.groups.iter().map(|range| {
                let members = &queues.members[range.clone()];
                Group { name: &queues.names[members[0].name.clone()], members }
            })
        })
    }

    /// The size of the result, in subscribers.
    pub(super) fn weight(&self) -> usize {
        self.plain.len() + self.queues.as_ref().map_or(0, |queues| queues.members.len() + name_weight(&queues.names))
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.plain.clear();
        if let Some(queues) = &mut self.queues {
            queues.names.clear();
            queues.members.clear();
            queues.groups.clear();
        }
    }

    #[inline(always)]
    pub(super) fn add(&mut self, interest: &Interest) {
        match interest.plain.entries() {
            [only] => self.plain.push(*only),
            several => self.plain.extend_from_slice(several),
        }
        if !interest.queue_entries().is_empty() {
            self.add_members(interest);
        }
    }

    fn add_members(&mut self, interest: &Interest) {
        let queues = self.queues.get_or_insert_default();
        let mut name = 0..0;
        for entry in interest.queue_entries() {
            if queues.names[name.clone()] != *entry.group {
                name = queues.names.len()..queues.names.len() + entry.group.len();
                queues.names.extend_from_slice(&entry.group);
            }
            queues.members.push(NamedMember { name: name.clone(), member: entry.member.clone() });
        }
    }

    /// Sorts what was added. It needs no lock, so it is apart from `add`.
    #[inline(always)]
    pub(super) fn finish(&mut self) {
        self.repeats_a_connection = self.plain.len() > 1 && {
            self.plain.sort_unstable_by_key(|target| target.conn);
            self.plain.windows(2).any(|pair| pair[0].conn == pair[1].conn)
        };
        if let Some(queues) = &mut self.queues {
            queues.sort_into_groups();
        }
    }
}

impl Queues {
    fn sort_into_groups(&mut self) {
        let Self { names, members, groups } = self;
        let name = |named: &NamedMember| &names[named.name.clone()];
        members.sort_unstable_by(|one, other| name(one).cmp(name(other)));
        let mut start = 0;
        for group in members.chunk_by(|one, other| one.name == other.name || name(one) == name(other)) {
            groups.push(start..start + group.len());
            start += group.len();
        }
    }
}
