//! `/metrics`, in the OpenMetrics text format. Counters never fall while the process lives.
//!
//! Series are per shard, account, stream and link. None is per client or subject, so clients cannot multiply them.

use prometheus_client::encoding::text::encode;
use prometheus_client::encoding::{EncodeMetric, MetricEncoder};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::{Observer, latency, process, reports};
use crate::cluster::LinkKind;
use crate::jetstream::{ReportOptions, StreamDetail, UnservedStream};
use crate::metrics::{LinkTotals, ShardTotals, Usage};
use crate::shard::observe::links::LinkFacts;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

#[derive(Debug, Clone, Copy)]
enum Kind {
    Count,
    Level,
}
use Kind::{Count, Level};

/// A name, its help, and how to read it. The encoder adds `_total` to a counter's name.
type Measure<T> = (&'static str, Kind, &'static str, fn(&T) -> u64);

const OF_USAGE: [Measure<Usage>; 9] = [
    ("connections", Level, "Open client connections", |it| it.connections),
    ("subscriptions", Level, "Clients' subscriptions", Usage::subscriptions),
    ("received_messages", Count, "Messages from clients", |it| it.received.msgs),
    ("received_bytes", Count, "Bytes of headers and payloads from clients", |it| it.received.bytes),
    ("sent_messages", Count, "Messages to clients", |it| it.delivered.msgs),
    ("sent_bytes", Count, "Bytes of headers and payloads to clients", |it| it.delivered.bytes),
    ("slow_consumers", Count, "Clients cut off for reading too slowly", |it| it.slow_consumers),
    ("stale_connections", Count, "Clients cut off for not answering PINGs", |it| it.stale_connections),
    ("stalls", Count, "Pauses of publishers for slow subscribers", |it| it.stalls),
];

const OF_SHARD: [Measure<ShardTotals>; 3] = [
    ("accepted_connections", Count, "Connections accepted", |it| it.accepted),
    ("failed_logins", Count, "Clients turned away for their credentials", |it| it.failed_logins),
    ("trie_walks", Count, "Subjects that no cache had a route for", |it| it.trie_walks),
];

/// The oldest links have series, routes and gateways first. Any more count only in those of their kind.
const LINKS_WITH_SERIES_MAX: usize = 4096;

const OF_LINK: [Measure<LinkFacts>; 7] = [
    ("received_messages", Count, "Messages from the other server", |it| it.conn.received.msgs),
    ("received_bytes", Count, "Bytes of headers and payloads from the other server", |it| it.conn.received.bytes),
    ("sent_messages", Count, "Messages to the other server", |it| it.conn.delivered.msgs),
    ("sent_bytes", Count, "Bytes of headers and payloads to the other server", |it| it.conn.delivered.bytes),
    ("pending_bytes", Level, "Bytes that wait to be sent", |it| it.conn.pending_bytes as u64),
    ("round_trip_microseconds", Level, "The time that the last PING took", |it| it.conn.rtt.as_micros() as u64),
    ("subscriptions", Level, "Filters and queue groups that the other server wants", |it| it.conn.subscriptions as u64),
];

const OF_LINK_KIND: [Measure<LinkTotals>; 3] = [
    ("open", Level, "Links to other servers", |it| it.open),
    ("slow", Count, "Links cut off for reading too slowly", |it| it.slow_consumers),
    ("stale", Count, "Links cut off for not answering PINGs", |it| it.stale_connections),
];

const OF_STREAM: [Measure<StreamDetail>; 8] = [
    ("messages", Level, "Messages stored", |it| it.state.messages),
    ("bytes", Level, "Bytes stored", |it| it.state.bytes),
    ("first_sequence", Level, "The oldest message's sequence number", |it| it.state.first_seq),
    ("last_sequence", Level, "The last sequence number issued", |it| it.state.last_seq),
    ("subjects", Level, "Subjects with a stored message", |it| it.state.num_subjects),
    ("consumers", Level, "Consumers", |it| it.state.consumer_count as u64),
    ("failed", Level, "1 if it is offline, or has stopped after a disk error", |it| it.has_failed.into()),
    ("shard", Level, "The shard that it lives on", |it| it.shard.into()),
];

const OF_UNSERVED_STREAM: [Measure<UnservedStream>; 2] = [
    ("messages", Level, "Messages in a stream whose account does not have JetStream", |it| it.messages),
    ("bytes", Level, "Bytes in a stream whose account does not have JetStream", |it| it.bytes),
];

/// The values of one metric, as they were read.
#[derive(Debug)]
struct Series(Kind, Vec<(Labels, u64)>);

impl EncodeMetric for Series {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> std::fmt::Result {
        self.1.iter().try_for_each(|(labels, value)| match self.0 {
            Count => ConstCounter::new(*value).encode(encoder.encode_family(labels)?),
            Level => ConstGauge::new((*value).min(i64::MAX as u64)).encode(encoder.encode_family(labels)?),
        })
    }

    fn metric_type(&self) -> MetricType {
        match self.0 {
            Count => MetricType::Counter,
            Level => MetricType::Gauge,
        }
    }
}

fn register<T>(registry: &mut Registry, prefix: &str, measures: &[Measure<T>], sources: &[(Labels, T)]) {
    for &(name, kind, help, read) in measures {
        let values = sources.iter().map(|(labels, source)| (labels.clone(), read(source))).collect();
        registry.register(format!("corelay_{prefix}_{name}"), help, Series(kind, values));
    }
}

