//! The time of day, and the clocks that time sampled messages. Reports give `CLOCK_MONOTONIC`, which other processes on the host can read.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use rustix::time::{ClockId, clock_gettime};

use crate::shard::Stopwatch;

/// One moment, as an `Instant` and in nanoseconds of `CLOCK_MONOTONIC`. `Instant` uses that clock but hides its value,
/// so this takes the tightest of a few pairs of readings.
static ORIGIN: LazyLock<(Instant, u64)> = LazyLock::new(|| {
    let pair = |_| {
        let (before, value, after) = (Instant::now(), clock_gettime(ClockId::Monotonic), Instant::now());
        (after - before, before + (after - before) / 2, Duration::try_from(value).unwrap_or_default().as_nanos() as u64)
    };
    let (_, instant, ns) = (0..8).map(pair).min().expect("there are some");
    (instant, ns)
});

pub fn time_of_day() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Reads both clocks at one moment. It retries if the thread lost its CPU in between, which would look like a step in
/// the time of day.
pub fn now_and_time_of_day() -> (Instant, Duration) {
    loop {
        let (now, time_of_day) = (Instant::now(), time_of_day());
        if now.elapsed() < Duration::from_millis(10) {
            return (now, time_of_day);
        }
    }
}

pub fn stopwatch() -> Stopwatch {
    Stopwatch { origin: *ORIGIN, now: Instant::now, time_of_day }
}
