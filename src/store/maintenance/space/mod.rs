//! Keeps allocated space ahead of the log. A message is admitted only if its space is already allocated and the next
//! checkpoint has its room. So a full disk refuses a message up front, and never fails its write or keeps it from being
//! freed.
//!
//! Segments are sized by the stream's rate and size: a thousand quiet streams take little, and a busy one rolls rarely.

mod checkpoint_room;
mod pressure;
mod refusal;

use std::io;

use tracing::{info, warn};

use self::checkpoint_room::CheckpointRoom;
use self::pressure::Pressure;
use self::refusal::{REFUSAL_LASTS, Refusal};
use crate::base::time::{Nanos, SteadyTime};
use crate::store::Files;
use crate::store::JobResult;
use crate::store::Request;
use crate::store::disk::reserve::{self, SpaceGrant, SpaceRequest};
use crate::store::disk::{self, FileId, SegmentId};
use crate::store::disk::{SEGMENT_BYTES_MAX, SEGMENT_BYTES_MIN};
use crate::store::index::messages::Segment;
use crate::store::log::header::SEGMENT_HEADER_BYTES;
use crate::store::log::mark::Successor;
use crate::store::log::segment::{self, Prepared, Purpose, SegmentSize};
use crate::store::record::MESSAGE_OVERHEAD_BYTES;
use crate::store::{Medium, Store, Wait};

/// This much at the end of a segment takes no messages, so that there is room for padding, and to record deletes and acks.
const SLACK_BYTES: u32 = 24 << 10;
/// The most that a group's messages may take. It keeps offsets far below those that a checkpoint refuses.
const GROUP_BYTES_MAX: usize = 256 << 20;
/// A generous estimate of one index entry's encoded size.
const INDEX_ENTRY_BYTES: usize = 16;
/// A segment should take about this long to fill.
const FILL_TIME: Nanos = Nanos::from_millis(2000);
const GROWTH_MAX: u64 = 8;
/// How much an idle stream may keep allocated beyond its needs.
const IDLE_WASTE_BYTES_MAX: u64 = 1 << 20;
/// How much an idle stream may keep allocated beyond its needs on a full disk.
const FULL_DISK_WASTE_BYTES_MAX: u64 = 2 * SEGMENT_BYTES_MIN as u64;
/// A compressed stream's uncompressed segments are smaller by this factor. Otherwise they would be most of its size.
const COMPRESSED_SCALE: u64 = 8;

#[derive(Clone, Copy, PartialEq)]
enum Spare {
    None,
    Preparing(Purpose),
    Ready(Prepared),
}

pub struct LogSpace {
    pub next_number: u64,
    spare: Spare,
    /// The size of segment that a waiting message needs.
    needed_bytes: u32,
    /// The waiting message is a marker for an expired one.
    is_marker_waiting: bool,
    rolled_at: SteadyTime,
    /// The active segment is mostly waste or is worth compressing, so it should be sealed for compaction to take it.
    is_reclaiming: bool,
    /// What the active segment may be used for.
    purpose: Purpose,
    /// After a failed attempt to reclaim space, the earliest time for the next.
    reclaim_at: SteadyTime,
    /// Why the disk last refused a segment. It is cleared when the disk gives one for messages.
    refusal: Option<Refusal>,
    /// The last refusal also covered the reserve that markers may use.
    are_markers_refused: bool,
    checkpoint_room: CheckpointRoom,
    /// The last [`SpaceGrant`] said that the margin is used up.
    is_margin_spent: bool,
    pack_bytes_max: u64,
    pub pressure: Pressure,
}

impl LogSpace {
    pub fn new(next_number: u64) -> Self {
        Self {
            next_number,
            spare: Spare::None,
            needed_bytes: 0,
            is_marker_waiting: false,
            rolled_at: SteadyTime::ZERO,
            is_reclaiming: false,
            purpose: Purpose::Messages,
            reclaim_at: SteadyTime::ZERO,
            refusal: None,
            are_markers_refused: false,
            checkpoint_room: CheckpointRoom::default(),
            is_margin_spent: false,
            pack_bytes_max: 0,
            pressure: Pressure::default(),
        }
    }

