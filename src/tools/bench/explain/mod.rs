//! Says where the slowest deliveries spent their time. Every figure comes from messages that both the client and the
//! server timed, and the parts of each add up to its latency exactly; no percentile is ever subtracted from another.
//!
//! `log` fetches what the server sampled, `join` matches it with the client's times, and `summary` sums up the runs.

pub mod advice;
mod join;
mod log;
mod parts;
mod summary;

pub use self::log::LogPosition;
pub use self::parts::{Part, Side};
pub use self::summary::{Breakdown, Explainer, Explanation};
use super::scenario::{Kind, Scenario};

/// A shard's log holds 131,072 samples, and chance needs some room.
const SAMPLES_PER_RUN_MAX: f64 = 100_000.0;

/// The densest sampling, as one message in how many, at which the server's log holds a whole run of `load`.
pub fn sampling_for(load: &Scenario) -> u64 {
    // A request and its reply are logged each, and so are a stored message's ack and its delivery.
    let per_message = if matches!(load.kind, Kind::Request | Kind::Deliver) { 2.0 } else { 1.0 };
    let background_rate = load.background.as_ref().map_or(0, |background| background.rate);
    let background = background_rate as f64 * (load.warmup.duration() + load.duration.duration()).as_secs_f64();
    // A bucket is filled before the run, and read back after one that puts.
    let around = load.messages_filled() * if load.kind == Kind::Put { 2 } else { 1 };
    let logged = per_message * load.messages_scheduled() + background + around as f64;
    (logged / SAMPLES_PER_RUN_MAX).ceil().max(1.0) as u64
}
