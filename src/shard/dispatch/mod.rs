//! Takes a message to everyone who should get it: into local output, or into the batch for another shard.
//!
//! Each plain subscriber gets the message, and one member of each queue group. A member that turns out to have gone
//! passes it on to the rest of its group, and a request whose only responder has gone is answered with a status.
//!
//! [`walk`] decides who gets a message. This file has the ways in, with their fast paths: a client's publish, a run of
//! publishes, and what another shard has sent.

pub mod crossing;
mod deliver;
pub mod forecast;
pub mod import_budget;
pub mod imports;
mod message_trace;
mod request_room;
pub mod requester;
mod responses;
mod routed_replies;
mod service_latency;
pub mod walk;

use self::crossing::{Assignment, may_pass};
pub use self::deliver::Deliver;
use self::import_budget::ImportBudget;
use self::imports::ImportPath;
use self::message_trace::Traces;
pub use self::message_trace::{Report as TraceReport, Screened};
pub use self::requester::bind_requester;
use self::responses::Requests;
use self::walk::{PendingImports, is_unwanted_echo};
use super::conn::connections::Connections;
use super::peer::delivery::Delivery;
use super::streams::Streams;
use super::work::{BUDGET_MIN, MATCH_ENTRY};
use crate::base::ids::{ConnAddr, EntryKind, Via};
use crate::protocol::link::Forwarding;
use crate::protocol::{Message, Run};
use crate::rings::{Barrier, BatchItem, Envelope, Origin, PayloadPool, Port, Recipient};
use crate::sublist::{Resolver, Target};

/// Everything that a message may pass through on its way out of this shard.
pub struct Dispatcher {
    pub connections: Connections,
    pub port: Port,
    pub payloads: PayloadPool,
    pub rng: fastrand::Rng,
    /// `None` without JetStream.
    pub streams: Option<Box<Streams>>,
    pending_imports: PendingImports,
    /// Empty between messages; it only keeps its memory.
    assignments: Vec<Assignment>,
    import_budget: ImportBudget,
    requests: Requests,
    traces: Traces,
}

/// What a publisher's messages have run into. The publisher looks at it between messages, and pauses if it must.
#[derive(Default)]
pub struct Backpressure {
    /// Covers all that went to other shards.
    pub barrier: Barrier,
    pub has_filled_ring: bool,
    /// The port should be flushed before the next message, and not only when the turn ends.
    pub is_flush_due: bool,
    /// A response has gone to a shard that will pass it on to a third.
    pub awaits_relay: bool,
    pub slow_subscriber: Option<ConnAddr>,
}

impl Dispatcher {
    /// `seed` drives the choice of queue members.
    pub fn new(connections: Connections, port: Port, streams: Option<Box<Streams>>, seed: u64) -> Self {
        Self {
            connections,
            port,
            payloads: PayloadPool::default(),
            rng: fastrand::Rng::with_seed(seed),
            streams,
            pending_imports: PendingImports::default(),
            assignments: Vec::new(),
            import_budget: ImportBudget::default(),
            requests: Requests::default(),
            traces: Traces::default(),
        }
    }

    /// Dispatches a client's message, which has been mapped and authorized.
    #[inline(always)]
    pub fn publish(
        &mut self,
        resolver: &mut Resolver,
        message: &Message<'_>,
        origin: &Origin,
        backpressure: &mut Backpressure,
    ) {
        let matches = resolver.resolve(origin.account, message.subject);
        let is_heard = match matches.only() {
            Some(only) if self.is_subscription_here(only) => {
                !is_unwanted_echo(origin, only) && self.deliver_here(only, (message, None), None, backpressure)
            }
            Some(only) if only.sub.kind() == EntryKind::JetStream => {
                self.port.begin_message();
                self.serve(only, &Envelope::new(*message, *origin), backpressure);
                true
            }
            Some(only) if only.sub.is_link() => {
                self.port.begin_message();
                let origin = Origin { wants_status: origin.wants_status && message.shape.reply_len != 0, ..*origin };
                self.send_to_link(only.link(), Forwarding::default(), &Envelope::new(*message, origin), backpressure)
            }
            _ => {
                let (envelope, deliver) = (&Envelope::new(*message, *origin), &mut Deliver(backpressure));
                let visited = self.visit_matches(matches, envelope, deliver);
                self.finish_walk(resolver, visited, envelope, ImportPath::default(), deliver)
            }
        };
        if !is_heard && origin.wants_status && message.shape.reply_len != 0 {
            self.tell_requester(resolver, message, origin);
        }
    }

