//! The servers of a run, the clock, and what lies between the servers.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::estate::{host, port};
use super::server::Server;
use super::wire::Wire;
use crate::cluster::{DialError, DialPlan, LinkKind};
use crate::config::Config;

/// Events closer together than this happen at once, which keeps idle time cheap.
const JUMP_MIN: Duration = Duration::from_millis(4);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Network {
    pub now: Instant,
    /// `None` while one is down.
    pub servers: Vec<Option<Server>>,
    /// How many leaf links and gateways have been dialled. Each may give messages a new path.
    pub path_changes: u64,
    configs: Vec<Config>,
    wires: Vec<Wire>,
    dials: Vec<Dial>,
    /// Pairs of servers between which nothing arrives for now.
    partitions: Vec<[usize; 2]>,
    last_dial_or_close_at: Instant,
    rng: Rng,
    is_traced: bool,
}

struct Dial {
    from: usize,
    to: usize,
    plan: Box<DialPlan>,
    ends_at: Instant,
}

fn separates(partitions: &[[usize; 2]], [one, other]: [usize; 2]) -> bool {
    partitions.contains(&[one, other]) || partitions.contains(&[other, one])
}

impl Network {
    /// All servers are down at first.
    pub fn new(configs: Vec<Config>, rng: Rng, is_traced: bool) -> Self {
        let (now, servers) = (Instant::now(), configs.iter().map(|_| None).collect());
        let (wires, dials, partitions) = Default::default();
        let last_dial_or_close_at = now;
        Self { now, servers, path_changes: 0, configs, wires, dials, partitions, last_dial_or_close_at, rng, is_traced }
    }

    pub fn start(&mut self, server: usize) {
        self.servers[server] = Some(Server::start(server, &self.configs[server], self.now, &mut self.rng));
    }

    pub fn crash(&mut self, server: usize) {
        self.servers[server] = None;
        self.dials.retain(|dial| dial.from != server);
        self.wires.iter_mut().for_each(|wire| wire.handle_crash(server, self.now, &mut self.rng));
    }

    pub fn partition(&mut self, pair: [usize; 2]) {
        self.partitions.push(pair);
    }

    pub fn heal_partitions(&mut self) {
        self.partitions.clear();
    }

    pub fn cut_a_wire(&mut self) {
        if let Some(wire) = self.rng.choice(&mut self.wires) {
            wire.cut(self.now, &mut self.rng);
        }
    }

    /// For how long no connection has come or gone. It is zero while one is about to.
    pub fn stable_for(&self) -> Duration {
        let is_stable = self.dials.is_empty() && self.wires.iter().all(Wire::is_sound);
        if is_stable { self.now - self.last_dial_or_close_at } else { Duration::ZERO }
    }

    pub fn has_bytes_in_flight(&self) -> bool {
        self.wires.iter().any(|wire| wire.next_arrival().is_some())
    }

    /// Lets a moment pass, in which each server does only a part of its work.
    pub fn step(&mut self) {
        for index in 0..self.servers.len() {
            let Some(server) = &mut self.servers[index] else { continue };
            (0..self.rng.u8(..8)).for_each(|_| _ = server.world.step());
            if self.rng.bool() {
                self.drive_topology(index);
            }
        }
        let moment = Duration::from_micros(self.rng.u64(..300));
        self.set_clock(self.now + moment);
        self.carry();
    }

    /// Lets each server do all its work. Returns false if nothing more can happen without the clock or a client.
    pub fn work(&mut self) -> bool {
        let mut has_news = false;
        for index in 0..self.servers.len() {
            self.servers[index].iter_mut().for_each(|server| server.world.settle());
            has_news |= self.drive_topology(index);
        }
        self.carry() | has_news
    }

    /// Moves the clock to the next event, or to `limit` if that comes first.
    pub fn jump(&mut self, limit: Instant) {
        let open_wires = self.wires.iter().filter(|wire| !separates(&self.partitions, wire.servers()));
        let events = (self.servers.iter().flatten().filter_map(Server::deadline))
            .chain(open_wires.filter_map(Wire::next_arrival))
            .chain(self.dials.iter().map(|dial| dial.ends_at));
        self.set_clock(events.min().unwrap_or(limit).max(self.now + JUMP_MIN).min(limit));
        self.carry();
    }

    fn set_clock(&mut self, now: Instant) {
        self.now = now;
        self.servers.iter_mut().flatten().for_each(|server| server.world.now = now);
    }

    fn drive_topology(&mut self, from: usize) -> bool {
        let Some(server) = &mut self.servers[from] else { return false };
        server.drive_topology(|plan| {
            let named = || SocketAddr::new(plan.url.host.parse().unwrap(), plan.url.port);
            let address = plan.address.unwrap_or_else(named);
            assert_eq!(address.port(), port(plan.purpose.kind()), "{plan:?} has another kind's port");
            let to = (0..self.configs.len()).find(|&to| host(to) == address.ip()).expect("it dials some server");
            let is_lost = separates(&self.partitions, [from, to]);
            let wait = if is_lost { CONNECT_TIMEOUT } else { Duration::from_micros(self.rng.u64(..10_000)) };
            self.dials.push(Dial { from, to, plan, ends_at: self.now + wait });
        })
    }

    /// Returns whether any server has news.
    fn carry(&mut self) -> bool {
        let mut has_news = false;
        while let Some(at) = self.dials.iter().position(|dial| dial.ends_at <= self.now) {
            let dial = self.dials.swap_remove(at);
            self.finish_dial(dial);
            has_news = true;
        }
        for wire in &mut self.wires {
            let is_partitioned = separates(&self.partitions, wire.servers());
            has_news |= wire.carry(&mut self.servers, self.now, is_partitioned, &mut self.rng);
        }
        if self.wires.extract_if(.., |wire| wire.is_over()).count() > 0 {
            self.last_dial_or_close_at = self.now;
        }
        has_news
    }

    fn finish_dial(&mut self, Dial { from, to, plan, .. }: Dial) {
        self.last_dial_or_close_at = self.now;
        let (kind, now) = (plan.purpose.kind(), self.now);
        let address = SocketAddr::new(host(to), port(kind));
        let is_own = plan.own_addresses.contains(&address);
        let is_reachable = !is_own && !separates(&self.partitions, [from, to]);
        let Some(acceptor) = self.servers[to].as_mut().filter(|_| is_reachable) else {
            let error = if is_own { DialError::OwnAddress } else { DialError::Failed("unreachable".into()) };
            let cluster = &self.servers[from].as_ref().unwrap().world.shared.cluster;
            return cluster.change(|topology| topology.handle_dial_error(now, &plan, &error));
        };
        let accepted = acceptor.world.open_link(kind, SocketAddr::new(host(from), 50_000), None);
        let dialled = self.servers[from].as_mut().unwrap().world.open_link(kind, address, Some(plan));
        let trace_name = self.is_traced.then(|| format!("{kind} {from}.{dialled}"));
        self.wires.push(Wire::new([(from, dialled), (to, accepted)], trace_name, &mut self.rng));
        self.path_changes += u64::from(kind != LinkKind::Route);
    }
}
