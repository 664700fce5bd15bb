//! An account's limits and mappings, and the count of its connections.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::mappings::Mappings;
use crate::config::{self, AccountLimits, SampledReports};

/// One version of an account. It never changes: a new version takes its place.
pub struct Account {
    pub name: String,
    pub limits: AccountLimits,
    pub mappings: Mappings,
    pub message_trace: Option<SampledReports>,
    /// False for an account that has been removed, or that only the store or an import has named.
    pub exists: bool,
    /// Counts the connections on all shards. All versions of the account share it.
    connections: Arc<AtomicUsize>,
}

/// Counts one connection against its account's `max_connections`, until it is dropped.
pub struct ConnectionPermit(Option<Arc<AtomicUsize>>);

impl Account {
    /// `domain` is the JetStream domain, for which every account has mappings.
    pub(super) fn new(config: &config::Account, domain: Option<&str>, before: Option<&Self>) -> Self {
        Self {
            name: config.name.clone(),
            limits: config.limits,
            mappings: Mappings::new(&config.mappings, domain),
            message_trace: config.message_trace.clone(),
            exists: true,
            connections: before.map(|before| Arc::clone(&before.connections)).unwrap_or_default(),
        }
    }

    /// Stands in the table for a name that has an id and no account.
    pub(super) fn absent(name: &str, before: Option<&Self>) -> Self {
        Self { exists: false, ..Self::new(&config::Account::named(name), None, before) }
    }

    /// Returns `None` if the account has `max_connections` already.
    pub fn take_permit(&self) -> Option<ConnectionPermit> {
        let max = self.limits.max_connections.unwrap_or(usize::MAX);
        self.connections.fetch_update(Relaxed, Relaxed, |count| (count < max).then_some(count + 1)).ok()?;
        Some(ConnectionPermit(Some(Arc::clone(&self.connections))))
    }

    /// Revokes the permit if the account has more than `max_connections`, and returns whether it did. Shards that do
    /// this at the same time revoke no more than the excess between them.
    pub fn revoke_if_excess(&self, permit: &mut ConnectionPermit) -> bool {
        let max = self.limits.max_connections.unwrap_or(usize::MAX);
        let fewer = |count| (count > max).then(|| count - 1);
        permit.0.take_if(|connections| connections.fetch_update(Relaxed, Relaxed, fewer).is_ok()).is_some()
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        if let Some(connections) = &self.0 {
            connections.fetch_sub(1, Relaxed);
        }
    }
}
