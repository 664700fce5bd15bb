//! Turns a connection's output into an S2 stream from a given byte on. Each write ends in a whole chunk, so nothing is
//! held back.

use super::{BLOCK_BYTES, CHECKSUM_BYTES, COMPRESSED, DATA_AT, HEAD_BYTES, PLAIN, START, checksum, head};
use crate::config::S2Level;

/// Less than this gains nothing from compression.
const COMPRESSED_BYTES_MIN: usize = 32;
/// The most that one connection compresses in a turn. That takes up to a millisecond.
const COMPRESSED_BYTES_MAX: usize = 4 * BLOCK_BYTES;

/// The state that all of a shard's compressors share. It is allocated when it is first needed.
#[derive(Default)]
pub struct BlockEncoder {
    encoder: Option<Box<snap::raw::Encoder>>,
    block: Vec<u8>,
}

impl BlockEncoder {
    /// Returns `None` unless the block is shorter than `data`.
    fn compress(&mut self, data: &[u8]) -> Option<&[u8]> {
        if data.len() < COMPRESSED_BYTES_MIN {
            return None;
        }
        let encoder = self.encoder.get_or_insert_with(|| Box::new(snap::raw::Encoder::new()));
        self.block.resize(snap::raw::max_compress_len(BLOCK_BYTES), 0);
        let len = encoder.compress(data, &mut self.block).expect("there is room");
        (len < data.len()).then(|| &self.block[..len])
    }
}

pub struct Compressor {
    /// The bytes that are still to pass unchanged before the stream begins.
    plain_len: usize,
    has_started: bool,
    level: S2Level,
}

impl Compressor {
    pub fn new(plain_len: usize, level: S2Level) -> Self {
        Self { plain_len, has_started: false, level }
    }

    pub fn set_level(&mut self, level: S2Level) {
        self.level = level;
    }

    /// How much of `wanted` one `write` should carry.
    pub fn batch_len(&self, wanted: usize) -> usize {
        if self.level == S2Level::Uncompressed { wanted } else { wanted.min(COMPRESSED_BYTES_MAX) }
    }

    /// If the stream is still to begin, counts up to `len` bytes as having passed by, and returns how many.
    pub fn pass_plain(&mut self, len: usize) -> Option<usize> {
        let passed = (self.plain_len > 0).then(|| len.min(self.plain_len))?;
        self.plain_len -= passed;
        Some(passed)
    }

    /// Appends the chunks that hold `pieces`. All but the last are full.
    pub fn write<'a>(&mut self, pieces: impl Iterator<Item = &'a [u8]>, out: &mut Vec<u8>, encoder: &mut BlockEncoder) {
        let mut open_at = None;
        for mut piece in pieces {
            while !piece.is_empty() {
                let start = *open_at.get_or_insert_with(|| self.begin_chunk(out));
                let full_at = start + DATA_AT + BLOCK_BYTES;
                let fits = piece.split_off(..piece.len().min(full_at - out.len())).expect("it is no longer");
                out.extend_from_slice(fits);
                if out.len() == full_at {
                    self.finish_chunk(start, out, encoder);
                    open_at = None;
                }
            }
        }
        if let Some(start) = open_at {
            self.finish_chunk(start, out, encoder);
        }
    }

    fn begin_chunk(&mut self, out: &mut Vec<u8>) -> usize {
        if !self.has_started {
            out.extend_from_slice(START);
            self.has_started = true;
        }
        out.extend_from_slice(&[0; DATA_AT]);
        out.len() - DATA_AT
    }

    /// Completes the chunk that runs from `start` to the end, and holds its data plain so far.
    fn finish_chunk(&self, start: usize, out: &mut Vec<u8>, encoder: &mut BlockEncoder) {
        let data_at = start + DATA_AT;
        let sum = checksum(&out[data_at..]);
        let mut kind = PLAIN;
        if self.level != S2Level::Uncompressed
            && let Some(block) = encoder.compress(&out[data_at..])
        {
            out.truncate(data_at);
            out.extend_from_slice(block);
            kind = COMPRESSED;
        }
        let head = head(kind, CHECKSUM_BYTES + out.len() - data_at);
        out[start..][..HEAD_BYTES].copy_from_slice(&head);
        out[start + HEAD_BYTES..data_at].copy_from_slice(&sum);
    }
}
