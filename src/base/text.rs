//! Text from files, and text for people.
//!
//! A file reads the same whether it was saved as UTF-8 or, with a byte order mark, as UTF-16, and with any line ends.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};

/// The contents of a file that a person may have edited. It has no leading byte order mark, and `\n` ends every line.
#[derive(Debug)]
pub struct Text {
    text: String,
    encoding: &'static Encoding,
    is_malformed: bool,
}

/// Why a file is not text.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct NotText {
    pub line: usize,
    pub cause: &'static str,
}

impl Text {
    pub fn decode(bytes: &[u8]) -> Self {
        let (text, encoding, is_malformed) = UTF_8.decode(bytes);
        Self { text: text.replace("\r\n", "\n").replace('\r', "\n"), encoding, is_malformed }
    }

    /// Reads a file or a pipe. One of more than `bytes_max` is refused with [`io::ErrorKind::FileTooLarge`].
    pub fn read(path: impl AsRef<Path>, bytes_max: u64) -> io::Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)?.take(bytes_max + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > bytes_max {
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, format!("it is larger than {bytes_max} bytes")));
        }
        Ok(Self::decode(&bytes))
    }

    pub fn was_utf16(&self) -> bool {
        self.encoding != UTF_8
    }

    /// The text, with U+FFFD in place of bytes that are no character. It suits files in which only ASCII matters.
    pub fn lossy(self) -> String {
        self.text
    }

    /// The text, unless some of the file is not text.
    pub fn strict(self) -> Result<String, NotText> {
        let is_malformed = |c| self.is_malformed && c == char::REPLACEMENT_CHARACTER;
        let Some((at, found)) = self.text.char_indices().find(|&(_, c)| c == '\0' || is_malformed(c)) else {
            return Ok(self.text);
        };
        let cause = match found {
            '\0' => "a NUL byte, which no text file holds; save the text as UTF-8",
            _ => "bytes that are not UTF-8; save the text as UTF-8",
        };
        Err(NotText { line: line_at(&self.text, at), cause })
    }
}

/// The number of the line that holds the byte at `offset`, counted from 1.
pub fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

/// Text from a server or a user, made safe for one line of a terminal.
pub fn printable(bytes: &[u8]) -> String {
    const CHARS_MAX: usize = 200;
    let text = String::from_utf8_lossy(bytes);
    let mut line = String::new();
    for c in text.trim().chars().take(CHARS_MAX) {
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line
}

/// A count and its noun, such as `1 stream` or `2 streams`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let saved = "\u{feff}caf\u{e9}\r\n\u{fffd}\rend";
        let utf16 = |bytes: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
        for bytes in [saved.into(), saved[3..].into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(Text::decode(&bytes).strict().unwrap(), "caf\u{e9}\n\u{fffd}\nend");
        }
    }

    #[test]
    fn what_is_not_text_is_refused_with_its_line() {
        for (bytes, line, cause) in [(&b"a\r\ncaf\xe9\n\0"[..], 2, "not UTF-8"), (b"a\0:\0", 1, "NUL")] {
            let error = Text::decode(bytes).strict().unwrap_err();
            assert!(error.line == line && error.cause.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_file_over_the_limit_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "abc").unwrap();
        assert_eq!(Text::read(&file, 3).unwrap().lossy(), "abc");
        assert_eq!(Text::read(&file, 2).unwrap_err().kind(), io::ErrorKind::FileTooLarge);
    }
}
