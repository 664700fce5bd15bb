//! Each account's streams by name, with the subjects and space that each has claimed. One writer at a time changes it.
//!
//! A name or a subject is given up only once that is durable, so no crash leaves an account two streams with the same
//! one. Lists are made from what each stream last reported as durable, and ask no other shard anything.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use slab::Slab;
use tracing::debug;

use super::account::{JetStreamAccount, Quota, Tally};
use super::lineage::StandIns;
use super::listing::Listing;
use super::{AccountListing, Reservations, SubjectClaims};
use crate::base::ids::{AccountId, ShardId};
use crate::jetstream::address::{Address, StreamSlot};
use crate::jetstream::api::response::{Page, Usage};
use crate::jetstream::api::{ApiError, Storage, StreamConfig};
use crate::jetstream::stream::{Saved, Stream};
use crate::store::Folder;

/// What the registry gives a stream.
pub struct Place {
    pub address: Address,
    pub js_account: Arc<JetStreamAccount>,
    pub listing: Arc<Listing>,
}

struct Entry {
    address: Address,
    listing: Arc<Listing>,
    config: Arc<StreamConfig>,
    /// A memory stream makes no use of it.
    folder: Folder,
    /// Their subjects stay claimed until the updates that replaced them are durable.
    former_configs: Vec<Arc<StreamConfig>>,
    /// The stream itself, until its shard first needs it.
    parked: Option<Box<Stream>>,
    /// What is to replace an offline stream, until its shard takes it.
    reopened: Option<Box<Saved>>,
}

/// One account's part.
#[derive(Default)]
struct Space {
    js_account: Arc<JetStreamAccount>,
    by_name: BTreeMap<String, StreamSlot>,
    offline: BTreeSet<StreamSlot>,
    subjects: SubjectClaims,
    reserved: Reservations,
    /// Whether the server's reservations include its own, which they do while it has JetStream.
    is_counted: bool,
    listing: Arc<AccountListing>,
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
    reserved: Reservations,
    last_generation: u32,
    last_folder: Folder,
    /// It rises whenever a stream comes, goes or gets another config.
    revision: u64,
    /// The tags that a placement is held to.
    server_tags: Vec<String>,
    /// Why no stream may be created for now.
    suspension: Option<String>,
}

/// Which of an account's streams a list is of.
#[derive(Clone, Copy)]
pub struct ListQuery<'a> {
    /// They capture a subject that it matches.
    pub filter: Option<&'a str>,
    pub includes_offline: bool,
    pub offset: usize,
    pub limit: usize,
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

    fn entry_at(&mut self, address: Address) -> Option<&mut Entry> {
        self.entries.get_mut(address.slot.index()).filter(|entry| entry.address == address)
    }

    fn replace_reservations(&mut self, account: AccountId, old: Reservations, new: Reservations) {
        let space = self.space_mut(account);
        space.reserved.replace(old, new);
        if space.is_counted {
            self.reserved.replace(old, new);
        }
        self.revision += 1;
    }

    fn add(
        &mut self,
        account: AccountId,
        config: Arc<StreamConfig>,
        folder: Folder,
        make: impl FnOnce(Place) -> Stream,
    ) -> Address {
        let emptiest = ShardId::all(self.hosts.len()).min_by_key(|id| self.hosts[id.index()].streams);
        let (shard, slot) = (emptiest.expect("there is a shard"), StreamSlot(self.entries.vacant_key() as u16));
        self.hosts[shard.index()].streams += 1;
        self.last_generation = self.last_generation.wrapping_add(1);
        let address = Address { account, shard, slot, generation: self.last_generation };
        self.replace_reservations(account, Reservations::default(), Reservations::of(&config));
        let space = self.space_mut(account);
        let listing = Arc::new(Listing::new(Arc::clone(&space.listing), slot));
        debug!("Stream '{}' is on shard {}", config.name, shard.0);
        let place = Place { address, js_account: Arc::clone(&space.js_account), listing: Arc::clone(&listing) };
        let parked = Some(Box::new(make(place)));
        space.by_name.insert(config.name.clone(), slot);
        space.subjects.claim(slot, &config.subjects);
        space.offline.extend(listing.offline_cause().map(|_| slot));
        let former_configs = Vec::new();
        self.entries.insert(Entry { address, listing, config, folder, former_configs, parked, reopened: None });
        address
    }

    /// The old config's subjects stay claimed until `release_former`.
    fn replace_config(&mut self, address: Address, config: &Arc<StreamConfig>) {
        let entry = &mut self.entries[address.slot.index()];
        let old = Reservations::of(&entry.config);
        entry.former_configs.push(std::mem::replace(&mut entry.config, Arc::clone(config)));
        self.space_mut(address.account).subjects.claim(address.slot, &config.subjects);
        self.replace_reservations(address.account, old, Reservations::of(config));
    }

    fn release_former(&mut self, slot: StreamSlot) {
        let entry = &mut self.entries[slot.index()];
        let (account, former_configs) = (entry.address.account, std::mem::take(&mut entry.former_configs));
        let subjects = &mut self.space_mut(account).subjects;
        former_configs.iter().for_each(|config| subjects.release(slot, &config.subjects));
    }
}

