//! Takes a traced message along its routes and through imports, by the rules of `fan_out` and `cross`.

use std::sync::Arc;

use super::calls::{Call, Outcome};
use super::export::Export;
use super::report::{Approach, Event, Report};
use super::{request, text};
use crate::auth::{Import, Mapped, ServiceImport};
use crate::jetstream::Engine;
use crate::protocol::Message;
use crate::rings::{Envelope, Origin, SHARED_BYTES_MIN};
use crate::shard::dispatch::imports::ImportedMessage;
use crate::shard::dispatch::{Backpressure, Dispatcher, is_barred};
use crate::shard::work::MATCH_ENTRY;
use crate::sublist::{ImportTarget, Resolver, Target};

impl Dispatcher {
    /// `export` is the stream import that has just brought the message here. Returns whether anybody heard.
    pub(super) fn walk(
        &mut self,
        resolver: &mut Resolver,
        imported: ImportedMessage<'_>,
        export: Option<Export>,
        report: &mut Report,
        backpressure: &mut Backpressure,
    ) -> bool {
        let ImportedMessage { message, origin, .. } = imported;
        let account = (origin.account != report.account)
            .then(|| self.connections.settings.policy.account(origin.account).name.clone());
        let approach = Arc::new(Approach { account, export });
        let matches = resolver.resolve(origin.account, message.subject);
        let (services, connections): (Vec<Target>, Vec<Target>) =
            matches.plain().iter().partition(|it| it.sub.is_service());
        let recipients = matches.plain().len() + matches.group_count();
        let shared_tail = (message.tail.len() >= SHARED_BYTES_MIN && recipients > services.len())
            .then(|| self.payloads.share(message.tail));
        let wants_status = origin.wants_status && recipients == 1 && !message.reply().is_empty();
        let envelope =
            Envelope { message, shared_tail: shared_tail.as_ref(), origin: Origin { wants_status, ..origin } };
        let mut is_heard = false;
        self.port.begin_message();
        for target in connections {
            let call = self.new_call(report, &approach);
            let outcome = self.call(call, target, b"", &envelope, backpressure);
            is_heard |= self.note(report, call, outcome);
        }
        for group in matches.groups() {
            let call = self.new_call(report, &approach);
            let outcome = self.call_group(call, group, &envelope, backpressure);
            is_heard |= self.note(report, call, outcome);
        }
        self.connections.work.add(resolver.take_entries_built() * MATCH_ENTRY);
        self.budget.enter_imports(services.len());
        for target in services {
            self.connections.work.add(message.tail.len());
            is_heard |= if target.sub.is_import() {
                imported.may_cross() && self.walk_across(resolver, target, imported, report, backpressure)
            } else if is_barred(target, imported.destination) {
                false
            } else {
                self.walk_to_jetstream(target, &imported, (report, &approach), backpressure);
                true
            };
        }
        self.leave_imports(origin.account);
        is_heard
    }

    fn new_call(&self, report: &mut Report, approach: &Arc<Approach>) -> Call {
        let (place, is_dry_run) = (report.reserve(approach), report.request.is_dry_run);
        Call { shard: self.connections.id, report: report.id, place, is_dry_run }
    }

    /// Returns whether anybody heard.
    fn note(&self, report: &mut Report, call: Call, outcome: Outcome) -> bool {
        let is_heard = !matches!(outcome, Outcome::Declined(_));
        if let Outcome::Taken(event) | Outcome::Declined(event) = outcome {
            report.fill(self.connections.now, call.place, event);
        }
        is_heard
    }

    /// Only a message to be stored makes an event. A dry run of a request or an ack goes nowhere.
    fn walk_to_jetstream(
        &mut self,
        target: Target,
        &ImportedMessage { message, origin, .. }: &ImportedMessage<'_>,
        (report, approach): (&mut Report, &Arc<Approach>),
        backpressure: &mut Backpressure,
    ) {
        self.port.begin_message();
        if let Some(stream) = Engine::traced(target) {
            let subject = [self.new_call(report, approach).label().bytes(), message.subject].concat();
            let mut tail = Vec::new();
            let message = Message { subject: &subject, ..disarmed(message, &mut tail) };
            self.serve(stream, &Envelope { message, shared_tail: None, origin }, backpressure);
        } else if !report.request.is_dry_run {
            self.serve(target, &Envelope { message, shared_tail: None, origin }, backpressure);
        }
    }

