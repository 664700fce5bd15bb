//! What both drivers share of networking: accepting and dialling connections, their sockets, and the shape of reads
//! and sends.

pub mod acceptor;
pub mod adopter;
mod connection_counts;
pub mod dial;
pub mod linker;
pub mod read_splitter;
pub mod reads;
pub mod sends;
pub mod socket;
