//! Makes sure that space can always be freed. The disk space that checkpoints, compaction, deletes and acks need is set
//! aside before messages get any.
//!
//! Other programs ignore this accounting, so a ballast file occupies the most important part: the room for checkpoints
//! and for the records of deletes. Work that finds the disk full shrinks the ballast by what it needs. Everything here
//! blocks, so only jobs call it.

mod ballast;
mod ledger;

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, RwLock};

pub use self::ballast::sync as sync_ballast;
use self::ledger::{Ledger, Lengths};
use super::CHECKPOINT;
use super::checkpoint_file::file_bytes_max;
use crate::store::disk::{self, Disk, Folder};
use crate::store::disk::{SEGMENT_BYTES_MAX, SEGMENT_BYTES_MIN};

/// The least and the most that the ballast holds for deletes and acks.
const REMOVAL_BYTES: (u64, u64) = (192 << 10, 1 << 20);
/// The ballast follows the growth of checkpoints in steps, so that not every new stream extends it.
const GROWTH_STEP_BYTES: u64 = 256 << 10;
/// The ballast gives up this much more than a write's length, for the filesystem's metadata.
const OVERHEAD_BYTES: u64 = 16 << 10;

/// Accounts for the space that is set aside on one disk. Each [`Disk`] has one.
#[derive(Default)]
pub struct Reserve {
    state: Mutex<State>,
    /// Checkpoints normally share this lock. One that finds the disk full takes it exclusively, since the ballast has
    /// room for only one at a time.
    checkpoints: RwLock<()>,
    refusals: Refusals,
}

#[derive(Default)]
struct State {
    ledger: Ledger,
    /// The space claimed for files that are being created.
    claimed_bytes: u64,
}

/// Counts how often any stream on a disk has been refused space. A shard may read it, since it takes no lock.
#[derive(Clone, Default)]
pub struct Refusals(Arc<AtomicU64>);

impl Refusals {
    pub fn count(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// A disk's space at one moment. It holds the reserve's lock, so nothing is claimed or released while it exists.
struct Budget<'a> {
    disk: &'a dyn Disk,
    state: MutexGuard<'a, State>,
    total_bytes: u64,
    free_bytes: u64,
    ballast_bytes: u64,
    file_bytes_max: u64,
}

fn lock(disk: &dyn Disk) -> MutexGuard<'_, State> {
    disk.reserve().state.lock().expect("a panic aborts")
}

impl<'a> Budget<'a> {
    fn of(disk: &'a dyn Disk) -> io::Result<Self> {
        let state = lock(disk);
        let disk::Space { total_bytes, free_bytes } = disk.space()?;
        let (ballast_bytes, file_bytes_max) = (ballast::len(disk)?, disk.file_bytes_max());
        Ok(Self { disk, state, total_bytes, free_bytes, ballast_bytes, file_bytes_max })
    }

    fn removal_bytes(&self) -> u64 {
        (self.total_bytes / 16).clamp(REMOVAL_BYTES.0, REMOVAL_BYTES.1)
    }

    /// Space that messages may not take. Half is for compaction's copy of a segment, and half for consumers' progress.
    fn margin_bytes(&self) -> u64 {
        (self.total_bytes / 16).min(2 * u64::from(SEGMENT_BYTES_MAX))
    }

    fn segment_bytes_max(&self) -> u32 {
        (self.margin_bytes().min(self.file_bytes_max) / 2).max(SEGMENT_BYTES_MIN.into()) as u32
    }

    /// The free space that nobody has claimed, counting the ballast as free.
    fn unclaimed_bytes(&self) -> u64 {
        self.free_bytes.saturating_add(self.ballast_bytes).saturating_sub(self.state.claimed_bytes)
    }

    /// The space left after the checkpoints' room and `kept_bytes`, or `None` if those do not fit.
    fn beyond(&self, kept_bytes: u64) -> Option<u64> {
        self.unclaimed_bytes().checked_sub(self.state.ledger.needed_bytes() + kept_bytes)
    }

    fn for_messages(&self) -> Option<u64> {
        self.beyond(self.removal_bytes() + self.margin_bytes())
    }

    fn ballast_bytes_wanted(&self) -> u64 {
        let (needed_bytes, largest_bytes) = (self.state.ledger.needed_bytes(), self.state.ledger.largest_bytes());
        // A checkpoint's growth is permanent, and the next checkpoint must still fit after it.
        let growth_bytes = (needed_bytes - largest_bytes) / GROWTH_STEP_BYTES * GROWTH_STEP_BYTES;
        (self.removal_bytes() + largest_bytes + growth_bytes).min(self.file_bytes_max)
    }

