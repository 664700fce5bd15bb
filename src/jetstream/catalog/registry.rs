//! Keeps the [`Catalog`] and this server's [`LocalPlacement`] in step, behind one lock that no publish takes.
//!
//! A name or a subject is given up only once that is durable, so no crash leaves an account two streams with the same
//! one. Lists are made from what each stream last reported as durable, and ask no other shard anything.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use tracing::debug;

use super::account::{ApiCounts, JetStreamAccount, Quota};
use super::lineage::DirectGetClaims;
use super::listing::Listing;
use super::placement::LocalPlacement;
pub use super::placement::Place;
use super::proposal::Proposal;
use super::state::{Catalog, CatalogChange, Limits};
use crate::base::ids::{AccountId, ShardId};
use crate::jetstream::address::{Address, StreamSlot};
use crate::jetstream::api::response::{Page, Usage};
use crate::jetstream::api::{ApiError, Storage, StreamConfig};
use crate::jetstream::host::Host;
use crate::jetstream::stream::{RecoveredStream, Stream};
use crate::store::Folder;

/// Which of an account's streams a list is of.
#[derive(Clone, Copy)]
pub struct ListQuery<'a> {
    /// The streams capture a subject that this matches.
    pub filter: Option<&'a str>,
    pub includes_offline: bool,
    pub offset: usize,
    pub limit: usize,
}

/// Builds a new stream once the catalog has taken it and it has a place.
pub type MakeStream = Box<dyn FnOnce(&dyn Host, Place, Folder) -> Stream + Send>;

/// A change that has been proposed and has yet to take effect.
struct Pending {
    change: CatalogChange,
    /// Only for a creation.
    make: Option<MakeStream>,
    proposal: Proposal,
}

struct Streams {
    catalog: Catalog,
    placement: LocalPlacement,
    /// A stream has a few of these at most, and the API's clients pause while many of their creations wait.
    pending: VecDeque<Pending>,
    /// Whether a change waits until it has been agreed on. Otherwise it takes effect as it is proposed.
    awaits_agreement: bool,
    server_tags: Arc<[String]>,
    /// Why no stream may be created for now.
    suspension: Option<String>,
}

/// A method that is given an account expects it to have been enrolled.
pub struct Registry {
    streams: Mutex<Streams>,
    /// The bytes of all accounts together.
    pub quota: Arc<Quota>,
    pub api: ApiCounts,
    pub direct_get_claims: DirectGetClaims,
}

impl Streams {
    fn propose(&mut self, host: &dyn Host, change: CatalogChange, make: Option<MakeStream>) -> Proposal {
        let proposal = Proposal::default();
        let pending = Pending { change, make, proposal: proposal.clone() };
        if self.awaits_agreement {
            self.pending.push_back(pending);
        } else {
            self.apply(host, pending);
        }
        proposal
    }

    /// Makes a change in the catalog, has the placement follow it, and tells the proposer.
    fn apply(&mut self, host: &dyn Host, Pending { change, make, proposal }: Pending) {
        let is_removal = matches!(change, CatalogChange::Remove(_));
        let outcome = self.catalog.apply(change).map(|slot| {
            // Of two creations of one name, the second finds the first one's stream.
            if let Some(make) = make.filter(|_| !self.placement.is_placed(slot)) {
                let folder = self.placement.next_folder();
                self.place(slot, folder, |place| make(host, place, folder));
            }
            let address = self.placement.address(slot);
            if is_removal {
                self.placement.remove(slot);
            }
            address
        });
        proposal.decide(outcome);
    }

    fn place(&mut self, slot: StreamSlot, folder: Folder, make: impl FnOnce(Place) -> Stream) -> Address {
        let address = self.placement.place(self.catalog.account_of(slot), slot, folder, make);
        debug!("Stream '{}' is on shard {}", self.catalog.config(slot).name, address.shard.0);
        address
    }

    fn limits(&self, account: AccountId, server: &Quota) -> Limits {
        let js_account = &self.placement.account(account).js_account;
        let effective_limits = js_account.effective_limits();
        Limits {
            streams_max: effective_limits.streams_max(),
            consumers_max: effective_limits.consumers.account_consumers_max,
            account: js_account.quota.capacity(),
            server: server.capacity(),
            server_tags: Arc::clone(&self.server_tags),
        }
    }
}

impl Registry {
    /// New streams get directories after `last_folder`.
    pub fn new(shards: usize, last_folder: Folder) -> Self {
        let streams = Mutex::new(Streams {
            catalog: Catalog::default(),
            placement: LocalPlacement::new(shards, last_folder),
            pending: VecDeque::new(),
            awaits_agreement: false,
            server_tags: Arc::default(),
            suspension: None,
        });
        Self {
            streams,
            quota: Arc::default(),
            api: ApiCounts::default(),
            direct_get_claims: DirectGetClaims::default(),
        }
    }

