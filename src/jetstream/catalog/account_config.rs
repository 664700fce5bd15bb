//! Which accounts have JetStream, and how much of it. A reload changes all of that or none: whatever can be refused is
//! refused while a [`AccountConfig`] is drawn up, and putting one into force cannot fail.

use std::sync::atomic::Ordering;

use hashbrown::{HashMap, HashSet};
use tracing::{info, warn};

use super::account::EffectiveLimits;
use crate::base::ids::ShardId;
use crate::config::{
    Access, Account, AccountJetStream, Config, DEFAULT_SYSTEM_ACCOUNT, ExportKind, GLOBAL_ACCOUNT, JetStream,
};
use crate::jetstream::address::{Address, CommandKind};
use crate::jetstream::api::Endpoint;
use crate::jetstream::outbound_import::OutboundImport;
use crate::jetstream::{Capacity, Service};
use crate::subject::filter_matches;

/// What one config says of JetStream.
#[derive(Default)]
pub struct AccountConfig {
    /// The last that were given, if JetStream is now off.
    pub(in crate::jetstream) settings: JetStream,
    pub(in crate::jetstream) is_on: bool,
    pub(in crate::jetstream) system_account: String,
    /// The accounts that have JetStream.
    served: HashMap<String, AccountJetStream>,
    /// Those in which the API answers, if only to say that they have no JetStream. In the config's order.
    answered: Vec<String>,
    outbound_imports: HashMap<String, Vec<OutboundImport>>,
    max_payload: usize,
    server_tags: Vec<String>,
}

impl AccountConfig {
    /// `$G` has JetStream while it is the only ordinary account. If it `keeps_global`, it has it in any case.
    pub(in crate::jetstream) fn new(settings: &JetStream, access: &Access, keeps_global: bool) -> Self {
        let system_account = access.system_account.clone().unwrap_or_else(|| DEFAULT_SYSTEM_ACCOUNT.into());
        let ordinary = || access.accounts.iter().filter(|account| account.name != system_account);
        let serves_global = keeps_global || ordinary().all(|account| account.name == GLOBAL_ACCOUNT);
        let limits_of = |Account { name, jetstream, .. }: &Account| {
            let limits = jetstream.or((serves_global && name == GLOBAL_ACCOUNT).then(AccountJetStream::default))?;
            Some((name.clone(), limits))
        };
        let served: HashMap<_, _> = ordinary().filter_map(limits_of).collect();
        let answered = access.accounts.iter().filter(|it| served.contains_key(&it.name) || !borrows_the_api(it));
        let answered = answered.map(|account| account.name.clone()).collect();
        let mut outbound_imports = HashMap::<_, Vec<_>>::new();
        OutboundImport::all(access)
            .for_each(|(account, outbound)| outbound_imports.entry(account.into()).or_default().push(outbound));
        Self {
            settings: settings.clone(),
            is_on: true,
            system_account,
            served,
            answered,
            outbound_imports,
            ..Self::default()
        }
    }

    pub(in crate::jetstream) fn switched_off(settings: &JetStream) -> Self {
        Self { settings: settings.clone(), ..Self::default() }
    }

    /// Adds what JetStream needs from outside its own block.
    pub(in crate::jetstream) fn with_server_settings(self, config: &Config) -> Self {
        Self { max_payload: config.limits.max_payload, server_tags: config.server_tags.clone(), ..self }
    }

    /// Says why a broker cannot start with this config.
    pub fn check(config: &Config, capacity: Capacity) -> Result<(), String> {
        let Some(settings) = &config.jetstream else { return Ok(()) };
        // The disk's free space varies, and must not decide whether a broker that ran yesterday starts today.
        let capacity = Capacity { file_bytes: settings.max_file_store.unwrap_or(u64::MAX), ..capacity };
        Self::new(settings, &config.access, false).check_promises(capacity, &Self::default())
    }

