//! Publishes numbered messages: on a schedule (open loop), or as fast as the window allows (closed loop).
//!
//! It never has more than the window in flight, so no server is pushed into slow-consumer handling. A scheduled message
//! that the window holds back keeps its due time, so the wait counts as latency. Frames are rendered once; sending
//! patches only their stamps and subjects.

use std::sync::Arc;

use super::{Context, Role};
use crate::tools::bench::load::flow::{Flow, Purpose};
use crate::tools::bench::load::schedule::Schedule;
use crate::tools::bench::load::subjects::Rows;
use crate::tools::bench::load::{Fault, stamp};

/// The most that one write carries, unless a single message is larger.
const BATCH_BYTES_MAX: usize = 256 << 10;
/// The window holds at least this many batches, so that the server has work while one is being received.
const BATCHES_PER_WINDOW: u64 = 4;
/// The length of `PUB ` and of `MSG `.
const SUBJECT_AT: usize = 4;

pub struct Publisher {
    flow: Arc<Flow>,
    batch: Batch,
    window_msgs: u64,
    /// Messages below this sequence number fit the window, as of the last look at the subscribers.
    window_end: u64,
    schedule: Option<Schedule>,
    /// How long after the run's end a backlog may still be sent.
    grace_ns: u64,
    held_back: bool,
    released_ns: u64,
}

/// Rendered frames, and the place in the sequence and the rotation that the next one takes.
struct Batch {
    frames: Vec<u8>,
    frame_len: usize,
    payload_at: usize,
    subjects: Rows,
    subject_at: usize,
    seq: u64,
}

impl Batch {
    fn capacity(&self) -> u64 {
        (self.frames.len() / self.frame_len) as u64
    }

    /// Makes the next `count` messages, or fewer if `accept` declines a payload, and returns their frames.
    #[inline(always)]
    fn fill(&mut self, count: u64, mut accept: impl FnMut(&mut [u8]) -> bool) -> &[u8] {
        let (width, names) = (self.subjects.width, &self.subjects.bytes[..]);
        let (mut seq, mut subject_at) = (self.seq, self.subject_at);
        for frame in self.frames[..count as usize * self.frame_len].chunks_exact_mut(self.frame_len) {
            let payload = &mut frame[self.payload_at..self.frame_len - 2];
            if !accept(payload) {
                break;
            }
            stamp::put_seq(payload, seq);
            seq += 1;
            if names.len() > width {
                frame[SUBJECT_AT..][..width].copy_from_slice(&names[subject_at..][..width]);
                subject_at = if subject_at + width == names.len() { 0 } else { subject_at + width };
            }
        }
        let filled = (seq - self.seq) as usize;
        (self.seq, self.subject_at) = (seq, subject_at);
        &self.frames[..filled * self.frame_len]
    }
}

impl Publisher {
    /// `line` is the control line for the first of `subjects`.
    pub fn new(
        flow: Arc<Flow>,
        line: &[u8],
        subjects: Rows,
        window_msgs: u64,
        schedule: Option<Schedule>,
        grace_ns: u64,
    ) -> Self {
        let frame = stamp::frame(line, flow.size);
        let count = (BATCH_BYTES_MAX / frame.len()).min((window_msgs / BATCHES_PER_WINDOW) as usize).max(1);
        let frames = frame.repeat(count);
        let batch = Batch { frames, frame_len: frame.len(), payload_at: line.len(), subjects, subject_at: 0, seq: 0 };
        Self { flow, batch, window_msgs, window_end: 0, schedule, grace_ns, held_back: false, released_ns: 0 }
    }

    /// How many messages may be sent now, up to one batch.
    fn room(&mut self, cx: &Context) -> u64 {
        if !cx.output.is_drained() {
            return 0;
        }
        if self.window_end < self.batch.seq + self.batch.capacity() {
            self.window_end = self.flow.oldest_awaited() + self.window_msgs;
        }
        (self.window_end - self.batch.seq).min(self.batch.capacity())
    }

    fn send_batch(&mut self, now_ns: u64, cx: &mut Context) -> Result<bool, Fault> {
        if now_ns >= cx.tally.measured_ns.end {
            self.flow.set_total(self.batch.seq);
            return Ok(false);
        }
        let room = self.room(cx);
        if room < self.batch.capacity() {
            return Ok(false);
        }
        cx.output.send(self.batch.fill(room, |_| true))?;
        Ok(true)
    }

    fn send_due(&mut self, first_due_ns: u64, now_ns: u64, cx: &mut Context) -> Result<bool, Fault> {
        let measured_ns = cx.tally.measured_ns.clone();
        if first_due_ns >= measured_ns.end || now_ns >= measured_ns.end + self.grace_ns {
            cx.tally.gave_up |= first_due_ns < measured_ns.end;
            self.flow.set_total(self.batch.seq);
            return Ok(false);
        }
        if first_due_ns > now_ns {
            return Ok(false);
        }
        let room = self.room(cx);
        if room == 0 {
            self.held_back = true;
            return Ok(false);
        }
        if std::mem::take(&mut self.held_back) {
            self.released_ns = now_ns;
        }
        let schedule = self.schedule.as_mut().expect("only a scheduled publisher has messages due");
        let (timed, released_ns) = (self.flow.purpose == Purpose::Timed, self.released_ns);
        let send_lag = &mut cx.tally.send_lag;
        let frames = self.batch.fill(room, |payload| {
            let due_ns = schedule.due_ns();
            if due_ns > now_ns || due_ns >= measured_ns.end {
                return false;
            }
            if timed {
                stamp::put_times(payload, due_ns, now_ns);
                if due_ns >= measured_ns.start {
                    send_lag.saturating_record(now_ns - due_ns.max(released_ns));
                }
            }
            schedule.advance();
            true
        });
        cx.output.send(frames)?;
        Ok(true)
    }
}

impl Role for Publisher {
    fn is_source(&self) -> bool {
        true
    }

    fn tick(&mut self, cx: &mut Context) -> Result<bool, Fault> {
        if self.flow.total().is_some() {
            return Ok(false);
        }
        let now_ns = cx.clock.now_ns();
        match &self.schedule {
            Some(schedule) => self.send_due(schedule.due_ns(), now_ns, cx),
            None => self.send_batch(now_ns, cx),
        }
    }

    fn outstanding(&self) -> Option<Fault> {
        self.flow.total().is_none().then_some(Fault::Stalled)
    }
}
