//! Who a client is, and what it may do. Nothing here does I/O or reads a clock.

mod policy;

pub use policy::{Policy, User};
