//! The broker's streams by name, with the subjects and space that each has claimed. One writer at a time changes it.
//!
//! A name or a subject is given up only once that is durable, so no crash leaves two streams with the same one. Lists
//! are made from what each stream last reported as durable, and ask no other shard anything.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use crossbeam_utils::CachePadded;
use slab::Slab;
use tracing::debug;

use super::Capacity;
use super::address::{Address, StreamSlot};
use super::schema::response::{AccountInfo, AccountLimits, ApiStats, StreamState};
use super::schema::{ApiError, Storage, StreamConfig, Timestamp};
use super::stream::Stream;
use crate::ids::ShardId;
use crate::store::Folder;

/// What lists say of a stream.
#[derive(Clone)]
pub struct Card {
    pub config: Arc<StreamConfig>,
    pub created: Timestamp,
    pub state: StreamState,
}

/// Where a stream keeps its card; empty until the stream is durable.
#[derive(Default)]
pub struct Listing(Mutex<Option<Card>>);

impl Listing {
    pub fn set(&self, card: Card) {
        *self.0.lock().expect("a panic aborts") = Some(card);
    }

    pub fn get(&self) -> Option<Card> {
        self.0.lock().expect("a panic aborts").clone()
    }
}

/// What the registry gives a stream.
pub struct Place {
    pub address: Address,
    pub listing: Arc<Listing>,
}

struct Entry {
    address: Address,
    listing: Arc<Listing>,
    config: Arc<StreamConfig>,
    /// Their subjects stay claimed until the updates that replaced them are durable.
    former_configs: Vec<Arc<StreamConfig>>,
    /// The stream itself, until its shard first needs it.
    parked: Option<Box<Stream>>,
}

struct Names {
    entries: Slab<Entry>,
    by_name: BTreeMap<String, StreamSlot>,
    streams_per_shard: Vec<usize>,
    last_generation: u32,
    last_folder: Folder,
}

pub struct Registry {
    names: Mutex<Names>,
    capacity: Capacity,
    /// By `Storage`. Each stream adds its change once per turn.
    used_bytes: CachePadded<[AtomicU64; 2]>,
    requests: AtomicU64,
    errors: AtomicU64,
}

impl Names {
    fn reserved_bytes(&self, storage: Storage, except: &str) -> u64 {
        let configs = self.entries.iter().map(|(_, entry)| &entry.config);
        let counted = configs.filter(|config| config.storage == storage && config.name != except);
        counted.fold(0, |sum, config| sum.saturating_add(config.max_bytes.max(0) as u64))
    }

    fn check_subjects(&self, config: &StreamConfig) -> Result<(), ApiError> {
        let claims = self.entries.iter().flat_map(|(_, entry)| entry.former_configs.iter().chain([&entry.config]));
        let mut others = claims.filter(|other| other.name != config.name);
        let overlaps = others.any(|other| config.subjects.iter().any(|subject| other.overlaps(subject)));
        if overlaps { Err(ApiError::subjects_overlap()) } else { Ok(()) }
    }

    fn add(&mut self, config: Arc<StreamConfig>, make: impl FnOnce(Place) -> Stream) -> Address {
        let emptiest = ShardId::all(self.streams_per_shard.len()).min_by_key(|id| self.streams_per_shard[id.index()]);
        let (shard, slot) = (emptiest.expect("there is a shard"), StreamSlot(self.entries.vacant_key() as u16));
        self.streams_per_shard[shard.index()] += 1;
        self.last_generation = self.last_generation.wrapping_add(1);
        let (address, listing) = (Address { shard, slot, generation: self.last_generation }, Arc::<Listing>::default());
        debug!("Stream '{}' is on shard {}", config.name, shard.0);
        let parked = Some(Box::new(make(Place { address, listing: Arc::clone(&listing) })));
        self.by_name.insert(config.name.clone(), slot);
        self.entries.insert(Entry { address, listing, config, former_configs: Vec::new(), parked });
        address
    }
}

impl Registry {
    /// New streams get folders after `last_folder`.
    pub fn new(shards: usize, capacity: Capacity, last_folder: Folder) -> Self {
        let (entries, by_name, streams_per_shard) = (Slab::new(), BTreeMap::new(), vec![0; shards]);
        Self {
            names: Mutex::new(Names { entries, by_name, streams_per_shard, last_generation: 0, last_folder }),
            capacity,
            used_bytes: CachePadded::default(),
            requests: AtomicU64::new(0),
            errors: AtomicU64::new(0),
        }
    }

