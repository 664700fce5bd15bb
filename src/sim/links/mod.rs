//! Several servers, each with real shards and a real topology, on a network that delays, partitions and cuts.
//!
//! A seed picks the [`estate`] and every fault. The [`ledger`] judges what the clients receive. TLS, WebSocket, name
//! lookup and JetStream take no part.

mod estate;
mod ledger;
mod network;
mod run;
mod server;
mod tests;
mod traffic;
mod wire;
