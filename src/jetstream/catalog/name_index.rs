//! `names.json` says which stream each directory holds, so that one whose own files cannot be read keeps its name.
//!
//! It is only a second copy, and is written soon after a change rather than with it. It may therefore lack a new stream
//! or list a deleted one, but it never misnames one: no directory gets a number that it still lists.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::jetstream::Service;
use crate::jetstream::api::{StreamConfig, is_zero};
use crate::jetstream::stream::state::StreamDefinition;
use crate::store::{Disk, Folder};
use crate::subject::is_valid_filter;

const FILE: &str = "names.json";
const DRAFT: &str = "names.json.tmp";
/// A longer file counts as damaged.
const FILE_BYTES_MAX: u64 = 1 << 30;

/// What a stream keeps to itself while it is offline.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Identity {
    pub account: String,
    pub name: String,
    pub subjects: Vec<String>,
    #[serde(skip_serializing_if = "is_zero")]
    no_ack: bool,
    #[serde(skip_serializing_if = "is_zero")]
    max_bytes: i64,
}

impl Identity {
    /// `None` unless the note holds a stream's config.
    pub fn in_note(note: &[u8]) -> Option<Self> {
        StreamDefinition::in_note(note).map(|it| Self::new(&it.account, &it.config))
    }

    pub fn new(account: &str, config: &StreamConfig) -> Self {
        Self {
            account: account.into(),
            name: config.name.clone(),
            subjects: config.subjects.clone(),
            no_ack: config.no_ack,
            max_bytes: config.max_bytes.max(0),
        }
    }

    pub fn into_config(self) -> StreamConfig {
        let Self { name, subjects, no_ack, max_bytes, .. } = self;
        StreamConfig { name, subjects, no_ack, max_bytes, ..StreamConfig::default() }
    }

    pub fn is_named_as(&self, other: &Self) -> bool {
        self.account == other.account && self.name == other.name
    }

    fn is_valid(&self) -> bool {
        !self.name.is_empty() && self.subjects.iter().all(|subject| is_valid_filter(subject.as_bytes()))
    }
}

/// The file's contents, as they were last read or written.
#[derive(Default)]
pub struct NameIndex {
    by_folder: BTreeMap<u64, Identity>,
    /// The registry's, when the two last agreed.
    revision: Option<u64>,
}

impl NameIndex {
    /// One that is missing or damaged is empty.
    pub fn read(disk: &dyn Disk) -> Self {
        let text = disk.open(Path::new(FILE)).and_then(|file| file.read_vec(0, file.len()?.min(FILE_BYTES_MAX)));
        let mut by_folder: BTreeMap<u64, Identity> =
            serde_json::from_slice(&text.unwrap_or_default()).unwrap_or_default();
        by_folder.retain(|&number, identity| number < u64::MAX / 2 && identity.is_valid());
        Self { by_folder, revision: None }
    }

    pub fn get(&self, folder: Folder) -> Option<&Identity> {
        self.by_folder.get(&folder.0)
    }

    pub fn last_folder(&self) -> Option<Folder> {
        self.by_folder.last_key_value().map(|(&number, _)| Folder(number))
    }

    /// Writes the file again if the broker's streams have changed. It blocks.
    pub fn follow(&mut self, service: &Service, disk: &dyn Disk) -> io::Result<()> {
        let revision = Some(service.registry.revision());
        if revision == self.revision {
            return Ok(());
        }
        let streams = service.registry.file_streams().into_iter();
        let by_folder = streams.map(|(folder, account, config)| (folder.0, Identity::new(&account, &config))).collect();
        if by_folder != self.by_folder {
            write(disk, &by_folder).inspect_err(|_| _ = disk.remove(Path::new(DRAFT)))?;
        }
        *self = Self { by_folder, revision };
        Ok(())
    }
}

fn write(disk: &dyn Disk, by_folder: &BTreeMap<u64, Identity>) -> io::Result<()> {
    let file = disk.create(Path::new(DRAFT))?;
    file.write(0, &serde_json::to_vec(by_folder)?)?;
    file.sync()?;
    disk.rename(Path::new(DRAFT), Path::new(FILE))?;
    disk.sync_dir(Path::new(""))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::disk::{Image, SimDisk};

    #[test]
    fn it_reads_back_without_what_no_stream_could_have() {
        let disk = SimDisk::new(Image::blank(), 0);
        assert_eq!(NameIndex::read(&disk).last_folder(), None);
        let named = |name: &str, subject: &str| Identity {
            account: "A".into(),
            name: name.into(),
            subjects: vec![subject.into()],
            ..Identity::default()
        };
        let entries =
            [(3, named("S", "s.>")), (4, named("", "t")), (5, named("U", "u..")), (u64::MAX, named("V", "v"))];
        write(&disk, &entries.into()).unwrap();
        let index = NameIndex::read(&disk);
        assert_eq!((index.get(Folder(3)), index.last_folder()), (Some(&named("S", "s.>")), Some(Folder(3))));
    }
}
