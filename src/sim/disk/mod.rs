//! A disk that keeps only what [`Disk`] promises, and that fills up, fails and flips bits when it is told to.
//!
//! A crash does not stop its user. It takes an [`Image`] between two operations, from which the next broker starts.

mod damage;
mod file;
mod tests;
mod tree;

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;

pub use self::damage::{DamagedMessage, Hit};
use self::tree::{Directory, Inode, Tree, name_of, room_for};
use crate::store::{Disk, DiskFile, Folder, Reserve, Space};

pub const TOTAL_BYTES: usize = 256 << 20;
const READ_FAILURES_IN_A_ROW_MAX: u8 = 2;

/// What the store is doing, as far as its operations tell.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Creation,
    Deletion,
    RollOver,
    Checkpoint,
    Compaction,
}

/// Decides which unsynced changes a power cut loses.
struct Loss<'a> {
    rng: &'a mut Rng,
    percent: u8,
    /// In each file, a page that was being written is wiped, with whatever it held that was synced.
    spoils_page: bool,
}

impl Loss<'_> {
    fn strikes(&mut self) -> bool {
        self.rng.u8(..100) < self.percent
    }
}

/// A disk, and the kernel's cache of it, at one moment.
#[derive(Clone)]
pub struct Image {
    tree: Tree,
    total_bytes: usize,
    /// What other programs have taken.
    foreign_bytes: usize,
    /// As on Btrfs, every write needs free space, even over what is allocated or written. Cutting a file may, too.
    pub copies_on_write: bool,
    /// A bit has been flipped at some time. Compaction copies a damaged record as it is, so that may now be in any file.
    pub may_have_damage: bool,
}

impl Image {
    pub fn blank() -> Self {
        Self::of_size(TOTAL_BYTES)
    }

    pub fn of_size(total_bytes: usize) -> Self {
        Self { tree: Tree::new(), total_bytes, foreign_bytes: 0, copies_on_write: false, may_have_damage: false }
    }

    pub fn cut_power(&mut self, rng: &mut Rng) {
        let percent = [0, 3, 20, 50, 50, 80, 100, 100][rng.usize(..8)];
        let spoils_page = rng.u8(..3) == 0;
        self.tree.cut_power(&mut Loss { rng, percent, spoils_page });
    }

    pub fn flip_bit(&mut self, rng: &mut Rng) -> Option<Hit> {
        let hit = damage::flip_bit(&mut self.tree, rng)?;
        self.may_have_damage = true;
        Some(hit)
    }

    /// Whether these bytes are in any file, or could be after a power cut.
    pub fn holds(&mut self, bytes: &[u8]) -> bool {
        self.tree.holds(bytes)
    }

    /// The same files on a large disk that no other program uses, and that writes in place.
    pub fn with_room(&self) -> Self {
        Self { tree: self.tree.clone(), may_have_damage: self.may_have_damage, ..Self::of_size(16 * TOTAL_BYTES) }
    }

    pub fn has_flipped_bit(&self, folder: Folder) -> bool {
        let directory = self.tree.find(&folder.path()).and_then(|inode| self.tree.directory(inode));
        directory.is_ok_and(|it| it.names.values().any(|&inode| self.tree.file(inode).has_flipped_bit))
    }

    pub fn has_file(&self, path: &str) -> bool {
        self.tree.find(path.as_ref()).is_ok()
    }

    /// Another program takes all the space but this.
    pub fn fill(&mut self, free_bytes: usize) {
        self.foreign_bytes = self.total_bytes.saturating_sub(self.tree.used_bytes() + room_for(free_bytes));
    }

    pub fn free(&mut self) {
        self.foreign_bytes = 0;
    }

    pub fn is_filled(&self) -> bool {
        self.foreign_bytes > 0
    }

    fn free_bytes(&self) -> usize {
        self.total_bytes.saturating_sub(self.foreign_bytes + self.tree.used_bytes())
    }
}

pub struct Device {
    pub now: Image,
    /// Operations until the crash.
    pub crash_in: Option<u32>,
    pub crashed: Option<Image>,
    /// Writes and syncs until one fails.
    pub failure_in: Option<u32>,
    pub read_failure_percent: u8,
    /// How often opening a file or a directory finds no descriptor.
    pub descriptor_failure_percent: u8,
    /// As `ulimit -f` sets it.
    pub file_bytes_max: u64,
    /// How many operations it has failed, for any reason but a lack of space.
    pub failures: u32,
    /// One of those was a write or a sync.
    pub has_failed_write: bool,
    /// An append that holds these bytes adds to `torn`.
    pub tears_appends_with: Option<&'static [u8]>,
    /// The disk as it would be if the power were cut in such an append, for the end of each of its records.
    pub torn: Vec<Image>,
    /// The first that has shown since this was taken.
    pub activity: Option<Activity>,
    read_failures: BTreeMap<(Inode, u64), u8>,
    rng: Rng,
}

