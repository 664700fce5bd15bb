//! Matches each delivery with the server's record of the same message to the same connection, and divides its latency.
//! A request has two records: its own, and its reply's.
//! The parts add up to the latency whatever the server claims, since each is cut to the time that the client saw.

use hashbrown::HashMap;

use super::log::Log;
use super::parts::{Part, Times};
use crate::metrics::{SampledMessage, Stage};
use crate::tools::bench::load::{JoinKeys, Sample, TimedTo};

pub struct Join<'a> {
    join_keys: &'a JoinKeys,
    shares_clock: bool,
    /// By publishing connection, place among its publishes, and receiving connection.
    records: HashMap<(u64, u64, u64), &'a SampledMessage>,
    /// For each publisher, when its writes began, in order.
    writes_ns: HashMap<u32, Vec<u64>>,
}

impl<'a> Join<'a> {
    /// Each publisher's `samples` are in the order sent.
    pub fn new(samples: &[Sample], join_keys: &'a JoinKeys, log: &'a Log) -> Self {
        let delivered =
            log.messages.iter().filter(|record| record.is_answer == (join_keys.timed_to == TimedTo::Answer));
        let records = delivered.map(|record| ((record.cid, record.ordinal, record.receiver_cid), record)).collect();
        let mut writes_ns: HashMap<u32, Vec<u64>> = HashMap::new();
        for sample in samples {
            let writes_ns = writes_ns.entry(sample.publisher).or_default();
            if writes_ns.last() < Some(&sample.sent_ns) {
                writes_ns.push(sample.sent_ns);
            }
        }
        Self { join_keys, shares_clock: log.shares_clock, records, writes_ns }
    }

    /// Its parts, and how many messages it stands for. `None` if the server did not sample this delivery.
    pub fn divide(&self, sample: &Sample) -> Option<(Times, u32)> {
        let (record, reply) = self.records_of(sample)?;
        let mut walk = Walk { at_ns: sample.due_ns, end_ns: sample.received_ns, times: Times::default() };
        walk.until(Part::Late, sample.sent_ns);
        let mut start_ns = sample.sent_ns;
        if self.shares_clock {
            start_ns = record.start_ns.saturating_sub(self.join_keys.origin_ns);
            walk.until(Part::Inbound, start_ns.min(self.next_write_ns(sample)));
            walk.until(Part::Broker(Stage::Socket), start_ns);
        }
        walk.through(record, start_ns);
        if let Some(reply) = reply {
            // Both records are on the server's clock, whichever that is.
            let reply_start_ns = start_ns.saturating_add(reply.start_ns.saturating_sub(record.start_ns));
            walk.until(Part::Responder, reply_start_ns);
            walk.through(reply, reply_start_ns);
        }
        walk.until(if self.shares_clock { Part::Outbound } else { Part::Transit }, u64::MAX);
        let weight = record.weight.max(1).saturating_mul(reply.map_or(1, |reply| reply.weight.max(1)));
        Some((walk.times, weight))
    }

    /// The message's record, and its reply's if it is timed to one.
    fn records_of(&self, sample: &Sample) -> Option<(&'a SampledMessage, Option<&'a SampledMessage>)> {
        let JoinKeys { timed_to, publishers, subscribers, responders, .. } = self.join_keys;
        let record = |from: u64, seq: u64, to: u64| self.records.get(&(from, seq.checked_add(1)?, to)).copied();
        let publisher = *publishers.get(&sample.publisher)?;
        let receiver = match timed_to {
            TimedTo::Delivery => *subscribers.get(&(sample.publisher, sample.subscriber))?,
            TimedTo::Answer => publisher,
            TimedTo::Reply => *responders.get(&sample.subscriber)?,
        };
        let reply =
            if *timed_to == TimedTo::Reply { Some(record(receiver, sample.reply_seq, publisher)?) } else { None };
        Some((record(publisher, sample.seq, receiver)?, reply))
    }

    /// The kernel stamps a read with the arrival of its newest bytes, so a broker that has not been reading takes every
    /// message for new. But on one machine, a message is waiting for the broker by the time that its publisher writes
    /// again.
    fn next_write_ns(&self, sample: &Sample) -> u64 {
        let writes_ns = &self.writes_ns[&sample.publisher];
        writes_ns.get(writes_ns.partition_point(|&at_ns| at_ns <= sample.sent_ns)).copied().unwrap_or(u64::MAX)
    }
}

/// Goes through a delivery's time, and never back or past its end.
struct Walk {
    at_ns: u64,
    end_ns: u64,
    times: Times,
}

impl Walk {
    /// Goes through the stages of a record, of which the first begins at `at_ns`.
    fn through(&mut self, record: &SampledMessage, mut at_ns: u64) {
        for (&stage, &time_ns) in &record.stages_ns {
            at_ns = at_ns.saturating_add(time_ns);
            self.until(Part::Broker(stage), at_ns);
        }
    }

    fn until(&mut self, part: Part, until_ns: u64) {
        let time_ns = until_ns.min(self.end_ns).saturating_sub(self.at_ns);
        self.times.add(part, time_ns);
        self.at_ns += time_ns;
    }
}

#[cfg(test)]
pub(super) mod tests {
    use serde_json::{Value, json};

    use super::*;

    const ORIGIN_NS: u64 = 1_000_000;

    /// One publisher, which is client 5, and its subscribers 6 and 7.
    pub fn join_keys() -> JoinKeys {
        let (publishers, subscribers) = ([(0, 5)].into(), [((0, 0), 6), ((0, 1), 7)].into());
        JoinKeys { origin_ns: ORIGIN_NS, publishers, subscribers, ..JoinKeys::default() }
    }

