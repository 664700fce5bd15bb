//! Keeps the gaps between stored messages, until the consumer has caught up with its stream.

use crate::base::ids::StreamSeq;
use crate::base::time::{MILLISECOND, Nanos, SteadyTime, Timestamp};

/// A shorter gap is not kept.
const GAP_MIN: Nanos = MILLISECOND;

pub struct Replay {
    /// The stream's last message when the replay began.
    until: StreamSeq,
    /// When the last message that was delivered had been stored.
    last_time: Option<Timestamp>,
    /// Since when a reader has been waiting for the next.
    waiting_since: Option<SteadyTime>,
}

impl Replay {
    pub fn new(until: StreamSeq) -> Self {
        Self { until, last_time: None, waiting_since: None }
    }

    pub fn until(&self) -> StreamSeq {
        self.until
    }

    /// Lets the message that was stored at `time` go, or says when it can.
    pub fn admit(&mut self, now: SteadyTime, time: Timestamp) -> Result<(), SteadyTime> {
        let Some(gap) = self.last_time.map(|last| time.saturating_since(last)).filter(|&gap| gap > GAP_MIN) else {
            return Ok(());
        };
        let due_at = self.waiting_since.get_or_insert(now).saturating_add(gap);
        if due_at > now { Err(due_at) } else { Ok(()) }
    }

    pub fn handle_delivered(&mut self, time: Timestamp) {
        // A subject that was held back brings older messages, and the time since those has been kept already.
        self.last_time = self.last_time.max(Some(time));
        self.waiting_since = None;
    }
}
