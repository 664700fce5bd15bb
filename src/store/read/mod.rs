//! Fetches the records and indexes that searches are waiting for. A failed read is retried, and only a sector that
//! keeps failing counts as damage.

pub mod cache;
pub mod cursor;
pub mod frozen;
pub mod search;

use std::cell::RefCell;
use std::io;

use tracing::warn;

use self::cache::EXTENT_BYTES;
use super::Files;
use super::JobResult;
use super::Request;
use super::disk::READ_TRIES_MAX;
use super::disk::{self, DiskFile, FileId, Form, Read, SegmentId, Span};
use super::index::block::{Block, Entry};
use super::index::messages::{BlockKey, Found};
use super::index::subjects::SubjectId;
use super::log::compressed::Compressed;
use super::log::header::Seed;
use super::log::segment::{self};
use super::record::{HEADER_BYTES, Kind, Record, Stored};
use super::{Medium, Store, Wait};
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SteadyTime};

/// The most reads that one stream has under way. A request beyond that is dropped, and its caller repeats it when a
/// read ends.
const FETCHES_MAX: usize = 8;
const RETRY_AFTER: Nanos = Nanos::from_millis(100);
/// A read of one message fetches the whole aligned window around it, so that random reads do not cache the same bytes
/// many times.
const WINDOW_BYTES: u32 = 8 << 10;
/// A read extends this far beyond its window, for a record that crosses the window's end.
const OVERHANG_BYTES: u32 = 512;

/// Whether a reader is likely to want the following messages too.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Single,
    InOrder,
}

#[derive(Clone, Copy, PartialEq)]
enum FetchTarget {
    /// The record that is needed. The read may cover more.
    Record(Span),
    Index(BlockKey),
    Rebuild(BlockKey),
}

struct Fetch {
    segment: SegmentId,
    span: Span,
    wanted: FetchTarget,
    /// When to start the read, or `None` while it is under way.
    start_at: Option<SteadyTime>,
    failures: u8,
}

#[derive(Default)]
pub struct Fetches(RefCell<Vec<Fetch>>);

impl Fetches {
    fn want(&self, segment: SegmentId, span: Span, wanted: FetchTarget) {
        let mut fetches = self.0.borrow_mut();
        let covers = |fetch: &Fetch| match (fetch.wanted, wanted) {
            (FetchTarget::Record(_), FetchTarget::Record(record)) => {
                (fetch.span.offset..fetch.span.end()).contains(&record.offset)
            }
            (
                FetchTarget::Index(one) | FetchTarget::Rebuild(one),
                FetchTarget::Index(other) | FetchTarget::Rebuild(other),
            ) => one == other,
            _ => false,
        };
        // A completion is matched to its fetch by the offset, so two fetches must not start at the same one.
        let is_in_the_way = |fetch: &Fetch| covers(fetch) || span.len > 0 && fetch.span.offset == span.offset;
        if fetches.len() < FETCHES_MAX && !fetches.iter().any(|fetch| fetch.segment == segment && is_in_the_way(fetch))
        {
            fetches.push(Fetch { segment, span, wanted, start_at: Some(SteadyTime::ZERO), failures: 0 });
        }
    }

    fn take(&mut self, is_it: impl Fn(&Fetch) -> bool) -> Fetch {
        let fetches = self.0.get_mut();
        let position = fetches.iter().position(|fetch| fetch.start_at.is_none() && is_it(fetch));
        fetches.swap_remove(position.expect("a completion answers a request"))
    }

    pub fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        self.0.borrow().iter().filter_map(|fetch| fetch.start_at).min()
    }
}

impl Files {
    /// Returns a record's bytes, and whether they can be trusted without verifying checksums.
    #[inline]
    fn record(&self, segment: SegmentId, span: Span, block_end: u32, access: Access) -> Result<(&[u8], bool), Wait> {
        let unwritten = self.log.unwritten(segment, span.offset).and_then(|bytes| bytes.get(..span.len as usize));
        let found = unwritten.map(|bytes| (bytes, true)).or_else(|| self.cache.get(segment, span));
        found.ok_or_else(|| self.fetch(segment, span, block_end, access))
    }

