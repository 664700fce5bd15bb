//! A checkpoint: the state that a stream's log amounts to at some point, apart from the contents of messages. Recovery
//! starts from it, and needs older segments only for the messages that they still hold.
//!
//! Each checkpoint replaces the previous one atomically.

use crate::store::disk::CHECKPOINT;
use crate::store::disk::checkpoint_file;
use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::Arc;

use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::store::codec::{Put, Reader};
use crate::store::disk::checkpoint_file::Frames;
use crate::store::disk::{Disk, Form, SegmentId};
use crate::store::index::block::Block;
use crate::store::index::dedup::{Dedup, DedupSnapshot, MessageId};
use crate::store::index::messages::Segment;
use crate::store::index::subjects::{Chunks, Subject, SubjectId, Subjects};
use crate::store::log::header::Seed;
use crate::store::{FILE_FORMAT_MIN, FORMAT, Totals};

pub const CHECKPOINT_DRAFT: &str = "checkpoint.tmp";
/// Upper bounds on what a checkpoint takes for its head, a segment, a block, and a subject without its text.
pub const HEAD_BYTES: u64 = 256;
pub const SEGMENT_BYTES: u64 = 32;
pub const BLOCK_BYTES: u64 = 176;
pub const SUBJECT_BYTES: u64 = 16;
/// A checkpoint with larger numbers is refused. No broker writes any near these, and sums of smaller ones cannot
/// overflow.
pub const OFFSET_MAX: u32 = 1 << 29;
const COUNT_MAX: u64 = 3 << 62;

/// The small parts of a checkpoint.
#[derive(Debug, Clone)]
pub struct Head {
    pub seed: Seed,
    /// The offset in the last segment at which replay starts.
    pub offset: u32,
    pub next_number: u64,
    pub totals: Totals,
    pub last_id: Vec<u8>,
    pub segments: VecDeque<Segment>,
    pub notes: Vec<Vec<u8>>,
}

/// A checkpoint to be written. It shares memory with the store, which goes on changing.
pub struct Snapshot {
    pub head: Head,
    pub subjects: Chunks,
    pub ids: DedupSnapshot,
}

pub struct Checkpoint {
    pub head: Head,
    pub subjects: Subjects,
    pub ids: Dedup,
}

impl Head {
    /// The whole data of a checkpoint that has no subjects and no ids.
    pub fn encode_without_messages(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.encode_until_segments(&mut out);
        self.segments.iter().for_each(|segment| encode_segment(segment, &mut out));
        out.put(0);
        out.put_bytes(b"");
        out
    }

    fn encode_until_segments(&self, out: &mut Vec<u8>) {
        let Self { seed, offset, next_number, totals, last_id, segments, notes } = self;
        let Totals { messages, bytes, last_seq, last_time } = *totals;
        for number in [FORMAT.into(), seed.0, (*offset).into(), *next_number, messages, bytes, last_seq.0] {
            out.put(number);
        }
        out.put_signed(last_time.0);
        out.put_bytes(last_id);
        out.put(notes.len() as u64);
        notes.iter().for_each(|note| out.put_bytes(note));
        out.put(segments.len() as u64);
    }
}

fn encode_segment(Segment { id, first_seq, file_bytes, live_bytes, blocks }: &Segment, out: &mut Vec<u8>) {
    for number in [id.number, id.form as u64, first_seq.0, *file_bytes, *live_bytes, blocks.len() as u64] {
        out.put(number);
    }
    blocks.iter().for_each(|block| block.encode(out));
}

impl Snapshot {
    /// Writes the checkpoint durably, and returns the length of its file.
    pub fn write(&self, disk: &dyn Disk, folder: &Path) -> io::Result<u64> {
        let draft = folder.join(CHECKPOINT_DRAFT);
        let written = disk.create(&draft).and_then(|file| {
            self.encode(&mut Frames::new(&*file))?;
            file.sync()?;
            let len = file.len()?;
            disk.rename(&draft, &folder.join(CHECKPOINT)).map(|()| len)
        });
        let len = written.inspect_err(|_| _ = disk.remove(&draft))?;
        disk.sync_dir(folder).map(|()| len)
    }

