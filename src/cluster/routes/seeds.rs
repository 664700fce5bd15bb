//! The URLs at which this server dials routes: the configured ones for ever, and those from gossip while they answer.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::SERVERS_MAX;
use crate::cluster::dial::{
    DialError, DialId, DialPlan, DialPurpose, Redial, first_host_name, is_same_place, wait_max,
};
use crate::cluster::orders::Orders;
use crate::config::{Cluster, Credential, LinkUrl, Links, Retries, Secret};
use crate::protocol::link::{GossipMode, LinkInfo};

/// While another server is opening connections to this one, this one leaves the rest to it for about so long.
const GIVE_WAY: Duration = Duration::from_millis(200);
/// A server from gossip is forgotten after this many failed handshakes in a row, besides `connect_retries`.
const REFUSALS_MAX: u32 = 32;

struct Seed {
    url: LinkUrl,
    is_configured: bool,
    gossip_mode: GossipMode,
    /// The server that the URL last led to or that gossip named, and the address that reached it.
    server_id: Option<String>,
    address: Option<SocketAddr>,
    /// The URL leads to this server itself.
    is_own: bool,
    redial: Redial,
}

impl Seed {
    fn new(now: Instant, url: LinkUrl, is_configured: bool) -> Self {
        let (gossip_mode, redial) = (GossipMode::Default, Redial::new(now));
        Self { url, is_configured, gossip_mode, server_id: None, address: None, is_own: false, redial }
    }

    fn leads_to(&self, server_id: &str) -> bool {
        self.server_id.as_deref() == Some(server_id)
    }
}

#[derive(Default)]
pub struct Seeds {
    /// The configured ones come first.
    seeds: Vec<Seed>,
    own_addresses: BTreeSet<SocketAddr>,
}

impl Seeds {
    /// Returns the servers to which no configured URL leads any longer.
    pub fn configure(&mut self, now: Instant, urls: &[LinkUrl]) -> Vec<String> {
        let is_removed = |seed: &mut Seed| seed.is_configured && !urls.iter().any(|url| is_same_place(url, &seed.url));
        let mut left: Vec<_> = self.seeds.extract_if(.., is_removed).filter_map(|seed| seed.server_id).collect();
        for url in urls {
            match self.seeds.iter_mut().find(|seed| seed.is_configured && is_same_place(url, &seed.url)) {
                Some(seed) => seed.url = url.clone(),
                None => self.seeds.push(Seed::new(now, url.clone(), true)),
            }
        }
        self.seeds.sort_by_key(|seed| !seed.is_configured);
        left.retain(|id| self.leading_to(id).is_none());
        left
    }

    /// Whether a URL that leads to the server is a configured one; `None` if no URL does.
    pub fn leading_to(&self, server_id: &str) -> Option<bool> {
        self.seeds.iter().find(|seed| seed.leads_to(server_id)).map(|seed| seed.is_configured)
    }

    fn dialling(&mut self, id: DialId) -> Option<&mut Seed> {
        self.seeds.iter_mut().find(|seed| seed.redial.is_under_way(id))
    }

    /// Such a server logs in with the cluster's own credentials.
    pub fn add_discovered(&mut self, now: Instant, cluster: &Cluster, info: &LinkInfo, rng: &mut Rng) {
        let Ok(mut url) = LinkUrl::parse(&info.ip, None) else { return };
        if let Some(user) = cluster.listener.users.first().filter(|_| info.auth_required)
            && let Credential::Password(password) = &user.credential
        {
            url.login = Some((Secret(user.name.clone()), Some(password.clone())));
        }
        let is_it = |seed: &&mut Seed| seed.leads_to(&info.server_id) || is_same_place(&seed.url, &url);
        if let Some(seed) = self.seeds.iter_mut().find(is_it) {
            // It may be dialling this server too.
            seed.redial.hasten_to(now + GIVE_WAY.mul_f32(rng.f32()));
        } else if self.seeds.len() < cluster.routes.len() + SERVERS_MAX {
            let (gossip_mode, server_id) = (info.gossip_mode(), Some(info.server_id.clone()));
            self.seeds.push(Seed { gossip_mode, server_id, ..Seed::new(now, url, false) });
        }
    }

    pub fn note_own_address(&mut self, address: SocketAddr) {
        self.own_addresses.insert(address);
    }

