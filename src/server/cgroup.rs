//! The limits that cgroups put on this process. The tightest on its own cgroup or an ancestor counts, in either version.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = "/sys/fs/cgroup";

pub struct Cgroups<Read = fn(&Path) -> Option<String>> {
    /// The text of `/proc/self/cgroup`.
    membership: String,
    read: Read,
}

impl Cgroups {
    pub fn of_this_process() -> Self {
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self { membership, read: |path| fs::read_to_string(path).ok() }
    }
}

impl<Read: Fn(&Path) -> Option<String>> Cgroups<Read> {
    /// How many CPUs' worth of time is allowed, rounded up.
    pub fn quota_cpus(&self) -> Option<usize> {
        let quota_of = |folder: PathBuf| {
            let read = |name| (self.read)(&folder.join(name));
            let text =
                read("cpu.max").or_else(|| Some(read("cpu.cfs_quota_us")? + " " + &read("cpu.cfs_period_us")?))?;
            let mut numbers = text.split_whitespace().map(|word| word.parse::<usize>().ok().filter(|&it| it > 0));
            Some(numbers.next()??.div_ceil(numbers.next()??))
        };
        self.folders("cpu").filter_map(quota_of).min()
    }

    /// A container's limit, or a systemd unit's `MemoryMax=`.
    pub fn memory_bytes_max(&self) -> Option<u64> {
        let limit_of = |folder: PathBuf| {
            let read = |name| (self.read)(&folder.join(name));
            read("memory.max").or_else(|| read("memory.limit_in_bytes"))?.trim().parse().ok()
        };
        self.folders("memory").filter_map(limit_of).min()
    }

    /// The process's cgroup and its ancestors, in version 2's one tree and in version 1's tree of this controller.
    fn folders(&self, controller: &str) -> impl Iterator<Item = PathBuf> {
        let trees = [("", PathBuf::from(ROOT)), (controller, Path::new(ROOT).join(controller))];
        trees.into_iter().flat_map(|(controller, root)| {
            let mut lines = self.membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            let own = lines.find(|(controllers, _)| controllers.split(',').any(|name| name == controller));
            let group = own.map_or("", |(_, group)| group.trim_start_matches('/'));
            Path::new(group).ancestors().map(move |group| root.join(group))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cgroups(membership: &str, files: &[(&str, &str)]) -> Cgroups<impl Fn(&Path) -> Option<String>> {
        let read = |path: &Path| Some(files.iter().find(|(name, _)| Path::new(ROOT).join(name) == path)?.1.into());
        Cgroups { membership: membership.into(), read }
    }

    #[test]
    fn the_tightest_quota_up_the_tree_counts() {
        let unified =
            [("a/b/cpu.max", "max 100000\n"), ("a/cpu.max", "150000 100000\n"), ("free/cpu.max", "max 100000\n")];
        assert_eq!(cgroups("0::/a/b\n", &unified).quota_cpus(), Some(2));
        assert_eq!(cgroups("0::/free\n", &unified).quota_cpus(), None);
        let legacy = [("cpu/cpu.cfs_quota_us", "300000\n"), ("cpu/cpu.cfs_period_us", "100000\n")];
        assert_eq!(cgroups("3:cpuset:/x\n2:cpu,cpuacct:/docker/1\n", &legacy).quota_cpus(), Some(3));
    }

    #[test]
    fn the_tightest_memory_limit_up_the_tree_counts() {
        let unified = [("s/memory.max", "900\n"), ("s/a.service/memory.max", "500\n"), ("s/b/memory.max", "max\n")];
        let limit = |membership| cgroups(membership, &unified).memory_bytes_max();
        assert_eq!([limit("0::/s/a.service\n"), limit("0::/s/b\n"), limit("0::/\n")], [Some(500), Some(900), None]);
        let legacy = [
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/s/a.service/memory.limit_in_bytes", "500\n"),
        ];
        assert_eq!(cgroups("5:cpu:/\n4:memory:/s/a.service\n0::/s\n", &legacy).memory_bytes_max(), Some(500));
    }

    #[test]
    fn a_container_sees_its_limit_at_the_root() {
        assert_eq!(cgroups("0::/docker/1\n", &[("memory.max", "700\n")]).memory_bytes_max(), Some(700));
        assert_eq!(cgroups("", &[("memory/memory.limit_in_bytes", "700\n")]).memory_bytes_max(), Some(700));
    }
}