    pub fn take_number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number - 1
    }

    fn note_refusal(&mut self, now: SteadyTime, error: &io::Error) {
        self.refusal = Some(Refusal::after(self.refusal.as_ref(), now, error));
    }

    pub fn note_failed_write(&mut self, now: SteadyTime, error: &io::Error) {
        // The preallocation has turned out to guarantee nothing, so further messages would eat into the reserve.
        if disk::is_full(error) {
            self.purpose = Purpose::Removals;
        }
        self.note_refusal(now, error);
    }

    pub fn is_disk_full(&self) -> bool {
        self.refusal.is_some() || self.checkpoint_room.refusal().is_some()
    }

    /// Call when files have been deleted, so that the disk is asked for space again.
    pub fn note_freed(&mut self) {
        self.refusal.iter_mut().for_each(Refusal::lapse);
        self.checkpoint_room.note_freed();
    }

    fn standing_refusal(&self, now: SteadyTime) -> Option<&Refusal> {
        self.refusal.as_ref().filter(|refusal| refusal.stands(now))
    }

    pub fn spare_bytes(&self) -> u64 {
        if let Spare::Ready(spare) = self.spare { spare.len.into() } else { 0 }
    }

    pub fn has_margin(&self) -> bool {
        !self.is_margin_spent
    }

    pub fn pack_bytes_max(&self) -> u64 {
        self.pack_bytes_max
    }
}

impl Files {
    fn scale(&self) -> u64 {
        if self.compresses { COMPRESSED_SCALE } else { 1 }
    }

    fn is_freeing_space(&self) -> bool {
        self.maintenance.is_busy() || self.space.is_reclaiming
    }

    /// Refuses a message, or has it wait if maintenance may soon free space. So a stream that turns over within its
    /// limits only slows its publishers down.
    fn refuse(&self, now: SteadyTime, refusal: &Refusal) -> Result<Result<(), String>, Wait> {
        if refusal.is_recent(now) && self.is_freeing_space() { Err(Wait) } else { Ok(Err(refusal.cause().into())) }
    }
}

/// The space that a message needs in a segment, including the slack.
#[inline]
fn room_for(content_len: usize) -> u32 {
    (MESSAGE_OVERHEAD_BYTES + content_len) as u32 + SLACK_BYTES
}

impl Store {
    /// Makes room for a message with this much content. The inner error says why the disk has none.
    #[inline]
    pub fn admit(&mut self, now: SteadyTime, content_len: usize) -> Result<Result<(), String>, Wait> {
        self.admit_growing(now, content_len, 0)
    }

    /// Like [`Store::admit`], for a change that may add `growth_bytes` to a checkpoint. A single message can pass 0,
    /// since the margin covers what it adds.
    #[inline]
    fn admit_growing(
        &mut self,
        now: SteadyTime,
        content_len: usize,
        growth_bytes: u64,
    ) -> Result<Result<(), String>, Wait> {
        let Medium::Files(files) = &self.medium else { return Ok(Ok(())) };
        let checkpoint_bytes = self.checkpoint_bytes() + growth_bytes;
        if self.has_room(content_len, Purpose::Messages) && files.space.checkpoint_room.covers(checkpoint_bytes) {
            return Ok(Ok(()));
        }
        self.make_room(now, content_len, checkpoint_bytes)
    }

    /// Whether the active segment can take a record with this much content now.
    #[inline]
    fn has_room(&self, content_len: usize, purpose: Purpose) -> bool {
        self.files().is_none_or(|files| {
            u64::from(files.log.end_with_copies() + room_for(content_len)) <= self.index.active().file_bytes
                && !files.log.is_stuck()
                && files.space.purpose <= purpose
        })
    }

    /// Makes room in one segment for `count` messages and their index entries. `content_len` is their total content,
    /// and `payload_len` is the part of it that never reaches a checkpoint.
    #[inline]
    pub fn admit_group(
        &mut self,
        now: SteadyTime,
        count: usize,
        content_len: usize,
        payload_len: usize,
    ) -> Result<Result<(), String>, Wait> {
        let len = count.saturating_sub(1).saturating_mul(MESSAGE_OVERHEAD_BYTES + INDEX_ENTRY_BYTES);
        match len.saturating_add(content_len) {
            len @ ..=GROUP_BYTES_MAX => {
                self.admit_growing(now, len, if count > 1 { len.saturating_sub(payload_len) as u64 } else { 0 })
            }
            _ => Ok(Err(format!("more than {} MiB cannot be stored at once", GROUP_BYTES_MAX >> 20))),
        }
    }

