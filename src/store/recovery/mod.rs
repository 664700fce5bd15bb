//! Opens a stream's directory, by reading its checkpoint and then replaying the log after it.
//!
//! Recovery yields every synced record that is intact, and makes what it keeps durable before the store serves. It
//! removes only files that the checkpoint does not need, and changes nothing unless it could read the rest.
//!
//! Each record becomes an [`Effect`], which the store's [`Owner`] applies as it would one from another server. Recovery
//! itself handles only what is local: offsets, subject numbers, indexes, and what damage has hidden.

pub mod check;
mod newest;
pub mod salvage;
mod tail;
mod truncate;

use std::io;

use tracing::warn;

use self::newest::Newest;
use self::tail::{Item, Tail};
use super::codec::Reader;
use super::disk::read_around_damage;
use super::disk::{self, Disk, FileId, Folder, Form, SegmentId, Span};
use super::disk::{SEGMENT_BYTES_MAX, SEGMENT_BYTES_MIN};
use super::effect::Effect;
use super::index::block::BLOCK_ENTRIES_MAX;
use super::index::dedup::MessageId;
use super::index::messages::Segment;
use super::index::subjects::{Subject, SubjectId};
use super::log::Log;
use super::log::compressed::PACK_DRAFT;
use super::log::header::SEGMENT_HEADER_BYTES;
use super::log::header::is_header;
use super::log::segment::{self, Purpose, SegmentSize};
use super::maintenance::checkpoint::{CHECKPOINT_DRAFT, Checkpoint};
use super::record::{Kind, Record, Stored};
use super::{ApplyError, Medium, Store, Wait};
use super::{Files, MessageSlot};
use crate::base::ids::StreamSeq;
use crate::base::time::{SECOND, SteadyTime, Timestamp};

/// A longer segment is refused. No segment that a broker wrote comes near this.
const FILE_BYTES_MAX: u64 = 16 * SEGMENT_BYTES_MAX as u64;
const CACHE_BYTES_MAX: usize = 64 << 20;
/// Recovery gives up on an index after this many rounds of reads without progress.
const READ_ROUNDS_MAX: u32 = 100;
/// How far beyond the known subjects an id in the log may lie. Only lost records make it lie beyond at all.
const SUBJECT_ID_LEAP_MAX: u32 = 1 << 22;

/// Holds a store, and the state that the store's notes add up to.
pub trait Owner {
    /// Creates an owner that has seen no note yet.
    fn new(store: Store) -> Self;

    fn store_mut(&mut self) -> &mut Store;

    /// Receives the checkpoint's notes, and then the effects of the log. It must pass every effect but a note on to
    /// [`Store::apply`].
    fn apply(&mut self, now: SteadyTime, effect: &Effect<'_>) -> Result<(), ApplyError>;
}

struct Recovery<'a, O> {
    disk: &'a dyn Disk,
    folder: Folder,
    owner: O,
    /// Records have been lost since the last record that had a sequence.
    is_after_damage: bool,
    /// The segment that the last mark said would follow.
    successor: Option<SegmentId>,
}

/// How recovery makes sure that the end of the log is really on the disk.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    Rewriting,
    /// Rewriting has failed for lack of space, so the file is read again without the kernel's cached pages.
    Rereading,
}

pub fn recover<O: Owner>(disk: &dyn Disk, folder: Folder) -> io::Result<O> {
    match recover_by(Method::Rewriting, disk, folder)? {
        Some(recovered) => Ok(recovered),
        None => Ok(recover_by(Method::Rereading, disk, folder)?.expect("rereading needs no space")),
    }
}

