//! JetStream: streams that store messages, and consumers that deliver them.

#![allow(dead_code, unused_imports)]

pub mod schema;
