//! The one walk that decides who gets a message. Every rule about that is in this file, or for links in
//! [`super::crossing`].
//!
//! In each account, the walk visits the plain subscriptions, then each queue group, then the links to other servers, then JetStream, and last the
//! imports, which lead on to other accounts. It does nothing to those that it finds. A [`Visitor`] does:
//!
//! | Visitor | What it does |
//! | --- | --- |
//! | `Deliver` | Delivers the message |
//! | `Tracer` | Writes a trace report, and delivers unless the trace is a dry run |
//! | `Forecast` | Tells a consumer whether its readers have room, and delivers nothing |
//! | `ApiRequest` | Takes a mirror's or a source's request to an API, and lets nobody else hear it |
//!
//! The fast paths in the parent module skip the walk only where it would find plain subscriptions, links or JetStream alone.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Dispatcher;
use super::imports::{ImportPath, ServiceRequest};
use crate::accounts::{Import, Mapped};
use crate::base::ids::{ClientId, EntryKind, ImportId, Via};
use crate::jetstream::{Engine, is_request_of_a_copy};
use crate::protocol::link::Forwarding;
use crate::rings::{Envelope, GroupFilter, Origin, OriginKind, SHARED_BYTES_MIN};
use crate::shard::work::MATCH_ENTRY;
use crate::subject::DenyFilter;
use crate::sublist::{Group, Matches, Member, Resolver, Target};

/// The work that one import is charged, besides the message's bytes.
const IMPORT_WORK: usize = 16 * MATCH_ENTRY;

