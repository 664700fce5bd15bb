use super::*;

#[test]
fn waiting_pulls_take_turns_message_by_message() {
    let mut it = Fixture::new(json!({}));
    it.pull_to("inbox.a", json!({"batch": 1}));
    it.pull_to("inbox.b", json!({"batch": 2}));
    it.pull_to("inbox.c", json!({"batch": 2}));
    (0..9).for_each(|_| it.store("s.a"));
    let sent = it.run();
    assert_eq!(destinations(&sent), ["inbox.a", "inbox.b", "inbox.c", "inbox.b", "inbox.c"]);
    assert_eq!(about(&sent[4]).pending, 4);
}

#[test]
fn a_pull_gets_heartbeats_until_it_expires_and_then_hears_what_will_not_come() {
    let mut it = Fixture::with_messages(1, json!({}));
    it.pull_to("inbox.a", json!({"batch": 3, "expires": 5 * SECOND, "idle_heartbeat": 2 * SECOND}));
    assert_eq!(summaries(&it.advance(5 * SECOND)), ["100 Idle Heartbeat"; 2]);
    let end = it.advance(TURN_SLACK);
    assert_eq!(summaries(&end), ["408 Request Timeout"]);
    assert_eq!(end[0].header("Nats-Pending-Messages"), Some("2"));
}

#[test]
fn a_no_wait_pull_ends_once_there_is_nothing_more() {
    let mut it = Fixture::with_messages(1, json!({}));
    let request = json!({"batch": 5, "no_wait": true});
    assert_eq!(summaries(&it.pull_to("inbox.a", request.clone())), ["1", "404 No Messages"]);
    assert_eq!(summaries(&it.pull_to("inbox.a", request)), ["404 No Messages"]);
}

#[test]
fn a_message_beyond_max_bytes_ends_the_pull_and_stays_the_next() {
    let mut it = Fixture::with_messages(1, json!({}));
    let sent = it.pull_to("inbox.a", json!({"batch": 1, "max_bytes": 5}));
    assert_eq!(summaries(&sent), ["409 Message Size Exceeds MaxBytes"]);
    let sent = it.pull_to("inbox.a", json!({"batch": 1, "max_bytes": 500}));
    assert_eq!(summaries(&sent), ["1", "409 Batch Completed"]);
    assert_eq!(about(&sent[0]).deliveries, 1);
}

#[test]
fn a_pull_beyond_max_waiting_is_refused_unless_an_earlier_reader_has_gone() {
    let mut it = Fixture::new(json!({"max_waiting": 1}));
    it.subscribe("other");
    it.pull_to("other", json!({"batch": 1}));
    assert_eq!(summaries(&it.pull(1)), ["409 Exceeded MaxWaiting"]);
    it.host.state().clients.remove("other");
    assert_eq!(it.pull(1), []);
}

#[test]
fn a_busy_reader_is_passed_over_and_one_that_has_gone_is_forgotten() {
    let mut it = Fixture::new(json!({}));
    it.host.state().busy.insert("inbox.busy".into());
    ["gone", "inbox.busy", "inbox.a"].into_iter().for_each(|inbox| _ = it.pull_to(inbox, json!({"batch": 1})));
    (0..3).for_each(|_| it.store("s.a"));
    assert_eq!(destinations(&it.run()), ["inbox.a"]);
    it.host.state().busy.clear();
    assert_eq!(destinations(&it.run()), ["inbox.busy"]);
}

fn with_policy(policy: &str) -> Fixture {
    Fixture::new(json!({"priority_policy": policy, "priority_groups": ["g"], "ack_wait": 3600 * SECOND}))
}

#[test]
fn an_overflow_pull_gets_messages_only_while_the_backlog_reaches_its_threshold() {
    let mut it = with_policy("overflow");
    it.pull_to("inbox.a", json!({"batch": 9, "group": "g", "min_pending": 3}));
    (0..2).for_each(|_| it.store("s.a"));
    assert_eq!(it.run(), []);
    it.store("s.a");
    assert_eq!(summaries(&it.run()), ["1"]);
}

#[test]
fn the_best_priority_is_served_first_and_keeps_its_place_while_it_is_busy() {
    let mut it = with_policy("prioritized");
    it.pull_to("inbox.low", json!({"batch": 1, "group": "g", "priority": 5}));
    it.pull_to("inbox.high", json!({"batch": 2, "group": "g", "priority": 1}));
    it.host.state().busy.insert("inbox.high".into());
    (0..3).for_each(|_| it.store("s.a"));
    assert_eq!(it.run(), []);
    it.host.state().busy.clear();
    assert_eq!(destinations(&it.run()), ["inbox.high", "inbox.high", "inbox.low"]);
}

#[test]
fn the_pinned_client_gets_every_message_until_it_stops_pulling() {
    let mut it = with_policy("pinned_client");
    let timeout = it.table[it.id].config().priority_timeout;
    (0..3).for_each(|_| it.store("s.a"));
    let first = it.pull_to("inbox.a", json!({"batch": 1, "group": "g"}));
    let pin = first[0].header("Nats-Pin-Id").unwrap();
    assert_eq!(it.pull_to("inbox.b", json!({"batch": 1, "group": "g"})), []);
    let wrong = it.pull_to("inbox.c", json!({"batch": 1, "group": "g", "id": "another"}));
    assert_eq!(summaries(&wrong), ["423 Nats-Pin-Id mismatch"]);

    it.advance(timeout / 2);
    assert_eq!(summaries(&it.pull_to("inbox.a", json!({"batch": 1, "group": "g", "id": pin}))), ["2"]);
    assert_eq!(it.advance(timeout - MILLISECOND), []);
    let taken_over = it.advance(MILLISECOND);
    assert_eq!(destinations(&taken_over), ["inbox.b"]);
    assert_ne!(taken_over[0].header("Nats-Pin-Id"), Some(pin));
}
