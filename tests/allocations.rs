//! Once warm, a real broker relays messages without allocating, within a shard and across shards, on both drivers.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering};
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

fn assert_relays_without_allocating(io: IoMode, shards: usize) {
    let mut config = Config::default();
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

/// One test, because the count is for the whole process.
#[test]
fn a_warm_broker_allocates_nothing() {
    IS_CLIENT.set(true);
    for io in [IoMode::Uring, IoMode::Epoll] {
        for shards in [1, 2] {
            assert_relays_without_allocating(io, shards);
        }
    }
}
