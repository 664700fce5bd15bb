//! One socket's input: whether it is paused, the bytes that came meanwhile, and how it has ended.
//!
//! Nothing is lost or reordered by a pause. The driver stops reading soon after one begins, so what is held is at most a
//! few of its reads.

use std::time::{Duration, Instant};

use super::buffers::Buffers;
use super::input_order::InputOrder;
use crate::base::ids::{ConnAddr, ConnKind};
use crate::protocol::CloseReason;
use crate::rings::{Barrier, BatchSeq};
use crate::shard::observe::probe::{HeldReads, Probe};

/// The longest that slow subscribers hold up one read.
const STALL_PER_READ_MAX: Duration = Duration::from_millis(10);
/// Held or large input counts as several reads of this size.
const READ_BYTES_MAX: usize = 64 << 10;
/// A paused connection is read until it holds this much, so that a short pause costs the driver nothing.
const HELD_BYTES_ENOUGH: usize = 4 << 10;
/// A peer that floods a lingering connection is read only this much between checks.
const DISCARDED_BYTES_ENOUGH: usize = 4 << 20;

/// Why a connection's input is not being parsed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pause {
    /// The connection has used its work budget for this turn.
    Turn,
    /// A ring that it sends to is full.
    Room,
    /// A `PING` awaits the delivery of earlier publishes.
    Barrier,
    /// The input may be an effect of the batches before this one, which the shard has yet to deliver.
    Causes(BatchSeq),
    /// This subscriber is falling behind.
    Stall { subscriber: ConnAddr, until: Instant },
    /// This stream has too much to do.
    Stream(ConnAddr),
    /// The peer's credentials are being checked. Meanwhile the connection is not in the shard's list of paused ones.
    Login,
    /// A step of the TLS handshake is being taken, on the same terms.
    Handshake,
}

#[derive(Default)]
pub struct Input {
    pause: Option<Pause>,
    order: InputOrder,
    /// Covers everything that this input has sent to other shards.
    barrier: Barrier,
    /// The requester's shard has yet to pass on the last response, so any pause lasts until the barrier has passed.
    awaits_relay: bool,
    held: HeldBytes,
    /// When the held bytes came, while messages are sampled.
    held_reads: Option<Box<HeldReads>>,
    /// What the transport has taken in and not yet unwrapped. It comes after the held bytes.
    withheld_len: usize,
    /// Why the transport yields no more. This takes effect after all those bytes.
    transport_end: Option<CloseReason>,
    /// The peer has closed its sending side. This takes effect after those bytes too.
    has_ended: bool,
    /// What has come since the last check of a lingering connection.
    discarded_bytes: usize,
    /// What is left of the current read, and how much longer slow subscribers may hold that read up.
    read_bytes_left: usize,
    stall_left: Duration,
}

/// The bytes that arrived during a pause.
#[derive(Default)]
pub struct HeldBytes {
    bytes: Vec<u8>,
    parsed_len: usize,
}

impl HeldBytes {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self { bytes, parsed_len: 0 }
    }

    pub fn unparsed(&self) -> &[u8] {
        &self.bytes[self.parsed_len..]
    }

    pub fn advance(&mut self, len: usize) {
        self.parsed_len += len;
    }
}

/// Pausing and resuming.
impl Input {
    #[inline]
    pub fn pause(&self) -> Option<Pause> {
        self.pause
    }

    pub fn set_pause(&mut self, pause: Pause) {
        self.pause = Some(pause);
    }

    #[inline]
    pub fn pause_unless_paused(&mut self, pause: Pause) {
        self.pause.get_or_insert(pause);
    }

    /// How the input should pause for a congested receiver. A stream is waited for however long it takes, and a
    /// subscriber only for the time that is left of this read's.
    pub fn pause_for(&self, receiver: ConnAddr, now: Instant) -> Option<Pause> {
        match receiver.conn().kind() {
            ConnKind::Stream => Some(Pause::Stream(receiver)),
            ConnKind::Socket if self.stall_left.is_zero() => None,
            ConnKind::Socket => Some(Pause::Stall { subscriber: receiver, until: now + self.stall_left }),
        }
    }

    /// Ends the pause, and returns what it was. `numbered_end` is that of the shard's batches.
    pub(super) fn resume(&mut self, now: Instant, numbered_end: BatchSeq) -> Option<Pause> {
        if std::mem::take(&mut self.awaits_relay) {
            // The response may have been passed on to this very shard.
            self.order.restart(numbered_end);
        }
        if let Some(Pause::Stall { until, .. }) = self.pause {
            self.stall_left = until.saturating_duration_since(now);
        }
        self.pause.take()
    }

    #[inline]
    pub fn barrier(&self) -> Barrier {
        self.barrier
    }

    #[inline]
    pub fn set_barrier(&mut self, barrier: Barrier) {
        self.barrier = barrier;
    }

    pub(super) fn awaits_relay(&self) -> bool {
        self.awaits_relay
    }

    pub fn await_relay(&mut self) {
        self.awaits_relay = true;
    }
}

/// Reading and parsing.
impl Input {
    /// Call for each read, with the end of the batches that have been numbered for the shard.
    #[inline]
    pub(super) fn note_read(&mut self, numbered_end: BatchSeq) {
        self.order.note_read(numbered_end);
    }

