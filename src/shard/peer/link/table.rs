//! One shard's open links, by what they must be told, and the work that they have left for later turns.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use hashbrown::HashMap;

use super::interest::RemoteInterest;
use crate::base::ids::{AccountId, ConnId};
use crate::base::log_throttle::LogThrottle;
use crate::cluster::{Directory, LinkKind};
use crate::shard::conn::connections::Connections;
use crate::sublist::announced::{Audiences, Change};

#[derive(Default)]
pub struct LinkTable {
    /// Leaf links and pinned routes, each with its account. The others have `None`.
    by_account: BTreeSet<(Option<AccountId>, ConnId)>,
    /// By [`LinkKind`].
    counts: [usize; 3],
    /// The links that have yet to tell all the interest that was there when they opened.
    pub(super) listing: VecDeque<ConnId>,
    /// What the links that have ended still have in the trie.
    pub(super) ended: VecDeque<RemoteInterest>,
    /// Empty between uses; it only keeps its memory.
    pub(super) changes: Vec<Change>,
    /// The accounts that links have named.
    pub(super) account_ids: HashMap<Box<[u8]>, AccountId>,
    /// For what a link sends and should not.
    pub(super) violations: LogThrottle,
    /// This shard's copy, and its version.
    directory: Option<(u64, Arc<Directory>)>,
}

pub(super) fn audience_of(kind: LinkKind) -> Audiences {
    [Audiences::ROUTES, Audiences::LEAF_LINKS, Audiences::GATEWAYS][kind as usize]
}

impl LinkTable {
    pub(super) fn insert(&mut self, id: ConnId, kind: LinkKind, account: Option<AccountId>) {
        self.by_account.insert((account, id));
        self.counts[kind as usize] += 1;
        self.listing.push_back(id);
    }

    pub(super) fn remove(&mut self, id: ConnId, kind: LinkKind, account: Option<AccountId>) {
        self.by_account.remove(&(account, id));
        self.counts[kind as usize] -= 1;
        self.listing.retain(|&other| other != id);
    }

    pub fn ids(&self) -> impl Iterator<Item = ConnId> {
        self.by_account.iter().map(|&(_, id)| id)
    }

    /// The next link after `previous` that may carry the account. The links may change between calls.
    pub(super) fn next_for(
        &self,
        account: AccountId,
        previous: Option<(Option<AccountId>, ConnId)>,
    ) -> Option<(Option<AccountId>, ConnId)> {
        let from = |account, id| self.by_account.range((account, id)..).next().copied().filter(|it| it.0 == account);
        let (place, id) = previous.map_or((None, ConnId(0)), |(place, id)| (place, ConnId(id.0 + 1)));
        from(place, id).or_else(|| from(Some(account), ConnId(0)).filter(|_| place.is_none()))
    }

    pub(super) fn audiences(&self) -> Audiences {
        let kinds = LinkKind::ALL.into_iter();
        kinds.fold(Audiences::default(), |all, kind| all | audience_of(kind).only_if(self.counts[kind as usize] > 0))
    }
}

impl Connections {
    /// The present directory. It takes a lock only if that has changed.
    pub fn directory(&mut self) -> Arc<Directory> {
        let (cluster, copy) = (&self.shared.cluster, &mut self.links.directory);
        let version = cluster.version();
        copy.take_if(|(copied, _)| *copied != version);
        Arc::clone(&copy.get_or_insert_with(|| (version, cluster.directory())).1)
    }
}
