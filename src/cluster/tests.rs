use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::*;
use crate::base::ids::{AccountId, ConnAddr, LinkId};
use crate::config::read_in_memory;
use crate::protocol::CloseReason;
use crate::protocol::link::LinkInfo;

/// A topology, its clock, and the orders that it has given so far.
struct Node {
    cluster: Cluster,
    number: u8,
    now: Instant,
    next_at: Option<Instant>,
    dials: Vec<DialPlan>,
    sent: Vec<(LinkId, LinkInfo)>,
    closed: Vec<(LinkId, CloseReason)>,
}

fn link(serial: u32) -> LinkId {
    LinkId { conn: ConnAddr::default(), serial }
}

fn settings(number: u8, text: &str) -> (Links, ServerInfo, Endpoints) {
    let info = ServerInfo { server_id: format!("ID{number}"), server_name: format!("s{number}"), ..Default::default() };
    let links = [Some((6222, format!("192.0.2.{number}:6222"))), None, None];
    let endpoints = Endpoints { client_urls: vec![format!("192.0.2.{number}:4222")], links, ..Endpoints::default() };
    (read_in_memory(text.as_bytes()).unwrap().links, info, endpoints)
}

/// A cluster block with a route to each of these servers.
fn routes_to(numbers: &[u8], more: &str) -> String {
    let urls: Vec<_> = numbers.iter().map(|number| format!("'nats://192.0.2.{number}:6222'")).collect();
    format!("cluster {{ name: C, port: 6222, pool_size: -1, routes: [{}], {more} }}", urls.join(","))
}

impl Node {
    fn start(number: u8, text: &str) -> Self {
        let ((links, info, endpoints), now) = (settings(number, text), Instant::now());
        let (cluster, (dials, sent, closed)) = (Cluster::new(&links, &info, now), Default::default());
        let mut node = Self { cluster, number, now, next_at: None, dials, sent, closed };
        node.change(|topology, now| topology.start(now, endpoints));
        node
    }

    fn change<T>(&mut self, change: impl FnOnce(&mut Topology, Instant) -> T) -> T {
        let result = self.cluster.change(|topology| change(topology, self.now));
        self.next_at = self.cluster.drive(|topology| topology.advance(self.now));
        while let Some(order) = self.cluster.drive(Topology::poll_order) {
            match order {
                Order::Dial(plan) => self.dials.push(*plan),
                Order::Send(link, line) => self.sent.push((link, serde_json::from_slice(&line[5..]).unwrap())),
                Order::Close(link, refusal) => self.closed.push((link, refusal.reason)),
                Order::TellClients => {}
            }
        }
        result
    }

    fn reload(&mut self, text: &str) {
        let (links, info, endpoints) = settings(self.number, text);
        self.change(|topology, now| topology.reload(now, &links, &info, endpoints));
    }

    /// Moves the clock to the next dial, and returns how far that was.
    fn wait(&mut self) -> Duration {
        let wait = self.next_at.expect("a dial is due some time") - self.now;
        self.now += wait;
        self.change(|_, _| {});
        wait
    }

    fn take_dial(&mut self) -> DialPlan {
        assert_eq!(self.dials.len(), 1, "{:?}", self.dials);
        self.dials.remove(0)
    }

    fn fail_dial(&mut self) {
        let plan = self.take_dial();
        self.change(|topology, now| topology.handle_dial_error(now, &plan, &DialError::Failed("refused".into())));
    }

    fn route_info(&self) -> LinkInfo {
        self.cluster.read(|topology| topology.info(LinkKind::Route))
    }

    fn admit_route(&mut self, link: LinkId, dial: Option<&DialPlan>, other: &Node) -> Result<Lane, CloseReason> {
        let address = SocketAddr::from(([192, 0, 2, other.number], 6222));
        let admit = |topology: &mut Topology, now| {
            topology.check_route(dial, address, &other.route_info())?;
            topology.admit_route(now, (link, dial, address), &other.route_info())
        };
        self.change(admit).map_err(|refusal| refusal.reason)
    }

    fn end(&mut self, kind: LinkKind, link: LinkId, dial: Option<&DialPlan>) {
        self.change(|topology, now| topology.handle_end(now, kind, link, dial, Duration::ZERO));
    }

