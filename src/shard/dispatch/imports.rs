//! Takes a request to an imported service, and brings its responses back.
//!
//! A message enters another account on its publisher's shard, straight after its own account's subscribers have had it,
//! so it stays in order with that publisher's others.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::requester::{self, Requester};
use super::responses::{Request, RequestId};
use super::service_latency::{Measurement, Outcome};
use super::{Backpressure, Dispatcher};
use crate::accounts::{Import, Mapped, ServiceImport};
use crate::base::ids::{AccountId, ConnAddr, EntryKind, ImportId};
use crate::config::ResponseType;
use crate::protocol::Message;
use crate::rings::{Envelope, Origin, OriginKind, Recipient, RequestKey};
use crate::sublist::{Resolver, Target};

/// A consumer's reply subjects say what they acknowledge, and go through imports of their own.
const ACK_PREFIX: &[u8] = b"$JS.ACK.";
/// How far a chain of services is followed back to find a requester's own reply subject.
const STAND_INS_MAX: usize = 16;

/// What a message has passed on the way to its present account. The default is for a message that starts there.
#[derive(Clone, Copy, Default)]
pub struct ImportPath {
    has_left_account: bool,
    services_passed: u16,
    /// The message reports on a request's latency, and is not timed in its turn.
    is_latency_report: bool,
    /// Where the message first went to a service: the requester's account, and whether that import shares.
    first_request: Option<(AccountId, bool)>,
}

impl ImportPath {
    pub fn of_latency_report() -> Self {
        Self { is_latency_report: true, ..Self::default() }
    }

    pub fn has_left_account(self) -> bool {
        self.has_left_account
    }

    pub fn services_passed(self) -> usize {
        self.services_passed.into()
    }
}

/// A message that is about to pass a service import.
#[derive(Clone, Copy)]
pub struct ServiceRequest<'a> {
    pub import: &'a Import,
    pub service: &'a ServiceImport,
    /// The message as it is in the importing account, and how it came there.
    pub envelope: &'a Envelope<'a>,
    pub path: ImportPath,
    /// The subject that the import gives it.
    pub renamed: &'a [u8],
    /// What the exporter's mappings make of that subject; `None` if they drop the message.
    pub subject: Option<&'a [u8]>,
}

impl<'a> ServiceRequest<'a> {
    /// The message and its path once it is in the exporter's account, before its reply and headers are replaced.
    pub fn in_exporter(&self, subject: &'a [u8]) -> (Envelope<'a>, ImportPath) {
        let path = ImportPath {
            has_left_account: true,
            services_passed: self.path.services_passed + 1,
            first_request: Some(self.first_request()),
            ..self.path
        };
        (self.envelope.sent_to_service(self.import.to, subject), path)
    }

    fn first_request(&self) -> (AccountId, bool) {
        self.path.first_request.unwrap_or((self.envelope.origin.account, self.service.shares))
    }
}

/// How long a stand-in reply subject works, and for how many responses.
#[derive(Clone, Copy)]
struct ResponseLimits {
    import: ImportId,
    response_type: ResponseType,
    threshold: Duration,
    /// See [`Request::is_answered`].
    is_answered: bool,
}

fn needs_stand_in(reply: &[u8]) -> bool {
    !reply.is_empty() && !reply.starts_with(ACK_PREFIX)
}

