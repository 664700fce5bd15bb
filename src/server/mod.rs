//! Start-up and shutdown.

mod broker;
mod listener;
mod machine;

pub use broker::{Broker, StartError};
