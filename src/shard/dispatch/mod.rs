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
use self::import_budget::CrossingBudget;
use self::imports::Traveller;
use self::message_trace::Traces;
use self::responses::Requests;
use super::conn::clients::Clients;
use super::share::{ROUTE_ENTRY, SHARE_MIN};
use super::streams::Streams;
use crate::base::ids::{ConnAddr, ShardId, SubId};
use crate::jetstream::Engine;
use crate::protocol::{Message, Run};
use crate::rings::{Barrier, Letter, Origin, Parcel, PayloadPool, Port, Recipient, SHARED_BYTES_MIN};
use crate::sublist::{Crossing, Group, Member, Resolver, Route, Target};

/// Everything that a message may pass through on its way out of this shard.
pub struct Dispatcher {
    pub clients: Clients,
    pub port: Port,
    pub payloads: PayloadPool,
    pub rng: fastrand::Rng,
    /// The ways into other accounts that the messages now being sent have yet to take. Whoever calls `fan_out` follows
    /// them with `cross`.
    pub crossings: Vec<SubId>,
    pub budget: CrossingBudget,
    pub requests: Requests,
    pub traces: Traces,
    /// `None` without JetStream.
    pub streams: Option<Box<Streams>>,
}

/// What a publisher's messages have run into.
#[derive(Default)]
pub struct Trail {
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
pub fn is_barred(target: Target, routed_by: &[u8]) -> bool {
    !routed_by.is_empty() && target.sub.is_service() && Engine::is_everywhere(target.sub)
}

impl Dispatcher {
    #[inline(always)]
    pub fn publish(&mut self, resolver: &mut Resolver, message: &Message<'_>, origin: &Origin, trail: &mut Trail) {
        let route = resolver.resolve(origin.account, message.subject);
        let is_heard = match route.only() {
            Some(only) if self.is_client_here(only) => {
                (origin.echo || only.conn != origin.conn) && self.deliver_here(only, (message, b""), None, trail)
            }
            Some(only) if only.sub.is_service() && !only.sub.is_crossing() => {
                self.port.begin_letter();
                self.serve(only, &Letter { message: *message, shared_tail: None, origin: *origin }, trail);
                true
            }
            _ => {
                let is_heard = self.fan_out(route, message, b"", origin, trail);
                self.clients.work.add(resolver.take_entries_built() * ROUTE_ENTRY);
                is_heard
                    | (!self.crossings.is_empty()
                        && self.cross(resolver, 0, Traveller::new(message, b"", origin), trail))
            }
        };
        if !is_heard && origin.wants_status && message.shape.reply_len != 0 {
            self.tell_requester(resolver, message, origin);
        }
    }

    #[inline(always)]
    pub fn is_client_here(&self, target: Target) -> bool {
        (target.conn.shard() == self.clients.id) & !target.sub.is_service()
    }

    /// `routed_by` is empty for what a client has published, and the subject of the route for anything else.
    #[inline(never)]
    pub fn fan_out(
        &mut self,
        route: &Route,
        message: &Message<'_>,
        routed_by: &[u8],
        origin: &Origin,
        trail: &mut Trail,
    ) -> bool {
        let recipients = route.plain().len() + route.group_count();
        let shared_tail =
            (message.tail.len() >= SHARED_BYTES_MIN && recipients > 0).then(|| self.payloads.share(message.tail));
        let wants_status = origin.wants_status && recipients == 1 && message.shape.reply_len != 0;
        let letter =
            Letter { message: *message, shared_tail: shared_tail.as_ref(), origin: Origin { wants_status, ..*origin } };
        self.port.begin_letter();
        self.clients.work.add(route.plain().len() * ROUTE_ENTRY);
        let mut is_heard = false;
        for &target in route.plain() {
            if target.sub.is_service() {
                if target.sub.is_crossing() {
                    self.crossings.push(target.sub);
                    continue;
                } else if is_barred(target, routed_by) {
                    continue;
                }
                self.serve_routed(target, &letter, routed_by, trail);
                is_heard = true;
            } else if origin.echo || target.conn != origin.conn {
                is_heard |= self.deliver(target, &letter, Recipient::plain(target.sub, routed_by), trail);
            }
        }
        for group in route.groups() {
            is_heard |= self.offer(group, &letter, routed_by, trail);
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
        trail: &mut Trail,
    ) -> Option<Run<'a>> {
        let route = resolver.resolve(origin.account, run.subject());
        let has_stream = route.plain().last().is_some_and(|last| last.sub.is_service());
        if route.group_count() > 0 || has_stream || route.repeats_a_connection() {
            return None;
        }
        let run = run.truncated(SHARE_MIN / route.plain().len().max(1));
        self.port.begin_letter();
        self.clients.work.add(route.plain().len() * ROUTE_ENTRY);
        for &target in route.plain().iter().filter(|target| origin.echo || target.conn != origin.conn) {
            if target.conn.shard() != self.clients.id {
                self.port.send_run(target.conn.shard(), run, target.sub);
                self.note_sent(target, trail);
            } else if self.clients.deliver_run(target.sub, run) == Delivery::Congested {
                trail.slow_subscriber = Some(target.conn);
            }
        }
        self.clients.work.add(resolver.take_entries_built() * ROUTE_ENTRY);
        Some(run)
    }

