//! Keeps JetStream in step with the table of accounts: which accounts have it, with what limits and exports, and in which
//! ones the API answers. A change to some accounts touches no other.

use tracing::{info, warn};

use super::EffectiveLimits;
use crate::accounts::{AccountChanges, Accounts};
use crate::base::ids::{AccountId, ShardId};
use crate::config::{Account, AccountJetStream, ExportKind, GLOBAL_ACCOUNT};
use crate::jetstream::address::{Address, CommandKind};
use crate::jetstream::api::Endpoint;
use crate::jetstream::outbound_import::OutboundImport;
use crate::jetstream::{Service, ServiceConfig};
use crate::subject::filter_matches;

impl Service {
    /// Call after each change to `accounts`. The API follows at once, and each stream when its shard runs
    /// `Engine::follow_accounts`.
    pub fn update_accounts(&self, accounts: &Accounts, changes: &AccountChanges) {
        let config = self.config();
        // The removal of another account may leave `$G` alone, which gives it JetStream.
        for id in changes.affected().chain([AccountId::GLOBAL]) {
            self.update_account(&config, accounts, id);
        }
    }

    /// Call when the server's settings have changed, since every account's limits depend on them.
    pub(in crate::jetstream) fn update_all_accounts(&self, accounts: &Accounts) {
        let (config, before) = (self.config(), self.api_accounts.lock().expect("a panic aborts").clone());
        let removed = before.into_iter().filter(|&id| accounts.config_of(id).is_none());
        // Those that lose JetStream go first, so that their streams' space is never reserved beside that of new ones.
        let mut kept = accounts.list();
        kept.sort_by_key(|(_, account)| account.jetstream.is_some());
        for id in removed.chain(kept.into_iter().map(|(id, _)| id)) {
            self.update_account(&config, accounts, id);
        }
    }

    fn update_account(&self, config: &ServiceConfig, accounts: &Accounts, id: AccountId) {
        let mut api_accounts = self.api_accounts.lock().expect("a panic aborts");
        let had_api = api_accounts.contains(&id);
        let had_jetstream = had_api && self.registry.js_account(id).is_served();
        let account = accounts.config_of(id).filter(|_| config.is_on);
        let limits = account.and_then(|account| limits_of(account, had_jetstream, accounts, &config.system_account));
        // The API also answers in an account without JetStream, to say so.
        let has_api = limits.is_some() || account.is_some_and(|account| !imports_the_api(account));
        if has_api {
            self.registry.enrol(id, accounts.table().name_of(id));
        }
        match limits {
            Some(limits) => self.enable(id, EffectiveLimits::new(&config.settings, limits), accounts),
            None if had_jetstream => self.disable(id),
            None => {}
        }
        if has_api != had_api {
            let api = Address { account: id, ..Address::of_api(ShardId(0)) };
            Endpoint::ALL.iter().for_each(|endpoint| self.listen(endpoint.filter, api, CommandKind::Api, has_api));
            _ = if has_api { api_accounts.insert(id) } else { api_accounts.remove(&id) };
        }
    }

    fn enable(&self, id: AccountId, limits: EffectiveLimits, accounts: &Accounts) {
        let account = self.registry.js_account(id);
        let imports = accounts.imports_leaving(id).into_iter();
        let imports: Vec<_> = imports.map(|(importer, import)| OutboundImport::new(importer, import)).collect();
        let have_imports_changed = account.set_outbound_imports(&imports);
        let has_returned = account.set_effective_limits(Some(limits));
        let streams = if has_returned || have_imports_changed { self.registry.review(id) } else { 0 };
        if has_returned && streams > 0 {
            info!("Account {:?} has JetStream again, and its streams ({streams}) are back", account.name);
        }
    }

    fn disable(&self, id: AccountId) {
        let account = self.registry.js_account(id);
        account.set_effective_limits(None);
        if let streams @ 1.. = self.registry.review(id) {
            let name = &account.name;
            warn!("Account {name:?} has lost JetStream; its streams ({streams}) are kept until it has it again");
        }
    }
}

/// Returns `None` if the account has no JetStream, as the system account never has. `$G` gets it without asking if there
/// is no other ordinary account, and then keeps it.
fn limits_of(account: &Account, had_jetstream: bool, accounts: &Accounts, system: &str) -> Option<AccountJetStream> {
    let is_alone = || accounts.iter().all(|(_, other)| other.name == GLOBAL_ACCOUNT || other.name == system);
    let has_it_by_default = account.name == GLOBAL_ACCOUNT && (had_jetstream || is_alone());
    account.jetstream.or(has_it_by_default.then(AccountJetStream::default)).filter(|_| account.name != system)
}

