//! The part of the walk that visits queue groups and decides which links a message crosses. It crosses each once.
//!
//! A queue group's message goes to one of its members in this cluster, all alike. If there is none it crosses a leaf
//! link, and failing that the nearest gateway. The link's frame names the groups that the other server must serve.
//!
//! A message whose member has just gone is offered to the group a **second time**. The plain subscribers behind a link
//! must not get it again then. corelay can be told so, and nats-server is chosen only if it has no such subscriber.

use std::sync::atomic::Ordering::Relaxed;

use super::Dispatcher;
use super::walk::{Exclusion, Visitor};
use crate::base::ids::{EntryKind, Via};
use crate::protocol::link::Forwarding;
use crate::rings::{Envelope, OriginKind};
use crate::shard::work::MATCH_ENTRY;
use crate::subject::filter_matches;
use crate::sublist::{Group, Matches, Member, Preference, RemoteMembers, Target};

/// Begins the reply subjects that stand in for those of other accounts, here and in nats-server.
pub const SERVICE_REPLY_PREFIX: &[u8] = b"_R_.";

/// A link that is to serve one of the groups that match.
#[derive(Clone, Copy)]
pub struct Assignment {
    link: Target,
    group_index: usize,
    is_for_groups_only: bool,
}

fn via_of(target: Target) -> Via {
    if let EntryKind::Link(via) = target.sub.kind() { via } else { Via::Local }
}

/// Whether a message that came over one kind of link may leave over another. Servers of a cluster, and clusters, each
/// have a link to every other, so a message takes one hop among them. Each server of a leaf cluster has its own copy
/// from the hub.
#[inline]
pub fn may_pass(from: Via, to: Via, subject: &[u8]) -> bool {
    match (from, to) {
        (Via::Route, Via::Route | Via::Gateway) | (Via::Gateway, Via::Gateway) | (Via::Hub, Via::Route) => false,
        (Via::Route, Via::Hub) => subject.starts_with(SERVICE_REPLY_PREFIX),
        _ => true,
    }
}

/// What the broker forwards must not arrive as a request to another server's API, which would take it for a client's.
/// Every server of a cluster makes its own copies for imports of streams.
pub(super) fn may_carry(Envelope { origin, destination, .. }: &Envelope<'_>, to: Via) -> bool {
    let is_api_request = || [&b"$JS.API.>"[..], b"$JS.*.API.>"].iter().any(|api| filter_matches(api, destination));
    !(origin.kind.is_forwarded() && destination.starts_with(b"$JS.") && is_api_request())
        && (origin.kind != OriginKind::StreamImport || to.is_leaf_link())
}

fn may_cross(envelope: &Envelope<'_>, link: Target) -> bool {
    let (origin, to) = (&envelope.origin, via_of(link));
    let is_echo = link.conn == origin.conn && !envelope.leaf_origin.is_empty();
    !is_echo && may_pass(origin.via, to, envelope.destination) && may_carry(envelope, to)
}

/// Whether the members behind a link may have the message, if a way leads there.
fn may_have(envelope: &Envelope<'_>, member: &Member, remote: &RemoteMembers) -> bool {
    !remote.link.has_ended.load(Relaxed)
        && remote.origin.as_deref() != Some(envelope.leaf_origin)
        && Exclusion::of_member(envelope, member).is_none()
}

impl Dispatcher {
    /// Returns whether anybody heard. With `keeps_served`, it notes the groups that links serve, for the imports to skip.
    #[inline(never)]
    pub(super) fn visit_groups_and_links(
        &mut self,
        matches: &Matches,
        envelope: &Envelope<'_>,
        keeps_served: bool,
        visitor: &mut impl Visitor,
    ) -> bool {
        let ([.., links], mut is_heard) = (matches.parts(), false);
        for (index, group) in matches.groups().enumerate().filter(|(_, group)| envelope.is_for_group(group.name)) {
            is_heard |= match group.remote().len() {
                0 => visitor.group(self, group, envelope),
                _ => self.visit_shared_group((index, group), links, envelope, visitor),
            };
        }
        if links.is_empty() && self.assignments.is_empty() {
            return is_heard;
        }
        let mut assignments = std::mem::take(&mut self.assignments);
        assignments.sort_unstable_by_key(|it| (it.link.link(), it.group_index));
        let plain = if envelope.is_for_groups_only() { &[] } else { links };
        let (mut plain, mut groups) = (plain.iter().filter(|&&it| may_cross(envelope, it)).peekable(), Vec::new());
        let mut assigned = assignments.chunk_by(|one, other| one.link.link() == other.link.link()).peekable();
        if !assignments.is_empty() {
            groups = self.connections.buffers.take_vec();
        }
        let next = |plain: Option<&&Target>, assigned: Option<&&[Assignment]>| {
            plain.map(|&&it| it).into_iter().chain(assigned.map(|it| it[0].link)).min_by_key(|it| it.link())
        };
        while let Some(link) = next(plain.peek(), assigned.peek()) {
            plain.next_if(|it| it.link() == link.link());
            let its = assigned.next_if(|it| it[0].link.link() == link.link()).unwrap_or_default();
            groups.clear();
            for name in its.iter().map(|it| matches.group(it.group_index).name) {
                groups.extend(name.iter().chain(b" "));
            }
            if keeps_served {
                self.pending_imports.note_served(&groups);
            }
            let is_for_groups_only = its.iter().any(|it| it.is_for_groups_only);
            let forwarding =
                Forwarding { origin: envelope.leaf_origin, groups: groups.trim_ascii_end(), is_for_groups_only };
            is_heard |= visitor.link(self, link, forwarding, envelope);
        }
        if !assignments.is_empty() {
            self.connections.buffers.give_vec(groups);
        }
        assignments.clear();
        self.assignments = assignments;
        is_heard
    }

