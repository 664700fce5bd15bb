//! corelay's own keys, in the `corelay` block.

use std::num::NonZeroU32;
use std::time::Duration;

use super::{Draft, TOP};
use crate::config::reader::{Block, key};
use crate::config::settings::tuning;
use crate::config::settings::{IoMode, LogFormat};
use crate::config::units;
use crate::config::value::Value;
use crate::metrics::Sampling;

pub static BLOCK: Block<Draft> = Block {
    name: "corelay",
    keys: &[
        key(&["shards"], |d, v| v.count().map(|n| d.config.runtime.shards = Some(n))),
        key(&["cpus"], cpus),
        key(&["io"], io),
        key(&["spin"], spin),
        key(&["read_budget"], |d, v| tuning::read_budget(v).map(|n| d.config.runtime.tuning.read_budget = n)),
        key(&["l1_size"], |d, v| tuning::l1_size(v).map(|n| d.config.runtime.tuning.l1_size = n)),
        key(&["generation_stripes"], |d, v| v.count().map(|n| d.config.runtime.tuning.generation_stripes = n)),
        key(&["latency_sampling"], latency_sampling),
        key(&["log_format"], log_format),
        key(&["unix_socket"], |d, v| v.path().map(|path| d.config.listeners.unix_socket = path)),
    ],
    hint: |name| match name {
        _ if name.starts_with(|c: char| c.is_ascii_digit()) => "; a list of CPUs with commas needs quotes",
        _ if TOP.find(name).is_some() => "; it belongs outside the corelay block",
        _ => "",
    },
};

/// Each environment variable, and the key that it stands for.
pub const VARIABLES: &[(&str, &str)] = &[
    ("CORELAY_DEFAULT_HOST", "default_host"),
    ("CORELAY_SHARDS", "shards"),
    ("CORELAY_CPUS", "cpus"),
    ("CORELAY_IO", "io"),
    ("CORELAY_SPIN", "spin"),
    ("CORELAY_READ_BUDGET", "read_budget"),
    ("CORELAY_L1_SIZE", "l1_size"),
    ("CORELAY_GENERATION_STRIPES", "generation_stripes"),
    ("CORELAY_LATENCY_SAMPLING", "latency_sampling"),
    ("CORELAY_LOG_FORMAT", "log_format"),
    ("CORELAY_UNIX_SOCKET", "unix_socket"),
];

fn cpus(draft: &mut Draft, value: &Value) -> Result<(), String> {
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
    draft.config.runtime.cpus = Some(cpus);
    Ok(())
}

fn io(draft: &mut Draft, value: &Value) -> Result<(), String> {
    let modes = [("auto", IoMode::Auto), ("uring", IoMode::Uring), ("epoll", IoMode::Epoll)];
    value.choice(&modes).map(|mode| draft.config.runtime.io = mode)
}

fn spin(draft: &mut Draft, value: &Value) -> Result<(), String> {
    draft.config.runtime.spin = Some(match value {
        Value::Integer(0) => Duration::ZERO,
        // Bare numbers are seconds elsewhere, but whoever writes 200 here means microseconds.
        Value::Integer(_) | Value::Float(_) => return Err(value.mismatch("a duration with a unit, like 200us, or 0")),
        _ => value.duration()?,
    });
    Ok(())
}

fn latency_sampling(draft: &mut Draft, value: &Value) -> Result<(), String> {
    let words = [("auto", Sampling::Auto), ("off", Sampling::Off), ("all", Sampling::OneIn(NonZeroU32::MIN))];
    let number = value.count().ok().or_else(|| value.text().ok()?.trim().parse().ok());
    draft.config.listeners.monitoring.latency_sampling = match number {
        Some(period) => NonZeroU32::new(period).map_or(Sampling::Off, Sampling::OneIn),
        None if value.boolean() == Ok(false) => Sampling::Off,
        None => value.choice(&words).map_err(|_| value.mismatch("auto, off, all, or N for one message in N"))?,
    };
    Ok(())
}

fn log_format(draft: &mut Draft, value: &Value) -> Result<(), String> {
    let formats = [("text", LogFormat::Text), ("json", LogFormat::Json)];
    value.choice(&formats).map(|format| draft.config.logging.format = format)
}
