//! Takes messages into other accounts: through imports, and back as the responses to imported services.
//!
//! A message crosses on its publisher's shard, straight after its own account's subscribers have had it, so it stays
//! in order with that publisher's others. As in nats-server, services chain and streams do not: a message that has
//! crossed once is exported as a stream no further, and a stream's copy crosses nothing.

use std::sync::Arc;
use std::time::Duration;

use super::requester::{self, Requester};
use super::responses::{Request, RequestId};
use super::service_latency::{Measurement, Outcome};
use super::{Backpressure, Dispatcher};
use crate::auth::{Import, Mapped, ServiceImport};
use crate::base::ids::{AccountId, ConnAddr, ConnId};
use crate::config::ResponseType;
use crate::protocol::Message;
use crate::rings::{Envelope, Origin, Recipient};
use crate::shard::work::MATCH_ENTRY;
use crate::sublist::{ImportTarget, Resolver, Target};

/// What one crossing is charged, besides its bytes.
const IMPORT_WORK: usize = 16 * MATCH_ENTRY;
/// A consumer's reply subjects say what they acknowledge, and go through imports of their own.
const ACK_PREFIX: &[u8] = b"$JS.ACK.";

/// A message in the account that `origin` names.
#[derive(Clone, Copy)]
pub struct ImportedMessage<'a> {
    pub message: Message<'a>,
    /// Empty for what a client has published or asked. For anything else, the subject of its route.
    pub destination: &'a [u8],
    pub origin: Origin,
    pub past: Past,
}

#[derive(Clone, Copy, Default)]
pub struct Past {
    pub has_crossed: bool,
    services_passed: u16,
    /// A stream import made it, and it goes no further.
    is_copy: bool,
    /// It reports on another message, and is not reported on in its turn.
    pub is_report: bool,
    /// Where it first went to a service: the requester's account, and whether that import shares.
    first_request: Option<(AccountId, bool)>,
}

/// How long a stand-in works, and for how many responses.
#[derive(Clone, Copy)]
struct ResponseTerms {
    import: u32,
    response_type: ResponseType,
    threshold: Duration,
}

impl<'a> ImportedMessage<'a> {
    pub fn new(message: &Message<'a>, destination: &'a [u8], origin: &Origin) -> Self {
        Self { message: *message, destination, origin: *origin, past: Past::default() }
    }

    fn routed_subject(&self) -> &'a [u8] {
        if self.destination.is_empty() { self.message.subject } else { self.destination }
    }

    /// As a copy or a response. A stored message keeps the subject that it was stored under.
    fn moved(mut self, account: AccountId, subject: &'a [u8]) -> Self {
        if self.routed_subject() == self.message.subject {
            self.message.subject = subject;
        }
        self.destination = subject;
        self.origin = Origin { account, wants_status: false, ..self.origin };
        self.past.has_crossed = true;
        self
    }

    pub fn copied(mut self, account: AccountId, subject: &'a [u8]) -> Self {
        self.past.is_copy = true;
        self.moved(account, subject)
    }

    pub fn may_cross(&self) -> bool {
        !self.past.is_copy
    }

    /// As a request. A service acts on the subject, so it sees only the one that the import has let through.
    pub fn moved_to_service(mut self, account: AccountId, subject: &'a [u8]) -> Self {
        self.past.services_passed += 1;
        let destination = if self.destination.is_empty() { &[] } else { subject };
        Self { message: Message { subject, ..self.message }, destination, ..self.moved(account, subject) }
    }
}

impl Dispatcher {
    /// Follows the crossings that `fan_out` has noted since there were `earlier` ones. Returns whether anybody heard.
    #[inline(never)]
    pub fn cross(
        &mut self,
        resolver: &mut Resolver,
        earlier: usize,
        imported: ImportedMessage<'_>,
        backpressure: &mut Backpressure,
    ) -> bool {
        let (settings, mut is_heard) = (Arc::clone(&self.connections.settings), false);
        self.budget.enter_imports(self.import_targets.len() - earlier);
        for index in earlier..self.import_targets.len() {
            self.connections.work.add(IMPORT_WORK);
            is_heard |= match ImportTarget::of(self.import_targets[index]) {
                _ if !imported.may_cross() => false,
                ImportTarget::Import(id) => settings
                    .policy
                    .imports
                    .get(id)
                    .is_some_and(|import| self.import(resolver, import, imported, backpressure)),
                _ => {
                    let token = imported.routed_subject().strip_prefix(settings.policy.response_prefix.as_bytes());
                    token
                        .and_then(RequestId::read)
                        .is_some_and(|request_id| self.respond(resolver, request_id, imported, backpressure))
                }
            };
        }
        self.import_targets.truncate(earlier);
        self.leave_imports(imported.origin.account);
        is_heard
    }

