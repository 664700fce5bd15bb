//! Takes a reply back to the server in another cluster where its request came from, by the route in its subject.
//!
//! Such a reply goes nowhere else on its way. That server delivers it as if it had been published there.

use super::crossing::may_carry;
use super::imports::ImportPath;
use super::walk::Visitor;
use super::{Backpressure, Deliver, Dispatcher};
use crate::base::ids::{EntryKind, LinkId, Via};
use crate::protocol::Message;
use crate::protocol::link::{Forwarding, ReplyRoute};
use crate::rings::{Envelope, Origin};
use crate::sublist::Resolver;

/// A visitor that also takes a reply to the link that its route has chosen.
pub trait RoutedVisitor: Visitor {
    fn routed_reply(&mut self, dispatcher: &mut Dispatcher, link: LinkId, envelope: &Envelope<'_>) -> bool;
}

impl RoutedVisitor for Deliver<'_> {
    fn routed_reply(&mut self, dispatcher: &mut Dispatcher, link: LinkId, envelope: &Envelope<'_>) -> bool {
        dispatcher.send_to_link(link, Forwarding::default(), envelope, self.0)
    }
}

impl Dispatcher {
    /// Returns false, and does nothing, unless the message answers a recent request from another cluster.
    #[inline]
    pub fn send_if_routed_reply(
        &mut self,
        resolver: &mut Resolver,
        envelope: &Envelope<'_>,
        backpressure: &mut Backpressure,
    ) -> bool {
        self.visit_if_routed_reply(resolver, envelope, &mut Deliver(backpressure))
    }

    #[inline]
    pub(super) fn visit_if_routed_reply(
        &mut self,
        resolver: &mut Resolver,
        envelope: &Envelope<'_>,
        visitor: &mut impl RoutedVisitor,
    ) -> bool {
        let replies = &self.connections.shared.cluster.replies;
        let route = replies.find(self.connections.now, envelope.origin.account, envelope.destination);
        route.is_some_and(|route| {
            may_carry(envelope, Via::Gateway) && self.send_towards(resolver, route, envelope, visitor)
        })
    }

    /// Handles a message from a link whose subject had a route. The envelope has the subject without it.
    #[cold]
    pub fn receive_routed_reply(
        &mut self,
        resolver: &mut Resolver,
        route: ReplyRoute,
        envelope: &Envelope<'_>,
        visitor: &mut impl RoutedVisitor,
    ) {
        let (via, account) = (envelope.origin.via, envelope.origin.account);
        let directory = self.connections.directory();
        let next_hop = match directory.reply_route {
            Some(own) if own.cluster == route.cluster => {
                let route = directory.route_to(route.server, self.connections.accounts.name_of(account));
                route.filter(|_| via == Via::Gateway)
            }
            _ if !via.is_leaf_link() || self.send_towards(resolver, route, envelope, visitor) => return,
            _ => None,
        };
        if !next_hop.is_some_and(|link| self.send_routed(link, route, envelope, visitor)) {
            let origin = Origin { via: if via.is_leaf_link() { via } else { Via::Local }, ..envelope.origin };
            let envelope = Envelope { origin, groups: None, ..*envelope };
            self.walk(resolver, &envelope, ImportPath::default(), visitor);
        }
    }

    /// Sends the reply to the cluster's gateway, or else over a leaf link to a server that has gateways.
    #[cold]
    fn send_towards(
        &mut self,
        resolver: &mut Resolver,
        route: ReplyRoute,
        envelope: &Envelope<'_>,
        visitor: &mut impl RoutedVisitor,
    ) -> bool {
        let link = self.connections.directory().gateway_to(route.cluster).or_else(|| {
            let mut subject = self.connections.buffers.take_vec();
            route.write(&mut subject);
            subject.push(b'_');
            let [.., links] = resolver.resolve(envelope.origin.account, &subject).parts();
            self.connections.buffers.give_vec(subject);
            let hub =
                links.iter().find(|it| it.sub.kind() == EntryKind::Link(Via::Hub) && it.conn != envelope.origin.conn);
            hub.map(|hub| hub.link())
        });
        link.is_some_and(|link| self.send_routed(link, route, envelope, visitor))
    }

    fn send_routed(
        &mut self,
        link: LinkId,
        route: ReplyRoute,
        envelope: &Envelope<'_>,
        visitor: &mut impl RoutedVisitor,
    ) -> bool {
        let mut routed = self.connections.buffers.take_vec();
        route.write(&mut routed);
        routed.extend_from_slice(envelope.destination);
        let subject = if envelope.message.subject == envelope.destination { &routed } else { envelope.message.subject };
        let envelope = Envelope { destination: &routed, message: Message { subject, ..envelope.message }, ..*envelope };
        self.port.begin_message();
        let is_sent = visitor.routed_reply(self, link, &envelope);
        self.port.begin_message();
        self.connections.buffers.give_vec(routed);
        is_sent
    }
}
