//! Reads an S2 stream that holds WebSocket frames. nats-server compresses a leaf link's frames, and not their payload.

use super::decompressor::{Decompressor, S2Error};
use super::{BLOCK_BYTES, READ_BLOCK_BYTES_MAX};
use crate::transport::InflateMode;

#[derive(Default)]
pub struct CompressedFrames {
    decompressor: Decompressor,
    /// The input beyond a call's share.
    backlog: Vec<u8>,
}

impl CompressedFrames {
    /// Appends the frames in the backlog and `input` to `frames`, until that has a block's worth.
    pub fn read(&mut self, input: &[u8], mode: InflateMode, frames: &mut Vec<u8>) -> Result<(), S2Error> {
        let (enough, block_bytes_max) = match mode {
            InflateMode::Paused => (0, 0),
            InflateMode::BeforeLogin => (1, BLOCK_BYTES),
            InflateMode::Full => (BLOCK_BYTES, READ_BLOCK_BYTES_MAX),
        };
        let mut backlog = std::mem::take(&mut self.backlog);
        backlog.extend_from_slice(input);
        let mut taken = 0;
        while taken < backlog.len() && frames.len() < enough {
            taken += self.decompressor.fill(&backlog[taken..], block_bytes_max)?;
            frames.extend_from_slice(self.decompressor.unread());
            self.decompressor.consume(self.decompressor.unread().len());
        }
        backlog.drain(..taken);
        self.backlog = backlog;
        Ok(())
    }

    pub fn backlog_len(&self) -> usize {
        self.backlog.len()
    }
}
