//! Copies of what a shard knows about a connection or a subscription, for other threads to read. They hold no secret.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::base::ids::{AccountId, ClientId, ConnId, ShardId};
use crate::metrics::Volume;
use crate::protocol::{ClientMetadata, CloseReason};
use crate::shard::conn::Connection;
use crate::shard::conn::connections::Connections;
use crate::shard::peer::Login;
use crate::shard::subscriptions::Subscription;
use crate::transport::{ListenerKind, TlsFacts};

#[derive(Clone)]
pub struct ConnFacts {
    pub client: ClientId,
    pub shard: ShardId,
    pub address: SocketAddr,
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
    /// For a link, those of the other server.
    pub subscriptions: usize,
}

/// A connection as it was when it closed.
pub struct ClosedConnection {
    /// This connection's place among the closed connections of all shards.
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
        let Connection { socket, peer, stats } = &self.table[id];
        let open_link = peer.link().and_then(|link| link.open.as_ref());
        let name =
            peer.link().map(|link| ClientMetadata { name: link.remote.name.as_str().into(), ..Default::default() });
        ConnFacts {
            client: socket.client(),
            shard: self.id,
            address: socket.address(),
            listener_kind: socket.listener_kind(),
            tls: socket.transport.tls().cloned(),
            account: peer.account(),
            membership: peer.membership(),
            user: peer.login().map(user_name).unwrap_or_default(),
            proxy: peer.login().and_then(Login::proxy).map(Box::from),
            metadata: name.or_else(|| peer.session().metadata().cloned()).unwrap_or_default(),
            opened_at: stats.opened_at(),
            active_at: stats.active_at(),
            rtt: stats.rtt(),
            pending_bytes: socket.unsent_len(),
            received: stats.received(),
            delivered: stats.delivered(),
            stalls: stats.stalls(),
            subscriptions: open_link.map_or(peer.session().sids.len(), |open| open.interest.len()),
        }
    }

    pub fn sub_facts(&self, sub: &Subscription) -> SubFacts {
        let conn = &self.table[sub.conn];
        SubFacts {
            client: conn.client(),
            account: conn.peer.account(),
            filter: sub.filter.clone(),
            group: sub.group().unwrap_or_default().into(),
            sid: sub.sid.bytes().into(),
            delivered: sub.delivered,
            delivered_max: sub.delivered_max,
        }
    }
}

/// A token is its user's only name, so it is never shown.
fn user_name(login: &Login) -> Box<str> {
    match (login.admitted_user().filter(|user| !user.name.is_empty()), login.credentials()) {
        (Some(user), _) => user.name.as_str().into(),
        (None, Some(given)) if !given.nkey.is_empty() => given.shown_nkey().into(),
        (None, Some(given)) if !given.user.is_empty() => given.user.as_str().into(),
        (None, Some(given)) if !given.token.is_empty() => "[REDACTED]".into(),
        (None, _) => Box::default(),
    }
}
