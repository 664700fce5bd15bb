//! Threads, sockets, files and the clock: everything that shards leave to others.
//!
//! One thread accepts connections and assigns them to shards. Each shard has a pinned thread that runs the same turn
//! loop over either io_uring or epoll.

mod clocks;
mod descriptors;
mod epoll;
mod files;
mod helpers;
mod mailbox;
mod net;
mod remote;
mod shard_threads;
mod turn;
mod uring;

pub use clocks::stopwatch;
pub use descriptors::DescriptorBudget;
pub use files::disk::{RealDisk, survive_file_size_limit};
pub use files::workers::Workers;
pub use net::acceptor::{Acceptor, Listener};
pub use net::adopter::Adopter;
pub use net::linker::Linker;
pub use remote::Remote;
pub use shard_threads::{Placement, ShardThreads};

/// Runs `work`, and aborts the process if it panics, so that no thread carries on beside a dead one.
pub(crate) fn or_abort(work: impl FnOnce()) {
    if std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err() {
        std::process::abort();
    }
}

/// Which driver does the I/O.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Uring,
    Epoll,
}
