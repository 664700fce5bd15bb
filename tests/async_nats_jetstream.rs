//! JetStream flows that applications run through async-nats, each against a broker process of its own.
//!
//! `SERVER_BIN` names another binary to test, such as nats-server.

#[path = "clients/rust/broker.rs"]
mod broker;
#[path = "clients/rust/buckets.rs"]
mod buckets;
#[path = "clients/rust/consumers.rs"]
mod consumers;
#[path = "clients/rust/process.rs"]
mod process;
#[path = "clients/rust/streams.rs"]
mod streams;

use std::ops::Range;

use async_nats::jetstream::Context;
use async_nats::jetstream::stream::{Config, State, Stream};

use broker::Broker;

/// Starts a broker with the stream ORDERS on `orders.>`, with the rest of its settings from `config`.
async fn start_orders(config: Config) -> (Broker, Context, Stream) {
    let broker = Broker::start().await;
    let js = broker.jetstream().await;
    let config = Config { name: "ORDERS".into(), subjects: vec!["orders.>".into()], ..config };
    let stream = js.create_stream(config).await.unwrap();
    (broker, js, stream)
}

/// Publishes without waiting in between, and returns the sequences.
async fn store(js: &Context, subject: &'static str, payloads: impl IntoIterator<Item = impl ToString>) -> Vec<u64> {
    let mut acks = Vec::new();
    for payload in payloads {
        acks.push(js.publish(subject, payload.to_string().into()).await.unwrap());
    }
    let mut sequences = Vec::new();
    for ack in acks {
        sequences.push(ack.await.unwrap().sequence);
    }
    sequences
}

async fn state(stream: &Stream) -> State {
    stream.get_info().await.unwrap().state
}

fn numbers(range: Range<u32>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}
