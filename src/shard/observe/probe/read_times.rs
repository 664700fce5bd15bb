//! When the bytes being parsed arrived, even if they were held during a pause. In doubt, it takes the later time.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::{Probe, Stopwatch};
use crate::protocol::Message;

/// A connection's held reads that are told apart. Further ones join the last.
const HELD_READS_MAX: usize = 32;
const SPARE_LISTS_MAX: usize = 64;

/// The kernel's receive timestamp, by the time of day.
pub type KernelTime = Option<Duration>;

#[derive(Clone, Copy)]
pub struct Read {
    pub received: KernelTime,
    /// The start of the turn that read it, or the read itself if the bytes came after that.
    pub taken_at: Instant,
}

/// The reads that a connection's held bytes came in, oldest first, each with its length.
pub struct HeldReads(VecDeque<(usize, Read)>);

pub struct ReadTimes {
    pub announced: KernelTime,
    latest: Read,
    /// The time of day less the stopwatch's time, when they were last compared. It wraps.
    day_lead_ns: u64,
    /// Where the held bytes that are being parsed lie; empty while `latest` is being parsed.
    held: Range<usize>,
    /// How much of their first operation came before them.
    partial_len: usize,
    #[expect(clippy::vec_box, reason = "a connection has room for a pointer only")]
    spare: Vec<Box<HeldReads>>,
}

impl ReadTimes {
    pub fn new(now: Instant) -> Self {
        let latest = Read { received: None, taken_at: now };
        Self { announced: None, latest, day_lead_ns: 0, held: 0..0, partial_len: 0, spare: Vec::new() }
    }

    /// Returns the time of day, and the stopwatch's time.
    pub fn compare_clocks(&mut self, stopwatch: &Stopwatch) -> (Duration, u64) {
        // In this order, a preemption between the two cannot make a message older than it is.
        let (time_of_day, now_ns) = ((stopwatch.time_of_day)(), stopwatch.now_ns());
        self.day_lead_ns = (time_of_day.as_nanos() as u64).wrapping_sub(now_ns);
        (time_of_day, now_ns)
    }

    /// A shard that polls is nearly always within a turn when it loses its CPU. What comes meanwhile waits in the
    /// socket, though the turn that reads it has begun, so only such a read costs a look at the clock.
    #[inline]
    fn taken_at(&self, stopwatch: &Stopwatch, began: Instant, received: Duration) -> Instant {
        let began_ns = stopwatch.ns_of(began).wrapping_add(self.day_lead_ns);
        if received.as_nanos() as u64 > began_ns { (stopwatch.now)() } else { began }
    }

    /// The read that completed the message.
    pub fn of(&self, message: &Message<'_>, held_reads: Option<&HeldReads>) -> Option<Read> {
        if self.held.is_empty() {
            return Some(self.latest);
        }
        let mut last_byte = message.tail.as_ptr_range().end.addr() - 1;
        if !self.held.contains(&last_byte) {
            // The message began before the held bytes, and has been copied elsewhere.
            let name = if message.has_headers() { "HPUB " } else { "PUB " };
            let len = name.len() + message.subject.len() + message.tail.len();
            last_byte = self.held.start + len.saturating_sub(self.partial_len + 1);
        }
        let (behind, mut newer) = (self.held.end.saturating_sub(last_byte), 0);
        let read = held_reads?.0.iter().rev().find(|(len, _)| {
            newer += len;
            newer >= behind
        });
        read.map(|&(_, read)| read)
    }
}

impl Probe {
    #[inline]
    pub fn note_read(&mut self, now: Instant, len: usize) {
        self.turn.reads += 1;
        self.turn.read_bytes += len as u64;
        let read_times = &mut self.read_times;
        let received = read_times.announced.take();
        let taken_at = received.zip(self.stopwatch.as_ref()).map_or(now, |(at, it)| read_times.taken_at(it, now, at));
        (read_times.latest, read_times.held) = (Read { received, taken_at }, 0..0);
    }

    /// `len` bytes of the latest read are being held, behind `earlier_len` others.
    pub fn note_held(&mut self, reads: &mut Option<Box<HeldReads>>, earlier_len: usize, mut len: usize) {
        if !self.is_on() {
            return self.note_released(reads);
        }
        let fresh = || Box::new(HeldReads(VecDeque::with_capacity(HELD_READS_MAX)));
        let HeldReads(reads) = &mut **reads.get_or_insert_with(|| self.read_times.spare.pop().unwrap_or_else(fresh));
        let mut parsed_len = reads.iter().map(|(len, _)| len).sum::<usize>().saturating_sub(earlier_len);
        while let Some(&(oldest_len, _)) = reads.front().filter(|(len, _)| *len <= parsed_len) {
            parsed_len -= oldest_len;
            reads.pop_front();
        }
        if reads.len() == HELD_READS_MAX {
            len += reads.pop_back().map_or(0, |(len, _)| len);
        }
        reads.push_back((len, self.read_times.latest));
    }

    /// `held` is all that the connection holds, and its start is about to be parsed.
    #[inline]
    pub fn note_resumed(&mut self, held: &[u8], partial_len: usize) {
        self.read_times.partial_len = partial_len;
        self.read_times.held = held.as_ptr().addr()..held.as_ptr_range().end.addr();
    }

    /// The connection holds nothing any more.
    #[inline]
    pub fn note_released(&mut self, reads: &mut Option<Box<HeldReads>>) {
        if let Some(mut reads) = reads.take().filter(|_| self.read_times.spare.len() < SPARE_LISTS_MAX) {
            reads.0.clear();
            self.read_times.spare.push(reads);
        }
    }
}