/// Returns `None` if the method needs space that the disk lacks.
fn recover_by<O: Owner>(method: Method, disk: &dyn Disk, folder: Folder) -> io::Result<Option<O>> {
    let (Checkpoint { mut head, subjects, ids }, has_damage) = Checkpoint::read(disk, &folder.path())?;
    let on_disk: Vec<_> = disk.list(&folder.path())?.iter().filter_map(|name| SegmentId::from_name(name)).collect();
    head.next_number = on_disk.iter().map(|id| id.number + 1).fold(head.next_number, u64::max);
    let mut files = Files::new(folder, &head);
    files.maintenance.is_checkpoint_owed = has_damage;
    files.maintenance.review_soon();
    files.replayed = Some(MessageSlot { offset: 0, place: 0, subject_id: SubjectId::UNKNOWN });
    let mut needed: Vec<_> = head.segments.iter().map(|segment| segment.id).collect();
    let first = *needed.last().expect("a checkpoint has the active segment");
    let store = Store::new(Medium::Files(Box::new(files)), head.segments);
    let store = Store { subjects, ids, totals: head.totals, last_id: head.last_id, ..store };
    let mut recovery = Recovery { disk, folder, owner: O::new(store), is_after_damage: false, successor: None };
    head.notes.iter().try_for_each(|note| recovery.apply(&Effect::Note(note)))?;

    recovery.has_records(first, head.offset)?;
    let mut logs = vec![first];
    for &segment in on_disk.iter().filter(|id| id.form == Form::Log && id.number > first.number) {
        if recovery.has_records(segment, SEGMENT_HEADER_BYTES)? {
            logs.push(segment);
        }
    }
    let mut newest = recovery.segment(first, head.offset, logs.len() == 1)?;
    for &segment in &logs[1..] {
        recovery.roll(segment, newest.end)?;
        newest = recovery.segment(segment, SEGMENT_HEADER_BYTES, Some(&segment) == logs.last())?;
    }
    if let Some(successor) = recovery.successor {
        if !on_disk.contains(&successor) {
            return Err(io::Error::new(
                io::ErrorKind::NotFound,
                format!("its newest segment, {}, is missing", successor.name()),
            ));
        }
        // The successor was never written, but its file must stay for as long as a replay meets the mark that names it.
        recovery.files().maintenance.retire(Segment::new(successor, StreamSeq::NONE, 1));
        needed.push(successor);
    }

    // The checkpoint's name may not be durable yet. The files below can be deleted safely only once it is.
    disk.sync_dir(&folder.path())?;
    needed.extend(logs);
    needed.sort_unstable();
    let unneeded = on_disk.iter().filter(|id| needed.binary_search(id).is_err()).map(|id| id.name());
    for name in unneeded.chain([CHECKPOINT_DRAFT.into(), PACK_DRAFT.into()]) {
        disk::remove_if_there(disk, &folder.path().join(name))?;
    }
    disk.sync_dir(&folder.path())?;
    if !recovery.resume(&newest, method)? {
        return Ok(None);
    }
    // Find the first message now, so that lists show it from the start. An unreadable index is no reason not to open.
    _ = recovery.wait_for(|owner| owner.store_mut().first_from(StreamSeq::NONE));
    let store = recovery.store();
    _ = store.first();
    store.trim_cache(0);
    store.subjects.ensure_index();
    Ok(Some(recovery.owner))
}

