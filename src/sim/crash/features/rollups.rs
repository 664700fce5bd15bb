//! After any crash a stream holds just what some first part of its publishes leaves: a rollup is whole or absent, however
//! many turns it takes. That part includes every message that was acknowledged or republished.
//!
//! Each publish expects the one before it, so once a full disk has refused one, the rest of that life's are refused too.

use std::time::Duration;

use serde_json::json;

use super::broker::Sub;
use super::{Broker, Crashed, Lives};
use crate::subject::matches_naively;

/// More than one slice can remove.
const BULK: usize = 1200;
/// A longer stream is compared by its totals.
const READ_MAX: usize = 60;

#[derive(Default)]
struct Model {
    /// The subject and `Nats-Rollup` of each sequence, as far as it was sent.
    sent: Vec<(String, Option<&'static str>)>,
    shown: usize,
    has_sent_bulk: bool,
}

pub fn run(lives: &mut Lives) -> Result<(), Crashed> {
    let mut model = Model::default();
    while let Some(mut broker) = lives.next() {
        model.audit(&mut broker)?;
        let ((reply, acks), copies) = (broker.inbox(), broker.subscribe("out.>"));
        broker.enable_faults();
        _ = model.work(&mut broker, &reply);
        model.receive(&mut broker, acks, copies);
        lives.end(broker);
    }
    Ok(())
}

impl Model {
    fn audit(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        let republish = json!({"src": "s.*", "dest": "out.$1", "headers_only": true});
        let config = json!({"name": "S", "subjects": ["s.>"], "allow_rollup_hdrs": true, "republish": republish});
        let state = broker.ok("STREAM.CREATE.S", config)?["state"].take();
        let last = state["last_seq"].as_u64().unwrap() as usize;
        assert!((self.shown..=self.sent.len()).contains(&last), "{} were shown, and {last} are left", self.shown);
        self.sent.truncate(last);
        let mut expected: Vec<(u64, &str)> = Vec::new();
        for ((subject, rollup), seq) in self.sent.iter().zip(1..) {
            let is_replaced = |other: &str| matches_naively(subject.as_bytes(), other.as_bytes());
            rollup.inspect(|&rollup| expected.retain(|(_, other)| rollup == "sub" && !is_replaced(other)));
            expected.push((seq, subject));
        }
        let count_max = expected.len();
        expected.retain(|(seq, subject)| !broker.is_damaged(*seq, subject));
        let count = state["messages"].as_u64().unwrap() as usize;
        assert!((expected.len()..=count_max).contains(&count), "there are {count} messages, not {}", expected.len());
        if expected.len() <= READ_MAX {
            let mut messages = broker.messages("S")?;
            messages.retain(|stored| !broker.is_damaged(stored.seq, &stored.subject));
            assert_eq!(messages.iter().map(|it| (it.seq, &*it.subject)).collect::<Vec<_>>(), expected);
        }
        Ok(())
    }

    fn send(&mut self, broker: &mut Broker, reply: &str, subject: &str, rollup: Option<&'static str>, len: usize) {
        let last_seq = self.sent.len().to_string();
        let mut headers = vec![("Nats-Expected-Last-Sequence", &*last_seq)];
        headers.extend(rollup.map(|value| ("Nats-Rollup", value)));
        broker.publish(subject, reply, &headers, &vec![b'x'; len]);
        self.sent.push((subject.into(), rollup));
    }

    fn work(&mut self, broker: &mut Broker, reply: &str) -> Result<(), Crashed> {
        if broker.rng.u8(..4) == 0 && !std::mem::replace(&mut self.has_sent_bulk, true) {
            (0..BULK).for_each(|_| self.send(broker, "", "s.in.bulk", None, 0));
            let rollups = [("s.in.bulk", "sub"), ("s.in.bulk", "all"), ("s.*.bulk", "sub")];
            let (subject, rollup) = broker.rng.choice(rollups).unwrap();
            self.send(broker, reply, subject, Some(rollup), 0);
        }
        for _ in 0..broker.rng.u8(..25) {
            let subject = format!("s.{}", broker.rng.choice(["0", "1", "2", "3", "*"]).unwrap());
            let rollup = [Some("all"), Some("sub"), Some("sub"), Some("sub")].get(broker.rng.usize(..12)).copied();
            let (len, steps) = ([3, 3, 3, 20_000][broker.rng.usize(..4)], broker.rng.usize(..8));
            self.send(broker, reply, &subject, rollup.flatten(), len);
            broker.step_times(steps)?;
        }
        let pause = Duration::from_millis(broker.rng.choice([0, 5, 1500]).unwrap());
        broker.pass(pause)
    }

    fn receive(&mut self, broker: &mut Broker, acks: Sub, copies: Sub) {
        while let Some(ack) = broker.take(acks) {
            let json = ack.json();
            assert!(!ack.is_error() || broker.faults.has_been_full(), "{json}");
            self.shown = self.shown.max(json["seq"].as_u64().unwrap() as usize);
        }
        while let Some(copy) = broker.take(copies) {
            let seq: usize = copy.header("Nats-Sequence").unwrap().parse().unwrap();
            assert_eq!(copy.header("Nats-Subject"), Some(&*self.sent[seq - 1].0));
            self.shown = self.shown.max(seq);
        }
    }
}
