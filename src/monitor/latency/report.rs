//! The JSON of `/latencyz`. Percentiles of all shards together come from their merged histograms.

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::flight::{FlightRecordings, MessageEntry, TurnEntry};
use super::history::Figures;
use crate::base::ids::ShardId;
use crate::metrics::{Counter, Distribution, Measure, Stage};
use crate::monitor::Observer;
use crate::monitor::clock::Time;

const SLOWEST_DEFAULT: usize = 5;

pub struct LatencyOptions {
    /// Empty, `start`, or a cursor.
    pub since: String,
    pub buckets: bool,
    /// How many turns and messages to list for each shard.
    pub slowest: Option<usize>,
}

#[derive(Serialize)]
pub struct Latencyz {
    server_id: String,
    now: Time,
    now_ns: u64,
    sampling: String,
    interval_ns: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    cursor: Option<String>,
    all: Summary,
    shards: Vec<ShardReport>,
}

#[derive(Serialize)]
struct ShardReport {
    shard: u8,
    #[serde(flatten)]
    summary: Summary,
    slowest_turns: Vec<TurnEntry>,
    slowest_messages: Vec<MessageEntry>,
}

#[derive(Serialize)]
struct Summary {
    /// The share of the interval spent in turns that did something.
    load: f64,
    l1_hit_rate: Option<f64>,
    l2_hit_rate: Option<f64>,
    counters: InOrder<u64>,
    total_ns: Percentiles,
    stages_ns: InOrder<Percentiles>,
    turn_ns: Percentiles,
    sizes: InOrder<Percentiles>,
}

/// An object whose keys keep their order.
struct InOrder<T>(Vec<(&'static str, T)>);

impl<T: Serialize> Serialize for InOrder<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(self.0.len()))?;
        self.0.iter().try_for_each(|(key, value)| map.serialize_entry(key, value))?;
        map.end()
    }
}

#[derive(Serialize)]
struct Percentiles {
    count: u64,
    sum: u128,
    p50: u64,
    p90: u64,
    p99: u64,
    p999: u64,
    max: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    buckets: Option<Vec<(u64, u64)>>,
}

impl Percentiles {
    fn of(distribution: &Distribution, with_buckets: bool) -> Self {
        let [p50, p90, p99, p999, max] = [500, 900, 990, 999, 1000].map(|it| distribution.per_mille(it));
        let buckets = with_buckets.then(|| distribution.buckets.clone());
        Self { count: distribution.count(), sum: distribution.sum, p50, p90, p99, p999, max, buckets }
    }
}

impl Summary {
    fn of(Figures { counters, distributions }: &Figures, available_ns: u64, with_buckets: bool) -> Self {
        let of = |measure| Percentiles::of(distributions.of(measure), with_buckets);
        let rate = |hits: u64, misses: u64| (hits + misses > 0).then(|| hits as f64 / (hits + misses) as f64);
        Self {
            load: (counters[Counter::BusyNs] as f64 / available_ns.max(1) as f64).min(1.0),
            l1_hit_rate: rate(counters[Counter::L1Hits], counters[Counter::L1Misses]),
            l2_hit_rate: rate(counters[Counter::L2Hits], counters[Counter::L2Misses]),
            counters: InOrder(Counter::ALL.map(|(counter, name, _)| (name, counters[counter])).into()),
            total_ns: of(Measure::Total),
            stages_ns: InOrder(Stage::ALL.map(|stage| (stage.name(), of(Measure::Stage(stage)))).into()),
            turn_ns: of(Measure::Turn),
            sizes: InOrder(Measure::SIZES.map(|(measure, name, _)| (name, of(measure))).into()),
        }
    }
}

pub fn latencyz(observer: &Observer, options: &LatencyOptions) -> Result<Latencyz, String> {
    let latency_history = &observer.latency;
    let earlier = match &*options.since {
        "" | "start" => latency_history.start.clone(),
        cursor => latency_history.recall(cursor).ok_or_else(|| {
            format!("Error decoding cursor for 'since': {cursor:?} is unknown or has expired; ask with since=start")
        })?,
    };
    let reading = latency_history.read(&observer.remote);
    let (now_ns, figures) = (reading.at_ns, reading.since(&earlier));
    let (interval_ns, slowest) = (now_ns - earlier.at_ns, options.slowest.unwrap_or(SLOWEST_DEFAULT));
    let flights = FlightRecordings::take(observer, if slowest == 0 { u64::MAX } else { earlier.at_ns });
    let mut all = Figures::default();
    for shard in &figures {
        all.counters.add(&shard.counters);
        all.distributions.add(&shard.distributions);
    }
    let report_shard = |(id, figures): (ShardId, &Figures)| ShardReport {
        shard: id.0,
        summary: Summary::of(figures, interval_ns, options.buckets),
        slowest_turns: flights.turns(id).take(slowest).collect(),
        slowest_messages: flights.messages(id).take(slowest).collect(),
    };
    Ok(Latencyz {
        server_id: observer.settings().info.server_id.clone(),
        now: observer.clock.now().time,
        now_ns,
        sampling: super::sampling(observer),
        interval_ns,
        cursor: (!options.since.is_empty()).then(|| latency_history.remember(reading)),
        all: Summary::of(&all, interval_ns * figures.len() as u64, options.buckets),
        shards: ShardId::all(figures.len()).zip(&figures).map(report_shard).collect(),
    })
}
