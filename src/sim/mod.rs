//! Runs real shards on a virtual clock and virtual sockets, in an order that a seed decides.
//!
//! Shards interleave between the steps of their turns, input arrives cut at any byte, and a shard that goes to sleep
//! stays asleep until something would really wake it. A lost wake-up therefore shows as a missing message.

mod access_tests;
mod causality_tests;
mod client;
mod crash;
pub(crate) mod disk;
mod fairness_tests;
mod flow_tests;
mod latency_tests;
mod links;
mod routing_tests;
mod world;

use client::{Client, Event};
use world::World;

/// The number in `CORELAY_SIM_<name>`.
pub fn setting(name: &str) -> Option<u64> {
    let value = std::env::var(format!("CORELAY_SIM_{name}")).ok().filter(|value| !value.is_empty())?;
    Some(value.parse().unwrap_or_else(|_| panic!("CORELAY_SIM_{name} is no number")))
}

/// How many seeds a test tries. `CORELAY_SIM_SEEDS` asks for a longer run.
pub fn seeds(quick: u64) -> std::ops::Range<u64> {
    0..std::env::var("CORELAY_SIM_SEEDS").map_or(quick, |count| count.parse().expect("CORELAY_SIM_SEEDS is a number"))
}
