//! Stands in for the files of a stream whose creation is in a journal, and whose directory has not been made.

use std::io;
use std::path::Path;

use crate::store::creation::folder::{FIRST_SEGMENT, NewFolder};
use crate::store::disk::{CHECKPOINT, DiskFile, SEGMENT_BYTES_MIN, checkpoint_file};

/// It reads as the file will, and has no space for a change.
pub struct UnmadeFile(Vec<u8>);

impl UnmadeFile {
    pub fn names() -> Vec<String> {
        vec![FIRST_SEGMENT.name(), CHECKPOINT.into()]
    }

    /// `None` unless the new directory has a file at `path`.
    pub fn at(new: &NewFolder, path: &Path) -> Option<Self> {
        match path.strip_prefix(new.folder.path()).ok()?.to_str()? {
            CHECKPOINT => Some(Self(checkpoint_file::doubled(&new.checkpoint))),
            name if name == FIRST_SEGMENT.name() => {
                let mut bytes = new.segment_header();
                bytes.resize(SEGMENT_BYTES_MIN as usize, 0);
                Some(Self(bytes))
            }
            _ => None,
        }
    }
}

impl DiskFile for UnmadeFile {
    fn len(&self) -> io::Result<u64> {
        Ok(self.0.len() as u64)
    }

    fn data_len(&self) -> io::Result<u64> {
        self.len()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        io::Read::read(&mut self.0.get(offset as usize..).unwrap_or_default(), buffer)
    }

    fn write(&self, _: u64, _: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::StorageFull.into())
    }

    fn allocate(&self, _: u64) -> io::Result<()> {
        Err(io::ErrorKind::StorageFull.into())
    }

    fn truncate(&self, _: u64) -> io::Result<()> {
        Err(io::ErrorKind::StorageFull.into())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}
