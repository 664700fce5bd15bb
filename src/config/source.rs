//! Where the reader gets files and environment variables.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use rustix::fs::{Access, AtFlags, CWD};

/// All of the outside world that a configuration can see.
pub(crate) trait Source {
    /// The start of a file, up to `bytes_max`.
    fn file(&self, path: &Path, bytes_max: usize) -> io::Result<Vec<u8>>;
    fn variable(&self, name: &str) -> Option<OsString>;
    /// Whether a file that something else will read, such as a certificate, is there for it.
    fn try_open(&self, path: &Path) -> io::Result<()>;
}

/// The real disk and environment.
pub(crate) struct System;

impl Source for System {
    fn file(&self, path: &Path, bytes_max: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        File::open(path)?.take(bytes_max as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn variable(&self, name: &str) -> Option<OsString> {
        std::env::var_os(name)
    }

    fn try_open(&self, path: &Path) -> io::Result<()> {
        // Opening a pipe would wait for its writer, and closing it would end that writer.
        Ok(rustix::fs::accessat(CWD, path, Access::READ_OK, AtFlags::EACCESS)?)
    }
}
