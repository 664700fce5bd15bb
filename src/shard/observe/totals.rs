//! Keeps a shard's totals at no cost per message: a connection's own counts are folded in once per read and per send.
//!
//! The broker's own client is in none of them.

use std::time::{Duration, Instant};

use super::events::Event;
use super::probe::Queue;
use crate::base::ids::{AccountId, ConnId};
use crate::cluster::LinkKind;
use crate::metrics::{ShardTotals, Usage, Volume};
use crate::protocol::CloseReason;
use crate::shard::Shard;
use crate::shard::conn::connections::Connections;
use crate::shard::peer::Peer;

/// What monitoring knows about one connection, beyond its state.
pub struct ConnStats {
    /// The sampled messages in the connection's output.
    pub timings: Queue,
    opened_at: Instant,
    /// When the peer last published, subscribed, unsubscribed or was sent a message.
    active_at: Instant,
    received: Volume,
    delivered: Volume,
    /// The part of `delivered` that is in the shard's totals.
    folded: Volume,
    /// The account among whose connections this one is counted, while it is open.
    counted_in: Option<AccountId>,
    stalls: u32,
    /// Counted from `opened_at`. It wraps.
    pinged_at_us: Option<u32>,
    rtt_us: u32,
}

impl ConnStats {
    pub fn new(now: Instant) -> Self {
        Self {
            timings: Queue::default(),
            opened_at: now,
            active_at: now,
            received: Volume::default(),
            delivered: Volume::default(),
            folded: Volume::default(),
            counted_in: None,
            stalls: 0,
            pinged_at_us: None,
            rtt_us: 0,
        }
    }

    /// Whether the connection is an open one of a client.
    pub fn is_counted(&self) -> bool {
        self.counted_in.is_some()
    }

    pub fn opened_at(&self) -> Instant {
        self.opened_at
    }

    pub fn active_at(&self) -> Instant {
        self.active_at
    }

    pub fn received(&self) -> Volume {
        self.received
    }

    pub fn delivered(&self) -> Volume {
        self.delivered
    }

    pub fn stalls(&self) -> u32 {
        self.stalls
    }

    /// Zero until it is known.
    pub fn rtt(&self) -> Duration {
        Duration::from_micros(self.rtt_us.into())
    }

    #[inline(always)]
    pub fn note_delivered(&mut self, msgs: usize, bytes: usize) {
        self.delivered.add(msgs, bytes);
    }

    pub fn note_ping(&mut self, now: Instant) {
        self.pinged_at_us = Some(self.age_us(now));
    }

    pub fn note_pong(&mut self, now: Instant) {
        if let Some(pinged_at_us) = self.pinged_at_us.take() {
            self.rtt_us = self.age_us(now).wrapping_sub(pinged_at_us).max(1);
        }
    }

    fn age_us(&self, now: Instant) -> u32 {
        (now - self.opened_at).as_micros() as u32
    }
}

impl Connections {
    #[inline]
    fn count(&mut self, id: ConnId, change: impl FnOnce(&mut Usage)) {
        let conn = &self.table[id];
        if conn.peer.is_client() {
            change(self.totals.of_mut(conn.peer.account()));
        }
    }

    /// Like nats-server, it counts a connection in `$G` until it has logged in.
    pub fn count_open(&mut self, id: ConnId) {
        if matches!(self.table[id].peer, Peer::Internal { .. }) {
            self.events.internal = Some(id);
        } else if self.table[id].peer.is_client() {
            self.totals.accepted += 1;
            self.probe.turn.new_connections += 1;
            self.count_in(id, Some(self.table[id].peer.account()));
        }
    }

    /// For a connection that has turned out to be a link.
    pub fn uncount_client(&mut self, id: ConnId) {
        self.totals.accepted -= 1;
        self.count_in(id, None);
    }

    /// Call with 1 when a link opens, and with -1 when it ends.
    pub fn count_link(&mut self, id: ConnId, change: i64) {
        let (reason, Some(link)) = (self.table[id].socket.close_reason(), self.table[id].peer.link()) else { return };
        let (kind, leaf_account) = (link.kind, link.account().filter(|_| link.kind == LinkKind::Leaf));
        if let Some(usage) = leaf_account.map(|account| self.totals.of_mut(account)) {
            usage.leaf_links = usage.leaf_links.wrapping_add_signed(change);
        }
        if self.accounts.system_account().is_some_and(|system| leaf_account.is_none_or(|it| it == system)) {
            self.shared.event_sink.count_listener(change as isize);
        }
        self.announce(|_| Event::LinksChanged(leaf_account));
        if kind == LinkKind::Leaf && change > 0 {
            self.announce(|connections| Event::Connected(Box::new(connections.facts(id))));
        } else if kind == LinkKind::Leaf {
            self.remember_closed(id, reason.unwrap_or(CloseReason::ClientClosed));
        }
        let totals = &mut self.totals.links[kind as usize];
        totals.open = totals.open.wrapping_add_signed(change);
        match reason {
            Some(CloseReason::SlowConsumerPendingBytes | CloseReason::SlowConsumerWriteDeadline) => {
                totals.slow_consumers += 1
            }
            Some(CloseReason::Stale) => totals.stale_connections += 1,
            _ => {}
        }
    }

