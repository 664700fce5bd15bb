//! Reads an S2 stream a chunk at a time. It yields only bytes that have passed their checksum, and the same ones
//! however the input is split.
//!
//! It holds one chunk at most, both compressed and decoded. A plain chunk is copied once, and a compressed one is
//! gathered first only if it straddles two reads.

use super::{BLOCK_BYTES, CHECKSUM_BYTES, COMPRESSED, DATA_AT, HEAD_BYTES, IDENTIFIER, PLAIN, SKIPPABLE};
use super::{SNAPPY_START, START, block, checksum};

/// `shrink` frees a buffer that is larger than this.
const KEPT_BYTES_MAX: usize = BLOCK_BYTES;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum S2Error {
    #[error("the stream is neither S2 nor Snappy")]
    NotS2,
    #[error("an S2 chunk is of the unknown kind {0:#04x}")]
    UnknownKind(u8),
    #[error("an S2 chunk of {len} bytes exceeds the limit of {len_max}")]
    TooLarge { len: usize, len_max: usize },
    #[error("an S2 chunk is corrupt")]
    Corrupt,
    #[error("an S2 chunk fails its checksum")]
    Checksum,
}

#[derive(Default)]
pub struct Decompressor {
    stage: Stage,
    has_started: bool,
    /// The current chunk up to its data, or all of an identifier.
    head: [u8; START.len()],
    head_len: usize,
    /// The start of a compressed block that straddles two reads.
    partial: Vec<u8>,
    output: Vec<u8>,
    /// The part of `output` that has passed its checksum and has not been consumed.
    unread: std::ops::Range<usize>,
}

/// What the next byte of input belongs to. The lengths are of what is still to come.
#[derive(Default, Clone, Copy)]
enum Stage {
    #[default]
    Head,
    Plain(usize),
    Compressed(usize),
    Skipped(usize),
    Failed(S2Error),
}

impl Decompressor {
    /// Takes bytes until a chunk has yielded output or `input` ends, and returns how many it took. `unread` must be
    /// empty. After an error, every call returns that error.
    pub fn fill(&mut self, input: &[u8], block_bytes_max: usize) -> Result<usize, S2Error> {
        assert!(self.unread.is_empty(), "the last chunk has been consumed");
        let mut rest = input;
        loop {
            match self.advance(&mut rest, block_bytes_max) {
                Ok(Some(stage)) => self.stage = stage,
                Ok(None) => break,
                Err(error) => {
                    self.stage = Stage::Failed(error);
                    return Err(error);
                }
            }
            if !self.unread.is_empty() {
                break;
            }
        }
        Ok(input.len() - rest.len())
    }

    pub fn unread(&self) -> &[u8] {
        &self.output[self.unread.clone()]
    }

    pub fn consume(&mut self, len: usize) {
        assert!(len <= self.unread.len(), "no more is consumed than was yielded");
        self.unread.start += len;
        if len > 0 && self.unread.is_empty() {
            self.unread = 0..0;
            self.output.clear();
        }
    }

    /// Frees each large buffer that holds nothing.
    pub fn shrink(&mut self) {
        for buffer in [&mut self.partial, &mut self.output] {
            if buffer.is_empty() && buffer.capacity() > KEPT_BYTES_MAX {
                *buffer = Vec::new();
            }
        }
    }

    /// The capacity of the larger buffer.
    #[cfg(any(test, feature = "fuzzing"))]
    pub(super) fn capacity(&self) -> usize {
        self.partial.capacity().max(self.output.capacity())
    }

    /// Returns the next stage, or `None` if that needs more input.
    fn advance(&mut self, input: &mut &[u8], len_max: usize) -> Result<Option<Stage>, S2Error> {
        match self.stage {
            Stage::Failed(error) => Err(error),
            Stage::Head => self.read_head(input, len_max),
            Stage::Plain(0) => self.finish_chunk().map(Some),
            Stage::Skipped(0) => Ok(Some(Stage::Head)),
            _ if input.is_empty() => Ok(None),
            Stage::Skipped(left) => Ok(Some(Stage::Skipped(left - take(input, left).len()))),
            Stage::Plain(left) => {
                let piece = take(input, left);
                make_room(&mut self.output, left, len_max);
                self.output.extend_from_slice(piece);
                Ok(Some(Stage::Plain(left - piece.len())))
            }
            Stage::Compressed(left) => self.read_block(take(input, left), left, len_max).map(Some),
        }
    }

    fn read_head(&mut self, input: &mut &[u8], len_max: usize) -> Result<Option<Stage>, S2Error> {
        if !self.gather_head(input, HEAD_BYTES) {
            return Ok(None);
        }
        let [kind, low, middle, high, ..] = self.head;
        let len = u32::from_le_bytes([low, middle, high, 0]) as usize;
        let (head_len, stage) = match kind {
            IDENTIFIER if len == START.len() - HEAD_BYTES => (START.len(), Stage::Head),
            _ if kind == IDENTIFIER || !self.has_started => return Err(S2Error::NotS2),
            COMPRESSED | PLAIN => match len.checked_sub(CHECKSUM_BYTES) {
                Some(len) if len > len_max => return Err(S2Error::TooLarge { len, len_max }),
                Some(len) if kind == PLAIN => (DATA_AT, Stage::Plain(len)),
                Some(len @ 1..) => (DATA_AT, Stage::Compressed(len)),
                _ => return Err(S2Error::Corrupt),
            },
            SKIPPABLE.. => (HEAD_BYTES, Stage::Skipped(len)),
            _ => return Err(S2Error::UnknownKind(kind)),
        };
        if !self.gather_head(input, head_len) {
            return Ok(None);
        }
        if kind == IDENTIFIER && self.head != START && self.head != SNAPPY_START {
            return Err(S2Error::NotS2);
        }
        self.has_started = true;
        self.head_len = 0;
        Ok(Some(stage))
    }

