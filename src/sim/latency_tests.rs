//! Sampled messages on the virtual clock, where each stage's time is known exactly.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::disk::{Image, SimDisk};
use super::{Event, World, seeds};
use crate::base::ids::ShardId;
use crate::config::{Config, JetStream};
use crate::jetstream::{Capacity, DiskUser, Opened};
use crate::metrics::{SampledMessage, Sampling, Stage};
use crate::protocol::ServerInfo;
use crate::rings::RingLimits;
use crate::shard::{LogPage, Shared, Stopwatch};
use crate::store::Request;

const MS: u64 = 1_000_000;

thread_local! {
    static CLOCK: Cell<(Instant, u64)> = Cell::new((Instant::now(), 0));
}

fn now_ns() -> u64 {
    CLOCK.get().1
}

fn timed_config(period: u32) -> Config {
    let mut config = Config::default();
    config.limits.max_pending = 1 << 20;
    config.listeners.monitoring.port = Some(0);
    config.listeners.monitoring.latency_sampling = Sampling::OneIn(period.try_into().unwrap());
    config
}

fn timed_world(seed: u64, shards: usize, period: u32) -> World {
    with_stopwatch(World::configured(seed, shards, &timed_config(period)), shards)
}

fn with_stopwatch(mut world: World, shards: usize) -> World {
    CLOCK.set((world.now, 0));
    let stopwatch = Stopwatch {
        origin: (world.now, 0),
        now: || CLOCK.get().0 + Duration::from_nanos(now_ns()),
        time_of_day: || Duration::from_secs(1000) + Duration::from_nanos(now_ns()),
    };
    ShardId::all(shards).for_each(|id| world.shard(id).lend_stopwatch(stopwatch));
    world
}

/// No shard runs meanwhile.
fn skip(world: &mut World, ns: u64) {
    CLOCK.set((CLOCK.get().0, now_ns() + ns));
    world.now += Duration::from_nanos(ns);
}

fn page(world: &mut World, shard: u8, cursor: u64, limit: usize) -> LogPage {
    let mut page = LogPage { limit, next: cursor, ..LogPage::default() };
    while !world.shard(ShardId(shard)).copy_log(&mut page) {}
    page
}

fn samples(world: &mut World, shard: u8) -> Vec<SampledMessage> {
    page(world, shard, 0, usize::MAX).timings.iter().map(|timing| timing.report(ShardId(shard))).collect()
}

fn subscriber(world: &mut World, shard: u8, subscription: &str) -> usize {
    let client = world.connect_to(shard, "");
    world.clients[client].send(&format!("SUB {subscription} 1\r\n"));
    world.settle();
    client
}

fn stages_ms(message: &SampledMessage) -> Vec<(Stage, u64)> {
    message.stages_ns.iter().filter(|(_, ns)| **ns > 0).map(|(&stage, ns)| (stage, ns / MS)).collect()
}

