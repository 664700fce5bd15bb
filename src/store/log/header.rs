//! A segment's header, and the salt that ties the segment's records to its file.

use crate::store::disk::SegmentId;

const MAGIC: &[u8] = b"corelay segment\n";
/// The first record starts at this offset.
pub const SEGMENT_HEADER_BYTES: u32 = 32;

/// A stream's random number, from which each segment's salt is derived.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Seed(pub u64);

impl Seed {
    #[inline]
    pub fn salt(self, segment: SegmentId) -> u32 {
        ((self.0 ^ segment.number).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
    }
}

/// Builds a segment's header. No record depends on the header, so damage to it loses nothing. It lets a salvage read
/// the file without a checkpoint.
pub fn header(seed: Seed, segment: SegmentId) -> Vec<u8> {
    header_of(crate::store::FORMAT, seed, segment)
}

/// Whether these bytes are the segment's header, in any format.
pub fn is_header(bytes: &[u8], seed: Seed, segment: SegmentId) -> bool {
    (crate::store::FILE_FORMAT_MIN..=crate::store::FORMAT).any(|format| bytes == header_of(format, seed, segment))
}

/// The format that a segment was created under, if these bytes start like a header.
pub fn format_in(bytes: &[u8]) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.strip_prefix(MAGIC)?.first_chunk()?))
}

fn header_of(format: u32, seed: Seed, segment: SegmentId) -> Vec<u8> {
    let mut header = MAGIC.to_vec();
    header.extend_from_slice(&format.to_le_bytes());
    header.extend_from_slice(&seed.salt(segment).to_le_bytes());
    header.extend_from_slice(&segment.number.to_le_bytes());
    header
}