fn is_due(countdown: &mut Option<u32>) -> bool {
    let is_due = *countdown == Some(0);
    *countdown = countdown.and_then(|left| left.checked_sub(1));
    is_due
}

fn error(code: i32) -> io::Error {
    io::Error::from_raw_os_error(code)
}

impl Device {
    pub fn crash(&mut self) {
        self.crashed.get_or_insert_with(|| self.now.clone());
    }

    /// Comes before each operation that changes something.
    fn begin(&mut self) {
        if is_due(&mut self.crash_in) {
            self.crash();
        }
    }

    fn fails(&mut self) -> bool {
        let fails = is_due(&mut self.failure_in);
        self.failures += u32::from(fails);
        self.has_failed_write |= fails;
        fails
    }

    /// A disk tears a write between sectors, and with other lengths of payload any record could end where a sector does.
    /// A journal's writes are whole or absent, so one with those bytes is refused, and they go to their segment.
    fn record_tears(&mut self, inode: Inode, offset: usize, bytes: &[u8]) -> io::Result<()> {
        if self.tears_appends_with.is_none_or(|marker| memchr::memmem::find(bytes, marker).is_none()) {
            return Ok(());
        }
        if self.now.tree.named_files().iter().any(|&(name, it)| it == inode && damage::is_journal(name)) {
            return Err(error(libc::ENOSPC));
        }
        for len in [0].into_iter().chain(damage::record_ends(bytes)) {
            let mut image = self.now.clone();
            let file = image.tree.file_mut(inode);
            file.write(offset, &bytes[..len]);
            file.sync();
            self.torn.push(image);
        }
        Ok(())
    }

    fn take_descriptor(&mut self) -> io::Result<()> {
        let fails = self.descriptor_failure_percent > 0 && self.rng.u8(..100) < self.descriptor_failure_percent;
        if fails { Err(error(libc::EMFILE)) } else { Ok(()) }
    }

    fn check_size(&self, len: u64) -> io::Result<()> {
        if len > self.file_bytes_max { Err(error(libc::EFBIG)) } else { Ok(()) }
    }

    fn cannot_copy(&self, len: usize) -> bool {
        self.now.copies_on_write && self.now.free_bytes() < len
    }

    fn note(&mut self, activity: Activity) {
        self.activity.get_or_insert(activity);
    }

    fn add(&mut self, path: &Path, is_directory: bool) -> io::Result<Inode> {
        if self.now.is_filled() && self.now.free_bytes() == 0 && self.rng.bool() {
            return Err(error(libc::ENOSPC));
        }
        self.now.tree.add(path, is_directory)
    }

    /// How much of this length the file can have.
    fn reach(&self, inode: Inode, len: usize) -> usize {
        let room = room_for(self.now.tree.file(inode).len);
        if len <= room { len } else { len.min(room + self.now.free_bytes()) }
    }

    fn remove(&mut self, path: &Path) -> io::Result<()> {
        let inode = self.now.tree.find(path)?;
        let names = self.now.tree.directory(inode).map(|directory| directory.names.clone()).unwrap_or_default();
        names.keys().try_for_each(|name| self.remove(&path.join(name)))?;
        self.begin();
        self.now.tree.link(path, None)
    }
}

#[derive(Clone)]
pub struct SimDisk(Arc<Mutex<Device>>, Arc<Reserve>);

struct Handle(SimDisk, Inode);

impl SimDisk {
    pub fn new(mut image: Image, seed: u64) -> Self {
        image.tree.collect_garbage();
        let device = Device {
            now: image,
            crash_in: None,
            crashed: None,
            failure_in: None,
            read_failure_percent: 0,
            descriptor_failure_percent: 0,
            file_bytes_max: u64::MAX,
            failures: 0,
            has_failed_write: false,
            tears_appends_with: None,
            torn: Vec::new(),
            activity: None,
            read_failures: BTreeMap::new(),
            rng: Rng::with_seed(seed),
        };
        Self(Arc::new(Mutex::new(device)), Arc::default())
    }

    pub fn device(&self) -> MutexGuard<'_, Device> {
        self.0.lock().expect("a panic ends the run")
    }

    fn changing(&self) -> MutexGuard<'_, Device> {
        let mut device = self.device();
        device.begin();
        device
    }
}