    /// Resizes the ballast to what is wanted. Call it only while there is space for messages.
    fn fit_ballast(&self) -> io::Result<()> {
        let wanted_bytes = self.ballast_bytes_wanted();
        if self.ballast_bytes > wanted_bytes {
            ballast::shrink(self.disk, wanted_bytes);
        }
        if self.ballast_bytes < wanted_bytes { ballast::grow(self.disk, wanted_bytes) } else { Ok(()) }
    }

    fn claim(mut self, bytes: u64) -> SpaceClaim<'a> {
        self.state.claimed_bytes += bytes;
        SpaceClaim { disk: self.disk, bytes }
    }

    /// Returns a disk-full error, and counts the refusal so that other streams give back the space that they can spare.
    fn refuse(&self) -> io::Error {
        self.disk.reserve().refusals.0.fetch_add(1, Ordering::Relaxed);
        io::Error::from_raw_os_error(libc::ENOSPC)
    }
}

/// Holds space for a file that is being created. Drop it once the file occupies the space, or is gone.
pub struct SpaceClaim<'a> {
    disk: &'a dyn Disk,
    bytes: u64,
}

impl SpaceClaim<'_> {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for SpaceClaim<'_> {
    fn drop(&mut self) {
        lock(self.disk).claimed_bytes -= self.bytes;
    }
}

/// Claims a segment for messages. It gets at least `needed_bytes`, and up to `wanted_bytes` if that leaves other
/// streams their share.
pub fn claim_for_messages(disk: &dyn Disk, wanted_bytes: u32, needed_bytes: u32) -> io::Result<SpaceClaim<'_>> {
    let (budget, needed_bytes) = (Budget::of(disk)?, u64::from(needed_bytes));
    if needed_bytes > disk::log_bytes_max(disk) {
        return Err(io::Error::from_raw_os_error(libc::EFBIG));
    }
    let usable_bytes = budget.for_messages().filter(|&bytes| bytes >= needed_bytes).ok_or_else(|| budget.refuse())?;
    budget.fit_ballast()?;
    let share_bytes = (usable_bytes / 8).min(wanted_bytes.min(budget.segment_bytes_max()).into());
    Ok(budget.claim(share_bytes.max(needed_bytes)))
}

/// Claims more space for a journal. No stream needs it, so a refusal asks nobody to give any back.
pub fn claim_for_journal(disk: &dyn Disk, bytes: u32) -> io::Result<SpaceClaim<'_>> {
    let budget = Budget::of(disk)?;
    budget.for_messages().filter(|&usable| usable / 2 >= bytes.into()).ok_or(io::ErrorKind::StorageFull)?;
    Ok(budget.claim(bytes.into()))
}

/// Claims a segment for the markers that replace expired messages. Markers may use all but the room for checkpoints and
/// deletes.
pub fn claim_for_markers(disk: &dyn Disk, bytes: u32) -> io::Result<SpaceClaim<'_>> {
    let budget = Budget::of(disk)?;
    budget.beyond(budget.removal_bytes() / 2 + u64::from(bytes)).ok_or_else(|| budget.refuse())?;
    Ok(budget.claim(bytes.into()))
}

/// Claims space for a pack. The segments that it replaces are deleted only after a checkpoint, so there must be room
/// for that too.
pub fn claim_for_pack(disk: &dyn Disk, folder: Folder, bytes: u64) -> io::Result<SpaceClaim<'_>> {
    let budget = Budget::of(disk)?;
    let checkpoint_bytes = budget.state.ledger.get(folder).unwrap_or_default().next_bytes;
    if budget.unclaimed_bytes() < bytes.saturating_add(checkpoint_bytes) {
        return Err(io::Error::from_raw_os_error(libc::ENOSPC));
    }
    Ok(budget.claim(bytes))
}

/// Asks for room for the data of a stream's next checkpoint.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SpaceRequest {
    /// The checkpoint's size if it were written now. That much is set aside whether or not it fits.
    pub held_bytes: u64,
    pub needed_bytes: u64,
    /// Extra room that the stream would like, so that it has to ask less often.
    pub headroom_bytes: u64,
}

/// The answer to a [`SpaceRequest`].
pub struct SpaceGrant {
    /// How much checkpoint data there is room for. After an error, the previous grant still holds.
    pub covered_bytes: io::Result<u64>,
    /// The part of the margin that is for consumers' progress is used up, by that progress or by another program.
    pub is_margin_spent: bool,
    /// Compaction is sure of room for a pack of this size.
    pub pack_bytes_max: u64,
    pub refusals: Refusals,
}

