//! Crashes each feature of JetStream, under a workload and a model of its own.
//!
//! A workload is a plain function that talks to one [`Broker`] after another on the same disk:
//!
//! ```ignore
//! while let Some(mut broker) = lives.next() {
//!     model.audit(&mut broker)?;       // Nothing crashes yet, so `?` cannot fire.
//!     broker.enable_faults();          // Does nothing in the last life.
//!     _ = model.work(&mut broker);     // Ends early with `Crashed`.
//!     lives.end(broker);               // Crashes it, if nothing has.
//! }
//! ```
//!
//! Whatever a client heard was said before the crash, so it must still hold in the next life.

mod batches;
mod broker;
mod consumer_timing;
mod copying;
mod counters;
mod dead_letters;
mod expiry;
mod lives;
mod msg;
mod restoring;
mod rollups;
mod schedules;
mod sealing;
mod space;
mod subject_order;

use self::broker::{Broker, Crashed};
use self::lives::Lives;
use self::msg::{Msg, Stored};
use super::stats::Stats;

/// Each with the number of seeds that every test run tries.
const WORKLOADS: &[(&str, Workload, u64)] = &[
    //
    ("dead letters", dead_letters::run, 4),
    ("subject order", subject_order::run, 4),
    ("rollups", rollups::run, 6),
    ("expiry", expiry::run, 6),
    ("counters", counters::run, 2),
    ("schedules", schedules::run, 6),
    ("batches", batches::run, 8),
    ("copying", copying::run, 3),
    ("copying across segments", copying::run_across_segments, 1),
    ("restoring", restoring::run, 3),
    ("sealing", sealing::run, 3),
    ("full disk", space::run, 2),
    ("copy on write", space::run_copying_on_write, 2),
    ("limits of the process", space::run_with_limits, 2),
];

type Workload = fn(&mut Lives) -> Result<(), Crashed>;

fn run_one(name: &'static str, workload: Workload, seed: u64, stats: &mut Stats, is_traced: bool) {
    let mut lives = Lives::new(seed, stats, is_traced);
    workload(&mut lives).unwrap_or_else(|Crashed| panic!("the workload {name} gave up at a crash"));
    stats.count(name, 1);
}

/// Runs every workload on the seed.
pub fn run(seed: u64, stats: &mut Stats, is_traced: bool) {
    WORKLOADS.iter().for_each(|&(name, workload, _)| run_one(name, workload, seed, stats, is_traced));
}

/// `CORELAY_SIM_FEATURE` names one workload, and `CORELAY_SIM_REPLAY` one seed to trace.
#[test]
fn each_feature_keeps_the_promises() {
    let (only, replay) = (std::env::var("CORELAY_SIM_FEATURE").ok(), super::tests::setting("REPLAY"));
    for &(name, workload, seeds) in WORKLOADS.iter().filter(|it| only.as_ref().is_none_or(|only| only == it.0)) {
        let mut stats = Stats::default();
        for seed in replay.map_or(crate::sim::seeds(seeds), |seed| seed..seed + 1) {
            run_one(name, workload, seed, &mut stats, replay.is_some());
        }
        assert!(stats.crash_count() > 0, "{name} was never crashed");
    }
}
