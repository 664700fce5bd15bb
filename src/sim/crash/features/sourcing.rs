//! Each acknowledged message reaches a mirror and a stream that sources it once and in order, though the copies are
//! purged, a queue forgets what it has handed over, and a full copy makes its origin wait.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;

use super::msg::header;
use super::{Broker, Crashed, FaultSet, Lives, Stored};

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

/// Tears the writes of a source's messages after each of their records. Only their group keeps them and their position
/// together.
///
/// A commit can come within a run of messages only when that outgrows the room reserved for it, and a segment ends. A
/// sourced counter stores far more than it is sent, since it lists its sources. So each run here is a small counter's
/// message and then a large one's, and together the runs fill a segment. A run stays whole only in the seeds
/// whose cache holds both counters, so this takes a few.
pub fn run_torn(lives: &mut Lives) -> Result<(), Crashed> {
    let mut broker = lives.next().expect("there is a first life");
    let source = json!({"name": "COUNT", "subject_transforms": [{"src": "COUNT.*.*", "dest": "total.$1"}]});
    for mut config in [
        json!({"name": "COUNT", "subjects": ["COUNT.*.*"], "allow_atomic": true}),
        json!({"name": "TOTAL", "sources": [source], "max_msgs_per_subject": 1}),
    ] {
        config["allow_msg_counter"] = true.into();
        broker.ok(&format!("STREAM.CREATE.{}", config["name"].as_str().unwrap()), config)?;
    }
    for number in 0..14 {
        broker.request(&format!("COUNT.large.{number:03000}"), &[("Nats-Incr", "+1")], b"")?;
        broker.pass(Duration::from_millis(800))?;
    }
    broker.tear_appends_with(b"Nats-Stream-Source");
    for run in 0..6 {
        // The messages of a batch are delivered together.
        let both = [("Nats-Incr", "+1"), ("Nats-Batch-Id", &*run.to_string())];
        broker.publish("COUNT.small.0", "", &[&both[..], &[("Nats-Batch-Sequence", "1")]].concat(), b"");
        let last = [&both[..], &[("Nats-Batch-Sequence", "2"), ("Nats-Batch-Commit", "1")]].concat();
        assert!(!broker.request("COUNT.large.0", &last, b"")?.is_error());
        broker.pass(Duration::from_millis(800))?;
    }
    lives.audit_each_tear(broker, |broker| {
        broker.pass(Duration::from_secs(2))?;
        let [origin, copy] = ["COUNT", "TOTAL"].map(|name| last_seq(broker, name));
        assert_eq!(copy?, origin?, "the copy has gaps or duplicates");
        Ok(())
    })
}

/// The origin and the sequence there, from the headers of a sourced message.
fn origin_of(headers: &str) -> Option<(&str, u64)> {
    let mut words = header(headers, "Nats-Stream-Source")?.split(' ');
    Some((words.next()?, words.next()?.parse().ok()?))
}

/// Whether damage has hit this message of an origin, there or in a copy. An origin's subject is its name.
fn is_damaged(broker: &Broker, name: &str, seq: u64) -> bool {
    broker.damaged.iter().any(|it| origin_of(&it.headers).unwrap_or((&it.subject, it.seq)) == (name, seq))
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
                let ack = broker.next(answers, Duration::from_secs(60))?.expect("a publish is answered");
                if !ack.is_out_of_space() {
                    assert!(!ack.is_error(), "{}", ack.json());
                    self.acked[origin].insert(ack.json()["seq"].as_u64().unwrap(), payload);
                }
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
        let mut logs = [broker.messages("MIRROR")?, broker.messages("LOG")?];
        logs.iter_mut().for_each(|log| log.retain(|stored| !is_damaged(broker, "LOG", stored.seq)));
        assert_eq!(logs[0], logs[1]);
        assert_eq!(broker.messages("JOBS")?, [], "the queue keeps what was copied");
        for (name, acked) in ORIGINS.into_iter().zip(&self.acked) {
            let last_seq = last_seq(broker, name)?.unwrap();
            let copies = self.sourced.values().filter_map(|copy| {
                let (origin, seq) = origin_of(&copy.headers).unwrap();
                (origin == name).then_some((seq, &copy.payload))
            });
            let copies: Vec<_> = copies.collect();
            assert!(copies.is_sorted_by(|one, next| one.0 < next.0), "{name} is copied twice, or out of order");
            let copies = BTreeMap::from_iter(copies);
            for seq in (1..=last_seq).chain(acked.keys().copied()).filter(|&seq| !is_damaged(broker, name, seq)) {
                let copy = copies.get(&seq).unwrap_or_else(|| panic!("message {seq} of {name} was not copied"));
                assert!(acked.get(&seq).is_none_or(|payload| payload == *copy), "message {seq} of {name} differs");
            }
            assert!(copies.keys().all(|&seq| seq <= last_seq), "{name} has taken back a message that was copied");
        }
        Ok(())
    }
}

#[test]
fn a_full_disk_holds_up_copies_and_loses_nothing() -> Result<(), Crashed> {
    const COUNT: u64 = 60;
    for seed in crate::sim::seeds(2) {
        let mut stats = Default::default();
        let mut broker = Lives::new(seed, FaultSet::None, &mut stats, false).next().unwrap();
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
