//! What the broker knows of its streams as a whole: the parts of the registry, and the streams that it could not open.

pub mod account;
pub mod account_config;
mod account_listing;
mod account_purge;
mod claims;
pub mod health;
pub mod lineage;
pub mod listing;
pub mod memory_limit;
mod name_index;
pub mod registry;
mod reservations;
mod unopened;

pub use account_listing::AccountListing;
pub use claims::SubjectClaims;
pub use name_index::{Identity, NameIndex};
pub use reservations::Reservations;
pub use unopened::{Unopened, UnopenedStreams};
