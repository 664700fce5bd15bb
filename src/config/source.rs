//! Where the reader gets files and environment variables, and how their bytes become text.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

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

/// Files and variables for tests and the fuzzer.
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

/// Gives the text with no byte order mark and `\n` for every line end, or the line and the reason that it is not text.
pub(super) fn decode(bytes: &[u8]) -> Result<String, (usize, String)> {
    let has_wide_mark = matches!(bytes, [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, 0, 0xfe, 0xff, ..]);
    if has_wide_mark || matches!(bytes, [1..=127, 0, 1..=127, 0, ..] | [0, 1..=127, 0, 1..=127, ..]) {
        return Err((1, "the text is UTF-16 or UTF-32; save it as UTF-8".into()));
    }
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let (valid, invalid) = bytes.utf8_chunks().next().map_or(("", &[][..]), |chunk| (chunk.valid(), chunk.invalid()));
    let text = valid.replace("\r\n", "\n").replace('\r', "\n");
    let line_after = |text: &str| 1 + text.matches('\n').count();
    if let Some((before, _)) = text.split_once('\0') {
        return Err((line_after(before), "a NUL byte, which no text file holds".into()));
    }
    match invalid.first() {
        Some(byte) => Err((line_after(&text), format!("byte 0x{byte:02X} is not UTF-8; save the text as UTF-8"))),
        None => Ok(text),
    }
}
