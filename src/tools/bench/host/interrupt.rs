//! Turns SIGINT and SIGTERM into an error, so that a run removes what it stored. A second signal ends the rig at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::tools::bench::BenchError;

static RAISED: OnceLock<Arc<AtomicBool>> = OnceLock::new();

/// From now on [`check`] reports these signals. Called once.
pub fn catch() -> Result<(), BenchError> {
    let raised = RAISED.get_or_init(Arc::default);
    [SIGINT, SIGTERM].into_iter().try_for_each(|signal| {
        flag::register_conditional_default(signal, Arc::clone(raised))
            .and_then(|_| flag::register(signal, Arc::clone(raised)))
            .map(drop)
            .map_err(BenchError::system("catch signals"))
    })
}

pub fn check() -> Result<(), BenchError> {
    let raised = RAISED.get().is_some_and(|raised| raised.load(Ordering::Relaxed));
    if raised { Err(BenchError::Interrupted) } else { Ok(()) }
}
