//! What the rig asks of the machine: its clock, CPUs, limits, signals, its description, and what a process uses.

mod clock;
mod cpus;
pub mod interrupt;
mod limits;
mod machine;
mod process;

pub use clock::{monotonic_ns, monotonic_ns_at};
pub use cpus::Cpus;
pub use limits::reserve_connections;
pub use machine::Machine;
pub use process::{Memory, Processes};

/// The value after `NAME:` in a file of /proc.
fn proc_field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(key, _)| key.trim() == name)
        .map(|(_, rest)| rest.trim())
}

/// A `NAME: 123 kB` field, in bytes.
fn proc_bytes(text: &str, name: &str) -> Option<u64> {
    Some(proc_field(text, name)?.strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}
