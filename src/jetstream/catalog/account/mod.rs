//! An account as JetStream knows it: what it may use, and what it does. A publish reads both without a lock.

mod changes;
pub mod listing;
mod purge;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use crossbeam_utils::CachePadded;

use crate::config::{AccountJetStream, JetStream};
use crate::jetstream::api::response::{AccountLimits, ApiStats};
use crate::jetstream::api::{ConsumerDefaults, Storage, StreamDefaults};
use crate::jetstream::outbound_import::OutboundImport;

/// What streams together may hold.
#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    pub memory_bytes: u64,
    pub file_bytes: u64,
}

impl Capacity {
    pub fn of(self, storage: Storage) -> u64 {
        match storage {
            Storage::Memory => self.memory_bytes,
            Storage::File => self.file_bytes,
        }
    }
}

/// The bytes in all streams of an account, or of the server, by `Storage`.
#[derive(Default)]
pub struct Quota {
    /// Each stream adds its change once per turn.
    used_bytes: CachePadded<[AtomicU64; 2]>,
    bytes_max: [AtomicU64; 2],
}

impl Quota {
    pub const UNLIMITED: u64 = u64::MAX;

    pub fn set_capacity(&self, Capacity { memory_bytes, file_bytes }: Capacity) {
        self.bytes_max[Storage::Memory as usize].store(memory_bytes, Ordering::Relaxed);
        self.bytes_max[Storage::File as usize].store(file_bytes, Ordering::Relaxed);
    }

    pub fn set_file_bytes_max(&self, bytes: u64) {
        self.bytes_max[Storage::File as usize].store(bytes, Ordering::Relaxed);
    }

    pub fn file_bytes_used(&self) -> u64 {
        self.used_bytes(Storage::File)
    }

    pub fn capacity(&self) -> Capacity {
        Capacity { memory_bytes: self.bytes_max(Storage::Memory), file_bytes: self.bytes_max(Storage::File) }
    }

    #[inline]
    pub fn bytes_max(&self, storage: Storage) -> u64 {
        self.bytes_max[storage as usize].load(Ordering::Relaxed)
    }

    #[inline]
    pub fn used_bytes(&self, storage: Storage) -> u64 {
        self.used_bytes[storage as usize].load(Ordering::Relaxed)
    }

    /// Whether it would be over its limit if a stream that last reported `before` held `now`.
    #[inline]
    pub fn is_exceeded_by(&self, storage: Storage, before: u64, now: u64) -> bool {
        let bytes_max = self.bytes_max(storage);
        bytes_max != Self::UNLIMITED && (self.used_bytes(storage) + now).saturating_sub(before) > bytes_max
    }

    /// What the other streams leave to one that last reported `before`.
    pub fn room_for(&self, storage: Storage, before: u64) -> u64 {
        self.bytes_max(storage).saturating_sub(self.used_bytes(storage).saturating_sub(before))
    }

    pub fn report(&self, storage: Storage, before: u64, now: u64) {
        self.used_bytes[storage as usize].fetch_add(now.wrapping_sub(before), Ordering::Relaxed);
    }
}

impl crate::jetstream::Service {
    /// Of all accounts together.
    pub fn quota(&self) -> &Quota {
        &self.registry.quota
    }
}

/// Requests to the API that have been answered.
#[derive(Default)]
pub struct ApiCounts {
    total: AtomicU64,
    errors: AtomicU64,
}

impl ApiCounts {
    pub fn count(&self, is_error: bool) {
        self.total.fetch_add(1, Ordering::Relaxed);
        self.errors.fetch_add(is_error.into(), Ordering::Relaxed);
    }

    pub fn stats(&self) -> ApiStats {
        let [total, errors] = [&self.total, &self.errors].map(|count| count.load(Ordering::Relaxed));
        ApiStats { total, errors, ..ApiStats::default() }
    }
}

/// What an account's new and changed streams and consumers are held to: the stricter of its limits and the server's.
#[derive(Debug, Clone, Copy, Default)]
pub struct EffectiveLimits {
    pub limits: AccountJetStream,
    pub streams: StreamDefaults,
    pub consumers: ConsumerDefaults,
    pub batches: crate::config::BatchLimits,
}

