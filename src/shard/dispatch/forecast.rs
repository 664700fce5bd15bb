//! The visitor that tells a stream whether a delivery would reach anybody, and whether they have room for it.
//!
//! It sends nothing. It looks one import deep, and leaves out the exporter's mappings, which may choose at random.

use super::Dispatcher;
use super::imports::{ImportPath, ServiceRequest};
use super::walk::Visitor;
use crate::accounts::Import;
use crate::base::ids::{AccountId, ConnAddr, EntryKind};
use crate::jetstream::{Readiness, Subscribers};
use crate::protocol::link::Forwarding;
use crate::protocol::{Message, Shape};
use crate::rings::{Envelope, OriginKind};
use crate::sublist::{Group, Resolver, Target};

/// What a stream is lent while it runs, so that it can ask about its readers.
pub struct Readers<'a> {
    pub dispatcher: &'a mut Dispatcher,
    pub resolver: &'a mut Resolver,
}

impl Subscribers for Readers<'_> {
    #[inline]
    fn readiness(&mut self, account: AccountId, subject: &[u8], reader: ConnAddr) -> Readiness {
        let Self { dispatcher, resolver } = self;
        let matches = resolver.resolve(account, subject);
        let readiness = match matches.only() {
            Some(only) if only.sub.kind() == EntryKind::Subscription => {
                AccountReadiness::of(dispatcher, only.conn, reader)
            }
            _ => {
                let origin = dispatcher.connections.own_origin(OriginKind::JetStream, account);
                let envelope = &Envelope::new(Message { subject, tail: b"", shape: Shape::default() }, origin);
                let mut forecast = Forecast::new(reader);
                let visited = dispatcher.visit_matches(matches, envelope, &mut forecast);
                dispatcher.finish_walk(resolver, visited, envelope, ImportPath::default(), &mut forecast);
                forecast.readiness()
            }
        };
        match readiness {
            AccountReadiness::Nobody => Readiness::NoInterest,
            AccountReadiness::OthersBusy | AccountReadiness::MustWait => Readiness::Busy,
            AccountReadiness::OthersReady | AccountReadiness::ReaderReady => Readiness::Ready,
        }
    }
}

/// Whether subscribers can take a delivery. Among several, the last in this order decides. So the reader sets the pace,
/// and somebody who merely overhears has a say only while it is congested.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum AccountReadiness {
    Nobody,
    OthersBusy,
    OthersReady,
    ReaderReady,
    MustWait,
}

impl AccountReadiness {
    #[inline]
    fn of(dispatcher: &Dispatcher, subscriber: ConnAddr, reader: ConnAddr) -> Self {
        match (subscriber == reader, is_busy(dispatcher, subscriber)) {
            _ if dispatcher.connections.shared.rings.is_congested(subscriber) => Self::MustWait,
            (true, true) => Self::MustWait,
            (true, false) => Self::ReaderReady,
            (false, true) => Self::OthersBusy,
            (false, false) => Self::OthersReady,
        }
    }
}

#[inline]
fn is_busy(dispatcher: &Dispatcher, conn: ConnAddr) -> bool {
    dispatcher.connections.is_backlogged(conn) || dispatcher.port.is_backed_up(conn.shard())
}

/// Sums up the subscribers in one account, and those in the accounts that import from it.
pub struct Forecast {
    /// The connection that asked for the delivery. It need not be among the subscribers.
    reader: ConnAddr,
    plain: AccountReadiness,
    groups: AccountReadiness,
    other_accounts: AccountReadiness,
}

impl Forecast {
    pub fn new(reader: ConnAddr) -> Self {
        Self {
            reader,
            plain: AccountReadiness::Nobody,
            groups: AccountReadiness::Nobody,
            other_accounts: AccountReadiness::Nobody,
        }
    }

    /// Unless the reader has a plain subscription, the members of queue groups set the pace.
    fn readiness(&self) -> AccountReadiness {
        let do_groups_decide = self.plain < AccountReadiness::ReaderReady && self.groups != AccountReadiness::Nobody;
        self.other_accounts.max(if do_groups_decide { self.groups } else { self.plain })
    }

