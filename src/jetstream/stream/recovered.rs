//! A stream between its recovery and its shard.

use std::io;

use tracing::warn;

use super::state::{Change, StreamState};
use crate::store::{self, Disk, Folder, Store};

/// A stream as it was on disk.
pub struct RecoveredStream {
    pub folder: Folder,
    pub state: StreamState,
    /// The store that an imported memory stream was read from. Its files stay until the stream is served.
    pub(super) import_files: Option<Box<Store>>,
}

impl RecoveredStream {
    pub(super) fn new(folder: Folder, state: StreamState) -> Self {
        Self { folder, state, import_files: None }
    }

    /// Recovers the stream in a folder, and blocks until that is done.
    pub fn read(disk: &dyn Disk, folder: Folder) -> io::Result<Self> {
        let state: StreamState = store::recover(disk, folder)?;
        if state.config().name.is_empty() {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "its settings cannot be read"));
        }
        Ok(Self::new(folder, state))
    }

    /// Removes the files of a stream whose restore never ended, and hands back any other.
    pub fn unless_unfinished(mut self, disk: &dyn Disk) -> Option<Self> {
        if !self.state.is_unfinished() {
            return Some(self);
        }
        warn!("Removing what was left of an interrupted restore or import of stream '{}'", self.state.config().name);
        self.state.store_mut().destroy_now(disk);
        None
    }

    /// Notes where an interrupted import had come to, ahead of anything that the broker adds.
    pub fn close_import(&mut self) {
        if let Some(mut provenance) = self.state.provenance().filter(|it| it.left_with.is_none()).cloned() {
            warn!(
                "The import of stream '{}' was interrupted; stop the broker and run it again",
                self.state.config().name
            );
            provenance.close(self.state.store().totals());
            self.state.change(Change::Imported(Box::new(provenance)));
        }
    }
}
