//! What all shards' streams have in common, and how they are brought back from the disk.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use tracing::{info, warn};

use super::address::{Address, CommandKind};
use super::api::{PersistMode, StreamConfig};
use super::catalog::memory_limit::MemoryLimit;
use super::catalog::registry::Registry;
use super::catalog::{NameIndex, Unopened, UnopenedStreams};
use super::host::BatchUsage;
use super::stream::{EffectObserver, RecoveredStream, Stream};
use super::{Capacity, ServiceConfig};
use crate::accounts::Accounts;
use crate::base::ids::AccountId;
use crate::base::time::{Nanos, SECOND};
use crate::config::{self, Config, GLOBAL_ACCOUNT, SyncInterval};
use crate::rings::Rings;
use crate::store::{self, Disk, Durability, Folder, RootError};
use crate::sublist::Sublist;

/// How often a stream with `persist_mode: async` is synced, on a server that otherwise syncs before every ack.
const ASYNC_SYNC_INTERVAL: Nanos = SECOND;
/// Deliveries that one shard may have on their way to connections, if `max_pending` allows.
const DELIVERY_WINDOW_BYTES_MAX: usize = 4 << 20;

pub struct Service {
    /// The settings at start-up. What a reload may change is read from `config`, or from an account's effective limits.
    pub(super) settings: config::JetStream,
    pub(super) config: Mutex<Arc<ServiceConfig>>,
    /// The accounts in which the API is subscribed. They include all that have JetStream.
    pub(super) api_accounts: Mutex<BTreeSet<AccountId>>,
    pub(super) directory: PathBuf,
    pub(super) unopened: UnopenedStreams,
    pub(super) server_name: String,
    /// A copy of the limit in `config`, for readers on the message path, which take no lock.
    pub(super) max_payload: AtomicUsize,
    /// A batch of direct gets ends here, so that it cannot make a slow consumer of whoever asked for it.
    pub(super) batch_bytes_enough: usize,
    /// Every shard's window must fit in what one connection may have pending.
    pub(super) delivery_window_bytes: usize,
    pub(super) cache_bytes_per_shard: usize,
    pub(super) sublist: Arc<Sublist>,
    pub(super) rings: Arc<Rings>,
    pub(super) registry: Registry,
    pub(super) memory_limit: Arc<MemoryLimit>,
    pub(super) batches: BatchUsage,
    pub(super) effect_observer: Option<Arc<dyn EffectObserver>>,
}

/// A store's streams, before they have shards.
pub struct Opened {
    /// Where they are, for reports.
    pub directory: PathBuf,
    /// The newest first.
    pub(super) streams: Vec<RecoveredStream>,
    pub(super) unopened: Vec<Unopened>,
    pub name_index: NameIndex,
    /// Takes the effects of all streams, those that are yet to be created too.
    pub effect_observer: Option<Arc<dyn EffectObserver>>,
    pub(super) last_folder: Folder,
}

impl Opened {
    /// Reads every stream, on up to `threads` threads. One that cannot be read is left as it is.
    pub fn read(disk: &dyn Disk, threads: usize) -> Result<Self, RootError> {
        Ok(Self::read_folders(disk, &store::open_root(disk)?, threads))
    }

    /// The same for a store whose root has been checked.
    pub(super) fn read_folders(disk: &dyn Disk, folders: &[Folder], threads: usize) -> Self {
        let (name_index, next) = (NameIndex::read(disk), AtomicUsize::new(0));
        let read_some = || {
            let mine = std::iter::from_fn(|| folders.get(next.fetch_add(1, Ordering::Relaxed)));
            mine.map(|&folder| (folder, RecoveredStream::read(disk, folder))).collect()
        };
        let mut outcomes: Vec<_> = std::thread::scope(|scope| {
            let helpers: Vec<_> = (1..threads.min(folders.len())).map(|_| scope.spawn(read_some)).collect();
            let own: Vec<_> = read_some();
            own.into_iter().chain(helpers.into_iter().flat_map(|helper| helper.join().expect("it ran"))).collect()
        });
        outcomes.sort_by_key(|(folder, _)| std::cmp::Reverse(*folder));
        let (mut streams, mut unopened) = (Vec::new(), Vec::new());
        for (folder, outcome) in outcomes {
            match outcome {
                Ok(saved) => streams.extend(saved.unless_unfinished(disk)),
                Err(cause) => unopened.push(Unopened::identify(disk, folder, &cause, &name_index)),
            }
        }
        let retired = name_index.last_folder().max(store::last_leftover(disk));
        let last_folder = folders.iter().copied().chain(retired).max().unwrap_or(Folder(0));
        Self { directory: PathBuf::new(), streams, unopened, name_index, effect_observer: None, last_folder }
    }

    /// Why each stream that could not be opened is offline.
    #[cfg(test)]
    pub fn offline_causes(&self) -> Vec<&str> {
        self.unopened.iter().map(|unopened| &*unopened.cause).collect()
    }

    pub fn stored_bytes(&self) -> u64 {
        self.streams.iter().map(|saved| saved.state.store().totals().bytes).sum()
    }
}

impl Service {
    /// Subscribes the API and the opened streams. Each shard takes its share of those with `Engine::open_streams`.
    pub fn new(
        (settings, config, accounts): (&config::JetStream, &Config, &Accounts),
        server_name: String,
        network: (Arc<Sublist>, Arc<Rings>),
        capacity: Capacity,
        opened: Opened,
    ) -> Arc<Self> {
        let service_config = (ServiceConfig::new(settings, config), Some(accounts));
        Self::under(service_config, &config.limits, server_name, network, capacity, opened)
    }

