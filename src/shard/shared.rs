//! What all the shards of one broker have in common, and the part of it that a reload replaces.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Instant;

use jiff::Timestamp;

use super::observe::events::EventSink;
use super::reload::Update;
use crate::accounts::{AccountTable, Accounts};
use crate::auth::Logins;
use crate::base::ids::AccountId;
use crate::cluster::Cluster;
use crate::config::Config;
use crate::jetstream::{Capacity, Opened, Service};
use crate::protocol::ServerInfo;
use crate::rings::{RingLimits, Rings};
use crate::sublist::Sublist;
use crate::transport::Transports;

pub struct Shared {
    settings: Mutex<Arc<Settings>>,
    /// No running shard takes this lock: each has its own copy of the table.
    accounts: Mutex<Accounts>,
    pub(crate) system_account: Option<AccountId>,
    /// One moment, by both clocks.
    started: (Instant, Timestamp),
    /// Set before the first connection arrives.
    pub(crate) websocket_port: OnceLock<u16>,
    pub(crate) sublist: Arc<Sublist>,
    pub(crate) rings: Arc<Rings>,
    pub(crate) cluster: Cluster,
    pub(crate) event_sink: EventSink,
    /// Set once every shard has an engine for it. It stays when a reload switches JetStream off.
    pub(crate) jetstream: OnceLock<Arc<Service>>,
}

/// The settings in force. Each shard has its own reference, and reads them without a lock.
pub(crate) struct Settings {
    pub config: Config,
    pub info: ServerInfo,
    pub logins: Logins,
    pub transports: Transports,
}

impl Shared {
    pub fn new(config: &Config, info: ServerInfo, shards: usize, rings: RingLimits) -> Arc<Self> {
        Self::with_streams((config, info, Transports::default()), shards, rings, None)
    }

    /// JetStream is on if the config says so and there is a `store`.
    pub(crate) fn with_streams(
        (config, info, transports): (&Config, ServerInfo, Transports),
        shards: usize,
        rings: RingLimits,
        store: Option<(Opened, Capacity)>,
    ) -> Arc<Self> {
        let sublist = Arc::new(Sublist::with_caches(shards, config.runtime.tuning.caches()));
        let rings = Arc::new(Rings::new(shards, rings));
        if config.links.has_any() {
            sublist.start_announcing();
        }
        let cluster = Cluster::new(&config.links, &info, Instant::now());
        let accounts = Accounts::new(config, Arc::clone(&sublist));
        let logins = Logins::new(config, &sublist, None);
        let jetstream = config.jetstream.as_ref().zip(store).map(|(settings, (opened, capacity))| {
            let network = (Arc::clone(&sublist), Arc::clone(&rings));
            Service::new((settings, config, &accounts), info.server_name.clone(), network, capacity, opened)
        });
        let settings = Mutex::new(Arc::new(Settings { config: config.clone(), info, logins, transports }));
        Arc::new(Self {
            settings,
            system_account: accounts.table().system_account(),
            accounts: Mutex::new(accounts),
            started: (Instant::now(), Timestamp::now()),
            websocket_port: OnceLock::new(),
            sublist,
            rings,
            cluster,
            event_sink: EventSink::default(),
            jetstream: jetstream.map(OnceLock::from).unwrap_or_default(),
        })
    }

    /// The time of day, for reports.
    pub(crate) fn time_of(&self, at: Instant) -> Timestamp {
        let (instant, time) = self.started;
        time.saturating_add(at.saturating_duration_since(instant)).unwrap_or(time)
    }

    pub(crate) fn settings(&self) -> Arc<Settings> {
        Arc::clone(&self.settings.lock().expect("a panic aborts"))
    }

    fn lock_accounts(&self) -> MutexGuard<'_, Accounts> {
        self.accounts.lock().expect("a panic aborts")
    }

    /// A copy of the accounts, for a shard that is starting.
    pub(super) fn account_table(&self) -> AccountTable {
        self.lock_accounts().table().clone()
    }

    /// Reads the accounts in force. It takes a lock, so it is not for a shard to call.
    pub(crate) fn read_accounts<T>(&self, read: impl FnOnce(&Accounts) -> T) -> T {
        read(&self.lock_accounts())
    }

    /// Adds, replaces or removes accounts. Every shard must be given the update, and the updates in their order.
    #[cfg_attr(
        not(test),
        expect(dead_code, reason = "a reload is the only source of accounts, and it calls `install`")
    )]
    pub(crate) fn change_accounts(&self, change: impl FnOnce(&mut Accounts)) -> Update {
        let mut accounts = self.lock_accounts();
        change(&mut accounts);
        let changes = accounts.take_changes();
        if let Some(service) = self.jetstream.get() {
            service.update_accounts(&accounts, &changes);
        }
        Update { settings: None, have_login_rules_changed: false, accounts: changes }
    }

    /// Replaces the settings and the accounts, or changes nothing and says why. Every shard must be given the update
    /// before this is called again.
    pub(crate) fn install(&self, config: &Config, info: ServerInfo, transports: Transports) -> Result<Update, String> {
        let jetstream = self.jetstream.get();
        let mut accounts = self.lock_accounts();
        let service_config = jetstream.map(|service| service.prepare(config)).transpose()?;
        if config.links.has_any() {
            self.sublist.start_announcing();
        }
        accounts.configure(config);
        let before = self.settings();
        let logins = Logins::new(config, &self.sublist, Some(&before.logins));
        let have_login_rules_changed = !logins.has_the_rules_of(&before.logins);
        let settings = Arc::new(Settings { config: config.clone(), info, logins, transports });
        if let Some((service, service_config)) = jetstream.zip(service_config) {
            service.apply(service_config, &accounts);
        }
        *self.settings.lock().expect("a panic aborts") = Arc::clone(&settings);
        Ok(Update { settings: Some(settings), have_login_rules_changed, accounts: accounts.take_changes() })
    }
}
