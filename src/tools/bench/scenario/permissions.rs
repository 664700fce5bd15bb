//! The permissions of the one user that `compare` configures for a scenario.

use serde::{Deserialize, Serialize};

/// Stands for the scenario's `prefix`, so that the rules follow `--prefix`.
pub const PREFIX_MARK: &str = "{prefix}";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Permissions {
    pub publish: Rules,
    pub subscribe: Rules,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Rules {
    /// Empty allows whatever is not denied.
    pub allow: Vec<String>,
    pub deny: Vec<String>,
}

impl Permissions {
    pub fn entries(&self) -> impl Iterator<Item = &String> {
        [&self.publish, &self.subscribe].into_iter().flat_map(|rules| rules.allow.iter().chain(&rules.deny))
    }
}
