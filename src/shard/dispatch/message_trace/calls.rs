//! Takes a traced message to one subscriber, and tells the report what became of it. Every call gets one answer.
//!
//! The subscriber's own shard describes it and delivers in one step, so a report names the queue member that really got
//! the message, and a subscription that the message ends. Calls use the rings, as the message itself would.

use super::report::{CLIENT, Event};
use super::text;
use crate::base::ids::{ConnAddr, ShardId, SubId};
use crate::jetstream::{Output, TraceLabel};
use crate::protocol::Message;
use crate::rings::{Envelope, Origin, Recipient};
use crate::shard::conn::Connection;
use crate::shard::dispatch::walk::{BudgetUse, Exclusion};
use crate::shard::dispatch::{Backpressure, Dispatcher};
use crate::shard::work::MATCH_ENTRY;
use crate::sublist::{Group, Resolver, Target};

/// What a call and an answer are charged.
const CALL_WORK: usize = 64 * MATCH_ENTRY;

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

pub fn name_of(conn: &Connection) -> Option<String> {
    conn.peer.session().metadata().map(|it| it.name.to_string()).filter(|name| !name.is_empty())
}

impl Dispatcher {
    /// Calls on a subscription, on whichever shard it is. `group` names the queue group whose other members may take its
    /// place. The envelope must be the port's current message.
    ///
    /// Over a ring, a call is its label, its target and its group, and an answer is the label alone.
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
        let words = [target.conn.to_bits(), target.sub.slot, target.sub.generation].map(u32::to_ne_bytes);
        let note = [call.label().bytes(), words.as_flattened(), group.unwrap_or_default()].concat();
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
        let (cid, name, is_listed) = (conn.client().0, name_of(conn), conn.peer.is_client());
        let (filter, queue) = (text(&sub.filter), sub.group().map(text));
        let (message, is_open) = ((&envelope.message, envelope.forwarded_to()), conn.socket.takes_output());
        let obstacle = match Exclusion::of(envelope, conn.client(), sub.deny_filter()) {
            Some(Exclusion::NoEcho) => Some("of no echo"),
            Some(Exclusion::Denied) => Some("subscription denies this subject"),
            None if is_open && call.is_dry_run => None,
            None if is_open && self.deliver_here(target, message, envelope.shared_tail, backpressure) => None,
            None => Some("client is closed"),
        };
        let error = obstacle.map(|obstacle| format!("Not delivered because {obstacle}"));
        let event =
            is_listed.then_some(Event::Egress { kind: CLIENT, cid, name, acc: None, sub: filter, queue, error });
        if obstacle.is_none() { Outcome::Taken(event) } else { Outcome::Declined(event) }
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
        let Some((words, group)) = rest.split_first_chunk::<12>() else {
            let event = serde_json::from_slice(envelope.message.payload()).expect("another shard wrote it");
            return self.answer(resolver, call, event, &envelope.origin, backpressure);
        };
        let [conn, slot, generation] = std::array::from_fn(|index| u32::from_ne_bytes(words.as_chunks().0[index]));
        let target = Target { conn: ConnAddr::from_bits(conn), sub: SubId { slot, generation } };
        let group = Some(group).filter(|name| !name.is_empty());
        let mut outcome = self.call(call, target, group, envelope, backpressure);
        if let (Outcome::Declined(_), Some(name)) = (&outcome, group) {
            let call_again = |this: &mut Self, group: Group<'_>| this.call_group(call, group, envelope, backpressure);
            outcome = self.revisit_group(resolver, envelope, name, call_again).unwrap_or(outcome);
        }
        if let Outcome::Declined(_) = outcome {
            self.send_no_responders(resolver, envelope);
        }
        if let Outcome::Taken(event) | Outcome::Declined(event) = outcome {
            self.answer(resolver, call, event, &envelope.origin, backpressure);
        }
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
            if report.is_complete() {
                self.send_report(resolver, report, backpressure);
            } else {
                self.traces.waiting.insert(report);
                self.shed_reports(resolver, backpressure);
            }
        }
    }
}
