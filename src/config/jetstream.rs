//! JetStream's settings, and the keys of the `jetstream` block that set them.

use std::path::PathBuf;
use std::time::Duration;

use super::keys::{Key, key};
use super::settings::Config;
use super::value::Value;

/// Where streams are kept, and what they may use.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct JetStream {
    /// The directory that holds file streams; chosen at start-up unless given.
    pub store_dir: Option<PathBuf>,
    /// Bytes in all memory streams together; chosen at start-up unless given.
    pub max_memory_store: Option<u64>,
    /// Bytes in all file streams together; chosen at start-up unless given.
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
}

impl Default for JetStreamLimits {
    fn default() -> Self {
        Self {
            max_ack_pending: None,
            max_request_batch: None,
            duplicate_window: None,
            default_max_consumers: Some(100_000),
        }
    }
}

pub(super) const KEYS: &[Key] = &[
    key(&["store_dir", "storedir", "store"], store_dir),
    key(&["max_memory_store", "max_mem_store", "max_mem"], |c, v| size(v).map(|n| of(c).max_memory_store = n)),
    key(&["max_file_store", "max_file"], |c, v| size(v).map(|n| of(c).max_file_store = n)),
    key(&["sync_interval", "sync"], sync_interval),
    key(&["max_memory_stream_bytes"], |c, v| cap(v).map(|n| of(c).max_memory_stream_bytes = n)),
    key(&["max_file_stream_bytes"], |c, v| cap(v).map(|n| of(c).max_file_stream_bytes = n)),
    key(&["max_dedup_pending"], |c, v| window(v).map(|time| of(c).max_dedup_pending = time)),
    key(&["cache_size"], |c, v| size(v)?.ok_or_else(|| v.mismatch("a size")).map(|n| of(c).cache_size = n)),
    key(&["strict"], |c, v| v.boolean().map(|on| of(c).strict = on)),
    // These size the queues and logs inside nats-server, and promise nothing to a client.
    key(&["max_buffered_size", "max_outstanding_catchup", "meta_compact_size"], |_, v| size(v).map(drop)),
    key(&["max_buffered_msgs", "request_queue_limit", "info_queue_limit"], |_, v| v.integer().map(drop)),
    key(&["max_concurrent_io", "meta_compact"], |_, v| v.integer().map(drop)),
    key(&["meta_compact_sync"], |_, v| v.boolean().map(drop)),
];

/// The keys of its `limits` block.
pub(super) const LIMITS: &[Key] = &[
    key(&["max_ack_pending"], |c, v| ceiling(v).map(|n| of(c).limits.max_ack_pending = n)),
    key(&["max_request_batch"], |c, v| ceiling(v).map(|n| of(c).limits.max_request_batch = n)),
    key(&["duplicate_window"], |c, v| window(v).map(|time| of(c).limits.duplicate_window = time)),
    key(&["default_max_consumers"], default_max_consumers),
    // Any ceiling on replicated streams holds, because there are none.
    key(&["max_ha_assets"], |_, v| v.integer().map(drop)),
];

/// Settings gather here whether or not JetStream is on, which only the last flag decides.
fn of(config: &mut Config) -> &mut JetStream {
    config.jetstream.get_or_insert_default()
}

/// Reads a value of `jetstream` that is not a block.
pub(super) fn is_enabled(value: &Value) -> Result<bool, String> {
    let word = if let Value::Text(text) = value { text.to_ascii_lowercase() } else { String::new() };
    match (word.as_str(), value) {
        ("enabled" | "enable", _) => Ok(true),
        ("disabled" | "disable", _) => Ok(false),
        (_, Value::Bool(_) | Value::Argument(_)) => value.boolean(),
        _ => Err(value.mismatch("enabled, disabled or a map")),
    }
}

pub(super) fn store_dir(config: &mut Config, value: &Value) -> Result<(), String> {
    value.path().map(|path| of(config).store_dir = path)
}

fn sync_interval(config: &mut Config, value: &Value) -> Result<(), String> {
    let is_always = value.text().is_ok_and(|text| text.eq_ignore_ascii_case("always"));
    of(config).sync_interval = if is_always { SyncInterval::Always } else { SyncInterval::Every(value.duration()?) };
    Ok(())
}

fn default_max_consumers(config: &mut Config, value: &Value) -> Result<(), String> {
    let usual = JetStreamLimits::default().default_max_consumers;
    of(config).limits.default_max_consumers = if value.integer()? == 0 { usual } else { ceiling(value)? };
    Ok(())
}

