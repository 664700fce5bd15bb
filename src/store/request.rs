//! Carries out a [`Request`], for a driver that may block.

use std::io;
use std::path::PathBuf;

use super::disk::{Append, AppendError, Disk, DiskFile, FileId, Read};
use super::{Completion, JournalId, JournalWrite, Request};

/// A file that a driver may keep open.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum FileName {
    Segment(FileId),
    /// It is written in whole pages and never read, so it needs no cache. Each lane of writes opens it anew, since the
    /// kernel reports a failed write only once to each open file.
    Journal(JournalId, u8),
}

impl FileName {
    pub fn path(self) -> PathBuf {
        match self {
            Self::Segment(id) => id.path(),
            Self::Journal(id, _) => id.path(),
        }
    }
}

impl Append {
    /// Writes, and syncs if asked to, on this thread. Blocks.
    fn run(self, file: io::Result<&dyn DiskFile>) -> Completion {
        let written = file.and_then(|file| file.write(self.offset.into(), &self.bytes).map(|()| file));
        let sync = |file: &dyn DiskFile| if self.is_synced { file.sync().map_err(AppendError::Sync) } else { Ok(()) };
        Completion::Appended(written.map_err(AppendError::Write).and_then(sync))
    }
}

impl JournalWrite {
    /// Writes and syncs on this thread. Blocks.
    fn run(self, file: io::Result<&dyn DiskFile>) -> Completion {
        let result =
            file.and_then(|file| file.write(self.offset.into(), self.buffer.as_slice()).and_then(|()| file.sync()));
        Completion::of_journal_write(self, result)
    }
}

impl Read {
    /// Reads on this thread. Blocks.
    fn run(mut self, file: io::Result<&dyn DiskFile>) -> Completion {
        let result = file.and_then(|file| file.read(self.offset.into(), &mut self.buffer));
        let result = result.map(|len| self.buffer.truncate(len));
        Completion::Read(self, result)
    }
}

impl Request {
    /// The file of a write or a read.
    pub fn file(&self) -> Option<FileName> {
        match self {
            Self::Append(Append { file, .. }) | Self::Read(Read { file, .. }) => Some(FileName::Segment(*file)),
            Self::Journal(write) => Some(FileName::Journal(write.id, write.lane())),
            _ => None,
        }
    }

    /// Whether the request is to close this file.
    pub fn closes(&self, name: FileName) -> bool {
        match (self, name) {
            (&Self::Close(folder, segment), FileName::Segment(id)) => {
                id.folder == folder && segment.is_none_or(|it| it == id.segment)
            }
            (&Self::CloseJournal(closed), FileName::Journal(id, _)) => id == closed,
            _ => false,
        }
    }

    /// Carries out a request that has a [`Request::file`], on this thread.
    pub fn run_on(self, file: io::Result<&dyn DiskFile>) -> Completion {
        match self {
            Self::Append(append) => append.run(file),
            Self::Read(read) => read.run(file),
            Self::Journal(write) => write.run(file),
            _ => panic!("the request has no file"),
        }
    }

    /// Carries out the request on this thread, and keeps no file open afterwards.
    pub fn run(self, disk: &dyn Disk) -> Option<Completion> {
        match (self.file().map(|name| disk.open(&name.path())), self) {
            (Some(Ok(file)), request) => Some(request.run_on(Ok(&*file))),
            (Some(Err(error)), request) => Some(request.run_on(Err(error))),
            (None, Self::Job(job) | Self::BackgroundJob(job)) => Some(Completion::Job(job(disk))),
            (None, _) => None,
        }
    }
}
