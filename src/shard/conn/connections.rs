//! One shard's connections and subscriptions: how they begin and how they end.
//!
//! A connection's slot is reused only after its subscriptions have left the trie, so no match ever names a stranger.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use tracing::{debug, error};

use super::Connection;
use super::buffers::Buffers;
use super::socket::{Phase, SocketState};
use super::table::ConnTable;
use crate::accounts::AccountTable;
use crate::base::ids::{AccountId, ClientId, ConnAddr, ConnId, ShardId, SubId, Via};
use crate::cluster::{DialPlan, LinkKind};
use crate::config::Limits;
use crate::metrics::ShardTotals;
use crate::protocol::{CloseReason, ProtocolError};
use crate::rings::{Origin, OriginKind};
use crate::shard::observe::events::Events;
use crate::shard::observe::probe::Probe;
use crate::shard::observe::totals::ConnStats;
use crate::shard::peer::Peer;
use crate::shard::peer::link::LinkTable;
use crate::shard::subscriptions::{Orphans, Subscription, Subscriptions};
use crate::shard::work::{TRIE_WRITE, Work};
use crate::shard::{Action, Job, NewConnection, Settings, Shared};
use crate::subject::Walk;
use crate::sublist::{MemberBudget, Target, Watchers};
use crate::transport::{Codec, ListenerKind, Workspace};

/// Subscriptions of closed connections that one turn takes out of the trie.
const ORPHANS_PER_TURN_MAX: usize = 256;
/// Enough output to keep a fast reader's socket full.
const BACKLOG_BYTES_ENOUGH: usize = 1 << 20;

/// The connections of one shard, with the settings, buffers and queues that they share.
pub struct Connections {
    pub id: ShardId,
    pub shared: Arc<Shared>,
    pub(crate) settings: Arc<Settings>,
    /// This shard's own copy. A message that enters another account holds a reference meanwhile, and no other shard
    /// touches the count.
    pub(crate) accounts: Arc<AccountTable>,
    pub limits: Limits,
    /// 75% of `max_pending`.
    pub congested_above_bytes: usize,
    /// Where consumers stop delivering to a connection; `None` without JetStream.
    pub(super) backlogged_above_bytes: Option<usize>,
    pub is_tracing: bool,
    /// Each `INFO` says that the broker is about to stop.
    pub is_lame_duck: bool,
    /// The time of the event being handled.
    pub now: Instant,
    pub table: ConnTable,
    pub subs: Subscriptions,
    pub links: LinkTable,
    pub buffers: Buffers,
    pub(super) workspace: Workspace,
    /// The read being handled, if its driver has lent it; otherwise empty.
    pub lent_input: Bytes,
    /// Room to put a line or a message together.
    pub scratch: Vec<u8>,
    pub walk: Walk,
    /// Each connection is at most once in this list, once in the timers, and a few times in the actions.
    pub flush_due: Vec<ConnId>,
    pub(super) timers: BTreeSet<(Instant, ConnId)>,
    pub actions: VecDeque<(ConnId, Action)>,
    pub jobs: VecDeque<Job>,
    pub work: Work,
    pub totals: ShardTotals,
    pub probe: Probe,
    pub events: Events,
    /// Streams to be told in this turn that a subscription to a subject has come or gone.
    pub notices: Vec<(Target, Box<[u8]>)>,
    orphans: VecDeque<(ConnId, Orphans)>,
    /// Queue members that reached their count in this turn, and are still in the trie.
    spent_members: Vec<(AccountId, Box<[u8]>, Target)>,
}

impl Connections {
    pub fn new(id: ShardId, shared: Arc<Shared>, now: Instant) -> Self {
        let settings = shared.settings();
        let mut connections = Self {
            id,
            limits: settings.config.limits,
            congested_above_bytes: 0,
            backlogged_above_bytes: None,
            is_tracing: false,
            is_lame_duck: false,
            settings: Arc::clone(&settings),
            accounts: Arc::new(shared.account_table()),
            shared,
            now,
            table: ConnTable::default(),
            subs: Subscriptions::default(),
            links: LinkTable::default(),
            buffers: Buffers::default(),
            workspace: Workspace::default(),
            lent_input: Bytes::new(),
            scratch: Vec::new(),
            walk: Walk::default(),
            flush_due: Vec::new(),
            timers: BTreeSet::new(),
            actions: VecDeque::new(),
            jobs: VecDeque::new(),
            work: Work::default(),
            totals: ShardTotals::default(),
            probe: Probe::new(now),
            events: Events::default(),
            notices: Vec::new(),
            spent_members: Vec::new(),
            orphans: VecDeque::new(),
        };
        connections.adopt(settings);
        connections
    }

