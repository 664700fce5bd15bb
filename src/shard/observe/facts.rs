//! Copies of what a shard knows about a connection or a subscription, for other threads to read. They hold no secret.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::base::ids::{AccountId, ClientId, ConnId, ShardId};
use crate::metrics::Volume;
use crate::protocol::{ClientMetadata, CloseReason};
use crate::shard::conn::Connection;
use crate::shard::conn::connections::Connections;
use crate::shard::subscriptions::Subscription;
use crate::transport::{ListenerKind, TlsFacts};

pub struct ConnFacts {
    pub client: ClientId,
    pub shard: ShardId,
    pub peer: SocketAddr,
    pub listener_kind: ListenerKind,
    pub tls: Option<TlsFacts>,
    /// `$G` for one that has not logged in, as nats-server reports it.
    pub account: AccountId,
    pub membership: Option<AccountId>,
    /// Who it is, or who it claimed to be; empty if it gave no name.
    pub user: Box<str>,
    /// The key of the trusted proxy that it came through.
    pub proxy: Option<Box<str>>,
    pub metadata: ClientMetadata,
    pub opened_at: Instant,
    pub active_at: Instant,
    /// Zero until it is known.
    pub rtt: Duration,
    pub pending_bytes: usize,
    pub received: Volume,
    pub delivered: Volume,
    pub stalls: u32,
    pub subscriptions: usize,
}

/// A connection as it was when it closed.
pub struct ClosedConnection {
    /// Its place among the departures from all shards.
    pub number: u64,
    pub conn: ConnFacts,
    pub at: Instant,
    pub reason: CloseReason,
    /// Only the first, if it had many.
    pub subs: Box<[SubFacts]>,
}

#[derive(Clone)]
pub struct SubFacts {
    pub client: ClientId,
    pub account: AccountId,
    pub filter: Box<[u8]>,
    /// Empty outside a queue group.
    pub group: Box<[u8]>,
    pub sid: Box<[u8]>,
    pub delivered: u64,
    pub delivered_max: u32,
}

impl SubFacts {
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.filter.len() + self.group.len() + self.sid.len()
    }
}

impl Connections {
    pub fn facts(&self, id: ConnId) -> ConnFacts {
        let conn = &self.table[id.index()];
        ConnFacts {
            client: conn.client,
            shard: self.id,
            peer: conn.peer,
            listener_kind: conn.listener_kind,
            tls: conn.tls().cloned(),
            account: conn.account,
            membership: conn.membership(),
            user: user_name(conn),
            proxy: conn.attempt.as_ref().and_then(|attempt| attempt.proxy()).map(Box::from),
            metadata: conn.metadata.as_deref().cloned().unwrap_or_default(),
            opened_at: conn.opened_at,
            active_at: conn.tally.active_at,
            rtt: conn.tally.rtt(),
            pending_bytes: conn.unsent_len(),
            received: conn.received,
            delivered: conn.delivered,
            stalls: conn.tally.stalls,
            subscriptions: conn.sids.len(),
        }
    }

    pub fn sub_facts(&self, sub: &Subscription) -> SubFacts {
        let conn = &self.table[sub.conn.index()];
        SubFacts {
            client: conn.client,
            account: conn.account,
            filter: sub.filter.clone(),
            group: sub.group().unwrap_or_default().into(),
            sid: sub.sid.bytes().into(),
            delivered: sub.delivered,
            delivered_max: sub.delivered_max,
        }
    }
}

/// A token is its user's only name, so it is never shown.
fn user_name(conn: &Connection) -> Box<str> {
    let user = conn.user.as_ref().filter(|user| conn.login_deadline.is_none() && !user.name.is_empty());
    match (user, conn.attempt.as_ref().map(|attempt| &attempt.credentials)) {
        (Some(user), _) => user.name.as_str().into(),
        (None, Some(given)) if !given.nkey.is_empty() => given.shown_nkey().into(),
        (None, Some(given)) if !given.user.is_empty() => given.user.as_str().into(),
        (None, Some(given)) if !given.token.is_empty() => "[REDACTED]".into(),
        (None, _) => Box::default(),
    }
}
