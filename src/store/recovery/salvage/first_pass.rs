//! The first pass over a stream's files. It finds where the messages lie, and hands over the notes.

use std::io;

use super::extent::{Extent, Salted, message_in};
use super::live_messages::{Gap, LiveMessages};
use super::{Note, salts, unless_lost};
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::store::Store;
use crate::store::disk::SEGMENT_BYTES_MAX;
use crate::store::disk::read_around_damage;
use crate::store::disk::{Disk, DiskFile, FileId, Folder, Form, SegmentId, Span};
use crate::store::index::block::{Block, decode_index};
use crate::store::index::messages::Segment;
use crate::store::index::subjects::SubjectId;
use crate::store::log::header::{SEGMENT_HEADER_BYTES, Seed};
use crate::store::log::segment::{self};
use crate::store::maintenance::checkpoint::Head;
use crate::store::record::{Kind, Record};
use crate::store::recovery::tail::{self, Item, Tail};

/// No segment that a broker wrote is longer: a full one, or the largest group.
const FILE_BYTES_MAX: u64 = 5 * SEGMENT_BYTES_MAX as u64;

pub struct FirstPass<'a> {
    disk: &'a dyn Disk,
    folder: Folder,
    /// The seed from the checkpoint, if that can be read.
    seed: Option<Seed>,
    pub live_messages: LiveMessages,
    pub extents: Vec<Extent>,
    /// The extents that hold ids and that no checkpoint covers, each with the time of its latest id.
    pub with_ids: Vec<(Extent, Timestamp)>,
    /// The files in which nothing can be recognised.
    pub unreadable: Vec<SegmentId>,
    /// Whether the logs end as a broker leaves them, so that no later sequence was issued.
    pub is_end_known: bool,
}

impl<'a> FirstPass<'a> {
    pub fn new(disk: &'a dyn Disk, folder: Folder) -> Self {
        let (live_messages, extents, with_ids, unreadable) = Default::default();
        Self { disk, folder, seed: None, live_messages, extents, with_ids, unreadable, is_end_known: false }
    }

    fn file(&self, segment: SegmentId) -> FileId {
        FileId { folder: self.folder, segment }
    }

    fn on_disk(&self) -> io::Result<Vec<SegmentId>> {
        let names = unless_lost(self.disk.list(&self.folder.path()))?.unwrap_or_default();
        Ok(names.iter().filter_map(|name| SegmentId::from_name(name)).collect())
    }

    /// Returns up to `len_max` bytes of a log or a plain pack, and the file's length. A file that is lost reads as
    /// empty.
    fn read(&self, id: SegmentId, len_max: u64) -> io::Result<(Vec<u8>, u64)> {
        let read = |file: Box<dyn DiskFile>| Ok((read_start(&*file, len_max)?, file.len()?));
        Ok(unless_lost(self.disk.open(&self.file(id).path()).and_then(read))?.unwrap_or_default())
    }

