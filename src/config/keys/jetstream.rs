//! The `jetstream` block.

use std::time::Duration;

use super::{Draft, is_boolean, is_integer, is_text};
use crate::config::error::quote;
use crate::config::reader::{Block, Outcome, Reader, block, idle, key, nest, refused};
use crate::config::settings::jetstream::{JetStream, JetStreamLimits, SyncInterval};
use crate::config::unsupported::ENCRYPTION;
use crate::config::value::{Entry, Value};

#[rustfmt::skip]
pub static BLOCK: Block<Draft> = Block {
    name: "jetstream",
    hint: |name| if LIMITS.find(name).is_some() { "; it belongs in a limits { } block" } else { "" },
    keys: &[
        key(&["enabled", "enable"], |d, v| v.boolean().map(|on| d.has_jetstream = on)),
        key(&["store_dir", "storedir", "store"], store_dir),
        key(&["max_memory_store", "max_mem_store", "max_mem"], |d, v| size(v).map(|n| of(d).max_memory_store = n)),
        key(&["max_file_store", "max_file"], |d, v| size(v).map(|n| of(d).max_file_store = n)),
        key(&["sync_interval", "sync"], sync_interval),
        key(&["strict"], |d, v| v.boolean().map(|on| of(d).strict = on)),
        key(&["domain"], domain),
        nest(&["limits"], |r, d, e| r.fill(&LIMITS, d, e)),
        key(&["max_memory_stream_bytes"], |d, v| cap(v).map(|n| of(d).max_memory_stream_bytes = n)),
        key(&["max_file_stream_bytes"], |d, v| cap(v).map(|n| of(d).max_file_stream_bytes = n)),
        key(&["max_dedup_pending"], |d, v| window(v).map(|time| of(d).max_dedup_pending = time)),
        key(&["cache_size"], |d, v| size(v)?.ok_or_else(|| v.mismatch("a size")).map(|n| of(d).cache_size = n)),

        // These size the queues and logs inside nats-server, and promise nothing to a client.
        idle(&["max_buffered_size"], |v| size(v).map(drop)),
        idle(&["max_buffered_msgs"], is_integer),
        idle(&["request_queue_limit"], is_integer),
        idle(&["info_queue_limit"], is_integer),
        idle(&["max_concurrent_io"], |v| match v.integer()? {
            4..=8192 => Ok(()),
            count => Err(format!("{count} is not between 4 and 8192")),
        }),
        // These are for a cluster.
        idle(&["max_outstanding_catchup"], |v| size(v).map(drop)),
        idle(&["meta_compact"], |v| v.count::<u64>().map(drop)),
        idle(&["meta_compact_size"], |v| size(v).map(drop)),
        idle(&["meta_compact_sync"], is_boolean),
        idle(&["unique_tag"], is_text),
        idle(&["extension_hint"], is_text),

        refused(&["key", "ek", "encryption_key"], ENCRYPTION),
        refused(&["prev_key", "prev_ek", "prev_encryption_key"], ENCRYPTION),
        refused(&["cipher"], ENCRYPTION),
        refused(&["tpm"], ENCRYPTION),
    ],
};

#[rustfmt::skip]
pub static LIMITS: Block<Draft> = block("jetstream.limits", &[
    key(&["max_ack_pending"], |d, v| ceiling(v).map(|n| of(d).limits.max_ack_pending = n)),
    key(&["max_request_batch"], |d, v| ceiling(v).map(|n| of(d).limits.max_request_batch = n)),
    key(&["duplicate_window"], |d, v| window(v).map(|time| of(d).limits.duplicate_window = time)),
    key(&["default_max_consumers"], default_max_consumers),
    // Any ceiling on replicated streams holds, because there are none.
    idle(&["max_ha_assets"], is_integer),
    nest(&["batch"], |r, d, e| r.fill(&BATCH, d, e)),
]);

#[rustfmt::skip]
pub static BATCH: Block<Draft> = block("jetstream.limits.batch", &[
    key(&["max_inflight_per_stream"], |d, v| positive(v).map(|n| of(d).limits.batch.max_inflight_per_stream = n)),
    key(&["max_inflight_total"], |d, v| positive(v).map(|n| of(d).limits.batch.max_inflight_total = n)),
    key(&["max_msgs"], |d, v| positive(v).map(|n| of(d).limits.batch.max_msgs = n)),
    key(&["timeout"], |d, v| v.duration_with_unit().map(|t| of(d).limits.batch.timeout = (!t.is_zero()).then_some(t))),
]);