impl Dispatcher {
    /// Gives a request its stand-in reply subject and the requester's identity, and has `go_on` take it from there in
    /// the exporter's account. Returns whether anybody heard, which nobody does if the request cannot be remembered.
    pub fn send_request(
        &mut self,
        resolver: &mut Resolver,
        request: &ServiceRequest<'_>,
        backpressure: &mut Backpressure,
        go_on: impl FnOnce(&mut Self, &mut Resolver, &Envelope<'_>, ImportPath, &mut Backpressure) -> bool,
    ) -> bool {
        let &ServiceRequest { import, service, envelope, path, subject: Some(subject), .. } = request else {
            return false;
        };
        let Envelope { message, origin, .. } = envelope;
        if needs_stand_in(message.reply()) && !self.admit_request(origin.account, service.id) {
            return false;
        }
        let [mut reply, mut headers, mut tail] = [(); 3].map(|()| self.connections.buffers.take_vec());
        self.write_requester(request, &mut headers);
        let mut measurement = service.latency.as_ref().filter(|_| !path.is_latency_report).and_then(|latency| {
            let requester = Requester::of(&self.connections, origin, service.shares);
            Measurement::begin(latency, (message, &requester), (import.to, self.connections.now), &mut self.rng)
        });
        let limits = ResponseLimits {
            import: service.id,
            response_type: service.response_type,
            threshold: service.response_threshold,
            is_answered: false,
        };
        let slot = self.stand_in(resolver, envelope, import.to, limits, &mut measurement, &mut reply);
        let (there, path) = request.in_exporter(subject);
        let there = there.with_message(Message::compose(subject, &reply, &headers, message.payload(), &mut tail));
        self.connections.work.add(there.message.tail.len());
        let is_heard = go_on(self, resolver, &there, path, backpressure);

        if let Some(unanswerable) = measurement {
            self.report_latency(resolver, *unanswerable, Outcome::NoReplySubject, backpressure);
        } else if let Some(slot) = slot.filter(|_| !is_heard)
            && let Some(unheard) = self.requests.remove(slot).and_then(|request| request.measurement)
        {
            self.report_latency(resolver, *unheard, Outcome::NoResponders, backpressure);
        }
        [tail, headers, reply].into_iter().for_each(|buffer| self.connections.buffers.give_vec(buffer));
        is_heard
    }

    fn admit_request(&mut self, account: AccountId, import: ImportId) -> bool {
        let has_room = self.requests.has_room(account, import);
        if !has_room {
            self.requests.log_refusal(self.connections.now, self.connections.accounts.name_of(account));
        }
        has_room
    }

    /// Writes the request's headers, with the one that tells the service who asks.
    fn write_requester(&self, request: &ServiceRequest<'_>, headers: &mut Vec<u8>) {
        let Envelope { message, origin, .. } = request.envelope;
        let (account, shares) = request.first_request();
        let via = request.path.first_request.map(|_| origin.account);
        let names_server =
            request.service.shares || self.connections.accounts.system_account() == Some(request.import.to);
        let mut requester = Requester::of(&self.connections, &Origin { account, ..*origin }, shares);
        requester.add_path(&self.connections, via, names_server);
        requester::write_headers(message.headers(), &requester, headers);
    }

    /// Writes the reply subject that a message has in account `to`. If that is a stand-in, this takes the measurement
    /// and returns the request's slot.
    fn stand_in(
        &mut self,
        resolver: &mut Resolver,
        Envelope { message, origin, .. }: &Envelope<'_>,
        to: AccountId,
        ResponseLimits { import, response_type, threshold, is_answered }: ResponseLimits,
        measurement: &mut Option<Box<Measurement>>,
        out: &mut Vec<u8>,
    ) -> Option<u32> {
        let reply = message.reply();
        if !needs_stand_in(reply) {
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
            is_answered,
            measurement: measurement.take(),
        });
        out.extend_from_slice(self.connections.accounts.response_prefix().as_bytes());
        let is_relayed =
            self.connections.shared.rings.shards() > 1 && self.may_leave_shard(resolver, origin.account, reply);
        let key = RequestKey { slot, secret };
        RequestId { shard: self.connections.id, requester: origin.conn.conn(), key, is_relayed }.write(out);
        Some(slot)
    }

