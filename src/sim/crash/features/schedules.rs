//! A single schedule fires once and a repeating one once for each of its times, none of them early, whatever crashes come
//! between. A cancelled one fires no more, and any other goes on.

use std::time::Duration;

use serde_json::{Value, json};

use super::expiry::{nanos, pass_crashing_often, time_of};
use super::{Broker, Crashed, Lives, Stored};
use crate::sim::crash::{MILLISECOND, Nanos, SECOND};

/// Each has its index in its subject and its target.
#[derive(Default)]
struct Plan {
    /// `None` if it repeats.
    at: Option<Nanos>,
    is_confirmed: bool,
    may_be_stopped: bool,
    /// The sequence of the message that stopped it.
    stopped_by: Option<u64>,
}

pub fn run(lives: &mut Lives) -> Result<(), Crashed> {
    let mut plans = Vec::new();
    while let Some(mut broker) = lives.next() {
        create(&mut broker)?;
        broker.enable_faults();
        _ = work(&mut plans, &mut broker);
        if broker.is_last {
            audit(&plans, &mut broker)?;
        }
        lives.end(broker);
        lives.now += Duration::from_secs(lives.rng.u64(..3));
    }
    Ok(())
}

/// Tears the writes of a few firings after each of their records. Only their groups keep a firing and the schedule's next
/// time together.
pub fn run_torn(lives: &mut Lives) -> Result<(), Crashed> {
    let mut broker = lives.next().expect("there is a first life");
    create(&mut broker)?;
    let at = time_of(&broker.ok("STREAM.INFO.S", Value::Null)?) + 1500 * MILLISECOND;
    let mut plans = Vec::new();
    for (pattern, at) in [(once_at(at), Some(at)), (once_at(at), Some(at)), ("@every 2s".into(), None)] {
        add_plan(&mut plans, &mut broker, &pattern, at)?;
    }
    broker.tear_appends_with(b"Nats-Scheduler");
    broker.pass(Duration::from_millis(2500))?;
    lives.audit_each_tear(broker, |broker| audit(&plans, broker))
}

fn create(broker: &mut Broker) -> Result<(), Crashed> {
    broker.ok("STREAM.CREATE.S", json!({"name": "S", "subjects": ["s.>"], "allow_msg_schedules": true})).map(drop)
}

fn add_plan(plans: &mut Vec<Plan>, broker: &mut Broker, pattern: &str, at: Option<Nanos>) -> Result<(), Crashed> {
    let index = plans.len();
    plans.push(Plan { at, ..Plan::default() });
    let headers = [("Nats-Schedule", pattern), ("Nats-Schedule-Target", &*format!("s.due.{index}"))];
    assert!(broker.request(&format!("s.plan.{index}"), &headers, b"x")?.json()["error"].is_null());
    plans[index].is_confirmed = true;
    Ok(())
}

fn audit(plans: &[Plan], broker: &mut Broker) -> Result<(), Crashed> {
    broker.pass(Duration::from_secs(4))?;
    let now = time_of(&broker.ok("STREAM.INFO.S", Value::Null)?);
    let messages = broker.messages("S")?;
    for (index, plan) in plans.iter().enumerate() {
        // Damage may cost a firing or the whole schedule, and still repeats none.
        let is_damaged = ["plan", "due"].iter().any(|kind| broker.has_damage_on(&format!("s.{kind}.{index}")));
        Plan { is_confirmed: plan.is_confirmed && !is_damaged, ..*plan }.audit(index, &messages, now);
    }
    Ok(())
}

fn once_at(time: Nanos) -> String {
    format!("@at {}", jiff::Timestamp::from_nanosecond(time.into()).unwrap())
}

fn work(plans: &mut Vec<Plan>, broker: &mut Broker) -> Result<(), Crashed> {
    // Firings that come together make a write of many sectors, which a power cut can tear between any two records.
    if broker.rng.bool() {
        let at = time_of(&broker.ok("STREAM.INFO.S", Value::Null)?) + 400 * MILLISECOND;
        for _ in 0..8 {
            let (subject, target) = (format!("s.plan.{}", plans.len()), format!("s.due.{}", plans.len()));
            broker.publish(&subject, "", &[("Nats-Schedule", &once_at(at)), ("Nats-Schedule-Target", &target)], b"");
            plans.push(Plan { at: Some(at), ..Plan::default() });
        }
        broker.pass(Duration::from_millis(350))?;
        pass_crashing_often(broker, Duration::from_millis(100))?;
    }
    for _ in 0..broker.rng.u8(..6) {
        let is_running = |plan: &Plan| plan.at.is_none() && plan.is_confirmed && !plan.may_be_stopped;
        match plans.iter().position(is_running).filter(|_| broker.rng.u8(..5) == 0) {
            Some(index) => {
                let scheduler = format!("s.plan.{index}");
                plans[index].may_be_stopped = true;
                let ack = match broker.rng.bool() {
                    true => broker.request(&scheduler, &[], b"no schedule")?,
                    false => broker.request(
                        "s.stop",
                        &[("Nats-Schedule-Next", "purge"), ("Nats-Scheduler", &scheduler)],
                        b"",
                    )?,
                };
                plans[index].stopped_by = ack.json()["seq"].as_u64();
            }
            None => {
                let now = time_of(&broker.ok("STREAM.INFO.S", Value::Null)?);
                let at = (broker.rng.u8(..4) > 0).then(|| now + broker.rng.i64(0..3000) * MILLISECOND);
                let repeating = broker.rng.choice(["@every 2s", "*/2 * * * * *"]).unwrap();
                let pattern = at.map_or(repeating.into(), once_at);
                add_plan(plans, broker, &pattern, at)?;
                // What is rolled up empties segments, which brings checkpoints.
                broker.request("s.filler", &[("Nats-Rollup", "sub")], &[b'x'; 30_000])?;
            }
        }
        let pause = Duration::from_millis(broker.rng.choice([0, 300, 1200]).unwrap());
        broker.pass(pause)?;
    }
    Ok(())
}

impl Plan {
    fn audit(&self, index: usize, messages: &[Stored], now: Nanos) {
        let on = |subject: String| messages.iter().filter(|stored| stored.subject == subject).collect::<Vec<_>>();
        let (left, firings) = (on(format!("s.plan.{index}")), on(format!("s.due.{index}")));
        if let Some(at) = self.at {
            assert!(left.is_empty(), "schedule {index} has outlived its time");
            assert!((self.is_confirmed.into()..=1).contains(&firings.len()), "schedule {index} gave {firings:?}");
            return assert!(firings.iter().all(|firing| nanos(&firing.time) >= at), "schedule {index} was early");
        }
        let next = |firing: &Stored| nanos(firing.header("Nats-Schedule-Next").unwrap());
        for pair in firings.windows(2) {
            assert!(nanos(&pair[1].time) >= next(pair[0]), "schedule {index} fired twice: {pair:?}");
        }
        match self.stopped_by {
            Some(seq) => assert!(firings.iter().all(|firing| firing.seq < seq), "schedule {index} did not stop"),
            None if self.is_confirmed && !self.may_be_stopped => {
                assert!(firings.last().is_some_and(|last| next(last) > now - SECOND), "schedule {index} has stopped");
            }
            None => {}
        }
    }
}
