//! Puts a report in the encoding that its `Accept-Encoding` names.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

/// Compressing more would hold up the shard, so a larger report is only framed.
const COMPRESSED_BYTES_MAX: usize = 64 << 10;

const SNAPPY_START: &[u8] = b"\xff\x06\x00\x00sNaPpY";
const SNAPPY_UNCOMPRESSED: u8 = 1;
const SNAPPY_CHUNK_BYTES_MAX: usize = 64 << 10;
const SNAPPY_CHECKSUM_MASK: u32 = 0xa282_ead8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Unasked,
    /// None of those asked for is known.
    Identity,
    Gzip,
    Snappy,
}

impl Encoding {
    pub fn accepted(header: Option<&[u8]>) -> Self {
        match header.map(|names| super::text(names).to_ascii_lowercase()) {
            None => Self::Unasked,
            Some(names) if names.contains("snappy") || names.contains("s2") => Self::Snappy,
            Some(names) if names.contains("gzip") => Self::Gzip,
            Some(_) => Self::Identity,
        }
    }

    /// Returns the header block, which may be empty, and the payload.
    pub fn encode(self, json: Vec<u8>) -> (String, Vec<u8>) {
        let (name, payload) = match self {
            Self::Unasked => return (String::new(), json),
            Self::Identity => ("identity", json),
            Self::Gzip => ("gzip", gzip(&json)),
            Self::Snappy => ("snappy", snappy_frames(&json)),
        };
        (format!("NATS/1.0\r\nContent-Encoding: {name}\r\n\r\n"), payload)
    }
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let level = if bytes.len() > COMPRESSED_BYTES_MAX { Compression::none() } else { Compression::fast() };
    let mut encoder = GzEncoder::new(Vec::new(), level);
    encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("a vector takes every write")
}

/// Snappy's framing format with uncompressed chunks, which every reader takes.
fn snappy_frames(bytes: &[u8]) -> Vec<u8> {
    let mut out = SNAPPY_START.to_vec();
    for chunk in bytes.chunks(SNAPPY_CHUNK_BYTES_MAX) {
        let checksum = crc32c::crc32c(chunk).rotate_right(15).wrapping_add(SNAPPY_CHECKSUM_MASK).to_le_bytes();
        out.push(SNAPPY_UNCOMPRESSED);
        out.extend_from_slice(&(checksum.len() + chunk.len()).to_le_bytes()[..3]);
        out.extend_from_slice(&checksum);
        out.extend_from_slice(chunk);
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn snappy_chunks_carry_their_length_and_masked_checksum() {
        assert_eq!(snappy_frames(b"123456789"), b"\xff\x06\x00\x00sNaPpY\x01\x0d\x00\x00\xe5\xb0\x8a\xc7123456789");
        let two_chunks = snappy_frames(&vec![0; SNAPPY_CHUNK_BYTES_MAX + 1]);
        assert_eq!(two_chunks[SNAPPY_START.len() + 8 + SNAPPY_CHUNK_BYTES_MAX..][..4], [1, 5, 0, 0]);
    }
}
