//! The keys that corelay supports: their names, and how each value becomes a setting.
//!
//! Ranges are checked by `validate`, which settings made in code pass through too.

use std::time::Duration;

use super::settings::{Config, IoMode, Limits};
use super::value::Value;
use super::{jetstream, units};

pub(super) struct Key {
    /// The usual name, then its aliases.
    pub names: &'static [&'static str],
    pub set: Setter,
}

type Setter = fn(&mut Config, &Value) -> Result<(), String>;

pub(super) const fn key(names: &'static [&'static str], set: Setter) -> Key {
    Key { names, set }
}

/// nats-server's keys, at the top of the file.
pub(super) const TOP: &[Key] = &[
    key(&["listen"], listen),
    key(&["host", "net"], |c, v| v.text().map(|text| c.host = host(text))),
    key(&["port"], |c, v| port(v.integer()?).map(|port| c.port = port)),
    key(&["server_name"], |c, v| v.text().map(|name| c.server_name = (!name.is_empty()).then(|| name.into()))),
    key(&["client_advertise"], client_advertise),
    key(&["pid_file", "pidfile"], |c, v| v.path().map(|path| c.pid_file = path)),
    key(&["store_dir", "storedir"], jetstream::store_dir),
    key(&["max_payload"], |c, v| v.count().map(|n| limit(c, n, |limits| &mut limits.max_payload))),
    key(&["max_control_line"], |c, v| v.count().map(|n| limit(c, n, |limits| &mut limits.max_control_line))),
    key(&["max_pending"], |c, v| v.count().map(|n| limit(c, n, |limits| &mut limits.max_pending))),
    key(&["write_deadline"], |c, v| v.duration().map(|time| limit(c, time, |limits| &mut limits.write_deadline))),
    key(&["ping_interval"], |c, v| v.duration().map(|time| limit(c, time, |limits| &mut limits.ping_interval))),
    key(&["ping_max"], |c, v| v.count().map(|n| limit(c, n, |limits| &mut limits.ping_max))),
    key(&["max_connections", "max_conn"], |c, v| positive(v).map(|n| c.limits.max_connections = n.unwrap_or(0))),
    key(&["max_subscriptions", "max_subs"], max_subscriptions),
    key(&["max_subscription_tokens", "max_sub_tokens"], |c, v| {
        v.count().map(|n| c.limits.max_subscription_tokens = Some(n))
    }),
    key(&["no_header_support"], |c, v| v.boolean().map(|on| c.limits.no_header_support = on)),
    key(&["no_fast_producer_stall"], |c, v| v.boolean().map(|on| c.limits.no_fast_producer_stall = on)),
    key(&["debug"], |c, v| v.boolean().map(|on| c.logging.debug = on)),
    // Verbose tracing adds the system account's traffic, of which there is none.
    key(&["trace", "trace_verbose"], |c, v| v.boolean().map(|on| c.logging.trace = on)),
    key(&["trace_headers"], |c, v| v.boolean().map(|on| (c.logging.trace, c.logging.trace_headers) = (on, on))),
    key(&["max_traced_msg_len"], |c, v| positive(v).map(|n| c.logging.max_traced_msg_len = n)),
    key(&["logtime"], |c, v| v.boolean().map(|on| c.logging.logtime = on)),
    key(&["logtime_utc"], |c, v| v.boolean().map(|on| c.logging.logtime_utc = on)),
    key(&["log_file", "logfile"], |c, v| v.path().map(|path| c.logging.file = path)),
];

/// corelay's own keys, in the `corelay` block.
pub(super) const OWN: &[Key] = &[
    key(&["shards"], |c, v| v.count().map(|n| c.runtime.shards = Some(n))),
    key(&["cpus"], cpus),
    key(&["io"], io),
    key(&["spin"], spin),
];

