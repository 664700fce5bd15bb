//! Start-up and shutdown.

mod broker;
mod listener;
mod log;
mod machine;
mod process;
mod storage;

pub use broker::{Broker, StartError};
pub(crate) use machine::raise_limit;
pub(crate) use process::run;
