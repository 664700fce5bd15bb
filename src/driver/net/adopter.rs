//! Numbers each new connection, accepted or dialled, and picks the shard that has the fewest.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::connection_counts::ConnectionCounts;
use super::socket::Socket;
use crate::base::ids::{ClientId, ShardId};
use crate::base::permits::{ConnectionPermit, ConnectionPermits};
use crate::cluster::LinkKind;
use crate::driver::mailbox::Command;
use crate::driver::remote::Remote;
use crate::shard::NewConnection;
use crate::transport::ListenerKind;

pub struct Adopter {
    pub shards: Remote,
    counts: Arc<ConnectionCounts>,
    permits: ConnectionPermits,
    last_client: AtomicU64,
}

impl Adopter {
    pub fn new(shards: Remote) -> Arc<Self> {
        let counts = ConnectionCounts::new(shards.mailboxes.len());
        Arc::new(Self { shards, counts, permits: ConnectionPermits::default(), last_client: AtomicU64::new(0) })
    }

    pub fn pick_shard(&self) -> io::Result<ShardId> {
        self.counts.emptiest().ok_or_else(|| io::Error::other("every shard is full"))
    }

    /// A link does not count against `max_connections`.
    pub(super) fn hand_over(
        &self,
        shard: ShardId,
        (stream, address): (socket2::Socket, SocketAddr),
        listener_kind: ListenerKind,
        command: impl FnOnce(Socket, NewConnection) -> Command,
    ) {
        let permit = match LinkKind::of(listener_kind) {
            Some(_) => Some(ConnectionPermit::UNCOUNTED),
            None => self.permits.take(self.shards.shared.settings().config.limits.max_connections),
        };
        let client = ClientId(self.last_client.fetch_add(1, Relaxed) + 1);
        let socket = Socket::new(stream, Some(self.counts.counted(shard)));
        self.shards.mailboxes[shard.index()]
            .send(command(socket, NewConnection { client, address, listener_kind, permit }));
    }
}
