//! A snapshot is its stream at the moment of the request, however that changes meanwhile. A restored stream is whole or
//! absent after any crash, and whole once its restore was confirmed.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Broker, Crashed, Lives, Stored};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);
const POSITIONS: [&str; 3] = ["/delivered/stream_seq", "/ack_floor/stream_seq", "/num_ack_pending"];

/// What a restore must bring back.
#[derive(Debug, PartialEq)]
struct Contents {
    messages: Vec<Stored>,
    last_seq: Value,
    consumer: Vec<Value>,
}

impl Contents {
    /// Leaves out a damaged message, and the consumer's positions, which may depend on it.
    fn without(mut self, damaged_seq: Option<u64>) -> Self {
        if let Some(seq) = damaged_seq {
            self.messages.retain(|stored| stored.seq != seq);
            self.consumer.clear();
        }
        self
    }
}

struct Backup {
    config: Value,
    archive: Vec<u8>,
    contents: Contents,
}

#[derive(Default)]
struct Model {
    backup: Option<Backup>,
    /// What `R` must hold if it is there, and whether it must be there.
    restored: Option<(Contents, bool)>,
    published: u32,
    /// How many messages had been damaged at the last audit, which deleted `R`.
    damaged_before: usize,
}

pub fn run(lives: &mut Lives) -> Result<(), Crashed> {
    let mut model = Model::default();
    while let Some(mut broker) = lives.next() {
        model.audit(&mut broker)?;
        if model.backup.is_none() || broker.rng.u8(..3) == 0 {
            model.back_up(&mut broker)?;
        }
        broker.enable_faults();
        _ = model.restore(&mut broker);
        lives.end(broker);
    }
    Ok(())
}

fn contents(broker: &mut Broker, stream: &str) -> Result<Contents, Crashed> {
    let last_seq = broker.ok(&format!("STREAM.INFO.{stream}"), Value::Null)?["state"]["last_seq"].clone();
    let info = broker.ok(&format!("CONSUMER.INFO.{stream}.C"), Value::Null)?;
    let consumer = POSITIONS.iter().map(|path| info.pointer(path).unwrap().clone()).collect();
    Ok(Contents { messages: broker.messages(stream)?, last_seq, consumer })
}

impl Model {
    fn audit(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        let is_there = broker.api("STREAM.INFO.R", Value::Null)?.get("error").is_none();
        let damaged_before = std::mem::replace(&mut self.damaged_before, broker.damaged.len());
        let damaged_seq = broker.damaged.get(damaged_before).map(|damaged| damaged.seq);
        match self.restored.take() {
            Some((expected, _)) if is_there => {
                assert_eq!(contents(broker, "R")?.without(damaged_seq), expected.without(damaged_seq))
            }
            Some((_, is_confirmed)) => assert!(!is_confirmed, "a restore that was confirmed is gone"),
            None => assert!(!is_there, "a damaged archive left a stream"),
        }
        broker.api("STREAM.DELETE.R", Value::Null).map(|_| ())
    }

    fn publish(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        self.published += 1;
        let (subject, len) = (format!("s.{}", broker.rng.u8(..6)), 1 << broker.rng.u8(..14));
        let payload: Vec<_> = std::iter::repeat_with(|| broker.rng.u8(..)).take(len).collect();
        broker.request(&subject, &[("Nats-Msg-Id", &self.published.to_string())], &payload).map(|_| ())
    }

    fn back_up(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        let storage = if broker.rng.u8(..4) == 0 { "memory" } else { "file" };
        broker.api("STREAM.DELETE.S", Value::Null)?;
        broker.ok(
            "STREAM.CREATE.S",
            json!({"name": "S", "subjects": ["s.*"], "storage": storage, "max_msgs_per_subject": 6}),
        )?;
        let consumer = json!({"durable_name": "C", "ack_policy": "explicit", "ack_wait": 1_000_000_000_000_000_i64});
        broker.ok("CONSUMER.CREATE.S.C", json!({"stream_name": "S", "config": consumer}))?;
        for _ in 0..broker.rng.u8(1..60) {
            self.publish(broker)?;
        }
        let deliveries = broker.ask("$JS.API.CONSUMER.MSG.NEXT.S.C", &[], br#"{"batch":5,"no_wait":true}"#);
        for _ in 0..5 {
            let msg = broker.next(deliveries, ANSWER_TIMEOUT)?.expect("a pull is answered");
            if msg.status().is_some() {
                break;
            } else if broker.rng.bool() {
                broker.request(&msg.reply, &[], b"")?;
            }
        }
        let contents = contents(broker, "S")?;
        let request = json!({"deliver_subject": "backup", "chunk_size": 4096, "window_size": 8192});
        let mut config = broker.ok("STREAM.SNAPSHOT.S", request)?["config"].clone();
        // Nothing is read before somebody subscribes, so by then the stream has let go of all that the snapshot needs.
        for _ in 0..broker.rng.u8(..8) {
            self.publish(broker)?;
        }
        broker.ok("STREAM.PURGE.S", Value::Null)?;
        broker.pass(Duration::from_millis(1500))?;
        let (chunks, mut archive) = (broker.subscribe("backup"), Vec::new());
        loop {
            let msg = broker.next(chunks, ANSWER_TIMEOUT)?.expect("a chunk comes");
            assert!(matches!(msg.status(), None | Some(204)), "{}", msg.headers);
            if msg.payload.is_empty() {
                break;
            } else if !msg.reply.is_empty() {
                broker.publish(&msg.reply, "", &[], b"");
            }
            archive.extend(msg.payload);
        }
        (config["name"], config["subjects"], config["storage"]) = (json!("R"), json!(["r.*"]), json!("file"));
        self.backup = Some(Backup { config, archive, contents });
        Ok(())
    }

    fn restore(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        let Backup { config, archive, contents: Contents { messages, last_seq, consumer } } =
            self.backup.as_ref().unwrap();
        let (mut archive, at) = (archive.clone(), broker.rng.usize(..archive.len()));
        if broker.rng.u8(..4) == 0 {
            archive.truncate(at);
        } else {
            let expected =
                Contents { messages: messages.clone(), last_seq: last_seq.clone(), consumer: consumer.clone() };
            self.restored = Some((expected, false));
        }
        let begun = broker.ok("STREAM.RESTORE.R", json!({"config": config}))?;
        let target = begun["deliver_subject"].as_str().unwrap();
        for chunk in archive.chunks(broker.rng.usize(2000..40_000)) {
            let answer = broker.request_once(target, &[], chunk)?;
            if answer.is_out_of_space() {
                return Ok(());
            }
            assert_eq!(String::from_utf8_lossy(&answer.payload), "");
            if broker.rng.u8(..8) == 0 {
                broker.pass(Duration::from_millis(1200))?;
            }
        }
        let answer = broker.request_once(target, &[], b"")?;
        if answer.is_out_of_space() {
            return Ok(());
        }
        let outcome = answer.json();
        assert_eq!(outcome.get("error").is_none(), self.restored.is_some(), "{outcome}");
        self.restored.iter_mut().for_each(|(_, is_confirmed)| *is_confirmed = true);
        Ok(())
    }
}