    /// Writes a subject by which other servers' trace reports get from the exporter's account to `destination` in the
    /// importer's. Returns its slot, or `None` if there can be none.
    pub(super) fn stand_in_for_reports(
        &mut self,
        resolver: &mut Resolver,
        &ServiceRequest { import, service, envelope, .. }: &ServiceRequest<'_>,
        destination: &[u8],
        out: &mut Vec<u8>,
    ) -> Option<u32> {
        if !self.requests.has_free_slot() {
            return None;
        }
        let (response_type, threshold) = (ResponseType::Stream, service.response_threshold);
        let limits = ResponseLimits { import: service.id, response_type, threshold, is_answered: true };
        let mut tail = Vec::new();
        let asking = envelope.with_message(Message::compose(b"", destination, b"", b"", &mut tail));
        self.stand_in(resolver, &asking, import.to, limits, &mut None, out)
    }

    /// Reads a stand-in reply subject.
    fn request_id(&self, subject: &[u8]) -> Option<RequestId> {
        RequestId::read(subject.strip_prefix(self.connections.accounts.response_prefix().as_bytes())?)
    }

    /// Whether a response to this reply subject may go on from here to another shard. It errs towards yes.
    fn may_leave_shard(&mut self, resolver: &mut Resolver, account: AccountId, reply: &[u8]) -> bool {
        let (here, accounts) = (self.connections.id, &self.connections.accounts);
        if accounts.get(account).mappings.cover(reply, &mut self.connections.walk) {
            return true;
        }
        let leads_away = |target: &Target| match target.sub.kind() {
            EntryKind::Subscription | EntryKind::JetStream | EntryKind::Link(_) => target.conn.shard() != here,
            EntryKind::Import(id) => accounts.import(id).is_some_and(|import| import.service.is_some()),
            EntryKind::Responses => self.request_id(reply).is_some_and(|id| id.shard != here || id.is_relayed),
        };
        let matches = resolver.resolve_uncached(account, reply);
        matches.plain().iter().any(leads_away)
            || matches
                .groups()
                .any(|group| group.remote().len() > 0 || group.members_from(0).any(|it| leads_away(&it.target)))
    }

    /// Takes a message for a stand-in reply subject to the shard that remembers its request. Returns whether anybody
    /// heard, or may yet.
    pub(super) fn send_response(
        &mut self,
        resolver: &mut Resolver,
        envelope: &Envelope<'_>,
        path: ImportPath,
        backpressure: &mut Backpressure,
    ) -> bool {
        let Some(id) = self.request_id(envelope.destination) else { return false };
        let is_remote = id.shard != self.connections.id;
        if id.shard.index() >= self.connections.shared.rings.shards()
            || !self.import_budget.admit_response(envelope.message.tail.len(), is_remote)
        {
            return false;
        }
        let origin = Origin { wants_status: false, ..envelope.origin };
        if id.is_measured() {
            let json = serde_json::to_vec(&Requester::of(&self.connections, &origin, true)).expect("it is plain data");
            let mut tail = Vec::new();
            let responder = Envelope::new(Message::compose(envelope.destination, b"", b"", &json, &mut tail), origin);
            if is_remote {
                self.send_to_request(id, &responder, Recipient::Responder(id.key), backpressure);
            } else {
                self.note_responder(id.key, &responder);
            }
        }
        if !is_remote {
            return self.take_response(resolver, id.key, envelope, path, backpressure);
        }
        backpressure.awaits_relay |= id.is_relayed;
        backpressure.is_flush_due |= id.is_relayed;
        self.send_to_request(id, &Envelope { origin, ..*envelope }, Recipient::Response(id.key), backpressure);
        true
    }

    fn send_to_request(
        &mut self,
        id: RequestId,
        envelope: &Envelope<'_>,
        recipient: Recipient<'_>,
        backpressure: &mut Backpressure,
    ) {
        self.port.begin_message();
        self.port.send(id.shard, envelope, recipient);
        self.note_sent(ConnAddr::new(id.shard, id.requester), backpressure);
    }

