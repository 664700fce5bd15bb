//! Files and environment variables in memory, for tests and the fuzzer.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use super::{Config, ConfigError, Source, read};

#[derive(Default)]
pub(crate) struct Memory {
    files: HashMap<PathBuf, Vec<u8>>,
    variables: HashMap<String, OsString>,
}

impl Memory {
    pub fn with_file(mut self, path: &str, bytes: impl Into<Vec<u8>>) -> Self {
        self.files.insert(path.into(), bytes.into());
        self
    }

    pub fn with_variable(mut self, name: &str, bytes: impl Into<Vec<u8>>) -> Self {
        self.variables.insert(name.into(), OsString::from_vec(bytes.into()));
        self
    }
}

impl Source for Memory {
    fn file(&self, path: &Path, bytes_max: usize) -> io::Result<Vec<u8>> {
        let bytes = self.files.get(path).ok_or(io::ErrorKind::NotFound)?;
        Ok(bytes[..bytes.len().min(bytes_max)].to_vec())
    }

    fn variable(&self, name: &str) -> Option<OsString> {
        self.variables.get(name).cloned()
    }

    fn try_open(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }
}

/// Reads a config without touching the disk or the environment.
///
/// NUL bytes, which no config may hold, cut `text` into parts. The first is the file `main`. The next three are both
/// the files and the environment variables `a`, `b` and `c`, so that one input reaches includes and `$a` too.
pub fn read_in_memory(text: &[u8]) -> Result<Config, ConfigError> {
    let mut source = Memory::default();
    for (name, part) in ["main", "a", "b", "c"].into_iter().zip(text.splitn(4, |&byte| byte == 0)) {
        source = source.with_file(name, part).with_variable(name, part);
    }
    read(Path::new("main"), &source)
}