    /// Makes room for the marker of an expired message, from the reserve if necessary. Returns whether there is room.
    pub fn admit_marker(&mut self, now: SteadyTime, content_len: usize) -> Result<bool, Wait> {
        if self.admit(now, content_len)?.is_ok() || self.has_room(content_len, Purpose::Markers) {
            return Ok(true);
        }
        let Some(files) = self.files_mut().filter(|files| !files.log.is_stuck()) else { return Ok(false) };
        if files.space.are_markers_refused && files.space.standing_refusal(now).is_some() {
            return if files.is_freeing_space() { Err(Wait) } else { Ok(false) };
        }
        files.space.needed_bytes = SEGMENT_HEADER_BYTES + room_for(content_len);
        files.space.is_marker_waiting = true;
        Err(Wait)
    }

    /// Whether the log can still be written, and the disk refused the last segment only for lack of space.
    pub fn only_lacks_space(&self) -> bool {
        self.is_writing() && self.files().and_then(|it| it.space.refusal.as_ref()).is_some_and(Refusal::is_for_space)
    }

    /// Whether consumers' progress, which is logged without admission, may keep growing. If not, ask again after a
    /// while.
    #[inline]
    pub fn admit_progress(&mut self, now: SteadyTime) -> bool {
        if self.files().is_none_or(|files| !files.space.is_margin_spent) {
            return true;
        }
        let checkpoint_bytes = self.checkpoint_bytes();
        let room = self.files_mut().map(|files| &mut files.space.checkpoint_room);
        room.into_iter().for_each(|room| room.renew(now, checkpoint_bytes));
        false
    }

    /// Call before an ack or a delete, which need no admission. On a full disk it waits at the end of a segment for the
    /// task that is freeing space. Otherwise those records could use up the reserve, and the checkpoint that would refill
    /// it would wait for ever for its commit.
    #[inline]
    pub fn pace_removals(&self, now: SteadyTime) -> Result<(), Wait> {
        let Some(Files { space, maintenance, log, .. }) = self.files() else { return Ok(()) };
        let must_wait = space.is_disk_full()
            && u64::from(log.end_with_copies() + SLACK_BYTES / 4 * 3) > self.index.active().file_bytes
            && maintenance.has_task()
            && (maintenance.has_files_to_delete() || now < space.reclaim_at)
            && !log.is_stuck();
        if must_wait { Err(Wait) } else { Ok(()) }
    }

    #[cold]
    fn make_room(
        &mut self,
        now: SteadyTime,
        content_len: usize,
        checkpoint_bytes: u64,
    ) -> Result<Result<(), String>, Wait> {
        let Medium::Files(files) = &mut self.medium else { return Ok(Ok(())) };
        // A group was admitted as a whole, and what it adds to that goes into the slack or extends the file.
        if files.log.is_in_group() {
            return Ok(Ok(()));
        }
        let space = &files.space;
        if let Some(refusal) = space.refusal.as_ref().filter(|_| files.log.is_stuck()) {
            return Ok(Err(refusal.cause().into()));
        }
        if !space.checkpoint_room.covers(checkpoint_bytes) {
            if let Some(refusal) = space.checkpoint_room.refusal().filter(|refusal| refusal.stands(now)) {
                return files.refuse(now, refusal);
            }
            files.space.checkpoint_room.ask_for(checkpoint_bytes);
            return Err(Wait);
        }
        let needed_bytes = SEGMENT_HEADER_BYTES + room_for(content_len);
        if matches!(space.spare, Spare::Ready(spare) if spare.len >= needed_bytes && spare.purpose == Purpose::Messages)
        {
            self.roll(now);
            return Ok(Ok(()));
        }
        if let Some(refusal) = space.standing_refusal(now) {
            return files.refuse(now, refusal);
        }
        files.space.needed_bytes = needed_bytes;
        Err(Wait)
    }

