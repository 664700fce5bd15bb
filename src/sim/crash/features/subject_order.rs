//! With a limit for each subject, no message overtakes too many unacknowledged ones of its own, and none is skipped.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Broker, Crashed, Lives, Msg};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Status {
    Open,
    /// An ack or a removal was sent, which a crash may take back, or the message is damaged.
    MaybeDone,
    Done,
}

struct Model {
    retention: &'static str,
    limit: usize,
    messages: BTreeMap<u64, (String, Status)>,
    /// The reply subjects of deliveries, by sequence. They outlast a crash, as a worker's would.
    unacked: BTreeMap<u64, String>,
}

pub fn run(lives: &mut Lives) -> Result<(), Crashed> {
    let (retention, limit) = (["limits", "interest", "workqueue"][lives.rng.usize(..3)], lives.rng.usize(1..3));
    let mut model = Model { retention, limit, messages: BTreeMap::new(), unacked: BTreeMap::new() };
    while let Some(mut broker) = lives.next() {
        model.audit(&mut broker)?;
        broker.enable_faults();
        _ = model.work(&mut broker);
        if broker.is_last {
            model.drain(&mut broker)?;
        }
        lives.end(broker);
    }
    Ok(())
}

/// The delivery count, the stream sequence and the count of messages left.
fn numbers(msg: &Msg) -> [u64; 3] {
    let tokens: Vec<_> = msg.reply.split('.').collect();
    [4, 5, 8].map(|place| tokens[place].parse().unwrap())
}

impl Model {
    fn put_consumer(&self, broker: &mut Broker, max_ack_pending: u8) -> Result<Value, Crashed> {
        let config = json!({
            "durable_name": "C", "ack_policy": "explicit", "ack_wait": 700_000_000, "max_ack_pending": max_ack_pending,
            "metadata": {"corelay.max_ack_pending_per_subject": self.limit.to_string()},
        });
        broker.ok("CONSUMER.CREATE.S.C", json!({"stream_name": "S", "config": config}))
    }

    fn audit(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        broker.ok("STREAM.CREATE.S", json!({"name": "S", "subjects": ["s.*"], "retention": self.retention}))?;
        self.put_consumer(broker, 100)?;
        if self.retention == "interest" {
            broker.ok("CONSUMER.CREATE.S.OTHER", json!({"stream_name": "S", "config": {"durable_name": "OTHER"}}))?;
        }
        broker.damaged.iter().for_each(|damaged| self.raise(damaged.seq, Status::MaybeDone));
        let stored: BTreeMap<_, _> = broker.messages("S")?.into_iter().map(|it| (it.seq, it.subject)).collect();
        for (seq, (_, status)) in self.messages.iter_mut().filter(|(seq, _)| !stored.contains_key(seq)) {
            assert!(std::mem::replace(status, Status::Done) != Status::Open, "message {seq} has gone");
        }
        stored.into_iter().for_each(|(seq, subject)| _ = self.messages.entry(seq).or_insert((subject, Status::Open)));
        self.check_info(broker).map(drop)
    }

    fn check_info(&self, broker: &mut Broker) -> Result<Value, Crashed> {
        let info = broker.ok("CONSUMER.INFO.S.C", Value::Null)?;
        let left = ["num_pending", "num_ack_pending"].map(|key| info[key].as_u64().unwrap() as usize).iter().sum();
        let up_to =
            |most: Status| self.messages.iter().filter(move |(_, (_, status))| *status <= most).map(|(seq, _)| *seq);
        assert!((up_to(Status::Open).count()..=up_to(Status::MaybeDone).count()).contains(&left), "{info}");
        let floor = info["ack_floor"]["stream_seq"].as_u64().unwrap();
        assert!(up_to(Status::Open).next().is_none_or(|oldest| floor < oldest), "{info}");
        Ok(info)
    }

    fn raise(&mut self, seq: u64, to: Status) {
        self.messages.get_mut(&seq).into_iter().filter(|(_, status)| *status < to).for_each(|(_, status)| *status = to);
    }

    fn fetch(&mut self, broker: &mut Broker, batch: usize) -> Result<Vec<Msg>, Crashed> {
        // One that asks for a single message outlasts any read from the disk.
        let pull = json!({"batch": batch, "expires": if batch == 1 { 500_000_000 } else { 20_000_000 }}).to_string();
        let (sub, mut fetched) = (broker.ask("$JS.API.CONSUMER.MSG.NEXT.S.C", &[], pull.as_bytes()), Vec::new());
        while fetched.len() < batch
            && let Some(msg) = broker.next(sub, Duration::from_secs(60))?.filter(|msg| msg.status().is_none())
        {
            let [_, seq, _] = numbers(&msg);
            assert!(self.messages[&seq].1 != Status::Done, "message {seq} has come back");
            let earlier = self.messages.range(..seq).filter(|(_, it)| it.0 == msg.subject && it.1 == Status::Open);
            assert!(earlier.count() < self.limit, "message {seq} has overtaken others on {}", msg.subject);
            self.unacked.insert(seq, msg.reply.clone());
            fetched.push(msg);
        }
        Ok(fetched)
    }

