//! Where the servers of a comparison keep their files: a fresh directory for each run, which goes when the run ends.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::base::text::printable;
use crate::tools::bench::BenchError;
use crate::tools::bench::scenario::Scenario;
use crate::tools::bench::units::show_bytes;

/// The magic numbers of `statfs`. ext2 and ext3 share ext4's.
const FILESYSTEMS: [(u32, &str); 9] = [
    (0xef53, "ext4"),
    (0x5846_5342, "XFS"),
    (0x9123_683e, "Btrfs"),
    (0x2fc1_2fc1, "ZFS"),
    (0xf2f5_2010, "F2FS"),
    (0x794c_7630, "overlayfs"),
    (0x6969, "NFS"),
    (0x0102_1994, "tmpfs"),
    (0x8584_58f6, "ramfs"),
];

/// The directory in which stores are made.
pub struct StoreRoot {
    /// Absolute, and fit to stand in a config file.
    path: String,
    pub filesystem: String,
    free_bytes: u64,
}

impl StoreRoot {
    pub fn open(path: &Path) -> Result<Self, BenchError> {
        let absolute =
            fs::create_dir_all(path).and_then(|()| fs::canonicalize(path)).map_err(BenchError::write(path))?;
        let Some(text) = absolute.to_str().filter(|text| !text.contains(char::is_control)) else {
            let shown = printable(absolute.as_os_str().as_encoded_bytes());
            return Err(BenchError::Input(format!("{shown}: a config file cannot name this; choose a --store-dir")));
        };
        let stats = rustix::fs::statfs(text).map_err(BenchError::system("examine the store's filesystem"))?;
        let known = FILESYSTEMS.iter().find(|(magic, _)| *magic == stats.f_type as u32);
        let root = Self {
            path: text.into(),
            filesystem: known.map_or(format!("filesystem {:#x}", stats.f_type), |(_, name)| (*name).into()),
            free_bytes: stats.f_bavail.saturating_mul(stats.f_bsize as u64),
        };
        // A directory that cannot be written should cost no measurements.
        root.fresh()?;
        Ok(root)
    }

    /// Whether a sync there does nothing.
    pub fn is_in_memory(&self) -> bool {
        ["tmpfs", "ramfs"].contains(&self.filesystem.as_str())
    }

    pub fn check_room(&self, load: &Scenario) -> Result<(), BenchError> {
        if load.stored_bytes_max() <= self.free_bytes {
            return Ok(());
        }
        let (needed, free) = (show_bytes(load.stored_bytes_max() as f64), show_bytes(self.free_bytes as f64));
        Err(BenchError::TooLarge(format!("a run may store {needed}, and {free} are free; choose a --store-dir")))
    }

    pub fn fresh(&self) -> Result<StoreDir, BenchError> {
        let path = PathBuf::from(format!("{}/store-{:016x}", self.path, fastrand::u64(..)));
        // It may come to hold a password and a key.
        DirBuilder::new().mode(0o700).create(&path).map_err(BenchError::write(Path::new(&self.path)))?;
        Ok(StoreDir(path))
    }
}

/// A directory that is removed when this is dropped.
pub struct StoreDir(PathBuf);

impl StoreDir {
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for StoreDir {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.0) {
            eprintln!("corelay bench: cannot remove {}: {error}", self.0.display());
        }
        // Otherwise the next run's first sync would pay for the removal.
        let _ = self.0.parent().map(|root| File::open(root)?.sync_all());
    }
}
