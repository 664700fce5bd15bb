//! Carries out a [`Request`], for a driver that may block.

use std::io;

use super::disk::{Append, AppendError, Disk, DiskFile, FileId, Read};
use super::{Completion, Request};

impl Append {
    /// Writes, and syncs if asked to, on this thread. Blocks.
    pub fn run(self, file: io::Result<&dyn DiskFile>) -> Completion {
        let written = file.and_then(|file| file.write(self.offset.into(), &self.bytes).map(|()| file));
        let sync = |file: &dyn DiskFile| if self.is_synced { file.sync().map_err(AppendError::Sync) } else { Ok(()) };
        Completion::Appended(written.map_err(AppendError::Write).and_then(sync))
    }
}

impl Read {
    /// Reads on this thread. Blocks.
    pub fn run(mut self, file: io::Result<&dyn DiskFile>) -> Completion {
        let result = file.and_then(|file| file.read(self.offset.into(), &mut self.buffer));
        let result = result.map(|len| self.buffer.truncate(len));
        Completion::Read(self, result)
    }
}

impl Request {
    /// The file of an append or a read.
    pub fn file(&self) -> Option<FileId> {
        if let Self::Append(Append { file, .. }) | Self::Read(Read { file, .. }) = self { Some(*file) } else { None }
    }

    /// Carries out the request on this thread, and keeps no file open afterwards.
    pub fn run(self, disk: &dyn Disk) -> Option<Completion> {
        fn with<T>(file: io::Result<Box<dyn DiskFile>>, run: impl FnOnce(io::Result<&dyn DiskFile>) -> T) -> T {
            match file {
                Ok(file) => run(Ok(&*file)),
                Err(error) => run(Err(error)),
            }
        }
        match self {
            Self::Append(append) => Some(with(disk.open(&append.file.path()), |file| append.run(file))),
            Self::Read(read) => Some(with(disk.open(&read.file.path()), |file| read.run(file))),
            Self::Job(job) | Self::BackgroundJob(job) => Some(Completion::Job(job(disk))),
            Self::Close(..) => None,
        }
    }
}
