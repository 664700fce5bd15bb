//! The handshake that wakes a shard only if it sleeps, and never lets it sleep through work.
//!
//! Each side writes, fences, then reads what the other writes, so at least one sees the other. `tests/doorbell.rs`
//! model-checks this file with `loom`, which is why its atomics come from the parent module.

use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicU8, AtomicU64, fence};

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
/// Asleep, and in need of its emptied batches: for room, or for a barrier.
const AWAITING_RETURNS: u8 = 2;

/// One bit for each of up to 256 shards.
pub type Senders = [u64; 4];

pub struct Doorbell {
    state: AtomicU8,
    /// The shards whose rings have news, so that a turn looks at no idle ring.
    senders: [AtomicU64; 4],
}

impl Doorbell {
    pub fn new() -> Self {
        Self { state: AtomicU8::new(AWAKE), senders: std::array::from_fn(|_| AtomicU64::new(0)) }
    }

    /// Call after pushing a batch. If it returns true, the caller must wake the owner.
    #[must_use]
    pub fn announce_batch(&self, sender: usize) -> bool {
        self.senders[sender / 64].fetch_or(1 << (sender % 64), Release);
        fence(SeqCst);
        self.state.load(Relaxed) != AWAKE && self.state.swap(AWAKE, Relaxed) != AWAKE
    }

    /// Call after returning a batch. If it returns true, the caller must wake the owner.
    #[must_use]
    pub fn announce_return(&self) -> bool {
        fence(SeqCst);
        self.state.load(Relaxed) == AWAITING_RETURNS && self.state.swap(AWAKE, Relaxed) != AWAKE
    }

    /// For the owner: adds the shards that have announced a batch since the last call.
    pub fn take_senders(&self, into: &mut Senders) {
        for (word, taken) in self.senders.iter().zip(into) {
            if word.load(Relaxed) != 0 {
                *taken |= word.swap(0, Acquire);
            }
        }
    }

    /// For the owner: whether it may now sleep until woken. One that awaits returns says how to look for them.
    #[must_use]
    pub fn try_sleep(&self, has_returns: Option<impl FnOnce() -> bool>) -> bool {
        self.state.swap(if has_returns.is_some() { AWAITING_RETURNS } else { ASLEEP }, Relaxed);
        fence(SeqCst);
        let has_work =
            self.senders.iter().any(|word| word.load(Relaxed) != 0) || has_returns.is_some_and(|look| look());
        if has_work {
            self.mark_awake();
        }
        !has_work
    }

    /// For the owner, whatever woke it.
    pub fn mark_awake(&self) {
        self.state.swap(AWAKE, Relaxed);
    }
}