impl<O: Owner> Recovery<'_, O> {
    fn store(&mut self) -> &mut Store {
        self.owner.store_mut()
    }

    fn file(&self, segment: SegmentId) -> FileId {
        FileId { folder: self.folder, segment }
    }

    fn read(&self, segment: SegmentId, start: u32) -> io::Result<Vec<u8>> {
        let file = self.disk.open(&self.file(segment).path())?;
        match file.data_len()? {
            len @ ..=FILE_BYTES_MAX => {
                read_around_damage(&*file, start.into(), len.saturating_sub(start.into()) as usize)
            }
            _ => Err(io::Error::new(io::ErrorKind::InvalidData, format!("{} is too long", segment.name()))),
        }
    }

    /// Whether a segment has any record from `start` on. A file without records is merely unused, or torn in its first
    /// write, unless its header is unrecognisable too: that is an error.
    fn has_records(&mut self, segment: SegmentId, start: u32) -> io::Result<bool> {
        let (file, seed) = (self.disk.open(&self.file(segment).path())?, self.files().seed);
        let header = read_around_damage(&*file, 0, SEGMENT_HEADER_BYTES as usize)?;
        let first_page = read_around_damage(&*file, start.into(), 4096)?;
        if Record::at(&first_page, seed.salt(segment), start).is_some() {
            return Ok(true);
        }
        let bytes = self.read(segment, start)?;
        let is_blank = tail::is_blank(&bytes);
        match !is_blank && segment::records(&bytes, seed.salt(segment), start).next().is_some() {
            false if !is_blank && !is_header(&header, seed, segment) => {
                Err(io::Error::new(io::ErrorKind::InvalidData, format!("nothing in {} can be read", segment.name())))
            }
            has_records => Ok(has_records),
        }
    }

    fn files(&mut self) -> &mut Files {
        self.store().files_mut().expect("it is a file store")
    }

    fn roll(&mut self, segment: SegmentId, sealed_len: u32) -> io::Result<()> {
        let file_bytes = self.disk.open(&self.file(segment).path())?.len()?;
        if let Some(missing) = self.successor.take().filter(|&successor| successor != segment) {
            warn!("{} is missing or blank", self.file(missing).path().display());
            self.is_after_damage = true;
        }
        self.files().maintenance.note_sealed(sealed_len);
        self.store().index.close_block(Span::default());
        let first_seq = self.store().totals.last_seq.next();
        self.store().index.start_segment(Segment::new(segment, first_seq, file_bytes));
        Ok(())
    }

    fn segment(&mut self, segment: SegmentId, start: u32, is_newest: bool) -> io::Result<Newest> {
        let (bytes, file, seed) = (self.read(segment, start)?, self.file(segment), self.files().seed);
        self.files().log = Log::new(file, start + bytes.len() as u32, seed);
        let mut tail = Tail::new(&bytes, seed.salt(segment), start, is_newest);
        let (mut synced_until, mut original, mut last) = (start, None, None);
        for item in &mut tail {
            if let Item::Record(_, record) = item {
                last = Some(record);
            }
            match item {
                Item::Damage(offset) => {
                    warn!("{} is damaged at byte {offset}", file.path().display());
                    (self.is_after_damage, original) = (true, None);
                }
                Item::Record(offset, record) if matches!(record.kind, Kind::Message | Kind::Erased) => {
                    self.message(offset, &record)?;
                }
                Item::Record(_, record) if record.place == 1 && original == Some((record.kind, record.body)) => {}
                Item::Record(offset, record) => {
                    original = Some((record.kind, record.body));
                    synced_until = synced_until.max(tail::synced_until(&record).unwrap_or(0));
                    self.other_record(offset, &record)?;
                }
            }
        }
        let (end, is_torn) = (tail.end(), tail.is_torn());
        let unfinished = last.filter(|last| last.kind != Kind::Mark).map(|last| (last.kind, last.body.into()));
        Ok(Newest { start, bytes, synced_until: synced_until.min(end), end, is_torn, unfinished })
    }

    /// Readies the log for its next write. Returns whether the disk had the space for that.
    fn resume(&mut self, newest: &Newest, method: Method) -> io::Result<bool> {
        let active = self.store().index.active().id;
        let id = self.file(active);
        let (file, end) = (self.disk.open(&id.path())?, newest.end);
        if newest.is_torn && method == Method::Rewriting {
            warn!("Trimming an unfinished write at byte {end} of {}", id.path().display());
        }
        let torn_bytes = match method {
            Method::Rereading => newest.cut(&*file)?,
            Method::Rewriting => match newest.rewrite(self.disk, &*file) {
                Err(error) if disk::is_full_or_too_large(&error) => return Ok(false),
                rewritten => rewritten.map(|()| 0)?,
            },
        };
        // The limit on file sizes may be lower now than when the segment was created.
        let bytes_max = disk::log_bytes_max(self.disk);
        self.store().index.active_mut().file_bytes = file.len()?.min(bytes_max.max(end.into()));
        let files = self.files();
        files.log = Log::new(id, end, files.seed);
        files.replayed = None;
        if torn_bytes > 0 {
            files.log.blank_first(torn_bytes);
        } else if u64::from(end) > bytes_max {
            self.start_segment(end)?;
        }
        // Clients are about to see what was kept, so close it like a normal commit, which makes it as safe against
        // damage. Skip that on a full disk, where the write would hold up every read.
        if method == Method::Rewriting {
            let log = &mut self.files().log;
            if let Some((kind @ (Kind::Removed | Kind::Cleared | Kind::Note), body)) = &newest.unfinished {
                log.push_twice(*kind, |out| out.extend_from_slice(body));
            }
            log.has_skipped = newest.is_torn || newest.unfinished.is_some();
            log.require();
        }
        Ok(true)
    }

    /// Continues the log in a new segment, without writing again to the one that ends at `end`.
    fn start_segment(&mut self, end: u32) -> io::Result<()> {
        let (seed, segment) = (self.files().seed, SegmentId::log(self.files().space.take_number()));
        let order = SegmentSize { wanted_bytes: 0, needed_bytes: SEGMENT_BYTES_MIN, purpose: Purpose::Removals };
        let file = self.file(segment);
        segment::prepare(self.disk, file, seed, order)?;
        self.successor = None;
        self.roll(segment, end)?;
        self.files().log = Log::new(file, SEGMENT_HEADER_BYTES, seed);
        Ok(())
    }

    /// Has the owner apply an effect, and does the reads that it waits for.
    fn apply(&mut self, effect: &Effect<'_>) -> io::Result<()> {
        let applied = self.wait_for(|owner| match owner.apply(SteadyTime::ZERO, effect) {
            Err(ApplyError::Wait) => Err(Wait),
            outcome => Ok(outcome),
        });
        // Only a note can fail here: recovery has checked the other effects, and a change that is already logged needs
        // no space.
        applied?.map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "its settings cannot be read"))
    }

    /// Repeats `attempt` until it succeeds, and does the reads that it waits for in between.
    fn wait_for<T>(&mut self, mut attempt: impl FnMut(&mut O) -> Result<T, Wait>) -> io::Result<T> {
        let mut rounds = 0;
        // A made-up clock, which makes the store's retries of a failed read due.
        let mut now = SteadyTime::ZERO;
        loop {
            self.store().reset_budget();
            let messages = self.store().totals.messages;
            if let Ok(found) = attempt(&mut self.owner) {
                return Ok(found);
            }
            let has_moved = self.store().is_spent() || self.store().totals.messages < messages;
            rounds = if has_moved { 0 } else { rounds + 1 };
            if rounds > READ_ROUNDS_MAX {
                return Err(io::Error::other("an index cannot be read"));
            }
            now += SECOND;
            self.owner.store_mut().run_reads(self.disk, now, CACHE_BYTES_MAX);
        }
    }

    /// Counts as lost the sequences before `end` that damage has hidden.
    fn count_hidden(&mut self, end: StreamSeq) {
        if std::mem::take(&mut self.is_after_damage) {
            let Store { totals, lost, .. } = self.store();
            lost.add_run(totals.last_seq.next(), end);
        }
    }

    fn message(&mut self, offset: u32, record: &Record<'_>) -> io::Result<()> {
        let (place, store) = (usize::from(record.place), self.store());
        let is_plausible = |stored: &Stored<'_>| {
            (store.totals.last_seq.next()..StreamSeq::MAX).contains(&stored.seq)
                && place < BLOCK_ENTRIES_MAX
                && !stored.content.subject.is_empty()
                && stored.subject_id.0 < SubjectId::COUNT_MAX.min(store.subjects.slots() + SUBJECT_ID_LEAP_MAX)
        };
        let Some(Stored { seq, time, subject_id, content }) = Stored::read(record.body).filter(is_plausible) else {
            self.is_after_damage = true;
            return Ok(());
        };
        self.count_hidden(seq);
        if place < self.store().index.open_entries().len() {
            self.store().index.close_block(Span::default());
        }
        if record.kind == Kind::Erased {
            return self.apply(&Effect::Advanced { seq, time });
        }
        let (id, text) = (subject_id, content.subject);
        if self.store().subjects.text(id) != text {
            for rival in [Some(id), self.store().subjects.find(text)].into_iter().flatten() {
                self.release(rival)?;
            }
            self.store().subjects.insert_at(id, Subject { text: text.into(), ..Subject::default() });
        }
        self.files().replayed = Some(MessageSlot { offset, place, subject_id });
        self.apply(&Effect::Message { seq, time, content })
    }

    /// Frees a subject id that the log is about to reuse. An id is reused only after its subject's messages were
    /// removed, so they must go even if both records of that removal are lost.
    fn release(&mut self, id: SubjectId) -> io::Result<()> {
        if self.store().count_of(id) > 0 {
            let mut from = StreamSeq::NONE;
            while let Some(found) =
                self.wait_for(|owner| owner.store_mut().scan(&mut from, 0, |entry| entry.subject == id))?
            {
                self.store().forget(&found);
            }
            self.store().subjects.correct_count(id, 0);
        }
        self.store().subjects.release_emptied();
        Ok(())
    }

    fn other_record(&mut self, offset: u32, record: &Record<'_>) -> io::Result<()> {
        let mut body = Reader(record.body);
        match record.kind {
            Kind::Message | Kind::Erased => {}
            Kind::Index => self.store().index.close_block(Span { offset, len: record.len() as u32 }),
            Kind::Mark => {
                if let (Some(_), Some(seq), Some(time)) =
                    (body.number(), body.number().map(StreamSeq), body.signed().map(Timestamp))
                    && (self.store().totals.last_seq..StreamSeq::MAX).contains(&seq)
                {
                    if seq > self.store().totals.last_seq {
                        self.count_hidden(seq.next());
                    }
                    self.apply(&Effect::Advanced { seq, time })?;
                }
                self.is_after_damage = false;
                self.successor = body.number().filter(|&number| number > 0).map(SegmentId::log);
            }
            Kind::Removed => {
                let mut last = StreamSeq::NONE;
                while let (Some(distance), Some(len)) = (body.signed(), body.number()) {
                    let first = StreamSeq(last.0.wrapping_add_signed(distance));
                    last = first.plus(len);
                    self.apply(&Effect::Removed { first, last })?;
                }
                self.store().subjects.release_emptied();
            }
            Kind::Cleared => {
                self.apply(&Effect::Cleared)?;
                // Run the job in which the store frees what it held.
                self.owner.store_mut().run_requests(self.disk, SteadyTime::ZERO);
            }
            Kind::Id => {
                let Some(seen) = MessageId::read(record.body).filter(|seen| seen.seq < StreamSeq::MAX) else {
                    return Ok(());
                };
                if seen.seq > self.store().totals.last_seq {
                    self.count_hidden(seen.seq);
                }
                self.apply(&Effect::IdKept(seen))?;
            }
            Kind::Note => {
                self.files().maintenance.note_logged_note(record.len() as u32);
                self.apply(&Effect::Note(record.body))?;
            }
        }
        Ok(())
    }
}
