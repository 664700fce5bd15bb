//! What both drivers pass to a socket in one send, and how they interpret the result.

use std::io;
use std::io::ErrorKind::{Interrupted, OutOfMemory, WouldBlock};

use crate::base::ids::ConnId;
use crate::shard::{Sent, Shard};

/// The most slices in one send. A large message takes two, and one read may bring 64 such messages.
pub const SEND_SLICES_MAX: usize = 128;
/// A send offers no further slice once it holds this much, so that one backlog cannot make a turn long.
const SEND_BYTES_ENOUGH: usize = 1 << 20;

/// The part of a connection's output that one send offers.
pub fn send_slices(shard: &Shard, id: ConnId) -> impl Iterator<Item = &[u8]> {
    let mut offered = 0;
    shard.output(id).take(SEND_SLICES_MAX).take_while(move |slice| {
        let has_room = offered < SEND_BYTES_ENOUGH;
        offered += slice.len();
        has_room
    })
}

/// What the result of a non-blocking send of `offered` bytes means.
pub fn sent(result: io::Result<usize>, offered: usize) -> Sent {
    match result {
        Ok(len) if len == offered => Sent::All(len),
        Ok(len) => Sent::Full(len),
        Err(error) if matches!(error.kind(), WouldBlock | Interrupted | OutOfMemory) => Sent::Full(0),
        Err(error) => Sent::Failed(error.kind()),
    }
}