    /// Puts these settings in force for whatever happens next.
    pub(crate) fn adopt(&mut self, settings: Arc<Settings>) {
        self.limits = settings.config.limits;
        self.congested_above_bytes = self.limits.max_pending / 4 * 3;
        self.backlogged_above_bytes =
            self.shared.jetstream.get().map(|_| (self.limits.max_pending / 8).min(BACKLOG_BYTES_ENOUGH));
        self.is_tracing = settings.config.logging.trace;
        self.probe.follow_settings(&settings.config);
        self.settings = settings;
    }

    pub fn open(&mut self, new: NewConnection) -> ConnId {
        let peer = match LinkKind::of(new.listener_kind) {
            Some(kind) => Peer::server(kind, None),
            None if new.listener_kind == ListenerKind::Internal => {
                Peer::internal(self.accounts.system_account().expect("the internal client needs a system account"))
            }
            None => Peer::client(),
        };
        let id = self.insert(new, peer);
        self.welcome(id);
        id
    }

    /// For a link whose transport the dial has set up.
    pub(in crate::shard) fn open_dialled(
        &mut self,
        new: NewConnection,
        plan: Box<DialPlan>,
        codec: Option<Box<Codec>>,
    ) -> ConnId {
        let id = self.insert(new, Peer::server(plan.purpose.kind(), Some(plan)));
        self.table[id].socket.transport.adopt(codec);
        self.greet(id);
        id
    }

    /// The limits for one connection, which for a link may differ from the server's.
    pub fn limits_of(&self, id: ConnId) -> Limits {
        self.table[id].peer.link().map_or(self.limits, |link| link.limits(&self.settings.config))
    }

    fn insert(&mut self, new: NewConnection, peer: Peer) -> ConnId {
        let socket = SocketState::new(new, self.now + self.limits.ping_interval);
        let conn = Connection { socket, peer, stats: ConnStats::new(self.now) };
        if conn.peer.is_client() {
            debug!("{conn} - Client connection created on shard {}", self.id.0);
        }
        let id = self.table.insert(conn);
        self.count_open(id);
        id
    }

    #[inline(always)]
    pub fn address(&self, conn: ConnId) -> ConnAddr {
        ConnAddr::new(self.id, conn)
    }

    /// The origin of what the broker publishes in its own name.
    pub fn own_origin(&self, kind: OriginKind, account: AccountId) -> Origin {
        let conn = self.address(ConnId::of_stream(u16::MAX));
        Origin { kind, via: Via::Local, client: ClientId::BROKER, conn, account, echo: true, wants_status: false }
    }

    /// A sid that the connection already uses keeps its first subscription.
    pub fn subscribe(&mut self, id: ConnId, filter: &[u8], group: Option<&[u8]>, sid: &[u8]) {
        let address = self.address(id);
        let conn = &mut self.table[id];
        if !conn.socket.takes_output() || self.subs.find(&conn.peer.session().sids, sid).is_some() {
            return;
        }
        let sub = Subscription::new(id, filter, group, sid);
        let target = Target { conn: address, sub: self.subs.insert(&mut conn.peer.session_mut().sids, sub) };
        self.work.add(TRIE_WRITE);
        let watchers = match group {
            Some(group) => self.shared.sublist.join_group(conn.peer.account(), filter, group, target, conn.client()),
            None => self.shared.sublist.subscribe(conn.peer.account(), filter, target),
        };
        if conn.peer.permissions().is_some() {
            self.restrict(id, target.sub);
        }
        self.notify(watchers, filter);
        self.count_subscribe(id);
        self.slow_down_for_links();
    }

    fn notify(&mut self, mut watchers: Watchers, filter: &[u8]) {
        watchers.dedup();
        self.notices.extend(watchers.into_iter().map(|watcher| (watcher, filter.into())));
    }

    /// Ends a subscription once it has had `delivered_max` messages in all, which may be now.
    pub fn unsubscribe_after(&mut self, id: ConnId, sid: &[u8], delivered_max: u32) {
        let (address, conn) = (self.address(id), &self.table[id]);
        let Some(sub_id) = self.subs.find(&conn.peer.session().sids, sid) else { return };
        let sub = self.subs.get_mut(sub_id).expect("it was just found");
        if u64::from(delivered_max) <= sub.delivered {
            return self.unsubscribe(id, sub_id);
        }
        sub.delivered_max = delivered_max;
        if sub.group().is_some() {
            self.work.add(TRIE_WRITE);
            let budget = MemberBudget::of(delivered_max - sub.delivered as u32);
            let target = Target { conn: address, sub: sub_id };
            self.shared
                .sublist
                .change_member(conn.peer.account(), &sub.filter, target, |member| member.budget = budget);
        }
    }

