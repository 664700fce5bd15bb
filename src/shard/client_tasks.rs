//! What other threads have a shard do to its clients: list them, warn them, or close some of them.
//!
//! A task that concerns many clients takes a slice of them in each turn.

use std::time::Instant;

use super::Shard;
use crate::base::ids::{ClientId, ConnId, ShardId};
use crate::protocol::{CloseReason, ProtocolError};

/// The connections that one step looks at, and those that one step writes to or closes.
const LOOKS_PER_STEP_MAX: usize = 2048;
const ACTS_PER_STEP_MAX: usize = 64;

/// Names a client that was connected when the clients were listed.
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
        let end = connections.table.slot_count().min(next + LOOKS_PER_STEP_MAX);
        handles.extend((std::mem::replace(&mut next, end)..end).filter_map(|slot| {
            let (id, conn) = connections.table.in_slot(slot).filter(|(_, conn)| conn.is_open_client())?;
            Some(ClientHandle { shard: connections.id, client: conn.client(), conn: id })
        }));
        (end == connections.table.slot_count()).then(|| std::mem::take(&mut handles))
    }
}

/// Tells each client that takes updates that the broker is about to stop. A client that is still logging in hears it
/// after its first `PONG`.
pub(crate) fn announce_lame_duck() -> impl FnMut(&mut Shard, Instant) -> Option<()> + Send + use<> {
    let mut announce = announce_cluster();
    move |shard, now| {
        shard.dispatcher.connections.is_lame_duck = true;
        announce(shard, now)
    }
}

/// Sends each client that takes updates a new `INFO`, with the servers that there are now.
pub(crate) fn announce_cluster() -> impl FnMut(&mut Shard, Instant) -> Option<()> + Send + use<> {
    let mut next = 0;
    move |shard, now| {
        let connections = shard.connections_at(now);
        let end = connections.table.slot_count().min(next + ACTS_PER_STEP_MAX);
        for slot in std::mem::replace(&mut next, end)..end {
            if let Some((id, conn)) = connections.table.in_slot(slot)
                && conn.is_open_client()
                && conn.peer.session().takes_info()
            {
                connections.write_info(id);
            }
        }
        (end == connections.table.slot_count()).then_some(())
    }
}

/// Closes those of these clients that are still there, each after its output. They must all be this shard's.
pub(crate) fn disconnect(
    mut handles: Vec<ClientHandle>,
    cause: DisconnectCause,
) -> impl FnMut(&mut Shard, Instant) -> Option<()> + Send + use<> {
    move |shard, now| {
        let connections = shard.connections_at(now);
        for ClientHandle { client, conn: id, .. } in handles.drain(handles.len().saturating_sub(ACTS_PER_STEP_MAX)..) {
            match cause {
                _ if !connections.table.find(id, client).is_some_and(|conn| conn.is_open_client()) => {}
                DisconnectCause::Shutdown => connections.close(id, CloseReason::ServerShutdown),
                DisconnectCause::Excess => connections.fail(id, ProtocolError::TooManyConnections),
            }
        }
        handles.is_empty().then_some(())
    }
}

/// What the system account has a shard do to one connection.
impl Shard {
    /// Does for the broker's own client what `CONNECT` and `SUB` would.
    pub(crate) fn subscribe_internal(&mut self, now: Instant, filters: &[String]) {
        let connections = self.connections_at(now);
        let Some(id) = connections.events.internal else { return };
        connections.table[id].peer.session_mut().confirm_internal();
        for (sid, filter) in filters.iter().enumerate() {
            connections.subscribe(id, filter.as_bytes(), None, sid.to_string().as_bytes());
        }
    }

    /// Tells one client that the broker is a lame duck, so that it moves on. Returns whether it can be told.
    pub(crate) fn ask_to_leave(&mut self, now: Instant, id: ConnId) -> bool {
        let connections = self.connections_at(now);
        let can_be_told = connections.table[id].peer.session().takes_info();
        if can_be_told {
            let was_lame_duck = std::mem::replace(&mut connections.is_lame_duck, true);
            connections.write_info(id);
            connections.is_lame_duck = was_lame_duck;
        }
        can_be_told
    }

    pub(crate) fn kick(&mut self, now: Instant, id: ConnId) {
        self.connections_at(now).close(id, CloseReason::Kicked);
    }
}
