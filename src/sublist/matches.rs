//! Everyone who matches one subject: plain subscribers, and queue groups apart from them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use smallvec::SmallVec;

use super::interest::{Interest, name_weight};
use crate::base::ids::{ClientId, ConnAddr, ConnId, EntryKind, LinkId, ShardId, SubId};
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

    /// For an entry of another server.
    #[inline(always)]
    pub fn link(self) -> LinkId {
        LinkId { conn: self.conn, serial: self.sub.generation }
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
    /// Set if the entry stands for the members behind a link.
    pub remote: Option<Arc<RemoteMembers>>,
}

impl Member {
    pub fn new(target: Target, client: ClientId) -> Self {
        Self { target, client, budget: MemberBudget::default(), deny_filter: None, remote: None }
    }
}

#[derive(Debug)]
pub struct RemoteMembers {
    /// How many there are.
    pub weight: u32,
    pub preference: Preference,
    /// The cluster that they are in, if a leaf link leads there.
    pub origin: Option<Arc<[u8]>>,
    pub link: Arc<LinkTraits>,
}

/// A message goes to members of the first of these that has any.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Preference {
    /// In this cluster, on equal terms with this server's own.
    Cluster,
    /// Across a leaf link, of this server or of another in the cluster.
    LeafLink,
    Gateway,
}

/// What a shard needs to know of a link that may be another shard's.
#[derive(Debug, Default)]
pub struct LinkTraits {
    pub is_corelay: bool,
    pub rtt_us: AtomicU32,
    /// Its entries are on their way out of the trie.
    pub has_ended: AtomicBool,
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
    /// This server's own.
    members: &'a [NamedMember],
    remote: &'a [NamedMember],
}

impl<'a> Group<'a> {
    /// The entries of links, by their preference.
    #[inline]
    pub fn remote(self) -> impl ExactSizeIterator<Item = (&'a Member, &'a RemoteMembers)> + Clone {
        self.remote.iter().map(|named| (&named.member, named.member.remote.as_deref().expect("they are sorted so")))
    }

    #[inline]
    pub fn local_count(self) -> usize {
        self.members.len()
    }

    /// Every member on this server once, starting from the one that `random` selects.
    #[inline]
    pub fn members_from(self, random: u32) -> impl Iterator<Item = &'a Member> {
        let (before, after) = self.members.split_at(((u64::from(random) * self.members.len() as u64) >> 32) as usize);
        after.iter().chain(before).map(|named| &named.member)
    }
}

/// The result of matching one subject. Refilling it reuses its memory.
#[derive(Clone, Default)]
pub struct Matches {
    /// Sorted by connection, so subscriptions come first. Links come last, each once.
    plain: SmallVec<[Target; 2]>,
    repeats_a_connection: bool,
    queues: Option<Box<Queues>>,
}

#[derive(Clone, Default)]
struct Queues {
    names: Vec<u8>,
    /// Sorted by name, with this server's own first.
    members: Vec<NamedMember>,
    /// Where each group starts, where its own members end, and where it ends.
    groups: Vec<[usize; 3]>,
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

    /// Splits the plain entries into connections' subscriptions, the entries of all other kinds, and links.
    #[inline(always)]
    pub fn parts(&self) -> [&[Target]; 3] {
        let end_of =
            |entries: &[Target], is_it: fn(&Target) -> bool| entries.iter().rposition(is_it).map_or(0, |at| at + 1);
        let (here, links) = self.plain.split_at(end_of(&self.plain, |target| !target.sub.is_link()));
        let (subscriptions, others) =
            here.split_at(end_of(here, |it| matches!(it.sub.kind(), EntryKind::Subscription)));
        [subscriptions, others, links]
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
        (0..self.group_count()).map(|index| self.group(index))
    }

    #[inline]
    pub fn group(&self, index: usize) -> Group<'_> {
        let Queues { names, members, groups } = self.queues.as_deref().expect("there is such a group");
        let [start, local_end, end] = groups[index];
        let name = &names[members[start].name.clone()];
        Group { name, members: &members[start..local_end], remote: &members[local_end..end] }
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
            self.plain.sort_unstable_by_key(|target| (target.sub.is_link(), target.link()));
            if self.plain.last().is_some_and(|last| last.sub.is_link()) {
                self.plain.dedup_by(|one, other| one.sub.is_link() && one.link() == other.link());
            }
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
        let preference = |named: &NamedMember| named.member.remote.as_ref().map(|remote| remote.preference);
        members.sort_unstable_by(|one, other| name(one).cmp(name(other)).then(preference(one).cmp(&preference(other))));
        let mut start = 0;
        for group in members.chunk_by(|one, other| one.name == other.name || name(one) == name(other)) {
            groups.push([start, start + group.partition_point(|it| preference(it).is_none()), start + group.len()]);
            start += group.len();
        }
    }
}
