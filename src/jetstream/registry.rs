//! Each account's streams by name, with the subjects and space that each has claimed. One writer at a time changes it.
//!
//! A name or a subject is given up only once that is durable, so no crash leaves an account two streams with the same
//! one. Lists are made from what each stream last reported as durable, and ask no other shard anything.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use slab::Slab;
use tracing::debug;

use super::address::{Address, StreamSlot};
use super::lineage::StandIns;
use super::listing::{Card, Listing};
use super::schema::{ApiError, Storage, StreamConfig};
use super::stream::Stream;
use super::tenant::{Quota, Tally, Tenant};
use crate::ids::{AccountId, ShardId};
use crate::store::Folder;

/// What the registry gives a stream.
pub struct Place {
    pub address: Address,
    pub tenant: Arc<Tenant>,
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

/// One account's part.
struct Space {
    tenant: Arc<Tenant>,
    by_name: BTreeMap<String, StreamSlot>,
}

#[derive(Clone, Default)]
struct Host {
    streams: usize,
    /// Those that it has yet to take from the disk, or whose accounts a reload has changed.
    to_review: Vec<StreamSlot>,
}

struct Names {
    entries: Slab<Entry>,
    /// By the account's id.
    spaces: BTreeMap<usize, Space>,
    /// By shard.
    hosts: Vec<Host>,
    last_generation: u32,
    last_folder: Folder,
}

/// Whoever names an account to it must have enrolled that account.
pub struct Registry {
    names: Mutex<Names>,
    /// Of all accounts together.
    pub quota: Quota,
    pub api: Tally,
    pub stand_ins: StandIns,
}

impl Names {
    fn space(&self, account: AccountId) -> &Space {
        &self.spaces[&account.index()]
    }

    fn space_mut(&mut self, account: AccountId) -> &mut Space {
        self.spaces.get_mut(&account.index()).expect("it was enrolled")
    }

    fn entries_of<'a>(&'a self, space: &'a Space) -> impl Iterator<Item = &'a Entry> {
        space.by_name.values().map(|slot| &self.entries[slot.index()])
    }

    fn reserved_bytes(&self, space: &Space, storage: Storage) -> u64 {
        let configs = self.entries_of(space).map(|entry| &entry.config).filter(|config| config.storage == storage);
        configs.fold(0, |sum, config| sum.saturating_add(config.reserved_bytes()))
    }

    fn check_subjects(&self, space: &Space, config: &StreamConfig) -> Result<(), ApiError> {
        let claims = self.entries_of(space).flat_map(|entry| entry.former_configs.iter().chain([&entry.config]));
        let mut others = claims.filter(|other| other.name != config.name);
        let overlaps = others.any(|other| config.subjects.iter().any(|subject| other.overlaps(subject)));
        if overlaps { Err(ApiError::subjects_overlap()) } else { Ok(()) }
    }

    fn add(&mut self, account: AccountId, config: Arc<StreamConfig>, make: impl FnOnce(Place) -> Stream) -> Address {
        let emptiest = ShardId::all(self.hosts.len()).min_by_key(|id| self.hosts[id.index()].streams);
        let (shard, slot) = (emptiest.expect("there is a shard"), StreamSlot(self.entries.vacant_key() as u16));
        self.hosts[shard.index()].streams += 1;
        self.last_generation = self.last_generation.wrapping_add(1);
        let address = Address { account, shard, slot, generation: self.last_generation };
        let (space, listing) = (self.space_mut(account), Arc::<Listing>::default());
        debug!("Stream '{}' is on shard {}", config.name, shard.0);
        let place = Place { address, tenant: Arc::clone(&space.tenant), listing: Arc::clone(&listing) };
        let parked = Some(Box::new(make(place)));
        space.by_name.insert(config.name.clone(), slot);
        self.entries.insert(Entry { address, listing, config, former_configs: Vec::new(), parked });
        address
    }
}

impl Registry {
    /// New streams get folders after `last_folder`.
    pub fn new(shards: usize, last_folder: Folder) -> Self {
        let (entries, spaces, hosts) = (Slab::new(), BTreeMap::new(), vec![Host::default(); shards]);
        let names = Mutex::new(Names { entries, spaces, hosts, last_generation: 0, last_folder });
        Self { names, quota: Quota::default(), api: Tally::default(), stand_ins: StandIns::default() }
    }

    fn names(&self) -> MutexGuard<'_, Names> {
        self.names.lock().expect("a panic aborts")
    }

    /// An account that is new to it has no JetStream.
    pub fn enrol(&self, account: AccountId, name: &str) {
        let new = || Space { tenant: Arc::new(Tenant::named(name.into())), by_name: BTreeMap::new() };
        self.names().spaces.entry(account.index()).or_insert_with(new);
    }

    pub fn tenant(&self, account: AccountId) -> Arc<Tenant> {
        Arc::clone(&self.names().space(account).tenant)
    }

    pub fn tenants(&self) -> Vec<(AccountId, Arc<Tenant>)> {
        self.names().spaces.iter().map(|(&id, space)| (AccountId(id as u32), Arc::clone(&space.tenant))).collect()
    }

