//! Blocking operations that make and remove a stream's directory. After a crash it is whole under its own name, or absent.

use std::io;
use std::path::Path;

use tracing::warn;

use crate::store::codec::Reader;
use crate::store::disk::checkpoint_file::Frames;
use crate::store::disk::reserve::{self, SpaceGrant, SpaceRequest};
use crate::store::disk::{self, CHECKPOINT, Disk, DiskFile, FileId, Folder, PAGE_BYTES, SEGMENT_BYTES_MIN, SegmentId};
use crate::store::journal::format::{Entry, JournalId};
use crate::store::journal::redo;
use crate::store::log::header::{Seed, header};
use crate::store::maintenance::checkpoint::{Checkpoint, Head};

pub const FIRST_SEGMENT: SegmentId = SegmentId::log(1);
/// No file has this number. A journal's entry for it holds the first checkpoint of a new stream.
const CREATION: SegmentId = SegmentId::log(0);

/// All that a new stream's directory holds.
#[derive(Debug, Clone)]
pub struct NewFolder {
    pub folder: Folder,
    seed: Seed,
    /// The checkpoint's data.
    pub checkpoint: Vec<u8>,
}

/// Whether the directory of streams has this entry. It lists that large directory only if the entry cannot be read.
pub fn exists(disk: &dyn Disk, path: &Path) -> io::Result<bool> {
    match disk.list(path) {
        Ok(_) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(_) => Ok(disk.list(Folder::PARENT.as_ref())?.iter().any(|name| path.ends_with(name))),
    }
}

/// Whether a stream's directory has been neither finished nor deleted.
pub fn is_unmade(disk: &dyn Disk, folder: Folder) -> io::Result<bool> {
    Ok(!exists(disk, &folder.path())? && !exists(disk, &folder.removed_path())?)
}

impl NewFolder {
    pub fn new(folder: Folder, head: &Head) -> Self {
        Self { folder, seed: head.seed, checkpoint: head.encode_without_messages() }
    }

    pub fn entry(&self) -> Entry<'_> {
        Entry { file: FileId { folder: self.folder, segment: CREATION }, offset: 0, bytes: &self.checkpoint }
    }

    pub fn is_creation(file: FileId) -> bool {
        file.segment == CREATION
    }

    /// `None` unless the entry is a creation.
    pub fn from_entry(Entry { file, bytes, .. }: Entry<'_>) -> Option<Self> {
        let head = Self::is_creation(file).then(|| Checkpoint::decode(&mut Reader(bytes)))??.head;
        Some(Self { folder: file.folder, seed: head.seed, checkpoint: bytes.into() })
    }

    pub fn segment_header(&self) -> Vec<u8> {
        header(self.seed, FIRST_SEGMENT)
    }

    /// Returns the segment and the checkpoint, which are not synced.
    fn write_files(&self, disk: &dyn Disk) -> io::Result<[Box<dyn DiskFile>; 2]> {
        let draft = self.folder.draft_path();
        match disk.create_dir(&draft) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            created => created?,
        }
        let segment = disk::open_or_create(disk, &draft.join(FIRST_SEGMENT.name()))?;
        segment.allocate(SEGMENT_BYTES_MIN.into())?;
        segment.write(0, &self.segment_header())?;
        let checkpoint = disk::open_or_create(disk, &draft.join(CHECKPOINT))?;
        let mut frames = Frames::new(&*checkpoint);
        frames.pending.clone_from(&self.checkpoint);
        frames.flush(true)?;
        drop(frames);
        Ok([segment, checkpoint])
    }

    /// Takes the stream's space on the disk, and syncs nothing. A failure leaves nothing behind.
    pub fn write_draft(&self, disk: &dyn Disk, request: SpaceRequest) -> io::Result<SpaceGrant> {
        let written = reserve::cover_checkpoint(disk, self.folder, request).and_then(|grant| {
            let covered_bytes = Ok(grant.covered_bytes?);
            let _claim = reserve::claim_for_messages(disk, SEGMENT_BYTES_MIN, SEGMENT_BYTES_MIN)?;
            reserve::write_checkpoint(disk, self.folder, || self.write_files(disk)?[1].len())?;
            Ok(SpaceGrant { covered_bytes, ..grant })
        });
        written.inspect_err(|_| {
            _ = disk.remove(&self.folder.draft_path());
            reserve::forget(disk, self.folder);
        })
    }

    /// Makes the directory durable under its own name, from a draft in any state or from none. It may be repeated after
    /// a failure.
    pub fn finish(&self, disk: &dyn Disk) -> io::Result<()> {
        if !exists(disk, &self.folder.path())? {
            // The files are written again, since the kernel may have failed to write them and forgotten that.
            self.write_files(disk)?.iter().try_for_each(|file| file.sync())?;
            disk.sync_dir(&self.folder.draft_path())?;
            disk.rename(&self.folder.draft_path(), &self.folder.path())?;
        }
        disk.sync_dir(Folder::PARENT.as_ref())
    }

    pub fn finish_with_ballast(&self, disk: &dyn Disk) -> io::Result<()> {
        reserve::with_ballast(disk, 4 * PAGE_BYTES as u64, || self.finish(disk))
    }
}

/// Frees the space of a removed directory, and keeps its name.
pub fn make_tombstone(disk: &dyn Disk, folder: Folder) -> io::Result<()> {
    let path = folder.removed_path();
    disk.list(&path)?.iter().try_for_each(|name| disk.remove(&path.join(name)))
}

/// Renames a stream's directory or its draft to the name of a removed one. Returns whether there was either.
fn rename_to_removed(disk: &dyn Disk, folder: Folder) -> io::Result<bool> {
    for path in [folder.path(), folder.draft_path()] {
        match reserve::with_ballast(disk, 0, || disk.rename(&path, &folder.removed_path())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            renamed => return renamed.map(|()| true),
        }
    }
    exists(disk, &folder.removed_path())
}

/// Removes a stream's directory, or its draft.
///
/// A start would make the stream again from a journal that still has its creation. So the emptied directory stays as a
/// **tombstone** if `is_in_journal`, and also while there are leftover journals.
pub fn remove(disk: &dyn Disk, folder: Folder, is_in_journal: bool) -> io::Result<()> {
    let is_leftover = |name: &String| JournalId::from_leftover_name(name).is_some();
    let needs_tombstone = is_in_journal || disk.list(Path::new("")).map_or(true, |names| names.iter().any(is_leftover));
    let removed = folder.removed_path();
    if rename_to_removed(disk, folder)? {
        disk.sync_dir(Folder::PARENT.as_ref())?;
        let freed = match redo::remove(disk, folder) {
            Ok(()) if !needs_tombstone => disk::remove_if_there(disk, &removed),
            _ => make_tombstone(disk, folder),
        };
        if let Err(error) = freed {
            warn!("Cannot remove {}: {error}", removed.display());
        }
    } else {
        if needs_tombstone {
            // An empty file serves as well, and takes no space.
            reserve::with_ballast(disk, 0, || disk.create(&removed))?;
        }
        disk.sync_dir(Folder::PARENT.as_ref())?;
        redo::remove(disk, folder)?;
        // An earlier attempt may have removed the redo file, and then failed to sync.
        disk.sync_dir(Path::new(""))?;
    }
    reserve::forget(disk, folder);
    Ok(())
}
