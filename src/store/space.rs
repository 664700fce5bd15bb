//! Keeps allocated space ahead of the log. A message is admitted only against space that is already there, so a full
//! disk refuses it and never fails its write.
//!
//! Segments are sized by the stream's rate and size: a thousand quiet streams take little, and a busy one rolls rarely.

use std::io;

use tracing::{info, warn};

use super::catalog::Segment;
use super::disk::{FileId, Request, SegmentId};
use super::files::Files;
use super::record::MESSAGE_OVERHEAD_BYTES;
use super::segment::{self, Order, Prepared, SEGMENT_BYTES_MAX, SEGMENT_BYTES_MIN, SEGMENT_HEADER_BYTES};
use super::upkeep::Done;
use super::{MILLISECOND, Medium, Nanos, Store, Wait};

/// The end of a segment takes no message, so that there is room to record deletes and acks.
const SLACK_BYTES: u32 = 16 << 10;
/// What a group's messages may take. It keeps offsets far from what a checkpoint refuses.
const GROUP_BYTES_MAX: usize = 256 << 20;
/// More than an entry in an index usually takes.
const INDEX_ENTRY_BYTES: usize = 16;
/// After the disk has refused space, publishes are refused for this long without asking it again.
const REFUSAL_LASTS: Nanos = 100 * MILLISECOND;
/// A segment should take about this long to fill.
const FILL_TIME: Nanos = 2000 * MILLISECOND;
const GROWTH_MAX: u64 = 8;
/// What a quiet stream may keep allocated beyond its needs.
const IDLE_WASTE_BYTES_MAX: u64 = 1 << 20;
/// A compressed stream keeps its plain end smaller by this factor, or that would be most of what it takes.
const COMPRESSED_SCALE: u64 = 8;

#[derive(Clone, Copy, PartialEq)]
enum Spare {
    None,
    Preparing,
    Ready(Prepared),
}

pub struct Space {
    pub next_number: u64,
    spare: Spare,
    /// The size of segment that a waiting message needs.
    needed_bytes: u32,
    rolled_at: Nanos,
    /// The active segment is mostly waste or is worth compressing, and should be sealed so that it can go.
    is_reclaiming: bool,
    /// The active segment takes no messages.
    is_on_reserve: bool,
    /// The last attempt at reclaiming failed, and the next is not before this.
    reclaim_at: Nanos,
    /// Why the disk last gave no space, and when; until it gives some.
    refusal: Option<(Nanos, String)>,
}

impl Space {
    pub fn new(next_number: u64) -> Self {
        Self {
            next_number,
            spare: Spare::None,
            needed_bytes: 0,
            rolled_at: 0,
            is_reclaiming: false,
            is_on_reserve: false,
            reclaim_at: 0,
            refusal: None,
        }
    }

    pub fn take_number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number - 1
    }

    pub fn note_refusal(&mut self, now: Nanos, error: &io::Error) {
        self.refusal = Some((now, error.to_string()));
    }

    pub fn is_cramped(&self) -> bool {
        self.refusal.is_some()
    }

    /// Files have been removed, so the disk is worth asking again.
    pub fn note_freed(&mut self) {
        self.refusal.iter_mut().for_each(|(at, _)| *at = 0);
    }

    fn fresh_refusal(&self, now: Nanos) -> Option<&str> {
        self.refusal.as_ref().filter(|(at, _)| now < at + REFUSAL_LASTS).map(|(_, cause)| cause.as_str())
    }
}

impl Files {
    fn scale(&self) -> u64 {
        if self.compresses { COMPRESSED_SCALE } else { 1 }
    }
}

impl Store {
    /// Makes room for a message with this much content. The inner error says why the disk has none.
    #[inline]
    pub fn admit(&mut self, now: Nanos, content_len: usize) -> Result<Result<(), String>, Wait> {
        let Medium::Files(files) = &self.medium else { return Ok(Ok(())) };
        let len = (MESSAGE_OVERHEAD_BYTES + content_len) as u32 + SLACK_BYTES;
        if u64::from(files.log.end() + len) <= self.catalog.active().file_bytes
            && !files.log.is_stuck()
            && !files.space.is_on_reserve
        {
            return Ok(Ok(()));
        }
        self.make_room(now, SEGMENT_HEADER_BYTES + len)
    }

