//! Decides when a stream that could not be opened is tried again: soon after its files change, and otherwise at growing
//! intervals, since a cause such as a lack of descriptors passes without a trace.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::throttle::Throttle;
use crate::driver::RealDisk;
use crate::jetstream::Service;
use crate::store::Folder;

/// Files must have been left alone for this long, so that a segment which is being copied in does not pass for torn.
const WAIT_MIN: Duration = Duration::from_secs(1);
const WAIT_MAX: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Reopener {
    schedules: HashMap<Folder, Schedule>,
    looking: Throttle,
}

impl Reopener {
    /// Returns whether it has tried any, in which case the shards must look for streams to take over.
    pub fn try_due(&mut self, service: &Service, disk: &RealDisk) -> bool {
        let (fingerprint_of, began) = (|folder: Folder| fingerprint(&disk.root().join(folder.path())), Instant::now());
        if !self.looking.allows(began) {
            return false;
        }
        let mut earlier = std::mem::take(&mut self.schedules);
        for folder in service.unopened_folders() {
            let now_seen = fingerprint_of(folder);
            let unchanged = earlier.remove(&folder).filter(|schedule| schedule.fingerprint == now_seen);
            self.schedules.insert(folder, unchanged.unwrap_or_else(|| Schedule::new(began, now_seen)));
        }
        self.looking.note_run(began, Instant::now());
        let mut has_tried = false;
        for (&folder, schedule) in self.schedules.iter_mut().filter(|(_, schedule)| schedule.due <= began) {
            service.reopen(disk, folder);
            schedule.note_attempt(Instant::now(), fingerprint_of(folder));
            has_tried = true;
        }
        has_tried
    }
}

struct Schedule {
    fingerprint: u64,
    wait: Duration,
    due: Instant,
}

impl Schedule {
    fn new(now: Instant, fingerprint: u64) -> Self {
        Self { fingerprint, wait: WAIT_MIN, due: now + WAIT_MIN }
    }

    /// What the attempt itself has written is no reason for another.
    fn note_attempt(&mut self, now: Instant, fingerprint: u64) {
        let wait = (self.wait * 2).min(WAIT_MAX);
        *self = Self { fingerprint, wait, due: now + wait };
    }
}

/// It changes with the contents, the owner or the mode of the directory or of any file in it.
fn fingerprint(directory: &Path) -> u64 {
    let files = directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.metadata());
    let state = |metadata: Metadata| (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec());
    let mut hasher = DefaultHasher::new();
    files.chain([fs::metadata(directory)]).for_each(|metadata| metadata.ok().map(state).hash(&mut hasher));
    hasher.finish()
}
