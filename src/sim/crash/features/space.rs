//! A small disk fills up again and again. Whoever has filled it, the broker starts, serves what it acknowledged, and takes
//! publishes again after nothing but a purge.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Broker, Crashed, Lives};
use crate::sim::disk::Image;
use crate::store::Disk;

const DISK_BYTES: usize = 3 << 20;
const STREAMS: [&str; 2] = ["A", "B"];
const BATCH: usize = 12;
/// Publishes resume within this many tries, a tenth of a second apart.
const TRIES_MAX: usize = 50;

#[derive(Default)]
struct Held {
    /// The subject of each message that a client has heard of.
    subjects: BTreeMap<u64, String>,
    /// A purge of the messages before this has been asked for, and before that confirmed.
    may_lack_before: u64,
    lacks_before: u64,
}

#[derive(Default)]
struct Model {
    streams: BTreeMap<&'static str, Held>,
    published: u64,
    /// Long subjects make a checkpoint that is a large part of the disk.
    subject_len: usize,
    /// Another program has taken the reserve too, so nothing can be written.
    is_reserve_taken: bool,
}

pub fn run(lives: &mut Lives) -> Result<(), Crashed> {
    fill_and_purge(lives, false)
}

pub fn run_copying_on_write(lives: &mut Lives) -> Result<(), Crashed> {
    fill_and_purge(lives, true)
}

fn fill_and_purge(lives: &mut Lives, copies_on_write: bool) -> Result<(), Crashed> {
    *lives.image() = Image::of_size(DISK_BYTES);
    lives.image().copies_on_write = copies_on_write;
    let mut model = Model { subject_len: [10, 2000][lives.rng.usize(..2)], ..Model::default() };
    while let Some(mut broker) = lives.next() {
        // A read that finds damage must log the loss before it is answered.
        if model.is_reserve_taken && !broker.damaged.is_empty() {
            broker.machine.disk.device().now.free();
        }
        model.audit(&mut broker)?;
        _ = model.fill_and_purge(&mut broker);
        lives.end(broker);
    }
    Ok(())
}

/// Files may be limited to less than the segments of the last life, and descriptors come and go.
pub fn run_with_limits(lives: &mut Lives) -> Result<(), Crashed> {
    *lives.image() = Image::of_size(8 * DISK_BYTES);
    let mut model = Model { subject_len: 10, ..Model::default() };
    while let Some(mut broker) = lives.next() {
        model.audit(&mut broker)?;
        broker.machine.disk.device().descriptor_failure_percent = broker.rng.u8(..20);
        broker.enable_faults();
        _ = (0..8)
            .try_for_each(|_| model.publish_with_retries(&mut broker, "A"))
            .and_then(|()| model.purge(&mut broker, "A"));
        lives.end(broker);
        lives.file_bytes_max = [100 << 10, u64::MAX][lives.rng.usize(..2)];
    }
    Ok(())
}

impl Model {
    fn audit(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        for name in STREAMS {
            broker.ok(&format!("STREAM.CREATE.{name}"), json!({"name": name, "subjects": [format!("{name}.>")]}))?;
            let found: BTreeMap<_, _> = broker.messages(name)?.into_iter().map(|it| (it.seq, it.subject)).collect();
            let held = self.streams.entry(name).or_default();
            for (seq, subject) in held.subjects.range(held.may_lack_before..) {
                assert!(
                    found.get(seq) == Some(subject) || broker.is_damaged(*seq, subject),
                    "message {seq} of {name} is lost"
                );
            }
            assert!(found.range(..held.lacks_before).next().is_none(), "a purged message of {name} is back");
            held.subjects = found;
        }
        Ok(())
    }

    fn fill_and_purge(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        let disk = broker.machine.disk.clone();
        if std::mem::take(&mut self.is_reserve_taken) || !disk.device().now.is_filled() {
            disk.device().now.free();
        } else {
            self.purge_and_resume(broker)?;
            disk.device().now.free();
        }
        if broker.rng.u8(..4) == 0 {
            broker.enable_faults();
        }
        if disk.device().now.copies_on_write && broker.rng.u8(..3) == 0 {
            return self.lose_reserve(broker);
        }
        // A refusal from before the disk was freed stands for a moment, and would pass for a disk that is full again.
        broker.pass(Duration::from_millis(150))?;
        while self.publish(broker, STREAMS[usize::from(self.published.is_multiple_of(5))])? {}
        if broker.rng.bool() {
            disk.device().now.fill(0);
        }
        broker.enable_faults();
        if broker.rng.bool() { self.purge_and_resume(broker) } else { Ok(()) }
    }

    /// Ends the life with a write that cannot be finished.
    fn lose_reserve(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        self.purge_and_resume(broker)?;
        self.is_reserve_taken = true;
        _ = broker.machine.disk.remove("reserve".as_ref());
        broker.machine.disk.device().now.fill(0);
        broker.publish("A.unacknowledged", "", &[], &[b'x'; 3000]);
        broker.pass(Duration::from_millis(150))
    }

    fn purge_and_resume(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        STREAMS.into_iter().try_for_each(|name| self.purge(broker, name))?;
        STREAMS.into_iter().try_for_each(|name| self.publish_with_retries(broker, name))
    }

    fn purge(&mut self, broker: &mut Broker, name: &'static str) -> Result<(), Crashed> {
        let info = broker.ok(&format!("STREAM.INFO.{name}"), Value::Null)?;
        let end = (info["state"]["last_seq"].as_u64().unwrap() + 1).saturating_sub(broker.rng.u64(..2) * 5);
        let held = self.streams.entry(name).or_default();
        if end > 1 {
            held.may_lack_before = held.may_lack_before.max(end);
            broker.ok(&format!("STREAM.PURGE.{name}"), json!({"seq": end}))?;
            held.lacks_before = held.lacks_before.max(end);
        }
        Ok(())
    }

    fn publish_with_retries(&mut self, broker: &mut Broker, name: &'static str) -> Result<(), Crashed> {
        for _ in 0..TRIES_MAX {
            if self.publish(broker, name)? {
                return Ok(());
            }
            broker.pass(Duration::from_millis(100))?;
        }
        panic!("{name} goes on refusing publishes");
    }

    /// Publishes a batch, and returns whether all of it was taken.
    fn publish(&mut self, broker: &mut Broker, name: &'static str) -> Result<bool, Crashed> {
        self.published += 1;
        let mut asked = Vec::new();
        for number in 0..BATCH {
            let text: String = std::iter::repeat_with(|| broker.rng.alphanumeric()).take(self.subject_len).collect();
            let subject = format!("{name}.{}.{number}.{text}", self.published);
            asked.push((broker.ask(&subject, &[], &[b'x'; 5000][self.subject_len..]), subject));
        }
        let mut is_taken = true;
        for (sub, subject) in asked {
            let ack = broker.next(sub, Duration::from_secs(60))?.expect("a publish is answered").json();
            if let Some(cause) = ack["error"]["description"].as_str() {
                assert!(cause.contains("No space left") || cause.contains("Too many open files"), "{cause}");
                is_taken = false;
                continue;
            }
            let seq = ack["seq"].as_u64().unwrap();
            assert!(self.streams.entry(name).or_default().subjects.insert(seq, subject).is_none(), "{seq} came twice");
        }
        Ok(is_taken)
    }
}
