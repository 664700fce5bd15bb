//! What each part of the message path costs, without sockets. Run with `cargo bench`.

use std::hint::black_box;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use corelay::Config;
use corelay::internals::{
    AccountId, ClientId, ConnAddr, ConnId, ConnectionPermit, Decoder, Envelope, ListenerKind, Message, NewConnection,
    Op, Origin, OriginKind, ParseLimits, Port, Recipient, Resolver, RingLimits, Rings, Scratch, Sent, ServerInfo,
    Shard, ShardId, Shared, SubId, Sublist, Target, Trie, Walk,
};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};

const BATCH: usize = 1000;
const G: AccountId = AccountId::GLOBAL;

/// With one subject the messages form runs; with more they take turns, and each is dispatched alone.
fn publishes(payload_bytes: usize, subjects: usize) -> Vec<u8> {
    let frame = |n| format!("PUB orders.{:03} {payload_bytes}\r\n{}\r\n", n % subjects, "x".repeat(payload_bytes));
    (0..BATCH).map(frame).collect::<String>().into()
}

fn subjects(count: usize) -> Vec<Vec<u8>> {
    (0..count).map(|n| format!("orders.{}.{n}", n % 100).into()).collect()
}

fn target(slot: usize) -> Target {
    Target { conn: ConnAddr::new(ShardId(0), ConnId(0)), sub: SubId { slot: slot as u32, generation: 0 } }
}

fn rings() -> RingLimits {
    RingLimits::for_max_pending(Config::default().limits.max_pending)
}

fn parser(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("parser");
    group.throughput(Throughput::Elements(BATCH as u64));
    let limits = ParseLimits { control_line_bytes_max: 4096, payload_bytes_max: 1 << 20, run_bytes_max: usize::MAX };
    let with_headers = b"HPUB orders.new 12 28\r\nNATS/1.0\r\n\r\n0123456789abcdef\r\n".repeat(BATCH);
    for (name, input, read_bytes) in [
        ("pub", publishes(16, 10), usize::MAX),
        ("pub_in_packets", publishes(16, 10), 1460),
        ("hpub", with_headers, usize::MAX),
    ] {
        let (mut decoder, mut scratch) = (Decoder::default(), Scratch::default());
        let mut handler = |op: Op<'_>| {
            black_box(op);
            ControlFlow::Continue(())
        };
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                for read in input.chunks(read_bytes) {
                    decoder.feed(read, &limits, &mut scratch, &mut handler).unwrap();
                }
            });
        });
    }
}

fn trie(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("trie");
    for count in [100, 10_000, 1_000_000] {
        let (mut trie, mut walk, subjects) = (Trie::default(), Walk::default(), subjects(count));
        subjects.iter().for_each(|subject| _ = trie.get_or_insert_with(subject, || 1));
        (0..100).for_each(|n| _ = trie.get_or_insert_with(format!("orders.{n}.*").as_bytes(), || 1));
        let mut next = subjects.iter().cycle();
        group.bench_function(format!("match_among_{count}"), |bencher| {
            bencher.iter(|| trie.for_each_match(next.next().unwrap(), &mut walk, |value| _ = black_box(value)));
        });
        group.bench_function(format!("insert_and_remove_among_{count}"), |bencher| {
            bencher.iter(|| {
                trie.get_or_insert_with(b"orders.7.inbox", || 1);
                trie.update(b"orders.7.inbox", |_| false);
            });
        });
    }
}

fn cache(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("cache");
    let sublist = Arc::new(Sublist::new(1));
    subjects(10_000).iter().enumerate().for_each(|(slot, subject)| _ = sublist.subscribe(G, subject, target(slot)));
    (0..1000).for_each(|slot| _ = sublist.subscribe(G, b"wide.*", target(slot)));
    let wide = (0..1_000_000).map(|n| format!("wide.{n}").into()).collect();
    for (name, subjects) in [
        ("hit_1", subjects(1)),
        ("hit_5000", subjects(5000)),
        ("scan", subjects(1_000_000)),
        ("scan_large_route", wide),
    ] {
        let (mut resolver, mut next) = (Resolver::new(ShardId(0), Arc::clone(&sublist)), subjects.iter().cycle());
        group.bench_function(name, |bencher| bencher.iter(|| resolver.resolve(G, next.next().unwrap()).plain().len()));
    }
}

