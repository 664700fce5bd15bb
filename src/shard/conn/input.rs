//! Feeds a connection's bytes to its session in order, holding them while it is paused.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{Pause, Phase};
use crate::base::ids::ConnId;
use crate::protocol::{CloseReason, ParseLimits};
use crate::rings::Hold;
use crate::shard::peer::session::Session;
use crate::shard::{Action, Shard};

/// The longest that slow subscribers hold up one read.
const STALL_PER_READ_MAX: Duration = Duration::from_millis(10);
/// Held or large input counts as several reads of this size.
const READ_BYTES_MAX: usize = 64 << 10;
/// A paused connection is read until it holds this much, so that a short pause costs the driver nothing.
const HELD_BYTES_ENOUGH: usize = 4 << 10;
/// A client that floods a lingering connection is read only this much between checks.
const DISCARDED_BYTES_ENOUGH: usize = 4 << 20;
/// Another shard does not say when its subscriber or stream has caught up, so a stalled publisher looks this often.
const STALL_POLL: Duration = Duration::from_millis(1);

impl Shard {
    /// Takes all of `bytes`, whether or not the connection wants input.
    pub fn handle_input(&mut self, now: Instant, id: ConnId, bytes: &[u8]) {
        self.connections_at(now).probe.note_read(now, bytes.len());
        let numbered_end = self.dispatcher.port.numbered_end();
        if self.dispatcher.port.delivered_end() < numbered_end {
            // These bytes come after those batches, and delivering them now saves holding the bytes.
            self.receive_batches();
        }
        let connections = &mut self.dispatcher.connections;
        let conn = &mut connections.table[id.index()];
        conn.input.order.note_read(numbered_end);
        if !conn.takes_input() || self.is_stopping {
            if matches!(conn.phase, Phase::Lingering(_)) {
                conn.input.discarded_bytes += bytes.len();
            }
            return;
        }
        let is_paused = conn.input.pause.is_some();
        if conn.link.is_none() {
            return self.feed_or_hold(id, bytes, is_paused);
        }
        let mut plain = std::mem::take(&mut self.unwrapped);
        plain.clear();
        connections.unwrap(id, bytes, &mut plain);
        if plain.is_empty() && !is_paused {
            connections.table[id.index()].keepalive.was_active = true;
            self.pause_or_end(id, false);
        } else {
            self.feed_or_hold(id, &plain, is_paused);
        }
        self.unwrapped = plain;
    }

    #[inline]
    fn feed_or_hold(&mut self, id: ConnId, bytes: &[u8], is_paused: bool) {
        let mut rest = bytes;
        if !is_paused {
            rest = &bytes[self.feed(id, bytes)..];
            self.pause_or_end(id, false);
        }
        let connections = &mut self.dispatcher.connections;
        let conn = &mut connections.table[id.index()];
        if !rest.is_empty() && conn.takes_input() {
            let input = &mut conn.input;
            if input.held.capacity() == 0 {
                input.held = connections.buffers.take_vec();
            }
            input.held.drain(..std::mem::take(&mut input.held_taken));
            connections.probe.note_held(&mut input.held_reads, input.held.len(), rest.len());
            input.held.extend_from_slice(rest);
        }
    }

    /// Does what `handle_input` does, but large messages may be sent from where they lie. No reference to `bytes` is
    /// left once this turn's sends have been reported, so a slow subscriber never pins a receive buffer.
    pub fn handle_lent_input(&mut self, now: Instant, id: ConnId, bytes: &Bytes) {
        self.dispatcher.connections.lent_input = bytes.clone();
        self.handle_input(now, id, bytes);
        self.dispatcher.connections.lent_input = Bytes::new();
    }

    /// The client has closed its sending side, or reading has failed.
    pub fn handle_input_end(&mut self, now: Instant, id: ConnId) {
        let connections = &mut self.dispatcher.connections;
        connections.now = now;
        let conn = &mut connections.table[id.index()];
        conn.note_input_end();
        if matches!(conn.phase, Phase::Lingering(_)) {
            connections.enter(id, Phase::Closed);
        } else if conn.input.pause.is_none() {
            self.pause_or_end(id, false);
        }
    }

