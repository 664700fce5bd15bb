//! The simulated driver.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use fastrand::Rng;

use super::Client;
use crate::base::ids::{ClientId, ShardId};
use crate::base::permits::{ConnectionPermit, ConnectionPermits};
use crate::cluster::{DialPlan, LinkKind};
use crate::config::{Config, Limits};
use crate::protocol::ServerInfo;
use crate::rings::RingLimits;
use crate::shard::{Action, NewConnection, Reload, Sent, Shard, Shared, Update};
use crate::transport::ListenerKind;

/// Steps after which shards that are still busy count as stuck in a loop.
const SETTLE_STEPS_MAX: usize = 2_000_000;

pub struct World {
    pub seed: u64,
    pub rng: Rng,
    pub now: Instant,
    pub clients: Vec<Client>,
    /// The most that one read takes.
    pub read_bytes_max: usize,
    /// Jobs wait for `release_jobs`.
    pub holds_jobs: bool,
    pub shared: Arc<Shared>,
    permits: ConnectionPermits,
    cores: Vec<Core>,
}

struct Core {
    shard: Shard,
    /// The reads of this turn.
    loans: Vec<Bytes>,
    next: Step,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Receive,
    Advance,
    Send,
    Asleep { deadline: Option<Instant> },
}

pub fn tiny_rings(seed: u64) -> RingLimits {
    let mut rng = Rng::with_seed(!seed);
    RingLimits { batches_max: rng.usize(1..4), bytes_max: rng.usize(1..2000), batch_bytes_max: rng.usize(1..400) }
}

impl World {
    /// The rings are tiny, so that they fill all the time.
    pub fn new(seed: u64, shards: usize, limits: Limits) -> Self {
        Self::configured(seed, shards, &Config { limits, ..Config::default() })
    }

    pub fn configured(seed: u64, shards: usize, config: &Config) -> Self {
        Self::around(
            seed,
            shards,
            &Shared::new(config, ServerInfo::default(), shards, tiny_rings(seed)),
            Instant::now(),
        )
    }

    pub fn with_rings(seed: u64, shards: usize, limits: Limits, rings: RingLimits) -> Self {
        let shared = Shared::new(&Config { limits, ..Config::default() }, ServerInfo::default(), shards, rings);
        Self::around(seed, shards, &shared, Instant::now())
    }

    pub fn around(seed: u64, shards: usize, shared: &Arc<Shared>, now: Instant) -> Self {
        let mut rng = Rng::with_seed(seed);
        let core = |id| Core {
            loans: Vec::new(),
            shard: Shard::new(id, Arc::clone(shared), rng.u64(..), now),
            next: Step::Receive,
        };
        let cores = ShardId::all(shards).map(core).collect();
        Self {
            seed,
            rng,
            now,
            clients: Vec::new(),
            read_bytes_max: 64 << 10,
            holds_jobs: false,
            shared: Arc::clone(shared),
            permits: ConnectionPermits::default(),
            cores,
        }
    }

    /// Connects a client to a random shard, and returns its place in `clients`.
    pub fn connect(&mut self, options: &str) -> usize {
        let shard = self.rng.u8(..self.cores.len() as u8);
        self.connect_to(shard, options)
    }

    pub fn connect_to(&mut self, shard: u8, options: &str) -> usize {
        let shard = ShardId(shard);
        self.wake(shard);
        let client = ClientId(self.clients.len() as u64 + 1);
        let new_connection = NewConnection {
            client,
            address: ([127, 0, 0, 1], 1).into(),
            listener_kind: ListenerKind::Tcp,
            permit: self.permits.take(self.shared.settings().config.limits.max_connections),
        };
        let mut client = Client::new(shard, self.cores[shard.index()].shard.handle_open(self.now, new_connection));
        client.send(&format!("CONNECT {{\"verbose\":false,\"pedantic\":false,\"headers\":true{options}}}\r\n"));
        self.clients.push(client);
        self.clients.len() - 1
    }

