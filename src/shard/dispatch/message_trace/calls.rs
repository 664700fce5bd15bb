//! Takes a traced message to one subscriber or link, and tells the report what became of it. Every call gets one answer.
//!
//! The subscriber's own shard describes it and delivers in one step, so a report names the queue member that really got
//! the message, and a subscription that the message ends. Calls use the rings, as the message itself would.

use super::report::{Event, Party};
use super::{request, text};
use crate::base::ids::{ConnAddr, LinkId, ShardId, SubId};
use crate::jetstream::{Output, TraceLabel};
use crate::protocol::Message;
use crate::protocol::link::{Forwarding, LINK_PROTOCOL};
use crate::rings::{Envelope, Origin, Recipient};
use crate::shard::dispatch::walk::{BudgetUse, Exclusion};
use crate::shard::dispatch::{Backpressure, Dispatcher};
use crate::shard::work::MATCH_ENTRY;
use crate::sublist::{Group, Resolver, Target};

/// What a call and an answer are charged.
const CALL_WORK: usize = 64 * MATCH_ENTRY;

/// Over a ring, an answer is its label alone. A call has one of these after its label, then three words, then names.
const TO_SUBSCRIPTION: u8 = 0;
const TO_LINK: u8 = 1;
const TO_LINK_FOR_GROUPS_ONLY: u8 = 2;

const DENIED: &str = "Not delivered because subscription denies this subject";
const DRY_RUN_UNSUPPORTED: &str = "Not delivered because remote does not support message tracing";
const TRACE_UNSUPPORTED: &str =
    "Message delivered but remote does not support message tracing so no trace event generated from there";

/// A place in a report.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ReportSlot {
    pub shard: ShardId,
    pub report: u64,
    pub place: u32,
    pub is_dry_run: bool,
}

pub enum Outcome {
    /// Another shard will answer.
    Sent,
    Taken(Option<Event>),
    Declined(Option<Event>),
}

impl ReportSlot {
    pub fn label(self) -> TraceLabel {
        let mut label = TraceLabel::new(self.is_dry_run);
        let [shard, rest @ ..] = label.contents_mut();
        *shard = self.shard.0;
        rest[..8].copy_from_slice(&self.report.to_ne_bytes());
        rest[8..].copy_from_slice(&self.place.to_ne_bytes());
        label
    }

    fn of(label: TraceLabel) -> Self {
        let [shard, report @ .., a, b, c, d] = label.contents();
        let (report, place) = (u64::from_ne_bytes(report), u32::from_ne_bytes([a, b, c, d]));
        Self { shard: ShardId(shard), report, place, is_dry_run: label.is_dry_run() }
    }
}

fn note_of(call: ReportSlot, callee: u8, words: [u32; 3], [first, second]: [&[u8]; 2]) -> Vec<u8> {
    [call.label().bytes(), &[callee], words.map(u32::to_ne_bytes).as_flattened(), first, second].concat()
}

impl Dispatcher {
    /// Calls on a subscription, on whichever shard it is. `group` names the queue group whose other members may take its
    /// place. The envelope must be the port's current message.
    pub(super) fn call(
        &mut self,
        call: ReportSlot,
        target: Target,
        group: Option<&[u8]>,
        envelope: &Envelope<'_>,
        backpressure: &mut Backpressure,
    ) -> Outcome {
        self.connections.work.add(CALL_WORK);
        if target.conn.shard() == self.connections.id {
            return self.call_here(call, target, envelope, backpressure);
        }
        let words = [target.conn.to_bits(), target.sub.slot, target.sub.generation];
        let note = note_of(call, TO_SUBSCRIPTION, words, [group.unwrap_or_default(), b""]);
        self.port.send(target.conn.shard(), envelope, Recipient::Trace(&note));
        self.note_sent(target.conn, backpressure);
        Outcome::Sent
    }

