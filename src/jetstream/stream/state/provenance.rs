//! What an import has noted of a stream.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::store::Totals;

/// Where an imported stream came from, so that a later import changes nothing that is not its own.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Provenance {
    /// The server's address, and the account there.
    pub source: String,
    /// The last sequence and the number of messages as the import left them. `None` while only an import has written.
    pub left_with: Option<(u64, u64)>,
    /// Messages have been removed here that the source may still have.
    pub may_lack: bool,
    /// When each consumer that was imported had been created, in nanoseconds since the Unix epoch.
    pub consumers: Vec<i64>,
    /// How many deliveries each of them had made at the source, by its name.
    pub deliveries: BTreeMap<String, u64>,
    /// A subject held the character that the source's API puts in place of bytes that are not UTF-8.
    pub may_have_altered_subjects: bool,
    /// The number of the folder that held the copy before this one.
    pub replaces: Option<u64>,
}

impl Provenance {
    pub fn close(&mut self, totals: &Totals) {
        self.left_with = Some((totals.last_seq.0, totals.messages));
    }
}
