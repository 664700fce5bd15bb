//! permessage-deflate (RFC 7692) without context takeover. So a shard's connections share one compressor, and a
//! connection holds an inflater only in the middle of a message.

use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress, Status};

use super::reader::End;

/// The bytes that end a sync flush. Senders leave them out.
const FLUSH_MARK: [u8; 4] = [0, 0, 0xff, 0xff];
const WINDOW_BYTES: usize = 32 << 10;

/// A shard's compression state. Each part is allocated when it is first needed.
#[derive(Default)]
pub struct Deflate {
    /// The input for the next call of `inflate`.
    pub piece: Vec<u8>,
    window: Vec<u8>,
    compressed: Vec<u8>,
    compressor: Option<Compress>,
    spare_inflater: Option<Decompress>,
}

/// One message that is being inflated.
pub struct Inflation {
    inflater: Decompress,
    /// The sender has ended the deflate stream, so the rest of its message is padding.
    has_ended: bool,
}

impl Deflate {
    pub fn begin_inflation(&mut self) -> Inflation {
        Inflation { inflater: self.spare_inflater.take().unwrap_or_else(|| Decompress::new(false)), has_ended: false }
    }

    pub fn end_inflation(&mut self, mut inflation: Inflation) {
        inflation.inflater.reset(false);
        self.spare_inflater = Some(inflation.inflater);
    }

    /// Inflates and empties `piece`, and appends the result to `plain`. A message that yields more than `bytes_max` is
    /// an error.
    pub fn inflate(
        &mut self,
        inflation: &mut Inflation,
        is_last: bool,
        plain: &mut Vec<u8>,
        bytes_max: usize,
    ) -> Result<(), End> {
        if is_last {
            self.piece.extend_from_slice(&FLUSH_MARK);
        }
        self.window.resize(WINDOW_BYTES, 0);
        let outcome = inflation.take(&self.piece, &mut self.window, plain, bytes_max);
        self.piece.clear();
        outcome
    }

    /// Compresses `pieces` into the payload of one message.
    pub fn compress<'a>(&mut self, pieces: impl Iterator<Item = &'a [u8]>) -> &[u8] {
        let compressor = self.compressor.get_or_insert_with(|| Compress::new(Compression::fast(), false));
        self.window.resize(WINDOW_BYTES, 0);
        self.compressed.clear();
        let steps = pieces.map(|piece| (piece, FlushCompress::None)).chain([(&[][..], FlushCompress::Sync)]);
        for (mut piece, flush) in steps {
            loop {
                let before = (compressor.total_in(), compressor.total_out());
                compressor.compress(piece, &mut self.window, flush).expect("any bytes compress");
                piece = &piece[(compressor.total_in() - before.0) as usize..];
                let len = (compressor.total_out() - before.1) as usize;
                self.compressed.extend_from_slice(&self.window[..len]);
                let is_flushed = matches!(flush, FlushCompress::None) || self.compressed.ends_with(&FLUSH_MARK);
                if piece.is_empty() && len < WINDOW_BYTES && is_flushed {
                    break;
                }
            }
        }
        compressor.reset();
        &self.compressed[..self.compressed.len() - FLUSH_MARK.len()]
    }
}

impl Inflation {
    fn take(&mut self, mut piece: &[u8], window: &mut [u8], plain: &mut Vec<u8>, bytes_max: usize) -> Result<(), End> {
        while !self.has_ended {
            let before = (self.inflater.total_in(), self.inflater.total_out() as usize);
            let status =
                self.inflater.decompress(piece, window, FlushDecompress::None).map_err(|_| End::Undecodable)?;
            let (taken, len) =
                ((self.inflater.total_in() - before.0) as usize, self.inflater.total_out() as usize - before.1);
            plain.extend_from_slice(&window[..len.min(bytes_max.saturating_sub(before.1))]);
            if before.1 + len > bytes_max {
                return Err(End::TooLarge);
            }
            self.has_ended = status == Status::StreamEnd;
            piece = &piece[taken..];
            if taken == 0 && len == 0 {
                break;
            }
        }
        Ok(())
    }
}
