//! Remembers that the disk gave no space, so that a flood of publishes is refused without asking it for each.

use std::io;

use crate::store::{MILLISECOND, Nanos, SECOND, disk};

/// After this long the disk is asked again.
pub const REFUSAL_LASTS: Nanos = 100 * MILLISECOND;
/// For this long after the first refusal, a publish waits for housekeeping that may free space.
const PATIENCE: Nanos = SECOND;

pub struct Refusal {
    cause: String,
    is_for_space: bool,
    since: Nanos,
    stands_until: Nanos,
}

impl Refusal {
    /// `earlier` is the last refusal, if the disk has given no space since.
    pub fn after(earlier: Option<&Self>, now: Nanos, error: &io::Error) -> Self {
        let since = earlier.map_or(now, |earlier| earlier.since);
        let is_for_space = disk::is_full_or_too_large(error);
        Self { cause: error.to_string(), is_for_space, since, stands_until: now + REFUSAL_LASTS }
    }

    pub fn cause(&self) -> &str {
        &self.cause
    }

    pub fn is_for_space(&self) -> bool {
        self.is_for_space
    }

    pub fn stands(&self, now: Nanos) -> bool {
        now < self.stands_until
    }

    pub fn is_recent(&self, now: Nanos) -> bool {
        now < self.since + PATIENCE
    }

    /// Has the disk asked again at the next need.
    pub fn lapse(&mut self) {
        self.stands_until = Nanos::MIN;
    }
}
