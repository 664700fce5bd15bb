//! The configs of a run's servers.

use std::net::IpAddr;

use fastrand::Rng;

use crate::cluster::LinkKind;

/// A route may pin the second.
pub const ACCOUNTS: [&str; 2] = ["A", "B"];

/// A server from gossip is dialled for as long as any partition lasts. By default it is given up at the first failure.
const RETRIES: &str = "connect_retries: 1000";

#[derive(Debug, Clone, Copy)]
pub enum Shape {
    /// One cluster, whose servers know only the first.
    Mesh,
    /// A cluster of hubs, with single leaf nodes and a cluster of them.
    Leaves,
    /// Two or three clusters, of which some have a leaf node.
    Gateways,
}

pub fn host(server: usize) -> IpAddr {
    [192, 0, 2, server as u8].into()
}

pub fn port(kind: LinkKind) -> u16 {
    [6222, 7422, 7222][kind as usize]
}

pub fn url(server: usize, kind: LinkKind) -> String {
    format!("{}:{}", host(server), port(kind))
}

/// The text of each server's config.
pub fn configs(shape: Shape, rng: &mut Rng) -> Vec<String> {
    let mut estate = Estate { configs: Vec::new(), rng };
    match shape {
        Shape::Mesh => estate.add_mesh(),
        Shape::Leaves => estate.add_hubs_and_leaves(),
        Shape::Gateways => estate.add_supercluster(),
    }
    estate.configs
}

struct Estate<'a> {
    configs: Vec<String>,
    rng: &'a mut Rng,
}

impl Estate<'_> {
    fn add_server(&mut self) -> usize {
        let server = self.configs.len();
        let accounts = ACCOUNTS.map(|name| format!("{name} {{ users: [{{user: {name}, password: pw}}] }}")).join(", ");
        self.configs.push(format!("server_name: s{server}, ping_interval: '1s', accounts {{ {accounts} }}\n"));
        server
    }

    fn compression(&mut self) -> String {
        format!("compression: {}", self.rng.choice(["off", "accept", "s2_fast", "s2_auto"]).unwrap())
    }

    /// Without a name, the servers must agree on one.
    fn add_cluster(&mut self, name: Option<&str>, size: usize) -> Vec<usize> {
        let servers: Vec<_> = (0..size).map(|_| self.add_server()).collect();
        let pools = ["pool_size: -1", "pool_size: 1, accounts: [B]", "pool_size: 2", "accounts: [B]"];
        let pool = self.rng.choice(pools).unwrap();
        let name = name.map(|name| format!("name: {name},")).unwrap_or_default();
        for &server in &servers {
            let (listen, compression) = (url(server, LinkKind::Route), self.compression());
            let has_route = server != servers[0] || self.rng.bool();
            let route =
                if has_route { format!("'nats://{}'", url(servers[0], LinkKind::Route)) } else { String::new() };
            self.configs[server] += &format!(
                "cluster {{ {name} listen: '{listen}', routes: [{route}], {pool}, {compression}, {RETRIES} }}\n"
            );
        }
        servers
    }

    fn add_mesh(&mut self) {
        let (name, size) = (Some("mesh").filter(|_| self.rng.u8(..4) != 0), self.rng.usize(3..=4));
        self.add_cluster(name, size);
    }

    fn add_hubs_and_leaves(&mut self) {
        let hub_count = self.rng.usize(1..=3);
        let hubs = self.add_cluster(Some("hub"), hub_count);
        let edge = Some("edge").filter(|_| self.rng.u8(..4) != 0);
        let mut leaves = edge.map_or_else(Vec::new, |name| self.add_cluster(Some(name), 2));
        leaves.extend((0..self.rng.usize(1..=2)).map(|_| self.add_server()));
        self.attach_leaves(&hubs, &leaves);
    }

    /// Each account of each leaf node is given one of the hubs, and learns of the others.
    fn attach_leaves(&mut self, hubs: &[usize], leaves: &[usize]) {
        for &hub in hubs {
            let (listen, compression) = (url(hub, LinkKind::Leaf), self.compression());
            self.configs[hub] += &format!("leafnodes {{ listen: '{listen}', {compression} }}\n");
        }
        for &leaf in leaves {
            let remotes = ACCOUNTS.map(|account| {
                let hub = url(hubs[self.rng.usize(..hubs.len())], LinkKind::Leaf);
                format!("{{ url: 'nats://{account}:pw@{hub}', account: {account}, {} }}", self.compression())
            });
            self.configs[leaf] += &format!("leafnodes {{ remotes: [{}] }}\n", remotes.join(", "));
        }
    }

    /// Either every cluster is configured everywhere, or the first alone.
    fn add_supercluster(&mut self) {
        let names = &["east", "west", "north"][..self.rng.usize(2..=3)];
        let mut clusters = Vec::new();
        for name in names {
            let size = self.rng.usize(1..=2);
            clusters.push((name, self.add_cluster(Some(name), size)));
        }
        let known = clusters[..if self.rng.bool() { names.len() } else { 1 }].iter();
        let remote = |(name, servers): &(_, Vec<usize>)| {
            format!("{{ name: {name}, url: 'nats://{}' }}", url(servers[0], LinkKind::Gateway))
        };
        let remotes = known.map(remote).collect::<Vec<_>>().join(", ");
        for (name, servers) in &clusters {
            for &server in servers {
                let listen = url(server, LinkKind::Gateway);
                self.configs[server] +=
                    &format!("gateway {{ name: {name}, listen: '{listen}', gateways: [{remotes}], {RETRIES} }}\n");
            }
            if self.rng.u8(..4) == 0 {
                let leaf = self.add_server();
                self.attach_leaves(servers, &[leaf]);
            }
        }
    }
}
