//! A [`Host`] for unit tests. It records what a stream asks of it, and has the subscribers that a test gives it.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};

use super::{BatchUsage, Host, SharedLimits, StreamUsage};
use crate::base::ids::{AccountId, ConnAddr, ShardId};
use crate::config;
use crate::jetstream::address::{Address, CommandKind};
use crate::jetstream::api::{ApiError, Storage, StreamConfig};
use crate::jetstream::catalog::Proposal;
use crate::jetstream::catalog::account::{Capacity, Quota};
use crate::jetstream::catalog::memory_limit::MemoryLimit;
use crate::jetstream::context::{Readiness, Subscribers};
use crate::jetstream::output::OutputQueue;
use crate::rings::{RingLimits, Rings};
use crate::store::Durability;
use crate::subject::{Walk, filter_matches};

const MAX_PAYLOAD: usize = 1 << 20;

/// What a test may set up and look at.
#[derive(Default)]
pub struct State {
    /// The filters that clients subscribe to.
    pub clients: BTreeSet<String>,
    /// The subjects whose subscribers have no room for more.
    pub busy: BTreeSet<String>,
    /// The subjects that other streams capture.
    pub captured: BTreeSet<String>,
    /// The subscriptions of the stream under test.
    pub subscriptions: Vec<(String, CommandKind)>,
    /// The subjects on which that stream watches for subscribers.
    pub watches: Vec<String>,
    /// What the stream has asked of the catalog, in order.
    pub catalog_calls: Vec<&'static str>,
    /// While this is `Some`, the catalog keeps its proposals there, with the outcomes that they are to have.
    pub undecided: Option<Vec<(Proposal, Result<Address, ApiError>)>>,
}

pub struct FakeHost {
    pub quota: Arc<Quota>,
    state: Mutex<State>,
    settings: config::JetStream,
    batches: BatchUsage,
}

