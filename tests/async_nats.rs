//! Flows that applications run through async-nats, each against a broker process of its own.

#[path = "clients/rust/process.rs"]
mod process;

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpStream};
use std::process::Child;
use std::time::{Duration, Instant};

use async_nats::client::PublishErrorKind;
use async_nats::{Client, ConnectOptions, Event, HeaderMap, Message, RequestErrorKind, Subscriber};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::process::{command, reserve_address};

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(20);

struct Broker {
    address: SocketAddr,
    process: Child,
}

impl Broker {
    fn start() -> Self {
        Self::start_at(reserve_address())
    }

    fn start_at(address: SocketAddr) -> Self {
        let process = command(address).spawn().expect("the broker's binary runs");
        let mut broker = Self { address, process };
        let deadline = Instant::now() + PATIENCE;
        while TcpStream::connect(address).is_err() {
            assert_eq!(broker.process.try_wait().unwrap(), None, "the broker exited");
            assert!(Instant::now() < deadline, "the broker never listened");
            std::thread::sleep(Duration::from_millis(10));
        }
        broker
    }

    fn restart(self) -> Self {
        let address = self.address;
        drop(self);
        Self::start_at(address)
    }

    async fn client(&self) -> Client {
        self.client_with(ConnectOptions::new()).await
    }

