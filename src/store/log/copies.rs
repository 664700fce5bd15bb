//! The second copies of records whose loss would bring back removed messages or lose others.
//!
//! Copies are collected, and written after the padding that ends a flush. So no page holds a record and its copy.

use crate::store::record::{self, HEADER_BYTES, Kind, Record};

/// The `place` of a record that has a copy.
pub const COPIED: u16 = 2;
/// What a copy's body has before the original's: its offset, its kind, and whether it is bound.
const FIELDS_BYTES: usize = 6;

/// Copies that have yet to be written, as records that are not sealed.
#[derive(Default)]
pub struct Copies(Vec<u8>);

impl Copies {
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a copy of the record at `offset`.
    pub fn push(&mut self, offset: u32, original: &Record<'_>) {
        let mut start = [0; HEADER_BYTES + FIELDS_BYTES];
        start[..4].copy_from_slice(&((HEADER_BYTES + FIELDS_BYTES + original.body.len()) as u32).to_le_bytes());
        start[HEADER_BYTES..][..4].copy_from_slice(&offset.to_le_bytes());
        start[HEADER_BYTES + 4..].copy_from_slice(&[original.kind as u8, original.is_bound.into()]);
        self.0.extend_from_slice(&start);
        self.0.extend_from_slice(original.body);
    }

    /// Moves the copies to `out`, whose end lies at `offset` in its segment.
    pub fn drain_into(&mut self, out: &mut Vec<u8>, salt: u32, mut offset: u32) {
        let mut rest = &mut self.0[..];
        // Until a copy is sealed, its header holds only its length.
        while let Some(len) = rest.first_chunk().map(|&len| u32::from_le_bytes(len)) {
            let copy = rest.split_off_mut(..len as usize).expect("it holds whole records");
            record::seal(copy, Kind::Copy, 0, salt, offset);
            offset += len;
        }
        out.append(&mut self.0);
    }

    pub fn shrink(&mut self) {
        self.0.shrink_to_fit();
    }
}

/// Returns the offset and the record that `copy` stands for, if it is a copy.
pub fn original_of<'a>(copy: &Record<'a>) -> Option<(u32, Record<'a>)> {
    let (fields, body) = copy.body.split_first_chunk::<FIELDS_BYTES>().filter(|_| copy.kind == Kind::Copy)?;
    let original = Record { kind: Kind::from_byte(fields[4])?, place: COPIED, is_bound: fields[5] != 0, body };
    Some((u32::from_le_bytes(*fields.first_chunk()?), original))
}