impl FakeHost {
    pub fn new() -> Arc<Self> {
        let quota = Quota::default();
        quota.set_capacity(Capacity { memory_bytes: Quota::UNLIMITED, file_bytes: Quota::UNLIMITED });
        let (state, settings, batches) = Default::default();
        Arc::new(Self { quota: Arc::new(quota), state, settings, batches })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Decides the proposals that have waited.
    pub fn agree(&self) {
        let mut state = self.state();
        let undecided = state.undecided.iter_mut().flat_map(|undecided| undecided.drain(..));
        undecided.for_each(|(proposal, outcome)| proposal.decide(outcome));
    }

    fn propose(&self, call: &'static str, outcome: Result<Address, ApiError>) -> Proposal {
        let (mut state, proposal) = (self.state(), Proposal::default());
        state.catalog_calls.extend(outcome.is_ok().then_some(call));
        match &mut state.undecided {
            Some(undecided) => undecided.push((proposal.clone(), outcome)),
            None => proposal.decide(outcome),
        }
        proposal
    }

    fn has_client(&self, subject: &[u8]) -> bool {
        self.state().clients.iter().any(|filter| filter_matches(filter.as_bytes(), subject))
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8(bytes.into()).unwrap()
}

fn toggle<T: PartialEq>(list: &mut Vec<T>, item: T, is_on: bool) {
    if is_on {
        list.push(item);
    } else {
        list.remove(list.iter().position(|other| *other == item).expect("only what was started is stopped"));
    }
}

impl Host for FakeHost {
    fn startup_settings(&self) -> &config::JetStream {
        &self.settings
    }

    fn server_name(&self) -> &str {
        "test"
    }

    fn max_payload(&self) -> usize {
        MAX_PAYLOAD
    }

    fn durability(&self, _: &StreamConfig) -> Durability {
        Durability::Always
    }

    fn set_subscription(&self, filter: &str, _: Address, kind: CommandKind, is_on: bool) {
        toggle(&mut self.state().subscriptions, (filter.into(), kind), is_on);
    }

    fn set_watch(&self, _: AccountId, subject: &[u8], _: Address, is_on: bool) {
        toggle(&mut self.state().watches, text(subject), is_on);
    }

    fn has_interest(&self, shard: ShardId, account: AccountId, subject: &[u8], _: &mut Walk) -> bool {
        self.has_client(subject) || self.is_captured(shard, account, subject)
    }

    fn is_captured(&self, _: ShardId, _: AccountId, subject: &[u8]) -> bool {
        self.state().captured.contains(&text(subject))
    }

    fn find_subscriber(&self, _: ShardId, _: AccountId, subject: &[u8], _: &[u8]) -> Option<ConnAddr> {
        self.state().clients.contains(&text(subject)).then(ConnAddr::default)
    }

    fn set_congested(&self, _: Address, _: bool) {}

    fn find_account(&self, _: &str) -> Option<AccountId> {
        None
    }

    fn system_account(&self) -> AccountId {
        AccountId::GLOBAL
    }

    fn count_request(&self, _: AccountId, _: bool) -> Arc<str> {
        config::GLOBAL_ACCOUNT.into()
    }

    fn has_stream(&self, _: AccountId, _: &str) -> bool {
        false
    }

    fn stream_config(&self, _: AccountId, _: &str) -> Option<Arc<StreamConfig>> {
        None
    }

    fn check_origins(&self, _: AccountId, config: StreamConfig, _: bool) -> Result<StreamConfig, ApiError> {
        Ok(config)
    }

    fn propose_update(&self, address: Address, config: &Arc<StreamConfig>) -> Proposal {
        let overlaps = config.subjects.iter().any(|subject| self.state().captured.contains(subject));
        self.propose("update", if overlaps { Err(ApiError::subjects_overlap()) } else { Ok(address) })
    }

    fn confirm_update(&self, address: Address) -> Proposal {
        self.propose("confirm_update", Ok(address))
    }

    fn bring_online(&self, _: Address, _: &Arc<StreamConfig>) {
        self.state().catalog_calls.push("bring_online");
    }

    fn propose_removal(&self, address: Address) -> Proposal {
        self.propose("removal", Ok(address))
    }

    fn claim_direct_gets(&self, _: AccountId, _: &str) -> bool {
        true
    }

    fn release_direct_gets(&self, _: AccountId, _: String) {}

    fn shared_limits(&self) -> SharedLimits {
        SharedLimits {
            quota: Arc::clone(&self.quota),
            memory: Arc::new(MemoryLimit::new(None)),
            rings: Arc::new(Rings::new(1, RingLimits::for_max_pending(MAX_PAYLOAD))),
            delivery_window_bytes: 4 << 20,
            direct_batch_bytes_enough: MAX_PAYLOAD,
            takes_short_ids: false,
        }
    }

    fn batch_usage(&self) -> &BatchUsage {
        &self.batches
    }

    fn report_usage(&self, storage: Storage, before: StreamUsage, now: StreamUsage) {
        self.quota.report(storage, before.stored_bytes, now.stored_bytes);
    }
}

impl Subscribers for &FakeHost {
    fn readiness(&mut self, _: AccountId, subject: &[u8], _: ConnAddr) -> Readiness {
        if !self.has_client(subject) {
            Readiness::NoInterest
        } else if self.state().busy.contains(&text(subject)) {
            Readiness::Busy
        } else {
            Readiness::Ready
        }
    }
}

/// An output, as its subscriber would get it.
#[derive(Debug, Clone, PartialEq)]
pub struct Sent {
    pub destination: String,
    pub subject: String,
    pub reply: String,
    pub headers: String,
    pub payload: String,
}

impl Sent {
    /// Takes all the outputs that are ready.
    pub fn drain(outputs: &mut OutputQueue) -> Vec<Self> {
        let mut sent = Vec::new();
        while let Some(batch) = outputs.poll() {
            sent.extend(batch.outputs().map(|output| Self {
                destination: text(output.destination),
                subject: text(output.message.subject),
                reply: text(output.message.reply()),
                headers: text(output.message.headers()),
                payload: text(output.message.payload()),
            }));
        }
        sent
    }

    /// The status of a message that has one, such as `404 No Messages`, and otherwise its payload.
    pub fn summary(&self) -> &str {
        self.headers.strip_prefix("NATS/1.0 ").and_then(|rest| rest.lines().next()).unwrap_or(&self.payload)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.payload).unwrap()
    }
}
