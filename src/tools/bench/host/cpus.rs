//! Lists of CPUs, written as `taskset -c` takes them.

use std::collections::HashSet;
use std::fmt;
use std::io;
use std::str::FromStr;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::Serialize;

use crate::base::cpu_list;
use crate::tools::bench::BenchError;

/// At least one CPU, in the order given, without repeats.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Cpus(Vec<usize>);

impl Cpus {
    /// The CPUs that this thread may run on.
    pub fn allowed() -> Result<Self, BenchError> {
        let set = sched_getaffinity(None).map_err(BenchError::system("read the CPU affinity"))?;
        Ok(Self((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()))
    }

    /// Refuses CPUs that this thread may not run on; `flag` is where they came from.
    pub fn check_allowed(&self, flag: &str) -> Result<(), BenchError> {
        let allowed = Self::allowed()?;
        match self.without(&allowed) {
            Some(others) => {
                Err(BenchError::Input(format!("{flag}: CPU {others} is not among those available: {allowed}")))
            }
            None => Ok(()),
        }
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The CPU at `index`, starting over at the end of the list.
    pub fn one(&self, index: usize) -> Self {
        Self(vec![self.0[index % self.0.len()]])
    }

    pub fn first(&self, count: usize) -> Option<Self> {
        self.0.get(..count).filter(|cpus| !cpus.is_empty()).map(|cpus| Self(cpus.to_vec()))
    }

    pub fn last(&self) -> Self {
        self.one(self.count() - 1)
    }

    pub fn without(&self, other: &Self) -> Option<Self> {
        let rest: Vec<_> = self.0.iter().copied().filter(|cpu| !other.0.contains(cpu)).collect();
        (!rest.is_empty()).then_some(Self(rest))
    }

    /// These CPUs, then the other's.
    pub fn followed_by(&self, other: &Self) -> Self {
        Self(self.0.iter().copied().chain(other.without(self).into_iter().flat_map(|rest| rest.0)).collect())
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.0.iter().any(|cpu| other.0.contains(cpu))
    }

    pub fn mask(&self) -> CpuSet {
        let mut set = CpuSet::new();
        self.0.iter().for_each(|&cpu| set.set(cpu));
        set
    }

    pub fn pin_thread(&self) -> io::Result<()> {
        Ok(sched_setaffinity(None, &self.mask())?)
    }
}

impl FromStr for Cpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut cpus, mut seen) = (Vec::new(), HashSet::new());
        cpu_list::extend(&mut cpus, text).map_err(|problem| format!("{text:?} {problem}"))?;
        if cpus.iter().any(|&cpu| cpu >= CpuSet::MAX_CPU) {
            return Err(format!("{text:?} names a CPU above {}", CpuSet::MAX_CPU - 1));
        }
        cpus.retain(|&cpu| seen.insert(cpu));
        Ok(Self(cpus))
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&cpu_list::format(&self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_keep_their_order_and_lose_repeats() {
        let cpus: Cpus = "8, 0-2,1".parse().unwrap();
        assert_eq!(cpus.to_string(), "8,0-2");
        assert_eq!(cpus.followed_by(&"2-4".parse().unwrap()).first(5).unwrap().to_string(), "8,0-3");
        for text in ["", "3-1", "a", "1,", "99999"] {
            assert!(text.parse::<Cpus>().is_err(), "{text}");
        }
    }
}
