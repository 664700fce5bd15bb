//! Keeps a shard's totals at no cost per message: a connection's own counts are folded in once per read and per send.
//!
//! The broker's own client is in none of them.

use std::time::{Duration, Instant};

use super::events::Event;
use crate::base::ids::{AccountId, ConnId};
use crate::metrics::{ShardTotals, Usage, Volume};
use crate::protocol::CloseReason;
use crate::shard::Shard;
use crate::shard::conn::Connection;
use crate::shard::conn::connections::Connections;
use crate::transport::ListenerKind;

/// What monitoring needs of one connection, beyond its own state.
#[derive(Debug, Clone, Copy)]
pub struct Tally {
    /// The account among whose connections it is counted, while it is open.
    counted_in: Option<AccountId>,
    /// The part of its deliveries that is in the totals.
    folded: Volume,
    /// When it last published, subscribed, unsubscribed or was sent a message.
    pub active_at: Instant,
    pub stalls: u32,
    /// Since it opened, wrapping.
    pinged_at_us: Option<u32>,
    rtt_us: u32,
}

impl Tally {
    pub fn new(now: Instant) -> Self {
        Self { counted_in: None, folded: Volume::default(), active_at: now, stalls: 0, pinged_at_us: None, rtt_us: 0 }
    }

    /// Whether it is an open connection of a client.
    pub fn is_counted(&self) -> bool {
        self.counted_in.is_some()
    }

    /// Zero until it is known.
    pub fn rtt(&self) -> Duration {
        Duration::from_micros(self.rtt_us.into())
    }
}

impl Connection {
    pub fn note_ping(&mut self, now: Instant) {
        self.tally.pinged_at_us = Some(self.age_us(now));
    }

    pub fn note_pong(&mut self, now: Instant) {
        if let Some(pinged_at_us) = self.tally.pinged_at_us.take() {
            self.tally.rtt_us = self.age_us(now).wrapping_sub(pinged_at_us).max(1);
        }
    }

    fn age_us(&self, now: Instant) -> u32 {
        (now - self.opened_at).as_micros() as u32
    }
}

impl Connections {
    #[inline]
    fn count(&mut self, id: ConnId, change: impl FnOnce(&mut Usage)) {
        let conn = &self.table[id.index()];
        if conn.listener_kind != ListenerKind::Internal {
            change(usage_of(&mut self.totals, conn.account));
        }
    }

    /// Like nats-server, it counts a connection in `$G` until it has logged in.
    pub fn count_open(&mut self, id: ConnId) {
        if self.table[id.index()].listener_kind == ListenerKind::Internal {
            self.events.internal = Some(id);
        } else {
            self.totals.accepted += 1;
            self.probe.turn.new_connections += 1;
            self.count_in(id, Some(self.table[id.index()].account));
        }
    }

    /// Call once the connection has its account, user and introduction.
    pub fn count_login(&mut self, id: ConnId) {
        let conn = &mut self.table[id.index()];
        if conn.tally.is_counted() {
            conn.tally.active_at = self.now;
            if conn.tally.rtt_us == 0 {
                // INFO went out and CONNECT came back, which will do until the first PONG.
                conn.tally.rtt_us = conn.age_us(self.now).max(1);
            }
            let account = conn.account;
            self.count_in(id, Some(account));
            self.announce(|connections| Event::Connected(Box::new(connections.facts(id))));
        }
    }

    /// Call when a connection stops being open, while it still has its subscriptions.
    pub fn count_close(&mut self, id: ConnId) {
        let conn = &self.table[id.index()];
        let close_reason = conn.close_reason.unwrap_or(CloseReason::ClientClosed);
        if !conn.tally.is_counted() {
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
        let before = std::mem::replace(&mut self.table[id.index()].tally.counted_in, account);
        for (account, change) in [(account, 1), (before, -1)] {
            let Some(account) = account else { continue };
            let usage = usage_of(&mut self.totals, account);
            usage.connections = usage.connections.wrapping_add_signed(change);
            if Some(account) == self.accounts.system_account() {
                self.shared.event_sink.count_listener(change as isize);
            }
        }
    }

    #[inline]
    pub fn count_received(&mut self, id: ConnId, volume: Volume) {
        if volume.msgs != 0 {
            let conn = &mut self.table[id.index()];
            conn.received += volume;
            conn.tally.active_at = self.now;
            self.count(id, |usage| usage.received += volume);
        }
    }

    #[inline]
    pub fn count_delivered(&mut self, id: ConnId) {
        let conn = &mut self.table[id.index()];
        let fresh = conn.delivered - std::mem::replace(&mut conn.tally.folded, conn.delivered);
        if fresh.msgs != 0 {
            conn.tally.active_at = self.now;
            self.count(id, |usage| usage.delivered += fresh);
        }
    }

    pub fn count_subscribe(&mut self, id: ConnId) {
        self.table[id.index()].tally.active_at = self.now;
        self.probe.turn.subscription_changes += 1;
        self.count(id, |usage| usage.subscribes += 1);
    }

    pub fn count_unsubscribe(&mut self, id: ConnId) {
        self.table[id.index()].tally.active_at = self.now;
        self.probe.turn.subscription_changes += 1;
        self.count(id, |usage| usage.unsubscribes += 1);
    }

    pub fn count_stall(&mut self, id: ConnId) {
        let tally = &mut self.table[id.index()].tally;
        tally.stalls = tally.stalls.saturating_add(1);
        self.count(id, |usage| usage.stalls += 1);
    }
}

#[inline]
fn usage_of(totals: &mut ShardTotals, account: AccountId) -> &mut Usage {
    if totals.accounts.len() <= account.index() {
        totals.accounts.resize(account.index() + 1, Usage::default());
    }
    &mut totals.accounts[account.index()]
}

impl Shard {
    pub(crate) fn totals(&self) -> ShardTotals {
        ShardTotals { trie_walks: self.resolver_stats().walks, ..self.dispatcher.connections.totals.clone() }
    }
}
