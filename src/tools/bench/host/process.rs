//! The CPU time and memory of other processes on this machine.

use std::io;

use super::proc_bytes;
use crate::tools::bench::BenchError;

/// The processes of a run's servers, whose figures are summed. There is at least one.
pub struct Processes(Vec<Process>);

struct Process {
    pid: u32,
    cpu_clock: libc::clockid_t,
}

#[derive(Debug, Clone, Copy)]
pub struct Memory {
    pub resident_bytes: u64,
    /// The most that was resident since the process started.
    pub peak_bytes: u64,
}

impl Processes {
    /// Returns `None` if there are no ids.
    pub fn open(pids: &[u32]) -> Result<Option<Self>, BenchError> {
        if let Some((_, pid)) = pids.iter().enumerate().find(|&(index, pid)| pids[..index].contains(pid)) {
            return Err(BenchError::Input(format!("process {pid} is named twice, and would count twice")));
        }
        let processes: Vec<_> = pids.iter().map(|&pid| Process::open(pid)).collect::<Result<_, _>>()?;
        Ok((!processes.is_empty()).then_some(Self(processes)))
    }

    pub fn cpu_ns(&self) -> Result<u64, BenchError> {
        self.0.iter().map(Process::cpu_ns).sum()
    }

    /// The peak is the sum of each one's own, though they may have come at different times.
    pub fn memory(&self) -> Result<Memory, BenchError> {
        let mut sum = Memory { resident_bytes: 0, peak_bytes: 0 };
        for process in &self.0 {
            let memory = process.memory()?;
            sum.resident_bytes += memory.resident_bytes;
            sum.peak_bytes += memory.peak_bytes;
        }
        Ok(sum)
    }
}

#[allow(unsafe_code, reason = "rustix cannot name another process's CPU clock")]
impl Process {
    fn open(pid: u32) -> Result<Self, BenchError> {
        let mut cpu_clock = 0;
        let id = libc::pid_t::try_from(pid).ok().filter(|&id| id > 0);
        // SAFETY: the call only writes a clock id through the pointer, which is valid for that.
        match id.map(|id| unsafe { libc::clock_getcpuclockid(id, &raw mut cpu_clock) }) {
            Some(0) => Ok(Self { pid, cpu_clock }),
            _ => Err(BenchError::Input(format!("there is no process {pid} to measure"))),
        }
    }

    /// User and kernel time of all its threads, io_uring's workers included. The scheduler counts it in nanoseconds,
    /// and brings a running thread's share up to date on every tick.
    fn cpu_ns(&self) -> Result<u64, BenchError> {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call only writes a timespec through the pointer, which is valid for that.
        if unsafe { libc::clock_gettime(self.cpu_clock, &raw mut time) } != 0 {
            return Err(BenchError::system("read the server's CPU time")(io::Error::last_os_error()));
        }
        Ok(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    fn memory(&self) -> Result<Memory, BenchError> {
        std::fs::read_to_string(format!("/proc/{}/status", self.pid))
            .and_then(|status| {
                let field = |name| proc_bytes(&status, name).ok_or_else(|| io::Error::other("the process has ended"));
                Ok(Memory { resident_bytes: field("VmRSS")?, peak_bytes: field("VmHWM")? })
            })
            .map_err(BenchError::system("read the server's memory use"))
    }
}
