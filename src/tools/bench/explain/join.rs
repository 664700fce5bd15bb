//! Matches each delivery with the server's record of the same message to the same connection, and divides its latency.
//! The parts add up to the latency whatever the server claims, since each is cut to the time that the client saw.

use hashbrown::HashMap;

use super::log::Log;
use super::parts::{Part, Times};
use crate::metrics::{SampledMessage, Stage};
use crate::tools::bench::load::{JoinKeys, Sample};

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
        let delivered = log.messages.iter().filter(|record| !record.is_answer);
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
        let publisher = self.join_keys.publishers.get(&sample.publisher)?;
        let subscriber = self.join_keys.subscribers.get(&(sample.publisher, sample.subscriber))?;
        let record = self.records.get(&(*publisher, sample.seq + 1, *subscriber))?;
        let mut walk = Walk { at_ns: sample.due_ns, end_ns: sample.received_ns, times: Times::default() };
        walk.until(Part::Late, sample.sent_ns);
        let mut stage_end_ns = sample.sent_ns;
        if self.shares_clock {
            stage_end_ns = record.start_ns.saturating_sub(self.join_keys.origin_ns);
            walk.until(Part::Inbound, stage_end_ns.min(self.next_write_ns(sample)));
            walk.until(Part::Broker(Stage::Socket), stage_end_ns);
        }
        for (&stage, &time_ns) in &record.stages_ns {
            stage_end_ns = stage_end_ns.saturating_add(time_ns);
            walk.until(Part::Broker(stage), stage_end_ns);
        }
        walk.until(if self.shares_clock { Part::Outbound } else { Part::Transit }, u64::MAX);
        Some((walk.times, record.weight.max(1)))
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
        JoinKeys { origin_ns: ORIGIN_NS, publishers: [(0, 5)].into(), subscribers: [((0, 0), 6), ((0, 1), 7)].into() }
    }

    pub fn sample(seq: u64, [due_ns, sent_ns, received_ns]: [u64; 3]) -> Sample {
        Sample { publisher: 0, subscriber: 0, seq, due_ns, sent_ns, received_ns }
    }

    /// `start_ns` is on the run's clock.
    pub fn record(seq: u64, start_ns: u64, stages: &[(Stage, u64)]) -> SampledMessage {
        let (start_ns, stages_ns) = (ORIGIN_NS + start_ns, stages.iter().copied().collect());
        SampledMessage { cid: 5, ordinal: seq + 1, receiver_cid: 6, start_ns, stages_ns, ..SampledMessage::default() }
    }

    fn divided(samples: &[Sample], messages: &[SampledMessage], shares_clock: bool) -> Value {
        let (join_keys, log) = (join_keys(), Log { shares_clock, messages: messages.into(), ..Log::default() });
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
