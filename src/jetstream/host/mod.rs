//! [`Host`] is all that a stream can ask of the server around it: routing, the catalog and quotas.
//!
//! The broker's host is the `Service`. A unit test builds a stream on a `FakeHost`, with no trie and no catalog.
//!
//! Calls to a host are indirect and may take a lock, so none is made for an ordinary publish, delivery or ack. What
//! those need is in [`SharedLimits`], which a host hands out once.

#[cfg(test)]
pub mod fake;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::address::{Address, CommandKind};
use super::api::{ApiError, Storage, StreamConfig};
use super::catalog::Proposal;
use super::catalog::account::Quota;
use super::catalog::memory_limit::MemoryLimit;
use crate::base::ids::{AccountId, ConnAddr, ShardId};
use crate::config;
use crate::rings::Rings;
use crate::store::Durability;
use crate::subject::Walk;

/// A `shard` parameter names the caller's shard, under which the trie is read.
pub trait Host: Send + Sync {
    // The server's settings.

    /// The JetStream settings as they were at start-up.
    fn startup_settings(&self) -> &config::JetStream;
    fn server_name(&self) -> &str;
    /// The limit that is in force, which a reload may change.
    fn max_payload(&self) -> usize;
    /// When a commit of a stream with this config counts as done.
    fn durability(&self, config: &StreamConfig) -> Durability;

    /// The JetStream domain, which is empty if the server has none.
    fn domain(&self) -> &str {
        self.startup_settings().domain.as_deref().unwrap_or_default()
    }

    // Routing.

    /// Starts or stops sending the messages that match `filter` to the stream at `address`, as commands of this kind.
    fn set_subscription(&self, filter: &str, address: Address, kind: CommandKind, is_on: bool);
    /// Starts or stops telling `watcher` when a subscription to exactly `subject` comes or goes. Each start needs a stop.
    fn set_watch(&self, account: AccountId, subject: &[u8], watcher: Address, is_on: bool);
    /// Whether a message to `subject` would reach anybody. `walk` is scratch space.
    fn has_interest(&self, shard: ShardId, account: AccountId, subject: &[u8], walk: &mut Walk) -> bool;
    /// Whether a stream would store a message to `subject`, or an import would take it to where one might.
    fn is_captured(&self, shard: ShardId, account: AccountId, subject: &[u8]) -> bool;
    /// A connection that subscribes to exactly `subject`: in the queue `group`, or in no group if that is empty.
    fn find_subscriber(&self, shard: ShardId, account: AccountId, subject: &[u8], group: &[u8]) -> Option<ConnAddr>;
    /// Asks the publishers to the stream at `address` to pause, or lets them go on.
    fn set_congested(&self, address: Address, is_congested: bool);

    // Accounts.

    fn find_account(&self, name: &str) -> Option<AccountId>;
    fn system_account(&self) -> AccountId;
    /// Counts an answered API request in the statistics of its account and of the server. Returns the account's name.
    fn count_request(&self, account: AccountId, is_error: bool) -> Arc<str>;

    // The catalog. A change may have to wait there, and changes take effect in order.

    /// Whether the account has a stream of this name, online or not.
    fn has_stream(&self, account: AccountId, name: &str) -> bool;
    /// `None` if the account has no such stream, or the stream is offline.
    fn stream_config(&self, account: AccountId, name: &str) -> Option<Arc<StreamConfig>>;
    /// Checks a config against the streams that it mirrors or sources, and completes it from them.
    fn check_origins(&self, account: AccountId, config: StreamConfig, pedantic: bool)
    -> Result<StreamConfig, ApiError>;
    /// Claims the subjects and the space that a stream's new config needs. The old config's subjects stay claimed.
    fn propose_update(&self, address: Address, config: &Arc<StreamConfig>) -> Proposal;
    /// Gives up the subjects that only a stream's former configs had, now that its update is durable.
    fn confirm_update(&self, address: Address) -> Proposal;
    /// Gives a stream that was offline its real config.
    fn bring_online(&self, address: Address, config: &Arc<StreamConfig>);
    /// Gives up a stream's name, subjects and space, now that it has no files.
    fn propose_removal(&self, address: Address) -> Proposal;
    /// Claims the right to answer the direct gets for a stream that is absent. Only one mirror at a time succeeds.
    fn claim_direct_gets(&self, account: AccountId, origin: &str) -> bool;
    fn release_direct_gets(&self, account: AccountId, origin: String);

    // Quotas.

    fn shared_limits(&self) -> SharedLimits;
    fn batch_usage(&self) -> &BatchUsage;
    /// Replaces a stream's share of what the server holds.
    fn report_usage(&self, storage: Storage, before: StreamUsage, now: StreamUsage);
}

/// The server's limits that streams read for every message, with no lock and no indirect call.
pub struct SharedLimits {
    /// The bytes in the streams of all accounts.
    pub quota: Arc<Quota>,
    pub memory: Arc<MemoryLimit>,
    /// Says which streams must wait for a congested stream that captures their outputs.
    pub rings: Arc<Rings>,
    /// The deliveries that one shard may have on their way to connections.
    pub delivery_window_bytes: usize,
    /// A batch of direct gets ends at this size, so that it cannot make a slow consumer of whoever asked for it.
    pub direct_batch_bytes_enough: usize,
    /// Whether a publish may give its id in the short header.
    pub takes_short_ids: bool,
}

/// What one stream counts for in the server's quotas.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct StreamUsage {
    /// The size of its messages, as nats-server counts it.
    pub stored_bytes: u64,
    /// The memory that its messages really take, for the default memory limit.
    pub memory_bytes: u64,
}

/// What the open batches of all streams have taken.
#[derive(Default)]
pub struct BatchUsage {
    pub atomic: Arc<AtomicUsize>,
    pub fast: Arc<AtomicUsize>,
    pub staged_bytes: Arc<AtomicUsize>,
}
