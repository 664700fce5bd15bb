//! Carries out the operations in one read from a link, until they end or the link has had its turn.

use std::ops::ControlFlow;
use std::sync::Arc;

use smallvec::SmallVec;
use tracing::{debug, error};

use super::interest::ENTRIES_MAX;
use super::outbound::ACK_PREFIX;
use super::{Link, Stage};
use crate::accounts::Mapped;
use crate::base::ids::{AccountId, ConnId, EntryKind, Via};
use crate::base::short_bytes;
use crate::cluster::{LinkKind, LinkRefusal};
use crate::jetstream::Engine;
use crate::metrics::Volume;
use crate::protocol::link::{Forwarding, Interest, LinkHandler, LinkMessage, LinkOp, ReplyRoute};
use crate::protocol::{Message, PONG, ProtocolError, Run};
use crate::rings::{Envelope, GroupFilter, Origin, OriginKind};
use crate::shard::conn::Pause;
use crate::shard::conn::connections::Connections;
use crate::shard::dispatch::{Backpressure, Deliver, Dispatcher, Screened, TraceReport, bind_requester};
use crate::shard::peer::protocol_trace;
use crate::shard::work::{TRIE_WRITE, WorkBudget};
use crate::subject::is_valid_filter;
use crate::sublist::announced::key_of;
use crate::sublist::{Resolver, Target};

/// The changes of interest that are written to the trie under one lock.
const INTEREST_BATCH_MAX: usize = 32;
/// What one change costs, with the link's own table and the count for other links.
const INTEREST_WORK: usize = 3 * TRIE_WRITE;
/// A cluster's name, as an origin.
pub const ORIGIN_BYTES_MAX: usize = 1024;
/// An ack subject has this many dots before the stored subject at least.
const ACK_DOTS_MIN: usize = 8;

/// Whether a subject may have a meaning for servers. `_INBOX` has none.
#[inline(always)]
fn may_be_special(subject: &[u8]) -> bool {
    matches!(subject, [b'$', ..] | [b'_', b'G', ..])
}

/// Splits a delivery's reply into its ack subject and the subject that the message was stored under.
fn split_ack(reply: &[u8]) -> Option<(&[u8], &[u8])> {
    let enough_dots_at =
        memchr::memchr_iter(b'.', reply).nth(ACK_DOTS_MIN - 1).filter(|_| reply.starts_with(ACK_PREFIX))?;
    let at = enough_dots_at + memchr::memchr(b'@', &reply[enough_dots_at..])?;
    Some((&reply[..at], &reply[at + 1..])).filter(|(_, stored)| is_valid_filter(stored))
}

pub(super) struct LinkOperations<'a> {
    dispatcher: &'a mut Dispatcher,
    resolver: &'a mut Resolver,
    id: ConnId,
    /// With the account of the last message.
    origin: Origin,
    /// The name of that account, as the frames give it. `None` while no message may be sent to it.
    account_name: Option<SmallVec<[u8; 32]>>,
    leaf_origin: Arc<[u8]>,
    /// Every message needs a look at the rules, the mappings or the protocol trace.
    checks_all: bool,
    payload_bytes_max: u32,
    has_pending_interest: bool,
    backpressure: Backpressure,
    budget: WorkBudget,
    received: Volume,
}

impl<'a> LinkOperations<'a> {
    #[inline]
    pub fn begin(dispatcher: &'a mut Dispatcher, resolver: &'a mut Resolver, id: ConnId) -> Self {
        let connections = &dispatcher.connections;
        let (conn, open) = (&connections.table[id], connections.link(id).open.as_ref());
        let (via, account) = open.map_or((Via::Local, None), |open| (open.via, open.scope.only()));
        let origin = Origin {
            kind: OriginKind::Client,
            via,
            client: conn.client(),
            conn: connections.address(id),
            account: account.unwrap_or_default(),
            echo: true,
            wants_status: false,
        };
        let has_mappings =
            via.is_leaf_link() && connections.accounts.get(origin.account).mappings.reach_plain_subjects();
        Self {
            id,
            origin,
            account_name: account.map(|_| SmallVec::new()),
            leaf_origin: open.map(|open| Arc::clone(&open.origin)).unwrap_or_default(),
            checks_all: connections.is_tracing
                || has_mappings
                || via.is_leaf_link() && connections.shared.cluster.replies.has_any(connections.now)
                || open.is_none_or(|open| open.rules.reach_plain_subjects()),
            payload_bytes_max: if via.is_leaf_link() {
                connections.leaf_payload_bytes_max(id) as u32
            } else {
                u32::MAX
            },
            has_pending_interest: false,
            backpressure: Backpressure { barrier: conn.socket.input.barrier(), ..Backpressure::default() },
            budget: WorkBudget::begin(connections.work.with_walks(resolver.walks())),
            received: Volume::default(),
            dispatcher,
            resolver,
        }
    }

