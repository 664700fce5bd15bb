//! Compaction copies the remaining messages of sparse sealed segments into one new segment, a pack, while the stream
//! keeps running. Compression uses the same copy.
//!
//! The sources stay until a checkpoint names the copy, so a crash at any point loses nothing.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::store::disk::reserve;
use crate::store::disk::{self, Disk, DiskFile, FileId, Form, SegmentId, Span};
use crate::store::index::block::{BLOCK_ENTRIES_MAX, Block, Entry, encode_index};
use crate::store::index::messages::{BlockKey, MessageIndex, Segment};
use crate::store::index::subjects::SubjectId;
use crate::store::log::compressed::Compressor;
use crate::store::log::header::header;
use crate::store::log::header::{SEGMENT_HEADER_BYTES, Seed};
use crate::store::log::segment::{self};
use crate::store::record::{self, HEADER_BYTES, Kind};

/// A segment with less waste is not worth a copy.
const WASTE_BYTES_MIN: u64 = 16 << 10;
/// A segment this small is included in its neighbour's copy however full it is, so that small files do not pile up.
const SMALL_BYTES: u64 = 1 << 20;
const PACKED_BYTES_MAX: u64 = 32 << 20;
const SOURCES_MAX: usize = 16;
const READ_BYTES: u32 = 1 << 20;
const WRITE_BYTES: usize = 1 << 20;
/// An upper bound on an index's size per message, including the index's own header.
const INDEX_BYTES_EACH_MAX: u64 = 64;

pub fn waste_bytes(segment: &Segment) -> u64 {
    segment.file_bytes.saturating_sub(segment.live_bytes)
}

fn is_sparse(segment: &Segment) -> bool {
    waste_bytes(segment) > segment.live_bytes.max(WASTE_BYTES_MIN)
}

/// Estimates the size of a segment's copy. The estimate is exact for a pack that still has all its messages.
fn packed_bytes(segment: &Segment) -> u64 {
    let index_bytes = |block: &Block| u64::from(block.index.len) * u64::from(block.live_count) / u64::from(block.count);
    segment.live_bytes.saturating_add(segment.blocks.iter().map(index_bytes).sum())
}

/// On a full disk, a copy is worthwhile if it frees an eighth of what it writes. The gain includes the unused end of a
/// small log, which is a quarter of each segment that a full disk gives out.
fn is_worth_copying_on_a_full_disk(segment: &Segment) -> bool {
    let gain_bytes_min = (WASTE_BYTES_MIN / 2).max(segment.live_bytes / 8);
    waste_bytes(segment) > gain_bytes_min && segment.file_bytes.saturating_sub(packed_bytes(segment)) > gain_bytes_min
}

/// Chooses the sealed segments to copy.
pub struct Candidates<'a> {
    pub segments: &'a VecDeque<Segment>,
    /// The segments to leave out.
    pub unreadable: &'a [SegmentId],
    /// The disk is sure to have room for a pack of this size. Neighbours are added only up to it.
    pub pack_bytes_max: u64,
}

impl Candidates<'_> {
    fn sealed(&self) -> impl Iterator<Item = (usize, &Segment)> {
        let sealed = self.segments.range(..self.segments.len() - 1).enumerate();
        sealed.filter(|(_, segment)| !self.unreadable.contains(&segment.id))
    }

    /// Chooses the segments whose compaction would free the most.
    pub fn sparsest(&self) -> Option<Range<usize>> {
        let (best, _) = self.sealed().filter(|(_, it)| is_sparse(it)).max_by_key(|(_, it)| waste_bytes(it))?;
        Some(self.with_neighbours(best))
    }

    /// Chooses for a full disk: the segment that frees the most per byte copied, preferring those that are sure to fit.
    /// With `has_margin` its neighbours are included, so that one checkpoint frees them all.
    pub fn cheapest(&self, has_margin: bool) -> Option<Range<usize>> {
        let cost = |it: &Segment| (it.live_bytes > self.pack_bytes_max, it.live_bytes / (waste_bytes(it) >> 10));
        let (best, _) =
            self.sealed().filter(|(_, it)| is_worth_copying_on_a_full_disk(it)).min_by_key(|(_, it)| cost(it))?;
        Some(if has_margin { self.with_neighbours(best) } else { best..best + 1 })
    }

    /// Chooses the oldest segment that is due to be rewritten, however full it is.
    pub fn oldest(&self, is_due: impl Fn(SegmentId) -> bool) -> Option<Range<usize>> {
        let (oldest, _) = self.sealed().find(|(_, segment)| is_due(segment.id))?;
        Some(self.with_neighbours(oldest))
    }

    fn with_neighbours(&self, best: usize) -> Range<usize> {
        let segments = self.segments;
        let (mut chosen, mut live_bytes) = (best..best + 1, segments[best].live_bytes);
        let mut joins = |segment: &Segment, count: usize| {
            let joins = (is_sparse(segment) || segment.file_bytes <= SMALL_BYTES)
                && count < SOURCES_MAX
                && live_bytes + segment.live_bytes <= PACKED_BYTES_MAX.min(self.pack_bytes_max)
                && !self.unreadable.contains(&segment.id);
            live_bytes += if joins { segment.live_bytes } else { 0 };
            joins
        };
        while chosen.start > 0 && joins(&segments[chosen.start - 1], chosen.len()) {
            chosen.start -= 1;
        }
        while chosen.end + 1 < segments.len() && joins(&segments[chosen.end], chosen.len()) {
            chosen.end += 1;
        }
        chosen
    }
}