    #[cold]
    fn fetch(&self, segment: SegmentId, record: Span, block_end: u32, access: Access) -> Wait {
        let window = record.offset - record.offset % WINDOW_BYTES;
        let (offset, end) = match access {
            Access::InOrder => (record.offset, record.offset.saturating_add(EXTENT_BYTES as u32)),
            Access::Single => {
                let offset = window.max(self.cache.last_start(segment, record.offset));
                (offset, window.saturating_add(WINDOW_BYTES + OVERHANG_BYTES))
            }
        };
        let end = end.min(block_end).min(self.log.written_until(segment)).max(record.end());
        self.fetches.want(segment, Span { offset, len: end - offset }, FetchTarget::Record(record));
        Wait
    }

    fn retry(&mut self, now: SteadyTime, mut fetch: Fetch, error: &io::Error) {
        if fetch.failures == 0 {
            warn!("Cannot read {}: {error}", FileId { folder: self.folder, segment: fetch.segment }.path().display());
        }
        if let FetchTarget::Record(record) = fetch.wanted {
            fetch.span = record;
            if self.fetches.0.get_mut().iter().any(|it| (it.segment, it.span.offset) == (fetch.segment, record.offset))
            {
                return;
            }
        }
        (fetch.start_at, fetch.failures) = (Some(now + RETRY_AFTER), fetch.failures.saturating_add(1));
        self.fetches.0.get_mut().push(fetch);
    }
}

/// A compressed pack is read by a job, so that no shard decodes it.
fn request_for(mut read: Read, seed: Seed) -> Request {
    if read.file.segment.form != Form::CompressedPack {
        return Request::Read(read);
    }
    Request::Job(Box::new(move |disk| {
        let result = Compressed::open(disk, read.file, seed)
            .and_then(|pack| pack.read(read.offset.into(), &mut read.buffer).map(|_| pack.pages.repaired_at.get()));
        JobResult::Decompressed(read, result)
    }))
}