    /// Makes room in one segment for `count` messages whose content comes to `content_len` in all, and for their indexes.
    #[inline]
    pub fn admit_group(&mut self, now: Nanos, count: usize, content_len: usize) -> Result<Result<(), String>, Wait> {
        let len = count.saturating_sub(1).saturating_mul(MESSAGE_OVERHEAD_BYTES + INDEX_ENTRY_BYTES);
        match len.saturating_add(content_len) {
            len @ ..=GROUP_BYTES_MAX => self.admit(now, len),
            _ => Ok(Err(format!("more than {} MiB cannot be stored at once", GROUP_BYTES_MAX >> 20))),
        }
    }

    #[cold]
    fn make_room(&mut self, now: Nanos, needed_bytes: u32) -> Result<Result<(), String>, Wait> {
        let Medium::Files(files) = &mut self.medium else { return Ok(Ok(())) };
        // A group was admitted as a whole, and what it adds to that goes into the slack or extends the file.
        if files.log.is_in_group() {
            return Ok(Ok(()));
        }
        let space = &mut files.space;
        if let Some((_, cause)) = space.refusal.as_ref().filter(|_| files.log.is_stuck()) {
            return Ok(Err(cause.clone()));
        }
        if matches!(space.spare, Spare::Ready(spare) if spare.len >= needed_bytes && !spare.is_from_reserve) {
            self.roll(now);
            return Ok(Ok(()));
        }
        if let Some(cause) = space.fresh_refusal(now) {
            return Ok(Err(cause.into()));
        }
        space.needed_bytes = needed_bytes;
        Err(Wait)
    }

    fn roll(&mut self, now: Nanos) {
        let Medium::Files(files) = &mut self.medium else { return };
        let Spare::Ready(Prepared { id, len, is_from_reserve }) =
            std::mem::replace(&mut files.space.spare, Spare::None)
        else {
            panic!("no spare is ready")
        };
        files.log.successor = id.number;
        self.close_block();
        self.commit(now, true);
        let Medium::Files(files) = &mut self.medium else { return };
        let space = &mut files.space;
        space.is_on_reserve = is_from_reserve;
        (space.rolled_at, space.needed_bytes, space.is_reclaiming) = (now, 0, false);
        let sealed = self.catalog.active_mut();
        sealed.file_bytes = sealed.file_bytes.max(files.log.end().into());
        files.upkeep.note_sealed(files.log.end());
        files.log.roll(id);
        self.catalog.start_segment(Segment::new(id, self.totals.last_seq.next(), len.into()));
    }

    fn wanted_bytes(&self, now: Nanos) -> u32 {
        let Medium::Files(files) = &self.medium else { return 0 };
        let (used, elapsed) = (u64::from(files.log.end()), (now - files.space.rolled_at).max(1) as u64);
        let by_rate = (used * FILL_TIME as u64 / elapsed).min(self.catalog.active().file_bytes * GROWTH_MAX);
        let wanted = by_rate
            .max(self.totals.bytes / 4 / files.scale())
            .clamp(SEGMENT_BYTES_MIN.into(), SEGMENT_BYTES_MAX.into());
        (wanted as u32).next_power_of_two()
    }