    /// Dispatches a message from another server, which has been mapped and authorized.
    #[inline(always)]
    pub fn relay(&mut self, resolver: &mut Resolver, envelope: &Envelope<'_>, backpressure: &mut Backpressure) {
        let matches = resolver.resolve(envelope.origin.account, envelope.destination);
        match matches.only() {
            Some(only) if self.is_subscription_here(only) && !envelope.is_for_groups_only() => {
                self.deliver_here(only, (&envelope.message, envelope.forwarded_to()), None, backpressure);
            }
            _ => {
                let deliver = &mut Deliver(backpressure);
                let visited = self.visit_matches(matches, envelope, deliver);
                self.finish_walk(resolver, visited, envelope, ImportPath::default(), deliver);
            }
        }
    }

    #[inline(always)]
    pub fn is_subscription_here(&self, target: Target) -> bool {
        (target.conn.shard() == self.connections.id) & matches!(target.sub.kind(), EntryKind::Subscription)
    }

    /// Gives each subscriber and each link the start of a run in one piece, and returns that piece. `leaf_origin` is as
    /// in an [`Envelope`].
    ///
    /// Returns `None` if the messages must go one by one: where anything else matches, or where a
    /// connection would get the run twice over and so out of order.
    pub fn publish_run<'a>(
        &mut self,
        resolver: &mut Resolver,
        run: Run<'a>,
        (origin, leaf_origin): (&Origin, &[u8]),
        backpressure: &mut Backpressure,
    ) -> Option<Run<'a>> {
        let matches = resolver.resolve(origin.account, run.subject());
        let [subscriptions, others, links] = matches.parts();
        if matches.group_count() > 0 || !others.is_empty() || matches.repeats_a_connection() {
            return None;
        }
        let run = run.truncated(BUDGET_MIN / matches.plain().len().max(1));
        self.port.begin_message();
        self.connections.work.add(matches.plain().len() * MATCH_ENTRY);
        for &target in subscriptions.iter().filter(|&&target| !is_unwanted_echo(origin, target)) {
            if target.conn.shard() != self.connections.id {
                self.port.send_run(target.conn.shard(), run, origin.account, Recipient::Subscription(target.sub));
                self.note_sent(target.conn, backpressure);
            } else if self.connections.deliver_run(target.sub, run) == Delivery::Congested {
                backpressure.slow_subscriber = Some(target.conn);
            }
        }
        if !links.is_empty() {
            self.send_run_to_links(run, links, (origin, leaf_origin), backpressure);
        }
        self.connections.work.add(resolver.take_entries_built() * MATCH_ENTRY);
        Some(run)
    }

    fn send_run_to_links(
        &mut self,
        run: Run<'_>,
        links: &[Target],
        (origin, leaf_origin): (&Origin, &[u8]),
        backpressure: &mut Backpressure,
    ) {
        let is_open = |link: &&Target| {
            matches!(link.sub.kind(), EntryKind::Link(to) if may_pass(origin.via, to, run.subject()))
                && (origin.via == Via::Local || link.conn != origin.conn)
        };
        for link in links.iter().filter(is_open).map(|link| link.link()) {
            if link.conn.shard() != self.connections.id {
                let recipient = Recipient::Link(link, Forwarding { origin: leaf_origin, ..Forwarding::default() });
                self.port.send_run(link.conn.shard(), run, origin.account, recipient);
                self.note_sent(link.conn, backpressure);
            } else if self.connections.forward_run(link, origin.account, leaf_origin, run) == Delivery::Congested {
                backpressure.slow_subscriber = Some(link.conn);
            }
        }
    }

    /// Delivers what another shard has sent. It never waits and never refuses.
    #[inline(always)]
    pub fn receive(&mut self, resolver: &mut Resolver, item: BatchItem<'_>) {
        match item {
            BatchItem::Run(run, sub) => _ = self.connections.deliver_run(sub, run),
            BatchItem::RunToLink(run, link, account, origin) => {
                _ = self.connections.forward_run(link, account, origin, run)
            }
            BatchItem::Message(envelope, recipient) => match recipient {
                Recipient::Link(link, forwarding) => {
                    if self.connections.forward(link, forwarding, envelope) == Delivery::Gone {
                        self.redirect(resolver, envelope, recipient);
                    }
                }
                Recipient::Subscription(sub) | Recipient::Member { sub, .. } => {
                    let message = (&envelope.message, envelope.forwarded_to());
                    if self.connections.deliver(sub, message, envelope.shared_tail) == Delivery::Gone {
                        self.redirect(resolver, envelope, recipient);
                    }
                }
                Recipient::JetStream(sub) => _ = self.serve_here(sub, envelope),
                Recipient::Response(key) => {
                    self.take_response(resolver, key, envelope, ImportPath::default(), &mut Backpressure::default());
                }
                Recipient::Responder(key) => self.note_responder(key, envelope),
                Recipient::Requester => self.send_no_responders(resolver, envelope),
                Recipient::Trace(note) => self.receive_trace(resolver, envelope, note),
            },
        }
    }
}