    fn admit_leaf(&mut self, link: LinkId, (account, name): (u32, &str), max: usize) -> Result<(), CloseReason> {
        let (account, server_name) = (AccountId(account), name.into());
        let key = LeafKey { account, server_name, cluster: String::new(), remote_account: "$G".into() };
        self.change(|topology, _| topology.admit_leaf(link, key, Some(max))).map_err(|refusal| refusal.reason)
    }
}

#[test]
fn two_servers_that_dial_each_other_at_once_end_up_with_one_route() {
    let (mut one, mut two) = (Node::start(1, &routes_to(&[2], "")), Node::start(2, &routes_to(&[1], "")));
    let (of_one, of_two) = (one.take_dial(), two.take_dial());
    assert_eq!(one.admit_route(link(1), Some(&of_one), &two), Ok(Lane::Only));
    assert_eq!(two.admit_route(link(2), Some(&of_two), &one), Ok(Lane::Only));
    assert_eq!(one.admit_route(link(2), None, &two), Err(CloseReason::DuplicateRoute));
    assert_eq!(two.admit_route(link(1), None, &one), Err(CloseReason::DuplicateRoute));
    for (node, dial, [dialled, accepted]) in [(&mut one, &of_one, [1, 2]), (&mut two, &of_two, [2, 1])] {
        node.end(LinkKind::Route, link(accepted), None);
        assert_eq!(node.cluster.directory().servers.len(), 1, "the duplicate has taken the route with it");
        node.end(LinkKind::Route, link(dialled), Some(dial));
    }

    assert_ne!(one.wait(), two.next_at.unwrap() - two.now, "they would collide again");
    let again = one.take_dial();
    assert_eq!(one.admit_route(link(3), Some(&again), &two), Ok(Lane::Only));
    assert_eq!(two.admit_route(link(3), None, &one), Ok(Lane::Only));
    assert_eq!((one.next_at, two.next_at, two.dials.len()), (None, None, 0));
}

#[test]
fn a_configured_route_is_dialled_for_ever_at_waits_that_double_up_to_a_limit() {
    for (more, limit_ms) in [("", 1000), ("connect_backoff: true", 30_000)] {
        let mut node = Node::start(1, &routes_to(&[2], more));
        for failures in 1..20 {
            node.fail_dial();
            let (wait, longest) = (node.wait(), Duration::from_millis((100 << failures).min(limit_ms)));
            assert!((longest / 2..=longest).contains(&wait), "{wait:?} after {failures} failures");
        }
    }
}

#[test]
fn a_route_from_gossip_is_given_up_after_connect_retries() {
    let (mut node, seed) = (Node::start(1, &routes_to(&[], "connect_retries: 2")), Node::start(2, &routes_to(&[], "")));
    node.admit_route(link(1), None, &seed).unwrap();
    let gossip = LinkInfo { server_id: "ID3".into(), ip: "nats-route://192.0.2.3:6222/".into(), ..seed.route_info() };
    node.change(|topology, now| topology.handle_info(now, LinkKind::Route, link(1), &gossip));
    assert_eq!(node.dials[0].url.host, "192.0.2.3");
    for _ in 0..2 {
        node.fail_dial();
        node.wait();
    }
    node.fail_dial();
    assert_eq!((node.next_at, node.dials.len()), (None, 0));
}

#[test]
fn a_reload_closes_the_route_that_is_gone_dials_the_new_one_and_keeps_the_rest() {
    let mut node = Node::start(1, &routes_to(&[2, 3], ""));
    let dials = std::mem::take(&mut node.dials);
    for (dial, number) in dials.iter().zip([2, 3]) {
        node.admit_route(link(number.into()), Some(dial), &Node::start(number, &routes_to(&[], ""))).unwrap();
    }
    node.reload(&routes_to(&[3, 4], ""));
    assert_eq!(node.closed, [(link(2), CloseReason::RouteRemoved)]);
    assert_eq!(node.take_dial().url.host, "192.0.2.4");
    node.end(LinkKind::Route, link(2), Some(&dials[0]));
    assert_eq!((node.next_at, node.dials.len()), (None, 0));
}