/// Both ends run on one thread, so this is the cost without cache misses between cores.
fn ring(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("ring");
    let rings = Arc::new(Rings::new(2, rings()));
    let [mut sender, mut receiver] = [0, 1].map(|id| Port::new(ShardId(id), Arc::clone(&rings)));
    let mut buffer = Vec::new();
    let origin = Origin {
        via: Default::default(),
        kind: OriginKind::Client,
        client: ClientId(1),
        conn: target(0).conn,
        account: G,
        echo: true,
        wants_status: false,
    };
    let message = Message::compose(b"orders.new", b"", b"", &[0; 128], &mut buffer);
    let envelope = Envelope::new(message, origin);
    for count in [1, BATCH] {
        group.throughput(Throughput::Elements(count as u64));
        group.bench_function(format!("round_trip_of_{count}"), |bencher| {
            bencher.iter(|| {
                for _ in 0..count {
                    sender.begin_message();
                    sender.send(ShardId(1), &envelope, Recipient::Subscription(target(0).sub));
                }
                sender.flush();
                receiver.collect_batches();
                while let Some((from, batch)) = receiver.receive() {
                    batch.for_each(|item| _ = black_box(item));
                    receiver.send_back(from, batch);
                }
                sender.reclaim()
            });
        });
    }
}

/// From a publisher's bytes to the subscribers', per delivery.
fn shard(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("shard");
    for (payload_bytes, subjects, subscribers) in
        [(16, 1, 1), (16, 10, 1), (128, 1, 1), (128, 10, 1), (128, 1, 50), (128, 10, 50)]
    {
        let (now, mut due) = (Instant::now(), Vec::new());
        let shared = Shared::new(&Config::default(), ServerInfo::default(), 1, rings());
        let mut shard = Shard::new(ShardId(0), shared, 0, now);
        let mut connect = |script: &str| {
            let new_connection = NewConnection {
                client: ClientId(1),
                address: ([127, 0, 0, 1], 1).into(),
                listener_kind: ListenerKind::Tcp,
                permit: Some(ConnectionPermit::UNCOUNTED),
            };
            let id = shard.handle_open(now, new_connection);
            shard.handle_input(
                now,
                id,
                format!("CONNECT {{\"verbose\":false,\"pedantic\":false}}\r\n{script}").as_bytes(),
            );
            id
        };
        (0..subscribers).for_each(|_| _ = connect("SUB orders.* 1\r\n"));
        let (publisher, input) = (connect(""), publishes(payload_bytes, subjects));
        group.throughput(Throughput::Elements(BATCH as u64 * subscribers));
        group.bench_function(
            format!("relay_{payload_bytes}_bytes_on_{subjects}_subjects_to_{subscribers}"),
            |bencher| {
                bencher.iter(|| {
                    shard.handle_input(now, publisher, &input);
                    let mut has_moved = true;
                    while has_moved {
                        shard.take_flushes(&mut due);
                        for &id in &due {
                            shard.handle_sent(now, id, Sent::All(shard.output(id).map(<[u8]>::len).sum()));
                        }
                        has_moved = shard.advance(now);
                    }
                });
            },
        );
    }
}

/// What grows, and what does not, with the number of shards when the others are idle.
fn shard_count(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("shard_count");
    for shards in [2, 16, 64] {
        let (now, sublist) = (Instant::now(), Sublist::new(shards));
        let mut shard =
            Shard::new(ShardId(0), Shared::new(&Config::default(), ServerInfo::default(), shards, rings()), 0, now);
        group.bench_function(format!("empty_turn_among_{shards}"), |bencher| bencher.iter(|| shard.advance(now)));
        group.bench_function(format!("sub_and_unsub_among_{shards}"), |bencher| {
            bencher.iter(|| {
                sublist.subscribe(G, b"_INBOX.reply", target(0));
                sublist.unsubscribe(G, b"_INBOX.reply", target(0));
            });
        });
    }
}

criterion_group!(benches, parser, trie, cache, ring, shard, shard_count);
criterion_main!(benches);