    #[inline]
    pub fn end(mut self) {
        self.write_interest();
        self.count_received();
        self.dispatcher.connections.table[self.id].socket.input.set_barrier(self.backpressure.barrier);
    }

    fn count_received(&mut self) {
        let (volume, account) = (std::mem::take(&mut self.received), self.origin.account);
        self.dispatcher.connections.count_relayed(self.id, account, volume);
    }

    #[inline(always)]
    fn write_interest(&mut self) {
        if std::mem::take(&mut self.has_pending_interest) {
            self.dispatcher.connections.write_pending_interest(self.id);
        }
    }

    /// Whether a message with this account and these subjects can go straight to its subscribers.
    #[inline(always)]
    fn is_ordinary(&self, account: &[u8], subject: &[u8], reply: &[u8]) -> bool {
        !(self.checks_all | self.has_pending_interest | may_be_special(subject) | may_be_special(reply))
            && self.account_name.as_deref().is_some_and(|name| short_bytes::equal(name, account))
    }

    /// Makes this the present account. Returns false if this server has no such account.
    fn select_account(&mut self, name: &[u8]) -> bool {
        if self.account_name.as_deref() != Some(name) {
            self.count_received();
            let account = self.dispatcher.connections.account_named(name).filter(|_| !name.is_empty());
            let accounts = &self.dispatcher.connections.accounts;
            let account = account.filter(|&account| accounts.find(account).is_some_and(|it| it.exists));
            self.account_name = account.map(|_| name.into());
            self.origin.account = account.unwrap_or_default();
        }
        self.account_name.is_some()
    }

    #[inline(never)]
    fn receive(&mut self, LinkMessage { account, message, forwarding }: LinkMessage<'_>) {
        self.write_interest();
        let (connections, id) = (&mut self.dispatcher.connections, self.id);
        let link = connections.link(id);
        if link.kind == LinkKind::Gateway && link.dial.is_some() || forwarding.origin.len() > ORIGIN_BYTES_MAX {
            return connections
                .refuse_link(id, &LinkRefusal::violation("Received a message that this link does not carry"));
        } else if message.payload().len() > self.payload_bytes_max as usize {
            return connections.fail(id, ProtocolError::PayloadTooLarge(message.shape.body_len));
        } else if !self.select_account(account) {
            let conn = &self.dispatcher.connections.table[id];
            return debug!("{conn} - Unknown account {:?}", String::from_utf8_lossy(account));
        }
        self.received.add(1, message.shape.body_len as usize);
        if message.has_headers() && self.dispatcher.may_trace(&message, self.origin.account) {
            self.admit_maybe_traced(&message, forwarding);
        } else {
            self.admit(&message, forwarding, None);
        }
    }

    #[inline(never)]
    fn admit_maybe_traced(&mut self, message: &Message<'_>, forwarding: Forwarding<'_>) {
        let mut tail = self.dispatcher.connections.buffers.take_vec();
        match self.dispatcher.screen_for_trace(message, &self.origin, &mut tail) {
            Screened::Untraced(message) => self.admit(&message, forwarding, None),
            Screened::Traced(mut report) => {
                self.admit(message, forwarding, Some(&mut report));
                self.dispatcher.finish_trace(self.resolver, report, &mut self.backpressure);
            }
            Screened::Dropped => {}
        }
        self.dispatcher.connections.buffers.give_vec(tail);
    }

