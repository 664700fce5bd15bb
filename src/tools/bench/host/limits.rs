//! Makes room for a scenario's connections, or says which limit is in the way.

use rustix::process::Resource;

use crate::server::raise_limit;
use crate::tools::bench::BenchError;

/// Files beside the connections, in the rig or in a server that inherits its limit and keeps a reserve.
const SPARE_FILES: usize = 128;

/// Raises the soft limit on open files to the hard one, and checks that `count` connections to one address fit.
pub fn reserve_connections(count: usize) -> Result<(), BenchError> {
    let needed = count + SPARE_FILES;
    if let Some(limit) = raise_limit(Resource::Nofile).filter(|&limit| limit < needed as u64) {
        return Err(BenchError::TooLarge(format!(
            "{count} connections need {needed} open files, and the limit is {limit}; raise it with `ulimit -n`"
        )));
    }
    match local_ports() {
        Some(ports) if ports < count => Err(BenchError::TooLarge(format!(
            "{count} connections need as many local ports, and net.ipv4.ip_local_port_range has {ports}"
        ))),
        _ => Ok(()),
    }
}

fn local_ports() -> Option<usize> {
    let range = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let mut ends = range.split_whitespace().map(|port| port.parse::<usize>().ok());
    let (first, last) = (ends.next()??, ends.next()??);
    (last + 1).checked_sub(first)
}
