//! Where this server keeps each stream of the catalog: on which shard, and in which directory.
//!
//! No thread hands a stream to a shard directly. The stream is parked here, and its shard takes it when it first needs it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::account::JetStreamAccount;
use super::account::listing::AccountListing;
use super::listing::Listing;
use crate::base::ids::{AccountId, ShardId};
use crate::jetstream::address::{Address, StreamSlot};
use crate::jetstream::stream::{RecoveredStream, Stream};
use crate::store::Folder;

/// What a stream is given when it is placed.
pub struct Place {
    pub address: Address,
    pub js_account: Arc<JetStreamAccount>,
    pub listing: Arc<Listing>,
}

struct LocalStream {
    address: Address,
    listing: Arc<Listing>,
    /// A memory stream makes no use of it.
    folder: Folder,
    /// The stream itself, until its shard takes it.
    parked: Option<Box<Stream>>,
    /// What is to replace an offline stream, until its shard takes it.
    reopened: Option<Box<RecoveredStream>>,
}

#[derive(Default)]
pub struct LocalAccount {
    pub js_account: Arc<JetStreamAccount>,
    pub listing: Arc<AccountListing>,
    /// The streams whose files could not be opened.
    pub offline: BTreeSet<StreamSlot>,
}

#[derive(Clone, Default)]
struct ShardStreams {
    count: usize,
    /// The streams that the shard has yet to take from the disk, or whose accounts a reload has changed.
    to_review: Vec<StreamSlot>,
}

/// A method that is given an account expects it to have been enrolled.
pub struct LocalPlacement {
    streams: BTreeMap<StreamSlot, LocalStream>,
    accounts: BTreeMap<usize, LocalAccount>,
    shards: Vec<ShardStreams>,
    last_generation: u32,
    last_folder: Folder,
}

impl LocalPlacement {
    /// New streams get directories after `last_folder`.
    pub fn new(shards: usize, last_folder: Folder) -> Self {
        let shards = vec![ShardStreams::default(); shards];
        Self { streams: BTreeMap::new(), accounts: BTreeMap::new(), shards, last_generation: 0, last_folder }
    }

    pub fn enrol(&mut self, account: AccountId, name: &str) {
        let js_account = || Arc::new(JetStreamAccount::named(name.into()));
        let new = || LocalAccount { js_account: js_account(), ..LocalAccount::default() };
        self.accounts.entry(account.index()).or_insert_with(new);
    }

    pub fn find_account(&self, account: AccountId) -> Option<&LocalAccount> {
        self.accounts.get(&account.index())
    }

    pub fn account(&self, account: AccountId) -> &LocalAccount {
        self.find_account(account).expect("it was enrolled")
    }

    fn account_mut(&mut self, account: AccountId) -> &mut LocalAccount {
        self.accounts.get_mut(&account.index()).expect("it was enrolled")
    }

    pub fn accounts(&self) -> impl Iterator<Item = (AccountId, &LocalAccount)> {
        self.accounts.iter().map(|(&id, account)| (AccountId(id as u32), account))
    }

    pub fn next_folder(&mut self) -> Folder {
        self.last_folder.0 += 1;
        self.last_folder
    }

    /// Parks the stream that `make` builds for the shard that has the fewest.
    pub fn place(
        &mut self,
        account: AccountId,
        slot: StreamSlot,
        folder: Folder,
        make: impl FnOnce(Place) -> Stream,
    ) -> Address {
        let emptiest = ShardId::all(self.shards.len()).min_by_key(|id| self.shards[id.index()].count);
        let shard = emptiest.expect("there is a shard");
        self.shards[shard.index()].count += 1;
        self.last_generation = self.last_generation.wrapping_add(1);
        let address = Address { account, shard, slot, generation: self.last_generation };
        let own = self.account_mut(account);
        let listing = Arc::new(Listing::new(Arc::clone(&own.listing), slot));
        let stream = make(Place { address, js_account: Arc::clone(&own.js_account), listing: Arc::clone(&listing) });
        if listing.offline_cause().is_some() {
            own.offline.insert(slot);
        }
        let parked = Some(Box::new(stream));
        self.streams.insert(slot, LocalStream { address, listing, folder, parked, reopened: None });
        address
    }

    pub fn remove(&mut self, slot: StreamSlot) {
        let LocalStream { address, listing, .. } = self.streams.remove(&slot).expect("it was placed");
        listing.withdraw();
        self.account_mut(address.account).offline.remove(&slot);
        self.shards[address.shard.index()].count -= 1;
    }

    pub fn is_placed(&self, slot: StreamSlot) -> bool {
        self.streams.contains_key(&slot)
    }

    pub fn address(&self, slot: StreamSlot) -> Address {
        self.streams[&slot].address
    }

    pub fn listing(&self, slot: StreamSlot) -> &Arc<Listing> {
        &self.streams[&slot].listing
    }

    pub fn folders(&self) -> impl Iterator<Item = (StreamSlot, Folder)> {
        self.streams.iter().map(|(&slot, stream)| (slot, stream.folder))
    }

    /// The stream in this slot, if it is this shard's and has not been taken.
    pub fn unpark(&mut self, shard: ShardId, slot: StreamSlot) -> Option<Box<Stream>> {
        self.streams.get_mut(&slot).filter(|stream| stream.address.shard == shard)?.parked.take()
    }

    /// Has the stream's shard look at it again.
    pub fn ask_for_review(&mut self, slot: StreamSlot) {
        let shard = self.address(slot).shard;
        self.shards[shard.index()].to_review.push(slot);
    }

    pub fn poll_review(&mut self, shard: ShardId) -> Option<StreamSlot> {
        self.shards[shard.index()].to_review.pop()
    }

    /// False once the stream is online or deleted.
    pub fn is_offline(&self, address: Address) -> bool {
        self.streams.get(&address.slot).is_some_and(|stream| stream.address == address)
            && self.account(address.account).offline.contains(&address.slot)
    }

    /// Has the stream's shard review it, and find `saved` through `take_reopened`.
    pub fn offer_reopened(&mut self, address: Address, saved: RecoveredStream) {
        if let Some(stream) = self.streams.get_mut(&address.slot).filter(|stream| stream.address == address) {
            stream.reopened = Some(Box::new(saved));
            self.ask_for_review(address.slot);
        }
    }

    pub fn take_reopened(&mut self, slot: StreamSlot) -> Option<Box<RecoveredStream>> {
        self.streams.get_mut(&slot)?.reopened.take()
    }

    pub fn mark_online(&mut self, address: Address) {
        self.account_mut(address.account).offline.remove(&address.slot);
    }
}
