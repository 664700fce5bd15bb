//! Tells the servers at the other ends of a shard's links what this one wants.
//!
//! A new link lists all of it, a slice in each turn and no faster than the other server reads. Changes go out at once,
//! and always before the link's next message.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::table::audience_of;
use super::{Link, OpenLink};
use crate::base::ids::{AccountId, ConnId, Via};
use crate::protocol::link::{Dialect, GatewayCommand, Interest, LinkInfo, write_interest};
use crate::shard::conn::connections::Connections;
use crate::subject::Walk;
use crate::sublist::announced::{Change, Tally, Viewer, split_key};

/// The keys that one slice looks at. An account counts as `ACCOUNT_COST` of them.
const KEYS_PER_SLICE_MAX: usize = 512;
const ACCOUNT_COST: usize = 16;
/// A listing waits while its link has this much output.
const LISTED_BYTES_ENOUGH: usize = 256 << 10;
/// By this time, interest has reached the other clusters.
const INTEREST_SPREADS_WITHIN: Duration = Duration::from_secs(2);

/// One link's progress.
pub struct Announcer {
    /// The account that the listing has reached, and its last key that was listed.
    cursor: (AccountId, Option<Arc<[u8]>>),
    role: Role,
}

enum Role {
    Route,
    LeafLink {
        is_isolated: bool,
    },
    /// nats-server ignores an account's interest until it has been told that all of it will come.
    InboundGateway {
        introduced: BTreeSet<AccountId>,
    },
    /// It tells nothing. It notes until when each account may have interest that the other cluster does not know yet.
    OutboundGateway {
        all_until: Instant,
        new_until: HashMap<AccountId, Instant>,
    },
}

impl Announcer {
    pub(super) fn new(link: &Link, account: Option<AccountId>, is_isolated: bool, now: Instant) -> Self {
        let role = match link.dialect {
            Dialect::Route { .. } => Role::Route,
            Dialect::Leaf => Role::LeafLink { is_isolated },
            Dialect::Gateway if link.dial.is_none() => Role::InboundGateway { introduced: BTreeSet::new() },
            Dialect::Gateway => {
                Role::OutboundGateway { all_until: now + INTEREST_SPREADS_WITHIN, new_until: HashMap::new() }
            }
        };
        Self { cursor: (account.unwrap_or_default(), None), role }
    }

    pub fn is_isolated(&self) -> bool {
        matches!(self.role, Role::LeafLink { is_isolated: true })
    }

    /// Whether a request over this gateway needs a route in its reply subject.
    #[inline]
    pub(super) fn may_outrun_interest(&self, account: AccountId, now: Instant) -> bool {
        let Role::OutboundGateway { all_until, new_until } = &self.role else { return false };
        now < *all_until || new_until.get(&account).is_some_and(|&until| now < until)
    }
}

/// Writes one account's lines for one link.
struct Lines<'a> {
    open: &'a OpenLink,
    dialect: Dialect,
    account_name: &'a str,
    walk: &'a mut Walk,
    out: &'a mut Vec<u8>,
}

impl Lines<'_> {
    /// `leaf` is whose interest a route is to be told of. With `is_news`, it also tells that there is none.
    fn write(&mut self, key: &[u8], tally: Option<&Tally>, leaf: Option<&[u8]>, is_news: bool) {
        let (origin, is_isolated) = (&*self.open.origin, self.open.announcer.is_isolated());
        let (viewer, leaf) = match self.open.via {
            Via::Route | Via::Local => (Viewer::Route { leaf }, leaf),
            Via::Leaf => (Viewer::Leaf { origin, is_isolated }, None),
            Via::Hub => (Viewer::Hub { origin, is_isolated }, None),
            Via::Gateway => (Viewer::Gateway, None),
        };
        let (weight, (filter, group)) = (tally.map_or(0, |tally| tally.weight_for(viewer, key)), split_key(key));
        if (weight > 0 || is_news) && self.open.rules.announces(filter, self.walk) {
            let interest = Interest { account: self.account_name.as_bytes(), filter, group, origin: leaf, weight };
            write_interest(self.dialect, &interest, self.out);
        }
    }
}

impl Connections {
    /// Call before a message is written to a link, and in each turn.
    #[inline(always)]
    pub fn announce_changes(&mut self) {
        if self.shared.sublist.changes.has_changes(self.id) {
            self.take_changes();
        }
    }

    #[inline(never)]
    fn take_changes(&mut self) {
        let mut changes = std::mem::take(&mut self.links.changes);
        self.shared.sublist.changes.take(self.id, &mut changes);
        for change in changes.drain(..) {
            let (name, mut previous) = (self.shared.sublist.account_name(change.account), None);
            while let Some(next @ (_, id)) = self.links.next_for(change.account, previous) {
                previous = Some(next);
                self.announce_change(id, &change, &name);
            }
        }
        self.links.changes = changes;
    }

