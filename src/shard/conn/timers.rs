//! What connections do as time passes: keepalive PINGs, retries of a full socket, and the end of closing.
//!
//! Each connection has one entry in the queue, at or before its next deadline. Deadlines that move later leave the
//! entry alone, so traffic costs no work here.

use std::time::{Duration, Instant};

use super::connections::Connections;
use super::keepalive::Liveness;
use super::socket::{Linger, Phase};
use crate::base::ids::ConnId;
use crate::protocol::{PING, ProtocolError};
use crate::shard::Action;
use crate::transport::ListenerKind;

/// nats-server pings a new client early, to learn its round-trip time, and clients are used to that.
const FIRST_PING_AFTER: Duration = Duration::from_secs(2);
const NEVER: Duration = Duration::from_secs(365 * 86_400);
const TIMERS_PER_TURN_MAX: usize = 64;

impl Connections {
    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|&(at, _)| at)
    }

    /// Call when a connection's deadline may have moved earlier.
    pub fn reschedule(&mut self, id: ConnId) {
        let conn = &self.table[id];
        if let Some(deadline) = conn.deadline()
            && conn.socket.timer().is_none_or(|at| deadline < at)
        {
            self.set_timer(id, Some(deadline));
        }
    }

    pub(super) fn set_timer(&mut self, id: ConnId, at: Option<Instant>) {
        if let Some(before) = self.table[id].socket.replace_timer(at) {
            self.timers.remove(&(before, id));
        }
        self.timers.extend(at.map(|at| (at, id)));
    }

    /// `jitter` lies in `0.0..1.0`, and keeps clients that connected together from being pinged together.
    pub fn schedule_first_ping(&mut self, id: ConnId, jitter: f32) {
        let delay = self.ping_interval(id).min(FIRST_PING_AFTER).mul_f32(1.0 + jitter / 5.0);
        self.table[id].socket.keepalive.schedule_check(self.now + delay);
        self.reschedule(id);
    }

    pub fn fire_timers(&mut self) {
        for _ in 0..TIMERS_PER_TURN_MAX {
            let Some(&(_, id)) = self.timers.first().filter(|(at, _)| *at <= self.now) else { return };
            self.set_timer(id, None);
            self.probe.turn.timers += 1;
            self.fire(id);
            self.reschedule(id);
        }
    }

    fn fire(&mut self, id: ConnId) {
        let now = self.now;
        let is_due = |at: Option<Instant>| at.is_some_and(|at| at <= now);
        if is_due(self.table[id].socket.sending.retry_at()) {
            self.flush_soon(id);
        }
        let conn = &mut self.table[id];
        match conn.socket.phase() {
            Phase::Open | Phase::Unreachable => {
                if conn.socket.transport.is_opening() {
                    self.advance_opening(id);
                } else if is_due(conn.peer.login_deadline()) {
                    self.fail(id, ProtocolError::LoginTimeout);
                } else if conn.socket.keepalive.check_at() <= now {
                    self.check_alive(id);
                }
            }
            Phase::Flushing { deadline } if deadline <= now => self.enter(id, Phase::Closed),
            Phase::Lingering(linger) if is_due(linger.check_at) => {
                conn.socket.set_phase(Phase::Lingering(Linger { check_at: None, ..linger }));
                self.actions.push_back((id, Action::CountUnacknowledged));
            }
            Phase::Flushing { .. } | Phase::Lingering(_) | Phase::Closed => {}
        }
    }

    pub(super) fn ping_interval(&self, id: ConnId) -> Duration {
        let websocket = self.settings.config.listeners.websocket.as_ref();
        let own = websocket.filter(|_| self.table[id].socket.listener_kind() == ListenerKind::WebSocket);
        own.and_then(|own| own.ping_interval).filter(|own| !own.is_zero()).unwrap_or(self.limits_of(id).ping_interval)
    }

    fn check_alive(&mut self, id: ConnId) {
        let (ping_interval, ping_max) = (self.ping_interval(id), self.limits_of(id).ping_max);
        let conn = &mut self.table[id];
        conn.socket.output.shrink();
        if !conn.peer.answers_pings() {
            return conn.socket.keepalive.schedule_check(self.now + NEVER);
        }
        conn.socket.keepalive.schedule_check(self.now + ping_interval);
        // A paused connection's PONG may be among the bytes that the broker has chosen not to read.
        if conn.socket.input.pause().is_some() {
            return;
        }
        match conn.socket.keepalive.check(ping_max) {
            // A link's round trip decides its compression, and which gateway is the nearest.
            Liveness::Alive if conn.peer.link().is_none() => {}
            Liveness::Alive | Liveness::NeedsPing => {
                conn.stats.note_ping(self.now);
                self.write(id, PING);
            }
            Liveness::Stale => self.fail(id, ProtocolError::Stale),
        }
    }
}
