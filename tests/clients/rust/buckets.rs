//! Key-Value buckets and object stores.

use async_nats::jetstream::kv::{self, CreateErrorKind, Entry};
use async_nats::jetstream::object_store;
use futures_util::{StreamExt, TryStreamExt};
use tokio::io::AsyncReadExt;

use crate::broker::Broker;

fn change(entry: Entry) -> String {
    format!("{} {:?} {} {}", entry.revision, entry.operation, entry.key, String::from_utf8_lossy(&entry.value))
}

#[tokio::test]
async fn keys_keep_their_revisions_through_a_crash_and_a_watcher_follows_them() {
    let mut broker = Broker::start().await;
    let js = broker.jetstream().await;
    let config = kv::Config { bucket: "SETTINGS".into(), history: 3, ..Default::default() };
    let kv = js.create_key_value(config).await.unwrap();
    assert_eq!(kv.create("colour", "red".into()).await.unwrap(), 1);
    assert_eq!(kv.create("colour", "blue".into()).await.unwrap_err().kind(), CreateErrorKind::AlreadyExists);
    assert_eq!(kv.update("colour", "green".into(), 1).await.unwrap(), 2);
    kv.put("size", "large".into()).await.unwrap();
    kv.purge("size").await.unwrap();

    broker.crash(&js.client()).await;
    let history: Vec<_> = kv.history("colour").await.unwrap().map_ok(change).try_collect().await.unwrap();
    assert_eq!(history, ["1 Put colour red", "2 Put colour green"]);
    assert_eq!(kv.get("size").await.unwrap(), None);
    assert_eq!(kv.keys().await.unwrap().try_collect::<Vec<_>>().await.unwrap(), ["colour"]);

    let mut watcher = kv.watch_with_history("colour").await.unwrap().map_ok(change);
    assert_eq!(watcher.next().await.unwrap().unwrap(), "2 Put colour green");
    kv.delete("colour").await.unwrap();
    assert_eq!(watcher.next().await.unwrap().unwrap(), "5 Delete colour ");
}

#[tokio::test]
async fn an_object_is_replaced_read_back_and_sealed() {
    let broker = Broker::start().await;
    let js = broker.jetstream().await;
    let config = object_store::Config { bucket: "FILES".into(), ..Default::default() };
    let mut files = js.create_object_store(config).await.unwrap();
    let mut data = vec![0; 1_000_000];
    fastrand::Rng::with_seed(1).fill(&mut data);
    files.put("report", &mut &b"a draft"[..]).await.unwrap();
    files.put("gone", &mut &b"soon"[..]).await.unwrap();
    let info = files.put("report", &mut &data[..]).await.unwrap();
    files.delete("gone").await.unwrap();

    let mut read = Vec::new();
    files.get("report").await.unwrap().read_to_end(&mut read).await.unwrap();
    assert!(read == data);
    assert!(files.get("gone").await.is_err());
    let stream = js.get_stream("OBJ_FILES").await.unwrap();
    assert_eq!(stream.cached_info().state.messages, info.chunks as u64 + 2);

    files.seal().await.unwrap();
    assert!(files.put("late", &mut &b"no"[..]).await.is_err());
}