    /// Gives a random shard a socket to another server, and returns its place in `clients`. `dial` is `None` if the
    /// other server has dialled.
    pub fn open_link(&mut self, kind: LinkKind, address: SocketAddr, dial: Option<Box<DialPlan>>) -> usize {
        let (id, now) = (ShardId(self.rng.u8(..self.cores.len() as u8)), self.now);
        let (client, permit) = (ClientId(self.clients.len() as u64 + 1), Some(ConnectionPermit::UNCOUNTED));
        let new_connection = NewConnection { client, address, listener_kind: kind.listener_kind(), permit };
        self.wake(id);
        let conn = match dial {
            Some(plan) => self.shard(id).handle_dialled(now, new_connection, (plan, None), &[]),
            None => self.shard(id).handle_open(now, new_connection),
        };
        self.clients.push(Client::new(id, conn));
        self.clients.len() - 1
    }

    /// Lets one shard take one step. Returns false if all are asleep with no reason to wake.
    pub fn step(&mut self) -> bool {
        let start = self.rng.usize(..self.cores.len());
        let in_turn = (0..self.cores.len()).map(|offset| ShardId(((start + offset) % self.cores.len()) as u8));
        let Some(id) = in_turn.into_iter().find(|&id| self.can_run(id)) else { return false };
        self.wake(id);
        self.cores[id.index()].next = match self.cores[id.index()].next {
            Step::Receive => self.receive(id),
            Step::Advance => self.advance(id),
            _ => self.send(id),
        };
        true
    }

    /// Runs until nothing more can happen without the clock or a client.
    pub fn settle(&mut self) {
        assert!((0..SETTLE_STEPS_MAX).any(|_| !self.step()), "seed {}: the shards never went to sleep", self.seed);
    }

    /// Lets time pass a millisecond at a time.
    pub fn pass_ms(&mut self, millis: u64) {
        for _ in 0..millis {
            self.now += Duration::from_millis(1);
            self.settle();
        }
    }

    /// Runs the jobs that have waited, and all that follows from them.
    pub fn release_jobs(&mut self) {
        self.holds_jobs = false;
        ShardId::all(self.cores.len()).for_each(|id| self.wake(id));
        self.settle();
    }

    /// Each shard takes up the new settings in its own time.
    pub fn reload(&mut self, config: &Config) {
        self.update(self.shared.install(config, ServerInfo::default(), Default::default()).unwrap());
    }

    pub fn update(&mut self, update: Update) {
        let update = Arc::new(update);
        for id in ShardId::all(self.cores.len()) {
            let mut reload = Reload::new(Arc::clone(&update));
            self.wake(id);
            self.shard(id).handle_task(Box::new(move |shard, _| reload.step(shard)));
        }
    }

    /// Stops as the real driver does, except that every client closes when told to.
    pub fn shut_down(&mut self) {
        ShardId::all(self.cores.len()).for_each(|id| self.wake(id));
        self.cores.iter_mut().for_each(|core| core.shard.stop_reading());
        self.settle();
        for id in ShardId::all(self.cores.len()) {
            assert!(self.cores[id.index()].shard.has_delivered_all(), "seed {}", self.seed);
            self.wake(id);
            self.cores[id.index()].shard.close_all(self.now);
        }
        self.settle();
        assert!(self.cores.iter().all(|core| core.shard.has_stopped()), "seed {}", self.seed);
    }

    pub fn large_matches_built(&self) -> u64 {
        self.cores.iter().map(|core| core.shard.resolver_stats().large_builds).sum()
    }

    pub fn shard(&mut self, id: ShardId) -> &mut Shard {
        &mut self.cores[id.index()].shard
    }

    /// When the first of the sleeping shards wakes by itself.
    pub fn deadline(&self) -> Option<Instant> {
        self.cores
            .iter()
            .filter_map(|core| if let Step::Asleep { deadline } = core.next { deadline } else { None })
            .min()
    }

