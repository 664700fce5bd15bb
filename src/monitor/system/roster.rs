//! The other servers that the system account has heard from lately, in any cluster, and their clients.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::base::ids::AccountId;

/// As in nats-server. A heartbeat comes every 10 s.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(90);
/// Further servers, and those with longer ids, are not counted.
const SERVERS_MAX: usize = 1 << 16;
const ID_BYTES_MAX: usize = 128;

#[derive(Default)]
pub struct Roster {
    servers: BTreeMap<String, Server>,
    /// By account, the connections on all those servers.
    connections: BTreeMap<AccountId, usize>,
    /// The accounts whose sum has changed since it was last taken.
    changed: Vec<AccountId>,
}

struct Server {
    heard_at: Instant,
    /// It has been seen at the other end of a route.
    was_routed: bool,
    connections: BTreeMap<AccountId, u32>,
}

impl Roster {
    pub fn len(&self) -> usize {
        self.servers.len()
    }

    /// Returns whether the server is new.
    pub fn note_sign_of_life(&mut self, now: Instant, id: &str, is_routed: bool) -> bool {
        if let Some(server) = self.servers.get_mut(id) {
            (server.heard_at, server.was_routed) = (now, server.was_routed | is_routed);
            return false;
        }
        let server = Server { heard_at: now, was_routed: is_routed, connections: BTreeMap::new() };
        self.len() < SERVERS_MAX && id.len() <= ID_BYTES_MAX && self.servers.insert(id.into(), server).is_none()
    }

    pub fn note_connections(&mut self, id: &str, account: AccountId, count: u32) {
        if let Some(server) = self.servers.get_mut(id) {
            let before = server.connections.insert(account, count).unwrap_or(0);
            self.change_sum(account, before, count);
        }
    }

    fn change_sum(&mut self, account: AccountId, before: u32, after: u32) {
        let sum = self.connections.entry(account).or_default();
        *sum = *sum - before as usize + after as usize;
        self.changed.push(account);
    }

    pub fn forget(&mut self, id: &str) {
        let connections = self.servers.remove(id).into_iter().flat_map(|server| server.connections);
        connections.for_each(|(account, count)| self.change_sum(account, count, 0));
    }

    /// Forgets the servers that have fallen silent, and those whose routes have ended, so that their clients can move.
    pub fn forget_lost(&mut self, now: Instant, is_routed: impl Fn(&str) -> bool) {
        let is_lost = |(id, server): &(&String, &Server)| {
            now.saturating_duration_since(server.heard_at) >= FORGOTTEN_AFTER || server.was_routed && !is_routed(id)
        };
        let lost: Vec<_> = self.servers.iter().filter(is_lost).map(|(id, _)| id.clone()).collect();
        lost.iter().for_each(|id| self.forget(id));
    }

    /// Each account whose connections on other servers have changed, with their number.
    pub fn take_changes(&mut self) -> impl Iterator<Item = (AccountId, usize)> {
        self.changed.drain(..).map(|account| (account, self.connections[&account]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_and_its_clients_count_until_it_leaves_falls_silent_or_loses_its_routes() {
        let (mut roster, start, account) = (Roster::default(), Instant::now(), AccountId(1));
        for (id, count) in [("silent", 1), ("leaves", 2), ("routed", 4), ("stays", 8)] {
            assert!(roster.note_sign_of_life(start, id, id == "routed"));
            roster.note_connections(id, account, count);
        }
        assert!(!roster.note_sign_of_life(start + FORGOTTEN_AFTER / 2, "stays", false));
        roster.forget("leaves");
        let mut after = |wait, is_routed| {
            roster.forget_lost(start + wait, |_| is_routed);
            (roster.len(), roster.take_changes().last().unwrap().1)
        };
        let seen = [after(Duration::ZERO, true), after(Duration::ZERO, false), after(FORGOTTEN_AFTER, false)];
        assert_eq!(seen, [(3, 13), (2, 9), (1, 8)]);
    }
}
