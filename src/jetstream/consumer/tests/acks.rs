use super::*;

const ACK_WAIT: Nanos = Nanos::from_secs(30);

#[test]
fn an_unacknowledged_message_returns_after_ack_wait_and_not_before() {
    let mut it = Fixture::with_messages(1, json!({}));
    let first = it.pull(2);
    assert_eq!(it.advance(ACK_WAIT), []);
    let second = it.advance(TURN_SLACK);
    let numbers = [&first[0], &second[0]].map(about).map(|it| (it.stream_seq, it.consumer_seq, it.deliveries));
    assert_eq!(numbers, [(1, 1, 1), (1, 2, 2)]);
}

#[test]
fn an_ack_releases_its_message_once_and_ends_its_redelivery() {
    let mut it = Fixture::with_messages(2, json!({}));
    let sent = it.pull(9);
    it.ack(&sent[1], "+ACK");
    it.ack(&sent[1], "+ACK");
    assert_eq!(it.released, [2]);
    assert_eq!(it.info().ack_floor.stream_seq, 0);
    assert_eq!(summaries(&it.advance(ACK_WAIT + SECOND)), ["1"]);
    it.ack(&sent[0], "");
    assert_eq!(it.info().ack_floor.stream_seq, 2);
}

#[test]
fn with_ack_all_an_ack_releases_every_earlier_message_in_order() {
    let mut it = Fixture::with_messages(4, json!({"ack_policy": "all"}));
    let sent = it.pull(4);
    it.ack(&sent[2], "+ACK");
    assert_eq!(it.released, [1, 2, 3]);
    assert_eq!(it.info().num_ack_pending, 1);
}

#[test]
fn without_acks_a_delivery_releases_its_message_unless_the_stream_keeps_by_limits() {
    for (retention, released) in [(Retention::Interest, vec![1, 2]), (Retention::Limits, vec![])] {
        let mut it = Fixture::with_messages(2, json!({"ack_policy": "none"}));
        it.stream.retention = retention;
        assert_eq!(it.pull(9).len(), 2);
        assert_eq!(it.released, released);
        assert_eq!(it.advance(2 * ACK_WAIT), []);
    }
}

#[test]
fn only_a_delivered_message_can_be_acknowledged() {
    let mut it = Fixture::with_messages(2, json!({}));
    it.pull(1);
    let has_delivered = |seq| it.table[it.id].has_delivered(&it.store, StreamSeq(seq)).unwrap();
    assert_eq!([0, 1, 2].map(has_delivered), [false, true, false]);
}

#[test]
fn a_nak_puts_its_message_ahead_of_new_ones() {
    let mut it = Fixture::with_messages(2, json!({}));
    let sent = it.pull(1);
    it.ack(&sent[0], "-NAK");
    assert_eq!(summaries(&it.pull(2)), ["1", "2"]);
}

#[test]
fn the_delay_of_a_nak_holds_through_a_change_of_ack_wait() {
    let mut it = Fixture::with_messages(1, json!({}));
    let sent = it.pull(2);
    it.ack(&sent[0], "-NAK 5s");
    it.update(json!({"ack_wait": SECOND}));
    assert_eq!(it.advance(5 * SECOND), []);
    assert_eq!(summaries(&it.advance(TURN_SLACK)), ["1"]);
}

#[test]
fn work_in_progress_starts_the_wait_anew() {
    let mut it = Fixture::with_messages(1, json!({}));
    let sent = it.pull(2);
    it.advance(20 * SECOND);
    it.ack(&sent[0], "+WPI");
    assert_eq!(it.advance(ACK_WAIT), []);
    assert_eq!(summaries(&it.advance(TURN_SLACK)), ["1"]);
}

#[test]
fn each_redelivery_waits_for_its_backoff_and_the_last_value_repeats() {
    let mut it = Fixture::with_messages(1, json!({"backoff": [SECOND, 4 * SECOND]}));
    it.pull(9);
    for wait in [SECOND, 4 * SECOND, 4 * SECOND] {
        assert_eq!(it.advance(wait), []);
        assert_eq!(summaries(&it.advance(TURN_SLACK)), ["1"]);
    }
}

#[test]
fn after_max_deliver_a_message_is_announced_and_kept_until_it_is_acknowledged() {
    let mut it = Fixture::with_messages(1, json!({"max_deliver": 2}));
    it.subscribe("$JS.EVENT.>");
    let first = it.pull(9);
    let later = it.advance(10 * ACK_WAIT);
    assert_eq!(destinations(&later), ["inbox.a", "$JS.EVENT.ADVISORY.CONSUMER.MAX_DELIVERIES.S.C"]);
    assert_eq!((it.info().num_ack_pending, it.released.len()), (0, 0));
    it.ack(&first[0], "+ACK");
    assert_eq!(it.released, [1]);
}

#[test]
fn a_terminated_message_is_released_and_announced_with_its_reason() {
    let mut it = Fixture::with_messages(1, json!({}));
    it.subscribe("$JS.EVENT.>");
    let sent = it.pull(9);
    assert_eq!(it.ack(&sent[0], "+TERM poison")[0].json()["reason"], "poison");
    assert_eq!(it.advance(2 * ACK_WAIT), []);
    assert_eq!(it.released, [1]);
}

#[test]
fn max_ack_pending_holds_back_new_messages_until_an_ack_or_a_removal_makes_room() {
    let mut it = Fixture::with_messages(4, json!({"max_ack_pending": 2}));
    let sent = it.pull(9);
    assert_eq!(summaries(&sent), ["1", "2"]);
    assert_eq!(summaries(&it.ack(&sent[1], "+ACK")), ["3"]);
    it.evict(1);
    assert_eq!(summaries(&it.run()), ["4"]);
}

#[test]
fn a_subject_at_its_limit_waits_while_the_others_go_on_even_through_a_restart() {
    let mut it = Fixture::new(json!({"metadata": {"corelay.max_ack_pending_per_subject": "1"}}));
    ["s.a", "s.a", "s.b"].into_iter().for_each(|subject| it.store(subject));
    let sent = it.pull(9);
    assert_eq!(summaries(&sent), ["1", "3"]);
    assert!(!it.table[it.id].has_delivered(&it.store, StreamSeq(2)).unwrap());
    it.restart();
    assert_eq!(it.pull(9), []);
    assert_eq!(it.info().num_pending, 1);
    assert_eq!(summaries(&it.ack(&sent[0], "+ACK")), ["2"]);
}

#[test]
fn a_step_of_the_time_of_day_does_not_change_the_wait_for_an_ack() {
    for size in [3600 * SECOND, -600 * SECOND] {
        let mut it = Fixture::with_messages(1, json!({}));
        it.pull(2);
        it.cx.stepped += size;
        it.table.handle_clock_step(it.cx.clock(), size);
        assert_eq!(it.advance(ACK_WAIT), []);
        assert_eq!(summaries(&it.advance(TURN_SLACK)), ["1"]);
    }
}