    /// The same for shards that have no engine yet. It subscribes nothing until a reload switches it on.
    pub fn switched_off(
        (settings, config): (&config::JetStream, &Config),
        server_name: String,
        network: (Arc<Sublist>, Arc<Rings>),
        capacity: Capacity,
        opened: Opened,
    ) -> Arc<Self> {
        let service_config = (ServiceConfig::switched_off(settings, config), None);
        Self::under(service_config, &config.limits, server_name, network, capacity, opened)
    }

    fn under(
        (config, accounts): (ServiceConfig, Option<&Accounts>),
        limits: &config::Limits,
        server_name: String,
        (sublist, rings): (Arc<Sublist>, Arc<Rings>),
        capacity: Capacity,
        opened: Opened,
    ) -> Arc<Self> {
        let settings = &config.settings;
        let shards = rings.shards();
        let service = Self {
            settings: settings.clone(),
            config: Mutex::default(),
            api_accounts: Mutex::default(),
            directory: opened.directory,
            unopened: UnopenedStreams::default(),
            server_name,
            max_payload: AtomicUsize::default(),
            batch_bytes_enough: limits.max_pending / 4 * 3,
            delivery_window_bytes: (limits.max_pending / 4 / shards).clamp(1, DELIVERY_WINDOW_BYTES_MAX),
            cache_bytes_per_shard: settings.cache_size as usize / shards,
            sublist,
            rings,
            registry: Registry::new(shards, opened.last_folder),
            memory_limit: Arc::new(MemoryLimit::new(
                settings.max_memory_store.is_none().then_some(capacity.memory_bytes),
            )),
            batches: Default::default(),
            effect_observer: opened.effect_observer,
        };
        service.registry.quota.set_capacity(capacity);
        service.set_config(config);
        if let Some(accounts) = accounts {
            service.update_all_accounts(accounts);
        }
        service.register_all(opened.streams, opened.unopened);
        Arc::new(service)
    }

    /// The registry must have room for it, and its name must be free.
    pub(super) fn restore(&self, mut saved: RecoveredStream) {
        let (account, path) = (self.enrol(saved.state.account()), saved.folder.path());
        let name = match saved.state.account() {
            GLOBAL_ACCOUNT => saved.state.config().name.clone(),
            other => format!("{} > {}", other.escape_debug(), saved.state.config().name),
        };
        let (messages, lost) = (saved.state.store().totals().messages, saved.state.store().lost());
        if self.registry.js_account(account).is_served() || !self.is_on() {
            info!("  Restored {messages} messages for stream '{name}' from {}", path.display());
        } else {
            warn!(
                "Keeping stream '{name}' in {} until account {:?} has JetStream",
                path.display(),
                saved.state.account()
            );
        }
        if lost.count > 0 {
            let first: Vec<_> = lost.seqs.iter().take(20).map(|seq| seq.0).collect();
            warn!("Stream '{name}' has lost {} messages to damage, starting with sequences {first:?}", lost.count);
        }
        saved.close_import();
        self.registry
            .restore(account, Arc::clone(saved.state.config()), saved.folder, |place| Stream::open(self, place, saved));
    }

    pub(super) fn enrol(&self, name: &str) -> AccountId {
        let account = self.sublist.account_id(name);
        self.registry.enrol(account, name);
        account
    }

    pub(super) fn config(&self) -> Arc<ServiceConfig> {
        Arc::clone(&self.config.lock().expect("a panic aborts"))
    }

    /// The limit that is in force, which a reload may change.
    pub(super) fn max_payload(&self) -> usize {
        self.max_payload.load(Ordering::Relaxed)
    }

    /// False once a reload has turned JetStream off.
    pub fn is_on(&self) -> bool {
        self.config().is_on
    }

    /// From now on, a change to the catalog waits until [`Service::apply_catalog_change`] is called for it.
    #[cfg(test)]
    pub fn await_catalog_agreement(&self) {
        self.registry.await_agreement();
    }

    /// How many changes to the catalog wait to be agreed on.
    #[cfg(test)]
    pub fn pending_catalog_changes(&self) -> usize {
        self.registry.pending_count()
    }

    /// Applies the oldest of those changes.
    #[cfg(test)]
    pub fn apply_catalog_change(&self) {
        self.registry.apply_next(self);
    }

    /// Empty if it has none.
    pub(super) fn domain(&self) -> &str {
        self.settings.domain.as_deref().unwrap_or_default()
    }

    pub(super) fn durability(&self, config: &StreamConfig) -> Durability {
        durability_of(&self.settings, config)
    }

    /// Starts or stops sending the messages that match `filter` to a stream, as commands of this kind.
    pub(super) fn listen(&self, filter: &str, address: Address, kind: CommandKind, is_on: bool) {
        let (filter, target) = (filter.as_bytes(), address.target(kind));
        if is_on {
            self.sublist.subscribe(address.account, filter, target);
        } else {
            self.sublist.unsubscribe(address.account, filter, target);
        }
    }
}

/// When a commit of a stream with this config counts as done.
pub(super) fn durability_of(settings: &config::JetStream, config: &StreamConfig) -> Durability {
    match (settings.sync_interval, config.persist_mode) {
        (SyncInterval::Every(interval), _) => Durability::Every(Nanos::from(interval)),
        (SyncInterval::Always, PersistMode::Async) => Durability::Every(ASYNC_SYNC_INTERVAL),
        (SyncInterval::Always, PersistMode::Default) => Durability::Always,
    }
}
