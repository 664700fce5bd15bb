//! S2 streams, which compress links between servers and streams' backups.
//!
//! A stream is a series of chunks. Each has a kind and a length of three bytes. One that holds data goes on with a
//! checksum of that data, and then has it either plain or as a compressed [block].

pub mod block;
mod compressor;
mod decompressor;
mod frames;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;

pub use self::compressor::{BlockEncoder, Compressor};
pub use self::decompressor::{Decompressor, S2Error};
pub use self::frames::CompressedFrames;

/// The largest block that is read from a server that has logged in.
pub const READ_BLOCK_BYTES_MAX: usize = 4 << 20;

pub const COMPRESSED: u8 = 0x00;
pub const PLAIN: u8 = 0x01;
/// Kinds from here on are skipped by a reader that does not know them. Padding is one of them.
pub const SKIPPABLE: u8 = 0x80;
pub const IDENTIFIER: u8 = 0xff;

pub const START: &[u8] = b"\xff\x06\x00\x00S2sTwO";
pub const SNAPPY_START: &[u8] = b"\xff\x06\x00\x00sNaPpY";
/// The most that is written in one chunk. Snappy finds no match beyond this, so larger blocks would gain nothing.
pub const BLOCK_BYTES: usize = 64 << 10;

const HEAD_BYTES: usize = 4;
const CHECKSUM_BYTES: usize = 4;
/// Where a chunk's data begins.
const DATA_AT: usize = HEAD_BYTES + CHECKSUM_BYTES;

/// The start of a chunk that has `len` more bytes.
pub fn head(kind: u8, len: usize) -> [u8; HEAD_BYTES] {
    (u32::from(kind) | (len as u32) << 8).to_le_bytes()
}

pub fn checksum(bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
