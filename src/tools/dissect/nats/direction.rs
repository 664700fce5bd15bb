//! Takes one direction's bytes to its reader, and decompresses them once a link between servers has begun to use S2.
//!
//! S2's chunks do not depend on each other. After a gap or a damaged one, reading resumes with the first segment that
//! starts with a chunk.

use std::mem::take;

use super::reader::{PAYLOADS_BUDGET_BYTES, Reader, Sink};
use crate::tools::dissect::item::Notice;
use crate::tools::dissect::pool::Pool;
use crate::transport::s2::{COMPRESSED, Decompressor, IDENTIFIER, PLAIN, READ_BLOCK_BYTES_MAX, S2Error, START};

/// Compression starts after one of a direction's first lines, or never.
const HANDSHAKE_LINES_MAX: u8 = 6;
/// A chunk's kind and length.
const HEAD_BYTES: usize = 4;

#[derive(Default)]
pub struct Direction {
    reader: Reader,
    encoding: Encoding,
    /// The start of a chunk.
    chunk: Vec<u8>,
}

#[derive(Default, Clone, Copy, PartialEq)]
enum Encoding {
    Handshake {
        lines_left: u8,
    },
    #[default]
    Plain,
    Compressed,
    /// It is compressed, and where a chunk starts is not known.
    Lost,
}

/// The length of the chunk that starts with these bytes, once they tell it.
fn chunk_len(start: &[u8]) -> Option<usize> {
    start.first_chunk::<HEAD_BYTES>().map(|&head| HEAD_BYTES + (u32::from_le_bytes(head) >> 8) as usize)
}

impl Direction {
    /// For a direction that is seen from its first byte. The default is for one that is not.
    pub fn at_start() -> Self {
        let encoding = Encoding::Handshake { lines_left: HANDSHAKE_LINES_MAX };
        Self { reader: Reader::at_start(), encoding, chunk: Vec::new() }
    }

    pub fn is_sure(&self) -> bool {
        self.reader.is_sure()
    }

    /// Whether the next byte may be the first of an operation.
    pub fn is_idle(&self) -> bool {
        self.reader.is_idle() && !self.is_compressed()
    }

    fn is_compressed(&self) -> bool {
        matches!(self.encoding, Encoding::Compressed | Encoding::Lost)
    }

    pub fn handle_bytes(&mut self, mut input: &[u8], pool: &mut Pool, out: &mut impl Sink) {
        while let (Encoding::Handshake { lines_left }, Some(&first)) = (self.encoding, input.first()) {
            if first == IDENTIFIER && self.reader.is_idle() && out.dialect().is_some() {
                self.encoding = Encoding::Compressed;
            } else if lines_left == 0 || !self.reader.is_at_line() {
                self.encoding = Encoding::Plain;
            } else {
                let newline = memchr::memchr(b'\n', input);
                let line;
                (line, input) = input.split_at(newline.map_or(input.len(), |newline| newline + 1));
                self.reader.handle_bytes(line, pool, out);
                self.encoding = Encoding::Handshake { lines_left: lines_left - u8::from(newline.is_some()) };
            }
        }
        if self.is_compressed() {
            self.decompress(input, pool, out)
        } else {
            self.reader.handle_bytes(input, pool, out)
        }
    }

    fn decompress(&mut self, mut input: &[u8], pool: &mut Pool, out: &mut impl Sink) {
        if self.encoding == Encoding::Lost && self.chunk.is_empty() && !matches!(input, [COMPRESSED | PLAIN, ..]) {
            return self.lose_place(input.len(), pool);
        }
        let mut decompressor = Decompressor::default();
        decompressor.fill(START, READ_BLOCK_BYTES_MAX).expect("it is how a stream starts");
        while !input.is_empty() {
            match self.read_chunk(&mut input, &mut decompressor, pool) {
                Ok(()) => self.reader.handle_bytes(decompressor.unread(), pool, out),
                Err(notice) => {
                    if self.encoding == Encoding::Compressed {
                        out.notice(notice);
                    }
                    return self.lose_place(input.len(), pool);
                }
            }
            decompressor.consume(decompressor.unread().len());
        }
    }

    /// Takes more of the present chunk from `input`, and decompresses it if that was all of it.
    fn read_chunk(
        &mut self,
        input: &mut &[u8],
        decompressor: &mut Decompressor,
        pool: &mut Pool,
    ) -> Result<(), Notice> {
        let len = chunk_len(&self.chunk).unwrap_or(HEAD_BYTES);
        if len > READ_BLOCK_BYTES_MAX + 2 * HEAD_BYTES {
            return Err(Notice::BadCompression(S2Error::TooLarge { len, len_max: READ_BLOCK_BYTES_MAX }));
        } else if !pool.reserve(&mut self.chunk, len, PAYLOADS_BUDGET_BYTES) {
            return Err(Notice::NoRoom);
        }
        let piece;
        (piece, *input) = input.split_at(input.len().min(len - self.chunk.len()));
        self.chunk.extend_from_slice(piece);
        if chunk_len(&self.chunk) == Some(self.chunk.len()) {
            decompressor.fill(&self.chunk, READ_BLOCK_BYTES_MAX).map_err(Notice::BadCompression)?;
            pool.give_back(take(&mut self.chunk));
            self.encoding = Encoding::Compressed;
        }
        Ok(())
    }

    pub fn handle_gap(&mut self, len: u64, pool: &mut Pool, out: &mut impl Sink) {
        if self.is_compressed() { self.lose_place(0, pool) } else { self.reader.handle_gap(len, pool, out) }
    }

    /// Passes over bytes without reading them.
    pub fn lose_place(&mut self, skipped_len: usize, pool: &mut Pool) {
        self.reader.lose_place(self.chunk.len() + skipped_len, pool);
        pool.give_back(take(&mut self.chunk));
        self.encoding = if self.is_compressed() { Encoding::Lost } else { Encoding::Plain };
    }

    /// Reports what is left over.
    pub fn finish(&mut self, pool: &mut Pool, out: &mut impl Sink) {
        if !self.chunk.is_empty() {
            self.lose_place(0, pool);
        }
        self.reader.finish(pool, out);
    }
}
