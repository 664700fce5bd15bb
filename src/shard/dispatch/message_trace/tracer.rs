//! The visitor that observes the walk of a traced message, and writes what it sees into the report.

use std::sync::Arc;

use super::calls::{Outcome, ReportSlot};
use super::export::Export;
use super::report::{DeliveryPath, Event, Report};
use super::request::{self, DESTINATION, DRY_RUN, HOP};
use super::text;
use crate::accounts::Import;
use crate::base::ids::{EntryKind, LinkId, Via};
use crate::jetstream::Engine;
use crate::protocol::Message;
use crate::protocol::link::Forwarding;
use crate::rings::Envelope;
use crate::shard::dispatch::forecast::Forecast;
use crate::shard::dispatch::imports::{ImportPath, ServiceRequest};
use crate::shard::dispatch::routed_replies::RoutedVisitor;
use crate::shard::dispatch::walk::Visitor;
use crate::shard::dispatch::{Backpressure, Dispatcher};
use crate::sublist::{Group, Resolver, Target};

/// How the reports of other servers get from the account being walked to whoever asked for them.
#[derive(Clone, Copy)]
pub enum ReturnPath<'a> {
    /// The message's own headers say.
    AsAsked,
    /// Beyond a service import, this subject stands in for the destination.
    StandIn(&'a [u8]),
    /// No subject could be made to stand in, so the trace ends on this server.
    Missing,
}

/// Observes the walk in one account. An import that allows tracing starts another for the account beyond it.
pub struct Tracer<'a> {
    report: &'a mut Report,
    delivery_path: Arc<DeliveryPath>,
    return_path: ReturnPath<'a>,
    backpressure: &'a mut Backpressure,
}

impl<'a> Tracer<'a> {
    /// For the account that the message has come into.
    pub fn new(report: &'a mut Report, backpressure: &'a mut Backpressure) -> Self {
        Self { report, delivery_path: Arc::default(), return_path: ReturnPath::AsAsked, backpressure }
    }

    /// Traces a message in its present account and beyond. Returns whether anybody heard.
    pub fn walk(
        &mut self,
        dispatcher: &mut Dispatcher,
        resolver: &mut Resolver,
        envelope: &Envelope<'_>,
        path: ImportPath,
    ) -> bool {
        let may_be_routed = matches!(envelope.origin.via, Via::Local | Via::Leaf) || envelope.has_left_account;
        may_be_routed && dispatcher.visit_if_routed_reply(resolver, envelope, self)
            || dispatcher.walk(resolver, envelope, path, self)
    }

