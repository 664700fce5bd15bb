//! Takes messages into other accounts: through imports, and back as the responses to imported services.
//!
//! A message crosses on its publisher's shard, straight after its own account's subscribers have had it, so it stays
//! in order with that publisher's others. As in nats-server, services chain and streams do not: a message that has
//! crossed once is exported as a stream no further, and a stream's copy crosses nothing.

use std::sync::Arc;
use std::time::Duration;

use super::requester::{self, Requester};
use super::responses::{Request, Ticket};
use super::service_latency::{Measurement, Outcome};
use super::{Dispatcher, Trail};
use crate::auth::{Import, Mapped, Service};
use crate::base::ids::{AccountId, ConnAddr, ConnId};
use crate::config::ResponseType;
use crate::protocol::Message;
use crate::rings::{Letter, Origin, Recipient};
use crate::shard::share::ROUTE_ENTRY;
use crate::sublist::{Crossing, Resolver, Target};

/// What one crossing is charged, besides its bytes.
const CROSSING_WORK: usize = 16 * ROUTE_ENTRY;
/// A consumer's reply subjects say what they acknowledge, and go through imports of their own.
const ACK_PREFIX: &[u8] = b"$JS.ACK.";

/// A message in the account that `origin` names.
#[derive(Clone, Copy)]
pub struct Traveller<'a> {
    pub message: Message<'a>,
    /// Empty for what a client has published or asked. For anything else, the subject of its route.
    pub routed_by: &'a [u8],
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

impl<'a> Traveller<'a> {
    pub fn new(message: &Message<'a>, routed_by: &'a [u8], origin: &Origin) -> Self {
        Self { message: *message, routed_by, origin: *origin, past: Past::default() }
    }

    fn route(&self) -> &'a [u8] {
        if self.routed_by.is_empty() { self.message.subject } else { self.routed_by }
    }

    /// As a copy or a response. A stored message keeps the subject that it was stored under.
    fn moved(mut self, account: AccountId, route: &'a [u8]) -> Self {
        if self.route() == self.message.subject {
            self.message.subject = route;
        }
        self.routed_by = route;
        self.origin = Origin { account, wants_status: false, ..self.origin };
        self.past.has_crossed = true;
        self
    }

    pub fn copied(mut self, account: AccountId, route: &'a [u8]) -> Self {
        self.past.is_copy = true;
        self.moved(account, route)
    }

    pub fn may_cross(&self) -> bool {
        !self.past.is_copy
    }

    /// As a request. A service acts on the subject, so it sees only the one that the import has let through.
    pub fn moved_to_service(mut self, account: AccountId, route: &'a [u8]) -> Self {
        self.past.services_passed += 1;
        let routed_by = if self.routed_by.is_empty() { &[] } else { route };
        Self { message: Message { subject: route, ..self.message }, routed_by, ..self.moved(account, route) }
    }
}

impl Dispatcher {
    /// Follows the crossings that `fan_out` has noted since there were `earlier` ones. Returns whether anybody heard.
    #[inline(never)]
    pub fn cross(
        &mut self,
        resolver: &mut Resolver,
        earlier: usize,
        traveller: Traveller<'_>,
        trail: &mut Trail,
    ) -> bool {
        let (live, mut is_heard) = (Arc::clone(&self.clients.live), false);
        self.budget.enter_route(self.crossings.len() - earlier);
        for index in earlier..self.crossings.len() {
            self.clients.work.add(CROSSING_WORK);
            is_heard |= match Crossing::of(self.crossings[index]) {
                _ if !traveller.may_cross() => false,
                Crossing::Import(id) => {
                    live.policy.imports.get(id).is_some_and(|import| self.import(resolver, import, traveller, trail))
                }
                _ => {
                    let token = traveller.route().strip_prefix(live.policy.response_prefix.as_bytes());
                    token.and_then(Ticket::read).is_some_and(|ticket| self.respond(resolver, ticket, traveller, trail))
                }
            };
        }
        self.crossings.truncate(earlier);
        self.leave_route(traveller.origin.account);
        is_heard
    }

    pub fn leave_route(&mut self, account: AccountId) {
        self.budget.leave_route(self.clients.now, &self.clients.live.policy.account(account).name);
    }

