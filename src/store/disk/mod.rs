//! The interface to a disk, real or simulated. All of a store's I/O goes through it.
//!
//! A store never calls [`Disk`] while it serves. It hands out [`Request`](super::Request)s, which a driver carries out in any order
//! and answers with [`Completion`](super::Completion)s.

pub mod checkpoint_file;
pub mod reserve;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::reserve::Reserve;

pub const SEGMENT_BYTES_MIN: u32 = 64 << 10;

pub const SEGMENT_BYTES_MAX: u32 = 64 << 20;

/// The unit in which a filesystem writes, and so the most that one bad or half-written sector takes with it.
pub const PAGE_BYTES: usize = 4096;

/// A read that fails this many times in a row is taken to have met a bad sector.
pub const READ_TRIES_MAX: u8 = 3;

pub const CHECKPOINT: &str = "checkpoint";

/// Blocking operations on paths inside the store's directory. A file's bytes are durable after its `sync`, and a change
/// to a directory after `sync_dir`.
pub trait Disk: Send + Sync {
    fn open(&self, path: &Path) -> io::Result<Box<dyn DiskFile>>;
    /// Creates an empty file, replacing any that is there.
    fn create(&self, path: &Path) -> io::Result<Box<dyn DiskFile>>;
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    /// The names in a directory, sorted.
    fn list(&self, path: &Path) -> io::Result<Vec<String>>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes a file, or a directory with all that it holds.
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn sync_dir(&self, path: &Path) -> io::Result<()>;
    fn space(&self) -> io::Result<Space>;
    fn reserve(&self) -> &Reserve;

    /// The largest size that any file may have.
    fn file_bytes_max(&self) -> u64 {
        u64::MAX
    }
}

pub trait DiskFile {
    fn len(&self) -> io::Result<u64>;
    /// Returns a length beyond which the file holds only zeros.
    fn data_len(&self) -> io::Result<u64>;
    /// Fills as much of `buffer` as the file has, and returns how much that was.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize>;
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// Extends the file with zeros, and reserves their space so that overwriting them cannot find the disk full.
    fn allocate(&self, len: u64) -> io::Result<()>;
    fn truncate(&self, len: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;

    /// The file's length without its holes, which take no space on the disk.
    fn allocated_len(&self) -> io::Result<u64> {
        self.len()
    }

    /// Drops the file's cached pages, so that reads show what the disk holds. Call it after a sync, even a failed one.
    fn drop_cache(&self) -> io::Result<()> {
        Ok(())
    }

    /// Reads up to `len` bytes.
    fn read_vec(&self, offset: u64, len: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len as usize];
        let len = self.read(offset, &mut bytes)?;
        bytes.truncate(len);
        Ok(bytes)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

/// A stream's directory. It is named by a number, so that no name from a client reaches the filesystem.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Folder(pub u64);

impl Folder {
    pub const PARENT: &str = "streams";

    pub fn name(self) -> String {
        format!("{:08}", self.0)
    }

    pub fn path(self) -> PathBuf {
        Path::new(Self::PARENT).join(self.name())
    }

    /// The directory's path until it is durable. Start-up removes any directory with such a name.
    pub fn draft_path(self) -> PathBuf {
        self.path().with_extension("new")
    }

    /// The directory's path once its stream is deleted. Start-up removes those too.
    pub fn removed_path(self) -> PathBuf {
        self.path().with_extension("tmp")
    }
}

/// Names a segment: one of the files that hold a stream's records. A stream never reuses a number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentId {
    pub number: u64,
    pub form: Form,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Form {
    Log,
    /// A segment that compaction wrote. It holds only old messages, and is never replayed.
    Pack,
    /// A pack that is stored compressed. Offsets and lengths refer to its uncompressed contents.
    CompressedPack,
}

impl Form {
    /// A checkpoint stores a form as its position in this list.
    pub const ALL: [Self; 3] = [Self::Log, Self::Pack, Self::CompressedPack];

    fn extension(self) -> &'static str {
        match self {
            Self::Log => "log",
            Self::Pack => "pack",
            Self::CompressedPack => "zpack",
        }
    }
}

impl SegmentId {
    pub const fn log(number: u64) -> Self {
        Self { number, form: Form::Log }
    }

    pub fn name(self) -> String {
        format!("{:012}.{}", self.number, self.form.extension())
    }

    pub fn from_name(name: &str) -> Option<Self> {
        let (number, extension) = name.split_once('.')?;
        let number = number.parse().ok().filter(|&number| number < u64::MAX / 2)?;
        let form = Form::ALL.into_iter().find(|form| form.extension() == extension)?;
        Some(Self { number, form }).filter(|id| id.name() == name)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileId {
    pub folder: Folder,
    pub segment: SegmentId,
}

impl FileId {
    pub fn path(self) -> PathBuf {
        self.folder.path().join(self.segment.name())
    }
}

/// A range of bytes in a segment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Span {
    pub offset: u32,
    pub len: u32,
}

impl Span {
    pub fn end(self) -> u32 {
        self.offset.saturating_add(self.len)
    }
}

pub struct Append {
    pub file: FileId,
    pub offset: u32,
    /// The driver drops its reference to the bytes before it reports the completion.
    pub bytes: Arc<Vec<u8>>,
    /// Sync the file after the write.
    pub is_synced: bool,
}

#[derive(Debug)]
pub enum AppendError {
    Write(io::Error),
    Sync(io::Error),
}

pub struct Read {
    pub file: FileId,
    pub offset: u32,
    /// The buffer's length says how much to read. The driver truncates it if the file ends sooner.
    pub buffer: Vec<u8>,
}

/// Whether the medium itself failed, so that trying again is unlikely to help.
pub fn is_medium_error(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EIO | libc::EBADMSG | libc::EUCLEAN))
}

pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

pub fn is_full_or_too_large(error: &io::Error) -> bool {
    is_full(error) || error.kind() == io::ErrorKind::FileTooLarge
}

/// Whether the same work may succeed once space, memory or descriptors are free.
pub fn is_transient(error: &io::Error) -> bool {
    is_full_or_too_large(error) || matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}

/// The offset up to which messages may fill a segment. The rest of the largest possible file is kept for records that
/// need no admission.
pub fn log_bytes_max(disk: &dyn Disk) -> u64 {
    disk.file_bytes_max() / 4 * 3
}

/// Removes a file or directory, and succeeds if it is already gone.
pub fn open_or_create(disk: &dyn Disk, path: &Path) -> io::Result<Box<dyn DiskFile>> {
    match disk.open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => disk.create(path),
        file => file,
    }
}

pub fn remove_if_there(disk: &dyn Disk, path: &Path) -> io::Result<()> {
    disk.remove(path).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Reads `len` bytes, with zeros beyond the file's end. A bad sector reads as all ones, so that it is not mistaken for
/// a torn write.
pub fn read_around_damage(file: &dyn DiskFile, start: u64, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    if file.read(start, &mut bytes).is_ok() {
        return Ok(bytes);
    }
    let (first, rest) = bytes.split_at_mut(len.min(PAGE_BYTES - start as usize % PAGE_BYTES));
    let mut offset = start;
    for page in [first].into_iter().chain(rest.chunks_mut(PAGE_BYTES)) {
        match (1..READ_TRIES_MAX).fold(file.read(offset, page), |got, _| got.or_else(|_| file.read(offset, page))) {
            Err(error) if is_medium_error(&error) => page.fill(0xff),
            read => _ = read?,
        }
        offset += page.len() as u64;
    }
    Ok(bytes)
}
