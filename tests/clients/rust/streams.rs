//! Streams and publishing.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::context::{CreateStreamErrorKind, GetStreamErrorKind, PublishErrorKind};
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::{Config, DirectGetErrorKind, RawMessageErrorKind, StorageType};
use futures_util::TryStreamExt;

use crate::{start_orders, state, store};

#[tokio::test]
async fn streams_are_created_listed_updated_and_deleted() {
    let metadata = [("team".into(), "shop".into())].into();
    let (_broker, js, stream) = start_orders(Config { metadata, ..Config::default() }).await;
    let audit = Config { name: "AUDIT".into(), storage: StorageType::Memory, ..Config::default() };
    js.get_or_create_stream(audit).await.unwrap();
    assert_eq!(js.stream_names().try_collect::<BTreeSet<_>>().await.unwrap(), ["AUDIT".into(), "ORDERS".into()].into());
    let listed: Vec<_> = js.streams().try_collect().await.unwrap();
    let config = listed.into_iter().map(|info| info.config).find(|config| config.name == "ORDERS").unwrap();
    assert_eq!((config.duplicate_window, &*config.metadata["team"]), (Duration::from_secs(120), "shop"));
    assert_eq!(js.stream_by_subject("orders.new").await.unwrap(), "ORDERS");
    assert_eq!(js.query_account().await.unwrap().streams, 2);
    assert_eq!(js.create_stream(config.clone()).await.unwrap().cached_info().created, stream.cached_info().created);

    let smaller = Config { max_messages: 2, ..config };
    let kind = js.create_stream(smaller.clone()).await.unwrap_err().kind();
    assert!(matches!(kind, CreateStreamErrorKind::JetStream(error) if error.kind() == ErrorCode::STREAM_NAME_EXIST));
    store(&js, "orders.new", 0..5).await;
    assert_eq!(js.update_stream(smaller).await.unwrap().state.first_sequence, 4);

    assert!(js.delete_stream("ORDERS").await.unwrap().success);
    let kind = js.get_stream("ORDERS").await.unwrap_err().kind();
    assert!(matches!(kind, GetStreamErrorKind::JetStream(error) if error.kind() == ErrorCode::STREAM_NOT_FOUND));
    let unheard = js.publish("orders.new", "".into()).await.unwrap();
    assert_eq!(unheard.await.unwrap_err().kind(), PublishErrorKind::StreamNotFound);
}

#[tokio::test]
async fn publishes_are_acknowledged_in_order() {
    for storage in [StorageType::File, StorageType::Memory] {
        let (_broker, js, stream) = start_orders(Config { storage, ..Config::default() }).await;
        let ack = js.publish("orders.new", "first".into()).await.unwrap().await.unwrap();
        assert_eq!((&*ack.stream, ack.sequence, ack.duplicate), ("ORDERS", 1, false));
        assert_eq!(store(&js, "orders.paid", 0..1000).await, Vec::from_iter(2..1002));
        let counts: HashMap<_, _> = stream.info_with_subjects(">").await.unwrap().try_collect().await.unwrap();
        assert_eq!(counts, [("orders.new".into(), 1), ("orders.paid".into(), 1000)].into());
    }
}

#[tokio::test]
async fn duplicates_and_failed_guards_store_nothing() {
    use PublishErrorKind::{Other, WrongLastMessageId, WrongLastSequence};

    let (_broker, js, stream) = start_orders(Config::default()).await;
    let send = async |subject: &'static str, message| js.send_publish(subject, message).await.unwrap().await;
    let message = PublishMessage::build;
    send("orders.a", message().message_id("a")).await.unwrap();
    send("orders.b", message().message_id("b")).await.unwrap();
    let ack = send("orders.a", message().message_id("a")).await.unwrap();
    assert_eq!((ack.sequence, ack.duplicate), (1, true));
    for (wrong, right, kind) in [
        (message().expected_last_message_id("a"), message().expected_last_message_id("b"), WrongLastMessageId),
        (message().expected_last_sequence(2), message().expected_last_sequence(3), WrongLastSequence),
        (message().expected_last_subject_sequence(1), message().expected_last_subject_sequence(4), WrongLastSequence),
        (message().expected_stream("OTHER"), message().expected_stream("ORDERS"), Other),
    ] {
        assert_eq!(send("orders.a", wrong).await.unwrap_err().kind(), kind);
        send("orders.a", right).await.unwrap();
    }
    assert_eq!(state(&stream).await.last_sequence, 6);
}

#[tokio::test]
async fn stored_messages_are_read_and_deleted() {
    let (_broker, js, stream) = start_orders(Config { allow_direct: true, ..Config::default() }).await;
    let tagged = PublishMessage::build().header("Tag", "x").payload("first".into());
    js.send_publish("orders.a", tagged).await.unwrap().await.unwrap();
    store(&js, "orders.b", ["second", "third"]).await;
    for first in [stream.get_raw_message(1).await.unwrap(), stream.direct_get(1).await.unwrap()] {
        assert_eq!((&*first.subject, first.sequence, &*first.payload), ("orders.a", 1, &b"first"[..]));
        assert_eq!(first.headers.get("Tag").unwrap().as_str(), "x");
        assert_eq!(first.time, state(&stream).await.first_timestamp);
    }
    assert_eq!(stream.direct_get_first_for_subject("orders.b").await.unwrap().payload, "second");
    assert_eq!(stream.direct_get_last_for_subject("orders.b").await.unwrap().payload, "third");

    assert!(stream.delete_message(3).await.unwrap());
    assert_eq!(stream.get_last_raw_message_by_subject("orders.b").await.unwrap().payload, "second");
    assert_eq!(stream.get_raw_message(3).await.unwrap_err().kind(), RawMessageErrorKind::NoMessageFound);
    assert_eq!(stream.direct_get(3).await.unwrap_err().kind(), DirectGetErrorKind::NotFound);
}

#[tokio::test]
async fn a_purge_takes_a_subject_a_sequence_or_a_count_to_keep() {
    let (_broker, js, stream) = start_orders(Config::default()).await;
    store(&js, "orders.a", 0..10).await;
    store(&js, "orders.b", 0..5).await;
    assert_eq!(stream.purge().filter("orders.b").await.unwrap().purged, 5);
    assert_eq!(stream.purge().sequence(4).await.unwrap().purged, 3);
    assert_eq!(stream.purge().keep(2).await.unwrap().purged, 5);
    assert_eq!(state(&stream).await.first_sequence, 9);
    assert_eq!(stream.purge().await.unwrap().purged, 2);
    assert_eq!(state(&stream).await.first_sequence, 16);
}
