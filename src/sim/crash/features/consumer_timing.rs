//! What consumers do over minutes and hours, on the simulator's clock.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Broker, Crashed, FaultSet, Lives, Stats};

const SECOND: Duration = Duration::from_secs(1);

fn with_stream(stream: Value, test: impl FnOnce(&mut Broker) -> Result<(), Crashed>) {
    let mut stats = Stats::default();
    let mut broker = Lives::new(1, FaultSet::None, &mut stats, false).next().unwrap();
    broker.ok("STREAM.CREATE.S", stream).and_then(|_| test(&mut broker)).unwrap();
}

fn put_consumer(broker: &mut Broker, config: Value) -> Result<Value, Crashed> {
    broker.ok("CONSUMER.CREATE.S.C", json!({"stream_name": "S", "config": config}))
}

#[test]
fn a_replay_keeps_its_gaps_across_pulls_until_it_has_caught_up() {
    with_stream(json!({"name": "S", "storage": "memory"}), |broker| {
        let store = |broker: &mut Broker, gaps: &[u32]| {
            gaps.iter()
                .try_for_each(|&gap| broker.pass(gap * SECOND).and_then(|()| broker.request("S", &[], b"").map(drop)))
        };
        // In whole seconds, with pulls that expire meanwhile.
        let waits = |broker: &mut Broker, count| -> Result<Vec<u64>, Crashed> {
            let wait = |_| {
                let start = broker.machine.now();
                while broker
                    .request("$JS.API.CONSUMER.MSG.NEXT.S.C", &[], br#"{"expires":4000000000}"#)?
                    .reply
                    .is_empty()
                {}
                Ok((broker.machine.now() - start).as_secs_f64().round() as u64)
            };
            (0..count).map(wait).collect()
        };
        store(broker, &[5, 30, 0, 3])?;
        put_consumer(broker, json!({"durable_name": "C", "replay_policy": "original"}))?;
        assert_eq!(waits(broker, 4)?, [0, 30, 0, 3]);
        store(broker, &[7, 7])?;
        assert_eq!(waits(broker, 2)?, [0, 0]);
        Ok(())
    });
}

#[test]
fn no_letter_is_owed_after_a_restart_for_a_message_that_has_gone() {
    let mut stats = Stats::default();
    let mut lives = Lives::new(1, FaultSet::None, &mut stats, false);
    let mut run = || -> Result<(), Crashed> {
        let mut broker = lives.next().unwrap();
        broker.ok("STREAM.CREATE.S", json!({"name": "S", "retention": "interest"}))?;
        let metadata = json!({"corelay.dead_letter_subject": "DEAD", "corelay.max_ack_pending_per_subject": "1"});
        put_consumer(&mut broker, json!({"durable_name": "C", "ack_policy": "explicit", "metadata": metadata}))?;
        for _ in 0..2 {
            broker.request("S", &[], b"")?;
            let job = broker.request("$JS.API.CONSUMER.MSG.NEXT.S.C", &[], b"")?;
            broker.request(&job.reply, &[], b"+TERM")?;
        }
        // Its progress is logged by then, and the removal gives no cause to log it again.
        broker.pass(2 * SECOND)?;
        broker.ok("STREAM.MSG.DELETE.S", json!({"seq": 1, "no_erase": true}))?;
        lives.end(broker);

        let mut broker = lives.next().unwrap();
        assert_eq!(broker.ok("CONSUMER.INFO.S.C", Value::Null)?["num_dead_letters_owed"], 1);
        // The letter that is still owed holds up nothing on its subject.
        broker.request("S", &[], b"next")?;
        let job = broker.request("$JS.API.CONSUMER.MSG.NEXT.S.C", &[], br#"{"expires":1000000000}"#)?;
        assert_eq!(job.reply.split('.').nth(5), Some("3"));
        Ok(())
    };
    run().unwrap();
}

#[test]
fn refused_letters_are_tried_ever_less_often_and_block_no_other() {
    with_stream(json!({"name": "S", "storage": "memory", "retention": "workqueue"}), |broker| {
        let metadata = json!({"corelay.dead_letter_subject": "DEAD"});
        put_consumer(broker, json!({"durable_name": "C", "ack_policy": "explicit", "metadata": metadata}))?;
        let overheard = broker.subscribe("DEAD");
        let count_after = |broker: &mut Broker, seconds| {
            broker.pass(seconds * SECOND).map(|()| std::iter::from_fn(|| broker.take(overheard)).count())
        };
        for payload in [&[0; 1000][..]; 40].into_iter().chain([&b"small"[..]]) {
            broker.publish("S", "", &[], payload);
            let job = broker.request("$JS.API.CONSUMER.MSG.NEXT.S.C", &[], b"")?;
            broker.publish(&job.reply, "", &[], b"+TERM");
        }
        assert_eq!(count_after(broker, 100)?, 41);

        let mut dead = json!({"name": "DEAD", "storage": "memory", "max_msg_size": 900});
        broker.ok("STREAM.CREATE.DEAD", dead.clone())?;
        count_after(broker, 70)?;
        assert_eq!((broker.messages("DEAD")?.len(), broker.messages("S")?.len()), (1, 40));
        assert_eq!(count_after(broker, 120)?, 4 * 32);

        dead["max_msg_size"] = (-1).into();
        broker.ok("STREAM.UPDATE.DEAD", dead)?;
        assert_eq!((count_after(broker, 32)?, count_after(broker, 100)?), (40, 0));
        assert_eq!((broker.messages("DEAD")?.len(), broker.messages("S")?.len()), (41, 0));
        Ok(())
    });
}
