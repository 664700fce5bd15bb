//! Looks through a shard's connections or subscriptions in steps of about 100 µs, however many there are.
//!
//! Whatever exists throughout a survey is seen exactly once; what comes or goes meanwhile may be missed. Results are
//! kept in pieces, so that no step copies what earlier ones found.

use std::sync::Arc;

use hashbrown::HashSet;

use super::facts::{ClosedConnection, ConnFacts, SubFacts};
use crate::base::ids::{AccountId, ClientId, ConnId};
use crate::shard::Shard;
use crate::shard::conn::connections::Connections;
use crate::shard::subscriptions::Subscription;
use crate::subject;

/// The work of one step. Looking at an entry costs 1, and the rest is in proportion.
pub(super) const STEP_COST_MAX: usize = 2048;
pub(super) const COPY_COST: usize = 8;
pub(super) const BYTES_PER_COST: usize = 32;

/// Which connections a survey is about. Each part that is given narrows it.
#[derive(Clone, Default)]
pub struct Scope {
    pub account: Option<AccountId>,
    pub clients: Option<Arc<HashSet<ClientId>>>,
}

impl Scope {
    fn covers(&self, account: Option<AccountId>, client: ClientId) -> bool {
        self.takes_in(account) && self.clients.as_ref().is_none_or(|set| set.contains(&client))
    }

    /// A connection that has not logged in is in no account, so no account learns what it tried.
    fn takes_in(&self, account: Option<AccountId>) -> bool {
        self.account.is_none() || self.account == account
    }
}

/// What a survey found on one shard.
pub struct Findings<T> {
    pieces: Vec<Vec<T>>,
    kept: usize,
    /// How many were found, including those that were not kept.
    pub count: usize,
}

impl<T> Default for Findings<T> {
    fn default() -> Self {
        Self { pieces: Vec::new(), kept: 0, count: 0 }
    }
}

impl<T> Findings<T> {
    const PIECE_LEN: usize = 256;

    pub(super) fn keep(&mut self, found: T) {
        if self.kept.is_multiple_of(Self::PIECE_LEN) {
            self.pieces.push(Vec::with_capacity(Self::PIECE_LEN));
        }
        self.pieces.last_mut().expect("there is one with room").push(found);
        self.kept += 1;
    }

    pub fn into_kept(self) -> impl Iterator<Item = T> {
        self.pieces.into_iter().flatten()
    }
}

/// Finds open connections.
pub fn connections(scope: Scope) -> impl FnMut(&Shard) -> Option<Findings<ConnFacts>> + Send {
    let (mut next, mut findings) = (0, Findings::default());
    move |shard| {
        let (connections, mut cost) = (&shard.dispatcher.connections, 0);
        while next < connections.table.slot_count() && cost < STEP_COST_MAX {
            let conn = connections.table.in_slot(next).map(|(_, conn)| conn).filter(|conn| conn.is_listed());
            if let Some(conn) = conn.filter(|conn| scope.covers(conn.peer.membership(), conn.client())) {
                let text =
                    conn.peer.session().metadata().map_or(0, |it| it.name.len() + it.lang.len() + it.version.len());
                cost += COPY_COST + text / BYTES_PER_COST;
                findings.keep(connections.facts(ConnId(next as u32)));
            }
            findings.count += usize::from(conn.is_some_and(|conn| scope.takes_in(conn.peer.membership())));
            (next, cost) = (next + 1, cost + 1);
        }
        (next >= connections.table.slot_count()).then(|| std::mem::take(&mut findings))
    }
}

/// Finds the closed connections that are still remembered.
pub fn closed_connections(scope: Scope) -> impl FnMut(&Shard) -> Option<Findings<Arc<ClosedConnection>>> + Send {
    let (mut next_number, mut findings) = (0, Findings::default());
    move |shard| {
        let connections = &shard.dispatcher.connections;
        let (closed_connections, first) =
            (&connections.events.closed_connections, connections.first_remembered_closed().max(next_number));
        let mut rest = closed_connections.range(closed_connections.partition_point(|closed| closed.number < first)..);
        for closed in rest.by_ref().take(STEP_COST_MAX / 2) {
            next_number = closed.number + 1;
            findings.count += usize::from(scope.takes_in(closed.conn.membership));
            if scope.covers(closed.conn.membership, closed.conn.client) {
                findings.keep(Arc::clone(closed));
            }
        }
        rest.next().is_none().then(|| std::mem::take(&mut findings))
    }
}

/// Which subscriptions a survey is about.
#[derive(Clone, Default)]
pub struct SubQuery {
    pub scope: Scope,
    pub subjects: Subjects,
    pub group: Option<Box<[u8]>>,
    /// The rest are only counted.
    pub kept_max: usize,
    /// One subscription is enough for each connection.
    pub is_one_each: bool,
}

#[derive(Clone, Default)]
pub enum Subjects {
    #[default]
    Any,
    /// The subscriptions that a message to this subject reaches.
    Matching(Box<[u8]>),
    Overlapping(Box<[u8]>),
    Within(Box<[u8]>),
}

