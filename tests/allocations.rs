//! Once warm, a real broker relays messages without allocating, within a shard and across shards, on both drivers.
//! That holds with every message sampled, too, and over a route or a leaf link.
//! A stream allocates for its tables as they grow and for each block and segment, but not for each message.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use corelay::{Broker, Config, IoMode, StartError};

/// Pools grow to their peak at moments that timing decides, so warmth is a round without allocation. Anything that
/// allocated per message, per read or per batch would never have one.
const ROUNDS_MAX: usize = 60;
const BURSTS_PER_ROUND: usize = 20;

static BROKER_ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_CLIENT: Cell<bool> = const { Cell::new(false) };
}

struct Counting;

// SAFETY: every call goes on to the system's allocator. Growing a block goes through `alloc` too.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BROKER_ALLOCATIONS.fetch_add(usize::from(!IS_CLIENT.get()), Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Client(BufReader<TcpStream>);

impl Client {
    fn connect(broker: &Broker, script: &str) -> Self {
        let stream = TcpStream::connect(broker.local_addr()).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        let mut client = Self(BufReader::new(stream));
        client.flush(&format!("CONNECT {{\"verbose\":false,\"pedantic\":false}}\r\n{script}"));
        client
    }

    /// Sends `script` and a PING, and counts the messages before the PONG.
    fn flush(&mut self, script: &str) -> usize {
        self.0.get_mut().write_all(format!("{script}PING\r\n").as_bytes()).unwrap();
        let mut messages = 0;
        loop {
            let mut line = String::new();
            assert_ne!(self.0.read_line(&mut line).unwrap(), 0, "the broker hung up");
            match line.split([' ', '\r']).next().unwrap() {
                "PONG" => return messages,
                "MSG" | "HMSG" => messages += 1,
                _ => {}
            }
        }
    }

    /// Sends `script`, and returns the control lines of the next `count` messages.
    fn exchange(&mut self, script: &str, count: usize) -> Vec<String> {
        self.0.get_mut().write_all(script.as_bytes()).unwrap();
        let lines = self.0.by_ref().lines().map(Result::unwrap);
        lines.filter(|line| line.starts_with("MSG ") || line.starts_with("HMSG ")).take(count).collect()
    }
}

/// A burst of every kind of message, and how many deliveries it causes.
fn burst(serial: &mut usize) -> (String, usize) {
    let mut script = format!("PUB plain 20000\r\n{}\r\n", "x".repeat(20_000));
    script += &format!("PUB alone 20000\r\n{}\r\n", "x".repeat(20_000));
    script += &"PUB plain 3\r\nrun\r\n".repeat(30);
    for _ in 0..50 {
        *serial += 1;
        script += "PUB plain 2\r\nhi\r\nPUB work back 0\r\n\r\nHPUB plain 12 13\r\nNATS/1.0\r\n\r\nx\r\npub  nobody in 0\r\n\r\n";
        script += &format!("PUB never.again.{serial:09} 0\r\n\r\nPUB wide.{serial:09} 0\r\n\r\n");
    }
    (script, 2 + 1 + 2 * 30 + 50 * (2 + 1 + 2 + 1 + 2 + 40))
}

/// Without a monitoring port, nothing is sampled.
fn config(is_sampling: bool) -> Config {
    if !is_sampling {
        return Config::default();
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "http: \"127.0.0.1:-1\", corelay { latency_sampling: all }").unwrap();
    Config::from_file(&file).unwrap()
}

/// Parking in glommio allocates, and a shard parks while a slow client reads. So each gets a PONG every millisecond,
/// until the sender is dropped.
fn keep_awake(broker: &Broker, shards: usize) -> Sender<()> {
    let mut clients: Vec<_> = (0..shards).map(|_| Client::connect(broker, "")).collect();
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        IS_CLIENT.set(true);
        while receiver.recv_timeout(Duration::from_millis(1)) == Err(RecvTimeoutError::Timeout) {
            clients.iter_mut().for_each(|client| _ = client.0.get_mut().write_all(b"PONG\r\n"));
        }
    });
    sender
}

