//! No effect is seen before its cause, checked from what random clients saw. Nobody ever flushes.
//!
//! The model is stricter than a chain of reactions: once anybody has seen a message, or its ack, it and all that its
//! publisher sent earlier are causes of whatever anybody publishes next. That covers chains of any length, and programs
//! that hear on one connection and publish on another.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::disk::{Image, SimDisk};
use super::{Event, World, seeds};
use crate::base::ids::ShardId;
use crate::config::{JetStream, read_in_memory};
use crate::jetstream::{Capacity, Opened};
use crate::protocol::ServerInfo;
use crate::rings::RingLimits;
use crate::shard::Shared;

/// Every client reaches every subject, in its own account or through an import.
const ACCOUNTS: &str = "accounts {
    A: {
        users: [{user: A, password: pw}], jetstream: enabled, exports: [{stream: 'B.>'}]
        imports: [{stream: {account: B, subject: 'A.>'}}, {service: {account: B, subject: ask}}]
    }
    B: {
        users: [{user: B, password: pw}], exports: [{stream: 'A.>'}, {service: ask}]
        imports: [{stream: {account: A, subject: 'B.>'}}]
    }
}";
const CLIENTS: usize = 7;
/// The clients before this one are in account A. It is the first in B, and serves `ask`.
const SERVICE: usize = 4;
/// The observer that is a stream. The first client reads it through a consumer.
const STREAM: usize = CLIENTS;

fn account(observer: usize) -> &'static str {
    if (SERVICE..CLIENTS).contains(&observer) { "B" } else { "A" }
}

fn subject(observer: usize) -> String {
    format!("{}.{observer}", account(observer))
}

/// Messages are numbered from 1, in the order of publishing.
struct Publish {
    client: usize,
    /// For each publisher, the last of its messages that must come before this one.
    causes: [usize; CLIENTS],
}

struct Run {
    world: World,
    shards: usize,
    disk: SimDisk,
    publishes: Vec<Publish>,
    /// For each publisher, the last of its messages that anybody has seen.
    seen: [usize; CLIENTS],
    /// For each observer and publisher, the messages that have yet to come.
    owed: [[VecDeque<usize>; CLIENTS]; CLIENTS + 1],
    /// The reply subjects that the service has yet to use, each with the observer that it leads to.
    requests: Vec<(String, usize)>,
}

