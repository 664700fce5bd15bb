//! What shards and monitoring read about other servers. A directory never changes: a new one takes its place.

use std::collections::BTreeMap;

use super::own::Endpoints;
use crate::base::ids::{ConnAddr, LinkId};
use crate::protocol::link::{NameHash, ReplyRoute, pool_index};

#[derive(Debug, Default, PartialEq)]
pub struct Directory {
    pub cluster_name: String,
    pub is_name_dynamic: bool,
    pub endpoints: Endpoints,
    /// Where the cluster's servers take clients, WebSocket clients, leaf nodes and gateways.
    pub client_urls: Vec<String>,
    pub websocket_urls: Vec<String>,
    pub leaf_urls: Vec<String>,
    pub gateway_urls: Vec<String>,
    pub servers: Vec<RoutedServer>,
    pub gateways: Vec<KnownGateway>,
    /// How replies find this server from other clusters. `None` without a gateway port.
    pub reply_route: Option<ReplyRoute>,
}

/// Another server of this cluster.
#[derive(Debug, PartialEq)]
pub struct RoutedServer {
    pub id: String,
    pub name: String,
    pub hash: NameHash,
    /// This server dials it, and whether that is because its config says so.
    pub is_solicited: bool,
    pub is_configured: bool,
    /// The size of pool that it spreads its accounts over.
    pub(super) pool_size: usize,
    pub(super) pool: Vec<Option<LinkId>>,
    pub(super) pinned: BTreeMap<String, LinkId>,
}

/// Another cluster.
#[derive(Debug, PartialEq)]
pub struct KnownGateway {
    pub name: String,
    pub hash: NameHash,
    pub is_configured: bool,
    pub outbound: Option<LinkId>,
}

impl Directory {
    /// The connection that carries an account's messages to a server of this cluster.
    pub fn route_to(&self, server: NameHash, account: &str) -> Option<LinkId> {
        let RoutedServer { pool_size, pool, pinned, .. } = self.servers.iter().find(|it| it.hash == server)?;
        pinned.get(account).copied().or_else(|| *pool.get(pool_index(account, *pool_size))?)
    }

    pub fn gateway_to(&self, cluster: NameHash) -> Option<LinkId> {
        self.gateways.iter().find(|gateway| gateway.hash == cluster)?.outbound
    }

    /// Whether this connection is a route or an outbound gateway.
    pub fn has_link_at(&self, conn: ConnAddr) -> bool {
        let routes = self.servers.iter().flat_map(|it| it.pool.iter().flatten().chain(it.pinned.values()));
        routes.chain(self.gateways.iter().flat_map(|it| &it.outbound)).any(|link| link.conn == conn)
    }

    /// Whether a client's `INFO` says the same under both.
    pub(super) fn tells_clients_as(&self, other: &Self) -> bool {
        (&self.cluster_name, &self.client_urls, &self.websocket_urls)
            == (&other.cluster_name, &other.client_urls, &other.websocket_urls)
    }
}
