//! This server as others see it: its names and addresses, and the `INFO` that it gives each kind of link.

use std::fmt;

use crate::config::{LinkListener, LinkTimeouts, Links, SubjectRules};
use crate::protocol::link::{LINK_PROTOCOL, LinkInfo, WireRules};
use crate::protocol::{API_LEVEL, NATS_VERSION, ServerInfo};
use crate::transport::ListenerKind;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LinkKind {
    Route,
    Leaf,
    Gateway,
}

impl LinkKind {
    pub const ALL: [Self; 3] = [Self::Route, Self::Leaf, Self::Gateway];

    /// The name at the start of a sentence.
    pub fn title(self) -> &'static str {
        ["Route", "Leafnode", "Gateway"][self as usize]
    }

    /// `None` for a listener of clients.
    pub fn of(listener_kind: ListenerKind) -> Option<Self> {
        match listener_kind {
            ListenerKind::Route => Some(Self::Route),
            ListenerKind::Leaf | ListenerKind::LeafWebSocket => Some(Self::Leaf),
            ListenerKind::Gateway => Some(Self::Gateway),
            ListenerKind::Tcp | ListenerKind::Unix | ListenerKind::WebSocket | ListenerKind::Internal => None,
        }
    }

    pub fn listener_kind(self) -> ListenerKind {
        match self {
            Self::Route => ListenerKind::Route,
            Self::Leaf => ListenerKind::Leaf,
            Self::Gateway => ListenerKind::Gateway,
        }
    }

    pub fn listener(self, links: &Links) -> Option<&LinkListener> {
        match self {
            Self::Route => links.cluster.as_ref().map(|cluster| &cluster.listener),
            Self::Leaf => links.leafnodes.listener.as_ref(),
            Self::Gateway => links.gateway.as_ref().map(|gateway| &gateway.listener),
        }
    }

    pub fn timeouts(self, links: &Links) -> LinkTimeouts {
        match self {
            Self::Route => links.cluster.as_ref().map(|cluster| cluster.timeouts).unwrap_or_default(),
            Self::Leaf => links.leafnodes.timeouts,
            Self::Gateway => links.gateway.as_ref().map(|gateway| gateway.timeouts).unwrap_or_default(),
        }
    }
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["route", "leafnode", "gateway"][*self as usize])
    }
}

/// Where this server listens. Each URL is `host:port`, as others should dial it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Endpoints {
    pub client_urls: Vec<String>,
    pub websocket_urls: Vec<String>,
    /// By [`LinkKind`], the port that the listener has got and its URL.
    pub links: [Option<(u16, String)>; 3],
}

impl Endpoints {
    pub fn port(&self, kind: LinkKind) -> Option<u16> {
        self.links[kind as usize].as_ref().map(|&(port, _)| port)
    }

    pub fn url(&self, kind: LinkKind) -> Option<&String> {
        self.links[kind as usize].as_ref().map(|(_, url)| url)
    }
}

pub(super) struct OwnServer {
    pub info: ServerInfo,
    pub links: Links,
    pub endpoints: Endpoints,
    /// Empty for a server that is in no cluster and is no leaf node.
    pub cluster_name: String,
    /// No name is configured, so this server takes that of the others.
    pub is_name_dynamic: bool,
    pub is_lame_duck: bool,
}

impl From<&SubjectRules> for WireRules {
    fn from(SubjectRules { allow, deny }: &SubjectRules) -> Self {
        Self { allow: allow.clone(), deny: Some(deny.clone()).filter(|deny| !deny.is_empty()) }
    }
}

impl OwnServer {
    pub fn new(links: &Links, info: &ServerInfo) -> Self {
        let (endpoints, cluster_name) = Default::default();
        let (info, links) = (info.clone(), links.clone());
        let mut own = Self { info, links, endpoints, cluster_name, is_name_dynamic: false, is_lame_duck: false };
        own.follow_configured_name();
        own
    }

