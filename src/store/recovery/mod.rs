//! Opens a stream's directory, by reading its checkpoint and then replaying the log after it.
//!
//! Recovery yields every synced record that is intact, and makes what it keeps durable before the store serves. It
//! removes only files that the checkpoint does not need, and changes nothing unless it could read the rest.
//!
//! Each record becomes an [`Effect`], which the store's [`Owner`] applies as it would one from another server. Recovery
//! itself handles only what is local: offsets, subject numbers, indexes, and what damage has hidden.

pub mod check;
mod durable;
mod newest;
mod overlay;
pub mod replay;
mod rescue;
pub mod salvage;
mod tail;
mod truncate;
mod unmade;

use std::collections::BTreeMap;
use std::io;

use tracing::warn;

use self::newest::{Newest, Repair};
use self::overlay::{Patch, PatchedDisk};
use self::replay::Unfinished;
use self::tail::{Item, Tail};
use super::codec::Reader;
use super::creation::Draft;
use super::disk::read_around_damage;
use super::disk::{self, Disk, FileId, Folder, Form, PAGE_BYTES, SegmentId, Span};
use super::disk::{SEGMENT_BYTES_MAX, SEGMENT_BYTES_MIN};
use super::effect::Effect;
use super::index::block::BLOCK_ENTRIES_MAX;
use super::index::dedup::MessageId;
use super::index::messages::Segment;
use super::index::subjects::{Subject, SubjectId};
use super::log::Log;
use super::log::compressed::PACK_DRAFT;
use super::log::copies::{self, COPIED, Copies};
use super::log::header::SEGMENT_HEADER_BYTES;
use super::log::header::is_header;
use super::log::mark::{Mark, Successor};
use super::log::segment::{self, Purpose, SegmentSize};
use super::maintenance::checkpoint::{CHECKPOINT_DRAFT, Checkpoint};
use super::record::{Kind, Record, Stored};
use super::{ApplyError, Medium, Store, Wait};
use super::{Files, MessageSlot};
use crate::base::ids::StreamSeq;
use crate::base::time::{SECOND, SteadyTime};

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
    successor: Option<Successor>,
    /// Those that any mark has named.
    named: Vec<SegmentId>,
}

