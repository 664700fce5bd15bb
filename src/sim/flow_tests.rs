//! The promises about slow subscribers and quiet clients, on the virtual clock, wherever the clients land.

use std::time::Duration;

use super::{Event, World, seeds};
use crate::config::Limits;

const MESSAGE_BYTES: usize = 1000;
const READ_BYTES: usize = 8 << 10;

struct Feed {
    world: World,
    publisher: usize,
    slow: usize,
    healthy: usize,
}

impl Feed {
    /// A publisher with `messages` waiting to be read, and two subscribers, of which `slow` takes nothing yet.
    fn new(seed: u64, messages: usize, limits: Limits) -> Self {
        let mut world = World::new(seed, 3, Limits { max_pending: 1 << 20, ..limits });
        world.read_bytes_max = READ_BYTES;
        let [publisher, slow, healthy] = [(); 3].map(|()| world.connect(""));
        [slow, healthy].into_iter().for_each(|client| world.clients[client].send("SUB feed 1\r\n"));
        world.settle();
        world.clients[slow].room = 0;
        (0..messages).for_each(|_| world.clients[publisher].publish("feed", &"x".repeat(MESSAGE_BYTES)));
        world.settle();
        Self { world, publisher, slow, healthy }
    }

    fn messages(&mut self, client: usize) -> usize {
        self.world.clients[client].events().iter().filter(|event| matches!(event, Event::Msg { .. })).count()
    }

    /// Lets `slow` read at a steady rate.
    fn trickle(&mut self, bytes_per_ms: usize, millis: u64) {
        for _ in 0..millis {
            self.world.clients[self.slow].room = bytes_per_ms;
            self.world.pass_ms(1);
        }
    }
}

#[test]
fn a_slow_reader_paces_its_publisher_and_loses_nothing() {
    for seed in seeds(6) {
        let mut feed = Feed::new(seed, 1500, Limits::default());
        assert!((750..850).contains(&feed.messages(feed.healthy)), "seed {seed}: the publisher pauses at 75%");
        feed.trickle(4000, 400);
        assert_eq!(feed.messages(feed.slow), 1500, "seed {seed}");
        assert!(!feed.world.clients[feed.slow].is_closed(), "seed {seed}");
    }
}

/// The world itself checks that no receive buffer outlives its turn.
#[test]
fn large_messages_arrive_whole_and_in_order_however_little_of_them_a_send_takes() {
    for seed in seeds(20) {
        let mut world = World::new(seed, 1, Limits::default());
        let [publisher, subscriber] = [(); 2].map(|()| world.connect(""));
        world.clients[subscriber].send("SUB feed 1\r\n");
        world.settle();
        let mut expected = Vec::new();
        for _ in 0..10 {
            for _ in 0..world.rng.usize(..5) {
                let body = world.rng.alphabetic().to_string().repeat(world.rng.usize(..20_000));
                world.clients[publisher].publish("feed", &body);
                expected.push(Event::Msg { subject: "feed".into(), sid: "1".into(), reply: None, body });
            }
            world.clients[subscriber].room = world.rng.usize(..60_000);
            world.settle();
        }
        world.clients[subscriber].room = usize::MAX / 2;
        world.settle();
        assert!(world.clients[subscriber].events() == expected, "seed {seed}");
    }
}

#[test]
fn a_reader_that_barely_reads_holds_up_each_read_for_ten_milliseconds_at_most_and_is_then_cut_off() {
    for seed in seeds(6) {
        let mut feed = Feed::new(seed, 1500, Limits::default());
        feed.messages(feed.healthy);
        feed.trickle(1, 100);
        assert!(feed.messages(feed.healthy) >= 9 * READ_BYTES / MESSAGE_BYTES, "seed {seed}");
        feed.trickle(1, 300);
        assert!(feed.world.clients[feed.slow].is_closed(), "seed {seed}");
    }
}

#[test]
fn a_frozen_subscriber_slows_nobody_after_100_ms_and_is_cut_off_at_max_pending() {
    for seed in seeds(6) {
        let mut feed = Feed::new(seed, 3000, Limits::default());
        feed.world.pass_ms(99);
        assert!(!feed.world.clients[feed.slow].is_closed(), "seed {seed}");
        feed.world.pass_ms(2);
        assert_eq!(feed.messages(feed.healthy), 3000, "seed {seed}");
        assert!(feed.world.clients[feed.slow].is_closed(), "seed {seed}");
    }
}

#[test]
fn a_frozen_subscriber_with_little_pending_is_cut_off_at_the_write_deadline() {
    let mut feed = Feed::new(0, 10, Limits { write_deadline: Duration::from_millis(700), ..Limits::default() });
    feed.world.pass_ms(699);
    assert!(!feed.world.clients[feed.slow].is_closed());
    feed.world.pass_ms(1);
    assert!(feed.world.clients[feed.slow].is_closed());
}

#[test]
fn a_publisher_that_the_broker_paused_is_not_stale_though_it_answers_no_ping() {
    for seed in seeds(6) {
        let limits = Limits { ping_interval: Duration::from_millis(2), ping_max: 1, ..Limits::default() };
        let mut feed = Feed::new(seed, 1500, limits);
        for _ in 0..100 {
            feed.world.clients[feed.slow].send("PONG\r\n");
            feed.trickle(1, 1);
        }
        assert!(
            feed.world.clients[feed.healthy].is_closed(),
            "seed {seed}: a silent client that is not paused is stale"
        );
        assert!(!feed.world.clients[feed.publisher].unread.is_empty(), "seed {seed}");
        let lines = feed.world.clients[feed.publisher].events();
        assert!(lines.iter().all(|line| *line == Event::Line("PING".into())), "seed {seed}: {lines:?}");
    }
}

#[test]
fn a_silent_client_gets_ping_max_pings_and_is_then_told_that_it_is_stale() {
    let mut world = World::new(0, 1, Limits { ping_interval: Duration::from_millis(100), ..Limits::default() });
    let client = world.connect("");
    world.settle();
    world.pass_ms(299);
    assert_eq!(world.clients[client].events(), [Event::Line("PING".into()), Event::Line("PING".into())]);
    world.pass_ms(22);
    assert_eq!(world.clients[client].events(), [Event::Line("-ERR 'Stale Connection'".into())]);
    assert!(world.clients[client].is_closed());
}
