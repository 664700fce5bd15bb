//! The `compression` key of routes and leaf nodes.

use std::time::Duration;

use crate::config::reader::{Block, Outcome, Reader, block, key};
use crate::config::settings::links::{Compression, S2Level};
use crate::config::value::{Entry, Value};

const USUAL_THRESHOLDS_MS: [u64; 3] = [10, 50, 100];
/// One for each level.
const THRESHOLDS_MAX: usize = 4;

#[derive(Clone, Copy)]
pub enum Mode {
    /// What this means depends on the kind of link.
    On,
    NotSupported,
    Off,
    Accept,
    Auto,
    Fixed(S2Level),
}

#[rustfmt::skip]
const MODES: &[(&str, Mode)] = &[
    ("on", Mode::On), ("enabled", Mode::On), ("true", Mode::On),
    ("off", Mode::Off), ("disabled", Mode::Off), ("false", Mode::Off),
    ("not supported", Mode::NotSupported), ("not_supported", Mode::NotSupported),
    ("accept", Mode::Accept),
    ("s2_auto", Mode::Auto), ("auto", Mode::Auto),
    ("s2_fast", Mode::Fixed(S2Level::Fast)), ("fast", Mode::Fixed(S2Level::Fast)),
    ("s2_better", Mode::Fixed(S2Level::Better)), ("better", Mode::Fixed(S2Level::Better)),
    ("s2_best", Mode::Fixed(S2Level::Best)), ("best", Mode::Fixed(S2Level::Best)),
];

#[derive(Default)]
pub struct CompressionDraft {
    mode: Option<Mode>,
    thresholds: Vec<Duration>,
}

#[rustfmt::skip]
pub static BLOCK: Block<CompressionDraft> = block("compression", &[
    key(&["mode"], |d, v| mode(v).map(|mode| d.mode = mode)),
    key(&["rtt_thresholds", "thresholds", "rtts", "rtt"], |d, v| {
        let times = v.array()?.iter().map(|time| time.signed_duration().map(Option::unwrap_or_default));
        times.collect::<Result<_, _>>().map(|times| d.thresholds = times)
    }),
]);

pub fn of_routes(reader: &mut Reader, entry: &Entry) -> Outcome<Compression> {
    read(reader, entry, Mode::Accept, Mode::Fixed(S2Level::Fast))
}

pub fn of_leaves(reader: &mut Reader, entry: &Entry) -> Outcome<Compression> {
    read(reader, entry, Mode::Auto, Mode::Auto)
}

/// The default of leaf nodes.
pub fn usual_auto() -> Compression {
    Compression::Auto(USUAL_THRESHOLDS_MS.map(Duration::from_millis).into())
}

fn read(reader: &mut Reader, entry: &Entry, default: Mode, when_on: Mode) -> Outcome<Compression> {
    let draft = match &*entry.value {
        Value::Map(_) => reader.read(&BLOCK, entry)?,
        value => CompressionDraft { mode: mode(value)?, thresholds: Vec::new() },
    };
    let mode = match draft.mode {
        None => default,
        Some(Mode::On) => when_on,
        Some(mode) => mode,
    };
    Ok(match mode {
        Mode::NotSupported => Compression::NotSupported,
        Mode::Off => Compression::Off,
        Mode::Accept => Compression::Accept,
        Mode::Fixed(level) => Compression::Fixed(level),
        Mode::On | Mode::Auto => auto(draft.thresholds)?,
    })
}

fn mode(value: &Value) -> Result<Option<Mode>, String> {
    match value {
        Value::Bool(on) => Ok(Some(if *on { Mode::On } else { Mode::Off })),
        Value::Text(text) if text.is_empty() => Ok(None),
        _ => match value.choice(MODES) {
            Ok(mode) => Ok(Some(mode)),
            Err(_) => Err(value.mismatch("on, off, accept, s2_auto, s2_fast, s2_better or s2_best")),
        },
    }
}

/// A threshold of zero skips its level.
fn auto(mut thresholds: Vec<Duration>) -> Result<Compression, String> {
    if thresholds.is_empty() {
        return Ok(usual_auto());
    }
    while thresholds.pop_if(|time| time.is_zero()).is_some() {}
    if !(1..=THRESHOLDS_MAX).contains(&thresholds.len()) {
        Err(format!("s2_auto takes 1 to {THRESHOLDS_MAX} thresholds"))
    } else if !thresholds.iter().filter(|time| !time.is_zero()).is_sorted() {
        Err("the thresholds must be in ascending order".into())
    } else {
        Ok(Compression::Auto(thresholds))
    }
}
