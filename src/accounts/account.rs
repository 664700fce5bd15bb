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
pub struct ConnectionPermit(Option<Arc<AtomicUsize>>);

impl Account {
    pub fn new(settings: &config::Account, domain: Option<&str>, before: Option<&Self>) -> Self {
        Self {
            name: settings.name.clone(),
            limits: settings.limits,
            mappings: Mappings::new(&settings.mappings, domain),
            message_trace: settings.message_trace.clone(),
            connections: before.map(|before| Arc::clone(&before.connections)).unwrap_or_default(),
        }
    }

    /// `None` at `max_connections`.
    pub fn take_permit(&self) -> Option<ConnectionPermit> {
        let max = self.limits.max_connections.unwrap_or(usize::MAX);
        self.connections.fetch_update(Relaxed, Relaxed, |count| (count < max).then_some(count + 1)).ok()?;
        Some(ConnectionPermit(Some(Arc::clone(&self.connections))))
    }

    /// Takes the permit back if there are more than `max_connections`. Shards that do so at once take no more than that.
    pub fn reclaims(&self, permit: &mut ConnectionPermit) -> bool {
        let max = self.limits.max_connections.unwrap_or(usize::MAX);
        let fewer = |count| (count > max).then(|| count - 1);
        permit.0.take_if(|connections| connections.fetch_update(Relaxed, Relaxed, fewer).is_ok()).is_some()
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.0.as_ref().inspect(|connections| _ = connections.fetch_sub(1, Relaxed));
    }
}