pub struct Compaction {
    /// The segments to copy, as they were when the compaction began.
    pub sources: Vec<Segment>,
    pub target: FileId,
    pub seed: Seed,
}

pub enum Outcome {
    Packed(Segment),
    /// This block has lost a message. The store must account for that before the block can be copied.
    Damaged(BlockKey),
    Unreadable(SegmentId, io::Error),
}

/// Why a copy ended early.
enum CopyError {
    Source(Outcome),
    Failed(io::Error),
}

impl From<io::Error> for CopyError {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

impl CopyError {
    fn reading(source: &Segment, error: io::Error) -> Self {
        if disk::is_transient(&error) {
            Self::Failed(error)
        } else {
            Self::Source(Outcome::Unreadable(source.id, error))
        }
    }
}

struct Packer<'a> {
    file: &'a dyn DiskFile,
    compressor: Option<Compressor<'a>>,
    salt: u32,
    packed: Segment,
    entries: Vec<Entry>,
    pending: Vec<u8>,
}

impl Packer<'_> {
    fn end(&self) -> u32 {
        self.packed.file_bytes as u32 + self.pending.len() as u32
    }

    fn push(&mut self, mut entry: Entry, record: &[u8]) -> io::Result<()> {
        let start = self.pending.len();
        entry.offset = self.end();
        self.pending.extend_from_slice(record);
        record::reseal(
            &mut self.pending[start..],
            Kind::Message,
            false,
            self.entries.len() as u16,
            self.salt,
            entry.offset,
        );
        self.entries.push(entry);
        if self.entries.len() == BLOCK_ENTRIES_MAX {
            self.close_block();
        }
        if self.pending.len() >= WRITE_BYTES { self.flush() } else { Ok(()) }
    }

    fn close_block(&mut self) {
        if !self.entries.is_empty() {
            let (start, offset) = (self.pending.len(), self.end());
            self.pending.extend_from_slice(&[0; HEADER_BYTES]);
            encode_index(&self.entries, &mut self.pending);
            record::seal(&mut self.pending[start..], Kind::Index, 0, self.salt, offset);
            self.packed.push_block(&self.entries, Span { offset, len: self.end() - offset });
            self.entries.clear();
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match &mut self.compressor {
            Some(compressor) => compressor.write(&self.pending)?,
            None => self.file.write(self.packed.file_bytes, &self.pending)?,
        }
        self.packed.file_bytes += self.pending.len() as u64;
        self.pending.clear();
        Ok(())
    }
}

impl Compaction {
    pub fn run(&self, disk: &dyn Disk) -> io::Result<Outcome> {
        let bytes = self.sources.iter().map(packed_bytes).fold(0, u64::saturating_add);
        let _claim = reserve::claim_for_pack(disk, self.target.folder, bytes)?;
        reserve::with_ballast(disk, bytes, || {
            match self.copy(disk).inspect_err(|_| _ = disk.remove(&self.target.path())) {
                Ok(packed) => Ok(Outcome::Packed(packed)),
                Err(CopyError::Source(outcome)) => Ok(outcome),
                Err(CopyError::Failed(error)) => Err(error),
            }
        })
    }