    /// For the account that an import has brought the message to. `export` is given for a stream import.
    fn beyond_import(
        dispatcher: &Dispatcher,
        (there, export): (&Envelope<'_>, Option<Export>),
        return_path: ReturnPath<'a>,
        report: &'a mut Report,
        backpressure: &'a mut Backpressure,
    ) -> Self {
        let account = Some(there.origin.account).filter(|&account| account != report.account);
        let account = account.map(|account| dispatcher.connections.accounts.name_of(account).into());
        Self { report, delivery_path: Arc::new(DeliveryPath { account, export }), return_path, backpressure }
    }

    /// Traces a request beyond a service import that allows it.
    fn walk_in_exporter(
        &mut self,
        dispatcher: &mut Dispatcher,
        resolver: &mut Resolver,
        request: &ServiceRequest<'_>,
        subject: &[u8],
    ) -> bool {
        let destination = match self.return_path {
            ReturnPath::AsAsked => Some(&self.report.request.destination[..]),
            ReturnPath::StandIn(destination) => Some(destination),
            ReturnPath::Missing => None,
        };
        let (mut stand_in, earlier_hops) = (Vec::new(), self.report.hops_begun());
        let slot = destination.and_then(|it| dispatcher.stand_in_for_reports(resolver, request, it, &mut stand_in));
        let return_path = if slot.is_some() { ReturnPath::StandIn(&stand_in) } else { ReturnPath::Missing };
        let (is_dry_run, report) = (self.is_dry_run(), &mut *self.report);
        let mut go_on = |dispatcher: &mut Dispatcher,
                         resolver: &mut Resolver,
                         there: &Envelope<'_>,
                         path: ImportPath,
                         backpressure: &mut Backpressure| {
            let mut tracer = Tracer::beyond_import(dispatcher, (there, None), return_path, report, backpressure);
            tracer.walk(dispatcher, resolver, there, path)
        };
        let is_heard = if is_dry_run {
            let (there, path) = request.in_exporter(subject);
            go_on(dispatcher, resolver, &there, path, self.backpressure)
        } else {
            dispatcher.send_request(resolver, request, self.backpressure, go_on)
        };
        if let Some(unused) = slot.filter(|_| self.report.hops_begun() == earlier_hops) {
            dispatcher.requests.remove(unused);
        }
        is_heard
    }

    /// Sends the message over a link, with the headers that continue the trace there.
    fn cross(
        &mut self,
        dispatcher: &mut Dispatcher,
        link: LinkId,
        forwarding: Forwarding<'_>,
        envelope: &Envelope<'_>,
    ) -> bool {
        let stand_in = match self.return_path {
            ReturnPath::AsAsked => None,
            ReturnPath::StandIn(destination) => Some(destination),
            ReturnPath::Missing => {
                return self.is_dry_run() || dispatcher.send_to_link(link, forwarding, envelope, self.backpressure);
            }
        };
        let (call, hop, message) = (self.new_call(dispatcher), self.report.begin_hop(), envelope.message);
        let mut replaced = vec![(HOP, hop.as_bytes())];
        if stand_in.is_none() && dispatcher.asks_for_trace(&message) {
            // Only the destination that was checked goes on, whatever else the headers have come to say.
            replaced.push((DESTINATION, &self.report.request.destination));
        }
        if let Some(destination) = stand_in {
            // Beside a `traceparent` the header for a dry run meant nothing, and beside a destination it would.
            let dry_run: &[u8] = if call.is_dry_run { b"true" } else { b"" };
            replaced.extend([(DESTINATION, destination), (DRY_RUN, dry_run)]);
        }
        let (mut headers, mut tail) = (Vec::new(), Vec::new());
        request::write_replacing(message.headers(), &replaced, &mut headers);
        let message = Message::compose(message.subject, message.reply(), &headers, message.payload(), &mut tail);
        dispatcher.connections.work.add(message.tail.len());
        dispatcher.port.begin_message();
        let outcome = dispatcher.call_link(call, link, forwarding, &envelope.with_message(message), self.backpressure);
        dispatcher.port.begin_message();
        self.record(dispatcher, call, outcome)
    }

    fn is_dry_run(&self) -> bool {
        self.report.request.is_dry_run
    }

    /// Keeps the next place in the report for a subscriber, a link or a stream.
    fn new_call(&mut self, dispatcher: &Dispatcher) -> ReportSlot {
        let place = self.report.reserve(&self.delivery_path);
        ReportSlot { shard: dispatcher.connections.id, report: self.report.id, place, is_dry_run: self.is_dry_run() }
    }

    /// Fills the call's place, unless another shard will. Returns whether anybody heard, or may yet.
    fn record(&mut self, dispatcher: &Dispatcher, call: ReportSlot, outcome: Outcome) -> bool {
        let is_heard = !matches!(outcome, Outcome::Declined(_));
        if let Outcome::Taken(event) | Outcome::Declined(event) = outcome {
            self.report.fill(dispatcher.connections.now, call.place, event);
        }
        is_heard
    }
}

impl RoutedVisitor for Tracer<'_> {
    fn routed_reply(&mut self, dispatcher: &mut Dispatcher, link: LinkId, envelope: &Envelope<'_>) -> bool {
        self.cross(dispatcher, link, Forwarding::default(), envelope)
    }
}