    fn call_here(
        &mut self,
        call: ReportSlot,
        target: Target,
        envelope: &Envelope<'_>,
        backpressure: &mut Backpressure,
    ) -> Outcome {
        let Some(sub) = self.connections.subs.get_mut(target.sub) else { return Outcome::Declined(None) };
        let conn = &self.connections.table[sub.conn];
        let (to, is_listed) = (Party::of(conn), conn.peer.is_client());
        let (filter, queue) = (text(&sub.filter), sub.group().map(text));
        let (message, is_open) = ((&envelope.message, envelope.forwarded_to()), conn.socket.takes_output());
        let obstacle = match Exclusion::of(envelope, conn.client(), sub.deny_filter()) {
            Some(Exclusion::NoEcho) => Some("Not delivered because of no echo"),
            Some(Exclusion::Denied) => Some(DENIED),
            None if is_open && call.is_dry_run => None,
            None if is_open && self.deliver_here(target, message, envelope.shared_tail, backpressure) => None,
            None => Some("Not delivered because client is closed"),
        };
        let error = obstacle.map(String::from);
        let event = is_listed.then_some(Event::Egress { to, hop: None, acc: None, sub: Some(filter), queue, error });
        if obstacle.is_none() { Outcome::Taken(event) } else { Outcome::Declined(event) }
    }

    /// Calls on a link, on whichever shard it is. The envelope must be the port's current message, and name its hop.
    /// A dry run crosses too, if the other server will not deliver it.
    pub(super) fn call_link(
        &mut self,
        call: ReportSlot,
        link: LinkId,
        forwarding: Forwarding<'_>,
        envelope: &Envelope<'_>,
        backpressure: &mut Backpressure,
    ) -> Outcome {
        self.connections.work.add(CALL_WORK);
        if link.conn.shard() != self.connections.id {
            let Forwarding { origin, groups, is_for_groups_only } = forwarding;
            let callee = if is_for_groups_only { TO_LINK_FOR_GROUPS_ONLY } else { TO_LINK };
            let note = note_of(call, callee, [link.conn.to_bits(), link.serial, origin.len() as u32], [origin, groups]);
            self.port.send(link.conn.shard(), envelope, Recipient::Trace(&note));
            self.note_sent(link.conn, backpressure);
            return Outcome::Sent;
        }
        let Some(id) = self.connections.find_link(link) else { return Outcome::Declined(None) };
        let conn = &self.connections.table[id];
        let Some((remote, open)) = conn.peer.link().and_then(|link| Some((&link.remote, link.open.as_ref()?))) else {
            return Outcome::Declined(None);
        };
        if open.leads_back_to(forwarding.origin) {
            return Outcome::Declined(None);
        }
        let (to, can_trace) = (Party::of(conn), remote.has_headers && remote.protocol >= LINK_PROTOCOL);
        let (is_taken, error) = if !open.takes(envelope.destination, forwarding) {
            (false, Some(DENIED))
        } else if call.is_dry_run && !can_trace {
            (false, Some(DRY_RUN_UNSUPPORTED))
        } else {
            (
                self.send_to_link_as_is(link, forwarding, envelope, backpressure),
                (!can_trace).then_some(TRACE_UNSUPPORTED),
            )
        };
        let (hop, error) = (request::hop(envelope.message.headers()), error.map(String::from));
        let event = Some(Event::Egress { to, hop, acc: None, sub: None, queue: None, error });
        if is_taken { Outcome::Taken(event) } else { Outcome::Declined(event) }
    }

    /// Calls on a random member that can take the message, or else on one that can say why it may not.
    pub(super) fn call_group(
        &mut self,
        call: ReportSlot,
        group: Group<'_>,
        envelope: &Envelope<'_>,
        backpressure: &mut Backpressure,
    ) -> Outcome {
        let claim = if call.is_dry_run { BudgetUse::Peek } else { BudgetUse::Spend };
        let taken = self.choose_member(group, envelope, claim, |dispatcher, member| {
            let outcome = dispatcher.call(call, member.target, Some(group.name), envelope, backpressure);
            Some(outcome).filter(|outcome| !matches!(outcome, Outcome::Declined(_)))
        });
        taken.unwrap_or_else(|| {
            match group.members_from(self.rng.u32(..)).find(|member| Exclusion::of_member(envelope, member).is_some()) {
                Some(excluded) => self.call(call, excluded.target, None, envelope, backpressure),
                None => Outcome::Declined(None),
            }
        })
    }

