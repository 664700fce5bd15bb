//! A store's directory on a real filesystem. Only one broker at a time can have it open.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::thread;
use std::time::Duration;

use rustix::fs::{Advice, FallocateFlags, OFlags, SeekFrom, fadvise, fallocate, fcntl_setfl, fstatvfs, seek, syncfs};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use signal_hook::consts::SIGXFSZ;

use crate::store::{Disk, DiskFile, FileName, Reserve, RootError, Space};

/// A job that runs out of descriptors tries this many times, so that a brief shortage fails no request.
const DESCRIPTOR_TRIES_MAX: u32 = 10;
const DESCRIPTOR_PAUSE: Duration = Duration::from_millis(20);

/// Makes a write beyond `RLIMIT_FSIZE` fail with an error. By default it would kill the process.
pub fn survive_file_size_limit() {
    static CAUGHT: Once = Once::new();
    CAUGHT.call_once(|| _ = signal_hook::flag::register(SIGXFSZ, Arc::default()).expect("it may be caught"));
}

fn lacks_descriptor(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

fn with_descriptor<T>(work: impl Fn() -> io::Result<T>) -> io::Result<T> {
    for _ in 1..DESCRIPTOR_TRIES_MAX {
        match work() {
            Err(error) if lacks_descriptor(&error) => thread::sleep(DESCRIPTOR_PAUSE),
            done => return done,
        }
    }
    work()
}

pub struct RealDisk {
    root: PathBuf,
    /// The directory, which is locked itself. That leaves no lock file behind, and the lock ends with the process.
    locked: File,
    reserve: Reserve,
}

impl RealDisk {
    /// Locks the directory, and first creates it durably if it does not exist.
    pub fn lock(root: &Path) -> Result<Self, RootError> {
        survive_file_size_limit();
        let root = std::path::absolute(root)?;
        let missing = root.ancestors().take_while(|path| !path.exists()).count();
        DirBuilder::new().recursive(true).mode(0o700).create(&root)?;
        root.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())?;
        let locked = File::open(&root)?;
        locked.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => RootError::InUse,
            TryLockError::Error(error) => error.into(),
        })?;
        Ok(Self { root, locked, reserve: Reserve::default() })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Opens a file that a shard keeps open. A journal bypasses the kernel's cache, where the filesystem lets it.
    pub(super) fn open_for_shard(&self, name: FileName) -> io::Result<File> {
        let file = self.open_file(&name.path())?;
        if matches!(name, FileName::Journal(..)) {
            _ = fcntl_setfl(&file, OFlags::DIRECT);
        }
        Ok(file)
    }

    fn open_file(&self, path: &Path) -> io::Result<File> {
        OpenOptions::new().read(true).write(true).open(self.root.join(path))
    }
}

impl Disk for RealDisk {
    fn open(&self, path: &Path) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(with_descriptor(|| self.open_file(path))?))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn DiskFile>> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).truncate(true).mode(0o600);
        Ok(Box::new(with_descriptor(|| options.open(self.root.join(path)))?))
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        DirBuilder::new().mode(0o700).create(self.root.join(path))
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        let entries = with_descriptor(|| fs::read_dir(self.root.join(path)))?;
        let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into()));
        let mut names = names.collect::<io::Result<Vec<String>>>()?;
        names.sort_unstable();
        Ok(names)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(self.root.join(from), self.root.join(to))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let path = self.root.join(path);
        if fs::symlink_metadata(&path)?.is_dir() {
            with_descriptor(|| fs::remove_dir_all(&path))
        } else {
            fs::remove_file(path)
        }
    }

    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        match File::open(self.root.join(path)) {
            // A failure here can stop a stream, and syncing the whole filesystem takes no new descriptor.
            Err(error) if lacks_descriptor(&error) => Ok(syncfs(&self.locked)?),
            directory => directory?.sync_all(),
        }
    }

    fn space(&self) -> io::Result<Space> {
        let stats = fstatvfs(&self.locked)?;
        // A filesystem with no limit, such as ramfs, reports no blocks at all.
        let bytes = |blocks: u64| if stats.f_blocks == 0 { u64::MAX } else { blocks.saturating_mul(stats.f_frsize) };
        Ok(Space { total_bytes: bytes(stats.f_blocks), free_bytes: bytes(stats.f_bavail) })
    }

    fn reserve(&self) -> &Reserve {
        &self.reserve
    }

    fn file_bytes_max(&self) -> u64 {
        getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
    }
}

impl DiskFile for File {
    fn len(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn allocated_len(&self) -> io::Result<u64> {
        // `st_blocks` counts in 512 bytes.
        self.metadata().map(|it| it.len().min(it.blocks() * 512))
    }

    fn data_len(&self) -> io::Result<u64> {
        let mut end = 0;
        loop {
            end = match seek(self, SeekFrom::Data(end)).and_then(|data| seek(self, SeekFrom::Hole(data))) {
                Ok(hole) => hole,
                Err(Errno::NXIO) => return Ok(end),
                Err(_) => return self.len(),
            };
        }
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match self.read_at(&mut buffer[filled..], offset + filled as u64) {
                Ok(0) => break,
                Ok(len) => filled += len,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn allocate(&self, len: u64) -> io::Result<()> {
        match rustix::io::retry_on_intr(|| fallocate(self, FallocateFlags::empty(), 0, len)) {
            Err(Errno::OPNOTSUPP) => {
                let zeros = vec![0; 1 << 20];
                let write = |at: u64| self.write_all_at(&zeros[..zeros.len().min((len - at) as usize)], at);
                (self.len()?..len).step_by(zeros.len()).try_for_each(write)
            }
            allocated => Ok(allocated?),
        }
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.set_len(len)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn drop_cache(&self) -> io::Result<()> {
        Ok(fadvise(self, 0, None, Advice::DontNeed)?)
    }
}