    /// Visits a group that has members on other servers, or assigns it to a link. `links` have plain subscribers.
    fn visit_shared_group(
        &mut self,
        (group_index, group): (usize, Group<'_>),
        links: &[Target],
        envelope: &Envelope<'_>,
        visitor: &mut impl Visitor,
    ) -> bool {
        let (is_second_offer, is_from_route) = (envelope.is_for_groups_only(), envelope.origin.via == Via::Route);
        let takes_second_offer = |member: &Member, remote: &RemoteMembers| {
            remote.link.is_corelay || links.binary_search_by_key(&member.target.link(), |it| it.link()).is_err()
        };
        let is_open = |member: &Member, remote: &RemoteMembers| match via_of(member.target) {
            Via::Local => !envelope.has_left_account && !is_second_offer,
            _ => may_cross(envelope, member.target) && (!is_second_offer || takes_second_offer(member, remote)),
        };
        let mut chosen = self.draw(group, envelope, Preference::Cluster, group.local_count(), is_open);
        if chosen.is_none() && group.local_count() > 0 && visitor.group(self, group, envelope) {
            return true;
        }
        for preference in [Preference::Cluster, Preference::LeafLink] {
            chosen = chosen.or_else(|| self.draw(group, envelope, preference, 0, is_open));
        }
        let chosen = chosen.or_else(|| {
            let gateways = group.remote().filter(|(_, remote)| remote.preference == Preference::Gateway);
            let open =
                gateways.filter(|&(member, remote)| is_open(member, remote) && may_have(envelope, member, remote));
            open.min_by_key(|(_, remote)| remote.link.rtt_us.load(Relaxed))
        });
        // The server that chose this one did not know that its last member had gone.
        let goes_back = chosen.is_none() && is_from_route && !is_second_offer && !envelope.has_left_account;
        let is_route = |member: &Member, remote: &RemoteMembers| {
            // While members here may only not have this message, nats-server could send it back for ever.
            let will_end = remote.link.is_corelay || group.local_count() == 0;
            via_of(member.target) == Via::Route && will_end && takes_second_offer(member, remote)
        };
        let chosen = if goes_back { self.draw(group, envelope, Preference::Cluster, 0, is_route) } else { chosen };
        if let Some((member, remote)) = chosen.filter(|(member, _)| via_of(member.target) != Via::Local) {
            let is_for_groups_only = (is_second_offer || goes_back) && remote.link.is_corelay;
            self.assignments.push(Assignment { link: member.target, group_index, is_for_groups_only });
        }
        false
    }

    /// Picks one of the group's entries with this preference, by their weights. Returns `None` if there is none, or if
    /// the lot falls to one of `local_count` members here.
    fn draw<'a>(
        &mut self,
        group: Group<'a>,
        envelope: &Envelope<'_>,
        preference: Preference,
        local_count: usize,
        is_open: impl Fn(&Member, &RemoteMembers) -> bool,
    ) -> Option<(&'a Member, &'a RemoteMembers)> {
        let (mut total, mut chosen) = (local_count as u64, None);
        for (member, remote) in group.remote().take_while(|(_, remote)| remote.preference <= preference) {
            self.connections.work.add(MATCH_ENTRY);
            if remote.preference == preference && is_open(member, remote) && may_have(envelope, member, remote) {
                total += u64::from(remote.weight);
                if self.rng.u64(..total) < remote.weight.into() {
                    chosen = Some((member, remote));
                }
            }
        }
        chosen
    }
}