    fn encode(&self, frames: &mut Frames<'_>) -> io::Result<()> {
        self.head.encode_until_segments(&mut frames.pending);
        for segment in &self.head.segments {
            encode_segment(segment, &mut frames.pending);
            frames.flush(false)?;
        }
        frames.pending.put(self.subjects.slots().into());
        for id in (0..self.subjects.slots()).map(SubjectId) {
            let Some(Subject { text, count: count @ 1.., first, last }) = self.subjects.get(id) else {
                frames.pending.put(0);
                continue;
            };
            for number in [*count, first.0, *last - *first] {
                frames.pending.put(number);
            }
            frames.pending.put_bytes(text);
            frames.flush(false)?;
        }
        for piece in self.ids.pieces().filter(|piece| !piece.is_empty()) {
            frames.pending.put_bytes(piece);
            frames.flush(false)?;
        }
        frames.pending.put_bytes(b"");
        frames.flush(true)
    }
}

impl Checkpoint {
    /// Reads a checkpoint. Also returns whether its file had damage that could be repaired.
    pub fn read(disk: &dyn Disk, folder: &Path) -> io::Result<(Self, bool)> {
        let damaged = || io::Error::new(io::ErrorKind::InvalidData, "both copies of its checkpoint are damaged");
        let file = disk.open(&folder.join(CHECKPOINT))?;
        let checkpoint_file::Contents { data, has_damage } = checkpoint_file::read(&*file)?.ok_or_else(damaged)?;
        Ok((Self::decode(&mut Reader(&data)).ok_or_else(damaged)?, has_damage))
    }

    pub fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        reader.number().filter(|format| (FILE_FORMAT_MIN.into()..=FORMAT.into()).contains(format))?;
        let (seed, offset, next_number) = (Seed(reader.number()?), reader.narrow()?, reader.number()?);
        let (messages, bytes, last_seq) = (reader.number()?, reader.number()?, StreamSeq(reader.number()?));
        let totals = Totals { messages, bytes, last_seq, last_time: Timestamp(reader.signed()?) };
        let last_id = reader.bytes()?.to_vec();
        let notes = (0..reader.number()?).map(|_| reader.bytes().map(Vec::from)).collect::<Option<_>>()?;
        let segments: VecDeque<_> = (0..reader.number()?).map(|_| decode_segment(reader)).collect::<Option<_>>()?;
        if !is_searchable(&segments, last_seq) || offset > OFFSET_MAX || messages > last_seq.0 || bytes > COUNT_MAX {
            return None;
        }

        let (mut subjects, mut ids) = (Subjects::default(), Dedup::default());
        for id in (0..reader.narrow()?).map(SubjectId) {
            subjects.grow_to(id);
            if let count @ 1.. = reader.number()? {
                let first = StreamSeq(reader.number()?);
                let last = first.plus(reader.number()?);
                subjects.insert_at(id, Subject { text: reader.bytes()?.into(), count, first, last });
            }
        }
        while let mut piece @ [_, ..] = reader.bytes()? {
            while let Some(seen) = MessageId::read(piece) {
                piece = &piece[seen.encoded_len()..];
                ids.insert(seen);
            }
        }
        Some(Self { head: Head { seed, offset, next_number, totals, last_id, segments, notes }, subjects, ids })
    }
}

/// Whether the segments and blocks are in the order that searches of the message index rely on.
fn is_searchable(segments: &VecDeque<Segment>, last_seq: StreamSeq) -> bool {
    let mut next = StreamSeq::NONE;
    let mut reaches = |first: StreamSeq, end: StreamSeq| std::mem::replace(&mut next, end) <= first;
    let is_sound = |block: &Block| block.live_count > 0 && block.records.end().max(block.index.end()) <= OFFSET_MAX;
    let are_ordered = segments.iter().all(|Segment { first_seq, blocks, .. }| {
        reaches(*first_seq, *first_seq)
            && blocks.iter().all(|it| is_sound(it) && reaches(it.first_seq, it.last_seq.next()))
    });
    are_ordered
        && next <= last_seq.next()
        && last_seq.0 <= COUNT_MAX
        && segments.back().is_some_and(|active| active.id.form == Form::Log)
        && segments.iter().rev().skip(1).all(|sealed| !sealed.blocks.is_empty())
}

fn decode_segment(reader: &mut Reader<'_>) -> Option<Segment> {
    let id = SegmentId { number: reader.number()?, form: *Form::ALL.get(reader.narrow::<usize>()?)? };
    let (first_seq, file_bytes, live_bytes) = (StreamSeq(reader.number()?), reader.number()?, reader.number()?);
    let blocks = (0..reader.number()?).map(|_| Block::decode(reader)).collect::<Option<_>>()?;
    Some(Segment { id, first_seq, file_bytes, live_bytes, blocks: Arc::new(blocks) })
}