/// Acts on what the walk finds. A method that returns `bool` says whether anybody heard the message.
pub trait Visitor {
    /// Visits a subscription that is in no queue group. Its own shard applies its permissions.
    fn subscription(&mut self, dispatcher: &mut Dispatcher, target: Target, envelope: &Envelope<'_>) -> bool;

    /// Visits a queue group. [`Dispatcher::choose_member`] says which member gets the message.
    fn group(&mut self, dispatcher: &mut Dispatcher, group: Group<'_>, envelope: &Envelope<'_>) -> bool;

    /// Visits another server, which has plain subscribers or is to serve the groups that are named.
    fn link(
        &mut self,
        dispatcher: &mut Dispatcher,
        link: Target,
        forwarding: Forwarding<'_>,
        envelope: &Envelope<'_>,
    ) -> bool;

    /// Visits a stream, one of its consumers, or the API.
    fn jetstream(&mut self, dispatcher: &mut Dispatcher, target: Target, envelope: &Envelope<'_>) -> bool;

    /// Visits an entry that matches and must not get the message: the subscription of a publisher that wants no echo,
    /// or the API where the message may not call it.
    #[inline(always)]
    fn excluded(&mut self, _dispatcher: &mut Dispatcher, _target: Target, _envelope: &Envelope<'_>) {}

    /// Visits a stream import. `copy` is the message as the importing account gets it.
    fn stream_import(
        &mut self,
        dispatcher: &mut Dispatcher,
        resolver: &mut Resolver,
        import: &Import,
        copy: &Envelope<'_>,
    ) -> bool;

    fn service_import(
        &mut self,
        dispatcher: &mut Dispatcher,
        resolver: &mut Resolver,
        request: &ServiceRequest<'_>,
    ) -> bool;

    /// Visits a reply subject that stands in for one in another account.
    fn response(
        &mut self,
        dispatcher: &mut Dispatcher,
        resolver: &mut Resolver,
        envelope: &Envelope<'_>,
        path: ImportPath,
    ) -> bool;
}

/// The entries that lead out of the accounts being walked, innermost account last. They wait here because the matches
/// of one subject must be put down before those of another can be resolved.
#[derive(Default)]
pub struct PendingImports {
    entries: Vec<PendingImport>,
    /// The names of the queue groups that links serve in those accounts, each with a space after it.
    served_groups: Vec<u8>,
}

impl PendingImports {
    pub(super) fn note_served(&mut self, groups: &[u8]) {
        self.served_groups.extend_from_slice(groups);
    }
}

#[derive(Clone, Copy)]
enum PendingImport {
    Import(ImportId),
    Responses,
}

/// The result of [`Dispatcher::visit_matches`].
#[must_use = "give it to `finish_walk` or `skip_imports`"]
pub struct Visited {
    is_heard: bool,
    /// How many pending imports there were before the visit, and how many bytes of served groups.
    earlier_imports: usize,
    earlier_groups_len: usize,
}

/// Why a subscription that matches may not have a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exclusion {
    NoEcho,
    Denied,
}

impl Exclusion {
    /// Applies to a subscription of `client` that has this filter.
    #[inline(always)]
    pub fn of(envelope: &Envelope<'_>, client: ClientId, deny_filter: Option<&DenyFilter>) -> Option<Self> {
        if !envelope.origin.echo && client == envelope.origin.client {
            Some(Self::NoEcho)
        } else if deny_filter.is_some_and(|filter| !filter.admits(envelope.message.subject, envelope.forwarded_to())) {
            Some(Self::Denied)
        } else {
            None
        }
    }

    #[inline(always)]
    pub fn of_member(envelope: &Envelope<'_>, member: &Member) -> Option<Self> {
        Self::of(envelope, member.client, member.deny_filter.as_deref())
    }
}

/// Whether choosing a queue member counts towards its auto-unsubscribe.
#[derive(Clone, Copy)]
pub enum BudgetUse {
    Spend,
    /// For a dry run.
    Peek,
}

/// Whether a plain subscription is the publisher's own, and the publisher wants no echo.
#[inline(always)]
pub fn is_unwanted_echo(origin: &Origin, target: Target) -> bool {
    !origin.echo && target.conn == origin.conn
}

/// JetStream's API takes only requests that a permission has seen. Otherwise a client could make any request by naming
/// it as a reply subject or a deliver subject, and an exporter could make one in its importer's account.
fn may_call_api(kind: OriginKind, subject: &[u8]) -> bool {
    match kind {
        OriginKind::Client | OriginKind::TraceReport => true,
        OriginKind::Sourcing => is_request_of_a_copy(subject),
        OriginKind::JetStream | OriginKind::StreamImport | OriginKind::Response | OriginKind::LatencyReport => false,
    }
}

/// As in nats-server, a copy that a stream import has made goes into no further account.
#[inline(always)]
fn may_leave_account(kind: OriginKind) -> bool {
    match kind {
        OriginKind::StreamImport => false,
        OriginKind::Client
        | OriginKind::TraceReport
        | OriginKind::Sourcing
        | OriginKind::JetStream
        | OriginKind::Response
        | OriginKind::LatencyReport => true,
    }
}

impl Dispatcher {
    /// Visits everything that the message reaches from its present account. Returns whether anybody heard it.
    pub fn walk(
        &mut self,
        resolver: &mut Resolver,
        envelope: &Envelope<'_>,
        path: ImportPath,
        visitor: &mut impl Visitor,
    ) -> bool {
        let matches = resolver.resolve(envelope.origin.account, envelope.destination);
        let visited = self.visit_matches(matches, envelope, visitor);
        self.finish_walk(resolver, visited, envelope, path, visitor)
    }

    /// The first half of a walk, for a caller that already has the matches. It stays within the message's account.
    #[inline(never)]
    pub fn visit_matches(&mut self, matches: &Matches, envelope: &Envelope<'_>, visitor: &mut impl Visitor) -> Visited {
        let Envelope { message, origin, .. } = envelope;
        let recipients = matches.plain().len() + matches.group_count();
        let shared_tail =
            (message.tail.len() >= SHARED_BYTES_MIN && recipients > 0).then(|| self.payloads.share(message.tail));
        // Another shard can tell that nobody has heard a request only if its recipient there was the only one.
        let wants_status = origin.wants_status && recipients == 1 && message.shape.reply_len != 0;
        let envelope = if shared_tail.is_none() && wants_status == origin.wants_status {
            envelope
        } else {
            &Envelope { shared_tail: shared_tail.as_ref(), origin: Origin { wants_status, ..*origin }, ..*envelope }
        };
        self.port.begin_message();
        self.connections.work.add(matches.plain().len() * MATCH_ENTRY);

        let earlier_imports = self.pending_imports.entries.len();
        let earlier_groups_len = self.pending_imports.served_groups.len();
        let [subscriptions, others, links] = matches.parts();
        let (is_for_all, mut is_heard) = (!envelope.is_for_groups_only(), false);
        for &target in if is_for_all { subscriptions } else { &[] } {
            is_heard |= self.visit_entry(target, envelope, visitor);
        }
        if matches.group_count() > 0 || !links.is_empty() {
            is_heard |= self.visit_groups_and_links(matches, envelope, !others.is_empty(), visitor);
        }
        for &target in others.iter().filter(|it| is_for_all || matches!(it.sub.kind(), EntryKind::Import(_))) {
            is_heard |= self.visit_entry(target, envelope, visitor);
        }
        Visited { is_heard, earlier_imports, earlier_groups_len }
    }

    #[inline(always)]
    fn visit_entry(&mut self, target: Target, envelope: &Envelope<'_>, visitor: &mut impl Visitor) -> bool {
        let kind = envelope.origin.kind;
        match target.sub.kind() {
            EntryKind::Subscription if is_unwanted_echo(&envelope.origin, target) => {
                visitor.excluded(self, target, envelope);
            }
            EntryKind::Subscription => return visitor.subscription(self, target, envelope),
            EntryKind::JetStream if Engine::is_everywhere(target.sub) && !may_call_api(kind, envelope.destination) => {
                visitor.excluded(self, target, envelope);
            }
            EntryKind::JetStream => return visitor.jetstream(self, target, envelope),
            EntryKind::Link(_) => unreachable!("links are visited with the queue groups"),
            EntryKind::Import(_) | EntryKind::Responses if !may_leave_account(kind) => {}
            EntryKind::Import(id) => self.pending_imports.entries.push(PendingImport::Import(id)),
            EntryKind::Responses => self.pending_imports.entries.push(PendingImport::Responses),
        }
        false
    }

    /// Offers the message to the members that may have it, from a random one on, until `offer` returns something. A
    /// forwarded message goes to a member that keeps up, if any does, because its consumer waits for no other.
    #[inline(always)]
    pub fn choose_member<T>(
        &mut self,
        group: Group<'_>,
        envelope: &Envelope<'_>,
        claim: BudgetUse,
        mut offer: impl FnMut(&mut Self, &Member) -> Option<T>,
    ) -> Option<T> {
        let random = self.rng.u32(..);
        let keeps_up = |member: &&Member| !self.connections.is_backlogged(member.target.conn);
        let preferred = envelope.forwarded_to().and_then(|_| group.members_from(random).find(keeps_up));
        preferred.into_iter().chain(group.members_from(random)).find_map(|member| {
            self.connections.work.add(MATCH_ENTRY);
            let may_have_it = Exclusion::of_member(envelope, member).is_none()
                && match claim {
                    BudgetUse::Spend => member.budget.claim(),
                    BudgetUse::Peek => member.budget.has_any(),
                };
            if may_have_it { offer(self, member) } else { None }
        })
    }

    /// The second half of a walk: follows the imports that the first half found. Returns whether anybody heard.
    #[inline(always)]
    pub fn finish_walk(
        &mut self,
        resolver: &mut Resolver,
        visited: Visited,
        envelope: &Envelope<'_>,
        path: ImportPath,
        visitor: &mut impl Visitor,
    ) -> bool {
        self.connections.work.add(resolver.take_entries_built() * MATCH_ENTRY);
        let has_imports = self.pending_imports.entries.len() > visited.earlier_imports;
        let is_heard =
            visited.is_heard | (has_imports && self.follow_imports(resolver, &visited, envelope, path, visitor));
        self.pending_imports.served_groups.truncate(visited.earlier_groups_len);
        is_heard
    }

    /// Ends a walk after its first half. Returns whether the walk would have gone on.
    pub fn skip_imports(&mut self, visited: Visited) -> bool {
        self.pending_imports.served_groups.truncate(visited.earlier_groups_len);
        self.pending_imports.entries.drain(visited.earlier_imports..).len() > 0
    }

    #[inline(never)]
    fn follow_imports(
        &mut self,
        resolver: &mut Resolver,
        &Visited { earlier_imports: earlier, earlier_groups_len, .. }: &Visited,
        envelope: &Envelope<'_>,
        path: ImportPath,
        visitor: &mut impl Visitor,
    ) -> bool {
        let accounts = Arc::clone(&self.connections.accounts);
        let served = SmallVec::<[u8; 128]>::from_slice(&self.pending_imports.served_groups[earlier_groups_len..]);
        let served = Forwarding { groups: &served, ..Forwarding::default() };
        let groups = GroupFilter { served, ..envelope.groups.copied().unwrap_or_default() };
        let mut is_heard = false;
        self.import_budget.enter_imports(self.pending_imports.entries.len() - earlier);
        for index in earlier..self.pending_imports.entries.len() {
            self.connections.work.add(IMPORT_WORK);
            is_heard |= match self.pending_imports.entries[index] {
                PendingImport::Import(id) => accounts
                    .import(id)
                    .is_some_and(|import| self.follow_import(resolver, import, (envelope, &groups), path, visitor)),
                PendingImport::Responses => visitor.response(self, resolver, envelope, path),
            };
        }
        self.pending_imports.entries.truncate(earlier);
        self.import_budget.leave_imports(self.connections.now, accounts.name_of(envelope.origin.account));
        is_heard
    }

    /// As in nats-server, services chain and streams do not: only a message of the exporter's own is streamed. A
    /// request enters a service on the first server of a cluster that has it. `groups` is for a stream's copy.
    fn follow_import(
        &mut self,
        resolver: &mut Resolver,
        import: &Import,
        (envelope, groups): (&Envelope<'_>, &GroupFilter<'_>),
        path: ImportPath,
        visitor: &mut impl Visitor,
    ) -> bool {
        let len = envelope.message.subject.len() + envelope.message.tail.len();
        let may_pass = match &import.service {
            Some(_) if matches!(envelope.origin.via, Via::Route | Via::Gateway) || envelope.is_for_groups_only() => {
                false
            }
            Some(service) => self.import_budget.enter_service(service, path.services_passed(), len),
            None => !path.has_left_account(),
        };
        if !may_pass {
            return false;
        }
        let [mut renamed, mut mapped] = [(); 2].map(|()| self.connections.buffers.take_vec());
        import.rename.apply(envelope.destination, &mut self.rng, &mut renamed);
        let is_heard = if let Some(service) = &import.service {
            let mappings = &self.connections.accounts.get(import.to).mappings;
            let subject = match mappings.apply(&renamed, &mut self.connections.walk, &mut self.rng, &mut mapped) {
                Mapped::No => Some(&renamed[..]),
                Mapped::Renamed => Some(&mapped[..]),
                Mapped::Dropped => None,
            };
            let request = ServiceRequest { import, service, envelope, path, renamed: &renamed, subject };
            let is_heard = visitor.service_import(self, resolver, &request);
            self.import_budget.leave_service();
            is_heard
        } else {
            let copy = envelope.forwarded(OriginKind::StreamImport, import.to, &renamed);
            visitor.stream_import(self, resolver, import, &Envelope { groups: Some(groups), ..copy })
        };
        [mapped, renamed].into_iter().for_each(|buffer| self.connections.buffers.give_vec(buffer));
        is_heard
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::base::ids::{AccountId, ConnAddr, ConnId, ShardId, SubId};
    use crate::config::read_in_memory;
    use crate::protocol::{Message, ServerInfo};
    use crate::rings::RingLimits;
    use crate::shard::{Shard, Shared};

    /// Notes each visit as the account, what was visited and the destination, and follows every import.
    #[derive(Default)]
    struct Log(Vec<String>);

    impl Log {
        fn note(&mut self, dispatcher: &Dispatcher, what: &str, envelope: &Envelope<'_>) -> bool {
            let account = dispatcher.connections.shared.sublist.account_name(envelope.origin.account);
            self.0.push(format!("{account} {what} {}", envelope.destination.escape_ascii()));
            true
        }
    }

    impl Visitor for Log {
        fn subscription(&mut self, dispatcher: &mut Dispatcher, _: Target, envelope: &Envelope<'_>) -> bool {
            self.note(dispatcher, "sub", envelope)
        }

        fn group(&mut self, dispatcher: &mut Dispatcher, _: Group<'_>, envelope: &Envelope<'_>) -> bool {
            self.note(dispatcher, "group", envelope)
        }

        fn link(&mut self, dispatcher: &mut Dispatcher, _: Target, _: Forwarding<'_>, envelope: &Envelope<'_>) -> bool {
            self.note(dispatcher, "link", envelope)
        }

        fn jetstream(&mut self, dispatcher: &mut Dispatcher, _: Target, envelope: &Envelope<'_>) -> bool {
            self.note(dispatcher, "stream", envelope)
        }

        fn excluded(&mut self, dispatcher: &mut Dispatcher, _: Target, envelope: &Envelope<'_>) {
            self.note(dispatcher, "excluded", envelope);
        }

        fn stream_import(&mut self, d: &mut Dispatcher, r: &mut Resolver, _: &Import, copy: &Envelope<'_>) -> bool {
            d.walk(r, copy, ImportPath::default(), self)
        }

        fn service_import(&mut self, d: &mut Dispatcher, r: &mut Resolver, request: &ServiceRequest<'_>) -> bool {
            let (envelope, path) = request.in_exporter(request.subject.unwrap());
            d.walk(r, &envelope, path, self)
        }

        fn response(&mut self, d: &mut Dispatcher, _: &mut Resolver, envelope: &Envelope<'_>, _: ImportPath) -> bool {
            self.note(d, "response", envelope)
        }
    }

    fn target(conn: u32) -> Target {
        Target { conn: ConnAddr::new(ShardId(0), ConnId(conn)), sub: SubId { slot: conn, generation: 0 } }
    }

    /// A shard on which connection 1 subscribes to everything in the accounts A, B and C.
    fn shard(accounts: &str) -> Shard {
        let config = read_in_memory(format!("accounts {{ {accounts} }}").as_bytes()).unwrap();
        let shared = Shared::new(&config, ServerInfo::default(), 1, RingLimits::for_max_pending(1 << 20));
        for name in ["A", "B", "C"] {
            shared.sublist.subscribe(shared.sublist.account_id(name), b">", target(1));
        }
        Shard::new(ShardId(0), shared, 0, Instant::now())
    }

    fn account_a(shard: &Shard) -> AccountId {
        shard.dispatcher.connections.shared.sublist.account_id("A")
    }

    /// Connection 2 publishes in A, and wants no echo.
    fn visits(shard: &mut Shard, subject: &str) -> Vec<String> {
        let (account, kind, mut tail) = (account_a(shard), OriginKind::Client, Vec::new());
        let origin = Origin {
            kind,
            via: Via::Local,
            client: ClientId(2),
            conn: target(2).conn,
            account,
            echo: false,
            wants_status: false,
        };
        let envelope = Envelope::new(Message::compose(subject.as_bytes(), b"", b"", b"", &mut tail), origin);
        let mut log = Log::default();
        shard.dispatcher.walk(&mut shard.resolver, &envelope, ImportPath::default(), &mut log);
        assert!(shard.dispatcher.pending_imports.entries.is_empty());
        log.0
    }

    #[test]
    fn subscriptions_come_first_and_then_groups_streams_and_other_accounts() {
        let mut shard =
            shard("A: {exports: [{stream: s}]}, B: {imports: [{stream: {account: A, subject: s}, prefix: a}]}");
        let (account, sublist) = (account_a(&shard), &shard.dispatcher.connections.shared.sublist);
        let stream = Target { conn: ConnAddr::new(ShardId(0), ConnId::of_stream(0)), sub: SubId::of_jetstream(0, 0) };
        sublist.subscribe(account, b"s", stream);
        sublist.join_group(account, b"s", b"q", target(3), ClientId(3));
        sublist.subscribe(account, b"s", target(2));
        assert_eq!(visits(&mut shard, "s"), ["A sub s", "A excluded s", "A group s", "A stream s", "B sub a.s"]);
    }

    #[test]
    fn services_chain_and_streams_do_not() {
        let mut shard = shard(
            "A: {exports: [{stream: news}], imports: [{service: {account: B, subject: ask}}]}
             B: {exports: [{stream: '>'}, {service: ask}], mappings: {ask: asked}, imports: [
                 {stream: {account: A, subject: news}}, {service: {account: C, subject: '*'}}]}
             C: {exports: [{service: '*'}], imports: [{stream: {account: B, subject: '>'}, prefix: b}]}",
        );
        assert_eq!(visits(&mut shard, "news"), ["A sub news", "B sub news"]);
        assert_eq!(visits(&mut shard, "ask"), ["A sub ask", "B sub asked", "C sub asked"]);
    }

    #[test]
    fn nothing_that_the_broker_forwards_may_call_the_api_and_a_source_may_only_manage_consumers() {
        let (create, delete) = (b"$JS.API.CONSUMER.CREATE.S", b"$JS.API.STREAM.DELETE.S");
        for kind in [OriginKind::JetStream, OriginKind::StreamImport, OriginKind::Response, OriginKind::LatencyReport] {
            assert!(!may_call_api(kind, create), "{kind:?}");
        }
        assert!(may_call_api(OriginKind::Sourcing, create) && !may_call_api(OriginKind::Sourcing, delete));
        assert!(may_call_api(OriginKind::Client, delete));
    }
}
