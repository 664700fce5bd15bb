//! A message that no worker has acknowledged is always in its stream or among the dead letters, and there only once.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::{Value, json};

use super::msg::header;
use super::{Broker, Crashed, Lives};

#[derive(Default)]
struct Model {
    /// Those that were stored, and for which no ack has been sent.
    unhandled: BTreeSet<u64>,
    /// Those whose end has been confirmed.
    terminated: BTreeSet<u64>,
    has_dead_stream: bool,
}

pub fn run(lives: &mut Lives) -> Result<(), Crashed> {
    let (mut model, retention) = (Model::default(), ["interest", "workqueue"][lives.rng.usize(..2)]);
    while let Some(mut broker) = lives.next() {
        broker.ok("STREAM.CREATE.S", json!({"name": "S", "subjects": ["s"], "retention": retention}))?;
        let config = json!({
            "durable_name": "C", "ack_policy": "explicit", "ack_wait": 300_000_000, "max_deliver": 2,
            "metadata": {"corelay.dead_letter_subject": "dead"},
        });
        broker.ok("CONSUMER.CREATE.S.C", json!({"stream_name": "S", "config": config}))?;
        model.audit(&mut broker)?;
        if broker.rng.bool() || broker.is_last {
            model.open_dead_stream(&mut broker)?;
        }
        broker.enable_faults();
        _ = model.work(&mut broker);
        if broker.is_last {
            broker.ask("$JS.API.CONSUMER.MSG.NEXT.S.C", &[], b"100000");
            broker.pass(Duration::from_secs(40))?;
            assert_eq!(broker.messages("S")?, []);
            model.audit(&mut broker)?;
        }
        lives.end(broker);
    }
    Ok(())
}

impl Model {
    /// Until the last life, it may refuse letters.
    fn open_dead_stream(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        let max_msgs = if broker.is_last || broker.rng.bool() { -1 } else { broker.messages("S")?.len() as i64 };
        let endpoint = if self.has_dead_stream { "STREAM.UPDATE.DEAD" } else { "STREAM.CREATE.DEAD" };
        let held = if self.has_dead_stream { broker.messages("DEAD")?.len() as i64 } else { 0 };
        let config = json!({
            "name": "DEAD", "subjects": ["dead"], "discard": "new", "duplicate_window": 3_600_000_000_000_i64,
            // A limit below what it holds would remove letters, and those of `S` may still come.
            "max_msgs": if max_msgs < 0 { -1 } else { held + max_msgs + 1 },
        });
        self.has_dead_stream = true;
        broker.ok(endpoint, config).map(drop)
    }

    fn audit(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        // Letters move meanwhile, and only this way.
        let waiting: BTreeSet<_> = broker.messages("S")?.iter().map(|stored| stored.seq).collect();
        let mut dead = BTreeSet::new();
        for letter in if self.has_dead_stream { broker.messages("DEAD")? } else { Vec::new() } {
            let seq: u64 = letter.header("Corelay-Dead-Letter-Sequence").unwrap().parse().unwrap();
            assert!(dead.insert(seq), "message {seq} is a dead letter twice");
            assert_eq!(letter.payload, b"job");
        }
        for damaged in &broker.damaged {
            let of_letter = header(&damaged.headers, "Corelay-Dead-Letter-Sequence");
            self.unhandled.remove(&of_letter.map_or(damaged.seq, |seq| seq.parse().unwrap()));
        }
        for seq in &self.unhandled {
            assert!(waiting.contains(seq) || dead.contains(seq), "message {seq} is lost");
        }
        Ok(())
    }

    fn handle_one(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        let msg = broker.request("$JS.API.CONSUMER.MSG.NEXT.S.C", &[], br#"{"expires":5000000}"#)?;
        let Some(seq) = msg.reply.split('.').nth(5).map(|seq| seq.parse().unwrap()) else { return Ok(()) };
        assert!(!self.terminated.contains(&seq), "message {seq} has come back");
        match broker.rng.u8(..6) {
            0 => {
                self.unhandled.remove(&seq);
                broker.publish(&msg.reply, "", &[], b"+ACK");
            }
            1 => {
                broker.request(&msg.reply, &[], b"+TERM why")?;
                self.terminated.insert(seq);
            }
            2 => broker.publish(&msg.reply, "", &[], b"+TERM"),
            3 | 4 => broker.publish(&msg.reply, "", &[], b"-NAK"),
            _ => {}
        }
        Ok(())
    }

    fn work(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        for _ in 0..broker.rng.u8(..40) {
            match broker.rng.u8(..20) {
                0..7 => _ = self.unhandled.insert(broker.request("s", &[], b"job")?.json()["seq"].as_u64().unwrap()),
                7..18 => self.handle_one(broker)?,
                // An update has an interest stream look for messages that nobody needs.
                18 => {
                    let config = broker.ok("STREAM.INFO.S", Value::Null)?["config"].take();
                    broker.ok("STREAM.UPDATE.S", config)?;
                }
                _ => broker.pass(Duration::from_millis(400))?,
            }
        }
        Ok(())
    }
}
