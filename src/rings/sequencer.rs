//! Gives the batches for one shard a single order, whichever rings they come over.
//!
//! A sender takes a batch's number from the receiver's [`Sequencer`], and the receiver's [`ReorderBuffer`] yields the
//! batches by number. Numbers have no gaps, so the receiver knows when a batch is still to come.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

/// A batch's place among all those for one shard, from 0.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchSeq(u64);

#[cfg(test)]
impl BatchSeq {
    pub fn new(number: u64) -> Self {
        Self(number)
    }
}

/// The counter that one shard's senders share.
///
/// Relaxed ordering is enough. A cause reaches its effect through a ring or a socket, which orders the two threads, and
/// all threads see the changes of one atomic in an order that agrees with that.
#[derive(Default)]
pub struct Sequencer(AtomicU64);

impl Sequencer {
    /// The caller must send a batch with this number, since the receiver waits for it.
    pub fn take(&self) -> BatchSeq {
        BatchSeq(self.0.fetch_add(1, Ordering::Relaxed))
    }

    /// The first number that nobody has taken.
    #[inline]
    pub fn end(&self) -> BatchSeq {
        BatchSeq(self.0.load(Ordering::Relaxed))
    }
}

/// Holds what has arrived early. It has one slot for each batch that is numbered and not yet delivered, and the
/// senders' limits bound those.
pub struct ReorderBuffer<T> {
    next: BatchSeq,
    /// The first is for `next`.
    slots: VecDeque<Option<T>>,
}

impl<T> ReorderBuffer<T> {
    pub fn with_capacity(slots: usize) -> Self {
        Self { next: BatchSeq::default(), slots: VecDeque::with_capacity(slots) }
    }

    pub fn insert(&mut self, seq: BatchSeq, item: T) {
        let index = (seq.0 - self.next.0) as usize;
        if self.slots.len() <= index {
            self.slots.resize_with(index + 1, || None);
        }
        self.slots[index] = Some(item);
    }

    /// The first number that `pop` has not yielded.
    #[inline]
    pub fn next_seq(&self) -> BatchSeq {
        self.next
    }

    pub fn has_next(&self) -> bool {
        self.slots.front().is_some_and(Option::is_some)
    }

    pub fn pop(&mut self) -> Option<T> {
        let item = self.slots.front_mut()?.take()?;
        self.slots.pop_front();
        self.next.0 += 1;
        Some(item)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_arrives_early_waits_for_every_lower_number() {
        let (sequencer, mut buffer) = (Sequencer::default(), ReorderBuffer::with_capacity(0));
        let seqs = [(); 4].map(|()| sequencer.take());
        let yielded = [2, 0, 3, 1].map(|index| {
            buffer.insert(seqs[index], index);
            std::iter::from_fn(|| buffer.pop()).collect::<Vec<_>>()
        });
        assert_eq!(yielded, [vec![], vec![0], vec![], vec![1, 2, 3]]);
        assert_eq!(buffer.next_seq(), sequencer.end());
    }
}
