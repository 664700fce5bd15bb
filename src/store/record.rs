//! The records of a segment. A record that passes [`Record::at`] is intact, and is where its writer put it.
//!
//! The header's checksum is seeded with the segment's salt and the record's offset, so a reader can search for the next
//! record after damage, and no payload can pose as one. `docs/reference/store-format.md` gives the layout.

use std::ops::Range;

use crc32c::{crc32c, crc32c_append};

use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;

pub const HEADER_BYTES: usize = 16;
const MESSAGE_FIELDS_BYTES: usize = 28;
/// What a message's record takes beyond its subject, headers and payload.
pub const MESSAGE_OVERHEAD_BYTES: usize = HEADER_BYTES + MESSAGE_FIELDS_BYTES;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Message = 1,
    /// A message's record whose text has been overwritten.
    Erased,
    /// The entries of the block of messages that this record closes.
    Index,
    /// Ends every commit.
    Mark,
    Removed,
    /// Every message so far is removed.
    Cleared,
    /// The id of a message that has no record.
    Id,
    /// A change to the state of the store's owner. The store does not look inside.
    Note,
    /// Fills a page.
    Padding,
    /// The second copy of a record in an earlier page.
    Copy,
}

impl Kind {
    pub fn from_byte(byte: u8) -> Option<Self> {
        use Kind::*;
        [Message, Erased, Index, Mark, Removed, Cleared, Id, Note, Padding, Copy]
            .get(usize::from(byte).wrapping_sub(1))
            .copied()
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Record<'a> {
    pub kind: Kind,
    /// For a message, its position in its block. Otherwise 2 if the record has a copy, or 1 if it is the copy that
    /// directly follows a record in format 2.
    pub place: u16,
    /// Set from the start of a group to the end of its commit. Recovery keeps such a record only if the mark that
    /// closes the commit is on disk.
    pub is_bound: bool,
    pub body: &'a [u8],
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..at + N].try_into().expect("the slice has that length")
}

impl<'a> Record<'a> {
    /// Verifies and returns the record at the start of `bytes`, which lie at `offset` in their segment.
    #[inline]
    pub fn at(bytes: &'a [u8], salt: u32, offset: u32) -> Option<Self> {
        let (header, rest) = bytes.split_first_chunk::<HEADER_BYTES>()?;
        let number = |at| u32::from_le_bytes(field(header, at));
        let kind = Kind::from_byte(header[12]).filter(|_| crc32c_append(salt ^ offset, &header[4..]) == number(0))?;
        let body = rest.get(..number(8) as usize).filter(|body| crc32c(body) == number(4))?;
        Some(Self { kind, place: u16::from_le_bytes(field(header, 14)), is_bound: header[13] & 1 != 0, body })
    }

    /// Finds the first intact record in `bytes`, and returns it with its distance from their start.
    pub fn search(bytes: &'a [u8], salt: u32, offset: u32) -> Option<(usize, Self)> {
        let starts = bytes.get(12..)?.iter().enumerate().filter(|&(_, &kind)| Kind::from_byte(kind).is_some());
        starts.into_iter().find_map(|(at, _)| Some((at, Self::at(&bytes[at..], salt, offset + at as u32)?)))
    }

    pub fn len(&self) -> usize {
        HEADER_BYTES + self.body.len()
    }
}

/// Fills in the header of `record`, which consists of room for a header and then the body.
#[inline]
pub fn seal(record: &mut [u8], kind: Kind, place: u16, salt: u32, offset: u32) {
    seal_bound(record, kind, false, place, salt, offset);
}

#[inline]
pub fn seal_bound(record: &mut [u8], kind: Kind, is_bound: bool, place: u16, salt: u32, offset: u32) {
    let body_checksum = crc32c(&record[HEADER_BYTES..]);
    record[4..8].copy_from_slice(&body_checksum.to_le_bytes());
    reseal(record, kind, is_bound, place, salt, offset);
}

/// Seals a record that has moved. The body's checksum is left alone, so that damage stays visible.
#[inline]
pub fn reseal(record: &mut [u8], kind: Kind, is_bound: bool, place: u16, salt: u32, offset: u32) {
    let body_len = (record.len() - HEADER_BYTES) as u32;
    record[8..12].copy_from_slice(&body_len.to_le_bytes());
    record[12..14].copy_from_slice(&[kind as u8, is_bound.into()]);
    record[14..16].copy_from_slice(&place.to_le_bytes());
    let checksum = crc32c_append(salt ^ offset, &record[4..HEADER_BYTES]);
    record[..4].copy_from_slice(&checksum.to_le_bytes());
}