    /// Gives up allocated space that a stream which has gone quiet, or whose disk is full, has no use for.
    pub(super) fn reclaim_space(&mut self, now: Nanos) {
        let Medium::Files(files) = &mut self.medium else { return };
        let allowed = IDLE_WASTE_BYTES_MAX.max(self.totals.bytes / 2) / files.scale();
        let (space, active) = (&mut files.space, self.catalog.active());
        if let Spare::Ready(Prepared { id, len, .. }) = space.spare
            && u64::from(len) > allowed
            && !space.is_reclaiming
        {
            files.upkeep.retire(Segment::new(id, active.first_seq, len.into()));
            // A message that asked for it and was refused since must not have it made again. One that waits asks anew.
            (space.spare, space.needed_bytes) = (Spare::None, 0);
        }
        let removed_bytes = u64::from(files.log.end()).saturating_sub(active.live_bytes);
        let is_wasteful = if space.is_cramped() {
            !space.is_on_reserve && removed_bytes > active.live_bytes.max((SEGMENT_BYTES_MIN / 2).into())
        } else {
            active.file_bytes.saturating_sub(active.live_bytes) > allowed.max(active.live_bytes)
                || files.compresses && active.live_bytes > allowed / 2
        };
        if is_wasteful && now < space.reclaim_at {
            files.upkeep.review_by(space.reclaim_at);
        } else if is_wasteful && !space.is_reclaiming {
            (space.is_reclaiming, space.rolled_at) = (true, now - 100 * FILL_TIME);
            space.note_freed();
        }
    }

    pub(super) fn provide_space(&mut self, now: Nanos) {
        let Medium::Files(files) = &mut self.medium else { return };
        let (space, end, len) = (&mut files.space, files.log.end(), self.catalog.active().file_bytes);
        match space.spare {
            Spare::Ready(spare) if spare.is_from_reserve => return self.roll(now),
            Spare::Ready(spare) if spare.len < space.needed_bytes => {
                files.upkeep.retire(Segment::new(spare.id, self.totals.last_seq, spare.len.into()));
                space.spare = Spare::None;
            }
            Spare::Ready(..) if space.is_reclaiming || u64::from(end + SLACK_BYTES) > len => return self.roll(now),
            Spare::Ready(..) | Spare::Preparing => return,
            Spare::None => {}
        }
        // Acks and deletes go on in small segments, each freed by a checkpoint, so a full disk takes any number of them.
        if space.is_cramped()
            && u64::from(end + SLACK_BYTES / 2) > len
            && now >= space.reclaim_at
            && !space.is_reclaiming
        {
            space.is_reclaiming = true;
            space.note_freed();
        }
        let is_needed = space.needed_bytes > 0 || space.is_reclaiming;
        if (is_needed || u64::from(end) > len / 2 && files.log.has_staged()) && space.fresh_refusal(now).is_none() {
            let file = FileId { folder: files.folder, segment: SegmentId::log(space.take_number()) };
            let (seed, is_for_reclaiming) = (files.seed, space.is_reclaiming);
            let needed_bytes = space.needed_bytes.max(SEGMENT_BYTES_MIN).next_multiple_of(4096);
            space.spare = Spare::Preparing;
            let order = Order { wanted_bytes: self.wanted_bytes(now), needed_bytes, is_for_reclaiming };
            let job = move |disk: &dyn super::Disk| Done::Prepared(segment::prepare(disk, file, seed, order));
            self.requests.push(Request::Job(Box::new(job)));
        }
    }

    pub(super) fn handle_prepared(&mut self, now: Nanos, result: io::Result<Prepared>) {
        let Medium::Files(files) = &mut self.medium else { return };
        let (space, path) = (&mut files.space, files.folder.path());
        match result {
            Ok(spare) => {
                space.spare = Spare::Ready(spare);
                // A stream that went idle while it was being made has no other review coming.
                files.upkeep.review_by(now + FILL_TIME);
                if spare.is_from_reserve {
                    space.note_refusal(now, &io::Error::from_raw_os_error(libc::ENOSPC));
                } else if space.refusal.take_if(|_| !files.log.is_stuck()).is_some() {
                    info!("{} has space again", path.display());
                }
            }
            Err(error) => {
                if !space.is_cramped() {
                    warn!("Cannot extend {}, so publishes will be refused: {error}", path.display());
                }
                if std::mem::take(&mut space.is_reclaiming) {
                    space.reclaim_at = now + 10 * REFUSAL_LASTS;
                }
                (space.spare, space.needed_bytes) = (Spare::None, 0);
                space.note_refusal(now, &error);
                files.upkeep.review_soon();
            }
        }
    }
}
