//! The broker as its streams' [`Host`]: each call goes to the trie, the registry or the rings.

use std::sync::Arc;

use super::Service;
use super::address::{Address, CommandKind};
use super::api::{ApiError, Storage, StreamConfig};
use super::catalog::Proposal;
use super::host::{BatchUsage, Host, SharedLimits, StreamUsage};
use crate::base::ids::{AccountId, ConnAddr, EntryKind, ShardId};
use crate::config;
use crate::store::Durability;
use crate::subject::Walk;
use crate::sublist::Target;

impl Host for Service {
    fn startup_settings(&self) -> &config::JetStream {
        &self.settings
    }

    fn server_name(&self) -> &str {
        &self.server_name
    }

    fn max_payload(&self) -> usize {
        Service::max_payload(self)
    }

    fn durability(&self, config: &StreamConfig) -> Durability {
        Service::durability(self, config)
    }

    fn set_subscription(&self, filter: &str, address: Address, kind: CommandKind, is_on: bool) {
        self.listen(filter, address, kind, is_on);
    }

    fn set_watch(&self, account: AccountId, subject: &[u8], watcher: Address, is_on: bool) {
        self.sublist.watch(account, subject, watcher.target(CommandKind::Interest), is_on);
    }

    fn has_interest(&self, shard: ShardId, account: AccountId, subject: &[u8], walk: &mut Walk) -> bool {
        self.sublist.has_listener(shard, account, subject, walk)
    }

    fn is_captured(&self, shard: ShardId, account: AccountId, subject: &[u8]) -> bool {
        let captures = |Target { sub, .. }: &Target| match sub.kind() {
            EntryKind::Subscription | EntryKind::Link(_) => false,
            EntryKind::JetStream => Address::parts(*sub).0 == CommandKind::Publish,
            EntryKind::Import(_) | EntryKind::Responses => true,
        };
        self.sublist.has_plain(shard, account, subject, captures)
    }

    fn find_subscriber(&self, shard: ShardId, account: AccountId, subject: &[u8], group: &[u8]) -> Option<ConnAddr> {
        self.sublist.subscriber(shard, account, subject, group).map(|target| target.conn)
    }

    fn set_congested(&self, address: Address, is_congested: bool) {
        self.rings.set_congested(address.shard, address.conn().conn(), is_congested);
    }

    fn find_account(&self, name: &str) -> Option<AccountId> {
        self.sublist.find_account(name)
    }

    fn system_account(&self) -> AccountId {
        self.enrol(&self.config().system_account)
    }

    fn count_request(&self, account: AccountId, is_error: bool) -> Arc<str> {
        let js_account = self.registry.js_account(account);
        if js_account.is_served() {
            js_account.api.count(is_error);
            self.registry.api.count(is_error);
        }
        Arc::clone(&js_account.name)
    }

    fn has_stream(&self, account: AccountId, name: &str) -> bool {
        self.registry.find(account, name).is_some()
    }

    fn stream_config(&self, account: AccountId, name: &str) -> Option<Arc<StreamConfig>> {
        self.registry.config(account, name)
    }

    fn check_origins(
        &self,
        account: AccountId,
        config: StreamConfig,
        pedantic: bool,
    ) -> Result<StreamConfig, ApiError> {
        self.check_lineage(account, config, pedantic)
    }

    fn propose_update(&self, address: Address, config: &Arc<StreamConfig>) -> Proposal {
        self.registry.propose_update(self, address, Arc::clone(config))
    }

    fn confirm_update(&self, address: Address) -> Proposal {
        self.registry.confirm_update(self, address.slot)
    }

    fn bring_online(&self, address: Address, config: &Arc<StreamConfig>) {
        self.registry.bring_online(self, address, config);
    }

    fn propose_removal(&self, address: Address) -> Proposal {
        self.registry.propose_removal(self, address.slot)
    }

    fn claim_direct_gets(&self, account: AccountId, origin: &str) -> bool {
        self.registry.direct_get_claims.claim(account, origin)
    }

    fn release_direct_gets(&self, account: AccountId, origin: String) {
        self.registry.direct_get_claims.release(account, origin);
    }

    fn shared_limits(&self) -> SharedLimits {
        SharedLimits {
            quota: Arc::clone(&self.registry.quota),
            memory: Arc::clone(&self.memory_limit),
            rings: Arc::clone(&self.rings),
            delivery_window_bytes: self.delivery_window_bytes,
            direct_batch_bytes_enough: self.batch_bytes_enough,
            takes_short_ids: self.settings.max_dedup_pending.is_some(),
        }
    }

    fn batch_usage(&self) -> &BatchUsage {
        &self.batches
    }

    fn report_usage(&self, storage: Storage, before: StreamUsage, now: StreamUsage) {
        self.registry.quota.report(storage, before.stored_bytes, now.stored_bytes);
        self.memory_limit.report(before.memory_bytes, now.memory_bytes);
    }
}
