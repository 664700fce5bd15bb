//! What the broker knows of its streams as a whole: the parts of the registry, and the streams that it could not open.

mod account_listing;
mod account_purge;
mod claims;
mod name_index;
mod reservations;
mod unopened;

pub use account_listing::AccountListing;
pub use claims::SubjectClaims;
pub use name_index::{Identity, NameIndex};
pub use reservations::Reservations;
pub use unopened::{Unopened, UnopenedStreams};
