//! The time for a shard's streams. It starts at the time of day and then follows the monotonic clock, so it never
//! steps. Steps of the time of day are reported apart from it.

use std::time::{Duration, Instant};

use crate::base::time::{Nanos, SteadyTime, Timestamp};

/// A smaller difference from the system's clock is not worth a note in every stream's log.
const TOLERANCE: Nanos = Nanos::from_millis(50);
/// A far deadline is looked at again after this, so that an `Instant` can always hold it.
const DEADLINE_MAX: Nanos = Nanos::from_millis(3_600_000);

pub struct WallClock {
    /// The last reading.
    instant: Instant,
    time: SteadyTime,
    /// The time of day less `time`; `None` until it has first been told the time of day.
    offset: Option<Nanos>,
}

impl WallClock {
    pub fn new(now: Instant) -> Self {
        Self { instant: now, time: SteadyTime::ZERO, offset: None }
    }

    #[inline]
    pub fn read(&mut self, now: Instant) -> SteadyTime {
        if now > self.instant {
            self.time += Nanos::from(now - std::mem::replace(&mut self.instant, now));
        }
        self.time
    }

    /// Returns the step that the time of day has made since the last call, if any.
    pub fn compare(&mut self, now: Instant, since_epoch: Duration) -> Option<Nanos> {
        let offset = SteadyTime::starting_at(Timestamp::ZERO + Nanos::from(since_epoch)) - self.read(now);
        let Some(known) = self.offset else {
            self.time += offset;
            self.offset = Some(Nanos::ZERO);
            return None;
        };
        let step = Some(offset - known).filter(|step| step.abs() > TOLERANCE)?;
        self.offset = Some(offset);
        Some(step)
    }

    /// It may be early, and is never late.
    pub fn instant_of(&self, time: SteadyTime) -> Instant {
        self.instant + Duration::from_nanos(time.saturating_since(self.time).clamp(Nanos::ZERO, DEADLINE_MAX).0 as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_its_pace_and_reports_each_step_once() {
        let (start, seconds) = (Instant::now(), Duration::from_secs);
        let mut clock = WallClock::new(start);
        let seen = [(0, 100), (1, 101), (2, 502), (3, 503), (4, 104)].map(|(elapsed, time_of_day)| {
            let step = clock.compare(start + seconds(elapsed), seconds(time_of_day));
            ((clock.read(start + seconds(elapsed)) - SteadyTime::ZERO).as_secs(), step.map(Nanos::as_secs))
        });
        assert_eq!(seen, [(100, None), (101, None), (102, Some(400)), (103, None), (104, Some(-400))]);
    }
}