/// A subject's number within one store. It is reused once the subject has no messages and their removal is logged.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct SubjectId(pub u32);

impl SubjectId {
    /// The subject of an index entry whose record could not be read.
    pub const UNKNOWN: Self = Self(u32::MAX);
    /// The most subjects in one stream. A publish to a further one is refused.
    pub const COUNT_MAX: u32 = 1 << 30;
}

/// A message as its publisher sent it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Content<'a> {
    /// The subject and the headers each have at most `u16::MAX` bytes.
    pub subject: &'a [u8],
    pub headers: &'a [u8],
    pub payload: &'a [u8],
    /// Where in the headers the message's id lies; empty if it has none.
    pub id: Range<usize>,
}

impl<'a> Content<'a> {
    #[expect(clippy::len_without_is_empty, reason = "a message always has a subject")]
    pub fn len(&self) -> usize {
        self.subject.len() + self.headers.len() + self.payload.len()
    }

    pub fn id(&self) -> &'a [u8] {
        &self.headers[self.id.clone()]
    }
}

/// The body of a message's record.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stored<'a> {
    pub seq: StreamSeq,
    pub time: Timestamp,
    pub subject_id: SubjectId,
    pub content: Content<'a>,
}

impl<'a> Stored<'a> {
    /// Appends the record. The caller then seals its header.
    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) {
        let Content { subject, headers, payload, id } = &self.content;
        let mut start = [0; MESSAGE_OVERHEAD_BYTES];
        let fields = &mut start[HEADER_BYTES..];
        fields[..8].copy_from_slice(&self.seq.0.to_le_bytes());
        fields[8..16].copy_from_slice(&self.time.0.to_le_bytes());
        fields[16..20].copy_from_slice(&self.subject_id.0.to_le_bytes());
        for (room, len) in fields[20..].chunks_exact_mut(2).zip([subject.len(), headers.len(), id.start, id.len()]) {
            room.copy_from_slice(&(len as u16).to_le_bytes());
        }
        out.reserve(start.len() + self.content.len());
        out.extend_from_slice(&start);
        [subject, headers, payload].into_iter().for_each(|part| out.extend_from_slice(part));
    }

    #[inline]
    pub fn read(body: &'a [u8]) -> Option<Self> {
        let (fields, mut rest) = body.split_first_chunk::<MESSAGE_FIELDS_BYTES>()?;
        let [subject_len, headers_len, id_start, id_len] =
            [20, 22, 24, 26].map(|at| usize::from(u16::from_le_bytes(field(fields, at))));
        let (subject, headers) = (rest.split_off(..subject_len)?, rest.split_off(..headers_len)?);
        (id_start + id_len <= headers_len).then(|| Self {
            seq: StreamSeq(u64::from_le_bytes(field(fields, 0))),
            time: Timestamp(i64::from_le_bytes(field(fields, 8))),
            subject_id: SubjectId(u32::from_le_bytes(field(fields, 16))),
            content: Content { subject, headers, payload: rest, id: id_start..id_start + id_len },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sealed(payload: &[u8], offset: u32) -> Vec<u8> {
        let content = Content { subject: b"a.b", headers: b"Id: 7", payload, id: 4..5 };
        let stored = Stored { seq: StreamSeq(9), time: Timestamp(-3), subject_id: SubjectId(2), content };
        let mut bytes = Vec::new();
        stored.write(&mut bytes);
        seal(&mut bytes, Kind::Message, 5, 77, offset);
        assert_eq!(Stored::read(Record::at(&bytes, 77, offset).unwrap().body), Some(stored));
        bytes
    }

    #[test]
    fn any_flipped_bit_is_noticed() {
        let bytes = sealed(b"hello", 100);
        for bit in 0..bytes.len() * 8 {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(Record::at(&damaged, 77, 100).is_none(), "bit {bit}");
        }
    }

    #[test]
    fn a_search_passes_over_a_record_inside_a_payload() {
        let mut bytes = sealed(&sealed(b"inner", 0), 0);
        let next = bytes.len();
        bytes.extend(sealed(b"next", next as u32));
        bytes[0] ^= 1;
        assert_eq!(Record::search(&bytes, 77, 0).unwrap().0, next);
    }
}