    fn names(&self) -> MutexGuard<'_, Names> {
        self.names.lock().expect("a panic aborts")
    }

    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    pub fn find(&self, name: &str) -> Option<Address> {
        let names = self.names();
        names.by_name.get(name).map(|slot| names.entries[slot.index()].address)
    }

    /// Takes in a stream from the disk, whatever today's limits are.
    pub fn restore(&self, config: Arc<StreamConfig>, make: impl FnOnce(Place) -> Stream) {
        self.names().add(config, make);
    }

    /// The stream of this config's name, which `make` supplies if there is none.
    pub fn find_or_create(
        &self,
        config: Arc<StreamConfig>,
        make: impl FnOnce(Place, Folder) -> Stream,
    ) -> Result<Address, ApiError> {
        let mut names = self.names();
        if let Some(slot) = names.by_name.get(&config.name) {
            return Ok(names.entries[slot.index()].address);
        }
        if names.entries.len() >= StreamSlot::COUNT_MAX {
            return Err(ApiError::maximum_streams());
        }
        names.check_subjects(&config)?;
        self.check_reservation(&names, &config)?;
        names.last_folder.0 += 1;
        let folder = names.last_folder;
        Ok(names.add(config, |place| make(place, folder)))
    }

    fn check_reservation(&self, names: &Names, config: &StreamConfig) -> Result<(), ApiError> {
        let wanted = names.reserved_bytes(config.storage, &config.name).saturating_add(config.max_bytes.max(1) as u64);
        match config.storage {
            _ if wanted <= self.capacity.of(config.storage) => Ok(()),
            Storage::File => Err(ApiError::storage_exceeded()),
            Storage::Memory => Err(ApiError::memory_exceeded()),
        }
    }

    /// Claims what a new config needs. `confirm_update` gives up what only the old one did.
    pub fn begin_update(&self, slot: StreamSlot, config: &Arc<StreamConfig>) -> Result<(), ApiError> {
        let mut names = self.names();
        names.check_subjects(config)?;
        if config.max_bytes > names.entries[slot.index()].config.max_bytes {
            self.check_reservation(&names, config)?;
        }
        let entry = &mut names.entries[slot.index()];
        entry.former_configs.push(std::mem::replace(&mut entry.config, Arc::clone(config)));
        Ok(())
    }

    pub fn confirm_update(&self, slot: StreamSlot) {
        self.names().entries[slot.index()].former_configs.clear();
    }

    pub fn remove(&self, slot: StreamSlot) {
        let mut names = self.names();
        let entry = names.entries.remove(slot.index());
        names.by_name.remove(&entry.config.name);
        names.streams_per_shard[entry.address.shard.index()] -= 1;
    }

    /// The stream in this slot, if it is this shard's and has not been taken.
    pub fn unpark(&self, shard: ShardId, slot: StreamSlot) -> Option<Box<Stream>> {
        self.names().entries.get_mut(slot.index()).filter(|entry| entry.address.shard == shard)?.parked.take()
    }

    pub fn slots(&self) -> Vec<StreamSlot> {
        self.names().by_name.values().copied().collect()
    }

    /// The streams that capture any subject that `filter` matches, sorted by name.
    pub fn cards(&self, filter: Option<&str>) -> Vec<Card> {
        let names = self.names();
        let cards = names.by_name.values().filter_map(|slot| names.entries[slot.index()].listing.get());
        cards.filter(|card| filter.is_none_or(|filter| card.config.overlaps(filter))).collect()
    }

    #[inline]
    pub fn used_bytes(&self, storage: Storage) -> u64 {
        self.used_bytes[storage as usize].load(Ordering::Relaxed)
    }

    pub fn report_usage(&self, storage: Storage, before: u64, now: u64) {
        if before != now {
            self.used_bytes[storage as usize].fetch_add(now.wrapping_sub(before), Ordering::Relaxed);
        }
    }

    pub fn count_answer(&self, is_error: bool) {
        self.requests.fetch_add(1, Ordering::Relaxed);
        self.errors.fetch_add(is_error.into(), Ordering::Relaxed);
    }

    pub fn account_info(&self, limits: AccountLimits) -> AccountInfo {
        let cards = self.cards(None);
        let of = |storage| cards.iter().filter(move |card| card.config.storage == storage);
        let used = |storage| of(storage).map(|card| card.state.bytes).sum();
        let reserved =
            |storage| of(storage).fold(0_u64, |sum, it| sum.saturating_add(it.config.max_bytes.max(0) as u64));
        let [total, errors] = [&self.requests, &self.errors].map(|count| count.load(Ordering::Relaxed));
        AccountInfo {
            memory: used(Storage::Memory),
            storage: used(Storage::File),
            reserved_memory: reserved(Storage::Memory),
            reserved_storage: reserved(Storage::File),
            streams: cards.len(),
            consumers: cards.iter().map(|card| card.state.consumer_count).sum(),
            limits,
            api: ApiStats { total, errors, ..ApiStats::default() },
        }
    }
}
