//! The ranges that settings must lie in, however they were given.
//!
//! The upper bounds leave room for arithmetic: sums of sizes fit in a `usize`, and any duration can be added to an
//! `Instant` or counted in nanoseconds in a `u64`.

use std::collections::HashSet;
use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::jetstream::{JetStream, SyncInterval};
use super::{Config, Runtime};
use crate::base::cpu_list::CPUS_MAX;
use crate::config::error::{ConfigError, Origin, quote};

const COUNT_MAX: usize = i32::MAX as usize;
const PENDING_BYTES_MAX: usize = 1 << 40;
const STORE_BYTES_MAX: u64 = 1 << 62;
const WINDOW_MIN: Duration = Duration::from_millis(100);
const TOKENS_MAX: usize = 255;
pub(in crate::config) const DURATION_MAX: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const CLOSED_CLIENTS_MAX: usize = 10_000_000;
/// For the names and hosts that every client is sent in INFO.
const NAME_BYTES_MAX: usize = 1024;

/// A broken rule.
pub(in crate::config) struct Violation {
    /// The keys that could have caused it, likeliest first.
    pub keys: Vec<&'static str>,
    pub cause: String,
}

impl Config {
    /// Checks that every setting is in range and that none contradicts another.
    pub fn validate(&self) -> Result<(), ConfigError> {
        ConfigError::check(violations(self).into_iter().map(|found| Origin::Unknown.problem(found.cause)).collect())
    }
}

pub(in crate::config) fn violations(config: &Config) -> Vec<Violation> {
    let (limits, runtime) = (&config.limits, &config.runtime);
    let durations = Duration::from_nanos(1)..=DURATION_MAX;
    let mut found = Findings(Vec::new());
    found.name(&["host", "listen"], Some(&config.host));
    found.name(&["server_name"], config.server_name.as_ref());
    found.name(&["client_advertise"], config.client_advertise.as_ref().map(|(host, _)| host));
    found.range("max_payload", Some(limits.max_payload), 1..=COUNT_MAX);
    found.range("max_control_line", Some(limits.max_control_line), 1..=COUNT_MAX);
    found.range("max_pending", Some(limits.max_pending), 1..=PENDING_BYTES_MAX);
    found.range("max_connections", Some(limits.max_connections), 0..=COUNT_MAX);
    found.range("max_subscriptions", limits.max_subscriptions, 1..=COUNT_MAX);
    found.range("max_subscription_tokens", limits.max_subscription_tokens, 1..=TOKENS_MAX);
    found.range("write_deadline", Some(limits.write_deadline), durations.clone());
    found.range("ping_interval", Some(limits.ping_interval), durations);
    found.range("ping_max", Some(limits.ping_max as usize), 1..=COUNT_MAX);
    found.range("shards", runtime.shards, 1..=Runtime::SHARDS_MAX);
    found.range("spin", runtime.spin, Duration::ZERO..=DURATION_MAX);
    runtime.tuning.violations().for_each(|(key, cause)| found.add(&[key], cause));
    found.range("max_closed_clients", Some(config.listeners.monitoring.max_closed_clients), 1..=CLOSED_CLIENTS_MAX);
    if let Some(cpus) = &runtime.cpus {
        found.cpus(cpus);
    }
    if let Some(jetstream) = &config.jetstream {
        found.jetstream(jetstream);
    }
    if (limits.max_pending.saturating_add(1)..=COUNT_MAX).contains(&limits.max_payload) {
        let cause = format!("{} is more than max_pending, which is {}", limits.max_payload, limits.max_pending);
        found.add(&["max_payload", "max_pending"], cause);
    }
    let (grace, duration) = (config.lame_duck_grace_period, config.lame_duck_duration);
    if grace >= duration {
        let cause = format!("{grace:?} is not less than lame_duck_duration, which is {duration:?}");
        found.add(&["lame_duck_grace_period", "lame_duck_duration"], cause);
    }
    found.0
}

struct Findings(Vec<Violation>);

impl Findings {
    fn add(&mut self, keys: &[&'static str], cause: String) {
        self.0.push(Violation { keys: keys.into(), cause: format!("{}: {cause}", keys[0]) });
    }

    fn range<T: PartialOrd + Debug>(&mut self, key: &'static str, value: Option<T>, range: RangeInclusive<T>) {
        if let Some(value) = value.filter(|value| !range.contains(value)) {
            self.add(&[key], format!("{value:?} is not between {:?} and {:?}", range.start(), range.end()));
        }
    }

    fn name(&mut self, keys: &[&'static str], name: Option<&String>) {
        let Some(name) = name else { return };
        if name.is_empty() {
            self.add(keys, "the name is empty".into());
        } else if name.len() > NAME_BYTES_MAX {
            self.add(keys, format!("the name is longer than {NAME_BYTES_MAX} bytes"));
        } else if name.contains(|c: char| c.is_whitespace() || c.is_control()) {
            self.add(keys, format!("{} cannot contain spaces or control characters", quote(name)));
        }
    }

    fn jetstream(&mut self, jetstream: &JetStream) {
        let limits = &jetstream.limits;
        self.range("max_memory_store", jetstream.max_memory_store, 0..=STORE_BYTES_MAX);
        self.range("max_file_store", jetstream.max_file_store, 0..=STORE_BYTES_MAX);
        self.range("max_memory_stream_bytes", jetstream.max_memory_stream_bytes, 1..=STORE_BYTES_MAX);
        self.range("max_file_stream_bytes", jetstream.max_file_stream_bytes, 1..=STORE_BYTES_MAX);
        self.range("max_dedup_pending", jetstream.max_dedup_pending, WINDOW_MIN..=DURATION_MAX);
        self.range("duplicate_window", limits.duplicate_window, WINDOW_MIN..=DURATION_MAX);
        self.range("max_ack_pending", limits.max_ack_pending, 1..=COUNT_MAX as u32);
        self.range("max_request_batch", limits.max_request_batch, 1..=COUNT_MAX as u32);
        self.range("default_max_consumers", limits.default_max_consumers, 1..=COUNT_MAX as u32);
        if let SyncInterval::Every(interval) = jetstream.sync_interval {
            self.range("sync_interval", Some(interval), Duration::from_millis(1)..=DURATION_MAX);
        }
        if jetstream.store_dir.as_ref().is_some_and(|path| path.as_os_str().is_empty()) {
            self.add(&["store_dir"], "the path is empty".into());
        }
    }

    fn cpus(&mut self, cpus: &[usize]) {
        let mut seen = HashSet::new();
        if cpus.is_empty() {
            self.add(&["cpus"], "the list is empty".into());
        } else if let Some(cpu) = cpus.iter().find(|&cpu| !seen.insert(cpu)) {
            self.add(&["cpus"], format!("CPU {cpu} is listed twice"));
        }
        self.range("cpus", cpus.iter().copied().max(), 0..=CPUS_MAX - 1);
    }
}
