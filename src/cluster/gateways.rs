//! Gateways. Each server dials each other cluster once. It sends messages on that connection, and is told of interest.
//!
//! A cluster that dials in is dialled back, and is told of the others, so that one configured gateway leads to all.

use std::collections::BTreeMap;
use std::time::Instant;

use super::dial::{DialError, DialPlan, DialPurpose, Redial, UrlList, first_host_name, wait_max};
use super::directory::KnownGateway;
use super::orders::Orders;
use super::refusal::LinkRefusal;
use crate::base::ids::LinkId;
use crate::config::{Credential, Gateway, Links, Secret};
use crate::protocol::CloseReason;
use crate::protocol::link::{GatewayCommand, LinkInfo, NameHash};

/// Other clusters that a server learns of.
const GATEWAYS_MAX: usize = 1024;

struct Remote {
    hash: NameHash,
    urls: UrlList,
    outbound: Option<LinkId>,
    redial: Redial,
}

impl Remote {
    fn new(now: Instant, name: &str, urls: UrlList) -> Self {
        Self { hash: NameHash::of(name), urls, outbound: None, redial: Redial::new(now) }
    }

    fn is_configured(&self) -> bool {
        !self.urls.configured.is_empty()
    }

    fn wants_dial(&self) -> bool {
        self.outbound.is_none() && self.urls.len() > 0
    }

    fn gossip(&self, name: &str, sender_id: &str) -> LinkInfo {
        LinkInfo {
            server_id: format!("GW{sender_id}"),
            gateway: name.into(),
            gateway_urls: self.urls.iter().map(ToString::to_string).collect(),
            gateway_cmd: GatewayCommand::Gossip as u8,
            ..LinkInfo::default()
        }
    }
}

#[derive(Default)]
pub(super) struct Gateways {
    /// By name.
    remotes: BTreeMap<String, Remote>,
    /// Each with the name of its cluster.
    inbound: BTreeMap<LinkId, String>,
}

impl Gateways {
    pub fn configure(&mut self, now: Instant, gateway: &Gateway, orders: &mut Orders) {
        self.remotes.values_mut().for_each(|remote| remote.urls.configured.clear());
        for settings in &gateway.remotes {
            let new = || Remote::new(now, &settings.name, UrlList::default());
            let urls = &mut self.remotes.entry(settings.name.clone()).or_insert_with(new).urls.configured;
            urls.clone_from(&settings.urls);
            orders.rng.shuffle(urls);
        }
    }

    pub fn inbound(&self) -> impl Iterator<Item = LinkId> {
        self.inbound.keys().copied()
    }

    pub fn describe(&self) -> Vec<KnownGateway> {
        let describe = |(name, remote): (&String, &Remote)| {
            let Remote { hash, outbound, .. } = *remote;
            KnownGateway { name: name.clone(), hash, is_configured: remote.is_configured(), outbound }
        };
        self.remotes.iter().map(describe).collect()
    }

    /// What a new server of this cluster is told, so that it dials the same clusters.
    pub fn tell_route(&self, link: LinkId, own_id: &str, orders: &mut Orders) {
        let connected = self.remotes.iter().filter(|(_, remote)| remote.outbound.is_some());
        connected.for_each(|(name, remote)| orders.send([link], &remote.gossip(name, own_id)));
    }

    /// The same for the present servers, about one cluster.
    pub fn tell_routes(&self, name: &str, links: impl Iterator<Item = LinkId>, own_id: &str, orders: &mut Orders) {
        self.remotes
            .get(name)
            .into_iter()
            .zip([links])
            .for_each(|(it, links)| orders.send(links, &it.gossip(name, own_id)));
    }

    /// Notes where another cluster is, and starts to dial it if it is new.
    pub fn discover(&mut self, now: Instant, gateway: &Gateway, info: &LinkInfo, orders: &mut Orders) {
        let name = &info.gateway;
        let has_room = !gateway.reject_unknown && self.remotes.len() < GATEWAYS_MAX && !info.gateway_urls.is_empty();
        if *name != gateway.name && (has_room || self.remotes.contains_key(name)) {
            let remote = self.remotes.entry(name.clone()).or_insert_with(|| Remote::new(now, name, UrlList::default()));
            remote.urls.add_discovered(&info.gateway_urls, &mut orders.rng);
        }
    }