pub fn scrape(observer: &Observer) -> String {
    let mut registry = Registry::default();
    add_process(&mut registry, observer);
    add_clients(&mut registry, observer);
    add_links(&mut registry, observer);
    latency::register(&mut registry, observer);
    add_jetstream(&mut registry, observer);
    let mut text = String::new();
    encode(&mut text, &registry).expect("a string takes every write");
    text
}

fn add_process(registry: &mut Registry, observer: &Observer) {
    let info = &observer.settings().info;
    let identity = vec![
        ("server_id", info.server_id.clone()),
        ("server_name", info.server_name.clone()),
        ("version", env!("CARGO_PKG_VERSION").into()),
    ];
    // A gauge, because the older text format has no type for information.
    registry.register("corelay_build_info", "Always 1", Series(Level, vec![(identity, 1)]));
    let is_healthy = reports::is_healthy(observer);
    registry.register("corelay_healthy", "1 if the health check passes", ConstGauge::new(i64::from(is_healthy)));
    let (started, loaded) = (observer.started.time.0.as_second(), observer.loaded_at().0.as_second());
    registry.register("corelay_config_load_time_seconds", "When the config was last read", ConstGauge::new(loaded));
    registry.register("process_start_time_seconds", "When the broker started", ConstGauge::new(started));
    registry.register("process_cpu_seconds", "CPU time used", ConstCounter::new(process::cpu_time().as_secs_f64()));
    registry.register("process_resident_memory_bytes", "Resident memory", ConstGauge::new(process::resident_bytes()));
}

fn add_clients(registry: &mut Registry, observer: &Observer) {
    let totals = observer.totals();
    let accounts = observer.accounts().into_iter().map(|(id, name)| (vec![("account", name)], totals.of(id)));
    register(registry, "account", &OF_USAGE, &accounts.collect::<Vec<_>>());
    let shards: Vec<_> = (0..).map(|id: u32| vec![("shard", id.to_string())]).zip(totals.0).collect();
    let usages: Vec<_> = shards.iter().map(|(labels, totals)| (labels.clone(), totals.usage())).collect();
    register(registry, "shard", &OF_USAGE, &usages);
    register(registry, "shard", &OF_SHARD, &shards);
}

fn add_links(registry: &mut Registry, observer: &Observer) {
    if !observer.settings().config.links.has_any() {
        return;
    }
    let totals = observer.totals();
    register(
        registry,
        "links",
        &OF_LINK_KIND,
        &LinkKind::ALL.map(|kind| (vec![("kind", kind.to_string())], totals.links(kind))),
    );
    let labelled = |link: LinkFacts| {
        let peer = if link.kind == LinkKind::Gateway { &link.remote.cluster } else { &link.remote.name };
        let account = link.account.map(|id| observer.account_name(id).to_string()).unwrap_or_default();
        let id = link.conn.client.0.to_string();
        (vec![("kind", link.kind.to_string()), ("peer", peer.clone()), ("account", account), ("id", id)], link)
    };
    let mut links = observer.links(None, false);
    links.sort_by_key(|link| link.kind == LinkKind::Leaf);
    register(
        registry,
        "link",
        &OF_LINK,
        &links.into_iter().take(LINKS_WITH_SERIES_MAX).map(labelled).collect::<Vec<_>>(),
    );
}

fn add_jetstream(registry: &mut Registry, observer: &Observer) {
    let options = ReportOptions { streams: true, limit: usize::MAX, ..ReportOptions::default() };
    let report = observer.remote.jetstream_report(&options);
    if report.disabled {
        return;
    }
    let (usage, api, config) = (&report.stats.usage, &report.stats.api, &report.config);
    for (name, help, memory, file) in [
        ("used", "Bytes in streams", usage.memory, usage.storage),
        ("reserved", "The sum of streams' max_bytes", usage.reserved_memory, usage.reserved_storage),
        ("limit", "Bytes that streams may hold", config.max_memory, config.max_storage),
    ] {
        let values = [("memory", memory), ("file", file)].map(|(kind, bytes)| (vec![("storage", kind.into())], bytes));
        registry.register(format!("corelay_jetstream_{name}_bytes"), help, Series(Level, values.into()));
    }
    registry.register("corelay_jetstream_api_requests", "Requests to the API", ConstCounter::new(api.total));
    registry.register("corelay_jetstream_api_errors", "Requests that failed", ConstCounter::new(api.errors));
    let streams = report.account_details.into_iter().flat_map(|account| {
        let labelled =
            move |it: StreamDetail| (vec![("account", account.name.clone()), ("stream", it.name.clone())], it);
        account.stream_detail.into_iter().map(labelled)
    });
    register(registry, "stream", &OF_STREAM, &streams.collect::<Vec<_>>());
    let count = ConstGauge::new(report.unserved.streams as i64);
    registry.register("corelay_jetstream_unserved_streams", "Streams of accounts that do not have JetStream", count);
    let labelled = |it: UnservedStream| (vec![("account", it.account.clone()), ("stream", it.name.clone())], it);
    let unserved: Vec<_> = report.unserved.stream_detail.into_iter().map(labelled).collect();
    register(registry, "unserved_stream", &OF_UNSERVED_STREAM, &unserved);
}