    /// As in nats-server, a leaf node that is in no cluster counts as one with its own name.
    pub fn follow_configured_name(&mut self) {
        let ServerInfo { server_id, server_name, .. } = &self.info;
        if let Some(name) = &self.links.cluster_name {
            self.cluster_name.clone_from(name);
            self.is_name_dynamic = false;
        } else if self.cluster_name.is_empty() && self.links.cluster.is_some() {
            self.cluster_name = server_id[server_id.len().saturating_sub(22)..].into();
            self.is_name_dynamic = true;
        } else if self.cluster_name.is_empty() && !self.links.leafnodes.remotes.is_empty() && server_name != server_id {
            self.cluster_name.clone_from(server_name);
        }
    }

    /// What others may pass on to their leaf nodes.
    pub fn leaf_url(&self) -> Option<&String> {
        let is_advertised = self.links.leafnodes.listener.as_ref().is_some_and(|listener| !listener.no_advertise);
        self.endpoints.url(LinkKind::Leaf).filter(|_| is_advertised)
    }

    /// The part of an `INFO` that all kinds share.
    fn common_info(&self, kind: LinkKind) -> LinkInfo {
        let mut info = LinkInfo {
            server_id: self.info.server_id.clone(),
            server_name: self.info.server_name.clone(),
            version: NATS_VERSION.into(),
            corelay_version: env!("CARGO_PKG_VERSION").into(),
            proto: LINK_PROTOCOL,
            headers: self.info.headers,
            max_payload: self.info.max_payload as i64,
            ..LinkInfo::default()
        };
        if let Some((listener, port)) = kind.listener(&self.links).zip(self.endpoints.port(kind)) {
            let (host, advertised_port) = listener.advertise.clone().unwrap_or_else(|| (listener.host.clone(), None));
            info.host = host;
            info.port = advertised_port.unwrap_or(port);
            info.auth_required = !listener.users.is_empty();
            info.tls_required = listener.tls.is_some();
            info.tls_verify = listener.tls.as_ref().is_some_and(|tls| tls.verify || tls.verify_and_map);
        }
        info
    }

    pub fn route_info(&self) -> LinkInfo {
        let Some(cluster) = &self.links.cluster else { return self.common_info(LinkKind::Route) };
        let rules = |rules: &SubjectRules| (*rules != SubjectRules::default()).then(|| rules.into());
        let is_offered = !cluster.listener.no_advertise && !self.is_lame_duck;
        let offered = |urls: &[String]| if is_offered { urls.to_vec() } else { Vec::new() };
        let advertised = self.endpoints.url(LinkKind::Route).filter(|_| cluster.listener.advertise.is_some());
        LinkInfo {
            ip: advertised.map(|url| format!("nats-route://{url}/")).unwrap_or_default(),
            cluster: self.cluster_name.clone(),
            cluster_dynamic: self.is_name_dynamic,
            connect_urls: offered(&self.endpoints.client_urls),
            ws_connect_urls: offered(&self.endpoints.websocket_urls),
            import: rules(&cluster.import),
            export: rules(&cluster.export),
            lnoc: true,
            lnocu: true,
            ln: true,
            route_pool_size: cluster.pool_size.unwrap_or(0) as i64,
            leafnode_urls: self.leaf_url().into_iter().cloned().collect(),
            gateway_url: self.endpoints.url(LinkKind::Gateway).cloned().unwrap_or_default(),
            ..self.common_info(LinkKind::Route)
        }
    }

    /// It lacks the cluster's URLs.
    pub fn leaf_info(&self) -> LinkInfo {
        LinkInfo {
            ip: self.endpoints.url(LinkKind::Leaf).cloned().unwrap_or_default(),
            auth_required: true,
            jetstream: self.info.jetstream,
            api_lvl: API_LEVEL,
            domain: self.info.domain.clone().unwrap_or_default(),
            cluster: self.cluster_name.clone(),
            info_on_connect: true,
            ..self.common_info(LinkKind::Leaf)
        }
    }

    /// It lacks the cluster's URLs.
    pub fn gateway_info(&self) -> LinkInfo {
        LinkInfo {
            gateway: self.cluster_name.clone(),
            gateway_url: self.endpoints.url(LinkKind::Gateway).cloned().unwrap_or_default(),
            gateway_nrp: true,
            gateway_iom: true,
            ..self.common_info(LinkKind::Gateway)
        }
    }
}
