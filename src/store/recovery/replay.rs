//! Copies what the journals hold into the streams' segments, before any stream is opened.
//!
//! Every write that a journal confirmed is replayed, unless both its copies are damaged. That is reported if a later
//! write shows it. A crash during a replay leaves the journals as they were. A stream whose files cannot be made or
//! written keeps its share in a redo file, and holds up no other.
//!
//! A full disk that copies on write may have room for neither. The journals then stay until the next start, as
//! **leftovers**, and each stream is opened with its share in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use tracing::error;

use super::durable::make_durable;
use super::overlay::{self, Patch, creation_in};
use super::{rescue, tail};
use crate::store::creation::folder::{NewFolder, exists, is_unmade};
use crate::store::disk::{self, Disk, DiskFile, FileId, Folder, Form, PAGE_BYTES, read_around_damage, reserve};
use crate::store::journal::format::{COPY_BYTES_MAX, Entry, JournalId, Write};
use crate::store::journal::{file, redo};
use crate::store::maintenance::checkpoint::{Checkpoint, OFFSET_MAX};

/// Nothing beyond this is read. No journal that a broker wrote comes near it.
const FILE_BYTES_MAX: u64 = 256 << 20;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum JournalDamage {
    #[error("{file} has lost {1} of its writes, so any stream may lack its last changes", file = .0.path().display())]
    Lost(JournalId, u64),
    #[error("{file} is cut short at byte {1}, so any stream may lack its last changes", file = .0.path().display())]
    Short(JournalId, u64),
}

/// What a store's journals and redo files hold that its segments may lack.
#[derive(Default)]
pub struct Unreplayed {
    patches: BTreeMap<Folder, Vec<Patch>>,
    /// Each journal, with the name that it has now.
    journals: Vec<(JournalId, PathBuf)>,
    /// The streams whose redo files are damaged, each with whether that was all there is of it.
    unreadable: BTreeMap<Folder, bool>,
    /// The streams that have entries in redo files or leftovers.
    carried_over: BTreeSet<Folder>,
    pub damage: Vec<JournalDamage>,
}