    /// Counts what a link has brought for one account.
    pub fn count_relayed(&mut self, id: ConnId, account: AccountId, volume: Volume) {
        self.count_received(id, volume);
        if let Some(link) = self.table[id].peer.link().filter(|_| volume.msgs != 0) {
            self.totals.of_mut(account).received_on_links[link.kind as usize] += volume;
        }
    }

    /// Call once the connection has its account, user and metadata.
    pub fn count_login(&mut self, id: ConnId) {
        let conn = &mut self.table[id];
        if conn.stats.is_counted() {
            conn.stats.active_at = self.now;
            if conn.stats.rtt_us == 0 {
                // INFO went out and CONNECT came back, which will do until the first PONG.
                conn.stats.rtt_us = conn.stats.age_us(self.now).max(1);
            }
            let account = conn.peer.account();
            self.count_in(id, Some(account));
            self.announce(|connections| Event::Connected(Box::new(connections.facts(id))));
        }
    }

    /// Call when a connection stops being open, while it still has its subscriptions.
    pub fn count_close(&mut self, id: ConnId) {
        let conn = &self.table[id];
        let close_reason = conn.socket.close_reason().unwrap_or(CloseReason::ClientClosed);
        if !conn.stats.is_counted() {
            self.events.internal.take_if(|internal| *internal == id);
            return;
        }
        match close_reason {
            CloseReason::SlowConsumerPendingBytes | CloseReason::SlowConsumerWriteDeadline => {
                self.count(id, |usage| usage.slow_consumers += 1);
            }
            CloseReason::Stale => self.count(id, |usage| usage.stale_connections += 1),
            _ => self.totals.failed_logins += u64::from(close_reason.is_failed_login()),
        }
        self.count_delivered(id);
        self.count_in(id, None);
        self.remember_closed(id, close_reason);
    }

    fn count_in(&mut self, id: ConnId, account: Option<AccountId>) {
        let before = std::mem::replace(&mut self.table[id].stats.counted_in, account);
        for (account, change) in [(account, 1), (before, -1)] {
            let Some(account) = account else { continue };
            let usage = self.totals.of_mut(account);
            usage.connections = usage.connections.wrapping_add_signed(change);
            if Some(account) == self.accounts.system_account() {
                self.shared.event_sink.count_listener(change as isize);
            }
        }
    }

    #[inline]
    pub fn count_received(&mut self, id: ConnId, volume: Volume) {
        if volume.msgs != 0 {
            let conn = &mut self.table[id];
            conn.stats.received += volume;
            conn.stats.active_at = self.now;
            self.count(id, |usage| usage.received += volume);
        }
    }

    #[inline]
    pub fn count_delivered(&mut self, id: ConnId) {
        let conn = &mut self.table[id];
        let fresh = conn.stats.delivered - std::mem::replace(&mut conn.stats.folded, conn.stats.delivered);
        if fresh.msgs != 0 {
            conn.stats.active_at = self.now;
            self.count(id, |usage| usage.delivered += fresh);
        }
    }

    pub fn count_subscribe(&mut self, id: ConnId) {
        self.table[id].stats.active_at = self.now;
        self.probe.turn.subscription_changes += 1;
        self.count(id, |usage| usage.subscribes += 1);
    }

    pub fn count_unsubscribe(&mut self, id: ConnId) {
        self.table[id].stats.active_at = self.now;
        self.probe.turn.subscription_changes += 1;
        self.count(id, |usage| usage.unsubscribes += 1);
    }

    pub fn count_stall(&mut self, id: ConnId) {
        let stats = &mut self.table[id].stats;
        stats.stalls = stats.stalls.saturating_add(1);
        self.count(id, |usage| usage.stalls += 1);
    }
}

impl Shard {
    pub(crate) fn totals(&self) -> ShardTotals {
        ShardTotals { trie_walks: self.resolver_stats().walks, ..self.dispatcher.connections.totals.clone() }
    }
}