#[test]
fn a_reload_touches_only_the_remotes_that_have_changed() {
    let remotes = |hosts: &[&str]| {
        let remotes: Vec<_> = hosts.iter().map(|host| format!("{{ url: 'nats://{host}' }}")).collect();
        format!("leafnodes {{ remotes: [{}] }}", remotes.join(","))
    };
    let admit = |node: &mut Node, serial, dial| {
        node.change(|topology, now| topology.admit_remote(now, link(serial), dial, &LinkInfo::default())).is_ok()
    };
    let mut node = Node::start(1, &remotes(&["kept", "removed", "slow"]));
    let dials = std::mem::take(&mut node.dials);
    assert!(admit(&mut node, 0, &dials[0]) && admit(&mut node, 1, &dials[1]));
    node.reload(&remotes(&["added", "kept"]));
    assert_eq!(node.closed, [(link(1), CloseReason::ClientClosed)]);
    assert_eq!(node.take_dial().url.host, "added");
    assert!(!admit(&mut node, 2, &dials[2]), "its remote was removed while it was being dialled");
}

#[test]
fn max_leafnodes_counts_by_account_and_lets_a_leaf_node_replace_its_own_link() {
    let mut hub = Node::start(1, "leafnodes { port: 7422 }");
    let too_many = Err(CloseReason::TooManyAccountConnections);
    assert_eq!(hub.admit_leaf(link(1), (1, "a"), 1), Ok(()));
    assert_eq!(hub.admit_leaf(link(2), (1, "b"), 1), too_many);
    assert_eq!(hub.admit_leaf(link(3), (2, "b"), 1), Ok(()));
    assert_eq!(hub.admit_leaf(link(4), (1, "a"), 1), Ok(()));
    assert_eq!(hub.closed, [(link(1), CloseReason::DuplicateLeaf)]);
    hub.end(LinkKind::Leaf, link(1), None);
    assert_eq!(hub.admit_leaf(link(5), (1, "b"), 1), too_many);
    hub.end(LinkKind::Leaf, link(4), None);
    assert_eq!(hub.admit_leaf(link(6), (1, "b"), 1), Ok(()));
}

#[test]
fn a_lame_duck_keeps_its_routes_but_is_offered_to_no_client_and_takes_no_leaf_node() {
    let [mut duck, mut other] = [1, 2].map(|number| Node::start(number, &routes_to(&[], "")));
    duck.admit_route(link(1), None, &other).unwrap();
    other.admit_route(link(1), None, &duck).unwrap();
    assert_eq!(other.cluster.directory().client_urls, ["192.0.2.2:4222", "192.0.2.1:4222"]);

    duck.change(|topology, _| topology.enter_lame_duck());
    let (to, info) = duck.sent.pop().unwrap();
    other.change(|topology, now| topology.handle_info(now, LinkKind::Route, to, &info));
    for node in [&duck, &other] {
        let directory = node.cluster.directory();
        assert_eq!(directory.client_urls, ["192.0.2.2:4222"]);
        assert_eq!((directory.servers.len(), node.closed.len()), (1, 0));
    }
    assert_eq!(duck.admit_leaf(link(2), (1, "a"), 1), Err(CloseReason::ServerShutdown));
}

#[test]
fn a_server_without_a_cluster_name_takes_one_that_is_configured_or_greater() {
    let mut node = Node::start(5, "cluster { port: 6222 }");
    for (theirs, is_dynamic, expected) in
        [("ID4", true, "ID5"), ("ID6", true, "ID6"), ("C", false, "C"), ("ID7", true, "C"), ("D", false, "C")]
    {
        let outcome = node.change(|topology, _| topology.agree_on_name(theirs, is_dynamic));
        assert_eq!((&*node.cluster.directory().cluster_name, outcome.is_ok()), (expected, theirs == expected));
    }
}

#[test]
fn a_server_that_may_have_missed_gossip_is_named_to_the_others_again() {
    let [mut seed, early, late] = [1, 2, 3].map(|number| Node::start(number, "cluster { name: C, port: 6222 }"));
    let admit = |seed: &mut Node, serial, other: &Node, route_pool_idx| {
        let (info, address) = (LinkInfo { route_pool_idx, ..other.route_info() }, ([192, 0, 2, other.number], 1));
        seed.change(|topology, now| topology.admit_route(now, (link(serial), None, address.into()), &info)).unwrap();
        seed.sent.drain(..).map(|(to, info)| (to.serial, info.server_id)).collect::<Vec<_>>()
    };
    admit(&mut seed, 1, &early, 0);
    admit(&mut seed, 2, &early, 1);
    assert_eq!(admit(&mut seed, 3, &late, 0), [(1, "ID3".into())]);
    seed.end(LinkKind::Route, link(1), None);
    assert_eq!(admit(&mut seed, 4, &early, 0), [(3, "ID2".into())]);
    assert_eq!(admit(&mut seed, 5, &early, 2), []);
}
