//! A value stays until its time and never shows after it. Then it has exactly one marker, whatever crashes come between,
//! and one that is never to expire outlives `max_age`.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Broker, Crashed, Lives, Stored};
use crate::sim::crash::{Nanos, SECOND};

const MAX_AGE: Nanos = 2 * SECOND;

#[derive(Default)]
struct Model {
    /// Each subject is written once. These are the ones that were acknowledged.
    confirmed: Vec<String>,
    /// The last that was seen of each subject.
    seen: BTreeMap<String, Stored>,
    published: u32,
}

pub fn run(lives: &mut Lives) -> Result<(), Crashed> {
    let mut model = Model::default();
    while let Some(mut broker) = lives.next() {
        model.audit(&mut broker)?;
        broker.enable_faults();
        _ = model.work(&mut broker);
        if broker.is_last {
            broker.pass(Duration::from_secs(5))?;
            model.audit(&mut broker)?;
        }
        lives.end(broker);
        lives.now += Duration::from_secs(lives.rng.u64(..2));
    }
    Ok(())
}

pub(super) fn nanos(time: &str) -> Nanos {
    time.parse::<jiff::Timestamp>().unwrap().as_nanosecond() as Nanos
}

pub(super) fn time_of(info: &Value) -> Nanos {
    nanos(info["ts"].as_str().unwrap())
}

/// Meanwhile a crash strikes most writes, unless this is the last life.
pub(super) fn pass_crashing_often(broker: &mut Broker, time: Duration) -> Result<(), Crashed> {
    let usual = std::mem::replace(&mut broker.machine.crash_chances.0, if broker.is_last { 0.0 } else { 0.7 });
    broker.pass(time)?;
    broker.machine.crash_chances.0 = usual;
    Ok(())
}

fn is_marker(stored: &Stored) -> bool {
    stored.header("Nats-Marker-Reason") == Some("MaxAge")
}

/// Subjects end in their value's TTL.
fn deadline(value: &Stored) -> Nanos {
    match value.subject.rsplit('.').next().unwrap() {
        "never" => Nanos::MAX,
        ttl if value.subject.starts_with("aged.") => {
            nanos(&value.time) + ttl.parse().map_or(MAX_AGE, |ttl: Nanos| MAX_AGE.min(ttl * SECOND))
        }
        ttl => ttl.parse().map_or(Nanos::MAX, |ttl: Nanos| nanos(&value.time) + ttl * SECOND),
    }
}

impl Model {
    fn audit(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        let aged = json!({"name": "A", "subjects": ["aged.>"], "allow_msg_ttl": true, "max_age": MAX_AGE});
        let marked = json!({
            "name": "M", "subjects": ["marked.>"], "max_msgs_per_subject": 1, "subject_delete_marker_ttl": 3600 * SECOND,
        });
        broker.ok("STREAM.CREATE.A", aged)?;
        let before = broker.ok("STREAM.CREATE.M", marked)?;
        let state = &before["state"];
        let messages = [broker.messages("A")?, broker.messages("M")?].concat();
        let after = broker.ok("STREAM.INFO.M", Value::Null)?;
        for stored in &messages {
            assert!(is_marker(stored) || deadline(stored) > time_of(&before), "{} is overdue", stored.subject);
            if let Some(old) = self.seen.insert(stored.subject.clone(), stored.clone()).filter(|old| old != stored) {
                assert!(!is_marker(&old) && is_marker(stored), "{old:?} has become {stored:?}");
                assert!(nanos(&stored.time) >= deadline(&old), "{} has expired early", old.subject);
            }
        }
        if *state == after["state"] {
            let markers = messages.iter().filter(|stored| is_marker(stored)).count() as u64;
            let [last_seq, count] = ["last_seq", "messages"].map(|key| state[key].as_u64().unwrap());
            // A value and its marker take a sequence each, and damage to one may leave neither.
            let is_gone =
                |subject: &str| subject.starts_with("marked.") && messages.iter().all(|it| it.subject != subject);
            let lost_max = 2 * broker.damaged.iter().filter(|damaged| is_gone(&damaged.subject)).count() as u64;
            let accounted = count + markers;
            assert!((accounted..=accounted + lost_max).contains(&last_seq), "a marker is lost or doubled");
        }
        self.confirmed.retain(|subject| !broker.has_damage_on(subject));
        for subject in self.confirmed.iter().filter(|&it| messages.iter().all(|stored| stored.subject != *it)) {
            let is_due = self.seen.get(subject).is_none_or(|value| deadline(value) <= time_of(&after));
            assert!(subject.starts_with("aged.") && !subject.ends_with("never") && is_due, "{subject} is missing");
        }
        Ok(())
    }

    fn work(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        // Markers that come together make a write of many sectors, which a power cut can tear between any two records.
        if broker.rng.bool() {
            for _ in 0..8 {
                self.published += 1;
                let subject = format!("marked.{:0>200}.1", self.published);
                broker.publish(&subject, "", &[("Nats-TTL", "1")], b"x");
            }
            broker.pass(Duration::from_millis(900))?;
            pass_crashing_often(broker, Duration::from_millis(200))?;
        }
        for _ in 0..broker.rng.u8(..8) {
            self.published += 1;
            let stream = broker.rng.choice(["aged", "marked", "marked"]).unwrap();
            let ttl = broker.rng.choice(["1", "1", "3", "never", "none"]).unwrap();
            let subject = format!("{stream}.{}.{ttl}", self.published);
            // Large values fill segments, whose end brings checkpoints.
            let payload = vec![b'x'; if ttl == "1" && broker.rng.bool() { 30_000 } else { 3 }];
            let header = Some(("Nats-TTL", ttl)).filter(|_| ttl != "none");
            assert!(broker.request(&subject, header.as_slice(), &payload)?.json()["error"].is_null());
            self.confirmed.push(subject);
            let pause = Duration::from_millis(broker.rng.choice([0, 0, 300, 1100]).unwrap());
            broker.pass(pause)?;
        }
        Ok(())
    }
}