    pub fn unsubscribe(&mut self, id: ConnId, sub_id: SubId) {
        self.count_unsubscribe(id);
        let target = Target { conn: self.address(id), sub: sub_id };
        let conn = &mut self.table[id];
        let sub = self.subs.remove(&mut conn.peer.session_mut().sids, sub_id);
        self.work.add(TRIE_WRITE);
        if sub.group().is_some() && sub.delivered_max != 0 && sub.delivered == u64::from(sub.delivered_max) {
            // The member's empty budget already keeps messages away, and removing members one message at a time would rebuild
            // a large group's matches for each.
            self.spent_members.push((conn.peer.account(), sub.filter, target));
        } else {
            let watchers = self.shared.sublist.unsubscribe(conn.peer.account(), &sub.filter, target);
            self.notify(watchers, &sub.filter);
            self.slow_down_for_links();
        }
    }

    /// Ends all of a connection's subscriptions before its next operation.
    pub fn unsubscribe_all(&mut self, id: ConnId) {
        let conn = &mut self.table[id];
        let mut orphans = conn.peer.session_mut().sids.take();
        // A connection that takes no output has only orphans, and they must go before its account changes.
        if conn.peer.session().sids.has_orphans()
            && let Some((_, left)) = self.orphans.iter_mut().find(|(owner, _)| *owner == id)
        {
            std::mem::swap(left, &mut orphans);
        }
        while let Some(sub) = self.subs.next_orphan(&mut orphans) {
            self.unsubscribe(id, sub);
        }
    }

    /// Tells the client what it did wrong, and closes the connection after what waits for it.
    #[cold]
    pub fn fail(&mut self, id: ConnId, error: ProtocolError) {
        if error != ProtocolError::Stale {
            error!("{} - {error}", self.table[id]);
        }
        self.write(id, error.last_words());
        self.close(id, error.into());
    }

    /// Closes the connection after what waits for it.
    pub fn close(&mut self, id: ConnId, reason: CloseReason) {
        let conn = &mut self.table[id];
        if conn.socket.takes_input() {
            conn.socket.note_close_reason(reason);
            if conn.peer.link().is_none() {
                debug!("{conn} - Client connection closed: {reason}");
            }
            let is_reachable = conn.socket.takes_output();
            let deadline = self.now + self.limits.write_deadline;
            self.enter(id, if is_reachable { Phase::Flushing { deadline } } else { Phase::Closed });
            self.finish_if_flushed(id);
        }
    }

    pub(super) fn finish_if_flushed(&mut self, id: ConnId) {
        let conn = &self.table[id];
        if let Phase::Flushing { deadline } = conn.socket.phase()
            && !conn.socket.has_unsent()
        {
            if conn.socket.input.has_ended() {
                return self.enter(id, Phase::Closed);
            }
            self.actions.push_back((id, Action::EndOutput));
            self.linger(id, deadline, usize::MAX, self.now);
        }
    }

    /// Moves a connection to a later phase, and lets go of what that phase has no use for.
    #[cold]
    pub(super) fn enter(&mut self, id: ConnId, phase: Phase) {
        // Whoever learns from a monitor or an event that the connection has gone must find its place free.
        let Connection { socket, peer, .. } = &mut self.table[id];
        socket.release_permit();
        if let Some(login) = peer.login_mut() {
            login.release_permit();
        }
        if socket.takes_output() {
            self.count_close(id);
        }
        let Connection { socket, peer, .. } = &mut self.table[id];
        let before = socket.set_phase(phase);
        if before == Phase::Closed {
            return;
        }
        let discards_output = matches!(phase, Phase::Unreachable | Phase::Closed);
        if discards_output {
            socket.output.clear(&mut self.buffers);
            socket.sending.unblock();
        }
        if before == Phase::Open || phase == Phase::Closed {
            self.orphans.push_back((id, peer.session_mut().sids.orphan()));
        }
        if !socket.takes_input() {
            self.actions.push_back((id, Action::ResumeInput));
        }
        if !socket.takes_input() && peer.link().is_some() {
            self.end_link(id);
        }
        if discards_output {
            self.abandon_timings(id);
        }
        self.wind_down_transport(id);
        self.update_congestion(id);
        self.reschedule(id);
    }

    /// Takes some ended subscriptions out of the trie. A closed connection that has none left is released.
    pub fn remove_orphans(&mut self) {
        while let Some((account, filter, target)) = self.spent_members.pop() {
            self.notify(self.shared.sublist.unsubscribe(account, &filter, target), &filter);
        }
        for _ in 0..ORPHANS_PER_TURN_MAX {
            let Some((id, orphans)) = self.orphans.front_mut() else { return };
            let id = *id;
            if let Some(sub) = self.subs.next_orphan(orphans) {
                self.unsubscribe(id, sub);
                continue;
            }
            self.orphans.pop_front();
            let conn = &mut self.table[id];
            let sids = &mut conn.peer.session_mut().sids;
            sids.note_orphans_removed();
            if !sids.has_orphans() && conn.socket.phase() == Phase::Closed {
                self.set_timer(id, None);
                self.actions.push_back((id, Action::Close));
            }
        }
    }

    pub fn has_orphans(&self) -> bool {
        !self.orphans.is_empty() || !self.spent_members.is_empty()
    }
}