fn assert_relays_without_allocating(io: IoMode, shards: usize, is_sampling: bool) {
    let mut config = config(is_sampling);
    (config.host, config.port, config.runtime.io, config.runtime.shards) = ("127.0.0.1".into(), 0, io, Some(shards));
    let broker = match Broker::start(&config) {
        Err(StartError::Uring(error)) => return eprintln!("io_uring is not available here: {error}"),
        started => started.unwrap(),
    };
    let wide: String = (0..20).map(|sid| format!("SUB wide.* w{sid}\r\n")).collect();
    let script = format!("SUB plain 1\r\nSUB work pool 2\r\nSUB never.> 3\r\n{wide}");
    // With two shards, the first subscriber shares the publisher's and the second does not.
    let mut subscribers = [Client::connect(&broker, &script), Client::connect(&broker, &script)];
    subscribers[0].flush("SUB alone 4\r\n");
    let mut publisher = Client::connect(&broker, "SUB in 1\r\n");
    publisher.flush("CONNECT {\"headers\":true,\"no_responders\":true}\r\nSUB in 1\r\n");

    let _company = keep_awake(&broker, shards);
    let mut serial = 0;
    let mut round = || {
        let before = BROKER_ALLOCATIONS.load(Ordering::Relaxed);
        for _ in 0..BURSTS_PER_ROUND {
            let (script, deliveries) = burst(&mut serial);
            let statuses = publisher.flush(&script);
            assert_eq!(statuses + subscribers.iter_mut().map(|client| client.flush("")).sum::<usize>(), deliveries);
        }
        BROKER_ALLOCATIONS.load(Ordering::Relaxed) - before
    };
    assert_ne!(round(), 0, "a cold broker allocates, so the count must be broken");
    let counts: Vec<_> = (0..ROUNDS_MAX).map(|_| round()).take_while(|&count| count > 0).collect();
    assert!(counts.len() < ROUNDS_MAX, "{io:?} with {shards} shards allocated in every round: {counts:?}");
}

const ACCOUNTS: &str = r#"
listen: "127.0.0.1:-1"
no_auth_user: asker
accounts {
  ASKER {
    users: [{user: asker, permissions: {publish: [ask, "tell.>"], subscribe: {deny: "in.secret"}}}]
    mappings {question: ask, "tell.*": "tell.{{partition(4,1)}}.$1"}
    imports: [{service: {account: SERVICE, subject: serve}, to: ask, share: true}]
    exports: [{stream: "tell.>"}]
  }
  SERVICE {
    users: [{user: service, password: pw, permissions: {allow_responses: true}}]
    exports: [{service: serve}]
    imports: [{stream: {account: ASKER, subject: "tell.>"}, prefix: from}]
  }
}"#;

/// Each round sends mapped messages and requests into another account, under permissions, and answers the requests.
fn assert_crosses_accounts_without_allocating(shards: usize) {
    const BATCH: usize = 200;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, ACCOUNTS).unwrap();
    let mut config = Config::from_file(&file).unwrap();
    // These rounds are slow enough for a shard to park, and parking in glommio allocates.
    (config.runtime.io, config.runtime.shards) = (IoMode::Epoll, Some(shards));
    let broker = Broker::start(&config).unwrap();
    let mut asker = Client::connect(&broker, "SUB in.* 1\r\n");
    let login = r#"CONNECT {"user":"service","pass":"pw","headers":true}"#;
    let mut service = Client::connect(&broker, &format!("{login}\r\nSUB serve pool 1\r\nSUB from.> 2\r\n"));
    let mut round = || {
        let before = BROKER_ALLOCATIONS.load(Ordering::Relaxed);
        asker.flush(&"PUB tell.all 0\r\n\r\nPUB question in.1 0\r\n\r\n".repeat(BATCH));
        let lines = service.exchange("", 2 * BATCH);
        let replies = lines.iter().filter_map(|line| line.strip_prefix("HMSG serve 1 ")?.split(' ').next());
        service.flush(&replies.map(|reply| format!("PUB {reply} 2\r\nhi\r\n")).collect::<String>());
        assert_eq!(asker.flush(""), BATCH);
        BROKER_ALLOCATIONS.load(Ordering::Relaxed) - before
    };
    let counts: Vec<_> = (0..ROUNDS_MAX).map(|_| round()).take_while(|&count| count > 0).collect();
    assert!(counts.len() < ROUNDS_MAX, "{shards} shards with accounts allocated in every round: {counts:?}");
}

/// Two brokers with a `cluster` or a `leafnodes` block. The second dials the first.
fn start_linked(block: &str, compression: &str, shards: usize) -> [Broker; 2] {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let dialling = match block {
        "cluster" => format!("listen: '127.0.0.1:-1', routes: ['nats://{address}'], compression: {compression}"),
        _ => format!("remotes: [{{url: 'nats://{address}', compression: {compression}}}]"),
    };
    [format!("listen: '{address}', compression: {compression}"), dialling].map(|settings| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("listen: '127.0.0.1:-1', {block} {{ {settings} }}")).unwrap();
        let mut config = Config::from_file(&file).unwrap();
        // A shard parks while the other broker works, and parking in glommio allocates.
        (config.runtime.io, config.runtime.shards) = (IoMode::Epoll, Some(shards));
        Broker::start(&config).unwrap()
    })
}