/// Whether another account's API answers under the usual subjects in this one.
fn imports_the_api(account: &Account) -> bool {
    let mut services = account.imports.iter().filter(|import| import.kind == ExportKind::Service);
    services.any(|import| filter_matches(import.local_subject.as_bytes(), b"$JS.API.INFO"))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::config::{Config, read_in_memory};
    use crate::jetstream::catalog::account::JetStreamAccount;
    use crate::jetstream::{Capacity, Opened};
    use crate::protocol::ServerInfo;
    use crate::rings::RingLimits;
    use crate::shard::Shared;
    use crate::sim::disk::{Image, SimDisk};
    use crate::sublist::Resolver;
    use crate::transport::Transports;

    const EXPORTER: &str = "accounts { E: {jetstream: enabled, exports: [{stream: news}]} }";

    fn config(text: &str) -> Config {
        read_in_memory(format!("jetstream {{}}\n{text}").as_bytes()).unwrap()
    }

    struct Broker(Arc<Shared>);

    impl Broker {
        fn new(config: &Config) -> Self {
            let opened = Opened::read(&SimDisk::new(Image::blank(), 0), 1).unwrap();
            let store = (opened, Capacity { memory_bytes: 1 << 20, file_bytes: 1 << 20 });
            let settings = (config, ServerInfo::default(), Transports::default());
            Self(Shared::with_streams(settings, 1, RingLimits::for_max_pending(1 << 20), Some(store)))
        }

        fn insert(&self, name: &str, text: &str) {
            let account = config(text).access.accounts.into_iter().find(|account| account.name == name).unwrap();
            self.0.change_accounts(|accounts| accounts.insert([&account]));
        }

        fn remove(&self, name: &str) {
            self.0.change_accounts(|accounts| accounts.remove(self.0.sublist.account_id(name)));
        }

        fn served(&self) -> Vec<Arc<JetStreamAccount>> {
            let accounts = self.0.jetstream.get().unwrap().registry.js_accounts().into_iter();
            accounts.map(|(_, account)| account).filter(|account| account.is_served()).collect()
        }

        fn served_names(&self) -> Vec<String> {
            self.served().iter().map(|account| account.name.to_string()).collect()
        }

        fn has_api(&self, name: &str) -> bool {
            let mut resolver = Resolver::new(ShardId(0), Arc::clone(&self.0.sublist));
            !resolver.resolve(self.0.sublist.account_id(name), b"$JS.API.INFO").plain().is_empty()
        }
    }

    #[test]
    fn an_account_that_is_added_replaced_and_removed_gets_and_loses_jetstream() {
        let broker = Broker::new(&config(EXPORTER));
        for streams_max in [1, 2] {
            broker.insert("A", &format!("accounts {{ A: {{jetstream: {{max_streams: {streams_max}}}}} }}"));
            assert_eq!(broker.served_names(), ["E", "A"]);
            assert_eq!(broker.served()[1].effective_limits().streams_max(), Some(streams_max));
            assert!(broker.has_api("A"));
        }
        broker.insert("A", "accounts { A: {} }");
        assert_eq!(broker.served_names(), ["E"]);
        assert!(broker.has_api("A"));
        broker.remove("A");
        assert!(!broker.has_api("A") && broker.has_api("E"));
    }

    #[test]
    fn an_exporter_learns_of_an_importer_that_comes_and_goes() {
        let broker = Broker::new(&config(EXPORTER));
        let exporter = broker.served().remove(0);
        broker.insert(
            "I",
            "accounts { E: {exports: [{stream: news}]}, I: {imports: [{stream: {account: E, subject: news}}]} }",
        );
        let import = OutboundImport::Stream { filter: "news".into(), importer: "I".into(), rename: None };
        assert_eq!(*exporter.outbound_imports(), [import]);
        broker.remove("I");
        assert!(exporter.outbound_imports().is_empty());
    }

    #[test]
    fn a_change_leaves_the_other_accounts_as_they_are() {
        let broker = Broker::new(&config(EXPORTER));
        let imports = broker.served()[0].outbound_imports();
        broker.insert("A", "accounts { A: {jetstream: enabled} }");
        assert!(Arc::ptr_eq(&imports, &broker.served()[0].outbound_imports()));
    }

    #[test]
    fn the_global_account_gets_jetstream_once_it_is_alone_and_the_system_account_never() {
        let broker = Broker::new(&config("accounts { A: {}, S: {} }, system_account: S"));
        broker.insert("S", "accounts { S: {jetstream: enabled} }");
        assert!(broker.served().is_empty());
        broker.remove("A");
        assert_eq!(broker.served_names(), ["$G"]);
        broker.insert("A", "accounts { A: {jetstream: enabled} }");
        assert_eq!(broker.served_names(), ["$G", "A"]);
    }
}
