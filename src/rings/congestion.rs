//! Which of a shard's connections and streams want their sources to pause.
//!
//! The owner writes a bit only when a connection's state changes, so other shards nearly always read from their own
//! cache. A bit is advice: a late reader merely pauses a little late.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::base::ids::ConnId;

/// Its bits are allocated when the first one is set.
#[derive(Default)]
pub struct CongestionBoard(OnceLock<Box<[AtomicU64]>>);

impl CongestionBoard {
    pub fn set(&self, conn: ConnId, congested: bool) {
        let words = self
            .0
            .get_or_init(|| (0..(ConnId::COUNT_MAX + ConnId::STREAMS_MAX) / 64).map(|_| AtomicU64::new(0)).collect());
        let (word, bit) = (&words[conn.index() / 64], 1 << (conn.index() % 64));
        if congested {
            word.fetch_or(bit, Ordering::Relaxed);
        } else {
            word.fetch_and(!bit, Ordering::Relaxed);
        }
    }

    #[inline]
    pub fn get(&self, conn: ConnId) -> bool {
        self.0
            .get()
            .is_some_and(|words| words[conn.index() / 64].load(Ordering::Relaxed) >> (conn.index() % 64) & 1 != 0)
    }
}