    pub fn sample(seq: u64, [due_ns, sent_ns, received_ns]: [u64; 3]) -> Sample {
        Sample { seq, due_ns, sent_ns, received_ns, ..Sample::default() }
    }

    /// `start_ns` is on the run's clock.
    pub fn record(seq: u64, start_ns: u64, stages: &[(Stage, u64)]) -> SampledMessage {
        let (start_ns, stages_ns) = (ORIGIN_NS + start_ns, stages.iter().copied().collect());
        SampledMessage { cid: 5, ordinal: seq + 1, receiver_cid: 6, start_ns, stages_ns, ..SampledMessage::default() }
    }

    fn divided(samples: &[Sample], messages: &[SampledMessage], shares_clock: bool) -> Value {
        divided_by(join_keys(), samples, messages, shares_clock)
    }

    fn divided_by(join_keys: JoinKeys, samples: &[Sample], messages: &[SampledMessage], shares_clock: bool) -> Value {
        let log = Log { shares_clock, messages: messages.into(), ..Log::default() };
        let join = Join::new(samples, &join_keys, &log);
        json!(samples.iter().map(|sample| Some(join.divide(sample)?.0)).collect::<Vec<_>>())
    }

    #[test]
    fn a_delivery_is_divided_by_the_record_of_the_same_message_and_receiver() {
        let samples = [sample(3, [100, 110, 200]), Sample { subscriber: 1, ..sample(3, [100, 110, 300]) }];
        let ours = record(3, 115, &[(Stage::Send, 30), (Stage::Parse, 20)]);
        let other = record(3, 0, &[(Stage::Ring, 1000)]);
        let records = [
            ours,
            SampledMessage { cid: 9, ..other.clone() },
            SampledMessage { ordinal: 3, ..other.clone() },
            SampledMessage { is_answer: true, ..other },
        ];
        let parts = json!({"late": 10, "inbound": 5, "parse": 20, "send": 30, "outbound": 35});
        assert_eq!(divided(&samples, &records, true), json!([parts, null]));
        let parts = json!({"late": 10, "parse": 20, "send": 30, "transit": 40});
        assert_eq!(divided(&samples, &records, false), json!([parts, null]));
    }

    #[test]
    fn a_publish_is_divided_by_the_record_of_its_ack_and_not_of_its_delivery() {
        let ack = SampledMessage { receiver_cid: 5, is_answer: true, ..record(0, 0, &[(Stage::Sync, 70)]) };
        let records = [ack, record(0, 0, &[(Stage::Route, 1)])];
        let keys = JoinKeys { timed_to: TimedTo::Answer, ..join_keys() };
        assert_eq!(divided_by(keys, &[sample(0, [0, 0, 100])], &records, true), json!([{"sync": 70, "outbound": 30}]));
    }

    #[test]
    fn a_request_is_divided_by_its_own_record_and_its_replys() {
        let keys = || JoinKeys { timed_to: TimedTo::Reply, responders: [(1, 6)].into(), ..join_keys() };
        let samples = [8, 9].map(|reply_seq| Sample { subscriber: 1, reply_seq, ..sample(3, [0, 0, 100]) });
        let reply =
            SampledMessage { cid: 6, receiver_cid: 5, ..record(8, 60, &[(Stage::Parse, 5), (Stage::Send, 15)]) };
        let records = [record(3, 4, &[(Stage::Parse, 6), (Stage::Send, 10)]), reply];
        let parts = json!({"inbound": 4, "parse": 11, "send": 25, "responder": 40, "outbound": 20});
        assert_eq!(divided_by(keys(), &samples, &records, true), json!([parts, null]));
        let parts = json!({"parse": 11, "send": 25, "responder": 40, "transit": 24});
        assert_eq!(divided_by(keys(), &samples, &records, false), json!([parts, null]));
    }

    #[test]
    fn a_turn_that_began_before_the_send_and_a_send_call_that_outlasted_the_read_are_cut() {
        let records = [record(0, 90, &[(Stage::Parse, 30), (Stage::Send, 500)])];
        assert_eq!(divided(&[sample(0, [100, 100, 200])], &records, true), json!([{"parse": 20, "send": 80}]));
    }

    #[test]
    fn a_message_that_later_ones_joined_in_the_socket_waited_for_the_broker() {
        let samples = [sample(0, [0, 0, 1000]), sample(1, [100, 100, 1000]), sample(2, [900, 900, 1000])];
        let records = [0, 2].map(|seq| record(seq, 905, &[(Stage::Socket, 85), (Stage::Send, 10)]));
        let (first, last) =
            (json!({"inbound": 100, "socket": 890, "send": 10}), json!({"inbound": 5, "socket": 85, "send": 10}));
        assert_eq!(divided(&samples, &records, true), json!([first, null, last]));
    }

    #[test]
    fn the_parts_add_up_to_the_latency_whatever_the_server_says() {
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut times = [(); 3].map(|()| rng.u64(..1000));
            times.sort_unstable();
            let stages = Stage::ALL.map(|stage| (stage, if rng.u8(..20) == 0 { u64::MAX } else { rng.u64(..100) }));
            let messages =
                vec![SampledMessage { start_ns: ORIGIN_NS - 500 + rng.u64(..2000), ..record(0, 0, &stages) }];
            let (join_keys, log) = (join_keys(), Log { shares_clock: rng.bool(), messages, ..Log::default() });
            let samples = [sample(0, times), sample(1, [times[1] + rng.u64(..500); 3])];
            let (parts, _) = Join::new(&samples, &join_keys, &log).divide(&samples[0]).unwrap();
            assert_eq!(Part::all().map(|part| parts.get(part)).sum::<u64>(), times[2] - times[0], "seed {seed}");
        }
    }
}
