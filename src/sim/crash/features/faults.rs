//! The disk faults of one life of a feature's workload, and what a client may be told because of them.
//!
//! | Fault | When | What the workload sees |
//! | --- | --- | --- |
//! | Full disk | From the start, or from `Broker::enable_faults` | Refusals, until space returns soon after the first |
//! | Failed reads | From the start | Nothing, since the broker tries again |
//! | A failed write or sync | After `Broker::enable_faults` | `Crashed`: at the first error, an operator restarts the broker |
//! | Damage | Before the start | A message in `Broker::damaged` may be missing. Any other flipped bit costs nothing. |
//!
//! The last life has none but damage.

use std::time::Duration;

use fastrand::Rng;

use super::Msg;
use crate::sim::disk::Device;

/// Space returns after this long even if no client has been refused.
const FULL_FOR_MAX: Duration = Duration::from_secs(8);

/// Which faults a workload is given, besides kills and power cuts.
#[derive(Clone, Copy, PartialEq)]
pub enum FaultSet {
    None,
    /// The workload fills and frees the disk itself.
    AllButFullDisk,
    All,
}

pub struct DiskFaults {
    set: FaultSet,
    has_been_full: bool,
    space_returns_at: Option<Duration>,
    refusals: usize,
}

impl DiskFaults {
    /// For a broker that has just recovered, perhaps on a full disk.
    pub fn new(set: FaultSet, now: Duration, device: &mut Device, rng: &mut Rng) -> Self {
        if set != FaultSet::None && rng.u8(..100) < 20 {
            device.read_failure_percent = rng.u8(10..60);
        }
        let has_been_full = set == FaultSet::All && device.now.is_filled();
        Self { set, has_been_full, space_returns_at: has_been_full.then_some(now + FULL_FOR_MAX), refusals: 0 }
    }

    /// May fill the disk, or have one of the next writes or syncs fail.
    pub fn enable(&mut self, now: Duration, device: &mut Device, rng: &mut Rng) {
        if self.set != FaultSet::None && rng.u8(..100) < 25 {
            device.failure_in = Some(rng.u32(..12));
        }
        if self.set == FaultSet::All && rng.u8(..100) < 10 {
            device.now.fill(0);
            self.has_been_full = true;
            self.space_returns_at = Some(now + FULL_FOR_MAX);
        }
    }

    /// Checks that a refusal for lack of space has its cause, and has somebody free the disk soon.
    pub fn handle_refusal(&mut self, now: Duration, msg: &Msg, rng: &mut Rng) {
        let is_excused = self.has_been_full || self.set != FaultSet::All;
        assert!(is_excused, "the disk has space, and yet: {}", String::from_utf8_lossy(&msg.payload));
        self.refusals += 1;
        if let Some(at) = self.space_returns_at.as_mut().filter(|_| self.refusals == 1) {
            *at = (now + Duration::from_millis(rng.u64(..2000))).min(*at);
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.space_returns_at
    }

    pub fn handle_time(&mut self, now: Duration, device: &mut Device) {
        if self.space_returns_at.take_if(|at| *at <= now).is_some() {
            device.now.free();
        }
    }

    pub fn has_been_full(&self) -> bool {
        self.has_been_full
    }

    /// How often a client has been refused for lack of space.
    pub fn refusals(&self) -> usize {
        self.refusals
    }
}
