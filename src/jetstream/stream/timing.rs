//! Follows a sampled command through a stream: to its answer, and to the first delivery of the message that it stored.

use super::Stream;
use crate::base::ids::StreamSeq;
use crate::base::time::SteadyTime;
use crate::jetstream::address::CommandKind;
use crate::jetstream::undelivered::StoredSample;
use crate::metrics::{StreamWaits, Timing};

/// Where a stream stood before a command, which shows afterwards what the command has led to.
#[derive(Clone, Copy)]
pub struct StreamMark {
    output_bytes: usize,
    /// Only before a publish. What other commands store, such as markers, is not their message.
    last_seq: Option<StreamSeq>,
}

impl Stream {
    #[inline]
    pub fn mark(&self, kind: CommandKind) -> StreamMark {
        let last_seq = (kind == CommandKind::Publish).then_some(self.state.store().totals().last_seq);
        StreamMark { output_bytes: self.outbox.bytes(), last_seq }
    }

    /// Call when a sampled command has just been handled. Its timing waits with it, if it has gone to the inbox.
    pub fn follow_command(&mut self, now: SteadyTime, before: StreamMark, timing: &Timing) {
        if self.inbox.is_empty() {
            self.follow_effects(before, timing, 0);
        } else {
            self.inbox.attach(now, timing);
        }
    }

    /// Call when a sampled command has just been carried out. Its answer is the last output that it made.
    #[cold]
    pub(super) fn follow_effects(&mut self, before: StreamMark, timing: &Timing, inbox_ns: u64) {
        if timing.has_reply && self.outbox.bytes() > before.output_bytes {
            self.outbox.attach(timing, StreamWaits { inbox_ns, consumer_ns: None });
        }
        let (seq, commit) = (self.state.store().totals().last_seq, self.state.store().required());
        if before.last_seq.is_some_and(|last_seq| last_seq < seq) && self.state.consumers().len() > 0 {
            self.outbox.await_delivery(StoredSample { seq, commit, timing: *timing, inbox_ns });
        }
    }
}