/// The journals must have been replayed.
pub fn recover<O: Owner>(disk: &dyn Disk, folder: Folder) -> io::Result<O> {
    let Unfinished { patches: unwritten, is_in_leftover } = replay::replay_stream(disk, folder)?;
    let disk = &PatchedDisk { disk, patches: &unwritten };
    let (Checkpoint { mut head, subjects, ids }, has_damage) = Checkpoint::read(disk, &folder.path())?;
    let names = disk.list(&folder.path())?;
    for segment in names.iter().filter_map(|name| rescue::segment_named(name)) {
        rescue::finish(disk, FileId { folder, segment })?;
    }
    let on_disk: Vec<_> = names.iter().filter_map(|name| SegmentId::from_name(name)).collect();
    head.next_number = on_disk.iter().map(|id| id.number + 1).fold(head.next_number, u64::max);
    let mut files = Files::new(folder, &head);
    files.maintenance.is_checkpoint_owed = has_damage;
    files.maintenance.review_soon();
    files.replayed = Some(MessageSlot { offset: 0, place: 0, subject_id: SubjectId::UNKNOWN });
    let mut needed: Vec<_> = head.segments.iter().map(|segment| segment.id).collect();
    let first = *needed.last().expect("a checkpoint has the active segment");
    let mut allocated_bytes = head.segments.back().map_or(0, |active| active.file_bytes);
    let store = Store::new(Medium::Files(Box::new(files)), head.segments);
    let store = Store { subjects, ids, totals: head.totals, last_id: head.last_id, ..store };
    let owner = O::new(store);
    let mut recovery = Recovery { disk, folder, owner, is_after_damage: false, successor: None, named: Vec::new() };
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
        let named = recovery.successor.filter(|successor| successor.id == segment);
        allocated_bytes = named.map_or(SEGMENT_BYTES_MIN, |successor| successor.allocated_bytes).into();
        recovery.roll(segment, newest.end)?;
        newest = recovery.segment(segment, SEGMENT_HEADER_BYTES, Some(&segment) == logs.last())?;
    }
    if let Some(Successor { id: successor, allocated_bytes }) = recovery.successor {
        if !on_disk.contains(&successor) {
            return Err(io::Error::new(
                io::ErrorKind::NotFound,
                format!("its newest segment, {}, is missing", successor.name()),
            ));
        }
        recovery.check_length(successor, allocated_bytes.into(), SEGMENT_HEADER_BYTES, recovery.is_torn(successor)?)?;
    } else {
        recovery.check_length(logs[logs.len() - 1], allocated_bytes, newest.end, newest.is_torn)?;
    }
    // A successor that was never written must stay for as long as a replay meets the mark that names it. Damage to later
    // marks could make that the last one again.
    for unused in std::mem::take(&mut recovery.named) {
        if on_disk.contains(&unused) && !logs.contains(&unused) && !needed.contains(&unused) {
            recovery.files().maintenance.retire(Segment::new(unused, StreamSeq::NONE, 1));
            needed.push(unused);
        }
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
    recovery.resume(newest, allocated_bytes, &unwritten)?;
    if is_in_leftover {
        recovery.files().journaling.left_over_until = recovery.store().totals.last_seq;
    }
    // Find the first message now, so that lists show it from the start. An unreadable index is no reason not to open.
    _ = recovery.wait_for(|owner| owner.store_mut().first_from(StreamSeq::NONE));
    let store = recovery.store();
    _ = store.first();
    store.trim_cache(0);
    store.subjects.ensure_index();
    recovery.files().draft = overlay::creation_in(&unwritten).map(Draft::recovered);
    Ok(recovery.owner)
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

    /// Whether a segment without records holds part of its first write.
    fn is_torn(&self, segment: SegmentId) -> io::Result<bool> {
        Ok(!tail::is_blank(&self.read(segment, SEGMENT_HEADER_BYTES)?))
    }

    /// Refuses a newest segment that was cut short. Nothing says which sequences it had issued.
    fn check_length(&self, segment: SegmentId, allocated_bytes: u64, end: u32, is_torn: bool) -> io::Result<()> {
        let file = self.disk.open(&self.file(segment).path())?;
        if newest::is_cut_short(&*file, allocated_bytes, end, is_torn)? {
            let cause =
                format!("its newest segment, {}, is damaged: it is cut short at byte {}", segment.name(), file.len()?);
            return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        }
        Ok(())
    }

    /// Whether a segment has any record from `start` on. A file without records is merely unused, or torn in its first
    /// write. That may have spoilt the page with the header, but foreign bytes in other pages too are an error.
    fn has_records(&mut self, segment: SegmentId, start: u32) -> io::Result<bool> {
        let (file, seed) = (self.disk.open(&self.file(segment).path())?, self.files().seed);
        let header = read_around_damage(&*file, 0, SEGMENT_HEADER_BYTES as usize)?;
        let first_page = read_around_damage(&*file, start.into(), 4096)?;
        if Record::at(&first_page, seed.salt(segment), start).is_some() {
            return Ok(true);
        }
        let bytes = self.read(segment, start)?;
        let later_pages = bytes.get(PAGE_BYTES.saturating_sub(start as usize)..).unwrap_or_default();
        match !tail::is_blank(&bytes) && segment::records(&bytes, seed.salt(segment), start).next().is_some() {
            false if !tail::is_blank(later_pages) && !tail::is_blank(&header) && !is_header(&header, seed, segment) => {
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
        if let Some(missing) = self.successor.take().map(|it| it.id).filter(|&successor| successor != segment) {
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
        let (mut bytes, file, seed) = (self.read(segment, start)?, self.file(segment), self.files().seed);
        if is_newest {
            bytes = newest::keep_durable(self.disk, file, seed.salt(segment), start, bytes)?;
        }
        let data_end = start + bytes.len() as u32;
        self.files().log = Log::new(file, data_end, seed);
        let mut tail = Tail::new(&bytes, seed.salt(segment), start, is_newest);
        let (mut uncopied, mut last) = (BTreeMap::new(), None::<(u32, Record<'_>)>);
        for item in &mut tail {
            let (offset, record) = match item {
                Item::Record(offset, record) => (offset, record),
                Item::Damage(offset) => {
                    warn!("{} is damaged at byte {offset}", file.path().display());
                    self.is_after_damage = true;
                    continue;
                }
            };
            let repeats_last = || last.is_some_and(|(_, last)| (last.kind, last.body) == (record.kind, record.body));
            match record.kind {
                Kind::Message | Kind::Erased => self.message(offset, &record)?,
                Kind::Padding | Kind::Copy => {
                    copies::original_of(&record).map(|(original, _)| uncopied.remove(&original));
                    continue;
                }
                _ if record.place == 1 && repeats_last() => {}
                _ => {
                    uncopied.extend((record.place == COPIED).then_some((offset, record)));
                    self.other_record(offset, &record)?;
                }
            }
            last = Some((offset, record));
        }
        // In format 2, the copy would have followed directly.
        let lacks_copy =
            |last: &Record<'_>| matches!(last.kind, Kind::Removed | Kind::Cleared | Kind::Note) && last.place == 0;
        uncopied.extend(last.filter(|(_, last)| lacks_copy(last)));
        let mut copies = Copies::default();
        uncopied.iter().for_each(|(&offset, original)| copies.push(offset, original));
        let is_unfinished = last.is_some_and(|(_, last)| last.kind != Kind::Mark);
        Ok(Newest { end: tail.end(), data_end, is_torn: tail.is_torn(), is_unfinished, copies })
    }

    /// Readies the log for its next write. The disk had no space for `unwritten`, so the log starts with that.
    fn resume(&mut self, newest: Newest, allocated_bytes: u64, unwritten: &[Patch]) -> io::Result<()> {
        let (active, seed) = (self.store().index.active().id, self.files().seed);
        let (id, Newest { end, data_end, is_torn, is_unfinished, copies }) = (self.file(active), newest);
        let needs_mark = is_torn || is_unfinished || !copies.is_empty();
        if is_torn {
            warn!("Trimming an unfinished write at byte {end} of {}", id.path().display());
        }
        // The limit on file sizes may be lower now than when the segment was created.
        let bytes_max = disk::log_bytes_max(self.disk);
        let is_too_long = u64::from(end) > bytes_max;
        let file = self.disk.open(&id.path())?;
        if file.len()? < allocated_bytes {
            // Either keeps a file that has lost only zeros from passing for damaged once the log reaches its end.
            _ = file.allocate(allocated_bytes.min(SEGMENT_BYTES_MAX.into()));
            self.files().maintenance.want_checkpoint();
        }
        let mut repair = Repair::new(seed.salt(active), end, if is_torn { data_end } else { end });
        let has_space = match (is_too_long, unwritten.is_empty()) {
            (true, false) => return Err(io::ErrorKind::StorageFull.into()),
            (true, true) if !is_torn => true,
            (false, false) => false,
            (_, true) => match repair.run(self.disk, id) {
                Err(error) if disk::is_full(&error) && !is_too_long => false,
                repaired => repaired.map(|()| true)?,
            },
        };
        self.store().index.active_mut().file_bytes = file.len()?.min(bytes_max.max(end.into()));
        let last_seq = self.store().totals.last_seq;
        let files = self.files();
        files.log = Log::new(id, repair.end, seed);
        files.journaling.sealed_seq = last_seq;
        files.replayed = None;
        if is_too_long {
            self.start_segment(end)?;
        } else {
            let patches = unwritten.iter().filter(|patch| patch.file == id).map(|it| (it.offset, it.bytes.clone()));
            patches.chain(repair.into_remaining()).for_each(|(offset, bytes)| files.log.repair_first(offset, bytes));
            files.log.owe(copies);
        }
        // Clients are about to see what was kept, so close it like a normal commit, which makes it as safe against
        // damage. Skip that on a full disk, where the write would hold up every read.
        if has_space {
            let log = &mut self.files().log;
            log.has_skipped = needs_mark;
            log.require();
            log.flush_soon();
            if needs_mark {
                log.sync_soon();
            }
        }
        Ok(())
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
            Kind::Message | Kind::Erased | Kind::Padding | Kind::Copy => {}
            Kind::Index => self.store().index.close_block(Span { offset, len: record.len() as u32 }),
            Kind::Mark => {
                let mark = Mark::read(record);
                if let Some(Mark { last_seq: seq, last_time: time, .. }) = mark
                    && (self.store().totals.last_seq..StreamSeq::MAX).contains(&seq)
                {
                    if seq > self.store().totals.last_seq {
                        self.count_hidden(seq.next());
                    }
                    self.apply(&Effect::Advanced { seq, time })?;
                }
                self.is_after_damage = false;
                self.successor = mark.and_then(|mark| mark.successor);
                self.named.extend(self.successor.map(|successor| successor.id));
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
