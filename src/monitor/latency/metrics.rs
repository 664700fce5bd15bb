//! The same figures for `/metrics`, in seconds and with few, fixed buckets.

use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::registry::Registry;

use super::history::Figures;
use crate::metrics::{Counter, Distribution, Measure, Stage};
use crate::monitor::Observer;

const SECOND_NS: f64 = 1e9;

type Labels = Vec<(&'static str, String)>;

/// The buckets' upper bounds, and how many of the values' unit make the metric's.
type Scale = (&'static [u64], f64);

#[rustfmt::skip]
const TIMES: Scale = (
    &[
        1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000, 5_000_000,
        10_000_000, 25_000_000, 100_000_000, 1_000_000_000, 10_000_000_000,
    ],
    SECOND_NS,
);
const SIZES: Scale = (&[1, 2, 4, 8, 16, 64, 256, 1 << 10, 1 << 12, 1 << 14, 1 << 16, 1 << 18, 1 << 20], 1.0);

#[derive(Debug)]
struct Histograms(Scale, Vec<(Labels, Distribution)>);

impl EncodeMetric for Histograms {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> std::fmt::Result {
        let (bounds, unit) = self.0;
        self.1.iter().try_for_each(|(labels, distribution)| {
            // The encoder takes each bucket's own count, and adds them up.
            let mut buckets: Vec<_> =
                bounds.iter().map(|&it| (it as f64 / unit, 0)).chain([(f64::INFINITY, 0)]).collect();
            for &(value, count) in &distribution.buckets {
                buckets[bounds.partition_point(|&bound| bound < value)].1 += count;
            }
            let (sum, count) = (distribution.sum as f64 / unit, distribution.count());
            encoder.encode_family(labels)?.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)
        })
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}

#[derive(Debug)]
struct Counts(Vec<(Labels, f64)>);

impl EncodeMetric for Counts {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> std::fmt::Result {
        self.0.iter().try_for_each(|(labels, value)| ConstCounter::new(*value).encode(encoder.encode_family(labels)?))
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Counter
    }
}

pub fn register(registry: &mut Registry, observer: &Observer) {
    let reading = observer.latency.read(&observer.remote);
    let shards = || reading.shards.iter().enumerate().map(|(id, figures)| (vec![("shard", id.to_string())], figures));
    let of = |measure| shards().map(move |(labels, it): (_, &Figures)| (labels, it.distributions.of(measure).clone()));

    let stages = Stage::ALL.into_iter().flat_map(|stage| {
        of(Measure::Stage(stage)).map(move |(labels, it)| ([labels, vec![("stage", stage.name().into())]].concat(), it))
    });
    let mut add =
        |name: &str, help: &str, histograms| registry.register(format!("corelay_shard_{name}"), help, histograms);
    add("stage_seconds", "Messages' time in each stage, from samples", Histograms(TIMES, stages.collect()));
    add(
        "message_seconds",
        "Messages' time in the broker, from samples",
        Histograms(TIMES, of(Measure::Total).collect()),
    );
    add("turn_seconds", "The length of turns that did something", Histograms(TIMES, of(Measure::Turn).collect()));
    for (measure, name, help) in Measure::SIZES {
        add(name, help, Histograms(SIZES, of(measure).collect()));
    }

    // These are among the clients' counts already.
    let is_listed = |counter| matches!(counter, Counter::ReceivedMessages | Counter::SentMessages);
    for (counter, name, help) in Counter::ALL.into_iter().filter(|&(counter, ..)| !is_listed(counter)) {
        let (name, unit) =
            name.strip_suffix("_ns").map_or((name.into(), 1.0), |it| (format!("{it}_seconds"), SECOND_NS));
        let values = shards().map(|(labels, figures)| (labels, figures.counters[counter] as f64 / unit));
        registry.register(format!("corelay_shard_{name}"), help, Counts(values.collect()));
    }
}
