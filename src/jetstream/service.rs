//! What all shards' streams have in common, and how they are brought back from the disk.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tracing::{error, info, warn};

use super::address::{Address, Door, StreamSlot};
use super::registry::Registry;
use super::schema::{self, ConsumerDefaults, Endpoint, PersistMode, Storage, StreamConfig, StreamDefaults};
use super::stream::Saved;
use crate::config::{self, Limits, SyncInterval};
use crate::ids::{AccountId, ShardId};
use crate::mesh::Mesh;
use crate::routing::Router;
use crate::store::{self, Disk, Durability, Folder, Nanos, RootError, SECOND};

/// How often a stream with `persist_mode: async` is synced, on a server that otherwise syncs before every ack.
const ASYNC_SYNC_INTERVAL: Nanos = SECOND;
/// Deliveries that one shard may have on their way to connections, if `max_pending` allows.
const DELIVERY_WINDOW_BYTES_MAX: usize = 4 << 20;

/// What all streams together may hold.
#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    pub memory_bytes: u64,
    pub file_bytes: u64,
}

impl Capacity {
    #[inline]
    pub(super) fn of(self, storage: Storage) -> u64 {
        if storage == Storage::File { self.file_bytes } else { self.memory_bytes }
    }
}

pub struct Service {
    pub(super) settings: config::JetStream,
    pub(super) stream_defaults: StreamDefaults,
    pub(super) consumer_defaults: ConsumerDefaults,
    pub(super) server_name: String,
    pub(super) max_payload: usize,
    /// Every shard's window must fit in what one connection may have pending.
    pub(super) delivery_window_bytes: usize,
    pub(super) cache_bytes_per_shard: usize,
    pub(super) router: Arc<Router>,
    pub(super) mesh: Arc<Mesh>,
    pub(super) registry: Registry,
}

/// A store's streams, before they have shards.
pub struct Opened {
    streams: Vec<Saved>,
    last_folder: Folder,
}

impl Opened {
    /// Reads every stream, on up to `threads` threads. One that cannot be read is reported and left as it is.
    pub fn read(disk: &dyn Disk, threads: usize) -> Result<Self, RootError> {
        let (folders, next) = (store::open_root(disk)?, AtomicUsize::new(0));
        let read_some = || {
            let mine = std::iter::from_fn(|| folders.get(next.fetch_add(1, Ordering::Relaxed)));
            let report = |folder: Folder, cause| {
                error!("Cannot open the stream in {}, and left its files alone: {cause}", folder.path().display());
            };
            mine.filter_map(|&folder| Saved::read(disk, folder).map_err(|cause| report(folder, cause)).ok()).collect()
        };
        let mut streams: Vec<Saved> = std::thread::scope(|scope| {
            let helpers: Vec<_> = (1..threads.min(folders.len())).map(|_| scope.spawn(read_some)).collect();
            let own: Vec<_> = read_some();
            own.into_iter().chain(helpers.into_iter().flat_map(|helper| helper.join().expect("it ran"))).collect()
        });
        streams.sort_by_key(|saved| std::cmp::Reverse(saved.folder));
        Ok(Self { streams, last_folder: folders.iter().copied().max().unwrap_or(Folder(0)) })
    }

    pub fn stored_bytes(&self) -> u64 {
        self.streams.iter().map(|saved| saved.store.totals().bytes).sum()
    }
}

impl Service {
    /// Subscribes the API and the opened streams. Each shard takes its share of those with `Engine::open_streams`.
    pub fn new(
        (settings, limits): (&config::JetStream, &Limits),
        server_name: String,
        (router, mesh): (Arc<Router>, Arc<Mesh>),
        capacity: Capacity,
        opened: Opened,
    ) -> Arc<Self> {
        let shards = mesh.shards();
        let service = Self {
            settings: settings.clone(),
            stream_defaults: settings.into(),
            consumer_defaults: settings.into(),
            server_name,
            max_payload: limits.max_payload,
            delivery_window_bytes: (limits.max_pending / 4 / shards).clamp(1, DELIVERY_WINDOW_BYTES_MAX),
            cache_bytes_per_shard: settings.cache_size as usize / shards,
            router,
            mesh,
            registry: Registry::new(shards, capacity, opened.last_folder),
        };
        for endpoint in Endpoint::ALL {
            service.listen(endpoint.filter, Address::of_api(ShardId(0)), Door::Api, true);
        }
        for (count, saved) in opened.streams.into_iter().enumerate() {
            service.restore(saved, count);
        }
        Arc::new(service)
    }

    fn restore(&self, saved: Saved, count: usize) {
        let (name, path) = (saved.config.name.clone(), saved.folder.path());
        if self.registry.find(&name).is_some() {
            return error!("Leaving {} alone: a newer stream is also named '{name}'", path.display());
        } else if count >= StreamSlot::COUNT_MAX {
            return error!("Leaving stream '{name}' in {} alone: there are too many streams", path.display());
        }
        let (messages, lost) = (saved.store.totals().messages, saved.store.lost());
        info!("  Restored {messages} messages for stream '{name}' from {}", path.display());
        if lost.count > 0 {
            let first: Vec<_> = lost.seqs.iter().take(20).map(|seq| seq.0).collect();
            warn!("Stream '{name}' has lost {} messages to damage, starting with sequences {first:?}", lost.count);
        }
        self.registry.restore(Arc::clone(&saved.config), |place| saved.into_stream(self, place));
    }

    pub(super) fn durability(&self, config: &StreamConfig) -> Durability {
        match (self.settings.sync_interval, config.persist_mode) {
            (SyncInterval::Every(interval), _) => Durability::Every(schema::nanos(interval)),
            (SyncInterval::Always, PersistMode::Async) => Durability::Every(ASYNC_SYNC_INTERVAL),
            (SyncInterval::Always, PersistMode::Default) => Durability::Always,
        }
    }

    /// Starts or stops sending the messages that match `filter` to a stream's door.
    pub(super) fn listen(&self, filter: &str, address: Address, door: Door, is_on: bool) {
        let (filter, target) = (filter.as_bytes(), address.target(door));
        match (door, is_on) {
            (Door::Interest, _) => self.router.watch(AccountId::GLOBAL, filter, target, is_on),
            (_, true) => _ = self.router.subscribe(AccountId::GLOBAL, filter, target),
            (_, false) => _ = self.router.unsubscribe(AccountId::GLOBAL, filter, target),
        }
    }
}
