//! Who the other servers are, which links lead to them, and whom to dial next. Nothing here does I/O or reads a clock.
//!
//! The [`Topology`] decides. Shards tell it of their links' handshakes and ends, and a driver carries out its
//! [`Order`]s. No message touches its lock: shards read the [`Directory`], which it publishes after each change.

mod dial;
mod directory;
mod gateways;
mod leaves;
mod orders;
mod own;
mod refusal;
mod replies;
mod routes;
#[cfg(test)]
mod tests;
mod topology;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, OnceLock, RwLock};
use std::time::Instant;

pub use self::dial::{DialError, DialPlan, DialPurpose};
pub use self::directory::Directory;
pub use self::leaves::LeafKey;
pub use self::orders::Order;
pub use self::own::{Endpoints, LinkKind};
pub use self::refusal::LinkRefusal;
pub use self::replies::RoutedReplies;
pub use self::routes::Lane;
pub use self::topology::Topology;
use crate::config::Links;
use crate::protocol::ServerInfo;

/// What all shards share about other servers.
pub struct Cluster {
    topology: Mutex<Topology>,
    directory: RwLock<Arc<Directory>>,
    /// Counts the directories that have been published.
    version: AtomicU64,
    waker: OnceLock<Box<dyn Fn() + Send + Sync>>,
    pub replies: RoutedReplies,
}

impl Cluster {
    /// Nobody is dialled before [`Topology::start`].
    pub fn new(links: &Links, info: &ServerInfo, now: Instant) -> Self {
        let topology = Topology::new(links, info);
        let directory = RwLock::new(Arc::clone(topology.directory()));
        let (version, waker) = Default::default();
        Self { topology: Mutex::new(topology), directory, version, waker, replies: RoutedReplies::new(now) }
    }

    /// `waker` runs on shards, so it must never wait. It is called when [`Topology::poll_order`] may have news.
    pub fn set_waker(&self, waker: impl Fn() + Send + Sync + 'static) {
        _ = self.waker.set(Box::new(waker));
    }

    pub fn read<T>(&self, read: impl FnOnce(&Topology) -> T) -> T {
        read(&self.topology.lock().expect("a panic aborts"))
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut Topology) -> T) -> T {
        let result = self.drive(change);
        self.waker.get().into_iter().for_each(|wake| wake());
        result
    }

    /// The same for the driver, which needs no waking.
    pub fn drive<T>(&self, change: impl FnOnce(&mut Topology) -> T) -> T {
        let mut topology = self.topology.lock().expect("a panic aborts");
        let result = change(&mut topology);
        if topology.update_directory() {
            *self.directory.write().expect("a panic aborts") = Arc::clone(topology.directory());
            self.version.fetch_add(1, Release);
        }
        result
    }

    pub fn directory(&self) -> Arc<Directory> {
        Arc::clone(&self.directory.read().expect("a panic aborts"))
    }

    /// Changes after the directory has.
    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Acquire)
    }
}