/// Bytes, or `None` for -1. In quotes, as in `"2G"`, a suffix is a power of 1024.
fn size(value: &Value) -> Result<Option<u64>, String> {
    let Value::Text(text) = value else {
        return if value.integer()? == -1 { Ok(None) } else { value.count().map(Some) };
    };
    let scaled = |(suffix, shift): (char, u32)| text.strip_suffix(suffix)?.parse::<u64>().ok()?.checked_mul(1 << shift);
    let bytes = [('K', 10), ('M', 20), ('G', 30), ('T', 40)].into_iter().find_map(scaled);
    bytes.map(Some).ok_or_else(|| value.mismatch("a size like 2GB or \"2G\""))
}

fn cap(value: &Value) -> Result<Option<u64>, String> {
    size(value).map(|bytes| bytes.filter(|&bytes| bytes > 0))
}

fn ceiling(value: &Value) -> Result<Option<u32>, String> {
    if matches!(value.integer()?, -1 | 0) { Ok(None) } else { value.count().map(Some) }
}

fn window(value: &Value) -> Result<Option<Duration>, String> {
    value.duration().map(|time| (!time.is_zero()).then_some(time))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::read_in_memory;

    #[track_caller]
    fn read(text: &str) -> Option<JetStream> {
        read_in_memory(text.as_bytes()).unwrap().jetstream
    }

    #[test]
    fn it_is_switched_on_and_off_in_every_form() {
        for text in ["jetstream: enabled", "JetStream: true", "jetstream {}", "jetstream { Enable: yes }"] {
            assert_eq!(read(text), Some(JetStream::default()), "{text}");
        }
        for text in
            ["", "jetstream: Disabled", "jetstream: off", "jetstream { store: d, enabled: false }", "store_dir: d"]
        {
            assert_eq!(read(text), None, "{text}");
        }
        for text in ["store_dir: d, jetstream: enabled", "jetstream {}, storedir: d", "jetstream { store: d }"] {
            assert_eq!(read(text).unwrap().store_dir, Some("d".into()), "{text}");
        }
    }

    #[test]
    fn every_key_reaches_its_setting() {
        let text = r#"jetstream {
            store_dir: d, max_mem: 0, max_file: "2G", sync: "2m", strict: false, max_buffered_msgs: 9
            limits { max_ack_pending: 1, max_request_batch: 2, duplicate_window: "3s", default_max_consumers: -1 }
        }"#;
        let expected = JetStream {
            store_dir: Some("d".into()),
            max_memory_store: Some(0),
            max_file_store: Some(2 << 30),
            sync_interval: SyncInterval::Every(Duration::from_secs(120)),
            strict: false,
            limits: JetStreamLimits {
                max_ack_pending: Some(1),
                max_request_batch: Some(2),
                duplicate_window: Some(Duration::from_secs(3)),
                default_max_consumers: None,
            },
            ..JetStream::default()
        };
        assert_eq!(read(text), Some(expected));
        let defaults =
            "jetstream { max_mem: -1, sync: Always, max_file_stream_bytes: 0, limits { max_ack_pending: 0 } }";
        assert_eq!(read(defaults), Some(JetStream::default()));
    }

    #[test]
    fn the_three_extensions_are_enough_for_a_block() {
        let expected = JetStream {
            max_memory_stream_bytes: Some(1 << 30),
            max_file_stream_bytes: Some(10 << 30),
            max_dedup_pending: Some(Duration::from_secs(300)),
            ..JetStream::default()
        };
        let text = "jetstream { max_memory_stream_bytes: 1GB, max_file_stream_bytes: 10GB, max_dedup_pending: 300 }";
        assert_eq!(read(text), Some(expected));
    }

    #[test]
    fn a_problem_names_its_line_and_key() {
        for (text, problem) in [
            ("jetstream: maybe", "jetstream: expected enabled, disabled or a map"),
            ("jetstream { enabled: 1 }", "enabled: expected true or false"),
            ("jetstream { max_mem: -2 }", "max_mem: -2 is negative"),
            ("jetstream { max_file: '99999999T' }", "max_file: expected a size"),
            ("jetstream { max_file: '9000000T' }", "max_file_store: 9895604649984000000 is not between"),
            ("jetstream { sync: 0 }", "sync_interval: 0ns is not between"),
            ("jetstream { max_dedup_pending: 1ms }", "max_dedup_pending: 1ms is not between 100ms"),
            ("jetstream { domain: hub }", "domain: corelay does not support JetStream domains"),
            ("jetstream { key: secret }", "key: corelay does not support encrypted streams"),
            ("jetstream { stor_dir: d }", "unknown key \"stor_dir\"; did you mean \"store_dir\"?"),
            ("jetstream { limits: 1 }", "limits: expected a map"),
            ("jetstream { limits { batch {} } }", "batch: corelay does not support atomic batches"),
            ("max_file_store: 1GB", "unknown key \"max_file_store\"; it belongs in a jetstream { } block"),
        ] {
            let found = read_in_memory(format!("\n{text}").as_bytes()).unwrap_err().to_string();
            assert!(found.starts_with(&format!("main:2: {problem}")) && found.lines().count() == 1, "{found}");
        }
    }
}
