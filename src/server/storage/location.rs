//! Where the store is. Without a `store_dir` that is a place which outlasts the broker and a reboot, unless this user's
//! streams are in the temporary directory, where nats-server and earlier versions of corelay put theirs.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use tracing::warn;

use crate::config::JetStream;
use crate::store::Folder;

/// nats-server keeps its data in a directory of this name too, which lets a broker notice it.
const SUBDIRECTORY: &str = "jetstream";

#[derive(Debug, thiserror::Error)]
#[error("there is no home directory, and neither STATE_DIRECTORY nor XDG_DATA_HOME is set; set store_dir")]
pub struct NoDefault;

pub struct Location {
    root: PathBuf,
    /// What the operator should know about a store in the temporary directory.
    warning: Option<String>,
}

impl Location {
    /// It changes nothing on disk.
    pub fn find(settings: &JetStream) -> Result<Self, NoDefault> {
        if let Some(store_dir) = &settings.store_dir {
            return Ok(Self { root: store_dir.join(SUBDIRECTORY), warning: None });
        }
        let lasting = default_store_dir(|name| env::var_os(name), env::home_dir);
        Self::choose(lasting, &env::temp_dir().join("nats"), rustix::process::geteuid().as_raw())
    }

    fn choose(lasting: Option<PathBuf>, temporary: &Path, user: u32) -> Result<Self, NoDefault> {
        let (lasting, temporary) = (lasting.map(|dir| dir.join(SUBDIRECTORY)), temporary.join(SUBDIRECTORY));
        let shown = temporary.display();
        let (root, warning) = match lasting {
            _ if !has_streams(&temporary) => (lasting, None),
            _ if !belongs_to(&temporary, user) => {
                (lasting, Some(format!("Not serving the streams in {shown}, which belongs to another user")))
            }
            Some(root) if has_streams(&root) => {
                let warning = format!("Not serving the streams in {shown}, since {} has streams too", root.display());
                (Some(root), Some(warning))
            }
            _ => {
                let advice = lasting.map_or("a store_dir".into(), |root| root.display().to_string());
                let warning = format!("The store is in {shown}, which a reboot may empty; move it to {advice}");
                (Some(temporary), Some(warning))
            }
        };
        Ok(Self { root: root.ok_or(NoDefault)?, warning })
    }

    /// The `jetstream` directory.
    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn log_warning(&self) {
        if let Some(warning) = &self.warning {
            warn!("{warning}");
        }
    }
}

fn default_store_dir(
    variable: impl Fn(&str) -> Option<OsString>,
    home: impl FnOnce() -> Option<PathBuf>,
) -> Option<PathBuf> {
    // systemd joins a unit's state directories with colons.
    let state = variable("STATE_DIRECTORY").and_then(|list| env::split_paths(&list).next());
    state.filter(|dir| !dir.as_os_str().is_empty()).or_else(|| {
        // The XDG specification has a relative path ignored.
        let data = variable("XDG_DATA_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
        let data = data.or_else(|| Some(home().filter(|dir| dir.is_absolute())?.join(".local/share")))?;
        Some(data.join("corelay"))
    })
}

/// Whether it holds corelay's streams. nats-server's are a level further down, under their accounts' names.
fn has_streams(root: &Path) -> bool {
    let mut entries = root.join(Folder::PARENT).read_dir().into_iter().flatten().flatten();
    entries.any(|entry| entry.file_name().to_string_lossy().parse::<u64>().is_ok())
}

/// Anybody can make a directory in the temporary one, and the owner of the store's parent can replace the store.
fn belongs_to(root: &Path, user: u32) -> bool {
    let owner = |path: &Path| fs::symlink_metadata(path).map(|metadata| metadata.uid()).ok();
    owner(root) == Some(user) && root.parent().and_then(owner).is_some_and(|owner| owner == user || owner == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_the_state_directory_and_then_the_users_data_directory() {
        let default = |variables: &[(&str, &str)], home: Option<&str>| {
            let variable = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.into());
            default_store_dir(variable, || home.map(PathBuf::from)).map(|dir| dir.display().to_string())
        };
        let all = [("STATE_DIRECTORY", "/var/lib/a:/var/lib/b"), ("XDG_DATA_HOME", "/data")];
        assert_eq!(default(&all, Some("/home/u")).unwrap(), "/var/lib/a");
        assert_eq!(default(&all[1..], Some("/home/u")).unwrap(), "/data/corelay");
        let unusable = [("STATE_DIRECTORY", ""), ("XDG_DATA_HOME", "data")];
        assert_eq!(default(&unusable, Some("/home/u")).unwrap(), "/home/u/.local/share/corelay");
        assert_eq!(default(&unusable, None), None);
    }

    #[test]
    fn the_temporary_directory_is_used_only_for_streams_that_this_user_has_nowhere_else() {
        let top = tempfile::tempdir().unwrap();
        let (lasting, temporary) = (top.path().join("lasting"), top.path().join("nats"));
        let own = rustix::process::geteuid().as_raw();
        let choice = |user| {
            let Location { root, warning } = Location::choose(Some(lasting.clone()), &temporary, user).unwrap();
            (root.starts_with(&temporary), warning.is_some())
        };
        let make = |path: PathBuf| fs::create_dir_all(path).unwrap();
        make(temporary.join("jetstream/$G/streams/1"));
        make(temporary.join("jetstream/streams"));
        make(lasting.join("jetstream/streams"));
        assert_eq!(choice(own), (false, false));
        assert!(Location::choose(None, &temporary, own).is_err());
        make(temporary.join("jetstream/streams/00000001"));
        assert_eq!([choice(own), choice(own + 1)], [(true, true), (false, true)]);
        make(lasting.join("jetstream/streams/00000001"));
        assert_eq!(choice(own), (false, true));
    }
}
