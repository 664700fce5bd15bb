//! The store's root directory and its manifest. A directory that belongs to another program or a later version is left
//! untouched.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::creation::folder::make_tombstone;
use super::disk::reserve;
use super::disk::{self, Disk, Folder};
use super::recovery::replay::{Unreplayed, replay_journals};
use super::{FORMAT, FORMAT_MIN};
use crate::base::text::Text;

const MANIFEST: &str = "corelay.json";
const MANIFEST_DRAFT: &str = "corelay.json.tmp";
const MANIFEST_BYTES_MAX: u64 = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum RootError {
    #[error("another broker has it open")]
    InUse,
    #[error(
        "it holds nats-server's data (in {0}), which corelay cannot open. To move in: \
         (1) with nats-server running, run `corelay store import --from nats://HOST:PORT --store-dir NEW_DIR` \
         for each account; (2) stop the publishers and consumers, and run it again to catch up; \
         (3) stop nats-server, and start corelay with NEW_DIR as its store directory"
    )]
    NatsServer(String),
    #[error("it has format {0}, and this version of corelay reads up to format {FORMAT}; use a newer one")]
    Newer(u64),
    #[error("it has format {0}, and this version of corelay reads formats {FORMAT_MIN} to {FORMAT}")]
    Older(u64),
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
    Ok(read_root(disk)?.map(|(_, folders)| folders))
}

/// Like [`check_root`], but also returns the store's format.
fn read_root(disk: &dyn Disk) -> Result<Option<(u64, Vec<Folder>)>, RootError> {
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
    let bytes = disk.open(Path::new(MANIFEST))?.read_vec(0, MANIFEST_BYTES_MAX)?;
    match serde_json::from_str(&Text::decode(&bytes).lossy()) {
        Ok(Manifest { format }) if format > FORMAT.into() => Err(RootError::Newer(format)),
        Ok(Manifest { format }) if format >= FORMAT_MIN.into() => {
            Ok(Some((format, streams.iter().filter_map(|name| folder_named(name)).collect())))
        }
        Ok(Manifest { format: format @ 1.. }) => Err(RootError::Older(format)),
        _ => Err(RootError::NoManifest),
    }
}

/// The streams' directories, whatever the manifest says.
pub fn list_folders(disk: &dyn Disk) -> io::Result<Vec<Folder>> {
    Ok(disk.list(Path::new(Folder::PARENT))?.iter().filter_map(|name| folder_named(name)).collect())
}

fn folder_named(name: &str) -> Option<Folder> {
    name.parse().ok().filter(|&number| number < u64::MAX / 2).map(Folder).filter(|folder| folder.path().ends_with(name))
}

fn manifest_text() -> String {
    serde_json::to_string(&Manifest { format: FORMAT.into() }).expect("a number serializes") + "\n"
}

fn leftover_named(name: &str) -> Option<Folder> {
    name.strip_suffix(".tmp").or_else(|| name.strip_suffix(".new")).and_then(folder_named)
}

/// The highest number among the leftovers that [`open_root`] could not remove. A new stream needs a higher one.
pub fn last_leftover(disk: &dyn Disk) -> Option<Folder> {
    let names = disk.list(Path::new(Folder::PARENT)).unwrap_or_default();
    let in_journals = Unreplayed::read(disk).ok().and_then(|unreplayed| unreplayed.last_folder());
    names.iter().filter_map(|name| leftover_named(name)).max().max(in_journals)
}

fn write_manifest(disk: &dyn Disk) -> io::Result<()> {
    let file = disk.create(Path::new(MANIFEST_DRAFT))?;
    file.write(0, manifest_text().as_bytes())?;
    file.sync()?;
    disk.rename(Path::new(MANIFEST_DRAFT), Path::new(MANIFEST))
}

/// Overwrites the manifest in place, for a disk that has no room for a draft. A manifest lies within one sector, so a
/// crash leaves the old or the new one.
fn overwrite_manifest(disk: &dyn Disk) -> io::Result<()> {
    let file = disk.open(Path::new(MANIFEST))?;
    let len = file.len()?.min(u16::MAX.into()) as usize;
    file.write(0, format!("{:len$}", manifest_text()).as_bytes())?;
    file.sync()
}

/// Makes the store if there is none, removes what an interrupted create or delete left behind, and replays the journals.
///
/// A store of an earlier format gets a new manifest and nothing else. That is durable before any stream is written to,
/// so no older broker meets a record that it would misread.
pub fn open_root(disk: &dyn Disk) -> Result<Vec<Folder>, RootError> {
    let (format, _) = read_root(disk)?.unwrap_or_default();
    if format < FORMAT.into() {
        match reserve::with_ballast(disk, MANIFEST_BYTES_MAX, || write_manifest(disk)) {
            Err(error) if format > 0 && disk::is_full(&error) => overwrite_manifest(disk)?,
            written => written?,
        }
        if format > 0 {
            info!("The store has gone from format {format} to {FORMAT}, which earlier versions of corelay refuse");
        }
    }
    let parent = Path::new(Folder::PARENT);
    if disk.list(parent).is_err() {
        reserve::with_ballast(disk, 0, || disk.create_dir(parent))?;
    }
    reserve::sync_ballast(disk);
    // A broker that was killed may have left names that are not durable yet.
    disk.sync_dir(Path::new(""))?;
    disk.sync_dir(parent)?;
    let leftovers: Vec<_> = disk.list(parent)?.iter().filter_map(|name| leftover_named(name)).collect();
    for &folder in &leftovers {
        remove_leftover(disk, &folder.draft_path());
        // The replay may need the space, and must still see that the stream was deleted.
        _ = make_tombstone(disk, folder);
    }
    let unreplayed = replay_journals(disk)?;
    for folder in leftovers.into_iter().filter(|&folder| !unreplayed.has_entries_for(folder)) {
        remove_leftover(disk, &folder.removed_path());
    }
    disk.sync_dir(parent)?;
    let mut folders = list_folders(disk)?;
    folders.extend(unreplayed.unmade_folders());
    Ok(folders)
}

/// The remains of a deleted stream that was unreadable may be impossible to remove. They harm no other stream.
fn remove_leftover(disk: &dyn Disk, path: &Path) {
    if let Err(error) = disk::remove_if_there(disk, path) {
        warn!("Cannot remove {}: {error}", path.display());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::disk::{Image, SimDisk};

    fn format_of(image: Image) -> u64 {
        read_root(&SimDisk::new(image, 0)).unwrap().unwrap().0
    }

    #[test]
    fn a_crash_leaves_either_format_and_an_open_store_has_the_new_one() {
        let (old, mut rng) = (SimDisk::new(Image::blank(), 0), fastrand::Rng::with_seed(1));
        open_root(&old).unwrap();
        let manifest = old.create(Path::new(MANIFEST)).unwrap();
        manifest.write(0, br#"{"format":2}"#).and_then(|()| manifest.sync()).unwrap();
        let mut seen = Vec::new();
        for seed in 0..100 {
            let mut image = old.device().now.clone();
            for crash_in in [Some(seed % 10), None] {
                let disk = SimDisk::new(image, seed.into());
                disk.device().crash_in = crash_in;
                open_root(&disk).unwrap();
                disk.device().crash();
                image = disk.device().crashed.take().unwrap();
                image.cut_power(&mut rng);
                seen.push((crash_in.is_some(), format_of(image.clone())));
            }
        }
        seen.sort_unstable();
        seen.dedup();
        assert_eq!(seen, [(false, FORMAT.into()), (true, 2), (true, FORMAT.into())]);
    }
}
