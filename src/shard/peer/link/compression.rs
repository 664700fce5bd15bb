//! Whether a link is compressed, as its two sides agree in their first `INFO`s. Each side then picks its own level.

use std::time::Duration;

use crate::cluster::LinkRefusal;
use crate::config::{Compression, S2Level};
use crate::transport::Decompressor;

const LEVELS: [(S2Level, &str); 4] = [
    (S2Level::Uncompressed, "s2_uncompressed"),
    (S2Level::Fast, "s2_fast"),
    (S2Level::Better, "s2_better"),
    (S2Level::Best, "s2_best"),
];
const AUTO: &str = "s2_auto";
const NOT_SUPPORTED: &str = "not supported";

#[derive(Default)]
pub struct LinkCompression {
    /// `None` until the sides have agreed. It is never `Accept`.
    agreed: Option<Compression>,
    /// The one in use for output, on a compressed link.
    level: Option<S2Level>,
    pub(super) input: Input,
}

#[derive(Default)]
pub(super) enum Input {
    #[default]
    Plain,
    /// An S2 stream follows, unless the other server has refused the link before it could agree.
    Awaited,
    Compressed(Box<Decompressor>),
}

/// How an `INFO` spells a setting.
pub fn name_of(setting: &Compression) -> &'static str {
    match setting {
        Compression::NotSupported => "",
        Compression::Off => "off",
        Compression::Accept => "accept",
        Compression::Fixed(level) => LEVELS[*level as usize].1,
        Compression::Auto(_) => AUTO,
    }
}

/// As in nats-server, a time beyond the last threshold takes the best level only if there are three or more.
fn level_for(thresholds: &[Duration], rtt: Duration) -> S2Level {
    let beyond = if thresholds.len() >= 3 { 3 } else { thresholds.len().saturating_sub(1) };
    LEVELS[thresholds.iter().position(|&threshold| rtt <= threshold).unwrap_or(beyond)].0
}

impl LinkCompression {
    pub fn is_agreed(&self) -> bool {
        self.agreed.is_some()
    }

    /// Returns the level, if the link is to be compressed from here on.
    pub fn agree(&mut self, own: &Compression, theirs: &str, rtt: Duration) -> Result<Option<S2Level>, LinkRefusal> {
        let asked = LEVELS.iter().find(|(_, name)| *name == theirs).map(|&(level, _)| level);
        let agreed = match (own, theirs) {
            (Compression::NotSupported, _) | (_, "" | NOT_SUPPORTED) => Compression::NotSupported,
            (Compression::Off, _) | (_, "off") | (Compression::Accept, "accept") => Compression::Off,
            _ if asked.is_none() && !matches!(theirs, "accept" | AUTO) => {
                return Err(LinkRefusal::violation(format!("unsupported route compression mode {theirs:?}")));
            }
            (Compression::Accept, _) => Compression::Fixed(asked.unwrap_or(S2Level::Fast)),
            _ => own.clone(),
        };
        self.level = match &agreed {
            Compression::Fixed(level) => Some(*level),
            Compression::Auto(thresholds) => Some(level_for(thresholds, rtt)),
            _ => None,
        };
        self.agreed = Some(agreed);
        Ok(self.level)
    }

    /// For a leaf node that has gone straight to its `CONNECT`, which says why.
    pub fn forgo(&mut self, mode: &str) {
        self.agreed.get_or_insert(if mode == "off" { Compression::Off } else { Compression::NotSupported });
    }

    /// Returns the new level, if the round trip calls for another.
    pub fn follow_rtt(&mut self, rtt: Duration) -> Option<S2Level> {
        let Some(Compression::Auto(thresholds)) = &self.agreed else { return None };
        let level = level_for(thresholds, rtt);
        (self.level.replace(level) != Some(level)).then_some(level)
    }

    /// What this server's `INFO` says, given its setting.
    pub fn offer(&self, own: &Compression) -> &'static str {
        name_of(self.agreed.as_ref().unwrap_or(own))
    }

    /// What monitoring shows.
    pub fn mode(&self) -> &'static str {
        match (self.level, &self.agreed) {
            (Some(level), _) => LEVELS[level as usize].1,
            (None, Some(Compression::Off)) => "off",
            (None, _) => NOT_SUPPORTED,
        }
    }

    /// Gives back the memory that a large block has taken.
    pub fn shrink(&mut self) {
        if let Input::Compressed(decompressor) = &mut self.input {
            decompressor.shrink();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_side_must_ask_and_neither_refuse() {
        let millis = Duration::from_millis;
        let auto = Compression::Auto(vec![millis(10), millis(50), millis(100)]);
        for (own, theirs, rtt, mode) in [
            (Compression::Accept, "accept", 0, "off"),
            (Compression::Accept, "s2_best", 0, "s2_best"),
            (Compression::Accept, "s2_auto", 0, "s2_fast"),
            (Compression::Fixed(S2Level::Fast), "off", 0, "off"),
            (Compression::Fixed(S2Level::Fast), "", 0, "not supported"),
            (auto.clone(), "s2_best", 10, "s2_uncompressed"),
            (auto, "accept", 101, "s2_best"),
        ] {
            let mut compression = LinkCompression::default();
            compression.agree(&own, theirs, millis(rtt)).unwrap();
            assert_eq!(compression.mode(), mode, "{own:?} {theirs}");
        }
        assert!(LinkCompression::default().agree(&Compression::Accept, "zip", millis(0)).is_err());
    }
}
