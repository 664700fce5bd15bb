//! JetStream's settings for the whole server. A reload changes all of them or none: [`Service::prepare`] refuses whatever
//! can be refused, and [`Service::apply`] cannot fail.

use std::sync::atomic::Ordering;

use super::{Capacity, Service};
use crate::accounts::Accounts;
use crate::config::{Access, AccountJetStream, Config, DEFAULT_SYSTEM_ACCOUNT, JetStream};

/// What a config says of JetStream, apart from its accounts.
#[derive(Default)]
pub struct ServiceConfig {
    /// If JetStream is off, these are the settings that it last had.
    pub(super) settings: JetStream,
    pub(super) is_on: bool,
    pub(super) system_account: String,
    max_payload: usize,
    server_tags: Vec<String>,
}

impl ServiceConfig {
    pub(super) fn new(settings: &JetStream, config: &Config) -> Self {
        Self {
            settings: settings.clone(),
            is_on: true,
            system_account: system_account(&config.access).into(),
            max_payload: config.limits.max_payload,
            server_tags: config.server_tags.clone(),
        }
    }

    pub(super) fn switched_off(settings: &JetStream, config: &Config) -> Self {
        Self { is_on: false, ..Self::new(settings, config) }
    }

    /// Says why a broker cannot start with this config.
    pub fn check(config: &Config, capacity: Capacity) -> Result<(), String> {
        let Some(settings) = &config.jetstream else { return Ok(()) };
        // The disk's free space varies, and must not decide whether a broker that ran yesterday starts today.
        let capacity = Capacity { file_bytes: settings.max_file_store.unwrap_or(u64::MAX), ..capacity };
        check_reservations(&configured_limits(&config.access), capacity, &[])
    }
}

/// The name of the account that never has JetStream.
fn system_account(access: &Access) -> &str {
    access.system_account.as_deref().unwrap_or(DEFAULT_SYSTEM_ACCOUNT)
}

/// The limits that a config's accounts will have once it is in force.
fn configured_limits(access: &Access) -> Vec<AccountJetStream> {
    let ordinary = access.accounts.iter().filter(|account| account.name != system_account(access));
    ordinary.filter_map(|account| account.jetstream).collect()
}

/// An account's limits reserve space, so the `new` limits must fit the capacity together. They may exceed it by as much
/// as the `old` ones did.
fn check_reservations(new: &[AccountJetStream], capacity: Capacity, old: &[AccountJetStream]) -> Result<(), String> {
    let check = |kind: &str, key: &str, limit: fn(&AccountJetStream) -> Option<u64>, bytes_max: u64| {
        let sum = |accounts: &[AccountJetStream]| accounts.iter().filter_map(limit).fold(0, u64::saturating_add);
        match sum(new) {
            bytes if bytes <= bytes_max.max(sum(old)) => Ok(()),
            bytes => Err(format!(
                "insufficient {kind} resources available: the accounts' {key} add up to {bytes} bytes, \
                 and the server's is {bytes_max}"
            )),
        }
    };
    check("memory", "max_mem", |limits| limits.max_memory, capacity.memory_bytes)?;
    check("storage", "max_file", |limits| limits.max_store, capacity.file_bytes)
}

impl Service {
    /// The settings in force or, if a reload has switched JetStream off, those that it last had.
    pub fn last_settings(&self) -> JetStream {
        self.config().settings.clone()
    }

    /// Checks that the config's accounts fit, and changes nothing. The result is for [`Service::apply`].
    pub fn prepare(&self, config: &Config) -> Result<ServiceConfig, String> {
        let Some(settings) = &config.jetstream else {
            return Ok(ServiceConfig::switched_off(&self.config().settings, config));
        };
        let served = self.registry.js_accounts().into_iter().filter(|(_, account)| account.is_served());
        let in_force: Vec<_> = served.map(|(_, account)| account.effective_limits().limits).collect();
        check_reservations(&configured_limits(&config.access), self.capacity_under(settings), &in_force)?;
        Ok(ServiceConfig::new(settings, config))
    }

    /// Puts the settings in force for the server and for every account. The API follows at once, and each stream when
    /// its shard runs `Engine::follow_accounts`.
    pub fn apply(&self, config: ServiceConfig, accounts: &Accounts) {
        self.set_config(config);
        self.update_all_accounts(accounts);
    }

    pub(super) fn set_config(&self, config: ServiceConfig) {
        self.registry.quota.set_capacity(self.capacity_under(&config.settings));
        self.max_payload.store(config.max_payload, Ordering::Relaxed);
        self.registry.set_server_tags(&config.server_tags);
        *self.config.lock().expect("a panic aborts") = config.into();
    }

    fn capacity_under(&self, settings: &JetStream) -> Capacity {
        let Capacity { memory_bytes, file_bytes } = self.registry.quota.capacity();
        Capacity {
            memory_bytes: settings.max_memory_store.unwrap_or(memory_bytes),
            file_bytes: settings.max_file_store.unwrap_or(file_bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_accounts_limits_must_fit_the_servers_unless_they_were_reserved_before() {
        let limits = |bytes| [6, bytes].map(|bytes| AccountJetStream { max_memory: Some(bytes), ..Default::default() });
        let capacity = Capacity { memory_bytes: 10, file_bytes: 0 };
        assert_eq!(check_reservations(&limits(4), capacity, &[]), Ok(()));
        assert!(check_reservations(&limits(5), capacity, &[]).unwrap_err().contains("add up to 11 bytes"));
        assert_eq!(check_reservations(&limits(5), capacity, &limits(5)), Ok(()));
    }
}