    /// Returns how many of the next `len` bytes may be parsed now. If they must all wait for batches, the input pauses.
    #[inline]
    pub(super) fn begin_parsing(&mut self, len: usize, delivered_end: BatchSeq) -> Option<usize> {
        let len = match self.order.admit(len, delivered_end) {
            Ok(len) => len,
            Err(awaited_end) => {
                self.pause = Some(Pause::Causes(awaited_end));
                return None;
            }
        };
        if self.read_bytes_left == 0 {
            self.read_bytes_left = len.min(READ_BYTES_MAX);
            self.stall_left = STALL_PER_READ_MAX;
        }
        Some(len)
    }

    #[inline]
    pub(super) fn note_parsed(&mut self, len: usize) {
        self.order.note_parsed(len);
        self.read_bytes_left = self.read_bytes_left.saturating_sub(len);
    }

    /// How many held bytes one turn may parse: the rest of the current read, or else a new one.
    pub(super) fn read_len(&self) -> usize {
        if self.read_bytes_left == 0 { READ_BYTES_MAX } else { self.read_bytes_left }
    }

    /// Keeps bytes of the latest read behind those that are held already.
    pub(super) fn hold(&mut self, bytes: &[u8], buffers: &mut Buffers, probe: &mut Probe) {
        let HeldBytes { bytes: held, parsed_len } = &mut self.held;
        if held.capacity() == 0 {
            *held = buffers.take_vec();
        }
        held.drain(..std::mem::take(parsed_len));
        probe.note_held(&mut self.held_reads, held.len(), bytes.len());
        held.extend_from_slice(bytes);
    }

    /// Lends the held bytes for parsing. They must come back through `keep_held` or `release_held`.
    pub(super) fn take_held(&mut self) -> HeldBytes {
        std::mem::take(&mut self.held)
    }

    pub(super) fn keep_held(&mut self, held: HeldBytes) {
        self.held = held;
    }

    pub(super) fn release_held(&mut self, held: HeldBytes, buffers: &mut Buffers, probe: &mut Probe) {
        probe.note_released(&mut self.held_reads);
        buffers.give_vec(held.bytes);
    }

    pub fn held_reads(&self) -> Option<&HeldReads> {
        self.held_reads.as_deref()
    }

    #[inline]
    pub(super) fn has_withheld(&self) -> bool {
        self.withheld_len > 0
    }

    pub(super) fn set_withheld_len(&mut self, len: usize) {
        self.withheld_len = len;
    }

    /// Whether the driver should go on reading. `is_parsed` is false once the input is only discarded.
    #[inline]
    pub(super) fn wants_more(&self, is_parsed: bool) -> bool {
        let has_room = if is_parsed {
            self.held.bytes.len() - self.held.parsed_len + self.withheld_len < HELD_BYTES_ENOUGH
        } else {
            self.discarded_bytes < DISCARDED_BYTES_ENOUGH
        };
        has_room && !self.has_ended
    }
}

/// Ending.
impl Input {
    pub(super) fn note_end(&mut self) {
        self.has_ended = true;
    }

    pub(super) fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Returns whether the reason is a new one.
    pub(super) fn note_transport_end(&mut self, reason: CloseReason) -> bool {
        self.transport_end.replace(reason) != Some(reason)
    }

    /// Why the connection must close once all that it holds has been parsed.
    #[inline]
    pub(super) fn close_reason(&self) -> Option<CloseReason> {
        self.transport_end.or(self.has_ended.then_some(CloseReason::ClientClosed))
    }

    pub(super) fn note_discarded(&mut self, len: usize) {
        self.discarded_bytes += len;
    }

    pub(super) fn forget_discarded(&mut self) {
        self.discarded_bytes = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::{ConnId, ShardId};

    #[test]
    fn held_bytes_keep_their_order_and_stop_the_driver_at_their_limit() {
        let (mut input, mut buffers, mut probe) = (Input::default(), Buffers::default(), Probe::new(Instant::now()));
        input.hold(b"one two", &mut buffers, &mut probe);
        let mut held = input.take_held();
        held.advance(4);
        input.keep_held(held);
        input.hold(b" three", &mut buffers, &mut probe);
        assert_eq!(input.held.unparsed(), b"two three");
        assert!(input.wants_more(true));
        input.set_withheld_len(HELD_BYTES_ENOUGH - b"two three".len());
        assert!(!input.wants_more(true));
    }

    #[test]
    fn subscribers_share_one_stall_for_each_read_and_a_stream_has_no_such_limit() {
        let (mut input, start, no_batches) = (Input::default(), Instant::now(), BatchSeq::default());
        let [subscriber, stream] = [ConnId(1), ConnId::of_stream(1)].map(|id| ConnAddr::new(ShardId(0), id));
        assert_eq!(input.begin_parsing(100, no_batches), Some(100));
        input.set_pause(input.pause_for(subscriber, start).unwrap());
        input.note_parsed(40);

        let later = start + STALL_PER_READ_MAX;
        assert_eq!(input.resume(later, no_batches), Some(Pause::Stall { subscriber, until: later }));
        input.begin_parsing(input.read_len(), no_batches);
        assert_eq!(input.pause_for(subscriber, later), None);
        assert_eq!(input.pause_for(stream, later), Some(Pause::Stream(stream)));

        input.note_parsed(60);
        input.begin_parsing(100, no_batches);
        assert!(input.pause_for(subscriber, later).is_some());
    }
}