    /// Once this is false the driver should stop reading, until [`Action::ResumeInput`].
    pub fn wants_input(&self, id: ConnId) -> bool {
        let conn = &self.dispatcher.connections.table[id.index()];
        let has_room = match conn.phase {
            Phase::Open | Phase::Unreachable => conn.input.held_len() < HELD_BYTES_ENOUGH,
            _ => conn.input.discarded_bytes < DISCARDED_BYTES_ENOUGH,
        };
        has_room && !conn.input.has_ended
    }

    /// The most that a turn should read from one connection.
    pub fn read_budget(&self) -> usize {
        self.dispatcher.connections.settings.config.runtime.tuning.read_budget
    }

    /// Returns how many bytes were taken. Of a new read, that is all of them, unless the connection paused or closed.
    fn feed(&mut self, id: ConnId, bytes: &[u8]) -> usize {
        let connections = &mut self.dispatcher.connections;
        // The client has flooded a stream that its messages reach by a way which it cannot see from here.
        if let Some(Hold::WaitFor(stream)) = connections.shared.rings.sender_holds.hold_on(connections.address(id)) {
            connections.table[id.index()].input.pause = Some(Pause::Stream(stream));
            return 0;
        }
        let input = &mut connections.table[id.index()].input;
        let bytes = match input.order.admit(bytes.len(), self.dispatcher.port.delivered_end()) {
            Ok(len) => &bytes[..len],
            Err(awaited_end) => {
                input.pause = Some(Pause::Causes(awaited_end));
                return 0;
            }
        };
        if !connections.lets_in(id, bytes) {
            return bytes.len();
        }
        let limits = ParseLimits {
            control_line_bytes_max: connections.control_line_bytes_max(id),
            payload_bytes_max: connections.payload_bytes_max(id),
            // A small part of the room between a subscriber pausing its publishers and being cut off.
            run_bytes_max: connections.limits.max_pending / 64,
        };
        let conn = &mut connections.table[id.index()];
        conn.keepalive.was_active = true;
        let input = &mut conn.input;
        if input.read_bytes_left == 0 {
            (input.read_bytes_left, input.stall_left) = (bytes.len().min(READ_BYTES_MAX), STALL_PER_READ_MAX);
        }
        let mut decoder = std::mem::take(&mut input.decoder);
        if let Some(buffer) = decoder.idle_buffer() {
            *buffer = connections.buffers.take_vec();
        }

        let mut session = Session::begin(&mut self.dispatcher, &mut self.resolver, id);
        let outcome = decoder.feed(bytes, &limits, &mut self.scratch, &mut session);
        session.end();

        let connections = &mut self.dispatcher.connections;
        if let Some(buffer) = decoder.idle_buffer() {
            connections.buffers.give_vec(std::mem::take(buffer));
        }
        let taken = outcome.unwrap_or_else(|error| {
            connections.fail(id, error);
            bytes.len()
        });
        let input = &mut connections.table[id.index()].input;
        input.decoder = decoder;
        input.order.note_parsed(taken);
        input.read_bytes_left = input.read_bytes_left.saturating_sub(taken);
        taken
    }

    /// Call when a connection that is not in the list of paused ones has been fed.
    fn pause_or_end(&mut self, id: ConnId, has_more: bool) {
        let connections = &mut self.dispatcher.connections;
        let conn = &mut connections.table[id.index()];
        if has_more || conn.input.withheld_len > 0 {
            conn.input.pause.get_or_insert(Pause::Turn);
        }
        if matches!(conn.input.pause, Some(Pause::Login | Pause::Handshake)) {
            return;
        }
        if let Some(pause) = conn.input.pause {
            if matches!(pause, Pause::Stall { .. }) {
                connections.count_stall(id);
            }
            self.paused.push(id);
        } else if let Some(close_reason) = conn.input.close_reason {
            connections.close(id, close_reason);
        } else if conn.input.has_ended {
            connections.close(id, CloseReason::ClientClosed);
        }
    }

