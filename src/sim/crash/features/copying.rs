//! Each acknowledged message reaches a mirror and a stream that sources it once and in order, though the copies are
//! purged, a queue forgets what it has handed over, and a full copy makes its origin wait.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;

use super::{Broker, Crashed, Lives, Stored};

/// A log, and a work queue.
const ORIGINS: [&str; 2] = ["LOG", "JOBS"];
const SOURCED_MAX: usize = 12;

#[derive(Default)]
struct Model {
    /// The payloads that each origin has acknowledged, by sequence.
    acked: [BTreeMap<u64, Vec<u8>>; 2],
    /// All that the sourcing stream has shown, by its own sequences.
    sourced: BTreeMap<u64, Stored>,
    published: u32,
}

pub fn run(lives: &mut Lives) -> Result<(), Crashed> {
    let mut model = Model::default();
    while let Some(mut broker) = lives.next() {
        create(&mut broker)?;
        if broker.is_last {
            return model.audit(&mut broker);
        }
        broker.enable_faults();
        _ = model.work(&mut broker);
        lives.end(broker);
    }
    Ok(())
}

/// A sourced counter stores far more than it is sent, so a run of its messages outgrows the room that was reserved for
/// it. Only their group then keeps the end of a segment from coming between them and their position.
pub fn run_across_segments(lives: &mut Lives) -> Result<(), Crashed> {
    let source = json!({"name": "COUNT", "subject_transforms": [{"src": "COUNT.*", "dest": "total"}]});
    while let Some(mut broker) = lives.next() {
        broker.pass(Duration::from_secs(2))?;
        let [origin, copy] = ["COUNT", "TOTAL"].map(|name| last_seq(&mut broker, name));
        assert_eq!(copy?, origin?, "the copy has gaps or duplicates");
        // A new stream has the smallest segments.
        for (name, mut config) in [("COUNT", json!({"subjects": ["COUNT.*"]})), ("TOTAL", json!({"sources": [source]}))]
        {
            (config["name"], config["allow_msg_counter"]) = (name.into(), true.into());
            broker.api(&format!("STREAM.DELETE.{name}"), json!(null))?;
            broker.ok(&format!("STREAM.CREATE.{name}"), config)?;
        }
        let count = |broker: &mut Broker, subjects: std::ops::Range<u8>| {
            subjects.for_each(|it| broker.publish(&format!("COUNT.{it:0400}"), "", &[("Nats-Incr", "+1")], b""));
            broker.pass(Duration::from_millis(200))
        };
        count(&mut broker, 0..13)?;
        broker.machine.disk.device().crash_in = Some(broker.rng.u32(..12));
        _ = count(&mut broker, 13..22);
        lives.end(broker);
    }
    Ok(())
}

/// `None` if there is no such stream.
fn last_seq(broker: &mut Broker, stream: &str) -> Result<Option<u64>, Crashed> {
    Ok(broker.api(&format!("STREAM.INFO.{stream}"), json!(null))?["state"]["last_seq"].as_u64())
}

fn create(broker: &mut Broker) -> Result<(), Crashed> {
    let sources = ORIGINS.map(|name| json!({"name": name}));
    for config in [
        json!({"name": "LOG", "subjects": ["LOG"]}),
        json!({"name": "JOBS", "subjects": ["JOBS"], "retention": "workqueue"}),
        json!({"name": "MIRROR", "mirror": {"name": "LOG"}}),
        json!({"name": "BOTH", "sources": sources, "max_msgs": SOURCED_MAX, "discard": "new"}),
    ] {
        broker.ok(&format!("STREAM.CREATE.{}", config["name"].as_str().unwrap()), config)?;
    }
    Ok(())
}

impl Model {
    fn work(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        for _ in 0..broker.rng.u8(1..8) {
            let burst: Vec<_> = (0..broker.rng.u8(1..6)).map(|_| self.publish(broker)).collect();
            for (origin, payload, answers) in burst {
                let ack = broker.next(answers, Duration::from_secs(60))?.expect("a publish is answered").json();
                self.acked[origin].insert(ack["seq"].as_u64().unwrap(), payload);
            }
            match broker.rng.u8(..4) {
                0 => _ = self.drain(broker)?,
                1 => broker.pass(Duration::from_millis(300))?,
                _ => {}
            }
        }
        Ok(())
    }