    /// Notes who answers a request that this shard is timing. The payload describes the responder.
    #[cold]
    pub(super) fn note_responder(&mut self, key: RequestKey, envelope: &Envelope<'_>) {
        let request = self.requests.find(self.connections.now, key, envelope.origin.account);
        if let Some(Request { measurement: Some(measurement), .. }) = request {
            measurement.note_responder(envelope.message.payload());
        }
    }

    /// Delivers a response on the shard that remembers its request. Returns whether anybody heard.
    #[inline(never)]
    pub(super) fn take_response(
        &mut self,
        resolver: &mut Resolver,
        key: RequestKey,
        envelope: &Envelope<'_>,
        path: ImportPath,
        backpressure: &mut Backpressure,
    ) -> bool {
        let (now, Envelope { message, origin, .. }) = (self.connections.now, envelope);
        let Some(request) = self.requests.find(now, key, origin.account) else { return false };
        request.expires_at = now + request.threshold;
        let Request { account, import, response_type, threshold, .. } = *request;
        if self.connections.accounts.import(import).is_none() {
            self.requests.remove(key.slot);
            return false;
        }
        let [mut destination, mut reply, mut tail] = [(); 3].map(|()| self.connections.buffers.take_vec());
        let mappings = &self.connections.accounts.get(account).mappings;
        let mapped = mappings.apply(&request.reply, &mut self.connections.walk, &mut self.rng, &mut destination);
        if mapped == Mapped::No {
            destination.extend_from_slice(&request.reply);
        }
        let is_last = response_type == ResponseType::Singleton || message.shape.body_len == 0;
        let measurement = self.requests.note_response(key.slot, is_last);

        let mut response = envelope.forwarded(OriginKind::Response, account, &destination);
        let limits = ResponseLimits { import, response_type, threshold, is_answered: true };
        if needs_stand_in(message.reply()) {
            if self.requests.has_free_slot() {
                self.stand_in(resolver, envelope, account, limits, &mut None, &mut reply);
            }
            let subject = response.message.subject;
            response.message = Message::compose(subject, &reply, message.headers(), message.payload(), &mut tail);
        }
        let path = ImportPath { has_left_account: true, ..path };
        let is_heard = mapped == Mapped::Dropped || self.deliver_all(resolver, &response, path, backpressure);
        if !is_heard && self.requests.find(now, key, origin.account).is_some() {
            self.requests.remove(key.slot);
        }
        if let Some(measurement) = measurement {
            let outcome = if is_heard { Outcome::Answered } else { Outcome::Abandoned };
            self.report_latency(resolver, *measurement, outcome, backpressure);
        }
        [tail, reply, destination].into_iter().for_each(|buffer| self.connections.buffers.give_vec(buffer));
        is_heard
    }

    /// Where the answers to a request end up, if its reply subject stands in for one that this shard remembers.
    pub fn true_inbox(&mut self, envelope: &Envelope<'_>) -> Option<(AccountId, SmallVec<[u8; 48]>)> {
        let mut follow = |account, reply: &[u8]| {
            let id = self.request_id(reply).filter(|id| id.shard == self.connections.id)?;
            let request = self.requests.find(self.connections.now, id.key, account)?;
            Some((request.account, request.reply.clone()))
        };
        let first = follow(envelope.origin.account, envelope.message.reply());
        std::iter::successors(first, |(account, reply)| follow(*account, reply)).take(STAND_INS_MAX).last()
    }

    /// When [`Dispatcher::expire_requests`] is next due.
    #[inline]
    pub fn requests_deadline(&self) -> Option<Instant> {
        self.requests.deadline()
    }

    /// Forgets some of the requests whose threshold has passed.
    #[cold]
    pub fn expire_requests(&mut self, resolver: &mut Resolver) {
        for measurement in self.requests.sweep(self.connections.now) {
            self.report_latency(resolver, *measurement, Outcome::Unanswered, &mut Backpressure::default());
        }
    }
}
