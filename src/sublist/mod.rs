//! Who receives a subject.
//!
//! Once a change to the [`Sublist`] has returned, every later [`Resolver::resolve`] on any shard reflects it.
//!
//! The sublist holds the tries that all shards share. Each shard resolves through its own L1, which takes no lock and
//! writes nothing shared, and has a like cache for siblings. On a miss it walks the trie, and takes a large result from
//! L2 instead of building it again.

mod accounts;
pub mod announced;
mod generations;
mod interest;
mod l1;
mod l2;
mod links;
mod lock;
mod matches;
mod resolver;
mod siblings;
mod sizes;
mod tries;

pub use links::{EntryChange, LinkChange};
pub use matches::{Group, LinkTraits, Matches, Member, MemberBudget, Preference, RemoteMembers, Target};
pub use resolver::{Resolver, ResolverStats};
pub use sizes::CacheSizes;
pub use tries::{Sublist, Watchers};
