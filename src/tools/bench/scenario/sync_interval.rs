//! When a server syncs its store, as a scenario and a server's config file both write it.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::tools::bench::units::{TimeSpan, from_text};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SyncInterval {
    Always,
    Millis(u64),
}

impl FromStr for SyncInterval {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const MILLI: TimeSpan = TimeSpan::from_millis(1);
        match text.parse::<TimeSpan>() {
            Ok(time) if time >= MILLI && time.0.is_multiple_of(MILLI.0) => Ok(Self::Millis(time.0 / MILLI.0)),
            _ if text.trim().eq_ignore_ascii_case("always") => Ok(Self::Always),
            _ => Err(format!("{text:?} is neither \"always\" nor a time in whole milliseconds, such as \"2m\"")),
        }
    }
}

impl fmt::Display for SyncInterval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Always => f.write_str("always"),
            Self::Millis(millis) if millis.is_multiple_of(1000) => write!(f, "{}s", millis / 1000),
            Self::Millis(millis) => write!(f, "{millis}ms"),
        }
    }
}

impl Serialize for SyncInterval {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for SyncInterval {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer)
    }
}