    fn walk_across(
        &mut self,
        resolver: &mut Resolver,
        import_target: Target,
        imported: ImportedMessage<'_>,
        report: &mut Report,
        backpressure: &mut Backpressure,
    ) -> bool {
        let ImportTarget::Import(id) = ImportTarget::of(import_target.sub) else {
            // A response makes no event: the requester has allowed no tracing, and its reply subject is its own.
            let (earlier, mut tail) = (self.import_targets.len(), Vec::new());
            let message = disarmed(imported.message, &mut tail);
            return report.request.is_dry_run || {
                self.import_targets.push(import_target.sub);
                self.cross(resolver, earlier, ImportedMessage { message, ..imported }, backpressure)
            };
        };
        let settings = Arc::clone(&self.connections.settings);
        let Some(import) = settings.policy.imports.get(id) else { return false };
        if let Some(service) = &import.service {
            let pass =
                |this: &mut Self| this.walk_to_service(resolver, (import, service), imported, report, backpressure);
            return self.within_budget(service, &imported, pass);
        } else if imported.past.has_crossed {
            return false;
        }
        let mut renamed = Vec::new();
        import.rename.apply(imported.message.subject, &mut self.rng, &mut renamed);
        let (account, moved) = (settings.policy.account(import.to).name.clone(), imported.copied(import.to, &renamed));
        if import.allows_trace {
            let export = Export::new(import, account, &renamed, &mut self.rng);
            return self.walk(resolver, moved, Some(export), report, backpressure);
        }
        // One event, however many listen. It tells no more of them than the no-responders status does.
        let is_heard = if report.request.is_dry_run {
            let matches = resolver.resolve(import.to, &renamed);
            !matches.plain().iter().all(|&it| it.sub.is_import() || is_barred(it, &renamed))
                || matches.group_count() > 0
        } else {
            self.spread(resolver, moved, backpressure)
        };
        if is_heard {
            report.add(self.connections.now, Event::StreamExport { acc: account, to: text(&renamed) });
        }
        is_heard
    }

    fn walk_to_service(
        &mut self,
        resolver: &mut Resolver,
        (import, service): (&Import, &ServiceImport),
        imported: ImportedMessage<'_>,
        report: &mut Report,
        backpressure: &mut Backpressure,
    ) -> bool {
        let (mut renamed, mut buffer) = (Vec::new(), Vec::new());
        import.rename.apply(imported.message.subject, &mut self.rng, &mut renamed);
        let exporter = self.connections.settings.policy.account(import.to);
        let mapped = exporter.mappings.apply(&renamed, &mut self.connections.walk, &mut self.rng, &mut buffer);
        let subject = if mapped == Mapped::Renamed { &buffer } else { &renamed };
        // The exporter's mappings are its own business, unless it allows tracing.
        let (from, to) = (text(imported.message.subject), text(if import.allows_trace { subject } else { &renamed }));
        report.add(self.connections.now, Event::ServiceImport { acc: exporter.name.clone(), from, to });
        if mapped == Mapped::Dropped {
            return false;
        } else if report.request.is_dry_run {
            return import.allows_trace
                && self.walk(resolver, imported.moved_to_service(import.to, subject), None, report, backpressure);
        }
        let mut tail = Vec::new();
        let imported = ImportedMessage { message: disarmed(imported.message, &mut tail), ..imported };
        self.request(
            resolver,
            service,
            (import.to, subject),
            imported,
            backpressure,
            |this, resolver, request, backpressure| {
                if import.allows_trace {
                    this.walk(resolver, request, None, report, backpressure)
                } else {
                    this.spread(resolver, request, backpressure)
                }
            },
        )
    }
}

fn disarmed<'a>(message: Message<'a>, tail: &'a mut Vec<u8>) -> Message<'a> {
    Message::compose(message.subject, message.reply(), &request::disarmed(message.headers()), message.payload(), tail)
}
