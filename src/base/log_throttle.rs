//! Keeps a condition that recurs from filling the log.

use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(10);

/// Allows the first line at once, and then one every ten seconds.
#[derive(Default)]
pub struct LogThrottle {
    logged_at: Option<Instant>,
}

impl LogThrottle {
    /// Whether the caller should log now.
    pub fn allows(&mut self, now: Instant) -> bool {
        let is_due = self.logged_at.is_none_or(|at| now >= at + INTERVAL);
        if is_due {
            self.logged_at = Some(now);
        }
        is_due
    }
}
