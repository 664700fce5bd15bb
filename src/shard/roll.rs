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
pub(crate) struct Attendee {
    pub shard: ShardId,
    pub client: ClientId,
    conn: ConnId,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Dismissal {
    Shutdown,
    /// `max_connections` has been lowered.
    Excess,
}

pub(crate) fn call_roll() -> impl FnMut(&mut Shard, Instant) -> Option<Vec<Attendee>> + Send + use<> {
    let (mut next, mut attendees) = (0, Vec::new());
    move |shard, _| {
        let clients = &shard.dispatcher.clients;
        let end = clients.conns.capacity().min(next + LOOKS_PER_STEP_MAX);
        attendees.extend((std::mem::replace(&mut next, end)..end).filter_map(|index| {
            let conn = clients.conns.get(index).filter(|conn| is_present(conn))?;
            Some(Attendee { shard: clients.id, client: conn.client, conn: ConnId(index as u32) })
        }));
        (end == clients.conns.capacity()).then(|| std::mem::take(&mut attendees))
    }
}

/// Tells each client that takes updates that the broker is about to stop. One that is still logging in hears it after its first `PONG`.
pub(crate) fn announce_lame_duck() -> impl FnMut(&mut Shard, Instant) -> Option<()> + Send + use<> {
    let mut next = 0;
    move |shard, now| {
        let clients = shard.clients_at(now);
        clients.is_lame_duck = true;
        let end = clients.conns.capacity().min(next + ACTS_PER_STEP_MAX);
        for index in std::mem::replace(&mut next, end)..end {
            let conn = clients.conns.get(index).filter(|conn| is_present(conn));
            if conn.is_some_and(|conn| conn.handshake == Handshake::Confirmed && conn.options.takes_info_updates) {
                clients.write_info(ConnId(index as u32));
            }
        }
        (end == clients.conns.capacity()).then_some(())
    }
}

/// Closes those of this shard's `attendees` that are still there, each after its output.
pub(crate) fn dismiss(
    mut attendees: Vec<Attendee>,
    why: Dismissal,
) -> impl FnMut(&mut Shard, Instant) -> Option<()> + Send + use<> {
    move |shard, now| {
        let clients = shard.clients_at(now);
        for Attendee { client, conn: id, .. } in attendees.drain(attendees.len().saturating_sub(ACTS_PER_STEP_MAX)..) {
            match why {
                _ if !clients.conns.get(id.index()).is_some_and(|conn| conn.client == client && is_present(conn)) => {}
                Dismissal::Shutdown => clients.close(id, CloseReason::ServerShutdown),
                Dismissal::Excess => clients.fail(id, ProtocolError::TooManyConnections),
            }
        }
        attendees.is_empty().then_some(())
    }
}

fn is_present(conn: &Connection) -> bool {
    conn.takes_input() && conn.listener_kind != ListenerKind::Internal
}
