//! Keeps a connection's input behind the batches that were numbered for its shard before the input was read.
//!
//! The client may have learnt of those batches' messages, on another connection for example, so its input may be their
//! effect. Later reads never prolong the wait of earlier ones, so a connection goes on however busy the rings are.

use crate::rings::BatchSeq;

/// Each number is the end of the batches that some bytes wait for.
#[derive(Default)]
pub struct InputOrder {
    /// The next bytes to be parsed, if they have begun to wait.
    front_len: usize,
    front_awaits: BatchSeq,
    rest_awaits: BatchSeq,
}

impl InputOrder {
    #[inline]
    pub fn note_read(&mut self, numbered_end: BatchSeq) {
        self.rest_awaits = numbered_end;
    }

    /// Makes all that is held wait as if it had just been read.
    pub fn restart(&mut self, numbered_end: BatchSeq) {
        *self = Self { rest_awaits: numbered_end, ..Self::default() };
    }

    /// How many of the next `len` bytes may be parsed, or else what they wait for.
    #[inline]
    pub fn admit(&mut self, len: usize, delivered_end: BatchSeq) -> Result<usize, BatchSeq> {
        if self.rest_awaits <= delivered_end {
            return Ok(len);
        }
        if self.front_len == 0 {
            self.front_len = len;
            self.front_awaits = self.rest_awaits;
        }
        if self.front_awaits <= delivered_end { Ok(len.min(self.front_len)) } else { Err(self.front_awaits) }
    }

    #[inline]
    pub fn note_parsed(&mut self, len: usize) {
        self.front_len = self.front_len.saturating_sub(len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_read_waits_for_more_and_does_not_hold_up_an_earlier_one() {
        let (mut order, seq) = (InputOrder::default(), BatchSeq::new);
        order.note_read(seq(3));
        assert_eq!(order.admit(10, seq(2)), Err(seq(3)));
        order.note_read(seq(9));
        assert_eq!(order.admit(30, seq(3)), Ok(10));
        order.note_parsed(4);
        assert_eq!(order.admit(26, seq(3)), Ok(6));
        order.note_parsed(6);
        assert_eq!(order.admit(20, seq(8)), Err(seq(9)));
        assert_eq!(order.admit(20, seq(9)), Ok(20));
    }
}
