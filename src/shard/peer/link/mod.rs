//! A peer that is another server: a route, a leaf node or a gateway.
//!
//! A link is a [`Link`] from its first byte, and has an [`OpenLink`] from the end of its handshake until it closes. Only
//! an open link carries messages and interest. No subscriber and no stream ever pauses its input.

mod announce;
mod compression;
mod handshake;
mod inbound;
mod input;
mod interest;
mod lifecycle;
mod outbound;
mod rules;
mod scope;
mod table;

use std::sync::Arc;
use std::time::{Duration, Instant};

use self::announce::Announcer;
use self::compression::LinkCompression;
pub use self::input::feed;
use self::interest::RemoteInterest;
use self::rules::LinkRules;
use self::scope::Scope;
pub use self::table::LinkTable;
use crate::base::ids::{AccountId, Via};
use crate::cluster::{DialPlan, LinkKind};
use crate::config::Limits;
use crate::protocol::link::{Dialect, LinkConnect, LinkInfo};
use crate::sublist::LinkTraits;

/// The time from a link's greeting to the end of its handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Link {
    pub kind: LinkKind,
    /// `None` if the other server has dialled.
    pub dial: Option<Box<DialPlan>>,
    pub remote: RemoteServer,
    pub compression: LinkCompression,
    pub open: Option<OpenLink>,
    stage: Stage,
    dialect: Dialect,
    /// Set during the handshake.
    deadline: Option<Instant>,
    /// How long a leaf node should wait before it dials again.
    redial_wait: Duration,
}

/// What a link waits for.
enum Stage {
    Connect,
    /// The credentials in this `CONNECT` are being judged.
    Login(Box<LinkConnect>),
    Info,
    /// A leaf node has sent its `CONNECT`.
    Confirmation,
    Open,
    Ended,
}

/// What the other server has said of itself.
#[derive(Debug, Clone, Default)]
pub struct RemoteServer {
    pub id: String,
    pub name: String,
    /// For a gateway, this is its name.
    pub cluster: String,
    /// The account that a leaf link is bound to over there.
    pub account: String,
    pub has_headers: bool,
    pub protocol: i64,
    pub is_corelay: bool,
}

impl RemoteServer {
    fn of(info: &LinkInfo) -> Self {
        Self {
            id: info.server_id.clone(),
            name: if info.server_name.is_empty() { &info.server_id } else { &info.server_name }.clone(),
            cluster: if info.gateway.is_empty() { &info.cluster } else { &info.gateway }.clone(),
            account: String::new(),
            has_headers: info.headers,
            protocol: info.proto,
            is_corelay: !info.corelay_version.is_empty(),
        }
    }
}

pub struct OpenLink {
    pub via: Via,
    /// For a leaf link, the cluster at the other end, or a name that stands in for it. Otherwise it is empty.
    pub origin: Arc<[u8]>,
    pub scope: Scope,
    pub rules: LinkRules,
    pub traits: Arc<LinkTraits>,
    /// What the other server wants.
    pub interest: RemoteInterest,
    pub announcer: Announcer,
}

impl Link {
    pub fn new(kind: LinkKind, dial: Option<Box<DialPlan>>) -> Self {
        let dialect = match kind {
            LinkKind::Route => Dialect::Route { is_pinned: false, unsubs_have_origin: true },
            LinkKind::Leaf => Dialect::Leaf,
            LinkKind::Gateway => Dialect::Gateway,
        };
        let stage = if dial.is_some() { Stage::Info } else { Stage::Connect };
        let (remote, compression, redial_wait) = Default::default();
        Self { kind, dial, remote, compression, open: None, stage, dialect, deadline: None, redial_wait }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn await_transport(&mut self) {
        self.deadline = None;
    }

    /// The account of a leaf link or a pinned route.
    pub fn account(&self) -> Option<AccountId> {
        self.open.as_ref()?.scope.only()
    }

    /// The server's limits, with those that the config gives for this kind of link.
    pub fn limits(&self, config: &crate::config::Config) -> Limits {
        // As in nats-server, the loss of a route or a gateway is noticed sooner than that of a client.
        let ping_interval_max = [Duration::from_secs(30), Duration::MAX, Duration::from_secs(15)][self.kind as usize];
        let (own, limits) = (self.kind.timeouts(&config.links), config.limits);
        Limits {
            ping_interval: own.ping_interval.unwrap_or(limits.ping_interval).min(ping_interval_max),
            ping_max: own.ping_max.unwrap_or(limits.ping_max),
            write_deadline: own.write_deadline.unwrap_or(limits.write_deadline),
            write_timeout: own.write_timeout.unwrap_or(limits.write_timeout),
            ..limits
        }
    }
}