    fn add_plain(&mut self, dispatcher: &Dispatcher, target: Target) {
        self.plain = self.plain.max(AccountReadiness::of(dispatcher, target.conn, self.reader));
    }

    /// Looks at the account that a message has just entered, and no further. Returns whether anybody is there.
    fn add_account(&mut self, dispatcher: &mut Dispatcher, resolver: &mut Resolver, envelope: &Envelope<'_>) -> bool {
        let mut there = Self::new(self.reader);
        let matches = resolver.resolve(envelope.origin.account, envelope.destination);
        let visited = dispatcher.visit_matches(matches, envelope, &mut there);
        let leads_on = dispatcher.skip_imports(visited);
        let readiness = match there.readiness() {
            AccountReadiness::Nobody if leads_on => AccountReadiness::OthersReady,
            readiness => readiness,
        };
        self.other_accounts = self.other_accounts.max(readiness);
        readiness != AccountReadiness::Nobody
    }
}

impl Visitor for Forecast {
    fn subscription(&mut self, dispatcher: &mut Dispatcher, target: Target, _: &Envelope<'_>) -> bool {
        self.add_plain(dispatcher, target);
        true
    }

    fn group(&mut self, dispatcher: &mut Dispatcher, group: Group<'_>, _: &Envelope<'_>) -> bool {
        let has_room = group.members_from(0).any(|member| !is_busy(dispatcher, member.target.conn));
        self.groups =
            self.groups.max(if has_room { AccountReadiness::OthersReady } else { AccountReadiness::OthersBusy });
        true
    }

    fn link(&mut self, dispatcher: &mut Dispatcher, link: Target, _: Forwarding<'_>, _: &Envelope<'_>) -> bool {
        self.add_plain(dispatcher, link);
        true
    }

    fn jetstream(&mut self, dispatcher: &mut Dispatcher, target: Target, _: &Envelope<'_>) -> bool {
        self.add_plain(dispatcher, target);
        true
    }

    /// A consumer takes the API for an interested reader, although its deliveries never arrive there.
    fn excluded(&mut self, dispatcher: &mut Dispatcher, target: Target, _: &Envelope<'_>) {
        self.add_plain(dispatcher, target);
    }

    fn stream_import(
        &mut self,
        dispatcher: &mut Dispatcher,
        resolver: &mut Resolver,
        _: &Import,
        copy: &Envelope<'_>,
    ) -> bool {
        self.add_account(dispatcher, resolver, copy)
    }

    fn service_import(
        &mut self,
        dispatcher: &mut Dispatcher,
        resolver: &mut Resolver,
        request: &ServiceRequest<'_>,
    ) -> bool {
        self.add_account(dispatcher, resolver, &request.in_exporter(request.renamed).0)
    }

    /// A response goes back to the reader.
    fn response(&mut self, dispatcher: &mut Dispatcher, _: &mut Resolver, _: &Envelope<'_>, _: ImportPath) -> bool {
        let readiness =
            if is_busy(dispatcher, self.reader) { AccountReadiness::MustWait } else { AccountReadiness::ReaderReady };
        self.other_accounts = self.other_accounts.max(readiness);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::AccountReadiness::*;
    use super::*;

    #[test]
    fn the_reader_outranks_queue_groups_and_those_outrank_whoever_overhears() {
        for (plain, groups, other_accounts, expected) in [
            (ReaderReady, OthersBusy, Nobody, ReaderReady),
            (MustWait, OthersReady, Nobody, MustWait),
            (OthersReady, OthersBusy, Nobody, OthersBusy),
            (OthersBusy, Nobody, OthersReady, OthersReady),
            (ReaderReady, Nobody, MustWait, MustWait),
        ] {
            assert_eq!(Forecast { reader: ConnAddr::default(), plain, groups, other_accounts }.readiness(), expected);
        }
    }
}
