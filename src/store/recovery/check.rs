//! Verifies a stream's files: both copies of the checkpoint, the log after it, every index and every live message. It
//! only reads, and holds no more in memory than recovery does.
//!
//! The records of removed messages from before the checkpoint are not looked at, since nothing reads them again.

use std::io;

use super::newest::is_cut_short;
use super::tail::{self, Item, Tail};
use crate::store::disk::{Disk, DiskFile, FileId, Folder, Form, SegmentId, Span};
use crate::store::disk::{SEGMENT_BYTES_MAX, SEGMENT_BYTES_MIN};
use crate::store::index::block::{Block, Entry};
use crate::store::index::messages::Segment;
use crate::store::index::subjects::SubjectId;
use crate::store::log::compressed::Compressed;
use crate::store::log::header::{SEGMENT_HEADER_BYTES, Seed};
use crate::store::log::mark::{Mark, Successor};
use crate::store::log::segment::{self};
use crate::store::maintenance::checkpoint::{Checkpoint, Head};
use crate::store::record::{Kind, Record, Stored};
use crate::store::{Lost, Store};

/// The most findings that are listed for one stream. Further damage is only counted.
const FINDINGS_LISTED_MAX: usize = 100;
const READ_BYTES: u32 = 1 << 20;
/// Recovery refuses a longer segment.
const FILE_BYTES_MAX: u64 = 16 * SEGMENT_BYTES_MAX as u64;

#[derive(Debug, thiserror::Error)]
pub enum Finding {
    #[error("{file} ends in an unfinished write at byte {1}, which a broker trims; that is no damage", file = .0.name())]
    Torn(SegmentId, u32),
    #[error("one of the two copies of its checkpoint is damaged; a broker writes a new one")]
    CheckpointCopy,
    #[error("{} is missing", .0.name())]
    Missing(SegmentId),
    #[error("{} is blank", .0.name())]
    Blank(SegmentId),
    #[error("{file} is cut short at byte {1}", file = .0.name())]
    Short(SegmentId, u64),
    #[error("{file} has a damaged record at byte {1}", file = .0.name())]
    Record(SegmentId, u32),
    #[error("{file} has a damaged index at byte {1}; a broker rebuilds it", file = .0.name())]
    Index(SegmentId, u32),
    #[error("{file} has a damaged page at byte {1}; parity makes up for one in each 128 KiB", file = .0.name())]
    Page(SegmentId, u64),
    #[error("it records {recorded} {what}, but holds {counted}")]
    Total { what: String, recorded: u64, counted: u64 },
    #[error("a broker cannot open it: {0}")]
    Unreadable(io::Error),
}

/// The check of one stream. Call [`Inspection::log`], and then [`Inspection::messages`] with the recovered store.
#[derive(Debug)]
pub struct Inspection {
    folder: Folder,
    pub findings: Vec<Finding>,
    /// The number of findings of damage, including those that are not listed.
    pub damage_count: u64,
    pub lost: Lost,
}

/// The totals of the messages that were found.
struct Counts {
    messages: u64,
    bytes: u64,
    by_subject: Vec<u64>,
    /// A message is described neither by its record nor by an index, so the totals cannot be compared.
    has_unknown: bool,
}

/// A segment, read front to back.
struct SegmentReader {
    id: SegmentId,
    file: Option<Box<dyn DiskFile>>,
    len: u64,
    offset: u32,
    bytes: Vec<u8>,
}

impl SegmentReader {
    fn open(disk: &dyn Disk, folder: Folder, id: SegmentId, seed: Seed) -> io::Result<Self> {
        let file = match segment::open(disk, FileId { folder, segment: id }, seed) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            file => Some(file?),
        };
        let len = file.as_ref().map_or(Ok(0), |file| file.len())?;
        Ok(Self { id, file, len, offset: 0, bytes: Vec::new() })
    }

    fn has(&self, span: Span) -> bool {
        u64::from(span.end()) <= self.len
    }

    /// Reads as much of `span` as the file has.
    fn read(&mut self, span: Span) -> io::Result<&[u8]> {
        let within = |end: u32| u64::from(end).min(self.len) as u32;
        let (start, end) = (within(span.offset), within(span.end()));
        if let Some(file) = &self.file
            && (start < self.offset || (end - self.offset) as usize > self.bytes.len())
        {
            let len = within(start.saturating_add(READ_BYTES)).max(end) - start;
            (self.offset, self.bytes) = (start, segment::read_span(&**file, Span { offset: start, len })?);
        }
        Ok(&self.bytes[(start - self.offset) as usize..(end - self.offset) as usize])
    }

    /// Reads everything from `start` on, except for zeros at the end.
    fn rest(&self, start: u32) -> io::Result<Vec<u8>> {
        let Some(file) = &self.file else { return Ok(Vec::new()) };
        let len = file.data_len()?.min(FILE_BYTES_MAX) as u32;
        segment::read_span(&**file, Span { offset: start, len: len.saturating_sub(start) })
    }
}