    fn gather_head(&mut self, input: &mut &[u8], len: usize) -> bool {
        let piece = take(input, len.saturating_sub(self.head_len));
        self.head[self.head_len..][..piece.len()].copy_from_slice(piece);
        self.head_len += piece.len();
        self.head_len >= len
    }

    /// Takes a `piece` of the `left` bytes that a compressed block still lacks.
    fn read_block(&mut self, piece: &[u8], left: usize, len_max: usize) -> Result<Stage, S2Error> {
        let mut whole = piece;
        if piece.len() < left || !self.partial.is_empty() {
            make_room(&mut self.partial, left, len_max);
            self.partial.extend_from_slice(piece);
            whole = &self.partial;
        }
        if piece.len() < left {
            return Ok(Stage::Compressed(left - piece.len()));
        }
        let (len, _) = block::split_len(whole).ok_or(S2Error::Corrupt)?;
        if len > len_max {
            return Err(S2Error::TooLarge { len, len_max });
        }
        make_room(&mut self.output, len, len_max);
        block::decompress(whole, &mut self.output).ok_or(S2Error::Corrupt)?;
        self.partial.clear();
        self.finish_chunk()
    }

    fn finish_chunk(&mut self) -> Result<Stage, S2Error> {
        if checksum(&self.output) != self.head[HEAD_BYTES..DATA_AT] {
            return Err(S2Error::Checksum);
        }
        self.unread = 0..self.output.len();
        Ok(Stage::Head)
    }
}

fn take<'a>(input: &mut &'a [u8], len_max: usize) -> &'a [u8] {
    input.split_off(..len_max.min(input.len())).expect("it is no longer")
}

/// Makes room for `more` bytes. A buffer grows in powers of two, but no further past `len_max` than it must.
fn make_room(buffer: &mut Vec<u8>, more: usize, len_max: usize) {
    let len = buffer.len() + more;
    if len > buffer.capacity() {
        buffer.reserve_exact(len.next_power_of_two().min(len_max).max(len) - buffer.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::s2::fuzz::read;
    use crate::transport::s2::head;

    fn chunk(kind: u8, body: &[u8], data: &[u8]) -> Vec<u8> {
        [&head(kind, CHECKSUM_BYTES + body.len())[..], &checksum(data), body].concat()
    }

    #[test]
    fn padding_identifiers_and_empty_chunks_are_passed_over() {
        let padding = [&head(0xfe, 1000)[..], &[0; 1000]].concat();
        let repeat = chunk(COMPRESSED, &[12, 0x04, b'a', b'b', 0x01, 2, 0x09, 0], b"abababababab");
        let stream = [SNAPPY_START, &padding, &chunk(PLAIN, b"", b""), START, &head(SKIPPABLE, 0), &repeat].concat();
        assert_eq!(read(&stream, 0..=stream.len(), 16), (b"ab".repeat(6), None));
    }

    #[test]
    fn each_fault_is_named() {
        let cases = [
            (chunk(PLAIN, b"a", b"b"), S2Error::Checksum),
            (chunk(COMPRESSED, b"\x01\x01\x01", b"a"), S2Error::Corrupt),
            (chunk(COMPRESSED, b"", b""), S2Error::Corrupt),
            (head(PLAIN, 3).to_vec(), S2Error::Corrupt),
            (head(2, 0).to_vec(), S2Error::UnknownKind(2)),
            (head(PLAIN, 21).to_vec(), S2Error::TooLarge { len: 17, len_max: 16 }),
            (chunk(COMPRESSED, b"\x11", b""), S2Error::TooLarge { len: 17, len_max: 16 }),
            (b"\xff\x06\x00\x00S3sTwO".to_vec(), S2Error::NotS2),
        ];
        for (chunk, error) in cases {
            let stream = [START, &chunk].concat();
            assert_eq!(read(&stream, [stream.len()], 16), (vec![], Some(error)));
        }
        assert_eq!(read(b"PING\r\n", [6], 16).1, Some(S2Error::NotS2));
    }

    #[test]
    fn a_large_buffer_is_freed_only_once_it_is_consumed() {
        let data = vec![7; 1 << 20];
        let stream = [START, &chunk(PLAIN, &data, &data)].concat();
        let mut decompressor = Decompressor::default();
        for half in stream.chunks(600_000) {
            assert_eq!(decompressor.fill(half, 4 << 20), Ok(half.len()));
            decompressor.consume(0);
            decompressor.shrink();
        }
        assert!(decompressor.unread() == data);
        decompressor.consume(data.len());
        decompressor.shrink();
        assert_eq!(decompressor.capacity(), 0);
    }
}