    async fn client_with(&self, options: ConnectOptions) -> Client {
        options.connect(self.address.to_string()).await.unwrap()
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Waits until the broker has carried out all that `client` sent.
///
/// `Client::flush` only empties the client's own buffer, so this makes a round trip instead.
async fn settle(client: &Client) {
    let error = client.request("nobody.home", "".into()).await.unwrap_err();
    assert_eq!(error.kind(), RequestErrorKind::NoResponders);
}

async fn subscribe(client: &Client, subject: &'static str) -> Subscriber {
    let subscriber = client.subscribe(subject).await.unwrap();
    settle(client).await;
    subscriber
}

async fn join_queue(client: &Client, subject: &'static str) -> Subscriber {
    let subscriber = client.queue_subscribe(subject, "workers".into()).await.unwrap();
    settle(client).await;
    subscriber
}

async fn next(subscriber: &mut Subscriber) -> Message {
    timeout(PATIENCE, subscriber.next()).await.unwrap().unwrap()
}

async fn publish_numbers(client: &Client, subject: &'static str, numbers: std::ops::Range<u32>) {
    for number in numbers {
        client.publish(subject, number.to_string().into()).await.unwrap();
    }
}

fn number(message: Message) -> u32 {
    str::from_utf8(&message.payload).unwrap().parse().unwrap()
}

/// Answers each request on `subject` with `prefix` and the request's payload.
async fn serve(client: Client, subject: &'static str, prefix: String) {
    let mut requests = subscribe(&client, subject).await;
    tokio::spawn(async move {
        while let Some(request) = requests.next().await {
            let answer = [prefix.as_bytes(), &request.payload].concat();
            client.publish(request.reply.unwrap(), answer.into()).await.unwrap();
        }
    });
}

#[tokio::test]
async fn wildcards_select_subjects() {
    let broker = Broker::start();
    let (publisher, listener) = (broker.client().await, broker.client().await);
    let mut star = subscribe(&listener, "orders.*").await;
    let mut tail = subscribe(&listener, "orders.>").await;
    for subject in ["orders", "orders.new", "orders.eu.new", "other.new", "orders.end"] {
        publisher.publish(subject, "".into()).await.unwrap();
    }
    for subject in ["orders.new", "orders.end"] {
        assert_eq!(next(&mut star).await.subject.as_str(), subject);
    }
    for subject in ["orders.new", "orders.eu.new", "orders.end"] {
        assert_eq!(next(&mut tail).await.subject.as_str(), subject);
    }
}

#[tokio::test]
async fn headers_arrive_with_their_repeats() {
    let broker = Broker::start();
    let (publisher, listener) = (broker.client().await, broker.client().await);
    let mut subscriber = subscribe(&listener, "a").await;
    let mut headers = HeaderMap::new();
    headers.append("Trace-Id", "7");
    headers.append("Via", "one");
    headers.append("Via", "two");
    publisher.publish_with_headers("a", headers.clone(), "body".into()).await.unwrap();
    let message = next(&mut subscriber).await;
    assert_eq!((message.headers, message.payload), (Some(headers), "body".into()));
}

#[tokio::test]
async fn concurrent_requests_get_their_own_answers() {
    let broker = Broker::start();
    serve(broker.client().await, "greet", "hello ".into()).await;
    let client = broker.client().await;
    let requests: Vec<_> = (0..200)
        .map(|number| {
            let client = client.clone();
            tokio::spawn(async move { client.request("greet", format!("{number}").into()).await })
        })
        .collect();
    for (number, request) in requests.into_iter().enumerate() {
        assert_eq!(request.await.unwrap().unwrap().payload, format!("hello {number}"));
    }
}

#[tokio::test]
async fn a_request_fails_at_once_when_the_last_responder_has_left() {
    let broker = Broker::start();
    let (requester, responder) = (broker.client().await, broker.client().await);
    subscribe(&responder, "help").await.unsubscribe().await.unwrap();
    settle(&responder).await;
    let error = requester.request("help", "".into()).await.unwrap_err();
    assert_eq!(error.kind(), RequestErrorKind::NoResponders);
}

#[tokio::test]
async fn a_scattered_request_gathers_every_answer() {
    let broker = Broker::start();
    for index in 0..5 {
        serve(broker.client().await, "census", index.to_string()).await;
    }
    let client = broker.client().await;
    let inbox = client.new_inbox();
    let mut answers = client.subscribe(inbox.clone()).await.unwrap();
    client.publish_with_reply("census", inbox, "".into()).await.unwrap();
    let mut gathered = BTreeSet::new();
    for _ in 0..5 {
        gathered.insert(number(next(&mut answers).await));
    }
    assert_eq!(gathered, (0..5).collect());
}

#[tokio::test]
async fn a_queue_group_shares_the_work() {
    let broker = Broker::start();
    let mut members = Vec::new();
    for _ in 0..4 {
        let client = broker.client().await;
        members.push((join_queue(&client, "jobs").await, subscribe(&client, "end").await));
    }
    let publisher = broker.client().await;
    publish_numbers(&publisher, "jobs", 0..1000).await;
    publisher.publish("end", "".into()).await.unwrap();
    let mut done = Vec::new();
    for (jobs, end) in &mut members {
        next(end).await;
        let before = done.len();
        while let Some(Some(job)) = tokio::task::unconstrained(jobs.next()).now_or_never() {
            done.push(number(job));
        }
        assert!(done.len() > before, "a member got no work");
    }
    done.sort_unstable();
    assert_eq!(done, Vec::from_iter(0..1000));
}

#[tokio::test]
async fn auto_unsubscribe_ends_the_subscription_at_the_broker() {
    let broker = Broker::start();
    let (publisher, listener) = (broker.client().await, broker.client().await);
    let mut subscriber = subscribe(&listener, "a").await;
    subscriber.unsubscribe_after(3).await.unwrap();
    settle(&listener).await;
    publish_numbers(&publisher, "a", 0..10).await;
    let numbers = timeout(PATIENCE, subscriber.map(number).collect::<Vec<_>>()).await;
    assert_eq!(numbers.unwrap(), [0, 1, 2]);
    settle(&listener).await;
    let error = publisher.request("a", "".into()).await.unwrap_err();
    assert_eq!(error.kind(), RequestErrorKind::NoResponders);
}

/// `Subscriber::drain` stops listening without waiting for the broker, so it can drop messages that
/// are on their way. The publisher therefore rests during the drain, with a backlog still unread.
#[tokio::test]
async fn a_worker_that_drains_finishes_its_backlog_and_leaves_the_rest() {
    let broker = Broker::start();
    let (leaver, stayer) = (broker.client().await, broker.client().await);
    let mut leaving = join_queue(&leaver, "jobs").await;
    let staying = join_queue(&stayer, "jobs").await;
    let mut halfway = subscribe(&leaver, "halfway").await;
    let publisher = broker.client().await;
    publish_numbers(&publisher, "jobs", 0..5000).await;
    publisher.publish("halfway", "".into()).await.unwrap();
    next(&mut halfway).await;
    leaving.drain().await.unwrap();
    settle(&leaver).await;
    publish_numbers(&publisher, "jobs", 5000..10_000).await;

    let mut done: Vec<_> = timeout(PATIENCE, leaving.map(number).collect()).await.unwrap();
    assert!(done.last().is_some_and(|&last| last < 5000));
    let rest = staying.take(10_000 - done.len()).map(number).collect::<Vec<_>>();
    done.extend(timeout(PATIENCE, rest).await.unwrap());
    done.sort_unstable();
    assert_eq!(done, Vec::from_iter(0..10_000));
}

#[tokio::test]
async fn payloads_may_reach_the_advertised_maximum() {
    let broker = Broker::start();
    let (publisher, listener) = (broker.client().await, broker.client().await);
    let mut subscriber = subscribe(&listener, "a").await;
    let bytes_max = publisher.server_info().max_payload;
    assert_eq!(bytes_max, 1 << 20);
    let error = publisher.publish("a", vec![0; bytes_max + 1].into()).await.unwrap_err();
    assert_eq!(error.kind(), PublishErrorKind::MaxPayloadExceeded);
    let payload: Vec<u8> = (0..=250).cycle().take(bytes_max).collect();
    publisher.publish("a", payload.clone().into()).await.unwrap();
    publisher.flush().await.unwrap();
    assert!(next(&mut subscriber).await.payload == payload);
}

#[tokio::test]
async fn a_subscription_outlives_a_restart_of_the_broker() {
    let broker = Broker::start();
    let (sender, mut events) = mpsc::unbounded_channel();
    let options = ConnectOptions::new().event_callback(move |event| {
        let _ = sender.send(event);
        async {}
    });
    let listener = broker.client_with(options).await;
    let mut subscriber = subscribe(&listener, "a").await;
    let first_id = listener.server_info().server_id;

    let broker = broker.restart();
    for awaited in [Event::Disconnected, Event::Connected] {
        while timeout(PATIENCE, events.recv()).await.unwrap().unwrap() != awaited {}
    }
    settle(&listener).await;
    assert_ne!(listener.server_info().server_id, first_id);
    let publisher = broker.client().await;
    publisher.publish("a", "again".into()).await.unwrap();
    assert_eq!(next(&mut subscriber).await.payload, "again");
}

#[tokio::test]
async fn no_echo_hides_only_a_clients_own_messages() {
    let broker = Broker::start();
    let quiet = broker.client_with(ConnectOptions::new().no_echo()).await;
    let other = broker.client().await;
    let mut own = subscribe(&quiet, "room").await;
    let mut others = subscribe(&other, "room").await;
    quiet.publish("room", "mine".into()).await.unwrap();
    assert_eq!(next(&mut others).await.payload, "mine");
    other.publish("room", "theirs".into()).await.unwrap();
    assert_eq!(next(&mut own).await.payload, "theirs");
}