/// Each round sends every kind of message over the link, in both directions.
fn assert_link_carries_without_allocating(block: &str, compression: &str, shards: usize) {
    let brokers = start_linked(block, compression, shards);
    let mut clients = [0, 1].map(|side| {
        let script = format!("SUB {side}.plain.> 1\r\nSUB {side}.work pool 2\r\nSUB {side}.ready 3\r\n");
        Client::connect(&brokers[side], &format!("CONNECT {{\"headers\":true}}\r\n{script}"))
    });
    for to in [0, 1] {
        let is_ready = (0..3000).any(|_| {
            std::thread::sleep(Duration::from_millis(10));
            clients[1 - to].flush(&format!("PUB {to}.ready 0\r\n\r\n"));
            clients[to].flush("") > 0
        });
        assert!(is_ready, "no {block} link came up");
        clients[to].flush("UNSUB 3\r\n");
    }
    let mut serial = 0;
    let mut round = || {
        let before = BROKER_ALLOCATIONS.load(Ordering::Relaxed);
        for to in [0, 1].repeat(BURSTS_PER_ROUND / 2) {
            let mut script = format!("PUB {to}.plain.large 20000\r\n{}\r\n", "x".repeat(20_000));
            script += &format!("PUB {to}.plain.run 3\r\nrun\r\n").repeat(30);
            for _ in 0..50 {
                serial += 1;
                script += &format!("PUB {to}.plain.{serial:09} back 2\r\nhi\r\nPUB {to}.work back 0\r\n\r\n");
                script += &format!("HPUB {to}.plain.headers 12 13\r\nNATS/1.0\r\n\r\nx\r\n");
            }
            clients[1 - to].flush(&script);
            assert_eq!(clients[to].exchange("", 1 + 30 + 50 * 3).len(), 1 + 30 + 50 * 3);
        }
        BROKER_ALLOCATIONS.load(Ordering::Relaxed) - before
    };
    assert_ne!(round(), 0, "a cold link allocates, so the count must be broken");
    let counts: Vec<_> = (0..ROUNDS_MAX).map(|_| round()).take_while(|&count| count > 0).collect();
    assert!(counts.len() < ROUNDS_MAX, "{block} with {compression} and {shards} shards always allocated: {counts:?}");
}

