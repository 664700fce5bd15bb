//! Blocking operations on one segment's file: creating it, iterating over its records, and overwriting one of them.

use std::io;
use std::path::Path;

use super::compressed::{self, Compressed};
use super::header::{Seed, header};
use crate::store::disk::reserve;
use crate::store::disk::{self, AppendError, Disk, DiskFile, FileId, Form, SegmentId, Span};
use crate::store::disk::{SEGMENT_BYTES_MIN, read_around_damage};
use crate::store::index::block::{BLOCK_ENTRIES_MAX, Block, Entry, decode_index};
use crate::store::index::subjects::SubjectId;
use crate::store::journal::redo;
use crate::store::record::{self, Content, Kind, Record, Stored};

/// Opens a segment to read its records, whatever its form.
pub fn open(disk: &dyn Disk, id: FileId, seed: Seed) -> io::Result<Box<dyn DiskFile>> {
    match id.segment.form {
        Form::Log | Form::Pack => disk.open(&id.path()),
        Form::CompressedPack => Ok(Box::new(Compressed::open(disk, id, seed)?)),
    }
}

/// Makes an empty segment of `len` bytes. The caller syncs the directory.
pub fn create(disk: &dyn Disk, folder: &Path, seed: Seed, segment: SegmentId, len: u32) -> io::Result<()> {
    let path = folder.join(segment.name());
    let made = disk.create(&path).and_then(|file| {
        file.allocate(len.into())?;
        file.write(0, &header(seed, segment))?;
        file.sync()
    });
    made.inspect_err(|_| _ = disk.remove(&path))
}

/// What a segment may be used for. Each purpose also allows those later in this list.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Messages,
    /// The markers that replace expired messages. Such a segment may take most of the reserve.
    Markers,
    /// Deletes and acks. Such a segment lets the active one be freed, so it may take the disk's last space.
    Removals,
}

/// How large the next segment should be.
#[derive(Debug, Clone, Copy)]
pub struct SegmentSize {
    pub wanted_bytes: u32,
    pub needed_bytes: u32,
    /// What the segment is needed for, if the disk has no space for messages.
    pub purpose: Purpose,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Prepared {
    pub id: SegmentId,
    pub len: u32,
    pub purpose: Purpose,
}

/// Makes the next segment, as large as the disk can spare.
pub fn prepare(disk: &dyn Disk, file: FileId, seed: Seed, order: SegmentSize) -> io::Result<Prepared> {
    let folder = file.folder.path();
    let make = |len, purpose| {
        create(disk, &folder, seed, file.segment, len)?;
        disk.sync_dir(&folder).inspect_err(|_| _ = disk.remove(&file.path()))?;
        Ok(Prepared { id: file.segment, len, purpose })
    };
    let make_from_reserve = |len: u32| reserve::with_ballast(disk, len.into(), || make(len, order.purpose));
    let claim = reserve::claim_for_messages(disk, order.wanted_bytes, order.needed_bytes);
    match claim.and_then(|claim| make(claim.bytes() as u32, Purpose::Messages)) {
        Err(error) if disk::is_full(&error) && order.purpose == Purpose::Markers => {
            let _claim = reserve::claim_for_markers(disk, order.needed_bytes)?;
            make_from_reserve(order.needed_bytes)
        }
        Err(error) if disk::is_full_or_too_large(&error) && order.purpose == Purpose::Removals => {
            make_from_reserve(SEGMENT_BYTES_MIN)
        }
        made => made,
    }
}

/// Iterates over the intact records in some bytes of a segment, with their offsets. Damage is skipped.
pub fn records(bytes: &[u8], salt: u32, offset: u32) -> impl Iterator<Item = (u32, Record<'_>)> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let (skipped, record) = Record::search(&bytes[at..], salt, offset + at as u32)?;
        let start = at + skipped;
        at = start + record.len();
        Some((offset + start as u32, record))
    })
}

pub fn read_span(file: &dyn DiskFile, span: Span) -> io::Result<Vec<u8>> {
    read_around_damage(file, span.offset.into(), span.len as usize)
}

/// Decodes a block's entries, if `bytes` hold its index record intact.
pub fn index_in(bytes: &[u8], salt: u32, block: &Block) -> Option<Vec<Entry>> {
    let record = Record::at(bytes, salt, block.index.offset).filter(|record| record.kind == Kind::Index)?;
    let fits = |entries: &Vec<Entry>| block.live_from(0).all(|place| is_within(&entries[place], block));
    decode_index(record.body).filter(|entries| entries.len() >= block.count.into() && fits(entries))
}

fn is_within(entry: &Entry, block: &Block) -> bool {
    entry.subject == SubjectId::UNKNOWN
        || (block.first_seq..=block.last_seq).contains(&entry.seq)
            && block.records.offset <= entry.offset
            && entry.span().end() <= block.records.end()
}

/// Rebuilds a block's entries from the records of its messages.
pub fn rebuild_index(file: &dyn DiskFile, salt: u32, block: &Block) -> io::Result<Vec<Entry>> {
    let (bytes, mut entries) = (read_span(file, block.records)?, Vec::new());
    for (offset, record) in records(&bytes, salt, block.records.offset) {
        let place = usize::from(record.place);
        if matches!(record.kind, Kind::Message | Kind::Erased)
            && place < BLOCK_ENTRIES_MAX
            && let Some(stored) = Stored::read(record.body)
            && entries.last().is_none_or(|last: &Entry| last.seq < stored.seq)
            && stored.seq <= block.last_seq
            && (block.first_seq <= stored.seq || !block.is_live(place))
        {
            // After a restart, a message may take the place of an erased one that ended the log.
            Entry::pad(&mut entries, place);
            entries.push(Entry::new(&stored, offset, stored.seq.previous()));
        }
    }
    Entry::pad(&mut entries, block.count.into());
    Ok(entries)
}

/// Overwrites a message's subject, headers and payload. What is left is a valid record of the same length.
pub fn erase(
    disk: &dyn Disk,
    id: FileId,
    seed: Seed,
    file_bytes: u64,
    entry: &Entry,
    place: u16,
) -> Result<(), AppendError> {
    // A redo file that is left by now has been carried out by the log's own writes, and may hold the message.
    redo::remove(disk, id.folder).map_err(AppendError::Write)?;
    // Zeros would look like a torn write. Nothing is copied from the old record, since that may be damaged.
    let (span, filler, mut bytes) = (entry.span(), vec![0xff; entry.content_len() as usize], Vec::new());
    let (subject, rest) = filler.split_at(filler.len().min(1));
    let (headers, payload) = rest.split_at(rest.len().min(entry.has_headers().into()));
    let content = Content { subject, headers, payload, id: 0..0 };
    Stored { seq: entry.seq, time: entry.time, subject_id: entry.subject, content }.write(&mut bytes);
    record::seal(&mut bytes, Kind::Erased, place, seed.salt(id.segment), span.offset);
    if id.segment.form == Form::CompressedPack {
        return compressed::overwrite(disk, id, seed, file_bytes, span.offset, &bytes);
    }
    redo::overwrite(disk, id, span.offset, &bytes)?;
    // A failed compaction may have removed a copy of the message. Without this sync, a power cut could bring that back.
    disk.sync_dir(&id.folder.path()).map_err(AppendError::Write)
}