impl Unreplayed {
    /// Changes nothing.
    pub fn read(disk: &dyn Disk) -> io::Result<Self> {
        let (mut unreplayed, names) = (Self::default(), disk.list(Path::new(""))?);
        for folder in names.iter().filter_map(|name| redo::folder_named(name)) {
            match redo::read(disk, folder) {
                // The stream reports that when it is opened.
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    unreplayed.unreadable.insert(folder, is_unmade(disk, folder)?);
                }
                entries => unreplayed.add_entries(&entries?.unwrap_or_default()),
            }
        }
        unreplayed.read_journals(disk, &names, JournalId::from_leftover_name)?;
        unreplayed.carried_over = unreplayed.patches.keys().copied().collect();
        unreplayed.read_journals(disk, &names, JournalId::from_name)?;
        unreplayed.patches.values_mut().try_for_each(|patches| drop_past_creation(disk, patches))?;
        Ok(unreplayed)
    }

    /// Adds what rescue files hold, for a reader that cannot put it back. Recovery reports a file that cannot be read.
    pub fn with_rescued(mut self, disk: &dyn Disk) -> Self {
        let folders = disk.list(Path::new(Folder::PARENT)).unwrap_or_default();
        for folder in folders.iter().filter_map(|name| name.parse().ok()).map(Folder) {
            let names = disk.list(&folder.path()).unwrap_or_default();
            let files = names.iter().filter_map(|name| Some(FileId { folder, segment: rescue::segment_named(name)? }));
            for patch in files.filter_map(|id| rescue::read(disk, id).ok()?) {
                self.patches.entry(folder).or_default().push(patch);
            }
        }
        self
    }

    fn read_journals(
        &mut self,
        disk: &dyn Disk,
        names: &[String],
        id_of: fn(&str) -> Option<JournalId>,
    ) -> io::Result<()> {
        for (id, name) in names.iter().filter_map(|name| Some((id_of(name)?, name))) {
            let read =
                |file: Box<dyn DiskFile>| read_around_damage(&*file, 0, file.len()?.min(FILE_BYTES_MAX) as usize);
            let with_name = |error: io::Error| io::Error::new(error.kind(), format!("{name}: {error}"));
            self.add_journal(id, &disk.open(Path::new(name)).and_then(read).map_err(with_name)?);
            self.journals.push((id, name.into()));
        }
        Ok(())
    }

    /// Joins the entries that follow each other in one segment.
    fn add_entries(&mut self, entries: &[u8]) {
        for Entry { file, offset, bytes } in Entry::read_all(entries).filter(|it| it.offset < OFFSET_MAX) {
            let patches = self.patches.entry(file.folder).or_default();
            match patches.last_mut() {
                Some(last) if (last.file, last.end()) == (file, offset.into()) => last.bytes.extend_from_slice(bytes),
                _ => patches.push(Patch { file, offset, bytes: bytes.into() }),
            }
        }
    }

    fn add_journal(&mut self, id: JournalId, bytes: &[u8]) {
        let mut writes = BTreeMap::new();
        let write_at = |at: usize| Write::at(id, &bytes[at..bytes.len().min(at + COPY_BYTES_MAX)]);
        for write in (0..bytes.len()).step_by(PAGE_BYTES).filter_map(write_at) {
            writes.entry(write.header.number).or_insert(write);
        }
        let newest = writes.last_key_value().map(|(_, write)| write.header);
        let file_bytes = newest.map_or(file::BYTES_MIN, |newest| newest.file_bytes);
        if bytes.len() < file_bytes as usize {
            self.damage.push(JournalDamage::Short(id, bytes.len() as u64));
        }
        let Some(newest) = newest else { return };
        let (mut expected, mut lost_count) = (newest.needed_from, 0);
        for (&number, write) in writes.range(newest.needed_from..) {
            // A write that was under way is missing, so none after it was confirmed.
            if number > expected.max(newest.synced_before) {
                break;
            }
            lost_count += number - expected;
            expected = number.saturating_add(1);
            self.add_entries(&write.entries);
        }
        lost_count += newest.synced_before.saturating_sub(expected);
        self.damage.extend((lost_count > 0).then_some(JournalDamage::Lost(id, lost_count)));
    }

    pub fn has_entries_for(&self, folder: Folder) -> bool {
        self.patches.contains_key(&folder) || self.unreadable.contains_key(&folder)
    }

    /// The highest number among the streams that it has bytes for.
    pub fn last_folder(&self) -> Option<Folder> {
        self.patches.keys().next_back().max(self.unreadable.keys().next_back()).copied()
    }

    /// The streams that have no directories yet.
    pub fn unmade_folders(&self) -> impl Iterator<Item = Folder> {
        let created = self.patches.values().filter_map(|patches| Some(creation_in(patches)?.folder));
        let unreadable = self.unreadable.iter().filter_map(|(&folder, &is_unmade)| is_unmade.then_some(folder));
        created.chain(unreadable).collect::<BTreeSet<_>>().into_iter()
    }

    fn patches_in(&self, directory: Option<&Path>) -> &[Patch] {
        let folder = directory.and_then(|path| path.file_name()?.to_str()?.parse().ok()).map(Folder);
        folder.and_then(|folder| self.patches.get(&folder)).map_or(&[], |patches| patches)
    }

    /// Opens a file as it will be after a replay. `open` opens it as it is.
    pub fn open(
        &self,
        path: &Path,
        open: impl FnOnce() -> io::Result<Box<dyn DiskFile>>,
    ) -> io::Result<Box<dyn DiskFile>> {
        overlay::open_patched(path, self.patches_in(path.parent()), open)
    }

    /// Lists a directory in the same way, but not in order.
    pub fn list(&self, path: &Path, list: impl FnOnce() -> io::Result<Vec<String>>) -> io::Result<Vec<String>> {
        let mut names = overlay::list_unmade(path, self.patches_in(Some(path))).map_or_else(list, Ok)?;
        if path == Path::new(Folder::PARENT) {
            names.extend(self.unmade_folders().map(Folder::name));
        }
        Ok(names)
    }
}

/// Leaves out the creation of a stream whose directory has been finished or deleted since.
fn drop_past_creation(disk: &dyn Disk, patches: &mut Vec<Patch>) -> io::Result<()> {
    if !creation_in(patches).map_or(Ok(false), |new| is_unmade(disk, new.folder))? {
        patches.retain(|patch| !NewFolder::is_creation(patch.file));
    }
    Ok(())
}

/// Whether a segment that is not there was deleted by the broker, alone or with its stream.
fn was_deleted(disk: &dyn Disk, FileId { folder, segment }: FileId) -> io::Result<bool> {
    if !exists(disk, &folder.path())? {
        return Ok(true);
    }
    let listed = Checkpoint::read(disk, &folder.path())?.0.head.segments;
    let is_later = segment.form == Form::Log && listed.back().is_some_and(|active| active.id.number < segment.number);
    Ok(!is_later && listed.iter().all(|it| it.id != segment))
}

