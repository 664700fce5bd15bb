//! One attempt to reach another server, and when the next is due.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{debug, error};

use super::own::LinkKind;
use crate::config::{LeafRemote, LinkUrl, Links, Retries};
use crate::protocol::link::GossipMode;

const FIRST_WAIT: Duration = Duration::from_millis(100);
const WAIT_MAX: Duration = Duration::from_secs(1);
/// With `connect_backoff`.
const BACKED_OFF_WAIT_MAX: Duration = Duration::from_secs(30);
/// A link that ends sooner than this counts as a failed attempt.
const STABLE_AFTER: Duration = Duration::from_secs(2);
/// The most URLs that are kept of those which another server names.
const DISCOVERED_URLS_MAX: usize = 1024;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct DialId(pub(super) u64);

#[derive(Debug, Clone)]
pub struct DialPlan {
    pub id: DialId,
    /// Its login is the one to give.
    pub url: LinkUrl,
    /// The address to use in place of a lookup, so that all connections of a pool reach one server.
    pub address: Option<SocketAddr>,
    /// The addresses that have turned out to be this server's own. A lookup leaves them out.
    pub own_addresses: Vec<SocketAddr>,
    /// A configured host name, which a certificate may have in place of the URL's IP address.
    pub tls_name: Option<String>,
    pub purpose: DialPurpose,
}

#[derive(Debug, Clone)]
pub enum DialPurpose {
    /// With an account, the connection is pinned to it.
    Route {
        account: Option<String>,
        is_configured: bool,
        gossip_mode: GossipMode,
    },
    Leaf(Arc<LeafRemote>),
    /// Carries the name of the other cluster.
    Gateway(String),
}

impl DialPurpose {
    pub fn kind(&self) -> LinkKind {
        match self {
            Self::Route { .. } => LinkKind::Route,
            Self::Leaf(_) => LinkKind::Leaf,
            Self::Gateway(_) => LinkKind::Gateway,
        }
    }
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum DialError {
    #[error("it is this server's own address")]
    OwnAddress,
    /// Carries the cause, for the log.
    #[error("{0}")]
    Failed(String),
}

/// The attempts at one URL, or at one list of them. One is under way at most.
pub(super) struct Redial {
    not_before: Instant,
    under_way: Option<DialId>,
    /// Those in a row that did not lead to a lasting link, and those of them that reached nobody.
    failures: u32,
    unreachable: u32,
    admitted_at: Option<Instant>,
}

impl Redial {
    pub fn new(now: Instant) -> Self {
        Self { not_before: now, under_way: None, failures: 0, unreachable: 0, admitted_at: None }
    }

    /// `None` while an attempt is under way.
    pub fn due_at(&self) -> Option<Instant> {
        self.under_way.is_none().then_some(self.not_before)
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.due_at().is_some_and(|at| at <= now)
    }

    pub fn is_under_way(&self, id: DialId) -> bool {
        self.under_way == Some(id)
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn unreachable(&self) -> u32 {
        self.unreachable
    }

    pub fn begin(&mut self, id: DialId) {
        self.under_way = Some(id);
    }

    pub fn note_admission(&mut self, now: Instant) {
        self.under_way = None;
        self.unreachable = 0;
        self.admitted_at = Some(now);
    }

    /// The attempt under way has failed in its handshake.
    pub fn note_refusal(&mut self) {
        self.under_way = None;
        self.failures = self.failures.saturating_add(1);
    }

    /// The attempt under way has failed before that.
    pub fn note_unreachable(&mut self, links: &Links, DialPlan { purpose, url, .. }: &DialPlan, error: &DialError) {
        self.note_refusal();
        self.unreachable = self.unreachable.saturating_add(1);
        let every =
            if self.admitted_at.is_some() { links.reconnect_error_reports } else { links.connect_error_reports };
        let (kind, attempt) = (purpose.kind(), self.unreachable);
        if *error != DialError::OwnAddress && (attempt == 1 || attempt % every.max(1) == 0) {
            error!("Error trying to connect to {kind} at {url} (attempt {attempt}): {error}");
        } else {
            debug!("Error trying to connect to {kind} at {url} (attempt {attempt}): {error}");
        }
    }

    /// A link that had been admitted has ended.
    pub fn note_loss(&mut self, now: Instant) {
        let has_lasted = self.admitted_at.is_none_or(|at| now >= at + STABLE_AFTER);
        self.failures = if has_lasted { 0 } else { self.failures.saturating_add(1) };
    }

    /// Puts the next attempt off for a time that doubles with each failure, up to `wait_max`.
    pub fn back_off(&mut self, now: Instant, wait_max: Duration, rng: &mut fastrand::Rng) {
        let wait = FIRST_WAIT.saturating_mul(1 << self.failures.min(16)).min(wait_max);
        // Two servers that have dialled each other at once must not do so again.
        self.hold_until(now + wait.mul_f32(0.5 + rng.f32() / 2.0));
    }

    pub fn hold_until(&mut self, at: Instant) {
        self.not_before = self.not_before.max(at);
    }

    /// The other server is known to be up.
    pub fn hasten_to(&mut self, at: Instant) {
        self.not_before = self.not_before.min(at);
    }
}

pub(super) fn wait_max(retries: Retries) -> Duration {
    if retries.connect_backoff { BACKED_OFF_WAIT_MAX } else { WAIT_MAX }
}

pub(super) fn first_host_name(urls: &[LinkUrl]) -> Option<String> {
    urls.iter().map(|url| &url.host).find(|host| host.parse::<IpAddr>().is_err()).cloned()
}

pub(super) fn is_same_place(one: &LinkUrl, other: &LinkUrl) -> bool {
    one.port == other.port && one.host.eq_ignore_ascii_case(&other.host)
}

/// The places where the servers of one other cluster are, which are tried in turn.
#[derive(Default)]
pub(super) struct UrlList {
    pub configured: Vec<LinkUrl>,
    discovered: Vec<LinkUrl>,
    turn: usize,
}

impl UrlList {
    pub fn new(configured: Vec<LinkUrl>) -> Self {
        Self { configured, ..Self::default() }
    }

    pub fn iter(&self) -> impl Iterator<Item = &LinkUrl> {
        self.configured.iter().chain(&self.discovered)
    }

    pub fn len(&self) -> usize {
        self.configured.len() + self.discovered.len()
    }

    /// The list must not be empty.
    pub fn take_next(&mut self) -> LinkUrl {
        let url = self.iter().nth(self.turn % self.len()).expect("it is within the list").clone();
        self.turn += 1;
        url
    }

    pub fn add_discovered(&mut self, texts: &[String], rng: &mut fastrand::Rng) {
        for url in texts.iter().take(DISCOVERED_URLS_MAX).filter_map(|text| LinkUrl::parse(text, None).ok()) {
            if self.discovered.len() < DISCOVERED_URLS_MAX && !self.iter().any(|known| is_same_place(known, &url)) {
                self.discovered.insert(rng.usize(..=self.discovered.len()), url);
            }
        }
    }

    /// An empty list changes nothing.
    pub fn replace_discovered(&mut self, texts: &[String], rng: &mut fastrand::Rng) {
        if !texts.is_empty() {
            self.discovered.clear();
            self.add_discovered(texts, rng);
        }
    }
}
