//! Tasks that go through a shard's clients a slice at a time: list them, warn them, or close some of them.

use std::time::Instant;

use super::Shard;
use super::conn::{Connection, Handshake};
use crate::base::ids::{ClientId, ConnId, ShardId};
use crate::protocol::{CloseReason, ProtocolError};
use crate::transport::ListenerKind;

/// Connections that one step looks at, and that one step writes to or closes.
const LOOKS_PER_STEP_MAX: usize = 2048;
const ACTS_PER_STEP_MAX: usize = 64;

/// A client that was connected when the roll was called.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ClientHandle {
    pub shard: ShardId,
    pub client: ClientId,
    conn: ConnId,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum DisconnectCause {
    Shutdown,
    /// `max_connections` has been lowered.
    Excess,
}

pub(crate) fn list_clients() -> impl FnMut(&mut Shard, Instant) -> Option<Vec<ClientHandle>> + Send + use<> {
    let (mut next, mut handles) = (0, Vec::new());
    move |shard, _| {
        let connections = &shard.dispatcher.connections;
        let end = connections.table.capacity().min(next + LOOKS_PER_STEP_MAX);
        handles.extend((std::mem::replace(&mut next, end)..end).filter_map(|index| {
            let conn = connections.table.get(index).filter(|conn| is_present(conn))?;
            Some(ClientHandle { shard: connections.id, client: conn.client, conn: ConnId(index as u32) })
        }));
        (end == connections.table.capacity()).then(|| std::mem::take(&mut handles))
    }
}

/// Tells each client that takes updates that the broker is about to stop. One that is still logging in hears it after its first `PONG`.
pub(crate) fn announce_lame_duck() -> impl FnMut(&mut Shard, Instant) -> Option<()> + Send + use<> {
    let mut next = 0;
    move |shard, now| {
        let connections = shard.connections_at(now);
        connections.is_lame_duck = true;
        let end = connections.table.capacity().min(next + ACTS_PER_STEP_MAX);
        for index in std::mem::replace(&mut next, end)..end {
            let conn = connections.table.get(index).filter(|conn| is_present(conn));
            if conn.is_some_and(|conn| conn.handshake == Handshake::Confirmed && conn.options.takes_info_updates) {
                connections.write_info(ConnId(index as u32));
            }
        }
        (end == connections.table.capacity()).then_some(())
    }
}

/// Closes those of this shard's `handles` that are still there, each after its output.
pub(crate) fn disconnect(
    mut handles: Vec<ClientHandle>,
    why: DisconnectCause,
) -> impl FnMut(&mut Shard, Instant) -> Option<()> + Send + use<> {
    move |shard, now| {
        let connections = shard.connections_at(now);
        for ClientHandle { client, conn: id, .. } in handles.drain(handles.len().saturating_sub(ACTS_PER_STEP_MAX)..) {
            match why {
                _ if !connections
                    .table
                    .get(id.index())
                    .is_some_and(|conn| conn.client == client && is_present(conn)) => {}
                DisconnectCause::Shutdown => connections.close(id, CloseReason::ServerShutdown),
                DisconnectCause::Excess => connections.fail(id, ProtocolError::TooManyConnections),
            }
        }
        handles.is_empty().then_some(())
    }
}

fn is_present(conn: &Connection) -> bool {
    conn.takes_input() && conn.listener_kind != ListenerKind::Internal
}
