//! What a shard's thread asks of the kernel's scheduler. Where the kernel lacks or refuses it, the shard runs without.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::metrics::ThreadUsage;

/// The shortest time slice that the kernel allows.
const SLICE_NS: u64 = 100_000;

/// Lets this thread take the CPU from another task as soon as it wakes, without waiting for the end of that one's slice.
/// Its share of the CPU stays the same, so this needs no privilege. Kernels before 6.12 ignore it.
pub fn ask_for_short_slices() {
    // SAFETY: `sched_attr` holds only integers.
    let mut settings: libc::sched_attr = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel writes no more than the size given.
    let failed = unsafe { libc::syscall(libc::SYS_sched_getattr, 0, &raw mut settings, size_of_val(&settings), 0) };
    if failed == 0 && settings.sched_policy == libc::SCHED_OTHER as u32 {
        settings.sched_runtime = SLICE_NS;
        // SAFETY: the kernel reads as much as it has just said that it wrote.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const settings, 0) };
    }
}

/// Whether this thread keeps its CPU from the threads that it starts, unless it yields.
pub fn is_real_time() -> bool {
    // SAFETY: the call takes no pointer.
    matches!(unsafe { libc::sched_getscheduler(0) }, libc::SCHED_FIFO | libc::SCHED_RR)
}

/// How long this thread has been runnable while another task had its CPU. Zero if the kernel does not report that.
pub fn time_denied() -> Duration {
    // The file holds three numbers. A shard calls this between messages, so it must not allocate.
    let mut figures = [0; 64];
    let len = File::open("/proc/thread-self/schedstat").and_then(|mut file| file.read(&mut figures)).unwrap_or(0);
    let nanos = str::from_utf8(&figures[..len]).ok().and_then(|figures| figures.split(' ').nth(1)?.parse().ok());
    Duration::from_nanos(nanos.unwrap_or(0))
}

/// What the kernel has counted for this thread.
pub fn thread_usage() -> ThreadUsage {
    // The times in `rusage` may be a tick old.
    let cpu = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    // SAFETY: `rusage` holds only integers.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel writes one `rusage`.
    unsafe { libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage) };
    ThreadUsage {
        cpu_ns: cpu.as_nanos() as u64,
        voluntary_switches: usage.ru_nvcsw as u64,
        involuntary_switches: usage.ru_nivcsw as u64,
        minor_faults: usage.ru_minflt as u64,
        major_faults: usage.ru_majflt as u64,
    }
}

#[cfg(test)]
mod tests {
    use rustix::process::{getpriority_process, setpriority_process};

    #[test]
    fn short_slices_leave_the_niceness_that_the_operator_chose() {
        let on_its_own_thread = || {
            setpriority_process(None, 19).unwrap();
            super::ask_for_short_slices();
            getpriority_process(None).unwrap()
        };
        assert_eq!(std::thread::spawn(on_its_own_thread).join().unwrap(), 19);
    }
}
