//! One client's load must not starve, or cut off, another.

use super::{Event, World, seeds};
use crate::base::ids::ShardId;
use crate::config::Limits;
use crate::rings::RingLimits;

fn subscribe_many(world: &mut World, client: usize, count: usize, line: impl Fn(usize) -> String) {
    (0..count).for_each(|sid| world.clients[client].send(&line(sid)));
    world.settle();
}

#[test]
fn a_stream_does_not_keep_a_full_ring_to_itself() {
    for seed in seeds(10) {
        let mut world = World::new(seed, 2, Limits::default());
        let [streamer, other, subscriber] = [0, 0, 1].map(|shard| world.connect_to(shard, ""));
        subscribe_many(&mut world, subscriber, 1, |_| "SUB * 1\r\n".into());
        // The subjects alternate, so that each message needs room of its own.
        (0..3000).for_each(|n| world.clients[streamer].publish(["a", "b"][n % 2], "stream"));
        (0..50).for_each(|_| _ = world.step());
        (0..40).for_each(|n| world.clients[other].publish(["a", "b"][n % 2], "other"));
        world.settle();
        let events = world.clients[subscriber].events();
        let last = events.iter().rposition(|event| matches!(event, Event::Msg { body, .. } if body == "other"));
        assert!(last.unwrap() < 1500, "seed {seed}: it waited for {last:?} messages");
    }
}

#[test]
fn a_reader_with_many_matching_subscriptions_is_not_flooded_from_a_ring() {
    let limits = Limits { max_pending: 1 << 20, ..Limits::default() };
    let mut world = World::with_rings(0, 2, limits, RingLimits::for_max_pending(limits.max_pending));
    let [publisher, subscriber] = [0, 1].map(|shard| world.connect_to(shard, ""));
    subscribe_many(&mut world, subscriber, 100, |sid| format!("SUB a {sid}\r\n"));
    (0..100).for_each(|_| world.clients[publisher].publish("a", &"x".repeat(1000)));
    (0..100).for_each(|_| world.pass_ms(1));
    assert_eq!(world.clients[subscriber].events().len(), 100 * 100);
}

#[test]
fn messages_that_match_many_and_reach_nobody_still_use_up_their_budget_for_the_turn() {
    let mut world = World::new(0, 1, Limits::default());
    let [loner, other] = [",\"echo\":false", ""].map(|options| world.connect(options));
    subscribe_many(&mut world, loner, 2000, |sid| format!("SUB a {sid}\r\n"));
    (0..2000).for_each(|_| world.clients[loner].publish("a", ""));
    world.clients[loner].send("PING\r\n");
    while !world.clients[loner].unread.is_empty() {
        world.step();
    }
    world.clients[other].send("PING\r\n");
    while world.clients[other].events().is_empty() {
        world.step();
    }
    assert_eq!(world.clients[loner].events(), []);
    world.settle();
    assert_eq!(world.clients[loner].events(), [Event::Line("PONG".into())]);
}

#[test]
fn subjects_that_no_cache_has_use_up_their_share_of_the_turn() {
    let mut world = World::new(0, 1, Limits::default());
    let scanner = world.connect("");
    world.settle();
    let input: String = (0..5000).map(|number| format!("PUB a.{number}.b 0\r\n\r\n")).collect();
    let (now, conn) = (world.now, world.clients[scanner].conn.unwrap());
    world.wake(ShardId(0));
    world.shard(ShardId(0)).handle_input(now, conn, input.as_bytes());
    assert_eq!(world.shard(ShardId(0)).resolver_stats().walks, 1024);
    world.settle();
    assert_eq!(world.shard(ShardId(0)).resolver_stats().walks, 5000);
}

#[test]
fn members_that_each_take_one_message_do_not_rebuild_their_matches_for_each() {
    let mut world = World::new(0, 1, Limits::default());
    let [publisher, worker] = [world.connect(""), world.connect("")];
    subscribe_many(&mut world, worker, 2000, |sid| format!("SUB a pool {sid}\r\nUNSUB {sid} 1\r\n"));
    (0..2100).for_each(|_| world.clients[publisher].publish("a", ""));
    world.settle();
    assert_eq!(world.clients[worker].events().len(), 2000);
    assert!(world.large_matches_built() < 100, "{}", world.large_matches_built());
}