impl Inspection {
    pub fn new(folder: Folder) -> Self {
        Self { folder, findings: Vec::new(), damage_count: 0, lost: Lost::default() }
    }

    pub fn is_damaged(&self) -> bool {
        self.damage_count > 0 || self.lost.count > 0
    }

    pub fn add(&mut self, finding: Finding) {
        self.damage_count += u64::from(!matches!(finding, Finding::Torn(..)));
        if self.findings.len() < FINDINGS_LISTED_MAX || matches!(finding, Finding::Unreadable(_)) {
            self.findings.push(finding);
        }
    }

    /// Checks the checkpoint, that its segments exist, and the log after it. Passes each note to `handle_note`.
    pub fn log(&mut self, disk: &dyn Disk, mut handle_note: impl FnMut(&[u8])) -> io::Result<()> {
        let (Checkpoint { head, .. }, has_damage) = Checkpoint::read(disk, &self.folder.path())?;
        if has_damage {
            self.add(Finding::CheckpointCopy);
        }
        head.notes.iter().for_each(|note| handle_note(note));
        for (count, segment) in (1..).zip(&head.segments) {
            let ends = segment.blocks.iter().map(|block| block.records.end().max(block.index.end()));
            let needed = ends.chain((count == head.segments.len()).then_some(head.offset)).max().unwrap_or(0);
            match SegmentReader::open(disk, self.folder, segment.id, head.seed)? {
                SegmentReader { file: None, .. } => self.add(Finding::Missing(segment.id)),
                SegmentReader { len, .. } if len < needed.into() => self.add(Finding::Short(segment.id, len)),
                _ => {}
            }
        }
        self.tail(disk, &head, handle_note)
    }