#[test]
fn a_sample_begins_when_its_message_is_read_and_ends_when_its_receiver_has_it() {
    const MESSAGES: u64 = 400;
    for seed in seeds(8) {
        let period = [1, 30][seed as usize % 2];
        let mut world = timed_world(seed, 2, period);
        let readers = [(0, "plain"), (1, "plain"), (0, "jobs pool"), (1, "jobs pool")]
            .map(|(shard, subscription)| subscriber(&mut world, shard, subscription));
        let publisher = world.connect_to(0, "");
        // When each message had been read, and each receiver had it.
        let (mut unread, mut read_at, mut received_at) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
        for ordinal in 1..=MESSAGES {
            let subject = if ordinal % 100 < 90 { "plain" } else { "jobs" };
            world.clients[publisher].publish(subject, &ordinal.to_string());
            unread.push(world.clients[publisher].unread.len());
        }
        let (all_len, mut last_ordinals) = (world.clients[publisher].unread.len(), [0; 2]);
        world.read_bytes_max = 1500;
        loop {
            readers.iter().for_each(|&reader| world.clients[reader].room = world.rng.usize(1..400));
            if !world.step() {
                break;
            }
            let read_len = all_len - world.clients[publisher].unread.len();
            for ordinal in read_at.len()..unread.partition_point(|&end| end <= read_len) {
                read_at.insert(ordinal as u64 + 1, now_ns());
            }
            for reader in readers {
                for event in world.clients[reader].events() {
                    let Event::Msg { body, .. } = event else { continue };
                    let ordinal: u64 = body.parse().unwrap();
                    received_at.insert((ordinal, reader as u64 + 1), now_ns());
                    let is_in_order = |last: &mut u64| std::mem::replace(last, ordinal) < ordinal;
                    assert!(last_ordinals.get_mut(reader).is_none_or(is_in_order), "seed {seed}");
                }
            }
            skip(&mut world, 1000);
        }
        assert_eq!(received_at.len(), 2 * 360 + 40, "seed {seed}");
        let all = [samples(&mut world, 0), samples(&mut world, 1)].concat();
        for it in &all {
            assert_eq!((it.cid, it.from_shard, it.weight), (publisher as u64 + 1, 0, period), "seed {seed}");
            assert_eq!(it.start_ns, read_at[&it.ordinal], "seed {seed}: {it:?}");
            assert_eq!(it.start_ns + it.total_ns, received_at[&(it.ordinal, it.receiver_cid)], "seed {seed}: {it:?}");
            assert_eq!(it.stages_ns.values().sum::<u64>(), it.total_ns, "seed {seed}");
            assert_eq!(it.stages_ns.contains_key(&Stage::Ring), it.shard == 1, "seed {seed}");
        }
        let distinct: BTreeSet<_> = all.iter().map(|it| (it.ordinal, it.receiver_cid)).collect();
        assert_eq!(distinct.len(), all.len(), "seed {seed}");
        assert!(if period == 1 { all.len() == received_at.len() } else { (4..70).contains(&all.len()) }, "seed {seed}");
    }
}

#[test]
fn the_kernel_a_ring_and_a_full_socket_each_get_their_own_time() {
    let mut world = timed_world(0, 2, 1);
    let (reader, publisher) = (subscriber(&mut world, 1, "a"), world.connect_to(0, ""));
    world.settle();
    world.clients[reader].room = 5;
    skip(&mut world, 100 * MS);
    let (now, conn) = (world.now, world.clients[publisher].conn.unwrap());
    let shard = world.shard(ShardId(0));
    shard.handle_kernel_time(Some(Duration::from_millis(1_000_098)));
    shard.handle_input(now, conn, b"PUB a 2\r\nhi\r\n");
    shard.advance(now);
    skip(&mut world, 3 * MS);
    world.wake(ShardId(1));
    world.settle();
    skip(&mut world, 7 * MS);
    world.clients[reader].room = 100;
    world.settle();
    let [message] = &samples(&mut world, 1)[..] else { panic!("there was one message") };
    assert_eq!(stages_ms(message), [(Stage::Socket, 2), (Stage::Ring, 3), (Stage::Output, 7)]);
    assert_eq!((message.start_ns, message.total_ns, message.bytes), (98 * MS, 12 * MS, 2));
}

#[test]
fn a_stop_within_a_turn_is_the_sockets_time_for_what_came_meanwhile() {
    let mut world = timed_world(0, 1, 1);
    let client = subscriber(&mut world, 0, "a");
    skip(&mut world, 100 * MS);
    let (began, conn) = (world.now, world.clients[client].conn.unwrap());
    skip(&mut world, 50 * MS);
    let shard = world.shard(ShardId(0));
    for received_ms in [1_000_099, 1_000_110] {
        shard.handle_kernel_time(Some(Duration::from_millis(received_ms)));
        shard.handle_input(began, conn, b"PUB a 0\r\n\r\n");
    }
    world.wake(ShardId(0));
    world.settle();
    let found: Vec<_> = samples(&mut world, 0).iter().map(stages_ms).collect();
    assert_eq!(found, [vec![(Stage::Socket, 1), (Stage::Parse, 50)], vec![(Stage::Socket, 40)]]);
}

/// One shard with JetStream, whose disk works only when it is told to.
struct Stored {
    world: World,
    disk: SimDisk,
    requests: Vec<(DiskUser, Request)>,
}

