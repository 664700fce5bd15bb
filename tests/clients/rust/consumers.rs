//! Consumers and acks.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::future::ready;
use std::time::{Duration, Instant};

use async_nats::jetstream::consumer::{AckPolicy, PullConsumer, PushConsumer, pull, push};
use async_nats::jetstream::context::ConsumerInfoErrorKind;
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::{Config, ConsumerErrorKind, RetentionPolicy, Stream};
use async_nats::jetstream::{AckKind, ErrorCode, Message};
use futures_util::stream::select_all;
use futures_util::{StreamExt, TryStreamExt};
use tokio::time::{sleep, timeout};

use crate::broker::{PATIENCE, eventually};
use crate::{numbers, start_orders, state, store};

const HEARTBEAT: Duration = Duration::from_secs(1);
const ACK_WAIT: Duration = Duration::from_secs(2);
/// How much earlier than the test's clock the broker's may say that a delay is over.
const CLOCK_SLACK: Duration = Duration::from_millis(50);

fn work_queue() -> Config {
    Config { retention: RetentionPolicy::WorkQueue, ..Config::default() }
}

fn worker() -> pull::Config {
    pull::Config { durable_name: Some("worker".into()), ..pull::Config::default() }
}

async fn create(stream: &Stream, config: pull::Config) -> PullConsumer {
    stream.create_consumer(config).await.unwrap()
}

async fn take<E: Debug>(
    source: &mut (impl futures_util::Stream<Item = Result<Message, E>> + Unpin),
    count: usize,
) -> Vec<Message> {
    let messages: Vec<_> = timeout(PATIENCE, source.take(count).try_collect()).await.unwrap().unwrap();
    assert_eq!(messages.len(), count);
    messages
}

async fn pull(consumer: &PullConsumer, count: usize) -> Vec<Message> {
    take(&mut consumer.batch().max_messages(count).expires(PATIENCE).messages().await.unwrap(), count).await
}

async fn whole(batch: pull::Batch) -> Vec<Message> {
    timeout(PATIENCE, batch.try_collect()).await.unwrap().unwrap()
}

fn texts(messages: &[Message]) -> Vec<&str> {
    messages.iter().map(|message| str::from_utf8(&message.payload).unwrap()).collect()
}

fn sorted(mut texts: Vec<&str>) -> Vec<&str> {
    texts.sort_by_key(|text| text.parse::<u32>().unwrap());
    texts
}

#[tokio::test]
async fn consumers_are_created_listed_updated_and_deleted() {
    let (_broker, js, stream) = start_orders(Config::default()).await;
    store(&js, "orders.new", 0..3).await;
    store(&js, "orders.paid", 0..2).await;
    let config = pull::Config { filter_subject: "orders.paid".into(), ..worker() };
    stream.get_or_create_consumer("worker", config.clone()).await.unwrap();
    let updated = stream.update_consumer(pull::Config { max_deliver: 5, ..config }).await.unwrap();
    assert_eq!(updated.cached_info().config.max_deliver, 5);
    assert_eq!(stream.consumer_names().try_collect::<Vec<_>>().await.unwrap(), ["worker"]);
    assert_eq!(stream.consumers().map_ok(|info| info.num_pending).try_collect::<Vec<_>>().await.unwrap(), [2]);
    assert!(stream.delete_consumer("worker").await.unwrap().success);
    assert_eq!(stream.consumer_info("worker").await.unwrap_err().kind(), ConsumerInfoErrorKind::NotFound);
}

#[tokio::test]
async fn a_fetch_ends_at_its_count_its_deadline_or_at_once() {
    let (_broker, js, stream) = start_orders(Config::default()).await;
    let filter_subjects = vec!["orders.new".into(), "orders.paid".into()];
    let consumer = create(&stream, pull::Config { filter_subjects, ..worker() }).await;
    let no_wait = async || whole(consumer.fetch().max_messages(5).messages().await.unwrap()).await;
    assert!(no_wait().await.is_empty());
    store(&js, "orders.paid", ["a"]).await;
    store(&js, "orders.other", ["skipped"]).await;
    store(&js, "orders.new", ["b", "c", "d"]).await;

    let messages = pull(&consumer, 2).await;
    assert_eq!(texts(&messages), ["a", "b"]);
    let info = messages[1].info().unwrap();
    assert_eq!((&*messages[1].subject, info.stream, info.consumer), ("orders.new", "ORDERS", "worker"));
    assert_eq!((info.stream_sequence, info.consumer_sequence, info.pending), (3, 2, 2));
    assert_eq!(texts(&no_wait().await), ["c", "d"]);
    let brief = consumer.batch().max_messages(5).expires(Duration::from_millis(100));
    assert!(whole(brief.messages().await.unwrap()).await.is_empty());
}

