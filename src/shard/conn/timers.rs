//! What connections do as time passes: keepalive PINGs, retries of a full socket, and the end of closing.
//!
//! Each connection has one entry in the queue, at or before its next deadline. Deadlines that move later leave the
//! entry alone, so traffic costs no work here.

use std::time::{Duration, Instant};

use super::Phase;
use super::connections::Connections;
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
        let conn = &mut self.table[id.index()];
        if let Some(deadline) = conn.deadline()
            && conn.timer.is_none_or(|at| deadline < at)
        {
            if let Some(at) = conn.timer.replace(deadline) {
                self.timers.remove(&(at, id));
            }
            self.timers.insert((deadline, id));
        }
    }

    /// `jitter` lies in `0.0..1.0`, and keeps clients that connected together from being pinged together.
    pub fn schedule_first_ping(&mut self, id: ConnId, jitter: f32) {
        let delay = self.ping_interval(id).min(FIRST_PING_AFTER).mul_f32(1.0 + jitter / 5.0);
        self.table[id.index()].keepalive.check_at = self.now + delay;
        self.reschedule(id);
    }

    pub fn fire_timers(&mut self) {
        for _ in 0..TIMERS_PER_TURN_MAX {
            if self.next_timer().is_none_or(|at| at > self.now) {
                return;
            }
            let (_, id) = self.timers.pop_first().expect("one is due");
            self.table[id.index()].timer = None;
            self.probe.turn.timers += 1;
            self.fire(id);
            self.reschedule(id);
        }
    }

    fn fire(&mut self, id: ConnId) {
        if self.table[id.index()].blocked.is_some_and(|blocked| blocked.retry_at <= self.now) {
            self.flush_soon(id);
        }
        let conn = &mut self.table[id.index()];
        match conn.phase {
            Phase::Open | Phase::Unreachable if conn.opening.is_some() => _ = self.advance_opening(id),
            Phase::Open | Phase::Unreachable if conn.login_deadline.is_some_and(|at| at <= self.now) => {
                self.fail(id, ProtocolError::LoginTimeout);
            }
            Phase::Open | Phase::Unreachable if conn.keepalive.check_at <= self.now => self.check_alive(id),
            Phase::Flushing { deadline } if deadline <= self.now => self.enter(id, Phase::Closed),
            Phase::Lingering(ref mut linger) if linger.check_at.is_some_and(|at| at <= self.now) => {
                linger.check_at = None;
                self.actions.push_back((id, Action::CountUnacknowledged));
            }
            _ => {}
        }
    }

    pub fn ping_interval(&self, id: ConnId) -> Duration {
        let websocket = self.settings.config.listeners.websocket.as_ref();
        let own = websocket.filter(|_| self.table[id.index()].listener_kind == ListenerKind::WebSocket);
        own.and_then(|own| own.ping_interval).filter(|own| !own.is_zero()).unwrap_or(self.limits.ping_interval)
    }

    fn check_alive(&mut self, id: ConnId) {
        let ping_interval = self.ping_interval(id);
        let conn = &mut self.table[id.index()];
        conn.output.shrink();
        if conn.listener_kind == ListenerKind::Internal {
            return conn.keepalive.check_at = self.now + NEVER;
        }
        let keepalive = &mut conn.keepalive;
        keepalive.check_at = self.now + ping_interval;
        // A paused connection's PONG may be among the bytes that the broker has chosen not to read.
        let is_paused = conn.input.pause.is_some();
        if is_paused || std::mem::take(&mut keepalive.was_active) && keepalive.has_been_pinged {
            return;
        }
        if keepalive.unanswered >= self.limits.ping_max {
            return self.fail(id, ProtocolError::Stale);
        }
        keepalive.unanswered += 1;
        keepalive.has_been_pinged = true;
        conn.note_ping(self.now);
        self.write(id, PING);
    }
}