impl Stored {
    fn new() -> Self {
        let config = Config { jetstream: Some(JetStream { cache_size: 1, ..JetStream::default() }), ..timed_config(1) };
        let disk = SimDisk::new(Image::blank(), 0);
        let store = (Opened::read(&disk, 1).unwrap(), Capacity { memory_bytes: 1 << 40, file_bytes: 1 << 40 });
        let rings = RingLimits::for_max_pending(config.limits.max_pending);
        let shared = Shared::with_streams((&config, ServerInfo::default(), Default::default()), 1, rings, Some(store));
        let now = Instant::now();
        let mut world = with_stopwatch(World::around(0, 1, &shared, now), 1);
        world.shard(ShardId(0)).handle_wall_clock(now, Duration::from_secs(1_800_000_000));
        world.shard(ShardId(0)).open_streams();
        Self { world, disk, requests: Vec::new() }
    }

    /// Runs the shard, and those of its requests that are allowed.
    fn settle(&mut self, is_allowed: impl Fn(&Request) -> bool) {
        for _ in 0..100_000 {
            let has_stepped = self.world.step();
            self.requests.extend(std::iter::from_fn(|| self.world.shard(ShardId(0)).poll_disk()));
            if has_stepped {
                continue;
            }
            let Some(index) = self.requests.iter().position(|(_, request)| is_allowed(request)) else { return };
            let ((user, request), now) = (self.requests.remove(index), self.world.now);
            self.world.wake(ShardId(0));
            request.run(&self.disk).into_iter().for_each(|it| self.world.shard(ShardId(0)).handle_disk(now, user, it));
        }
        panic!("the shard never went to sleep");
    }
}

