//! The frames of an S2 stream: a kind, a length of three bytes, and for those that hold bytes a checksum of them.

use super::{Fault, damaged};
pub use crate::transport::s2::START;
use crate::transport::s2::{
    BLOCK_BYTES, COMPRESSED, IDENTIFIER, PLAIN, SKIPPABLE, SNAPPY_START, block, checksum, head,
};

const EXTRA: u8 = 0xc0;
const EXTRA_TAG: &[u8] = b"corelay";

/// Whose bytes a frame holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Channel {
    Entries,
    Extras,
}

/// Appends as many frames as `bytes` need.
pub fn write(out: &mut Vec<u8>, channel: Channel, bytes: &[u8]) {
    let (mut encoder, mut room) = (snap::raw::Encoder::new(), vec![0; snap::raw::max_compress_len(BLOCK_BYTES)]);
    for block in bytes.chunks(BLOCK_BYTES) {
        let len = encoder.compress(block, &mut room).expect("there is room");
        let (kind, tag, body) = match channel {
            Channel::Extras => (EXTRA, EXTRA_TAG, &room[..len]),
            Channel::Entries if len < block.len() => (COMPRESSED, &[][..], &room[..len]),
            Channel::Entries => (PLAIN, &[][..], block),
        };
        let head = head(kind, tag.len() + 4 + body.len());
        [&head[..], tag, &checksum(block), body].into_iter().for_each(|part| out.extend_from_slice(part));
    }
}

/// Whether an archive may start with these bytes, however few they are.
pub fn may_start(bytes: &[u8]) -> bool {
    [START, SNAPPY_START].iter().any(|start| start.iter().zip(bytes).all(|(one, other)| one == other))
}

pub struct Frame<'a> {
    kind: u8,
    body: &'a [u8],
    /// With its head.
    pub len: usize,
}

impl<'a> Frame<'a> {
    /// The frame at the start of `bytes`, if it is whole.
    pub fn read(bytes: &'a [u8]) -> Option<Self> {
        let (head, rest) = bytes.split_first_chunk()?;
        let body = rest.get(..(u32::from_le_bytes(*head) >> 8) as usize)?;
        Some(Self { kind: head[0], body, len: head.len() + body.len() })
    }

    /// `None` if it holds nothing for us.
    pub fn channel(&self) -> Result<Option<Channel>, Fault> {
        match self.kind {
            COMPRESSED | PLAIN => Ok(Some(Channel::Entries)),
            EXTRA if self.body.starts_with(EXTRA_TAG) => Ok(Some(Channel::Extras)),
            IDENTIFIER if [&START[4..], &SNAPPY_START[4..]].contains(&self.body) => Ok(None),
            SKIPPABLE..IDENTIFIER => Ok(None),
            _ => Err(damaged("a frame is of no known kind")),
        }
    }

    /// Appends the bytes of a frame that has a channel.
    pub fn unpack(&self, out: &mut Vec<u8>) -> Result<(), Fault> {
        let (start, body) = (out.len(), &self.body[if self.kind == EXTRA { EXTRA_TAG.len() } else { 0 }..]);
        let is_whole = body.split_first_chunk().is_some_and(|(expected, block)| {
            let unpacked = match self.kind {
                PLAIN => (block.len() <= block::BLOCK_BYTES_MAX).then(|| out.extend_from_slice(block)),
                _ => block::decompress(block, out),
            };
            // A record takes two bytes at least, and far more once it is read.
            let is_bounded = self.kind != EXTRA || out.len() - start <= BLOCK_BYTES;
            unpacked.is_some() && is_bounded && checksum(&out[start..]) == *expected
        });
        if is_whole { Ok(()) } else { Err(damaged("a block fails its checksum")) }
    }
}