/// Makes durable what a segment shows after `patches`, since writing those drops its cache.
fn keep_rest(disk: &dyn Disk, file: &dyn DiskFile, patches: &[Patch]) -> io::Result<()> {
    let (id, end) = (patches[0].file, patches.iter().map(Patch::end).fold(0, u64::max));
    rescue::finish(disk, id)?;
    let rest = read_around_damage(file, end, file.data_len()?.min(super::FILE_BYTES_MAX).saturating_sub(end) as usize)?;
    if tail::is_blank(&rest) {
        return Ok(());
    }
    match rescue::make_cached_durable(disk, id, end as u32, &rest, Some(end as u32)) {
        Err(error) if disk::is_full_or_too_large(&error) => Ok(()),
        made => made,
    }
}

/// A log that is synced by a timer puts no commit in a journal. So only patches that were carried over, in a redo file or
/// a leftover, can be followed by commits that were acknowledged without a sync.
fn apply(disk: &dyn Disk, patches: &[Patch], were_carried_over: bool) -> io::Result<()> {
    creation_in(patches).map_or(Ok(()), |new| new.finish_with_ballast(disk))?;
    for patches in patches.chunk_by(|one, next| one.file == next.file).filter(|it| !NewFolder::is_creation(it[0].file))
    {
        let id = patches[0].file;
        match disk.open(&id.path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && was_deleted(disk, id)? => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(io::Error::new(error.kind(), format!("{} is missing", id.segment.name())));
            }
            file => {
                let file = file?;
                if were_carried_over {
                    keep_rest(disk, &*file, patches)?;
                }
                let wanted: Vec<_> = patches.iter().map(|patch| (patch.offset, &patch.bytes[..])).collect();
                make_durable(disk, &*file, &wanted)?;
            }
        }
    }
    Ok(())
}

fn keep_for_later(disk: &dyn Disk, folder: Folder, patches: &[Patch]) -> io::Result<()> {
    let mut entries = Vec::new();
    patches.iter().for_each(|patch| patch.entry().write(&mut entries));
    redo::write(disk, folder, &entries)
}

/// Replays all journals, and removes them. Returns what is left for [`replay_stream`].
pub fn replay_journals(disk: &dyn Disk) -> io::Result<Unreplayed> {
    let Unreplayed { patches, journals, carried_over, damage, .. } = Unreplayed::read(disk)?;
    damage.iter().for_each(|damage| error!("{damage}"));
    let mut are_needed = false;
    for (folder, patches) in patches {
        match apply(disk, &patches, carried_over.contains(&folder)) {
            Ok(()) => redo::remove(disk, folder)?,
            Err(_) => match keep_for_later(disk, folder, &patches) {
                Err(error) if disk::is_full_or_too_large(&error) => are_needed = true,
                kept => kept?,
            },
        }
    }
    for (id, path) in &journals {
        let leftover = id.leftover_path();
        if !are_needed {
            disk.remove(path)?;
        } else if *path != leftover {
            reserve::with_ballast(disk, 0, || disk.rename(path, &leftover))?;
        }
    }
    let drafts = disk.list(Path::new(""))?.into_iter().filter(|name| redo::is_draft(name) || file::is_draft(name));
    drafts.into_iter().try_for_each(|name| disk.remove(Path::new(&name)))?;
    // A draft that a power cut brought back could hold a message that has since been erased.
    disk.sync_dir(Path::new(""))?;
    Unreplayed::read(disk)
}

/// What one stream's replay could not finish.
#[derive(Default)]
pub struct Unfinished {
    /// These could not be written.
    pub patches: Vec<Patch>,
    /// A leftover journal holds some of the stream's messages.
    pub is_in_leftover: bool,
}

/// Replays what a start has left for one stream.
pub fn replay_stream(disk: &dyn Disk, folder: Folder) -> io::Result<Unfinished> {
    let mut unreplayed = Unreplayed::default();
    unreplayed.read_journals(disk, &disk.list(Path::new(""))?, JournalId::from_leftover_name)?;
    let is_in_leftover = unreplayed.patches.contains_key(&folder);
    unreplayed.add_entries(&redo::read(disk, folder)?.unwrap_or_default());
    let Some(mut patches) = unreplayed.patches.remove(&folder) else { return Ok(Unfinished::default()) };
    drop_past_creation(disk, &mut patches)?;
    let patches = match apply(disk, &patches, true) {
        // A stream that has no directory must still open, or its name would be free.
        Err(error) if disk::is_full(&error) || creation_in(&patches).is_some() => patches,
        applied => applied.and_then(|()| redo::remove(disk, folder)).map(|()| Vec::new())?,
    };
    Ok(Unfinished { patches, is_in_leftover })
}