impl EffectiveLimits {
    pub fn new(settings: &JetStream, limits: AccountJetStream) -> Self {
        let lower = |server: Option<u64>, own: Option<u64>| server.into_iter().chain(ceiling(own)).min();
        let narrow = |count: u64| u32::try_from(count).unwrap_or(u32::MAX);
        let (streams, consumers) = (StreamDefaults::from(settings), ConsumerDefaults::from(settings));
        Self {
            limits,
            batches: settings.limits.batch,
            streams: StreamDefaults {
                memory_stream_bytes_max: lower(streams.memory_stream_bytes_max, limits.memory_max_stream_bytes),
                file_stream_bytes_max: lower(streams.file_stream_bytes_max, limits.store_max_stream_bytes),
                needs_max_bytes: limits.max_bytes_required,
                ..streams
            },
            consumers: ConsumerDefaults {
                ack_pending_max: lower(consumers.ack_pending_max.map(u64::from), limits.max_ack_pending).map(narrow),
                account_consumers_max: ceiling(limits.max_consumers).map(narrow),
                ..consumers
            },
        }
    }

    pub fn streams_max(&self) -> Option<u64> {
        ceiling(self.limits.max_streams)
    }

    pub fn reported(&self) -> AccountLimits {
        let Self { limits, streams, .. } = self;
        let or_none = |limit: Option<u64>| limit.map_or(-1, |limit| limit.try_into().unwrap_or(i64::MAX));
        AccountLimits {
            max_memory: or_none(limits.max_memory),
            max_storage: or_none(limits.max_store),
            max_streams: or_none(limits.max_streams),
            max_consumers: or_none(limits.max_consumers),
            max_ack_pending: or_none(limits.max_ack_pending),
            memory_max_stream_bytes: or_none(streams.memory_stream_bytes_max.or(limits.memory_max_stream_bytes)),
            storage_max_stream_bytes: or_none(streams.file_stream_bytes_max.or(limits.store_max_stream_bytes)),
            max_bytes_required: limits.max_bytes_required,
        }
    }
}

/// Zero sets no limit, except on an account's bytes.
fn ceiling(limit: Option<u64>) -> Option<u64> {
    limit.filter(|&limit| limit > 0)
}

/// It lasts as long as the broker, whether or not its account has JetStream, or is still in the config.
#[derive(Default)]
pub struct JetStreamAccount {
    pub name: Arc<str>,
    pub quota: Quota,
    pub api: ApiCounts,
    is_served: AtomicBool,
    /// The last that it had, for commands that were on their way when it lost JetStream.
    effective_limits: Mutex<EffectiveLimits>,
    outbound_imports: Mutex<Arc<[OutboundImport]>>,
}

impl JetStreamAccount {
    pub fn named(name: Arc<str>) -> Self {
        Self { name, ..Self::default() }
    }

    /// Whether it has JetStream.
    pub fn is_served(&self) -> bool {
        self.is_served.load(Ordering::Acquire)
    }

    pub fn effective_limits(&self) -> EffectiveLimits {
        *self.effective_limits.lock().expect("a panic aborts")
    }

    pub fn outbound_imports(&self) -> Arc<[OutboundImport]> {
        Arc::clone(&self.outbound_imports.lock().expect("a panic aborts"))
    }

    /// Returns whether they have changed.
    pub fn set_outbound_imports(&self, new: &[OutboundImport]) -> bool {
        *std::mem::replace(&mut *self.outbound_imports.lock().expect("a panic aborts"), new.into()) != *new
    }

    /// `None` takes JetStream away. Returns whether it has come or gone.
    pub fn set_effective_limits(&self, effective_limits: Option<EffectiveLimits>) -> bool {
        if let Some(effective_limits) = effective_limits {
            let [memory_bytes, file_bytes] = [effective_limits.limits.max_memory, effective_limits.limits.max_store]
                .map(|max| max.unwrap_or(Quota::UNLIMITED));
            self.quota.set_capacity(Capacity { memory_bytes, file_bytes });
            *self.effective_limits.lock().expect("a panic aborts") = effective_limits;
        }
        self.is_served.swap(effective_limits.is_some(), Ordering::AcqRel) != effective_limits.is_some()
    }
}
