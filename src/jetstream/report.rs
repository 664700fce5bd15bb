//! What `/jsz` and the metrics say of JetStream, in nats-server's shapes. Making a report stalls no shard.
//!
//! Streams are described from their listings. Only consumers' details need the shards, which add them to a [`ConsumerInfoJob`]
//! a few at a time.

use std::sync::Arc;

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Service;
use super::address::Address;
use super::api::response::{self, ApiStats, ConsumerInfo, StateInfo, Usage};
use super::api::stream::source::OriginsInfo;
use super::api::{Storage, is_zero};
use super::catalog::account::JetStreamAccount;
use super::catalog::listing::StreamSummary;
use crate::base::ids::{AccountId, ShardId};
use crate::base::time::{Nanos, SteadyTime, Timestamp};
use crate::config::SyncInterval;

const ACCOUNTS_PER_PAGE: usize = 1024;
/// What nats-server reports beside `sync_always`.
const USUAL_SYNC_INTERVAL: Nanos = Nanos::from_secs(120);

/// nats-server's `JSzOptions`, without those that only a cluster gives a meaning.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct ReportOptions {
    /// Details this account alone, if it has JetStream.
    pub account: String,
    pub accounts: bool,
    pub streams: bool,
    #[serde(rename = "consumer")]
    pub consumers: bool,
    pub config: bool,
    /// Counts streams and consumers as led by this server.
    pub raft: bool,
    /// Of accounts, sorted by name. A limit of 0 is 1,024.
    pub offset: usize,
    pub limit: usize,
}

/// nats-server's `JSInfo`, without `server_id` and `now`. The default is that of a server without JetStream.
#[derive(Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub stats: Stats,
    #[serde(skip_serializing_if = "is_zero")]
    pub disabled: bool,
    pub config: Settings,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<ServerLimits>,
    pub streams: usize,
    #[serde(skip_serializing_if = "is_zero")]
    pub streams_leader: usize,
    pub consumers: usize,
    #[serde(skip_serializing_if = "is_zero")]
    pub consumers_leader: usize,
    pub messages: u64,
    pub bytes: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub account_details: Vec<AccountDetail>,
    /// Accounts with JetStream.
    pub total: usize,
    #[serde(skip_serializing_if = "Unserved::is_empty")]
    pub unserved: Unserved,
}

/// The streams of accounts that do not have JetStream, which no other figure counts.
#[derive(Debug, Default, Serialize)]
pub struct Unserved {
    pub streams: usize,
    pub messages: u64,
    pub bytes: u64,
    /// Sorted by account and name, and as many as a page has accounts.
    pub stream_detail: Vec<UnservedStream>,
}

#[derive(Debug, Serialize)]
pub struct UnservedStream {
    pub account: String,
    pub name: String,
    pub storage: Storage,
    pub messages: u64,
    pub bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    offline_reason: Option<String>,
}

impl Unserved {
    fn is_empty(&self) -> bool {
        self.streams == 0
    }
}

impl Default for Report {
    fn default() -> Self {
        Self {
            stats: Stats::default(),
            disabled: true,
            config: Settings::default(),
            limits: None,
            streams: 0,
            streams_leader: 0,
            consumers: 0,
            consumers_leader: 0,
            messages: 0,
            bytes: 0,
            account_details: Vec::new(),
            total: 0,
            unserved: Unserved::default(),
        }
    }
}

/// nats-server's `JetStreamStats`. An account's reservations are its limits, and `u64::MAX` where it has none.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Stats {
    #[serde(flatten)]
    pub usage: Usage,
    pub accounts: usize,
    pub ha_assets: usize,
    pub api: ApiStats,
}

/// nats-server's `JetStreamConfig`.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Settings {
    pub max_memory: u64,
    pub max_storage: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub store_dir: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub sync_interval: Nanos,
    #[serde(skip_serializing_if = "is_zero")]
    pub sync_always: bool,
    #[serde(skip_serializing_if = "is_zero")]
    pub domain: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub strict: bool,
}

