//! A counter holds the sum of its increments, each once, when a client sends them again under their ids after a crash.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;

use super::broker::RETRY_AFTER;
use super::{Broker, Crashed, Lives};

/// A full disk has space again within this many tries.
const TRIES_MAX: usize = 50;

struct Increment {
    subject: String,
    amount: i128,
    /// Its sequence, once that has been confirmed.
    seq: Option<u64>,
    /// The total in its ack. The ack of a duplicate has none.
    total: Option<String>,
}

/// Each increment has its index as its id.
#[derive(Default)]
struct Model {
    increments: Vec<Increment>,
}

pub fn run(lives: &mut Lives) -> Result<(), Crashed> {
    let mut model = Model::default();
    while let Some(mut broker) = lives.next() {
        let config = json!({"name": "S", "subjects": ["s.*"], "allow_msg_counter": true, "max_msgs_per_subject": 2});
        broker.ok("STREAM.CREATE.S", config)?;
        model.send_unconfirmed(&mut broker)?;
        model.audit(&mut broker)?;
        broker.enable_faults();
        _ = (0..4).try_for_each(|_| model.work(&mut broker));
        lives.end(broker);
    }
    Ok(())
}

impl Model {
    /// A counter that has lost a message to damage may have lost part of its total, so only the others are checked.
    fn audit(&self, broker: &mut Broker) -> Result<(), Crashed> {
        let by_seq: BTreeMap<_, _> = self.increments.iter().map(|it| (it.seq.expect("it was confirmed"), it)).collect();
        assert_eq!(by_seq.len(), self.increments.len(), "two increments have one sequence");
        let unused = by_seq.keys().last().map_or(0, |&last| last as usize - by_seq.len());
        assert!(unused <= broker.damaged.len(), "an increment was stored twice");
        let mut totals = BTreeMap::<_, i128>::new();
        for (seq, increment) in by_seq.into_iter().filter(|(_, it)| !broker.has_damage_on(&it.subject)) {
            let total = totals.entry(increment.subject.clone()).or_default();
            *total += increment.amount;
            assert!(increment.total.iter().all(|acked| *acked == total.to_string()), "the ack of {seq} was wrong");
        }
        let mut stored: BTreeMap<_, _> = broker.messages("S")?.into_iter().map(|it| (it.subject, it.payload)).collect();
        stored.retain(|subject, _| !broker.has_damage_on(subject));
        let body = |(subject, total)| (subject, format!(r#"{{"val":"{total}"}}"#).into_bytes());
        assert_eq!(stored, totals.into_iter().map(body).collect());
        Ok(())
    }

    fn work(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        let intact = (0..).map(|number| format!("s.{number}")).filter(|subject| !broker.has_damage_on(subject));
        let subjects: Vec<_> = intact.take(3).collect();
        for _ in 0..broker.rng.u8(..6) {
            let subject = subjects[broker.rng.usize(..subjects.len())].clone();
            self.increments.push(Increment { subject, amount: broker.rng.i64(..).into(), seq: None, total: None });
        }
        self.send_unconfirmed(broker)
    }

    fn send_unconfirmed(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        let (reply, acks) = broker.inbox();
        for _ in 0..TRIES_MAX {
            let unconfirmed: Vec<_> =
                self.increments.iter_mut().enumerate().filter(|(_, it)| it.seq.is_none()).collect();
            for (id, increment) in &unconfirmed {
                let headers = [("Nats-Msg-Id", &*id.to_string()), ("Nats-Incr", &*increment.amount.to_string())];
                broker.publish(&increment.subject, &reply, &headers, b"");
            }
            for (_, increment) in unconfirmed {
                let msg = broker.next(acks, Duration::from_secs(60))?.expect("every increment is answered");
                // The increment that finds a total damaged is refused.
                let is_refused = msg.is_out_of_space() || msg.is_error() && broker.has_damage_on(&increment.subject);
                if !is_refused {
                    let ack = msg.json();
                    assert!(ack["duplicate"] == true || ack["val"].is_string(), "{ack}");
                    increment.seq = ack["seq"].as_u64();
                    increment.total = ack["val"].as_str().filter(|_| ack["duplicate"] != true).map(String::from);
                }
            }
            if self.increments.iter().all(|increment| increment.seq.is_some()) {
                return Ok(());
            }
            broker.pass(RETRY_AFTER)?;
        }
        panic!("increments are still refused");
    }
}
