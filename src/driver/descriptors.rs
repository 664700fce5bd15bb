//! Divides up the limit on open files, so that connections can never take the descriptors that streams, the log or a
//! reload need.
//!
//! If the limit is lowered, it cannot take back what connections already hold. It needs no counting: the kernel hands
//! out the lowest free descriptor, so it is enough to keep connections from the highest numbers.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use rustix::process::{Resource, getrlimit};

/// The descriptors reserved for the store. Half are for the segments that shards keep open, and half for work that is
/// under way.
const STORE_RESERVE_MAX: u64 = 1024;
/// The descriptors reserved for the process. Half are for the log, reloads and OCSP, and monitoring connections may
/// have the other half.
const PROCESS_RESERVE_MAX: u64 = 32;

#[derive(Debug, Clone, Copy)]
pub struct DescriptorBudget {
    limit: u64,
    store_reserve: u64,
    process_reserve: u64,
}

impl DescriptorBudget {
    /// The limit can be changed on a running process, so ask again for each decision.
    pub fn now(has_store: bool) -> Self {
        Self::of(getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX), has_store)
    }

    fn of(limit: u64, has_store: bool) -> Self {
        let store_reserve = if has_store { STORE_RESERVE_MAX.min(limit / 4) } else { 0 };
        Self { limit, store_reserve, process_reserve: PROCESS_RESERVE_MAX.min(limit / 16) }
    }

    /// How many segments all shards together may keep open.
    pub fn open_segments_max(self) -> usize {
        self.store_reserve as usize / 2
    }

    /// For a file of the store's that stays open. Once clients have all their descriptors, the lowest free ones are the
    /// process's, and such a file would keep health checks out.
    pub fn leave_process_reserve(self, file: File) -> File {
        let store_start = self.limit - self.store_reserve;
        if !(store_start - self.process_reserve..store_start).contains(&(file.as_raw_fd() as u64)) {
            return file;
        }
        rustix::io::fcntl_dupfd_cloexec(&file, store_start as RawFd).map_or(file, File::from)
    }

    /// Fails if a client that `listener` accepted now would take a reserved descriptor.
    pub fn check_client_connection(self, listener: impl AsFd) -> io::Result<()> {
        self.check(listener, self.store_reserve + self.process_reserve)
    }

    /// Like `check_client_connection`, but with a little more room, so that health checks are answered while clients
    /// wait.
    pub fn check_monitoring_connection(self, listener: impl AsFd) -> io::Result<()> {
        self.check(listener, self.store_reserve + self.process_reserve / 2)
    }

    fn check(self, listener: impl AsFd, reserve: u64) -> io::Result<()> {
        let lowest_free = rustix::io::fcntl_dupfd_cloexec(listener, 0)?.as_raw_fd() as u64;
        if lowest_free < self.limit - reserve {
            return Ok(());
        }
        let limit = self.limit;
        Err(io::Error::other(format!("too many open files: the limit is {limit}, and {reserve} are reserved")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserves_shrink_with_the_limit() {
        let shares = |limit, has_store| {
            let budget = DescriptorBudget::of(limit, has_store);
            (budget.store_reserve, budget.open_segments_max(), budget.process_reserve)
        };
        assert_eq!(shares(u64::MAX, true), (1024, 512, 32));
        assert_eq!(shares(1024, true), (256, 128, 32));
        assert_eq!(shares(100, true), (25, 12, 6));
        assert_eq!(shares(1024, false), (0, 0, 32));
    }

    #[test]
    fn a_segment_gives_up_a_descriptor_only_if_that_is_reserved_for_the_process() {
        let file = tempfile::tempfile().unwrap();
        let number = file.as_raw_fd();
        let file = DescriptorBudget::of(1 << 30, true).leave_process_reserve(file);
        assert_eq!(file.as_raw_fd(), number);
        let tight = DescriptorBudget { limit: number as u64 + 24, store_reserve: 20, process_reserve: 4 };
        assert!(tight.leave_process_reserve(file).as_raw_fd() >= number + 4);
    }

    #[test]
    fn a_connection_is_refused_only_when_the_lower_descriptors_are_taken() {
        let file = tempfile::tempfile().unwrap();
        assert!(DescriptorBudget::of(1 << 30, true).check_client_connection(&file).is_ok());
        assert!(DescriptorBudget::of(4, true).check_client_connection(&file).is_err());
    }
}
