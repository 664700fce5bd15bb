//! The mesh of routes. Each pair of servers has a pool of connections, and one more for each pinned account.
//!
//! Whoever dials picks the first free place in the pool, and the other side closes a connection whose place is taken.
//! Two servers that dial each other at once may so lose both connections. Each then tries again after a random wait.

mod seeds;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Instant;

use self::seeds::Seeds;
use super::dial::{DialError, DialPlan, DialPurpose};
use super::directory::RoutedServer;
use super::orders::Orders;
use super::own::OwnServer;
use super::refusal::LinkRefusal;
use crate::base::ids::LinkId;
use crate::config;
use crate::protocol::CloseReason;
use crate::protocol::link::{GossipMode, LinkInfo, NameHash};

/// Other servers in one cluster, and the connections of one pool.
const SERVERS_MAX: usize = 1024;
const POOL_SIZE_MAX: i64 = 1024;

/// What one connection of a route carries.
#[derive(Debug, Clone, PartialEq)]
pub enum Lane {
    /// All accounts, since one of the two servers has no pool.
    Only,
    /// The accounts that hash to `index` among `size`, apart from the pinned ones.
    Pooled {
        index: usize,
        size: usize,
        pinned: BTreeSet<String>,
    },
    Pinned(String),
}

struct Server {
    /// The first that it gave, without its client URLs once it is a lame duck.
    info: LinkInfo,
    hash: NameHash,
    pool: Vec<Option<LinkId>>,
    pinned: BTreeMap<String, LinkId>,
    is_pooled: bool,
    /// A connection of its pool has ended since one was last admitted. Gossip may have been lost with it.
    may_have_missed_gossip: bool,
}

impl Server {
    fn first_link(&self) -> Option<LinkId> {
        self.pool.iter().flatten().next().copied()
    }

    fn links(&self) -> impl Iterator<Item = LinkId> {
        self.pool.iter().flatten().chain(self.pinned.values()).copied()
    }

    /// The account of each missing connection; `None` for the pool.
    fn missing<'a>(&'a self, pinned: &'a BTreeSet<String>) -> impl Iterator<Item = Option<&'a String>> {
        let accounts = pinned.iter().filter(|account| self.is_pooled && !self.pinned.contains_key(*account));
        self.pool.contains(&None).then_some(None).into_iter().chain(accounts.map(Some))
    }
}

#[derive(Default)]
pub(super) struct Routes {
    /// By id. Each has a connection at least.
    servers: BTreeMap<String, Server>,
    server_ids: BTreeMap<LinkId, String>,
    seeds: Seeds,
    /// The configured ones, and those that another server has pinned while it ran.
    pinned: BTreeSet<String>,
}

impl Routes {
    /// Follows the config. `before` is the one that was in force.
    pub fn configure(&mut self, now: Instant, own: &OwnServer, before: Option<&config::Cluster>, orders: &mut Orders) {
        let Some(cluster) = &own.links.cluster else { return };
        for server_id in self.seeds.configure(now, &cluster.routes) {
            let links = self.servers.get(&server_id).into_iter().flat_map(Server::links);
            orders.close(links, &LinkRefusal::quiet(CloseReason::RouteRemoved));
        }
        let terms = |it: &config::Cluster| {
            (it.pool_size, it.pinned_accounts.clone(), it.compression.clone(), it.import.clone(), it.export.clone())
        };
        if before.is_none_or(|before| terms(before) != terms(cluster)) {
            self.pinned = cluster.pinned_accounts.iter().cloned().collect();
            self.reconnect_all(orders);
        }
    }

    /// Closes every route, so that each comes back on the present terms.
    pub fn reconnect_all(&self, orders: &mut Orders) {
        orders.close(self.server_ids.keys().copied(), &LinkRefusal::quiet(CloseReason::RouteRemoved));
    }

    /// One connection to each server.
    pub fn first_links(&self) -> impl Iterator<Item = LinkId> {
        self.servers.values().filter_map(Server::first_link)
    }

    pub fn infos(&self) -> impl Iterator<Item = &LinkInfo> {
        self.servers.values().filter(|server| server.first_link().is_some()).map(|server| &server.info)
    }

    pub fn describe(&self) -> Vec<RoutedServer> {
        let describe = |(id, server): (&String, &Server)| RoutedServer {
            id: id.clone(),
            name: server.info.server_name.clone(),
            hash: server.hash,
            is_solicited: self.seeds.leading_to(id).is_some(),
            is_configured: self.seeds.leading_to(id) == Some(true),
            pool_size: if server.is_pooled { server.info.route_pool_size as usize } else { 1 },
            pool: server.pool.clone(),
            pinned: server.pinned.clone(),
        };
        self.servers.iter().map(describe).collect()
    }