    /// Applies the link's rules and the account's mappings. A traced message comes with its report.
    fn admit(&mut self, message: &Message<'_>, forwarding: Forwarding<'_>, mut report: Option<&mut TraceReport>) {
        if !self.dispatcher.connections.may_receive(self.id, message.subject) {
            if let Some(report) = report {
                report.note_denial(message.subject);
            }
            return;
        }
        let (route, subject) =
            ReplyRoute::split(message.subject).map_or((None, message.subject), |(it, rest)| (Some(it), rest));
        // The next server would take off a second route, and deliver a subject that nobody has checked.
        if ReplyRoute::split(subject).is_some() {
            return;
        }
        let [mut tail, mut mapped] = [(); 2].map(|()| self.dispatcher.connections.buffers.take_vec());
        let Dispatcher { connections, rng, .. } = &mut *self.dispatcher;
        let mappings = &connections.accounts.get(self.origin.account).mappings;
        let is_mappable = self.origin.via.is_leaf_link() && route.is_none() && !mappings.is_empty();
        let outcome =
            if is_mappable { mappings.apply(subject, &mut connections.walk, rng, &mut mapped) } else { Mapped::No };
        if let Some(report) = &mut report {
            report.note_mapping(connections.now, outcome, &mapped);
        }
        match outcome {
            Mapped::No => self.dispatch((route, subject), message, Some(forwarding), report, &mut tail),
            // The other server cannot know the groups of what the subject becomes.
            Mapped::Renamed => {
                let forwarding = Some(forwarding).filter(|it| !it.groups.is_empty());
                self.dispatch((None, &mapped), message, forwarding, report, &mut tail);
            }
            Mapped::Dropped => {}
        }
        [mapped, tail].into_iter().for_each(|buffer| self.dispatcher.connections.buffers.give_vec(buffer));
    }

    /// Takes off the reply subject what only servers may see. With no `forwarding`, every queue group is served.
    fn dispatch(
        &mut self,
        (route, destination): (Option<ReplyRoute>, &[u8]),
        message: &Message<'_>,
        forwarding: Option<Forwarding<'_>>,
        report: Option<&mut TraceReport>,
        tail: &mut Vec<u8>,
    ) {
        let (dispatcher, mut origin) = (&mut *self.dispatcher, self.origin);
        let (reply_route, mut reply) =
            ReplyRoute::split(message.reply()).map_or((None, message.reply()), |it| (Some(it.0), it.1));
        let mut subject = destination;
        if let Some(parts) = split_ack(reply) {
            (reply, subject) = parts;
            origin.kind = OriginKind::JetStream;
            // Subscribers see the subject that a delivery claims. A stream stores under it only if the link may publish it.
            let Connections { table, walk, .. } = &mut dispatcher.connections;
            let open = table[self.id].peer.link().and_then(|link| link.open.as_ref());
            if open.is_some_and(|open| !open.rules.may_receive(subject, walk)) {
                let [_, others, _] = self.resolver.resolve(origin.account, destination).parts();
                let is_stream = |it: &Target| it.sub.kind() == EntryKind::JetStream && Engine::is_publish(it.sub);
                subject = if others.iter().any(is_stream) { destination } else { subject };
            }
        }
        let connections = &mut dispatcher.connections;
        let is_foreign =
            |it: &ReplyRoute| connections.directory().reply_route.is_none_or(|own| own.cluster != it.cluster);
        if let Some(reply_route) = reply_route.filter(is_foreign)
            && connections.may_route_replies(self.id)
        {
            connections.shared.cluster.replies.insert(connections.now, origin.account, reply, reply_route);
        }
        // A leaf link speaks only for its own account, unless that is the system account.
        let is_bound = origin.via.is_leaf_link() && connections.accounts.system_account() != Some(origin.account);
        let (account_name, headers) = (connections.accounts.name_of(origin.account), &mut connections.scratch);
        let is_request = message.has_headers() && !reply.is_empty();
        let message = if is_bound && is_request && bind_requester(message.headers(), account_name, headers) {
            Message::compose(subject, reply, headers, message.payload(), tail)
        } else if reply.len() == message.reply().len() {
            Message { subject, ..*message }
        } else {
            Message::compose(subject, reply, message.headers(), message.payload(), tail)
        };
        let groups = GroupFilter { chosen: forwarding, ..GroupFilter::default() };
        let leaf_origin = forwarding.map(|it| it.origin).filter(|it| !it.is_empty()).unwrap_or(&self.leaf_origin);
        let envelope = Envelope { destination, leaf_origin, groups: Some(&groups), ..Envelope::new(message, origin) };
        let (resolver, backpressure) = (&mut *self.resolver, &mut self.backpressure);
        if let Some(report) = report {
            return dispatcher.relay_traced(resolver, route, &envelope, report, backpressure);
        }
        match route {
            Some(route) => dispatcher.receive_routed_reply(resolver, route, &envelope, &mut Deliver(backpressure)),
            None if origin.via == Via::Leaf && dispatcher.send_if_routed_reply(resolver, &envelope, backpressure) => {}
            None => dispatcher.relay(resolver, &envelope, backpressure),
        }
    }

