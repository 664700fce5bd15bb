//! What the system account has a shard do to one connection.

use std::time::Instant;

use super::Shard;
use super::conn::Handshake;
use crate::base::ids::ConnId;
use crate::protocol::{CloseReason, ConnectOptions};

impl Shard {
    /// Does for the broker's own client what `CONNECT` and `SUB` would, beyond the reach of clients' limits.
    pub(crate) fn enlist_internal(&mut self, now: Instant, filters: &[String]) {
        let connections = self.connections_at(now);
        let Some(id) = connections.events.internal else { return };
        let conn = &mut connections.table[id.index()];
        (conn.handshake, conn.login_deadline) = (Handshake::Confirmed, None);
        conn.options = ConnectOptions { verbose: false, pedantic: false, echo: false, headers: true, ..conn.options };
        for (sid, filter) in filters.iter().enumerate() {
            connections.subscribe(id, filter.as_bytes(), None, sid.to_string().as_bytes());
        }
    }

    /// Tells one client that the broker is a lame duck, so that it moves on. Returns whether it can be told.
    pub(crate) fn ask_to_leave(&mut self, now: Instant, id: ConnId) -> bool {
        let connections = self.connections_at(now);
        let conn = &connections.table[id.index()];
        let can_be_told = conn.handshake == Handshake::Confirmed && conn.options.takes_info_updates;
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
