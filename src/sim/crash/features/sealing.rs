//! Nothing that a direct get or a republish has shown is taken back, and a stream that was sealed stays as it was.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Broker, Crashed, Lives, Msg, Stored};

#[derive(Default)]
struct Model {
    /// Payloads by sequence.
    shown: BTreeMap<u64, Vec<u8>>,
    is_sealed: bool,
    sealed_with: Option<Vec<Stored>>,
    published: u32,
}

fn config(is_sealed: bool) -> Value {
    json!({
        "name": "S", "subjects": ["s.*"], "allow_direct": true, "sealed": is_sealed,
        "subject_transform": {"src": "s.*", "dest": "kept.{{wildcard(1)}}"},
        "republish": {"src": "kept.>", "dest": "out.>"},
    })
}

pub fn run(lives: &mut Lives) -> Result<(), Crashed> {
    let mut model = Model::default();
    while let Some(mut broker) = lives.next() {
        model.audit(&mut broker)?;
        broker.enable_faults();
        let republished = broker.subscribe("out.>");
        _ = model.work(&mut broker);
        while let Some(msg) = broker.take(republished) {
            model.see(&msg);
        }
        lives.end(broker);
    }
    Ok(())
}

impl Model {
    fn audit(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        broker.api("STREAM.CREATE.S", config(false))?;
        let mut messages = broker.messages("S")?;
        let is_intact = |seq: u64| broker.damaged.iter().all(|damaged| damaged.seq != seq);
        self.shown.retain(|&seq, _| is_intact(seq));
        messages.retain(|stored| is_intact(stored.seq));
        self.sealed_with.iter_mut().for_each(|sealed| sealed.retain(|stored| is_intact(stored.seq)));
        for (seq, payload) in &self.shown {
            let found = messages.iter().find(|stored| stored.seq == *seq);
            assert_eq!(found.map(|stored| &stored.payload), Some(payload), "message {seq} was taken back");
        }
        let is_sealed = broker.ok("STREAM.INFO.S", Value::Null)?["config"]["sealed"] == true;
        assert!(is_sealed || !self.is_sealed, "the seal was lost");
        self.is_sealed = is_sealed;
        if is_sealed {
            assert_eq!(*self.sealed_with.get_or_insert_with(|| messages.clone()), messages);
        }
        Ok(())
    }

    fn see(&mut self, msg: &Msg) {
        self.shown.insert(msg.header("Nats-Sequence").unwrap().parse().unwrap(), msg.payload.clone());
    }

    fn work(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        let (reply, _acks) = broker.inbox();
        for _ in 0..broker.rng.u8(..20) {
            self.published += 1;
            let subject = format!("s.{}", broker.rng.u8(..3));
            broker.publish(&subject, &reply, &[], self.published.to_string().as_bytes());
            let request = match broker.rng.u8(..40) {
                0 => {
                    let answer = broker.api("STREAM.UPDATE.S", config(true))?;
                    self.is_sealed |= answer["error"].is_null();
                    continue;
                }
                1..12 => json!({"seq": self.shown.len() + 1, "batch": 5}),
                12..24 => json!({"multi_last": ["kept.*"]}),
                _ => json!({"seq": 1, "batch": 1}),
            };
            let answers = broker.ask("$JS.API.DIRECT.GET.S", &[], request.to_string().as_bytes());
            while let Some(msg) = broker.next(answers, Duration::from_secs(1))?.filter(|msg| msg.status().is_none()) {
                self.see(&msg);
            }
        }
        Ok(())
    }
}
