//! What runs have been through.

use std::collections::BTreeMap;
use std::fmt;

use crate::sim::disk::{Activity, Device, Hit};

/// Events that every test run must have had.
pub mod event {
    pub const PUSH: &str = "deliveries by push consumers";
    pub const OUT_OF_DELIVERIES: &str = "messages that ran out of deliveries";
    pub const NEW_FILTER: &str = "changes of a consumer's filter";
    pub const CONSUMER_UPDATE: &str = "other updates of consumers";
    pub const STREAM_UPDATE: &str = "updates of streams";
    pub const OVERTAKING: &str = "requests that overtook another client's";
    pub const LATE_CATALOG_CHANGE: &str = "changes to the catalog that had to wait";
    pub const OVERLAP: &str = "writes to a journal that overtook an earlier one";
    pub const NO_SPACE: &str = "refusals to a feature's client for lack of space";
    pub const FAILED_READ: &str = "failed reads";
    pub const FAILED_WRITE: &str = "failed writes and syncs";
    pub const DAMAGE: &str = "flipped bits";
}

/// What the broker was doing when it crashed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum CrashPoint {
    Recovery,
    Append,
    Journal,
    RollOver,
    Checkpoint,
    Compaction,
    Erasure,
    Creation,
    Deletion,
    /// It was between two requests to the disk.
    Other,
}

impl From<Activity> for CrashPoint {
    fn from(activity: Activity) -> Self {
        match activity {
            Activity::Creation => Self::Creation,
            Activity::Deletion => Self::Deletion,
            Activity::RollOver => Self::RollOver,
            Activity::Checkpoint => Self::Checkpoint,
            Activity::Compaction => Self::Compaction,
        }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Stats {
    pub crashes: BTreeMap<CrashPoint, u64>,
    pub events: BTreeMap<&'static str, u64>,
    /// Of every byte that clients received, and when.
    pub digest: u32,
}

impl Stats {
    pub fn crash_count(&self) -> u64 {
        self.crashes.values().sum()
    }

    pub fn has(&self, event: &str) -> bool {
        self.events.get(event).is_some_and(|&times| times > 0)
    }

    pub fn count_crash(&mut self, point: CrashPoint) {
        *self.crashes.entry(point).or_default() += 1;
    }

    /// Call once, when a broker has finished with the device.
    pub fn count_failures(&mut self, device: &Device) {
        let writes = usize::from(device.has_failed_write);
        self.count(event::FAILED_WRITE, writes);
        self.count(event::FAILED_READ, device.failures as usize - writes);
    }

    pub fn count_damage(&mut self, hit: &Hit) {
        self.count(event::DAMAGE, 1);
        self.count(hit.name(), 1);
    }

    pub fn count(&mut self, event: &'static str, times: usize) {
        *self.events.entry(event).or_default() += times as u64;
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{:>12} crashes", self.crash_count())?;
        for (point, count) in &self.crashes {
            let when = match point {
                CrashPoint::Recovery => "during recovery",
                CrashPoint::Append => "during an append",
                CrashPoint::Journal => "during a write to a journal",
                CrashPoint::RollOver => "during a roll-over",
                CrashPoint::Checkpoint => "during a checkpoint",
                CrashPoint::Compaction => "during a compaction",
                CrashPoint::Erasure => "during an erasure",
                CrashPoint::Creation => "during a stream's creation",
                CrashPoint::Deletion => "during a stream's deletion",
                CrashPoint::Other => "at other moments",
            };
            writeln!(out, "{count:>12}   {when}")?;
        }
        self.events.iter().try_for_each(|(event, count)| writeln!(out, "{count:>12} {event}"))
    }
}