    /// Gives the letter to a random member that can take it. A stream's output goes to one that keeps up, if any does.
    #[inline]
    fn offer(&mut self, group: Group<'_>, letter: &Letter<'_>, routed_by: &[u8], trail: &mut Trail) -> bool {
        let random = self.rng.u32(..);
        let keeps_up = |member: &&Member| !self.clients.is_backlogged(member.target.conn);
        let preferred = if routed_by.is_empty() { None } else { group.members_from(random).find(keeps_up) };
        preferred.into_iter().chain(group.members_from(random)).any(|member| {
            self.clients.work.add(ROUTE_ENTRY);
            (letter.origin.echo || member.client != letter.origin.client)
                && member.sieve.as_ref().is_none_or(|sieve| sieve.admits(letter.message.subject, routed_by))
                && member.budget.claim()
                && self.deliver(
                    member.target,
                    letter,
                    Recipient::Member { sub: member.target.sub, group: group.name, routed_by },
                    trail,
                )
        })
    }

    #[inline(always)]
    fn deliver(&mut self, target: Target, letter: &Letter<'_>, recipient: Recipient<'_>, trail: &mut Trail) -> bool {
        let shard = target.conn.shard();
        if shard == self.clients.id {
            let routed_by = recipient.parts().map_or(&[][..], |(_, routed_by)| routed_by);
            return self.deliver_here(target, (&letter.message, routed_by), letter.shared_tail, trail);
        }
        self.port.send(shard, letter, recipient);
        self.note_sent(target, trail);
        true
    }

    #[inline(always)]
    pub fn note_sent_to_shard(&self, shard: ShardId, trail: &mut Trail) {
        self.port.extend_barrier(&mut trail.barrier, shard);
        trail.has_filled_ring |= self.port.is_backed_up(shard);
        trail.is_flush_due |= self.port.has_full_batch(shard);
    }

    #[inline(always)]
    pub fn note_sent(&self, target: Target, trail: &mut Trail) {
        self.note_sent_to_shard(target.conn.shard(), trail);
        if self.clients.shared.mesh.is_congested(target.conn) {
            trail.slow_subscriber = Some(target.conn);
        }
    }

    #[inline(always)]
    pub fn deliver_here(
        &mut self,
        target: Target,
        message: (&Message<'_>, &[u8]),
        shared_tail: Option<&Bytes>,
        trail: &mut Trail,
    ) -> bool {
        let delivery = self.clients.deliver(target.sub, message, shared_tail);
        if delivery == Delivery::Congested {
            trail.slow_subscriber = Some(target.conn);
        }
        delivery != Delivery::Gone
    }

    /// Delivers what another shard has sent. It never waits and never refuses.
    #[inline(always)]
    pub fn receive(&mut self, resolver: &mut Resolver, parcel: Parcel<'_>) {
        match parcel {
            Parcel::Run(run, sub) => _ = self.clients.deliver_run(sub, run),
            Parcel::Letter(letter, recipient) => match recipient.parts() {
                Some((sub, routed_by)) if !sub.is_service() => {
                    if self.clients.deliver(sub, (&letter.message, routed_by), letter.shared_tail) == Delivery::Gone {
                        self.redirect(resolver, letter, recipient);
                    }
                }
                Some((sub, routed_by)) if sub.is_crossing() => {
                    if Crossing::of(sub) == Crossing::Trace {
                        return self.receive_trace(resolver, letter, routed_by);
                    }
                    let response = Traveller::new(&letter.message, routed_by, &letter.origin);
                    self.take_response(resolver, Crossing::of(sub), response, &mut Trail::default());
                }
                Some((sub, _)) => _ = self.serve_here(sub, letter),
                None => self.redirect(resolver, letter, recipient),
            },
        }
    }

    #[cold]
    pub fn redirect(&mut self, resolver: &mut Resolver, letter: &Letter<'_>, recipient: Recipient<'_>) {
        let Letter { message, origin, .. } = letter;
        self.port.begin_letter();
        if let Recipient::Member { group: name, routed_by, .. } = recipient {
            let subject = if routed_by.is_empty() { message.subject } else { routed_by };
            let group = resolver.resolve(origin.account, subject).groups().find(|group| group.name == name);
            let is_taken = group.is_some_and(|group| self.offer(group, letter, routed_by, &mut Trail::default()));
            self.clients.work.add(resolver.take_entries_built() * ROUTE_ENTRY);
            if is_taken {
                return;
            }
        }
        if origin.wants_status && origin.conn.shard() == self.clients.id {
            self.tell_requester(resolver, message, origin);
        } else if origin.wants_status {
            self.port.send(origin.conn.shard(), letter, Recipient::Requester);
        }
    }

    /// The status goes to the requester alone, and only if it listens to its own reply subject.
    #[cold]
    pub fn tell_requester(&mut self, resolver: &mut Resolver, request: &Message<'_>, origin: &Origin) {
        let is_still_here =
            self.clients.conns.get(origin.conn.conn().index()).is_some_and(|conn| conn.client == origin.client);
        let listeners = resolver.resolve(origin.account, request.reply()).plain();
        if is_still_here && let Some(listener) = listeners.iter().find(|target| target.conn == origin.conn) {
            self.clients.deliver_no_responders(listener.sub, request);
        }
    }
}