impl Registry {
    /// New streams get folders after `last_folder`.
    pub fn new(shards: usize, last_folder: Folder) -> Self {
        let names = Mutex::new(Names {
            entries: Slab::new(),
            spaces: BTreeMap::new(),
            hosts: vec![Host::default(); shards],
            reserved: Reservations::default(),
            last_generation: 0,
            last_folder,
            revision: 0,
            server_tags: Vec::new(),
            suspension: None,
        });
        Self { names, quota: Quota::default(), api: Tally::default(), stand_ins: StandIns::default() }
    }

    fn names(&self) -> MutexGuard<'_, Names> {
        self.names.lock().expect("a panic aborts")
    }

    /// An account that is new to it has no JetStream.
    pub fn enrol(&self, account: AccountId, name: &str) {
        let new = || Space { js_account: Arc::new(JetStreamAccount::named(name.into())), ..Space::default() };
        self.names().spaces.entry(account.index()).or_insert_with(new);
    }

    pub fn js_account(&self, account: AccountId) -> Arc<JetStreamAccount> {
        Arc::clone(&self.names().space(account).js_account)
    }

    pub fn js_accounts(&self) -> Vec<(AccountId, Arc<JetStreamAccount>)> {
        self.names().spaces.iter().map(|(&id, space)| (AccountId(id as u32), Arc::clone(&space.js_account))).collect()
    }

    /// Has the shards bring the account's streams into line with it, and returns how many there are.
    pub fn review(&self, account: AccountId) -> usize {
        let Names { spaces, entries, hosts, reserved, .. } = &mut *self.names();
        let space = spaces.get_mut(&account.index()).expect("it was enrolled");
        let share = |is_counted| if is_counted { space.reserved } else { Reservations::default() };
        let is_served = space.js_account.is_served();
        reserved.replace(share(space.is_counted), share(is_served));
        space.is_counted = is_served;
        let slots = space.by_name.values();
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

    /// That of an offline stream is not known.
    pub fn config(&self, account: AccountId, name: &str) -> Option<Arc<StreamConfig>> {
        let names = self.names();
        let space = names.space(account);
        let slot = space.by_name.get(name).filter(|slot| !space.offline.contains(slot))?;
        Some(Arc::clone(&names.entries[slot.index()].config))
    }

    pub fn is_full(&self) -> bool {
        self.names().entries.len() >= StreamSlot::COUNT_MAX
    }

    pub fn is_subject_taken(&self, account: AccountId, filter: &str) -> bool {
        self.names().space(account).subjects.is_taken(filter, None)
    }

    pub fn set_server_tags(&self, tags: &[String]) {
        self.names().server_tags = tags.into();
    }

    /// No stream is created until this is called with no cause.
    pub fn suspend_creation(&self, cause: Option<String>) {
        self.names().suspension = cause;
    }

    /// Takes in a stream from the disk, whatever today's limits are. It stays parked until its account has JetStream.
    pub fn restore(
        &self,
        account: AccountId,
        config: Arc<StreamConfig>,
        folder: Folder,
        make: impl FnOnce(Place) -> Stream,
    ) -> Address {
        let mut names = self.names();
        let address = names.add(account, config, folder, make);
        if names.space(account).js_account.is_served() {
            names.hosts[address.shard.index()].to_review.push(address.slot);
        }
        address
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
        if let Some(cause) = &names.suspension {
            return Err(ApiError::stream_create_failed(format_args!(
                "the name may belong to a stream whose own name cannot be read: {cause}"
            )));
        }
        let is_full = space.js_account.terms().streams_max().is_some_and(|max| space.by_name.len() as u64 >= max);
        if is_full || names.entries.len() >= StreamSlot::COUNT_MAX {
            return Err(ApiError::maximum_streams());
        }
        self.check_claims(&names, space, &config, None)?;
        names.last_folder.0 += 1;
        let folder = names.last_folder;
        Ok(names.add(account, config, folder, |place| make(place, folder)))
    }

    /// Whether a new stream, or the `existing` one, may have this config.
    fn check_claims(
        &self,
        names: &Names,
        own: &Space,
        config: &StreamConfig,
        existing: Option<&Entry>,
    ) -> Result<(), ApiError> {
        let consumers_max = own.js_account.terms().consumers.account_consumers_max;
        if consumers_max.is_some_and(|max| config.max_consumers > max.into()) {
            return Err(ApiError::maximum_consumers());
        }
        if let Some(placement) = &config.placement
            && existing.is_none_or(|entry| entry.config.placement != config.placement)
        {
            placement.check_fit(&names.server_tags)?;
        }
        let (storage, bytes) = (config.storage, config.reserved_bytes());
        let more_bytes = existing.map_or(bytes.max(1), |entry| bytes.saturating_sub(entry.config.reserved_bytes()));
        let fits = |sums: &Reservations, quota: &Quota| sums.has_room(storage, more_bytes, quota.bytes_max(storage));
        if more_bytes > 0 && !(fits(&names.reserved, &self.quota) && fits(&own.reserved, &own.js_account.quota)) {
            return Err(if storage == Storage::File {
                ApiError::storage_exceeded()
            } else {
                ApiError::memory_exceeded()
            });
        }
        let slot = existing.map(|entry| entry.address.slot);
        let overlaps = config.subjects.iter().any(|subject| own.subjects.is_taken(subject, slot));
        if overlaps { Err(ApiError::subjects_overlap()) } else { Ok(()) }
    }

    /// Claims what a new config needs. `confirm_update` gives up what only the old one did.
    pub fn begin_update(&self, address: Address, config: &Arc<StreamConfig>) -> Result<(), ApiError> {
        let mut names = self.names();
        self.check_claims(&names, names.space(address.account), config, Some(&names.entries[address.slot.index()]))?;
        names.replace_config(address, config);
        Ok(())
    }

    pub fn confirm_update(&self, slot: StreamSlot) {
        self.names().release_former(slot);
    }

    pub fn remove(&self, slot: StreamSlot) {
        let mut names = self.names();
        names.release_former(slot);
        let Entry { address, listing, config, .. } = names.entries.remove(slot.index());
        listing.withdraw();
        let space = names.space_mut(address.account);
        space.by_name.remove(&config.name);
        space.offline.remove(&slot);
        space.subjects.release(slot, &config.subjects);
        names.replace_reservations(address.account, Reservations::of(&config), Reservations::default());
        names.hosts[address.shard.index()].streams -= 1;
    }

    /// The stream in this slot, if it is this shard's and has not been taken.
    pub fn unpark(&self, shard: ShardId, slot: StreamSlot) -> Option<Box<Stream>> {
        self.names().entries.get_mut(slot.index()).filter(|entry| entry.address.shard == shard)?.parked.take()
    }

    /// `None` once the stream is online or deleted.
    pub fn offline_listing(&self, address: Address) -> Option<Arc<Listing>> {
        let mut names = self.names();
        let listing = Arc::clone(&names.entry_at(address)?.listing);
        names.space(address.account).offline.contains(&address.slot).then_some(listing)
    }

    /// Has the stream's shard review it, and find `saved` through `take_reopened`.
    pub fn offer_reopened(&self, address: Address, saved: Saved) {
        let mut names = self.names();
        let Some(entry) = names.entry_at(address) else { return };
        entry.reopened = Some(Box::new(saved));
        names.hosts[address.shard.index()].to_review.push(address.slot);
    }

    pub fn take_reopened(&self, slot: StreamSlot) -> Option<Box<Saved>> {
        self.names().entries.get_mut(slot.index())?.reopened.take()
    }

    /// Gives an offline stream its real config, whatever today's limits are.
    pub fn bring_online(&self, address: Address, config: &Arc<StreamConfig>) {
        let mut names = self.names();
        names.replace_config(address, config);
        names.release_former(address.slot);
        names.space_mut(address.account).offline.remove(&address.slot);
    }

    pub fn revision(&self) -> u64 {
        self.names().revision
    }

    /// With their accounts' names.
    pub fn file_streams(&self) -> Vec<(Folder, Arc<str>, Arc<StreamConfig>)> {
        let names = self.names();
        let entries = names.entries.iter().map(|(_, entry)| entry).filter(|it| it.config.storage == Storage::File);
        let account_of = |entry: &Entry| Arc::clone(&names.space(entry.address.account).js_account.name);
        entries.map(|entry| (entry.folder, account_of(entry), Arc::clone(&entry.config))).collect()
    }

    /// Sorted by name. They are read after the lock is given up.
    pub fn listings(&self, account: AccountId) -> Vec<(Address, Arc<Listing>)> {
        let names = self.names();
        let entries = names.space(account).by_name.values().map(|slot| &names.entries[slot.index()]);
        entries.map(|entry| (entry.address, Arc::clone(&entry.listing))).collect()
    }

    /// One page of the account's durable streams, sorted by name.
    pub fn page(&self, account: AccountId, query: ListQuery<'_>) -> (Page, Vec<Arc<Listing>>) {
        let names = self.names();
        let space = names.space(account);
        let listed = space.listing.streams();
        let mut streams = query.filter.map_or(Cow::Borrowed(&listed[..]), |filter| {
            let position = |slot: StreamSlot| {
                let wanted = &*names.entries[slot.index()].config.name;
                listed.binary_search_by(|(name, _)| (**name).cmp(wanted)).ok()
            };
            let positions: BTreeSet<_> = space.subjects.owners(filter).into_iter().filter_map(position).collect();
            positions.into_iter().map(|position| listed[position].clone()).collect()
        });
        if !query.includes_offline && !space.offline.is_empty() {
            streams.to_mut().retain(|(_, slot)| !space.offline.contains(slot));
        }
        let page = Page::new(streams.len(), query.offset, query.limit);
        (page, page.select(&*streams).map(|(_, slot)| Arc::clone(&names.entries[slot.index()].listing)).collect())
    }

    /// The names of up to `count_max` of the account's offline streams that capture what `filter` matches, with causes.
    pub fn offline(&self, account: AccountId, filter: Option<&str>, count_max: usize) -> BTreeMap<String, String> {
        let names = self.names();
        let entries = names.space(account).offline.iter().map(|slot| &names.entries[slot.index()]);
        let matching = entries.filter(|entry| filter.is_none_or(|filter| entry.config.overlaps(filter)));
        matching.filter_map(|it| Some((it.config.name.clone(), it.listing.offline_cause()?))).take(count_max).collect()
    }

    /// The sums over the account's durable streams, their number, and that of their consumers.
    pub fn usage(&self, account: AccountId) -> (Usage, usize, usize) {
        let listing = Arc::clone(&self.names().space(account).listing);
        let ((usage, consumers), streams) = (listing.usage(), listing.streams().len());
        (usage, streams, consumers)
    }

    /// The durable stream whose name sorts last. The account need not be enrolled.
    pub fn last_listed(&self, account: AccountId) -> Option<Address> {
        let names = self.names();
        let slot = names.spaces.get(&account.index())?.listing.streams().last()?.1;
        Some(names.entries[slot.index()].address)
    }
}
