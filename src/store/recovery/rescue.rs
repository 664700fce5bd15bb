//! Makes the end of a segment durable, so that a kill meanwhile loses nothing that the kernel's cache showed.
//!
//! A log that is synced by a timer acknowledges what only the cache has. If a sync then fails, the kernel keeps those
//! pages but never writes them, and [`make_durable`] can find them only by dropping them. So they first go to a
//! **rescue file**, from which the next start finishes the work.
//!
//! That file is never synced, since a power cut may take such bytes anyway. A disk with no room for it goes without.

use std::io;
use std::path::PathBuf;

use crc32c::crc32c_append;

use super::durable::make_durable;
use super::overlay::Patch;
use crate::store::disk::{self, Disk, FileId, SegmentId, read_around_damage, reserve};

/// The checksum, and the offset in the segment.
const HEADER_BYTES: usize = 8;
const SUFFIX: &str = ".rescue.tmp";

fn path_of(id: FileId) -> PathBuf {
    id.folder.path().join(id.segment.name() + SUFFIX)
}

/// The segment whose rescue file has this name.
pub fn segment_named(name: &str) -> Option<SegmentId> {
    SegmentId::from_name(name.strip_suffix(SUFFIX)?)
}

fn header(offset: u32, bytes: &[u8]) -> [u8; HEADER_BYTES] {
    (u64::from(offset) << 32 | u64::from(crc32c_append(offset, bytes))).to_le_bytes()
}

/// Makes `cached` durable, which the segment showed from `start` on. Those from `unsynced_from` on may be nowhere else.
pub fn make_cached_durable(
    disk: &dyn Disk,
    id: FileId,
    start: u32,
    cached: &[u8],
    unsynced_from: Option<u32>,
) -> io::Result<()> {
    let file = disk.open(&id.path())?;
    let Some(offset) = unsynced_from else { return make_durable(disk, &*file, &[(start, cached)]) };
    save(disk, id, offset, &cached[(offset - start) as usize..])?;
    match make_durable(disk, &*file, &[(start, cached)]) {
        Err(error) if !disk::is_full_or_too_large(&error) => Err(error),
        made => disk::remove_if_there(disk, &path_of(id)).and(made),
    }
}

fn save(disk: &dyn Disk, id: FileId, offset: u32, bytes: &[u8]) -> io::Result<()> {
    let saved = reserve::with_ballast(disk, (HEADER_BYTES + bytes.len()) as u64, || {
        let file = disk.create(&path_of(id))?;
        let written = file.write(0, &header(offset, bytes)).and_then(|()| file.write(HEADER_BYTES as u64, bytes));
        written.inspect_err(|_| _ = disk.remove(&path_of(id)))
    });
    match saved {
        // A stream that has no directory yet has nothing in the cache.
        Err(error) if disk::is_full_or_too_large(&error) || error.kind() == io::ErrorKind::NotFound => Ok(()),
        saved => saved,
    }
}

/// Puts back what an interrupted start had saved of a segment, if anything. Sync the directory before the log goes on.
pub fn finish(disk: &dyn Disk, id: FileId) -> io::Result<()> {
    match restore(disk, id) {
        Err(error) if !disk::is_full_or_too_large(&error) && error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => disk::remove_if_there(disk, &path_of(id)),
    }
}

fn restore(disk: &dyn Disk, id: FileId) -> io::Result<()> {
    let Some(Patch { offset, bytes, .. }) = read(disk, id)? else { return Ok(()) };
    make_durable(disk, &*disk.open(&id.path())?, &[(offset, &bytes)])
}