/// Each round publishes with ids to a work queue, pulls the messages, and acknowledges them.
fn assert_streams_allocate_by_the_block(io: IoMode, storage: &str) {
    const BATCH: usize = 1000;
    let (mut config, store) = (config(storage == "file"), tempfile::tempdir().unwrap());
    (config.host, config.port, config.runtime.io, config.runtime.shards) = ("127.0.0.1".into(), 0, io, Some(2));
    config.jetstream.get_or_insert_default().store_dir = Some(store.path().into());
    let broker = match Broker::start(&config) {
        Err(StartError::Uring(_)) => return,
        started => started.unwrap(),
    };
    let mut clients = [(); 2].map(|()| Client::connect(&broker, "CONNECT {\"headers\":true}\r\n"));
    let [local, remote] = &mut clients;
    local.flush("SUB local.* 1\r\n");
    remote.flush("SUB remote 1\r\n");
    let request =
        |subject: &str, reply: &str, body: &str| format!("PUB {subject} {reply} {}\r\n{body}\r\n", body.len());
    let stream = format!(r#"{{"name":"S","subjects":["s.*"],"retention":"workqueue","storage":"{storage}"}}"#);
    let consumer = r#"{"stream_name":"S","config":{"durable_name":"C","ack_policy":"explicit"}}"#;
    remote.exchange(&request("$JS.API.STREAM.CREATE.S", "remote", &stream), 1);
    remote.exchange(&request("$JS.API.CONSUMER.CREATE.S.C", "remote", consumer), 1);

    let mut round = |round: usize| {
        let publish =
            |id| format!("HPUB s.{} local.{id} 35 36\r\nNATS/1.0\r\nNats-Msg-Id: {id:08}\r\n\r\nx\r\n", id % 10);
        local.exchange(&(round * BATCH..(round + 1) * BATCH).map(publish).collect::<String>(), BATCH);
        let pull = request("$JS.API.CONSUMER.MSG.NEXT.S.C", "remote", &format!(r#"{{"batch":{BATCH}}}"#));
        let lines = remote.exchange(&pull, BATCH);
        remote
            .flush(&lines.iter().map(|line| request(line.split(' ').nth(3).unwrap(), "", "+ACK")).collect::<String>());
    };
    (0..20).for_each(&mut round);
    let before = BROKER_ALLOCATIONS.load(Ordering::Relaxed);
    (20..40).for_each(&mut round);
    let count = BROKER_ALLOCATIONS.load(Ordering::Relaxed) - before;
    assert!(
        count < 20 * BATCH / 10,
        "{io:?} with {storage} storage allocated {count} times for {} messages",
        20 * BATCH
    );
}

/// Each round puts every key of a bucket again, and then of one that renames and republishes them.
fn assert_puts_allocate_by_the_block(storage: &str) {
    const KEYS: usize = 1000;
    let (mut config, store) = (Config::default(), tempfile::tempdir().unwrap());
    (config.host, config.port, config.runtime.io) = ("127.0.0.1".into(), 0, IoMode::Epoll);
    config.runtime.shards = Some(1);
    config.jetstream.get_or_insert_default().store_dir = Some(store.path().into());
    let broker = Broker::start(&config).unwrap();
    let mut client = Client::connect(&broker, "CONNECT {\"headers\":true}\r\nSUB ack 1\r\nSUB out.> 2\r\n");
    let renaming = r#","subject_transform":{"src":"B.*","dest":"b.$1"},"republish":{"src":">","dest":"out.>"}"#;
    for (name, more, outputs) in [("A", "", KEYS), ("B", renaming, 2 * KEYS)] {
        let bucket = r#""max_msgs_per_subject":1,"discard":"new","subject_delete_marker_ttl":1000000000"#;
        let stream = format!(r#"{{"name":"{name}","subjects":["{name}.*"],"storage":"{storage}",{bucket}{more}}}"#);
        client.exchange(&format!("PUB $JS.API.STREAM.CREATE.{name} ack {}\r\n{stream}\r\n", stream.len()), 1);
        let puts: String = (0..KEYS).map(|key| format!("PUB {name}.{key} ack 1\r\nx\r\n")).collect();
        let mut rounds = |count| {
            let before = BROKER_ALLOCATIONS.load(Ordering::Relaxed);
            (0..count).for_each(|_| _ = client.exchange(&puts, outputs));
            BROKER_ALLOCATIONS.load(Ordering::Relaxed) - before
        };
        let (_, count) = (rounds(4), rounds(6));
        assert!(count < 6 * KEYS / 10, "{storage} bucket {name} allocated {count} times for {} puts", 6 * KEYS);
    }
}

/// Each round's messages go to a mirror and to a source that renames them, and the latter's consumer shows them.
fn assert_copies_allocate_by_the_block() {
    const BATCH: usize = 1000;
    let (mut config, store) = (Config::default(), tempfile::tempdir().unwrap());
    (config.host, config.port, config.runtime.shards) = ("127.0.0.1".into(), 0, Some(2));
    config.jetstream.get_or_insert_default().store_dir = Some(store.path().into());
    let broker = Broker::start(&config).unwrap();
    let mut client = Client::connect(&broker, "CONNECT {\"headers\":true}\r\nSUB back 1\r\n");
    for (endpoint, body) in [
        ("STREAM.CREATE.S", r#"{"name":"S","subjects":["s"]}"#),
        ("STREAM.CREATE.M", r#"{"name":"M","mirror":{"name":"S"}}"#),
        ("STREAM.CREATE.T", r#"{"name":"T","sources":[{"name":"M","subject_transforms":[{"src":"s","dest":"t"}]}]}"#),
        ("CONSUMER.CREATE.T", r#"{"stream_name":"T","config":{"deliver_subject":"back"}}"#),
    ] {
        client.exchange(&format!("PUB $JS.API.{endpoint} back {}\r\n{body}\r\n", body.len()), 1);
    }
    let mut round = |_| _ = client.exchange(&"PUB s 1\r\nx\r\n".repeat(BATCH), BATCH);
    (0..5).for_each(&mut round);
    let before = BROKER_ALLOCATIONS.load(Ordering::Relaxed);
    (0..10).for_each(&mut round);
    let count = BROKER_ALLOCATIONS.load(Ordering::Relaxed) - before;
    assert!(count < 10 * BATCH / 5, "copying allocated {count} times for {} messages", 10 * BATCH);
}

/// One test, because the count is for the whole process.
#[test]
fn a_warm_broker_allocates_nothing() {
    IS_CLIENT.set(true);
    ["file", "memory"].into_iter().for_each(assert_puts_allocate_by_the_block);
    assert_copies_allocate_by_the_block();
    [1, 2].into_iter().for_each(assert_crosses_accounts_without_allocating);
    for block in ["cluster", "leafnodes"] {
        for (compression, shards) in [("off", 1), ("off", 2), ("s2_fast", 1), ("s2_fast", 2)] {
            assert_link_carries_without_allocating(block, compression, shards);
        }
    }
    for io in [IoMode::Uring, IoMode::Epoll] {
        for (shards, is_sampling) in [(1, false), (2, false), (2, true)] {
            assert_relays_without_allocating(io, shards, is_sampling);
        }
        ["file", "memory"].into_iter().for_each(|storage| assert_streams_allocate_by_the_block(io, storage));
    }
}
