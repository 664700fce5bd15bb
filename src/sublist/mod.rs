//! Who receives a subject.
//!
//! Once a change to the [`Router`] has returned, every later [`Resolver::resolve`] on any shard reflects it.
//!
//! The router holds the tries that all shards share. Each shard resolves through its own L1, which takes no lock and
//! writes nothing shared; on a miss it walks the trie, and takes a large result from L2 instead of building it again.

mod accounts;
mod generations;
mod import_target;
mod interest;
mod l1;
mod l2;
mod lock;
mod matches;
mod resolver;
mod router;
mod sizes;

pub use import_target::Crossing;
pub use matches::{Budget, Group, Member, Route, Target};
pub use resolver::{Resolver, ResolverStats};
pub use router::{Router, Watchers};
pub use sizes::CacheSizes;
