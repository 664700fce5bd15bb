//! No account has two streams with one name or with overlapping subjects, and no change takes it beyond its limits.
//!
//! The catalog knows nothing of shards, files or messages. A [`CatalogChange`] carries all that it is judged by, so the same
//! changes in the same order give the same catalog on any server. A change that is refused leaves the catalog as it was.

use std::collections::BTreeMap;
use std::sync::Arc;

use slab::Slab;

use super::account::Capacity;
use super::claims::SubjectClaims;
use super::reservations::Reservations;
use crate::base::ids::AccountId;
use crate::jetstream::address::StreamSlot;
use crate::jetstream::api::{ApiError, Storage, StreamConfig};

/// What a stream's config is held to when it is created or updated.
#[derive(Debug, Clone)]
pub struct Limits {
    pub streams_max: Option<u64>,
    pub consumers_max: Option<u32>,
    /// For the sum of `max_bytes` over the account's streams.
    pub account: Capacity,
    /// For the sum of `max_bytes` over all accounts that have JetStream.
    pub server: Capacity,
    /// The tags that a `placement` must fit.
    pub server_tags: Arc<[String]>,
}

#[derive(Debug, Clone)]
pub enum CatalogChange {
    /// Adds a stream, unless the account has one of that name.
    Create {
        account: AccountId,
        config: Arc<StreamConfig>,
        limits: Limits,
    },
    /// Adds a stream that is on a disk already, whatever today's limits are. Its name must be free.
    Adopt {
        account: AccountId,
        config: Arc<StreamConfig>,
    },
    /// Claims what a new config needs. The old config's subjects stay claimed until `ConfirmUpdate`, since a crash
    /// before then brings that config back. With no limits, the config is one that is on the disk already.
    BeginUpdate {
        slot: StreamSlot,
        config: Arc<StreamConfig>,
        limits: Option<Limits>,
    },
    ConfirmUpdate(StreamSlot),
    /// Frees the name and the subjects of a stream whose deletion is durable.
    Remove(StreamSlot),
}

struct Record {
    account: AccountId,
    config: Arc<StreamConfig>,
    /// The configs that unconfirmed updates have replaced.
    former_configs: Vec<Arc<StreamConfig>>,
}

#[derive(Default)]
struct AccountStreams {
    by_name: BTreeMap<String, StreamSlot>,
    subjects: SubjectClaims,
    reserved: Reservations,
    /// The server's reservations include the account's only while it has JetStream.
    has_jetstream: bool,
}

/// Each account's streams by name, with the subjects and the space that each has claimed.
#[derive(Default)]
pub struct Catalog {
    streams: Slab<Record>,
    accounts: BTreeMap<usize, AccountStreams>,
    reserved: Reservations,
    revision: u64,
}

impl Catalog {
    /// Returns the stream that the change was about.
    pub fn apply(&mut self, change: CatalogChange) -> Result<StreamSlot, ApiError> {
        match change {
            CatalogChange::Create { account, config, limits } => self.create(account, config, &limits),
            CatalogChange::Adopt { account, config } => Ok(self.add(account, config)),
            CatalogChange::BeginUpdate { slot, config, limits } => {
                if let Some(limits) = &limits {
                    self.check(self.account_of(slot), &config, limits, Some(slot))?;
                }
                self.replace_config(slot, config);
                Ok(slot)
            }
            CatalogChange::ConfirmUpdate(slot) => {
                self.release_former_configs(slot);
                Ok(slot)
            }
            CatalogChange::Remove(slot) => {
                self.remove(slot);
                Ok(slot)
            }
        }
    }

    /// Has the server's reservations count the account's streams, or leave them out.
    pub fn set_has_jetstream(&mut self, account: AccountId, has_jetstream: bool) {
        let own = self.accounts.entry(account.index()).or_default();
        let share = |is_counted| if is_counted { own.reserved } else { Reservations::default() };
        self.reserved.replace(share(own.has_jetstream), share(has_jetstream));
        own.has_jetstream = has_jetstream;
    }

    pub fn find(&self, account: AccountId, name: &str) -> Option<StreamSlot> {
        self.accounts.get(&account.index())?.by_name.get(name).copied()
    }

    pub fn config(&self, slot: StreamSlot) -> &Arc<StreamConfig> {
        &self.streams[slot.index()].config
    }

    pub fn account_of(&self, slot: StreamSlot) -> AccountId {
        self.streams[slot.index()].account
    }

