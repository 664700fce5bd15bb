//! Feeds a connection's bytes to its peer in order, and resumes the connections whose pause is over.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::Connection;
use super::input::{HeldBytes, Pause};
use super::socket::Phase;
use crate::base::ids::ConnId;
use crate::rings::Hold;
use crate::shard::{Action, Shard};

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
        let socket = &mut connections.table[id].socket;
        socket.input.note_read(numbered_end);
        if !socket.takes_input() || self.is_stopping {
            if matches!(socket.phase(), Phase::Lingering(_)) {
                socket.input.note_discarded(bytes.len());
            }
            return;
        }
        let is_paused = socket.input.pause().is_some();
        if socket.transport.is_plain() {
            return self.feed_or_hold(id, bytes, is_paused);
        }
        let mut plain = std::mem::take(&mut self.unwrapped);
        plain.clear();
        connections.unwrap(id, bytes, &mut plain);
        if plain.is_empty() && !is_paused {
            connections.table[id].socket.keepalive.note_activity();
            self.pause_or_end(id, false);
        } else {
            self.feed_or_hold(id, &plain, is_paused);
        }
        self.unwrapped = plain;
    }

    #[inline]
    pub(in crate::shard) fn feed_or_hold(&mut self, id: ConnId, bytes: &[u8], is_paused: bool) {
        let mut rest = bytes;
        if !is_paused {
            rest = &bytes[self.feed(id, bytes)..];
            self.pause_or_end(id, false);
        }
        let connections = &mut self.dispatcher.connections;
        let socket = &mut connections.table[id].socket;
        if !rest.is_empty() && socket.takes_input() {
            socket.input.hold(rest, &mut connections.buffers, &mut connections.probe);
        }
    }

    /// Does what `handle_input` does, but large messages may be sent from where they lie. No reference to `bytes` is
    /// left once this turn's sends have been reported, so a slow subscriber never pins a receive buffer.
    pub fn handle_lent_input(&mut self, now: Instant, id: ConnId, bytes: &Bytes) {
        self.dispatcher.connections.lent_input = bytes.clone();
        self.handle_input(now, id, bytes);
        self.dispatcher.connections.lent_input = Bytes::new();
    }

    /// The peer has closed its sending side, or reading has failed.
    pub fn handle_input_end(&mut self, now: Instant, id: ConnId) {
        let connections = self.connections_at(now);
        let conn = &mut connections.table[id];
        conn.socket.input.note_end();
        conn.peer.note_input_end();
        if matches!(conn.socket.phase(), Phase::Lingering(_)) {
            connections.enter(id, Phase::Closed);
        } else if conn.socket.input.pause().is_none() {
            self.pause_or_end(id, false);
        }
    }

    /// Once this is false the driver should stop reading, until [`Action::ResumeInput`].
    pub fn wants_input(&self, id: ConnId) -> bool {
        let socket = &self.dispatcher.connections.table[id].socket;
        socket.input.wants_more(socket.takes_input())
    }

    /// The most that a turn should read from one connection.
    pub fn read_budget(&self) -> usize {
        self.dispatcher.connections.settings.config.runtime.tuning.read_budget
    }

    /// Returns how many bytes were taken. Of a new read, that is all of them, unless the connection paused or closed.
    fn feed(&mut self, id: ConnId, bytes: &[u8]) -> usize {
        let connections = &mut self.dispatcher.connections;
        let hold = connections.shared.rings.sender_holds.hold_on(connections.address(id));
        let Connection { socket, peer, .. } = &mut connections.table[id];
        // The peer has flooded a stream that its messages reach by a way which it cannot see from here. A link carries
        // the messages of many, so the stream refuses what is too much instead.
        if let Some(Hold::WaitFor(stream)) = hold.filter(|_| peer.link().is_none()) {
            socket.input.set_pause(Pause::Stream(stream));
            return 0;
        }
        let Some(len) = socket.input.begin_parsing(bytes.len(), self.dispatcher.port.delivered_end()) else { return 0 };
        socket.keepalive.note_activity();
        let taken = self.dispatcher.feed_peer(&mut self.resolver, &mut self.scratch, id, &bytes[..len]);
        self.dispatcher.connections.table[id].socket.input.note_parsed(taken);
        taken
    }

    /// Call when a connection that is not in the list of paused ones has been fed.
    fn pause_or_end(&mut self, id: ConnId, has_more: bool) {
        let connections = &mut self.dispatcher.connections;
        let input = &mut connections.table[id].socket.input;
        if has_more || input.has_withheld() {
            input.pause_unless_paused(Pause::Turn);
        }
        match (input.pause(), input.close_reason()) {
            (Some(Pause::Login | Pause::Handshake), _) | (None, None) => {}
            (Some(pause), _) => {
                if matches!(pause, Pause::Stall { .. }) {
                    connections.count_stall(id);
                }
                self.paused.push(id);
            }
            (None, Some(reason)) => connections.close(id, reason),
        }
    }

    /// Lets a connection go on in the next turn, now that the job which it was paused for is done.
    pub(in crate::shard) fn resume_after_job(&mut self, id: ConnId) {
        self.dispatcher.connections.table[id].socket.input.set_pause(Pause::Turn);
        self.paused.push(id);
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
        // Those that paused again go behind those that got nothing, or one publisher would keep a ring to itself.
        waiting.append(&mut self.paused);
        self.paused_before = std::mem::replace(&mut self.paused, waiting);
        any
    }

    pub(in crate::shard) fn may_resume(&self, id: ConnId) -> bool {
        let (connections, port) = (&self.dispatcher.connections, &self.dispatcher.port);
        let (socket, rings) = (&connections.table[id].socket, &connections.shared.rings);
        let barrier = socket.input.barrier();
        if !socket.takes_input() {
            return true;
        } else if socket.input.awaits_relay() && !port.has_passed(barrier) {
            return false;
        }
        match socket.input.pause() {
            None | Some(Pause::Turn) => true,
            Some(Pause::Login | Pause::Handshake) => false,
            Some(Pause::Room) => port.has_room(barrier),
            Some(Pause::Barrier) => port.has_passed(barrier),
            Some(Pause::Causes(awaited_end)) => awaited_end <= port.delivered_end(),
            Some(Pause::Stream(stream)) => !rings.is_congested(stream) && port.has_room(barrier),
            Some(Pause::Stall { subscriber, until }) => {
                (until <= connections.now || !rings.is_congested(subscriber)) && port.has_room(barrier)
            }
        }
    }

    /// When a stalled publisher must next be looked at.
    pub(in crate::shard) fn next_stall_check(&self) -> Option<Instant> {
        let connections = &self.dispatcher.connections;
        let stalls = self.paused.iter().filter_map(|&id| match connections.table[id].socket.input.pause() {
            Some(Pause::Stall { until, .. }) if until > connections.now => Some(until),
            Some(Pause::Stream(_)) => Some(connections.now + STALL_POLL),
            _ => None,
        });
        stalls.min().map(|until| until.min(connections.now + STALL_POLL))
    }

    fn resume(&mut self, id: ConnId) {
        let wanted_input = self.wants_input(id);
        let connections = &mut self.dispatcher.connections;
        let socket = &mut connections.table[id].socket;
        socket.keepalive.note_activity();
        if socket.input.resume(connections.now, self.dispatcher.port.numbered_end()) == Some(Pause::Barrier) {
            connections.pong(id);
        }
        let has_more = self.feed_held(id);
        self.pause_or_end(id, has_more);
        if !wanted_input && self.wants_input(id) {
            self.dispatcher.connections.actions.push_back((id, Action::ResumeInput));
        }
    }

    /// Feeds one read's worth of the held bytes, or of what the transport has withheld. Returns whether any are left.
    fn feed_held(&mut self, id: ConnId) -> bool {
        let connections = &mut self.dispatcher.connections;
        let socket = &mut connections.table[id].socket;
        let mut held = socket.input.take_held();
        if !socket.transport.is_plain() && held.unparsed().is_empty() && socket.takes_input() {
            let mut plain = connections.buffers.take_vec();
            connections.unwrap(id, &[], &mut plain);
            held = HeldBytes::new(plain);
        }
        let (conn, unparsed) = (&connections.table[id], held.unparsed());
        if conn.socket.takes_input() && !unparsed.is_empty() {
            let read_len = unparsed.len().min(conn.socket.input.read_len());
            connections.probe.note_resumed(unparsed, conn.peer.partial_len());
            let taken = self.feed(id, &unparsed[..read_len]);
            held.advance(taken);
        }
        let connections = &mut self.dispatcher.connections;
        let socket = &mut connections.table[id].socket;
        let has_more = socket.takes_input() && !held.unparsed().is_empty();
        if has_more {
            socket.input.keep_held(held);
        } else {
            socket.input.release_held(held, &mut connections.buffers, &mut connections.probe);
        }
        has_more
    }
}