    fn can_run(&self, id: ShardId) -> bool {
        let Core { shard, next: Step::Asleep { deadline }, .. } = &self.cores[id.index()] else { return true };
        let has_news = |client: &Client| {
            let has_input = !client.unread.is_empty() || client.has_hung_up && !client.hang_up_is_known;
            client
                .conn
                .is_some_and(|conn| has_input && shard.wants_input(conn) || client.awaits_writable && client.room > 0)
        };
        deadline.is_some_and(|deadline| deadline <= self.now)
            || self.clients.iter().any(|client| client.shard == id && has_news(client))
    }

    pub fn wake(&mut self, id: ShardId) {
        let core = &mut self.cores[id.index()];
        if matches!(core.next, Step::Asleep { .. }) {
            core.shard.handle_wake();
            core.next = Step::Receive;
        }
    }

    fn receive(&mut self, id: ShardId) -> Step {
        let Core { shard, loans, .. } = &mut self.cores[id.index()];
        for client in self.clients.iter_mut().filter(|client| client.shard == id) {
            let Some(conn) = client.conn.filter(|_| self.rng.u8(..4) != 0) else { continue };
            if client.room > 0 && std::mem::take(&mut client.awaits_writable) {
                shard.handle_writable(conn);
            }
            // A receive that was under way when the shard paused the connection still completes.
            if !shard.wants_input(conn) && (self.rng.u8(..8) != 0 || client.unread.len() > self.read_bytes_max) {
                continue;
            }
            let len = client.unread.len().min(self.read_bytes_max);
            if len > 0 {
                let len = if len < self.read_bytes_max && self.rng.bool() { self.rng.usize(1..=len) } else { len };
                let bytes = Bytes::copy_from_slice(&client.unread.make_contiguous()[..len]);
                client.unread.drain(..len);
                shard.handle_lent_input(self.now, conn, &bytes);
                loans.push(bytes);
            } else if client.has_hung_up && !std::mem::replace(&mut client.hang_up_is_known, true) {
                shard.handle_input_end(self.now, conn);
            }
        }
        if self.rng.u8(..4) == 0 { Step::Receive } else { Step::Advance }
    }

    fn advance(&mut self, id: ShardId) -> Step {
        let shard = &mut self.cores[id.index()].shard;
        shard.advance(self.now);
        while !self.holds_jobs
            && let Some(job) = shard.poll_job()
        {
            shard.handle_task((job.run)());
        }
        while let Some(sleeper) = self.cores[id.index()].shard.poll_wake() {
            self.wake(sleeper);
        }
        Step::Send
    }

    fn send(&mut self, id: ShardId) -> Step {
        let (Core { shard, loans, .. }, mut due) = (&mut self.cores[id.index()], Vec::new());
        let owner = |clients: &[Client], conn| {
            clients.iter().position(|client| client.shard == id && client.conn == Some(conn))
        };
        shard.take_flushes(&mut due);
        for conn in due {
            let index = owner(&self.clients, conn).expect("the shard flushes only open connections");
            let client = &mut self.clients[index];
            let (mut offered, mut taken) = (0, 0);
            for slice in shard.output(conn) {
                let fits = &slice[..slice.len().min(client.room)];
                client.received.extend_from_slice(fits);
                (client.room, offered, taken) = (client.room - fits.len(), offered + slice.len(), taken + fits.len());
            }
            client.awaits_writable = taken < offered;
            shard.handle_sent(self.now, conn, if taken < offered { Sent::Full(taken) } else { Sent::All(taken) });
        }
        assert!(loans.drain(..).all(|bytes| bytes.is_unique()), "the shard kept a receive buffer beyond its turn");
        while let Some((conn, action)) = shard.poll_action() {
            let index = owner(&self.clients, conn).expect("the shard acts only on open connections");
            match action {
                Action::ResumeInput => {}
                Action::EndInput | Action::EndOutput => self.clients[index].hang_up(),
                Action::CountUnacknowledged => shard.handle_unacknowledged(self.now, conn, 0),
                Action::Close => self.clients[index].conn = None,
            }
        }
        if shard.try_sleep() { Step::Asleep { deadline: shard.deadline() } } else { Step::Receive }
    }
}
