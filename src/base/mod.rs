//! Small types and helpers that any module may use. Nothing here knows of connections, subjects or streams.

pub mod cpu_list;
pub mod duration;
pub mod ids;
pub mod log_throttle;
pub mod permits;
pub mod short_bytes;
pub mod short_hash;
pub mod text;
pub mod time;