/// The environment variable for each of those.
pub(super) const VARIABLES: &[(&str, &str)] =
    &[("CORELAY_SHARDS", "shards"), ("CORELAY_CPUS", "cpus"), ("CORELAY_IO", "io"), ("CORELAY_SPIN", "spin")];

pub(super) fn find(keys: &'static [Key], name: &str) -> Option<&'static Key> {
    keys.iter().find(|key| key.names.contains(&name))
}

pub(super) fn names(keys: &'static [Key]) -> impl Iterator<Item = &'static str> {
    keys.iter().flat_map(|key| key.names).copied()
}

/// Sets a limit for which zero means the default.
fn limit<T: Copy + Default + PartialEq>(config: &mut Config, value: T, field: fn(&mut Limits) -> &mut T) {
    *field(&mut config.limits) = if value == T::default() { *field(&mut Limits::default()) } else { value };
}

fn positive(value: &Value) -> Result<Option<usize>, String> {
    if value.integer()? > 0 { value.count().map(Some) } else { Ok(None) }
}

fn max_subscriptions(config: &mut Config, value: &Value) -> Result<(), String> {
    config.limits.max_subscriptions = if matches!(value.integer()?, -1 | 0) { None } else { Some(value.count()?) };
    Ok(())
}

fn host(text: &str) -> String {
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    if bare.is_empty() { Config::default().host } else { bare.into() }
}

fn port(number: i64) -> Result<u16, String> {
    match number {
        -1 => Ok(0),
        0 => Ok(Config::default().port),
        _ => u16::try_from(number).map_err(|_| format!("{number} is not a port (1 to 65535, or -1 for a free one)")),
    }
}

fn listen(config: &mut Config, value: &Value) -> Result<(), String> {
    let address = match value {
        Value::Integer(number) | Value::Size(number) => ("", Some(*number)),
        Value::Text(text) => units::host_and_port(text)?,
        _ => ("", None),
    };
    let (name, Some(number)) = address else { return Err(value.mismatch("host:port or a port number")) };
    (config.host, config.port) = (host(name), port(number)?);
    Ok(())
}

fn client_advertise(config: &mut Config, value: &Value) -> Result<(), String> {
    config.client_advertise = match units::host_and_port(value.text()?)? {
        ("", None) => None,
        (name, None | Some(-1 | 0)) => Some((name.into(), None)),
        (name, Some(number)) => Some((name.into(), Some(port(number)?))),
    };
    Ok(())
}

fn cpus(config: &mut Config, value: &Value) -> Result<(), String> {
    let mut cpus = Vec::new();
    let mut add = |value: &Value| match value {
        Value::Integer(number) => units::extend_cpus(&mut cpus, &number.to_string()),
        Value::Text(_) | Value::Argument(_) => units::extend_cpus(&mut cpus, value.text()?),
        _ => Err(value.mismatch("a list of CPUs like \"0-3,8\"")),
    };
    match value {
        Value::Array(members) => members.iter().try_for_each(|member| add(member))?,
        _ => add(value)?,
    }
    config.runtime.cpus = Some(cpus);
    Ok(())
}

fn io(config: &mut Config, value: &Value) -> Result<(), String> {
    config.runtime.io = match value.text().unwrap_or_default().trim().to_ascii_lowercase().as_str() {
        "auto" => IoMode::Auto,
        "uring" => IoMode::Uring,
        "epoll" => IoMode::Epoll,
        _ => return Err(value.mismatch("auto, uring or epoll")),
    };
    Ok(())
}

fn spin(config: &mut Config, value: &Value) -> Result<(), String> {
    config.runtime.spin = Some(match value {
        Value::Integer(0) => Duration::ZERO,
        // Bare numbers are seconds elsewhere, but whoever writes 200 here means microseconds.
        Value::Integer(_) | Value::Float(_) => return Err(value.mismatch("a duration with a unit, like 200us, or 0")),
        _ => value.duration()?,
    });
    Ok(())
}
