//! The time of day of shards' instants. An instant keeps its time from report to report, unless the system's clock is set.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Serialize, Serializer};

/// A smaller difference from the system's clock may only be the delay between reading the two.
const TOLERANCE: Duration = Duration::from_millis(50);

/// A time, written as RFC 3339 in UTC.
#[derive(Debug, Clone, Copy)]
pub struct Time(pub Timestamp);

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

/// One moment by both clocks.
#[derive(Debug, Clone, Copy)]
pub struct Moment {
    pub instant: Instant,
    pub time: Time,
}

impl Moment {
    pub fn time_of(self, instant: Instant) -> Time {
        Time(self.time.0 + (instant - self.instant) - (self.instant - instant))
    }
}

pub struct Clock(Mutex<Moment>);

impl Clock {
    pub fn new() -> Self {
        Self(Mutex::new(Moment { instant: Instant::now(), time: Time(Timestamp::now()) }))
    }

    pub fn now(&self) -> Moment {
        let mut last = self.0.lock().expect("a panic aborts");
        let (instant, system) = (Instant::now(), Timestamp::now());
        let steady = last.time_of(instant);
        let is_set = steady.0.duration_since(system).unsigned_abs() > TOLERANCE;
        *last = Moment { instant, time: if is_set { Time(system) } else { steady } };
        *last
    }
}

/// Whole seconds in nats-server's notation, such as `1d0h5m0s`.
pub fn uptime(duration: Duration) -> String {
    let (seconds, days) = (duration.as_secs(), duration.as_secs() / 86_400);
    let parts = [(days / 365, 'y'), (days % 365, 'd'), (seconds / 3600 % 24, 'h'), (seconds / 60 % 60, 'm')];
    let shown = parts.into_iter().skip_while(|&(count, _)| count == 0).chain([(seconds % 60, 's')]);
    shown.map(|(count, unit)| format!("{count}{unit}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_uptime_leaves_out_leading_zeros_only() {
        let texts = [0, 61, 86_700, 31_536_000].map(|seconds| uptime(Duration::from_secs(seconds)));
        assert_eq!(texts, ["0s", "1m1s", "1d0h5m0s", "1y0d0h0m0s"]);
    }
}
