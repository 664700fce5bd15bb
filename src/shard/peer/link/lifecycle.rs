//! How a link begins to carry messages, what it does in each turn, and how it ends.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tracing::{debug, error, info};

use super::announce::Announcer;
use super::interest::RemoteInterest;
use super::rules::LinkRules;
use super::scope::Scope;
use super::{Link, OpenLink, Stage};
use crate::base::ids::{ConnId, LinkId, Via};
use crate::cluster::{DialPlan, LinkKind, LinkRefusal};
use crate::protocol::link::{LinkInfo, LinkOp};
use crate::protocol::{CloseReason, PING, PONG, ProtocolError};
use crate::shard::conn::connections::Connections;
use crate::shard::work::BUDGET_MIN;
use crate::shard::{NewConnection, Shard};
use crate::sublist::{LinkChange, LinkTraits};
use crate::transport::Codec;

/// The first round trip includes the handshake's end and the interest that follows it.
const SECOND_PING_AFTER: Duration = Duration::from_secs(1);
/// The entries of ended links that one turn takes out of the trie.
const REMOVALS_PER_TURN_MAX: usize = 128;
/// What is kept of another server's error, for the log.
const LOGGED_BYTES_MAX: usize = 1024;

/// What a handshake has settled.
pub(super) struct Terms {
    pub via: Via,
    pub origin: Arc<[u8]>,
    pub scope: Scope,
    pub rules: LinkRules,
    pub is_isolated: bool,
}

impl Terms {
    pub fn new(via: Via, scope: Scope, rules: LinkRules) -> Self {
        Self { via, origin: Arc::default(), scope, rules, is_isolated: false }
    }
}

impl Connections {
    pub(super) fn link_id(&self, id: ConnId) -> LinkId {
        LinkId::new(self.address(id), self.table[id].client())
    }

    pub(super) fn open_link(&mut self, id: ConnId, Terms { via, origin, scope, rules, is_isolated }: Terms) {
        // Writing the last line of the handshake may have closed it.
        if matches!(self.link(id).stage, Stage::Ended) {
            return;
        }
        let (links, link_id, now) = (&self.settings.config.links, self.link_id(id), self.now);
        let is_passed_on = links.has_leafnodes() || via == Via::Route && links.gateway.is_some();
        let link = self.link_mut(id);
        let traits = Arc::new(LinkTraits { is_corelay: link.remote.is_corelay, ..LinkTraits::default() });
        let interest = RemoteInterest::new(link_id, via, &origin, Arc::clone(&traits), is_passed_on);
        let (kind, account, announcer) =
            (link.kind, scope.only(), Announcer::new(link, scope.only(), is_isolated, now));
        link.open = Some(OpenLink { via, origin, scope, rules, traits, interest, announcer });
        link.stage = Stage::Open;
        link.deadline = None;
        self.links.insert(id, kind, account);
        self.shared.sublist.changes.follow(self.id, self.links.audiences());
        info!("{} - {} connection created", self.table[id], kind.title());
        self.count_link(id, 1);
        let ping_interval = self.limits_of(id).ping_interval;
        let conn = &mut self.table[id];
        conn.socket.keepalive.schedule_check(now + ping_interval.min(SECOND_PING_AFTER));
        conn.stats.note_ping(now);
        self.reschedule(id);
        self.write(id, PING);
        self.continue_listing();
    }

    /// Handles what is neither a message, nor interest, nor a step of the handshake.
    pub(super) fn handle_control(&mut self, id: ConnId, op: LinkOp<'_>) {
        match op {
            LinkOp::Ping => self.write(id, PONG),
            LinkOp::Pong => self.handle_link_pong(id),
            LinkOp::Info(json) => match LinkInfo::read(json) {
                Ok(info) => self.handle_later_info(id, &info),
                Err(error) => self.fail(id, error),
            },
            LinkOp::Err(words) => {
                let words = String::from_utf8_lossy(&words[..words.len().min(LOGGED_BYTES_MAX)]);
                error!("{} - {} Error {words}", self.table[id], self.link(id).kind.title());
                self.link_mut(id).redial_wait = LinkRefusal::wait_after(&words);
                self.close(id, CloseReason::ParseError);
            }
            LinkOp::Ignored => {}
            LinkOp::Connect(_) | LinkOp::Message(_) | LinkOp::Interest(_) => {
                self.fail(id, ProtocolError::UnknownOperation)
            }
        }
    }

    fn handle_later_info(&mut self, id: ConnId, info: &LinkInfo) {
        let (Link { kind, dial, .. }, link_id) = (self.link(id), self.link_id(id));
        if *kind == LinkKind::Route || dial.is_some() {
            self.shared.cluster.change(|topology| topology.handle_info(self.now, *kind, link_id, info));
        }
    }

