//! Shows a stream's files as they will be after a replay that has not been written.

use std::io;
use std::path::Path;

use super::unmade::UnmadeFile;
use crate::store::creation::folder::NewFolder;
use crate::store::disk::reserve::Reserve;
use crate::store::disk::{Disk, DiskFile, FileId, Space};
use crate::store::journal::format::Entry;

/// Bytes that belong at an offset of a segment.
#[derive(Clone)]
pub struct Patch {
    pub file: FileId,
    pub offset: u32,
    pub bytes: Vec<u8>,
}

impl Patch {
    pub fn entry(&self) -> Entry<'_> {
        Entry { file: self.file, offset: self.offset, bytes: &self.bytes }
    }

    pub fn end(&self) -> u64 {
        u64::from(self.offset) + self.bytes.len() as u64
    }
}

struct PatchedFile {
    file: Box<dyn DiskFile>,
    patches: Vec<Patch>,
    patched_len: u64,
}

/// The directory that these patches create, if they do.
pub fn creation_in(patches: &[Patch]) -> Option<NewFolder> {
    patches.iter().find_map(|patch| NewFolder::from_entry(patch.entry()))
}

/// Opens the file at `path` as it will be once its stream's patches are written. `open` opens it as it is.
pub fn open_patched(
    path: &Path,
    patches: &[Patch],
    open: impl FnOnce() -> io::Result<Box<dyn DiskFile>>,
) -> io::Result<Box<dyn DiskFile>> {
    let file =
        creation_in(patches).and_then(|new| UnmadeFile::at(&new, path)).map_or_else(open, |it| Ok(Box::new(it)))?;
    let patches: Vec<_> = patches.iter().filter(|patch| patch.file.path() == path).cloned().collect();
    Ok(match patches.iter().map(Patch::end).max() {
        Some(patched_len) => Box::new(PatchedFile { file, patches, patched_len }),
        None => file,
    })
}

/// The names in the directory at `path`, if these patches create that.
pub fn list_unmade(path: &Path, patches: &[Patch]) -> Option<Vec<String>> {
    creation_in(patches).filter(|new| new.folder.path() == path).map(|_| UnmadeFile::names())
}

impl DiskFile for PatchedFile {
    fn len(&self) -> io::Result<u64> {
        Ok(self.file.len()?.max(self.patched_len))
    }

    fn data_len(&self) -> io::Result<u64> {
        Ok(self.file.data_len()?.max(self.patched_len))
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let in_file = self.file.read(offset, buffer)?;
        let len = (self.patched_len.saturating_sub(offset).min(buffer.len() as u64) as usize).max(in_file);
        buffer[in_file..len].fill(0);
        for patch in &self.patches {
            let start = u64::from(patch.offset);
            let (from, to) = (offset.max(start), (offset + len as u64).min(patch.end()));
            if from < to {
                let bytes = &patch.bytes[(from - start) as usize..(to - start) as usize];
                buffer[(from - offset) as usize..][..bytes.len()].copy_from_slice(bytes);
            }
        }
        Ok(len)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write(offset, bytes)
    }

    fn allocate(&self, len: u64) -> io::Result<()> {
        self.file.allocate(len)
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.file.truncate(len)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync()
    }

    fn drop_cache(&self) -> io::Result<()> {
        self.file.drop_cache()
    }
}

pub struct PatchedDisk<'a> {
    pub disk: &'a dyn Disk,
    pub patches: &'a [Patch],
}

impl Disk for PatchedDisk<'_> {
    fn open(&self, path: &Path) -> io::Result<Box<dyn DiskFile>> {
        open_patched(path, self.patches, || self.disk.open(path))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn DiskFile>> {
        self.disk.create(path)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.disk.create_dir(path)
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        list_unmade(path, self.patches).map_or_else(|| self.disk.list(path), Ok)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.disk.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.disk.remove(path)
    }

    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        if list_unmade(path, self.patches).is_some() { Ok(()) } else { self.disk.sync_dir(path) }
    }

    fn space(&self) -> io::Result<Space> {
        self.disk.space()
    }

    fn reserve(&self) -> &Reserve {
        self.disk.reserve()
    }

    fn file_bytes_max(&self) -> u64 {
        self.disk.file_bytes_max()
    }
}
