//! Tells the system account who comes and goes, and remembers the last who went.
//!
//! While nobody could hear an event, none is made and no thread is woken.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicU64};
use std::sync::{Arc, OnceLock};

use super::facts::{ClosedConnection, ConnFacts};
use crate::base::ids::{AccountId, ConnId};
use crate::protocol::CloseReason;
use crate::shard::conn::connections::Connections;

/// What is kept of a closed connection's subscriptions: about forty ordinary ones.
const CLOSED_SUBS_BYTES_MAX: usize = 4 << 10;
/// How many forgotten connections are freed each time that another closes.
const EVICTIONS_MAX: usize = 4;

pub enum Event {
    Connected(Box<ConnFacts>),
    Disconnected(Arc<ClosedConnection>),
    /// A link has opened or ended. A leaf link comes with its account.
    LinksChanged(Option<AccountId>),
}

/// Where all shards post their events.
#[derive(Default)]
pub struct EventSink {
    reader: OnceLock<Box<dyn Fn(Event) + Send + Sync>>,
    /// Clients in the system account, and links that carry it.
    listeners: AtomicIsize,
    is_exported: AtomicBool,
    closed_connections: AtomicU64,
}

impl EventSink {
    /// `reader` runs on shards, so it must never wait. Only the first is kept.
    pub fn set_reader(&self, reader: impl Fn(Event) + Send + Sync + 'static) {
        _ = self.reader.set(Box::new(reader));
    }

    /// Says whether events can be heard with no client in the system account, as through an export.
    pub fn set_exported(&self, is_exported: bool) {
        self.is_exported.store(is_exported, SeqCst);
    }

    pub fn has_audience(&self) -> bool {
        self.listeners.load(SeqCst) > 0 || self.is_exported.load(SeqCst)
    }

    pub(super) fn count_listener(&self, change: isize) {
        self.listeners.fetch_add(change, SeqCst);
    }
}

/// One shard's events, and the connections that have lately closed on it.
#[derive(Default)]
pub struct Events {
    /// Oldest first, and about `max_closed_clients` at most. That limit is for all shards together, so the oldest here
    /// may already count as forgotten.
    pub closed_connections: VecDeque<Arc<ClosedConnection>>,
    /// The broker's own client, while it is open.
    pub internal: Option<ConnId>,
    /// The events since the last flush of the rings.
    unposted: Vec<Event>,
}

impl Events {
    pub fn has_unposted(&self) -> bool {
        !self.unposted.is_empty()
    }
}

impl Connections {
    pub fn announce(&mut self, event: impl FnOnce(&Self) -> Event) {
        if self.shared.event_sink.has_audience() {
            let event = event(self);
            self.events.unposted.push(event);
        }
    }

    /// Call after a flush of the rings, so that word of a disconnection cannot overtake the client's last messages.
    #[inline]
    pub fn post_events(&mut self) {
        for event in self.events.unposted.drain(..) {
            if let Some(reader) = self.shared.event_sink.reader.get() {
                reader(event);
            }
        }
    }

    pub fn remember_closed(&mut self, id: ConnId, reason: CloseReason) {
        let mut bytes = 0;
        let subs = self.subs.of(&self.table[id].peer.session().sids).map(|sub| self.sub_facts(sub));
        let subs = subs.take_while(|sub| {
            bytes += sub.bytes();
            bytes <= CLOSED_SUBS_BYTES_MAX
        });
        let number = self.shared.event_sink.closed_connections.fetch_add(1, Relaxed);
        let closed =
            Arc::new(ClosedConnection { number, conn: self.facts(id), at: self.now, reason, subs: subs.collect() });
        self.announce(|_| Event::Disconnected(Arc::clone(&closed)));

        let first = self.first_remembered_closed();
        let closed_connections = &mut self.events.closed_connections;
        closed_connections.push_back(closed);
        let forgotten = closed_connections.iter().take(EVICTIONS_MAX).take_while(|old| old.number < first).count();
        closed_connections.drain(..forgotten);
    }

    pub fn first_remembered_closed(&self) -> u64 {
        let kept = self.settings.config.listeners.monitoring.max_closed_clients as u64;
        self.shared.event_sink.closed_connections.load(Relaxed).saturating_sub(kept)
    }
}
