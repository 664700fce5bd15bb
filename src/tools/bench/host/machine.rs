//! The hardware and kernel that a report's figures belong to.

use std::fmt;
use std::fs::read_to_string;

use serde::{Deserialize, Serialize};

use super::{proc_bytes, proc_field};
use crate::base::text::printable;
use crate::tools::bench::units::show_bytes;

#[derive(Debug, Clone, Serialize, Deserialize)]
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

    /// Whether nothing tells them apart but the CPU's clock and the usable memory, which vary on one machine too.
    pub fn is_like(&self, other: &Self) -> bool {
        self.cpu_model.split(" at ").next() == other.cpu_model.split(" at ").next()
            && (self.cpus, self.is_virtual) == (other.cpus, other.is_virtual)
            && (&self.kernel, &self.congestion_control) == (&other.kernel, &other.congestion_control)
    }

    /// For a description that was read from a file.
    pub fn printable(self) -> Self {
        let [cpu_model, kernel, congestion_control] =
            [&self.cpu_model, &self.kernel, &self.congestion_control].map(|text| printable(text.as_bytes()));
        Self { cpu_model, kernel, congestion_control, ..self }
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