    fn tail(&mut self, disk: &dyn Disk, head: &Head, mut handle_note: impl FnMut(&[u8])) -> io::Result<()> {
        let first = head.segments.back().expect("a checkpoint has the active segment");
        let mut logs = vec![(first.id, head.offset, first.file_bytes)];
        let on_disk: Vec<_> =
            disk.list(&self.folder.path())?.iter().filter_map(|name| SegmentId::from_name(name)).collect();
        for &id in &on_disk {
            let is_later = id.form == Form::Log && id.number > first.id.number;
            if is_later
                && !tail::is_blank(&SegmentReader::open(disk, self.folder, id, head.seed)?.rest(SEGMENT_HEADER_BYTES)?)
            {
                logs.push((id, SEGMENT_HEADER_BYTES, SEGMENT_BYTES_MIN.into()));
            }
        }
        let mut successor: Option<Successor> = None;
        for (count, &(id, start, mut allocated_bytes)) in (1..).zip(&logs) {
            match successor.take() {
                Some(named) if named.id == id => allocated_bytes = named.allocated_bytes.into(),
                Some(skipped) if on_disk.contains(&skipped.id) => self.add(Finding::Blank(skipped.id)),
                Some(skipped) => self.add(Finding::Missing(skipped.id)),
                None => {}
            }
            let window = SegmentReader::open(disk, self.folder, id, head.seed)?;
            let bytes = window.rest(start)?;
            let mut tail = Tail::new(&bytes, head.seed.salt(id), start, count == logs.len());
            for item in &mut tail {
                match item {
                    Item::Damage(offset) => self.add(Finding::Record(id, offset)),
                    Item::Record(_, record) if record.kind == Kind::Note => handle_note(record.body),
                    Item::Record(_, record) if record.kind == Kind::Mark => {
                        successor = Mark::read(&record).and_then(|mark| mark.successor)
                    }
                    Item::Record(..) => {}
                }
            }
            if let Some(file) = window.file.as_ref().filter(|_| window.len >= start.into() || count > 1)
                && is_cut_short(&**file, allocated_bytes, tail.end(), tail.is_torn())?
            {
                self.add(Finding::Short(id, window.len));
            } else if tail.is_torn() {
                self.add(Finding::Torn(id, tail.end()));
            }
        }
        if let Some(Successor { id, allocated_bytes }) = successor {
            let window = SegmentReader::open(disk, self.folder, id, head.seed)?;
            let is_torn = !tail::is_blank(&window.rest(SEGMENT_HEADER_BYTES)?);
            match &window.file {
                None => self.add(Finding::Missing(id)),
                Some(file) if is_cut_short(&**file, allocated_bytes.into(), SEGMENT_HEADER_BYTES, is_torn)? => {
                    self.add(Finding::Short(id, window.len));
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// Checks a freshly recovered store against its files. Reports progress to `advance`, in bytes.
    pub fn messages(&mut self, disk: &dyn Disk, store: &Store, mut advance: impl FnMut(u64)) -> io::Result<()> {
        self.lost = store.lost.clone();
        let by_subject = vec![0; store.subjects.slots() as usize];
        let mut counts = Counts { messages: 0, bytes: 0, by_subject, has_unknown: store.recount.is_some() };
        let seed = store.files().expect("it was recovered from files").seed;
        for Segment { id, blocks, .. } in &store.index.segments {
            let mut window = SegmentReader::open(disk, self.folder, *id, seed)?;
            if id.form == Form::CompressedPack && window.file.is_some() {
                let pack = Compressed::open(disk, FileId { folder: self.folder, segment: *id }, seed)?;
                pack.pages.damaged()?.into_iter().for_each(|offset| self.add(Finding::Page(*id, offset)));
            }
            for block in blocks.iter() {
                self.block(store, &mut window, block, &mut counts)?;
                advance(block.records.len.into());
            }
        }
        self.lost.seqs.sort_unstable();
        self.compare(|| "messages".into(), store.totals.messages, counts.messages);
        if !counts.has_unknown {
            self.compare(|| "bytes".into(), store.totals.bytes, counts.bytes);
            for (id, counted) in (0..).map(SubjectId).zip(counts.by_subject) {
                self.compare(
                    || format!("messages on {}", store.subject(id).escape_ascii()),
                    store.count_of(id),
                    counted,
                );
            }
        }
        Ok(())
    }

    fn compare(&mut self, what: impl FnOnce() -> String, recorded: u64, counted: u64) {
        if recorded != counted {
            self.add(Finding::Total { what: what(), recorded, counted });
        }
    }

    fn block(
        &mut self,
        store: &Store,
        window: &mut SegmentReader,
        block: &Block,
        counts: &mut Counts,
    ) -> io::Result<()> {
        let salt = store.files().expect("it was recovered from files").seed.salt(window.id);
        let entries = self.entries(window, salt, block)?;
        let seq_at = block.infer_seqs(&entries);
        for place in block.live_from(0) {
            let entry = entries[place];
            counts.messages += 1;
            if entry.subject == SubjectId::UNKNOWN {
                counts.has_unknown = true;
                self.lost.add(seq_at(place), 0);
                continue;
            }
            counts.bytes += store.size_of_entry(&entry);
            counts.by_subject.get_mut(entry.subject.0 as usize).into_iter().for_each(|count| *count += 1);
            let record =
                Record::at(window.read(entry.span())?, salt, entry.offset).filter(|it| it.kind == Kind::Message);
            let agrees = |stored: Stored<'_>| {
                Entry::new(&stored, entry.offset, entry.previous()) == entry
                    && stored.content.subject == store.subject(entry.subject)
            };
            if !record.and_then(|record| Stored::read(record.body)).is_some_and(agrees) {
                self.lost.add(Some(entry.seq), 0);
                if window.has(entry.span()) {
                    self.add(Finding::Record(window.id, entry.offset));
                }
            }
        }
        Ok(())
    }

    /// Reads a block's entries from its index, or else rebuilds them. The open block has no index yet, and the log may
    /// have lost another's.
    fn entries(&mut self, window: &mut SegmentReader, salt: u32, block: &Block) -> io::Result<Vec<Entry>> {
        if block.index.len > 0 && window.has(block.index) {
            match segment::index_in(window.read(block.index)?, salt, block) {
                Some(entries) => return Ok(entries),
                None => self.add(Finding::Index(window.id, block.index.offset)),
            }
        }
        let mut entries = match &window.file {
            Some(file) => segment::rebuild_index(&**file, salt, block)?,
            None => Vec::new(),
        };
        Entry::pad(&mut entries, block.count.into());
        Ok(entries)
    }
}
