//! How messages travel between shards.
//!
//! A shard receives a message before anything that the message may have caused, whichever shards the two come from.
//! Nothing is dropped: what a full ring cannot take waits behind it.
//!
//! A sender numbers all that it has for every receiver before it lets any of it go, and a receiver takes batches by
//! number. An effect is numbered after its cause has gone, and so after all that preceded its cause. A receiver waits
//! only for a batch whose ring it has emptied, and the sender then waits for nothing, so shards cannot deadlock.
//!
//! Each ordered pair of shards has a ring of batches, and a second one that takes the emptied batches home. A batch's
//! return is the only signal that a sender needs: it frees room, and it proves that the messages have been delivered.

mod batch;
mod congestion;
mod doorbell;
mod envelope;
mod payloads;
mod port;
mod sender_holds;
mod sequencer;

use std::sync::atomic;

use crossbeam_queue::ArrayQueue;
use crossbeam_utils::CachePadded;

pub use self::batch::{Batch, BatchItem, Recipient, RequestKey};
use self::congestion::CongestionBoard;
use self::doorbell::Doorbell;
pub use self::envelope::{Envelope, GroupFilter, Origin, OriginKind};
pub use self::payloads::{PayloadPool, SHARED_BYTES_MIN};
pub use self::port::{Barrier, Port};
pub use self::sender_holds::{Hold, SenderHolds, Senders};
pub use self::sequencer::BatchSeq;
use self::sequencer::Sequencer;
use crate::base::ids::ShardId;

/// How far one shard can run ahead of another.
#[derive(Debug, Clone, Copy)]
pub struct RingLimits {
    /// The slots of a ring.
    pub batches_max: usize,
    /// With this much and one more batch on the way to a shard, the sources pause.
    pub bytes_max: usize,
    /// A batch that holds this much takes no further message.
    pub batch_bytes_max: usize,
}

impl RingLimits {
    /// What is in a ring when a subscriber passes 75% of `max_pending` must fit in the last quarter, with other
    /// shards' rings beside it.
    pub fn for_max_pending(max_pending: usize) -> Self {
        let bytes_max = (max_pending / 32).clamp(1, 1 << 20);
        Self { batches_max: 32, bytes_max, batch_bytes_max: bytes_max.min(64 << 10) }
    }
}

/// The part that all shards share. Each reaches it through its own [`Port`].
pub struct Rings {
    limits: RingLimits,
    rings: Box<[Ring]>,
    doorbells: Box<[CachePadded<Doorbell>]>,
    sequencers: Box<[CachePadded<Sequencer>]>,
    congestion: Box<[CongestionBoard]>,
    /// Connections that have enough output for consumers to wait, which is far less than makes publishers pause.
    backlogs: Box<[CongestionBoard]>,
    pub sender_holds: SenderHolds,
}

struct Ring {
    full: ArrayQueue<Box<Batch>>,
    emptied: ArrayQueue<Box<Batch>>,
}

impl Rings {
    pub fn new(shards: usize, limits: RingLimits) -> Self {
        let ring = |_| Ring { full: ArrayQueue::new(limits.batches_max), emptied: ArrayQueue::new(limits.batches_max) };
        Self {
            limits,
            rings: (0..shards * shards).map(ring).collect(),
            doorbells: (0..shards).map(|_| CachePadded::new(Doorbell::new())).collect(),
            sequencers: (0..shards).map(|_| CachePadded::default()).collect(),
            congestion: (0..shards).map(|_| CongestionBoard::default()).collect(),
            sender_holds: SenderHolds::new(shards),
            backlogs: (0..shards).map(|_| CongestionBoard::default()).collect(),
        }
    }

    pub fn shards(&self) -> usize {
        self.doorbells.len()
    }

    fn ring(&self, from: ShardId, to: ShardId) -> &Ring {
        &self.rings[from.index() * self.shards() + to.index()]
    }
}