    fn len_max(&self) -> u64 {
        let count: u64 = self.sources.iter().flat_map(|it| it.blocks.iter()).map(|it| u64::from(it.live_count)).sum();
        let live_bytes = self.sources.iter().fold(0, |sum: u64, source| sum.saturating_add(source.live_bytes));
        live_bytes.saturating_add(u64::from(SEGMENT_HEADER_BYTES) + count * INDEX_BYTES_EACH_MAX)
    }

    fn copy(&self, disk: &dyn Disk) -> Result<Segment, CopyError> {
        let (file, id) = (disk.create(&self.target.path())?, self.target.segment);
        let (packed, pending) = (Segment::new(id, self.sources[0].first_seq, 0), header(self.seed, id));
        let compressor =
            (id.form == Form::CompressedPack).then(|| Compressor::new(&*file, self.target, self.seed, self.len_max()));
        let mut packer =
            Packer { file: &*file, compressor, salt: self.seed.salt(id), packed, entries: Vec::new(), pending };
        for source in &self.sources {
            let (salt, unreadable) = (self.seed.salt(source.id), |error| CopyError::reading(source, error));
            let from =
                segment::open(disk, FileId { segment: source.id, ..self.target }, self.seed).map_err(unreadable)?;
            for block in source.blocks.iter() {
                let index =
                    segment::index_in(&segment::read_span(&*from, block.index).map_err(unreadable)?, salt, block);
                let entries =
                    index.map_or_else(|| segment::rebuild_index(&*from, salt, block), Ok).map_err(unreadable)?;
                let live: Vec<_> = block.live_from(0).map(|place| entries[place]).collect();
                if live.iter().any(|entry| entry.subject == SubjectId::UNKNOWN) {
                    let key = BlockKey { segment: source.id, first_seq: block.first_seq };
                    return Err(CopyError::Source(Outcome::Damaged(key)));
                }
                let is_near = |one: &Entry, next: &Entry| {
                    next.offset.wrapping_sub(one.span().end()) < 4096
                        && one.offset / READ_BYTES == next.offset / READ_BYTES
                };
                for run in live.chunk_by(is_near) {
                    let (offset, end) = (run[0].offset, run[run.len() - 1].span().end());
                    let bytes = segment::read_span(&*from, Span { offset, len: end - offset }).map_err(unreadable)?;
                    for entry in run {
                        packer.push(*entry, &bytes[(entry.offset - offset) as usize..][..entry.span().len as usize])?;
                    }
                }
            }
        }
        packer.close_block();
        packer.flush()?;
        packer.compressor.map_or(Ok(()), Compressor::finish)?;
        file.sync()?;
        disk.sync_dir(&self.target.folder.path())?;
        Ok(packer.packed)
    }

    /// Replaces the sources with the copy, without the messages that were removed meanwhile. Returns the segments that
    /// are no longer needed.
    pub fn finish(self, index: &mut MessageIndex, mut packed: Segment) -> Vec<Segment> {
        let blocks = Arc::make_mut(&mut packed.blocks);
        let mut copied = 0;
        for (source, before) in self.sources.iter().flat_map(|source| source.blocks.iter().map(move |it| (source, it)))
        {
            let now = index.locate(BlockKey { segment: source.id, first_seq: before.first_seq });
            let now = now.map(|at| index.block(at));
            if now.is_none_or(|now| now.live_count != before.live_count) {
                for (place, new_place) in before.live_from(0).zip(copied..) {
                    if now.is_none_or(|now| !now.is_live(place)) {
                        blocks[new_place / BLOCK_ENTRIES_MAX].kill(new_place % BLOCK_ENTRIES_MAX);
                    }
                }
            }
            copied += usize::from(before.live_count);
        }
        blocks.retain(|block| block.live_count > 0);

        let is_source = |segment: &Segment| self.sources.iter().any(|source| source.id == segment.id);
        let Some(start) = index.segments.iter().position(is_source) else { return vec![packed] };
        let left = start..start + index.segments.range(start..).take_while(|segment| is_source(segment)).count();
        packed.live_bytes = index.segments.range(left.clone()).map(|segment| segment.live_bytes).sum();
        index.replace(left, packed)
    }
}