    fn handle_link_pong(&mut self, id: ConnId) {
        let conn = &mut self.table[id];
        conn.socket.keepalive.note_pong();
        conn.stats.note_pong(self.now);
        let Some(Link { open: Some(open), compression, .. }) = conn.peer.link_mut() else { return };
        open.traits.rtt_us.store(conn.stats.rtt().as_micros() as u32, Relaxed);
        compression.shrink();
        if let Some(level) = compression.follow_rtt(conn.stats.rtt()) {
            conn.socket.transport.set_compression_level(level);
        }
    }

    /// Closes a link, and tells the other server and the log why, unless nothing is wrong.
    #[cold]
    pub fn refuse_link(&mut self, id: ConnId, LinkRefusal { reason, text }: &LinkRefusal) {
        if !text.is_empty() {
            error!("{} - {text}", self.table[id]);
            self.link_mut(id).redial_wait = LinkRefusal::wait_after(text);
            self.write(id, format!("-ERR '{text}'\r\n").as_bytes());
        }
        self.close(id, *reason);
    }

    /// Call once a link takes no more input, so that nothing from it can follow what its successor brings.
    #[cold]
    pub fn end_link(&mut self, id: ConnId) {
        let (link_id, reason) = (self.link_id(id), self.table[id].socket.close_reason());
        if matches!(std::mem::replace(&mut self.link_mut(id).stage, Stage::Ended), Stage::Ended) {
            return;
        }
        let (title, reason) = (self.link(id).kind.title(), reason.unwrap_or(CloseReason::ClientClosed));
        if self.link(id).open.is_some() {
            self.count_link(id, -1);
        }
        let link = self.link_mut(id);
        link.deadline = None;
        if let (kind, Some(OpenLink { scope, traits, interest, .. })) = (link.kind, link.open.take()) {
            info!("{} - {title} connection closed: {reason}", self.table[id]);
            traits.has_ended.store(true, Relaxed);
            self.links.remove(id, kind, scope.only());
            self.links.ended.push_back(interest);
            self.shared.sublist.changes.follow(self.id, self.links.audiences());
        } else {
            debug!("{} - {title} connection closed in its handshake: {reason}", self.table[id]);
        }
        let Link { kind, dial, redial_wait, .. } = self.link(id);
        self.shared
            .cluster
            .change(|topology| topology.handle_end(self.now, *kind, link_id, dial.as_deref(), *redial_wait));
    }

    pub(super) fn write_pending_interest(&mut self, id: ConnId) {
        let Some(Link { open: Some(open), .. }) = self.table[id].peer.link_mut() else { return };
        let mut changes = std::mem::take(&mut open.interest.pending);
        self.write_link_changes(&mut changes);
        self.link_mut(id).open.iter_mut().for_each(|open| std::mem::swap(&mut open.interest.pending, &mut changes));
    }

    fn write_link_changes(&mut self, changes: &mut Vec<LinkChange>) {
        self.probe.turn.subscription_changes += changes.len() as u32;
        self.shared.sublist.change_link_entries(changes.drain(..), |mut watchers, filter| {
            watchers.dedup();
            self.notices.extend(watchers.into_iter().map(|watcher| (watcher, filter.into())));
        });
    }

    /// Call after a change of interest. While some shard's links are behind with such changes, it ends the turn of the
    /// connection that has made this one.
    #[inline]
    pub fn slow_down_for_links(&mut self) {
        if self.shared.sublist.changes.is_lagging() {
            self.work.add(BUDGET_MIN);
        }
    }

    /// Does a turn's share of the links' own work.
    #[inline]
    pub fn advance_links(&mut self) {
        if let Some(mut interest) = self.links.ended.pop_front() {
            interest.end_some(REMOVALS_PER_TURN_MAX);
            self.write_link_changes(&mut interest.pending);
            if interest.len() > 0 {
                self.links.ended.push_back(interest);
            }
        }
        self.announce_changes();
        if !self.links.listing.is_empty() {
            self.continue_listing();
        }
    }

    pub fn has_link_work(&self) -> bool {
        let changes = &self.shared.sublist.changes;
        !self.links.ended.is_empty() || changes.has_changes(self.id) || changes.needs_wakes() || self.has_listing_due()
    }
}

impl Shard {
    /// Takes a connection that this server has dialled. `input` is what has been read of its protocol so far.
    pub(crate) fn handle_dialled(
        &mut self,
        now: Instant,
        new: NewConnection,
        (plan, codec): (Box<DialPlan>, Option<Box<Codec>>),
        input: &[u8],
    ) -> ConnId {
        let id = self.connections_at(now).open_dialled(new, plan, codec);
        if !input.is_empty() {
            self.feed_or_hold(id, input, false);
        }
        id
    }

    /// Writes a line for the topology, if the link is still there.
    pub(crate) fn send_on_link(&mut self, now: Instant, link: LinkId, line: &[u8]) {
        let connections = self.connections_at(now);
        connections.find_link(link).into_iter().for_each(|id| connections.write(id, line));
    }

    pub(crate) fn close_link(&mut self, now: Instant, link: LinkId, refusal: &LinkRefusal) {
        let connections = self.connections_at(now);
        connections.find_link(link).into_iter().for_each(|id| connections.refuse_link(id, refusal));
    }
}
