//! The visitor that observes the walk of a traced message, and writes what it sees into the report.

use std::sync::Arc;

use super::calls::{Outcome, ReportSlot};
use super::export::Export;
use super::report::{DeliveryPath, Event, Report};
use super::{request, text};
use crate::accounts::Import;
use crate::base::ids::EntryKind;
use crate::jetstream::Engine;
use crate::protocol::Message;
use crate::protocol::link::Forwarding;
use crate::rings::Envelope;
use crate::shard::dispatch::forecast::Forecast;
use crate::shard::dispatch::imports::{ImportPath, ServiceRequest};
use crate::shard::dispatch::walk::Visitor;
use crate::shard::dispatch::{Backpressure, Dispatcher};
use crate::sublist::{Group, Resolver, Target};

/// Observes the walk in one account. An import that allows tracing starts another for the account beyond it.
pub struct Tracer<'a> {
    report: &'a mut Report,
    delivery_path: Arc<DeliveryPath>,
    backpressure: &'a mut Backpressure,
}

impl<'a> Tracer<'a> {
    /// Traces a message in its present account and beyond. `export` is the stream import that has just brought it there.
    /// Returns whether anybody heard.
    pub fn walk(
        dispatcher: &mut Dispatcher,
        resolver: &mut Resolver,
        (envelope, path): (&Envelope<'_>, ImportPath),
        export: Option<Export>,
        report: &'a mut Report,
        backpressure: &'a mut Backpressure,
    ) -> bool {
        let account = Some(envelope.origin.account).filter(|&account| account != report.account);
        let account = account.map(|account| dispatcher.connections.accounts.name_of(account).into());
        let mut tracer = Self { report, delivery_path: Arc::new(DeliveryPath { account, export }), backpressure };
        dispatcher.walk(resolver, envelope, path, &mut tracer)
    }

    fn is_dry_run(&self) -> bool {
        self.report.request.is_dry_run
    }

    /// Keeps the next place in the report for a subscriber or a stream.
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
        self.is_dry_run() || dispatcher.send_to_link(link.link(), forwarding, envelope, self.backpressure)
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
            return Tracer::walk(dispatcher, resolver, (copy, path), Some(export), self.report, self.backpressure);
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
        if self.is_dry_run() {
            let Some(subject) = subject.filter(|_| import.allows_trace) else { return false };
            let (there, path) = request.in_exporter(subject);
            return Tracer::walk(dispatcher, resolver, (&there, path), None, self.report, self.backpressure);
        }
        let mut tail = Vec::new();
        let request = ServiceRequest { envelope: &disarmed(dispatcher, envelope, &mut tail), ..*request };
        dispatcher.send_request(resolver, &request, self.backpressure, |dispatcher, resolver, there, path, pressure| {
            if import.allows_trace {
                Tracer::walk(dispatcher, resolver, (there, path), None, self.report, pressure)
            } else {
                dispatcher.deliver_all(resolver, there, path, pressure)
            }
        })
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

/// Copies the message with headers that start no new trace.
fn disarmed<'a>(dispatcher: &mut Dispatcher, envelope: &Envelope<'a>, tail: &'a mut Vec<u8>) -> Envelope<'a> {
    let message = envelope.message;
    dispatcher.connections.work.add(message.tail.len());
    let headers = request::disarmed(message.headers());
    envelope.with_message(Message::compose(message.subject, message.reply(), &headers, message.payload(), tail))
}
