//! Start-up and shutdown.

mod broker;

pub use broker::{Broker, StartError};
