//! Reads a message's header block in place. Any bytes can be read, and nothing is allocated.
//!
//! A block is a first line, `NATS/1.0` with an optional status, then a `Name: value` line for each field, then an empty
//! line. The broker relays a malformed block as it came, and clients disagree on where the lines of one end. So a reader
//! chooses how it takes them:
//!
//! | Method | A line ends at | For |
//! | --- | --- | --- |
//! | [`HeaderBlock::lines`] | CRLF, as in nats-server | Headers that steer the broker |
//! | [`HeaderBlock::lenient_lines`] | LF, or the block's end | Showing or passing on what most clients would see |
//! | [`HeaderBlock::possible_lines`] | CR, LF, or the block's end | Removing a header that no client may see |

use memchr::{memchr, memchr_iter};

pub const VERSION: &[u8] = b"NATS/1.0";
pub const LINE_END: &[u8] = b"\r\n";

/// The bytes of a block, which may be none.
#[derive(Debug, Clone, Copy)]
pub struct HeaderBlock<'a>(pub &'a [u8]);

impl<'a> HeaderBlock<'a> {
    /// Each whole line, without its CRLF.
    #[inline]
    pub fn lines(self) -> impl Iterator<Item = &'a [u8]> {
        let block = self.0;
        let ends = memchr_iter(b'\n', block).filter(move |&end| end > 0 && block[end - 1] == b'\r');
        ends.scan(0, move |start, end| Some(&block[std::mem::replace(start, end + 1)..end - 1]))
    }

    /// The name and value of each of [`Self::lines`] that has a colon, after the first. A value may be empty.
    #[inline]
    pub fn fields(self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        self.lines().skip(1).filter_map(split_field)
    }

    /// The first value of this name that is not empty. Letter case counts.
    #[inline]
    pub fn get(self, wanted: &[u8]) -> Option<&'a [u8]> {
        self.fields().find(|&(name, value)| name == wanted && !value.is_empty()).map(|(_, value)| value)
    }

    /// What follows the version on the first line, such as `404 No Messages`.
    #[inline]
    pub fn status(self) -> Option<&'a [u8]> {
        Some(self.lenient_lines().next()?.strip_prefix(VERSION)?.trim_ascii()).filter(|status| !status.is_empty())
    }

    /// Each line, without its LF or CRLF.
    #[inline]
    pub fn lenient_lines(self) -> impl Iterator<Item = &'a [u8]> {
        self.lenient_lines_with_ends().map(|line| {
            let line = line.strip_suffix(b"\n").unwrap_or(line);
            line.strip_suffix(b"\r").unwrap_or(line)
        })
    }

    /// The same lines with their ends, so that together they are the block.
    #[inline]
    pub fn lenient_lines_with_ends(self) -> impl Iterator<Item = &'a [u8]> {
        self.0.split_inclusive(|&byte| byte == b'\n')
    }

    /// The fields of [`Self::lenient_lines`], with no white space around their values.
    pub fn lenient_fields(self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        self.lenient_lines().skip(1).filter_map(split_field).map(|(name, value)| (name, value.trim_ascii()))
    }

    /// All that any client might take for a line, if it is not empty.
    pub fn possible_lines(self) -> impl Iterator<Item = &'a [u8]> {
        self.0.split(|byte| matches!(byte, b'\r' | b'\n')).filter(|line| !line.is_empty())
    }
}

/// A line's name and value. The value loses the spaces before it, and keeps those after it.
#[inline]
pub fn split_field(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let colon = memchr(b':', line)?;
    let spaces = line[colon + 1..].iter().take_while(|&&byte| byte == b' ').count();
    Some((&line[..colon], &line[colon + 1 + spaces..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn joined<'a>(lines: impl Iterator<Item = &'a [u8]>) -> String {
        lines.map(String::from_utf8_lossy).collect::<Vec<_>>().join("|")
    }

    #[test]
    fn the_readings_differ_on_a_malformed_block() {
        let block = HeaderBlock(b"NATS/1.0\r\nA: 1\nB: 2\rC: 3\r\n\r\nD");
        assert_eq!(joined(block.lines()), "NATS/1.0|A: 1\nB: 2\rC: 3|");
        assert_eq!(joined(block.lenient_lines()), "NATS/1.0|A: 1|B: 2\rC: 3||D");
        assert_eq!(joined(block.possible_lines()), "NATS/1.0|A: 1|B: 2|C: 3|D");
    }

    #[test]
    fn the_first_value_of_exactly_that_name_counts() {
        let block = HeaderBlock(b"NATS/1.0 A: no\r\na: no\r\nA:\r\nno colon\r\nA:  b:c \r\nA: no\r\n\r\n");
        assert_eq!(block.get(b"A"), Some(&b"b:c "[..]));
        assert_eq!(joined(block.lenient_fields().map(|(_, value)| value)), "no||b:c|no");
    }

    #[test]
    fn a_status_follows_the_version() {
        assert_eq!(HeaderBlock(b"NATS/1.0 404 No Messages\r\n\r\n").status(), Some(&b"404 No Messages"[..]));
        for block in ["", "NATS/1.0\r\nA: 404\r\n\r\n", "HTTP/1.0 404\r\n\r\n"] {
            assert_eq!(HeaderBlock(block.as_bytes()).status(), None);
        }
    }
}
