//! A change to the catalog takes effect once it has been agreed on, and whoever proposed it waits without blocking.
//!
//! Changes take effect in the order in which they were proposed. A server that is alone agrees with itself at once.

use std::sync::{Arc, OnceLock};

use crate::jetstream::address::Address;
use crate::jetstream::api::ApiError;

/// Tells the proposer of a change what became of it. A clone tells the same.
#[derive(Clone, Default)]
pub struct Proposal(Arc<OnceLock<Result<Address, ApiError>>>);

impl Proposal {
    /// The stream that the change was about, or why the catalog refused the change. `None` until that is decided.
    pub fn outcome(&self) -> Option<Result<Address, ApiError>> {
        self.0.get().cloned()
    }

    pub fn decide(&self, outcome: Result<Address, ApiError>) {
        assert!(self.0.set(outcome).is_ok(), "a proposal is decided once");
    }
}