    fn roll(&mut self, now: SteadyTime) {
        let Medium::Files(files) = &mut self.medium else { return };
        let Spare::Ready(Prepared { id, len, purpose }) = std::mem::replace(&mut files.space.spare, Spare::None) else {
            panic!("no spare is ready")
        };
        files.log.successor = Some(Successor { id, allocated_bytes: len });
        self.close_block();
        self.flush(now, true);
        let Medium::Files(files) = &mut self.medium else { return };
        let space = &mut files.space;
        space.purpose = purpose;
        space.is_marker_waiting = false;
        (space.rolled_at, space.needed_bytes, space.is_reclaiming) = (now, 0, false);
        let sealed = self.index.active_mut();
        sealed.file_bytes = sealed.file_bytes.max(files.log.end().into());
        files.maintenance.note_sealed(files.log.end());
        files.log.roll(id);
        self.index.start_segment(Segment::new(id, self.totals.last_seq.next(), len.into()));
    }

    fn wanted_bytes(&self, now: SteadyTime) -> u32 {
        let Some(files) = self.files().filter(|files| !files.space.is_reclaiming) else { return SEGMENT_BYTES_MIN };
        let (used, elapsed) = (u64::from(files.log.end()), (now - files.space.rolled_at).0.max(1) as u64);
        let by_rate = (used * FILL_TIME.0 as u64 / elapsed).min(self.index.active().file_bytes * GROWTH_MAX);
        let wanted = by_rate
            .max(self.totals.bytes / 4 / files.scale())
            .clamp(SEGMENT_BYTES_MIN.into(), SEGMENT_BYTES_MAX.into());
        (wanted as u32).next_power_of_two()
    }

    /// Gives up allocated space that the stream does not need, when it is idle or its disk is full.
    pub(super) fn reclaim_space(&mut self, now: SteadyTime, is_idle: bool, is_disk_full: bool) {
        let checkpoint_bytes = self.checkpoint_bytes();
        let Medium::Files(files) = &mut self.medium else { return };
        let allowed = match is_idle && is_disk_full {
            true => FULL_DISK_WASTE_BYTES_MAX,
            false => IDLE_WASTE_BYTES_MAX.max(self.totals.bytes / 2) / files.scale(),
        };
        let (space, active) = (&mut files.space, self.index.active());
        space.checkpoint_room.trim(checkpoint_bytes);
        if let Spare::Ready(Prepared { id, len, .. }) = space.spare
            && u64::from(len) > allowed
            && !space.is_reclaiming
        {
            files.maintenance.retire(Segment::new(id, active.first_seq, len.into()));
            // Clear `needed_bytes`, or a message that has since been refused would have the spare created again. A
            // message that is still waiting asks again.
            (space.spare, space.needed_bytes) = (Spare::None, 0);
        }
        let removed_bytes = u64::from(files.log.end()).saturating_sub(active.live_bytes);
        let waste_bytes = active.file_bytes.saturating_sub(active.live_bytes);
        let is_wasteful = if is_disk_full {
            space.purpose == Purpose::Messages && removed_bytes > active.live_bytes.max((SEGMENT_BYTES_MIN / 2).into())
                || is_idle && waste_bytes > allowed.max(active.live_bytes / 4)
        } else {
            waste_bytes > allowed.max(active.live_bytes) || files.compresses && active.live_bytes > allowed / 2
        };
        if is_wasteful && now < space.reclaim_at {
            files.maintenance.review_by(space.reclaim_at);
        } else if is_wasteful && !space.is_reclaiming {
            space.is_reclaiming = true;
        }
    }

    pub(in crate::store) fn provide_space(&mut self, now: SteadyTime) {
        let Medium::Files(files) = &mut self.medium else { return };
        let (space, end, len) = (&mut files.space, files.log.end_with_copies(), self.index.active().file_bytes);
        match space.spare {
            Spare::Ready(spare) if spare.purpose != Purpose::Messages => return self.roll(now),
            Spare::Ready(spare) if spare.len < space.needed_bytes => {
                files.maintenance.retire(Segment::new(spare.id, self.totals.last_seq, spare.len.into()));
                space.spare = Spare::None;
            }
            Spare::Ready(..)
                if space.is_reclaiming || space.is_marker_waiting || u64::from(end + SLACK_BYTES) > len =>
            {
                return self.roll(now);
            }
            Spare::Ready(..) | Spare::Preparing(_) => return,
            Spare::None => {}
        }
        // On a full disk, acks and deletes continue in small segments. A checkpoint frees each one, so there is no
        // limit to them.
        space.is_reclaiming |= space.is_disk_full()
            && u64::from(end + SLACK_BYTES / 2) > len
            && now >= space.reclaim_at
            && files.log.has_staged();
        let is_wanted = space.needed_bytes > 0 || u64::from(end) > len / 2 && files.log.has_staged();
        let purpose = match (space.is_reclaiming, space.is_marker_waiting) {
            (true, _) => Purpose::Removals,
            (_, true) => Purpose::Markers,
            _ if is_wanted && space.standing_refusal(now).is_none() => Purpose::Messages,
            _ => return,
        };
        let (file, seed) = (FileId { folder: files.folder, segment: SegmentId::log(space.take_number()) }, files.seed);
        let needed_bytes = space.needed_bytes.max(SEGMENT_BYTES_MIN).next_multiple_of(4096);
        space.spare = Spare::Preparing(purpose);
        let order = SegmentSize { wanted_bytes: self.wanted_bytes(now), needed_bytes, purpose };
        let job = move |disk: &dyn crate::store::Disk| JobResult::Prepared(segment::prepare(disk, file, seed, order));
        self.requests.push(Request::Job(Box::new(job)));
    }

