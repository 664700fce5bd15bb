//! An account's limits and mappings, and the count of its connections.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::mappings::Mappings;
use crate::config::{self, AccountLimits, Sampled};

#[derive(Default)]
pub struct Account {
    pub name: String,
    pub limits: AccountLimits,
    pub mappings: Mappings,
    pub message_trace: Option<Sampled>,
    /// On all shards. It outlives reloads.
    connections: Arc<AtomicUsize>,
}

/// Counts one connection against its account until it is dropped.
pub struct AccountSeat(Arc<AtomicUsize>);

impl Account {
    pub(super) fn new(settings: &config::Account, domain: Option<&str>, before: Option<&Self>) -> Self {
        Self {
            name: settings.name.clone(),
            limits: settings.limits,
            mappings: Mappings::new(&settings.mappings, domain),
            message_trace: settings.message_trace.clone(),
            connections: before.map(|before| Arc::clone(&before.connections)).unwrap_or_default(),
        }
    }

    /// `None` at `max_connections`.
    pub fn take_seat(&self) -> Option<AccountSeat> {
        let max = self.limits.max_connections.unwrap_or(usize::MAX);
        self.connections.fetch_update(Relaxed, Relaxed, |count| (count < max).then_some(count + 1)).ok()?;
        Some(AccountSeat(Arc::clone(&self.connections)))
    }
}

impl Drop for AccountSeat {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