    /// Runs `pass`, unless the message has been through this service's export or has spent its budget. Returns whether
    /// anybody heard.
    pub fn within_budget(
        &mut self,
        service: &Service,
        Traveller { message, past, .. }: &Traveller<'_>,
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
    pub fn spread(&mut self, resolver: &mut Resolver, traveller: Traveller<'_>, trail: &mut Trail) -> bool {
        let Traveller { message, routed_by, origin, .. } = &traveller;
        let (route, earlier) = (resolver.resolve(origin.account, traveller.route()), self.crossings.len());
        let is_heard = self.fan_out(route, message, routed_by, origin, trail);
        self.clients.work.add(resolver.take_entries_built() * ROUTE_ENTRY);
        is_heard | (self.crossings.len() > earlier && self.cross(resolver, earlier, traveller, trail))
    }

    fn import(
        &mut self,
        resolver: &mut Resolver,
        import: &Import,
        traveller: Traveller<'_>,
        trail: &mut Trail,
    ) -> bool {
        let mut pass = |this: &mut Self| this.pass_import(resolver, import, traveller, trail);
        match &import.service {
            Some(service) => self.within_budget(service, &traveller, pass),
            None => !traveller.past.has_crossed && pass(self),
        }
    }

    fn pass_import(
        &mut self,
        resolver: &mut Resolver,
        import: &Import,
        traveller: Traveller<'_>,
        trail: &mut Trail,
    ) -> bool {
        let [mut renamed, mut mapped] = [(); 2].map(|()| self.clients.buffers.take_vec());
        import.rename.apply(traveller.route(), &mut self.rng, &mut renamed);
        let is_heard = if let Some(service) = &import.service {
            let mappings = &self.clients.live.policy.account(import.to).mappings;
            match mappings.apply(&renamed, &mut self.clients.walk, &mut self.rng, &mut mapped) {
                Mapped::No => self.request(resolver, service, (import.to, &renamed), traveller, trail, Self::spread),
                Mapped::Renamed => {
                    self.request(resolver, service, (import.to, &mapped), traveller, trail, Self::spread)
                }
                Mapped::Dropped => false,
            }
        } else {
            self.spread(resolver, traveller.copied(import.to, &renamed), trail)
        };
        [mapped, renamed].into_iter().for_each(|buffer| self.clients.buffers.give_vec(buffer));
        is_heard
    }

    /// `spread` takes the request on from there, and says whether anybody heard.
    pub fn request(
        &mut self,
        resolver: &mut Resolver,
        service: &Service,
        (to, route): (AccountId, &[u8]),
        traveller: Traveller<'_>,
        trail: &mut Trail,
        spread: impl FnOnce(&mut Self, &mut Resolver, Traveller<'_>, &mut Trail) -> bool,
    ) -> bool {
        let [mut reply, mut headers, mut tail] = [(); 3].map(|()| self.clients.buffers.take_vec());
        let Traveller { message, origin, past, .. } = traveller;
        let (first_account, shares) = past.first_request.unwrap_or((origin.account, service.shares));
        let via = past.first_request.map(|_| origin.account);
        let names_server = service.shares || self.clients.live.policy.system_account == Some(to);
        let mut asker = Requester::of(&self.clients, &Origin { account: first_account, ..origin }, shares);
        asker.add_route(&self.clients, via, names_server);
        requester::write_headers(message.headers(), &asker, &mut headers);

        let mut measurement = service.latency.as_ref().filter(|_| !past.is_report).and_then(|latency| {
            let asker = Requester::of(&self.clients, &origin, service.shares);
            Measurement::begin(latency, (&message, &asker), (to, self.clients.now), &mut self.rng)
        });
        let terms = ResponseTerms {
            import: service.id,
            response_type: service.response_type,
            threshold: service.response_threshold,
        };
        let slot = self.stand_in(resolver, &traveller, to, terms, &mut measurement, &mut reply);
        let mut request = traveller.moved_to_service(to, route);
        request.message = Message::compose(request.message.subject, &reply, &headers, message.payload(), &mut tail);
        request.past.first_request = Some((first_account, shares));
        self.clients.work.add(request.message.tail.len());
        let is_heard = spread(self, resolver, request, trail);

        if let Some(unanswerable) = measurement {
            self.report(resolver, *unanswerable, Outcome::NoReplySubject, trail);
        } else if let Some(unheard) =
            slot.filter(|_| !is_heard).and_then(|slot| self.requests.remove(slot)?.measurement)
        {
            self.report(resolver, *unheard, Outcome::NoResponders, trail);
        }
        [tail, headers, reply].into_iter().for_each(|buffer| self.clients.buffers.give_vec(buffer));
        is_heard
    }

    /// Writes the reply subject that a message has in account `to`. If that is a stand-in, it takes the measurement
    /// and returns the request's slot.
    fn stand_in(
        &mut self,
        resolver: &mut Resolver,
        Traveller { message, origin, .. }: &Traveller<'_>,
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
            expires_at: self.clients.now + threshold,
            secret,
            measurement: measurement.take(),
        });
        out.extend_from_slice(self.clients.live.policy.response_prefix.as_bytes());
        let is_relayed = self.clients.shared.mesh.shards() > 1 && self.may_leave_shard(resolver, origin.account, reply);
        Ticket { shard: self.clients.id, asker: origin.conn.conn(), slot, secret, is_relayed }.write(out);
        Some(slot)
    }