    fn announce_change(&mut self, id: ConnId, Change { account, key, leaf, audiences }: &Change, account_name: &str) {
        let Some(Link { kind, dialect, open: Some(open), .. }) = self.table[id].peer.link_mut() else { return };
        // A leaf cluster's own change makes no difference to what it is told.
        let is_its_own = leaf.as_ref() == Some(&open.origin);
        if !audiences.overlap(audience_of(*kind)) || !open.scope.announces(*account, account_name) || is_its_own {
            return;
        } else if let Role::OutboundGateway { new_until, .. } = &mut open.announcer.role {
            new_until.insert(*account, self.now + INTEREST_SPREADS_WITHIN);
            return;
        }
        let mut out = std::mem::take(&mut self.scratch);
        out.clear();
        introduce(open, (*account, account_name), &self.settings.config, &mut out);
        let mut lines = Lines { open, dialect: *dialect, account_name, walk: &mut self.walk, out: &mut out };
        self.shared
            .sublist
            .read_announced(self.id, |all| lines.write(key, all.get(*account, key), leaf.as_deref(), true));
        self.write(id, &out);
        self.scratch = out;
    }

    /// Whether a listing could go on now.
    pub fn has_listing_due(&self) -> bool {
        self.links.listing.iter().any(|&id| self.table[id].socket.output.len() < LISTED_BYTES_ENOUGH)
    }

    /// Lists a slice for the first link that has room.
    pub fn continue_listing(&mut self) {
        let has_room = |&id: &ConnId| self.table[id].socket.output.len() < LISTED_BYTES_ENOUGH;
        let next = self.links.listing.iter().position(has_room).and_then(|at| self.links.listing.remove(at));
        next.into_iter().for_each(|id| self.list_slice(id));
    }

    fn list_slice(&mut self, id: ConnId) {
        let Some(Link { dialect, open: Some(open), .. }) = self.table[id].peer.link_mut() else { return };
        if matches!(open.announcer.role, Role::OutboundGateway { .. }) {
            return;
        }
        let (sublist, mut out, mut budget) =
            (&self.shared.sublist, std::mem::take(&mut self.scratch), KEYS_PER_SLICE_MAX);
        out.clear();
        let account_count = sublist.read_announced(self.id, |all| all.account_count());
        let end = open.scope.only().map_or(account_count, |only| only.index() + 1);
        let (mut account, mut last_key) = std::mem::take(&mut open.announcer.cursor);
        while account.index() < end && budget > 0 {
            let account_name = &*sublist.account_name(account);
            // An account that is gone, or that only another server has named, would be an error over there.
            let is_absent = self.accounts.find(account).is_some_and(|it| !it.exists);
            if !is_absent && open.scope.announces(account, account_name) {
                introduce(open, (account, account_name), &self.settings.config, &mut out);
                let mut lines = Lines { open, dialect: *dialect, account_name, walk: &mut self.walk, out: &mut out };
                last_key = sublist.read_announced(self.id, |all| {
                    let mut keys = all.keys_after(account, last_key.as_deref());
                    let last = keys.find(|(key, tally)| {
                        let leaves = tally.leaves().filter(|_| dialect.is_route()).map(Some);
                        leaves.chain([None]).for_each(|leaf| lines.write(key, Some(tally), leaf, false));
                        budget -= 1;
                        budget == 0 || lines.out.len() >= LISTED_BYTES_ENOUGH
                    });
                    last.map(|(key, _)| Arc::clone(key))
                });
                if last_key.is_some() {
                    break;
                }
            }
            (account, last_key) = (AccountId(account.0 + 1), None);
            budget = budget.saturating_sub(ACCOUNT_COST);
        }
        open.announcer.cursor = (account, last_key);
        if account.index() < end {
            self.links.listing.push_back(id);
        }
        self.write(id, &out);
        self.scratch = out;
    }
}

fn introduce(
    open: &mut OpenLink,
    (account, name): (AccountId, &str),
    config: &crate::config::Config,
    out: &mut Vec<u8>,
) {
    if let (Role::InboundGateway { introduced }, Some(gateway)) = (&mut open.announcer.role, &config.links.gateway)
        && introduced.insert(account)
    {
        for command in [GatewayCommand::AllSubsStart, GatewayCommand::AllSubsComplete] {
            out.extend(LinkInfo::of_account_command(&gateway.name, command, name).line());
        }
    }
}
