//! The limits under any durable store: how long the disk takes to sync a small write, and how fast it takes large ones.
//!
//! Both use plain buffered writes and `fdatasync`, one at a time. Direct or overlapping writes may do somewhat better.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use super::store::StoreRoot;
use crate::tools::bench::BenchError;
use crate::tools::bench::host::Cpus;
use crate::tools::bench::load::histogram;

/// Of both parts together.
pub const DURATION: Duration = Duration::from_secs(1);
const PAGE_BYTES: usize = 4096;
const SMALL_WRITE_BYTES: usize = 256;
const SMALL_FILE_BYTES: u64 = 4 << 20;
const LARGE_WRITE_BYTES: usize = 1 << 20;
const LARGE_FILE_BYTES_MAX: u64 = 256 << 20;

/// The times of small synced writes, and the bytes per second of large ones.
pub fn probe(root: &StoreRoot, cpu: &Cpus) -> Result<(Histogram<u64>, f64), BenchError> {
    let directory = root.fresh()?;
    let measure = || {
        cpu.pin_thread()?;
        // Some disks compress, or treat zeros as a hole.
        let mut noise = vec![0; LARGE_WRITE_BYTES];
        fastrand::fill(&mut noise);
        let path = directory.path();
        Ok((sync_latency(&path.join("small"), &noise)?, write_rate(&path.join("large"), &noise)?))
    };
    let measured = std::thread::scope(|scope| scope.spawn(measure).join().expect("a panic ends the process"));
    measured.map_err(BenchError::system::<io::Error>("measure the disk"))
}

fn sync_latency(path: &Path, noise: &[u8]) -> io::Result<Histogram<u64>> {
    // The blocks are written, not just reserved, so that no timed sync has to change the file's metadata.
    let file = File::create_new(path)?;
    (0..SMALL_FILE_BYTES).step_by(PAGE_BYTES).try_for_each(|offset| file.write_all_at(&noise[..PAGE_BYTES], offset))?;
    file.sync_all()?;
    let (mut latencies, start) = (histogram(), Instant::now());
    let offsets = (0..SMALL_FILE_BYTES).step_by(SMALL_WRITE_BYTES).cycle();
    for (offset, record) in offsets.zip(noise[PAGE_BYTES..].chunks_exact(SMALL_WRITE_BYTES).cycle()) {
        let began = Instant::now();
        file.write_all_at(record, offset)?;
        file.sync_data()?;
        latencies.saturating_record(began.elapsed().as_nanos() as u64);
        if start.elapsed() >= DURATION / 2 {
            break;
        }
    }
    Ok(latencies)
}

fn write_rate(path: &Path, noise: &[u8]) -> io::Result<f64> {
    let (file, start, mut written) = (File::create_new(path)?, Instant::now(), 0);
    loop {
        file.write_all_at(noise, written)?;
        file.sync_data()?;
        written += noise.len() as u64;
        if written >= LARGE_FILE_BYTES_MAX || start.elapsed() >= DURATION / 2 {
            return Ok(written as f64 / start.elapsed().as_secs_f64());
        }
    }
}
