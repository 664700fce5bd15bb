//! The hardware and kernel that a report's figures belong to.

use std::fmt;
use std::fs::read_to_string;

use serde::Serialize;

use super::{proc_bytes, proc_field};
use crate::tools::bench::units::show_bytes;

#[derive(Debug, Clone, Serialize)]
pub struct Machine {
    pub cpu_model: String,
    pub cpus: usize,
    pub memory_bytes: u64,
    pub kernel: String,
    pub is_virtual: bool,
    /// The default for TCP, which shapes loopback traffic too.
    pub congestion_control: String,
}

impl Machine {
    pub fn describe() -> Self {
        let cpuinfo = read_to_string("/proc/cpuinfo").unwrap_or_default();
        let uname = rustix::system::uname();
        let architecture = uname.machine().to_string_lossy();
        let model = proc_field(&cpuinfo, "model name").unwrap_or(&architecture);
        let megahertz = proc_field(&cpuinfo, "cpu MHz").and_then(|mhz| mhz.parse::<f64>().ok());
        Self {
            cpu_model: match megahertz.filter(|_| !model.contains("GHz")) {
                Some(megahertz) => format!("{model} at {:.1} GHz", megahertz / 1e3),
                None => model.into(),
            },
            cpus: cpuinfo.lines().filter(|line| line.starts_with("processor")).count(),
            memory_bytes: proc_bytes(&read_to_string("/proc/meminfo").unwrap_or_default(), "MemTotal").unwrap_or(0),
            kernel: format!("{} {}", uname.sysname().to_string_lossy(), uname.release().to_string_lossy()),
            congestion_control: read_to_string("/proc/sys/net/ipv4/tcp_congestion_control")
                .map_or("unknown".into(), |name| name.trim().into()),
            is_virtual: proc_field(&cpuinfo, "flags").is_some_and(|flags| flags.split(' ').any(|f| f == "hypervisor")),
        }
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cpu_model, cpus, kernel, congestion_control, .. } = self;
        let kind = if self.is_virtual { "virtual CPUs" } else { "CPUs" };
        write!(
            f,
            "{cpu_model}, {cpus} {kind}, {}, {kernel}, TCP {congestion_control}",
            show_bytes(self.memory_bytes as f64)
        )
    }
}
