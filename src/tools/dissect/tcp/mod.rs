//! Finds the TCP connections in a capture, and puts the bytes of each in order.

mod connection;
pub mod flows;
pub mod packet;
mod reassembly;