impl Run {
    fn new(seed: u64) -> Self {
        let (rng, disk, now) = (&mut Rng::with_seed(!seed), SimDisk::new(Image::blank(), 0), Instant::now());
        let mut config = read_in_memory(ACCOUNTS.as_bytes()).unwrap();
        config.jetstream = Some(JetStream::default());
        let rings = RingLimits {
            batches_max: rng.usize(1..4),
            bytes_max: rng.usize(1..2000),
            batch_bytes_max: rng.usize(1..400),
        };
        let store = (Opened::read(&disk, 1).unwrap(), Capacity { memory_bytes: 1 << 30, file_bytes: 1 << 30 });
        let shards = rng.usize(2..=5);
        let shared =
            Shared::with_streams((&config, ServerInfo::default(), Default::default()), shards, rings, Some(store));
        let mut world = World::around(seed, shards, &shared, now);
        for id in ShardId::all(shards) {
            world.shard(id).handle_wall_clock(now, Duration::from_secs(1_800_000_000));
            world.shard(id).open_streams();
        }
        for client in 0..CLIENTS {
            world.connect(&format!(r#","user":"{}","pass":"pw""#, account(client)));
            let (own, all) = (subject(client), account(client));
            world.clients[client].send(&format!("SUB {own} own\r\nSUB {all}.all all\r\nSUB ack.{client}.* ack\r\n"));
        }
        world.clients[SERVICE].send("SUB ask ask\r\n");
        world.clients[0].send("SUB stored stored\r\n");
        let (publishes, requests) = (Vec::new(), Vec::new());
        let mut run = Self { world, shards, disk, publishes, seen: [0; CLIENTS], owed: Default::default(), requests };
        run.make_stream();
        run
    }

    fn make_stream(&mut self) {
        let stream = format!(r#"{{"name":"S","subjects":["{}"],"storage":"memory"}}"#, subject(STREAM));
        let consumer = r#"{"stream_name":"S","config":{"name":"C","deliver_subject":"stored","ack_policy":"none"}}"#;
        for (endpoint, body) in [("STREAM.CREATE.S", &*stream), ("CONSUMER.CREATE.S.C", consumer)] {
            self.world.clients[0].publish(&format!("$JS.API.{endpoint} A.0"), body);
            while self.step() {}
            let answers = self.world.clients[0].events();
            assert!(matches!(&answers[..], [Event::Msg { body, .. }] if !body.contains("error")), "{answers:?}");
        }
    }

    fn step(&mut self) -> bool {
        let has_stepped = self.world.step();
        for id in ShardId::all(self.shards) {
            while let Some((user, request)) = self.world.shard(id).poll_disk() {
                let now = self.world.now;
                self.world.wake(id);
                request.run(&self.disk).into_iter().for_each(|it| self.world.shard(id).handle_disk(now, user, it));
            }
        }
        has_stepped
    }

    fn publish(&mut self, client: usize, subject_and_reply: &str, note: usize, observers: &[usize]) {
        let number = self.publishes.len() + 1;
        let mut causes = self.seen;
        causes[client] = number - 1;
        self.publishes.push(Publish { client, causes });
        observers.iter().for_each(|&observer| self.owed[observer][client].push_back(number));
        self.world.clients[client].publish(subject_and_reply, &format!("{number} {note}"));
    }

    fn act(&mut self, client: usize) {
        let rng = &mut self.world.rng;
        let (kind, observer, burst) = (rng.u8(..10), rng.usize(..=STREAM), rng.usize(1..12));
        if client == SERVICE
            && let Some((reply, listener)) = self.requests.pop()
        {
            self.publish(client, &reply, 0, &[listener]);
        }
        match kind {
            0 => (0..burst).for_each(|_| self.publish(client, &subject(observer), 0, &[observer])),
            1 => {
                let audience: Vec<_> = (0..CLIENTS).filter(|&other| account(other) == account(observer)).collect();
                self.publish(client, &format!("{}.all", account(observer)), 0, &audience);
            }
            2 if account(client) == "A" => {
                let ack = format!("ack.{client}.{}", self.publishes.len() + 1);
                self.publish(client, &format!("{} {ack}", subject(STREAM)), 0, &[STREAM]);
            }
            3 if account(client) == "A" && account(observer) == "A" => {
                self.publish(client, &format!("ask {}", subject(observer)), observer, &[SERVICE]);
            }
            _ => self.publish(client, &subject(observer), 0, &[observer]),
        }
    }

    /// The observer has seen the message, or something that the message has caused.
    fn check_causes(&mut self, observer: usize, number: usize) {
        let (seed, Publish { client, causes }) = (self.world.seed, &self.publishes[number - 1]);
        for (owed, last_cause) in self.owed[observer].iter().zip(causes) {
            let overtaken = owed.front().filter(|&first| first <= last_cause);
            assert_eq!(overtaken, None, "seed {seed}: {number} reached observer {observer} before its cause");
        }
        self.seen[*client] = number.max(self.seen[*client]);
    }

    fn check_arrival(&mut self, observer: usize, number: usize) {
        self.check_causes(observer, number);
        let next = self.owed[observer][self.publishes[number - 1].client].pop_front();
        assert_eq!(next, Some(number), "seed {}: observer {observer}", self.world.seed);
    }

    /// Returns the clients that have had something to react to.
    fn listen(&mut self) -> Vec<usize> {
        let mut hearers = Vec::new();
        for client in 0..CLIENTS {
            for event in self.world.clients[client].events() {
                let Event::Msg { subject, sid, reply, body } = event else { panic!("{event:?}") };
                hearers.push(client);
                if sid == "ack" {
                    self.check_causes(client, subject.rsplit('.').next().unwrap().parse().unwrap());
                    continue;
                }
                let (number, note) = body.rsplit("\r\n").next().unwrap().split_once(' ').unwrap();
                let number = number.parse().unwrap();
                if sid == "stored" {
                    self.check_arrival(STREAM, number);
                    self.check_causes(client, number);
                } else {
                    self.check_arrival(client, number);
                }
                if sid == "ask" {
                    self.requests.push((reply.unwrap(), note.parse().unwrap()));
                }
            }
        }
        hearers
    }
}

#[test]
fn no_effect_is_seen_before_its_cause() {
    for seed in seeds(25) {
        let mut run = Run::new(seed);
        let steps_per_action = run.world.rng.usize(5..60);
        while run.publishes.len() < 500 {
            // A consumer that has found a ring full tries again on a timer.
            run.world.now += Duration::from_millis(1);
            let anyone = run.world.rng.usize(..CLIENTS);
            (0..3).for_each(|_| run.act(anyone));
            for _ in 0..run.world.rng.usize(..steps_per_action) {
                run.step();
                let hearers = run.listen();
                if let Some(reactor) = run.world.rng.choice(hearers) {
                    run.act(reactor);
                }
            }
        }
        for _ in 0..200 {
            run.world.now += Duration::from_millis(1);
            while run.step() {}
        }
        run.listen();
        assert!(run.owed.iter().flatten().all(VecDeque::is_empty), "seed {seed}: {:?} never came", run.owed);
    }
}

#[test]
fn a_flood_from_other_shards_does_not_keep_a_client_waiting_until_it_ends() {
    for seed in seeds(10) {
        let mut world = World::new(seed, 3, Default::default());
        let [observer, talker, first, second] = [0, 0, 1, 2].map(|shard| world.connect_to(shard, ""));
        world.clients[observer].send("SUB * 1\r\n");
        world.settle();
        for flooder in [first, second] {
            (0..1500).for_each(|count| world.clients[flooder].publish(["a", "b"][count % 2], "flood"));
        }
        for _ in 0..100 {
            world.clients[talker].publish("c", "talk");
            world.step();
        }
        world.settle();
        let events = world.clients[observer].events();
        let last = events.iter().rposition(|event| matches!(event, Event::Msg { body, .. } if body == "talk"));
        assert!(events.len() == 3100 && last.unwrap() < 1000, "seed {seed}: it waited for {last:?} messages");
    }
}
