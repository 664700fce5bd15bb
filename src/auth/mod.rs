//! Who a client or another server is, and what it may do. Nothing here does I/O or reads a clock.
//!
//! [`Logins`] are built from a config and never change. A reload builds others, which share the users that are as they
//! were. No verdict on a subject is cached, so none can outlive the permissions that gave it.

mod attempt;
mod link_rules;
mod listed_user;
mod login;
mod nonce;
mod password;
mod permissions;
mod replies;
mod user;

pub use attempt::{Attempt, Check, Rejection, Verdict};
pub use login::Logins;
pub use permissions::Permissions;
pub use replies::OpenReplies;
pub use user::User;