    fn answer(&mut self, broker: &mut Broker, kind: u8) -> Result<(), Crashed> {
        let place = broker.rng.usize(..self.unacked.len().max(1));
        let Some((seq, reply)) = self.unacked.keys().nth(place).copied().and_then(|it| self.unacked.remove_entry(&it))
        else {
            return Ok(());
        };
        self.raise(seq, if kind == 0 { Status::Open } else { Status::MaybeDone });
        match kind {
            0 => broker.publish(&reply, "", &[], b"-NAK"),
            1 => broker.publish(&reply, "", &[], b"+TERM"),
            2 => broker.publish(&reply, "", &[], b"+ACK"),
            _ => {
                let sub = broker.ask(&reply, &[], b"+ACK");
                broker.next(sub, Duration::from_secs(1))?.inspect(|_| self.raise(seq, Status::Done));
            }
        }
        Ok(())
    }

    fn remove(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        let last = self.messages.keys().last().map_or(1, |&last| last);
        let (seq, subject) =
            (broker.rng.u64(last.saturating_sub(20).max(1)..=last), format!("s.{}", broker.rng.u8(..3)));
        let kind = broker.rng.u8(..8);
        let (endpoint, body) = match kind {
            0 => ("PURGE", Value::Null),
            1 => ("PURGE", json!({"seq": seq})),
            2 => ("PURGE", json!({"filter": subject})),
            _ => ("MSG.DELETE", json!({"seq": seq, "no_erase": true})),
        };
        let is_hit =
            |it: u64, on: &str| [true, it < seq, on == subject].get(usize::from(kind)).map_or(it == seq, |&is| is);
        let hit: Vec<_> = self.messages.iter().filter(|(it, (on, _))| is_hit(**it, on)).map(|(it, _)| *it).collect();
        hit.iter().for_each(|&seq| self.raise(seq, Status::MaybeDone));
        broker.api(&format!("STREAM.{endpoint}.S"), body)?;
        hit.iter().for_each(|&seq| self.raise(seq, Status::Done));
        Ok(())
    }

    fn work(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        for _ in 0..broker.rng.u8(..70) {
            let small = broker.rng.u8(..5);
            match broker.rng.u8(..100) {
                0..32 => {
                    let subject = format!("s.{}", broker.rng.u8(..=small));
                    let seq = broker.request(&subject, &[], b"")?.json()["seq"].as_u64().unwrap();
                    self.messages.insert(seq, (subject, Status::Open));
                }
                32..54 => _ = self.fetch(broker, usize::from(small) + 1)?,
                54..84 => self.answer(broker, small)?,
                84..88 => self.remove(broker)?,
                88..91 => _ = self.check_info(broker)?,
                91..93 => _ = self.put_consumer(broker, small + 1)?,
                93..96 => _ = broker.ask("$JS.API.CONSUMER.MSG.NEXT.S.OTHER", &[], br#"{"batch":99,"no_wait":true}"#),
                _ => broker.pass(Duration::from_millis(200 * u64::from(small)))?,
            }
        }
        Ok(())
    }

    fn drain(&mut self, broker: &mut Broker) -> Result<(), Crashed> {
        broker.pass(Duration::from_secs(1))?;
        let mut left = self.check_info(broker)?["num_pending"].as_u64().unwrap();
        while let Some(msg) = self.fetch(broker, 1)?.pop() {
            let [deliveries, seq, pending] = numbers(&msg);
            left -= u64::from(deliveries == 1);
            assert_eq!(pending, left);
            broker.request(&msg.reply, &[], b"+ACK")?;
            self.raise(seq, Status::Done);
        }
        assert!(self.messages.values().all(|(_, status)| *status != Status::Open), "a message was skipped");
        let info = self.check_info(broker)?;
        assert_eq!((left, &info["ack_floor"]["stream_seq"]), (0, &info["delivered"]["stream_seq"]), "{info}");
        broker.api("CONSUMER.DELETE.S.OTHER", Value::Null)?;
        assert!(self.retention == "limits" || broker.messages("S")?.is_empty());
        Ok(())
    }
}