    fn streams(&self) -> MutexGuard<'_, Streams> {
        self.streams.lock().expect("a panic aborts")
    }

    /// An account that is new to the registry has no JetStream.
    pub fn enrol(&self, account: AccountId, name: &str) {
        self.streams().placement.enrol(account, name);
    }

    pub fn js_account(&self, account: AccountId) -> Arc<JetStreamAccount> {
        Arc::clone(&self.streams().placement.account(account).js_account)
    }

    pub fn js_accounts(&self) -> Vec<(AccountId, Arc<JetStreamAccount>)> {
        self.streams().placement.accounts().map(|(id, own)| (id, Arc::clone(&own.js_account))).collect()
    }

    /// Has the shards bring the account's streams into line with it, and returns how many there are.
    pub fn review(&self, account: AccountId) -> usize {
        let Streams { catalog, placement, .. } = &mut *self.streams();
        catalog.set_has_jetstream(account, placement.account(account).js_account.is_served());
        catalog.streams_of(account).for_each(|slot| placement.ask_for_review(slot));
        catalog.streams_of(account).count()
    }

    pub fn poll_review(&self, shard: ShardId) -> Option<StreamSlot> {
        self.streams().placement.poll_review(shard)
    }

    pub fn find(&self, account: AccountId, name: &str) -> Option<Address> {
        let streams = self.streams();
        streams.catalog.find(account, name).map(|slot| streams.placement.address(slot))
    }

    /// The config of an offline stream is not known.
    pub fn config(&self, account: AccountId, name: &str) -> Option<Arc<StreamConfig>> {
        let Streams { catalog, placement, .. } = &*self.streams();
        let slot = catalog.find(account, name).filter(|slot| !placement.account(account).offline.contains(slot))?;
        Some(Arc::clone(catalog.config(slot)))
    }

    pub fn is_full(&self) -> bool {
        self.streams().catalog.is_full()
    }

    pub fn is_subject_taken(&self, account: AccountId, filter: &str) -> bool {
        self.streams().catalog.is_subject_taken(account, filter)
    }

    pub fn set_server_tags(&self, tags: &[String]) {
        self.streams().server_tags = tags.into();
    }

    /// No stream is created until this is called with no cause.
    pub fn suspend_creation(&self, cause: Option<String>) {
        self.streams().suspension = cause;
    }

    /// Takes in a stream from the disk, whatever today's limits are. It stays parked until its account has JetStream.
    pub fn restore(
        &self,
        account: AccountId,
        config: Arc<StreamConfig>,
        folder: Folder,
        make: impl FnOnce(Place) -> Stream,
    ) -> Address {
        let mut streams = self.streams();
        let slot = streams.catalog.apply(CatalogChange::Adopt { account, config }).expect("no limit applies to it");
        let address = streams.place(slot, folder, make);
        if streams.placement.account(account).js_account.is_served() {
            streams.placement.ask_for_review(slot);
        }
        address
    }

    /// From now on, changes wait for [`Registry::apply_next`].
    #[cfg(test)]
    pub fn await_agreement(&self) {
        self.streams().awaits_agreement = true;
    }

    #[cfg(test)]
    pub fn pending_count(&self) -> usize {
        self.streams().pending.len()
    }

    /// Applies the oldest change that waits, which has been agreed on.
    #[cfg(test)]
    pub fn apply_next(&self, host: &dyn Host) {
        let mut streams = self.streams();
        let pending = streams.pending.pop_front().expect("only a proposed change is agreed on");
        streams.apply(host, pending);
    }

    /// The outcome is the account's stream of this config's name, which `make` supplies if there is none by then.
    pub fn propose_creation(
        &self,
        host: &dyn Host,
        account: AccountId,
        config: Arc<StreamConfig>,
        make: MakeStream,
    ) -> Result<Proposal, ApiError> {
        let mut streams = self.streams();
        if let Some(cause) =
            streams.suspension.as_ref().filter(|_| streams.catalog.find(account, &config.name).is_none())
        {
            return Err(ApiError::stream_create_failed(format_args!(
                "the name may belong to a stream whose own name cannot be read: {cause}"
            )));
        }
        let limits = streams.limits(account, &self.quota);
        Ok(streams.propose(host, CatalogChange::Create { account, config, limits }, Some(make)))
    }

    /// Claims what a new config needs. `confirm_update` gives up what only the old one did.
    pub fn propose_update(&self, host: &dyn Host, address: Address, config: Arc<StreamConfig>) -> Proposal {
        let mut streams = self.streams();
        let limits = Some(streams.limits(address.account, &self.quota));
        streams.propose(host, CatalogChange::BeginUpdate { slot: address.slot, config, limits }, None)
    }

    pub fn confirm_update(&self, host: &dyn Host, slot: StreamSlot) -> Proposal {
        self.streams().propose(host, CatalogChange::ConfirmUpdate(slot), None)
    }

    pub fn propose_removal(&self, host: &dyn Host, slot: StreamSlot) -> Proposal {
        self.streams().propose(host, CatalogChange::Remove(slot), None)
    }

    /// The stream in this slot, if it is this shard's and has not been taken.
    pub fn unpark(&self, shard: ShardId, slot: StreamSlot) -> Option<Box<Stream>> {
        self.streams().placement.unpark(shard, slot)
    }

    /// `None` once the stream is online or deleted.
    pub fn offline_listing(&self, address: Address) -> Option<Arc<Listing>> {
        let placement = &self.streams().placement;
        placement.is_offline(address).then(|| Arc::clone(placement.listing(address.slot)))
    }

    /// Has the stream's shard review it, and find `saved` through `take_reopened`.
    pub fn offer_reopened(&self, address: Address, saved: RecoveredStream) {
        self.streams().placement.offer_reopened(address, saved);
    }

    pub fn take_reopened(&self, slot: StreamSlot) -> Option<Box<RecoveredStream>> {
        self.streams().placement.take_reopened(slot)
    }

    /// Gives an offline stream its real config, whatever today's limits are.
    pub fn bring_online(&self, host: &dyn Host, address: Address, config: &Arc<StreamConfig>) {
        let (mut streams, slot) = (self.streams(), address.slot);
        streams.propose(host, CatalogChange::BeginUpdate { slot, config: Arc::clone(config), limits: None }, None);
        streams.propose(host, CatalogChange::ConfirmUpdate(slot), None);
        streams.placement.mark_online(address);
    }

    pub fn revision(&self) -> u64 {
        self.streams().catalog.revision()
    }

    /// Each file stream's directory, account and config.
    pub fn file_streams(&self) -> Vec<(Folder, Arc<str>, Arc<StreamConfig>)> {
        let Streams { catalog, placement, .. } = &*self.streams();
        let account_of = |slot| Arc::clone(&placement.account(catalog.account_of(slot)).js_account.name);
        let in_files = placement.folders().filter(|&(slot, _)| catalog.config(slot).storage == Storage::File);
        in_files.map(|(slot, folder)| (folder, account_of(slot), Arc::clone(catalog.config(slot)))).collect()
    }

    /// The listings of the account's streams, sorted by name. They are read after the lock is given up.
    pub fn listings(&self, account: AccountId) -> Vec<(Address, Arc<Listing>)> {
        let Streams { catalog, placement, .. } = &*self.streams();
        catalog.streams_of(account).map(|slot| (placement.address(slot), Arc::clone(placement.listing(slot)))).collect()
    }

    /// One page of the account's durable streams, sorted by name.
    pub fn page(&self, account: AccountId, query: ListQuery<'_>) -> (Page, Vec<Arc<Listing>>) {
        let Streams { catalog, placement, .. } = &*self.streams();
        let own = placement.account(account);
        let listed = own.listing.streams();
        let mut streams = query.filter.map_or(Cow::Borrowed(&listed[..]), |filter| {
            let position = |slot| listed.binary_search_by(|(name, _)| (**name).cmp(&catalog.config(slot).name)).ok();
            let positions: BTreeSet<_> = catalog.capturing(account, filter).into_iter().filter_map(position).collect();
            positions.into_iter().map(|position| listed[position].clone()).collect()
        });
        if !query.includes_offline && !own.offline.is_empty() {
            streams.to_mut().retain(|(_, slot)| !own.offline.contains(slot));
        }
        let page = Page::new(streams.len(), query.offset, query.limit);
        (page, page.select(&*streams).map(|&(_, slot)| Arc::clone(placement.listing(slot))).collect())
    }

    /// The names of up to `count_max` of the account's offline streams that capture what `filter` matches, with causes.
    pub fn offline(&self, account: AccountId, filter: Option<&str>, count_max: usize) -> BTreeMap<String, String> {
        let Streams { catalog, placement, .. } = &*self.streams();
        let slots = placement.account(account).offline.iter().copied();
        let matching = slots.filter(|&slot| filter.is_none_or(|filter| catalog.config(slot).overlaps(filter)));
        let described = |slot| Some((catalog.config(slot).name.clone(), placement.listing(slot).offline_cause()?));
        matching.filter_map(described).take(count_max).collect()
    }

    /// The sums over the account's durable streams, their number, and that of their consumers.
    pub fn usage(&self, account: AccountId) -> (Usage, usize, usize) {
        let listing = Arc::clone(&self.streams().placement.account(account).listing);
        let ((usage, consumers), streams) = (listing.usage(), listing.streams().len());
        (usage, streams, consumers)
    }

    /// The durable stream whose name sorts last. The account need not be enrolled.
    pub fn last_listed(&self, account: AccountId) -> Option<Address> {
        let placement = &self.streams().placement;
        let slot = placement.find_account(account)?.listing.streams().last()?.1;
        Some(placement.address(slot))
    }
}
