use super::*;
use crate::store::CursorBuilder;

#[test]
fn a_pause_holds_deliveries_and_announces_its_end() {
    let mut it = Fixture::with_messages(1, json!({}));
    it.subscribe("$JS.EVENT.>");
    let until = serde_json::from_value(json!(it.cx.time_of_day() + 10 * SECOND)).unwrap();
    assert_eq!([(); 2].map(|()| it.drive(|consumer, cx| consumer.set_pause(cx, Some(until)))), [true, false]);
    it.pull(1);
    assert_eq!(it.advance(10 * SECOND - MILLISECOND), []);
    let sent = it.advance(MILLISECOND);
    assert_eq!(destinations(&sent), ["$JS.EVENT.ADVISORY.CONSUMER.PAUSE.S.C", "inbox.a"]);
    assert_eq!(sent[0].json()["paused"], false);
}

#[test]
fn an_unused_consumer_expires_after_its_threshold() {
    let mut it = Fixture::new(json!({"inactive_threshold": 5 * SECOND}));
    it.advance(5 * SECOND);
    assert!(!it.has_expired);
    it.advance(SECOND);
    assert!(it.has_expired);
}

#[test]
fn a_consumer_does_not_expire_while_a_pull_waits_or_a_reader_may_be_working() {
    let mut it = Fixture::new(json!({"inactive_threshold": 5 * SECOND}));
    it.pull(1);
    it.advance(60 * SECOND);
    it.store("s.a");
    it.advance(30 * SECOND);
    assert!(!it.has_expired);
    it.advance(6 * SECOND);
    assert!(it.has_expired);
}

#[test]
fn a_restart_keeps_the_wait_for_an_ack_and_forgets_a_pending_message_that_has_gone() {
    let mut it = Fixture::with_messages(3, json!({}));
    it.pull(2);
    it.advance(20 * SECOND);
    it.restart();
    let found = it.store.find(StreamSeq(1)).unwrap().unwrap();
    it.store.remove(&found);
    assert_eq!(summaries(&it.pull(9)), ["3"]);
    assert_eq!(it.info().num_ack_pending, 2);
    assert_eq!(summaries(&it.advance(11 * SECOND)), ["2"]);
}

#[test]
fn a_message_stays_pending_outside_a_new_filter_until_it_is_removed() {
    let mut it = Fixture::new(json!({"filter_subject": "s.a"}));
    ["s.a", "s.b", "s.a"].into_iter().for_each(|subject| it.store(subject));
    it.pull(1);
    it.update(json!({"filter_subject": "s.b"}));
    assert_eq!(summaries(&it.pull(9)), ["2"]);
    assert_eq!(it.info().num_ack_pending, 2);
    it.evict(1);
    assert_eq!(it.info().num_ack_pending, 1);
}

#[test]
fn a_reset_forgets_what_was_pending_and_numbers_deliveries_anew() {
    let mut it = Fixture::with_messages(3, json!({}));
    it.pull(3);
    let mut builder = CursorBuilder::new(StreamSeq(2), StreamSeq::NONE);
    let cursor = it.store.build_cursor(&mut builder, &Filter::default()).unwrap();
    it.drive(|consumer, cx| consumer.reset(cx, StreamSeq(2), cursor));
    let numbers: Vec<_> =
        it.pull(9).iter().map(about).map(|it| (it.stream_seq, it.consumer_seq, it.deliveries)).collect();
    assert_eq!(numbers, [(2, 1, 1), (3, 2, 1)]);
}

#[test]
fn waiting_readers_hear_of_a_shutdown_and_of_a_deletion() {
    let mut it = Fixture::new(json!({}));
    it.pull(1);
    let (table, mut cx) = it.lend();
    table.handle_shutdown(&mut cx);
    assert_eq!(summaries(&it.run()), ["409 Server Shutdown"]);
    it.pull(1);
    it.table.remove(it.id).handle_deletion(&mut it.lend().1);
    assert_eq!(summaries(&it.run()), ["409 Consumer Deleted"]);
}
