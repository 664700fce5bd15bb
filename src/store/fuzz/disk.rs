//! A disk in memory that is never full.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::store::{Disk, DiskFile, Folder, Reserve, Space};

/// A forged offset must not take all memory, since a file here has no holes.
const FILE_BYTES_MAX: u64 = 128 << 20;
static PAGE: [u8; 4096] = [0; 4096];

/// The files, by path. A directory exists only as a prefix of paths.
pub type Image = BTreeMap<PathBuf, Vec<u8>>;

#[derive(Clone, Default)]
pub struct MemoryDisk(Arc<Mutex<Image>>, Arc<Reserve>);

struct MemoryFile(MemoryDisk, PathBuf);

/// The length of `bytes` without the pages of zeros at their end.
pub fn used_len(bytes: &[u8]) -> usize {
    let pages = bytes.chunks(PAGE.len()).rposition(|page| *page != PAGE[..page.len()]).map_or(0, |last| last + 1);
    bytes.len().min(pages * PAGE.len())
}

impl MemoryDisk {
    pub fn holding(image: Image) -> Self {
        Self(Arc::new(Mutex::new(image)), Arc::default())
    }

    pub fn image(&self) -> MutexGuard<'_, Image> {
        self.0.lock().expect("no holder has panicked")
    }
}

impl Disk for MemoryDisk {
    fn open(&self, path: &Path) -> io::Result<Box<dyn DiskFile>> {
        let file = MemoryFile(self.clone(), path.into());
        file.len()?;
        Ok(Box::new(file))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn DiskFile>> {
        self.image().insert(path.into(), Vec::new());
        self.open(path)
    }

    fn create_dir(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        let name = |file: &PathBuf| Some(file.strip_prefix(path).ok()?.iter().next()?.to_string_lossy().into());
        let mut names: Vec<_> = self.image().keys().filter_map(name).collect();
        names.dedup();
        let is_of_a_stream = path.parent() == Some(Folder::PARENT.as_ref());
        if names.is_empty() && is_of_a_stream { Err(io::ErrorKind::NotFound.into()) } else { Ok(names) }
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut image = self.image();
        let (moved, kept): (Image, _) = std::mem::take(&mut *image).into_iter().partition(|it| it.0.starts_with(from));
        *image = kept;
        let renamed = |path: PathBuf| to.iter().chain(path.iter().skip(from.iter().count())).collect();
        image.extend(moved.into_iter().map(|(path, bytes)| (renamed(path), bytes)));
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.image().retain(|file, _| !file.starts_with(path));
        Ok(())
    }

    fn sync_dir(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn space(&self) -> io::Result<Space> {
        Ok(Space { total_bytes: 1 << 30, free_bytes: 1 << 30 })
    }

    fn reserve(&self) -> &Reserve {
        &self.1
    }
}

impl MemoryFile {
    fn with<T>(&self, work: impl FnOnce(&mut Vec<u8>) -> T) -> io::Result<T> {
        self.0.image().get_mut(&self.1).map(work).ok_or(io::ErrorKind::NotFound.into())
    }
}

impl DiskFile for MemoryFile {
    fn len(&self) -> io::Result<u64> {
        self.with(|file| file.len() as u64)
    }

    fn data_len(&self) -> io::Result<u64> {
        self.with(|file| used_len(file) as u64)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        self.with(|file| io::Read::read(&mut file.get(offset as usize..).unwrap_or_default(), buffer))?
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.allocate(offset + bytes.len() as u64)?;
        self.with(|file| file[offset as usize..][..bytes.len()].copy_from_slice(bytes))
    }

    fn allocate(&self, len: u64) -> io::Result<()> {
        self.truncate(self.len()?.max(len))
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        if len > FILE_BYTES_MAX {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.with(|file| {
            file.truncate(len as usize);
            file.extend_from_slice(&vec![0; len as usize - file.len()]);
        })
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}