    /// Collects the messages that a checkpoint lists, and then reads the log after it.
    pub fn after_checkpoint(&mut self, head: &Head, see: &mut dyn FnMut(Note<'_>)) -> io::Result<()> {
        self.seed = Some(head.seed);
        self.live_messages.advance(head.totals.last_seq, head.totals.last_time, &head.last_id);
        for Segment { id, blocks, .. } in &head.segments {
            let segment = Salted { id: self.file(*id), salt: head.seed.salt(*id) };
            let file = unless_lost(segment.open(self.disk))?;
            blocks.iter().try_for_each(|block| self.take_block(segment, file.as_deref(), block))?;
        }
        let active = head.segments.back().expect("a checkpoint has the active segment").id;
        self.take_logs(active, head.offset, see)
    }

    /// Collects every message in every file, except those that the logs remove.
    pub fn without_checkpoint(&mut self, see: &mut dyn FnMut(Note<'_>)) -> io::Result<()> {
        let mut last = (StreamSeq::NONE, Timestamp::ZERO);
        // Packs come first, since a log of any number may remove their messages.
        for id in self.on_disk()?.into_iter().filter(|id| id.form != Form::Log) {
            last = last.max(self.take_pack(id)?);
        }
        self.take_logs(SegmentId::log(1), SEGMENT_HEADER_BYTES, see)?;
        self.is_end_known &= last.0 <= self.live_messages.last_seq;
        self.live_messages.advance(last.0, last.1, b"");
        Ok(())
    }

    fn take_block(&mut self, segment: Salted, file: Option<&dyn DiskFile>, block: &Block) -> io::Result<()> {
        // In format 2, a block that had lost its first record began with the sequence of a later place.
        let needs_index = block.seq_if_dense(0).is_none() || !block.is_live(0);
        let entries = match file.filter(|_| needs_index) {
            Some(file) => segment::index_in(&segment::read_span(file, block.index)?, segment.salt, block)
                .map_or_else(|| segment::rebuild_index(file, segment.salt, block), Ok)?,
            None => Vec::new(),
        };
        let seq_at = block.infer_seqs(&entries);
        for place in block.live_from(0) {
            let entry = entries.get(place).filter(|entry| entry.subject != SubjectId::UNKNOWN);
            match entry.map(|entry| entry.seq).or(seq_at(place)) {
                Some(seq) => self.live_messages.live.insert(seq),
                None => self.live_messages.lost.add(None, 0),
            }
        }
        self.extents.extend(file.map(|_| Extent { segment, span: block.records, first_seq: block.first_seq }));
        Ok(())
    }

    /// Collects a pack's messages, and returns the sequence and time of the last.
    fn take_pack(&mut self, id: SegmentId) -> io::Result<(StreamSeq, Timestamp)> {
        let (file, mut last) = (self.file(id), (StreamSeq::NONE, Timestamp::ZERO));
        let found = if id.form == Form::CompressedPack {
            let segment =
                unless_lost(salts::of_compressed(self.disk, file))?.flatten().map(|salt| Salted { id: file, salt });
            segment.map(|it| read_start(&*it.open(self.disk)?, FILE_BYTES_MAX).map(|bytes| (it, bytes))).transpose()?
        } else {
            let (bytes, _) = self.read(id, FILE_BYTES_MAX)?;
            salts::of_plain(&bytes, id).map(|salt| (Salted { id: file, salt }, bytes))
        };
        let Some((segment, bytes)) = found else {
            self.unreadable.push(id);
            return Ok(last);
        };
        let mut erased = Vec::new();
        for (offset, record) in segment::records(&bytes, segment.salt, 0) {
            self.locate(segment, offset, &record);
            // An index also names the messages whose own records are damaged.
            let places = match (record.kind, message_in(&record)) {
                (Kind::Index, _) => {
                    decode_index(record.body).into_iter().flatten().map(|it| (it.seq, it.time)).collect()
                }
                (_, stored) => Vec::from_iter(stored.map(|it| (it.seq, it.time))),
            };
            for (seq, time) in places.into_iter().filter(|(seq, _)| *seq <= Store::PLACED_SEQ_MAX) {
                last = last.max((seq, time));
                self.live_messages.live.insert(seq);
                erased.extend((record.kind == Kind::Erased).then_some(seq));
            }
        }
        erased.into_iter().for_each(|seq| _ = self.live_messages.live.remove(seq));
        Ok(last)
    }

    /// Goes through the logs from an offset in `first` on.
    fn take_logs(&mut self, first: SegmentId, offset: u32, see: &mut dyn FnMut(Note<'_>)) -> io::Result<()> {
        let (mut used, mut unused) = (Vec::new(), Vec::new());
        for id in self.on_disk()?.into_iter().filter(|id| id.form == Form::Log && id.number >= first.number) {
            let (start, len) = self.read(id, (2 * SEGMENT_HEADER_BYTES).into())?;
            let is_blank =
                |bytes: &[u8]| tail::is_blank(bytes.get(SEGMENT_HEADER_BYTES as usize..).unwrap_or_default());
            if !is_blank(&start) || !is_blank(&self.read(id, FILE_BYTES_MAX)?.0) {
                used.push(id);
            } else if salts::in_header(&start, id).is_some() && len > SEGMENT_HEADER_BYTES.into() {
                unused.push(id);
            }
        }
        // Without a checkpoint, a log that was lost cannot be told from one that was freed.
        let missing = if self.seed.is_some() { Gap::Records } else { Gap::Segments };
        self.live_messages.successor = Some(first);
        self.is_end_known = offset == SEGMENT_HEADER_BYTES;
        for (count, &id) in (1..).zip(&used) {
            if self.live_messages.successor.take() != Some(id) {
                self.live_messages.handle_gap(missing);
            }
            self.take_log(id, if id == first { offset } else { SEGMENT_HEADER_BYTES }, count == used.len(), see)?;
        }
        // A log is created with its header before a mark names it. So a successor that has only its header was never
        // written.
        self.is_end_known &= self.live_messages.successor.is_none_or(|next| unused.contains(&next));
        if !self.is_end_known {
            self.live_messages.handle_gap(Gap::Records);
        }
        Ok(())
    }

    fn take_log(
        &mut self,
        id: SegmentId,
        start: u32,
        is_newest: bool,
        see: &mut dyn FnMut(Note<'_>),
    ) -> io::Result<()> {
        let (bytes, len) = self.read(id, FILE_BYTES_MAX)?;
        let salt = self.seed.map(|seed| seed.salt(id)).or_else(|| salts::of_plain(&bytes, id));
        let Some(salt) = salt.filter(|&salt| segment::records(&bytes, salt, 0).next().is_some()) else {
            self.unreadable.push(id);
            self.live_messages.handle_gap(Gap::Records);
            self.is_end_known = false;
            return Ok(());
        };
        let segment = Salted { id: self.file(id), salt };
        let mut tail = Tail::new(bytes.get(start as usize..).unwrap_or_default(), salt, start, is_newest);
        let (mut damage_from, mut original) = (None, None);
        for item in &mut tail {
            let (offset, record) = match item {
                Item::Record(offset, record) => (offset, record),
                Item::Damage(offset) => {
                    damage_from.get_or_insert(offset);
                    continue;
                }
            };
            if let Some(from) = damage_from.take() {
                self.live_messages.handle_gap(Gap::of_damage(&bytes[from as usize..offset as usize]));
            }
            let is_second_copy = record.place == 1 && original == Some((record.kind, record.body));
            original = Some((record.kind, record.body));
            if record.kind == Kind::Note && !is_second_copy {
                see(Note::Whole(record.body));
            }
            self.locate(segment, offset, &record);
            self.live_messages.handle_record(&record);
        }
        if damage_from.is_some() {
            self.live_messages.handle_gap(Gap::Records);
        }
        // A broker allocates ahead, so a file that ends with its records has been cut short.
        self.is_end_known = !tail.is_torn() && len > tail.end().into();
        Ok(())
    }

    /// Adds a record to the extents, if it holds a message or an id.
    fn locate(&mut self, segment: Salted, offset: u32, record: &Record<'_>) {
        let span = Span { offset, len: record.len() as u32 };
        if let Some(stored) = message_in(record)
            && !self.extents.last_mut().is_some_and(|last| last.grow(segment, span))
        {
            self.extents.push(Extent { segment, span, first_seq: stored.seq });
        }
        if let Some(seen) = super::id_in(record) {
            if let Some((last, latest)) = self.with_ids.last_mut()
                && last.grow(segment, span)
            {
                *latest = seen.time.max(*latest);
            } else {
                self.with_ids.push((Extent { segment, span, first_seq: seen.seq }, seen.time));
            }
        }
    }
}

/// Reads up to `len_max` bytes, without the zeros at the end of the file.
fn read_start(file: &dyn DiskFile, len_max: u64) -> io::Result<Vec<u8>> {
    read_around_damage(file, 0, file.data_len()?.min(len_max) as usize)
}