    /// Judges the other end of a handshake by its names. A server without a configured cluster name may take the other's.
    pub fn check(
        &mut self,
        own: &mut OwnServer,
        orders: &mut Orders,
        dial: Option<(&DialPlan, SocketAddr)>,
        info: &LinkInfo,
    ) -> Result<(), LinkRefusal> {
        if info.server_id == own.info.server_id {
            dial.into_iter().for_each(|(_, address)| self.seeds.note_own_address(address));
            return Err(LinkRefusal::quiet(CloseReason::DuplicateRoute));
        } else if info.client_id != 0 || !info.gateway.is_empty() || info.server_id.is_empty() {
            return Err(LinkRefusal::new(CloseReason::WrongPort, "attempted to connect to wrong port"));
        } else if info.server_name == own.info.server_name {
            let text = format!("Remote server has a duplicate name: {:?}", info.server_name);
            return Err(LinkRefusal::new(CloseReason::DuplicateServerName, text));
        }
        self.agree_on_name(own, orders, &info.cluster, info.cluster_dynamic)
    }

    /// A configured name beats one that a server has made up. Of two such, the greater wins.
    pub fn agree_on_name(
        &mut self,
        own: &mut OwnServer,
        orders: &mut Orders,
        theirs: &str,
        is_dynamic: bool,
    ) -> Result<(), LinkRefusal> {
        let ours = &*own.cluster_name;
        if theirs.is_empty() || theirs == ours {
            return Ok(());
        } else if !own.is_name_dynamic || is_dynamic && ours > theirs {
            // The other server will take this one's name, if it has none of its own.
            let text = format!("Rejecting connection, cluster name {theirs:?} does not match {ours:?}");
            let text = if is_dynamic { String::new() } else { text };
            return Err(LinkRefusal::new(CloseReason::ClusterNameConflict, text));
        }
        (own.cluster_name, own.is_name_dynamic) = (theirs.into(), is_dynamic);
        self.reconnect_all(orders);
        Ok(())
    }

    /// Gives a connection that has passed `check` its place. `address` is that of its other end.
    pub fn admit(
        &mut self,
        now: Instant,
        (own, orders): (&OwnServer, &mut Orders),
        (link, dial, address): (LinkId, Option<&DialPlan>, SocketAddr),
        info: &LinkInfo,
    ) -> Result<Lane, LinkRefusal> {
        let (account, dial_mode) = match dial.map(|dial| &dial.purpose) {
            Some(DialPurpose::Route { account, is_configured, gossip_mode }) => {
                (account.clone(), Some((*is_configured, *gossip_mode)))
            }
            _ => (Some(info.route_account.clone()).filter(|account| !account.is_empty()), None),
        };
        if dial.is_some_and(|dial| !self.seeds.note_server(dial.id, &info.server_id, address)) {
            return Err(LinkRefusal::quiet(CloseReason::RouteRemoved));
        }
        let wanted_index = dial.is_none().then_some(info.route_pool_idx);
        let was_known = self.servers.get(&info.server_id).is_some_and(|server| server.first_link().is_some());
        let placed = self.place(own, link, (account.clone(), wanted_index), info);
        self.servers.retain(|_, server| server.links().next().is_some());
        let lane = placed?;
        self.server_ids.insert(link, info.server_id.clone());
        self.seeds.note_admission(now, dial.map(|dial| dial.id), &info.server_id, &mut orders.rng);
        let server = self.servers.get_mut(&info.server_id).expect("it has just been placed");
        // The servers that it has not heard of will dial it, and the others ignore the news.
        if account.is_some() || std::mem::take(&mut server.may_have_missed_gossip) || !was_known {
            let route_account = account.unwrap_or_default();
            let own_url = format!("nats-route://{}/", SocketAddr::new(address.ip().to_canonical(), info.port));
            let ip = if info.ip.is_empty() { own_url } else { info.ip.clone() };
            self.gossip(orders, LinkInfo { route_account, ip, nonce: String::new(), ..info.clone() }, dial_mode);
        }
        Ok(lane)
    }

    /// `wanted_index` is the place in the pool that the other server has picked, if it has dialled.
    fn place(
        &mut self,
        own: &OwnServer,
        link: LinkId,
        (account, wanted_index): (Option<String>, Option<i64>),
        info: &LinkInfo,
    ) -> Result<Lane, LinkRefusal> {
        let own_size = own.links.cluster.as_ref().and_then(|cluster| cluster.pool_size);
        let own_size = own_size.filter(|_| info.route_pool_size > 0);
        if info.route_pool_size > POOL_SIZE_MAX {
            return Err(LinkRefusal::violation(format!("A pool has {POOL_SIZE_MAX} routes at most")));
        } else if self.servers.len() >= SERVERS_MAX && !self.servers.contains_key(&info.server_id) {
            return Err(LinkRefusal::violation(format!("A server has routes to {SERVERS_MAX} others at most")));
        }
        let pool_len = own_size.map_or(1, |size| size.max(info.route_pool_size as usize));
        let server = self.servers.entry(info.server_id.clone()).or_insert_with(|| {
            let (hash, pinned) = (NameHash::of(&info.server_id), BTreeMap::new());
            Server {
                info: info.clone(),
                hash,
                pool: Vec::new(),
                pinned,
                is_pooled: own_size.is_some(),
                may_have_missed_gossip: false,
            }
        });
        server.pool.resize(server.pool.len().max(pool_len), None);
        let duplicate = Err(LinkRefusal::quiet(CloseReason::DuplicateRoute));
        if let Some(account) = account {
            if own_size.is_none() || !self.pinned.contains(&account) {
                return Err(LinkRefusal::violation(format!("No route for account {account:?}")));
            }
            let holder = *server.pinned.entry(account.clone()).or_insert(link);
            return if holder == link { Ok(Lane::Pinned(account)) } else { duplicate };
        }
        let index = match wanted_index {
            Some(index) if !(0..pool_len as i64).contains(&index) => {
                let text = format!("Invalid route pool index: {index} - pool size is {pool_len}");
                return Err(LinkRefusal::violation(text));
            }
            Some(index) => Some(index as usize).filter(|&index| server.pool[index].is_none()),
            None => server.pool[..pool_len].iter().position(Option::is_none),
        };
        let Some(index) = index else { return duplicate };
        server.pool[index] = Some(link);
        Ok(own_size.map_or(Lane::Only, |size| Lane::Pooled { index, size, pinned: self.pinned.clone() }))
    }

