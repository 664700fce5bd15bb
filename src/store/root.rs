//! The store's directory as a whole. One that belongs to another program or a later version is left untouched.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::disk::{self, Disk, Folder};
use super::{FORMAT, reserve};

const MANIFEST: &str = "corelay.json";
const MANIFEST_DRAFT: &str = "corelay.json.tmp";
const MANIFEST_BYTES_MAX: u64 = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum RootError {
    #[error("another broker has it open")]
    InUse,
    #[error("it holds nats-server's data (in {0}), which corelay cannot open; choose another directory")]
    NatsServer(String),
    #[error("it has format {0}, and this version of corelay reads up to format {FORMAT}; use a newer one")]
    Newer(u64),
    #[error(
        "its {MANIFEST} is missing or damaged; if corelay made the store, that file should hold {{\"format\": {FORMAT}}}"
    )]
    NoManifest,
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u64,
}

/// Changes nothing. Returns the streams' directories, or `None` if no store has been made here yet.
pub fn check_root(disk: &dyn Disk) -> Result<Option<Vec<Folder>>, RootError> {
    let names = disk.list(Path::new(""))?;
    // nats-server keeps each account's streams in a directory of its own.
    let is_account = |name: &&String| {
        *name != Folder::PARENT && disk.list(&Path::new(name).join("streams")).is_ok_and(|streams| !streams.is_empty())
    };
    if let Some(account) = names.iter().find(is_account) {
        return Err(RootError::NatsServer(format!("{account}/streams")));
    }
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    let streams = if has(Folder::PARENT) { disk.list(Path::new(Folder::PARENT))? } else { Vec::new() };
    if !has(MANIFEST) {
        return if streams.is_empty() { Ok(None) } else { Err(RootError::NoManifest) };
    }
    let text = disk.open(Path::new(MANIFEST))?.read_vec(0, MANIFEST_BYTES_MAX)?;
    match serde_json::from_slice(text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&text)) {
        Ok(Manifest { format }) if format > FORMAT.into() => Err(RootError::Newer(format)),
        Ok(Manifest { format: 1.. }) => Ok(Some(streams.iter().filter_map(|name| folder_named(name)).collect())),
        _ => Err(RootError::NoManifest),
    }
}

fn folder_named(name: &str) -> Option<Folder> {
    name.parse().ok().filter(|&number| number < u64::MAX / 2).map(Folder).filter(|folder| folder.path().ends_with(name))
}

/// Makes the store if there is none, and removes what an interrupted create or delete left behind.
pub fn open_root(disk: &dyn Disk) -> Result<Vec<Folder>, RootError> {
    let folders = check_root(disk)?;
    if folders.is_none() {
        let file = disk.create(Path::new(MANIFEST_DRAFT))?;
        let text = serde_json::to_string(&Manifest { format: FORMAT.into() }).expect("a number serializes") + "\n";
        file.write(0, text.as_bytes())?;
        file.sync()?;
        disk.rename(Path::new(MANIFEST_DRAFT), Path::new(MANIFEST))?;
    }
    let parent = Path::new(Folder::PARENT);
    if disk.list(parent).is_err() {
        reserve::draw_on(disk, || disk.create_dir(parent))?;
    }
    // A broker that was killed may have left names that are not durable yet.
    disk.sync_dir(Path::new(""))?;
    disk.sync_dir(parent)?;
    for name in disk.list(parent)?.iter().filter(|name| name.strip_suffix(".tmp").and_then(folder_named).is_some()) {
        disk::remove_if_there(disk, &parent.join(name))?;
    }
    disk.sync_dir(parent)?;
    Ok(folders.unwrap_or_default())
}