    /// Whether a response to this reply subject may go on from here to another shard.
    fn may_leave_shard(&mut self, resolver: &mut Resolver, account: AccountId, reply: &[u8]) -> bool {
        let (here, policy) = (self.clients.id, &self.clients.live.policy);
        if policy.account(account).mappings.cover(reply, &mut self.clients.walk) {
            return true;
        }
        let leads_away = |target: &Target| match target.sub.is_crossing().then(|| Crossing::of(target.sub)) {
            None => target.conn.shard() != here,
            Some(Crossing::Import(id)) => policy.imports.get(id).is_some_and(|import| import.service.is_some()),
            Some(_) => {
                let ticket = reply.strip_prefix(policy.response_prefix.as_bytes()).and_then(Ticket::read);
                ticket.is_some_and(|ticket| ticket.shard != here || ticket.is_relayed)
            }
        };
        let route = resolver.resolve_uncached(account, reply);
        route.plain().iter().any(leads_away)
            || route.groups().any(|group| group.members_from(0).any(|member| leads_away(&member.target)))
    }

    /// Takes a response to the shard that remembers its request.
    fn respond(
        &mut self,
        resolver: &mut Resolver,
        ticket: Ticket,
        traveller: Traveller<'_>,
        trail: &mut Trail,
    ) -> bool {
        let (Ticket { shard, asker, slot, secret, is_relayed }, origin) =
            (ticket, Origin { wants_status: false, ..traveller.origin });
        let is_remote = shard != self.clients.id;
        if shard.index() >= self.clients.shared.mesh.shards()
            || !self.budget.admit_response(traveller.message.tail.len(), is_remote)
        {
            return false;
        }
        if is_remote && is_relayed {
            trail.awaits_relay = true;
            trail.is_flush_due = true;
        }
        let mut send = |this: &mut Self, crossing: Crossing, message: Message<'_>, routed_by: &[u8]| {
            let sub = crossing.target().sub;
            if !is_remote {
                return this.take_response(resolver, crossing, Traveller { message, routed_by, ..traveller }, trail);
            }
            this.port.begin_letter();
            this.port.send(shard, &Letter { message, shared_tail: None, origin }, Recipient::plain(sub, routed_by));
            this.note_sent(Target { conn: ConnAddr::new(shard, asker), sub }, trail);
            true
        };
        if ticket.is_measured() {
            let responder = serde_json::to_vec(&Requester::of(&self.clients, &origin, true)).expect("it is plain data");
            let mut tail = Vec::new();
            let message = Message::compose(traveller.route(), b"", b"", &responder, &mut tail);
            send(self, Crossing::Responder { slot, secret }, message, b"");
        }
        send(self, Crossing::Response { slot, secret }, traveller.message, traveller.routed_by)
    }

    /// On the shard that remembers the request. Returns whether anybody heard.
    #[inline(never)]
    pub fn take_response(
        &mut self,
        resolver: &mut Resolver,
        crossing: Crossing,
        traveller: Traveller<'_>,
        trail: &mut Trail,
    ) -> bool {
        let (Crossing::Response { slot, secret } | Crossing::Responder { slot, secret }) = crossing else {
            return false;
        };
        let (now, Traveller { message, origin, .. }) = (self.clients.now, traveller);
        let ticket = Ticket { shard: self.clients.id, asker: ConnId(0), slot, secret, is_relayed: false };
        let Some(request) = self.requests.find(now, ticket, origin.account) else { return false };
        if let Crossing::Responder { .. } = crossing {
            request.measurement.iter_mut().for_each(|measurement| measurement.note_responder(message.payload()));
            return false;
        }
        request.expires_at = now + request.threshold;
        let Request { account, import, response_type, threshold, .. } = *request;
        if self.clients.live.policy.imports.get(import).is_none() {
            self.requests.remove(slot);
            return false;
        }
        let [mut route, mut reply, mut tail] = [(); 3].map(|()| self.clients.buffers.take_vec());
        let mappings = &self.clients.live.policy.account(account).mappings;
        let mapped = mappings.apply(&request.reply, &mut self.clients.walk, &mut self.rng, &mut route);
        if mapped == Mapped::No {
            route.extend_from_slice(&request.reply);
        }
        let measurement = self.requests.take_measurement(slot);
        if response_type == ResponseType::Singleton || message.shape.body_len == 0 {
            self.requests.remove(slot);
        }

        let mut response = traveller.moved(account, &route);
        let terms = ResponseTerms { import, response_type, threshold };
        if self.stand_in(resolver, &traveller, account, terms, &mut None, &mut reply).is_some() {
            let subject = response.message.subject;
            response.message = Message::compose(subject, &reply, message.headers(), message.payload(), &mut tail);
        }
        let is_heard = mapped == Mapped::Dropped || self.spread(resolver, response, trail);
        if !is_heard && self.requests.find(now, ticket, origin.account).is_some() {
            self.requests.remove(slot);
        }
        if let Some(measurement) = measurement {
            self.report(resolver, *measurement, if is_heard { Outcome::Answered } else { Outcome::Abandoned }, trail);
        }
        [tail, reply, route].into_iter().for_each(|buffer| self.clients.buffers.give_vec(buffer));
        is_heard
    }

    /// Forgets some of the requests whose threshold has passed.
    #[cold]
    pub fn expire_requests(&mut self, resolver: &mut Resolver) {
        for measurement in self.requests.sweep(self.clients.now) {
            self.report(resolver, *measurement, Outcome::Unanswered, &mut Trail::default());
        }
    }
}
