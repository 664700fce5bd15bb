//! The floor under any tail: how late a thread that does nothing but watch the clock meets its deadlines.
//!
//! Deadlines are fixed in advance, as an open-loop load's are, so a pause weighs as much here as it would there.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use crate::tools::bench::BenchError;
use crate::tools::bench::host::Cpus;
use crate::tools::bench::load::histogram;

pub const DURATION: Duration = Duration::from_millis(500);
const DEADLINE_GAP: Duration = Duration::from_micros(10);

pub fn probe(cpu: &Cpus) -> Result<Histogram<u64>, BenchError> {
    let watch = || {
        cpu.pin_thread().map_err(BenchError::system("pin the jitter probe"))?;
        let mut lateness = histogram();
        let (start, mut due) = (Instant::now(), DEADLINE_GAP);
        while due <= DURATION {
            let now = start.elapsed();
            while due <= now.min(DURATION) {
                lateness.saturating_record((now - due).as_nanos() as u64);
                due += DEADLINE_GAP;
            }
        }
        Ok(lateness)
    };
    std::thread::scope(|scope| scope.spawn(watch).join().expect("a panic ends the process"))
}