#[test]
fn a_publish_behind_a_read_of_the_disk_waits_in_the_stream_and_then_for_its_sync() {
    let mut stored = Stored::new();
    let client = stored.world.connect("");
    stored.world.clients[client].send("SUB back 1\r\n");
    stored.world.clients[client].publish("$JS.API.STREAM.CREATE.S back", r#"{"name":"S","subjects":["s"]}"#);
    stored.settle(|_| true);
    for _ in 0..30 {
        stored.world.clients[client].publish("s", &"x".repeat(20_000));
        stored.settle(|_| true);
    }
    stored.world.clients[client].publish("$JS.API.STREAM.MSG.GET.S back", r#"{"seq":1}"#);
    // The one without a reply has no answer, and must not take its neighbour's timing.
    ["s", "s back"].into_iter().for_each(|subject| stored.world.clients[client].publish(subject, "behind"));
    stored.settle(|_| false);
    skip(&mut stored.world, 2 * MS);
    stored.world.clients[client].publish("s back", "later");
    stored.settle(|_| false);
    skip(&mut stored.world, 3 * MS);
    stored.settle(|request| !matches!(request, Request::Append(_) | Request::Journal(_)));
    skip(&mut stored.world, 7 * MS);
    stored.settle(|_| true);

    let answers = samples(&mut stored.world, 0).into_iter().filter(|it| it.ordinal > 31);
    let found: Vec<_> = answers.map(|it| (it.ordinal, it.is_answer, stages_ms(&it))).collect();
    let expected = [
        (32, true, vec![(Stage::Stream, 5)]),
        (34, true, vec![(Stage::Stream, 5), (Stage::Sync, 7)]),
        (35, true, vec![(Stage::Stream, 3), (Stage::Sync, 7)]),
    ];
    assert_eq!(found, expected);
}

#[test]
fn a_stored_message_is_followed_through_its_commit_and_its_wait_for_a_pull_to_its_first_delivery() {
    let mut stored = Stored::new();
    let (publisher, reader) = (stored.world.connect(""), stored.world.connect(""));
    stored.world.clients[reader].send("SUB back 1\r\n");
    let consumer = r#"{"stream_name":"S","config":{"durable_name":"C","ack_policy":"none"}}"#;
    for (subject, body) in [("STREAM.CREATE.S", r#"{"name":"S","subjects":["s"]}"#), ("CONSUMER.CREATE.S.C", consumer)]
    {
        stored.world.clients[reader].publish(&format!("$JS.API.{subject} back"), body);
        stored.settle(|_| true);
    }
    stored.world.clients[publisher].send("SUB ack 1\r\n");
    stored.world.clients[reader].publish("$JS.API.CONSUMER.MSG.NEXT.S.C back", "1");
    stored.settle(|_| true);
    // A pull awaits the first. The second has to wait for one, and has no ack to be followed to.
    ["s ack", "s"].into_iter().for_each(|subject| stored.world.clients[publisher].publish(subject, "x"));
    stored.settle(|_| false);
    skip(&mut stored.world, 7 * MS);
    stored.settle(|_| true);
    skip(&mut stored.world, 3 * MS);
    stored.world.clients[reader].publish("$JS.API.CONSUMER.MSG.NEXT.S.C back", "1");
    stored.settle(|_| true);

    let published = samples(&mut stored.world, 0).into_iter().filter(|it| it.cid == publisher as u64 + 1);
    let found: BTreeSet<_> = published.map(|it| (it.ordinal, it.is_answer, stages_ms(&it))).collect();
    let expected = [
        (1, true, vec![(Stage::Sync, 7)]),
        (1, false, vec![(Stage::Sync, 7)]),
        (2, false, vec![(Stage::Sync, 7), (Stage::Consumer, 3)]),
    ];
    assert_eq!(found, expected.into());
}

#[test]
fn a_publisher_that_waits_for_a_slow_reader_is_paused_even_for_a_quick_one() {
    let mut world = timed_world(0, 1, 1);
    let (slow, quick) = (subscriber(&mut world, 0, "slow"), subscriber(&mut world, 0, "quick"));
    let publisher = world.connect("");
    world.clients[slow].room = 0;
    world.clients[publisher].publish("slow", &"x".repeat(800_000));
    world.settle();
    for _ in 0..2 {
        world.clients[publisher].publish("quick", "");
        world.settle();
        skip(&mut world, 2 * MS);
    }
    world.clients[slow].room = usize::MAX / 2;
    world.settle();
    let found: BTreeSet<_> = samples(&mut world, 0).iter().map(|it| (it.receiver_cid - 1, stages_ms(it))).collect();
    let expected = [(slow, Stage::Output, 4), (quick, Stage::Paused, 4), (quick, Stage::Paused, 2)];
    assert_eq!(found, expected.map(|(client, stage, ms)| (client as u64, vec![(stage, ms)])).into());
}

#[test]
fn a_fan_out_is_followed_to_each_receiver_about_as_often() {
    let mut world = timed_world(0, 1, 1);
    let mut counts = [0; 5];
    (0..5).for_each(|_| _ = subscriber(&mut world, 0, "a"));
    let publisher = world.connect("");
    (0..1000).for_each(|_| world.clients[publisher].publish("a", ""));
    world.settle();
    for message in samples(&mut world, 0) {
        assert_eq!(message.recipients, 5);
        counts[message.receiver_cid as usize - 1] += 1;
    }
    assert!(counts.iter().all(|count| (150..250).contains(count)), "{counts:?}");
}

#[test]
fn the_log_says_what_it_has_lost() {
    let mut world = timed_world(0, 1, 1);
    let (reader, publisher) = (subscriber(&mut world, 0, "a"), world.connect(""));
    (0..1500).for_each(|_| world.clients[publisher].publish("a", ""));
    world.settle();
    let mut config = world.shared.settings().config.clone();
    config.listeners.monitoring.latency_sampling = Sampling::Auto;
    world.reload(&config);
    world.settle();
    let LogPage { missed, next, end, timings, .. } = page(&mut world, 0, 100, 300);
    assert_eq!((missed, timings[0].report(ShardId(0)).ordinal, next, end), (376, 477, 776, 1500));
    assert_eq!(page(&mut world, 0, u64::MAX, 1).next, 1500);

    world.clients[reader].room = 0;
    world.clients[publisher].publish("a", "");
    world.clients[publisher].publish("a", &"x".repeat(600_000));
    world.clients[publisher].publish("a", &"x".repeat(600_000));
    world.settle();
    let LogPage { end, abandoned, .. } = page(&mut world, 0, 0, 1);
    assert_eq!((world.clients[reader].is_closed(), end, abandoned), (true, 1500, 3));
}