    pub fn leave_imports(&mut self, account: AccountId) {
        self.budget.leave_imports(self.connections.now, &self.connections.settings.policy.account(account).name);
    }

    /// Runs `pass`, unless the message has been through this service's export or has spent its budget. Returns whether
    /// anybody heard.
    pub fn within_budget(
        &mut self,
        service: &ServiceImport,
        ImportedMessage { message, past, .. }: &ImportedMessage<'_>,
        pass: impl FnOnce(&mut Self) -> bool,
    ) -> bool {
        let len = message.subject.len() + message.tail.len();
        if !self.budget.enter_service(service, past.services_passed.into(), len) {
            return false;
        }
        let is_heard = pass(self);
        self.budget.leave_service();
        is_heard
    }

    /// Gives a message to its route in its present account, and to whatever lies beyond.
    pub fn spread(
        &mut self,
        resolver: &mut Resolver,
        imported: ImportedMessage<'_>,
        backpressure: &mut Backpressure,
    ) -> bool {
        let ImportedMessage { message, destination, origin, .. } = &imported;
        let (matches, earlier) =
            (resolver.resolve(origin.account, imported.routed_subject()), self.import_targets.len());
        let is_heard = self.fan_out(matches, message, destination, origin, backpressure);
        self.connections.work.add(resolver.take_entries_built() * MATCH_ENTRY);
        is_heard | (self.import_targets.len() > earlier && self.cross(resolver, earlier, imported, backpressure))
    }

    fn import(
        &mut self,
        resolver: &mut Resolver,
        import: &Import,
        imported: ImportedMessage<'_>,
        backpressure: &mut Backpressure,
    ) -> bool {
        let mut pass = |this: &mut Self| this.pass_import(resolver, import, imported, backpressure);
        match &import.service {
            Some(service) => self.within_budget(service, &imported, pass),
            None => !imported.past.has_crossed && pass(self),
        }
    }

    fn pass_import(
        &mut self,
        resolver: &mut Resolver,
        import: &Import,
        imported: ImportedMessage<'_>,
        backpressure: &mut Backpressure,
    ) -> bool {
        let [mut renamed, mut mapped] = [(); 2].map(|()| self.connections.buffers.take_vec());
        import.rename.apply(imported.routed_subject(), &mut self.rng, &mut renamed);
        let is_heard = if let Some(service) = &import.service {
            let mappings = &self.connections.settings.policy.account(import.to).mappings;
            match mappings.apply(&renamed, &mut self.connections.walk, &mut self.rng, &mut mapped) {
                Mapped::No => {
                    self.request(resolver, service, (import.to, &renamed), imported, backpressure, Self::spread)
                }
                Mapped::Renamed => {
                    self.request(resolver, service, (import.to, &mapped), imported, backpressure, Self::spread)
                }
                Mapped::Dropped => false,
            }
        } else {
            self.spread(resolver, imported.copied(import.to, &renamed), backpressure)
        };
        [mapped, renamed].into_iter().for_each(|buffer| self.connections.buffers.give_vec(buffer));
        is_heard
    }

