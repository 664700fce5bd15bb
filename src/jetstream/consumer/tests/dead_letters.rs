use super::*;

const STORED: &[u8] = br#"{"stream":"DEAD","seq":1}"#;

/// A consumer that has delivered its one message for the only time.
fn after_only_delivery() -> (Fixture, Sent) {
    let settings = json!({"max_deliver": 1, "metadata": {"corelay.dead_letter_subject": "dead"}});
    let mut it = Fixture::with_messages(1, settings);
    let delivery = it.pull(1).remove(0);
    (it, delivery)
}

fn receive_receipt(it: &mut Fixture, payload: &[u8]) {
    let removal = it.drive(|consumer, cx| consumer.handle_dead_letter_receipt(cx, StreamSeq(1), payload)).unwrap();
    it.record(removal);
}

#[test]
fn a_terminated_message_is_released_only_once_its_letter_is_stored() {
    let (mut it, delivery) = after_only_delivery();
    it.host.state().captured.insert("dead".into());
    let sent = it.ack(&delivery, "+TERM");
    assert_eq!((&*sent[0].destination, &*sent[0].reply, &*sent[0].payload), ("dead", "receipt.C.1", "1"));
    receive_receipt(&mut it, br#"{"error":{"code":503,"description":"full"},"stream":"DEAD","seq":0}"#);
    assert!(it.released.is_empty());
    receive_receipt(&mut it, STORED);
    assert_eq!(it.released, [1]);
    assert_eq!(it.advance(600 * SECOND), []);
}

#[test]
fn an_unanswered_letter_is_repeated_unchanged_and_less_and_less_often() {
    let (mut it, delivery) = after_only_delivery();
    it.host.state().captured.insert("dead".into());
    let first = it.ack(&delivery, "-NAK").remove(0);
    let [early, late] = [(); 2].map(|()| it.advance(120 * SECOND));
    assert!(early.iter().chain(&late).all(|letter| *letter == first));
    assert!(early.len() > late.len() && late.len() == 4, "{} and then {}", early.len(), late.len());
}

#[test]
fn a_client_gets_a_letter_once_and_it_stays_owed_through_a_restart_until_a_stream_takes_it() {
    let (mut it, _) = after_only_delivery();
    it.subscribe("dead");
    let sent = it.advance(600 * SECOND);
    assert_eq!((destinations(&sent), &*sent[0].reply), (vec!["dead"], ""));
    it.restart();
    assert_eq!(it.info().feature_state.num_dead_letters_owed, 1);
    it.host.state().captured.insert("dead".into());
    assert_eq!(it.run()[0].reply, "receipt.C.1");
}

#[test]
fn a_late_ack_cancels_the_letter() {
    let (mut it, delivery) = after_only_delivery();
    it.advance(60 * SECOND);
    it.ack(&delivery, "+ACK");
    assert_eq!(it.info().feature_state.num_dead_letters_owed, 0);
    assert_eq!(it.released, [1]);
}
