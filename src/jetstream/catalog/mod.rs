//! What the broker knows of its streams as a whole.
//!
//! The catalog (`state`) decides which streams exist: their names, subjects and reserved space. Local placement says on
//! which shard and in which directory this server keeps each. The registry holds both, and is what others call.
//! They propose a change to it, and wait for the outcome.

pub mod account;
mod claims;
pub mod health;
pub mod lineage;
pub mod listing;
pub mod memory_limit;
mod name_index;
mod placement;
mod proposal;
pub mod registry;
mod reservations;
mod state;
mod unopened;

pub use account::listing::AccountListing;
pub use name_index::{Identity, NameIndex};
pub use proposal::Proposal;
pub use unopened::{Unopened, UnopenedStreams};