    /// Gives one read to each paused connection that may go on. Returns whether any did.
    pub(in crate::shard) fn resume_paused(&mut self) -> bool {
        let mut waiting = std::mem::replace(&mut self.paused, std::mem::take(&mut self.paused_before));
        let count = waiting.len();
        waiting.retain(|&id| {
            let may_resume = self.may_resume(id);
            if may_resume {
                self.resume(id);
            }
            !may_resume
        });
        let any = waiting.len() < count;
        // Those that paused again go behind those that got nothing, or one stream would keep a ring to itself.
        waiting.append(&mut self.paused);
        self.paused_before = std::mem::replace(&mut self.paused, waiting);
        any
    }

    pub(in crate::shard) fn may_resume(&self, id: ConnId) -> bool {
        let (connections, port) = (&self.dispatcher.connections, &self.dispatcher.port);
        let conn = &connections.table[id.index()];
        if conn.input.awaits_relay && conn.takes_input() && !port.has_passed(conn.barrier) {
            return false;
        }
        match conn.input.pause.filter(|_| conn.takes_input()) {
            None | Some(Pause::Turn) => true,
            Some(Pause::Login | Pause::Handshake) => false,
            Some(Pause::Room) => port.has_room(conn.barrier),
            Some(Pause::Barrier) => port.has_passed(conn.barrier),
            Some(Pause::Causes(awaited_end)) => awaited_end <= port.delivered_end(),
            Some(Pause::Stream(stream)) => {
                !connections.shared.rings.is_congested(stream) && port.has_room(conn.barrier)
            }
            Some(Pause::Stall { subscriber, until }) => {
                (until <= connections.now || !connections.shared.rings.is_congested(subscriber))
                    && port.has_room(conn.barrier)
            }
        }
    }

    /// When a stalled publisher must next be looked at.
    pub(in crate::shard) fn next_stall_check(&self) -> Option<Instant> {
        let connections = &self.dispatcher.connections;
        let stalls = self.paused.iter().filter_map(|id| match connections.table[id.index()].input.pause {
            Some(Pause::Stall { until, .. }) if until > connections.now => Some(until),
            Some(Pause::Stream(_)) => Some(connections.now + STALL_POLL),
            _ => None,
        });
        stalls.min().map(|until| until.min(connections.now + STALL_POLL))
    }

    fn resume(&mut self, id: ConnId) {
        let wanted_input = self.wants_input(id);
        let connections = &mut self.dispatcher.connections;
        let conn = &mut connections.table[id.index()];
        conn.keepalive.was_active = true;
        if std::mem::take(&mut conn.input.awaits_relay) {
            // The response may have been passed on to this very shard.
            conn.input.order.restart(self.dispatcher.port.numbered_end());
        }
        match conn.input.pause.take() {
            Some(Pause::Barrier) => connections.pong(id),
            Some(Pause::Stall { until, .. }) => {
                conn.input.stall_left = until.saturating_duration_since(connections.now)
            }
            _ => {}
        }
        let conn = &mut connections.table[id.index()];
        let (mut held, mut taken) = (std::mem::take(&mut conn.input.held), std::mem::take(&mut conn.input.held_taken));
        if conn.link.is_some() && held.is_empty() && conn.takes_input() {
            held = connections.buffers.take_vec();
            connections.unwrap(id, &[], &mut held);
        }
        let conn = &mut connections.table[id.index()];
        if conn.takes_input() && taken < held.len() {
            let read_len = if conn.input.read_bytes_left == 0 { READ_BYTES_MAX } else { conn.input.read_bytes_left };
            connections.probe.note_resumed(&held[taken..], conn.input.decoder.partial_len());
            taken += self.feed(id, &held[taken..held.len().min(taken + read_len)]);
        }
        let connections = &mut self.dispatcher.connections;
        let conn = &mut connections.table[id.index()];
        let has_more = conn.takes_input() && taken < held.len();
        if has_more {
            (conn.input.held, conn.input.held_taken) = (held, taken);
        } else {
            connections.probe.note_released(&mut conn.input.held_reads);
            connections.buffers.give_vec(held);
        }
        self.pause_or_end(id, has_more);
        if !wanted_input && self.wants_input(id) {
            self.dispatcher.connections.actions.push_back((id, Action::ResumeInput));
        }
    }
}
