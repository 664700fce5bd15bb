//! Leaf links: one to each configured remote, and those that other servers have opened.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::dial::{DialError, DialId, DialPlan, DialPurpose, Redial, UrlList, first_host_name};
use super::orders::Orders;
use super::refusal::LinkRefusal;
use crate::base::ids::{AccountId, LinkId};
use crate::config::{LeafRemote, LinkScheme, LinkUrl, Links};
use crate::protocol::CloseReason;
use crate::protocol::link::LinkInfo;

const RECONNECT_INTERVAL: Duration = Duration::from_secs(1);

/// What makes a new link from a leaf node the successor of an earlier one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct LeafKey {
    pub account: AccountId,
    pub server_name: String,
    pub cluster: String,
    pub remote_account: String,
}

struct Remote {
    settings: Arc<LeafRemote>,
    urls: UrlList,
    link: Option<LinkId>,
    redial: Redial,
}

impl Remote {
    fn back_off(&mut self, now: Instant, links: &Links, orders: &mut Orders) {
        self.redial.back_off(now, links.leafnodes.reconnect_interval.unwrap_or(RECONNECT_INTERVAL), &mut orders.rng);
    }

    /// A discovered URL is reached, and logged in to, as the configured ones are.
    fn next_url(&mut self) -> LinkUrl {
        let (url, configured) = (self.urls.take_next(), &self.settings.urls);
        if configured.contains(&url) && url.login.is_some() {
            return url;
        }
        let login = configured.iter().find_map(|url| url.login.clone());
        let like = configured.iter().find(|it| **it == url).unwrap_or(&configured[0]);
        LinkUrl { scheme: like.scheme, path: like.path.clone(), login, ..url }
    }
}

#[derive(Default)]
pub(super) struct Leaves {
    remotes: Vec<Remote>,
    accepted: BTreeMap<LinkId, LeafKey>,
    /// Those of them that name their server and their account.
    by_key: BTreeMap<LeafKey, LinkId>,
}

impl Leaves {
    /// A remote whose settings have changed is dialled anew, and the others are left alone.
    pub fn configure(&mut self, now: Instant, wanted: &[LeafRemote], orders: &mut Orders) {
        let mut before = std::mem::take(&mut self.remotes);
        for settings in wanted {
            let kept = before.iter().position(|remote| *remote.settings == *settings).map(|at| before.remove(at));
            self.remotes.push(kept.unwrap_or_else(|| {
                let mut urls = settings.urls.clone();
                if !settings.no_randomize {
                    orders.rng.shuffle(&mut urls);
                }
                Remote {
                    settings: Arc::new(settings.clone()),
                    urls: UrlList::new(urls),
                    link: None,
                    redial: Redial::new(now),
                }
            }));
        }
        orders.close(before.iter().filter_map(|remote| remote.link), &LinkRefusal::quiet(CloseReason::ClientClosed));
    }

    pub fn accepted(&self) -> impl Iterator<Item = LinkId> {
        self.accepted.keys().copied()
    }

    /// A leaf node that comes back replaces its earlier link, whose end this server may not have noticed.
    /// `max` limits the links that the account has accepted.
    pub fn admit_accepted(
        &mut self,
        link: LinkId,
        key: LeafKey,
        max: Option<usize>,
        orders: &mut Orders,
    ) -> Result<(), LinkRefusal> {
        let earlier = self.by_key.get(&key);
        let others = self.accepted.iter().filter(|(link, other)| other.account == key.account && earlier != Some(link));
        if max.is_some_and(|max| others.take(max).count() == max) {
            return Err(LinkRefusal::new(
                CloseReason::TooManyAccountConnections,
                "maximum account active connections exceeded",
            ));
        }
        if !key.server_name.is_empty() && !key.remote_account.is_empty() {
            let reason = CloseReason::DuplicateLeaf;
            orders.close(self.by_key.insert(key.clone(), link), &LinkRefusal::new(reason, reason.to_string()));
        }
        self.accepted.insert(link, key);
        Ok(())
    }

    fn dialling(&mut self, id: DialId) -> Option<&mut Remote> {
        self.remotes.iter_mut().find(|remote| remote.redial.is_under_way(id))
    }

    pub fn admit_dialled(&mut self, now: Instant, link: LinkId, dial: DialId) -> Result<(), LinkRefusal> {
        let remote = self.dialling(dial).ok_or(LinkRefusal::quiet(CloseReason::ClientClosed))?;
        remote.link = Some(link);
        remote.redial.note_admission(now);
        Ok(())
    }

    /// Notes the other servers of a hub's cluster.
    pub fn handle_info(&mut self, link: LinkId, info: &LinkInfo, orders: &mut Orders) {
        let remote = self.remotes.iter_mut().find(|remote| remote.link == Some(link));
        if let Some(Remote { settings, urls, .. }) = remote.filter(|it| !it.settings.ignore_discovered_servers) {
            let is_websocket = settings.urls[0].scheme != LinkScheme::Nats;
            urls.replace_discovered(
                if is_websocket { &info.ws_connect_urls } else { &info.leafnode_urls },
                &mut orders.rng,
            );
        }
    }

    pub fn handle_dial_error(
        &mut self,
        now: Instant,
        links: &Links,
        orders: &mut Orders,
        plan: &DialPlan,
        error: &DialError,
    ) {
        if let Some(remote) = self.dialling(plan.id) {
            remote.redial.note_unreachable(links, plan, error);
            remote.back_off(now, links, orders);
        }
    }

    /// The remote is not dialled again for `wait` at least.
    pub fn handle_end(
        &mut self,
        now: Instant,
        (links, orders): (&Links, &mut Orders),
        (link, dial): (LinkId, Option<&DialPlan>),
        wait: Duration,
    ) {
        let Some(dial) = dial else {
            if let Some(key) = self.accepted.remove(&link).filter(|key| self.by_key.get(key) == Some(&link)) {
                self.by_key.remove(&key);
            }
            return;
        };
        let is_its = |remote: &&mut Remote| remote.link == Some(link) || remote.redial.is_under_way(dial.id);
        let Some(remote) = self.remotes.iter_mut().find(is_its) else { return };
        match remote.link.take() {
            Some(_) => remote.redial.note_loss(now),
            None => remote.redial.note_refusal(),
        }
        remote.back_off(now, links, orders);
        remote.redial.hold_until(now + wait);
    }

    /// Starts the dials that are due, and returns when the next will be.
    pub fn dial(&mut self, now: Instant, orders: &mut Orders) -> Option<Instant> {
        for remote in self.remotes.iter_mut().filter(|remote| remote.link.is_none() && remote.redial.is_due(now)) {
            let purpose = DialPurpose::Leaf(Arc::clone(&remote.settings));
            let plan = orders.plan(remote.next_url(), first_host_name(&remote.settings.urls), purpose);
            remote.redial.begin(orders.dial(plan));
        }
        self.remotes.iter().filter(|remote| remote.link.is_none()).filter_map(|remote| remote.redial.due_at()).min()
    }
}
