//! A counter holds the sum of its increments, each once, when a client sends them again under their ids after a crash.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;

use super::{Broker, Crashed, Lives};

/// The subject and the amount of each increment, under its index as its id.
#[derive(Default)]
struct Model {
    increments: Vec<(String, i128)>,
    confirmed: usize,
}

pub fn run(lives: &mut Lives) -> Result<(), Crashed> {
    let mut model = Model::default();
    while let Some(mut broker) = lives.next() {
        let config = json!({"name": "S", "subjects": ["s.*"], "allow_msg_counter": true, "max_msgs_per_subject": 2});
        broker.ok("STREAM.CREATE.S", config)?;
        model.send_unconfirmed(&mut broker)?;
        let stored = broker.messages("S")?.into_iter().map(|stored| (stored.subject, stored.payload));
        let body = |(subject, _): &(String, i128)| {
            (subject.clone(), format!(r#"{{"val":"{}"}}"#, model.total(subject, usize::MAX)).into_bytes())
        };
        assert_eq!(stored.collect::<BTreeMap<_, _>>(), model.increments.iter().map(body).collect());
        broker.enable_faults();
        _ = (0..4).try_for_each(|_| {
            let rng = &mut broker.rng;
            model.increments.extend((0..rng.u8(..6)).map(|_| (format!("s.{}", rng.u8(..3)), rng.i64(..).into())));
            model.send_unconfirmed(&mut broker)
        });
        lives.end(broker);
    }
    Ok(())
}

impl Model {
    fn total(&self, subject: &str, count: usize) -> i128 {
        self.increments.iter().take(count).filter(|(other, _)| other == subject).map(|(_, amount)| amount).sum()
    }

    fn send_unconfirmed(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        let (reply, acks) = broker.inbox();
        for (id, (subject, amount)) in self.increments.iter().enumerate().skip(self.confirmed) {
            let headers = [("Nats-Msg-Id", &*id.to_string()), ("Nats-Incr", &*amount.to_string())];
            broker.publish(subject, &reply, &headers, b"");
        }
        while let Some((subject, _)) = self.increments.get(self.confirmed) {
            let ack = broker.next(acks, Duration::from_secs(60))?.expect("every increment is answered").json();
            self.confirmed += 1;
            assert_eq!(ack["seq"], self.confirmed);
            assert!(ack["duplicate"] == true || ack["val"] == self.total(subject, self.confirmed).to_string(), "{ack}");
        }
        Ok(())
    }
}
