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
//! Whatever a client heard was said before the crash, so it must still hold in the next life. `faults` says what
//! else happens to the disk, and what a workload has to allow for that.

mod batches;
mod broker;
mod consumer_timing;
mod counters;
mod dead_letters;
mod expiry;
mod faults;
mod lives;
mod msg;
mod restoring;
mod rollups;
mod schedules;
mod sealing;
mod sourcing;
mod space;
mod subject_order;

use self::broker::{Broker, Crashed};
use self::faults::FaultSet;
use self::lives::Lives;
use self::msg::{Msg, Stored};
use super::stats::{Stats, event};

/// The name of the workload that is not a feature's.
pub const MAIN: &str = "main";
/// A test run tries up to this many further seeds of a workload, until it has met every disk fault.
const EXTRA_SEEDS_MAX: u64 = 20;

struct Workload {
    name: &'static str,
    run: fn(&mut Lives) -> Result<(), Crashed>,
    faults: FaultSet,
    /// How many seeds every test run tries.
    seeds: u64,
}

const WORKLOADS: &[Workload] = &[
    Workload { name: "dead letters", run: dead_letters::run, faults: FaultSet::All, seeds: 4 },
    Workload { name: "subject order", run: subject_order::run, faults: FaultSet::All, seeds: 4 },
    Workload { name: "rollups", run: rollups::run, faults: FaultSet::All, seeds: 6 },
    Workload { name: "expiry", run: expiry::run, faults: FaultSet::All, seeds: 6 },
    Workload { name: "counters", run: counters::run, faults: FaultSet::All, seeds: 2 },
    Workload { name: "schedules", run: schedules::run, faults: FaultSet::All, seeds: 6 },
    Workload { name: "torn firings", run: schedules::run_torn, faults: FaultSet::None, seeds: 1 },
    Workload { name: "batches", run: batches::run, faults: FaultSet::All, seeds: 8 },
    Workload { name: "sourcing", run: sourcing::run, faults: FaultSet::All, seeds: 3 },
    Workload { name: "torn positions", run: sourcing::run_torn, faults: FaultSet::None, seeds: 4 },
    Workload { name: "restoring", run: restoring::run, faults: FaultSet::All, seeds: 3 },
    Workload { name: "sealing", run: sealing::run, faults: FaultSet::All, seeds: 3 },
    Workload { name: "full disk", run: space::run, faults: FaultSet::AllButFullDisk, seeds: 2 },
    Workload { name: "copy on write", run: space::run_copying_on_write, faults: FaultSet::AllButFullDisk, seeds: 2 },
    Workload { name: "limits of the process", run: space::run_with_limits, faults: FaultSet::All, seeds: 2 },
];

impl Workload {
    fn run_seed(&self, seed: u64, stats: &mut Stats, is_traced: bool) {
        let mut lives = Lives::new(seed, self.faults, stats, is_traced);
        (self.run)(&mut lives).unwrap_or_else(|Crashed| panic!("the workload {} gave up at a crash", self.name));
        stats.count(self.name, 1);
    }

    /// A disk fault that the workload is given, and that has had no effect on it so far.
    fn unmet_fault(&self, stats: &Stats) -> Option<&'static str> {
        let faults = [event::NO_SPACE, event::FAILED_READ, event::FAILED_WRITE, event::DAMAGE];
        faults.into_iter().find(|fault| self.faults != FaultSet::None && !stats.has(fault))
    }
}

/// Whether a workload is to run. `CORELAY_SIM_FEATURE` may name the only one.
pub fn is_chosen(name: &str) -> bool {
    let Ok(only) = std::env::var("CORELAY_SIM_FEATURE") else { return true };
    assert!(only == MAIN || WORKLOADS.iter().any(|it| it.name == only), "there is no workload {only:?}");
    only == name
}

/// Runs the chosen workloads on the seed.
pub fn run(seed: u64, stats: &mut Stats, is_traced: bool) {
    WORKLOADS.iter().filter(|it| is_chosen(it.name)).for_each(|workload| workload.run_seed(seed, stats, is_traced));
}

/// `CORELAY_SIM_REPLAY` names one seed to trace.
#[test]
fn each_feature_keeps_the_promises() {
    for workload in WORKLOADS.iter().filter(|it| is_chosen(it.name)) {
        let mut stats = Stats::default();
        if let Some(seed) = crate::sim::setting("REPLAY") {
            workload.run_seed(seed, &mut stats, true);
            continue;
        }
        let usual = crate::sim::seeds(workload.seeds);
        for seed in usual.start..usual.end + EXTRA_SEEDS_MAX {
            if usual.contains(&seed) || workload.unmet_fault(&stats).is_some() {
                workload.run_seed(seed, &mut stats, false);
            }
        }
        println!("{}:\n{stats}", workload.name);
        assert!(stats.crash_count() > 0, "{} was never crashed", workload.name);
        assert!(stats.has(super::followers::COMPARISON), "{} never had a follower", workload.name);
        assert_eq!(workload.unmet_fault(&stats), None, "{} never met this fault", workload.name);
    }
}
