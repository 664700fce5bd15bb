//! Start-up and shutdown.

mod broker;
mod listener;
mod machine;
mod log;
mod process;

pub use broker::{Broker, StartError};
pub(crate) use process::run;