#[tokio::test]
async fn a_fetch_by_bytes_takes_only_what_fits() {
    let (_broker, js, stream) = start_orders(Config::default()).await;
    store(&js, "orders.new", vec!["x".repeat(1000); 5]).await;
    let consumer = create(&stream, worker()).await;
    let mut batch = consumer.fetch().max_bytes(2500).messages().await.unwrap();
    take(&mut batch, 2).await;
    assert!(!matches!(timeout(PATIENCE, batch.next()).await.unwrap(), Some(Ok(_))));
    assert_eq!(pull(&consumer, 1).await[0].info().unwrap().stream_sequence, 3);
}

#[tokio::test]
async fn heartbeats_carry_a_continuous_pull_through_an_idle_spell() {
    let (_broker, js, stream) = start_orders(Config::default()).await;
    let consumer = create(&stream, worker()).await;
    let mut messages = consumer.stream().max_messages_per_batch(50).heartbeat(HEARTBEAT).messages().await.unwrap();
    store(&js, "orders.new", 0..500).await;
    assert_eq!(texts(&take(&mut messages, 500).await), numbers(0..500));
    // Two heartbeats' worth of silence would yield an error.
    timeout(HEARTBEAT * 5 / 2, messages.next()).await.unwrap_err();
    store(&js, "orders.new", ["late"]).await;
    assert_eq!(texts(&take(&mut messages, 1).await), ["late"]);
}

#[tokio::test]
async fn a_backlog_is_pushed_under_flow_control() {
    let (_broker, js, stream) = start_orders(Config::default()).await;
    let backlog: Vec<_> = (0..500).map(|number| format!("{number:<16384}")).collect();
    store(&js, "orders.new", &backlog).await;
    let config = push::Config {
        deliver_subject: "to.reader".into(),
        ack_policy: AckPolicy::All,
        flow_control: true,
        idle_heartbeat: HEARTBEAT,
        ..push::Config::default()
    };
    let consumer = stream.create_consumer(config).await.unwrap();
    let mut source = consumer.messages().await.unwrap();
    let messages = take(&mut source, 500).await;
    assert!(texts(&messages) == backlog);
    messages[499].double_ack().await.unwrap();
    let info = consumer.get_info().await.unwrap();
    assert_eq!((info.push_bound, info.num_ack_pending), (true, 0));
}

#[tokio::test]
async fn a_queue_group_shares_a_push_consumer() {
    let (broker, js, stream) = start_orders(Config::default()).await;
    let config = push::Config {
        durable_name: Some("shared".into()),
        deliver_subject: "to.shared".into(),
        deliver_group: Some("workers".into()),
        ..push::Config::default()
    };
    stream.create_consumer(config).await.unwrap();
    let mut members = Vec::new();
    for _ in 0..2 {
        let consumer: PushConsumer =
            broker.jetstream().await.get_consumer_from_stream("shared", "ORDERS").await.unwrap();
        members.push(consumer.messages().await.unwrap());
    }
    store(&js, "orders.new", 0..300).await;
    assert_eq!(sorted(texts(&take(&mut select_all(members), 300).await)), numbers(0..300));
}

#[tokio::test]
async fn an_ordered_pull_consumer_resumes_after_a_crash() {
    let (mut broker, js, stream) = start_orders(Config::default()).await;
    store(&js, "orders.new", 0..100).await;
    let mut messages = stream.create_consumer(pull::OrderedConfig::default()).await.unwrap().messages().await.unwrap();
    assert_eq!(texts(&take(&mut messages, 100).await), numbers(0..100));
    broker.crash(&js.client()).await;
    store(&js, "orders.new", 100..200).await;
    // The library looks for its old consumer for 15 s, and reports that it is gone, before it makes a new one.
    let is_gone = |error: &pull::OrderedError| error.kind() == pull::OrderedErrorKind::Pull;
    let resumed = messages.skip_while(|next| ready(next.as_ref().is_err_and(is_gone)));
    let after: Vec<_> = timeout(2 * PATIENCE, resumed.take(100).try_collect()).await.unwrap().unwrap();
    assert_eq!(texts(&after), numbers(100..200));
}