/// Sets aside the room for a stream's next checkpoint.
pub fn cover_checkpoint(disk: &dyn Disk, folder: Folder, request: SpaceRequest) -> io::Result<SpaceGrant> {
    let mut budget = Budget::of(disk)?;
    let before = match budget.state.ledger.get(folder) {
        Some(lengths) => lengths,
        None => Lengths { current_bytes: checkpoint_len(disk, folder)?, next_bytes: 0 },
    };
    let covered_bytes = cover(&mut budget, folder, before, request);
    if covered_bytes.is_err() {
        let next_bytes = before.next_bytes.max(file_bytes_max(request.held_bytes));
        budget.state.ledger.set(folder, Lengths { next_bytes, ..before });
    }
    Ok(SpaceGrant {
        covered_bytes,
        is_margin_spent: budget.beyond((budget.removal_bytes() + budget.margin_bytes()) / 2).is_none(),
        pack_bytes_max: budget.segment_bytes_max().into(),
        refusals: disk.reserve().refusals.clone(),
    })
}

fn checkpoint_len(disk: &dyn Disk, folder: Folder) -> io::Result<u64> {
    match disk.open(&folder.path().join(CHECKPOINT)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
        file => file?.len(),
    }
}

fn cover(budget: &mut Budget<'_>, folder: Folder, before: Lengths, request: SpaceRequest) -> io::Result<u64> {
    let mut headroom_bytes = request.headroom_bytes.min(budget.for_messages().unwrap_or(0) / 8);
    loop {
        let covered_bytes = request.needed_bytes + headroom_bytes;
        let next_bytes = file_bytes_max(covered_bytes);
        budget.state.ledger.set(folder, Lengths { next_bytes, ..before });
        let is_too_large = next_bytes > budget.file_bytes_max;
        if !is_too_large && budget.for_messages().is_some() {
            // After a start, the ballast may include room for streams that have yet to ask. Keep it on a tight disk,
            // where it might not be regained.
            let is_kept = budget.ballast_bytes > budget.ballast_bytes_wanted().max(budget.free_bytes);
            return if is_kept { Ok(covered_bytes) } else { budget.fit_ballast().map(|()| covered_bytes) };
        } else if !is_too_large && next_bytes <= before.next_bytes {
            return Ok(covered_bytes);
        } else if headroom_bytes == 0 {
            return Err(if is_too_large { io::Error::from_raw_os_error(libc::EFBIG) } else { budget.refuse() });
        }
        headroom_bytes /= 2;
    }
}

/// Releases the room of a stream whose files are gone.
pub fn forget(disk: &dyn Disk, folder: Folder) {
    lock(disk).ledger.remove(folder);
}

/// Writes a checkpoint in the room that was set aside for it. `write` returns the length of its file.
pub fn write_checkpoint(disk: &dyn Disk, folder: Folder, write: impl Fn() -> io::Result<u64>) -> io::Result<()> {
    let checkpoints = &disk.reserve().checkpoints;
    let shared = checkpoints.read().expect("a panic aborts");
    let mut written = write();
    drop(shared);
    if written.as_ref().is_err_and(disk::is_full) {
        let _alone = checkpoints.write().expect("a panic aborts");
        let next_bytes = lock(disk).ledger.get(folder).unwrap_or_default().next_bytes;
        written = retry_on_ballast(disk, next_bytes, write);
    }
    let (current_bytes, ledger) = (written?, &mut lock(disk).ledger);
    let before = ledger.get(folder).unwrap_or_default();
    ledger.set(folder, Lengths { current_bytes, ..before });
    Ok(())
}

/// Grows the ballast back as far as there is room, before another program takes the space.
pub fn refill(disk: &dyn Disk) {
    if let Ok(_alone) = disk.reserve().checkpoints.try_write()
        && let Ok(budget) = Budget::of(disk)
        && let len = budget.ballast_bytes_wanted().min(budget.unclaimed_bytes())
        && len > budget.ballast_bytes
    {
        _ = ballast::grow(disk, len);
    }
}

/// Shrinks the ballast enough to make room for a write of `bytes`.
pub fn release(disk: &dyn Disk, bytes: u64) {
    let _state = lock(disk);
    if let Ok(len @ 1..) = ballast::len(disk) {
        ballast::shrink(disk, len.saturating_sub(bytes.saturating_add(OVERHEAD_BYTES)));
    }
}

/// Runs `work`, which writes about `bytes`. If the disk is full, releases space from the ballast and runs it again.
pub fn with_ballast<T>(disk: &dyn Disk, bytes: u64, work: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match work() {
        Err(error) if disk::is_full(&error) => retry_on_ballast(disk, bytes, work),
        done => done,
    }
}

