//! A push consumer's subscriber, and the two things that set its pace: flow control and the rate limit.

use crate::base::ids::ConnAddr;
use crate::base::time::{Nanos, SECOND, SteadyTime};

/// The bytes that may go unanswered at first. Each answer doubles the window, up to the maximum.
const WINDOW_BYTES_MIN: u64 = 2 << 20;
const WINDOW_BYTES_MAX: u64 = 32 << 20;

struct FlowRequest {
    reply: String,
    /// The bytes that its answer covers.
    bytes: u64,
}

pub struct Push {
    /// A connection that subscribes to the deliver subject.
    subscriber: Option<ConnAddr>,
    last_sent_at: SteadyTime,
    window_bytes: u64,
    unanswered_bytes: u64,
    open_request: Option<FlowRequest>,
    /// When all that was sent would have gone at exactly the limited rate.
    sent_until: SteadyTime,
}

impl Default for Push {
    fn default() -> Self {
        Self {
            subscriber: None,
            last_sent_at: SteadyTime::ZERO,
            window_bytes: WINDOW_BYTES_MIN,
            unanswered_bytes: 0,
            open_request: None,
            sent_until: SteadyTime::ZERO,
        }
    }
}

impl Push {
    #[inline]
    pub fn subscriber(&self) -> Option<ConnAddr> {
        self.subscriber
    }

    #[inline]
    pub fn is_bound(&self) -> bool {
        self.subscriber.is_some()
    }

    /// Starts flow control anew, since a new subscriber owes no answer to what the last one was asked.
    pub fn bind(&mut self, now: SteadyTime, subscriber: Option<ConnAddr>) {
        *self = Self { subscriber, last_sent_at: now, sent_until: self.sent_until, ..Self::default() };
    }

    /// Follows another of the subscribers, while flow control goes on.
    pub fn replace_subscriber(&mut self, subscriber: Option<ConnAddr>) {
        self.subscriber = subscriber;
    }

    pub fn last_sent_at(&self) -> SteadyTime {
        self.last_sent_at
    }

    /// A delivery or a heartbeat has been sent.
    #[inline]
    pub fn handle_sent(&mut self, now: SteadyTime) {
        self.last_sent_at = now;
    }

    #[inline]
    pub fn is_window_full(&self) -> bool {
        self.unanswered_bytes > self.window_bytes
    }

    /// Counts a delivery against the flow-control window.
    #[inline]
    pub fn count_unanswered(&mut self, size: u64) {
        self.unanswered_bytes += size;
    }

    /// Whether to send a flow-control request, so that its answer can come before the window is full.
    #[inline]
    pub fn needs_request(&self) -> bool {
        self.open_request.is_none() && self.unanswered_bytes > self.window_bytes / 2
    }

    /// A flow-control request has been sent with this reply subject.
    pub fn handle_request(&mut self, reply: String) {
        self.open_request = Some(FlowRequest { reply, bytes: self.unanswered_bytes });
    }

    /// The reply subject of the flow-control request that has not been answered.
    #[inline]
    pub fn open_request(&self) -> Option<&[u8]> {
        self.open_request.as_ref().map(|request| request.reply.as_bytes())
    }

    /// An answer to anything but the open request is ignored.
    pub fn handle_answer(&mut self, subject: &[u8]) {
        if let Some(request) = self.open_request.take_if(|request| request.reply.as_bytes() == subject) {
            self.unanswered_bytes -= request.bytes;
            self.window_bytes = (2 * self.window_bytes).min(WINDOW_BYTES_MAX);
        }
    }

    /// Counts a delivery against a rate limit, or says when it can be made.
    pub fn admit_at_rate(
        &mut self,
        now: SteadyTime,
        size: u64,
        bits_per_second: u64,
        burst_bytes: u64,
    ) -> Result<(), SteadyTime> {
        let time_for = |bytes: u64| {
            Nanos((u128::from(bytes) * 8 * SECOND.0 as u128 / u128::from(bits_per_second)).min(1 << 60) as i64)
        };
        let sent_until = self.sent_until.max(now).saturating_add(time_for(size));
        let allowed_at = sent_until - time_for(burst_bytes.max(size));
        if allowed_at > now {
            return Err(allowed_at);
        }
        self.sent_until = sent_until;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_answer_to_the_open_request_frees_and_doubles_the_window() {
        let mut push = Push::default();
        push.count_unanswered(WINDOW_BYTES_MIN / 2);
        assert!(!push.needs_request());
        push.count_unanswered(WINDOW_BYTES_MIN);
        assert!(push.needs_request() && push.is_window_full());
        push.handle_request("fc.1".into());
        push.handle_answer(b"fc.0");
        assert!(!push.needs_request() && push.is_window_full());
        push.handle_answer(b"fc.1");
        push.count_unanswered(2 * WINDOW_BYTES_MIN);
        assert!(!push.is_window_full());
    }

    #[test]
    fn a_new_subscriber_gets_a_new_window_but_no_new_burst() {
        let (mut push, now) = (Push::default(), SteadyTime::ZERO + SECOND);
        assert_eq!(push.admit_at_rate(now, 1000, 8000, 1000), Ok(()));
        push.count_unanswered(2 * WINDOW_BYTES_MIN);
        push.bind(now, Some(ConnAddr::default()));
        assert!(!push.is_window_full());
        assert_eq!(push.admit_at_rate(now, 500, 8000, 1000), Err(now + SECOND / 2));
    }
}
