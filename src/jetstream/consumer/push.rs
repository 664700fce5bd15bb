//! What holds a push consumer back: flow control, and its rate limit.

use crate::base::ids::ConnAddr;
use crate::base::time::{Nanos, SECOND, SteadyTime};

/// Bytes that may go unanswered at first. Each answer doubles it, up to the most.
const WINDOW_BYTES: (u64, u64) = (2 << 20, 32 << 20);

pub struct Push {
    /// Somebody who subscribes to the deliver subject.
    pub reader: Option<ConnAddr>,
    pub last_sent_at: SteadyTime,
    window_bytes: u64,
    unanswered_bytes: u64,
    /// The reply subject of the open flow-control request, and the bytes that its answer covers.
    question: Option<(String, u64)>,
    /// When all that was sent would have gone at exactly the limited rate.
    paid_until: SteadyTime,
}

impl Default for Push {
    fn default() -> Self {
        let window_bytes = WINDOW_BYTES.0;
        Self {
            reader: None,
            last_sent_at: SteadyTime::ZERO,
            window_bytes,
            unanswered_bytes: 0,
            question: None,
            paid_until: SteadyTime::ZERO,
        }
    }
}

impl Push {
    #[inline]
    pub fn is_bound(&self) -> bool {
        self.reader.is_some()
    }

    /// A new reader owes no answer to what the last one was asked.
    pub fn bind(&mut self, now: SteadyTime, reader: Option<ConnAddr>) {
        *self = Self { reader, last_sent_at: now, paid_until: self.paid_until, ..Self::default() };
    }

    #[inline]
    pub fn is_window_full(&self) -> bool {
        self.unanswered_bytes > self.window_bytes
    }

    /// Counts a delivery under flow control, and returns whether to ask the reader how far it is.
    #[inline]
    pub fn count(&mut self, size: u64) -> bool {
        self.unanswered_bytes += size;
        self.needs_question()
    }

    #[inline]
    pub fn needs_question(&self) -> bool {
        self.question.is_none() && self.unanswered_bytes > self.window_bytes / 2
    }

    pub fn ask(&mut self, reply: String) -> &str {
        &self.question.insert((reply, self.unanswered_bytes)).0
    }

    pub fn question(&self) -> Option<&[u8]> {
        self.question.as_ref().map(|(reply, _)| reply.as_bytes())
    }

    pub fn handle_answer(&mut self, subject: &[u8]) {
        if let Some((_, bytes)) = self.question.take_if(|(reply, _)| reply.as_bytes() == subject) {
            self.unanswered_bytes -= bytes;
            self.window_bytes = (2 * self.window_bytes).min(WINDOW_BYTES.1);
        }
    }

    /// Pays for a delivery under a rate limit, or says when it can be made.
    pub fn pay(
        &mut self,
        now: SteadyTime,
        size: u64,
        bits_per_second: u64,
        burst_bytes: u64,
    ) -> Result<(), SteadyTime> {
        let time_for = |bytes: u64| {
            Nanos((u128::from(bytes) * 8 * SECOND.0 as u128 / u128::from(bits_per_second)).min(1 << 60) as i64)
        };
        let paid_until = self.paid_until.max(now).saturating_add(time_for(size));
        let allowed_at = paid_until - time_for(burst_bytes.max(size));
        if allowed_at > now {
            return Err(allowed_at);
        }
        self.paid_until = paid_until;
        Ok(())
    }
}