    fn publish(&mut self, broker: &mut Broker) -> (usize, Vec<u8>, super::broker::Sub) {
        self.published += 1;
        // Some span sectors, so that a power cut can tear a run of them.
        let (origin, len) = (broker.rng.usize(..2), [1, 700, 3000][broker.rng.usize(..3)]);
        let payload = format!("{:len$}", self.published).into_bytes();
        let answers = broker.ask(ORIGINS[origin], &[], &payload);
        (origin, payload, answers)
    }

    /// Reads the sourcing stream and removes what it has read. Returns how much that was.
    fn drain(&mut self, broker: &mut Broker) -> Result<usize, Crashed> {
        let messages = broker.messages("BOTH")?;
        for message in &messages {
            assert_eq!(self.sourced.entry(message.seq).or_insert_with(|| message.clone()), message);
        }
        if let Some(last) = messages.last() {
            broker.ok("STREAM.PURGE.BOTH", json!({"seq": last.seq + 1}))?;
        }
        Ok(messages.len())
    }

    fn audit(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        broker.pass(Duration::from_secs(3))?;
        while self.drain(broker)? > 0 {
            broker.pass(Duration::from_secs(3))?;
        }
        assert_eq!(broker.messages("MIRROR")?, broker.messages("LOG")?);
        assert_eq!(broker.messages("JOBS")?, [], "the queue keeps what was copied");
        for (name, acked) in ORIGINS.into_iter().zip(&self.acked) {
            let copies = self.sourced.values().filter_map(|copy| {
                let mut words = copy.header("Nats-Stream-Source").unwrap().split(' ');
                (words.next() == Some(name)).then(|| (words.next().unwrap().parse::<u64>().unwrap(), &copy.payload))
            });
            let (seqs, payloads): (Vec<_>, Vec<_>) = copies.unzip();
            let last_seq = last_seq(broker, name)?;
            assert_eq!(seqs, Vec::from_iter(1..=last_seq.unwrap()), "{name} has gaps or duplicates in its copy");
            for (&seq, payload) in acked {
                assert_eq!(payloads[seq as usize - 1], payload, "message {seq} of {name}");
            }
        }
        Ok(())
    }
}

#[test]
fn a_full_disk_holds_up_copies_and_loses_nothing() -> Result<(), Crashed> {
    const COUNT: u64 = 60;
    for seed in crate::sim::seeds(2) {
        let mut stats = Default::default();
        let mut broker = Lives::new(seed, &mut stats, false).next().unwrap();
        for config in [
            json!({"name": "JOBS", "storage": "memory", "retention": "interest"}),
            json!({"name": "MIRROR", "mirror": {"name": "JOBS"}}),
            json!({"name": "SOURCED", "sources": [{"name": "JOBS"}]}),
        ] {
            broker.ok(&format!("STREAM.CREATE.{}", config["name"].as_str().unwrap()), config)?;
        }
        broker.pass(Duration::from_secs(1))?;
        broker.machine.disk.device().now.fill(0);
        let payloads = Vec::from_iter((1..=COUNT).map(|number| number.to_string().repeat(4000).into_bytes()));
        for payload in &payloads {
            assert!(broker.request("JOBS", &[], payload)?.json()["error"].is_null());
        }
        broker.pass(Duration::from_secs(15))?;
        let copied = last_seq(&mut broker, "MIRROR")?.min(last_seq(&mut broker, "SOURCED")?).unwrap();
        assert!(copied < COUNT, "the disk was never full");
        assert!(broker.messages("JOBS")?.len() as u64 >= COUNT - copied, "more was acknowledged than copied");

        broker.machine.disk.device().now.free();
        broker.pass(Duration::from_secs(15))?;
        for name in ["MIRROR", "SOURCED"] {
            assert!(broker.messages(name)?.iter().map(|it| &it.payload).eq(&payloads), "{name} differs");
        }
        assert_eq!(broker.messages("JOBS")?, []);
    }
    Ok(())
}
