//! `CLOCK_MONOTONIC` as a number, which is how another process on this machine can name a moment.

use std::time::Instant;

use rustix::time::{ClockId, clock_gettime};

pub fn monotonic_ns() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// An `Instant` is on that clock, but hides its reading. Any delay between the two readings here makes the result too
/// early, so the latest of a few is the best.
pub fn monotonic_ns_at(moment: Instant) -> u64 {
    let attempts = (0..8).map(|_| monotonic_ns().saturating_sub(moment.elapsed().as_nanos() as u64));
    attempts.max().expect("there are attempts")
}
