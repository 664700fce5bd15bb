//! Joins routes, leaf links and gateways: what is learnt over one kind of link is passed on over the others.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::dial::{DialError, DialPlan, DialPurpose};
use super::directory::Directory;
use super::gateways::Gateways;
use super::leaves::{LeafKey, Leaves};
use super::orders::{Order, Orders};
use super::own::{Endpoints, LinkKind, OwnServer};
use super::refusal::LinkRefusal;
use super::routes::{Lane, Routes};
use crate::base::ids::LinkId;
use crate::config::Links;
use crate::protocol::link::{LinkInfo, NameHash, ReplyRoute};
use crate::protocol::{CloseReason, ServerInfo};

pub struct Topology {
    own: OwnServer,
    routes: Routes,
    leaves: Leaves,
    gateways: Gateways,
    orders: Orders,
    directory: Arc<Directory>,
    is_directory_stale: bool,
    /// As in nats-server, clients are told of no server, not even of this one, until another has offered itself.
    has_had_client_urls: bool,
    is_stopping: bool,
}

impl Topology {
    pub(super) fn new(links: &Links, info: &ServerInfo) -> Self {
        let seed = info.server_id.bytes().fold(0_u64, |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into()));
        let (routes, leaves, gateways, directory) = Default::default();
        let mut topology = Self {
            own: OwnServer::new(links, info),
            routes,
            leaves,
            gateways,
            orders: Orders::new(seed),
            directory,
            is_directory_stale: true,
            has_had_client_urls: false,
            is_stopping: false,
        };
        topology.directory = Arc::new(topology.build_directory());
        topology
    }

    /// Call once the listeners are open.
    pub fn start(&mut self, now: Instant, endpoints: Endpoints) {
        self.own.endpoints = endpoints;
        self.follow_config(now, None);
    }

    pub fn reload(&mut self, now: Instant, links: &Links, info: &ServerInfo, endpoints: Endpoints) {
        let (before, name_before) =
            (std::mem::replace(&mut self.own.links, links.clone()), self.own.cluster_name.clone());
        self.own.info = info.clone();
        self.own.endpoints = endpoints;
        self.own.follow_configured_name();
        self.follow_config(now, Some(&before));
        // A route's interest is counted for leaf links only if there could be any when the route came.
        if name_before != self.own.cluster_name || links.has_leafnodes() && !before.has_leafnodes() {
            self.routes.reconnect_all(&mut self.orders);
        }
    }

    fn follow_config(&mut self, now: Instant, before: Option<&Links>) {
        let Self { own, orders, .. } = self;
        self.routes.configure(now, own, before.and_then(|before| before.cluster.as_ref()), orders);
        self.leaves.configure(now, &own.links.leafnodes.remotes, orders);
        own.links.gateway.iter().for_each(|gateway| self.gateways.configure(now, gateway, orders));
        self.is_directory_stale = true;
    }

    /// Has the other servers stop offering this one to their clients. Its links carry on.
    pub fn enter_lame_duck(&mut self) {
        self.own.is_lame_duck = true;
        self.orders.send(self.routes.first_links(), &LinkInfo { ldm: true, ..self.own.route_info() });
        self.is_directory_stale = true;
    }

    /// Nobody is dialled from now on.
    pub fn stop(&mut self) {
        self.is_stopping = true;
    }

    /// Starts the dials that are due, and returns when to call this again if nothing happens first.
    pub fn advance(&mut self, now: Instant) -> Option<Instant> {
        let Self { own, orders, is_stopping: false, .. } = self else { return None };
        let gateways = own.links.gateway.as_ref().and_then(|gateway| self.gateways.dial(now, gateway, orders));
        [self.routes.dial(now, own, orders), self.leaves.dial(now, orders), gateways].into_iter().flatten().min()
    }

    pub fn poll_order(&mut self) -> Option<Order> {
        self.orders.queue.pop_front()
    }

    /// What this server says of itself on a link, apart from what depends on the link.
    pub fn info(&self, kind: LinkKind) -> LinkInfo {
        let Directory { leaf_urls, websocket_urls, gateway_urls, .. } = &*self.directory;
        match kind {
            LinkKind::Route => self.own.route_info(),
            LinkKind::Leaf => LinkInfo {
                leafnode_urls: leaf_urls.clone(),
                ws_connect_urls: websocket_urls.clone(),
                ..self.own.leaf_info()
            },
            LinkKind::Gateway => LinkInfo { gateway_urls: gateway_urls.clone(), ..self.own.gateway_info() },
        }
    }

    /// Judges each `INFO` of a route's handshake.
    pub fn check_route(
        &mut self,
        dial: Option<&DialPlan>,
        address: SocketAddr,
        info: &LinkInfo,
    ) -> Result<(), LinkRefusal> {
        self.is_directory_stale = true;
        self.routes.check(&mut self.own, &mut self.orders, dial.zip(Some(address)), info)
    }

    pub fn agree_on_name(&mut self, theirs: &str, is_dynamic: bool) -> Result<(), LinkRefusal> {
        self.is_directory_stale = true;
        self.routes.agree_on_name(&mut self.own, &mut self.orders, theirs, is_dynamic)
    }

    /// `connection` is the link, its dial if this server has made it, and the address of its other end.
    pub fn admit_route(
        &mut self,
        now: Instant,
        connection: (LinkId, Option<&DialPlan>, SocketAddr),
        info: &LinkInfo,
    ) -> Result<Lane, LinkRefusal> {
        self.is_directory_stale = true;
        let lane = self.routes.admit(now, (&self.own, &mut self.orders), connection, info)?;
        if matches!(lane, Lane::Only | Lane::Pooled { index: 0, .. }) {
            self.gateways.tell_route(connection.0, &self.own.info.server_id, &mut self.orders);
        }
        Ok(lane)
    }

    pub fn admit_leaf(&mut self, link: LinkId, key: LeafKey, max: Option<usize>) -> Result<(), LinkRefusal> {
        if self.own.is_lame_duck {
            return Err(LinkRefusal::quiet(CloseReason::ServerShutdown));
        }
        self.leaves.admit_accepted(link, key, max, &mut self.orders)
    }

    /// For a leaf link that this server has dialled.
    pub fn admit_remote(
        &mut self,
        now: Instant,
        link: LinkId,
        dial: &DialPlan,
        info: &LinkInfo,
    ) -> Result<(), LinkRefusal> {
        self.leaves.admit_dialled(now, link, dial.id)?;
        self.leaves.handle_info(link, info, &mut self.orders);
        Ok(())
    }

    pub fn admit_gateway(
        &mut self,
        now: Instant,
        link: LinkId,
        dial: Option<&DialPlan>,
        info: &LinkInfo,
    ) -> Result<(), LinkRefusal> {
        let gateway = self.own.links.gateway.as_ref().ok_or(LinkRefusal::quiet(CloseReason::WrongGateway))?;
        self.is_directory_stale = true;
        match dial {
            Some(dial) => {
                self.gateways.admit_outbound(now, link, dial, &info.gateway)?;
                self.handle_info(now, LinkKind::Gateway, link, info);
                Ok(())
            }
            None => self.gateways.admit_inbound(now, (gateway, &self.own.info.server_id), &mut self.orders, link, info),
        }
    }

    /// Acts on an `INFO` from an open link. Of gateways, only an outbound one has any.
    pub fn handle_info(&mut self, now: Instant, kind: LinkKind, link: LinkId, info: &LinkInfo) {
        let Self { own, orders, .. } = self;
        match (kind, &own.links.gateway) {
            (LinkKind::Leaf, _) => return self.leaves.handle_info(link, info, orders),
            (_, Some(gateway)) if info.is_gateway_gossip() => self.gateways.discover(now, gateway, info, orders),
            (LinkKind::Route, _) if info.gateway.is_empty() => self.routes.handle_info(now, own, orders, link, info),
            (LinkKind::Gateway, _) if info.gateway_cmd == 0 => {
                self.gateways.replace_urls(info, orders);
                self.gateways.tell_routes(&info.gateway, self.routes.first_links(), &own.info.server_id, orders);
            }
            _ => return,
        }
        self.is_directory_stale = true;
    }

    pub fn handle_dial_error(&mut self, now: Instant, plan: &DialPlan, error: &DialError) {
        let Self { own, orders, .. } = self;
        match plan.purpose {
            DialPurpose::Route { .. } => self.routes.handle_dial_error(now, own, orders, plan, error),
            DialPurpose::Leaf(_) => return self.leaves.handle_dial_error(now, &own.links, orders, plan, error),
            DialPurpose::Gateway(_) => self.gateways.handle_dial_error(now, &own.links, orders, plan, error),
        }
        self.is_directory_stale = true;
    }

    /// Call once for every link that ends, open or not. A leaf remote is not dialled again for `wait` at least.
    pub fn handle_end(&mut self, now: Instant, kind: LinkKind, link: LinkId, dial: Option<&DialPlan>, wait: Duration) {
        let Self { own, orders, .. } = self;
        match (kind, &own.links.gateway) {
            (LinkKind::Leaf, _) => return self.leaves.handle_end(now, (&own.links, orders), (link, dial), wait),
            (LinkKind::Route, _) => self.routes.handle_end(now, own, orders, link, dial),
            (LinkKind::Gateway, Some(gateway)) => self.gateways.handle_end(now, gateway, orders, link, dial),
            (LinkKind::Gateway, None) => {}
        }
        self.is_directory_stale = true;
    }

    pub(super) fn directory(&self) -> &Arc<Directory> {
        &self.directory
    }

    /// Tells clients, leaf nodes and gateways of the URLs that have changed for them. Returns whether anything has.
    pub(super) fn update_directory(&mut self) -> bool {
        if !std::mem::take(&mut self.is_directory_stale) {
            return false;
        }
        self.has_had_client_urls |= self.routes.infos().any(|info| !info.connect_urls.is_empty());
        let new = Arc::new(self.build_directory());
        let old = std::mem::replace(&mut self.directory, Arc::clone(&new));
        // A lame duck warns its clients by itself, and a server that stops has nothing to tell.
        if !new.tells_clients_as(&old) && !self.own.is_lame_duck && !self.is_stopping {
            self.orders.queue.push_back(Order::TellClients);
        }
        if (&new.leaf_urls, &new.websocket_urls) != (&old.leaf_urls, &old.websocket_urls) && !self.is_stopping {
            let info = self.info(LinkKind::Leaf);
            self.orders.send(self.leaves.accepted(), &info);
        }
        if new.gateway_urls != old.gateway_urls && !self.is_stopping {
            let info = self.info(LinkKind::Gateway);
            self.orders.send(self.gateways.inbound(), &info);
        }
        new != old
    }

    fn build_directory(&self) -> Directory {
        let OwnServer { links, endpoints, cluster_name, is_name_dynamic, is_lame_duck, info } = &self.own;
        let gather = |own: &[String], of_other: fn(&LinkInfo) -> &[String]| {
            let mut seen = BTreeSet::new();
            let all = own.iter().chain(self.routes.infos().flat_map(of_other));
            all.filter(|url| !url.is_empty() && seen.insert(*url)).cloned().collect::<Vec<_>>()
        };
        let is_offered = self.has_had_client_urls && links.cluster.as_ref().is_some_and(|it| !it.listener.no_advertise);
        let offered = |own, of_other| match (is_offered, is_lame_duck) {
            (false, _) => Vec::new(),
            (true, true) => gather(&[], of_other),
            (true, false) => gather(own, of_other),
        };
        let own_url = |url: Option<&String>| Vec::from_iter(url.cloned());
        let reply_route = || ReplyRoute { cluster: NameHash::of(cluster_name), server: NameHash::of(&info.server_id) };
        Directory {
            cluster_name: cluster_name.clone(),
            is_name_dynamic: *is_name_dynamic,
            endpoints: endpoints.clone(),
            client_urls: offered(&endpoints.client_urls, |info| &info.connect_urls),
            websocket_urls: offered(&endpoints.websocket_urls, |info| &info.ws_connect_urls),
            leaf_urls: gather(&own_url(self.own.leaf_url()), |info| &info.leafnode_urls),
            gateway_urls: gather(&own_url(endpoints.url(LinkKind::Gateway)), |it| {
                std::slice::from_ref(&it.gateway_url)
            }),
            servers: self.routes.describe(),
            gateways: self.gateways.describe(),
            reply_route: links.gateway.is_some().then(reply_route),
        }
    }
}