pub fn read(reader: &mut Reader, draft: &mut Draft, entry: &Entry) -> Outcome {
    if let Value::Map(_) = *entry.value {
        draft.has_jetstream = true;
        return reader.fill(&BLOCK, draft, entry);
    }
    draft.has_jetstream = is_enabled(&entry.value)?;
    Ok(())
}

fn domain(draft: &mut Draft, value: &Value) -> Result<(), String> {
    let name = value.text()?;
    if name.contains(|c: char| c.is_whitespace() || c.is_control() || matches!(c, '.' | '*' | '>')) {
        return Err(format!("{} cannot contain spaces, control characters, '.', '*' or '>'", quote(name)));
    }
    value.name().map(|name| of(draft).domain = name)
}

/// Settings gather here whether or not JetStream is on, which only the last flag decides.
fn of(draft: &mut Draft) -> &mut JetStream {
    draft.config.jetstream.get_or_insert_default()
}

/// Reads a value of `jetstream` that is not a block.
pub fn is_enabled(value: &Value) -> Result<bool, String> {
    let word = if let Value::Text(text) = value { text.to_ascii_lowercase() } else { String::new() };
    match (word.as_str(), value) {
        ("enabled" | "enable", _) => Ok(true),
        ("disabled" | "disable", _) => Ok(false),
        (_, Value::Bool(_) | Value::Argument(_)) => value.boolean(),
        _ => Err(value.mismatch("enabled, disabled or a map")),
    }
}

pub fn store_dir(draft: &mut Draft, value: &Value) -> Result<(), String> {
    value.path().map(|path| of(draft).store_dir = path)
}

fn sync_interval(draft: &mut Draft, value: &Value) -> Result<(), String> {
    let is_always = value.text().is_ok_and(|text| text.eq_ignore_ascii_case("always"));
    of(draft).sync_interval = if is_always { SyncInterval::Always } else { SyncInterval::Every(value.duration()?) };
    Ok(())
}

fn default_max_consumers(draft: &mut Draft, value: &Value) -> Result<(), String> {
    let usual = JetStreamLimits::default().default_max_consumers;
    of(draft).limits.default_max_consumers = if value.integer()? == 0 { usual } else { ceiling(value)? };
    Ok(())
}

/// Bytes, or `None` for -1. In quotes, as in `"2G"`, a suffix is a power of 1024.
pub fn size(value: &Value) -> Result<Option<u64>, String> {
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

/// Anything else means the default.
fn positive(value: &Value) -> Result<Option<u32>, String> {
    value.integer().map(|count| (count > 0).then(|| count.try_into().unwrap_or(u32::MAX)))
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
            store_dir: d, max_mem: 0, max_file: "2G", sync: "2m", strict: false, max_buffered_msgs: 9, domain: hub
            limits { max_ack_pending: 1, max_request_batch: 2, duplicate_window: "3s", default_max_consumers: -1 }
        }"#;
        let expected = JetStream {
            store_dir: Some("d".into()),
            max_memory_store: Some(0),
            max_file_store: Some(2 << 30),
            sync_interval: SyncInterval::Every(Duration::from_secs(120)),
            strict: false,
            domain: Some("hub".into()),
            limits: JetStreamLimits {
                max_ack_pending: Some(1),
                max_request_batch: Some(2),
                duplicate_window: Some(Duration::from_secs(3)),
                default_max_consumers: None,
                batch: Default::default(),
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
            ("jetstream { domain: a.b }", "domain: \"a.b\" cannot contain"),
            ("jetstream { key: secret }", "key: corelay does not support encrypted streams"),
            ("jetstream { stor_dir: d }", "unknown key \"stor_dir\"; did you mean \"store_dir\"?"),
            ("jetstream { limits: 1 }", "limits: expected a map"),
            ("jetstream { limits { batch { max_msgs: x } } }", "max_msgs: expected a whole number"),
            ("max_file_store: 1GB", "unknown key \"max_file_store\"; it belongs in a jetstream { } block"),
        ] {
            let found = read_in_memory(format!("\n{text}").as_bytes()).unwrap_err().to_string();
            assert!(found.starts_with(&format!("main:2: {problem}")) && found.lines().count() == 1, "{found}");
        }
    }
}