impl Disk for SimDisk {
    fn open(&self, path: &Path) -> io::Result<Box<dyn DiskFile>> {
        self.device().take_descriptor()?;
        Ok(Box::new(Handle(self.clone(), self.device().now.tree.find(path)?)))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn DiskFile>> {
        let mut device = self.changing();
        device.take_descriptor()?;
        match name_of(path).rsplit_once('.') {
            Some((_, "log")) => device.note(Activity::RollOver),
            Some((_, "pack" | "zpack")) => device.note(Activity::Compaction),
            Some(("checkpoint", _)) => device.note(Activity::Checkpoint),
            _ => {}
        }
        let inode = device.now.tree.find(path).or_else(|_| device.add(path, false))?;
        device.now.tree.file_mut(inode).set_len(0);
        Ok(Box::new(Handle(self.clone(), inode)))
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        let mut device = self.changing();
        device.note(Activity::Creation);
        if device.now.tree.find(path).is_ok() { Err(error(libc::EEXIST)) } else { device.add(path, true).map(drop) }
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        self.device().take_descriptor()?;
        let tree = &self.device().now.tree;
        Ok(tree.directory(tree.find(path)?)?.names.keys().cloned().collect())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut device = self.changing();
        if from.starts_with(Folder::PARENT) {
            device.note(Activity::Deletion);
        }
        device.now.tree.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.device().remove(path)
    }

    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        let mut device = self.changing();
        if device.fails() { Err(error(libc::EIO)) } else { device.now.tree.directory_mut(path).map(Directory::sync) }
    }

    fn space(&self) -> io::Result<Space> {
        let image = &self.device().now;
        Ok(Space { total_bytes: image.total_bytes as u64, free_bytes: image.free_bytes() as u64 })
    }

    fn reserve(&self) -> &Reserve {
        &self.1
    }

    fn file_bytes_max(&self) -> u64 {
        self.device().file_bytes_max
    }
}

impl DiskFile for Handle {
    fn len(&self) -> io::Result<u64> {
        Ok(self.0.device().now.tree.file(self.1).len as u64)
    }

    fn data_len(&self) -> io::Result<u64> {
        let device = self.0.device();
        let file = device.now.tree.file(self.1);
        Ok(room_for(file.data.len()).min(file.len) as u64)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let device = &mut *self.0.device();
        if device.rng.u8(..100) < device.read_failure_percent {
            let failures = device.read_failures.entry((self.1, offset)).or_default();
            if *failures < READ_FAILURES_IN_A_ROW_MAX {
                (*failures, device.failures) = (*failures + 1, device.failures + 1);
                return Err(error(libc::EIO));
            }
        }
        Ok(device.now.tree.file(self.1).read(offset as usize, buffer))
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (mut device, offset) = (self.0.changing(), offset as usize);
        device.check_size((offset + bytes.len()) as u64)?;
        device.record_tears(self.1, offset, bytes)?;
        if device.cannot_copy(bytes.len()) {
            if device.rng.bool() {
                return Err(error(libc::ENOSPC));
            }
            device.now.tree.file_mut(self.1).is_overdrawn = true;
        }
        let fits = device.reach(self.1, offset + bytes.len()).saturating_sub(offset);
        let (len, result) = match device.fails() {
            true => (device.rng.usize(..=fits), Err(error(libc::EIO))),
            false if fits < bytes.len() => (fits, Err(error(libc::ENOSPC))),
            false => (fits, Ok(())),
        };
        // A kill can end a write between two of its pages.
        let first = (room_for(offset + device.rng.usize(..=len)) - offset).min(len);
        device.now.tree.file_mut(self.1).write(offset, &bytes[..first]);
        if (1..len).contains(&first) {
            device.begin();
        }
        device.now.tree.file_mut(self.1).write(offset + first, &bytes[first..len]);
        result
    }

    fn allocate(&self, len: u64) -> io::Result<()> {
        let mut device = self.0.changing();
        device.check_size(len)?;
        let reach = device.reach(self.1, len as usize);
        let file = device.now.tree.file_mut(self.1);
        file.set_len(reach.max(file.len));
        if reach < len as usize { Err(error(libc::ENOSPC)) } else { Ok(()) }
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        let mut device = self.0.changing();
        if device.cannot_copy(1) && device.rng.bool() {
            return Err(error(libc::ENOSPC));
        }
        device.now.tree.file_mut(self.1).set_len(len as usize);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let device = &mut *self.0.changing();
        if device.fails() {
            device.now.tree.file_mut(self.1).fail_to_sync(&mut device.rng);
            return Err(error(libc::EIO));
        }
        if device.now.tree.file(self.1).is_overdrawn {
            let file = device.now.tree.file_mut(self.1);
            file.is_overdrawn = false;
            file.fail_to_sync(&mut device.rng);
            return Err(error(libc::ENOSPC));
        }
        if !device.now.tree.file(self.1).is_synced() {
            device.now.tree.file_mut(self.1).sync();
        }
        Ok(())
    }

    fn drop_cache(&self) -> io::Result<()> {
        self.0.device().now.tree.file_mut(self.1).drop_cache();
        Ok(())
    }
}
