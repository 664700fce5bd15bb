//! The sequences that have been removed and not yet logged.

use crate::base::ids::StreamSeq;
use crate::store::codec::Put;

/// The list is logged once it is this long.
const BYTES_ENOUGH: usize = 16 << 10;

/// Runs of sequences. Each is encoded as its distance from the end of the previous one, and its length minus one.
#[derive(Default)]
pub struct Removed {
    runs: Vec<u8>,
    written_end: StreamSeq,
    open: Option<(StreamSeq, StreamSeq)>,
}

impl Removed {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.open.is_none()
    }

    #[inline]
    pub fn is_long(&self) -> bool {
        self.runs.len() >= BYTES_ENOUGH
    }

    #[inline]
    pub fn add(&mut self, seq: StreamSeq) {
        match &mut self.open {
            Some((_, last)) if last.next() == seq => *last = seq,
            _ => {
                self.close_run();
                self.open = Some((seq, seq));
            }
        }
    }

    fn close_run(&mut self) {
        if let Some((first, last)) = self.open.take() {
            self.runs.put_signed(first.0.wrapping_sub(self.written_end.0) as i64);
            self.runs.put(last - first);
            self.written_end = last;
        }
    }

    /// Moves the list to a record's body.
    pub fn drain_into(&mut self, body: &mut Vec<u8>) {
        self.close_run();
        body.append(&mut self.runs);
        self.written_end = StreamSeq::NONE;
    }
}