/// nats-server's `JSLimitOpts`.
#[derive(Debug, Clone, Serialize)]
pub struct ServerLimits {
    #[serde(skip_serializing_if = "is_zero")]
    max_request_batch: Option<u32>,
    #[serde(skip_serializing_if = "is_zero")]
    max_ack_pending: Option<u32>,
    #[serde(skip_serializing_if = "is_zero")]
    max_duplicate_window: Option<Nanos>,
    #[serde(skip_serializing_if = "is_zero")]
    max_batch_inflight_per_stream: Option<u32>,
    #[serde(skip_serializing_if = "is_zero")]
    max_batch_inflight_total: Option<u32>,
    #[serde(skip_serializing_if = "is_zero")]
    max_batch_size: Option<u32>,
    #[serde(skip_serializing_if = "is_zero")]
    max_batch_timeout: Option<Nanos>,
    default_max_consumers: i64,
}

#[derive(Debug, Serialize)]
pub struct AccountDetail {
    pub name: String,
    pub id: String,
    #[serde(flatten)]
    pub stats: Stats,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stream_detail: Vec<StreamDetail>,
}

#[derive(Debug, Serialize)]
pub struct StreamDetail {
    pub name: String,
    created: Timestamp,
    /// Tools expect it of a lone server too.
    cluster: ClusterInfo,
    #[serde(skip_serializing_if = "Option::is_none")]
    config: Option<Value>,
    pub state: StateInfo,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub consumer_detail: Vec<ConsumerInfo>,
    #[serde(flatten)]
    origins: OriginsInfo,
    pub shard: u8,
    /// Its files could not be opened, so its state is not known.
    #[serde(skip_serializing_if = "Option::is_none")]
    offline_reason: Option<String>,
    /// It is offline, or has stopped after a disk error.
    #[serde(skip)]
    pub has_failed: bool,
    #[serde(skip)]
    address: Address,
}

#[derive(Debug, Serialize)]
struct ClusterInfo {
    leader: String,
}

/// One shard's part in describing consumers.
#[derive(Default)]
pub struct ConsumerInfoJob {
    /// Streams that are yet to be finished, the last one first, each with its consumers so far.
    pub(super) left: Vec<(Address, Vec<ConsumerInfo>)>,
    pub(super) done: Vec<(Address, Vec<ConsumerInfo>)>,
    /// From then on it waits for no disk, and a consumer that has not found its place since a restart shows nothing
    /// pending.
    pub(super) waits_until: Option<SteadyTime>,
}

impl Report {
    /// What this shard must add, through `Shard::collect_consumer_infos`, for the details of consumers.
    pub fn info_job(&self, shard: ShardId) -> ConsumerInfoJob {
        let streams = self.account_details.iter().flat_map(|account| &account.stream_detail);
        let own = streams.filter(|stream| stream.address.shard == shard && stream.state.consumer_count > 0);
        ConsumerInfoJob { left: own.map(|stream| (stream.address, Vec::new())).collect(), ..ConsumerInfoJob::default() }
    }

    pub fn add_consumers(&mut self, info_jobs: Vec<ConsumerInfoJob>, options: &ReportOptions) {
        let found = info_jobs.into_iter().flat_map(|info_job| info_job.done);
        let mut by_slot: HashMap<_, _> = found.map(|(address, consumers)| (address.slot.0, consumers)).collect();
        for stream in self.account_details.iter_mut().flat_map(|account| &mut account.stream_detail) {
            stream.consumer_detail = by_slot.remove(&stream.address.slot.0).unwrap_or_default();
            stream.consumer_detail.iter_mut().for_each(|consumer| _ = consumer.config.take_if(|_| !options.config));
        }
    }
}

