//! Buffers for large messages, which are copied once and then shared by every ring and connection that carries them.
//!
//! Each message has a buffer to itself, at most twice its size, so a slow subscriber pins no more than twice what it
//! has pending.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

/// Below this, copying a message is cheaper than counting references to it.
pub const SHARED_BYTES_MIN: usize = 8 << 10;
/// Buffers kept for reuse. Beyond it, a buffer is freed by its last user.
const KEPT_BYTES_MAX: usize = 32 << 20;
/// Buffers tried before a new one is allocated.
const TRIES_MAX: usize = 4;
/// Lets a payload of exactly a power of two, as many are, fit its class with its control line.
const SLACK_BYTES: usize = 256;

#[derive(Default)]
pub struct PayloadPool {
    /// By power of two; oldest first. Each handle can reclaim its buffer once the last `Bytes` in it is gone.
    classes: Vec<VecDeque<BytesMut>>,
    kept_bytes: usize,
}

impl PayloadPool {
    pub fn share(&mut self, tail: &[u8]) -> Bytes {
        let class = tail.len().saturating_sub(SLACK_BYTES).next_power_of_two().ilog2() as usize;
        let capacity = (1 << class) + SLACK_BYTES;
        if self.classes.len() <= class {
            self.classes.resize_with(class + 1, VecDeque::new);
        }
        let mut buffer = self.take_free(class, capacity).unwrap_or_else(|| BytesMut::with_capacity(capacity));
        buffer.extend_from_slice(tail);
        let shared = buffer.split().freeze();
        if self.kept_bytes + capacity > KEPT_BYTES_MAX {
            self.forget_oldest_of_each_class();
        }
        if self.kept_bytes + capacity <= KEPT_BYTES_MAX {
            self.kept_bytes += capacity;
            self.classes[class].push_back(buffer);
        }
        shared
    }

    fn take_free(&mut self, class: usize, capacity: usize) -> Option<BytesMut> {
        let buffers = &mut self.classes[class];
        let free = buffers.iter_mut().take(TRIES_MAX).position(|buffer| buffer.try_reclaim(capacity))?;
        self.kept_bytes -= capacity;
        buffers.remove(free)
    }

    /// Makes room when traffic has moved to another size, or a stuck subscriber holds the oldest buffers.
    fn forget_oldest_of_each_class(&mut self) {
        for (class, buffers) in self.classes.iter_mut().enumerate() {
            self.kept_bytes -= buffers.pop_front().map_or(0, |_| (1 << class) + SLACK_BYTES);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_reused_once_its_last_user_is_gone_and_not_before() {
        let mut pool = PayloadPool::default();
        let first = pool.share(&[1; 10_000]);
        let second = pool.share(&[2; 10_000]);
        let place = first.as_ptr();
        assert_eq!((first[9999], second[0]), (1, 2));
        drop(first);
        assert_eq!(pool.share(&[3; 12_000]).as_ptr(), place);
    }

    #[test]
    fn what_is_kept_stays_within_the_limit() {
        let mut pool = PayloadPool::default();
        let held: Vec<_> = (0..40).map(|_| pool.share(&vec![0; 1 << 20])).collect();
        assert!(pool.kept_bytes <= KEPT_BYTES_MAX && pool.classes[20].len() < held.len());
    }
}
