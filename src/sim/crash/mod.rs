//! Crashes JetStream over and over, and checks the promises of its store. A seed decides everything.
//!
//! A *life* is one broker from its start to its crash, and a seed runs many lives on one simulated disk.
//!
//! In the main workload each stream has a *tester*, which drives a few clients, predicts every answer from a model and
//! keeps a journal of the model's changes. After a crash the *audit* requires the stream to be as it was at some point of
//! that journal, no earlier than what was confirmed. In a quarter of the seeds each tester has an account of its own,
//! and all their streams have one name. The other workloads are in `features`.

mod audit;
mod features;
mod followers;
mod life;
mod machine;
mod model;
mod ops;
mod run;
mod state;
mod stats;
mod tester;
mod tests;
mod wire;
mod workload;

use std::time::Duration;

/// The model's unit of time.
const EPOCH: Duration = Duration::from_secs(3600);
/// Steps at one instant after which shards count as stuck in a loop.
const STEPS_AT_ONCE_MAX: usize = 1_000_000;

/// Times and durations as a client reads them from JSON. The models share no arithmetic with the broker.
type Nanos = i64;
const MILLISECOND: Nanos = 1_000_000;
const SECOND: Nanos = 1000 * MILLISECOND;