/// What a segment's rescue file would put back, if it is intact and still applies.
pub fn read(disk: &dyn Disk, id: FileId) -> io::Result<Option<Patch>> {
    let rescue = disk.open(&path_of(id))?;
    let saved = read_around_damage(&*rescue, 0, rescue.len()?.min(super::FILE_BYTES_MAX) as usize)?;
    let Some((found, bytes)) = saved.split_first_chunk() else { return Ok(None) };
    let offset = (u64::from_le_bytes(*found) >> 32) as u32;
    if *found != header(offset, bytes) || u64::from(offset) + bytes.len() as u64 > super::FILE_BYTES_MAX {
        return Ok(None);
    }
    let held = read_around_damage(&*disk.open(&id.path())?, offset.into(), bytes.len())?;
    // A lost sector is blank or unreadable. Anything else means that a broker which ignores this file has served since.
    let applies = held.iter().zip(bytes).all(|(held, saved)| held == saved || matches!(held, 0 | 0xff));
    Ok(applies.then(|| Patch { file: id, offset, bytes: bytes.into() }))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::base::time::{Nanos, SteadyTime};
    use crate::sim::disk::{Image, SimDisk};
    use crate::store::fuzz::Recovered;
    use crate::store::journal::format::Entry;
    use crate::store::journal::redo;
    use crate::store::{Content, Durability, Folder, Store, Unreplayed, open_root, recover};

    const FILE: FileId = FileId { folder: Folder(0), segment: SegmentId::log(1) };
    const MESSAGES: u64 = 3;

    /// A stream that is synced by a timer has acknowledged its messages, and then a sync has failed.
    fn after_failed_sync() -> SimDisk {
        let (disk, now) = (SimDisk::new(Image::blank(), 0), SteadyTime::ZERO);
        open_root(&disk).unwrap();
        let mut store = Store::create(FILE.folder, 1, Vec::new());
        store.set_durability(Durability::Every(Nanos::from_secs(60)));
        store.run_requests(&disk, now);
        for _ in 0..MESSAGES {
            let content = Content { subject: b"s", payload: &[b'x'; 5000], ..Content::default() };
            while store.admit(now, 5001).is_err() {
                store.run_requests(&disk, now);
            }
            store.append(now.time_of_day(Nanos::ZERO), content, store.find_subject(b"s"));
            store.advance(now);
            store.run_requests(&disk, now);
            assert_eq!(store.committed(), store.required());
        }
        disk.device().failure_in = Some(0);
        disk.open(&FILE.path()).unwrap().sync().unwrap_err();
        disk
    }

    fn start(disk: &SimDisk) -> io::Result<u64> {
        open_root(disk).map_err(io::Error::other)?;
        Ok(recover::<Recovered>(disk, FILE.folder)?.store.totals().messages)
    }

    /// The disk after a start that is killed, or that fails, at each of its operations.
    fn interrupted_starts(image: &Image) -> Vec<Image> {
        let mut images = Vec::new();
        for operation in 0.. {
            let [killed, failed] = [(); 2].map(|()| SimDisk::new(image.clone(), operation.into()));
            killed.device().crash_in = Some(operation);
            failed.device().failure_in = Some(operation);
            _ = (start(&killed), start(&failed));
            let Some(crashed) = killed.device().crashed.take() else { break };
            images.extend([crashed, failed.device().now.clone()]);
        }
        images
    }

    fn assert_nothing_is_lost(image: Image) {
        let disk = SimDisk::new(image, 0);
        assert_eq!(start(&disk).unwrap(), MESSAGES);
        disk.device().now.cut_power(&mut fastrand::Rng::with_seed(0));
        assert!(disk.open(&path_of(FILE)).is_err());
        assert_eq!(start(&disk).unwrap(), MESSAGES);
    }

    #[test]
    fn what_only_the_cache_holds_survives_two_starts_that_are_interrupted_anywhere() {
        let once = interrupted_starts(&after_failed_sync().device().now);
        once.iter().flat_map(interrupted_starts).for_each(assert_nothing_is_lost);
    }

    #[test]
    fn it_survives_the_replay_of_a_redo_file_too() {
        let (disk, mut entries) = (after_failed_sync(), Vec::new());
        let first_page = disk.open(&FILE.path()).unwrap().read_vec(0, 4096).unwrap();
        Entry { file: FILE, offset: 0, bytes: &first_page }.write(&mut entries);
        redo::write(&disk, FILE.folder, &entries).unwrap();
        interrupted_starts(&disk.device().now).into_iter().for_each(assert_nothing_is_lost);
    }

    #[test]
    fn a_rescue_file_that_is_torn_or_outdated_changes_nothing() {
        for (offset, is_torn) in [(32, false), (40_000, true)] {
            let disk = after_failed_sync();
            save(&disk, FILE, offset, &[7; 1000]).unwrap();
            if is_torn {
                disk.open(&path_of(FILE)).unwrap().truncate(512).unwrap();
            }
            let read = || disk.open(&FILE.path()).unwrap().read_vec(0, 1 << 16).unwrap();
            let before = read();
            finish(&disk, FILE).unwrap();
            assert!(read() == before && disk.open(&path_of(FILE)).is_err());
        }
    }

    #[test]
    fn a_reader_that_writes_nothing_sees_what_only_a_rescue_file_has() {
        let (disk, id) =
            (SimDisk::new(Image::of_size(1 << 20), 0), FileId { folder: Folder(1), segment: SegmentId::log(1) });
        [Path::new(Folder::PARENT), &id.folder.path()].into_iter().for_each(|path| disk.create_dir(path).unwrap());
        let segment = disk.create(&id.path()).unwrap();
        save(&disk, id, 4, b"tail").unwrap();
        for (on_disk, shown) in [(b"headta\0\0", b"headtail"), (b"headelse", b"headelse")] {
            segment.write(0, on_disk).unwrap();
            let file = Unreplayed::default().with_rescued(&disk).open(&id.path(), || disk.open(&id.path())).unwrap();
            assert_eq!(read_around_damage(&*file, 0, 8).unwrap(), shown);
        }
    }
}
