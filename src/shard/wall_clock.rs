//! The time of day, for streams. It never goes back: when the system's clock does, it runs at half speed until they meet.

use std::time::{Duration, Instant};

use crate::store::{MILLISECOND, Nanos};

/// A smaller difference from the system's clock may only be the delay between reading the two.
const TOLERANCE: Nanos = 50 * MILLISECOND;
/// A far deadline is looked at again after this, so that it follows a change of the system's clock.
const DEADLINE_MAX: Nanos = 3_600_000 * MILLISECOND;

pub struct WallClock {
    /// The last reading.
    instant: Instant,
    time: Nanos,
    /// How far it is ahead of the system's clock.
    lead: Nanos,
}

impl WallClock {
    pub fn new(now: Instant) -> Self {
        Self { instant: now, time: 0, lead: 0 }
    }

    #[inline]
    pub fn read(&mut self, now: Instant) -> Nanos {
        if now > self.instant {
            let elapsed = (now - std::mem::replace(&mut self.instant, now)).as_nanos() as Nanos;
            let held_back = self.lead.min(elapsed / 2);
            (self.time, self.lead) = (self.time + elapsed - held_back, self.lead - held_back);
        }
        self.time
    }

    pub fn correct(&mut self, now: Instant, since_epoch: Duration) {
        let lead = self.read(now) - since_epoch.as_nanos() as Nanos;
        if lead.abs() > TOLERANCE {
            (self.time, self.lead) = (self.time - lead.min(0), lead.max(0));
        }
    }

    /// It may be early, and is never late.
    pub fn instant_of(&self, time: Nanos) -> Instant {
        self.instant + Duration::from_nanos(time.saturating_sub(self.time).clamp(0, DEADLINE_MAX) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_jumps_forward_and_slows_in_place_of_going_back() {
        let (start, seconds) = (Instant::now(), Duration::from_secs);
        let mut clock = WallClock::new(start);
        clock.correct(start, seconds(100));
        clock.correct(start, seconds(96));
        let readings = [0, 2, 8, 10].map(|elapsed| clock.read(start + seconds(elapsed)) / (1000 * MILLISECOND));
        assert_eq!(readings, [100, 101, 104, 106]);
    }
}
