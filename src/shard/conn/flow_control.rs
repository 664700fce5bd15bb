//! What follows from how fast a peer reads: its publishers pause, or it is cut off.
//!
//! A subscriber that is above 75% of `max_pending` and still reads is marked congested, and its publishers pause. One
//! that has stopped reading slows nobody, and is cut off at `max_pending` or `write_deadline`.

use std::time::{Duration, Instant};

use tracing::{debug, info};

use super::connections::Connections;
use super::send_state::{CLOSING_PATIENCE, FullSend, FullSocketAction};
use super::socket::{Linger, Phase};
use crate::base::ids::{ConnAddr, ConnId};
use crate::protocol::CloseReason;
use crate::shard::{Action, Sent};

/// How often a lingering connection is looked at, and so the least that it waits for the peer to close too.
const LINGER_CHECK: Duration = Duration::from_millis(250);

impl Connections {
    /// Call after adding to an open connection's output.
    pub fn output_grew(&mut self, id: ConnId) {
        let conn = &mut self.table[id];
        if conn.socket.output.len() > self.limits.max_pending {
            conn.socket.note_close_reason(CloseReason::SlowConsumerPendingBytes);
            info!("{conn} - Slow Consumer Detected: MaxPending of {} Exceeded", self.limits.max_pending);
            return self.enter(id, Phase::Closed);
        }
        if !conn.socket.sending.is_blocked() {
            self.flush_soon(id);
        }
        self.update_congestion(id);
    }

    pub fn flush_soon(&mut self, id: ConnId) {
        let socket = &mut self.table[id].socket;
        if socket.has_unsent() && socket.sending.begin_flush() {
            self.flush_due.push(id);
        }
    }

    /// Replaces the contents of `due` with the connections that have something to send.
    pub fn take_flushes(&mut self, due: &mut Vec<ConnId>) {
        due.clear();
        due.append(&mut self.flush_due);
        let count = due.len();
        due.retain(|&id| {
            let socket = &mut self.table[id].socket;
            socket.sending.end_flush();
            if socket.transport.is_plain() { !socket.output.is_empty() } else { self.wrap(id, count) }
        });
    }

    pub fn handle_sent(&mut self, id: ConnId, sent: Sent) {
        self.count_delivered(id);
        match sent {
            Sent::All(len) => {
                self.consume(id, len);
                let socket = &mut self.table[id].socket;
                socket.sending.handle_complete_send(self.now, len, socket.has_unsent(), &self.limits);
                self.flush_soon(id);
                self.finish_if_flushed(id);
            }
            Sent::Full(len) => {
                self.consume(id, len);
                self.handle_full_socket(id, len);
            }
            Sent::Failed(error) => {
                let conn = &mut self.table[id];
                debug!("{conn} - Error sending: {error}");
                conn.socket.note_close_reason(CloseReason::WriteError);
                if conn.socket.takes_input() {
                    // What has arrived is still carried out. More must not come, since the connection counts as closed.
                    self.actions.push_back((id, Action::EndInput));
                    self.enter(id, Phase::Unreachable);
                } else {
                    self.enter(id, Phase::Closed);
                }
            }
        }
        self.update_congestion(id);
    }

    /// Forgets the bytes that a send has taken.
    #[inline(always)]
    fn consume(&mut self, id: ConnId, len: usize) {
        let conn = &mut self.table[id];
        if conn.socket.transport.is_plain() {
            conn.socket.output.consume(len, &mut self.buffers);
        } else {
            conn.socket.transport.consume(len, &mut self.workspace);
        }
        self.probe.note_send(len);
        if !conn.stats.timings.is_empty() {
            self.finish_timings(id);
        }
    }

    fn handle_full_socket(&mut self, id: ConnId, taken_len: usize) {
        let limits = self.limits_of(id);
        let conn = &mut self.table[id];
        let (deadline, pending) = (limits.write_deadline, conn.socket.unsent_len());
        let send = FullSend { taken_len, unsent_len: pending, is_closing: !conn.socket.takes_output() };
        match conn.socket.sending.handle_full_send(self.now, send, &limits) {
            FullSocketAction::Wait => {}
            FullSocketAction::Extended => {
                info!(
                    "{conn} - Slow Consumer State: WriteDeadline of {deadline:?} exceeded with {pending} bytes waiting"
                );
            }
            FullSocketAction::GiveUp { waited } => {
                conn.socket.note_close_reason(CloseReason::SlowConsumerWriteDeadline);
                info!(
                    "{conn} - Slow Consumer Detected: WriteDeadline of {waited:?} exceeded with {pending} bytes waiting"
                );
                return self.enter(id, Phase::Closed);
            }
        }
        self.reschedule(id);
    }

    pub(super) fn linger(&mut self, id: ConnId, deadline: Instant, unacknowledged_bytes: usize, progress_at: Instant) {
        self.table[id].socket.input.forget_discarded();
        let check_at = Some(self.now + LINGER_CHECK);
        self.enter(id, Phase::Lingering(Linger { deadline, check_at, unacknowledged_bytes, progress_at }));
    }

    /// Keeps a connection lingering for as long as its peer is still taking what the kernel holds.
    pub fn handle_unacknowledged(&mut self, id: ConnId, bytes: usize) {
        let Phase::Lingering(linger) = self.table[id].socket.phase() else { return };
        let progress_at = if bytes < linger.unacknowledged_bytes { self.now } else { linger.progress_at };
        if bytes == 0 || self.now >= linger.deadline.min(progress_at + CLOSING_PATIENCE) {
            self.enter(id, Phase::Closed);
        } else {
            self.linger(id, linger.deadline, bytes, progress_at);
        }
    }

    /// Tells the other shards if the connection has become congested or backlogged, or has ceased to be.
    #[inline]
    pub(super) fn update_congestion(&mut self, id: ConnId) {
        let socket = &mut self.table[id].socket;
        let is_congested = socket.output.len() > self.congested_above_bytes
            && socket.takes_output()
            && !socket.sending.is_frozen()
            && !self.limits.no_fast_producer_stall;
        if socket.sending.set_congested(is_congested) {
            self.shared.rings.set_congested(self.id, id, is_congested);
        }
        let is_backlogged =
            self.backlogged_above_bytes.is_some_and(|bytes| socket.output.len() > bytes || socket.sending.is_blocked());
        if socket.sending.set_backlogged(is_backlogged) {
            self.shared.rings.set_backlogged(self.id, id, is_backlogged);
        }
    }

    /// Whether consumers should wait before they deliver more to this connection, on any shard.
    #[inline]
    pub fn is_backlogged(&self, conn: ConnAddr) -> bool {
        self.shared.rings.is_backlogged(conn)
    }
}