impl Store {
    /// Reads a message. `None` means that its record is damaged, and the caller should call [`Store::report_lost`].
    #[inline]
    pub fn read(&self, found: &Found, access: Access) -> Result<Option<Stored<'_>>, Wait> {
        let body = match (self.unchecked_record(found, access)?, self.files()) {
            ((bytes, false), Some(files)) => {
                let salt = files.seed.salt(self.index.segments[found.at.segment].id);
                let record = Record::at(bytes, salt, found.entry.offset);
                record.filter(|record| record.kind == Kind::Message).map(|record| record.body)
            }
            ((bytes, _), _) => Some(&bytes[HEADER_BYTES..]),
        };
        Ok(body.and_then(Stored::read).filter(|stored| stored.seq == found.entry.seq))
    }

    #[inline]
    pub(super) fn unchecked_record(&self, found: &Found, access: Access) -> Result<(&[u8], bool), Wait> {
        let (segment, span) = (self.index.segments[found.at.segment].id, found.entry.span());
        match &self.medium {
            Medium::Memory(memory) => Ok((memory.record(segment, span), true)),
            Medium::Files(files) => files.record(segment, span, self.index.block(found.at).records.end(), access),
        }
    }

    pub(super) fn start_fetches(&mut self, now: SteadyTime) {
        let Medium::Files(files) = &mut self.medium else { return };
        while let Some(key) = self.index.poll_wanted() {
            if let Some(index) = self.index.locate(key).map(|at| self.index.block(at).index) {
                let wanted = if index.len == 0 { FetchTarget::Rebuild(key) } else { FetchTarget::Index(key) };
                files.fetches.want(key.segment, index, wanted);
            }
        }
        let (folder, seed, index) = (files.folder, files.seed, &self.index);
        let (Files { fetches, cache, .. }, requests) = (&mut **files, &mut self.requests);
        fetches.0.get_mut().retain_mut(|fetch| {
            if fetch.start_at.take_if(|at| *at <= now).is_none() {
                return true;
            }
            let file = FileId { folder, segment: fetch.segment };
            let FetchTarget::Rebuild(key) = fetch.wanted else {
                let buffer = cache.buffer(fetch.span.len as usize);
                requests.push(request_for(Read { file, offset: fetch.span.offset, buffer }, seed));
                return true;
            };
            let Some(block) = index.locate(key).map(|at| index.block(at).clone()) else {
                self.has_fetched = true;
                return false;
            };
            requests.push(Request::Job(Box::new(move |disk| {
                let rebuild = |opened: Box<_>| segment::rebuild_index(&*opened, seed.salt(file.segment), &block);
                JobResult::Rebuilt(key, segment::open(disk, file, seed).and_then(rebuild))
            })));
            true
        });
    }

    pub(super) fn handle_decompressed(&mut self, now: SteadyTime, read: Read, result: io::Result<Option<u64>>) {
        if let (Ok(Some(offset)), Some(files)) = (&result, self.files_mut())
            && files.maintenance.note_repaired(read.file.segment)
        {
            warn!("{} is damaged at byte {offset}; its parity makes up for that", read.file.path().display());
        }
        self.handle_read(now, read, result.map(drop));
    }

    pub(super) fn handle_read(&mut self, now: SteadyTime, mut read: Read, result: io::Result<()>) {
        let Medium::Files(files) = &mut self.medium else { return };
        let is_read = |fetch: &Fetch| !matches!(fetch.wanted, FetchTarget::Rebuild(_));
        let fetch =
            files.fetches.take(|it| is_read(it) && (it.segment, it.span.offset) == (read.file.segment, read.offset));
        self.has_fetched = true;
        if let Err(error) = result {
            let is_bad_sector = disk::is_medium_error(&error) && fetch.failures >= READ_TRIES_MAX;
            if !is_bad_sector && error.kind() != io::ErrorKind::NotFound {
                return files.retry(now, fetch, &error);
            }
            read.buffer.clear();
        }
        // Bytes beyond the file's end read as zeros, which fail every checksum.
        read.buffer.resize(fetch.span.len as usize, 0);
        let FetchTarget::Index(key) = fetch.wanted else {
            if self.index.segments.iter().rev().any(|segment| segment.id == fetch.segment) {
                files.cache.keep_read(fetch.segment, fetch.span.offset, read.buffer);
            }
            return;
        };
        let Some(block) = self.index.locate(key).map(|at| self.index.block(at)) else { return };
        match segment::index_in(&read.buffer, files.seed.salt(key.segment), block) {
            Some(entries) => self.admit_block(key, entries),
            None => {
                warn!("Rebuilding the damaged index at byte {} of {}", read.offset, read.file.path().display());
                files.fetches.want(key.segment, Span::default(), FetchTarget::Rebuild(key));
            }
        }
    }

    pub(super) fn handle_rebuilt(&mut self, now: SteadyTime, key: BlockKey, result: io::Result<Vec<Entry>>) {
        let Medium::Files(files) = &mut self.medium else { return };
        let fetch = files.fetches.take(|fetch| fetch.wanted == FetchTarget::Rebuild(key));
        self.has_fetched = true;
        match result {
            Ok(entries) => self.admit_block(key, entries),
            Err(error) if error.kind() == io::ErrorKind::NotFound => self.admit_block(key, Vec::new()),
            Err(error) => files.retry(now, fetch, &error),
        }
    }

    /// Caches a block's entries. A message that neither the index nor its own record describes counts as lost.
    fn admit_block(&mut self, key: BlockKey, mut entries: Vec<Entry>) {
        let Some(at) = self.index.locate(key) else { return };
        let block = self.index.block(at);
        let len = entries.len().max(block.count.into());
        Entry::pad(&mut entries, len);
        let is_unknown = |found: &Found| found.entry.subject == SubjectId::UNKNOWN;
        let unknown = block.live_from(0).map(|place| Found { entry: entries[place], at, place }).filter(is_unknown);
        let unknown: Vec<_> = {
            let seq_at = std::cell::LazyCell::new(|| block.infer_seqs(&entries));
            unknown.map(|found| (seq_at(found.place), found)).collect()
        };
        let witness = first_missing(block, &entries).filter(|_| !unknown.is_empty());
        self.index.admit(key, entries);
        for (seq, found) in unknown {
            self.lost.add(seq, 0);
            self.lost.with_index += 1;
            self.first = None;
            self.forget(&found);
        }
        // Log a removal within this block. Replaying it reads the block, so a restart finds the loss again until a
        // checkpoint has recorded it.
        if let (Some(seq), Some(files)) = (witness, self.files_mut()) {
            files.log.list_removed(seq);
            files.maintenance.want_checkpoint();
        }
    }
}

/// Returns the first sequence in the block's range that has no known live message.
fn first_missing(block: &Block, entries: &[Entry]) -> Option<StreamSeq> {
    let known = block.live_from(0).map(|place| entries[place]).filter(|entry| entry.subject != SubjectId::UNKNOWN);
    let seq = known.fold(block.first_seq, |seq, entry| if entry.seq == seq { seq.next() } else { seq });
    (seq <= block.last_seq).then_some(seq)
}