    /// Notes whom a dial has reached. Returns false if its URL is no longer wanted.
    pub fn note_server(&mut self, dial: DialId, server_id: &str, address: SocketAddr) -> bool {
        let Some(seed) = self.dialling(dial) else { return false };
        seed.server_id = Some(server_id.into());
        seed.address = Some(address);
        self.seeds.retain(|seed| seed.is_configured || !seed.leads_to(server_id) || seed.redial.is_under_way(dial));
        true
    }

    /// `dial` is `None` if the other server has dialled.
    pub fn note_admission(&mut self, now: Instant, dial: Option<DialId>, server_id: &str, rng: &mut Rng) {
        if let Some(seed) = dial.and_then(|dial| self.dialling(dial)) {
            return seed.redial.note_admission(now);
        }
        for seed in self.seeds.iter_mut().filter(|seed| seed.leads_to(server_id)) {
            seed.redial.hold_until(now + GIVE_WAY.mul_f32(1.0 + rng.f32()));
        }
    }

    pub fn handle_dial_error(
        &mut self,
        now: Instant,
        links: &Links,
        plan: &DialPlan,
        error: &DialError,
        rng: &mut Rng,
    ) {
        let Some((seed, cluster)) = self.dialling(plan.id).zip(links.cluster.as_ref()) else { return };
        seed.is_own = *error == DialError::OwnAddress;
        seed.address = None;
        seed.redial.note_unreachable(links, plan, error);
        seed.redial.back_off(now, wait_max(cluster.retries), rng);
        self.forget_hopeless(cluster.retries);
    }

    pub fn handle_refusal(&mut self, now: Instant, dial: DialId, retries: Retries, rng: &mut Rng) {
        if let Some(seed) = self.dialling(dial) {
            seed.redial.note_refusal();
            seed.redial.back_off(now, wait_max(retries), rng);
            self.forget_hopeless(retries);
        }
    }

    /// A connection to the server has ended. The connections of a pool end together, and count as one failure.
    pub fn handle_loss(&mut self, now: Instant, server_id: &str, is_last: bool, retries: Retries, rng: &mut Rng) {
        for seed in self.seeds.iter_mut().filter(|seed| seed.leads_to(server_id)) {
            if seed.redial.due_at().is_none_or(|at| at <= now) {
                seed.redial.note_loss(now);
            }
            seed.redial.back_off(now, wait_max(retries), rng);
            seed.address.take_if(|_| is_last);
        }
    }

    fn forget_hopeless(&mut self, Retries { connect_retries, .. }: Retries) {
        self.seeds.retain(|Seed { is_configured, redial, .. }| {
            let has_hope = redial.unreachable() <= connect_retries;
            *is_configured || has_hope && redial.failures() <= connect_retries.saturating_add(REFUSALS_MAX)
        });
    }

    /// Starts the dials that are due, and returns when the next will be. For a server that has a connection, `missing`
    /// gives the account of each that it lacks.
    pub fn dial<'a>(
        &mut self,
        now: Instant,
        cluster: &Cluster,
        missing: impl Fn(&str) -> Option<Vec<Option<&'a String>>>,
        orders: &mut Orders,
    ) -> Option<Instant> {
        let (mut next, mut served) = (None, BTreeSet::new());
        for seed in self.seeds.iter_mut().filter(|seed| !seed.is_own) {
            let lacking = seed.server_id.as_deref().and_then(&missing);
            let account = match &lacking {
                // One URL completes the connections to a server, however many lead there.
                Some(lacking) if lacking.is_empty() || !served.insert(seed.server_id.clone()) => continue,
                // A connection that the other server always refuses must not keep the others from their turn.
                Some(lacking) => lacking[seed.redial.failures() as usize % lacking.len()].cloned(),
                None => None,
            };
            if !seed.redial.is_due(now) {
                next = next.into_iter().chain(seed.redial.due_at()).min();
                continue;
            }
            let purpose =
                DialPurpose::Route { account, is_configured: seed.is_configured, gossip_mode: seed.gossip_mode };
            let mut plan = orders.plan(seed.url.clone(), first_host_name(&cluster.routes), purpose);
            plan.address = seed.address.filter(|_| lacking.is_some());
            plan.own_addresses.extend(&self.own_addresses);
            seed.redial.begin(orders.dial(plan));
        }
        next
    }
}