    /// Tells the other servers of a new one, or of its connection for a pinned account, so that they dial it. `dial` says
    /// whether this server has dialled a configured URL, and with which mode.
    fn gossip(&self, orders: &mut Orders, mut info: LinkInfo, dial: Option<(bool, GossipMode)>) {
        let is_from_gossip = dial.is_some_and(|(is_configured, mode)| !is_configured && mode != GossipMode::Override);
        if is_from_gossip || info.gossip_mode() == GossipMode::Disabled {
            return;
        }
        let (new_id, is_pinned) = (info.server_id.clone(), !info.route_account.is_empty());
        for (id, server) in self.servers.iter().filter(|(id, it)| **id != new_id && (it.is_pooled || !is_pinned)) {
            info.gossip_mode = match dial {
                Some((true, _)) => GossipMode::Override,
                Some((false, _)) => GossipMode::Default,
                None if self.seeds.leading_to(id) == Some(true) => GossipMode::Override,
                None => GossipMode::Disabled,
            } as u8;
            orders.send(server.links().next(), &info);
        }
    }

    /// Acts on an `INFO` that an open route has sent about itself or about a third server.
    pub fn handle_info(&mut self, now: Instant, own: &OwnServer, orders: &mut Orders, link: LinkId, info: &LinkInfo) {
        let (Some(sender), Some(cluster)) = (self.server_ids.get(&link), &own.links.cluster) else { return };
        if !info.route_acc_add_reqid.is_empty() {
            if !info.route_account.is_empty() && self.pinned.len() < POOL_SIZE_MAX as usize {
                orders.send([link], &LinkInfo { route_account: String::new(), ..info.clone() });
                if self.pinned.insert(info.route_account.clone()) {
                    self.reconnect_all(orders);
                }
            }
        } else if info.server_id == *sender {
            if let Some(server) = self.servers.get_mut(sender).filter(|_| info.ldm) {
                server.info.connect_urls.clear();
                server.info.ws_connect_urls.clear();
            }
        } else if info.server_id != own.info.server_id && !self.servers.contains_key(&info.server_id) {
            self.seeds.add_discovered(now, cluster, info, &mut orders.rng);
        }
    }

    pub fn handle_dial_error(
        &mut self,
        now: Instant,
        own: &OwnServer,
        orders: &mut Orders,
        plan: &DialPlan,
        error: &DialError,
    ) {
        self.seeds.handle_dial_error(now, &own.links, plan, error, &mut orders.rng);
    }

    /// Call for every connection that ends, whether or not it was admitted.
    pub fn handle_end(
        &mut self,
        now: Instant,
        own: &OwnServer,
        orders: &mut Orders,
        link: LinkId,
        dial: Option<&DialPlan>,
    ) {
        let retries = own.links.cluster.as_ref().map(|cluster| cluster.retries).unwrap_or_default();
        let Some(id) = self.server_ids.remove(&link) else {
            return dial.into_iter().for_each(|dial| self.seeds.handle_refusal(now, dial.id, retries, &mut orders.rng));
        };
        let server = self.servers.get_mut(&id).expect("a server stays while it has a connection");
        server.may_have_missed_gossip |= server.pool.contains(&Some(link));
        server.pool.iter_mut().for_each(|place| _ = place.take_if(|it| *it == link));
        server.pinned.retain(|_, it| *it != link);
        let is_gone = server.links().next().is_none();
        if is_gone {
            self.servers.remove(&id);
        }
        self.seeds.handle_loss(now, &id, is_gone, retries, &mut orders.rng);
    }

    /// Starts the dials that are due, and returns when the next will be.
    pub fn dial(&mut self, now: Instant, own: &OwnServer, orders: &mut Orders) -> Option<Instant> {
        let cluster = own.links.cluster.as_ref()?;
        let missing = |id: &str| self.servers.get(id).map(|server| server.missing(&self.pinned).collect());
        self.seeds.dial(now, cluster, missing, orders)
    }
}