impl Visitor for Tracer<'_> {
    fn subscription(&mut self, dispatcher: &mut Dispatcher, target: Target, envelope: &Envelope<'_>) -> bool {
        let call = self.new_call(dispatcher);
        let outcome = dispatcher.call(call, target, None, envelope, self.backpressure);
        self.record(dispatcher, call, outcome)
    }

    fn group(&mut self, dispatcher: &mut Dispatcher, group: Group<'_>, envelope: &Envelope<'_>) -> bool {
        let call = self.new_call(dispatcher);
        let outcome = dispatcher.call_group(call, group, envelope, self.backpressure);
        self.record(dispatcher, call, outcome)
    }

    fn link(
        &mut self,
        dispatcher: &mut Dispatcher,
        link: Target,
        forwarding: Forwarding<'_>,
        envelope: &Envelope<'_>,
    ) -> bool {
        self.cross(dispatcher, link.link(), forwarding, envelope)
    }

    /// Only a message to be stored makes an event. A dry run of a request or an ack goes nowhere.
    fn jetstream(&mut self, dispatcher: &mut Dispatcher, target: Target, envelope: &Envelope<'_>) -> bool {
        if let Some(stream) = Engine::traced(target) {
            let subject = [self.new_call(dispatcher).label().bytes(), envelope.message.subject].concat();
            let mut tail = Vec::new();
            let labelled = disarmed(dispatcher, envelope, &mut tail).showing(&subject);
            dispatcher.serve_rewritten(stream, &labelled, self.backpressure);
        } else if !self.is_dry_run() {
            dispatcher.serve_matched(target, envelope, self.backpressure);
        }
        true
    }

    /// A subscription declines the call, and says why. The API makes no event.
    fn excluded(&mut self, dispatcher: &mut Dispatcher, target: Target, envelope: &Envelope<'_>) {
        if target.sub.kind() == EntryKind::Subscription {
            self.subscription(dispatcher, target, envelope);
        }
    }

    fn stream_import(
        &mut self,
        dispatcher: &mut Dispatcher,
        resolver: &mut Resolver,
        import: &Import,
        copy: &Envelope<'_>,
    ) -> bool {
        let (account, path) = (dispatcher.connections.accounts.name_of(import.to).into(), ImportPath::default());
        if import.allows_trace {
            let export = Export::new(import, account, copy.destination, &mut dispatcher.rng);
            // Another server would send its report in the importer's account.
            let mut tracer = Tracer::beyond_import(
                dispatcher,
                (copy, Some(export)),
                ReturnPath::Missing,
                self.report,
                self.backpressure,
            );
            return tracer.walk(dispatcher, resolver, copy, path);
        }
        // The report gets one event, however many listen. That tells no more than the no-responders status does.
        let is_heard = if self.is_dry_run() {
            dispatcher.walk(resolver, copy, path, &mut Forecast::new(copy.origin.conn))
        } else {
            dispatcher.deliver_all(resolver, copy, path, self.backpressure)
        };
        if is_heard {
            let event = Event::StreamExport { acc: account, to: text(copy.destination) };
            self.report.add(dispatcher.connections.now, event);
        }
        is_heard
    }

    fn service_import(
        &mut self,
        dispatcher: &mut Dispatcher,
        resolver: &mut Resolver,
        request: &ServiceRequest<'_>,
    ) -> bool {
        let &ServiceRequest { import, envelope, renamed, subject, .. } = request;
        // The report shows the exporter's mappings only if the exporter allows tracing.
        let to = text(subject.filter(|_| import.allows_trace).unwrap_or(renamed));
        let acc = dispatcher.connections.accounts.name_of(import.to).into();
        self.report.add(dispatcher.connections.now, Event::ServiceImport { acc, from: text(envelope.destination), to });
        let (is_dry_run, mut tail) = (self.is_dry_run(), Vec::new());
        let envelope = if is_dry_run { *envelope } else { disarmed(dispatcher, envelope, &mut tail) };
        let request = ServiceRequest { envelope: &envelope, ..*request };
        match subject.filter(|_| import.allows_trace) {
            Some(subject) => self.walk_in_exporter(dispatcher, resolver, &request, subject),
            None => {
                !is_dry_run && dispatcher.send_request(resolver, &request, self.backpressure, Dispatcher::deliver_all)
            }
        }
    }

    /// A response makes no event: the requester has allowed no tracing, and its reply subject is its own.
    fn response(
        &mut self,
        dispatcher: &mut Dispatcher,
        resolver: &mut Resolver,
        envelope: &Envelope<'_>,
        path: ImportPath,
    ) -> bool {
        let mut tail = Vec::new();
        let response = disarmed(dispatcher, envelope, &mut tail);
        self.is_dry_run() || dispatcher.send_response(resolver, &response, path, self.backpressure)
    }
}

fn disarmed<'a>(dispatcher: &mut Dispatcher, envelope: &Envelope<'a>, tail: &'a mut Vec<u8>) -> Envelope<'a> {
    envelope.with_message(dispatcher.disarmed(&envelope.message, tail))
}
