//! One life of a server: its shards, and the driver of its topology.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use fastrand::Rng;

use super::estate::{host, port, url};
use crate::base::ids::ShardId;
use crate::cluster::{Cluster, DialPlan, Endpoints, LinkKind, Order};
use crate::config::Config;
use crate::protocol::ServerInfo;
use crate::shard::{Shard, Shared, announce_cluster};
use crate::sim::world::{World, tiny_rings};
use crate::sublist::Resolver;
use crate::sublist::announced::LOOP_DETECTION_PREFIX;

pub struct Server {
    pub id: String,
    pub world: World,
    shards: usize,
    /// As in the real driver, the topology is asked only after a wake or at the time that it has named.
    is_topology_woken: Arc<AtomicBool>,
    topology_due_at: Option<Instant>,
}

impl Server {
    pub fn start(index: usize, config: &Config, now: Instant, rng: &mut Rng) -> Self {
        let (seed, shards) = (rng.u64(..), rng.usize(1..=3));
        let info = ServerInfo {
            server_id: format!("N{seed:016X}S{index}"),
            server_name: config.server_name.clone().unwrap(),
            headers: true,
            max_payload: config.limits.max_payload,
            ..ServerInfo::default()
        };
        let mut shared = Shared::new(config, info.clone(), shards, tiny_rings(seed));
        // The one that it has made counts time from the real clock's present.
        Arc::get_mut(&mut shared).unwrap().cluster = Cluster::new(&config.links, &info, now);
        let is_topology_woken = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&is_topology_woken);
        shared.cluster.set_waker(move || flag.store(true, Relaxed));
        let endpoints = Endpoints {
            client_urls: vec![format!("{}:4222", host(index))],
            websocket_urls: Vec::new(),
            links: LinkKind::ALL.map(|kind| kind.listener(&config.links).map(|_| (port(kind), url(index, kind)))),
        };
        shared.cluster.change(|topology| topology.start(now, endpoints));
        let world = World::around(seed, shards, &shared, now);
        Self { id: info.server_id, world, shards, is_topology_woken, topology_due_at: None }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.world.deadline().into_iter().chain(self.topology_due_at).min()
    }

    /// Carries out the topology's orders, but leaves its dials to the caller. Returns false if it had no reason to ask.
    pub fn drive_topology(&mut self, mut dial: impl FnMut(Box<DialPlan>)) -> bool {
        let now = self.world.now;
        if !self.is_topology_woken.swap(false, Relaxed) && self.topology_due_at.is_none_or(|at| at > now) {
            return false;
        }
        let orders: Vec<_> = self.world.shared.cluster.drive(|topology| {
            self.topology_due_at = topology.advance(now);
            std::iter::from_fn(|| topology.poll_order()).collect()
        });
        for order in orders {
            match order {
                Order::Dial(plan) => dial(plan),
                Order::Send(link, line) => self.wake(link.conn.shard()).send_on_link(now, link, &line),
                Order::Close(link, refusal) => self.wake(link.conn.shard()).close_link(now, link, &refusal),
                Order::TellClients => ShardId::all(self.shards).for_each(|id| self.ask(id, announce_cluster())),
            }
        }
        true
    }

    fn ask(&mut self, id: ShardId, mut step: impl FnMut(&mut Shard, Instant) -> Option<()> + Send + 'static) {
        self.wake(id).handle_task(Box::new(move |shard, now| step(shard, now).is_some()));
    }

    fn wake(&mut self, id: ShardId) -> &mut Shard {
        self.world.wake(id);
        self.world.shard(id)
    }

    /// How the filters begin that the server itself subscribes to, in this life.
    pub fn own_prefixes(&self) -> [String; 2] {
        let of_replies = self.world.shared.read_accounts(|accounts| accounts.table().response_prefix().into());
        [of_replies, format!("{}{}", LOOP_DETECTION_PREFIX.escape_ascii(), self.id)]
    }

    /// Those of the subjects for which the trie has an entry, be it a client's or a link's.
    pub fn wanted<'a>(&self, account: &str, mut subjects: Vec<&'a str>) -> Vec<&'a str> {
        let sublist = &self.world.shared.sublist;
        let (account, mut resolver) = (sublist.account_id(account), Resolver::new(ShardId(0), Arc::clone(sublist)));
        subjects.retain(|subject| {
            let matches = resolver.resolve_uncached(account, subject.as_bytes());
            !matches.plain().is_empty() || matches.group_count() > 0
        });
        subjects
    }

    /// The filters, each with its queue group, that are counted for links to tell of.
    pub fn announced(&self, account: &str) -> Vec<String> {
        let sublist = &self.world.shared.sublist;
        let account = sublist.account_id(account);
        sublist.read_announced(ShardId(0), |all| {
            all.keys_after(account, None).map(|(key, _)| String::from_utf8_lossy(key).into_owned()).collect()
        })
    }
}