#[tokio::test]
async fn an_ordered_push_consumer_resumes_after_a_crash() {
    let (mut broker, js, stream) = start_orders(Config::default()).await;
    store(&js, "orders.new", 0..100).await;
    let config = push::OrderedConfig { deliver_subject: js.client().new_inbox(), ..push::OrderedConfig::default() };
    let mut messages = stream.create_consumer(config).await.unwrap().messages().await.unwrap();
    assert_eq!(texts(&take(&mut messages, 100).await), numbers(0..100));
    // The library notices a lost connection only while its messages are awaited.
    let (after, _) = tokio::join!(take(&mut messages, 100), async {
        broker.crash(&js.client()).await;
        store(&js, "orders.new", 100..200).await
    });
    assert_eq!(texts(&after), numbers(100..200));
}

#[tokio::test]
async fn each_kind_of_ack_has_its_effect() {
    let (_broker, js, stream) = start_orders(Config::default()).await;
    let consumer = create(&stream, worker()).await;
    store(&js, "orders.new", ["ack", "term", "nak", "delay"]).await;
    let messages = pull(&consumer, 4).await;
    let (start, delay) = (Instant::now(), Duration::from_millis(300));
    for (message, kind) in
        messages.iter().zip([AckKind::Ack, AckKind::Term, AckKind::Nak(None), AckKind::Nak(Some(delay))])
    {
        message.ack_with(kind).await.unwrap();
    }
    let again = pull(&consumer, 2).await;
    assert!(start.elapsed() >= delay - CLOCK_SLACK);
    assert_eq!(texts(&again), ["nak", "delay"]);
    for (message, kind) in again.iter().zip([AckKind::Ack, AckKind::Term]) {
        assert_eq!(message.info().unwrap().delivered, 2);
        message.double_ack_with(kind).await.unwrap();
    }
    let info = consumer.get_info().await.unwrap();
    assert_eq!((info.num_ack_pending, info.ack_floor.stream_sequence), (0, 4));
}

#[tokio::test]
async fn progress_restarts_the_ack_wait() {
    let (_broker, js, stream) = start_orders(Config::default()).await;
    let consumer = create(&stream, pull::Config { ack_wait: ACK_WAIT, ..worker() }).await;
    store(&js, "orders.new", ["slow"]).await;
    let message = pull(&consumer, 1).await.remove(0);
    sleep(ACK_WAIT / 8).await;
    let start = Instant::now();
    message.ack_with(AckKind::Progress).await.unwrap();
    assert_eq!(texts(&pull(&consumer, 1).await), ["slow"]);
    assert!(start.elapsed() >= ACK_WAIT - CLOCK_SLACK);
}

#[tokio::test]
async fn workers_empty_a_work_queue() {
    let (broker, js, stream) = start_orders(work_queue()).await;
    create(&stream, worker()).await;
    let rival = pull::Config { filter_subject: "orders.new".into(), ..pull::Config::default() };
    let kind = stream.create_consumer(rival).await.unwrap_err().kind();
    let overlap = ErrorCode::CONSUMER_WQ_CONSUMER_NOT_UNIQUE;
    assert!(matches!(kind, ConsumerErrorKind::JetStream(error) if error.kind() == overlap));
    let mut workers = Vec::new();
    for _ in 0..4 {
        let consumer: PullConsumer =
            broker.jetstream().await.get_consumer_from_stream("worker", "ORDERS").await.unwrap();
        workers.push(consumer.stream().max_messages_per_batch(10).messages().await.unwrap());
    }
    store(&js, "orders.new", 0..500).await;
    let jobs = take(&mut select_all(workers), 500).await;
    assert_eq!(sorted(texts(&jobs)), numbers(0..500));
    for job in &jobs {
        job.ack().await.unwrap();
    }
    eventually("the queue is empty", async || state(&stream).await.messages == 0).await;
}

#[tokio::test]
async fn confirmed_work_survives_a_crash() {
    let (mut broker, js, stream) = start_orders(work_queue()).await;
    let consumer = create(&stream, pull::Config { ack_wait: ACK_WAIT, ..worker() }).await;
    let submit = async |job: String| {
        let message = PublishMessage::build().message_id(&job).payload(job.into());
        js.send_publish("orders.new", message).await.unwrap().await.unwrap()
    };
    for job in numbers(0..20) {
        submit(job).await;
    }
    for message in &pull(&consumer, 10).await[..5] {
        message.double_ack().await.unwrap();
    }
    broker.crash(&js.client()).await;

    let retry = submit("19".into()).await;
    assert_eq!((retry.sequence, retry.duplicate), (20, true));
    let mut left = BTreeSet::new();
    while left.len() < 15 {
        let messages = pull(&consumer, 1).await;
        left.insert(texts(&messages)[0].to_owned());
        messages[0].double_ack().await.unwrap();
    }
    assert_eq!(left, BTreeSet::from_iter(numbers(5..20)));
    assert_eq!(submit("20".into()).await.sequence, 21);
}
