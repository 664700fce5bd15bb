//! The benchmark rig. It drives any NATS server, checks every message that it counts, and times each one from when it
//! was due, so that a stall is never hidden. `docs/reference/bench.md` is its manual.
//!
//! A [`scenario`] describes a load, `load` generates it once, [`single`] and [`compare`] decide which runs to make,
//! [`results`] sums them up, and [`report`] shows them. A [`grid`] varies the broker's settings or a
//! scenario's, and `explain` adds the server's view of each message.

pub mod compare;
mod error;
mod explain;
pub mod grid;
pub mod host;
mod load;
pub mod monitor;
mod progress;
pub mod report;
pub mod results;
mod running;
pub mod scenario;
pub mod single;
pub mod units;

pub use error::BenchError;
