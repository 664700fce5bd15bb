//! The course of one seed. Times of faults alternate with times in which the servers must have converged.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::estate::{self, ACCOUNTS, Shape};
use super::ledger::Weather;
use super::network::Network;
use super::server::Server;
use super::traffic::{SUBJECTS, Traffic};
use crate::config::read_in_memory;

const STORMS: usize = 2;
const ACTIONS_PER_STORM: usize = 150;
/// The links count as settled after this long without a change. A server that lacks one dials within a second.
const STABLE_AFTER: Duration = Duration::from_millis(1500);
const CONVERGES_WITHIN: Duration = Duration::from_secs(60);

struct Run {
    network: Network,
    traffic: Traffic,
    rng: Rng,
    started_at: Instant,
    is_traced: bool,
}

/// Panics at the first promise that is broken. Returns how many deliveries crossed a link, by [`Weather`].
pub fn run(seed: u64, shape: Shape, is_traced: bool) -> [usize; 3] {
    // A server draws its nonces and the prefix of its service replies from the thread's generator.
    fastrand::seed(!seed);
    let mut rng = Rng::with_seed(seed);
    let texts = estate::configs(shape, &mut rng);
    if is_traced {
        println!("{}", texts.join("\n"));
    }
    let read = |text: &String| read_in_memory(text.as_bytes()).unwrap_or_else(|error| panic!("{error} in {text}"));
    let network = Network::new(texts.iter().map(read).collect(), rng.fork(), is_traced);
    let mut run = Run { started_at: network.now, network, traffic: Traffic::new(rng.fork()), rng, is_traced };
    run.start_all();
    for _ in 0..STORMS {
        run.storm();
        run.recover();
        run.assert_converged();
    }
    while run.traffic.ledger.live().next().is_some() {
        (0..run.traffic.ledger.live().count().div_ceil(2).max(4))
            .for_each(|_| run.traffic.unsubscribe_one(&mut run.network));
        run.drain();
        run.assert_no_stale_interest();
    }
    run.traffic.ledger.crossings
}

impl Run {
    fn trace(&self, what: impl std::fmt::Display) {
        if self.is_traced {
            println!("{:.3?} {what}", self.network.now - self.started_at);
        }
    }

    fn start_all(&mut self) {
        for server in 0..self.network.servers.len() {
            if self.network.servers[server].is_none() {
                self.trace(format_args!("s{server} starts"));
                self.network.start(server);
                self.traffic.handle_start(&mut self.network, server);
            }
        }
    }

    fn storm(&mut self) {
        self.traffic.weather = Weather::Faults;
        for _ in 0..ACTIONS_PER_STORM {
            match self.rng.u8(..100) {
                0..10 => self.strike(),
                // A partition must sometimes outlast the pings.
                10 => self.pass(Duration::from_millis(3500)),
                11..20 => {
                    let millis = self.rng.u64(..300);
                    self.pass(Duration::from_millis(millis));
                }
                20..55 => self.traffic.churn(&mut self.network),
                _ => self.traffic.publish_some(&mut self.network),
            }
            self.take_a_few_steps();
        }
    }

    fn strike(&mut self) {
        let count = self.network.servers.len();
        let (server, other) = (self.rng.usize(..count), self.rng.usize(..count));
        match self.rng.u8(..10) {
            0 => {
                self.trace(format_args!("s{server} crashes"));
                self.network.crash(server);
                self.traffic.handle_crash(server);
                if self.rng.bool() {
                    self.start_all();
                }
            }
            1 => {
                self.trace(format_args!("s{server} is cut off"));
                (0..count).for_each(|other| self.network.partition([server, other]));
            }
            2 => {
                self.trace(format_args!("s{server} is cut off from s{other}"));
                self.network.partition([server, other]);
            }
            3..6 => self.mend(),
            _ => self.network.cut_a_wire(),
        }
    }

    fn mend(&mut self) {
        self.trace("partitions heal");
        self.network.heal_partitions();
        self.start_all();
    }

    fn recover(&mut self) {
        self.mend();
        let mended_at = self.network.now;
        // A server that a partition has silenced may be found stale just after it.
        while self.network.stable_for().min(self.network.now - mended_at) < STABLE_AFTER {
            assert!(self.network.now < mended_at + CONVERGES_WITHIN, "the links never settle");
            self.pass(Duration::from_millis(250));
        }
        self.trace("the links have settled");
        self.drain();
    }

    fn assert_converged(&mut self) {
        self.assert_no_stale_interest();
        self.traffic.weather = Weather::Calm;
        self.traffic.publish_everywhere(&mut self.network);
        self.drain();
        self.traffic.weather = Weather::Churn;
        for _ in 0..30 {
            self.traffic.churn(&mut self.network);
            self.traffic.publish_some(&mut self.network);
            self.take_a_few_steps();
        }
        self.drain();
    }

    fn assert_no_stale_interest(&self) {
        let (ledger, servers) = (&self.traffic.ledger, || self.network.servers.iter().flatten());
        let own_prefixes: Vec<_> = servers().flat_map(Server::own_prefixes).collect();
        let is_of_a_server = |key: &str| {
            key.starts_with("$SYS.") || key == "_GR_.>" || own_prefixes.iter().any(|it| key.starts_with(it))
        };
        for account in ACCOUNTS {
            let live = || ledger.live().map(|(_, sub)| sub).filter(|sub| sub.party.account == account);
            let keys: Vec<_> = live().map(|sub| sub.key()).collect();
            let inboxes = ledger.subscriptions.iter().map(|sub| &*sub.filter).filter(|it| it.starts_with("_INBOX"));
            let mut unwanted: Vec<_> = inboxes.filter(|inbox| !keys.iter().any(|key| key == inbox)).collect();
            unwanted.extend(SUBJECTS.into_iter().filter(|subject| !live().any(|sub| sub.wants(account, subject))));
            for server in servers() {
                let (id, wanted) = (&server.id, server.wanted(account, unwanted.clone()));
                assert!(wanted.is_empty(), "{id} still has entries for {wanted:?} in {account}");
                let mut stale = server.announced(account);
                stale.retain(|key| !keys.contains(key) && !is_of_a_server(key));
                assert!(stale.is_empty(), "{id} still announces {stale:?} in {account}");
            }
        }
    }

    fn take_a_few_steps(&mut self) {
        for _ in 0..self.rng.u8(..4) {
            self.network.step();
            self.traffic.receive(&mut self.network);
        }
    }

    fn settle(&mut self) {
        while self.network.work() | self.traffic.receive(&mut self.network) {}
    }

    fn pass(&mut self, time: Duration) {
        let end = self.network.now + time;
        self.trace(format_args!("{time:?} pass"));
        while self.network.now < end {
            self.settle();
            self.network.jump(end);
        }
    }

    /// Waits until nothing is under way. By then all that is owed has come, and every subscription is known.
    fn drain(&mut self) {
        let limit = self.network.now + CONVERGES_WITHIN;
        self.settle();
        while self.network.has_bytes_in_flight() {
            assert!(self.network.now < limit, "the links never fall silent");
            self.network.jump(limit);
            self.settle();
        }
        self.trace("nothing is under way");
        self.traffic.ledger.assert_nothing_is_owed();
        self.traffic.ledger.subscriptions.iter_mut().for_each(|sub| sub.is_known = true);
    }
}
