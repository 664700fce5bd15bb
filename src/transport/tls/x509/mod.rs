//! X.509 certificates: reading them, verifying their chains, and finding the names in them.

pub mod authorities;
pub mod der;
pub mod identity;
pub mod names;
mod normalized;
pub mod pem;
mod policies;