    /// `spread` takes the request on from there, and says whether anybody heard.
    pub fn request(
        &mut self,
        resolver: &mut Resolver,
        service: &ServiceImport,
        (to, subject): (AccountId, &[u8]),
        imported: ImportedMessage<'_>,
        backpressure: &mut Backpressure,
        spread: impl FnOnce(&mut Self, &mut Resolver, ImportedMessage<'_>, &mut Backpressure) -> bool,
    ) -> bool {
        let [mut reply, mut headers, mut tail] = [(); 3].map(|()| self.connections.buffers.take_vec());
        let ImportedMessage { message, origin, past, .. } = imported;
        let (first_account, shares) = past.first_request.unwrap_or((origin.account, service.shares));
        let via = past.first_request.map(|_| origin.account);
        let names_server = service.shares || self.connections.settings.policy.system_account == Some(to);
        let mut asker = Requester::of(&self.connections, &Origin { account: first_account, ..origin }, shares);
        asker.add_route(&self.connections, via, names_server);
        requester::write_headers(message.headers(), &asker, &mut headers);

        let mut measurement = service.latency.as_ref().filter(|_| !past.is_report).and_then(|latency| {
            let asker = Requester::of(&self.connections, &origin, service.shares);
            Measurement::begin(latency, (&message, &asker), (to, self.connections.now), &mut self.rng)
        });
        let terms = ResponseTerms {
            import: service.id,
            response_type: service.response_type,
            threshold: service.response_threshold,
        };
        let slot = self.stand_in(resolver, &imported, to, terms, &mut measurement, &mut reply);
        let mut request = imported.moved_to_service(to, subject);
        request.message = Message::compose(request.message.subject, &reply, &headers, message.payload(), &mut tail);
        request.past.first_request = Some((first_account, shares));
        self.connections.work.add(request.message.tail.len());
        let is_heard = spread(self, resolver, request, backpressure);

        if let Some(unanswerable) = measurement {
            self.report(resolver, *unanswerable, Outcome::NoReplySubject, backpressure);
        } else if let Some(unheard) =
            slot.filter(|_| !is_heard).and_then(|slot| self.requests.remove(slot)?.measurement)
        {
            self.report(resolver, *unheard, Outcome::NoResponders, backpressure);
        }
        [tail, headers, reply].into_iter().for_each(|buffer| self.connections.buffers.give_vec(buffer));
        is_heard
    }

    /// Writes the reply subject that a message has in account `to`. If that is a stand-in, it takes the measurement
    /// and returns the request's slot.
    fn stand_in(
        &mut self,
        resolver: &mut Resolver,
        ImportedMessage { message, origin, .. }: &ImportedMessage<'_>,
        to: AccountId,
        ResponseTerms { import, response_type, threshold }: ResponseTerms,
        measurement: &mut Option<Box<Measurement>>,
        out: &mut Vec<u8>,
    ) -> Option<u32> {
        let reply = message.reply();
        if reply.is_empty() || reply.starts_with(ACK_PREFIX) {
            out.extend_from_slice(reply);
            return None;
        }
        let secret = self.requests.next_secret(measurement.is_some());
        let slot = self.requests.insert(Request {
            account: origin.account,
            reply: reply.into(),
            responder: to,
            import,
            response_type,
            threshold,
            expires_at: self.connections.now + threshold,
            secret,
            measurement: measurement.take(),
        });
        out.extend_from_slice(self.connections.settings.policy.response_prefix.as_bytes());
        let is_relayed =
            self.connections.shared.rings.shards() > 1 && self.may_leave_shard(resolver, origin.account, reply);
        RequestId { shard: self.connections.id, asker: origin.conn.conn(), slot, secret, is_relayed }.write(out);
        Some(slot)
    }

    /// Whether a response to this reply subject may go on from here to another shard.
    fn may_leave_shard(&mut self, resolver: &mut Resolver, account: AccountId, reply: &[u8]) -> bool {
        let (here, policy) = (self.connections.id, &self.connections.settings.policy);
        if policy.account(account).mappings.cover(reply, &mut self.connections.walk) {
            return true;
        }
        let leads_away = |target: &Target| match target.sub.is_import().then(|| ImportTarget::of(target.sub)) {
            None => target.conn.shard() != here,
            Some(ImportTarget::Import(id)) => policy.imports.get(id).is_some_and(|import| import.service.is_some()),
            Some(_) => {
                let request_id = reply.strip_prefix(policy.response_prefix.as_bytes()).and_then(RequestId::read);
                request_id.is_some_and(|request_id| request_id.shard != here || request_id.is_relayed)
            }
        };
        let matches = resolver.resolve_uncached(account, reply);
        matches.plain().iter().any(leads_away)
            || matches.groups().any(|group| group.members_from(0).any(|member| leads_away(&member.target)))
    }

    /// Takes a response to the shard that remembers its request.
    fn respond(
        &mut self,
        resolver: &mut Resolver,
        request_id: RequestId,
        imported: ImportedMessage<'_>,
        backpressure: &mut Backpressure,
    ) -> bool {
        let (RequestId { shard, asker, slot, secret, is_relayed }, origin) =
            (request_id, Origin { wants_status: false, ..imported.origin });
        let is_remote = shard != self.connections.id;
        if shard.index() >= self.connections.shared.rings.shards()
            || !self.budget.admit_response(imported.message.tail.len(), is_remote)
        {
            return false;
        }
        if is_remote && is_relayed {
            backpressure.awaits_relay = true;
            backpressure.is_flush_due = true;
        }
        let mut send = |this: &mut Self, import_target: ImportTarget, message: Message<'_>, destination: &[u8]| {
            let sub = import_target.target().sub;
            if !is_remote {
                return this.take_response(
                    resolver,
                    import_target,
                    ImportedMessage { message, destination, ..imported },
                    backpressure,
                );
            }
            this.port.begin_message();
            this.port.send(shard, &Envelope { message, shared_tail: None, origin }, Recipient::plain(sub, destination));
            this.note_sent(Target { conn: ConnAddr::new(shard, asker), sub }, backpressure);
            true
        };
        if request_id.is_measured() {
            let responder =
                serde_json::to_vec(&Requester::of(&self.connections, &origin, true)).expect("it is plain data");
            let mut tail = Vec::new();
            let message = Message::compose(imported.routed_subject(), b"", b"", &responder, &mut tail);
            send(self, ImportTarget::Responder { slot, secret }, message, b"");
        }
        send(self, ImportTarget::Response { slot, secret }, imported.message, imported.destination)
    }

