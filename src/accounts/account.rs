//! An account's limits and mappings, and the count of its connections.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::mappings::Mappings;
use crate::base::permits::{ConnectionPermit, ConnectionPermits};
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
    connections: ConnectionPermits,
    /// Those on other servers, as the system account last heard. It is shared in the same way.
    connections_elsewhere: Arc<AtomicUsize>,
}

impl Account {
    /// `domain` is the JetStream domain, for which every account has mappings.
    pub(super) fn new(config: &config::Account, domain: Option<&str>, before: Option<&Self>) -> Self {
        Self {
            name: config.name.clone(),
            limits: config.limits,
            mappings: Mappings::new(&config.mappings, domain),
            message_trace: config.message_trace.clone(),
            exists: true,
            connections: before.map(|before| before.connections.clone()).unwrap_or_default(),
            connections_elsewhere: before.map(|before| Arc::clone(&before.connections_elsewhere)).unwrap_or_default(),
        }
    }

    /// Stands in the table for a name that has an id and no account.
    pub(super) fn absent(name: &str, before: Option<&Self>) -> Self {
        Self { exists: false, ..Self::new(&config::Account::named(name), None, before) }
    }

    pub fn set_connections_elsewhere(&self, count: usize) {
        self.connections_elsewhere.store(count, Relaxed);
    }

    /// Returns `None` if the account has `max_connections` already, on all servers together.
    pub fn take_permit(&self) -> Option<ConnectionPermit> {
        let max = self.limits.max_connections.unwrap_or(usize::MAX);
        self.connections.take(max.saturating_sub(self.connections_elsewhere.load(Relaxed)))
    }

    /// Revokes the permit if the account has more than `max_connections`, and returns whether it did.
    pub fn revoke_if_excess(&self, permit: &mut ConnectionPermit) -> bool {
        permit.revoke_if_beyond(self.limits.max_connections.unwrap_or(usize::MAX))
    }
}
