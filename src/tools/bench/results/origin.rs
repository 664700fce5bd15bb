//! Where a server's figures come from, which decides what they can be held against.

use serde::{Deserialize, Serialize};

use crate::tools::bench::host::Machine;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Origin {
    /// The rig started it afresh for each run.
    #[default]
    Started,
    Running {
        /// False if the login may not ask whether a stream stores the rig's subjects.
        streams_checked: bool,
    },
    Saved {
        /// Without its directory.
        file: String,
        date: String,
        conditions: Box<Conditions>,
    },
}

/// What shapes a figure, besides the server and the load.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Conditions {
    pub rig_version: String,
    pub machine: Machine,
    pub generator_threads: usize,
    /// Absent for a server that the rig did not start.
    pub server_cpu_count: Option<usize>,
    /// Absent if the rig gave the server no store.
    pub filesystem: Option<String>,
    pub is_explained: bool,
}

impl Conditions {
    /// The names of those that differ.
    pub fn differences(&self, other: &Self) -> Vec<&'static str> {
        let filesystems = self.filesystem.as_ref().zip(other.filesystem.as_ref());
        let all = [
            (!self.machine.is_like(&other.machine), "the machine"),
            (self.rig_version != other.rig_version, "the rig's version"),
            (self.generator_threads != other.generator_threads, "the generator's threads"),
            (self.server_cpu_count != other.server_cpu_count, "the server's CPUs"),
            (filesystems.is_some_and(|(ours, theirs)| ours != theirs), "the stores' filesystem"),
            (self.is_explained != other.is_explained, "the use of --explain"),
        ];
        all.into_iter().filter_map(|(differs, name)| differs.then_some(name)).collect()
    }
}

/// The rounds in which a case took its turns. Only cases of the same rounds can be paired.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rounds {
    Current,
    /// Those of the saved results with this digest.
    Saved(u64),
}