impl Service {
    /// It lacks the details of consumers; `Remote::jetstream_report` gives a whole one.
    pub fn report(&self, options: &ReportOptions, now: Timestamp) -> Report {
        let mut js_accounts = self.registry.js_accounts();
        js_accounts.sort_by_key(|(_, js_account)| Arc::clone(&js_account.name));
        let (js_accounts, unserved): (Vec<_>, Vec<_>) =
            js_accounts.into_iter().partition(|(_, js_account)| js_account.is_served());
        let Some(mut report) = self.outline(js_accounts.len()) else { return Report::default() };
        let limit = if options.limit == 0 { ACCOUNTS_PER_PAGE } else { options.limit };
        report.unserved = self.describe_unserved(&unserved, limit);
        let wants_streams = options.streams || options.consumers;
        let detailed = match js_accounts.iter().position(|(_, js_account)| *js_account.name == options.account) {
            Some(index) => index..index + 1,
            None if options.accounts || wants_streams && options.account.is_empty() => {
                options.offset..options.offset.saturating_add(limit)
            }
            None => 0..0,
        };
        for (index, (id, js_account)) in js_accounts.into_iter().enumerate() {
            let mut detail = detailed.contains(&index).then(|| AccountDetail::new(&js_account));
            for (address, listing) in self.registry.listings(id) {
                let Some(summary) = listing.summary() else { continue };
                report.count(&summary);
                let Some(AccountDetail { stats, stream_detail, .. }) = &mut detail else { continue };
                let Usage { memory, storage, .. } = &mut stats.usage;
                *if summary.config.storage == Storage::File { storage } else { memory } += summary.state.bytes;
                stream_detail.extend(wants_streams.then(|| StreamDetail {
                    name: summary.config.name.clone(),
                    created: summary.created,
                    cluster: ClusterInfo { leader: self.server_name.clone() },
                    config: options.config.then(|| response::reported(&summary.config)),
                    origins: summary.gauges.read(&summary.config, now),
                    state: summary.state,
                    consumer_detail: Vec::new(),
                    shard: address.shard.0,
                    has_failed: listing.outage().is_some(),
                    offline_reason: listing.offline_cause(),
                    address,
                }));
            }
            report.account_details.extend(detail);
        }
        if options.raft {
            (report.streams_leader, report.consumers_leader) = (report.streams, report.consumers);
        }
        report
    }

    fn describe_unserved(&self, js_accounts: &[(AccountId, Arc<JetStreamAccount>)], details_max: usize) -> Unserved {
        let mut unserved = Unserved::default();
        for (id, js_account) in js_accounts {
            for (_, listing) in self.registry.listings(*id) {
                let Some(StreamSummary { config, state, .. }) = listing.summary() else { continue };
                unserved.streams += 1;
                unserved.messages += state.messages;
                unserved.bytes += state.bytes;
                unserved.stream_detail.extend((unserved.streams <= details_max).then(|| UnservedStream {
                    account: js_account.name.to_string(),
                    name: config.name.clone(),
                    storage: config.storage,
                    messages: state.messages,
                    bytes: state.bytes,
                    offline_reason: listing.offline_cause(),
                }));
            }
        }
        unserved
    }

    /// A report that has counted no stream yet; `None` if a reload has turned JetStream off.
    fn outline(&self, accounts: usize) -> Option<Report> {
        let config = Some(self.config()).filter(|config| config.is_on)?;
        let (settings, capacity) = (&config.settings, self.registry.quota.capacity());
        Some(Report {
            stats: Stats { accounts, api: self.registry.api.stats(), ..Stats::default() },
            disabled: false,
            config: Settings {
                max_memory: capacity.memory_bytes,
                max_storage: capacity.file_bytes,
                store_dir: self.directory.display().to_string(),
                sync_interval: match settings.sync_interval {
                    SyncInterval::Always => USUAL_SYNC_INTERVAL,
                    SyncInterval::Every(interval) => Nanos::from(interval),
                },
                sync_always: settings.sync_interval == SyncInterval::Always,
                domain: self.domain().into(),
                strict: settings.strict,
            },
            limits: Some(ServerLimits {
                max_request_batch: settings.limits.max_request_batch,
                max_ack_pending: settings.limits.max_ack_pending,
                max_duplicate_window: settings.limits.duplicate_window.map(Nanos::from),
                max_batch_inflight_per_stream: settings.limits.batch.max_inflight_per_stream,
                max_batch_inflight_total: settings.limits.batch.max_inflight_total,
                max_batch_size: settings.limits.batch.max_msgs,
                max_batch_timeout: settings.limits.batch.timeout.map(Nanos::from),
                default_max_consumers: settings.limits.default_max_consumers.map_or(-1, i64::from),
            }),
            total: accounts,
            ..Report::default()
        })
    }
}

impl Report {
    fn count(&mut self, summary: &StreamSummary) {
        summary.add_to(&mut self.stats.usage);
        self.streams += 1;
        self.consumers += summary.state.consumer_count;
        self.messages += summary.state.messages;
        self.bytes += summary.state.bytes;
    }
}

impl AccountDetail {
    fn new(js_account: &JetStreamAccount) -> Self {
        let (name, limits) = (js_account.name.to_string(), js_account.quota.capacity());
        let usage =
            Usage { reserved_memory: limits.memory_bytes, reserved_storage: limits.file_bytes, ..Usage::default() };
        let stats = Stats { usage, api: js_account.api.stats(), ..Stats::default() };
        Self { id: name.clone(), name, stats, stream_detail: Vec::new() }
    }
}
