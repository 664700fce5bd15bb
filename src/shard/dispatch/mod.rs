//! Takes a message to everyone on its route: into local output, or into the batch for another shard.
//!
//! Each plain subscriber gets it, and one member of each queue group. A member that turns out to have gone passes the
//! message on to the rest of its group, and a request whose only responder has gone is answered with a status.

mod delivery;
pub mod import_budget;
pub mod imports;
mod message_trace;
pub mod readers;
pub mod requester;
mod responses;
mod service_latency;

use bytes::Bytes;

use self::delivery::Delivery;
use self::import_budget::ImportBudget;
use self::imports::ImportedMessage;
use self::message_trace::Traces;
use self::responses::Requests;
use super::conn::connections::Connections;
use super::streams::Streams;
use super::work::{BUDGET_MIN, MATCH_ENTRY};
use crate::base::ids::{ConnAddr, ShardId, SubId};
use crate::jetstream::Engine;
use crate::protocol::{Message, Run};
use crate::rings::{Barrier, BatchItem, Envelope, Origin, PayloadPool, Port, Recipient, SHARED_BYTES_MIN};
use crate::sublist::{Group, ImportTarget, Matches, Member, Resolver, Target};

/// Everything that a message may pass through on its way out of this shard.
pub struct Dispatcher {
    pub connections: Connections,
    pub port: Port,
    pub payloads: PayloadPool,
    pub rng: fastrand::Rng,
    /// The ways into other accounts that the messages now being sent have yet to take. Whoever calls `fan_out` follows
    /// them with `cross`.
    pub import_targets: Vec<SubId>,
    pub budget: ImportBudget,
    pub requests: Requests,
    pub traces: Traces,
    /// `None` without JetStream.
    pub streams: Option<Box<Streams>>,
}

/// What a publisher's messages have run into.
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

/// JetStream's API takes only what a client has published. Otherwise a reply subject, a deliver subject or an exporter
/// could make requests that no permission has seen.
#[inline]
pub fn is_barred(target: Target, destination: &[u8]) -> bool {
    !destination.is_empty() && target.sub.is_service() && Engine::is_everywhere(target.sub)
}

