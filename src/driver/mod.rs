//! Threads, sockets and the clock: everything that shards leave to others.
//!
//! One thread accepts connections and deals them out. Each shard has a pinned thread that runs the same turn loop over
//! either io_uring or epoll.

mod acceptor;
mod census;
mod epoll;
mod fleet;
mod mailbox;
mod reads;
mod sends;
mod socket;
mod turn;
mod uring;

pub use acceptor::Acceptor;
pub use fleet::{Fleet, Placement};

/// Which driver does the I/O.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Uring,
    Epoll,
}