fn retry_on_ballast<T>(disk: &dyn Disk, bytes: u64, work: impl Fn() -> io::Result<T>) -> io::Result<T> {
    release(disk, bytes);
    match work() {
        Err(error) if disk::is_full(&error) => {
            release(disk, u64::MAX);
            work().inspect_err(|_| refill(disk))
        }
        done => done,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::disk::{Image, SimDisk};

    const MIB: u64 = 1 << 20;

    fn disk_of(total_bytes: u64) -> SimDisk {
        SimDisk::new(Image::of_size(total_bytes as usize), 0)
    }

    fn ask(disk: &SimDisk, folder: u64, needed_bytes: u64) -> io::Result<u64> {
        let request = SpaceRequest { held_bytes: 0, needed_bytes, headroom_bytes: 0 };
        cover_checkpoint(disk, Folder(folder), request)?.covered_bytes
    }

    fn write(disk: &SimDisk, name: &str, len: u64) -> io::Result<u64> {
        let written = disk.create(name.as_ref()).and_then(|file| file.allocate(len));
        written.map(|()| len).inspect_err(|_| _ = disk.remove(name.as_ref()))
    }

    #[test]
    fn once_messages_have_taken_all_they_can_a_pack_and_every_checkpoint_still_fit() {
        let disk = disk_of(32 * MIB);
        (1..=3).for_each(|folder| assert_eq!(ask(&disk, folder, 2 * MIB).unwrap(), 2 * MIB));
        let mut segments = 0;
        while let Ok(claim) = claim_for_messages(&disk, u32::MAX, SEGMENT_BYTES_MIN) {
            assert!(claim.bytes() <= MIB);
            segments += 1;
            write(&disk, &segments.to_string(), claim.bytes()).unwrap();
        }
        assert!(segments > 10 && ask(&disk, 1, 3 * MIB).is_err() && disk.reserve().refusals.count() == 2);
        let claim = claim_for_pack(&disk, Folder(1), MIB).unwrap();
        write(&disk, "pack", claim.bytes()).unwrap();
        drop(claim);
        for folder in [1, 2, 3, 1] {
            write_checkpoint(&disk, Folder(folder), || write(&disk, "draft", file_bytes_max(2 * MIB))).unwrap();
            disk.rename("draft".as_ref(), format!("checkpoint {folder}").as_ref()).unwrap();
        }
    }

    #[test]
    fn the_first_stream_to_ask_after_a_start_on_a_full_disk_leaves_the_ballast_to_the_others() {
        let disk = disk_of(32 * MIB);
        ballast::grow(&disk, 8 * MIB).unwrap();
        disk.device().now.fill(0);
        ask(&disk, 1, 100).unwrap();
        assert_eq!(ballast::len(&disk).unwrap(), 8 * MIB);
    }

    #[test]
    fn another_program_gets_neither_the_room_for_a_checkpoint_nor_more_of_it_than_was_drawn() {
        let disk = disk_of(32 * MIB);
        ask(&disk, 1, 4 * MIB).unwrap();
        for name in ["first", "second", "third"] {
            disk.device().now.fill(0);
            with_ballast(&disk, 64 << 10, || write(&disk, name, 64 << 10)).unwrap();
        }
        disk.device().now.fill(0);
        write_checkpoint(&disk, Folder(1), || write(&disk, "draft", file_bytes_max(4 * MIB))).unwrap();
    }

    #[test]
    fn a_checkpoint_that_has_grown_leaves_room_for_the_next_although_another_program_takes_the_rest() {
        let disk = disk_of(32 * MIB);
        ask(&disk, 1, 4 * MIB).unwrap();
        for _ in 0..3 {
            disk.device().now.fill(0);
            write_checkpoint(&disk, Folder(1), || write(&disk, "draft", 4 * MIB)).unwrap();
            disk.rename("draft".as_ref(), "checkpoint".as_ref()).unwrap();
            disk.sync_dir("".as_ref()).unwrap();
            refill(&disk);
        }
    }

    #[test]
    fn a_power_cut_does_not_take_the_ballast_back() {
        let assert_is_kept = |disk: &SimDisk| {
            for seed in 0..20 {
                let mut image = disk.device().now.clone();
                image.cut_power(&mut fastrand::Rng::with_seed(seed));
                assert_eq!(ballast::len(&SimDisk::new(image, 0)).unwrap(), ballast::len(disk).unwrap());
            }
        };
        for operation in 0..4 {
            let disk = disk_of(32 * MIB);
            crate::store::open_root(&disk).unwrap();
            disk.device().crash_in = Some(operation);
            ask(&disk, 1, 100).unwrap();
            assert_is_kept(&disk);
            let killed = SimDisk::new(disk.device().crashed.take().unwrap(), 0);
            crate::store::open_root(&killed).unwrap();
            assert_is_kept(&killed);
        }
    }

    #[test]
    fn the_ballast_shrinks_with_the_largest_checkpoint() {
        let disk = disk_of(32 * MIB);
        ask(&disk, 1, 4 * MIB).unwrap();
        assert!(ballast::len(&disk).unwrap() > 2 * file_bytes_max(4 * MIB));
        forget(&disk, Folder(1));
        ask(&disk, 2, 100).unwrap();
        assert_eq!(ballast::len(&disk).unwrap(), MIB + 8192);
    }
}
