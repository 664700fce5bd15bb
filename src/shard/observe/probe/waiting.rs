//! The timings of messages in connections' output. Each is finished by the send that takes its message's last byte.

use slab::Slab;

use super::Probe;
use crate::base::ids::ConnId;
use crate::metrics::{Counter, Stage, Timing};
use crate::shard::conn::connections::Connections;

/// One connection's timings, oldest first, linked through the shard's [`Waiting`].
#[derive(Default)]
pub struct Queue {
    first: u32,
    last: u32,
    len: u32,
}

impl Queue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

struct Entry {
    timing: Timing,
    /// Where the sampled message ends, among all the bytes that the connection's output has had.
    end: u64,
    next: u32,
}

#[derive(Default)]
pub struct Waiting {
    entries: Slab<Entry>,
    len_max: usize,
}

impl Waiting {
    pub fn make_room(&mut self, len_max: usize) {
        self.len_max = len_max;
        self.entries.reserve_exact(len_max.saturating_sub(self.entries.len()));
    }

    /// Returns whether there was room. A subscriber that has stopped reading leaves half of it to the others.
    fn push(&mut self, queue: &mut Queue, timing: Timing, end: u64) -> bool {
        if self.entries.len() >= self.len_max || queue.len as usize >= self.len_max / 2 {
            return false;
        }
        let key = self.entries.insert(Entry { timing, end, next: 0 }) as u32;
        if queue.is_empty() {
            queue.first = key;
        } else {
            self.entries[queue.last as usize].next = key;
        }
        (queue.last, queue.len) = (key, queue.len + 1);
        true
    }

    fn pop_up_to(&mut self, queue: &mut Queue, position: u64) -> Option<Timing> {
        if queue.is_empty() || self.entries[queue.first as usize].end > position {
            return None;
        }
        let Entry { timing, next, .. } = self.entries.remove(queue.first as usize);
        (queue.first, queue.len) = (next, queue.len - 1);
        Some(timing)
    }
}

impl Connections {
    /// Keeps the timing of the message at the end of this connection's output, until that is sent.
    pub(super) fn await_send(&mut self, id: ConnId, mut timing: Timing, recipients: u32) {
        let (conn, Probe { recordings: Some(recordings), counters, .. }) = (&mut self.table[id], &mut self.probe)
        else {
            return;
        };
        timing.recipients = recipients;
        timing.set_receiver(conn.client());
        let end = conn.socket.output.consumed() + conn.socket.output.len() as u64;
        if !(conn.socket.takes_output() && recordings.waiting.push(&mut conn.stats.timings, timing, end)) {
            counters[Counter::AbandonedSamples] += 1;
        }
    }

    /// Call after a send to a connection that has timings.
    #[cold]
    pub fn finish_timings(&mut self, id: ConnId) {
        let conn = &mut self.table[id];
        let Probe { recordings: Some(recordings), stopwatch: Some(stopwatch), sends_began, .. } = &mut self.probe
        else {
            return;
        };
        // What a transport has wrapped has left the output, but not the broker.
        if conn.socket.transport.wire().is_some_and(|wire| !wire.is_empty()) {
            return;
        }
        let (began_ns, sent_ns) = (stopwatch.ns_of(self.now.max(*sends_began)), stopwatch.now_ns());
        while let Some(mut timing) =
            recordings.waiting.pop_up_to(&mut conn.stats.timings, conn.socket.output.consumed())
        {
            recordings.lap(&mut timing, Stage::Output, began_ns);
            recordings.lap(&mut timing, Stage::Send, sent_ns);
            recordings.finish(&timing);
        }
    }

    /// Call when a connection's output is discarded.
    pub fn abandon_timings(&mut self, id: ConnId) {
        let Probe { recordings: Some(recordings), counters, .. } = &mut self.probe else { return };
        while recordings.waiting.pop_up_to(&mut self.table[id].stats.timings, u64::MAX).is_some() {
            counters[Counter::AbandonedSamples] += 1;
        }
    }
}
