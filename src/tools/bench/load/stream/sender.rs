//! Sends one connection's requests to a stream, as room and its quota allow, and times their answers.

use std::collections::VecDeque;

use super::requests::Requests;
use crate::tools::bench::load::pacer::Pacer;
use crate::tools::bench::load::role::Context;
use crate::tools::bench::load::tally::{Sample, Tally};
use crate::tools::bench::load::{Fault, stamp};

/// How many requests to send.
pub enum Quota {
    Exactly(u64),
    /// As many as the time allows. The warm-up ends early at a quarter of this, and the measured time at all of it.
    AtMost(u64),
    Scheduled(Pacer),
}

pub struct Sender {
    /// The connection's number in the run.
    index: u32,
    requests: Requests,
    in_flight: u64,
    quota: Quota,
    /// The number before that of its first request.
    base: u64,
    answered: u64,
    /// When each scheduled request that awaits its answer was due and sent. At most `in_flight`.
    times_ns: VecDeque<(u64, u64)>,
    /// Whether the times go in the payload instead, for a consumer's reader.
    stamps_times: bool,
}

impl Sender {
    pub fn new(index: u32, requests: Requests, in_flight: u64, quota: Quota) -> Self {
        let (base, times_ns) = (requests.made(), VecDeque::new());
        Self { index, requests, in_flight, quota, base, answered: base, times_ns, stamps_times: false }
    }

    pub fn timed_to_delivery(self) -> Self {
        Self { stamps_times: true, ..self }
    }

    pub fn requests(&self) -> &Requests {
        &self.requests
    }

    /// The number of the last request that was answered.
    #[inline]
    pub fn answered(&self) -> u64 {
        self.answered
    }

    pub fn is_task(&self) -> bool {
        matches!(self.quota, Quota::Exactly(_))
    }

    pub fn wake_ns(&self) -> u64 {
        if let Quota::Scheduled(pacer) = &self.quota { pacer.wake_ns() } else { 0 }
    }

    /// The number of its last request, once that is certain.
    pub fn last(&self) -> Option<u64> {
        match &self.quota {
            Quota::Exactly(count) => Some(self.base + count),
            Quota::AtMost(_) => None,
            Quota::Scheduled(pacer) => pacer.is_finished().then(|| self.requests.made()),
        }
    }

    pub fn is_settled(&self) -> bool {
        self.last() == Some(self.answered)
    }

    /// Requests after number `settled` count as in flight. Returns whether it sent any.
    pub fn send(&mut self, settled: u64, cx: &mut Context) -> Result<bool, Fault> {
        let made = self.requests.made();
        let room = (settled + self.in_flight - made).min(self.requests.capacity());
        let room = if cx.output.is_drained() { room } else { 0 };
        let waiting = self.times_ns.len();
        let count = match &mut self.quota {
            Quota::Exactly(count) | Quota::AtMost(count) => room.min(*count - (made - self.base)),
            Quota::Scheduled(pacer) => {
                let now_ns = cx.clock.now_ns();
                pacer.release(now_ns, room, cx.tally, |due_ns| self.times_ns.push_back((due_ns, now_ns)));
                (self.times_ns.len() - waiting) as u64
            }
        };
        if count == 0 {
            return Ok(false);
        }
        cx.output.send(self.requests.make(count, |payload| {
            if self.stamps_times
                && let Some((due_ns, sent_ns)) = self.times_ns.pop_front()
            {
                stamp::put_times(payload, due_ns, sent_ns);
            }
        }))?;
        Ok(true)
    }

    /// Call when the answers up to that of request `answered` have been accepted.
    #[inline]
    pub fn handle_answers(&mut self, answered: u64, cx: &mut Context) {
        let before = std::mem::replace(&mut self.answered, answered) - self.base;
        let count = answered - self.base;
        match self.quota {
            _ if before == count => {}
            Quota::Exactly(_) => {}
            Quota::AtMost(limit) => {
                if (before..count).contains(&(limit / 4)) {
                    cx.tally.end_warmup(cx.clock.now_ns());
                }
                if count == limit {
                    cx.tally.cut_short(cx.clock.now_ns());
                }
            }
            Quota::Scheduled(_) => self.time(before..count, cx.clock.now_ns(), cx.tally),
        }
    }

    fn time(&mut self, seqs: std::ops::Range<u64>, received_ns: u64, tally: &mut Tally) {
        for (seq, (due_ns, sent_ns)) in seqs.zip(std::iter::from_fn(|| self.times_ns.pop_front())) {
            tally.record(Sample { publisher: self.index, seq, due_ns, sent_ns, received_ns, ..Sample::default() });
        }
    }

    /// A schedule goes on until all that was due has been sent.
    pub fn stop(&mut self) {
        if let Quota::AtMost(_) = self.quota {
            self.quota = Quota::Exactly(self.requests.made() - self.base);
        }
    }
}