    /// The accounts' limits are promises, so together they must fit. What was promised `before` may stay.
    fn check_promises(&self, capacity: Capacity, before: &Self) -> Result<(), String> {
        let check = |kind: &str, key: &str, limit: fn(&AccountJetStream) -> Option<u64>, bytes_max: u64| {
            let sum =
                |account_config: &Self| account_config.served.values().filter_map(limit).fold(0, u64::saturating_add);
            match sum(self) {
                bytes if bytes <= bytes_max.max(sum(before)) => Ok(()),
                bytes => Err(format!(
                    "insufficient {kind} resources available: the accounts' {key} add up to {bytes} bytes, \
                     and the server's is {bytes_max}"
                )),
            }
        };
        check("memory", "max_mem", |limits| limits.max_memory, capacity.memory_bytes)?;
        check("storage", "max_file", |limits| limits.max_store, capacity.file_bytes)
    }
}

/// Whether another account's API answers under the usual subjects in this one.
fn borrows_the_api(account: &Account) -> bool {
    let mut services = account.imports.iter().filter(|import| import.kind == ExportKind::Service);
    services.any(|import| filter_matches(import.local_subject.as_bytes(), b"$JS.API.INFO"))
}

fn check_change(old: &JetStream, new: &JetStream) -> Result<(), String> {
    let fixed = [
        ("store_dir", old.store_dir != new.store_dir),
        ("domain", old.domain != new.domain),
        ("sync_interval", old.sync_interval != new.sync_interval),
        ("strict", old.strict != new.strict),
        ("cache_size", old.cache_size != new.cache_size),
        ("max_memory_stream_bytes", old.max_memory_stream_bytes != new.max_memory_stream_bytes),
        ("max_file_stream_bytes", old.max_file_stream_bytes != new.max_file_stream_bytes),
        ("max_dedup_pending", old.max_dedup_pending != new.max_dedup_pending),
    ];
    if let Some((key, _)) = fixed.into_iter().find(|(_, has_changed)| *has_changed) {
        return Err(format!("config reload not supported for jetstream {key}"));
    }
    let grows = |key: &str, old: Option<u64>, new: Option<u64>| match (old, new) {
        _ if old == new => Ok(()),
        (Some(old), Some(new)) if new > old => Ok(()),
        (Some(_), Some(_)) => Err(format!("config reload not supported for decreasing jetstream {key}")),
        _ => Err(format!("config reload not supported for setting or removing jetstream {key}")),
    };
    grows("max_memory_store", old.max_memory_store, new.max_memory_store)?;
    grows("max_file_store", old.max_file_store, new.max_file_store)
}

impl Service {
    /// Changes nothing. The result goes to [`Service::apply`], before this is called again.
    pub fn prepare(&self, config: &Config) -> Result<AccountConfig, String> {
        let old = self.account_config();
        let Some(settings) = &config.jetstream else {
            return Ok(AccountConfig::switched_off(&old.settings));
        };
        check_change(&old.settings, settings)?;
        let new = AccountConfig::new(settings, &config.access, old.served.contains_key(GLOBAL_ACCOUNT));
        new.check_promises(self.capacity_under(settings), &old)?;
        Ok(new.with_server_settings(config))
    }

    fn capacity_under(&self, settings: &JetStream) -> Capacity {
        let Capacity { memory_bytes, file_bytes } = self.registry.quota.capacity();
        Capacity {
            memory_bytes: settings.max_memory_store.unwrap_or(memory_bytes),
            file_bytes: settings.max_file_store.unwrap_or(file_bytes),
        }
    }

