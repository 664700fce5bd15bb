//! Every setting that a broker runs with, and how a file, the environment and flags set them.
//!
//! A key is applied, refused with its place, or named in a warning: none is passed over. `syntax` turns text into a tree
//! of values, `keys` says what each key means, `reader` walks the one by the other, and `loader` adds the flags.

mod absent;
mod access;
mod digest;
mod error;
mod jetstream;
mod keys;
mod listeners;
mod loader;
mod reader;
mod settings;
mod source;
mod syntax;
#[cfg(test)]
mod tests;
mod tuning;
mod units;
mod validate;
mod value;

use std::path::Path;

pub(crate) use access::*;
pub use error::ConfigError;
pub use jetstream::{BatchLimits, JetStream, JetStreamLimits, SyncInterval};
pub(crate) use listeners::*;
pub(crate) use loader::Loader;
pub use settings::{Config, IoMode, Limits, Logging, Runtime};
#[allow(unused_imports)]
pub(crate) use settings::{ConfigFile, LOOPBACK_HOST, LogFormat, RemoteSyslog, WriteTimeout};
#[cfg(test)]
pub(crate) use source::Memory;
pub(crate) use source::{Source, System};
pub use tuning::Tuning;
pub(crate) use units::duration as parse_duration;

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

/// Reads a config without touching the disk or the environment, for fuzzing.
///
/// NUL bytes, which no config may hold, cut `text` into parts. The first is the file `main`. The next three are both
/// the files and the environment variables `a`, `b` and `c`, so that one input reaches includes and `$a` too.
#[doc(hidden)]
pub fn read_in_memory(text: &[u8]) -> Result<Config, ConfigError> {
    let mut source = source::Memory::default();
    for (name, part) in ["main", "a", "b", "c"].into_iter().zip(text.splitn(4, |&byte| byte == 0)) {
        source = source.with_file(name, part).with_variable(name, part);
    }
    read(Path::new("main"), &source)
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