    /// On the shard that remembers the request. Returns whether anybody heard.
    #[inline(never)]
    pub fn take_response(
        &mut self,
        resolver: &mut Resolver,
        import_target: ImportTarget,
        imported: ImportedMessage<'_>,
        backpressure: &mut Backpressure,
    ) -> bool {
        let (ImportTarget::Response { slot, secret } | ImportTarget::Responder { slot, secret }) = import_target else {
            return false;
        };
        let (now, ImportedMessage { message, origin, .. }) = (self.connections.now, imported);
        let request_id = RequestId { shard: self.connections.id, asker: ConnId(0), slot, secret, is_relayed: false };
        let Some(request) = self.requests.find(now, request_id, origin.account) else { return false };
        if let ImportTarget::Responder { .. } = import_target {
            request.measurement.iter_mut().for_each(|measurement| measurement.note_responder(message.payload()));
            return false;
        }
        request.expires_at = now + request.threshold;
        let Request { account, import, response_type, threshold, .. } = *request;
        if self.connections.settings.policy.imports.get(import).is_none() {
            self.requests.remove(slot);
            return false;
        }
        let [mut destination, mut reply, mut tail] = [(); 3].map(|()| self.connections.buffers.take_vec());
        let mappings = &self.connections.settings.policy.account(account).mappings;
        let mapped = mappings.apply(&request.reply, &mut self.connections.walk, &mut self.rng, &mut destination);
        if mapped == Mapped::No {
            destination.extend_from_slice(&request.reply);
        }
        let measurement = self.requests.take_measurement(slot);
        if response_type == ResponseType::Singleton || message.shape.body_len == 0 {
            self.requests.remove(slot);
        }

        let mut response = imported.moved(account, &destination);
        let terms = ResponseTerms { import, response_type, threshold };
        if self.stand_in(resolver, &imported, account, terms, &mut None, &mut reply).is_some() {
            let subject = response.message.subject;
            response.message = Message::compose(subject, &reply, message.headers(), message.payload(), &mut tail);
        }
        let is_heard = mapped == Mapped::Dropped || self.spread(resolver, response, backpressure);
        if !is_heard && self.requests.find(now, request_id, origin.account).is_some() {
            self.requests.remove(slot);
        }
        if let Some(measurement) = measurement {
            self.report(
                resolver,
                *measurement,
                if is_heard { Outcome::Answered } else { Outcome::Abandoned },
                backpressure,
            );
        }
        [tail, reply, destination].into_iter().for_each(|buffer| self.connections.buffers.give_vec(buffer));
        is_heard
    }

    /// Forgets some of the requests whose threshold has passed.
    #[cold]
    pub fn expire_requests(&mut self, resolver: &mut Resolver) {
        for measurement in self.requests.sweep(self.connections.now) {
            self.report(resolver, *measurement, Outcome::Unanswered, &mut Backpressure::default());
        }
    }
}