    /// The API follows at once, and streams as their shards run `Engine::follow_accounts`.
    pub fn apply(&self, new: AccountConfig) {
        let old = self.account_config();
        self.registry.quota.set_capacity(self.capacity_under(&new.settings));
        self.max_payload.store(new.max_payload, Ordering::Relaxed);
        self.registry.set_server_tags(&new.server_tags);
        for name in old.served.keys().filter(|name| !new.served.contains_key(*name)) {
            let account = self.enrol(name);
            self.registry.js_account(account).set_effective_limits(None);
            if let streams @ 1.. = self.registry.review(account) {
                warn!("Account {name:?} has lost JetStream; its streams ({streams}) are kept until it has it again");
            }
        }
        for (name, &limits) in new.answered.iter().filter_map(|name| new.served.get_key_value(name)) {
            let account = self.enrol(name);
            let js_account = self.registry.js_account(account);
            let has_other_outbound_imports =
                js_account.set_outbound_imports(new.outbound_imports.get(name).map_or(&[], Vec::as_slice));
            let has_returned = js_account.set_effective_limits(Some(EffectiveLimits::new(&new.settings, limits)));
            let streams = if has_returned || has_other_outbound_imports { self.registry.review(account) } else { 0 };
            if has_returned && streams > 0 {
                info!("Account {name:?} has JetStream again, and its streams ({streams}) are back");
            }
        }
        for (these, others, is_on) in [(&old.answered, &new.answered, false), (&new.answered, &old.answered, true)] {
            let others: HashSet<_> = others.iter().collect();
            for name in these.iter().filter(|name| !others.contains(name)) {
                let api = Address { account: self.enrol(name), ..Address::of_api(ShardId(0)) };
                Endpoint::ALL.iter().for_each(|endpoint| self.listen(endpoint.filter, api, CommandKind::Api, is_on));
            }
        }
        *self.account_config.lock().expect("a panic aborts") = new.into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(accounts: &[(&str, Option<u64>)]) -> Access {
        let account = |&(name, max_memory): &(&str, Option<u64>)| Account {
            jetstream: max_memory.map(|_| AccountJetStream { max_memory, ..AccountJetStream::default() }),
            ..Account::named(name)
        };
        let mut access = Access::default();
        access.accounts.extend(accounts.iter().map(account));
        access
    }

    fn served(access: &Access, keeps_global: bool) -> Vec<String> {
        let mut names: Vec<_> =
            AccountConfig::new(&JetStream::default(), access, keeps_global).served.into_keys().collect();
        names.sort();
        names
    }

    #[test]
    fn the_global_account_is_served_while_it_is_alone_and_the_system_account_never() {
        assert_eq!(served(&access(&[]), false), ["$G"]);
        assert_eq!(served(&access(&[("A", Some(1)), ("B", None)]), false), ["A"]);
        assert_eq!(served(&access(&[("A", Some(1))]), true), ["$G", "A"]);
        let mut own_system = Access { system_account: Some("S".into()), ..access(&[("S", Some(1))]) };
        own_system.accounts.retain(|account| account.name != DEFAULT_SYSTEM_ACCOUNT);
        assert_eq!(served(&own_system, false), ["$G"]);
    }

    #[test]
    fn the_accounts_limits_must_fit_the_servers_unless_they_were_promised_before() {
        let account_config =
            |bytes| AccountConfig::new(&JetStream::default(), &access(&[("A", Some(6)), ("B", bytes)]), false);
        let (capacity, nothing) = (Capacity { memory_bytes: 10, file_bytes: 0 }, AccountConfig::default());
        assert_eq!(account_config(Some(4)).check_promises(capacity, &nothing), Ok(()));
        assert!(account_config(Some(5)).check_promises(capacity, &nothing).unwrap_err().contains("add up to 11 bytes"));
        assert_eq!(account_config(Some(5)).check_promises(capacity, &account_config(Some(5))), Ok(()));
    }

    #[test]
    fn the_servers_limits_may_only_grow() {
        let change = |old, new| {
            let [old, new] = [old, new].map(|max_file_store| JetStream { max_file_store, ..JetStream::default() });
            check_change(&old, &new).is_ok()
        };
        assert!(change(Some(1), Some(2)) && change(None, None));
        assert!(!change(Some(2), Some(1)) && !change(None, Some(1)) && !change(Some(1), None));
    }
}
