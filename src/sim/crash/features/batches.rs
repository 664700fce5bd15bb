//! An atomic batch is there whole and side by side, or not at all, to readers and after any crash. What an ack of either
//! kind of batch has confirmed stays.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;

use super::broker::Sub;
use super::{Broker, Crashed, Lives};

/// Each payload is the batch's id, the message's place in it and the batch's length, and then padding.
fn read(payload: &[u8]) -> (String, u64, u64) {
    let mut words = str::from_utf8(payload).unwrap().split(' ');
    let mut next = || words.next().unwrap();
    (next().into(), next().parse().unwrap(), next().parse().unwrap())
}

#[derive(Default)]
struct Model {
    begun: u32,
    /// Batches, and how many of their messages are confirmed.
    confirmed: Vec<(String, u64)>,
    /// Atomic batches that were never committed, that fail a check, or that found the disk full.
    must_fail: Vec<String>,
    /// The last audit purged the messages up to here.
    purged_until: u64,
}

pub fn run(lives: &mut Lives) -> Result<(), Crashed> {
    let mut model = Model::default();
    while let Some(mut broker) = lives.next() {
        model.audit(&mut broker)?;
        broker.enable_faults();
        // Only a crash within an append can tear a batch.
        broker.machine.crash_chances = if broker.is_last { (0.0, 0.0) } else { (0.4, 0.02) };
        _ = model.work(&mut broker);
        lives.end(broker);
    }
    Ok(())
}

impl Model {
    fn audit(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        let config = json!({
            "name": "S", "subjects": ["s.*"], "allow_direct": true, "allow_atomic": true, "allow_batched": true,
        });
        let last_seq = broker.ok("STREAM.CREATE.S", config)?["state"]["last_seq"].as_u64().unwrap();
        let mut by_seq: BTreeMap<_, _> = broker.messages("S")?.iter().map(|it| (it.seq, read(&it.payload))).collect();
        // Damage costs a batch only the message that it hit.
        for damaged in broker.damaged.iter().filter(|damaged| damaged.seq > self.purged_until) {
            by_seq.entry(damaged.seq).or_insert_with(|| read(&damaged.payload));
        }
        let messages: Vec<_> = by_seq.into_values().collect();
        for run in messages.chunk_by(|one, next| one.0 == next.0).filter(|run| run[0].0.starts_with("atomic")) {
            let (id, _, len) = &run[0];
            assert!(run.iter().map(|it| it.1).eq(1..=*len), "{id} has {} of its {len} messages", run.len());
            assert!(!self.must_fail.contains(id), "{id} should not be there");
        }
        for (id, count) in self.confirmed.drain(..) {
            let places = messages.iter().filter(|it| it.0 == id).map(|it| it.1);
            assert!(places.take(count as usize).eq(1..=count), "{id} has lost some of its {count} messages");
        }
        self.must_fail.clear();
        self.purged_until = last_seq;
        broker.ok("STREAM.PURGE.S", json!(null)).map(drop)
    }

    fn work(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        let (publisher, reader) = (broker.client.unwrap(), broker.connect(""));
        for _ in 0..broker.rng.u8(1..6) {
            broker.client = Some(publisher);
            self.begun += 1;
            let is_atomic = broker.rng.u8(..4) > 0;
            let answers = if is_atomic { self.send_atomic(broker) } else { self.send_fast(broker) };
            broker.client = Some(reader);
            let looks = (0..3).map(|_| {
                let steps = broker.rng.usize(..12);
                broker.step_times(steps)?;
                broker.request("$JS.API.DIRECT.GET.S", &[], br#"{"last_by_subj":"s.*"}"#)
            });
            let looks: Result<Vec<_>, _> = looks.collect();
            for (id, place, len) in
                looks.iter().flatten().filter(|it| it.status().is_none()).map(|it| read(&it.payload))
            {
                assert!(place == len || id.starts_with("fast"), "a get saw {place} of the {len} messages of {id}");
                self.confirmed.push((id, place));
            }
            let outcome = broker.pass(Duration::from_millis(20));
            let id = format!("{}{}", if is_atomic { "atomic" } else { "fast" }, self.begun);
            let mut is_refused = false;
            while let Some(msg) = broker.take(answers) {
                let answer = msg.json();
                is_refused |= msg.is_out_of_space();
                self.must_fail.extend((is_refused && is_atomic).then(|| id.clone()));
                assert!(is_refused || msg.is_error() == self.must_fail.contains(&id), "{answer}");
                let count = if answer["type"] == "ack" { &answer["seq"] } else { &answer["count"] };
                self.confirmed.extend(count.as_u64().map(|count| (id.clone(), count)));
            }
            outcome?;
        }
        Ok(())
    }

    /// Some have more than one turn can store, or than a segment has room for.
    fn payloads(id: &str, broker: &mut Broker) -> Vec<String> {
        let (len_max, padding_max) = [(4, 100), (8, 1500), (8, 1500), (12, 20_000), (80, 6000)][broker.rng.usize(..5)];
        let len = broker.rng.usize(1..len_max);
        (1..=len).map(|place| format!("{id} {place} {len} {}", ".".repeat(broker.rng.usize(..padding_max)))).collect()
    }

    fn send_atomic(&mut self, broker: &mut Broker) -> Sub {
        let (id, (reply, answers)) = (format!("atomic{}", self.begun), broker.inbox());
        let (mut payloads, roll) = (Self::payloads(&id, broker), broker.rng.u8(..10));
        payloads.extend((roll < 3).then(String::new));
        let ending: &[_] = match roll {
            0..3 => &[("Nats-Batch-Commit", "eob")],
            3 => &[],
            4 => &[("Nats-Batch-Commit", "1"), ("Nats-Expected-Stream", "T")],
            _ => &[("Nats-Batch-Commit", "1")],
        };
        for (place, payload) in (1..).zip(&payloads) {
            let ending = if place == payloads.len() { ending } else { &[] };
            let (place, reply) = (place.to_string(), if ending.is_empty() { "" } else { &reply });
            let headers = [&[("Nats-Batch-Id", id.as_str()), ("Nats-Batch-Sequence", &place)], ending].concat();
            broker.publish("s.a", reply, &headers, payload.as_bytes());
        }
        self.must_fail.extend(matches!(roll, 3 | 4).then_some(id));
        answers
    }

    fn send_fast(&mut self, broker: &mut Broker) -> Sub {
        let id = format!("fast{}", self.begun);
        let (answers, payloads) = (broker.subscribe(&format!("_FAST.{id}.>")), Self::payloads(&id, broker));
        for (place, payload) in (1..).zip(&payloads) {
            let operation = if place == payloads.len() { 2 } else { u8::from(place > 1) };
            broker.publish("s.b", &format!("_FAST.{id}.2.fail.{place}.{operation}.$FI"), &[], payload.as_bytes());
        }
        answers
    }
}
