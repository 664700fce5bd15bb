//! Every setting that a broker runs with.

mod settings;

pub use settings::{Config, IoMode, Limits, Logging, Runtime};
