//! The record that fills a log's last page, so that the next write starts on a page of its own.

use crate::store::disk::PAGE_BYTES;
use crate::store::record::{self, HEADER_BYTES, Kind};

/// Zeros would look like a torn write.
const FILLER: u8 = 0x55;

/// Appends padding to `out`, whose end lies at `offset` in its segment. It adds nothing at a page boundary.
pub fn push(out: &mut Vec<u8>, salt: u32, offset: u32) {
    if !(offset as usize).is_multiple_of(PAGE_BYTES) {
        let (start, len) = (out.len(), (offset as usize + HEADER_BYTES).next_multiple_of(PAGE_BYTES) - offset as usize);
        out.resize(start + len, FILLER);
        record::seal(&mut out[start..], Kind::Padding, 0, salt, offset);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::record::Record;

    #[test]
    fn padding_is_one_record_that_ends_at_the_first_boundary_that_leaves_room_for_it() {
        for (offset, end) in [(32, 4096), (4080, 4096), (4081, 8192), (4096, 4096), (4097, 8192)] {
            let mut out = Vec::new();
            push(&mut out, 7, offset);
            assert_eq!(offset as usize + out.len(), end);
            assert_eq!(Record::at(&out, 7, offset).map_or(0, |record| record.len()), out.len());
        }
    }
}
