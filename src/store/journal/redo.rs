//! A stream's redo file: bytes that must reach its segments before it is opened. It holds one write in the journal's
//! format, and appears whole or not at all.
//!
//! It makes an overwrite safe, since a power cut may spoil the whole page that is being written. It also keeps a
//! stream's share of a journal while the stream's files cannot be written.

use std::io;
use std::path::{Path, PathBuf};

use super::format::{self, Entry, Header, JournalId, Write};
use crate::store::disk::{self, AppendError, Disk, FileId, Folder, PAGE_BYTES, read_around_damage, reserve};

const NAME_PREFIX: &str = "redo-";
/// Stands in for a journal's id. A redo file is never searched, so its id need not be secret.
const ID: JournalId = JournalId(u64::from_be_bytes(*b"redofile"));
/// Nothing longer is read. A redo file holds a journal or a message at most, twice.
const FILE_BYTES_MAX: u64 = 512 << 20;

fn path_of(folder: Folder) -> PathBuf {
    format!("{NAME_PREFIX}{:08}", folder.0).into()
}

pub fn folder_named(name: &str) -> Option<Folder> {
    let folder = Folder(name.strip_prefix(NAME_PREFIX)?.parse().ok()?);
    (path_of(folder).as_os_str() == name).then_some(folder)
}

pub fn is_draft(name: &str) -> bool {
    name.strip_suffix(".tmp").and_then(folder_named).is_some()
}

/// Replaces the stream's redo file, durably. `entries` are encoded by [`Entry::write`].
pub fn write(disk: &dyn Disk, folder: Folder, entries: &[u8]) -> io::Result<()> {
    let mut bytes = vec![0; format::stored_len(entries.len())];
    format::encode(ID, Header::default(), entries, &mut bytes);
    let (path, draft) = (path_of(folder), path_of(folder).with_extension("tmp"));
    reserve::with_ballast(disk, bytes.len() as u64, || {
        let written = disk.create(&draft).and_then(|file| file.write(0, &bytes).and_then(|()| file.sync()));
        written.and_then(|()| disk.rename(&draft, &path)).inspect_err(|_| _ = disk.remove(&draft))
    })?;
    disk.sync_dir(Path::new(""))
}

/// Returns the encoded entries, or `None` if the stream has no redo file.
pub fn read(disk: &dyn Disk, folder: Folder) -> io::Result<Option<Vec<u8>>> {
    let file = match disk.open(&path_of(folder)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    let bytes = read_around_damage(&*file, 0, file.len()?.min(FILE_BYTES_MAX) as usize)?;
    let write = Write::at(ID, &bytes).or_else(|| Write::at(ID, &bytes[bytes.len() / 2..]));
    let damaged = || io::Error::new(io::ErrorKind::InvalidData, format!("{} is damaged", path_of(folder).display()));
    Ok(Some(write.ok_or_else(damaged)?.entries.into_owned()))
}

pub fn remove(disk: &dyn Disk, folder: Folder) -> io::Result<()> {
    match disk.remove(&path_of(folder)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.and_then(|()| disk.sync_dir(Path::new(""))),
    }
}

/// Overwrites part of a segment and syncs it. No power cut can harm the other bytes of the pages that it touches.
/// After a crash the overwrite is finished at the next start, unless the disk had no room for a copy of it all.
pub fn overwrite(disk: &dyn Disk, id: FileId, offset: u32, bytes: &[u8]) -> Result<(), AppendError> {
    let file = disk.open(&id.path()).map_err(AppendError::Write)?;
    let (start, end) = (offset as usize, offset as usize + bytes.len());
    // No start could carry out a redo file for pages beyond the limit.
    if end.next_multiple_of(PAGE_BYTES) as u64 > disk.file_bytes_max() {
        return Err(AppendError::Write(io::ErrorKind::FileTooLarge.into()));
    }
    let protect = |pages: &[usize]| {
        let (mut entries, file_len) = (Vec::new(), (file.len()? as usize).max(end));
        for &at in pages {
            let mut page = read_around_damage(&*file, at as u64, PAGE_BYTES.min(file_len - at))?;
            let (from, to) = (start.max(at), end.min(at + PAGE_BYTES));
            page[from - at..to - at].copy_from_slice(&bytes[from - start..to - start]);
            Entry { file: id, offset: at as u32, bytes: &page }.write(&mut entries);
        }
        write(disk, id.folder, &entries)
    };
    let pages: Vec<_> = (start / PAGE_BYTES * PAGE_BYTES..end).step_by(PAGE_BYTES).collect();
    let protected = match (protect(&pages), &pages[..]) {
        // Only the first and the last page hold other bytes.
        (Err(error), &[first, _, .., last]) if disk::is_full_or_too_large(&error) => protect(&[first, last]),
        (protected, _) => protected,
    };
    protected.map_err(AppendError::Write)?;
    // A copy-on-write filesystem needs space for this, and may not report the lack of it until the sync.
    // After any other failure, only the redo file keeps the pages safe. So the stream must stop before it replaces that.
    let write_and_sync = || match file.write(offset.into(), bytes).and_then(|()| file.sync()) {
        Err(error) if disk::is_full_or_too_large(&error) => Err(error),
        synced => Ok(synced),
    };
    let synced = reserve::with_ballast(disk, bytes.len() as u64, write_and_sync).map_err(AppendError::Write)?;
    synced.map_err(AppendError::Sync)?;
    remove(disk, id.folder).map_err(AppendError::Write)
}