    pub fn admit_inbound(
        &mut self,
        now: Instant,
        (gateway, own_id): (&Gateway, &str),
        orders: &mut Orders,
        link: LinkId,
        info: &LinkInfo,
    ) -> Result<(), LinkRefusal> {
        let name = &info.gateway;
        if *name == gateway.name || gateway.reject_unknown && !self.remotes.contains_key(name) {
            let text = format!("Connection from gateway {name:?} to gateway {:?} rejected", gateway.name);
            return Err(LinkRefusal::new(CloseReason::WrongGateway, text));
        }
        self.inbound.insert(link, name.clone());
        self.discover(now, gateway, info, orders);
        self.remotes.get_mut(name).into_iter().for_each(|remote| remote.redial.hasten_to(now));
        let others = self.remotes.iter().filter(|(other, remote)| *other != name && remote.urls.len() > 0);
        others.for_each(|(other, remote)| orders.send([link], &remote.gossip(other, own_id)));
        Ok(())
    }

    pub fn admit_outbound(
        &mut self,
        now: Instant,
        link: LinkId,
        dial: &DialPlan,
        name: &str,
    ) -> Result<(), LinkRefusal> {
        let remote = self.remotes.get_mut(name).filter(|remote| remote.redial.is_under_way(dial.id));
        let remote = remote.ok_or(LinkRefusal::quiet(CloseReason::WrongGateway))?;
        remote.outbound = Some(link);
        remote.redial.note_admission(now);
        Ok(())
    }

    /// Takes the list that a cluster gives of its own servers.
    pub fn replace_urls(&mut self, info: &LinkInfo, orders: &mut Orders) {
        let remote = self.remotes.get_mut(&info.gateway);
        remote.into_iter().for_each(|remote| remote.urls.replace_discovered(&info.gateway_urls, &mut orders.rng));
    }

    pub fn handle_dial_error(
        &mut self,
        now: Instant,
        links: &Links,
        orders: &mut Orders,
        plan: &DialPlan,
        error: &DialError,
    ) {
        let (DialPurpose::Gateway(name), Some(gateway)) = (&plan.purpose, &links.gateway) else { return };
        let Some(remote) = self.remotes.get_mut(name).filter(|remote| remote.redial.is_under_way(plan.id)) else {
            return;
        };
        remote.redial.note_unreachable(links, plan, error);
        let (failures, url_count) = (remote.redial.unreachable() as usize, remote.urls.len().max(1));
        if failures % url_count == 0 {
            remote.redial.back_off(now, wait_max(gateway.retries), &mut orders.rng);
        }
        let is_hopeless = failures / url_count > gateway.retries.connect_retries as usize;
        if is_hopeless && !remote.is_configured() && !self.inbound.values().any(|other| other == name) {
            self.remotes.remove(name);
        }
    }

    pub fn handle_end(
        &mut self,
        now: Instant,
        gateway: &Gateway,
        orders: &mut Orders,
        link: LinkId,
        dial: Option<&DialPlan>,
    ) {
        let Some(dial) = dial else {
            self.inbound.remove(&link);
            return;
        };
        let is_its = |remote: &&mut Remote| remote.outbound == Some(link) || remote.redial.is_under_way(dial.id);
        let Some(remote) = self.remotes.values_mut().find(is_its) else { return };
        match remote.outbound.take() {
            Some(_) => remote.redial.note_loss(now),
            None => remote.redial.note_refusal(),
        }
        remote.redial.back_off(now, wait_max(gateway.retries), &mut orders.rng);
    }

    /// Starts the dials that are due, and returns when the next will be. A URL without a login gets the gateway's own.
    pub fn dial(&mut self, now: Instant, gateway: &Gateway, orders: &mut Orders) -> Option<Instant> {
        for (name, remote) in self.remotes.iter_mut().filter(|(_, it)| it.wants_dial() && it.redial.is_due(now)) {
            let own_login = gateway.listener.users.first().and_then(|user| match &user.credential {
                Credential::Password(password) => Some((Secret(user.name.clone()), Some(password.clone()))),
                Credential::Nkey => None,
            });
            let mut url = remote.urls.take_next();
            url.login = url.login.or_else(|| remote.urls.iter().find_map(|url| url.login.clone())).or(own_login);
            let plan = orders.plan(url, first_host_name(&remote.urls.configured), DialPurpose::Gateway(name.clone()));
            remote.redial.begin(orders.dial(plan));
        }
        self.remotes.values().filter(|remote| remote.wants_dial()).filter_map(|remote| remote.redial.due_at()).min()
    }
}
