//! What the process uses of the machine. It is measured when somebody asks, and never in between.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// Over a shorter time the figure would mostly show the work of reporting it.
const SAMPLE_MIN: Duration = Duration::from_secs(1);

pub struct CpuMeter(Mutex<Sample>);

struct Sample {
    at: Instant,
    spent: Duration,
    percent: f64,
}

impl CpuMeter {
    pub fn new() -> Self {
        Self(Mutex::new(Sample { at: Instant::now(), spent: cpu_time(), percent: 0.0 }))
    }

    /// Of one CPU, since the last reading that is at least a second old.
    pub fn percent(&self) -> f64 {
        let mut last = self.0.lock().expect("a panic aborts");
        let (at, spent) = (Instant::now(), cpu_time());
        if at - last.at >= SAMPLE_MIN {
            let share = spent.saturating_sub(last.spent).div_duration_f64(at - last.at);
            *last = Sample { at, spent, percent: (share * 1000.0).round() / 10.0 };
        }
        last.percent
    }
}

pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// 0 where `/proc` is missing.
pub fn resident_bytes() -> u64 {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    statm.split(' ').nth(1).and_then(|pages| pages.parse().ok()).unwrap_or(0) * rustix::param::page_size() as u64
}

/// The CPUs that the calling thread may use.
pub fn cores() -> usize {
    core_affinity::get_core_ids().map_or(1, |cores| cores.len())
}
