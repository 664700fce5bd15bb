use super::*;

/// A push consumer whose deliver subject `d` has a subscriber.
fn bound(mut settings: Value) -> Fixture {
    settings["deliver_subject"] = "d".into();
    let mut it = Fixture::new(settings);
    it.subscribe("d");
    it.run();
    it
}

fn answer_flow(it: &mut Fixture, request: &Sent, headers: &str) -> Vec<Sent> {
    let mut tail = Vec::new();
    let message = Message::compose(request.reply.as_bytes(), b"", headers.as_bytes(), b"", &mut tail);
    let answer = it.table[it.id].read_flow_answer(&message);
    it.settle_with(|consumer, cx| consumer.handle_flow_answer(cx, &answer).unwrap())
}

#[test]
fn a_push_consumer_delivers_only_while_its_subject_has_a_subscriber() {
    let mut it = Fixture::with_messages(1, json!({"deliver_subject": "d"}));
    assert_eq!(it.run(), []);
    it.subscribe("d");
    it.drive(Consumer::refresh_subscriber);
    let sent = it.run();
    assert_eq!((&*sent[0].destination, &*sent[0].subject), ("d", "s.a"));
    it.host.state().clients.remove("d");
    it.store("s.a");
    assert_eq!(it.run(), []);
    assert!(!it.table[it.id].is_bound());
}

#[test]
fn an_ack_before_the_first_timer_does_not_keep_a_recovered_consumer_from_finding_its_subscriber() {
    let mut it = bound(json!({}));
    it.store("s.a");
    let delivery = it.run().remove(0);
    it.store("s.a");
    it.restart();
    assert_eq!(summaries(&it.ack(&delivery, "+ACK")), ["2"]);
}

#[test]
fn an_ack_does_not_cancel_the_lookup_that_a_reload_asks_for() {
    let mut it = bound(json!({}));
    it.store("s.a");
    let delivery = it.run().remove(0);
    it.host.state().clients.remove("d");
    it.table.forget_activity();
    it.ack(&delivery, "+ACK");
    assert!(!it.table[it.id].is_bound());
}

#[test]
fn a_heartbeat_comes_one_interval_after_the_last_thing_sent() {
    let mut it = bound(json!({"idle_heartbeat": 2 * SECOND}));
    it.advance(SECOND);
    it.store("s.a");
    assert_eq!(summaries(&it.advance(2 * SECOND - MILLISECOND)), ["1"]);
    let beat = it.advance(MILLISECOND);
    assert_eq!(summaries(&beat), ["100 Idle Heartbeat"]);
    assert_eq!(beat[0].header("Nats-Last-Consumer"), Some("1"));
}

#[test]
fn flow_control_stops_deliveries_until_its_request_is_answered() {
    let mut it = bound(json!({"flow_control": true, "idle_heartbeat": SECOND}));
    (0..5).for_each(|_| it.store_payload("s.a", &"x".repeat(600 << 10)));
    let sent = it.run();
    let is_request: Vec<_> = sent.iter().map(|it| it.summary() == "100 FlowControl Request").collect();
    assert_eq!(is_request, [false, false, true, false, false]);
    assert_eq!(it.advance(SECOND)[0].header("Nats-Consumer-Stalled"), Some(&*sent[2].reply));
    assert_eq!(answer_flow(&mut it, &sent[2], "").len(), 1);
}

#[test]
fn with_acks_by_flow_control_an_answer_releases_what_it_names() {
    let mut it = bound(json!({"ack_policy": "flow_control", "flow_control": true, "idle_heartbeat": SECOND}));
    (0..3).for_each(|_| it.store("s.a"));
    let sent = it.advance(SECOND);
    assert_eq!(summaries(&sent), ["1", "2", "3", "100 FlowControl Request", "100 Idle Heartbeat"]);
    answer_flow(&mut it, &sent[3], "NATS/1.0\r\nNats-Last-Consumer: 2\r\nNats-Last-Stream: 2\r\n\r\n");
    assert_eq!(it.released, [1, 2]);
    answer_flow(&mut it, &sent[3], "NATS/1.0\r\nNats-Last-Consumer: 3\r\nNats-Last-Stream: 3\r\n\r\n");
    assert_eq!(it.released, [1, 2], "a request is answered once");
}

#[test]
fn a_rate_limit_spaces_the_deliveries_that_follow_a_burst() {
    let mut it = bound(json!({"rate_limit_bps": 8 * 10_000, "ack_policy": "none"}));
    it.stream.max_msg_size = 10_000;
    (0..9).for_each(|_| it.store_payload("s.a", &"x".repeat(9_900)));
    assert_eq!(it.run().len(), 1);
    assert_eq!([(); 3].map(|()| it.advance(SECOND).len()), [1; 3]);
}

#[test]
fn a_replay_keeps_the_original_gaps_until_it_has_caught_up() {
    let mut it = Fixture::new(json!({"deliver_subject": "d", "replay_policy": "original", "ack_policy": "none"}));
    it.store("s.a");
    it.cx.now += 3 * SECOND;
    it.store("s.a");
    it.subscribe("d");
    assert_eq!(summaries(&it.advance(3 * SECOND - MILLISECOND)), ["1"]);
    assert_eq!(summaries(&it.advance(60 * SECOND)), ["2"]);
    it.store("s.a");
    assert_eq!(summaries(&it.run()), ["3"]);
}

#[test]
fn headers_only_replaces_the_payload_with_its_size() {
    let mut it = bound(json!({"headers_only": true}));
    it.store_payload("s.a", "hello");
    let sent = it.run();
    assert_eq!((sent[0].header("Nats-Msg-Size"), &*sent[0].payload), (Some("5"), ""));
}

#[test]
fn what_was_pending_on_the_old_deliver_subject_goes_to_the_new_one_at_once() {
    let mut it = bound(json!({}));
    it.store("s.a");
    it.run();
    it.subscribe("e");
    let sent = it.update(json!({"deliver_subject": "e"}));
    assert_eq!((destinations(&sent), about(&sent[0]).deliveries), (vec!["e"], 2));
}
