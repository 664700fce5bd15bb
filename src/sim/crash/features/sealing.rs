//! Nothing that a direct get or a republish has shown is taken back, and a stream that was sealed stays as it was.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;

use super::{Broker, Crashed, Lives, Msg, Stored};

#[derive(Default)]
struct Model {
    /// Payloads by sequence.
    shown: BTreeMap<u64, Vec<u8>>,
    sealed_with: Option<Vec<Stored>>,
    published: u32,
}

pub fn run(lives: &mut Lives) -> Result<(), Crashed> {
    let mut model = Model::default();
    while let Some(mut broker) = lives.next() {
        model.audit(&mut broker)?;
        broker.endanger();
        _ = model.work(&mut broker);
        lives.end(broker);
    }
    Ok(())
}

impl Model {
    fn audit(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        let config = json!({"name": "S", "subjects": ["s.*"], "allow_direct": true});
        broker.api("STREAM.CREATE.S", config)?;
        let messages = broker.messages("S")?;
        for (seq, payload) in &self.shown {
            let found = messages.iter().find(|stored| stored.seq == *seq);
            assert_eq!(found.map(|stored| &stored.payload), Some(payload), "message {seq} was taken back");
        }
        self.sealed_with.iter().for_each(|sealed| assert_eq!(*sealed, messages));
        Ok(())
    }

    fn see(&mut self, msg: &Msg) {
        if msg.status().is_none() {
            self.shown.insert(msg.header("Nats-Sequence").unwrap().parse().unwrap(), msg.payload.clone());
        }
    }

    fn work(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        for _ in 0..broker.rng.u8(..20) {
            self.published += 1;
            let subject = format!("s.{}", broker.rng.u8(..3));
            broker.publish(&subject, "", &[], self.published.to_string().as_bytes());
            let answers = broker.ask("$JS.API.DIRECT.GET.S", &[], br#"{"last_by_subj":"s.*"}"#);
            broker.next(answers, Duration::from_secs(1))?.inspect(|msg| self.see(msg));
        }
        Ok(())
    }
}
