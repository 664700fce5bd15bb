//! Start-up, reload and shutdown.

mod advice;
mod broker;
mod cgroup;
mod changes;
mod endpoints;
mod lame_duck;
mod listener;
mod log;
mod machine;
mod process;
mod reload;
mod run_files;
mod storage;
mod systemd;

use std::ffi::OsString;
use std::path::Path;

pub use broker::{Broker, StartError};
pub(crate) use machine::raise_limit;
pub(crate) use process::run;
pub use reload::ReloadError;

/// The name that the program was started under, which is `nats-server` where it has taken that one's place.
fn program_name() -> OsString {
    let started_as = std::env::args_os().next().unwrap_or_default();
    Path::new(&started_as).file_name().unwrap_or("corelay".as_ref()).into()
}
