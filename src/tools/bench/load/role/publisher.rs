//! Publishes numbered messages: on a schedule (open loop), or as fast as the window allows (closed loop).
//!
//! It never has more than the window in flight, so no server is pushed into slow-consumer handling.

use std::sync::Arc;

use super::{Context, Role};
use crate::tools::bench::load::flow::{Flow, Purpose};
use crate::tools::bench::load::frames::Frames;
use crate::tools::bench::load::pacer::Pacer;
use crate::tools::bench::load::subjects::Rows;
use crate::tools::bench::load::{Fault, stamp};

/// The window holds at least this many batches, so that the server has work while one is being received.
const BATCHES_PER_WINDOW: u64 = 4;

pub struct Publisher {
    flow: Arc<Flow>,
    batch: Batch,
    window_msgs: u64,
    /// Messages below this sequence number fit the window, as of the last look at the subscribers.
    window_end: u64,
    pacer: Option<Pacer>,
    /// When the messages of one write were due. It only keeps its memory between writes.
    due_ns: Vec<u64>,
}

/// The frames, and the place in the sequence and the rotation that the next one takes.
struct Batch {
    frames: Frames,
    /// Where the subject starts in a frame.
    subject_at: usize,
    subjects: Rows,
    name_at: usize,
    seq: u64,
}

impl Batch {
    /// Makes the next `count` messages. `finish` gets each one's payload.
    #[inline(always)]
    fn fill(&mut self, count: u64, mut finish: impl FnMut(&mut [u8])) -> &[u8] {
        let (width, names) = (self.subjects.width, &self.subjects.bytes[..]);
        let (subject_at, mut name_at) = (self.subject_at, self.name_at);
        let frames = self.frames.fill(
            self.seq,
            count,
            #[inline(always)]
            |seq, head, payload| {
                stamp::put_seq(payload, seq);
                finish(payload);
                if names.len() > width {
                    head[subject_at..][..width].copy_from_slice(&names[name_at..][..width]);
                    name_at = if name_at + width == names.len() { 0 } else { name_at + width };
                }
            },
        );
        self.seq += count;
        self.name_at = name_at;
        frames
    }
}

impl Publisher {
    /// `line` is the control line for the first of `subjects`, up to its lengths.
    pub fn new(flow: Arc<Flow>, line: Vec<u8>, subjects: Rows, window_msgs: u64, pacer: Option<Pacer>) -> Self {
        let subject_at = memchr::memchr(b' ', &line).expect("a subject follows the operation") + 1;
        let frames = Frames::new(line, Arc::clone(&flow.body), window_msgs / BATCHES_PER_WINDOW);
        let due_ns = Vec::with_capacity(if pacer.is_some() { frames.capacity() as usize } else { 0 });
        let batch = Batch { frames, subject_at, subjects, name_at: 0, seq: 0 };
        Self { flow, batch, window_msgs, window_end: 0, pacer, due_ns }
    }

    /// How many messages may be sent now, up to one batch.
    fn room(&mut self, cx: &Context) -> u64 {
        if !cx.output.is_drained() {
            return 0;
        }
        if self.window_end < self.batch.seq + self.batch.frames.capacity() {
            self.window_end = self.flow.oldest_awaited() + self.window_msgs;
        }
        (self.window_end - self.batch.seq).min(self.batch.frames.capacity())
    }
}

impl Role for Publisher {
    fn is_source(&self) -> bool {
        true
    }

    fn is_receiver(&self) -> bool {
        false
    }

    fn wake_ns(&self) -> u64 {
        self.pacer.as_ref().map_or(0, Pacer::wake_ns)
    }

    fn tick(&mut self, cx: &mut Context) -> Result<bool, Fault> {
        if self.flow.total().is_some() {
            return Ok(false);
        }
        let (room, now_ns) = (self.room(cx), cx.clock.now_ns());
        let Some(pacer) = &mut self.pacer else {
            if now_ns >= cx.tally.measured_ns.end {
                self.flow.set_total(self.batch.seq);
            } else if room == self.batch.frames.capacity() {
                cx.output.send(self.batch.fill(room, |_| {}))?;
                return Ok(true);
            }
            return Ok(false);
        };
        self.due_ns.clear();
        pacer.release(now_ns, room, cx.tally, |due_ns| self.due_ns.push(due_ns));
        let (count, is_timed) = (self.due_ns.len() as u64, self.flow.purpose == Purpose::Timed);
        if count > 0 {
            let mut due_ns = self.due_ns.iter();
            cx.output.send(self.batch.fill(count, |payload| {
                if is_timed && let Some(&due_ns) = due_ns.next() {
                    stamp::put_times(payload, due_ns, now_ns);
                }
            }))?;
        }
        if pacer.is_finished() {
            self.flow.set_total(self.batch.seq);
        }
        Ok(count > 0)
    }

    fn outstanding(&self) -> Option<Fault> {
        self.flow.total().is_none().then_some(Fault::Stalled)
    }
}
