//! The bytes of one write to a journal. A write that [`Write::at`] returns is whole.
//!
//! A write is stored twice, in different pages, so that one bad sector loses nothing of it. The second copy has every
//! bit inverted, since a disk that deduplicates would keep two equal pages in one place.

use std::borrow::Cow;
use std::path::PathBuf;

use crc32c::crc32c_append;

use crate::store::codec::{Put, Reader};
use crate::store::disk::{FileId, Folder, Form, PAGE_BYTES, SegmentId};

pub const HEADER_BYTES: usize = 40;
/// The most that one copy of a journal's write takes. A commit that does not fit goes to its own segment.
pub const COPY_BYTES_MAX: usize = 1 << 20;
/// The most that an entry takes beyond its bytes.
pub const ENTRY_OVERHEAD_BYTES: usize = 32;
const NAME_PREFIX: &str = "journal-";

/// Names a journal's file. It is random, and seeds the file's checksums, so that no payload can pose as a write.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct JournalId(pub u64);

impl JournalId {
    pub fn path(self) -> PathBuf {
        format!("{NAME_PREFIX}{:016x}", self.0).into()
    }

    /// The name of a journal that an earlier start had no space to replay.
    pub fn leftover_path(self) -> PathBuf {
        self.path().with_extension("left")
    }

    pub fn from_name(name: &str) -> Option<Self> {
        let id = Self(u64::from_str_radix(name.strip_prefix(NAME_PREFIX)?, 16).ok()?);
        (id.path().as_os_str() == name).then_some(id)
    }

    pub fn from_leftover_name(name: &str) -> Option<Self> {
        Self::from_name(name.strip_suffix(".left")?)
    }

    /// What each of the file's writes starts with.
    fn marker(self) -> u32 {
        (self.0 >> 32) as u32
    }

    fn checksum(self, bytes: &[u8]) -> u32 {
        crc32c_append(self.0 as u32, bytes)
    }
}

/// Bytes that belong at an offset of a segment.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Entry<'a> {
    pub file: FileId,
    pub offset: u32,
    pub bytes: &'a [u8],
}

impl<'a> Entry<'a> {
    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) {
        let FileId { folder, segment } = self.file;
        [folder.0, segment.number, segment.form as u64, self.offset.into()].into_iter().for_each(|it| out.put(it));
        out.put_bytes(self.bytes);
    }

    pub fn read_all(bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        let mut reader = Reader(bytes);
        std::iter::from_fn(move || {
            let (folder, number) = (Folder(reader.number()?), reader.number()?);
            let segment = SegmentId { number, form: *Form::ALL.get(reader.narrow::<usize>()?)? };
            Some(Self { file: FileId { folder, segment }, offset: reader.narrow()?, bytes: reader.bytes()? })
        })
    }
}

/// What a write says about its journal at the time that it began. Writes are numbered from 0.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Header {
    pub file_bytes: u32,
    pub number: u64,
    /// Every write before this one was durable.
    pub synced_before: u64,
    /// The entries of all writes before this one were durable in their segments.
    pub needed_from: u64,
}

#[derive(Debug, PartialEq)]
pub struct Write<'a> {
    pub header: Header,
    pub entries: Cow<'a, [u8]>,
}

/// The space that a write takes, with both its copies.
pub fn stored_len(entries_len: usize) -> usize {
    2 * (HEADER_BYTES + entries_len).next_multiple_of(PAGE_BYTES)
}

/// Fills `out`, whose length is the write's [`stored_len`].
pub fn encode(id: JournalId, header: Header, entries: &[u8], out: &mut [u8]) {
    let (first, second) = out.split_at_mut(out.len() / 2);
    let len = HEADER_BYTES + entries.len();
    first[..4].copy_from_slice(&id.marker().to_le_bytes());
    first[8..12].copy_from_slice(&(len as u32).to_le_bytes());
    first[12..16].copy_from_slice(&header.file_bytes.to_le_bytes());
    let numbers = [header.number, header.synced_before, header.needed_from];
    first[16..HEADER_BYTES].copy_from_slice(numbers.map(u64::to_le_bytes).as_flattened());
    first[HEADER_BYTES..len].copy_from_slice(entries);
    first[len..].fill(0);
    let checksum = id.checksum(&first[8..len]);
    first[4..8].copy_from_slice(&checksum.to_le_bytes());
    second.iter_mut().zip(&*first).for_each(|(copy, byte)| *copy = !byte);
}

impl<'a> Write<'a> {
    /// Reads the copy of a write that starts `bytes`, if that is intact.
    pub fn at(id: JournalId, bytes: &'a [u8]) -> Option<Self> {
        let word = |bytes: &[u8], at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
        let whole = match word(bytes, 0)? ^ id.marker() {
            0 => Cow::Borrowed(bytes.get(..word(bytes, 8)? as usize)?),
            u32::MAX => bytes.get(..!word(bytes, 8)? as usize)?.iter().map(|byte| !byte).collect(),
            _ => return None,
        };
        let number = |at: usize| Some(u64::from_le_bytes(*whole.get(at..)?.first_chunk()?));
        let header = Header {
            file_bytes: word(&whole, 12)?,
            number: number(16)?,
            synced_before: number(24)?,
            needed_from: number(32)?,
        };
        if word(&whole, 4)? != id.checksum(&whole[8..]) {
            return None;
        }
        let entries = match whole {
            Cow::Borrowed(whole) => Cow::Borrowed(&whole[HEADER_BYTES..]),
            Cow::Owned(mut whole) => Cow::Owned(whole.split_off(HEADER_BYTES)),
        };
        Some(Self { header, entries })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: JournalId = JournalId(0x1234_5678_9abc_def0);

    #[test]
    fn either_copy_yields_the_write_and_a_flipped_bit_spoils_only_its_own() {
        let file = FileId { folder: Folder(7), segment: SegmentId::log(300) };
        let (entry, mut entries) = (Entry { file, offset: 4096, bytes: b"records" }, Vec::new());
        entry.write(&mut entries);
        let header = Header { file_bytes: 1 << 20, number: 9, synced_before: 8, needed_from: 2 };
        let mut stored = vec![1; stored_len(entries.len())];
        encode(ID, header, &entries, &mut stored);
        for copy in stored.chunks(PAGE_BYTES) {
            let write = Write::at(ID, copy).unwrap();
            assert_eq!((write.header, Entry::read_all(&write.entries).collect()), (header, vec![entry]));
            assert_eq!(Write::at(JournalId(ID.0 + 1), copy), None);
            for bit in 0..(HEADER_BYTES + entries.len()) * 8 {
                let mut damaged = copy.to_vec();
                damaged[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(Write::at(ID, &damaged), None, "bit {bit}");
            }
        }
    }

    #[test]
    fn only_a_journals_own_name_names_it() {
        assert_eq!(JournalId::from_name("journal-123456789abcdef0"), Some(ID));
        assert_eq!(["journal-123456789ABCDEF0", "journal-1", "reserve"].map(JournalId::from_name), [None; 3]);
    }
}
