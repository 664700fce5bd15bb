//! A store's directory that cannot be changed: nothing in it is ever opened for writing.
//!
//! Recovery's repairs seem to succeed and are dropped. It reads nothing back that it has repaired. The streams read as
//! they will once the journals and rescue files have been replayed.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use crate::store::{Disk, DiskFile, Reserve, RootError, Space, Unreplayed};

pub struct ReadOnlyDisk {
    root: PathBuf,
    /// Shared with other checks. It keeps a broker out.
    _locked: Option<File>,
    unreplayed: Unreplayed,
    reserve: Reserve,
}

struct ReadOnlyFile(File);

impl ReadOnlyDisk {
    pub fn lock(root: &Path) -> Result<Self, RootError> {
        let locked = File::open(root)?;
        locked.try_lock_shared().map_err(|error| match error {
            TryLockError::WouldBlock => RootError::InUse,
            TryLockError::Error(error) => error.into(),
        })?;
        let disk = Self { _locked: Some(locked), ..Self::absent(root) };
        Ok(Self { unreplayed: Unreplayed::read(&disk)?.with_rescued(&disk), ..disk })
    }

    /// A sentence for each damaged journal.
    pub fn journal_damage(&self) -> Vec<String> {
        self.unreplayed.damage.iter().map(ToString::to_string).collect()
    }

    /// For a directory that does not exist.
    pub fn absent(root: &Path) -> Self {
        Self { root: root.into(), _locked: None, unreplayed: Unreplayed::default(), reserve: Reserve::default() }
    }
}

impl Disk for ReadOnlyDisk {
    fn open(&self, path: &Path) -> io::Result<Box<dyn DiskFile>> {
        self.unreplayed.open(path, || Ok(Box::new(ReadOnlyFile(File::open(self.root.join(path))?))))
    }

    fn create(&self, _: &Path) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(ReadOnlyFile(File::open("/dev/null")?)))
    }

    fn create_dir(&self, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        let mut names = self.unreplayed.list(path, || {
            fs::read_dir(self.root.join(path))?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
        })?;
        names.sort_unstable();
        Ok(names)
    }

    fn rename(&self, _: &Path, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn remove(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn sync_dir(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn space(&self) -> io::Result<Space> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn reserve(&self) -> &Reserve {
        &self.reserve
    }
}

impl DiskFile for ReadOnlyFile {
    fn len(&self) -> io::Result<u64> {
        self.0.len()
    }

    fn data_len(&self) -> io::Result<u64> {
        self.0.data_len()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(offset, buffer)
    }

    fn write(&self, _: u64, _: &[u8]) -> io::Result<()> {
        Ok(())
    }

    fn allocate(&self, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn truncate(&self, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}