    fn take_interest(&mut self, interest: &Interest<'_>) {
        let connections = &mut self.dispatcher.connections;
        connections.work.add(INTEREST_WORK);
        connections.slow_down_for_links();
        match connections.set_remote_interest(self.id, interest) {
            Ok(pending) => self.has_pending_interest |= pending > 0,
            Err(refusal) => return connections.refuse_link(self.id, &refusal),
        }
        if connections.link(self.id).open.as_ref().is_some_and(|it| it.interest.pending.len() >= INTEREST_BATCH_MAX) {
            self.write_interest();
        }
    }

    #[inline(always)]
    fn after_operation(&mut self) -> ControlFlow<()> {
        let work = self.dispatcher.connections.work.with_walks(self.resolver.walks());
        let Backpressure { has_filled_ring, is_flush_due, slow_subscriber, .. } = &self.backpressure;
        let may_stall = self.origin.via.is_leaf_link() & slow_subscriber.is_some();
        if !(has_filled_ring | is_flush_due | may_stall) && !self.budget.may_be_spent(work) {
            return ControlFlow::Continue(());
        }
        self.pause_if_needed()
    }

    /// A full ring and a spent budget pause a link for a moment. A slow subscriber never does. A leaf link also
    /// waits for a route or a gateway that lags, as a client does, since every account would suffer if that were cut off.
    #[inline(never)]
    fn pause_if_needed(&mut self) -> ControlFlow<()> {
        let Backpressure { has_filled_ring, is_flush_due, awaits_relay, barrier, slow_subscriber } = self.backpressure;
        self.backpressure = Backpressure { barrier, ..Backpressure::default() };
        if is_flush_due {
            self.dispatcher.port.flush();
        }
        let connections = &mut self.dispatcher.connections;
        let work = connections.work.with_walks(self.resolver.walks());
        let has_spent_budget = self.budget.is_spent(work, connections.flush_due.len());
        let slow_link =
            slow_subscriber.filter(|&it| self.origin.via.is_leaf_link() && connections.directory().has_link_at(it));
        let socket = &mut connections.table[self.id].socket;
        if let Some(pause) = slow_link.and_then(|link| socket.input.pause_for(link, connections.now)) {
            socket.input.pause_unless_paused(pause);
        }
        if awaits_relay {
            socket.input.await_relay();
        }
        if has_filled_ring || has_spent_budget || awaits_relay {
            socket.input.pause_unless_paused(if has_filled_ring { Pause::Room } else { Pause::Turn });
        }
        let may_go_on = socket.input.pause().is_none() && socket.takes_input();
        if may_go_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }
}

impl LinkHandler for LinkOperations<'_> {
    #[inline(never)]
    fn handle(&mut self, op: LinkOp<'_>) -> ControlFlow<()> {
        let (connections, id) = (&mut self.dispatcher.connections, self.id);
        if connections.is_tracing {
            protocol_trace::link_operation(&connections.table[id], &op, &connections.settings.config.logging);
        }
        match op {
            _ if !matches!(connections.link(id).stage, Stage::Open) => {
                connections.continue_handshake(id, op);
                return ControlFlow::Break(());
            }
            LinkOp::Message(message) => self.receive(message),
            LinkOp::Interest(interest) => self.take_interest(&interest),
            // Whoever waits for the answer may rely on the interest that came before.
            LinkOp::Ping => {
                self.write_interest();
                self.dispatcher.connections.write(id, PONG);
            }
            other => connections.handle_control(id, other),
        }
        self.pause_if_needed()
    }

    #[inline(always)]
    fn handle_plain(&mut self, account: &[u8], message: &Message<'_>) -> ControlFlow<()> {
        if !self.is_ordinary(account, message.subject, &message.tail[1..])
            || message.shape.body_len > self.payload_bytes_max
        {
            return self.handle(LinkOp::Message(LinkMessage {
                account,
                message: *message,
                forwarding: Forwarding::default(),
            }));
        }
        self.received.add(1, message.shape.body_len as usize);
        let groups = Some(&GroupFilter::NONE);
        let envelope = Envelope { leaf_origin: &self.leaf_origin, groups, ..Envelope::new(*message, self.origin) };
        self.dispatcher.relay(self.resolver, &envelope, &mut self.backpressure);
        self.after_operation()
    }

    #[inline(never)]
    fn handle_run(&mut self, account: &[u8], run: Run<'_>) -> (usize, ControlFlow<()>) {
        let origin = (&self.origin, &*self.leaf_origin);
        if self.is_ordinary(account, run.subject(), b"")
            && run.payload_bytes <= self.payload_bytes_max as usize
            && let Some(taken) = self.dispatcher.publish_run(self.resolver, run, origin, &mut self.backpressure)
        {
            self.received.add(taken.frame_lens.len(), taken.payload_bytes);
            return (taken.frames.len(), self.after_operation());
        }
        self.handle_singly(account, run)
    }
}

