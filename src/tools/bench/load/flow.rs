//! The progress that one publisher and its subscribers share, across threads. It is written once per read, not per
//! message.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam_utils::CachePadded;

use super::body::Body;

/// What a flow's messages are for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Counted,
    Timed,
    Background,
}

pub struct Flow {
    pub index: u32,
    pub purpose: Purpose,
    pub body: Arc<Body>,
    /// For each subscriber, queue group or consumer, the oldest message that it awaits, counted from 0.
    awaited: Box<[CachePadded<AtomicU64>]>,
    /// How many messages were published in all; `u64::MAX` until the publisher stops.
    total: AtomicU64,
}

impl Flow {
    pub fn new(index: u32, purpose: Purpose, body: Arc<Body>, subscribers: usize) -> Self {
        let awaited = (0..subscribers).map(|_| CachePadded::default()).collect();
        Self { index, purpose, body, awaited, total: AtomicU64::new(u64::MAX) }
    }

    pub fn set_awaited(&self, subscriber: u32, seq: u64) {
        self.awaited[subscriber as usize].store(seq, Relaxed);
    }

    pub fn awaited(&self, subscriber: u32) -> u64 {
        self.awaited[subscriber as usize].load(Relaxed)
    }

    /// The first message that some subscriber has yet to receive.
    pub fn oldest_awaited(&self) -> u64 {
        self.awaited.iter().map(|seq| seq.load(Relaxed)).min().expect("a flow has a subscriber")
    }

    pub fn set_total(&self, total: u64) {
        self.total.store(total, Relaxed);
    }

    pub fn total(&self) -> Option<u64> {
        Some(self.total.load(Relaxed)).filter(|&total| total != u64::MAX)
    }
}
