//! Publishes to a stream with a fixed number of messages in flight, and counts their acknowledgements.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::acks::Acks;
use super::frames::Frames;
use crate::protocol::server_op::Message;
use crate::tools::bench::load::Fault;
use crate::tools::bench::load::role::{Context, Role};

/// How many messages to publish.
#[derive(Clone, Copy)]
pub enum Quota {
    Exactly(u64),
    /// As many as the time allows. The warm-up ends early at a quarter of this, and the measured time at all of it.
    AtMost(u64),
}

pub struct StreamPublisher {
    frames: Frames,
    acks: Acks,
    in_flight: u64,
    quota: Quota,
    /// The acknowledgements counted so far, for the run to read when it is over.
    acked: Arc<AtomicU64>,
}

impl StreamPublisher {
    pub fn new(frames: Frames, acks: Acks, in_flight: u64, quota: Quota, acked: Arc<AtomicU64>) -> Self {
        Self { frames, acks, in_flight, quota, acked }
    }
}

impl Role for StreamPublisher {
    fn is_source(&self) -> bool {
        true
    }

    fn is_task(&self) -> bool {
        matches!(self.quota, Quota::Exactly(_))
    }

    fn tick(&mut self, cx: &mut Context) -> Result<bool, Fault> {
        let (Quota::Exactly(last) | Quota::AtMost(last)) = self.quota;
        let room = last.min(self.acks.count() + self.in_flight) - self.frames.made();
        if room == 0 || !cx.output.is_drained() {
            return Ok(false);
        }
        cx.output.send(self.frames.make(room))?;
        Ok(true)
    }

    fn take_expected(&mut self, input: &[u8], _cx: &mut Context) -> usize {
        self.acks.take_expected(input, self.frames.made())
    }

    fn handle_message(&mut self, message: &Message, _cx: &mut Context) -> Result<(), Fault> {
        self.acks.handle(message, self.frames.made())
    }

    fn end_read(&mut self, cx: &mut Context) -> Result<(), Fault> {
        let acked = self.acks.count();
        let before = self.acked.swap(acked, Ordering::Relaxed);
        cx.tally.counts.delivered += acked - before;
        if let Quota::AtMost(limit) = self.quota {
            if (before..acked).contains(&(limit / 4)) {
                cx.tally.end_warmup(cx.clock.now_ns());
            }
            if acked == limit {
                cx.tally.cut_short(cx.clock.now_ns());
            }
        }
        Ok(())
    }

    fn stop(&mut self) {
        self.quota = Quota::Exactly(self.frames.made());
    }

    fn outstanding(&self) -> Option<Fault> {
        let (Quota::Exactly(last) | Quota::AtMost(last)) = self.quota;
        (self.acks.count() < last).then_some(Fault::Unacknowledged { expected: self.acks.count() + 1 })
    }
}
