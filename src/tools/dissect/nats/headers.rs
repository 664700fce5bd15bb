//! A header block as Wireshark's fields show it, with secrets masked. A line without a colon is passed over.

use super::secrets;
use crate::protocol::headers::{HeaderBlock, split_field};

#[derive(Clone, Copy)]
pub struct Headers<'a> {
    first_line: &'a [u8],
    rest: &'a [u8],
    shows_secrets: bool,
}

pub struct Header<'a> {
    pub name: &'a [u8],
    pub value: &'a [u8],
    /// The whole line, or only the name where the value is masked.
    pub line: &'a [u8],
}

impl<'a> Headers<'a> {
    pub fn new(block: &'a [u8], shows_secrets: bool) -> Self {
        let (first_line, rest) =
            if block.starts_with(b"NATS/") { split_at_byte(block, b'\n') } else { (&b""[..], block) };
        Self { first_line: first_line.trim_ascii_end(), rest, shows_secrets }
    }

    /// Such as `NATS/1.0`.
    pub fn version(&self) -> Option<&'a [u8]> {
        Some(split_at_byte(self.first_line, b' ').0).filter(|version| !version.is_empty())
    }

    pub fn major_and_minor(&self) -> Option<(u64, u64)> {
        let (major, minor) = split_at_byte(self.version()?.strip_prefix(b"NATS/")?, b'.');
        number(major).zip(number(minor))
    }

    fn status_and_description(&self) -> (&'a [u8], &'a [u8]) {
        split_at_byte(split_at_byte(self.first_line, b' ').1.trim_ascii_start(), b' ')
    }

    pub fn status(&self) -> Option<u64> {
        number(self.status_and_description().0)
    }

    pub fn description(&self) -> Option<&'a [u8]> {
        Some(self.status_and_description().1.trim_ascii_start()).filter(|text| !text.is_empty())
    }

    pub fn iter(&self) -> impl Iterator<Item = Header<'a>> + use<'a> {
        let shows_secrets = self.shows_secrets;
        HeaderBlock(self.rest).lenient_lines().filter_map(move |line| {
            let (name, value) = split_field(line)?;
            Some(if shows_secrets || !secrets::is_secret_header(name) {
                Header { name, value: value.trim_ascii_start(), line }
            } else {
                Header { name, value: secrets::MASK.as_bytes(), line: name }
            })
        })
    }
}

fn split_at_byte(bytes: &[u8], separator: u8) -> (&[u8], &[u8]) {
    // Header lines are too short for a vector search to repay its set-up.
    bytes.iter().position(|&byte| byte == separator).map_or((bytes, b""), |at| (&bytes[..at], &bytes[at + 1..]))
}

fn number(digits: &[u8]) -> Option<u64> {
    let is_number = (1..=9).contains(&digits.len()) && digits.iter().all(u8::is_ascii_digit);
    is_number.then(|| digits.iter().fold(0, |number, digit| number * 10 + u64::from(digit - b'0')))
}