impl Dispatcher {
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
            Some(only) if self.is_client_here(only) => {
                (origin.echo || only.conn != origin.conn) && self.deliver_here(only, (message, b""), None, backpressure)
            }
            Some(only) if only.sub.is_service() && !only.sub.is_import() => {
                self.port.begin_message();
                self.serve(only, &Envelope { message: *message, shared_tail: None, origin: *origin }, backpressure);
                true
            }
            _ => {
                let is_heard = self.fan_out(matches, message, b"", origin, backpressure);
                self.connections.work.add(resolver.take_entries_built() * MATCH_ENTRY);
                is_heard
                    | (!self.import_targets.is_empty()
                        && self.cross(resolver, 0, ImportedMessage::new(message, b"", origin), backpressure))
            }
        };
        if !is_heard && origin.wants_status && message.shape.reply_len != 0 {
            self.tell_requester(resolver, message, origin);
        }
    }

    #[inline(always)]
    pub fn is_client_here(&self, target: Target) -> bool {
        (target.conn.shard() == self.connections.id) & !target.sub.is_service()
    }

    /// `destination` is empty for what a client has published, and the subject of the route for anything else.
    #[inline(never)]
    pub fn fan_out(
        &mut self,
        matches: &Matches,
        message: &Message<'_>,
        destination: &[u8],
        origin: &Origin,
        backpressure: &mut Backpressure,
    ) -> bool {
        let recipients = matches.plain().len() + matches.group_count();
        let shared_tail =
            (message.tail.len() >= SHARED_BYTES_MIN && recipients > 0).then(|| self.payloads.share(message.tail));
        let wants_status = origin.wants_status && recipients == 1 && message.shape.reply_len != 0;
        let envelope = Envelope {
            message: *message,
            shared_tail: shared_tail.as_ref(),
            origin: Origin { wants_status, ..*origin },
        };
        self.port.begin_message();
        self.connections.work.add(matches.plain().len() * MATCH_ENTRY);
        let mut is_heard = false;
        for &target in matches.plain() {
            if target.sub.is_service() {
                if target.sub.is_import() {
                    self.import_targets.push(target.sub);
                    continue;
                } else if is_barred(target, destination) {
                    continue;
                }
                self.serve_routed(target, &envelope, destination, backpressure);
                is_heard = true;
            } else if origin.echo || target.conn != origin.conn {
                is_heard |= self.deliver(target, &envelope, Recipient::plain(target.sub, destination), backpressure);
            }
        }
        for group in matches.groups() {
            is_heard |= self.offer(group, &envelope, destination, backpressure);
        }
        is_heard
    }

    /// Gives each subscriber the start of the run in one piece, and returns that piece.
    ///
    /// Declines where a queue group must share the messages out, where a stream takes them, or where a connection would
    /// get them twice over and so out of order.
    pub fn publish_run<'a>(
        &mut self,
        resolver: &mut Resolver,
        run: Run<'a>,
        origin: &Origin,
        backpressure: &mut Backpressure,
    ) -> Option<Run<'a>> {
        let matches = resolver.resolve(origin.account, run.subject());
        let has_stream = matches.plain().last().is_some_and(|last| last.sub.is_service());
        if matches.group_count() > 0 || has_stream || matches.repeats_a_connection() {
            return None;
        }
        let run = run.truncated(BUDGET_MIN / matches.plain().len().max(1));
        self.port.begin_message();
        self.connections.work.add(matches.plain().len() * MATCH_ENTRY);
        for &target in matches.plain().iter().filter(|target| origin.echo || target.conn != origin.conn) {
            if target.conn.shard() != self.connections.id {
                self.port.send_run(target.conn.shard(), run, target.sub);
                self.note_sent(target, backpressure);
            } else if self.connections.deliver_run(target.sub, run) == Delivery::Congested {
                backpressure.slow_subscriber = Some(target.conn);
            }
        }
        self.connections.work.add(resolver.take_entries_built() * MATCH_ENTRY);
        Some(run)
    }

    /// Gives the message to a random member that can take it. A stream's output goes to one that keeps up, if any does.
    #[inline]
    fn offer(
        &mut self,
        group: Group<'_>,
        envelope: &Envelope<'_>,
        destination: &[u8],
        backpressure: &mut Backpressure,
    ) -> bool {
        let random = self.rng.u32(..);
        let keeps_up = |member: &&Member| !self.connections.is_backlogged(member.target.conn);
        let preferred = if destination.is_empty() { None } else { group.members_from(random).find(keeps_up) };
        preferred.into_iter().chain(group.members_from(random)).any(|member| {
            self.connections.work.add(MATCH_ENTRY);
            (envelope.origin.echo || member.client != envelope.origin.client)
                && member
                    .deny_filter
                    .as_ref()
                    .is_none_or(|deny_filter| deny_filter.admits(envelope.message.subject, destination))
                && member.budget.claim()
                && self.deliver(
                    member.target,
                    envelope,
                    Recipient::Member { sub: member.target.sub, group: group.name, destination },
                    backpressure,
                )
        })
    }

    #[inline(always)]
    fn deliver(
        &mut self,
        target: Target,
        envelope: &Envelope<'_>,
        recipient: Recipient<'_>,
        backpressure: &mut Backpressure,
    ) -> bool {
        let shard = target.conn.shard();
        if shard == self.connections.id {
            let destination = recipient.parts().map_or(&[][..], |(_, destination)| destination);
            return self.deliver_here(target, (&envelope.message, destination), envelope.shared_tail, backpressure);
        }
        self.port.send(shard, envelope, recipient);
        self.note_sent(target, backpressure);
        true
    }

    #[inline(always)]
    pub fn note_sent_to_shard(&self, shard: ShardId, backpressure: &mut Backpressure) {
        self.port.extend_barrier(&mut backpressure.barrier, shard);
        backpressure.has_filled_ring |= self.port.is_backed_up(shard);
        backpressure.is_flush_due |= self.port.has_full_batch(shard);
    }

    #[inline(always)]
    pub fn note_sent(&self, target: Target, backpressure: &mut Backpressure) {
        self.note_sent_to_shard(target.conn.shard(), backpressure);
        if self.connections.shared.rings.is_congested(target.conn) {
            backpressure.slow_subscriber = Some(target.conn);
        }
    }

    #[inline(always)]
    pub fn deliver_here(
        &mut self,
        target: Target,
        message: (&Message<'_>, &[u8]),
        shared_tail: Option<&Bytes>,
        backpressure: &mut Backpressure,
    ) -> bool {
        let delivery = self.connections.deliver(target.sub, message, shared_tail);
        if delivery == Delivery::Congested {
            backpressure.slow_subscriber = Some(target.conn);
        }
        delivery != Delivery::Gone
    }

    /// Delivers what another shard has sent. It never waits and never refuses.
    #[inline(always)]
    pub fn receive(&mut self, resolver: &mut Resolver, item: BatchItem<'_>) {
        match item {
            BatchItem::Run(run, sub) => _ = self.connections.deliver_run(sub, run),
            BatchItem::Message(envelope, recipient) => match recipient.parts() {
                Some((sub, destination)) if !sub.is_service() => {
                    if self.connections.deliver(sub, (&envelope.message, destination), envelope.shared_tail)
                        == Delivery::Gone
                    {
                        self.redirect(resolver, envelope, recipient);
                    }
                }
                Some((sub, destination)) if sub.is_import() => {
                    if ImportTarget::of(sub) == ImportTarget::Trace {
                        return self.receive_trace(resolver, envelope, destination);
                    }
                    let response = ImportedMessage::new(&envelope.message, destination, &envelope.origin);
                    self.take_response(resolver, ImportTarget::of(sub), response, &mut Backpressure::default());
                }
                Some((sub, _)) => _ = self.serve_here(sub, envelope),
                None => self.redirect(resolver, envelope, recipient),
            },
        }
    }

    #[cold]
    pub fn redirect(&mut self, resolver: &mut Resolver, envelope: &Envelope<'_>, recipient: Recipient<'_>) {
        let Envelope { message, origin, .. } = envelope;
        self.port.begin_message();
        if let Recipient::Member { group: name, destination, .. } = recipient {
            let subject = if destination.is_empty() { message.subject } else { destination };
            let group = resolver.resolve(origin.account, subject).groups().find(|group| group.name == name);
            let is_taken =
                group.is_some_and(|group| self.offer(group, envelope, destination, &mut Backpressure::default()));
            self.connections.work.add(resolver.take_entries_built() * MATCH_ENTRY);
            if is_taken {
                return;
            }
        }
        if origin.wants_status && origin.conn.shard() == self.connections.id {
            self.tell_requester(resolver, message, origin);
        } else if origin.wants_status {
            self.port.send(origin.conn.shard(), envelope, Recipient::Requester);
        }
    }

    /// The status goes to the requester alone, and only if it listens to its own reply subject.
    #[cold]
    pub fn tell_requester(&mut self, resolver: &mut Resolver, request: &Message<'_>, origin: &Origin) {
        let is_still_here =
            self.connections.table.get(origin.conn.conn().index()).is_some_and(|conn| conn.client == origin.client);
        let listeners = resolver.resolve(origin.account, request.reply()).plain();
        if is_still_here && let Some(listener) = listeners.iter().find(|target| target.conn == origin.conn) {
            self.connections.deliver_no_responders(listener.sub, request);
        }
    }
}
