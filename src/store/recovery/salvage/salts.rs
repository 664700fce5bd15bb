//! Finds a segment's salt without the checkpoint's seed. It comes from the segment's header, or else is computed back
//! from a checksum.

use std::io;

use crate::store::disk::read_around_damage;
use crate::store::disk::{Disk, FileId, SegmentId};
use crate::store::log::header::SEGMENT_HEADER_BYTES;

use crate::store::log::parity::Pages;
use crate::store::log::segment::{self};
use crate::store::record::{HEADER_BYTES, Record};

const PAGE_BYTES: usize = 4096;
/// The polynomial of CRC-32C, with its lowest power first.
const POLYNOMIAL: u32 = 0x82f6_3b78;

/// The seed from which CRC-32C gives `checksum` for `data`. Each step of a CRC can be undone.
fn seed_of(checksum: u32, data: &[u8]) -> u32 {
    let undo_bit = |state: u32, _| if state >> 31 == 1 { (state ^ POLYNOMIAL) << 1 | 1 } else { state << 1 };
    !data.iter().rev().fold(!checksum, |state, &byte| (0..8).fold(state, undo_bit) ^ u32::from(byte))
}

fn number_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// Returns the salt in the segment's header, if `bytes` start with that header.
pub fn in_header(bytes: &[u8], id: SegmentId) -> Option<u32> {
    let is_header = bytes.starts_with(b"corelay segment\n") && bytes.get(24..32)? == id.number.to_le_bytes();
    number_at(bytes, 20).filter(|_| is_header)
}

/// Finds the salt of a log or a plain pack, given all its bytes. Returns `None` if no record can be found.
pub fn of_plain(bytes: &[u8], id: SegmentId) -> Option<u32> {
    let has_records = |&salt: &u32| segment::records(bytes, salt, 0).next().is_some();
    let implied_at = |at: usize| {
        let header = &bytes[at..at + HEADER_BYTES];
        let next = (header[12] != 0 && header[13] <= 1)
            .then(|| at + HEADER_BYTES + number_at(header, 8).unwrap_or(0) as usize)?;
        let rest = bytes.get(next..)?;
        let salt = seed_of(number_at(header, 0)?, &header[4..]) ^ at as u32;
        // Any record header agrees with some salt, so the salt is proved only if the next record agrees too.
        Record::at(rest, salt, next as u32).map(|_| salt)
    };
    let mut starts = SEGMENT_HEADER_BYTES as usize..bytes.len().saturating_sub(HEADER_BYTES);
    in_header(bytes, id).filter(has_records).or_else(|| starts.find_map(implied_at))
}

/// Finds the salt of a compressed pack. Returns `None` if its first page, which holds the table of frames, is beyond
/// repair.
pub fn of_compressed(disk: &dyn Disk, id: FileId) -> io::Result<Option<u32>> {
    let bytes = read_around_damage(&*disk.open(&id.path())?, 0, 3 * PAGE_BYTES)?;
    // Where there is only one page of data, the parity page is a copy of it.
    for (page, number) in bytes.chunks(PAGE_BYTES).zip([1, 1, 2]) {
        let salt = seed_of(number_at(page, 0).unwrap_or(0), &page[4..]) ^ number;
        let header = Pages::new(disk.open(&id.path())?, salt).read(0, SEGMENT_HEADER_BYTES as usize)?;
        if header.is_some_and(|header| in_header(&header, id.segment) == Some(salt)) {
            return Ok(Some(salt));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::log::header::Seed;
    use crate::store::log::header::header;
    use crate::store::record::{self, Kind};

    #[test]
    fn the_salt_is_found_whatever_has_become_of_the_header_and_the_first_record() {
        let (seed, id) = (Seed(7), SegmentId::log(3));
        let mut bytes = header(seed, id);
        for _ in 0..3 {
            let start = bytes.len();
            bytes.extend([9; HEADER_BYTES + 5]);
            record::seal(&mut bytes[start..], Kind::Note, 0, seed.salt(id), start as u32);
        }
        for damaged in [0..0, 20..21, 0..40] {
            let mut bytes = bytes.clone();
            bytes[damaged].iter_mut().for_each(|byte| *byte ^= 0x55);
            assert_eq!(of_plain(&bytes, id), Some(seed.salt(id)));
        }
        assert_eq!(of_plain(&[1; 1000], id), None);
    }
}
