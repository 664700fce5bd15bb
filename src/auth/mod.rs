//! Who a client is, and what it may do. Nothing here does I/O or reads a clock.
//!
//! A [`Policy`] is built from a config and never changes: a reload builds another. No verdict on a subject is cached,
//! so none can outlive the policy that gave it.

mod login;
mod password;
mod permissions;
mod policy;
mod replies;

pub use crate::accounts::account::ConnectionPermit;
pub use crate::accounts::imports::{Import, ServiceImport};
pub use crate::accounts::mappings::Mapped;
pub use login::{Attempt, Check, Rejection, Verdict};
pub use permissions::Permissions;
pub use policy::{Policy, User};
pub use replies::OpenReplies;