impl SubQuery {
    fn covers(&self, connections: &Connections, sub: &Subscription) -> bool {
        let conn = &connections.table[sub.conn];
        conn.stats.is_counted()
            && self.scope.covers(conn.peer.membership(), conn.client())
            && match &self.subjects {
                Subjects::Any => true,
                Subjects::Matching(subject) => subject::filter_matches(&sub.filter, subject),
                Subjects::Overlapping(filter) => subject::filters_overlap(&sub.filter, filter),
                Subjects::Within(filter) => subject::is_subset(&sub.filter, filter),
            }
            && self.group.as_ref().is_none_or(|group| sub.group() == Some(group))
    }
}

/// Finds the subscriptions of open connections.
pub fn subscriptions(query: SubQuery) -> impl FnMut(&Shard) -> Option<Findings<SubFacts>> + Send {
    let (mut next, mut findings, mut is_seen) = (0, Findings::default(), Vec::new());
    let query_len = match &query.subjects {
        Subjects::Any => 0,
        Subjects::Matching(text) | Subjects::Overlapping(text) | Subjects::Within(text) => text.len(),
    };
    move |shard| {
        let (connections, mut cost) = (&shard.dispatcher.connections, 0);
        if query.is_one_each {
            is_seen.resize(connections.table.slot_count(), false);
        }
        while next < connections.subs.slot_count() && cost < STEP_COST_MAX {
            let occupant = connections.subs.in_slot(next as u32);
            (next, cost) = (next + 1, cost + 1);
            let Some(sub) = occupant else { continue };
            cost += 1 + (sub.filter.len() + query_len) / BYTES_PER_COST;
            if !query.covers(connections, sub)
                || query.is_one_each && std::mem::replace(&mut is_seen[sub.conn.index()], true)
            {
                continue;
            }
            findings.count += 1;
            if findings.kept < query.kept_max {
                let facts = connections.sub_facts(sub);
                cost += COPY_COST + facts.bytes() / BYTES_PER_COST;
                findings.keep(facts);
            }
        }
        (next >= connections.subs.slot_count()).then(|| std::mem::take(&mut findings))
    }
}

/// Finds one open connection. Its id is good only in the step that returns it.
pub fn locate(client: ClientId) -> impl FnMut(&Shard) -> Option<Option<ConnId>> + Send {
    let mut next = 0;
    move |shard| {
        let table = &shard.dispatcher.connections.table;
        let mut slots = next..table.slot_count().min(next + STEP_COST_MAX);
        next = slots.end;
        match slots
            .find(|&slot| table.in_slot(slot).is_some_and(|(_, conn)| conn.client() == client && conn.is_listed()))
        {
            Some(slot) => Some(Some(ConnId(slot as u32))),
            None => (next >= table.slot_count()).then_some(None),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::base::ids::ShardId;
    use crate::base::permits::ConnectionPermit;
    use crate::config::Config;
    use crate::protocol::ServerInfo;
    use crate::rings::RingLimits;
    use crate::shard::{NewConnection, Shared};
    use crate::transport::ListenerKind;

    fn shard_with(connections: u64, subs_each: usize) -> Shard {
        let (config, now) = (Config::default(), Instant::now());
        let rings = RingLimits::for_max_pending(config.limits.max_pending);
        let mut shard = Shard::new(ShardId(0), Shared::new(&config, ServerInfo::default(), 1, rings), 0, now);
        for client in (0..connections).map(ClientId) {
            let new_connection = NewConnection {
                client,
                address: ([127, 0, 0, 1], 1).into(),
                listener_kind: ListenerKind::Tcp,
                permit: Some(ConnectionPermit::UNCOUNTED),
            };
            let id = shard.handle_open(now, new_connection);
            for sid in (0..subs_each).map(|sid| sid.to_string()) {
                shard.dispatcher.connections.subscribe(id, format!("s.{sid}").as_bytes(), None, sid.as_bytes());
            }
        }
        shard
    }

    /// The answer, and the steps that it took.
    fn finish<T>(shard: &Shard, mut step: impl FnMut(&Shard) -> Option<T>) -> (T, usize) {
        (1..).find_map(|steps| step(shard).map(|answer| (answer, steps))).unwrap()
    }

    #[test]
    fn many_connections_take_many_steps_and_each_is_seen_once() {
        let mut shard = shard_with(3000, 0);
        let (open, steps) = finish(&shard, connections(Scope::default()));
        assert!(steps > 10, "{steps}");
        assert!(open.into_kept().map(|conn| conn.client.0).eq(0..3000));
        assert_eq!(finish(&shard, locate(ClientId(2999))), (Some(ConnId(2999)), 2));
        assert_eq!(finish(&shard, locate(ClientId(3000))).0, None);

        shard.close_all(Instant::now());
        let (closed, steps) = finish(&shard, closed_connections(Scope::default()));
        assert!(steps > 2, "{steps}");
        assert!(closed.into_kept().map(|closed| closed.conn.client.0).eq(0..3000));
    }

    #[test]
    fn one_connection_with_many_subscriptions_takes_many_steps_too() {
        let shard = shard_with(1, 10_000);
        let (found, steps) = finish(&shard, subscriptions(SubQuery { kept_max: 300, ..SubQuery::default() }));
        assert!(steps > 9, "{steps}");
        assert_eq!((found.count, found.into_kept().count()), (10_000, 300));
    }
}