    /// Has the shards bring the account's streams into line with it, and returns how many there are.
    pub fn review(&self, account: AccountId) -> usize {
        let Names { spaces, entries, hosts, .. } = &mut *self.names();
        let slots = spaces[&account.index()].by_name.values();
        slots.clone().for_each(|&slot| hosts[entries[slot.index()].address.shard.index()].to_review.push(slot));
        slots.len()
    }

    pub fn poll_review(&self, shard: ShardId) -> Option<StreamSlot> {
        self.names().hosts[shard.index()].to_review.pop()
    }

    pub fn find(&self, account: AccountId, name: &str) -> Option<Address> {
        let names = self.names();
        names.space(account).by_name.get(name).map(|slot| names.entries[slot.index()].address)
    }

    pub fn config(&self, account: AccountId, name: &str) -> Option<Arc<StreamConfig>> {
        let names = self.names();
        names.space(account).by_name.get(name).map(|slot| Arc::clone(&names.entries[slot.index()].config))
    }

    /// Takes in a stream from the disk, whatever today's limits are. It stays parked until its account has JetStream.
    pub fn restore(&self, account: AccountId, config: Arc<StreamConfig>, make: impl FnOnce(Place) -> Stream) {
        let mut names = self.names();
        let Address { shard, slot, .. } = names.add(account, config, make);
        if names.space(account).tenant.is_served() {
            names.hosts[shard.index()].to_review.push(slot);
        }
    }

    /// The account's stream of this config's name, which `make` supplies if there is none.
    pub fn find_or_create(
        &self,
        account: AccountId,
        config: Arc<StreamConfig>,
        make: impl FnOnce(Place, Folder) -> Stream,
    ) -> Result<Address, ApiError> {
        let mut names = self.names();
        let space = names.space(account);
        if let Some(slot) = space.by_name.get(&config.name) {
            return Ok(names.entries[slot.index()].address);
        }
        let is_full = space.tenant.terms().streams_max().is_some_and(|max| space.by_name.len() as u64 >= max);
        if is_full || names.entries.len() >= StreamSlot::COUNT_MAX {
            return Err(ApiError::maximum_streams());
        }
        self.check_claims(&names, space, &config, config.reserved_bytes().max(1))?;
        names.last_folder.0 += 1;
        let folder = names.last_folder;
        Ok(names.add(account, config, |place| make(place, folder)))
    }

    /// Whether a stream may have this config, which reserves `more_bytes` than it has so far.
    fn check_claims(&self, names: &Names, own: &Space, config: &StreamConfig, more_bytes: u64) -> Result<(), ApiError> {
        let consumers_max = own.tenant.terms().consumers.account_consumers_max;
        if consumers_max.is_some_and(|max| config.max_consumers > max.into()) {
            return Err(ApiError::maximum_consumers());
        }
        let served = names.spaces.values().filter(|space| space.tenant.is_served());
        let by_all = served.map(|space| names.reserved_bytes(space, config.storage)).fold(0, u64::saturating_add);
        let fits = |quota: &Quota, bytes: u64| bytes.saturating_add(more_bytes) <= quota.bytes_max(config.storage);
        let has_room = fits(&self.quota, by_all) && fits(&own.tenant.quota, names.reserved_bytes(own, config.storage));
        match config.storage {
            _ if has_room || more_bytes == 0 => names.check_subjects(own, config),
            Storage::File => Err(ApiError::storage_exceeded()),
            Storage::Memory => Err(ApiError::memory_exceeded()),
        }
    }

    /// Claims what a new config needs. `confirm_update` gives up what only the old one did.
    pub fn begin_update(&self, address: Address, config: &Arc<StreamConfig>) -> Result<(), ApiError> {
        let (mut names, index) = (self.names(), address.slot.index());
        let more_bytes = config.reserved_bytes().saturating_sub(names.entries[index].config.reserved_bytes());
        self.check_claims(&names, names.space(address.account), config, more_bytes)?;
        let entry = &mut names.entries[index];
        entry.former_configs.push(std::mem::replace(&mut entry.config, Arc::clone(config)));
        Ok(())
    }

    pub fn confirm_update(&self, slot: StreamSlot) {
        self.names().entries[slot.index()].former_configs.clear();
    }

    pub fn remove(&self, slot: StreamSlot) {
        let mut names = self.names();
        let entry = names.entries.remove(slot.index());
        names.space_mut(entry.address.account).by_name.remove(&entry.config.name);
        names.hosts[entry.address.shard.index()].streams -= 1;
    }

    /// The stream in this slot, if it is this shard's and has not been taken.
    pub fn unpark(&self, shard: ShardId, slot: StreamSlot) -> Option<Box<Stream>> {
        self.names().entries.get_mut(slot.index()).filter(|entry| entry.address.shard == shard)?.parked.take()
    }

    /// Sorted by name. They are read after the lock is given up.
    pub fn listings(&self, account: AccountId) -> Vec<(Address, Arc<Listing>)> {
        let names = self.names();
        names.entries_of(names.space(account)).map(|entry| (entry.address, Arc::clone(&entry.listing))).collect()
    }

    /// The account's streams that capture any subject that `filter` matches, sorted by name.
    pub fn cards(&self, account: AccountId, filter: Option<&str>) -> Vec<Card> {
        let cards = self.listings(account).into_iter().filter_map(|(_, listing)| listing.card());
        cards.filter(|card| filter.is_none_or(|filter| card.config.overlaps(filter))).collect()
    }
}
