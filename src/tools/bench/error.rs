//! Everything that can stop the rig, each as one line.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::load::Fault;
use crate::tools::client::{ClientError, ServerUrl, UrlError};

#[derive(Debug, thiserror::Error)]
pub enum BenchError {
    #[error(transparent)]
    Url(#[from] UrlError),
    /// A scenario file or a flag is wrong.
    #[error("{0}")]
    Input(String),
    /// This machine cannot hold the scenario.
    #[error("{0}")]
    TooLarge(String),
    #[error("{url}: {source}")]
    Server { url: Box<ServerUrl>, source: ClientError },
    #[error("no message from {from} reached a subscriber on {to} within {timeout:?}; are the servers linked?")]
    Unlinked { from: Box<ServerUrl>, to: Box<ServerUrl>, timeout: Duration },
    #[error("the run failed: {0}")]
    Run(#[from] Fault),
    #[error("cannot start {command}: {reason}")]
    Launch { command: String, reason: String },
    #[error("cannot write {}: {source}", path.display())]
    Write { path: PathBuf, source: io::Error },
    #[error("cannot {action}: {source}")]
    System { action: &'static str, source: io::Error },
    #[error("interrupted")]
    Interrupted,
    /// The comparison ran to its end, with failed runs or missed targets.
    #[error("{0}")]
    Unmet(String),
}

impl BenchError {
    pub fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::System { action, source: source.into() }
    }

    pub fn write(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Write { path: path.into(), source }
    }
}