    /// The account's streams, in the order of their names.
    pub fn streams_of(&self, account: AccountId) -> impl Iterator<Item = StreamSlot> {
        self.accounts.get(&account.index()).into_iter().flat_map(|own| own.by_name.values().copied())
    }

    /// The account's streams that capture a subject that `filter` matches.
    pub fn capturing(&self, account: AccountId, filter: &str) -> Vec<StreamSlot> {
        self.accounts.get(&account.index()).map(|own| own.subjects.owners(filter)).unwrap_or_default()
    }

    pub fn is_subject_taken(&self, account: AccountId, filter: &str) -> bool {
        self.accounts.get(&account.index()).is_some_and(|own| own.subjects.is_taken(filter, None))
    }

    pub fn is_full(&self) -> bool {
        self.streams.len() >= StreamSlot::COUNT_MAX
    }

    /// A number that rises whenever a stream comes, goes or gets another config.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    fn create(
        &mut self,
        account: AccountId,
        config: Arc<StreamConfig>,
        limits: &Limits,
    ) -> Result<StreamSlot, ApiError> {
        if let Some(existing) = self.find(account, &config.name) {
            return Ok(existing);
        }
        let count = self.accounts.entry(account.index()).or_default().by_name.len() as u64;
        if self.is_full() || limits.streams_max.is_some_and(|max| count >= max) {
            return Err(ApiError::maximum_streams());
        }
        self.check(account, &config, limits, None)?;
        Ok(self.add(account, config))
    }

    /// Whether a new stream, or the `existing` one, may have this config.
    fn check(
        &self,
        account: AccountId,
        config: &StreamConfig,
        limits: &Limits,
        existing: Option<StreamSlot>,
    ) -> Result<(), ApiError> {
        let (own, old) = (&self.accounts[&account.index()], existing.map(|slot| self.config(slot)));
        if limits.consumers_max.is_some_and(|max| config.max_consumers > max.into()) {
            return Err(ApiError::maximum_consumers());
        }
        if let Some(placement) = &config.placement
            && old.is_none_or(|old| old.placement != config.placement)
        {
            placement.check_fit(&limits.server_tags)?;
        }
        let (storage, bytes) = (config.storage, config.reserved_bytes());
        let more_bytes = old.map_or(bytes.max(1), |old| bytes.saturating_sub(old.reserved_bytes()));
        let fits = |sums: &Reservations, capacity: Capacity| sums.has_room(storage, more_bytes, capacity.of(storage));
        if more_bytes > 0 && !(fits(&self.reserved, limits.server) && fits(&own.reserved, limits.account)) {
            return Err(match storage {
                Storage::File => ApiError::storage_exceeded(),
                Storage::Memory => ApiError::memory_exceeded(),
            });
        }
        let overlaps = config.subjects.iter().any(|subject| own.subjects.is_taken(subject, existing));
        if overlaps { Err(ApiError::subjects_overlap()) } else { Ok(()) }
    }

    fn add(&mut self, account: AccountId, config: Arc<StreamConfig>) -> StreamSlot {
        let slot = StreamSlot(self.streams.vacant_key() as u16);
        let own = self.account_mut(account);
        own.by_name.insert(config.name.clone(), slot);
        own.subjects.claim(slot, &config.subjects);
        self.replace_reservations(account, Reservations::default(), Reservations::of(&config));
        self.streams.insert(Record { account, config, former_configs: Vec::new() });
        slot
    }

    fn replace_config(&mut self, slot: StreamSlot, config: Arc<StreamConfig>) {
        let account = self.account_of(slot);
        self.account_mut(account).subjects.claim(slot, &config.subjects);
        self.replace_reservations(account, Reservations::of(self.config(slot)), Reservations::of(&config));
        let record = &mut self.streams[slot.index()];
        record.former_configs.push(std::mem::replace(&mut record.config, config));
    }

    fn release_former_configs(&mut self, slot: StreamSlot) {
        let former_configs = std::mem::take(&mut self.streams[slot.index()].former_configs);
        let subjects = &mut self.account_mut(self.account_of(slot)).subjects;
        former_configs.iter().for_each(|config| subjects.release(slot, &config.subjects));
    }

    fn remove(&mut self, slot: StreamSlot) {
        self.release_former_configs(slot);
        let Record { account, config, .. } = self.streams.remove(slot.index());
        let own = self.account_mut(account);
        own.by_name.remove(&config.name);
        own.subjects.release(slot, &config.subjects);
        self.replace_reservations(account, Reservations::of(&config), Reservations::default());
    }

    fn account_mut(&mut self, account: AccountId) -> &mut AccountStreams {
        self.accounts.entry(account.index()).or_default()
    }

    fn replace_reservations(&mut self, account: AccountId, old: Reservations, new: Reservations) {
        let own = self.account_mut(account);
        own.reserved.replace(old, new);
        if own.has_jetstream {
            self.reserved.replace(old, new);
        }
        self.revision += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHOP: AccountId = AccountId(1);
    const LAB: AccountId = AccountId(2);

    fn limits() -> Limits {
        let capacity = |file_bytes| Capacity { memory_bytes: 0, file_bytes };
        let (account, server) = (capacity(100), capacity(150));
        Limits { streams_max: Some(2), consumers_max: None, account, server, server_tags: [].into() }
    }

    fn config(name: &str, subject: &str, max_bytes: i64) -> Arc<StreamConfig> {
        Arc::new(StreamConfig { name: name.into(), subjects: vec![subject.into()], max_bytes, ..Default::default() })
    }

    fn create(catalog: &mut Catalog, account: AccountId, config: Arc<StreamConfig>) -> Result<StreamSlot, ApiError> {
        catalog.apply(CatalogChange::Create { account, config, limits: limits() })
    }

    #[test]
    fn names_and_subjects_are_claimed_within_an_account_until_the_stream_is_removed() {
        let mut catalog = Catalog::default();
        let orders = create(&mut catalog, SHOP, config("ORDERS", "orders.*", 0)).unwrap();
        assert_eq!(create(&mut catalog, SHOP, config("ORDERS", "other", 0)), Ok(orders));
        assert_eq!(create(&mut catalog, SHOP, config("EU", "*.eu", 0)), Err(ApiError::subjects_overlap()));
        assert_ne!(create(&mut catalog, LAB, config("ORDERS", "orders.*", 0)).unwrap(), orders);
        catalog.apply(CatalogChange::Remove(orders)).unwrap();
        assert_eq!(catalog.find(SHOP, "ORDERS"), None);
        create(&mut catalog, SHOP, config("EU", "*.eu", 0)).unwrap();
    }

    #[test]
    fn an_update_keeps_the_old_subjects_until_it_is_confirmed() {
        let mut catalog = Catalog::default();
        let slot = create(&mut catalog, SHOP, config("S", "old", 0)).unwrap();
        catalog
            .apply(CatalogChange::BeginUpdate { slot, config: config("S", "new", 0), limits: Some(limits()) })
            .unwrap();
        assert_eq!(["old", "new"].map(|it| catalog.is_subject_taken(SHOP, it)), [true, true]);
        catalog.apply(CatalogChange::ConfirmUpdate(slot)).unwrap();
        assert_eq!(["old", "new"].map(|it| catalog.is_subject_taken(SHOP, it)), [false, true]);
    }

    #[test]
    fn a_refused_change_leaves_the_catalog_as_it_was() {
        let mut catalog = Catalog::default();
        let slot = create(&mut catalog, SHOP, config("A", "a", 60)).unwrap();
        create(&mut catalog, SHOP, config("B", "b", 40)).unwrap();
        let revision = catalog.revision();
        assert_eq!(create(&mut catalog, SHOP, config("C", "c", 0)), Err(ApiError::maximum_streams()));
        let larger = CatalogChange::BeginUpdate { slot, config: config("A", "c", 61), limits: Some(limits()) };
        assert_eq!(catalog.apply(larger), Err(ApiError::storage_exceeded()));
        assert_eq!((catalog.revision(), catalog.config(slot).max_bytes), (revision, 60));
        assert!(!catalog.is_subject_taken(SHOP, "c"));
    }

    #[test]
    fn the_server_reserves_space_only_for_accounts_that_have_jetstream() {
        let mut catalog = Catalog::default();
        catalog.apply(CatalogChange::Adopt { account: SHOP, config: config("OLD", "old", 1000) }).unwrap();
        create(&mut catalog, LAB, config("A", "a", 10)).unwrap();
        catalog.set_has_jetstream(SHOP, true);
        assert_eq!(create(&mut catalog, LAB, config("B", "b", 10)), Err(ApiError::storage_exceeded()));
        catalog.set_has_jetstream(SHOP, false);
        create(&mut catalog, LAB, config("B", "b", 10)).unwrap();
    }
}
