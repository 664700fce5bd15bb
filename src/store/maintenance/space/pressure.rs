//! Tells a stream that could give back space when another stream on its disk has been refused some.

use crate::base::time::{Nanos, SteadyTime};
use crate::store::disk::reserve::Refusals;

const LOOK_EVERY: Nanos = Nanos::from_secs(2);

#[derive(Default)]
pub struct Pressure {
    refusals: Refusals,
    seen_count: u64,
    look_at: Option<SteadyTime>,
    is_active: bool,
}

impl Pressure {
    pub fn follow(&mut self, refusals: Refusals) {
        self.refusals = refusals;
    }

    /// Checks for refusals regularly, but only while the stream has space to give back.
    pub fn watch(&mut self, now: SteadyTime, has_waste: bool) {
        self.look_at = has_waste.then(|| self.look_at.unwrap_or(now + LOOK_EVERY));
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        self.look_at
    }

    /// Returns whether any stream has been refused since the last check.
    #[inline]
    pub fn handle_timeout(&mut self, now: SteadyTime) -> bool {
        let Some(look_at) = self.look_at.as_mut().filter(|at| **at <= now) else { return false };
        *look_at = now + LOOK_EVERY;
        let count = self.refusals.count();
        let is_news = std::mem::replace(&mut self.seen_count, count) != count;
        self.is_active |= is_news;
        is_news
    }

    pub fn is_active(&self) -> bool {
        self.is_active
    }

    /// Call once the stream has given back all that it can. Returns whether it had been asked to.
    pub fn clear(&mut self) -> bool {
        std::mem::take(&mut self.is_active)
    }
}