    /// Takes a call or an answer from another shard.
    #[cold]
    pub fn receive_trace(&mut self, resolver: &mut Resolver, envelope: &Envelope<'_>, note: &[u8]) {
        let (label, rest) = TraceLabel::split(note);
        let (call, backpressure) = (ReportSlot::of(label), &mut Backpressure::default());
        let Some(([callee, words @ ..], names)) = rest.split_first_chunk::<13>() else {
            let event = serde_json::from_slice(envelope.message.payload()).expect("another shard wrote it");
            return self.answer(resolver, call, event, &envelope.origin, backpressure);
        };
        let [conn, second, third] = std::array::from_fn(|index| u32::from_ne_bytes(words.as_chunks().0[index]));
        let conn = ConnAddr::from_bits(conn);
        let outcome = if *callee == TO_SUBSCRIPTION {
            let target = Target { conn, sub: SubId { slot: second, generation: third } };
            self.receive_call(resolver, call, target, names, envelope, backpressure)
        } else {
            let (link, (origin, groups)) = (LinkId { conn, serial: second }, names.split_at(third as usize));
            let forwarding = Forwarding { origin, groups, is_for_groups_only: *callee == TO_LINK_FOR_GROUPS_ONLY };
            let outcome = self.call_link(call, link, forwarding, envelope, backpressure);
            match outcome {
                Outcome::Declined(_) if call.is_dry_run => self.send_no_responders(resolver, envelope),
                Outcome::Declined(_) => self.redirect(resolver, envelope, Recipient::Link(link, forwarding)),
                Outcome::Sent | Outcome::Taken(_) => {}
            }
            outcome
        };
        if let Outcome::Taken(event) | Outcome::Declined(event) = outcome {
            self.answer(resolver, call, event, &envelope.origin, backpressure);
        }
    }

    /// Takes a call on a subscription. `group` is empty if it is in none.
    fn receive_call(
        &mut self,
        resolver: &mut Resolver,
        call: ReportSlot,
        target: Target,
        group: &[u8],
        envelope: &Envelope<'_>,
        backpressure: &mut Backpressure,
    ) -> Outcome {
        let group = Some(group).filter(|name| !name.is_empty());
        let mut outcome = self.call(call, target, group, envelope, backpressure);
        if let (Outcome::Declined(_), Some(name)) = (&outcome, group) {
            let call_again = |this: &mut Self, group: Group<'_>| this.call_group(call, group, envelope, backpressure);
            outcome = self.revisit_group(resolver, envelope, name, call_again).unwrap_or(outcome);
        }
        if let Outcome::Declined(_) = outcome {
            self.send_no_responders(resolver, envelope);
        }
        outcome
    }

    /// Takes what a stream on this shard says of a traced message.
    #[cold]
    pub fn receive_stream_trace(
        &mut self,
        resolver: &mut Resolver,
        output: &Output<'_>,
        origin: &Origin,
        backpressure: &mut Backpressure,
    ) {
        let trace = serde_json::from_slice(output.message.payload()).expect("a stream wrote it");
        self.answer(
            resolver,
            ReportSlot::of(TraceLabel::split(output.destination).0),
            Some(Event::JetStream(trace)),
            origin,
            backpressure,
        );
    }

    fn answer(
        &mut self,
        resolver: &mut Resolver,
        call: ReportSlot,
        event: Option<Event>,
        origin: &Origin,
        backpressure: &mut Backpressure,
    ) {
        self.connections.work.add(CALL_WORK);
        if call.shard != self.connections.id {
            let (json, mut tail) = (serde_json::to_vec(&event).expect("it is plain data"), Vec::new());
            let message = Message::compose(b"", b"", b"", &json, &mut tail);
            self.port.begin_message();
            self.port.send(call.shard, &Envelope::new(message, *origin), Recipient::Trace(call.label().bytes()));
            self.note_sent_to_shard(call.shard, backpressure);
        } else if let Some(mut report) = self.traces.waiting.remove(call.report) {
            report.fill(self.connections.now, call.place, event);
            self.finish_trace(resolver, report, backpressure);
        }
    }
}