impl Connections {
    fn account_named(&mut self, name: &[u8]) -> Option<AccountId> {
        self.links.account_ids.get(name).copied().or_else(|| {
            let account = self.shared.sublist.find_account(str::from_utf8(name).ok()?)?;
            self.links.account_ids.insert(name.into(), account);
            Some(account)
        })
    }

    /// A route takes a subject's messages away from their subscribers here, so a leaf node may not give one.
    fn may_route_replies(&self, id: ConnId) -> bool {
        let Link { kind, dial, open, .. } = self.link(id);
        let is_hub = open.as_ref().is_some_and(|open| open.via == Via::Hub);
        *kind != LinkKind::Leaf || is_hub && (dial.is_some() || self.table[id].peer.permissions().is_none())
    }

    /// Whether the link's rules let a message in. One that they do not is dropped.
    fn may_receive(&mut self, id: ConnId, subject: &[u8]) -> bool {
        let peer = &mut self.table[id].peer;
        let Some(Link { open: Some(open), .. }) = peer.link() else { return false };
        let is_allowed = open.rules.may_receive(subject, &mut self.walk)
            || open.rules.opens_replies()
                && peer.login_mut().is_some_and(|it| it.may_respond(ReplyRoute::strip(subject), self.now));
        if !is_allowed && self.links.violations.allows(self.now) {
            error!("{} - Publish Violation on {:?}", self.table[id], String::from_utf8_lossy(subject));
        }
        is_allowed
    }

    /// Returns how many changes wait to be written to the trie.
    fn set_remote_interest(&mut self, id: ConnId, interest: &Interest<'_>) -> Result<usize, LinkRefusal> {
        let &Interest { filter, group, origin, weight, .. } = interest;
        let link = self.link(id);
        if link.kind == LinkKind::Gateway && link.dial.is_none() || origin.is_some_and(|it| it.len() > ORIGIN_BYTES_MAX)
        {
            return Err(LinkRefusal::violation("Received interest that this link does not carry"));
        }
        let entries_max = self.limits.max_subscriptions.filter(|_| link.kind == LinkKind::Leaf).unwrap_or(usize::MAX);
        let Some(account) = link.account().or_else(|| self.account_of_interest(id, interest.account)) else {
            return Ok(0);
        };
        if weight > 0 && self.is_own_loop_subject(id, account, filter) {
            return Err(LinkRefusal::of_loop(self.accounts.name_of(account)));
        }
        let Some(Link { open: Some(open), .. }) = self.table[id].peer.link_mut() else { return Ok(0) };
        if !is_valid_filter(filter) || weight > 0 && !open.rules.accepts(filter, group, &mut self.walk) {
            return Ok(0);
        }
        let key = key_of(filter, group);
        let origin = match origin {
            Some([]) => open.interest.any_origin(account, &key).or(Some(Arc::default())),
            origin => origin.map(Arc::from),
        };
        let deny_filter = group.filter(|_| weight > 0).and_then(|group| open.rules.member_filter(filter, group));
        open.interest.set((account, key, origin), weight, deny_filter);
        if open.interest.len() > entries_max.min(ENTRIES_MAX - 2) {
            return Err(LinkRefusal::new(ProtocolError::OverSubscribed.into(), "maximum subscriptions exceeded"));
        }
        Ok(open.interest.pending.len())
    }

    /// The interest of an account that this server lacks is kept, since a reload may bring the account.
    fn account_of_interest(&mut self, id: ConnId, name: &[u8]) -> Option<AccountId> {
        self.account_named(name).or_else(|| {
            if self.links.violations.allows(self.now) {
                error!("{} - Unknown account {:?} for remote subject", self.table[id], String::from_utf8_lossy(name));
            }
            self.shared.sublist.foreign_account_id(str::from_utf8(name).ok()?)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_subject_follows_the_first_at_sign_beyond_the_names() {
        let reply = b"$JS.ACK.S@x.C.1.2.3.4.0@orders.a@b";
        assert_eq!(split_ack(reply), Some((&b"$JS.ACK.S@x.C.1.2.3.4.0"[..], &b"orders.a@b"[..])));
        assert_eq!([&b"$JS.ACK.S@x.C.1.2.3.4.0"[..], b"a.b.c.d.e.f.g.h.i@j"].map(split_ack), [None; 2]);
    }
}
