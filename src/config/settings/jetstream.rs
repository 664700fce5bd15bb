//! JetStream's settings.

use std::path::PathBuf;
use std::time::Duration;

/// Where streams are kept, and what they may use.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct JetStream {
    /// The directory that holds file streams. Unless given, it is in `$STATE_DIRECTORY` or the user's data directory.
    pub store_dir: Option<PathBuf>,
    /// Bytes in all memory streams together; chosen at start-up unless given.
    pub max_memory_store: Option<u64>,
    /// Bytes in all file streams together. Unless given, it follows the room on the disk.
    pub max_file_store: Option<u64>,
    /// When what is written reaches stable storage.
    pub sync_interval: SyncInterval,
    /// Bytes in each memory stream, including one that sets no `max_bytes`.
    pub max_memory_stream_bytes: Option<u64>,
    /// Bytes in each file stream, including one that sets no `max_bytes`.
    pub max_file_stream_bytes: Option<u64>,
    /// The duplicate window of a stream that sets none, in place of two minutes. Makes `Msg-ID` deduplicate too.
    pub max_dedup_pending: Option<Duration>,
    /// Bytes of file streams' messages and indexes that all shards together keep in memory. The kernel caches more.
    pub cache_size: u64,
    /// Refuses API requests that hold unknown fields.
    pub strict: bool,
    /// Ceilings on what streams and consumers may ask for.
    pub limits: JetStreamLimits,
    /// The API also answers under `$JS.<domain>.API`. It is one token of a subject.
    pub(crate) domain: Option<String>,
}

impl Default for JetStream {
    fn default() -> Self {
        Self {
            store_dir: None,
            max_memory_store: None,
            max_file_store: None,
            sync_interval: SyncInterval::Always,
            max_memory_stream_bytes: None,
            max_file_stream_bytes: None,
            max_dedup_pending: None,
            cache_size: 64 << 20,
            strict: true,
            limits: JetStreamLimits::default(),
            domain: None,
        }
    }
}

/// When what is written reaches stable storage.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum SyncInterval {
    /// Before it is acknowledged.
    #[default]
    Always,
    /// On a timer. An ack then means that the operating system has the message, which a power cut can still lose.
    Every(Duration),
}

/// Ceilings on what streams and consumers may ask for. `None` sets none.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct JetStreamLimits {
    /// On a consumer's `max_ack_pending`.
    pub max_ack_pending: Option<u32>,
    /// On a pull consumer's `max_batch`.
    pub max_request_batch: Option<u32>,
    /// On a stream's `duplicate_window`.
    pub duplicate_window: Option<Duration>,
    /// On the consumers of a stream that sets no `max_consumers`.
    pub default_max_consumers: Option<u32>,
    /// On atomic and fast batches.
    pub batch: BatchLimits,
}

/// Ceilings on the batches that publishers have open. `None` is the default.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct BatchLimits {
    /// On those of each kind in one stream: 50 atomic and 1,000 fast ones.
    pub max_inflight_per_stream: Option<u32>,
    /// On those of each kind in all streams: 1,000 atomic and 50,000 fast ones.
    pub max_inflight_total: Option<u32>,
    /// On the messages of an atomic batch: 1,000.
    pub max_msgs: Option<u32>,
    /// On the time between two messages: 10 seconds.
    pub timeout: Option<Duration>,
}

impl BatchLimits {
    /// In one stream, and in all.
    pub(crate) fn atomic_batches_max(&self) -> (u32, u32) {
        (self.max_inflight_per_stream.unwrap_or(50), self.max_inflight_total.unwrap_or(1000))
    }

    pub(crate) fn fast_batches_max(&self) -> (u32, u32) {
        (self.max_inflight_per_stream.unwrap_or(1000), self.max_inflight_total.unwrap_or(50_000))
    }

    pub(crate) fn messages_max(&self) -> u32 {
        self.max_msgs.unwrap_or(1000)
    }

    pub(crate) fn silence_max(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(10))
    }
}

impl Default for JetStreamLimits {
    fn default() -> Self {
        Self {
            max_ack_pending: None,
            max_request_batch: None,
            duplicate_window: None,
            default_max_consumers: Some(100_000),
            batch: BatchLimits::default(),
        }
    }
}
