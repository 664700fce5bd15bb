//! Fits the runtime settings to the machine: its CPUs, their quota, and the limits of the process.

use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::cgroup::Cgroups;
use crate::base::cpu_list;
use crate::config::Runtime;
use crate::driver::Placement;

const SPIN_DEFAULT: Duration = Duration::from_micros(200);

/// The CPUs that the process may use.
pub struct Machine {
    cpus: Vec<usize>,
    /// How many CPUs' worth of time a cgroup allows, rounded up.
    quota_cpus: Option<usize>,
}

/// What was chosen, and why spinning is off if nobody asked for that.
pub struct Plan {
    pub placement: Placement,
    pub no_spin_because: Option<&'static str>,
}

impl Machine {
    pub fn detect() -> Self {
        let cpus = core_affinity::get_core_ids().unwrap_or_default().iter().map(|core| core.id).collect();
        Self { cpus, quota_cpus: Cgroups::of_this_process().quota_cpus() }
    }

    pub fn plan(&self, runtime: &Runtime) -> Result<Plan, String> {
        let cpus = runtime.cpus.as_ref().unwrap_or(&self.cpus);
        if let Some(cpu) = cpus.iter().find(|cpu| !self.cpus.contains(cpu)) {
            return Err(format!("CPU {cpu} is not one that this process may use ({})", cpu_list::format(&self.cpus)));
        }
        if cpus.is_empty() {
            return Err("cannot find out which CPUs this process may use".into());
        }
        let quota_cpus = self.quota_cpus.filter(|_| runtime.cpus.is_none()).unwrap_or(usize::MAX);
        let shards = runtime.shards.unwrap_or(cpus.len().min(quota_cpus).min(Runtime::SHARDS_MAX));
        let no_spin_because = match runtime.spin {
            None if shards > cpus.len() => Some("shards outnumber CPUs"),
            None if self.quota_cpus.is_some() => Some("a CPU quota applies"),
            _ => None,
        };
        let spin = runtime.spin.unwrap_or(if no_spin_because.is_some() { Duration::ZERO } else { SPIN_DEFAULT });
        let cpus = cpus.iter().copied().cycle().take(shards).collect();
        Ok(Plan { placement: Placement { cpus, spin }, no_spin_because })
    }
}

/// The machine's memory, or the limit of the process's cgroup if that is lower.
pub fn memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    let installed_bytes = system.totalram as u64 * u64::from(system.mem_unit);
    Cgroups::of_this_process().memory_bytes_max().map_or(installed_bytes, |bytes| bytes.min(installed_bytes))
}

/// Raises the soft limit to the hard one. Returns the limit now in force, unless there is none.
pub fn raise_limit(resource: Resource) -> Option<u64> {
    let Rlimit { maximum, .. } = getrlimit(resource);
    _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    getrlimit(resource).current
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(quota_cpus: Option<usize>, runtime: Runtime) -> Result<(Vec<usize>, u128), String> {
        let plan = Machine { cpus: vec![2, 3, 4, 8], quota_cpus }.plan(&runtime)?;
        Ok((plan.placement.cpus, plan.placement.spin.as_micros()))
    }

    #[test]
    fn shards_follow_the_cpus_and_spin_only_on_cpus_of_their_own() {
        let auto = Runtime::default;
        assert_eq!(plan(None, auto()), Ok((vec![2, 3, 4, 8], 200)));
        assert_eq!(plan(Some(2), auto()), Ok((vec![2, 3], 0)));
        let crowded = Runtime { shards: Some(3), cpus: Some(vec![8, 3]), ..auto() };
        assert_eq!(plan(None, crowded.clone()), Ok((vec![8, 3, 8], 0)));
        assert_eq!(plan(None, Runtime { spin: Some(Duration::from_micros(5)), ..crowded }).unwrap().1, 5);
        let error = plan(None, Runtime { cpus: Some(vec![5]), ..auto() }).unwrap_err();
        assert_eq!(error, "CPU 5 is not one that this process may use (2-4,8)");
    }
}
