//! Splits the reads of a connection that usually sends little, so that a stall shows in their kernel timestamps. It
//! costs one more read per burst.
//!
//! A read has only the timestamp of its newest TCP segment, which hides a stall during which the client kept sending.
//! So such a connection is read in small pieces, until a piece turns out not to have waited.

use std::time::Duration;

const PIECE_BYTES: usize = 4 << 10;
const PIECES_MAX: u8 = 16;
/// This many short reads in a row show that the connection usually sends little.
const SHORT_READS_ENOUGH: u8 = 16;
/// A piece that waited less than this is the start of a burst or a large message, rather than a backlog.
const STALL_MIN: Duration = Duration::from_millis(1);

pub struct ReadSplitter {
    short_reads: u8,
    left: u8,
}

impl ReadSplitter {
    pub fn new() -> Self {
        Self { short_reads: 0, left: PIECES_MAX }
    }

    /// The most that the next read may take, or `None` for no limit.
    #[inline]
    pub fn next_len(&self) -> Option<usize> {
        (self.left > 0).then_some(PIECE_BYTES)
    }

    /// `waited` returns how long ago the bytes arrived, if that is known. It is called only for a full piece.
    #[inline]
    pub fn note_read(&mut self, len: usize, waited: impl FnOnce() -> Option<Duration>) {
        if len >= PIECE_BYTES {
            let goes_on = self.left > 0 && waited().is_some_and(|waited| waited >= STALL_MIN);
            (self.short_reads, self.left) = (0, if goes_on { self.left - 1 } else { 0 });
        } else if self.short_reads < SHORT_READS_ENOUGH {
            self.short_reads += 1;
        } else {
            self.left = PIECES_MAX;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reads_of_a_megabyte(splitter: &mut ReadSplitter, waited: Option<Duration>) -> usize {
        let (mut left, mut reads) = (1 << 20, 0);
        while left > 0 {
            let len = splitter.next_len().unwrap_or(left);
            splitter.note_read(len, || waited);
            (left, reads) = (left - len, reads + 1);
        }
        reads
    }

    #[test]
    fn only_a_quiet_connections_backlog_is_read_in_many_pieces() {
        let mut splitter = ReadSplitter::new();
        for (waited, reads) in [(Some(STALL_MIN / 2), 2), (Some(STALL_MIN), 17), (None, 2)] {
            assert_eq!(reads_of_a_megabyte(&mut splitter, waited), reads);
            assert_eq!(reads_of_a_megabyte(&mut splitter, waited), 1);
            (0..=SHORT_READS_ENOUGH).for_each(|_| splitter.note_read(100, || panic!("a short read needs no clock")));
        }
    }
}
