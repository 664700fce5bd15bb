//! Remembers that the disk refused space, so that a flood of publishes can be refused without asking the disk for each.

use std::io;

use crate::base::time::{Nanos, SECOND, SteadyTime};
use crate::store::disk;

/// After this long the disk is asked again.
pub const REFUSAL_LASTS: Nanos = Nanos::from_millis(100);
/// For this long after the first refusal, a publish waits for housekeeping that may free space.
const WAIT_FOR_MAINTENANCE: Nanos = SECOND;

pub struct Refusal {
    cause: String,
    is_for_space: bool,
    since: SteadyTime,
    stands_until: SteadyTime,
}

impl Refusal {
    /// `earlier` is the last refusal, if the disk has given no space since.
    pub fn after(earlier: Option<&Self>, now: SteadyTime, error: &io::Error) -> Self {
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

    pub fn stands(&self, now: SteadyTime) -> bool {
        now < self.stands_until
    }

    pub fn is_recent(&self, now: SteadyTime) -> bool {
        now < self.since + WAIT_FOR_MAINTENANCE
    }

    /// Ends the refusal early, so that the disk is asked again when space is next needed.
    pub fn lapse(&mut self) {
        self.stands_until = SteadyTime::MIN;
    }
}
