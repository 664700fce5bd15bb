//! A reader-writer lock whose readers write no cache line that another reader touches.
//!
//! It suits short holds only: waiting spins, then yields the CPU. Readers that waited for one writer get in before
//! the next, so a burst of subscriptions cannot starve a publisher.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Mutex, PoisonError};

use crossbeam_utils::{Backoff, CachePadded};

use crate::base::ids::ShardId;

const IDLE: u8 = 0;
const READING: u8 = 1;
const WAITING: u8 = 2;

pub struct ShardedLock<T> {
    readers: Box<[CachePadded<AtomicU8>]>,
    writing: CachePadded<AtomicBool>,
    writers: CachePadded<Mutex<()>>,
    value: UnsafeCell<T>,
}

// SAFETY: `read` hands out `&T` on several threads and `write` hands out `&mut T` on any, never both at once.
unsafe impl<T: Send + Sync> Sync for ShardedLock<T> {}

impl<T> ShardedLock<T> {
    pub fn new(shards: usize, value: T) -> Self {
        Self {
            readers: (0..shards).map(|_| CachePadded::default()).collect(),
            writing: CachePadded::default(),
            writers: CachePadded::default(),
            value: UnsafeCell::new(value),
        }
    }

    /// Panics if `shard` is already reading.
    #[inline]
    pub fn read<R>(&self, shard: ShardId, read: impl FnOnce(&T) -> R) -> R {
        let state = &self.readers[shard.index()];
        assert!(state.compare_exchange(IDLE, READING, SeqCst, Relaxed).is_ok(), "a shard reads once at a time");
        while self.writing.load(SeqCst) {
            state.store(WAITING, SeqCst);
            wait_until(|| !self.writing.load(Acquire));
            state.store(READING, SeqCst);
        }
        // SAFETY: this reader announced itself and then saw no writer; a writer announces itself and then looks for
        // readers. All four steps are sequentially consistent, so any writer sees READING and waits for IDLE.
        let result = read(unsafe { &*self.value.get() });
        state.store(IDLE, Release);
        result
    }

    pub fn write<R>(&self, write: impl FnOnce(&mut T) -> R) -> R {
        let _only_writer = self.writers.lock().unwrap_or_else(PoisonError::into_inner);
        self.wait_for_readers(WAITING);
        self.writing.store(true, SeqCst);
        self.wait_for_readers(READING);
        // SAFETY: the mutex keeps other writers out, readers that were inside have left, and new ones see `writing`.
        let result = write(unsafe { &mut *self.value.get() });
        self.writing.store(false, Release);
        result
    }

    fn wait_for_readers(&self, state: u8) {
        self.readers.iter().for_each(|reader| wait_until(|| reader.load(SeqCst) != state));
    }
}

#[inline]
fn wait_until(done: impl Fn() -> bool) {
    let backoff = Backoff::new();
    while !done() {
        backoff.snooze();
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn a_reader_never_sees_half_a_write() {
        let lock = ShardedLock::new(3, [0_u64; 32]);
        std::thread::scope(|scope| {
            for shard in ShardId::all(3) {
                let lock = &lock;
                scope.spawn(move || {
                    for _ in 0..2000 {
                        lock.write(|cells| cells.iter_mut().for_each(|cell| *black_box(cell) += 1));
                        assert!(lock.read(shard, |cells| cells.iter().all(|cell| *black_box(cell) == cells[0])));
                    }
                });
            }
        });
        assert_eq!(lock.read(ShardId(0), |cells| *cells), [6000; 32]);
    }
}
