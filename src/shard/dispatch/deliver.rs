//! The visitor that delivers a message, and what happens when its recipient turns out to have gone.

use bytes::Bytes;

use super::imports::{ImportPath, ServiceRequest};
use super::walk::{BudgetUse, Visitor};
use super::{Backpressure, Dispatcher};
use crate::accounts::Import;
use crate::base::ids::{ConnAddr, LinkId, ShardId, Via};
use crate::protocol::Message;
use crate::protocol::link::Forwarding;
use crate::rings::{Envelope, GroupFilter, Origin, Recipient};
use crate::shard::peer::delivery::Delivery;
use crate::shard::work::MATCH_ENTRY;
use crate::sublist::{Group, Resolver, Target};

/// Delivers to everything that the walk finds, and notes what should make the publisher pause.
pub struct Deliver<'a>(pub &'a mut Backpressure);

impl Visitor for Deliver<'_> {
    #[inline(always)]
    fn subscription(&mut self, dispatcher: &mut Dispatcher, target: Target, envelope: &Envelope<'_>) -> bool {
        dispatcher.deliver_to(target, envelope, Recipient::Subscription(target.sub), self.0)
    }

    #[inline]
    fn group(&mut self, dispatcher: &mut Dispatcher, group: Group<'_>, envelope: &Envelope<'_>) -> bool {
        let taken = dispatcher.choose_member(group, envelope, BudgetUse::Spend, |dispatcher, member| {
            let recipient = Recipient::Member { sub: member.target.sub, group: group.name };
            dispatcher.deliver_to(member.target, envelope, recipient, self.0).then_some(())
        });
        taken.is_some()
    }

    #[inline]
    fn link(
        &mut self,
        dispatcher: &mut Dispatcher,
        link: Target,
        forwarding: Forwarding<'_>,
        envelope: &Envelope<'_>,
    ) -> bool {
        dispatcher.send_to_link(link.link(), forwarding, envelope, self.0)
    }

    #[inline]
    fn jetstream(&mut self, dispatcher: &mut Dispatcher, target: Target, envelope: &Envelope<'_>) -> bool {
        dispatcher.serve_matched(target, envelope, self.0);
        true
    }

    fn stream_import(
        &mut self,
        dispatcher: &mut Dispatcher,
        resolver: &mut Resolver,
        _: &Import,
        copy: &Envelope<'_>,
    ) -> bool {
        dispatcher.deliver_all(resolver, copy, ImportPath::default(), self.0)
    }

    fn service_import(
        &mut self,
        dispatcher: &mut Dispatcher,
        resolver: &mut Resolver,
        request: &ServiceRequest<'_>,
    ) -> bool {
        dispatcher.send_request(resolver, request, self.0, Dispatcher::deliver_all)
    }

    fn response(
        &mut self,
        dispatcher: &mut Dispatcher,
        resolver: &mut Resolver,
        envelope: &Envelope<'_>,
        path: ImportPath,
    ) -> bool {
        dispatcher.send_response(resolver, envelope, path, self.0)
    }
}

impl Dispatcher {
    /// Delivers a message in its present account and beyond. Returns whether anybody heard it.
    pub fn deliver_all(
        &mut self,
        resolver: &mut Resolver,
        envelope: &Envelope<'_>,
        path: ImportPath,
        backpressure: &mut Backpressure,
    ) -> bool {
        self.send_if_routed_reply(resolver, envelope, backpressure)
            || self.walk(resolver, envelope, path, &mut Deliver(backpressure))
    }

    /// Returns false if the link is on this shard and did not take the message. The message starts no trace over there.
    #[inline(always)]
    pub fn send_to_link(
        &mut self,
        link: LinkId,
        forwarding: Forwarding<'_>,
        envelope: &Envelope<'_>,
        backpressure: &mut Backpressure,
    ) -> bool {
        if envelope.message.has_headers() && self.asks_for_trace(&envelope.message) {
            return self.send_disarmed(link, forwarding, envelope, backpressure);
        }
        self.send_to_link_as_is(link, forwarding, envelope, backpressure)
    }

    #[inline(always)]
    pub(super) fn send_to_link_as_is(
        &mut self,
        link: LinkId,
        forwarding: Forwarding<'_>,
        envelope: &Envelope<'_>,
        backpressure: &mut Backpressure,
    ) -> bool {
        if link.conn.shard() != self.connections.id {
            self.port.send(link.conn.shard(), envelope, Recipient::Link(link, forwarding));
            self.note_sent(link.conn, backpressure);
            return true;
        }
        let delivery = self.connections.forward(link, forwarding, envelope);
        if delivery == Delivery::Congested {
            backpressure.slow_subscriber = Some(link.conn);
        }
        delivery != Delivery::Gone
    }

