//! The ways in which a scenario's two servers can be joined.

use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize};

use crate::tools::bench::units::from_text;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Link {
    Route,
    /// The publishers' server is the hub, and the subscribers' is its leaf node.
    Leaf,
}

impl FromStr for Link {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "route" => Ok(Self::Route),
            "leaf" => Ok(Self::Leaf),
            _ => Err(format!("{text:?} is not a kind of link; use route or leaf")),
        }
    }
}

impl<'de> Deserialize<'de> for Link {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer)
    }
}