    pub(in crate::store) fn handle_prepared(&mut self, now: SteadyTime, result: io::Result<Prepared>) {
        let Medium::Files(files) = &mut self.medium else { return };
        let (was_disk_full, space) = (files.space.is_disk_full(), &mut files.space);
        let was_for_markers = space.spare == Spare::Preparing(Purpose::Markers);
        space.are_markers_refused = was_for_markers && result.is_err();
        match result {
            Ok(spare) => {
                space.spare = Spare::Ready(spare);
                // A stream that went idle while the spare was being created would not be reviewed again otherwise.
                files.maintenance.review_by(now + FILL_TIME);
                if spare.purpose != Purpose::Messages {
                    space.note_refusal(now, &io::Error::from_raw_os_error(libc::ENOSPC));
                } else if !files.log.is_stuck() {
                    space.refusal = None;
                }
            }
            Err(error) => {
                if std::mem::take(&mut space.is_reclaiming) {
                    space.reclaim_at = now + 10 * REFUSAL_LASTS;
                }
                (space.spare, space.needed_bytes, space.is_marker_waiting) = (Spare::None, 0, false);
                space.note_refusal(now, &error);
                files.maintenance.review_soon();
            }
        }
        self.follow_space(now, was_disk_full);
    }

    pub(in crate::store) fn poll_space_request(&mut self) -> Option<SpaceRequest> {
        let held_bytes = self.checkpoint_bytes();
        self.files_mut()?.space.checkpoint_room.poll_space_request(held_bytes)
    }

    pub(in crate::store) fn reserve_for_checkpoint(&mut self) {
        if let (Some(request), Some(&Files { folder, .. })) = (self.poll_space_request(), self.files()) {
            let job = move |disk: &dyn crate::store::Disk| {
                JobResult::Reserved(reserve::cover_checkpoint(disk, folder, request))
            };
            self.requests.push(Request::Job(Box::new(job)));
        }
    }

    pub(in crate::store) fn handle_reserved(&mut self, now: SteadyTime, result: io::Result<SpaceGrant>) {
        let Medium::Files(files) = &mut self.medium else { return };
        let (was_disk_full, space) = (files.space.is_disk_full(), &mut files.space);
        let covered_bytes = result.and_then(|grant| {
            space.is_margin_spent = grant.is_margin_spent;
            space.pack_bytes_max = grant.pack_bytes_max;
            space.pressure.follow(grant.refusals);
            grant.covered_bytes
        });
        if covered_bytes.is_err() {
            files.maintenance.review_soon();
        }
        space.checkpoint_room.handle_answer(now, covered_bytes);
        self.follow_space(now, was_disk_full);
    }

    /// Logs when the disk starts or stops refusing space. On a full disk it also starts maintenance at once, so that a
    /// waiting publish finds it under way.
    fn follow_space(&mut self, now: SteadyTime, was_disk_full: bool) {
        let Some(Files { space, folder, .. }) = self.files() else { return };
        match space.refusal.as_ref().or(space.checkpoint_room.refusal()) {
            Some(refusal) if !was_disk_full => {
                warn!("Cannot extend {}, so publishes may be refused: {}", folder.path().display(), refusal.cause());
            }
            None if was_disk_full => info!("{} has space again", folder.path().display()),
            _ => {}
        }
        if space.is_disk_full() {
            self.maintain(now);
        }
    }
}