    /// Returns false if the subscription is on this shard and did not take the message.
    #[inline(always)]
    fn deliver_to(
        &mut self,
        target: Target,
        envelope: &Envelope<'_>,
        recipient: Recipient<'_>,
        backpressure: &mut Backpressure,
    ) -> bool {
        let shard = target.conn.shard();
        if shard == self.connections.id {
            let message = (&envelope.message, envelope.forwarded_to());
            return self.deliver_here(target, message, envelope.shared_tail, backpressure);
        }
        self.port.send(shard, envelope, recipient);
        self.note_sent(target.conn, backpressure);
        true
    }

    /// Delivers to a subscription on this shard, and returns whether it took the message. The message comes with its
    /// [`Envelope::forwarded_to`], so that a fast path needs no envelope.
    #[inline(always)]
    pub fn deliver_here(
        &mut self,
        target: Target,
        message: (&Message<'_>, Option<&[u8]>),
        shared_tail: Option<&Bytes>,
        backpressure: &mut Backpressure,
    ) -> bool {
        let delivery = self.connections.deliver(target.sub, message, shared_tail);
        if delivery == Delivery::Congested {
            backpressure.slow_subscriber = Some(target.conn);
        }
        delivery != Delivery::Gone
    }

    /// Call after sending something to another shard.
    #[inline(always)]
    pub fn note_sent_to_shard(&self, shard: ShardId, backpressure: &mut Backpressure) {
        self.port.extend_barrier(&mut backpressure.barrier, shard);
        backpressure.has_filled_ring |= self.port.is_backed_up(shard);
        backpressure.is_flush_due |= self.port.has_full_batch(shard);
    }

    /// Call after sending a message to a connection or a stream on another shard.
    #[inline(always)]
    pub fn note_sent(&self, receiver: ConnAddr, backpressure: &mut Backpressure) {
        self.note_sent_to_shard(receiver.shard(), backpressure);
        if self.connections.shared.rings.is_congested(receiver) {
            backpressure.slow_subscriber = Some(receiver);
        }
    }

    /// Handles a message from another shard whose subscriber or link has gone.
    #[cold]
    pub(super) fn redirect(&mut self, resolver: &mut Resolver, envelope: &Envelope<'_>, gone: Recipient<'_>) {
        let (origin, groups) = match gone {
            Recipient::Member { group, .. } => (&[][..], group),
            Recipient::Link(_, Forwarding { origin, groups, .. }) => (origin, groups),
            _ => Default::default(),
        };
        if !groups.is_empty() {
            let chosen = Some(Forwarding { origin, groups, is_for_groups_only: true });
            let groups = Some(&GroupFilter { chosen, ..GroupFilter::default() });
            // Other servers of the cluster may have members still.
            let via = if envelope.origin.via == Via::Route { Via::Local } else { envelope.origin.via };
            let again =
                Envelope { leaf_origin: origin, groups, origin: Origin { via, ..envelope.origin }, ..*envelope };
            self.port.begin_message();
            let matches = resolver.resolve(envelope.origin.account, envelope.destination);
            let is_taken =
                self.visit_groups_and_links(matches, &again, false, &mut Deliver(&mut Backpressure::default()));
            self.connections.work.add(resolver.take_entries_built() * MATCH_ENTRY);
            if is_taken {
                return;
            }
        }
        self.send_no_responders(resolver, envelope);
    }

    /// Visits the present members of a queue group with a message that one of them was sent. Returns `None` if the
    /// group has gone.
    pub(super) fn revisit_group<T>(
        &mut self,
        resolver: &mut Resolver,
        envelope: &Envelope<'_>,
        name: &[u8],
        visit: impl FnOnce(&mut Self, Group<'_>) -> T,
    ) -> Option<T> {
        self.port.begin_message();
        let matches = resolver.resolve(envelope.origin.account, envelope.destination);
        let outcome = matches.groups().find(|group| group.name == name).map(|group| visit(self, group));
        self.connections.work.add(resolver.take_entries_built() * MATCH_ENTRY);
        outcome
    }

    /// Tells the publisher, on whichever shard it is, that nobody heard its request, if it wants to know.
    #[cold]
    pub(super) fn send_no_responders(&mut self, resolver: &mut Resolver, envelope: &Envelope<'_>) {
        let Envelope { message, origin, .. } = envelope;
        if origin.wants_status && origin.conn.shard() == self.connections.id {
            self.tell_requester(resolver, message, origin);
        } else if origin.wants_status {
            self.port.begin_message();
            self.port.send(origin.conn.shard(), envelope, Recipient::Requester);
        }
    }

    /// Sends the no-responders status to a requester on this shard. Nobody else gets it, and the requester does only if
    /// it subscribes to its own reply subject.
    #[cold]
    pub(super) fn tell_requester(&mut self, resolver: &mut Resolver, request: &Message<'_>, origin: &Origin) {
        let is_still_here = self.connections.table.find(origin.conn.conn(), origin.client).is_some();
        let listeners = resolver.resolve(origin.account, request.reply()).plain();
        if is_still_here && let Some(listener) = listeners.iter().find(|target| target.conn == origin.conn) {
            self.connections.deliver_no_responders(listener.sub, request);
        }
    }
}
