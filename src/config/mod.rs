//! Every setting that a broker runs with, and how a file, the environment and flags set them.
//!
//! A key is applied, refused with its place, or named in a warning: none is passed over. `syntax` turns text into a tree
//! of values, `keys` says what each key means, `reader` walks the one by the other, and `loader` adds the flags.

mod digest;
mod error;
mod keys;
mod loader;
#[cfg(any(test, feature = "fuzzing"))]
mod memory;
mod reader;
mod settings;
mod source;
mod syntax;
#[cfg(test)]
mod tests;
mod units;
mod unsupported;
mod value;

use std::path::Path;

pub use error::ConfigError;
pub(crate) use loader::Loader;
#[cfg(test)]
pub(crate) use memory::Memory;
#[cfg(any(test, feature = "fuzzing"))]
pub use memory::read_in_memory;
pub(crate) use settings::access::*;
pub use settings::jetstream::{BatchLimits, JetStream, JetStreamLimits, SyncInterval};
pub(crate) use settings::links::*;
pub(crate) use settings::listeners::*;
pub use settings::tuning::Tuning;
pub use settings::{Config, IoMode, Limits, Logging, Runtime};
#[allow(unused_imports)]
pub(crate) use settings::{ConfigFile, LOOPBACK_HOST, LogFormat, RemoteSyslog, WriteTimeout};
pub(crate) use source::{Source, System};

impl Config {
    /// Reads and validates a config file in nats-server's format.
    ///
    /// The environment is consulted only for the `$NAME` references in the file.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        read(path.as_ref(), &System)
    }
}

fn read(path: &Path, source: &dyn Source) -> Result<Config, ConfigError> {
    let mut loader = Loader::new(source);
    loader.read_file(path);
    loader.finish()
}

/// Says which of `known` was probably meant by `given`, as the end of a sentence; empty if none is close.
pub(crate) fn did_you_mean<'a>(given: &str, known: impl Iterator<Item = &'a str>) -> String {
    if given.len() > 64 {
        return String::new();
    }
    let given = given.to_lowercase();
    known
        .map(|name| (strsim::osa_distance(&given, &name.to_lowercase()), name))
        .filter(|&(edits, _)| edits <= (given.len() / 3).min(3))
        .min()
        .map_or_else(String::new, |(_, name)| format!("; did you mean \"{name}\"?"))
}
